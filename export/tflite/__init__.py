"""The TensorFlow Lite file format."""

from .reader import read
from .writer import write

__all__ = ["read", "write"]
