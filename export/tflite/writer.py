"""From a graph to a `.tflite` flatbuffer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.graph import Graph, Node, Signature, Tensor

from .options import write_attrs
from .types import IDENTIFIER, MEMORY_PLAN, TYPE_CODES
from .versions import version

ALIGNMENT = 16
"""Devices read weights in place, with vector loads and DMA."""


class _AlignedBuffer:
    def __init__(self, data: bytes = b"") -> None:
        self.data = data

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data:
            builder.Prep(ALIGNMENT, len(self.data))
            vector = builder.CreateByteVector(self.data)
        schema.BufferStart(builder)
        if self.data:
            schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def unique_names(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """Each tensor's name, with a suffix where it is taken. Vela reports by name."""
    names: dict[Tensor, str] = {}
    tensors = list(tensors)
    wanted, taken = {tensor.name for tensor in tensors}, set()
    counts: dict[str, int] = {}
    for tensor in tensors:
        name = tensor.name
        while not name or name in taken or (name != tensor.name and name in wanted):
            counts[tensor.name] = counts.get(tensor.name, 0) + 1
            name = f"{tensor.name or 'tensor'}_{counts[tensor.name]}"
        taken.add(name)
        names[tensor] = name
    return names


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.names = unique_names(dict.fromkeys((*graph.inputs, *graph.outputs, *graph.tensors)))
        self.indices = {tensor: index for index, tensor in enumerate(graph.tensors)}
        self.buffers: dict[bytes, int] = {b"": 0}
        self.codes: dict[tuple[str, bool, int], int] = {}

    def buffer(self, data: bytes) -> int:
        return self.buffers.setdefault(data, len(self.buffers))

    def indices_of(self, tensors: Sequence[Tensor | None]) -> list[int]:
        return [-1 if tensor is None else self.indices[tensor] for tensor in tensors]

    def tensor(self, tensor: Tensor) -> Any:
        stored = schema.TensorT()
        stored.name, stored.shape, stored.type = (
            self.names[tensor],
            list(tensor.shape),
            TYPE_CODES[tensor.dtype],
        )
        stored.isVariable, stored.hasRank = tensor.variable, True
        if tensor.data is not None:
            stored.buffer = self.buffer(np.asarray(tensor.data, tensor.dtype).tobytes())
        if tensor.scale is not None:
            stored.quantization = schema.QuantizationParametersT()
            stored.quantization.scale = np.atleast_1d(np.asarray(tensor.scale, np.float32))
            stored.quantization.zeroPoint = np.atleast_1d(np.asarray(tensor.zero_point, np.int64))
            stored.quantization.quantizedDimension = tensor.axis
        return stored

    def operator(self, node: Node) -> Any:
        operator = schema.OperatorT()
        custom = "custom_options" in node.attrs
        operator.opcodeIndex = self.codes.setdefault((node.op, custom, version(node)), len(self.codes))
        operator.inputs, operator.outputs = self.indices_of(node.inputs), self.indices_of(node.outputs)
        attrs = dict(node.attrs)
        if node.op == "DEPTHWISE_CONV_2D":
            attrs.setdefault("depth_multiplier", node.inputs[1].shape[-1] // max(node.inputs[0].shape[-1], 1))
        if custom:
            operator.customOptions = np.frombuffer(attrs["custom_options"], np.uint8)
        else:
            write_attrs(node.op, attrs, operator)
        return operator

    def signature(self, signature: Signature) -> Any:
        def entries(positions: Mapping[str, int], tensors: Sequence[Tensor]) -> list[Any]:
            return [schema.TensorMapT(name, self.indices[tensors[i]]) for name, i in positions.items()]

        definition = schema.SignatureDefT()
        definition.signatureKey = signature.key
        definition.inputs = entries(signature.inputs, self.graph.inputs)
        definition.outputs = entries(signature.outputs, self.graph.outputs)
        return definition

    def default_signature(self) -> Signature:
        sides = (self.graph.inputs, self.graph.outputs)
        inputs, outputs = ({self.names[tensor]: i for i, tensor in enumerate(side)} for side in sides)
        return Signature("serving_default", inputs, outputs)

    def metadata(self) -> dict[str, bytes]:
        metadata = dict(self.graph.metadata)
        offsets = [-1 if tensor.offset is None else tensor.offset for tensor in self.graph.tensors]
        if max(offsets, default=-1) >= 0:
            metadata[MEMORY_PLAN] = np.array([0, 1, len(offsets), *offsets], np.int32).tobytes()
        return metadata

    def model(self) -> Any:
        graph = self.graph
        subgraph = schema.SubGraphT()
        subgraph.name, subgraph.tensors = graph.name, [self.tensor(tensor) for tensor in graph.tensors]
        subgraph.inputs, subgraph.outputs = self.indices_of(graph.inputs), self.indices_of(graph.outputs)
        subgraph.operators = [self.operator(node) for node in graph.nodes]
        model = schema.ModelT()
        model.version, model.description, model.subgraphs = 3, graph.description or "qjax", [subgraph]
        model.operatorCodes = [_operator_code(*key) for key in self.codes]
        model.signatureDefs = [self.signature(s) for s in graph.signatures or [self.default_signature()]]
        model.metadata = [schema.MetadataT(name, self.buffer(data)) for name, data in self.metadata().items()]
        model.buffers = [_AlignedBuffer(data) for data in self.buffers]
        return model


def _operator_code(op: str, custom: bool, op_version: int) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, "CUSTOM" if custom else op)
    code.deprecatedBuiltinCode = min(
        code.builtinCode, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
    )
    code.customCode, code.version = op if custom else None, op_version
    return code


def write(graph: Graph) -> bytes:
    """The bytes of the `.tflite` file for a graph."""
    builder = flatbuffers.Builder(1024)
    builder.Finish(_Writer(graph).model().Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())
