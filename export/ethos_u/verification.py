"""Runs the bytes that Vela made of a graph, and compares them with the graph."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Tensor
from qjax.targets.ethos_u.compiled import ETHOS_U

from .. import tflite
from . import vela
from .operator import with_reshapes
from .reference import Reference, Values, exposing
from .schedule import Schedule
from .verdict import Difference

Frames = Sequence[Values]

_HASH_FACTOR = np.uint32(0x9E3779B1)
_SPARE_BITS, _FEWEST_SPARE_BITS, _TABLE_BITS = 8, 3, 26
"""A wrong element passes for a right one once in 2**8, or in a model of millions up to once in 2**3."""
_FLOAT_ERROR = 1e-4
"""Only the CPU computes floats. XLA does so on both sides, with last bits that depend on what it fuses."""


@dataclasses.dataclass(frozen=True)
class Binary:
    """What Vela made of `graph`."""

    graph: Graph
    compiled: vela.Compiled

    @functools.cached_property
    def loaded(self) -> Graph:
        """The bytes, read back. It raises a `QjaxError` if they are not a model with the graph's interface."""
        loaded = tflite.read(self.compiled.model, self.graph.arithmetic)
        for ours, theirs in ((self.graph.inputs, loaded.inputs), (self.graph.outputs, loaded.outputs)):
            if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
                raise QjaxError(f"Vela changed the inputs or outputs from {list(ours)} to {list(theirs)}")
        return loaded

    @functools.cached_property
    def schedule(self) -> Schedule:
        return Schedule(with_reshapes(self.loaded))

    @property
    def cpu_nodes(self) -> list[Node]:
        return [node for node in self.loaded.nodes if node.op != ETHOS_U]


def difference(
    graph: Graph, tensor: Tensor, found: np.ndarray, expected: np.ndarray, tolerance: float = 0
) -> Difference | None:
    """How the values of one of the graph's results differ, if by more than `tolerance` steps."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    differs = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    if not differs.any():
        return None
    largest = float(np.abs(found[differs] - expected[differs]).max())
    if largest <= tolerance:
        return None
    node = graph.producers.get(tensor)
    layer = (node.op, node.name, node.source) if node else ("", tensor.name, None)
    return Difference(tensor.name, *layer, int(differs.sum()), found.size, largest)


@dataclasses.dataclass(frozen=True)
class Verifier:
    """Compares compiled files with the reference's graph, whose tensors their own graphs share."""

    reference: Reference
    compile: Callable[[Graph], Binary]
    rounded: Collection[Tensor]
    """Tensors that Vela is known to round otherwise, by one step at most."""

    def first_difference(self, binary: Binary) -> Difference | None:
        """None if the file gives the graph's integers, but for the known roundings.

        It raises a `QjaxError` if the file cannot run.
        """
        graph = binary.graph
        written = _Written()
        found = self._run(binary, written)
        expected: Frames = self.reference.frames
        doubtful = self._unseen(binary, written, expected)
        if not doubtful and not _compare(graph, graph.outputs, found, expected):
            return None
        handed_on = expected
        if rounded := [tensor for tensor in graph.producers if tensor in self.rounded]:
            # A step grows in the layers after it. So those are compared from the NPU's own values onwards.
            witness = self._run(self.compile(exposing(graph, rounded)))
            given = [{tensor: frame[tensor] for tensor in rounded} for frame in witness]
            expected = self.reference.substituting(given)
            if beyond := _compare(graph, rounded, witness, expected, tolerance=1):
                return beyond
            handed_on = [{**frame, **values} for frame, values in zip(expected, given, strict=True)]
            doubtful = self._unseen(binary, written, handed_on)
        if at_outputs := _compare(graph, graph.outputs, found, handed_on):
            return at_outputs
        if doubtful:
            # Either Vela merged these into other layers, or they are wrong and a later layer hides it.
            last = [t for t in doubtful if not _only_feeds(graph, t, doubtful)]
            return _compare(graph, last, self._run(self.compile(exposing(graph, last))), handed_on)
        return None

    def _run(self, binary: Binary, written: "_Written | None" = None) -> list[Values]:
        """The outputs on each frame. `written` sees the last."""
        graph, schedule, samples = binary.graph, binary.schedule, self.reference.samples
        state = self.reference.initial_state(schedule)
        outputs: list[Values] = []
        for given in self.reference.frames:
            observe = written.add if written and given is self.reference.frames[-1] else None
            frame = schedule.run_frame(state, [given[tensor] for tensor in graph.inputs], samples, observe)
            state = frame.state
            pairs = zip(graph.outputs, schedule.graph.outputs, strict=True)
            outputs.append({ours: frame[theirs] for ours, theirs in pairs})
        return outputs

    def _unseen(self, binary: Binary, written: "_Written", expected: Frames) -> list[Tensor]:
        """The inner tensors that the stream should have written somewhere, and did not."""
        graph = self.reference.graph
        on_cpu = {tensor.name for node in binary.cpu_nodes for tensor in node.outputs}
        inner = [t for t in binary.graph.producers if t in expected[-1] and t not in binary.graph.outputs]
        return [
            tensor
            for tensor in inner
            if tensor.scale is not None
            and tensor.name not in on_cpu
            and not _may_be_merged(graph, tensor)
            and not written.has(expected[-1][tensor])
        ]


