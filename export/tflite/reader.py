"""From a `.tflite` flatbuffer to a graph. Nothing in the file is trusted."""

import math
import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Signature, Tensor
from qjax.graph.expand.weights import Sparse
from qjax.graph.ir import Encoding
from qjax.graph.layer_names import with_short_names
from qjax.graph.passes.shapes import with_inferred_shapes
from qjax.graph.verify import verify_order

from . import limits, sparsity
from .attachments import read_attachments
from .options import names_of, operator_name, read_attrs
from .types import DTYPES, IDENTIFIER, MEMORY_PLAN, PACKED, unpack

T = TypeVar("T")
_Quantization = tuple[np.ndarray | None, np.ndarray | int | None, int]
"""The scales, the zero points and their axis."""

_TYPE_NAMES = names_of(schema.TensorType)


def read(data: bytes, arithmetic: str) -> Graph:
    if data[4:8] != IDENTIFIER:
        raise QjaxError("it is not a TensorFlow Lite model: bytes 4 to 7 are not 'TFL3'")
    limits.require(len(data), limits.FILE_BYTES, "its size in bytes")
    try:
        return _Reader(data, arithmetic).graph()
    except (struct.error, IndexError, OverflowError, TypeError, ValueError) as error:
        raise QjaxError("the model is cut short or damaged: part of it lies outside the file") from error


def _pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise QjaxError(f"the model is damaged: it refers to {what} {index}, and has {len(items)}")
    return items[index]


