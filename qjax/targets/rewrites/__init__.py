"""Ways to say one float operator with others. `fit` searches them for one that suits a target."""

from . import arithmetic, convolutions, movement, reductions, resizing
from .builder import STRATEGIES, Builder, Strategy

__all__ = [
    "STRATEGIES",
    "Builder",
    "Strategy",
    "arithmetic",
    "convolutions",
    "movement",
    "reductions",
    "resizing",
]
