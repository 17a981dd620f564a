"""How large an arena TFLM needs: its plan for the tensors, and a bound on its own records.

The size holds for the reference kernels and for each build of CMSIS-NN. The records are counted for 64-bit
pointers, so that the same size works on a PC, and a 32-bit board has some to spare.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..tflite.types import MEMORY_PLAN
from . import kernel_memory
from .kernel_memory import Kernels, Step, aligned, ints, tensor_bytes
from .operators import operator_name, variable_count

CACHE_LINE = 32
"""Arm's driver cleans and invalidates the data cache by whole lines of this many bytes."""
_INTERPRETER, _PER_TENSOR, _PER_PORT, _PER_VARIABLE = 768, 24, 128, 64
"""Bytes that are kept for the interpreter's life."""
_WHILE_PLANNING = 48
"""Bytes for each buffer while the plan is made, in the space that the tensors take later."""


@dataclasses.dataclass(frozen=True)
class _Buffer:
    size: int
    first: int
    last: int
    offset: int = -1
    """Where a compiler put it, or -1."""


def _steps(model: schema.ModelT, graph: schema.SubGraphT) -> Iterator[Step]:
    for operator in graph.operators or ():
        inputs, outputs = (
            [graph.tensors[index] if index >= 0 else None for index in ints(side)]
            for side in (operator.inputs, operator.outputs)
        )
        yield Step(operator_name(model, operator), inputs, outputs, operator.builtinOptions)


def _buffers(
    model: schema.ModelT, graph: schema.SubGraphT, offsets: Sequence[int], kernels: Kernels
) -> list[_Buffer]:
    """The tensors that live in the arena and the kernels' scratch, in the order that TFLM lists them."""
    operators = graph.operators or ()
    first = dict.fromkeys(ints(graph.inputs), 0)
    last = dict(first)
    for time, operator in enumerate(operators, 1):
        for index in ints(operator.outputs):
            first.setdefault(index, time)
        last.update(dict.fromkeys(ints(operator.inputs) + ints(operator.outputs), time))
    last.update(dict.fromkeys(ints(graph.outputs), len(operators)))
    buffers = []
    for index, tensor in enumerate(graph.tensors):
        data = model.buffers[tensor.buffer].data
        offset = offsets[index] if index < len(offsets) else -1
        if (data is None or not len(data)) and (offset >= 0 or not tensor.isVariable):
            buffers.append(_Buffer(tensor_bytes(tensor), first.get(index, -1), last.get(index, -1), offset))
    for time, step in enumerate(_steps(model, graph), 1):
        buffers += [_Buffer(aligned(int(size)), time, time) for size in kernel_memory.scratch(step, kernels)]
    return buffers


def _planned_size(buffers: Sequence[_Buffer]) -> int:
    """The largest buffer goes first, the later of two equals first, each into the lowest gap that fits."""
    placed = [buffer for buffer in buffers if buffer.offset >= 0]
    for buffer in sorted((b for b in reversed(buffers) if b.offset < 0), key=lambda b: -b.size):
        offset = 0
        alive = (other for other in placed if other.first <= buffer.last and buffer.first <= other.last)
        for other in sorted(alive, key=lambda b: b.offset):
            if other.offset - offset >= buffer.size:
                break
            offset = max(offset, other.offset + other.size)
        placed.append(dataclasses.replace(buffer, offset=offset))
    return max((buffer.offset + buffer.size for buffer in placed), default=0)


def _compilers_offsets(model: schema.ModelT) -> list[int]:
    for entry in model.metadata or ():
        if entry.name == MEMORY_PLAN.encode():
            return np.frombuffer(bytes(model.buffers[entry.buffer].data), np.int32)[3:].tolist()
    return []


def _need(model: schema.ModelT, kernels: Kernels) -> int:
    offsets, planned, planning = _compilers_offsets(model), 0, 0
    kept = _INTERPRETER + _PER_VARIABLE * variable_count(model)
    for graph in model.subgraphs:
        buffers = _buffers(model, graph, offsets, kernels)
        offsets = offsets[len(graph.tensors) :]
        planned += _planned_size(buffers)
        planning += _WHILE_PLANNING * (len(graph.tensors) + len(buffers))
        kept += _PER_TENSOR * len(graph.tensors) + _PER_PORT * len(ints(graph.inputs) + ints(graph.outputs))
        kept += sum(tensor_bytes(tensor) for tensor in graph.tensors if tensor.isVariable)
        for step in _steps(model, graph):
            kept += kernel_memory.kept(step, kernels)
            # A kernel's preparation holds a full record of each operand, with its zero points.
            operands = [tensor for tensor in (*step.inputs, *step.outputs) if tensor and tensor.quantization]
            planning = max(planning, sum(160 + 4 * np.size(t.quantization.scale) for t in operands))
    return max(planned, int(planning)) + kept


def arena_size(model: schema.ModelT) -> int:
    """Bytes that are enough for an unpacked flatbuffer with any of the kernels, in whole cache lines."""
    return aligned(max(_need(model, kernels) for kernels in Kernels), CACHE_LINE)


def fast_scratch_size(model: schema.ModelT) -> int:
    """Bytes of fast memory that the NPU's driver must be given, apart from the arena."""
    sizes = [0]
    for graph in model.subgraphs:
        for step in _steps(model, graph):
            if step.op != "ethos-u" or len(step.inputs) < 4 or None in step.inputs[2:4]:
                continue
            scratch, fast = step.inputs[2:4]
            # Where the two are one buffer, Vela 5 lists one tensor twice. Older versions list a copy of the
            # same size, with the subgraph's name before its own.
            is_copy = tensor_bytes(fast) == tensor_bytes(scratch) and fast.name != b"scratch_fast"
            sizes.append(0 if is_copy else tensor_bytes(fast))
    return max(sizes)
