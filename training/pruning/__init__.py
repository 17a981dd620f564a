"""Removing weights, and adjusting the others to make up for them."""
