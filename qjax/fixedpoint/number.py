"""Signed Q-format numbers of 8 and 16 bits, with saturating arithmetic."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from ..errors import QjaxError
from ..typing import Array
from .scales import round_half_away


def _checked_type(frac_bits: int, dtype: DTypeLike) -> np.dtype:
    try:
        known = np.dtype(dtype) in (np.int8, np.int16)
    except TypeError:
        known = False
    if not known:
        raise QjaxError(f"the type of a fixed-point number is {dtype}, and must be int8 or int16")
    dtype = np.dtype(dtype)
    most = 8 * dtype.itemsize - 2
    if not isinstance(frac_bits, numbers.Integral) or not 1 <= int(frac_bits) <= most:
        raise QjaxError(f"frac_bits is {frac_bits}, and must be a constant from 1 to {most} for {dtype}")
    return dtype


@jax.tree_util.register_pytree_with_keys_class
class Fixed:
    """An array of numbers that each stand for `raw / 2**frac_bits`. A pytree.

    ```python
    a = Fixed.from_float([0.5, -1.25], 4, "int8")
    (a * a).to_float()  # [0.25, 1.5625]
    exp(a).raw  # [26, 5]
    ```

    Results are computed from `raw` alone, are rounded to the nearest step with ties going up, and saturate.
    A gradient passes from `to_float` back to `from_float` as if nothing were rounded, except where a result
    saturated.

    Args:
        raw: int8 or int16 integers that are in the format already.
        frac_bits: The bits after the binary point: from 1 to 6 for int8, and to 14 for int16.
    """

    raw: Array
    frac_bits: int
    _tangent: Array
    """Float zeros for a gradient to travel along, since integers have none."""

    __array_ufunc__ = None

    def __init__(self, raw: Array, frac_bits: int) -> None:
        _checked_type(frac_bits, getattr(raw, "dtype", type(raw).__name__))
        self.raw, self.frac_bits = jnp.asarray(raw), int(frac_bits)
        self._tangent = jnp.zeros_like(self.raw, np.float32)

    @classmethod
    def from_float(cls, x: ArrayLike, frac_bits: int, dtype: DTypeLike = "int8") -> "Fixed":
        """The nearest numbers to `x`, with ties going away from zero. NaN is refused, or is 0 under `jit`.

        Args:
            x: Real numbers. Those beyond the format's range saturate.
            frac_bits: The bits after the binary point.
            dtype: `"int8"` or `"int16"`.
        """
        dtype = _checked_type(frac_bits, dtype)
        info, traced = np.iinfo(dtype), isinstance(x, jax.core.Tracer)
        x = x if isinstance(x, jax.core.Tracer) else np.asarray(x)
        if not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise QjaxError(f"the values have type {x.dtype}, and must be real numbers")
        x = x.astype(np.float32 if traced and x.dtype != np.float64 else np.float64)
        if not traced and np.isnan(np.asarray(x)).any():
            raise QjaxError("the values contain NaN, which no fixed-point number stands for")
        xp = jnp if traced else np
        bounded = xp.clip(xp.where(xp.isnan(x), 0.0, x), -(2.0**16), 2.0**16)
        steps = round_half_away(bounded * 2.0**frac_bits).astype(np.int32)
        tangent = bounded - jax.lax.stop_gradient(bounded) if traced else np.zeros(x.shape, np.float32)
        inside = (steps >= info.min) & (steps <= info.max)
        raw = jnp.asarray(xp.clip(steps, info.min, info.max).astype(dtype))
        return cls.tree_unflatten(int(frac_bits), (raw, jnp.where(inside, tangent.astype(np.float32), 0.0)))

    def to_float(self) -> Array:
        """The numbers as float32, exactly."""
        return self._value + self._tangent

    def convert(self, frac_bits: int, dtype: DTypeLike | None = None) -> "Fixed":
        """The nearest numbers in another format.

        Args:
            frac_bits: The new count of bits after the binary point.
            dtype: The new type. By default it stays.
        """
        dtype = _checked_type(frac_bits, self.dtype if dtype is None else dtype)
        gained = int(frac_bits) - self.frac_bits
        steps = self._steps << gained if gained >= 0 else _shift_right(self._steps, -gained)
        return _saturated(steps, self._tangent, int(frac_bits), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    @property
    def dtype(self) -> np.dtype:
        return self.raw.dtype

    @property
    def _steps(self) -> Array:
        return jnp.asarray(self.raw).astype(np.int32)

    @property
    def _value(self) -> Array:
        return jnp.asarray(self.raw).astype(np.float32) * 2.0**-self.frac_bits

    @property
    def _format(self) -> str:
        return f"{self.dtype} with {self.frac_bits} fraction bits"

    def __repr__(self) -> str:
        return f"Fixed({self.raw!r}, frac_bits={self.frac_bits})"

    def __getitem__(self, index: Any) -> "Fixed":
        return jax.tree.map(lambda leaf: leaf[index], self)

    def __iter__(self) -> Iterator["Fixed"]:
        # Without this Python would index for ever: JAX clamps an index that is out of bounds.
        return (self[index] for index in range(len(self.raw)))

    def _like(self, steps: Array, tangent: Array) -> "Fixed":
        return _saturated(steps, tangent, self.frac_bits, self.dtype)

    def _refuse(self, other: object) -> NoReturn:
        if isinstance(other, Fixed):
            formats = f"one format is {self._format} and the other {other._format}"
            raise QjaxError(f"{formats}: `convert` one first")
        kind = type(other).__name__
        raise QjaxError(f"a Fixed cannot be combined with {kind}: use `Fixed.from_float` first")

    def _paired(self, other: object) -> tuple["Fixed", "Fixed"]:
        if not isinstance(other, Fixed) or other._format != self._format:
            self._refuse(other)
        try:
            shape = np.broadcast_shapes(self.shape, other.shape)
        except ValueError:
            raise QjaxError(f"shapes {self.shape} and {other.shape} do not broadcast") from None
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), (self, other))

    def __neg__(self) -> "Fixed":
        return self._like(-self._steps, -self._tangent)

    def __add__(self, other: "Fixed") -> "Fixed":
        a, b = self._paired(other)
        return self._like(a._steps + b._steps, a._tangent + b._tangent)

    def __sub__(self, other: "Fixed") -> "Fixed":
        a, b = self._paired(other)
        return self._like(a._steps - b._steps, a._tangent - b._tangent)

    def __mul__(self, other: "Fixed") -> "Fixed":
        a, b = self._paired(other)
        steps = _shift_right(a._steps * b._steps, self.frac_bits)
        return self._like(steps, a._tangent * b._value + b._tangent * a._value)

    def __truediv__(self, other: "Fixed") -> "Fixed":
        """Division by zero gives the end of the range with the dividend's sign, and 0 / 0 is 0."""
        a, b = self._paired(other)
        by_zero, size = b._steps == 0, jnp.maximum(jnp.abs(b._steps), 1)
        nearest = ((a._steps * jnp.sign(b._steps) << (self.frac_bits + 1)) + size) // (2 * size)
        divisor = jnp.where(by_zero, 1.0, b._value)
        tangent = jnp.where(by_zero, 0.0, (a._tangent - b._tangent * (a._value / divisor)) / divisor)
        return self._like(jnp.where(by_zero, jnp.sign(a._steps) << 16, nearest), tangent)

    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], int]:
        key = jax.tree_util.GetAttrKey
        return [(key("raw"), self.raw), (key("_tangent"), self._tangent)], self.frac_bits

    @classmethod
    def tree_unflatten(cls, frac_bits: int, leaves: Sequence[Array]) -> "Fixed":
        number = object.__new__(cls)
        number.frac_bits = frac_bits
        number.raw, number._tangent = leaves
        return number


def _shift_right(steps: Array, shift: int) -> Array:
    return (steps + (1 << (shift - 1))) >> shift


def _saturated(steps: Array, tangent: Array, frac_bits: int, dtype: np.dtype) -> Fixed:
    clamped = jnp.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Fixed.tree_unflatten(frac_bits, (clamped.astype(dtype), jnp.where(clamped == steps, tangent, 0.0)))
