"""The steps of transpositions and slices."""

from collections.abc import Sequence

import numpy as np

from ..core.operator import Call, Family, Operator
from ..errors import QjaxError
from ..ops.axes import integers, one_axis
from ..ops.slicing import slice_bounds, strided_slice_index
from . import views
from .steps import Constants, Kind, Plan, Step


def plan_move(operator: Operator, call: Call, constants: Constants) -> Plan | None:
    if call.input.dtype != call.output.dtype or not all(isinstance(x, np.ndarray) for x in constants[1:]):
        return None
    # NumPy works out the strides. Nothing touches these bytes, so they take no memory.
    whole = np.empty(call.input.shape, np.int8)
    try:
        part = _moved(operator, call, whole, [np.asarray(x) for x in constants[1:]])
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
    index: tuple[int | slice | None, ...]
    if operator.name == "SLICE":
        index = tuple(map(slice, *slice_bounds(x.shape, *constants)))
    else:
        index = strided_slice_index(call, x.shape, *constants)
    return x[(*index, ...)]  # The ellipsis keeps a single element a view.
