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
from qjax.targets.judging import MALFORMED

ETHOS_U = "ethos-u"
_SCRATCH, _FAST_SCRATCH, _INPUTS, _OUTPUTS = 1, 2, 3, 4
_ALIGNMENT = 16


def is_compiled(graph: Graph) -> bool:
    return any(node.op == ETHOS_U for each in (graph, *graph.subgraphs) for node in each.nodes)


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


def _bytes_of(tensor: Tensor) -> int:
    return tensor.size * tensor.dtype.itemsize


class NpuOperator:
    """Its operands are the command stream, the constants, two scratch areas, and then the tensors it reads."""

    def __init__(self, node: Node) -> None:
        if len(node.inputs) < 4 or None in node.inputs or node.inputs[0].data is None:
            raise QjaxError("it must have a command stream, constants and two scratch areas as operands")
        stream, constants, scratch, fast_scratch, *inputs = node.inputs
        payload = stream.data.tobytes()
        # An operand that the stream never reads, such as a shape that is computed, has no address.
        self.inputs: list[Tensor] = [t for t in inputs if t.offset is not None or t.scale is not None]
        # Variables, such as an LSTM's state, are updated in place.
        self.outputs: list[Tensor] = [*node.outputs, *(tensor for tensor in inputs if tensor.variable)]
        self.sizes = {_SCRATCH: _bytes_of(scratch)}
        if fast_scratch is not scratch:
            self.sizes[_FAST_SCRATCH] = _bytes_of(fast_scratch)
        self._reads: dict[Tensor, tuple[int, int]] = {}
        self._writes: dict[Tensor, tuple[int, int]] = {}
        if emulator.read_payload(payload).separate_io:
            self._reads = self._pack([tensor for tensor in self.inputs if not tensor.variable], _INPUTS)
            self._writes = self._pack([tensor for tensor in node.outputs if not tensor.variable], _OUTPUTS)
        for places, tensors in ((self._reads, self.inputs), (self._writes, self.outputs)):
            places.update({t: self._planned(t, scratch) for t in tensors if t not in places})
        self.program = emulator.decode(
            payload,
            b"" if constants.data is None else constants.data.tobytes(),
            self.sizes,
            [(*place, _bytes_of(tensor)) for tensor, place in self._writes.items()],
        )

    def _pack(self, tensors: Sequence[Tensor], region: int) -> dict[Tensor, tuple[int, int]]:
        places, end = {}, 0
        for tensor in dict.fromkeys(tensors):
            places[tensor] = (region, end)
            end += -(-_bytes_of(tensor) // _ALIGNMENT) * _ALIGNMENT
        self.sizes[region] = end
        return places

    def _planned(self, tensor: Tensor, scratch: Tensor) -> tuple[int, int]:
        if tensor.offset is None:
            raise QjaxError(f"the file's OfflineMemoryAllocation gives {tensor.name} no address")
        start = tensor.offset - (scratch.offset or 0)
        if start < 0 or start + _bytes_of(tensor) > self.sizes[_SCRATCH]:
            raise QjaxError(
                f"{tensor.name} covers bytes {start} to {start + _bytes_of(tensor)} of the scratch area, "
                f"which has {self.sizes[_SCRATCH]}"
            )
        return _SCRATCH, start

    def run(
        self, inputs: Mapping[Tensor, np.ndarray], samples: int, arena: dict[int, np.ndarray]
    ) -> dict[Tensor, np.ndarray]:
        """Its results for a batch. The scratch area stays in `arena` for the next operator, as on a device."""
        memory = {region: np.zeros((samples, size), np.uint8) for region, size in self.sizes.items()}
        memory[_SCRATCH] = arena.setdefault(self.sizes[_SCRATCH], memory[_SCRATCH])
        for tensor, (region, start) in self._reads.items():
            stored = np.ascontiguousarray(inputs[tensor], tensor.dtype).reshape(samples, tensor.size)
            memory[region][:, start : start + _bytes_of(tensor)] = stored.view(np.uint8)
        self.program.run(memory)
        results = {}
        for tensor, (region, start) in self._writes.items():
            stored = memory[region][:, start : start + _bytes_of(tensor)].copy()
            results[tensor] = stored.view(tensor.dtype).reshape(samples, *tensor.shape)
        return results
