"""The steps of an operator within a run, where even a cheap one is worth computing to keep the run whole."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ..core.operator import Call, Operator
from ..ops.axes import one_axis
from ..ops.bilinear import whole_sides
from . import operators, plans
from .operators import is_activation
from .steps import Constants, Kind, Step, plain_step

Steps = list[tuple[Step, tuple[int, ...]]]
"""Each with the positions of the operands that it reads."""


def plan(operator: Operator, call: Call, constants: Constants) -> Callable[[], Steps] | None:
    """A function that makes the steps of a valid call, or None if the kernels cannot compute it."""
    computed = [i for i, spec in enumerate(call.inputs) if spec is not None and constants[i] is None]
    if not computed or not is_activation(call.output):
        return None
    kind = operators.kind_of(operator)
    if kind is Kind.JOIN:
        return (lambda: _join(call, constants, computed[0])) if _only_copies(call) else None
    one_image = is_activation(call.input) and call.input.shape[:1] == (1,)
    if kind not in (Kind.PAD, Kind.RESIZE):
        alone = plans.plan(operator, call, constants) if one_image or not operators.slides(operator) else None
        if alone is None:
            return None
        step, reads = alone
        return lambda: [(step(), reads)]
    if computed != [0] or not one_image or call.input.dtype != call.output.dtype:
        return None
    if kind is Kind.RESIZE:
        return _plan_resize(call, np.asarray(constants[1])) if call.input.dtype != np.int16 else None
    if _pads_height_and_width(call, constants[1:]):
        return lambda: [(_pad(call, np.asarray(constants[1])), (0,))]
    return None


def _plan_resize(call: Call, size: np.ndarray) -> Callable[[], Steps] | None:
    sides = whole_sides(call, call.input, size)
    if sides is None:
        return None
    table = np.concatenate([np.stack([*side.indices, side.weights[1]], axis=1) for side in sides])
    image = call.input.shape[1:]
    output = (*(len(side.weights[1]) for side in sides), image[2])
    return lambda: [(plain_step(call, Kind.RESIZE, image, output, weights=table.astype(np.int32)), (0,))]


def _only_copies(call: Call) -> bool:
    if not all(is_activation(spec) and spec.dtype == call.output.dtype for spec in call.inputs):
        return False
    formats = {(float(spec.scale.item()), spec.zero_point.item()) for spec in (*call.inputs, call.output)}
    return call["activation"] == "NONE" and (call.output.dtype != np.uint8 or len(formats) == 1)


def _join(call: Call, constants: Constants, computed: int) -> Steps:
    """A step for each operand, which copies bytes. That of a constant names a `computed` one, and ignores it."""
    axis = one_axis(call["axis"], len(call.input.shape))
    rows = math.prod(call.input.shape[:axis])
    widths = [math.prod(spec.shape[axis:]) * spec.dtype.itemsize for spec in call.inputs]
    steps: Steps = []
    for index, (width, constant) in enumerate(zip(widths, constants, strict=True)):
        step = Step(Kind.JOIN, (rows, width, 1), (rows, sum(widths), 1), before=(0, sum(widths[:index])))
        if constant is None:
            steps.append((step, (index,)))
        else:
            steps.append((dataclasses.replace(step, weights=constant, constant_input=True), (computed,)))
    return steps


def _pads_height_and_width(call: Call, widths: Constants) -> bool:
    first = np.asarray(widths[0] if len(widths) == 1 else ())
    spatial = first.shape == (4, 2) and not first[[0, 3]].any() and first.min() >= 0
    # The kernel fills the border with one byte.
    one_byte = call.input.dtype != np.int16 or call.input.zero_point == 0
    return bool(spatial and one_byte and call.input.zero_point == call.output.zero_point)


def _pad(call: Call, widths: np.ndarray) -> Step:
    _, *sides, channels = call.input.shape
    depth = channels * call.input.dtype.itemsize
    padded = (int(size) for size in sides + widths[1:3].sum(axis=1))
    step = plain_step(call, Kind.PAD, (*sides, depth), (*padded, depth), before=tuple(widths[1:3, 0]))
    return dataclasses.replace(step, input_width=1, output_width=1)
