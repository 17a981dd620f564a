"""From a `.keras` or `.h5` file to a float graph."""

import os
import sys
from pathlib import Path

from qjax.errors import QjaxError
from qjax.graph import Graph

from ..input_shapes import InputShapes

_INSTALL = "  fix: python -m pip install --upgrade keras h5py"


def read(path: Path, input_shapes: InputShapes = None) -> Graph:
    """The model in inference mode, checked against Keras's own outputs.

    Args:
        path: A whole model, as `model.save` of Keras 2 or 3 writes it.
        input_shapes: As for `export.load`.
    """
    _import_keras()
    from .building import graph_of

    return graph_of(path, input_shapes)


def _import_keras() -> None:
    """Keras chooses its back end when it is first imported, and would choose TensorFlow."""
    before = os.environ.get("KERAS_BACKEND")
    os.environ["KERAS_BACKEND"] = "jax"
    try:
        import h5py  # noqa: F401
        import keras  # noqa: F401
    except ImportError as error:
        raise QjaxError(
            f"reading a Keras file needs Keras 3 and h5py, the extra `keras` ({error})\n{_INSTALL}"
        ) from None
    finally:
        del os.environ["KERAS_BACKEND"]
        os.environ.update({} if before is None else {"KERAS_BACKEND": before})
    if not hasattr(sys.modules["keras"], "StatelessScope"):
        raise QjaxError(f"reading a Keras file needs Keras 3, and this is Keras 2\n{_INSTALL}")
