"""Checks that a graph is well formed, and that qjax can compute it. A device's limits are another matter."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from ..core.operator import Family, Operator
from ..errors import QjaxError
from ..ops.registry import OPERATORS, lookup
from .abstract import shape_key, verify_result_shapes
from .blame import blaming
from .control import Control, arguments, callees, changes_shapes, control_of, reached
from .dataflow import Dataflow
from .folding import with_constants
from .ir import Node, Tensor
from .state import with_updates


def verify(model: Dataflow) -> None:
    """Raise a `QjaxError` that names the first malformed node. Operators that qjax lacks are let through."""
    graphs: list[Dataflow] = [model, *model.subgraphs]
    unshaped: list[Dataflow] = []  # Their shapes are known, and verified, once the loop is unrolled.
    for graph in graphs:
        verify_order(graph)
        for tensor in (*graph.inputs, *graph.outputs):
            if tensor not in graph.producers and not graph.consumers[tensor]:
                _verify_tensor(tensor)
        for node in graph.nodes:
            with blaming(node):
                _verify_node(model, node)
                if changes_shapes(model, node):
                    unshaped += reached(model, callees(model, node))
    for graph in (graph for graph in graphs if graph not in unshaped):
        # The steps of an unrolled loop repeat the same few nodes.
        unlike: dict[Hashable, Node] = {}
        for node in filter(_is_defined, graph.nodes):
            whole = with_updates(with_constants(node, graph.folded))
            if unlike.setdefault(shape_key(whole), whole) is whole:
                _verify_shapes(whole, graph.arithmetic)


def verify_order(graph: Dataflow) -> None:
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


def verify_runnable(model: Dataflow, nodes: Sequence[Node]) -> None:
    """Raise a `QjaxError` that lists what qjax cannot compute exactly in `nodes`, and in what they call."""
    called = []
    for node in filter(control_of, nodes):
        with blaming(node):
            called += callees(model, node)
    inner = reached(model, list(dict.fromkeys(called)))
    refuse(refusals([*nodes, *(node for graph in inner for node in graph.nodes)]))


def refusals(nodes: Sequence[Node], takes_hybrid: bool = False) -> list[str]:
    """A line for each operator that cannot be computed, and for each cause. It points to the first such node."""
    alike: dict[tuple[str, str], list[tuple[Node, str]]] = {}
    for node in nodes:
        try:
            _refuse_unsupported(node, takes_hybrid)
        except QjaxError as error:
            # What follows a message's last colon names no tensor.
            alike.setdefault((node.op, str(error).rpartition(":")[2]), []).append((node, str(error)))
    return [
        f"{node.place}: {message}" + (f" (and {len(more)} more like it)" if more else "")
        for (node, message), *more in alike.values()
    ]


def refuse(lines: Sequence[str]) -> None:
    if lines:
        raise QjaxError("\n".join(lines))


def _is_defined(node: Node) -> bool:
    """qjax's definition of the operator covers this use of it."""
    encoded = any(tensor.encoding for tensor in node.tensors)
    return node.op in OPERATORS and not encoded and not is_hybrid(node)


def is_hybrid(node: Node) -> bool:
    operator = node.operator
    data = node.inputs[operator.data] if operator.data < len(node.inputs) else None
    has_bytes = any(t.dtype.itemsize == 1 and t.scale is not None for t in node.inputs if t)
    return operator.sums_products and has_bytes and data is not None and data.dtype.kind == "f"


def _refuse_unsupported(node: Node, takes_hybrid: bool) -> None:
    if node.op == "ethos-u":
        raise QjaxError("the model is compiled for an NPU: run it with `qjax.export.emulate`")
    if node.op.startswith("Signal"):
        raise QjaxError(
            f"qjax has no operator {node.op}, nor any other of TFLM's signal library:"
            " compute the audio features first, and give them to the network that follows"
        )
    operator = None if control_of(node) else lookup(node.op)
    for tensor in node.tensors:
        if tensor.encoding is not None:
            raise QjaxError(
                f"{tensor.name} is {tensor.encoding.kind}, which qjax cannot compute with:"
                " convert the model to dense tensors with one scale for each tensor or channel"
            )
    if operator is None or (takes_hybrid and is_hybrid(node)):
        return
    if is_hybrid(node):
        raise QjaxError(
            "it has float inputs and integer weights (hybrid, or dynamic-range, quantization), which no NPU"
            " runs: quantize its activations too, with `qjax.trace` or `qjax convert --calibrate`"
        )
    if node.attrs.get("quant_spec"):
        raise QjaxError("it has a quantization scheme of its own (quant_spec), which qjax does not run")
    if operator.channel_scales:
        return
    allowed = {operator.bias, None if operator.weights is None else operator.weights[0]}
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


