"""Finds the loops that a graph holds unrolled, and runs each as one `lax.scan`."""
