"""Rules that several targets share."""

import dataclasses
from collections.abc import Callable, Collection, Iterator

import numpy as np

from ...core.operator import ACTIVATIONS, Family
from ...graph import Graph, Node
from ...ops.registry import names_in
from . import operands as on
from .operands import WEIGHTED, by
from .rule import Rule, rule

QUANTIZE_IT = "quantize the model, inputs and outputs included, with `qjax.trace`"
_KEEP_TYPE = on.POOLS | {"GATHER", "MAXIMUM", "MINIMUM"} | (names_in(Family.ELEMENTWISE) & on.FUNCTIONS)


def types_rule(id: str, ops: Collection[str] | None, types: str, fix: str = "") -> Rule:
    """The rule that some operators take and give only `types`."""
    choices = on.either(types.split())
    fix = fix or f"give this layer {choices} activations"
    sentence = f"Feature maps are {choices}."
    return Rule(id, ops, sentence, lambda node: on.type_among(on.feature_maps(node), types), fix)


def same_format_rule(ops: Collection[str], needs_scales: bool | Callable[[Node], bool] = False) -> Rule:
    def predicate(node: Node) -> str | None:
        *others, last = on.feature_maps(node)
        for tensor in reversed(others):
            if not on.same_format(tensor, last):
                return f"{tensor.name} has {on.format_of(tensor)}, and must have {on.format_of(last)}"
        return None

    sentence = "Inputs and outputs have the same scale and zero point."
    return Rule("scale.shared", ops, sentence, predicate, "requantize in a step of its own", needs_scales)


def activation_rule(*others: str) -> Rule:
    allowed = (*ACTIVATIONS, *others)

    def predicate(node: Node) -> str | None:
        found = node.attrs.get("activation", "NONE")
        fine = found in allowed or node.op == on.LSTM
        return None if fine else f"the fused activation is {found}, and must be {on.either(allowed)}"

    sentence = f"A fused activation is {on.either(allowed[1:])}."
    return Rule("activation", None, sentence, predicate, "apply the function as an operator of its own")


@rule("shape.static", None, fix="give the model fixed, non-empty shapes")
def static_shapes(node: Node) -> str | None:
    """Every dimension is known and at least 1."""
    for tensor in on.feature_maps(node):
        shape = tensor.shape_signature or tensor.shape
        if min((*shape[1:], *tensor.shape[1:]), default=1) < 1 or tensor.shape[:1] == (0,):
            found = by("?" if size < 0 else size for size in (shape if min(shape) < 1 else tensor.shape))
            return f"{tensor.name} has shape {found}, and every dimension must be known and at least 1"
    return None


@rule("shape.rank", None, fix="merge axes with a reshape")
def rank_4(node: Node) -> str | None:
    """The rank is at most 4."""
    for tensor in on.tensors(node):
        if len(tensor.shape) > 4:
            return f"{tensor.name} has rank {len(tensor.shape)}, and must have rank 4 at most"
    return None


@rule("scale.per-tensor", None, fix="give it one scale")
def per_tensor(node: Node) -> str | None:
    """Only weights and biases have a scale per channel."""
    for tensor in on.feature_maps(node) if node.op in WEIGHTED else on.tensors(node):
        if np.size(tensor.scale) > 1:
            return f"{tensor.name} has {np.size(tensor.scale)} scales, and must have 1"
    return None


def one_weight_scale(ops: Collection[str]) -> Rule:
    def predicate(node: Node) -> str | None:
        count = np.size(on.weights(node).scale)
        return f"the weights have {count} scales, and must have 1" if count > 1 else None

    return Rule("weights.per-tensor", ops, "The weights have one scale.", predicate, "trace for this target")


@rule("weights.constant", WEIGHTED, fix="use weights that are parameters")
def constant_weights(node: Node) -> str | None:
    """Weights and biases are constants."""
    return on.all_constant([on.weights(node), on.bias(node)])


@rule("conv.groups", "CONV_2D", fix="split the channels, convolve and concatenate")
def one_group(node: Node) -> str | None:
    """A convolution has one group."""
    groups = node.inputs[0].shape[3] // on.weights(node).shape[3]
    return f"it has {groups} groups, and must have 1" if groups != 1 else None


@rule("depthwise.multiplier", "DEPTHWISE_CONV_2D", fix="use an ordinary convolution")
def depth_multiplier(node: Node) -> str | None:
    """A depth multiplier above 1 needs an input of one channel."""
    channels = node.inputs[0].shape[3]
    multiplier = on.weights(node).shape[3] // channels
    if multiplier > 1 and channels > 1:
        return f"the depth multiplier is {multiplier}, and must be 1 on {channels} input channels"
    return None


