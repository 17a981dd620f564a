"""The steps of operators on two tensors, either of which may be a constant."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..core.operator import Call, Operator
from ..ops.binary import add_multipliers, product_multiplier, squared_difference_multipliers
from . import views
from .operators import DEEPEST_SUM, KINDS, LARGEST_TENSOR, subtracts
from .steps import Constants, Image, Kind, Plan, Step, plain_step

GENERAL_KINDS = {Kind.ADD: Kind.ANY_ADD, Kind.MULTIPLY: Kind.ANY_MULTIPLY}
"""The first of each pair is faster, but takes only bytes, and only a second operand that repeats along the first."""


def reading_order(operator: Operator, call: Call, constants: Constants) -> tuple[int, int]:
    """The operands in the order of the step's, which lets the faster kernel take them if it can."""
    return (
        (1, 0)
        if not _repeats(operator, call, constants, 0) and _repeats(operator, call, constants, 1)
        else (0, 1)
    )


def _repeats(operator: Operator, call: Call, constants: Constants, whole: int) -> bool:
    """Whether the faster kernel applies, with operand `whole` as its first."""
    if (
        KINDS[operator.name] not in GENERAL_KINDS
        or call.output.dtype == np.int16
        or constants[whole] is not None
    ):
        return False
    shape, row = tuple(call.inputs[whole].shape), tuple(call.inputs[1 - whole].shape)
    ends = (shape[start:] for start in range(len(shape) + 1))
    return any(row == (1,) * (len(row) - len(end)) + end for end in ends)


def _pair_step(
    call: Call, kind: Kind, images: tuple[Image, Image], constants: Constants, order: Sequence[int] = (0, 1)
) -> Step:
    first, second = (call.inputs[index] for index in order)
    step = dataclasses.replace(
        plain_step(call, kind, *images),
        input_zero=first.zero_point,
        second_zero=second.zero_point,
        second_size=math.prod(second.shape) * second.dtype.itemsize,
        second_width=second.dtype.itemsize,
    )
    of_first, of_second = (constants[index] for index in order)
    if of_first is not None:
        return dataclasses.replace(step, weights=of_first, constant_input=True)
    return step if of_second is None else dataclasses.replace(step, weights=of_second, constant_second=True)


def plan_elementwise(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    order = reading_order(operator, call, constants)
    first, second = (call.inputs[index] for index in order)
    if not first.dtype == second.dtype == call.output.dtype:
        return None
    # LiteRT has another kernel for int16 scales that are powers of two.
    if call.arithmetic == "litert" and first.dtype == np.int16 and call.attrs.get("pot_scale_int16"):
        return None
    view = views.of_broadcast(first.shape, second.shape)
    if view is None or view.size > LARGEST_TENSOR:
        return None
    kind = KINDS[operator.name]
    chosen = kind if _repeats(operator, call, constants, order[0]) else GENERAL_KINDS.get(kind, kind)
    images = ((math.prod(first.shape), 1, 1), (view.size, 1, 1))

    def step() -> Step:
        plain = dataclasses.replace(_pair_step(call, chosen, images, constants, order), view=view)
        if kind in (Kind.MAXIMUM, Kind.MINIMUM):
            return dataclasses.replace(plain, input_zero=0, second_zero=0, output_zero=0)
        if kind is Kind.MULTIPLY:
            return plain.rescaled(*product_multiplier(call))
        if kind is Kind.ADD:
            *terms, to_output = add_multipliers(call, spare_bits=15 if first.dtype == np.int16 else 20)
        else:
            *terms, to_output = squared_difference_multipliers(call)
        if subtracts(operator):
            multiplier, shift = terms[1]
            terms[1] = (-multiplier, shift)
        addends = (*terms[order[0]], *terms[order[1]])
        return dataclasses.replace(plain, addend_rescaling=addends).rescaled(*to_output)

    return step


def plan_matmul(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    first, second = call.inputs[:2]
    types = [spec.dtype.name for spec in (first, second, call.output)]
    if types not in (["int8"] * 3, ["int16"] * 3, ["int16", "int8", "int16"]):
        return None
    if min(len(first.shape), len(second.shape)) < 2:
        return None
    rows, depth = first.shape[:-3:-1] if call["adj_x"] else first.shape[-2:]
    columns = second.shape[-2 if call["adj_y"] else -1]
    stack = views.of_broadcast(first.shape[:-2], second.shape[:-2], (rows * depth, depth * columns))
    if stack is None or stack.size * rows * columns > LARGEST_TENSOR or depth > DEEPEST_SUM:
        return None
    images = ((math.prod(first.shape[:-2]), rows, depth), (stack.size * rows, 1, columns))
    return lambda: dataclasses.replace(
        _pair_step(call, Kind.MATMUL, images, constants).rescaled(*product_multiplier(call)),
        view=stack,
        wide_sums=first.dtype == np.int16,
        transposed=(bool(call["adj_x"]), bool(call["adj_y"])),
    )
