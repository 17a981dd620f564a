"""Signed Q-format numbers of 8 and 16 bits, computed on integers, with a straight-through gradient."""

from .functions import exp, inv_sqrt, log, tanh
from .number import Fixed

__all__ = ["Fixed", "exp", "inv_sqrt", "log", "tanh"]
