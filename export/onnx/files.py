"""Opens an ONNX file: within the limits on size, with its external data, and with its functions inlined."""

import collections
import graphlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import TypeVar

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message

from qjax.errors import QjaxError
from qjax.text import printable

from ..tflite import limits

T = TypeVar("T", bound=Message)
DOMAINS = ("", "ai.onnx")
"""The two names of ONNX's own operators."""
_OLDEST_OPSET = 7


def open_model(path: Path) -> onnx.ModelProto:
    """The model, with all its tensors in memory, so that nothing reads a file after this."""
    size = path.stat().st_size
    limits.require(size, limits.FILE_BYTES, "its size in bytes")
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        raise QjaxError("it is cut short, damaged or no ONNX model: export or download it again") from None
    if not (model.graph.output and model.opset_import):
        raise QjaxError("it is cut short or damaged: it lacks a graph with outputs, or an opset")
    if opset_of(model) < _OLDEST_OPSET:
        raise QjaxError(f"its opset is {opset_of(model)}: export it with an opset from 13 to 21")
    limits.require(_count_when_inlined(model), limits.OPERATORS, "the count of operators")
    tensors = list(parts(model, onnx.TensorProto))
    limits.require(len(tensors), limits.TENSORS, "the count of tensors")
    for tensor in tensors:
        limits.require_shape(tensor.dims, printable(repr(tensor.name)))
    external = [_External(t, path.parent) for t in tensors if t.data_location == onnx.TensorProto.EXTERNAL]
    limits.require(size + sum(part.length for part in external), limits.FILE_BYTES, "its size with its data")
    for part in external:
        part.load()
    if not model.functions:
        return model
    try:
        return onnx.inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError, ValueError) as error:
        raise QjaxError(f"it is damaged: its functions cannot be inlined: {printable(error)}") from None


def opset_of(model: onnx.ModelProto) -> int:
    """The version of ONNX's own operators. A model that has none of them may state none."""
    stated = (entry.version for entry in model.opset_import if entry.domain in DOMAINS)
    return next(stated, onnx.defs.onnx_opset_version())


def parts(message: Message, kind: type[T]) -> Iterator[T]:
    """Every message of one kind that lies within another, at any depth."""
    if isinstance(message, kind):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        for inner in (
            ([value] if message.HasField(field.name) else []) if isinstance(value, Message) else value
        ):
            yield from parts(inner, kind)


def _count_when_inlined(model: onnx.ModelProto) -> int:
    """Functions that call one another can make a small file stand for any number of nodes."""

    def calls(body: Message) -> collections.Counter[tuple[str, str, str]]:
        return collections.Counter((n.domain, n.op_type, n.overload) for n in parts(body, onnx.NodeProto))

    bodies = {(f.domain, f.name, f.overload): calls(f) for f in model.functions}
    counts: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            total = sum(count * counts[called] for called, count in bodies.get(key, {}).items())
            counts[key] = min(max(total, 1), 2**63)
    except graphlib.CycleError:
        raise QjaxError("it is damaged: one of its functions calls itself") from None
    return sum(count * counts.get(called, 1) for called, count in calls(model.graph).items())


class _External:
    """The bytes of a tensor that lie in another file of the model's folder."""

    def __init__(self, tensor: onnx.TensorProto, folder: Path) -> None:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        self._tensor, location = tensor, str(entries.get("location", ""))
        self._subject = printable(f"the tensor {tensor.name!r} is stored in {location!r}")
        self._file = self._inside(folder, location)
        size = self._file.stat().st_size
        try:
            self._offset = int(entries.get("offset", 0))
            self.length = int(entries.get("length", size - self._offset))
        except ValueError:
            raise QjaxError(
                f"it is damaged: {self._subject}, at an offset or length that is no number"
            ) from None
        if min(self._offset, self.length) < 0 or self._offset + self.length > size:
            raise QjaxError(f"{self._subject}, which is cut short or belongs to another model")

    def _inside(self, folder: Path, location: str) -> Path:
        written = PureWindowsPath(location)  # It knows the separators and roots of every system.
        is_plain = not (written.anchor or ".." in written.parts or "\0" in location)
        try:
            file = (folder / location).resolve() if is_plain else None
        except RuntimeError:  # A link that leads to itself.
            file = None
        if file is None or not file.is_relative_to(folder.resolve()):
            raise QjaxError(
                f"{self._subject}, which leads outside the model's folder\n"
                "  fix: put the data itself, and no link to it, beside the model, and name it by a relative path"
            )
        if not file.is_file():
            raise QjaxError(f"{self._subject}, which is missing: copy it along with the model")
        return file

    def load(self) -> None:
        with self._file.open("rb") as stream:
            stream.seek(self._offset)
            self._tensor.raw_data = stream.read(self.length)
        self._tensor.ClearField("external_data")
        self._tensor.ClearField("data_location")


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Those that lead to `outputs`, in their order."""
    wanted, needed = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(filter(None, node.output)):
            needed.append(node)
            wanted |= names_read(node)
    return needed[::-1]


def names_read(body: Message) -> set[str]:
    """The values that the nodes in `body` read, in their subgraphs too."""
    results = (output.name for graph in parts(body, onnx.GraphProto) for output in graph.output)
    return {*results, *(name for node in parts(body, onnx.NodeProto) for name in node.input)}
