"""The `ethos-u` operator of a compiled model: where its tensors lie in memory, and running its stream."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from qjax import emulator
from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Tensor
from qjax.graph.abstract import result_shapes
from qjax.graph.folding import with_constants
from qjax.ops.registry import OPERATORS
from qjax.targets.rules.applying import MALFORMED

from ..c_source.kernel_memory import aligned

_SCRATCH, _FAST_SCRATCH, _INPUTS, _OUTPUTS = 1, 2, 3, 4
_LEFTOVER = 0xA5
"""What fresh memory holds. On a board it is not zero, and a stream that relies on that is wrong."""


def with_reshapes(graph: Graph) -> Graph:
    """A compiled graph, with a RESHAPE wherever an operator gives another shape than its result states.

    Vela merges the two sides of a reshape into one tensor, and a CPU operator may be left reading the other
    side's shape. A device does not mind, since the bytes are the same.
    """
    nodes = []
    for node in graph.nodes:
        reshape = _missing_reshape(node, graph)
        nodes += [dataclasses.replace(node, outputs=reshape.inputs[:1]), reshape] if reshape else [node]
    return graph.replace(nodes=nodes)


def _missing_reshape(node: Node, graph: Graph) -> Node | None:
    if node.op not in OPERATORS or len(node.outputs) != 1 or any(t and t.variable for t in node.inputs):
        return None
    try:
        (shape,) = result_shapes(with_constants(node, graph.folded), graph.arithmetic)
    except (QjaxError, *MALFORMED):
        return None  # verifying the graph says what is wrong
    if shape == node.output.shape or math.prod(shape) != node.output.size:
        return None
    given = dataclasses.replace(node.output, shape=shape, shape_signature=None)
    return Node("RESHAPE", (given, Tensor.constant("shape", node.output.shape, np.int32)), node.outputs)


def fresh(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array in memory that nothing has written."""
    return np.full(math.prod(shape) * dtype.itemsize, _LEFTOVER, np.uint8).view(dtype).reshape(shape)


def _bytes_of(tensor: Tensor) -> int:
    return tensor.size * tensor.dtype.itemsize


def _store(memory: np.ndarray, start: int, tensor: Tensor, values: np.ndarray) -> None:
    stored = np.ascontiguousarray(values, tensor.dtype).reshape(len(values), tensor.size)
    memory[:, start : start + _bytes_of(tensor)] = stored.view(np.uint8)


def _load(memory: np.ndarray, start: int, tensor: Tensor) -> np.ndarray:
    stored = memory[:, start : start + _bytes_of(tensor)].copy()
    return stored.view(tensor.dtype).reshape(len(memory), *tensor.shape)


class Arena:
    """A board's memory during one inference, with a row for each sample.

    It outlives each operator, since older Vela lets several of them write parts of one tensor, and lists that
    tensor among the results of only the first.
    """

    def __init__(self, operators: Sequence["NpuOperator"], samples: int) -> None:
        self.samples = samples
        self._resident = {tensor for operator in operators for tensor in operator.resident}
        size = max((operator.start + operator.sizes[_SCRATCH] for operator in operators), default=0)
        fast_size = max((operator.sizes.get(_FAST_SCRATCH, 0) for operator in operators), default=0)
        self.scratch, self.fast_scratch = self.fresh(size), self.fresh(fast_size)

    def fresh(self, size: int) -> np.ndarray:
        return np.full((self.samples, size), _LEFTOVER, np.uint8)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._resident

    def __getitem__(self, tensor: Tensor) -> np.ndarray:
        return _load(self.scratch, tensor.offset or 0, tensor)

    def __setitem__(self, tensor: Tensor, values: np.ndarray) -> None:
        _store(self.scratch, tensor.offset or 0, tensor, values)


