"""ONNX's operators as JAX functions, a file for each family. The front end finds the layers in them."""

from . import elementwise, layers, movement, recurrent, reductions, resizing, signals
from .definition import DEFINITIONS, Definition, Unsupported

__all__ = [
    "DEFINITIONS",
    "Definition",
    "Unsupported",
    "elementwise",
    "layers",
    "movement",
    "recurrent",
    "reductions",
    "resizing",
    "signals",
]
