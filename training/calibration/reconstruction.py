"""Goes through a net layer by layer, so that each makes up for the errors of those before it."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np
from tqdm.auto import tqdm

from qjax.core.operator import ACTIVATIONS
from qjax.core.qarray import along
from qjax.graph import Node, Tensor
from qjax.graph.batches import is_batched
from qjax.graph.interpret import float_step
from qjax.net import forward
from qjax.net.net import Net
from qjax.net.plan.plan import Plan, Weights
from qjax.net.prepare import ranges
from qjax.net.prepare.ranges import Entries, Entry
from qjax.net.prepare.rounding import simulate_weights
from qjax.typing import Array

from ..samples import Inputs, size_of
from .layers import Layer, layers_of
from .rounding import round_adaptively

Program = Callable[[list[Array], list[Array]], Sequence[Array]]

MARGIN = 0.35
"""A nudged weight lies within this many steps of its integer, so that no last bit can change it."""
CLAMPED_WEIGHT, NEAR_CLAMP = 0.1, 0.1
"""What an error counts for in an output that a ReLU clamps, by more than this share of the channel's deviation."""
GAIN_DAMPING, GAINS = 0.02, (0.8, 1.25)


def reconstructed(
    net: Net,
    constants: Mapping[Tensor, np.ndarray],
    entries: Entries,
    sample: Sequence[tuple[Inputs, int]],
    adaptive: Collection[Tensor],
    correct_bias: bool,
) -> dict[str, Entry]:
    """`entries` with the `adaptive` weights rounded adaptively, and with corrected biases."""
    plan, entries = net.plan, dict(entries)
    layers = layers_of(plan)
    originals = forward.float_constants(plan, constants)
    exact, rounded = Stream(net, originals, sample, None), Stream(net, originals, sample, entries)
    with tqdm(desc="calibrate", total=len(layers), unit=" layers", delay=5, disable=None, leave=False) as bar:
        for node in plan.graph.nodes:
            if layer := layers.pop(node, None):
                pair = [layer.patches(stream.chunks(layer.input)) for stream in (exact, rounded)]
                usable = all(np.isfinite(patches).all() for patches in pair)
                adapts = usable and layer.weights in adaptive and not layer.shared
                bias = layer.bias if usable and correct_bias else None
                rounded.constants |= _mend(plan, layer, constants, entries, pair, adapts, bias)
                bar.update()
            if not layers:
                break
            program = node_program(plan, node, originals, exact.size)
            exact.advance(node, program)
            rounded.advance(node, program)
    return entries


def _mend(
    plan: Plan,
    layer: Layer,
    constants: Mapping[Tensor, np.ndarray],
    entries: dict[str, Entry],
    inputs: Sequence[np.ndarray],
    adapts: bool,
    bias: Tensor | None,
) -> dict[Tensor, np.ndarray]:
    """Updates a layer's `entries` from its float and rounded `inputs`, and returns the constants that they give."""
    weights, values, name = plan.weights[layer.weights], constants[layer.weights], layer.weights.name
    if not adapts:
        result = simulate_weights(layer.weights, weights, values, entries[name]["scale"])
        if bias is None:
            return {layer.weights: result}
        means = [_mean(x, np.ones((1, x.shape[1], 1), np.float32)) for x in inputs]
        shift = means[0] @ layer.matrices(values) - means[1] @ layer.matrices(result)
    else:
        scale = np.reshape(entries[name]["scale"], (1 if weights.axis is None else layer.groups, 1, -1))
        offset = None if bias is None else constants[bias].reshape(layer.groups, 1, -1)
        integers, scale, shift = _adapted(layer, weights, layer.matrices(values), offset, scale, inputs)
        entries[name], result = _nudged(layer, weights, values, entries[name], integers, scale)
        if bias is None:
            return {layer.weights: result}
    entries[bias.name] = ranges.with_corrections(entries.get(bias.name), shift=shift.ravel())
    return {layer.weights: result, bias: constants[bias] + shift.ravel()}


