"""Checks that a graph is well formed, and that qjax can compute it. A device's limits are another matter."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.operator import Operator, Scale
from ..errors import QjaxError
from ..ops.registry import OPERATORS, lookup
from .abstract import verify_result_shapes
from .blame import blaming
from .ir import Node, Tensor
from .passes.folding import with_constants
from .state import STRUCTURAL, arguments, callees, with_updates

if TYPE_CHECKING:
    from .graph import Graph

_COMPARISONS = {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}
_INDEX_RESULT = {"ARG_MAX", "ARG_MIN", "SHAPE", "RANK"}
_CHANGES_TYPE = {
    *("QUANTIZE", "DEQUANTIZE", "CAST", "BITCAST", "EMBEDDING_LOOKUP", "TFLite_Detection_PostProcess"),
    *_COMPARISONS,
    *_INDEX_RESULT,
}
_MAY_WIDEN = {"SOFTMAX", "FULLY_CONNECTED", "BATCH_MATMUL", "MUL"}
# The operands that must have one type.
_ALIKE: dict[str, Any] = {
    **dict.fromkeys(["ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"], slice(None)),
    **dict.fromkeys(["FLOOR_DIV", "FLOOR_MOD", "POW", "ADD_N", "CONCATENATION", "PACK"], slice(None)),
    **dict.fromkeys(_COMPARISONS, slice(None)),
    **dict.fromkeys(["SELECT", "SELECT_V2"], slice(1, None)),
    "PADV2": slice(None, None, 2),
    "DYNAMIC_UPDATE_SLICE": slice(2),
}
_MULTIPLIES = {"BATCH_MATMUL", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"}
_TAKES_CHANNEL_SCALES = {"QUANTIZE", "DEQUANTIZE", "EMBEDDING_LOOKUP", "BATCH_MATMUL"}
_STRUCTURAL_COUNTS = {
    "VAR_HANDLE": (0, 1),
    "READ_VARIABLE": (1, 1),
    "ASSIGN_VARIABLE": (2, 0),
    "CALL_ONCE": (0, 0),
}


def verify(model: "Graph") -> None:
    """Raise a `QjaxError` that names the first malformed node. Operators that qjax lacks are let through."""
    for graph in (model, *model.subgraphs):
        verify_order(graph)
        for tensor in (*graph.inputs, *graph.outputs):
            if tensor not in graph.producers and not graph.consumers[tensor]:
                _verify_tensor(tensor)
        for node in graph.nodes:
            with blaming(node):
                _verify_node(model, node)
        for node in filter(_is_defined, graph.nodes):
            _verify_shapes(with_updates(with_constants(node, graph.folded)), graph.arithmetic)
    _ = model.memory


def verify_order(graph: "Graph") -> None:
    """Every tensor is written once, before it is read. So there is no cycle."""
    defined = {t for t in graph.tensors if t.data is not None or t.variable}
    defined.update(t for t in graph.tensors if t.encoding is not None and t not in graph.producers)
    defined.update(graph.inputs)
    for node in graph.nodes:
        for tensor in filter(None, node.inputs):
            # A custom operator may be handed memory to work in.
            is_scratch = "custom_options" in node.attrs and node.op not in OPERATORS
            if tensor not in defined and not (is_scratch and tensor not in graph.producers):
                raise QjaxError(f"{node.place}: it reads {tensor.name}, which nothing before it writes")
        for tensor in node.outputs:
            # Vela may have several command streams each write a part of one tensor.
            if tensor in defined and not tensor.variable and node.op != "ethos-u":
                raise QjaxError(f"{node.place}: it writes {tensor.name}, which already has a value")
            defined.add(tensor)
    for tensor in graph.outputs:
        if tensor not in defined:
            raise QjaxError(f"nothing writes the output {tensor.name}")


def verify_runnable(model: "Graph", nodes: Sequence[Node]) -> None:
    """Raise a `QjaxError` for the first of `nodes` that qjax cannot compute exactly, or that calls one."""
    for node in nodes:
        with blaming(node):
            if node.op == "ethos-u":
                raise QjaxError("the model is compiled for an NPU: run it with `qjax.export.emulate`")
            if node.op.startswith("Signal"):
                raise QjaxError(
                    f"qjax has no operator {node.op}, nor any other of TFLM's signal library:"
                    " compute the audio features first, and give them to the network that follows"
                )
            if node.op not in STRUCTURAL:
                _refuse_unsupported(node, lookup(node.op))
            for tensor in filter(None, (*node.inputs, *node.outputs)):
                if tensor.encoding is not None:
                    raise QjaxError(
                        f"{tensor.name} is {tensor.encoding.kind}, which qjax cannot compute with:"
                        " convert the model to dense tensors with one scale for each tensor or channel"
                    )
            for callee in callees(model, node):
                verify_runnable(model, callee.nodes)


def _is_defined(node: Node) -> bool:
    """qjax's definition of the operator covers this use of it."""
    encoded = any(tensor and tensor.encoding for tensor in (*node.inputs, *node.outputs))
    return node.op in OPERATORS and not encoded and not _is_hybrid(node)


