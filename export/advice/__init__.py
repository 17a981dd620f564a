"""What would meet a budget that a model misses, found by compiling the changed model."""
