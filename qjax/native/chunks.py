"""On a CPU, where the kernels do not apply: XLA's own code, a few samples at a time.

Given the whole batch, XLA keeps many wide copies of each activation, and computes each cotangent again for every
reader. A loop ends its fusions, and keeps the copies small enough for the cache.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..core.derivative import Derivative
from ..typing import Array

BACKWARD_CHUNK_ELEMENTS = 2**16
"""Of a cotangent."""

FORWARD_CHUNK_ELEMENTS = 2**19
"""Of the largest activation in a run of operators."""


def _chunks(batch: int, elements: int, most_elements: int) -> tuple[int, int]:
    """The count and the size of equal chunks that cover a batch of so many `elements` in all."""
    if elements <= 2 * most_elements:
        return 1, batch
    count = math.ceil(batch / max(1, most_elements * batch // elements))
    return count, math.ceil(batch / count)


def forward_in_chunks(
    function: Callable[..., list[Array]], sample_elements: int
) -> Callable[..., list[Array]]:
    """`function` of one sample, whose `vmap` is a loop if the batch is large."""
    looping = jax.custom_batching.custom_vmap(function)

    @looping.def_vmap
    def over_batch(batch: int, mapped: Sequence[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        of_samples = jax.vmap(function, in_axes=tuple(0 if own else None for own in mapped))
        count, size = _chunks(batch, batch * sample_elements, FORWARD_CHUNK_ELEMENTS)
        # JAX refuses to loop over an axis whose type is sharded, even on one device.
        if count == 1 or any(axis for x in operands for axis in jax.typeof(x).sharding.spec):
            results = of_samples(*operands)
            return results, [True] * len(results)

        def split(x: Array) -> Array:
            # Padding the last chunk is cheaper than compiling the run again for a shorter one.
            padded = jnp.pad(x, [(0, count * size - batch)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(count, size, *x.shape[1:])

        def of_chunk(parts: list[Array | None]) -> list[Array]:
            return of_samples(*(x if part is None else part for x, part in zip(operands, parts, strict=True)))

        chunks = [split(x) if own else None for x, own in zip(operands, mapped, strict=True)]
        results = [lax.collapse(result, 0, 2)[:batch] for result in lax.map(of_chunk, chunks)]
        return results, [True] * len(results)

    return looping


def backward_in_chunks(derivative: Derivative, *operands: Array) -> Sequence[Array]:
    """The results of `derivative.compute` for a transposed derivative."""
    cotangent = operands[-1]
    batch = len(cotangent) if derivative.levels else 1
    count, size = _chunks(batch, cotangent.size, BACKWARD_CHUNK_ELEMENTS)
    if count == 1:
        return derivative.compute(*operands)
    level, overlap = derivative.levels[-1], count * size - batch
    mapped = [*itertools.compress(level, derivative.kept), True, True]
    per_sample = [level[index] for index in derivative.moving]
    tangents = tuple(
        jax.ShapeDtypeStruct((size, *tangent.shape[1:]), tangent.dtype) if own else tangent
        for tangent, own in zip(derivative.tangents, per_sample, strict=True)
    )
    of_chunk = dataclasses.replace(derivative, tangents=tangents)

    def add_chunk(index: Array, totals: list[Array]) -> list[Array]:
        start = jnp.maximum(index * size - overlap, 0)
        pairs = zip(operands, mapped, strict=True)
        *parts, part = (lax.dynamic_slice_in_dim(x, start, size) if own else x for x, own in pairs)
        if overlap:
            # The samples that the first two chunks share count only in the second.
            sample = start + lax.broadcasted_iota(start.dtype, part.shape, 0)
            part = jnp.where(sample < (index + 1) * size - overlap, part, 0)
        results = of_chunk.compute(*parts, part)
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
    return lax.fori_loop(0, count, add_chunk, totals)