def _is_hybrid(node: Node) -> bool:
    operator = OPERATORS[node.op]
    data = node.inputs[operator.data] if operator.data < len(node.inputs) else None
    has_bytes = any(t and t.dtype.itemsize == 1 and t.scale is not None for t in node.inputs)
    return _multiplies(operator) and has_bytes and data is not None and data.dtype.kind == "f"


def _multiplies(operator: Operator) -> bool:
    return operator.weights is not None or operator.name in _MULTIPLIES


def _refuse_unsupported(node: Node, operator: Operator) -> None:
    if _is_hybrid(node):
        raise QjaxError(
            "it has float inputs and integer weights (hybrid, or dynamic-range, quantization), which"
            " qjax does not run: load the float model and quantize it with `qjax.trace`"
        )
    if node.attrs.get("quant_spec"):
        raise QjaxError("it has a quantization scheme of its own (quant_spec), which qjax does not run")
    if node.op in _TAKES_CHANNEL_SCALES:
        return
    allowed = {operator.bias, operator.weights and operator.weights[0]}
    for index, tensor in enumerate((*node.inputs, *node.outputs)):
        if tensor and np.ndim(tensor.scale) and (index not in allowed or index >= len(node.inputs)):
            raise QjaxError(f"{tensor.name} has a scale for each channel, and must have one for all")


def _verify_tensor(tensor: Tensor) -> None:
    if min(tensor.shape, default=0) < 0:
        raise QjaxError(f"{tensor.name} has the negative size {min(tensor.shape)} in its shape")
    if tensor.data is not None and (tensor.data.shape != tensor.shape or tensor.data.dtype != tensor.dtype):
        stored = f"{tensor.data.dtype}{list(tensor.data.shape)}"
        raise QjaxError(f"{tensor.name} is {tensor.dtype}{list(tensor.shape)}, but its data is {stored}")
    if tensor.scale is None:
        return
    scale, zero_point = np.asarray(tensor.scale), np.asarray(tensor.zero_point)
    if tensor.dtype.kind not in "iu":
        raise QjaxError(f"{tensor.name} has type {tensor.dtype}, and only integers can have a scale")
    # Converters give the scale 0 to constants that are all zero.
    if not np.all(np.isfinite(scale) & (scale > 0 if tensor.data is None else scale >= 0)):
        raise QjaxError(f"{tensor.name} has the scale {scale.min()}; scales must be positive and finite")
    channels = tensor.shape[tensor.axis] if 0 <= tensor.axis < len(tensor.shape) else None
    if scale.ndim and not scale.size == zero_point.size == channels:
        raise QjaxError(
            f"{tensor.name} has {scale.size} scales and {zero_point.size} zero points"
            f" along axis {tensor.axis} of shape {tensor.shape}"
        )
    low, high = tensor.spec.limits
    if np.any((zero_point < low) | (zero_point > high)):
        raise QjaxError(
            f"{tensor.name} has a zero point outside {low} to {high}, the range of {tensor.dtype}"
        )


def _verify_node(model: "Graph", node: Node) -> None:
    for tensor in filter(None, (*node.inputs, *node.outputs)):
        _verify_tensor(tensor)
    if node.op in STRUCTURAL:
        _verify_structural(model, node)
    elif _is_defined(node):
        _verify_counts(node, OPERATORS[node.op])
        _verify_types(node, OPERATORS[node.op])


def _layout(tensors: Sequence[Tensor]) -> list[str]:
    return [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors]


def _verify_structural(model: "Graph", node: Node) -> None:
    counts = len(node.inputs), len(node.outputs)
    if None in node.inputs or counts != _STRUCTURAL_COUNTS.get(node.op, counts):
        raise QjaxError(
            f"it cannot have {len(list(filter(None, node.inputs)))} operand(s) and {counts[1]} result(s)"
        )
    for position, callee in enumerate(callees(model, node)):
        is_condition = node.op == "WHILE" and position == 0
        sides = [(arguments(node), callee.inputs)]
        if node.op == "WHILE":
            sides.append((node.inputs, node.outputs))
        if node.op != "CALL_ONCE" and not is_condition:
            sides.append((node.outputs, callee.outputs))
        for outer, inner in sides:
            if [(t.dtype, t.size) for t in outer] != [(t.dtype, t.size) for t in inner]:
                raise QjaxError(f"{_layout(outer)} and {_layout(inner)} must agree: shapes are static")
        flags = callee.outputs if is_condition else node.inputs[:1]
        if (is_condition or node.op == "IF") and [(t.dtype, t.size) for t in flags] != [(bool, 1)]:
            raise QjaxError(f"the condition is {_layout(flags)}, and must be one bool")


