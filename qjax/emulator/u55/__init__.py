"""Decodes the registers and weights of the Ethos-U55, and of the U65, which has the same."""
