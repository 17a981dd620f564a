"""A loaded graph as a model to train."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from ...errors import QjaxError
from ...fixedpoint.scales import quantize_real
from ...frontend.recognised import Recognised
from ...graph import Graph, Node, Tensor, expand, signatures
from ...graph.builder import swapped
from ...graph.control import without_uncalled
from ...graph.expand.weights import has_integer_activations
from ...graph.names import unique_names
from ...graph.passes.offsets import as_sums
from ...graph.passes.shapes import fold_shapes, require_sizes
from ...graph.verify import verify_runnable
from ...typing import Array, PyTree
from ..formats import FLOAT, Formats, weights_of
from ..prepare import ranges
from .boundary import Pins, parse_pins
from .plan import Bias, Plan, ScaleBound, Weights
from .sharing import Groups, ScaleRules, real_operands

MARGIN = 1.001
"""A limit that the file itself passes is moved this far beyond the file's value."""


def trainable(graph: Graph) -> Graph:
    """`graph` with unique names, if it can be trained."""
    graph, _ = _plain(graph)
    if graph.memory.tensors:
        raise QjaxError(
            "an integer model that keeps state between calls cannot be trained from its file; start from the "
            "float file, or trace the JAX model with its state as an input and an output"
        )
    return graph


def from_floats(model: Graph) -> Recognised:
    """A graph with float activations as a model to quantize, whatever form its weights and loops have."""
    signatures.require_one(model)
    graph, state = _plain(model)
    return recognised(graph, float_parameters(graph), state)


def _plain(model: Graph) -> tuple[Graph, list[np.ndarray]]:
    """The model in plain operators and with unique names, and the first values of its state."""
    require_sizes(model)
    model.verify()
    graph, state = expand.plain(model)
    graph = without_uncalled(graph, signatures.others(graph))
    graph.verify()
    verify_runnable(graph, graph.nodes)
    graph = fold_shapes(graph)
    names = unique_names(graph.tensors)
    renamed = {t: dataclasses.replace(t, name=name) for t, name in names.items() if name != t.name}
    return graph.with_tensors(renamed), state


def is_quantized(graph: Graph) -> bool:
    return has_integer_activations(graph)


def recognised(
    graph: Graph, constants: Mapping[Tensor, Tensor], state: Sequence[np.ndarray] = ()
) -> Recognised:
    """The model whose parameters are the float `constants`, by name. `to_model` gives their values."""

    def by_name(params: PyTree, stats: PyTree) -> Mapping[str, Array]:
        assert isinstance(params, Mapping)
        return params

    outputs = tuple(range(len(graph.outputs) - len(state)))
    return Recognised(
        graph=graph,
        params={source.name: source.data for source in constants.values()},
        stats={},
        constants=by_name,
        to_model=lambda params, stats: params,
        in_tree=jax.tree.structure(tuple(range(len(graph.inputs) - len(state)))),
        out_tree=jax.tree.structure(outputs if len(outputs) > 1 else 0),
        state=tuple(state),
    )


def float_parameters(graph: Graph) -> dict[Tensor, Tensor]:
    constants = (t for t in graph.tensors if t.data is not None and t.dtype == np.float32)
    return {tensor: tensor for tensor in constants if np.isfinite(tensor.data).all()}


def plan_integer_graph(graph: Graph, formats: Formats, pins: Pins) -> tuple[Plan, dict[str, ranges.Entry]]:
    """The plan, and the ranges with which it gives back the graph's own integers."""
    if formats.activations.patterns or formats.activations.default != "int8":
        raise QjaxError("an integer graph keeps the types of its activations: leave `activations` out")
    graph, offsets = as_sums(_with_own_biases(graph))
    rules = ScaleRules(graph.target)
    groups = _groups(graph, rules, formats)
    for tensor in (tensor for node in offsets for tensor in (node.inputs[0], node.output)):
        groups.of[tensor].fixed = tensor.scale, tensor.zero_point
    pinned = _pin_outputs(graph, groups, pins)
    sources: dict[Tensor, Tensor] = {}
    weights: dict[Tensor, Weights] = {}
    biases: dict[Tensor, Bias] = {}
    entries: dict[str, ranges.Entry] = {}
    for node in graph.nodes:
        if (slots := _trainable_slots(node)) is None:
            continue
        x, kernel, bias = slots
        if kernel not in weights:
            values = kernel.dequantize(kernel.data)
            sources[kernel] = Tensor.constant(kernel.name, values)
            weights[kernel], scale = _weights(node, formats)
            entries[kernel.name] = ranges.weight_entry(weights[kernel], values, scale)
        multiplier = x.scale * np.min(kernel.scale) / node.output.scale / MARGIN
        lowest = min(weights[kernel].lowest_multiplier, multiplier)
        weights[kernel] = dataclasses.replace(weights[kernel], lowest_multiplier=lowest)
        if bias is not None:
            sources[bias], biases[bias] = _bias(node, x, kernel, bias)
    shared = groups.ranges(graph, lambda node: [_admitting(b, node) for b in rules.scale_bounds(node)])
    for range_ in shared.values():
        if range_.fixed is None:
            first = range_.tensors[0]
            entries[range_.name] = ranges.activation_entry(first.scale, first.zero_point)
    inputs = tuple(map(_as_real, graph.inputs))
    plan = Plan(graph, tuple(graph.outputs), sources, shared, weights, biases, inputs, formats, pinned)
    return dataclasses.replace(plan, offsets=offsets), entries


def _as_real(tensor: Tensor) -> Tensor:
    return tensor if tensor.scale is None else Tensor(tensor.name, tensor.shape, np.dtype(np.float32))


