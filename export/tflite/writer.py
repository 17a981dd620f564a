"""From a graph to a `.tflite` flatbuffer."""

import copy
import itertools
import struct
from collections.abc import Mapping, Sequence

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Signature, Tensor
from qjax.graph.blame import blaming
from qjax.graph.names import unique_names

from . import limits
from .attachments import with_attachments
from .options import operator_code, write_attrs
from .types import IDENTIFIER, MEMORY_PLAN, PACKED, TYPE_CODES, pack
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


def _stored_tensors(graph: Graph) -> list[Tensor]:
    return list(dict.fromkeys((*graph.tensors, *(t for node in graph.nodes for t in node.intermediates))))


def _stored_bytes(tensor: Tensor) -> bytes:
    if tensor.data is None:
        return b""
    data = np.asarray(tensor.data, tensor.dtype)
    return pack(data, tensor.file_type) if tensor.file_type in PACKED else data.tobytes()


class _Writer:
    """What the subgraphs of a file share."""

    def __init__(self, model: Graph) -> None:
        self.main, self.graphs = model, (model, *model.subgraphs)
        self.buffers: dict[bytes, int] = {b"": 0}
        self.codes: dict[tuple[int, str | None, int], int] = {}

    def buffer(self, data: bytes) -> int:
        return self.buffers.setdefault(data, len(self.buffers))

    def tensor(self, tensor: Tensor, name: str) -> schema.TensorT:
        if tensor.encoding is not None:
            stored = copy.copy(tensor.encoding.stored[0])
            stored.name, stored.buffer = name, self.buffer(tensor.encoding.stored[1])
            if getattr(stored.quantization, "detailsType", 0) > schema.QuantizationDetails.CustomQuantization:
                raise QjaxError(f"{tensor.name} keeps its scales in other tensors, which qjax cannot write")
            return stored
        stored = schema.TensorT(name=name, shape=list(tensor.shape), isVariable=tensor.variable, hasRank=True)
        stored.buffer = self.buffer(_stored_bytes(tensor))
        stored.type = vars(schema.TensorType).get(tensor.file_type or "", TYPE_CODES.get(tensor.dtype))
        if stored.type is None:
            raise QjaxError(f"{tensor.name} has the type {tensor.dtype}, which a .tflite file cannot hold")
        signature = tensor.shape_signature or ()
        if signature and tensor.shape[:1] != (1,):
            # Vela takes a leading -1 for 1, whatever the shape says. LiteRT works the size out anyway.
            signature = (*tensor.shape[:1], *signature[1:])
        if -1 in signature and len(signature) == len(tensor.shape):
            stored.shapeSignature = np.where(np.equal(signature, -1), -1, tensor.shape).tolist()
        if tensor.scale is not None:
            stored.quantization = schema.QuantizationParametersT()
            stored.quantization.scale = np.atleast_1d(np.asarray(tensor.scale, np.float32))
            stored.quantization.zeroPoint = np.atleast_1d(np.asarray(tensor.zero_point, np.int64))
            stored.quantization.quantizedDimension = tensor.axis
        return stored

    def operator(self, node: Node, indices: Mapping[Tensor | None, int]) -> schema.OperatorT:
        operator = schema.OperatorT()
        operator.inputs = [indices[tensor] for tensor in node.inputs]
        operator.outputs = [indices[tensor] for tensor in node.outputs]
        operator.intermediates = [indices[tensor] for tensor in node.intermediates] or None
        with blaming(node):
            if "custom_options" in node.attrs:
                code: tuple[int, str | None, int] = schema.BuiltinOperator.CUSTOM, node.op, node.version
                operator.customOptions = np.frombuffer(node.attrs["custom_options"], np.uint8)
            else:
                code = operator_code(node.op), None, version(node)
                write_attrs(node, operator)
        operator.opcodeIndex = self.codes.setdefault(code, len(self.codes))
        return operator

    def subgraph(
        self, graph: Graph, names: Mapping[Tensor, str]
    ) -> tuple[schema.SubGraphT, list[schema.SignatureDefT]]:
        """The table, and its signatures."""
        tensors = _stored_tensors(graph)
        indices: dict[Tensor | None, int] = {tensor: index for index, tensor in enumerate(tensors)}
        indices[None] = -1
        table = schema.SubGraphT()
        table.name, table.tensors = graph.name, [self.tensor(tensor, names[tensor]) for tensor in tensors]
        table.inputs, table.outputs = ([indices[t] for t in side] for side in (graph.inputs, graph.outputs))
        table.operators = [self.operator(node, indices) for node in graph.nodes]
        signatures = graph.signatures
        if graph is self.main and not any(other.signatures for other in self.graphs):
            sides = ({names[t]: i for i, t in enumerate(side)} for side in (graph.inputs, graph.outputs))
            signatures = (Signature("serving_default", *sides),)
        return table, [_signature(signature, table, self.graphs.index(graph)) for signature in signatures]

    def metadata(self) -> dict[str, bytes]:
        metadata = dict(self.main.metadata)
        offsets = [-1 if t.offset is None else t.offset for g in self.graphs for t in _stored_tensors(g)]
        if max(offsets, default=-1) >= 0:
            header = [0, len(self.graphs), len(offsets)]
            metadata[MEMORY_PLAN] = np.array(header + offsets, np.int32).tobytes()
        return metadata

    def model(self) -> schema.ModelT:
        # Inputs and outputs have first claim to a name.
        ordered = (t for g in self.graphs for t in (*g.inputs, *g.outputs, *_stored_tensors(g)))
        names = unique_names(dict.fromkeys(ordered))
        tables, signatures = zip(*(self.subgraph(graph, names) for graph in self.graphs), strict=True)
        model = schema.ModelT(version=3, description=self.main.description or "qjax", subgraphs=list(tables))
        model.operatorCodes = [_operator_code(*key) for key in self.codes]
        model.signatureDefs = list(itertools.chain(*signatures))
        model.metadata = [schema.MetadataT(name, self.buffer(data)) for name, data in self.metadata().items()]
        limits.require(sum(map(len, self.buffers)), limits.FILE_BYTES, "the bytes of the model's constants")
        model.buffers = [_AlignedBuffer(data) for data in self.buffers]
        return model


def _signature(signature: Signature, subgraph: schema.SubGraphT, index: int) -> schema.SignatureDefT:
    def entries(positions: Mapping[str, int], tensors: Sequence[int]) -> list[schema.TensorMapT]:
        if not all(position in range(len(tensors)) for position in positions.values()):
            raise QjaxError(f"signature {signature.key} names an input or output that the graph lacks")
        return [schema.TensorMapT(name, tensors[position]) for name, position in positions.items()]

    inputs, outputs = entries(signature.inputs, subgraph.inputs), entries(signature.outputs, subgraph.outputs)
    return schema.SignatureDefT(inputs, outputs, signatureKey=signature.key, subgraphIndex=index)


def _operator_code(builtin: int, custom: str | None, op_version: int) -> schema.OperatorCodeT:
    old_code = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(old_code, customCode=custom, version=op_version, builtinCode=builtin)


def write(graph: Graph) -> bytes:
    """The bytes of the `.tflite` file for a graph, exactly as it is. It may be malformed."""
    model, builder = _Writer(graph).model(), flatbuffers.Builder(1024)
    try:
        builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    except (OverflowError, TypeError, struct.error) as error:
        raise QjaxError(
            f"an attribute or a size does not fit its field in a .tflite file ({error})"
        ) from error
    return with_attachments(bytes(builder.Output()), graph.attachments)
