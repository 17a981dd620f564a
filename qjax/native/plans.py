"""Chooses the step that computes one use of an operator, in a run or alone."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..core.operator import Call, Family, Operator
from ..errors import QjaxError
from ..ops.axes import integers, one_axis
from ..ops.binary import add_multipliers, product_multiplier, squared_difference_multipliers
from ..ops.normalisation import SUM_BITS, exponentials, int16_softmax_multiplier, int16_softmax_tables
from ..ops.slicing import slice_bounds, strided_slice_index
from ..typing import Array
from . import functions16, operators, views
from .operators import is_activation, is_feature_map, plain_step
from .steps import Kind, Step

Constants = Sequence[Array | None]
"""For each operand, its value if all samples share it. None where it changes with the sample, or is absent."""

Plan = Callable[[], Step]
"""Makes the step, which costs more than choosing it and needs the call to be valid."""

PAIRS = (Kind.ADD, Kind.MULTIPLY, Kind.SQUARED_DIFFERENCE, Kind.MAXIMUM, Kind.MINIMUM, Kind.MATMUL)
"""The kinds with two operands of data."""

ONLY_IN_RUNS = (Kind.JOIN, Kind.PAD, Kind.RESIZE)
"""So cheap that they pay only by keeping a run whole."""


def pays_alone(operator: Operator) -> bool:
    """Whether a call to the kernels can pay for this operator alone."""
    return operators.kind_of(operator) not in (None, *ONLY_IN_RUNS)


def data_operands(operator: Operator) -> int:
    """How many operands, from the first, may change with each sample."""
    return 2 if operators.kind_of(operator) in PAIRS else 1


def plan(operator: Operator, call: Call, constants: Constants) -> tuple[Plan, tuple[int, ...]] | None:
    """The step, and the positions of the operands that it reads. None if the kernels cannot compute the call."""
    kind, count = operators.kind_of(operator), data_operands(operator)
    computed = tuple(i for i, spec in enumerate(call.inputs) if spec is not None and constants[i] is None)
    data = call.inputs[:count]
    if not pays_alone(operator) or not computed or computed[-1] >= count or len(data) < count:
        return None
    if not all(map(is_activation, (*data, call.output))):
        return None
    if kind not in PAIRS:
        made = _plan_single(operator, call, constants[1:])
        return None if made is None else (made, computed)
    if len(call.inputs) != 2:
        return None
    whole = _whole_operand(operator, call, computed)
    if whole is not None:
        reads = (whole, 1 - whole)[: len(computed)]
        step = functools.partial(operators.elementwise, operator, call, whole)
        return (lambda: _with_constant(step(), None, constants[1 - whole])), reads
    paired = _plan_matmul(call) if kind is Kind.MATMUL else _plan_broadcast(operator, call)
    return None if paired is None else ((lambda: _with_constant(paired(), *constants)), computed)


def _plan_single(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    if operators.supports(operator, call, *constants) or operators.supports_int16(operator, call, *constants):
        return lambda: operators.describe(operator, call, *constants)
    kind = operators.kind_of(operator)
    if kind is Kind.TABLE:
        return functions16.plan(operator, call)
    if kind is Kind.SOFTMAX:
        return _plan_softmax(call)
    return _plan_move(operator, call, constants) if kind is Kind.MOVE else None


def _with_constant(step: Step, first: Array | None, second: Array | None) -> Step:
    if first is not None:
        return dataclasses.replace(step, weights=first, constant_input=True)
    return step if second is None else dataclasses.replace(step, weights=second, constant_second=True)


def _whole_operand(operator: Operator, call: Call, computed: Sequence[int]) -> int | None:
    """For the faster kernel of 8-bit sums and products: the computed operand along which the other repeats."""
    if operators.kind_of(operator) not in operators.BINARY or call.output.dtype != call.input.dtype:
        return None
    wholes = (i for i in computed if operators.repeats_in(call.inputs[1 - i], call.inputs[i]))
    return next(wholes, None) if is_feature_map(call.output) else None


def _pair_step(call: Call, kind: Kind, view: views.View, shapes: Sequence[Sequence[int]]) -> Step:
    second = call.inputs[1]
    return dataclasses.replace(
        plain_step(call, kind, *shapes),
        view=view,
        second_size=math.prod(second.shape) * second.dtype.itemsize,
        second_width=second.dtype.itemsize,
        second_zero=second.zero_point,
    )


def _plan_broadcast(operator: Operator, call: Call) -> Plan | None:
    first, second = call.inputs
    view = views.of_broadcast(first.shape, second.shape)
    if view is None or view.size > operators.LARGEST_TENSOR:
        return None
    if not first.dtype == second.dtype == call.output.dtype:
        return None
    # LiteRT has another kernel for int16 scales that are powers of two.
    if call.arithmetic == "litert" and first.dtype == np.int16 and call.attrs.get("pot_scale_int16"):
        return None
    kind = operators.KINDS[operator.name]
    kind = {Kind.ADD: Kind.ANY_ADD, Kind.MULTIPLY: Kind.ANY_MULTIPLY}.get(kind, kind)
    shapes = ((math.prod(first.shape), 1, 1), (view.size, 1, 1))

    def step() -> Step:
        plain = _pair_step(call, kind, view, shapes)
        if kind in (Kind.MAXIMUM, Kind.MINIMUM):
            return dataclasses.replace(plain, input_zero=0, second_zero=0, output_zero=0)
        if kind is Kind.ANY_MULTIPLY:
            return plain.rescaled(*product_multiplier(call))
        if kind is Kind.ANY_ADD:
            of_first, (multiplier, shift), of_result = add_multipliers(
                call, 15 if first.dtype == np.int16 else 20
            )
        else:
            of_first, (multiplier, shift), of_result = squared_difference_multipliers(call)
        addends = (*of_first, -multiplier if operators.subtracts(operator) else multiplier, shift)
        return dataclasses.replace(plain, addend_rescaling=addends).rescaled(*of_result)

    return step


def _plan_matmul(call: Call) -> Plan | None:
    first, second = call.inputs
    types = [spec.dtype.name for spec in (first, second, call.output)]
    if types not in (["int8"] * 3, ["int16"] * 3, ["int16", "int8", "int16"]):
        return None
    if min(len(first.shape), len(second.shape)) < 2:
        return None
    rows, depth = first.shape[:-3:-1] if call["adj_x"] else first.shape[-2:]
    columns = second.shape[-2 if call["adj_y"] else -1]
    stack = views.of_broadcast(first.shape[:-2], second.shape[:-2], (rows * depth, depth * columns))
    if (
        stack is None
        or stack.size * rows * columns > operators.LARGEST_TENSOR
        or depth > operators.DEEPEST_SUM
    ):
        return None
    shapes = ((math.prod(first.shape[:-2]), rows, depth), (stack.size * rows, 1, columns))
    return lambda: dataclasses.replace(
        _pair_step(call, Kind.MATMUL, stack, shapes).rescaled(*product_multiplier(call)),
        wide_sums=first.dtype == np.int16,
        transposed=(bool(call["adj_x"]), bool(call["adj_y"])),
    )


def _plan_softmax(call: Call) -> Plan | None:
    of_int16 = call.input.dtype == np.int16
    # The sum of a longer row can overflow.
    if not call.input.shape or call.input.shape[-1] >= 2 ** (16 if of_int16 else SUM_BITS):
        return None
    *rows, depth = call.input.shape
    image = (math.prod(rows), 1, depth)

    def step() -> Step:
        if not of_int16:
            return plain_step(call, Kind.SOFTMAX, image, image, weights=exponentials(call).astype(np.int32))
        tables = np.concatenate(int16_softmax_tables(call.arithmetic))
        return plain_step(call, Kind.SOFTMAX, image, image, weights=tables).rescaled(
            *int16_softmax_multiplier(call)
        )

    return step


def _plan_move(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    if call.input.dtype != call.output.dtype or not all(isinstance(x, np.ndarray) for x in constants):
        return None
    # NumPy works out the strides. Nothing touches these bytes, so they take no memory.
    whole = np.empty(call.input.shape, np.int8)
    try:
        part = _moved(operator, call, whole, [np.asarray(x) for x in constants])
    except (QjaxError, TypeError, ValueError):  # The operator itself says what is wrong with the call.
        return None
    view = views.of_numpy_view(whole, part) if part.size else None
    if view is None:
        return None
    width = call.input.dtype.itemsize
    shapes = (whole.size, 1, 1), (view.size, 1, 1)
    return lambda: Step(Kind.MOVE, *shapes, input_width=width, output_width=width, view=view)


def _moved(operator: Operator, call: Call, x: np.ndarray, constants: Sequence[np.ndarray]) -> np.ndarray:
    if operator.family is not Family.SLICE:
        (permutation,) = constants
        return x.transpose([one_axis(axis, x.ndim) for axis in integers(permutation, "permutation", x.ndim)])
    # The ellipsis keeps a single element a view.
    if len(operator.parameters) == 1:
        return x[(*map(slice, *slice_bounds(x.shape, *constants)), ...)]
    return x[(*strided_slice_index(call, x.shape, *constants), ...)]
