"""Opening a model file."""

import os
from pathlib import Path

from qjax.errors import QjaxError
from qjax.graph import Graph

from . import tflite


def load(path: str | os.PathLike[str], arithmetic: str = "tflm") -> Graph:
    """The graph in a `.tflite` file.

    It computes TensorFlow Lite Micro's integers, or with `arithmetic="litert"` those of LiteRT's
    reference kernels.
    """
    if arithmetic not in ("tflm", "litert"):
        raise QjaxError(f"arithmetic is {arithmetic!r}, and must be 'tflm' or 'litert'")
    try:
        return tflite.read(Path(path).read_bytes(), arithmetic)
    except OSError as error:
        raise QjaxError(f"cannot read {path}: {error.strerror}") from None
    except QjaxError as error:
        raise QjaxError(f"cannot load {path}: {error}") from None
