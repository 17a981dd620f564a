"""Float code that gives the same bits however XLA compiles it."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..typing import Array
from .primitive import ArrayFunction, Kernel, Tangents, make_primitive, plain_tangents


@dataclasses.dataclass(frozen=True)
class _ReproducibleKernel(Kernel):
    function: ArrayFunction
    in_float64: ArrayFunction
    keeps_jaxpr = True

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def compute(self, *operands: Array) -> list[Array]:
        results = self.in_float64(*(_floats_as(x, np.float64) for x in operands))
        return jax.lax.optimization_barrier([_floats_as(jnp.asarray(x), np.float32) for x in results])

    def tangent(self, operands: Sequence[Array], results: Sequence[Array], tangents: Tangents) -> Tangents:
        def in_float32(*values: Array) -> list[Array]:
            return [_floats_as(jnp.asarray(x), np.float32) for x in self.function(*values)]

        return plain_tangents(in_float32, operands, tangents)


def _floats_as(x: Array, dtype: DTypeLike) -> Array:
    return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x


_reproducible_p = make_primitive("reproducible")


def reproducible(
    function: ArrayFunction, *operands: Array, in_float64: ArrayFunction | None = None
) -> list[jax.Array]:
    """`function(*operands)` as float32, with the same bits eagerly, under `jit` and as folded constants.

    XLA moves the last bit of float code around, and a weight near a tie would then round two ways. So
    the value is computed in float64, where such changes are 29 bits below float32's last; the gradient
    is `function`'s own. Give `in_float64` if `function` does not follow its operands' type.
    """
    kernel = _ReproducibleKernel(function, in_float64 or function)
    return _reproducible_p.bind(*operands, kernel=kernel, levels=())
