"""The TensorFlow Lite file format."""

import weakref

from qjax.graph import Graph

from . import reader
from .batch import with_open_batch
from .writer import write

_FILES: weakref.WeakKeyDictionary[Graph, bytes] = weakref.WeakKeyDictionary()


def read(data: bytes, arithmetic: str = "tflm") -> Graph:
    """The graph in the bytes of a `.tflite` file."""
    data = bytes(data)
    graph = reader.read(data, arithmetic)
    _FILES[graph] = data  # Its constants are views of these bytes, so they are in memory anyway.
    return graph


def file_of(graph: Graph) -> bytes:
    """The very bytes that a graph was read from. Any other graph is written."""
    return _FILES.get(graph) or write(graph)


def publish(graph: Graph) -> bytes:
    """The file that a user gets: verified, and with its batch size left open where the graph allows."""
    graph.verify()
    return write(with_open_batch(graph))


__all__ = ["file_of", "publish", "read", "write"]
