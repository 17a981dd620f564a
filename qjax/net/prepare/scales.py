"""From learned ranges to scales that the runtimes and the target accept, whatever the optimizer did.

All layers go through each step together, as vectors: XLA would otherwise compile and launch a dozen tiny
kernels for every layer.
"""

import collections
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ...core.operator import Spec
from ...core.portable import in_float64, joined, pieces, scatter, stop_gradient, while_loop
from ...fixedpoint.scales import fence, namespace, single
from ...graph import Tensor
from ...typing import Array
from ..plan.plan import HIGHEST_SCALE, Plan, Range
from . import ranges
from .channels import Channels
from .offsets import offset_of
from .ranges import Entries, Entry
from .repeats import distinct, joined_once, once_each, picked

Format = tuple[Array, Array]
"""A scale and a zero point."""


class _Measures(NamedTuple):
    """All that decides the scales."""

    activations: Entry | None
    sizes: Sequence[Array] | None
    """These two are the arguments of `ranges.activation_formats`."""
    weights: Entry
    """The weights' entries, with an element for each channel."""
    peaks: Array
    """The largest magnitude in each channel of the weights."""
    lowest: Array
    highest: Array
    """The ends of each constant that has a scale of its own."""
    biases: Array
    fixed: Array


class Scales:
    """Gives each activation range, each constant and each layer's weights a slot in one vector of scales.

    The slot of weights holds their largest scale, and their channels lie in a second vector.
    With `settled` formats, the activations keep those, and only the constants get new scales.
    """

    def __init__(self, plan: Plan, settled: Mapping[Tensor, Spec] | None = None) -> None:
        self.plan, self._settled = plan, settled
        own = [t for t in plan.sources if t.scale is not None and t not in plan.ranges]
        self._constants = [t for t in own if t not in plan.weights and t not in plan.biases]
        self._ranges = plan.learned_ranges if settled is None else []
        holders = [range_.tensors for range_ in plan.ranges_by_name] if settled is None else []
        holders += [(tensor,) for tensor in (*self._constants, *plan.weights)]
        self._adjustable = len(holders)
        self._slot_of = {tensor: slot for slot, tensors in enumerate(holders) for tensor in tensors}
        self._fixed: list[Array | float] = [1.0]
        """The scales after the adjustable ones. The 1 stands in for a factor that a bound lacks."""

        self._channels = Channels(list(plan.weights), [weights.axis for weights in plan.weights.values()])
        layer_of_channel = self._channels.tensor_of_channel
        self._slot_of_channel = layer_of_channel + self._adjustable - len(plan.weights)
        channels_of = {tensor: np.flatnonzero(layer_of_channel == i) for i, tensor in enumerate(plan.weights)}
        # These three have an element for each element of each bias in turn.
        of_biases = [np.broadcast_to(channels_of[bias.weights], t.size) for t, bias in plan.biases.items()]
        self._bias_channels = joined(of_biases).astype(np.int32)
        slots = self._slots([(bias.input, bias.output) for bias in plan.biases.values()], 2)
        self._bias_inputs, self._bias_outputs = np.repeat(slots, list(map(len, of_biases)), axis=1)

        bounds = [(range_.tensors[0], bound) for range_ in self._ranges for bound in range_.scale_bounds]
        self._bound_slots = self._slots([(result, *bound.factors, None)[:3] for result, bound in bounds], 3)
        self._bound_gains = np.array([1 / bound.limit for _, bound in bounds])
        self._products = [self._slots(level, 3) for level in self._products_by_depth()]
        agreeing = {bias.weights: bias for bias in plan.biases.values() if bias.must_agree}
        layers = [(bias.weights, bias.input, bias.output) for bias in agreeing.values()]
        self._layers = self._slots([*layers, *self._matmuls()], 3)
        self._offsets = [node for node in plan.offsets if node.inputs[1] in self._constants]
        self._slots([node.inputs[:1] for node in self._offsets], 1)  # A fixed format needs a slot too.

    def _slot(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return self._adjustable
        if tensor not in self._slot_of:
            range_ = self.plan.ranges.get(tensor)
            self._slot_of[tensor] = self._adjustable + len(self._fixed)
            if self._settled is not None:
                self._fixed.append(self._settled[tensor].scale)
            elif range_ is not None and range_.fixed is not None:
                self._fixed.append(range_.fixed[0])
            else:
                self._fixed.append(float(np.max(tensor.scale)))
        return self._slot_of[tensor]

    def _slots(self, rows: Sequence[Sequence[Tensor | None]], columns: int) -> np.ndarray:
        """The slots of a table of tensors, column by column."""
        return np.array([list(map(self._slot, row)) for row in rows], np.int32).reshape(-1, columns).T

    def _matmuls(self) -> list[tuple[Tensor, ...]]:
        """For each matrix product that must agree: an operand whose scale may move, the other, and the result."""
        in_products = {slot for level in self._products for slot in level.ravel()}

        def may_move(tensor: Tensor) -> bool:
            slot = self._slot(tensor)
            return slot < self._adjustable and slot not in in_products

        rows: list[tuple[Tensor, ...]] = []
        for node in self.plan.agreeing_matmuls:
            other, moved = sorted(node.inputs, key=may_move)
            if may_move(moved):
                rows.append((moved, other, node.output))
        return rows

    def _products_by_depth(self) -> list[list[tuple[Tensor, ...]]]:
        """The result and operands of each elementwise product that must agree, after those that feed it."""
        depth: dict[Range | None, int] = {}
        levels = collections.defaultdict(list)
        for range_ in self._ranges:
            if range_.product_of:
                depth[range_] = 1 + max(depth.get(self.plan.ranges.get(t), 0) for t in range_.product_of)
                levels[depth[range_]].append((range_.tensors[0], *range_.product_of))
        return [levels[level] for level in sorted(levels)]

    def resolve(
        self,
        entries: Entries,
        constants: Mapping[Tensor, Array],
        activations: Entry | None,
        sizes: Sequence[Array] | None,
        wanted: Collection[Tensor],
        stacks: Mapping[Tensor, Sequence[Tensor]],
    ) -> tuple[dict[Tensor, Format], Array]:
        """The formats of activations and constants but the biases, and a scale for each element of those.

        Formats are given for weights, for the `wanted` tensors, and as vectors for the tensors in each stack.
        """
        plan, measures = self.plan, self._measures(entries, constants, activations, sizes)
        # Gradients go straight through the adjustments.
        scales, zero_points, channels = in_float64(self._adjusted, measures, surrogate=self._learned)
        formats = self._formats(scales, zero_points, wanted, stacks)
        shapes = [() if w.axis is None else (tensor.shape[w.axis],) for tensor, w in plan.weights.items()]
        for (tensor, weights), piece in zip(plan.weights.items(), pieces(channels, shapes), strict=True):
            piece = piece if plan.learns_scale(tensor) else stop_gradient(piece)
            formats[tensor] = piece, np.full(piece.shape, weights.zero_point, np.int32)
        return formats, stop_gradient(scales)[self._bias_inputs] * stop_gradient(channels)[
            self._bias_channels
        ]

    def _formats(
        self,
        scales: Array,
        zero_points: Array,
        wanted: Collection[Tensor],
        stacks: Mapping[Tensor, Sequence[Tensor]],
    ) -> dict[Tensor, Format]:
        slots = {tensor: slot for tensor, slot in self._slot_of.items() if slot < len(zero_points)}
        fixed = {t: r.fixed for t, r in self.plan.ranges.items() if r.fixed and self._settled is None}
        keys: dict[Tensor, int | tuple[int, ...]] = {t: slot for t, slot in slots.items() if t in wanted}
        for stack, column in stacks.items():
            if any(tensor in slots for tensor in column):
                keys[stack] = tuple(slots.get(tensor, 0) for tensor in column)
        # Tensors that share a range get the same arrays.
        indices = {key: np.array(key) for key in keys.values()}
        found = zip(
            *(picked(vector, list(indices.values())) for vector in (scales, zero_points)), strict=True
        )
        by_key = dict(zip(indices, found, strict=True))
        formats = {tensor: by_key[key] for tensor, key in keys.items()}
        for tensor, (scale, zero_point) in fixed.items():
            formats[tensor] = np.asarray(scale, np.float32), np.asarray(zero_point, np.int32)
        for stack, column in stacks.items():
            if any(is_fixed := [tensor in fixed for tensor in column]):
                given = np.array([fixed.get(tensor, (1, 0)) for tensor in column], np.float32).T
                if stack in formats:
                    where = functools.partial(namespace(scales).where, np.array(is_fixed))
                    formats[stack] = where(given[0], formats[stack][0]), where(given[1], formats[stack][1])
                else:
                    formats[stack] = given[0], given[1].astype(np.int32)
        return formats

    def _measures(
        self,
        entries: Entries,
        constants: Mapping[Tensor, Array],
        activations: Entry | None,
        sizes: Sequence[Array] | None,
    ) -> _Measures:
        """Nothing here rounds, so float32 will do."""
        plan = self.plan
        constants = dict(zip(constants, once_each(stop_gradient, list(constants.values())), strict=True))
        of_weights = [entries[tensor.name] for tensor in plan.weights]
        weights = {name: joined([entry[name] for entry in of_weights]) for name in ranges.WEIGHT_FIELDS}
        weights["unit"] = weights["unit"][self._channels.tensor_of_channel]
        peaks = self._channels.peaks([constants[tensor] for tensor in plan.weights])
        own, positions = distinct([constants[tensor] for tensor in self._constants])
        whole = Channels(own, [None] * len(own))
        finite = ranges.finite(whole.blocks(own))
        biases = joined_once([constants[tensor] for tensor in plan.biases])
        fixed = stop_gradient(namespace(*self._fixed).asarray(self._fixed, np.float32))
        lowest, highest = -whole.maxima(-finite), whole.maxima(finite)
        if len(own) < len(positions):
            lowest, highest = lowest[positions], highest[positions]
        return _Measures(activations, sizes, weights, peaks, lowest, highest, biases, fixed)

    def _learned(self, measures: _Measures) -> tuple[Array, Array, Array]:
        """The scales and the zero points by slot, and the scales of the weights' channels, as training has them."""
        plan, formats = self.plan, []
        if measures.activations is not None:
            formats.append(ranges.activation_formats(plan, measures.activations, measures.sizes))
        dtypes = [tensor.dtype for tensor in self._constants]
        formats.append(ranges.formats_covering(measures.lowest, measures.highest, dtypes))
        scales, zero_points = zip(*formats, strict=True)
        learns = np.repeat(np.array(list(map(plan.learns_scale, plan.weights)), bool), self._channels.counts)
        channels = ranges.weight_scale(measures.weights, measures.peaks, learns)
        of_weights = np.zeros(len(plan.weights), np.float32)
        return joined([*scales, of_weights, measures.fixed]), joined(zero_points), channels

    def _with_offsets(self, scales: Array, zero_points: Array) -> tuple[Array, Array]:
        """Gives each of `plan.offsets`, and its constant, the formats with which it changes no integer."""
        xp = namespace(scales)
        for node in self._offsets:
            x, constant = node.inputs
            scale = scales[self._slot(x)]
            if self._settled is not None:
                zero_point = stop_gradient(self._settled[x].zero_point)
            elif (fixed := self.plan.ranges[x].fixed) is not None:
                zero_point = np.asarray(fixed[1], np.int32)
            else:
                zero_point = zero_points[self._slot(x)]
            offset = offset_of(self.plan, node, scale, zero_point)
            for tensor, wanted in ((constant, offset.constant_zero_point), (node.output, offset.zero_point)):
                is_its = np.arange(len(scales)) == self._slot_of.get(tensor, -1)
                scales = xp.where(is_its & offset.fits, scale, scales)
                moved = xp.asarray(wanted).astype(zero_points.dtype)
                zero_points = xp.where(is_its[: len(zero_points)] & offset.fits, moved, zero_points)
        return scales, zero_points

    def _adjusted(self, measures: _Measures) -> tuple[Array, Array, Array]:
        """`_learned`, moved to where every runtime can rescale. Run it in float64."""
        scales, zero_points, channels = self._learned(measures)
        scales, zero_points = self._with_offsets(scales, zero_points)
        bias_sizes = namespace(scales).abs(measures.biases)
        if self.plan.formats.version > 1 and self.plan.biases and self._ranges:
            scales = self._inputs_widened(channels, scales, bias_sizes)
        channels = self._channels_widened(channels, scales, bias_sizes)
        scales = scatter(scales, "max", self._slot_of_channel, channels)
        scales = self._above_bounds(self._factors_shortened(scales))
        if (matching := self.plan.matching) is not None:
            for level in self._products:
                scales = _agreeing(lambda s, a, b: matching.output_scale(a, b, s), scales, level)
            if self._layers.size:
                scales = _agreeing(lambda s, x, y: matching.weight_scale(x, s, y), scales, self._layers)
                moved = np.isin(self._slot_of_channel, self._layers[0])
                channels = namespace(scales).where(moved, scales[self._slot_of_channel], channels)
        return scales, zero_points, channels

    def _least_products(self, scales: Array, bias_sizes: Array) -> Array:
        """For each element of each bias, the least input scale times weight scale.

        At that product the bias fits, and the rescaling to the result is not zero.
        """
        biases, sizes = self.plan.biases.values(), [tensor.size for tensor in self.plan.biases]
        limits = np.repeat([bias.limit for bias in biases], sizes)
        multipliers = np.repeat([self.plan.weights[bias.weights].lowest_multiplier for bias in biases], sizes)
        return namespace(scales).maximum(bias_sizes / limits, scales[self._bias_outputs] * multipliers)

    def _inputs_widened(self, channels: Array, scales: Array, bias_sizes: Array) -> Array:
        """Where an input is all but zero, it gives way. Weights that round to zero would pass it no gradient."""
        xp, product = namespace(scales), self._least_products(scales, bias_sizes)
        by_slot = scatter(xp.zeros_like(scales), "max", self._slot_of_channel, channels)
        largest = by_slot[self._slot_of_channel[self._bias_channels]]
        needed = xp.minimum(product / xp.maximum(largest, 1e-30), xp.sqrt(product))
        needed = xp.where(self._bias_inputs < len(self._ranges), xp.minimum(needed, HIGHEST_SCALE), 0)
        return scatter(scales, "max", self._bias_inputs, needed)

    def _channels_widened(self, channels: Array, scales: Array, bias_sizes: Array) -> Array:
        """Weight scales at which each layer has its least product."""
        xp, lowest = namespace(channels), [weights.lowest_scale for weights in self.plan.weights.values()]
        channels = xp.maximum(channels, np.repeat(lowest, self._channels.counts))
        if self.plan.biases:
            inputs, product = scales[self._bias_inputs], self._least_products(scales, bias_sizes)
            channels = scatter(channels, "min", self._bias_channels, HIGHEST_SCALE / inputs)
            channels = scatter(channels, "max", self._bias_channels, product / inputs)
        return xp.minimum(channels, HIGHEST_SCALE)

    def _factors_shortened(self, scales: Array) -> Array:
        """Rounds up the factors of products that must agree to twelve bits.

        The product of two such scales is exact in float32, so it cannot be rounded in two ways.
        """
        factors = np.concatenate([self._layers[:2].ravel(), *(level[1:].ravel() for level in self._products)])
        for node in self._offsets:
            # An offset is free only while its operands have the scale of its result.
            if self._slot(node.output) in factors:
                factors = np.append(factors, [self._slot(tensor) for tensor in node.inputs])
        short = np.isin(np.arange(len(scales)), factors[factors < self._adjustable])
        if not short.any():
            return scales
        bits = fence(scales.astype(np.float32)).view(np.int32)
        shortened = ((bits + 0xFFF) & ~0xFFF).view(np.float32).astype(np.float64)
        return namespace(scales).where(short, shortened, scales)

    def _above_bounds(self, scales: Array) -> Array:
        """A raised scale can raise the bounds after it, so this repeats until none moves."""
        xp, (results, first, second) = namespace(scales), self._bound_slots
        if not results.size:
            return scales

        def goes_on(carry: tuple[Array, Array, Array]) -> Array:
            _, moved, turn = carry
            return moved & (turn <= results.size)

        def raised(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            scales, _, turn = carry
            needed = xp.minimum(scales[first] * scales[second] * self._bound_gains, HIGHEST_SCALE)
            return scatter(scales, "max", results, needed), xp.any(needed > scales[results]), turn + 1

        start: tuple[Array, Array, Array] = scales, np.array(True), np.array(0)
        return while_loop(goes_on, raised, start)[0]


def _agreeing(search: Callable[..., Array], scales: Array, slots: np.ndarray) -> Array:
    """Moves the scales in the first row of `slots` to where the compiler's multiplier is the runtime's."""
    over_columns = np.vectorize if namespace(scales) is np else jax.vmap
    return scatter(scales, "set", slots[0], over_columns(search)(*single(scales[slots])).astype(scales.dtype))