class _Reader:
    def __init__(self, data: bytes, arithmetic: str) -> None:
        self.data, self.arithmetic = data, arithmetic
        self.budget = limits.Budget(len(data))
        self.model = schema.Model.GetRootAs(data)
        if self.model.Version() != 3:
            raise QjaxError(f"its schema has version {self.model.Version()}, and must have version 3")
        self.buffers = [self.buffer(table) for table in self.tables(self.model, "Buffers")]
        self.codes = [self.code(table) for table in self.tables(self.model, "OperatorCodes")]
        self.metadata = {
            self.text(entry.Name()): self.copied(_pick(self.buffers, entry.Buffer(), "buffer"))
            for entry in self.tables(self.model, "Metadata")
        }
        if "COMPRESSION_METADATA" in self.metadata:
            raise QjaxError("it has TFLM's compressed tensors: use the model from before compression")
        plan = self.metadata.pop(MEMORY_PLAN, b"")
        self.offsets = iter(np.frombuffer(plan, np.int32)[3 : 3 + limits.TENSORS].tolist())
        self.decoded: dict[tuple[int, int], np.ndarray] = {}
        self.dense_bytes = 0

    def tables(self, parent: object, field: str, limit: int = limits.TENSORS) -> list[Any]:
        """The entries of a vector of tables, whose type depends on `field`."""
        count = getattr(parent, f"{field}Length")()
        if 4 * count > len(self.data):
            raise IndexError(field)
        self.budget.count(field.lower(), count, limit)
        return [getattr(parent, field)(index) for index in range(count)]

    def vector(self, parent: object, field: str) -> np.ndarray:
        if getattr(parent, f"{field}IsNone")():
            return np.zeros(0, np.uint8)
        vector = getattr(parent, f"{field}AsNumpy")()
        self.budget.spend(vector.nbytes)
        return vector

    def copied(self, stored: np.ndarray) -> bytes:
        self.budget.spend(stored.nbytes)
        return stored.tobytes()

    def text(self, value: bytes | None) -> str:
        self.budget.spend(len(value or b""))
        return (value or b"").decode(errors="replace")

    def beyond(self, offset: int, size: int) -> np.ndarray:
        """Large models keep their bytes after the flatbuffer."""
        return np.frombuffer(self.data, np.uint8, size, offset)

    def buffer(self, table: schema.Buffer) -> np.ndarray:
        if table.Offset() > 1:
            return self.beyond(table.Offset(), table.Size())
        return np.zeros(0, np.uint8) if table.DataIsNone() else table.DataAsNumpy()

    def code(self, table: schema.OperatorCode) -> tuple[str, bool, int]:
        op = operator_name(max(table.BuiltinCode(), table.DeprecatedBuiltinCode()))
        return self.text(table.CustomCode()) if op == "CUSTOM" else op, op == "CUSTOM", table.Version()

    def values(self, table: schema.Tensor, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        stored, file_type, size = self.buffers[table.Buffer()], _TYPE_NAMES[table.Type()], math.prod(shape)
        bits = PACKED[file_type][1] if file_type in PACKED else 8 * dtype.itemsize
        if stored.size != -(-size * bits // 8):
            raise QjaxError(
                f"the model is damaged: tensor {name} is {file_type.lower()}{list(shape)},"
                f" and its buffer has {stored.size} bytes"
            )
        key = table.Buffer(), table.Type()
        if key not in self.decoded:
            self.budget.spend(stored.size)
            if file_type in PACKED:
                self.decoded[key] = unpack(stored, file_type)
            elif dtype.kind == "b":
                self.decoded[key] = stored != 0
            else:
                self.decoded[key] = np.require(stored.view(dtype), None, "A")
        return self.decoded[key][:size].reshape(shape)

    def quantization(self, table: schema.QuantizationParameters, name: str, rank: int) -> _Quantization:
        scale, zero_point = self.vector(table, "Scale"), self.vector(table, "ZeroPoint")
        # Converters write the scale 0 for integers that are not quantized.
        if scale.size <= 1 and not scale.any():
            return None, None, 0
        if zero_point.size not in (0, 1, scale.size):
            raise QjaxError(f"tensor {name} has {scale.size} scales and {zero_point.size} zero points")
        # Some give a bias the channel axis of its weights.
        return scale, zero_point if zero_point.size else 0, table.QuantizedDimension() if rank > 1 else 0

    def encoding(self, table: schema.Tensor, file_type: str) -> Encoding | None:
        sparse, quantization = table.Sparsity(), table.Quantization()
        if quantization and quantization.DetailsType():
            kind = "quantized in blocks or by a custom scheme"
        elif table.Type() not in DTYPES and file_type not in (*PACKED, "RESOURCE"):
            kind = f"of type {file_type}"
        elif sparse:
            kind = "sparse"
        else:
            return None
        limits.require(sparse.DimMetadataLength() if sparse else 0, 2 * limits.RANK, "sparse axes")
        limits.require(table.VariantTensorsLength(), limits.RANK, "the types in a variant")
        return Encoding(kind, (schema.TensorT.InitFromObj(table), self.copied(self.buffers[table.Buffer()])))

    def sparse(self, table: schema.Tensor, name: str, shape: tuple[int, ...], encoding: Encoding) -> Sparse:
        dtype, (stored, data) = DTYPES[table.Type()], encoding.stored
        self.dense_bytes += math.prod(shape) * dtype.itemsize
        limits.require(
            self.dense_bytes, limits.DENSE_BYTES, f"the dense bytes of {name} and earlier sparse tensors"
        )
        values, dense = np.frombuffer(data, dtype, len(data) // dtype.itemsize), np.zeros(shape, dtype)
        self.budget.spend(sparsity.index_count(stored.sparsity))
        dense.reshape(-1)[sparsity.positions(stored.sparsity, shape, values.size, name)] = values
        quantization: _Quantization = (None, None, 0)
        if dtype.kind in "iu" and table.Quantization():
            quantization = self.quantization(table.Quantization(), name, len(shape))
        return Sparse(encoding.kind, encoding.stored, Tensor(name, shape, dtype, *quantization, data=dense))

    def tensor(self, table: schema.Tensor, is_computed: bool) -> Tensor:
        name, stored = self.text(table.Name()), _pick(self.buffers, table.Buffer(), "buffer")
        limits.require(max(table.ShapeLength(), table.ShapeSignatureLength()), limits.RANK, f"axes of {name}")
        shape, signature = (tuple(self.vector(table, part).tolist()) for part in ("Shape", "ShapeSignature"))
        if min(shape, default=0) < 0 and is_computed:
            # Some converters leave an open size in the shape itself.
            shape, signature = tuple(1 if size == -1 else size for size in shape), shape
        if min(shape, default=0) < 0:
            raise QjaxError(f"the model is damaged: tensor {name} has the shape {list(shape)}")
        limits.require_shape(shape, name)
        if table.Type() not in _TYPE_NAMES:
            raise QjaxError(f"tensor {name} has the type {table.Type()}, which this LiteRT does not know")
        if table.ExternalBuffer():
            raise QjaxError(
                f"tensor {name} is stored in another file: convert the model with its weights inside"
            )
        file_type = _TYPE_NAMES[table.Type()]
        dtype = PACKED[file_type][0] if file_type in PACKED else DTYPES.get(table.Type(), np.dtype(np.int32))
        encoding, data = self.encoding(table, file_type), None
        if encoding and encoding.kind == "sparse" and table.Type() in DTYPES and not is_computed:
            encoding = self.sparse(table, name, shape, encoding)
        quantization: _Quantization = (None, None, 0)
        if not (is_computed or table.IsVariable() or encoding) and (stored.size or 0 in shape):
            data = self.values(table, name, shape, dtype)
        if dtype.kind in "iu" and not encoding and table.Quantization():
            quantization = self.quantization(table.Quantization(), name, len(shape))
        offset = next(self.offsets, -1)
        return Tensor(
            name,
            shape,
            dtype,
            *quantization,
            data=data,
            variable=table.IsVariable(),
            offset=None if offset < 0 else offset,
            file_type=None if table.Type() in DTYPES else file_type,
            shape_signature=signature if len(signature) == len(shape) else shape,
            encoding=encoding,
        )

    def indices(self, parent: object, field: str) -> list[int]:
        limits.require(getattr(parent, f"{field}Length")(), limits.TENSORS, f"the count of {field.lower()}")
        return self.vector(parent, field).tolist()

    def node(self, table: schema.Operator, tensors: list[Tensor]) -> Node:
        op, is_custom, version = _pick(self.codes, table.OpcodeIndex(), "operator code")
        if not is_custom:
            attrs = read_attrs(op, table, self.budget)
        elif table.LargeCustomOptionsOffset() > 1:
            stored = self.beyond(table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize())
            attrs = {"custom_options": self.copied(stored)}
        else:
            attrs = {"custom_options": self.vector(table, "CustomOptions").tobytes()}
        inputs = [None if i == -1 else _pick(tensors, i, "tensor") for i in self.indices(table, "Inputs")]
        outputs, intermediates = (self.chosen(tensors, table, side) for side in ("Outputs", "Intermediates"))
        return Node(op, tuple(inputs), outputs, attrs, intermediates=intermediates, version=version)

    def chosen(self, tensors: list[Tensor], parent: object, field: str) -> tuple[Tensor, ...]:
        return tuple(_pick(tensors, index, "tensor") for index in self.indices(parent, field))

    def signature(self, table: schema.SignatureDef, subgraph: schema.SubGraph) -> Signature:
        def positions(side: str) -> dict[str, int]:
            places = {index: place for place, index in enumerate(self.indices(subgraph, side))}
            entries = [entry for entry in self.tables(table, side) if entry.TensorIndex() in places]
            return {self.text(entry.Name()): places[entry.TensorIndex()] for entry in entries}

        return Signature(self.text(table.SignatureKey()), positions("Inputs"), positions("Outputs"))

    def subgraph(self, table: schema.SubGraph, signatures: list[schema.SignatureDef]) -> Graph:
        operators = self.tables(table, "Operators", limits.OPERATORS)
        computed = {index for operator in operators for index in self.indices(operator, "Outputs")}
        computed.update(self.indices(table, "Inputs"))
        tensors = [self.tensor(t, i in computed) for i, t in enumerate(self.tables(table, "Tensors"))]
        graph = Graph(
            self.chosen(tensors, table, "Inputs"),
            self.chosen(tensors, table, "Outputs"),
            tuple(self.node(operator, tensors) for operator in operators),
            name=self.text(table.Name()),
            arithmetic=self.arithmetic,
            signatures=tuple(self.signature(signature, table) for signature in signatures),
        )
        graph = with_short_names(graph)
        verify_order(graph)
        graph = with_inferred_shapes(graph)
        for tensor in graph.producers:
            limits.require_shape(tensor.shape, tensor.name)
        return graph

    def graph(self) -> Graph:
        tables = self.tables(self.model, "Subgraphs", limits.SUBGRAPHS)
        if not tables:
            raise QjaxError("the model is empty: it has no subgraph")
        signatures: list[list[schema.SignatureDef]] = [[] for _ in tables]
        for signature in self.tables(self.model, "SignatureDefs", limits.SUBGRAPHS):
            _pick(signatures, signature.SubgraphIndex(), "subgraph").append(signature)
        main, *others = map(self.subgraph, tables, signatures)
        return main.replace(
            subgraphs=others,
            metadata=self.metadata,
            description=self.text(self.model.Description()),
            attachments=read_attachments(self.data) if "TFLITE_METADATA" in self.metadata else {},
        )
