"""Keeps physical units out of 8-bit tensors, by moving each channel's shift and scale to the model's boundary.

A tensor has one scale and zero point, so a pressure near 101,325 leaves nothing for an acceleration near 0.01.
An input is standardised before it is quantized, and the first weights undo that. The last weights give
standardised outputs, which get their units back afterwards. Every tensor that keeps its name keeps its meaning.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ...core.operator import Family
from ...graph import Graph, Node, Tensor
from ...graph.builder import swapped
from ...graph.interpret import float_step
from ...targets.rules.operands import padding
from ...typing import Array
from ..formats import Formats

STANDARDISED, RESTORED = "standardised", "restored"
"""The kinds of decision. Their value is the text of `Units`."""
_SUFFIXES = {STANDARDISED: ("centred", "standardised"), RESTORED: ("unitless", "scaled")}


@dataclasses.dataclass(frozen=True)
class Units:
    """A tensor's values are `shift + scale * z`, with a number for each position along `axis`, or with one."""

    axis: int
    shift: tuple[float, ...]
    scale: tuple[float, ...]

    def __str__(self) -> str:
        pairs = (f"{shift:.7g}~{scale:.3g}" for shift, scale in zip(self.shift, self.scale, strict=True))
        return "_".join([str(self.axis), *pairs]).replace("+", "")

    @classmethod
    def parse(cls, text: str) -> "Units":
        axis, *pairs = text.split("_")
        shift, scale = np.array([pair.split("~") for pair in pairs], np.float32).T.tolist()
        return cls(int(axis), tuple(shift), tuple(scale))

    def along(self, values: Sequence[float] | np.ndarray, tensor: Tensor) -> np.ndarray:
        """A number for each channel, shaped to broadcast against `tensor`."""
        return np.asarray(values, np.float32).reshape(-1, *[1] * (len(tensor.shape) - 1 - self.axis))


def added_names(kind: str, tensor: Tensor) -> tuple[str, str]:
    """The results of the two nodes that take a tensor's units off, or put them on."""
    first, second = (f"{tensor.name}/{suffix}" for suffix in _SUFFIXES[kind])
    return (first, second) if kind == STANDARDISED else (second, tensor.name)


def boundary_names(formats: Formats) -> tuple[str, ...]:
    """What the names of the tensors that hold raw or standardised values begin with."""
    places = [(one.kind, one.place) for one in formats.decisions if one.kind in _SUFFIXES]
    return tuple(f"{place}/{suffix}" for kind, place in places for suffix in _SUFFIXES[kind])


def takes_units(node: Node) -> bool:
    """Whether a node is a linear layer whose weights and bias can take in a shift and a scale."""
    operator = node.operator
    if operator.weights is None or operator.is_transposed or operator.family is Family.RECURRENT:
        return False
    return all(tensor.data is not None for tensor in node.inputs[1:] if tensor is not None)


def is_padded(node: Node) -> bool:
    """Its zeros stand for zeros of the raw values, so these cannot be shifted."""
    return node.operator.family is Family.CONVOLUTION and bool(np.any(padding(node)))


@dataclasses.dataclass(frozen=True)
class _Trail:
    """What a tensor has of the raw values."""

    channels: np.ndarray
    """For each element its channel, counted from 1; and 0 for one that comes from elsewhere."""
    shifts: int = 1
    """How often it holds the shift. A difference holds none."""


def layers_reached(graph: Graph, tensor: Tensor, axis: int, count: int) -> dict[Node, _Trail]:
    """The linear layers that read the channels of `tensor` unmixed, each with those along its input's last axis."""
    return _reach(graph, _trails(graph, tensor, axis, count))


def _trails(graph: Graph, tensor: Tensor, axis: int, count: int) -> dict[Tensor, _Trail]:
    numbers = np.arange(1, count + 1, dtype=np.float32).reshape(-1, *[1] * (len(tensor.shape) - 1 - axis))
    trails = {tensor: _Trail(np.broadcast_to(numbers, tensor.shape))}
    for node in graph.nodes:
        if not trails.keys().isdisjoint(node.inputs):
            trails.update(zip(node.outputs, _passed(node, trails), strict=False))
    return trails


def _reach(graph: Graph, trails: Mapping[Tensor, _Trail]) -> dict[Node, _Trail]:
    reached = {}
    for node in graph.nodes:
        if takes_units(node) and node.inputs[0] in trails:
            trail, width = trails[node.inputs[0]], node.inputs[0].shape[-1]
            if node.operator.family is Family.MATMUL:
                width = node.inputs[1].shape[-1]
            rows = trail.channels.reshape(-1, width)
            if rows.any() and (rows == rows[0]).all():
                reached[node] = _Trail(rows[0].astype(np.int64), trail.shifts)
    return reached


