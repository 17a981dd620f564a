"""Weights that a file stores in less space than it computes with: sparse, as float16, or as bytes."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ...core.operator import Family
from ..blame import blaming
from ..builder import Builder
from ..control import G, control_of, reached
from ..dataflow import Dataflow
from ..ir import Encoding, Node, Tensor
from ..verify import is_hybrid
from . import recurrent


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse(Encoding):
    """A constant that is stored without its zeros."""

    dense: Tensor


def is_sparse(tensor: Tensor) -> bool:
    return isinstance(tensor.encoding, Sparse)


def with_dense_weights(graph: G) -> G:
    """One graph of a model, with plain constants in the place of sparse ones."""
    dense = {t: t.encoding.dense for t in graph.tensors if isinstance(t.encoding, Sparse)}
    nodes = []
    for node in graph.nodes:
        if node.op == "DENSIFY" and len(node.tensors) == 2 and node.inputs[0] in dense:
            dense[node.output] = dense[node.inputs[0]]
        else:
            nodes.append(node)
    return graph.replace(nodes=nodes).with_tensors(dense)


def has_integer_activations(model: Dataflow) -> bool:
    """Whether it computes with quantized values, and does not only store or look up its weights so."""
    nodes = (node for graph in reached(model) for node in with_dense_weights(graph).nodes)
    return any(tensor.scale is not None for tensor in model.inputs) or any(map(_makes_integers, nodes))


def _makes_integers(node: Node) -> bool:
    if all(tensor.scale is None for tensor in node.outputs):
        return False
    if control := control_of(node):
        return control.accesses_variable
    data = node.inputs[node.operator.data :][:1]
    return not (node.operator.keeps_scale and any(t is not None and t.scale is not None for t in data))


def is_narrow(tensor: Tensor) -> bool:
    return tensor.scale is not None or tensor.dtype == np.float16


def with_float_weights(graph: G) -> G:
    """One graph of a model without integer activations, in float32 throughout."""
    floats = {t: _as_float(t) for t in graph.tensors if is_narrow(t)}
    floats |= {t: _hybrid_weights(t) for node in graph.nodes for t in _hybrid_operands(node)}
    return graph.with_tensors(floats)


def _hybrid_operands(node: Node) -> Iterator[Tensor]:
    if is_hybrid(node) or recurrent.is_layer(node):
        yield from (tensor for tensor in node.inputs if tensor and tensor.scale is not None)


def _as_float(tensor: Tensor) -> Tensor:
    if tensor.data is None:
        signature = tensor.shape_signature
        return Tensor(
            tensor.name, tensor.shape, np.float32, variable=tensor.variable, shape_signature=signature
        )
    return Tensor.constant(tensor.name, tensor.dequantize(tensor.data), np.float32)


def _hybrid_weights(tensor: Tensor) -> Tensor:
    """Hybrid kernels read signed bytes without a zero point. Early converters called them uint8."""
    if tensor.data is None or tensor.dtype.itemsize > 1:
        return _as_float(tensor)
    signed = tensor.data.view(np.int8)
    return _as_float(dataclasses.replace(tensor, dtype=signed.dtype, data=signed, zero_point=0))


def with_hybrid_arithmetic(graph: G) -> G:
    """One graph of a model, with float operators that do what LiteRT's hybrid kernels do.

    Those round their input to bytes, by a range that they measure on each call.
    """
    b, floats = Builder(), {t: _hybrid_weights(t) for node in graph.nodes for t in _hybrid_operands(node)}
    rounded: dict[tuple[Tensor, tuple[int, ...], bool], Tensor] = {}
    for node in graph.nodes:
        if not is_hybrid(node):
            b.nodes.append(node)
            continue
        b.layer, inputs, data = node.name, list(node.inputs), node.operator.data
        for position, tensor in enumerate(inputs):
            if tensor in floats:
                is_computed = tensor.data is None
                inputs[position] = (
                    b.op("DEQUANTIZE", [tensor], tensor.shape, like=floats[tensor])
                    if is_computed
                    else floats[tensor]
                )
        with blaming(node):
            if node.operator.weights is not None or node.operator.family is Family.MATMUL:
                key = inputs[data], _rows(node), _is_asymmetric(node)
                if key not in rounded:
                    rounded[key] = _as_bytes(b, *key)
                inputs[data] = rounded[key]
        b.nodes.append(dataclasses.replace(node, inputs=tuple(inputs)))
    return graph.replace(nodes=b.nodes)


def _rows(node: Node) -> tuple[int, ...]:
    """A shape of the input in which the elements along axis 1 share a range."""
    operator = node.operator
    x = node.inputs[operator.data]
    if operator.family is Family.CONVOLUTION:
        row: tuple[int, ...] = (x.size // x.shape[0],)
    elif operator.weights is not None:
        row = node.inputs[operator.weights[0]].shape[-1:]
    else:
        row = x.shape[-2 if node.attrs["adj_x"] else -1 :]
    return x.size // math.prod(row), *row


def _is_asymmetric(node: Node) -> bool:
    operator = node.operator
    if operator.family is not Family.CONVOLUTION or operator.weights is None:
        return bool(node.attrs.get("asymmetric_quantize_inputs"))
    return (
        operator.is_depthwise or operator.is_transposed or np.ndim(node.inputs[operator.weights[0]].scale) > 0
    )


def _as_bytes(b: Builder, x: Tensor, shape: tuple[int, ...], asymmetric: bool) -> Tensor:
    """`x`, with each row rounded to the 8-bit grid that spans it."""
    rows = b.reshape(x, shape)

    def extreme(op: str, of: Tensor) -> Tensor:
        return b.op(op, [of, b.integers([1])], (of.shape[0], 1, *of.shape[2:]), keep_dims=True)

    def whole(y: Tensor) -> Tensor:
        """Rounded, with halves away from zero."""
        size = b.op("FLOOR", [b.binary("ADD", b.op("ABS", [y], y.shape), 0.5)], y.shape)
        return b.binary("MUL", b.op("SIGN", [y], y.shape), size)

    least_span = 1e-30  # A row of zeros stays one.
    if asymmetric:
        low = b.binary("MINIMUM", extreme("REDUCE_MIN", rows), 0.0)
        high = b.binary("MAXIMUM", extreme("REDUCE_MAX", rows), 0.0)
        span = b.binary("MAXIMUM", b.binary("SUB", high, low), least_span)
        step = b.binary("DIV", span, 255.0)
        zero = whole(b.binary("SUB", b.binary("MUL", b.binary("DIV", low, span), -255.0), 128.0))
        levels = whole(b.binary("ADD", b.binary("DIV", rows, step), zero))
        levels = b.binary("SUB", b.binary("MINIMUM", b.binary("MAXIMUM", levels, -128.0), 127.0), zero)
    else:
        span = b.binary("MAXIMUM", extreme("REDUCE_MAX", b.op("ABS", [rows], rows.shape)), least_span)
        step = b.binary("DIV", span, 127.0)
        levels = whole(b.binary("DIV", rows, step))
    return b.reshape(b.binary("MUL", levels, step), x.shape)
