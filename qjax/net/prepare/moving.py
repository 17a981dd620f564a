"""Ranges that follow a moving average of what training sees."""

from collections.abc import Mapping
from typing import TypeGuard

import jax.numpy as jnp
import numpy as np

from ...fixedpoint.scales import namespace
from ...typing import Array
from ..plan.plan import Plan
from . import ranges

Moving = Mapping[str, Array]
"""`low` and `high` for each of `plan.ranges_by_name`, and the `steps` that they have seen. Beside them is the
average `size` that `growth` estimated, from which later growth is measured. Version 1 has none.

A range that was held from the first step has no average. Its `low` lies above its `high`, and it stays as
calibration chose it."""

HELD = "held"
"""An optional key of `Moving`, with a 1 for each range that new batches must not move."""

SLOWEST = 0.02
"""The weight of a new batch in the average. The first hundred batches weigh more."""

_NO_AVERAGE = {"low": 1, "high": -1, "size": 0}


def unseen(plan: Plan) -> Moving:
    """The averages before the first batch."""
    fields = ["low", "high"] if plan.formats.version == 1 else ["low", "high", "size"]
    zeros = np.zeros(len(plan.learned_ranges), np.float32)
    return {**dict.fromkeys(fields, zeros), "steps": np.zeros((), np.float32)}


def is_moving(node: object) -> TypeGuard[Moving]:
    """Whether a node of a pytree holds these averages."""
    return isinstance(node, Mapping) and {"low", "high", "steps"} <= node.keys()


def has_average(moving: Moving) -> Array:
    """For each range, whether it has seen a batch."""
    return (moving["steps"] > 0) & ~(moving["low"] > moving["high"])


def updated(moving: Moving, spans: Array, sizes: Array) -> Moving:
    """After a batch in which the ranges had these rows of lowest and highest values, and these estimated sizes."""
    weight, started = jnp.maximum(2 / (moving["steps"] + 2), SLOWEST), has_average(moving)
    seen = {"low": spans[:, 0], "high": spans[:, 1], "size": sizes}
    averages = {**moving, "steps": moving["steps"] + 1}
    for name in filter(moving.__contains__, seen):
        averages[name] = jnp.where(started, moving[name] + weight * (seen[name] - moving[name]), seen[name])
        if HELD in moving:
            kept = jnp.where(started, moving[name], _NO_AVERAGE[name])
            averages[name] = jnp.where(moving[HELD] > 0, kept, averages[name])
    return averages


def moved(moving: Moving, source: Plan, target: Plan) -> dict[str, Array]:
    """The averages of one plan for the ranges of the same names in another. Its other ranges have none."""
    numbers = {range_.name: number for number, range_ in enumerate(source.ranges_by_name)}
    indices = np.array([numbers.get(range_.name, -1) for range_ in target.ranges_by_name], np.int32)
    xp = namespace(*moving.values())
    found = {name: xp.append(moving[name], np.float32(none))[indices] for name, none in _NO_AVERAGE.items()}
    return {**found, "steps": moving["steps"]}


def for_decisions(moving: Moving, undecided: Plan, plan: Plan) -> Moving:
    """The averages that `plan` runs with. The ranges that calibration's decisions added are held.

    `stats` keep the shape that they have without decisions, since `net.stats` cannot know of those. Only `HELD`
    comes from `params`, and so follows `plan`.
    """
    names = {range_.name for range_ in undecided.ranges_by_name}
    added = np.array([range_.name not in names for range_ in plan.ranges_by_name], np.float32)
    return {**moved(moving, undecided, plan), HELD: added + moving.get(HELD, 0)}


def formats(plan: Plan, low: Array, high: Array) -> tuple[Array, Array]:
    """The scales and zero points that cover the averages. Run it in float64."""
    xp, order = namespace(low, high), plan.ranges_by_name
    low = low - np.array([range_.headroom for range_ in order], np.float32)
    if plan.formats.version > 1:
        # Zeros at the end of a range would count as clipped, and have no gradient.
        all_zero, signed = (low >= 0) & (high <= 0), np.array([range_.signed for range_ in order], np.float32)
        low, high = xp.where(all_zero, -signed, low), xp.where(all_zero, 1, high)
    return ranges.formats_covering(low, high, [range_.dtype for range_ in order])
