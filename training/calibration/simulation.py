"""Rounding imitated in float. It guides choices; what is reported comes from the integers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qjax.core.qarray import along
from qjax.net.plan.plan import Range, Weights


def rounded_weights(weights: Weights, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    step = along(np.maximum(scale, np.float32(weights.lowest_scale)), weights.axis or 0, values.ndim)
    low, high = (level - weights.zero_point for level in weights.levels)
    return np.clip(np.rint(values / step), low, high) * step


def activation_grid(range_: Range, entries: Mapping[str, Any]) -> np.ndarray:
    """The step of a freshly calibrated range, and its two ends in steps."""
    scale, zero_point = range_.fixed or (entries[range_.name]["scale"], entries[range_.name]["zero_point"])
    limits = np.iinfo(range_.dtype)
    return np.array([scale, limits.min - float(zero_point), limits.max - float(zero_point)], np.float32)
