"""Reading the constant operands that hold shapes and axes."""

from collections.abc import Sequence

import numpy as np

from ..core.operator import Spec
from ..errors import QjaxError
from ..typing import Array


def integers(operand: Array | int, what: str, count: int | None = None) -> tuple[int, ...]:
    """The elements of a constant operand, of which there must be `count`."""
    operand = np.asarray(operand)
    if operand.dtype.kind not in "iu" and operand.size:
        raise QjaxError(f"the {what} operand has type {operand.dtype}, and must hold integers")
    if count is not None and operand.size != count:
        raise QjaxError(f"the {what} operand has {operand.size} element(s), and must have {count}")
    return tuple(int(value) for value in operand.ravel())


def one_axis(operand: Array | int, rank: int) -> int:
    """An axis of an array that has `rank` of them, counted from the front."""
    (axis,) = integers(operand, "axis", 1)
    if not -rank <= axis < rank:
        raise QjaxError(f"the axis is {axis}, and there are only {rank}")
    return axis % rank


def sizes(operand: Array, what: str, count: int | None = None) -> tuple[int, ...]:
    """As `integers`, where none may be negative."""
    values = integers(operand, what, count)
    if min(values, default=0) < 0:
        raise QjaxError(f"the {what} operand is {list(values)}, and must not be negative")
    return values


def size_pairs(operand: Array, what: str, count: int) -> list[tuple[int, int]]:
    """The amounts before and after each of `count` axes."""
    values = sizes(operand, what, 2 * count)
    return list(zip(values[::2], values[1::2], strict=True))


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise QjaxError(f"the shapes {', '.join(map(str, shapes))} do not broadcast") from None


def require_nhwc(x: Array | Spec) -> None:
    if len(x.shape) != 4:
        raise QjaxError(f"the input has shape {x.shape}, and must have four axes (NHWC)")
