"""The TensorFlow Lite file format."""

from qjax.graph import Graph

from .batch import with_open_batch
from .reader import read
from .writer import write


def publish(graph: Graph) -> bytes:
    """The file that a user gets: verified, and with its batch size left open where the graph allows."""
    graph.verify()
    return write(with_open_batch(graph))


__all__ = ["publish", "read", "write"]
