"""Keeps physical units out of 8-bit tensors, by moving each channel's shift and scale to the model's boundary.

A tensor has one scale and zero point, so a pressure near 101,325 leaves nothing for an acceleration near 0.01.
An input is standardised before it is quantized, and the first weights undo that. The last weights give
standardised outputs, which get their units back afterwards. Every tensor that keeps its name keeps its meaning.
"""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np

from ...graph import Graph, Node, Tensor
from ...graph.builder import swapped
from ...typing import Array
from ..formats import Formats
from .trails import Trail, ends_of, offsets_of, takes_units, trails_of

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


def standardised(graph: Graph, tensor: Tensor, units: Units) -> Graph:
    """The graph in which all that can do so reads `tensor` without its units."""
    trails = trails_of(graph, tensor, units.axis, len(units.scale))
    ends = ends_of(graph, trails)
    source = next(iter(ends)).source
    centred, z = (Tensor(name, tensor.shape, tensor.dtype) for name in added_names(STANDARDISED, tensor))
    shift = Tensor.constant(f"{centred.name}/shift", units.along(units.shift, tensor))
    factor = Tensor.constant(f"{z.name}/factor", 1 / units.along(units.scale, tensor))
    added = [
        Node("SUB", [tensor, shift], [centred], source=source),
        Node("MUL", [centred, factor], [z], source=source),
    ]
    copies = {t: dataclasses.replace(t, name=f"{t.name}/standardised") for t in trails if trails[t].degree}
    copies[tensor] = z
    nodes: list[Node] = []
    # The steps of a loop share their constants, and must go on doing so.
    shared: dict[Hashable, tuple[Tensor, Tensor]] = {}
    for node in graph.nodes:
        if tensor in node.inputs:
            nodes, added = nodes + added, []
        if node in ends and takes_units(node):
            trail = ends[node]
            key = (*node.inputs[1:], trail.channels.tobytes(), trail.shifts, trail.degree)
            if key not in shared:
                shared[key] = _absorbing(node, trail, units)
            nodes.append(dataclasses.replace(node, inputs=(copies[node.inputs[0]], *shared[key])))
            continue
        if node not in ends:
            nodes.append(node)
        if node.output in trails and node.output is not tensor:
            offsets = {t: _without_scale(t, trails[node.output], node, units) for t in offsets_of(node)}
            nodes.append(swapped(node, copies | offsets))
    return graph.replace(nodes=nodes).without_unused()


def _scales(trail: Trail, units: Units) -> np.ndarray:
    return np.array([1, *units.scale], np.float32)[trail.channels.astype(np.int64)] ** np.float32(
        trail.degree
    )


def _without_scale(offset: Tensor, trail: Trail, node: Node, units: Units) -> Tensor:
    scales = _scales(trail, units) ** np.float32(1 / node.operator.degree)
    for axis in range(scales.ndim):
        first = scales.take([0], axis)
        scales = first if (scales == first).all() else scales
    return Tensor.derived(f"{offset.name}/standardised", lambda values: values / scales, offset)


def _absorbing(node: Node, trail: Trail, units: Units) -> tuple[Tensor, Tensor]:
    """The weights and bias with which a layer gives from standardised values what it gave from the raw ones."""
    weights, bias = node.inputs[1], _bias_of(node)
    repeats = weights.shape[-1] // trail.channels.size
    scale = _scales(trail, units).repeat(repeats)
    shift = (
        np.array([0, *units.shift], np.float32)[trail.channels.astype(np.int64)].repeat(repeats)
        * trail.shifts
    )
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
    z, scaled = (Tensor(f"{tensor.name}/{name}", tensor.shape, tensor.dtype) for name in _SUFFIXES[RESTORED])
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
