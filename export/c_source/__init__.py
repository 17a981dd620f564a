"""A model as C++ source for TensorFlow Lite Micro."""

from .writer import save

__all__ = ["save"]
