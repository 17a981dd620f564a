"""Models as tensors and nodes."""

from .graph import Graph, Signature
from .ir import Node, Tensor
from .passes.conversions import fuse_conversions

__all__ = ["Graph", "Node", "Signature", "Tensor", "fuse_conversions"]
