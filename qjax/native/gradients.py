"""The backward pass of convolutions and sums, computed by the kernels from the 8-bit activations."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..definition import Call, Operator
from ..fixedpoint.scales import Array
from ..gradient import clip_tangent
from ..primitive import Derivative, Levels
from . import library, operators
from .calls import maps_only_data
from .chunks import in_chunks
from .steps import Link, outline

OPERATORS = ("CONV_2D", "DEPTHWISE_CONV_2D", "ADD", "SUB")

FEWEST_PIXELS = 4
"""The kernels take one sample at a time. For a smaller image, XLA's product over the batch is faster."""


def gradient_form(derivative: Derivative, levels: Levels) -> Callable[..., Sequence[Array]] | None:
    """The stand-in for a transposed derivative."""
    if not derivative.transposed:
        return None
    kernel = derivative.kernel
    fits = kernel.operator.name in OPERATORS and all(
        maps_only_data(kernel, level) for level in derivative.levels
    )
    kernels = library.selected() if fits else None

    def compute(*operands: Array) -> Sequence[Array]:
        leaves, result, (cotangent,) = derivative.split(operands)
        cotangents = kernels and _cotangents(kernels, derivative, leaves, result, cotangent)
        return cotangents or in_chunks(derivative, *operands)

    return compute


def _cotangents(
    kernels: library.Library, derivative: Derivative, leaves: Sequence[Array], result: Array, cotangent: Array
) -> list[Array] | None:
    kernel = derivative.kernel
    operator, count = kernel.operator, operators.data_operands(kernel.operator)
    call, operands = kernel.unpack(leaves)
    mapped = len(derivative.levels)
    samples = [dataclasses.replace(spec, shape=spec.shape[mapped:]) for spec in call.inputs[:count]]
    call = dataclasses.replace(call, inputs=(*samples, *call.inputs[count:]))
    if not result.size or not operators.supports(operator, call):
        return None
    step = operators.geometry(operator, call)
    if step is None or step.output[0] * step.output[1] < FEWEST_PIXELS:
        return None

    # The position of each leaf among the primitive's operands, or -1 for a constant.
    positions = iter(range(len(leaves)))
    places, (range_places,) = kernel.structure.unflatten(
        next(positions) if c is None else -1 for c in kernel.constants
    )
    moves = [place is not None and place.real in derivative.moving for place in (*places, None)]
    first, second = filter(None, operands[:2])
    x = first.values.reshape(-1, math.prod(step.input))
    weights = second.to_float() if count == 1 else np.zeros(1, np.float32)
    numbers = jnp.stack([call.input.zero_point.reshape(()), *_unclipped(operator, call)]).astype(np.int32)
    shapes = [
        x.shape if moves[0] or count == 2 else (0,),
        weights.shape if moves[1] and count == 1 else (0,),
        (2 + step.output[2],),
    ]
    of_input, of_weights, sums = jax.ffi.ffi_call(
        kernels.gradient, [jax.ShapeDtypeStruct(s, np.float32) for s in shapes]
    )(outline([Link(step, (0,), 1)], [0, 1]), numbers, weights, x, result, cotangent.reshape(len(x), -1))

    found = dict(zip(range_places, _range_cotangents(operator, call, sums[:2]), strict=True))
    terms = [of_input, of_input if operator.name == "ADD" else -of_input]
    if count == 1:
        terms[1:] = of_weights * call.input.scale.reshape(()), sums[2:]
    for place, term in zip(places, terms, strict=False):
        if place is not None:
            found[place.values if place.scale is None else place.real] = term
    shapes = [aval.shape for aval in derivative.tangents]
    return [
        found[index].reshape(shape) if index in found else jnp.zeros(shape, np.float32)
        for index, shape in zip(derivative.moving, shapes, strict=True)
    ]


def _unclipped(operator: Operator, call: Call) -> tuple[Array, Array]:
    """The lowest and the highest result that passes a gradient on."""
    lowest, highest = call.output.limits
    results = np.arange(lowest, highest + 1, dtype=np.int32)
    passes = (
        clip_tangent(operator, call, call.output, results, None, np.ones(256, np.float32), (None, None)) != 0
    )
    return jnp.where(passes, results, highest + 1).min(), jnp.where(passes, results, lowest - 1).max()


def _range_cotangents(operator: Operator, call: Call, at_ends: Array) -> list[Array]:
    """Of the result's scale and zero point, from the summed cotangents at the two ends of its type."""
    ends, still, one = np.array(call.output.limits, np.int32), np.zeros(2, np.float32), np.float32(1)
    slopes = [
        clip_tangent(operator, call, call.output, ends, None, still, move)
        for move in ((one, None), (None, one))
    ]
    return [(slope * at_ends).sum() for slope in slopes]
