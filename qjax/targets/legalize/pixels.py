"""Takes the normalisation of 8-bit pixels into the first layer, where it costs nothing.

The factors go into the weights. What all channels' offsets have in common becomes the pixels' zero point, and the
rest goes into the bias. That last step is wrong for padding, which would no longer stand for zero. So before a
padded layer, offsets that differ take one depthwise convolution.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from ...fixedpoint.scales import namespace
from ...graph import Graph, Node, Tensor
from ...graph.builder import Builder, swapped
from ...graph.names import Names
from ...typing import Array
from ..definition import Target
from ..report import Rewrite
from ..rules import operands as on
from ..toolchain import Costs
from .normalisation import Affine, Chain, chain_before, computed, inputs_behind, steps_of
from .rewrites import Rewriter

RULE = "cost.pixels"
MOST_CHANNELS = 4
"""An input with more, and with no stated format, is not taken for an image."""
UNEVEN = 4.0
"""Factors that differ by more would leave some channel's weights too few steps."""


@dataclasses.dataclass(frozen=True)
class Levels:
    """The 256 values that an input is known to have."""

    step: float
    middle: float


@dataclasses.dataclass(frozen=True)
class Layers:
    """What the plan says of a float graph."""

    inputs: Mapping[Tensor, Levels | None]
    """The inputs that may hold pixels. None for one whose range calibration chooses."""
    dtype_of: Callable[[Node], np.dtype]
    has_own_type: Callable[[Node], bool]
    """A pattern or calibration gave it its type."""
    has_narrow_weights: Callable[[Node], bool]
    varying: Container[str]
    """The names of the constants that come from the model's variables. A plan may not depend on their values."""


def fold_normalisation(graph: Graph, target: Target, layers: Layers) -> tuple[Graph, list[Rewrite], set[str]]:
    """A float graph with the same meaning, what was changed, and the sums that need only another zero point."""
    chains = _chains(graph, layers)
    folder = _Folder(graph, target, layers)
    for layer, (chain, levels) in chains.items():
        folder.fold(layer, chain, levels)
    if not folder.rewrites:
        return graph, [], set()
    nodes = [new for node in graph.nodes for new in folder.replaced.get(node, [node])]
    return graph.replace(nodes=nodes).without_unused(), folder.rewrites, folder.offsets


def _is_layer(graph: Graph, node: Node) -> bool:
    """Weights that other nodes have too would be stored twice."""
    if node.op not in on.WEIGHTED or node.operator.is_transposed or on.is_grouped(node) or steps_of(node):
        return False
    is_constant = not on.all_constant([on.weights(node), on.bias(node)])
    return is_constant and node.inputs[0].data is None and len(graph.consumers[on.weights(node)]) == 1


def _reads_an_image(layer: Node) -> bool:
    shape = layer.inputs[0].shape
    return layer.op in on.CONVOLUTIONS and min(shape[1:3]) > 1 and shape[3] <= MOST_CHANNELS


def _chains(graph: Graph, layers: Layers) -> dict[Node, tuple[Chain, Levels | None]]:
    """For each layer that reads normalised pixels: the way there, and their levels if those are known."""
    pixels = inputs_behind(graph, layers.inputs, lambda node: not layers.has_own_type(node))
    chains = {}
    for layer in graph.nodes:
        chain = chain_before(graph, layer) if _is_layer(graph, layer) else None
        if chain is None or chain.start not in pixels or any(map(layers.has_own_type, chain.nodes)):
            continue
        levels = layers.inputs[pixels[chain.start]]
        is_quantized = all(layers.dtype_of(node).kind != "f" for node in (*chain.nodes, layer))
        if is_quantized and (levels is not None or _reads_an_image(layer)):
            chains[layer] = chain, levels
    # What something else reads must be computed in any case.
    taken = {*chains, *(node for chain, _ in chains.values() for node in chain.nodes)}
    return {
        layer: found
        for layer, found in chains.items()
        if all(
            n.output not in graph.outputs and taken >= {*graph.consumers[n.output]} for n in found[0].nodes
        )
    }


