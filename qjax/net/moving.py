"""Ranges that follow a moving average of what training sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..fixedpoint.scales import Array
from . import ranges
from .operands import in_float64
from .plan import Plan, Range

Moving = Mapping[str, Array]
"""`low` and `high`, with one element for each range in order of name, and the `steps` that they have seen."""

SLOWEST = 0.02
"""The weight of a new batch in the average. The first hundred batches weigh more."""


def in_order(plan: Plan) -> list[Range]:
    return sorted(plan.learned_ranges, key=lambda range_: range_.name)


def unseen(plan: Plan) -> Moving:
    zeros = np.zeros(len(plan.learned_ranges), np.float32)
    return {"low": zeros, "high": zeros, "steps": np.float32(0)}


def updated(moving: Moving, spans: Sequence[tuple[Array, Array]]) -> Moving:
    """After a batch in which the ranges, `in_order`, had these lowest and highest values."""
    weight = jnp.maximum(2 / (moving["steps"] + 2), SLOWEST)
    seen = jnp.asarray(spans, np.float32).reshape(-1, 2)
    ends = {end: moving[end] + weight * (seen[:, i] - moving[end]) for i, end in enumerate(("low", "high"))}
    return {**ends, "steps": moving["steps"] + 1}


def anchored(plan: Plan, entries: Mapping[str, Any], moving: Moving) -> Mapping[str, Any]:
    """`entries` with the averages in place of what calibration found, once there are any."""
    order = in_order(plan)
    if not order:
        return entries

    def formats(low: Array, high: Array) -> tuple[Array, Array]:
        low = low - np.array([range_.headroom for range_ in order], np.float32)
        return ranges.formats_covering(low, high, [range_.dtype for range_ in order])

    found = in_float64(formats, moving["low"], moving["high"])
    moved = dict(entries)
    for index, range_ in enumerate(order):
        entry = entries[range_.name]
        moved[range_.name] = {**entry} | {
            field: jnp.where(moving["steps"] > 0, values[index] * entry["unit"], entry[field])
            for field, values in zip(("scale", "zero_point"), found, strict=True)
        }
    return moved
