"""From a `.tflite` flatbuffer to a graph."""

import struct
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Signature, Tensor

from .options import OPERATOR_NAMES, read_attrs
from .types import DTYPES, IDENTIFIER, MEMORY_PLAN


def read(data: bytes, arithmetic: str = "tflm") -> Graph:
    """The graph in the bytes of a `.tflite` file."""
    if data[4:8] != IDENTIFIER:
        raise QjaxError("it is not a TensorFlow Lite model: bytes 4 to 7 are not 'TFL3'")
    try:
        return _graph(schema.ModelT.InitFromPackedBuf(data), arithmetic)
    except (struct.error, IndexError, KeyError, TypeError, ValueError) as error:
        raise QjaxError(f"the model is damaged or cut short ({error})") from None


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _ints(vector: Any) -> list[int]:
    return [] if vector is None else [int(value) for value in vector]


def _buffer(model: Any, index: int) -> bytes:
    data = model.buffers[index].data
    return b"" if data is None else bytes(data)


def _tensor(model: Any, tensor: Any, offset: int) -> Tensor:
    shape, dtype = tuple(_ints(tensor.shape)), DTYPES[tensor.type]
    stored = _buffer(model, tensor.buffer)
    data = np.frombuffer(stored, dtype).reshape(shape) if stored else None
    scale, zero_point, axis = None, None, 0
    quantization = tensor.quantization
    if quantization and dtype.kind in "iu" and np.size(quantization.scale) and quantization.scale is not None:
        scale, zero_point = quantization.scale, _ints(quantization.zeroPoint) or 0
        # Some converters give a bias the channel axis of its weights.
        axis = quantization.quantizedDimension if len(shape) > 1 else 0
    name = _text(tensor.name)
    return Tensor(
        name, shape, dtype, scale, zero_point, axis, data, tensor.isVariable, None if offset < 0 else offset
    )


def _node(model: Any, operator: Any, tensors: list[Tensor]) -> Node:
    code = model.operatorCodes[operator.opcodeIndex]
    op = OPERATOR_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
    if op == "CUSTOM":
        options = operator.customOptions
        op, attrs = _text(code.customCode), {"custom_options": b"" if options is None else bytes(options)}
    else:
        attrs = read_attrs(op, operator)
    inputs = tuple(None if index < 0 else tensors[index] for index in _ints(operator.inputs))
    return Node(op, inputs, tuple(tensors[index] for index in _ints(operator.outputs)), attrs)


def _signature(definition: Any, subgraph: Any) -> Signature:
    def positions(entries: Any, indices: Any) -> dict[str, int]:
        return {_text(entry.name): _ints(indices).index(entry.tensorIndex) for entry in entries or ()}

    inputs, outputs = (
        positions(definition.inputs, subgraph.inputs),
        positions(definition.outputs, subgraph.outputs),
    )
    return Signature(_text(definition.signatureKey), inputs, outputs)


def _graph(model: Any, arithmetic: str) -> Graph:
    subgraph = model.subgraphs[0]
    metadata = {_text(entry.name): _buffer(model, entry.buffer) for entry in model.metadata or ()}
    offsets = dict(enumerate(np.frombuffer(metadata.pop(MEMORY_PLAN, b""), np.int32)[3:].tolist()))
    tensors = [_tensor(model, tensor, offsets.get(i, -1)) for i, tensor in enumerate(subgraph.tensors)]
    return Graph(
        tuple(tensors[index] for index in _ints(subgraph.inputs)),
        tuple(tensors[index] for index in _ints(subgraph.outputs)),
        tuple(_node(model, operator, tensors) for operator in subgraph.operators or ()),
        name=_text(subgraph.name),
        arithmetic=arithmetic,
        signatures=tuple(_signature(d, subgraph) for d in model.signatureDefs or () if d.subgraphIndex == 0),
        metadata=metadata,
        description=_text(model.description),
    )