@rule("transpose-conv.stride", "TRANSPOSE_CONV", fix="use stride 2, or resize and then convolve")
def transposed_by_two(node: Node) -> str | None:
    """The stride is 2x2."""
    stride = tuple(node.attrs["stride"])
    return None if stride == (2, 2) else f"stride is {by(stride)}, and must be 2x2"


def stride_rule(id: str, ops: Collection[str], fix: str) -> Rule:
    def predicate(node: Node) -> str | None:
        stride = node.attrs["stride"]
        return f"stride is {by(stride)}, and must be at most 3x3" if max(stride) > 3 else None

    return Rule(id, ops, "The stride is at most 3x3.", predicate, fix)


@rule("shape.consistent", None, fix="mend the graph: no toolchain takes it as it is")
def consistent(node: Node) -> str | None:
    """Shapes and types are consistent."""
    inputs, op = on.feature_inputs(node), node.op
    if op in on.RESHAPES and inputs[0].size != node.output.size and min(node.output.shape, default=1) > 0:
        return f"the output has {node.output.size} elements, and must have the input's {inputs[0].size}"
    if op in _KEEP_TYPE and (complaint := on.type_among(node.outputs, inputs[0].dtype.name)):
        return complaint
    if op in on.BINARY:
        first, second = inputs
        if op != "DIV" and (complaint := on.type_among([second], first.dtype.name)):
            return complaint
        shapes = [on.as_4d(tensor.shape) for tensor in (first, second, node.output)]
        rank = max(map(len, shapes))
        a, b, result = ((1,) * (rank - len(shape)) + shape for shape in shapes)
        if result not in (a, b, tuple(map(max, a, b))):
            return f"the output is {by(node.output.shape)}, and must be {by(map(max, a, b))}"
    if op == "CONCATENATION":
        shape, axis = node.output.shape, node.attrs["axis"]
        others = {tuple(np.delete(tensor.shape, axis)) for tensor in on.feature_maps(node)}
        if len(others) > 1 or sum(tensor.shape[axis] for tensor in inputs) != shape[axis]:
            return f"the inputs are {', '.join(by(t.shape) for t in inputs)}, and must make up {by(shape)}"
    if op == "CONV_2D":
        channels, (filters, *_, depth) = inputs[0].shape[-1], on.weights(node).shape
        if channels % depth or filters % (channels // depth):
            return f"the weights are {by(on.weights(node).shape)}, and must divide {channels} channels into groups"
    slides = op in on.POOLS | on.CONVOLUTIONS
    if slides and min(*node.attrs["stride"], *on.dilation(node), *on.kernel(node)) < 1:
        sizes = ", ".join(map(by, (on.kernel(node), node.attrs["stride"], on.dilation(node))))
        return f"kernel, stride and dilation are {sizes}, and must be at least 1"
    return None


@rule("slice.empty", "STRIDED_SLICE", fix="leave out the empty slice")
def non_empty_slice(node: Node) -> str | None:
    """Each end lies after its begin."""
    if on.all_constant(node.inputs[1:4]):
        return None
    for axis, (begin, end, stride) in enumerate(on.slice_bounds(node)):
        if end <= begin and stride > 0:
            return f"axis {axis} ends at {end}, and must end after its begin, {begin}"
    return None


def float_islands(graph: Graph) -> Iterator[tuple[list[Node], list[Node]]]:
    """A float sigmoid or tanh between DEQUANTIZE and QUANTIZE is one integer operator."""
    for node in graph.nodes:
        if node.op not in ("LOGISTIC", "TANH") or len(node.inputs) != 1 or len(node.outputs) != 1:
            continue
        before, after = graph.producers.get(node.inputs[0]), graph.consumers[node.output]
        if not before or before.op != "DEQUANTIZE" or [reader.op for reader in after] != ["QUANTIZE"]:
            continue
        is_private = len(graph.consumers[node.inputs[0]]) == 1
        is_hidden = node.inputs[0] not in graph.outputs and node.output not in graph.outputs
        if is_private and is_hidden and before.inputs[0].dtype == after[0].output.dtype:
            integer = dataclasses.replace(node, inputs=before.inputs, outputs=after[0].outputs)
            yield [before, node, *after], [integer]
