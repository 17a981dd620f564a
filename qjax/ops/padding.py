"""Padding with a value or with a mirror image."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family
from ..errors import QjaxError
from ..typing import Array
from .axes import size_pairs
from .registry import define_movement

MIRROR_MODES = {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}
"""REFLECT leaves the edge out of the mirror image, and SYMMETRIC repeats it."""


def pad_with(x: Array, widths: list[tuple[int, int]], fill: Array | int) -> Array:
    return lax.pad(x, jnp.asarray(fill).astype(x.dtype), [(before, after, 0) for before, after in widths])


def stored_zero(call: Call) -> Array:
    """The result's integer that stands for zero."""
    return np.zeros((), np.int32) if call.output.scale is None else call.output.zero_point


def _pad(call: Call, x: Array, paddings: np.ndarray, fill: Array | None = None) -> Array:
    fill = np.zeros(()) if fill is None else fill
    if np.size(fill) != 1:
        raise QjaxError(f"the value to pad with has shape {fill.shape}, and must be one element")
    return pad_with(x, size_pairs(paddings, "paddings", x.ndim), jnp.reshape(fill, ()))


def _pad_integer(call: Call, x: Array, paddings: np.ndarray, fill: Array | None = None) -> Array:
    return _pad(call, x, paddings, stored_zero(call) if fill is None else fill)


def _mirror_pad(call: Call, x: Array, paddings: np.ndarray) -> Array:
    if call["mode"] not in MIRROR_MODES:
        raise QjaxError(f"the mode is {call['mode']!r}, and must be 'REFLECT' or 'SYMMETRIC'")
    widths = size_pairs(paddings, "paddings", x.ndim)
    edge = call["mode"] == "REFLECT"
    if any(max(pair) > max(size - edge, 0) for pair, size in zip(widths, x.shape, strict=True)):
        raise QjaxError(f"the paddings {widths} are wider than the mirror image of shape {x.shape}")
    return jnp.pad(x, widths, MIRROR_MODES[call["mode"]])


define_movement("PAD", Family.PAD, _pad, _pad_integer, static=(1,), parameters=(2,), homogeneous=True)
define_movement("PADV2", Family.PAD, _pad, _pad_integer, static=(1,), parameters=(2,), same_type=(0, 2))
define_movement("MIRROR_PAD", Family.PAD, _mirror_pad, attrs={"mode": "REFLECT"}, static=(1,))
