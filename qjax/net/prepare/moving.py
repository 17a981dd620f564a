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


def unseen(plan: Plan, holds: bool = False) -> Moving:
    """The averages before the first batch. `holds` gives them the key `HELD`."""
    fields = ["low", "high"] if plan.formats.version == 1 else ["low", "high", "size"]
    if holds:
        fields.append(HELD)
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
    seen, empty = {"low": spans[:, 0], "high": spans[:, 1], "size": sizes}, {"low": 1, "high": -1, "size": 0}
    averages = {**moving, "steps": moving["steps"] + 1}
    for name in filter(moving.__contains__, seen):
        averages[name] = jnp.where(started, moving[name] + weight * (seen[name] - moving[name]), seen[name])
        if HELD in moving:
            kept = jnp.where(started, moving[name], empty[name])
            averages[name] = jnp.where(moving[HELD] > 0, kept, averages[name])
    return averages


def formats(plan: Plan, low: Array, high: Array) -> tuple[Array, Array]:
    """The scales and zero points that cover the averages. Run it in float64."""
    xp, order = namespace(low, high), plan.ranges_by_name
    low = low - np.array([range_.headroom for range_ in order], np.float32)
    if plan.formats.version > 1:
        # Zeros at the end of a range would count as clipped, and have no gradient.
        all_zero, signed = (low >= 0) & (high <= 0), np.array([range_.signed for range_ in order], np.float32)
        low, high = xp.where(all_zero, -signed, low), xp.where(all_zero, 1, high)
    return ranges.formats_covering(low, high, [range_.dtype for range_ in order])