def _verify_node(model: Dataflow, node: Node) -> None:
    for tensor in node.tensors:
        _verify_tensor(tensor)
    if control := control_of(node):
        _verify_control(model, node, control)
    elif _is_defined(node):
        _verify_counts(node, node.operator)
        _verify_types(node, node.operator)


def _layout(tensors: Sequence[Tensor]) -> list[str]:
    return [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors]


def _verify_control(model: Dataflow, node: Node, control: Control) -> None:
    if None in node.inputs or control.counts not in (None, (len(node.inputs), len(node.outputs))):
        present = len(node.inputs) - node.inputs.count(None)
        raise QjaxError(f"it cannot have {present} operand(s) and {len(node.outputs)} result(s)")
    called = callees(model, node)
    same_layout = _verify_same_types if changes_shapes(model, node) else _verify_same_layout
    for callee in called:
        same_layout(arguments(node), callee.inputs)
    if control is Control.WHILE:
        condition = called.pop(0)
        same_layout(node.inputs, node.outputs)
        _verify_condition(condition.outputs)
    if control is not Control.CALL_ONCE:
        for callee in called:
            same_layout(node.outputs, callee.outputs)
    if control is Control.IF:
        _verify_condition(node.inputs[:1])


def _verify_same_layout(outer: Sequence[Tensor], inner: Sequence[Tensor]) -> None:
    if [(t.dtype, t.size) for t in outer] != [(t.dtype, t.size) for t in inner]:
        raise QjaxError(f"{_layout(outer)} and {_layout(inner)} must agree: shapes are static")


def _verify_same_types(outer: Sequence[Tensor], inner: Sequence[Tensor]) -> None:
    if [tensor.dtype for tensor in outer] != [tensor.dtype for tensor in inner]:
        raise QjaxError(f"{_layout(outer)} and {_layout(inner)} must have the same types")


def _verify_condition(flags: Sequence[Tensor]) -> None:
    if [(t.dtype, t.size) for t in flags] != [(bool, 1)]:
        raise QjaxError(f"the condition is {_layout(flags)}, and must be one bool")


def _verify_counts(node: Node, operator: Operator) -> None:
    least, most = operator.operand_counts
    if not least <= len(node.inputs) <= most:
        wanted = least if least == most else f"at least {least}" if math.isinf(most) else f"{least} to {most}"
        raise QjaxError(f"it has {len(node.inputs)} operand(s), and must have {wanted}")
    if not node.outputs:
        raise QjaxError("it has no result")
    if node.inputs[operator.data] is None:
        raise QjaxError(f"operand {operator.data} is absent")


def _verify_types(node: Node, operator: Operator) -> None:
    data, result = node.inputs[operator.data], node.output
    alike = [node.inputs[i] for i in operator.same_type_operands(len(node.inputs)) if node.inputs[i]]
    if len({tensor.dtype for tensor in alike}) > 1:
        raise QjaxError(f"the operands {_layout(alike)} must have one type")
    widens = operator.may_widen and data.dtype.kind in "iu" and result.dtype.kind in "iu"
    for index, tensor in enumerate(node.outputs):
        kinds = operator.kinds_of_result(index)
        if kinds is None and tensor.dtype != data.dtype and not widens:
            raise QjaxError(f"it takes {data.dtype}, and cannot give {tensor.dtype}")
        if tensor.dtype.kind not in (kinds or "biuf"):
            raise QjaxError(f"it cannot give {tensor.dtype}")
    must_scale = []
    if operator.family is Family.CONVERSION:
        must_scale = [result if operator.rounds_operand else data]
    if not operator.keeps_scale and data.dtype.kind in "iu" and operator.family is not Family.COMPARISON:
        # Either all the narrow integers stand for real numbers, or none does.
        narrow = [tensor for tensor in node.tensors if tensor.dtype.itemsize < 4]
        if operator.sums_products or any(tensor.scale is not None for tensor in narrow):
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
    scales, channels = np.size(weights.scale), weights.shape[axis]
    if scales > 1 and scales != channels:
        raise QjaxError(f"its weights have {scales} scales for {channels} channels")
    if bias is None:
        return
    if bias.dtype.kind != "f" if is_float else bias.dtype not in (np.int32, np.int64):
        wanted = "float" if is_float else "int32 or int64"
        raise QjaxError(f"its bias has type {bias.dtype}, and must be {wanted}")
    if bias.size != channels:
        raise QjaxError(f"its bias has {bias.size} element(s) for {channels} channels")


def _verify_shapes(node: Node, arithmetic: str) -> None:
    static = [tensor for index, tensor in enumerate(node.inputs) if tensor and index in node.operator.static]
    if any(tensor.data is None for tensor in static):
        return  # Its shapes depend on data. The runtimes allow that, and running it here is an error.
    with blaming(node):
        verify_result_shapes(node, arithmetic)
