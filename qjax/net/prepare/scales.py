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

from ...core.operator import Spec
from ...fixedpoint.scales import fence, single
from ...graph import Tensor
from ...typing import Array
from ..plan.plan import HIGHEST_SCALE, Plan
from . import ranges
from .ranges import joined

Format = tuple[Array, Array]
"""A scale and a zero point."""


class Scales:
    """Gives each activation range, each constant and each layer's weights a slot in one vector of scales.

    The slot of weights holds their largest scale, and their channels lie in a second vector.
    With `settled` formats, the activations keep those, and only the constants get new scales.
    """

    def __init__(self, plan: Plan, settled: Mapping[Tensor, Spec] | None = None) -> None:
        self.plan, self.settled = plan, settled
        own = [t for t in plan.sources if t.scale is not None and t not in plan.ranges]
        self.constants = [t for t in own if t not in plan.weights and t not in plan.biases]
        self.ranges = plan.learned_ranges if settled is None else []
        holders = [range_.tensors for range_ in plan.ranges_by_name] if settled is None else []
        holders += [(tensor,) for tensor in (*self.constants, *plan.weights)]
        self.adjustable = len(holders)
        self.slots = {tensor: slot for slot, members in enumerate(holders) for tensor in members}
        self.fixed: list[Array] = [1.0]
        """The scales after the adjustable ones. The 1 stands in for a factor that a floor lacks."""
        widths = [1 if w.axis is None else tensor.shape[w.axis] for tensor, w in plan.weights.items()]
        ends = np.cumsum(widths, dtype=int)
        self.channels = {
            t: np.arange(end - n, end) for t, n, end in zip(plan.weights, widths, ends, strict=True)
        }
        self.owners = np.repeat([self.slots[tensor] for tensor in plan.weights], widths).astype(np.int32)
        bounded = [(r, floor) for r in self.ranges for floor in r.scale_bounds]
        self.floor_slots = self._slots([(r.tensors[0], *f.factors, None)[:3] for r, f in bounded], 3)
        self.floor_gains = np.array([1 / floor.limit for _, floor in bounded])
        self.products = [self._slots(wave, 3) for wave in self._products_in_waves()]
        agreeing = {bias.weights: bias for bias in plan.biases.values() if bias.must_agree}
        layers = [(bias.weights, bias.input, bias.output) for bias in agreeing.values()]
        self.layers = self._slots([*layers, *self._matmuls()], 3)
        self.bias_slots = self._slots([(b.input, b.output) for b in plan.biases.values()], 2)

    def _slot(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return self.adjustable
        if tensor not in self.slots:
            range_ = self.plan.ranges.get(tensor)
            self.slots[tensor] = self.adjustable + len(self.fixed)
            if self.settled is not None:
                self.fixed.append(self.settled[tensor].scale)
            else:
                self.fixed.append(range_.fixed[0] if range_ and range_.fixed else float(np.max(tensor.scale)))
        return self.slots[tensor]

    def _slots(self, rows: Sequence[Sequence[Tensor | None]], columns: int) -> np.ndarray:
        return np.array([list(map(self._slot, row)) for row in rows], np.int32).reshape(-1, columns).T

    def _matmuls(self) -> list[tuple[Tensor, ...]]:
        """For each matrix product that must agree: an operand whose scale may move, the other, and the result."""
        in_products = {slot for wave in self.products for slot in wave.ravel()}

        def may_move(tensor: Tensor) -> bool:
            slot = self._slot(tensor)
            return slot < self.adjustable and slot not in in_products

        rows: list[tuple[Tensor, ...]] = []
        for node in self.plan.agreeing_matmuls:
            other, moved = sorted(node.inputs, key=may_move)
            if may_move(moved):
                rows.append((moved, other, node.output))
        return rows

    def _products_in_waves(self) -> list[list[tuple[Tensor, ...]]]:
        """The result and operands of each MUL that must agree, after the MULs that feed it."""
        depth: dict[Any, int] = {}
        waves = collections.defaultdict(list)
        for range_ in self.ranges:
            if range_.product_of:
                depth[range_] = 1 + max(depth.get(self.plan.ranges.get(t), 0) for t in range_.product_of)
                waves[depth[range_]].append((range_.tensors[0], *range_.product_of))
        return [waves[level] for level in sorted(waves)]

    def arguments(self, entries: Mapping[str, Any], constants: Mapping[Tensor, Array]) -> dict[str, Any]:
        """What `compute` needs of the weights' entries and the float constants. Nothing here rounds."""
        plan = self.plan
        constants = {tensor: lax.stop_gradient(values) for tensor, values in constants.items()}

        def gathered(names: Sequence[str], fields: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> Any:
            pairs = list(zip(names, shapes, strict=True))
            return {f: joined([jnp.broadcast_to(entries[n][f], shape) for n, shape in pairs]) for f in fields}

        shapes = [self.channels[tensor].shape for tensor in plan.weights]
        finite = [jnp.where(jnp.isfinite(constants[t]), constants[t], 0) for t in self.constants]
        sizes = [jnp.abs(constants[tensor]) for tensor in plan.biases]
        return {
            "ends": [joined([x.min() for x in finite]), joined([x.max() for x in finite])],
            "weights": gathered([tensor.name for tensor in plan.weights], ranges.WEIGHT_FIELDS, shapes),
            "peaks": joined([ranges.peak(weights, constants[t]) for t, weights in plan.weights.items()]),
            "biases": joined(sizes),
            "fixed": lax.stop_gradient(jnp.asarray(self.fixed, np.float32)),
        }

    def compute(
        self, arguments: Mapping[str, Any], activations: ranges.Entry | None, sizes: Sequence[Array] | None
    ) -> tuple[Array, Array, Array]:
        """The scales and the zero points by slot, and the scales of the weights' channels.

        `activations` and `sizes` are those of `ranges.activation_formats`.
        """
        formats = [ranges.activation_formats(self.plan, activations, sizes)] if activations else []
        low, high = arguments["ends"]
        formats.append(ranges.formats_covering(low, high, [t.dtype for t in self.constants]))
        learned = [
            self.plan.learns_scale(tensor) for tensor in self.plan.weights for _ in self.channels[tensor]
        ]
        channels = ranges.weight_scale(arguments["weights"], arguments["peaks"], np.array(learned, bool))
        rest = [np.zeros(len(self.plan.weights), np.float32), arguments["fixed"]]
        scales, zero_points = joined([f[0] for f in formats] + rest), joined([f[1] for f in formats])
        # The float32 pass only gives gradients, which go straight through the adjustments.
        if scales.dtype == np.float64:
            if self.plan.formats.version > 1 and self.plan.biases and self.ranges:
                scales = self._inputs_widened(channels, scales, arguments["biases"])
            channels = self._widened(channels, scales, arguments["biases"])
            scales, channels = self._adjusted(scales, channels)
        return scales, zero_points, channels

    def _least_products(self, scales: Array, bias_sizes: Array) -> tuple[np.ndarray, Array]:
        """For each element of each bias: its input's slot, and the least input scale times weight scale.

        At that product the bias fits, and the rescaling to the result is not zero.
        """
        biases, sizes = self.plan.biases.values(), [tensor.size for tensor in self.plan.biases]
        limits = np.repeat([bias.limit for bias in biases], sizes)
        multipliers = np.repeat([self.plan.weights[bias.weights].lowest_multiplier for bias in biases], sizes)
        inputs, outputs = np.repeat(self.bias_slots, sizes, axis=1)
        return inputs, jnp.maximum(bias_sizes / limits, scales[outputs] * multipliers)

    def _inputs_widened(self, channels: Array, scales: Array, bias_sizes: Array) -> Array:
        """Where an input is all but zero, it gives way. Weights that round to zero would pass it no gradient."""
        inputs, product = self._least_products(scales, bias_sizes)
        largest = jnp.zeros_like(scales).at[self.owners].max(channels)[self.owners[self.bias_channels()]]
        needed = jnp.minimum(product / jnp.maximum(largest, 1e-30), jnp.sqrt(product))
        return scales.at[inputs].max(
            jnp.where(inputs < len(self.ranges), jnp.minimum(needed, HIGHEST_SCALE), 0)
        )

    def _widened(self, channels: Array, scales: Array, bias_sizes: Array) -> Array:
        """Weight scales at which each layer has its least product."""
        plan = self.plan
        lowest = [np.full(len(self.channels[t]), weights.lowest_scale) for t, weights in plan.weights.items()]
        channels = jnp.maximum(channels, np.concatenate([[], *lowest]))
        if plan.biases:
            inputs, product = self._least_products(scales, bias_sizes)
            channels = channels.at[self.bias_channels()].min(HIGHEST_SCALE / scales[inputs])
            channels = channels.at[self.bias_channels()].max(product / scales[inputs])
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
        if (matching := self.plan.matching) is None:
            return scales, channels
        for wave in self.products:
            scales = _agreeing(lambda s, a, b: matching.output_scale(a, b, s), scales, wave)
        if self.layers.size:
            scales = _agreeing(lambda s, x, y: matching.weight_scale(x, s, y), scales, self.layers)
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
            if range_.fixed is not None and self.settled is None:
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
