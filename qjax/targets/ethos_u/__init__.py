"""Arm's Ethos-U NPUs, as Vela compiles for them."""
