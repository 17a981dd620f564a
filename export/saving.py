"""Writing a graph in the format that a file's suffix names."""

import os
from pathlib import Path

from qjax.errors import QjaxError
from qjax.graph import Graph

from . import tflite
from .atomic import write_atomically

_WRITERS = {".tflite": tflite.publish}


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write `graph` to `path`. The suffix picks the format."""
    if not isinstance(graph, Graph):
        raise QjaxError(
            f"save takes a Graph, and got {type(graph).__name__}: call `net.freeze(params)` first"
        )
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise QjaxError(f"cannot write {path}: its suffix must be one of {', '.join(_WRITERS)}")
    write_atomically(path, _WRITERS[suffix](graph))
