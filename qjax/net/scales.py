"""From learned ranges to scales that the runtimes and the target accept, whatever the optimizer did.

All layers go through each step together, as vectors: XLA would otherwise compile and launch a dozen tiny
kernels for every layer.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..fixedpoint.scales import Array, fence, single
from ..graph import Tensor
from ..targets.agreement import agreeing_output_scale, agreeing_weight_scale
from . import ranges
from .plan import HIGHEST_SCALE, Plan

Format = tuple[Array, Array]
"""A scale and a zero point."""


def joined(arrays: Sequence[Array]) -> Array:
    return jnp.concatenate([jnp.ravel(x) for x in arrays]) if arrays else jnp.zeros(0, np.float32)


class Scales:
    """Gives each activation range, each constant and each layer's weights a slot in one vector of scales.

    The slot of weights holds their largest scale, and their channels lie in a second vector.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        own = [t for t in plan.sources if t.scale is not None and t not in plan.ranges]
        self.constants = [t for t in own if t not in plan.weights and t not in plan.biases]
        by_type = collections.defaultdict(list)
        for range_ in plan.learned_ranges:
            by_type[range_.dtype].append(range_)
        self.ranges_by_type = dict(by_type)
        holders = [r.members for group in by_type.values() for r in group]
        holders += [(tensor,) for tensor in (*self.constants, *plan.weights)]
        self.adjustable = len(holders)
        self.slots = {tensor: slot for slot, members in enumerate(holders) for tensor in members}
        self.fixed = [1.0]
        """The scales after the adjustable ones. The first is the second factor of a floor that has one."""
        widths = [1 if w.axis is None else tensor.shape[w.axis] for tensor, w in plan.weights.items()]
        ends = np.cumsum(widths, dtype=int)
        self.channels = {
            t: np.arange(end - n, end) for t, n, end in zip(plan.weights, widths, ends, strict=True)
        }
        self.owners = np.repeat([self.slots[tensor] for tensor in plan.weights], widths).astype(np.int32)
        bounded = [(r, floor) for r in plan.learned_ranges for floor in r.floors]
        self.floor_slots = self._slots([(r.members[0], *f.factors, None)[:3] for r, f in bounded], 3)
        self.floor_gains = np.array([1 / floor.limit for _, floor in bounded])
        self.products = [self._slots(wave, 3) for wave in self._products_in_waves()]
        agreeing = {bias.weights: bias for bias in plan.biases.values() if bias.must_agree}
        self.layers = self._slots([(b.weights, b.input, b.output) for b in agreeing.values()], 3)
        self.bias_slots = self._slots([(b.input, b.output) for b in plan.biases.values()], 2)

    def _slot(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return self.adjustable
        if tensor not in self.slots:
            range_ = self.plan.ranges.get(tensor)
            self.slots[tensor] = self.adjustable + len(self.fixed)
            self.fixed.append(range_.fixed[0] if range_ and range_.fixed else float(np.max(tensor.scale)))
        return self.slots[tensor]

    def _slots(self, rows: Sequence[Sequence[Tensor | None]], columns: int) -> np.ndarray:
        return np.array([list(map(self._slot, row)) for row in rows], np.int32).reshape(-1, columns).T

    def _products_in_waves(self) -> list[list[tuple[Tensor, ...]]]:
        """The result and operands of each MUL that must agree, after the MULs that feed it."""
        depth: dict[Any, int] = {}
        waves = collections.defaultdict(list)
        for range_ in self.plan.learned_ranges:
            if range_.product_of:
                depth[range_] = 1 + max(depth.get(self.plan.ranges.get(t), 0) for t in range_.product_of)
                waves[depth[range_]].append((range_.members[0], *range_.product_of))
        return [waves[level] for level in sorted(waves)]

    def arguments(self, entries: Mapping[str, Any], constants: Mapping[Tensor, Array]) -> dict[str, Any]:
        """What `compute` needs of the ranges and the float constants. Nothing here rounds."""
        plan = self.plan

        def gathered(names: Sequence[str], fields: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> Any:
            pairs = list(zip(names, shapes, strict=True))
            return {f: joined([jnp.broadcast_to(entries[n][f], shape) for n, shape in pairs]) for f in fields}

        activations = [
            {f: jnp.stack([entries[r.name][f] for r in group]) for f in ranges.ACTIVATION_FIELDS}
            for group in self.ranges_by_type.values()
        ]
        shapes = [self.channels[tensor].shape for tensor in plan.weights]
        finite = [jnp.where(jnp.isfinite(constants[t]), constants[t], 0) for t in self.constants]
        sizes = [jnp.abs(constants[tensor]) for tensor in plan.biases]
        return {
            "activations": activations,
            "ends": lax.stop_gradient([joined([x.min() for x in finite]), joined([x.max() for x in finite])]),
            "weights": gathered([tensor.name for tensor in plan.weights], ranges.WEIGHT_FIELDS, shapes),
            "peaks": joined([ranges.peak(weights, constants[t]) for t, weights in plan.weights.items()]),
            "biases": lax.stop_gradient(joined(sizes)),
        }

    def compute(self, arguments: Mapping[str, Any]) -> tuple[Array, Array, Array]:
        """The scales and the zero points by slot, and the scales of the weights' channels."""
        formats = [
            jax.vmap(lambda entry, dtype=dtype: ranges.activation_format(entry, dtype))(stacked)
            for dtype, stacked in zip(self.ranges_by_type, arguments["activations"], strict=True)
        ]
        low, high = arguments["ends"]
        formats.append(ranges.formats_covering(low, high, [t.dtype for t in self.constants]))
        channels = ranges.weight_scale(arguments["weights"], arguments["peaks"])
        rest = np.array([0] * len(self.plan.weights) + self.fixed, np.float32)
        scales, zero_points = joined([f[0] for f in formats] + [rest]), joined([f[1] for f in formats])
        # The float32 pass only gives gradients, which go straight through the adjustments.
        if scales.dtype == np.float64:
            channels = self._widened(channels, scales, arguments["biases"])
            scales, channels = self._adjusted(scales, channels)
        return scales, zero_points, channels

    def _widened(self, channels: Array, scales: Array, bias_sizes: Array) -> Array:
        """Weight scales at which each bias fits, and the rescaling to each result is not zero."""
        plan = self.plan
        lowest = [np.full(len(self.channels[t]), weights.lowest_scale) for t, weights in plan.weights.items()]
        channels = jnp.maximum(channels, np.concatenate([[], *lowest]))
        if plan.biases:
            sizes = [tensor.size for tensor in plan.biases]
            limits = np.repeat([bias.limit for bias in plan.biases.values()], sizes)
            least = np.repeat(
                [plan.weights[b.weights].lowest_multiplier for b in plan.biases.values()], sizes
            )
            inputs, outputs = np.repeat(self.bias_slots, sizes, axis=1)
            needed = jnp.maximum(bias_sizes / limits, scales[outputs] * least) / scales[inputs]
            channels = channels.at[self.bias_channels()].min(HIGHEST_SCALE / scales[inputs])
            channels = channels.at[self.bias_channels()].max(needed)
        return jnp.minimum(channels, HIGHEST_SCALE)

    def bias_channels(self) -> np.ndarray:
        """For each element of each bias in turn, the channel of the weights that it belongs to."""
        pairs = self.plan.biases.items()
        return np.concatenate([np.broadcast_to(self.channels[bias.weights], t.size) for t, bias in pairs])

    def _adjusted(self, scales: Array, channels: Array) -> tuple[Array, Array]:
        scales = scales.at[self.owners].max(channels)
        factors = np.concatenate([self.layers[:2].ravel(), *(wave[1:].ravel() for wave in self.products)])
        short = np.isin(np.arange(len(scales)), factors[factors < self.adjustable])
        scales = jnp.where(short, _in_twelve_bits(scales), scales) if short.any() else scales
        scales = self._above_floors(scales)
        for wave in self.products:
            scales = _agreeing(lambda s, a, b: agreeing_output_scale(a, b, s), scales, wave)
        if self.layers.size:
            scales = _agreeing(lambda s, x, y: agreeing_weight_scale(x, s, y), scales, self.layers)
            channels = jnp.where(np.isin(self.owners, self.layers[0]), scales[self.owners], channels)
        return scales, channels

    def _above_floors(self, scales: Array) -> Array:
        """A raised scale can raise the floors after it, so this repeats until none moves."""
        results, first, second = self.floor_slots

        def raised(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            scales, _, turn = carry
            needed = jnp.minimum(scales[first] * scales[second] * self.floor_gains, HIGHEST_SCALE)
            return scales.at[results].max(needed), jnp.any(needed > scales[results]), turn + 1

        if not results.size:
            return scales
        return lax.while_loop(lambda carry: carry[1] & (carry[2] <= results.size), raised, (scales, True, 0))[
            0
        ]

    def by_tensor(self, scales: Array, zero_points: Array, channels: Array) -> dict[Tensor, Format]:
        """The format of every activation and constant but the biases, from the results of `compute`."""
        by_slot = [(scales[slot], zero_points[slot]) for slot in range(len(zero_points))]
        formats = {tensor: by_slot[slot] for tensor, slot in self.slots.items() if slot < len(by_slot)}
        for tensor, range_ in self.plan.ranges.items():
            if range_.fixed is not None:
                formats[tensor] = (
                    np.asarray(range_.fixed[0], np.float32),
                    np.asarray(range_.fixed[1], np.int32),
                )
        for tensor, weights in self.plan.weights.items():
            start, count = int(self.channels[tensor][0]), len(self.channels[tensor])
            scale = channels[start] if weights.axis is None else channels[start : start + count]
            formats[tensor] = scale, np.full(scale.shape, weights.zero_point, np.int32)
        return formats


def _in_twelve_bits(scale: Array) -> Array:
    """The product of two such scales is exact in float32, so it cannot be rounded in two ways."""
    bits = fence(scale.astype(np.float32)).view(np.int32)
    return ((bits + 0xFFF) & ~0xFFF).view(np.float32).astype(np.float64)


def _agreeing(search: Callable[..., Array], scales: Array, slots: np.ndarray) -> Array:
    """Moves the scales in the first row of `slots` to where Vela's multiplier is TFLM's."""
    return scales.at[slots[0]].set(jax.vmap(search)(*single(scales[slots])).astype(scales.dtype))
