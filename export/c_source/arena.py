"""How large an arena TFLM needs: its plan for the tensors, and a bound on its own records.

The records are counted for 64-bit pointers and the reference kernels, so a 32-bit board has some to spare.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..tflite.types import DTYPES, MEMORY_PLAN
from .operators import operator_name

ALIGNMENT = 16
_INTERPRETER, _PER_TENSOR, _PER_OPERATOR, _PER_PORT, _PER_CHANNEL = 1024, 24, 144, 128, 8
"""Bytes that are kept for the interpreter's life."""
_WHILE_PLANNING = 48
"""Bytes for each buffer while the plan is made, in the space that the tensors take later."""
_PER_KERNEL = 96
_WITHOUT_A_RECORD = (
    *(
        "ASSIGN_VARIABLE",
        "PACK",
        "READ_VARIABLE",
        "RESHAPE",
        "SLICE",
        "SPLIT",
        "SPLIT_V",
        "TRANSPOSE",
        "UNPACK",
    ),
    "VAR_HANDLE",
)
_CHANNEL_WISE = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


@dataclasses.dataclass(frozen=True)
class _Buffer:
    size: int
    first: int
    last: int
    offset: int = -1
    """Where a compiler put it, or -1."""


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _ints(vector: Any) -> list[int]:
    return [] if vector is None else [int(value) for value in vector]


def _count(tensor: Any) -> int:
    return math.prod(_ints(tensor.shape))


def _bytes(tensor: Any) -> int:
    return _aligned(_count(tensor) * (DTYPES.get(tensor.type, np.dtype(np.int32)).itemsize or 4))


def _scratch(op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[int]:
    """The buffers that a kernel asks for while it runs."""
    if op == "TRANSPOSE_CONV":
        return [_count(outputs[0]) * (8 if DTYPES[outputs[0].type] == np.int16 else 4)]
    if op in ("MEAN", "SUM"):
        return [4 * _count(outputs[0]), 32, 32]
    if op in ("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL", "MIRROR_PAD"):
        return [32, 32]
    if op == "SVDF":
        return [4 * inputs[0].shape[0] * inputs[1].shape[0], 4 * _count(outputs[0])]
    if op == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        return [_bytes(inputs[19])] * 4
    if op == "TFLite_Detection_PostProcess":
        boxes, detections = inputs[0].shape[1], _count(outputs[1])
        return [4 * _count(inputs[1]), 16 * boxes, *[4 * (boxes + detections)] * 9]
    if op in ("ethos-u", "ADD_N"):
        return [8 * (len(inputs) + len(outputs))] * 2
    if op in _CHANNEL_WISE and _is_int4(inputs[1]):
        return [_count(inputs[1])]
    return []


def _is_int4(tensor: Any) -> bool:
    return str(DTYPES.get(tensor.type)) == "int4"


def _kept(op: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
    """What a kernel keeps beyond its fixed record."""
    if op == "FULLY_CONNECTED" and (not inputs[1].quantization or np.size(inputs[1].quantization.scale) < 2):
        return 0
    if op in _CHANNEL_WISE:
        return 2 * ALIGNMENT + _PER_CHANNEL * int(outputs[0].shape[-1])
    if op == "SOFTMAX" and DTYPES[inputs[0].type] == np.int16:
        return 2 * _aligned(2 * 513)
    if op == "BATCH_MATMUL":
        return _bytes(inputs[0]) + _bytes(inputs[1]) + 256
    if op == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        return 1024
    if op == "ASSIGN_VARIABLE":
        return _bytes(inputs[1])
    # Several elementwise kernels keep a table.
    return _aligned(2 * 513) if op in ("EXP", "ELU", "RSQRT", "LOG") else 0


def _steps(model: Any, graph: Any) -> Iterator[tuple[str, list[Any], list[Any]]]:
    for operator in graph.operators or ():
        inputs, outputs = (
            [graph.tensors[index] if index >= 0 else None for index in _ints(side)]
            for side in (operator.inputs, operator.outputs)
        )
        yield operator_name(model, operator), inputs, outputs


def _buffers(model: Any, graph: Any, offsets: Sequence[int]) -> list[_Buffer]:
    """The tensors that live in the arena and the kernels' scratch, in the order that TFLM lists them."""
    operators = graph.operators or ()
    first = dict.fromkeys(_ints(graph.inputs), 0)
    last = dict(first)
    for time, operator in enumerate(operators, 1):
        for index in _ints(operator.outputs):
            first.setdefault(index, time)
        last.update(dict.fromkeys(_ints(operator.inputs) + _ints(operator.outputs), time))
    last.update(dict.fromkeys(_ints(graph.outputs), len(operators)))
    buffers = []
    for index, tensor in enumerate(graph.tensors):
        data = model.buffers[tensor.buffer].data
        offset = offsets[index] if index < len(offsets) else -1
        if (data is None or not len(data)) and (offset >= 0 or not tensor.isVariable):
            buffers.append(_Buffer(_bytes(tensor), first.get(index, -1), last.get(index, -1), offset))
    for time, step in enumerate(_steps(model, graph), 1):
        buffers += [_Buffer(_aligned(int(size)), time, time) for size in _scratch(*step)]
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


def _compilers_offsets(model: Any) -> list[int]:
    for entry in model.metadata or ():
        if entry.name == MEMORY_PLAN.encode():
            return np.frombuffer(bytes(model.buffers[entry.buffer].data), np.int32)[3:].tolist()
    return []


def arena_size(model: Any) -> int:
    """Bytes that are enough for an unpacked flatbuffer."""
    offsets, planned, planning, kept = _compilers_offsets(model), 0, 0, _INTERPRETER
    for graph in model.subgraphs:
        buffers = _buffers(model, graph, offsets)
        offsets = offsets[len(graph.tensors) :]
        planned += _planned_size(buffers)
        planning += _WHILE_PLANNING * (len(graph.tensors) + len(buffers))
        kept += _PER_TENSOR * len(graph.tensors) + _PER_PORT * len(_ints(graph.inputs) + _ints(graph.outputs))
        kept += sum(_bytes(tensor) for tensor in graph.tensors if tensor.isVariable)
        for op, inputs, outputs in _steps(model, graph):
            kept += _PER_OPERATOR + _PER_KERNEL * (op not in _WITHOUT_A_RECORD) + _kept(op, inputs, outputs)
            # A kernel's preparation holds a full record of each operand, with its zero points.
            operands = [tensor for tensor in (*inputs, *outputs) if tensor and tensor.quantization]
            planning = max(planning, sum(160 + 4 * np.size(t.quantization.scale) for t in operands))
    return _aligned(max(planned, int(planning)) + kept)
