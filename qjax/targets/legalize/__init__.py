"""Replaces what a target cannot run with an equivalent that it can."""
