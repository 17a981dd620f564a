"""Goes through a net layer by layer, so that each makes up for the errors of those before it."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import numpy as np

from qjax.core.qarray import along
from qjax.graph import Node, Tensor
from qjax.graph.batches import is_batched
from qjax.graph.interpret import float_step
from qjax.net import forward
from qjax.net.net import Net
from qjax.net.plan.plan import Plan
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
    exact, rounded = _Stream(net, originals, sample, None), _Stream(net, originals, sample, entries)
    for node in plan.graph.nodes:
        if layer := layers.pop(node, None):
            pair = [layer.patches(stream.gathered(layer.input)) for stream in (exact, rounded)]
            usable = all(np.isfinite(patches).all() for patches in pair)
            means = [patches.mean(axis=1, keepdims=True) for patches in pair]
            bias = layer.bias if correct_bias and usable else None
            weights, name = constants[layer.weights], layer.weights.name
            if layer.weights in adaptive and not layer.shared and usable:
                # What is the same at every position is the bias's to mend.
                pair = [patches - mean for patches, mean in zip(pair, means, strict=True)] if bias else pair
                entries[name], result = _adapted(plan, layer, weights, entries[name], pair)
            else:
                scale = entries[name]["scale"]
                result = simulate_weights(layer.weights, plan.weights[layer.weights], weights, scale)
            rounded.constants[layer.weights] = result
            if bias:
                shift = (means[0] @ layer.matrices(weights) - means[1] @ layer.matrices(result)).reshape(-1)
                entries[bias.name] = ranges.with_corrections(entries.get(bias.name), shift=shift)
                rounded.constants[bias] = constants[bias] + shift
        if not layers:
            break
        program = _program(plan, node, originals, size_of(net, sample[0][0]))
        exact.advance(node, program)
        rounded.advance(node, program)
    return entries


def _adapted(
    plan: Plan, layer: Layer, values: np.ndarray, entry: Entry, inputs: Sequence[np.ndarray]
) -> tuple[Entry, np.ndarray]:
    """The entry with which a layer's weights round adaptively, and what they round to."""
    weights = plan.weights[layer.weights]
    low, high = (level - weights.zero_point for level in weights.levels)
    scale = np.reshape(entry["scale"], (1 if weights.axis is None else layer.groups, 1, -1))
    integers, scale = round_adaptively(layer.matrices(values), scale, (low, high), inputs[0], inputs[1])
    integers, scale = layer.from_matrices(integers), scale.reshape(np.shape(entry["scale"]))
    step = along(scale, layer.axis, values.ndim)
    # Each weight moves no further than it must, so that training starts near the float model.
    least = np.where(integers == low, -np.inf, integers - MARGIN) * step
    most = np.where(integers == high, np.inf, integers + MARGIN) * step
    nudged = np.clip(values, least, most).astype(np.float32)
    nudge = (nudged - values) / along(ranges.peak(weights, values), layer.axis, values.ndim)
    updated = ranges.with_corrections({**entry, **ranges.weight_entry(weights, nudged, scale)}, nudge=nudge)
    return updated, integers * step


def _program(plan: Plan, node: Node, constants: Mapping[Tensor, Array], size: int) -> Program:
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


class _Stream:
    """The sample's activations that are still needed, chunk by chunk: rounded, if there are `entries`."""

    def __init__(
        self,
        net: Net,
        constants: Mapping[Tensor, Array],
        sample: Sequence[tuple[Inputs, int]],
        entries: Entries | None,
    ) -> None:
        self._plan, self._entries, self.constants = net.plan, entries, dict(constants)
        self._counts, size = [count for _, count in sample], size_of(net, sample[0][0])
        self._reads = collections.Counter(t for node in self._plan.graph.nodes for t in _computed(node))
        self._values: dict[Tensor, list[np.ndarray]] = {}
        for index, tensor in enumerate(self._plan.graph.inputs):
            arrays = (inputs[index][:, None] if is_batched(tensor) else inputs[index] for inputs, _ in sample)
            self._values[tensor] = [
                self._held(tensor, np.broadcast_to(x, (size, *tensor.shape))) for x in arrays
            ]

    def _held(self, tensor: Tensor, values: Array) -> np.ndarray:
        if self._entries is None or tensor not in self._plan.ranges:
            return np.asarray(values)
        scale, low, high = ranges.activation_grid(self._plan.ranges[tensor], self._entries)
        return np.clip(np.rint(np.asarray(values, np.float32) / scale), low, high) * scale

    def gathered(self, tensor: Tensor) -> np.ndarray:
        if tensor.data is not None:
            return np.asarray(self.constants[tensor])
        return np.concatenate(
            [x[:count] for x, count in zip(self._values[tensor], self._counts, strict=True)]
        )

    def advance(self, node: Node, program: Program) -> None:
        from_model = jax.device_put([self.constants[tensor] for tensor in _from_model(self._plan, node)])
        self._values.update({tensor: [] for tensor in node.outputs})
        for chunk in range(len(self._counts)):
            results = program(from_model, [self._values[tensor][chunk] for tensor in _computed(node)])
            for tensor, values in zip(node.outputs, results, strict=True):
                self._values[tensor].append(self._held(tensor, values))
        self._reads.subtract(_computed(node))
        self._values = {tensor: chunks for tensor, chunks in self._values.items() if self._reads[tensor] > 0}
