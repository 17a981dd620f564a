"""The model's own gradient rules, kept beside the graph."""