class NpuOperator:
    """Its operands are the command stream, the constants, two scratch areas, and then the tensors it reads.

    `alone` says that no other stream runs in its arena, and so that nothing but its results is read later.
    """

    def __init__(self, node: Node, alone: bool) -> None:
        if len(node.inputs) < 4 or None in node.inputs or node.inputs[0].data is None:
            raise QjaxError("it must have a command stream, constants and two scratch areas as operands")
        stream, constants, scratch, fast_scratch, *operands = node.inputs
        payload = stream.data.tobytes()
        # An operand that the stream never reads, such as a shape that is computed, has no address.
        inputs = [t for t in operands if t.offset is not None or t.scale is not None]
        # Variables, such as an LSTM's state, are updated in place.
        outputs = [*node.outputs, *(tensor for tensor in operands if tensor.variable)]
        self.start: int = scratch.offset or 0
        self.sizes = {_SCRATCH: _bytes_of(scratch)}
        if fast_scratch is not scratch:
            self.sizes[_FAST_SCRATCH] = _bytes_of(fast_scratch)
        reads: dict[Tensor, tuple[int, int]] = {}
        writes: dict[Tensor, tuple[int, int]] = {}
        if emulator.read_payload(payload).separate_io:
            reads = self._pack([tensor for tensor in inputs if not tensor.variable], _INPUTS)
            writes = self._pack([tensor for tensor in node.outputs if not tensor.variable], _OUTPUTS)
        for places, tensors in ((reads, inputs), (writes, outputs)):
            places.update({t: self._planned(t, scratch) for t in tensors if t not in places})
        self.resident = {
            tensor
            for tensor, (region, _) in (reads | writes).items()
            if region == _SCRATCH and not tensor.variable and tensor.data is None
        }
        """The tensors that stay in the arena. The rest are copied in and out."""
        self.copied_in = {tensor: place for tensor, place in reads.items() if tensor not in self.resident}
        self._copied_out = {tensor: place for tensor, place in writes.items() if tensor not in self.resident}
        self.program = emulator.decode(
            payload,
            b"" if constants.data is None else constants.data.tobytes(),
            self.sizes,
            [(*place, _bytes_of(tensor)) for tensor, place in writes.items()] if alone else None,
        )

    def _pack(self, tensors: Sequence[Tensor], region: int) -> dict[Tensor, tuple[int, int]]:
        places, end = {}, 0
        for tensor in dict.fromkeys(tensors):
            places[tensor] = (region, end)
            end += aligned(_bytes_of(tensor))
        self.sizes[region] = end
        return places

    def _planned(self, tensor: Tensor, scratch: Tensor) -> tuple[int, int]:
        if tensor.offset is None:
            raise QjaxError(f"the file's OfflineMemoryAllocation gives {tensor.name} no address")
        start = tensor.offset - (scratch.offset or 0)
        if start < 0 or start > _bytes_of(scratch):
            raise QjaxError(
                f"{tensor.name} covers bytes {start} to {start + _bytes_of(tensor)} of the scratch area, "
                f"which has {_bytes_of(scratch)}"
            )
        # Vela counts only half of the result of a cast to int64. TFLM's arena makes room for all of it.
        self.sizes[_SCRATCH] = max(self.sizes[_SCRATCH], start + _bytes_of(tensor))
        return _SCRATCH, start

    def run(
        self, arena: Arena, inputs: Mapping[Tensor, np.ndarray], observe: emulator.Observer | None = None
    ) -> dict[Tensor, np.ndarray]:
        """Run on a batch. `inputs` has the tensors of `copied_in`, and the result those that are copied out."""
        shared = {
            _SCRATCH: arena.scratch[:, self.start : self.start + self.sizes[_SCRATCH]],
            _FAST_SCRATCH: arena.fast_scratch[:, : self.sizes.get(_FAST_SCRATCH, 0)],
        }
        memory = {region: np.ascontiguousarray(part) for region, part in shared.items()}
        memory |= {region: arena.fresh(size) for region, size in self.sizes.items() if region not in shared}
        for tensor, (region, start) in self.copied_in.items():
            _store(memory[region], start, tensor, inputs[tensor])
        self.program.run(memory, observe)
        for region, part in shared.items():
            part[...] = memory[region]
        return {t: _load(memory[region], start, t) for t, (region, start) in self._copied_out.items()}
