"""Opening a model file."""

import os

from qjax.errors import QjaxError
from qjax.graph import Graph

from . import tflite
from .model_files import read_model_bytes

__all__ = ["load", "read_model_bytes"]


def load(path: str | os.PathLike[str], arithmetic: str = "tflm") -> Graph:
    """The graph in a `.tflite` file.

    ```python
    graph = export.load("model.tflite")
    yq = graph(graph.inputs[0].quantize(x))
    ```

    Args:
        path: A flatbuffer or a C array of one, with any suffix. It may be gzipped.
        arithmetic: Whose integers the graph computes: "tflm" for TensorFlow Lite Micro's, or "litert" for
            those of LiteRT's reference kernels.
    """
    if arithmetic not in ("tflm", "litert"):
        raise QjaxError(f"arithmetic is {arithmetic!r}, and must be 'tflm' or 'litert'")
    data = read_model_bytes(path)
    try:
        return tflite.read(data, arithmetic)
    except QjaxError as error:
        raise QjaxError(f"cannot load {path}: {error}") from None
