"""Ways to say one float operator with others. `fit` searches them for one that suits a target."""

# Importing a family adds its strategies.
from . import arithmetic, convolutions, movement, reductions, resizing  # noqa: F401
from .builder import STRATEGIES, Rewriter, Strategy, apply

__all__ = ["STRATEGIES", "Rewriter", "Strategy", "apply"]