def _passed(node: Node, trails: Mapping[Tensor, _Trail]) -> list[_Trail]:
    """The trails of a node's results, if it may as well work on standardised values."""
    operator, found = node.operator, [trails[tensor] for tensor in node.inputs if tensor in trails]
    others = [t for t in node.inputs if t is not None and t not in trails and t.dtype.kind != "f"]
    if node.attrs.get("activation", "NONE") != "NONE" or any(tensor.data is None for tensor in others):
        return []
    if node.op == "SUB" and len(found) == 2:
        first, second = np.broadcast_arrays(found[0].channels, found[1].channels)
        return [_Trail(first, found[0].shifts - found[1].shifts)] if (first == second).all() else []
    moves = operator.keeps_scale and not operator.is_elementwise
    if not (moves or node.op == "MEAN") or len({trail.shifts for trail in found}) > 1:
        return []

    def through(function: np.ufunc) -> np.ndarray:
        def operand(tensor: Tensor | None) -> np.ndarray | None:
            if tensor in trails:
                return function(trails[tensor].channels)
            return (
                None if tensor is None else tensor.data if tensor in others else np.zeros(tensor.shape, "f4")
            )

        return np.concatenate([np.ravel(y) for y in float_step(node, list(map(operand, node.inputs)))])

    channels = through(np.positive)
    # A window that takes in two channels gives an average that is no channel, or extremes that differ.
    if operator.family in (Family.POOL, Family.REDUCTION, Family.RESIZE):
        spread = np.abs(through(np.square) - np.square(channels)) + np.abs(through(np.negative) + channels)
        if (spread > 0.01).any():
            return []
    parts = np.split(np.rint(channels), np.cumsum([tensor.size for tensor in node.outputs])[:-1])
    return [_Trail(y.reshape(t.shape), found[0].shifts) for y, t in zip(parts, node.outputs, strict=True)]


def standardised(graph: Graph, tensor: Tensor, units: Units) -> Graph:
    """The graph in which the linear layers that `tensor` reaches read it without its units."""
    trails = _trails(graph, tensor, units.axis, len(units.scale))
    layers = _reach(graph, trails)
    source = next(iter(layers)).source
    centred, z = (Tensor(name, tensor.shape, tensor.dtype) for name in added_names(STANDARDISED, tensor))
    shift = Tensor.constant(f"{centred.name}/shift", units.along(units.shift, tensor))
    factor = Tensor.constant(f"{z.name}/factor", 1 / units.along(units.scale, tensor))
    added = [
        Node("SUB", [tensor, shift], [centred], source=source),
        Node("MUL", [centred, factor], [z], source=source),
    ]
    copies = {t: dataclasses.replace(t, name=f"{t.name}/standardised") for t in trails} | {tensor: z}
    nodes: list[Node] = []
    # The steps of a loop share their constants, and must go on doing so.
    shared: dict[Hashable, tuple[Tensor, Tensor]] = {}
    for node in graph.nodes:
        if tensor in node.inputs:
            nodes, added = nodes + added, []
        if node in layers:
            key = (*node.inputs[1:], layers[node].channels.tobytes(), layers[node].shifts)
            if key not in shared:
                shared[key] = _absorbing(node, layers[node], units)
            node = dataclasses.replace(node, inputs=(copies[node.inputs[0]], *shared[key]))
        nodes.append(node)
        if node.output in trails and node.output is not tensor:
            nodes.append(swapped(node, copies))
    return graph.replace(nodes=nodes).without_unused()


def _absorbing(node: Node, trail: _Trail, units: Units) -> tuple[Tensor, Tensor]:
    """The weights and bias with which a layer gives from standardised values what it gave from the raw ones."""
    weights, bias = node.inputs[1], _bias_of(node)
    repeats = weights.shape[-1] // trail.channels.size
    scale = np.array([1, *units.scale], np.float32)[trail.channels].repeat(repeats)
    shift = np.array([0, *units.shift], np.float32)[trail.channels].repeat(repeats) * trail.shifts
    summed = tuple(axis for axis in range(len(weights.shape)) if axis != _channel_axis(node))

    def shifted(w: Array, b: Array) -> Array:
        return b + (w * shift).sum(summed)

    scaled = Tensor.derived(f"{weights.name}/standardised", lambda w: w * scale, weights)
    return scaled, Tensor.derived(f"{bias.name}/standardised", shifted, weights, bias)


def restored(graph: Graph, tensor: Tensor, units: Units) -> Graph:
    """The graph in which the linear layer that gives `tensor` leaves its units to two further nodes."""
    layer = graph.producers[tensor]
    weights, (shift, scale) = layer.inputs[1], np.array([units.shift, units.scale], np.float32)
    per_row = scale.reshape(-1, *[1] * (len(weights.shape) - 1 - _channel_axis(layer)))
    z, scaled = (
        Tensor(f"{tensor.name}/{name}", tensor.shape, tensor.dtype) for name in _SUFFIXES[RESTORED]
    )
    operands = (
        layer.inputs[0],
        Tensor.derived(f"{z.name}/weights", lambda w: w / per_row, weights),
        Tensor.derived(f"{z.name}/bias", lambda b: (b - shift) / scale, _bias_of(layer)),
    )
    factor = Tensor.constant(f"{scaled.name}/factor", units.along(scale, tensor))
    offset = Tensor.constant(f"{scaled.name}/shift", units.along(shift, tensor))
    activation = {"activation": layer.attrs["activation"]}
    replacements = [
        dataclasses.replace(
            layer, inputs=operands, outputs=(z,), attrs={**layer.attrs, "activation": "NONE"}
        ),
        Node("MUL", [z, factor], [scaled], source=layer.source),
        Node("ADD", [scaled, offset], [tensor], activation, f"{tensor.name}/shifted", layer.source),
    ]
    return graph.replace(
        nodes=[new for node in graph.nodes for new in (replacements if node is layer else [node])]
    )


def _channel_axis(node: Node) -> int:
    assert node.operator.weights is not None
    return node.operator.weights[1]


def _bias_of(node: Node) -> Tensor:
    if len(node.inputs) > 2 and node.inputs[2] is not None:
        return node.inputs[2]
    return Tensor.constant(f"{node.name}/bias", np.zeros(node.output.shape[-1], np.float32))
