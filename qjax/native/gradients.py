"""The backward pass of an operator, computed by the kernels from the 8-bit activations."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.derivative import Derivative
from ..core.gradient import clip_tangent, straight_through
from ..core.operator import PASSES_CLIPPED, Call, Operator
from ..core.primitive import ArrayFunction, Levels
from ..core.qarray import QArray
from ..typing import Array
from . import library, operators
from .calls import maps_only_data
from .chunks import backward_in_chunks
from .steps import Kind, Link, Step, outline

FEWEST_PIXELS = 4
"""The kernels take one sample at a time. For a smaller image, XLA's product over the batch is faster."""


def has_backward(operator: Operator) -> bool:
    """Whether the kernels have a backward pass for some uses of this operator."""
    return operators.has_kernel(operator) and (operator.is_elementwise or operators.slides(operator))


def gradient_form(derivative: Derivative, levels: Levels) -> ArrayFunction | None:
    """The stand-in for a transposed derivative."""
    if not derivative.transposed:
        return None
    kernel = derivative.kernel
    fits = has_backward(kernel.operator) and all(maps_only_data(kernel, level) for level in derivative.levels)
    kernels = library.selected() if fits and PASSES_CLIPPED not in kernel.attrs else None

    def compute(*operands: Array) -> Sequence[Array]:
        leaves, result, (cotangent,) = derivative.split(operands)
        cotangents = None if kernels is None else _cotangents(kernels, derivative, leaves, result, cotangent)
        return backward_in_chunks(derivative, *operands) if cotangents is None else cotangents

    return compute


def _cotangents(
    kernels: library.Library,
    derivative: Derivative,
    leaves: Sequence[Array | None],
    result: Array,
    cotangent: Array,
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
    if step is None or (operator.weights and step.output[0] * step.output[1] < FEWEST_PIXELS):
        return None

    places, (range_places,) = kernel.arrange(range(len(leaves)))
    moves = [place is not None and place.real in derivative.moving for place in places]
    backward = _Backward(kernels, operator, call, step, operands, result, cotangent)
    terms, of_range = backward.cotangents(moves)
    found = dict(zip(range_places, of_range, strict=True))
    for operand, place, term in zip(operands, places, terms, strict=False):
        if operand is not None:
            found[place.values if operand.scale is None else place.real] = term
    shapes = [aval.shape for aval in derivative.tangents]
    return [
        found[index].reshape(shape) if index in found else jnp.zeros(shape, np.float32)
        for index, shape in zip(derivative.moving, shapes, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class _Backward:
    """One call of `qjax_gradient`. The classes in kernels/gradient_*.h say what its weights stand for."""

    kernels: library.Library
    operator: Operator
    call: Call
    step: Step
    operands: Sequence[QArray | Any]
    result: Array
    cotangent: Array

    def cotangents(self, moves: Sequence[bool]) -> tuple[Sequence[Array], Sequence[Array]]:
        """Those of the operands, of which only the ones that move are needed, and of the result's range."""
        call = self.call
        if self.step.kind is Kind.TABLE:
            return self._of_table()
        if self.operator.weights:
            weights = self.operands[1].to_float()
            of_input, of_weights, sums = self._run(weights, weights.shape if moves[1] else (0,), moves[0])
            terms = [of_input, of_weights * call.input.scale.reshape(()), sums[2:]]
        elif self.step.kind is Kind.MULTIPLY:
            order = operators.reads(self.operator, call)
            scales = jnp.stack([call.inputs[index].scale.reshape(()) for index in order])
            *of_factors, sums = self._run(scales, (self.operands[order[1]].values.size,))
            terms = [of_factors[index] for index in order]
        else:
            of_input, _, sums = self._run(np.zeros(1, np.float32), (0,))
            terms = [of_input, -of_input if operators.subtracts(self.operator) else of_input]
        return terms, _range_cotangents(self.operator, call, sums[:2])

    def _of_table(self) -> tuple[Sequence[Array], Sequence[Array]]:
        """The operator's own derivative is taken at the 256 inputs, and the kernel looks it up."""
        call = self.call
        inputs, results = operators.every_result(self.operator, call)
        operand = QArray(inputs, call.input.scale.reshape(()), call.input.zero_point.reshape(()))

        def tangent(of_input: Array, *of_range: Array) -> Array | None:
            return straight_through(self.operator, call, [operand], [results], [of_input], [of_range])[0]

        ones, one = np.ones(256, np.float32), np.ones((), np.float32)
        pull_back = jax.vjp(tangent, ones, one, one)[1]
        of_input, by_byte, _ = self._run(pull_back(ones)[0], (256,))
        return [of_input], pull_back(by_byte)[1:]

    def _run(
        self, weights: Array, weights_shape: tuple[int, ...], wants_input: bool = True
    ) -> Sequence[Array]:
        call, step = self.call, self.step
        order = operators.reads(self.operator, call)
        first, second = order[0], order[-1]
        zeros = (call.inputs[index].zero_point.reshape(()) for index in (first, second))
        passing = call.output.limits if step.kind is Kind.TABLE else _unclipped(self.operator, call)
        numbers = jnp.stack([*zeros, *passing]).astype(np.int32)
        x = self.operands[first].values.reshape(-1, math.prod(step.input))
        shapes = [x.shape if wants_input else (0,), weights_shape, (2 + step.output[2],)]
        results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        other = self.operands[second].values if step.kind is Kind.MULTIPLY else np.zeros(1, np.int8)
        described = outline([Link(step, (0,), 1)], [0, 1])
        operands = (described, numbers, weights, x, other, self.result, self.cotangent.reshape(len(x), -1))
        return jax.ffi.ffi_call(self.kernels.target("qjax_gradient"), results)(*operands)


def _unclipped(operator: Operator, call: Call) -> tuple[Array, Array]:
    """The lowest and the highest result that passes a gradient on."""
    lowest, highest = call.output.limits
    results = np.arange(lowest, highest + 1, dtype=np.int32)
    ones = np.ones(256, np.float32)
    passes = clip_tangent(operator, call, call.output, results, None, ones, (None, None)) != 0
    return jnp.where(passes, results, highest + 1).min(), jnp.where(passes, results, lowest - 1).max()


def _range_cotangents(operator: Operator, call: Call, at_ends: Array) -> list[Array]:
    """Of the result's scale and zero point, from the summed cotangents at the two ends of its type."""
    ends = np.array(call.output.limits, np.int32)
    still, one = np.zeros(2, np.float32), np.ones((), np.float32)
    moves = ((one, None), (None, one))
    slopes = [clip_tangent(operator, call, call.output, ends, None, still, move) for move in moves]
    return [(slope * at_ends).sum() for slope in slopes]
