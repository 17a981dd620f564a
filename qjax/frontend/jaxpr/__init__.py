"""Stage 2: that function's jaxpr, read into terms."""