def _compare(
    graph: Graph, tensors: Iterable[Tensor], found: Frames, expected: Frames, tolerance: int = 0
) -> Difference | None:
    for tensor in tensors:
        ours, theirs = (np.stack([frame[tensor] for frame in frames]) for frames in (found, expected))
        allowed: float = tolerance
        if tensor.dtype.kind == "f":
            allowed = _FLOAT_ERROR * float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
        if result := difference(graph, tensor, ours, theirs, allowed):
            return result
    return None


def _only_feeds(graph: Graph, tensor: Tensor, others: Collection[Tensor]) -> bool:
    """All that is computed from it is among `others`. As an output it could stop the very fusion at fault."""
    results = [result for node in graph.consumers[tensor] for result in node.outputs]
    return bool(results) and all(result in others for result in results)


def _may_be_merged(graph: Graph, tensor: Tensor) -> bool:
    """Nothing reads it, or only a function of one operand, which the NPU can apply as it writes."""
    readers = graph.consumers[tensor]
    if len(readers) != 1:
        return not readers
    (reader,) = readers
    is_unary = len(reader.inputs) == 1 and [t.shape for t in reader.outputs] == [tensor.shape]
    return is_unary and reader.output.dtype == tensor.dtype and reader.op != "SOFTMAX"


class _Written:
    """All the values that a run wrote, wherever it put them.

    The file says nothing about where its inner tensors lie, or in what order and stripes. But each element
    has one value for each sample, and a hash of these tells it from the others.
    """

    def __init__(self) -> None:
        self._hashes = [np.zeros(1, np.uint32)]

    def add(self, values: np.ndarray) -> None:
        self._hashes.append(_hashed(values))

    @functools.cached_property
    def _table(self) -> tuple[np.ndarray, int]:
        """Whether each hash was seen, by its leading bits, and the shift that leaves those.

        A very large model would fill the table. It then has only the lowest hashes, which are a fair sample.
        """
        needed = sum(map(len, self._hashes)).bit_length()
        bits = max(min(needed + _SPARE_BITS, _TABLE_BITS), min(needed + _FEWEST_SPARE_BITS, 32))
        seen = np.zeros(1 << min(bits, _TABLE_BITS), bool)
        for hashes in self._hashes:
            seen[_places(hashes, 32 - bits)] = True
        return seen, 32 - bits

    def has(self, values: np.ndarray) -> bool:
        seen, shift = self._table
        return bool(seen[_places(_hashed(values), shift)].all())


def _places(hashes: np.ndarray, shift: int) -> np.ndarray:
    places = hashes >> shift
    return places[places < 1 << _TABLE_BITS]


def _hashed(values: np.ndarray) -> np.ndarray:
    """For each element, a hash of how the samples differ from the first. That of a constant, as in padding, is 0."""
    low_bytes = values.astype(np.uint8).reshape(len(values), -1)
    hashes = np.zeros(low_bytes.shape[1], np.uint32)
    for row in low_bytes[1:]:
        hashes += row - low_bytes[0]
        hashes *= _HASH_FACTOR
    return hashes
