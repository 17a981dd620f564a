"""Writing a graph in the format that a file's suffix names."""

import importlib.util
import os
from pathlib import Path
from typing import Unpack

from qjax.errors import QjaxError
from qjax.graph import Graph, signatures
from qjax.graph.passes.shapes import require_sizes
from qjax.targets.ethos_u.compiled import compiled_for

from . import c_source, stablehlo, tflite, tosa
from .arguments import Model, as_graph
from .atomic import write_atomically
from .emulation import emulate
from .options import SaveOptions, SourceOptions
from .outputs import protect

OPTIONS = {
    ".tflite": (),
    ".tosa": ("integer_io",),
    ".onnx": ("qdq",),
    ".stablehlo": ("platforms",),
    ".cc": tuple(SourceOptions.__annotations__),
}


def save(graph: Model, path: str | os.PathLike[str], **options: Unpack[SaveOptions]) -> None:
    """Write `graph` to `path`. The suffix picks the format, and a failure leaves an old file whole.

    ```python
    export.save(graph, "model.tflite")
    export.save(graph, "model.cc", test_inputs=xq[:4])  # and model.h, model_self_test.cc
    ```

    Args:
        graph: From `net.freeze` or `load`, or the path of a model.
        path: A `.tflite`, `.tosa`, `.onnx`, `.stablehlo` or `.cc` file.
        integer_io: For `.tosa`: leave out the conversions of float inputs and outputs.
        qdq: For `.onnx`: write the inexact form that vendors' tools expect, and not exact integer operators.
        platforms: For `.stablehlo`, which is a `jax.export` artifact: where it may run.
        name: For `.cc`: how the identifiers start. By default as the file's name.
        section: For `.cc`: the array's linker section.
        test_inputs: For `.cc`: a batch, or one for each input. They are stored with their outputs, for a
            self-test to run on the board.
    """
    source, graph = graph, as_graph(graph, "save")
    if not isinstance(path, str | os.PathLike):
        raise QjaxError(f"save takes a path, and got {type(path).__name__}")
    suffix = Path(path).suffix.lower()
    if suffix not in OPTIONS:
        raise QjaxError(f"cannot write {path}: its suffix must be one of {', '.join(OPTIONS)}")
    for option in options:
        if option not in OPTIONS[suffix]:
            known = ", ".join(OPTIONS[suffix]) or "none"
            raise QjaxError(f"a {suffix} file has no option {option!r}; it has {known}")
    protect(path, [source])
    graph.verify()
    if suffix not in (".tflite", ".cc"):
        signatures.require_one(graph, f"a {suffix} file")
        require_sizes(graph)
    match suffix:
        case ".tflite":
            write_atomically(path, tflite.publish(graph))
        case ".tosa":
            write_atomically(path, tosa.write(graph, integer_io=options.get("integer_io", False)))
        case ".onnx":
            write_atomically(path, _as_onnx(graph, qdq=options.get("qdq", False)))
        case ".stablehlo":
            write_atomically(path, stablehlo.write(graph, options.get("platforms", stablehlo.PLATFORMS)))
        case ".cc":
            # Only the emulator can give the test vectors of a file that is compiled already.
            needs_emulator = compiled_for(graph) and options.get("test_inputs") is not None
            runner = emulate(graph) if needs_emulator else None
            c_source.save(graph, tflite.write(graph), Path(path), options, runner)


def _as_onnx(graph: Graph, qdq: bool) -> bytes:
    if importlib.util.find_spec("onnx") is None:
        raise QjaxError("writing a .onnx file needs the package onnx: run `python -m pip install onnx`")
    from . import onnx

    return onnx.write(graph, qdq=qdq)