def _adapted(
    layer: Layer,
    weights: Weights,
    matrices: np.ndarray,
    bias: np.ndarray | None,
    scale: np.ndarray,
    inputs: Sequence[np.ndarray],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The integers and scales that keep a layer's outputs, and the shift of its `bias` if that may change."""
    levels = weights.levels[0] - weights.zero_point, weights.levels[1] - weights.zero_point
    if bias is None:
        return *round_adaptively(matrices, scale, levels, inputs[0], inputs[1]), np.zeros(0)
    wanted = inputs[0] @ matrices
    clamp = ACTIVATIONS[layer.node.attrs.get("activation", "NONE")]
    counts = _importance(wanted + bias, *clamp)
    # The channels of a group share one Hessian, so only a channel that is alone can weigh its rows.
    rows = counts if matrices.shape[2] == 1 else np.ones((1, wanted.shape[1], 1), np.float32)
    # What is the same at every position is the bias's to mend.
    exact, rounded = ((x - _mean(x, rows)) * np.sqrt(rows) for x in inputs)
    integers, scale = round_adaptively(matrices, scale, levels, exact, rounded)
    found = inputs[1] @ (integers * scale)
    if np.isfinite(clamp).any() and weights.axis is not None:
        gain = _gain(found, wanted, counts)
        scale, found = scale * gain, found * gain
    return integers, scale, _mean(wanted - found, counts)


def _importance(outputs: np.ndarray, low: float, high: float) -> np.ndarray:
    """What an error counts for in each of the outputs, if they are then clamped."""
    near = NEAR_CLAMP * np.abs(outputs - outputs.mean(axis=1, keepdims=True)).mean(axis=1, keepdims=True)
    return np.where(
        (outputs >= low - near) & (outputs <= high + near), np.float32(1), np.float32(CLAMPED_WEIGHT)
    )


def _mean(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Over the positions, each of which `counts` for so much: in every column, or in each by itself."""
    total = counts.mT @ values if counts.shape[2] == 1 else (counts * values).sum(axis=1, keepdims=True)
    return total / counts.sum(axis=1, keepdims=True)


def _gain(found: np.ndarray, wanted: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The factor for each channel that brings the outputs that count nearest to the wanted ones."""
    size = np.maximum(np.abs(found).max(axis=1, keepdims=True), 1e-30)  # Squares must not overflow.
    varying, errors = (found - _mean(found, counts)) / size, (wanted - found) / size
    energy = _mean(np.square(varying), counts) + GAIN_DAMPING * varying.var(axis=1, keepdims=True)
    return np.clip(1 + _mean(varying * errors, counts) / np.maximum(energy, 1e-8), *GAINS)


def _nudged(
    layer: Layer, weights: Weights, values: np.ndarray, entry: Entry, integers: np.ndarray, scale: np.ndarray
) -> tuple[Entry, np.ndarray]:
    """The entry with which `values` round to these integers, and the real numbers that those stand for."""
    low, high = (level - weights.zero_point for level in weights.levels)
    integers, scale = layer.from_matrices(integers), scale.reshape(np.shape(entry["scale"]))
    step = along(scale, layer.axis, values.ndim)
    # Each weight moves no further than it must, so that training starts near the float model.
    least = np.where(integers == low, -np.inf, integers - MARGIN) * step
    most = np.where(integers == high, np.inf, integers + MARGIN) * step
    nudged = np.clip(values, least, most).astype(np.float32)
    nudge = (nudged - values) / along(ranges.peak(weights, values), layer.axis, values.ndim)
    updated = ranges.with_corrections({**entry, **ranges.weight_entry(weights, nudged, scale)}, nudge=nudge)
    return updated, integers * step


def node_program(plan: Plan, node: Node, constants: Mapping[Tensor, Array], size: int) -> Program:
    """A node in float, from its constants out of the model and a chunk of each computed operand."""

    def one_sample(from_model: list[Array], computed: list[Array]) -> Sequence[Array]:
        values = dict(constants)
        values.update(zip(_from_model(plan, node), from_model, strict=True))
        values.update(zip(_computed(node), computed, strict=True))
        return float_step(node, [None if tensor is None else values[tensor] for tensor in node.inputs])

    return jax.jit(jax.vmap(one_sample, in_axes=(None, 0), axis_size=size))


def _from_model(plan: Plan, node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor in plan.sources]


def _computed(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor is not None and tensor.data is None]


class Stream:
    """The sample's activations that are still needed, chunk by chunk: rounded, if there are `entries`."""

    def __init__(
        self,
        net: Net,
        constants: Mapping[Tensor, Array],
        sample: Sequence[tuple[Inputs, int]],
        entries: Entries | None,
    ) -> None:
        self._plan, self._entries, self.constants = net.plan, entries, dict(constants)
        self._counts, self.size = [count for _, count in sample], size_of(net, sample[0][0])
        self._reads = collections.Counter(t for node in self._plan.graph.nodes for t in _computed(node))
        self._values: dict[Tensor, list[np.ndarray]] = {}
        for index, tensor in enumerate(self._plan.graph.inputs):
            arrays = (inputs[index][:, None] if is_batched(tensor) else inputs[index] for inputs, _ in sample)
            self._values[tensor] = [
                self._held(tensor, np.broadcast_to(x, (self.size, *tensor.shape))) for x in arrays
            ]

    def _held(self, tensor: Tensor, values: Array) -> np.ndarray:
        if self._entries is None or tensor not in self._plan.ranges:
            return np.asarray(values)
        scale, low, high = ranges.activation_grid(self._plan.ranges[tensor], self._entries)
        steps = np.asarray(values, np.float32) / scale
        return np.multiply(np.clip(np.rint(steps, out=steps), low, high, out=steps), scale, out=steps)

    def chunks(self, tensor: Tensor) -> list[np.ndarray]:
        """A tensor's values, without the padding."""
        if tensor.data is not None:
            return [np.asarray(self.constants[tensor])]
        return [x[:count] for x, count in zip(self._values[tensor], self._counts, strict=True)]

    def advance(self, node: Node, program: Program) -> None:
        from_model = jax.device_put([self.constants[tensor] for tensor in _from_model(self._plan, node)])
        operands = [collections.deque(self._values[tensor]) for tensor in _computed(node)]
        # An operand that no later node reads is freed chunk by chunk, as the results grow.
        self._reads.subtract(_computed(node))
        self._values = {tensor: chunks for tensor, chunks in self._values.items() if self._reads[tensor] > 0}
        self._values.update({tensor: [] for tensor in node.outputs})
        for _ in self._counts:
            results = program(from_model, [chunks.popleft() for chunks in operands])
            for tensor, values in zip(node.outputs, results, strict=True):
                self._values[tensor].append(self._held(tensor, values))
