"""The model read a second time, in training mode."""
