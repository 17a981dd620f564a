"""The backward pass of an operator as one call of the kernels, which work from its integers.

XLA takes as long to compile a tiny fusion as a large one. So every scale and zero point is an operand as it is,
and every cotangent a result of its own.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..core.derivative import Derivative
from ..core.operator import Call, Operator
from ..core.primitive import ArrayFunction, Levels
from ..core.qarray import QArray
from ..typing import Array
from . import library
from .chunks import backward_in_chunks
from .gradient_shapes import Kind, Use, describe
from .interpreted import in_one_call

_UNUSED = np.zeros(1, np.float32)


def gradient_form(derivative: Derivative, levels: Levels) -> ArrayFunction | None:
    """The stand-in for a transposed derivative."""
    if not derivative.transposed:
        return None
    kernels = library.selected()

    def compute(*operands: Array) -> Sequence[Array]:
        call = None if kernels is None else gradient_call(derivative, operands)
        if kernels is None or call is None:
            return backward_in_chunks(derivative, *operands)
        run = jax.ffi.ffi_call(kernels.target("qjax_gradient"), call.results)
        results: list[Array] = list(run(*call.arguments))
        if call.clips_only and results[0].size:
            results[0] = _through_slopes(derivative, operands, results[0])
        pairs = zip(call.sources, derivative.tangents, strict=True)
        return [results[source].reshape(tangent.shape) for source, tangent in pairs]

    return compute


@dataclasses.dataclass(frozen=True)
class GradientCall:
    """One call of `qjax_gradient`. Its arguments and results are `Buffers` in kernels/gradient.h."""

    arguments: Sequence[Array]
    results: Sequence[jax.ShapeDtypeStruct]
    sources: Sequence[int]
    """Which result is each of the derivative's."""
    clips_only: bool
    """The input's cotangent still lacks the slopes of the operator."""


def gradient_call(derivative: Derivative, operands: Sequence[Array]) -> GradientCall | None:
    """The call for a transposed derivative, or None where the kernels have none."""
    kernel = derivative.kernel
    leaves, result, (cotangent,) = derivative.split(operands)
    call, inputs = kernel.unpack(leaves)
    use = _use(derivative, call, inputs, result)
    backward = None if use is None else describe(use)
    if use is None or backward is None:
        return None

    places, (range_places,) = kernel.arrange(range(len(leaves)))
    reals = [
        None if x is None else x.values if x.scale is None and x.real is None else x.real for x in places
    ]
    of_result = [*reals, None, None][:3] + list(range_places)
    if not set(derivative.moving) <= set(of_result):
        return None
    sources = [of_result.index(place) for place in derivative.moving]
    shapes = {source: tangent.shape for source, tangent in zip(sources, derivative.tangents, strict=True)}
    if backward.kind is Kind.ADD and shapes.get(0) == shapes.get(1) == result.shape:
        del shapes[1]
        sources = [0 if source == 1 else source for source in sources]

    output = call.output
    zero_point = output.zero_point if range_places[1] is None else leaves[range_places[1]]
    first, second = inputs[0], inputs[backward.operands - 1]
    assert first is not None
    assert second is not None
    if backward.kind is Kind.TABLE:
        second = QArray(_slopes(kernel.operator, call))
    stored = [_stored(x) for x in (QArray(result, output.scale, zero_point), first, second)]
    header = backward.header(kernel.operator, call, per_channel=[part.size > 1 for part in stored[2][1:]])
    results = [shapes.get(index, (0,)) or (1,) for index in range(len(of_result))]
    return GradientCall(
        [header, cotangent, *itertools.chain(*stored)],
        [jax.ShapeDtypeStruct(shape, np.float32) for shape in results],
        sources,
        clips_only=backward.kind is Kind.ADD and backward.operands == 1,
    )


def _use(derivative: Derivative, call: Call, inputs: Sequence[QArray | None], result: Array) -> Use | None:
    """None if a `vmap` runs over scales, or over only one of an operand's integers and real values."""
    kernel = derivative.kernel
    levels = [kernel.arrange(level) for level in reversed(derivative.levels)]
    for operands, ranges in levels:
        present = [x for x in operands if x is not None]
        if any(jax.tree.leaves((ranges, [(x.scale, x.zero_point) for x in present]))):
            return None
        if any(x.real is not None and x.real != bool(x.values) for x in present):
            return None
    if any(tangent.dtype != np.float32 for tangent in derivative.tangents):
        return None
    batch, specs, batches = result.shape[: len(levels)], [], []
    for index, spec in enumerate(call.inputs):
        mapped = [spec is not None and bool(level.operands[index].values) for level in levels]
        specs.append(None if spec is None else dataclasses.replace(spec, shape=spec.shape[sum(mapped) :]))
        batches.append(tuple(size if own else 1 for size, own in zip(batch, mapped, strict=True)))
    output = dataclasses.replace(call.output, shape=result.shape[len(levels) :])
    of_sample = dataclasses.replace(call, inputs=tuple(specs), outputs=(output,))
    return Use(kernel.operator, of_sample, batch, batches, [None if x is None else x.values for x in inputs])


def _stored(x: QArray) -> list[Array]:
    """`Stored` in kernels/gradient.h."""
    if x.scale is None:
        return [x.values, _UNUSED, _UNUSED]
    return [x.values, *(_once(part).astype(np.float32) for part in (x.scale, x.zero_point))]


def _once(part: Array) -> Array:
    """XLA would fill a constant of equal elements in a fusion of its own."""
    return part.ravel()[:1] if isinstance(part, np.ndarray) and np.ptp(part) == 0 else part


def _slopes(operator: Operator, call: Call) -> Array:
    """Of a function of one element, at each input in the order of its byte."""
    every_input = np.arange(256, dtype=np.uint8).view(call.input.dtype)
    return in_one_call(_times_slopes)(operator, call, every_input, np.ones(256, np.float32))


def _through_slopes(derivative: Derivative, operands: Sequence[Array], cotangent: Array) -> Array:
    call, (x,) = derivative.kernel.unpack(derivative.split(operands)[0])
    assert x is not None
    return _times_slopes(derivative.kernel.operator, call, x.values, cotangent.reshape(x.shape))


def _times_slopes(operator: Operator, call: Call, integers: Array, factors: Array) -> Array:
    reals = QArray(integers, call.input.scale.reshape(()), call.input.zero_point.reshape(())).to_float()
    return jax.jvp(lambda x: operator.real(call, x), [jnp.asarray(reals)], [factors])[1]