@functools.cache
def _operand_counts(function: Callable[..., Any]) -> tuple[int, float]:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.kind <= p.VAR_POSITIONAL][
        1:
    ]
    variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    least = sum(p.default is p.empty for p in parameters) - variadic
    return max(least, 1), np.inf if variadic else len(parameters)


def _verify_counts(node: Node, operator: Operator) -> None:
    least, most = (1, 1) if node.op == "CIRCULAR_BUFFER" else _operand_counts(operator.real)
    if not least <= len(node.inputs) <= most:
        wanted = least if least == most else f"at least {least}" if np.isinf(most) else f"{least} to {most}"
        raise QjaxError(f"it has {len(node.inputs)} operand(s), and must have {wanted}")
    if not node.outputs:
        raise QjaxError("it has no result")
    if node.inputs[operator.data] is None:
        raise QjaxError(f"operand {operator.data} is absent")


def _verify_types(node: Node, operator: Operator) -> None:
    data, result = node.inputs[operator.data], node.output
    alike = [tensor for tensor in node.inputs[_ALIKE.get(node.op, slice(0))] if tensor]
    if len({tensor.dtype for tensor in alike}) > 1:
        raise QjaxError(f"the operands {_layout(alike)} must have one type")
    widens = node.op in _MAY_WIDEN and data.dtype.kind in "iu" and result.dtype.kind in "iu"
    if node.op not in _CHANGES_TYPE and not widens:
        for tensor in node.outputs[: 1 if node.op == "TOPK_V2" else None]:
            if tensor.dtype != data.dtype:
                raise QjaxError(f"it takes {data.dtype}, and cannot give {tensor.dtype}")
    kinds = "b" if node.op in _COMPARISONS else "i" if node.op in _INDEX_RESULT else "biuf"
    if result.dtype.kind not in {"QUANTIZE": "iu", "DEQUANTIZE": "f"}.get(node.op, kinds):
        raise QjaxError(f"it cannot give {result.dtype}")
    must_scale = [result] if node.op == "QUANTIZE" else [data] if node.op == "DEQUANTIZE" else []
    if operator.scale is not Scale.SAME and data.dtype.kind in "iu" and node.op not in _COMPARISONS:
        # Either all the narrow integers stand for real numbers, or none does.
        narrow = [t for t in (*node.inputs, *node.outputs) if t and t.dtype.itemsize < 4]
        if _multiplies(operator) or any(tensor.scale is not None for tensor in narrow):
            must_scale += narrow
    for tensor in must_scale:
        if tensor.scale is None and tensor.dtype.kind in "iu":
            raise QjaxError(f"{tensor.name} has type {tensor.dtype} and no scale")
    if operator.weights is not None:
        _verify_weights(node, operator, *operator.weights)


def _verify_weights(node: Node, operator: Operator, index: int, axis: int) -> None:
    data, weights = node.inputs[operator.data], node.inputs[index]
    bias = node.inputs[operator.bias] if operator.bias and operator.bias < len(node.inputs) else None
    if weights is None or len(weights.shape) <= axis:
        raise QjaxError(f"its weights are {weights}, and must have at least {axis + 1} axes")
    is_float = data.dtype.kind == "f"
    if is_float != (weights.dtype.kind == "f") or (not is_float and data.dtype.itemsize > 2):
        raise QjaxError(f"it cannot multiply {data.dtype} inputs by {weights.dtype} weights")
    if np.size(weights.scale) > 1 and np.size(weights.scale) != weights.shape[axis]:
        raise QjaxError(
            f"its weights have {np.size(weights.scale)} scales for {weights.shape[axis]} channels"
        )
    if bias is None:
        return
    if bias.dtype.kind != "f" if is_float else bias.dtype not in (np.int32, np.int64):
        raise QjaxError(
            f"its bias has type {bias.dtype}, and must be {'float' if is_float else 'int32 or int64'}"
        )
    if bias.size != weights.shape[axis]:
        raise QjaxError(f"its bias has {bias.size} element(s) for {weights.shape[axis]} channels")


def _verify_shapes(node: Node, arithmetic: str) -> None:
    operands = dict(enumerate(node.inputs))
    if any(operands.get(index) and operands[index].data is None for index in OPERATORS[node.op].static):
        return  # Its shapes depend on data. The runtimes allow that, and running it here is an error.
    with blaming(node):
        verify_result_shapes(node, arithmetic)
