"""On a CPU, where the kernels do not apply: XLA's own code, a few samples at a time.

Given the whole batch, XLA keeps many wide copies of each activation, and computes each cotangent again for every
reader. A loop ends its fusions, and keeps the copies small enough for the cache.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ..fixedpoint.scales import Array
from ..primitive import Derivative

CHUNK_ELEMENTS = 2**16
"""Of a cotangent."""

FORWARD_CHUNK_ELEMENTS = 2**19
"""Of the largest activation in a run of operators."""


def forward_in_chunks(
    function: Callable[..., list[Array]], sample_elements: int
) -> Callable[..., list[Array]]:
    """`function` of one sample, whose `vmap` is a loop if the batch is large."""
    looping = jax.custom_batching.custom_vmap(function)

    @looping.def_vmap
    def over_batch(batch: int, mapped: Sequence[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        of_samples = jax.vmap(function, in_axes=tuple(0 if own else None for own in mapped))
        count = min(batch, batch * sample_elements // FORWARD_CHUNK_ELEMENTS)
        # JAX refuses to loop over an axis whose type is sharded, even on one device.
        if count <= 2 or any(axis for x in operands for axis in jax.typeof(x).sharding.spec):
            results = of_samples(*operands)
            return results, [True] * len(results)
        size = -(-batch // count)
        count = -(-batch // size)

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
