"""Functions of one integer, computed once for each value and looked up.

The runtimes fill some tables with float32 code. Here each of its operations is done in float64 and rounded
by `single`, which gives the same bits from NumPy, from XLA and on any device.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..core.operator import Call
from ..fixedpoint.rounding import narrow
from ..fixedpoint.scales import divide, double, fence, namespace, round_half_away, single
from ..typing import Array

Function = Callable[[Array], Array]
Format = tuple[Array, Array | int]
"""A scale and a zero point."""

SEGMENTS = 512
"""An int16 table is a line through each 128 inputs."""


def look_up(table: Array, index: Array) -> Array:
    # Under a mesh with explicit axes, JAX must be told that the entries are sharded as their indices are.
    sharding = jax.typeof(index).sharding if jax.sharding.get_abstract_mesh().explicit_axes else None
    # The fence keeps XLA from computing the entry again for every element.
    entries = jnp.asarray(fence(table)).at[index]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding)


def tabulate(function: Function, x: Array) -> Array:
    """`function(x)` for an 8- or 16-bit `x`. It gets every value of the type, as a NumPy int32 array."""
    info = np.iinfo(x.dtype)
    return look_up(function(np.arange(info.min, info.max + 1, dtype=np.int32)), narrow(x) - info.min)


def segment_ends(
    function: Function, source: Format, target: Format, rounded: Callable[[Array | float], Array] = single
) -> Array:
    """The 513 entries of an int16 table. Each is moved by half the error in the middle of its segment."""

    def ends(scale: Array, zero_point: Array | int) -> list[Array]:
        return [rounded(double(scale) * (limit - double(zero_point))) for limit in (-(2**15), 2**15 - 1)]

    (first, last), (lowest, highest) = ends(*source), ends(*target)
    xp = namespace(first, lowest)
    step = rounded(last - first) / SEGMENTS
    per_unit = rounded(divide(2.0**16, rounded(highest - lowest)))
    knots = rounded(first + rounded(np.arange(SEGMENTS + 1) * step))
    points = xp.concatenate([knots, rounded(knots[:-1] + step / 2), xp.reshape(last, 1)])
    with np.errstate(all="ignore"):
        # The bound keeps an overflow from turning into NaN below.
        values = fence(xp.clip(rounded(rounded(function(points)) * per_unit), -1e30, 1e30))
    starts, middles = round_half_away(values[:SEGMENTS]), round_half_away(values[SEGMENTS + 1 : -1])
    interpolated = round_half_away(rounded(values[1 : SEGMENTS + 1] + starts) / 2)
    moved = rounded(starts - round_half_away(rounded(interpolated - middles) / 2))
    entries = xp.concatenate([moved, round_half_away(values[-1:])])
    return narrow(xp.clip(entries, -(2**15), 2**15 - 1))


def interpolate(table: Array, x: Array) -> Array:
    """The value of an int16 table at `x`."""
    x, table = narrow(x), fence(table)
    slopes = (table[1:] - table[:-1]).astype(np.int16)
    segment = (x >> 7) + SEGMENTS // 2
    rise = (narrow(look_up(slopes, segment)) * (x & 127) + 64) >> 7
    return narrow((look_up(table[:-1], segment) + rise).astype(np.int16))


def through_table(function: Function, call: Call, x: Array) -> Array:
    """A real `function` of a quantized `x`, as LiteRT tabulates it."""
    source, target = ((spec.scale, spec.zero_point) for spec in (call.input, call.output))
    if x.dtype == np.int16:
        return interpolate(segment_ends(function, source, target), x)

    def entry(values: Array) -> Array:
        with np.errstate(all="ignore"):
            real = single(function(single(double(source[0]) * (values - source[1]))))
            steps = single(real * single(divide(1.0, target[0])))
        xp = namespace(steps, target[1])
        return narrow(round_half_away(xp.clip(steps, -512, 512))) + target[1]

    return tabulate(entry, x)
