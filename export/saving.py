"""Writing a graph in the format that a file's suffix names."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError
from qjax.graph import Graph
from qjax.targets.ethos_u.compiled import compiled_for

from . import c_source, stablehlo, tflite, tosa
from .atomic import write_atomically
from .emulation import emulate

OPTIONS = {
    ".tflite": (),
    ".tosa": ("integer_io",),
    ".onnx": ("qdq",),
    ".stablehlo": ("platforms",),
    ".cc": ("name", "section", "test_inputs"),
}


def _write_onnx(graph: Graph, **options: Any) -> bytes:
    if importlib.util.find_spec("onnx") is None:
        raise QjaxError("writing a .onnx file needs the package onnx: run `python -m pip install onnx`")
    from . import onnx

    return onnx.write(graph, **options)


_WRITERS: dict[str, Any] = {
    ".tflite": tflite.publish,
    ".tosa": tosa.write,
    ".onnx": _write_onnx,
    ".stablehlo": stablehlo.write,
}


def save(graph: Graph, path: str | os.PathLike[str], **options: Any) -> None:
    """Write `graph` to `path`. The suffix picks the format, and a failure leaves an old file whole.

    ```python
    export.save(graph, "model.tflite")
    export.save(graph, "model.cc", test_inputs=xq[:4])   # and model.h, model_self_test.cc
    ```

    - `.tflite`
    - `.tosa`: `integer_io=True` leaves out the conversions of float inputs and outputs.
    - `.onnx`: exact, in integer operators. `qdq=True` writes the inexact form that vendors' tools expect.
    - `.stablehlo`: a `jax.export` artifact for `platforms`.
    - `.cc`: `name` starts the identifiers, `section` is the array's linker section, and `test_inputs`
      are stored with their outputs, for the self-test to run on a board.
    """
    if not isinstance(graph, Graph):
        raise QjaxError(
            f"save takes a Graph, and got {type(graph).__name__}: call `net.freeze(params)` first"
        )
    if not isinstance(path, str | os.PathLike):
        raise QjaxError(f"save takes a path, and got {type(path).__name__}")
    suffix = Path(path).suffix.lower()
    if suffix not in OPTIONS:
        raise QjaxError(f"cannot write {path}: its suffix must be one of {', '.join(OPTIONS)}")
    for option in options:
        if option not in OPTIONS[suffix]:
            known = ", ".join(OPTIONS[suffix]) or "none"
            raise QjaxError(f"a {suffix} file has no option {option!r}; it has {known}")
    graph.verify()
    if suffix == ".cc":
        # Only the emulator can give the test vectors of a file that is compiled already.
        runner = emulate(graph) if compiled_for(graph) and options.get("test_inputs") is not None else None
        c_source.save(graph, tflite.write(graph), path, runner=runner, **options)
    else:
        write_atomically(path, _WRITERS[suffix](graph, **options))
