"""A model and its target, from the command's arguments."""

import re
from collections.abc import Sequence
from pathlib import Path

import qjax
from qjax import export
from qjax.errors import QjaxError
from qjax.export.input_shapes import InputShapes, OpenShape
from qjax.graph import Graph, signatures
from qjax.graph.passes.shapes import require_sizes
from qjax.targets.ethos_u.compiled import compiled_for

from .printing import tell


def load_as_stored(
    file: Path, input_shapes: Sequence[str] | None, signature: str | None, arithmetic: str = "tflm"
) -> Graph:
    """It may have open sizes, and further signatures."""
    return export.load(file, _input_shapes(input_shapes or ()), arithmetic, signature=signature)


def load(
    file: Path, input_shapes: Sequence[str] | None, signature: str | None, arithmetic: str = "tflm"
) -> Graph:
    """A model to run or to judge."""
    graph = load_as_stored(file, input_shapes, signature, arithmetic)
    require_sizes(graph)
    if signatures.others(graph):
        keys = ", ".join(signatures.keys(graph))
        tell(f"{file} has the signatures {keys}, and this is for the first: --signature takes another")
    return graph


def target_name(name: str | None, graph: Graph) -> str:
    """The target that is named, or else the one that a compiled file is for."""
    name = name or next((npu for npu in compiled_for(graph) if npu in qjax.targets.TARGETS), None)
    if name is None:
        raise QjaxError(
            f"this file does not say which NPU it is for: pass --target, one of {', '.join(qjax.targets.TARGETS)}"
        )
    return name


def _input_shapes(texts: Sequence[str]) -> InputShapes:
    """From `1,96,96,3` for each input in order, or from `NAME=1,96,96,3` for some."""
    parts = [text.rpartition("=") for text in texts]
    shapes, names = [_shape(shape) for _, _, shape in parts], [name for name, _, _ in parts]
    if not any(names):
        return shapes or None
    if not all(names) or len(set(names)) < len(names):
        raise QjaxError("give each --input-shape the name of another input, or give none a name")
    return dict(zip(names, shapes, strict=True))


def _shape(text: str) -> OpenShape:
    sizes = re.split(r"\s*[,x]\s*", text.strip(" ()[],"))
    if not all(re.fullmatch(r"[0-9]{1,18}|-1|\?", size) for size in sizes):
        raise QjaxError(f"--input-shape is {text!r}, and must be sizes such as 1,96,96,3, or NAME=1,96,96,3")
    return [None if size == "?" else int(size) for size in sizes]