def _pin_outputs(graph: Graph, groups: Groups, pins: Pins) -> tuple[Tensor, ...]:
    pinned = []
    for position, pin in parse_pins("pin_outputs", list(map(_as_real, graph.outputs)), pins).items():
        tensor = graph.outputs[position]
        if tensor not in groups.of or pin.dtype not in (None, tensor.dtype):
            raise QjaxError(
                f"an integer graph keeps the types of its outputs, and {tensor.name} is {tensor.dtype}: "
                "leave the type, or a float output, out of `pin_outputs`"
            )
        group, wanted = groups.of[tensor], pin.checked(tensor, tensor.dtype)
        if group.fixed not in (None, wanted):
            raise QjaxError(
                f"the graph dictates the format {group.fixed} for output {tensor.name}: "
                "leave it out of `pin_outputs`"
            )
        group.fixed = wanted
        pinned.append(tensor)
    return tuple(pinned)


def _trainable_slots(node: Node) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The input, weights and bias of a quantized layer."""
    operator, slot = node.operator, weights_of(node)
    if slot is None or operator.bias is None or node.inputs[operator.data].scale is None:
        return None
    bias = node.inputs[operator.bias] if operator.bias < len(node.inputs) else None
    if bias is not None and bias.data is None:
        return None
    return node.inputs[operator.data], node.inputs[slot[0]], bias


def _with_own_biases(graph: Graph) -> Graph:
    """A bias follows the scales of its layer, so layers cannot share one."""
    nodes = []
    for node in graph.nodes:
        slots = _trainable_slots(node)
        bias = None if slots is None else slots[2]
        if bias is not None and len(graph.consumers[bias]) > 1:
            node = swapped(node, {bias: dataclasses.replace(bias, name=f"{node.output.name}/{bias.name}")})
        nodes.append(node)
    return graph.replace(nodes=nodes)


def _groups(graph: Graph, rules: ScaleRules, formats: Formats) -> Groups:
    """A range keeps the file's values if something outside training depends on them."""
    groups = Groups()
    for tensor in graph.tensors:
        if tensor.scale is not None and tensor.data is None:
            node = graph.producers.get(tensor)
            kept_output = tensor in graph.outputs and (formats.version == 1 or _converts_fixed(node, groups))
            dictated = node is None or graph.target.scales.fixed_format(node, tensor.dtype) or kept_output
            ordinary = tensor.dtype.itemsize == 1 or (tensor.dtype == np.int16 and tensor.zero_point == 0)
            groups.add(tensor, (tensor.scale, tensor.zero_point) if dictated or not ordinary else None)
    for node in filter(rules.keeps_scale, graph.nodes):
        tensors = [*real_operands(node), *(tensor for tensor in node.outputs if tensor.scale is not None)]
        alike = len({(repr(t.scale), repr(t.zero_point)) for t in tensors}) == 1
        if alike and all(tensor in groups.of for tensor in tensors):
            groups.join(tensors)
        elif node.operator.keeps_scale:
            for tensor in filter(groups.of.__contains__, tensors):
                groups.of[tensor].fixed = tensor.scale, tensor.zero_point
    return groups


def _converts_fixed(node: Node | None, groups: Groups) -> bool:
    """Whether a node only changes the type of a tensor whose range cannot grow, such as a softmax's result."""
    if node is None or not node.operator.rounds_operand or node.inputs[0] not in groups.of:
        return False
    return groups.of[node.inputs[0]].fixed is not None


def _admitting(bound: ScaleBound, node: Node) -> ScaleBound:
    """The bound, loosened where the file's own scales pass it."""
    if node.output.scale is None:
        return bound
    found = math.prod(np.max(tensor.scale) for tensor in bound.factors) / node.output.scale
    return dataclasses.replace(bound, limit=max(bound.limit, found * MARGIN))


def _weights(node: Node, formats: Formats) -> tuple[Weights, Array]:
    """Weights keep their levels and scales unless they are to be narrower."""
    if formats.weight_format(node) == FLOAT:
        raise QjaxError(f"{node.place}: a layer of an integer graph cannot go back to float")
    position, axis = weights_of(node) or (0, 0)
    kernel, top = node.inputs[position], formats.highest_level(node)
    per_channel, scale = np.ndim(kernel.scale) > 0, kernel.spec.scale
    zero_point = int(np.ravel(kernel.zero_point)[0])
    lowest_scale = min(Weights.lowest_scale, float(scale.min()) / MARGIN)
    if top == 127:
        levels = (0, 255) if kernel.dtype == np.uint8 else (min(-127, int(kernel.data.min())), 127)
    else:
        zero_point = 128 if kernel.dtype == np.uint8 else 0
        levels = zero_point - top, zero_point + top
    weights = Weights(levels, axis if per_channel else None, zero_point, lowest_scale)
    if top != 127:
        scale = ranges.least_error_scale(weights, np.asarray(kernel.dequantize(kernel.data)))
    return weights, scale


def _bias(node: Node, x: Tensor, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Bias]:
    integers = np.asarray(bias.data, np.int64)
    largest = float(np.abs(integers).max())
    if largest > 2**31:
        raise QjaxError(f"{node.place}: its bias reaches {largest:.0f}, and training holds biases in 32 bits")
    scale = x.spec.scale * kernel.spec.scale
    values = (integers * scale.astype(np.float64)).astype(np.float32)
    held = quantize_real(values, scale, np.zeros((), np.int32), -(2**31), 2**31 - 1)
    remainder = np.asarray(integers - held).astype(np.int32)
    limit = max(Bias.limit, largest * MARGIN)
    planned = Bias(x, kernel, node.output, limit, remainder if remainder.any() else None)
    return Tensor.constant(bias.name, values), planned
