"""Files, the vendor's compiler and the emulated NPU."""

from .loading import load
from .saving import save

__all__ = [
    "load",
    "save",
]
