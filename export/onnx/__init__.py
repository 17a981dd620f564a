"""The ONNX file format. Importing this needs the package `onnx`."""

from .writer import write

__all__ = ["write"]
