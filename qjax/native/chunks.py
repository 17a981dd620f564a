"""The backward pass on a CPU where the kernels do not apply: XLA's own, a few samples at a time.

Given the whole batch, XLA computes each cotangent again for every reader and keeps many float copies of each
activation. A loop ends its fusions, and keeps the copies small enough for the cache.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..fixedpoint.scales import Array
from ..primitive import Derivative

CHUNK_ELEMENTS = 2**16


def in_chunks(derivative: Derivative, *operands: Array) -> Sequence[Array]:
    """The results of `derivative.compute` for a transposed derivative."""
    cotangent = operands[-1]
    if not derivative.levels or cotangent.size <= 2 * CHUNK_ELEMENTS:
        return derivative.compute(*operands)
    level, batch = derivative.levels[-1], len(cotangent)
    most = max(1, CHUNK_ELEMENTS * batch // cotangent.size)
    size = max(size for size in range(1, most + 1) if batch % size == 0)
    mapped = [*itertools.compress(level, derivative.kept), True, True]
    per_sample = [level[index] for index in derivative.moving]
    tangents = tuple(
        jax.ShapeDtypeStruct((size, *tangent.shape[1:]), tangent.dtype) if own else tangent
        for tangent, own in zip(derivative.tangents, per_sample, strict=True)
    )
    of_chunk = dataclasses.replace(derivative, tangents=tangents)

    def add_chunk(index: Array, totals: list[Array]) -> list[Array]:
        start = index * size
        pairs = zip(operands, mapped, strict=True)
        results = of_chunk.compute(
            *(lax.dynamic_slice_in_dim(x, start, size) if own else x for x, own in pairs)
        )
        return [
            lax.dynamic_update_slice_in_dim(total, result, start, 0) if own else total + result
            for total, result, own in zip(totals, results, per_sample, strict=True)
        ]

    # Any filling serves where each sample is overwritten. XLA would allocate plain zeros when the step starts.
    filling = cotangent.ravel()[0]
    totals = [
        jnp.full(tangent.shape, filling if own else 0, tangent.dtype)
        for tangent, own in zip(derivative.tangents, per_sample, strict=True)
    ]
    return lax.fori_loop(0, batch // size, add_chunk, totals)
