"""How large the activations have become since calibration, estimated from the parameters alone.

A range that moved only by its own gradient could not keep up with a layer that starts near zero. So each
range has a bound, such as `|bias| + norm(weights) * size(input)`, and is taken to have grown as its bound
has. That needs no state, so it works in any training loop. The estimate has no gradient.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from ...core.portable import in_float64, over_rows, scatter, stop_gradient
from ...fixedpoint.scales import namespace
from ...graph import Node, Tensor
from ...typing import Array
from ..plan.plan import Plan, Range
from . import ranges
from .channels import Channels
from .ranges import Entries, Entry
from .repeats import joined_once, once_each

ZERO, ONE = 0, 1
"""The first two slots of the vector of sizes. The learned ranges follow, in order of name."""
TINY, HUGE = 1e-30, 1e30
COMPOUNDING = 3
"""Growth that many layers share counts as that of this many, or it would multiply up through a deep net."""
DRIFT = math.log(4)
"""Up to this factor, the norm of a layer's weights can drift in training while its outputs keep their size."""


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The bound of `result` is at least `(first * second + addend) ** degree`. All four are slots."""

    result: int
    first: int
    second: int = ONE
    addend: int = ZERO
    degree: float = 1.0


class Growth:
    """The rules of one plan. A size is the largest magnitude in a tensor, or the gain of a layer's weights."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.ranges = plan, plan.ranges_by_name
        self.weights = [tensor for tensor, weights in plan.weights.items() if weights.trained]
        self.constants = [tensor for tensor in plan.sources if tensor not in plan.weights]
        operators = [plan.graph.consumers[tensor][0].operator for tensor in self.weights]
        self.channels = Channels(self.weights, [o.weights[1] if o.weights else 0 for o in operators])
        holders: list[Range | Tensor] = [*self.ranges, *self.weights, *self.constants]
        self.slots = {holder: slot for slot, holder in enumerate(holders, ONE + 1)}
        self.other_sizes: list[float] = []
        """Of the slots after those: tensors in a fixed range or in float, and constants that never change."""
        self.rules: list[_Rule] = []
        for tensor in plan.graph.tensors:
            if (shared := plan.ranges.get(tensor)) in self.slots and tensor not in plan.graph.producers:
                # An input keeps its size. A constant that shares a range, as an embedding does, brings its own.
                self.rules.append(_Rule(self.slots[shared], self.slots.get(tensor, self.slots[shared])))
        for node in plan.graph.nodes:
            self.rules += self._rules_of(node)
        self.last_rules = {rule.result: index for index, rule in enumerate(self.rules)}

    def _slot(self, tensor: Tensor) -> int:
        range_ = self.plan.ranges.get(tensor)
        if range_ in self.slots:
            return self.slots[range_]
        if tensor not in self.slots:
            self.slots[tensor] = ONE + 1 + len(self.slots)
            self.other_sizes.append(self._constant_size(tensor, range_))
        return self.slots[tensor]

    def _constant_size(self, tensor: Tensor, range_: Range | None) -> float:
        if range_ is not None and range_.fixed is not None:
            return ranges.extent(*range_.fixed, range_.dtype)
        if tensor.data is None or tensor in self.plan.weights:
            return 1.0
        return float(_magnitudes(tensor.dequantize(tensor.data)).max(initial=0))

    def _rules_of(self, node: Node) -> list[_Rule]:
        operator, range_ = node.operator, self.plan.ranges.get(node.output)
        operands = [t for t in node.inputs if t is not None and (t.scale is not None or t.dtype.kind == "f")]
        follows = range_ in self.slots or (range_ is None and node.output.dtype.kind == "f")
        if not follows or not operands or (range_ and range_ is self.plan.ranges.get(operands[0])):
            return []
        if range_ and range_.tie and range_.tie.source is None:
            return []
        result, slots = self._slot(node.output), [self._slot(tensor) for tensor in operands]
        if operator.weights is not None:
            first, second, *bias = slots
            return [_Rule(result, first, second, bias[0] if bias else ZERO)]
        if operator.combines == "product":
            return [_Rule(result, slots[0], slots[1])]
        if operator.combines == "sum":
            return [_Rule(result, slots[0], ONE, slot, operator.degree) for slot in slots[1:]]
        if operator.keeps_scale:
            return [_Rule(result, slot) for slot in slots]
        return [_Rule(result, slots[0], degree=operator.degree)]

    def _gains(self, blocks: Array) -> Array:
        """For each of `self.weights`, the largest norm of those that make one output channel."""
        squares = self.channels.sums(blocks * blocks)
        largest = scatter(np.zeros(len(self.weights)), "max", self.channels.tensor_of_channel, squares)
        return namespace(largest).sqrt(largest)

    def _gains_in_turn(self, arrays: Sequence[Array]) -> np.ndarray:
        """`_gains` in NumPy and in float64, without a copy of all weights at once."""
        squares = (np.square(rows, dtype=np.float64).sum(axis=1) for rows in self.channels.rows(arrays))
        return np.sqrt([of_channels.max() for of_channels in squares])

    def references(
        self,
        entries: Entries,
        constants: Mapping[Tensor, np.ndarray],
        silent: Sequence[Range] = (),
    ) -> dict[str, dict[str, Array]]:
        """Fresh `entries`, with the norms and bounds that later growth is measured from.

        The `silent` ranges held only zeros, which say nothing of a size. Their bound is stored as zero.
        """
        gains = self._gains_in_turn([np.asarray(constants[tensor]) for tensor in self.weights])
        extents = [
            ranges.extent(entries[r.name]["scale"], entries[r.name]["zero_point"], r.dtype)
            for r in self.ranges
        ]
        peaks = [_magnitudes(constants[tensor]).max(initial=0) for tensor in self.constants]
        sizes = np.array([0, 1, *extents, *gains, *peaks, *self.other_sizes], np.float64)
        measured = {self.slots[range_] for range_ in self.ranges if range_ not in silent}
        bounds = np.zeros_like(sizes)
        for index, rule in enumerate(self.rules):
            bound = _bound(sizes[[rule.first, rule.second, rule.addend]], rule.degree)
            bounds[rule.result] = max(bounds[rule.result], bound)
            if self.last_rules[rule.result] == index and rule.result not in measured:
                sizes[rule.result] = bounds[rule.result]

        found = {name: dict(entry) for name, entry in entries.items()}
        for tensor, gain in zip(self.weights, gains, strict=True):
            found[tensor.name]["norm"] = np.asarray(gain, np.float32)
        for range_ in self.ranges:
            stored = 0 if range_ in silent else max(bounds[self.slots[range_]], TINY)
            found[range_.name]["bound"] = np.asarray(stored, np.float32)
        return found

    def sizes(self, activations: Entry, entries: Entries, constants: Mapping[Tensor, Array]) -> list[Array]:
        """The size of each range when it was calibrated, or zero if it held only zeros; and its size now.

        `activations` are the stacked entries of the ranges.
        """
        bounds = ranges.stack([entries[range_.name] for range_ in self.ranges], ("bound",))
        activations = {name: activations[name] for name in ("scale", "zero_point", "unit")} | bounds
        norms = ranges.stack([entries[tensor.name] for tensor in self.weights], ("norm", "unit"))
        weights = [stop_gradient(constants[tensor]) for tensor in self.weights]
        others = joined_once(once_each(stop_gradient, [constants[tensor] for tensor in self.constants]))
        activations, norms = jax.tree.map(stop_gradient, (activations, norms))
        if namespace(*weights, others, *activations.values()) is np:
            from_gains = functools.partial(self._sizes, gains=self._gains_in_turn(weights))
            return in_float64(from_gains, activations, norms, others)
        return in_float64(self._from_blocks, activations, norms, self.channels.blocks(weights), others)

    def _from_blocks(self, activations: Entry, norms: Entry, blocks: Array, others: Array) -> list[Array]:
        return self._sizes(activations, norms, others, self._gains(blocks))

    def _sizes(self, activations: Entry, norms: Entry, others: Array, gains: Array) -> list[Array]:
        xp = namespace(gains)
        extents = ranges.stacked_extents(activations, [range_.dtype for range_ in self.ranges])
        at_calibration = xp.where(activations["bound"] == 0, 0, extents)
        if not self.rules:
            return [at_calibration, extents]
        gains = self._without_drift(gains, xp.abs(ranges.read(norms, "norm")))
        counts = [tensor.size for tensor in self.constants]
        owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        peaks = scatter(np.zeros(len(counts)), "max", owners, _magnitudes(others))
        sizes = xp.concatenate([np.array([0.0, 1.0]), extents, gains, peaks, np.array(self.other_sizes)])
        return [at_calibration, self._propagated(sizes, xp.abs(ranges.read(activations, "bound")))]

    def _propagated(self, sizes: Array, calibrated: Array) -> Array:
        """The sizes of the learned ranges, after all rules. `calibrated` are the bounds that they had."""
        xp, learned = namespace(sizes), slice(ONE + 1, ONE + 1 + len(self.ranges))

        def by_slot(of_learned: Array, of_others: float) -> Array:
            return xp.pad(of_learned, (learned.start, len(sizes) - learned.stop), constant_values=of_others)

        # A size is its bound, times the ratio that calibration found between the two.
        ratios = by_slot(xp.where(calibrated > 0, sizes[learned] / calibrated, 1), 1)
        before = by_slot(calibrated, 0)
        ceilings = by_slot(np.array([min(range_.ceiling, HUGE) for range_ in self.ranges], np.float64), HUGE)

        def follow(
            carry: tuple[Array, Array], result: Array, operands: Array, degree: Array, is_last: Array
        ) -> tuple[Array, Array]:
            sizes, bounds = carry
            bound = xp.maximum(bounds[result], _bound(sizes[operands], degree))
            # Products partly cancel, which is what a ratio below one says. A bias that is new does not.
            new_bias = xp.maximum(sizes[operands[2]] - before[result], 0) * (degree == 1)
            size = bound * ratios[result] + new_bias * xp.maximum(1 - ratios[result], 0)
            size = xp.where(is_last, xp.minimum(size, ceilings[result]), sizes[result])
            return scatter(sizes, "set", result, size), scatter(bounds, "set", result, bound)

        sizes, _ = over_rows(
            follow,
            (sizes, xp.where(before > 0, TINY, xp.zeros_like(before))),
            np.array([rule.result for rule in self.rules], np.int32),
            np.array([(rule.first, rule.second, rule.addend) for rule in self.rules], np.int32),
            np.array([rule.degree for rule in self.rules]),
            np.array([self.last_rules[rule.result] == index for index, rule in enumerate(self.rules)]),
        )
        return sizes[learned]

    def _without_drift(self, gains: Array, calibrated: Array) -> Array:
        """`gains`, each with less of its drift the more layers have changed as much."""
        xp, uses = namespace(gains), np.array([len(self.plan.graph.consumers[t]) for t in self.weights])
        drift = xp.clip(xp.log((gains + TINY) / (calibrated + TINY)), -DRIFT, DRIFT)
        amount = xp.abs(drift) + TINY
        layers_alike = (uses * xp.minimum(amount / amount[:, None], 1) ** 2).sum(axis=1)
        return gains * xp.exp(-drift * (1 - xp.minimum(COMPOUNDING / layers_alike, 1)))


def _magnitudes(values: Array) -> Array:
    return namespace(values).abs(ranges.finite(values))


def _bound(operands: Array, degree: Array | float) -> Array:
    xp = namespace(operands)
    total = operands[0] * operands[1] + operands[2]
    return xp.minimum(xp.maximum(total, xp.where(degree < 0, TINY, 0)) ** degree, HUGE)
