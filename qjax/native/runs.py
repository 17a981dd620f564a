"""The steps of an operator within a run, where even a cheap one is worth computing to keep the run whole."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..core.operator import Call, Operator
from ..ops.axes import one_axis
from ..ops.bilinear import whole_sides
from ..ops.normalisation import SUM_BITS, exponentials
from . import operators
from .operators import is_feature_map, plain_step
from .steps import Kind, Step

Constants = Sequence[np.ndarray | None]
"""For each operand, its value. None where it is computed, or absent."""

Steps = list[tuple[Step, tuple[int, ...]]]
"""Each with the positions of the operands that it reads."""


def plan(operator: Operator, call: Call, constants: Constants) -> Callable[[], Steps] | None:
    """A function that makes the steps of a valid call, or None if the kernels cannot compute it."""
    computed = [i for i, spec in enumerate(call.inputs) if spec is not None and constants[i] is None]
    specs = [call.output, *(call.inputs[i] for i in computed)]
    if not computed or not all(map(is_feature_map, specs)):
        return None
    kind = operators.kind_of(operator)
    if kind is not Kind.TABLE and any(spec.dtype != call.output.dtype for spec in specs):
        return None
    if kind in operators.BINARY:
        return _plan_elementwise(operator, call, constants)
    if kind is Kind.JOIN:
        return (lambda: _join(call)) if len(computed) == len(constants) and _only_copies(call) else None
    if computed != [0]:
        return None
    # The sum of a longer row can overflow.
    if kind is Kind.SOFTMAX and call.input.shape and call.input.shape[-1] < 2**SUM_BITS:
        return lambda: [(_softmax(call), (0,))]
    one_image = call.input.shape[:1] == (1,)
    if kind is Kind.PAD and one_image and _pads_height_and_width(call, constants[1:]):
        return lambda: [(_pad(call, np.asarray(constants[1])), (0,))]
    if kind is Kind.RESIZE and one_image:
        return _plan_resize(call, np.asarray(constants[1]))
    if operators.supports(operator, call, *constants[1:]) and (one_image or not operators.slides(operator)):
        return lambda: [(operators.describe(operator, call, *constants[1:]), (0,))]
    return None


def _plan_elementwise(operator: Operator, call: Call, constants: Constants) -> Callable[[], Steps] | None:
    """One operand must be computed and whole. The other must repeat along the leading axes only."""
    if len(call.inputs) != 2:
        return None
    for whole, other in ((0, 1), (1, 0)):
        if constants[whole] is None and operators.repeats_in(call.inputs[other], call.inputs[whole]):
            break
    else:
        return None

    def steps() -> Steps:
        step = operators.elementwise(operator, call, whole)
        constant = constants[other]
        if constant is None:
            return [(step, (whole, other))]
        return [(dataclasses.replace(step, weights=constant, constant_second=True), (whole,))]

    return steps


def _plan_resize(call: Call, size: np.ndarray) -> Callable[[], Steps] | None:
    sides = whole_sides(call, call.input, size)
    if sides is None:
        return None
    table = np.concatenate([np.stack([*side.indices, side.weights[1]], axis=1) for side in sides])
    image = call.input.shape[1:]
    output = (*(len(side.weights[1]) for side in sides), image[2])
    return lambda: [(plain_step(call, Kind.RESIZE, image, output, weights=table.astype(np.int32)), (0,))]


def _only_copies(call: Call) -> bool:
    formats = {(float(spec.scale.item()), spec.zero_point.item()) for spec in (*call.inputs, call.output)}
    return call["activation"] == "NONE" and (call.output.dtype == np.int8 or len(formats) == 1)


def _join(call: Call) -> Steps:
    axis = one_axis(call["axis"], len(call.input.shape))
    rows = math.prod(call.input.shape[:axis])
    widths = [math.prod(spec.shape[axis:]) for spec in call.inputs]
    return [
        (Step(Kind.JOIN, (rows, width, 1), (rows, sum(widths), 1), before=(0, sum(widths[:index]))), (index,))
        for index, width in enumerate(widths)
    ]


def _softmax(call: Call) -> Step:
    *rows, depth = call.input.shape
    image = (math.prod(rows), 1, depth)
    return plain_step(call, Kind.SOFTMAX, image, image, weights=exponentials(call).astype(np.int32))


def _pads_height_and_width(call: Call, widths: Constants) -> bool:
    first = np.asarray(widths[0] if len(widths) == 1 else ())
    spatial = first.shape == (4, 2) and not first[[0, 3]].any() and first.min() >= 0
    return bool(spatial and call.input.zero_point == call.output.zero_point)


def _pad(call: Call, widths: np.ndarray) -> Step:
    shape = call.input.shape
    height, width = (int(size) for size in shape[1:3] + widths[1:3].sum(axis=1))
    return plain_step(call, Kind.PAD, shape[1:], (height, width, shape[3]), before=tuple(widths[1:3, 0]))