class _Folder:
    def __init__(self, graph: Graph, target: Target, layers: Layers) -> None:
        self.layers, self.costs = layers, target.toolchain.costs
        self.names = Names(taken=[*(t.name for t in graph.tensors), *(node.name for node in graph.nodes)])
        self.replaced: dict[Node, list[Node]] = {}
        self.rewrites: list[Rewrite] = []
        self.offsets: set[str] = set()
        self._moved: dict[tuple[Node | float, Tensor], Tensor] = {}
        """What one layer's form has computed already, for the next that reads the same pixels."""

    def fold(self, layer: Node, chain: Chain, levels: Levels | None) -> None:
        depth = layer.inputs[0].shape[3] if layer.op in on.CONVOLUTIONS else on.weights(layer).shape[1]
        affine = chain.affine(depth)
        centre = None if affine is None else self._centre(layer, chain, affine, levels)
        if affine is not None and centre is not None:
            self._into_layer(layer, chain, affine, centre)
        elif self.costs is not None and _reads_an_image(layer):
            self._as_depthwise(chain.without_last_moves, self.costs)

    def _centre(self, layer: Node, chain: Chain, affine: Affine, levels: Levels | None) -> float | None:
        """What to take off the pixels, for the layer to do the rest. None if it cannot."""
        zeros = None
        if not any(constant.name in self.layers.varying for constant in affine.constants):
            factor, offset = affine.now()
            sizes = np.abs(factor)
            is_finite = np.isfinite(factor).all() and np.isfinite(offset).all()
            if not (is_finite and 0 < sizes.max() <= UNEVEN * sizes.min()):
                return None
            zeros = -offset / factor
        elif levels is None or not _reads_an_image(layer):
            return None
        if not affine.has_offset or (zeros is not None and not zeros.any()):
            return 0.0
        is_narrow = self.layers.dtype_of(layer).itemsize == 1
        is_free = is_narrow and self.costs is not None
        is_padded = layer.op in on.CONVOLUTIONS and on.is_padded(layer)
        if is_padded or any(node.op == "PAD" for node in chain.nodes):
            if zeros is None or not is_free or not np.allclose(zeros, zeros[0], rtol=1e-6, atol=0):
                return None
            return float(zeros[0])
        # The error of rounded weights grows with what they multiply, so the pixels are centred where that is free.
        if is_free and levels is not None:
            return (
                levels.middle if zeros is None else levels.step * float(np.rint(zeros.mean() / levels.step))
            )
        if is_free and zeros is not None:
            return float(zeros.mean())
        is_coarse = is_narrow or levels is not None
        return 0.0 if is_coarse and not self.layers.has_narrow_weights(layer) else None

    def _into_layer(self, layer: Node, chain: Chain, affine: Affine, centre: float) -> None:
        b, x = Builder(layer.name, layer.source, names=self.names), chain.start
        if centre:
            if (centre, x) not in self._moved:
                offset = b.constant(np.full((1,) * len(x.shape), -centre))
                self._moved[centre, x] = b.binary("ADD", x, offset)
                self.offsets.add(b.nodes[-1].output.name)
            x = self._moved[centre, x]
        for node in chain.nodes:
            if not steps_of(node):
                if (node, x) not in self._moved:
                    self._moved[node, x] = _moved(b, node, x)
                x = self._moved[node, x]
        operands = _absorbing(layer, affine, centre, self.names)
        self.replaced[layer] = [*b.nodes, dataclasses.replace(layer, inputs=(x, *operands))]
        self._note(chain, f"it went into the weights and the bias of {layer.name}")

    def _as_depthwise(self, chain: Chain, costs: Costs) -> None:
        last = chain.nodes[-1]
        shape = last.output.shape
        affine = chain.affine(shape[-1]) if len(shape) == 4 and shape[-1] <= MOST_CHANNELS else None
        if affine is None or last in self.replaced:
            return
        b, x = Rewriter(last), chain.start
        for node in chain.nodes:
            x = x if steps_of(node) else _moved(b, node, x)
        count = costs.pixels_to_join(*shape[2:])
        image = b.reshape(x, (*shape[:2], shape[2] // count, count * shape[3]))

        def weights(*constants: Array) -> Array:
            return namespace(*constants).tile(affine(*constants)[0], count).reshape(1, 1, 1, -1)

        def bias(*constants: Array) -> Array:
            return namespace(*constants).tile(affine(*constants)[1], count)

        parts = (Tensor.derived(b.name(f.__name__), f, *affine.constants) for f in (weights, bias))
        y = b.reshape(b.window("DEPTHWISE_CONV_2D", (image, *parts)), shape)
        self.replaced[last] = self._named(b.nodes, chain, {y: last.output})
        self._note(chain, "it became one depthwise convolution, over several pixels at a time")

    def _named(self, nodes: Sequence[Node], chain: Chain, ends: Mapping[Tensor, Tensor]) -> list[Node]:
        """Ranges are stored under their tensors' names, so each new tensor needs one of its own."""
        old = {tensor for node in chain.nodes for tensor in node.tensors}
        new = dict.fromkeys(t for node in nodes for t in node.tensors if t not in old and t not in ends)
        renamed = {tensor: dataclasses.replace(tensor, name=self.names.unique(tensor.name)) for tensor in new}
        return [swapped(node, {**renamed, **ends}) for node in nodes]

    def _note(self, chain: Chain, change: str) -> None:
        first = chain.nodes[0]
        message = f"it normalises the pixels; {change}"
        self.rewrites.append(Rewrite(first.op, RULE, message, first.source, first.name))


def _moved(b: Builder, node: Node, x: Tensor) -> Tensor:
    """What a node that moves values makes of `x`."""
    return b.op(node.op, swapped(node, {computed(node): x}).inputs, node.output.shape, **node.attrs)


def _absorbing(layer: Node, affine: Affine, centre: float, names: Names) -> tuple[Tensor, Tensor | None]:
    """The weights and bias with which a layer gives, from the pixels less `centre`, what it gave before."""
    weights, bias = on.weights(layer), on.bias(layer)
    assert layer.operator.weights is not None
    outputs = layer.operator.weights[1]
    summed = tuple(axis for axis in range(len(weights.shape)) if axis != outputs)
    multiplier = weights.shape[-1] // len(affine.positions[0])

    def spread(values: Array) -> Array:
        return values if multiplier == 1 else values.repeat(multiplier)

    def scaled(w: Array, *constants: Array) -> Array:
        return w * spread(affine(*constants)[0])

    def shifted(b: Array, w: Array, *constants: Array) -> Array:
        factor, offset = affine(*constants)
        return b + (w * spread(offset + factor * centre)).sum(summed)

    new_weights = Tensor.derived(names.unique(f"{weights.name}/scaled"), scaled, weights, *affine.constants)
    if not affine.has_offset:
        return new_weights, bias
    if bias is None:
        bias = Tensor.constant(
            names.unique(f"{layer.name}/no_bias"), np.zeros(weights.shape[outputs], np.float32)
        )
    name = names.unique(f"{bias.name}/shifted")
    return new_weights, Tensor.derived(name, shifted, bias, weights, *affine.constants)
