"""Reads `.keras` and `.h5` files. Keras builds the model, from a config that has been checked first."""
