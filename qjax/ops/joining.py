"""Operators that join arrays along an axis, or take one apart."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Family, Spec
from ..errors import QjaxError
from ..fixedpoint.rounding import narrow
from ..fixedpoint.scales import divide, double, namespace, round_half_away, single
from ..typing import Array
from .axes import integers, one_axis
from .registry import define_movement
from .tables import look_up


def _concatenate(call: Call, first: Array, *others: Array) -> Array:
    parts, axis = (first, *others), one_axis(call["axis"], first.ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise QjaxError(f"the shapes {[x.shape for x in parts]} may differ only along axis {axis}")
    return jnp.concatenate(parts, axis)


def _in_format(x: Array, source: Spec, result: Spec) -> Array:
    """uint8 `x` in the result's scale, by LiteRT's float32 steps."""
    same = (source.scale == result.scale) & (source.zero_point == result.zero_point)
    xp = namespace(same)
    if xp is np and same:
        return x
    values = np.arange(256, dtype=np.int32)
    factor = single(double(source.scale) * single(divide(1.0, result.scale)))
    steps = single(single(values * factor) - single(source.zero_point * factor))
    table = xp.where(same, values, xp.clip(round_half_away(steps) + result.zero_point, 0, 255))
    return look_up(table.astype(np.uint8), narrow(x))


def _concatenate_integer(call: Call, *parts: Array) -> Array:
    """Only uint8 is rescaled. The runtimes copy the other types."""
    specs = (*call.inputs, call.output)
    if call.output.dtype == np.uint8 and all(spec.scale is not None for spec in specs):
        parts = tuple(_in_format(x, spec, call.output) for x, spec in zip(parts, call.inputs, strict=True))
    return _concatenate(call, *parts)


def _pack(call: Call, first: Array, *others: Array) -> Array:
    if any(x.shape != first.shape for x in others):
        raise QjaxError(f"the shapes {[x.shape for x in (first, *others)]} must be equal")
    return jnp.stack((first, *others), one_axis(call["axis"], first.ndim + 1))


def _pieces(call: Call, x: Array, lengths: Sequence[int], axis: int) -> Sequence[Array]:
    if len(lengths) != len(call.outputs) or sum(lengths) != x.shape[axis] or min(lengths) < 0:
        raise QjaxError(
            f"axis {axis} of shape {x.shape} does not divide into {len(call.outputs)} result(s)"
            f" of sizes {list(lengths)}"
        )
    return lax.split(x, lengths, axis)


def _unpack(call: Call, x: Array) -> list[Array]:
    axis = one_axis(call["axis"], x.ndim)
    return [jnp.squeeze(piece, axis) for piece in _pieces(call, x, [1] * len(call.outputs), axis)]


def _split(call: Call, axis_operand: np.ndarray, x: Array) -> Sequence[Array]:
    axis, count = one_axis(axis_operand, x.ndim), len(call.outputs)
    return _pieces(call, x, [x.shape[axis] // count] * count, axis)


def _split_unevenly(call: Call, x: Array, sizes: np.ndarray, axis_operand: np.ndarray) -> Sequence[Array]:
    axis, lengths = one_axis(axis_operand, x.ndim), list(integers(sizes, "sizes"))
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.shape[axis] - sum(lengths) - 1
    return _pieces(call, x, lengths, axis)


# The counts that the file stores (`values_count`, `num`, `num_splits`) follow from the operands and results.
define_movement(
    "CONCATENATION", Family.JOIN, _concatenate, _concatenate_integer, attrs={"axis": 0, "activation": "NONE"}
)
define_movement("PACK", Family.JOIN, _pack, attrs={"axis": 0})
define_movement("UNPACK", Family.SPLIT, _unpack, attrs={"axis": 0})
define_movement("SPLIT", Family.SPLIT, _split, static=(0,), data=1, axes=0)
define_movement("SPLIT_V", Family.SPLIT, _split_unevenly, static=(1, 2), axes=2)
