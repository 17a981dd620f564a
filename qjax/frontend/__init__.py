"""Reads a user's model into a float graph. This is the one reader of jaxprs."""

from .recognise import recognise
from .recognised import Recognised

__all__ = ["Recognised", "recognise"]
