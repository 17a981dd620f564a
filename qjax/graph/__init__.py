"""Models as tensors and nodes."""

from .graph import Graph, Signature
from .ir import Node, Tensor

__all__ = ["Graph", "Node", "Signature", "Tensor"]
