"""Functions of a Q-format number. Each is a table with the correctly rounded result for every input."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import QjaxError
from ..typing import Array
from .number import Fixed

Function = Callable[[np.ndarray], np.ndarray]

_VALUE_AND_SLOPE: dict[str, tuple[Function, Function]] = {
    "exp": (np.exp, np.exp),
    "log": (lambda x: np.log(np.maximum(x, 0)), np.reciprocal),
    "inv_sqrt": (lambda x: 1 / np.sqrt(np.maximum(x, 0)), lambda x: -0.5 * x**-1.5),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2),
}


@functools.lru_cache(maxsize=32)
def _tables(name: str, frac_bits: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    info, (value, slope) = np.iinfo(dtype), _VALUE_AND_SLOPE[name]
    x = np.arange(info.min, info.max + 1) / 2**frac_bits
    with np.errstate(all="ignore"):
        steps = np.floor(value(x) * 2**frac_bits + 0.5)
        clamped = np.clip(steps, info.min, info.max)
        return clamped.astype(dtype), np.where(clamped == steps, slope(x), 0).astype(np.float32)


@jax.jit
def _look_up(results: Array, slopes: Array, raw: Array, tangent: Array) -> tuple[Array, Array]:
    index = raw.astype(np.int32) - np.iinfo(raw.dtype).min
    return jnp.take(results, index, mode="clip"), jnp.take(slopes, index, mode="clip") * tangent


def _apply(name: str, x: Fixed) -> Fixed:
    if not isinstance(x, Fixed):
        raise QjaxError(f"{name} takes a Fixed, and got {type(x).__name__}: use `Fixed.from_float` first")
    results, slopes = _tables(name, x.frac_bits, x.dtype)
    raw, tangent = jax.tree.leaves(x)
    return Fixed.tree_unflatten(x.frac_bits, _look_up(results, slopes, raw, tangent))


def exp(x: Fixed) -> Fixed:
    """e to the power of `x`.

    ```python
    exp(Fixed.from_float(1.0, 4)).to_float()  # 2.6875
    ```

    Args:
        x: The numbers. The result has their format.
    """
    return _apply("exp", x)


def log(x: Fixed) -> Fixed:
    """The natural logarithm. Where `x` is not positive, the lowest number of the format.

    ```python
    log(Fixed.from_float(2.0, 4)).to_float()  # 0.6875
    ```

    Args:
        x: The numbers. The result has their format.
    """
    return _apply("log", x)


def inv_sqrt(x: Fixed) -> Fixed:
    """`1 / sqrt(x)`. Where `x` is not positive, the highest number of the format.

    ```python
    inv_sqrt(Fixed.from_float(4.0, 4)).to_float()  # 0.5
    ```

    Args:
        x: The numbers. The result has their format.
    """
    return _apply("inv_sqrt", x)


def tanh(x: Fixed) -> Fixed:
    """The hyperbolic tangent.

    ```python
    tanh(Fixed.from_float(1.0, 4)).to_float()  # 0.75
    ```

    Args:
        x: The numbers. The result has their format.
    """
    return _apply("tanh", x)
