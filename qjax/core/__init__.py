"""What an operator is, and how it becomes a JAX primitive."""
