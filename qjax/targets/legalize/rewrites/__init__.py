"""Ways to say one float operator with others. `fit` searches them for one that suits a target."""

from . import arithmetic, convolutions, movement, reductions, resizing
from .builder import STRATEGIES, Rewriter, Strategy, apply

__all__ = [
    "STRATEGIES",
    "Rewriter",
    "Strategy",
    "apply",
    "arithmetic",
    "convolutions",
    "movement",
    "reductions",
    "resizing",
]
