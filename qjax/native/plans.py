"""Chooses the step that computes one use of an operator, in a run or alone."""

from collections.abc import Callable

from ..core.operator import Call, Operator
from . import functions, layers, moves, pairs, reductions
from .operators import is_activation, kind_of
from .steps import Constants, Kind, Plan

Planner = Callable[[Operator, Call, Constants], Plan | None]
"""It gives None where the kernels cannot compute the call. The call may be invalid; its data are activations."""

OF_ONE_TENSOR: dict[Kind | None, Planner] = {
    Kind.CONVOLUTION: layers.plan_layer,
    Kind.DEPTHWISE: layers.plan_layer,
    Kind.MAX_POOL: layers.plan_pool,
    Kind.AVERAGE_POOL: layers.plan_pool,
    Kind.MEAN: reductions.plan_sum,
    Kind.SUM: reductions.plan_sum,
    Kind.SOFTMAX: reductions.plan_softmax,
    Kind.TABLE: functions.plan_function,
    Kind.MOVE: moves.plan_move,
}
OF_TWO_TENSORS: dict[Kind | None, Planner] = {
    Kind.ADD: pairs.plan_elementwise,
    Kind.MULTIPLY: pairs.plan_elementwise,
    Kind.SQUARED_DIFFERENCE: pairs.plan_elementwise,
    Kind.MAXIMUM: pairs.plan_elementwise,
    Kind.MINIMUM: pairs.plan_elementwise,
    Kind.MATMUL: pairs.plan_matmul,
}
PLANNERS = OF_ONE_TENSOR | OF_TWO_TENSORS
"""The other kinds are so cheap that they pay only within a run."""


def pays_alone(operator: Operator) -> bool:
    """Whether a call to the kernels can pay for this operator alone."""
    return kind_of(operator) in PLANNERS


def data_operands(operator: Operator) -> int:
    """How many operands, from the first, may change with each sample."""
    return 2 if kind_of(operator) in OF_TWO_TENSORS else 1


def plan(operator: Operator, call: Call, constants: Constants) -> tuple[Plan, tuple[int, ...]] | None:
    """The step, and the positions of the operands that it reads. None if the kernels cannot compute the call."""
    count = data_operands(operator)
    computed = [i for i, spec in enumerate(call.inputs) if spec is not None and constants[i] is None]
    data = call.inputs[:count]
    if not pays_alone(operator) or not computed or computed[-1] >= count or len(data) < count:
        return None
    if not all(map(is_activation, (*data, call.output))):
        return None
    step = PLANNERS[kind_of(operator)](operator, call, constants)
    order = pairs.reading_order(operator, call, constants) if count == 2 else (0,)
    return None if step is None else (step, tuple(index for index in order if index in computed))
