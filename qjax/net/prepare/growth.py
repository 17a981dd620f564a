"""How large the activations have become since calibration, estimated from the parameters alone.

A range that moved only by its own gradient could not keep up with a layer that starts near zero. So each
range has a bound, such as `|bias| + norm(weights) * size(input)`, and is taken to have grown as its bound
has. That needs no state, so it works in any training loop. The estimate has no gradient.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.operator import Scale
from ...fixedpoint.scales import namespace
from ...graph import Node, Tensor
from ...ops.registry import OPERATORS
from ...typing import Array
from ..plan.plan import Plan, Range
from . import ranges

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
            return float(ranges.extent(*range_.fixed, range_.dtype))
        if tensor.data is None or tensor in self.plan.weights:
            return 1.0
        return float(_magnitudes(tensor.dequantize(tensor.data)).max(initial=0))

    def _rules_of(self, node: Node) -> list[_Rule]:
        operator, range_ = OPERATORS[node.op], self.plan.ranges.get(node.output)
        operands = [t for t in node.inputs if t is not None and (t.scale is not None or t.dtype.kind == "f")]
        follows = range_ in self.slots or (range_ is None and node.output.dtype.kind == "f")
        if not follows or not operands or (range_ and range_ is self.plan.ranges.get(operands[0])):
            return []
        result, slots = self._slot(node.output), [self._slot(tensor) for tensor in operands]
        if operator.weights is not None:
            first, second, *bias = slots
            return [_Rule(result, first, second, bias[0] if bias else ZERO)]
        if operator.combines == "product":
            return [_Rule(result, slots[0], slots[1])]
        if operator.combines == "sum":
            return [_Rule(result, slots[0], ONE, slot, operator.degree) for slot in slots[1:]]
        if operator.scale is Scale.SAME:
            return [_Rule(result, slot) for slot in slots]
        return [_Rule(result, slots[0], degree=operator.degree)]

    def _gain(self, tensor: Tensor, values: Array) -> Array:
        """The largest norm of the weights that make one output channel."""
        node = self.plan.graph.consumers[tensor][0]
        _, channel_axis = OPERATORS[node.op].weights or (0, 0)
        others = tuple(axis for axis in range(values.ndim) if axis != channel_axis)
        return (values * values).sum(axis=others).max() ** 0.5

    def references(
        self,
        entries: Mapping[str, ranges.Entry],
        constants: Mapping[Tensor, np.ndarray],
        silent: Sequence[Range] = (),
    ) -> dict[str, dict[str, np.ndarray]]:
        """Fresh `entries`, with the norms and bounds that later growth is measured from.

        The `silent` ranges held only zeros, which say nothing of a size. Their bound is stored as zero.
        """
        gains = [self._gain(tensor, constants[tensor].astype(np.float64)) for tensor in self.weights]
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
            found[tensor.name]["norm"] = np.float32(gain)
        for range_ in self.ranges:
            bound = max(bounds[self.slots[range_]], TINY)
            found[range_.name]["bound"] = np.float32(0 if range_ in silent else bound)
        return found

    def sizes(
        self, activations: ranges.Entry, norms: ranges.Entry, constants: Sequence[Sequence[jax.Array]]
    ) -> jax.Array:
        """The size of each learned range now. Run it in float64.

        Args:
            activations: The entries of `self.ranges`, stacked.
            norms: `norm` and `unit` of the entries of `self.weights`, stacked.
            constants: The values of `self.weights`, and those of `self.constants`.
        """
        extents = ranges.stacked_extents(activations, [range_.dtype for range_ in self.ranges])
        if not self.rules:
            return extents
        weights, others = constants
        gains = ranges.joined([self._gain(t, x) for t, x in zip(self.weights, weights, strict=True)])
        gains = self._without_drift(gains, jnp.abs(ranges.read(norms, "norm")))
        owners = np.repeat(np.arange(len(others), dtype=np.int32), [x.size for x in others])
        peaks = jnp.zeros(len(others)).at[owners].max(_magnitudes(ranges.joined(others)))
        sizes = jnp.concatenate([np.array([0.0, 1.0]), extents, gains, peaks, np.array(self.other_sizes)])

        # A size is its bound, times the ratio that calibration found between the two.
        learned = slice(ONE + 1, ONE + 1 + len(self.ranges))
        calibrated = jnp.abs(ranges.read(activations, "bound"))
        ratios = jnp.ones_like(sizes).at[learned].set(jnp.where(calibrated > 0, extents / calibrated, 1))
        before = jnp.zeros_like(sizes).at[learned].set(calibrated)
        at_least = jnp.zeros_like(sizes).at[learned].set(jnp.where(calibrated > 0, TINY, 0))
        ceilings = np.full(len(sizes), HUGE)
        ceilings[learned] = [min(range_.ceiling, HUGE) for range_ in self.ranges]

        def follow(
            carry: tuple[jax.Array, jax.Array], rule: Sequence[jax.Array]
        ) -> tuple[tuple[jax.Array, ...], None]:
            sizes, bounds = carry
            result, operands, degree, is_last = rule
            bound = jnp.maximum(bounds[result], _bound(sizes[operands], degree))
            # Products partly cancel, which is what a ratio below one says. A bias that is new does not.
            new_bias = jnp.maximum(sizes[operands[2]] - before[result], 0) * (degree == 1)
            size = bound * ratios[result] + new_bias * jnp.maximum(1 - ratios[result], 0)
            size = jnp.minimum(size, jnp.asarray(ceilings)[result])
            return (
                sizes.at[result].set(jnp.where(is_last, size, sizes[result])),
                bounds.at[result].set(bound),
            ), None

        table = (
            np.array([rule.result for rule in self.rules], np.int32),
            np.array([(rule.first, rule.second, rule.addend) for rule in self.rules], np.int32),
            np.array([rule.degree for rule in self.rules]),
            np.array([self.last_rules[rule.result] == index for index, rule in enumerate(self.rules)]),
        )
        (sizes, _), _ = lax.scan(follow, (sizes, at_least), table)
        return sizes[learned]

    def _without_drift(self, gains: jax.Array, calibrated: jax.Array) -> jax.Array:
        """`gains`, each with less of its drift the more layers have changed as much."""
        uses = np.array([len(self.plan.graph.consumers[tensor]) for tensor in self.weights])
        drift = jnp.clip(jnp.log((gains + TINY) / (calibrated + TINY)), -DRIFT, DRIFT)
        amount = jnp.abs(drift) + TINY
        layers_alike = (uses * jnp.minimum(amount / amount[:, None], 1) ** 2).sum(axis=1)
        return gains * jnp.exp(-drift * (1 - jnp.minimum(COMPOUNDING / layers_alike, 1)))


def _magnitudes(values: Array) -> Array:
    """Infinite masks and padding saturate, and have no part in a size."""
    xp = namespace(values)
    return xp.where(xp.isfinite(values), xp.abs(values), 0)


def _bound(operands: Array, degree: Array) -> Array:
    xp = namespace(operands)
    total = operands[0] * operands[1] + operands[2]
    return xp.minimum(xp.maximum(total, xp.where(degree < 0, TINY, 0)) ** degree, HUGE)
