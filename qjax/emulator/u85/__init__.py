"""Decodes the registers and weights of the Ethos-U85."""
