"""From a plan and its parameters to scales and integer constants."""
