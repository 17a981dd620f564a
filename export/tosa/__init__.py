"""The TOSA 1.0 flatbuffer: the integer profile, with the extensions for double rounding and int16."""

from .writer import write

__all__ = ["write"]
