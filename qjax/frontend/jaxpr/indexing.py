"""Gathers, scatters and dynamic slices as terms.

Where the indices are constant, the operation is run on the positions of the elements, and the outcome is
matched. That is independent of how the indexing was written.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.extend import core

from .arithmetic import apply
from .moves import along, concat, expand, remake, reshape, reverse, section, transpose
from .terms import INDEX, LAYOUTS, Term, literal, make, ordered, replaced, type_of
from .windows import resize

_MOST_RUNS = 8
"""Constant indices in more runs than this are gathered, not sliced and joined."""


def take(x: Term, indices: np.ndarray, axis: int) -> Term:
    """Constant indices along one axis, by operators that an NPU has where possible."""
    size, count = x.shape[axis], len(indices)
    steps = set(np.diff(indices).tolist()) or {1}
    if len(steps) == 1 and (step := min(steps)):
        piece = along(x, axis, int(indices.min()), int(indices.max()) + 1, abs(step))
        return reverse(piece, [axis] if step < 0 else [])
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, count, *after)
    if count % size == 0 and np.array_equal(indices, np.arange(count) // (count // size)):
        repeated = expand(reshape(x, (*before, size, 1, *after)), (*before, size, count // size, *after))
        return reshape(repeated, shape)
    groups = size // indices[1] if count == size and indices[1] > 0 and size % indices[1] == 0 else 1
    if np.array_equal(indices, np.arange(size).reshape(groups, -1).T.ravel()):
        order = [*range(axis), axis + 1, axis, *range(axis + 2, x.ndim + 1)]
        return reshape(transpose(reshape(x, (*before, groups, size // groups, *after)), order), shape)
    if x.ndim > 2 and x.dtype.kind == "f":
        for offset in (0.5, 0.0):
            if np.array_equal(indices, ((np.arange(count) + offset) * size / count).astype(int)):
                return resize(x, axis, count, ("nearest", False, offset > 0))
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    if len(runs) <= _MOST_RUNS:
        return concat([take(x, run, axis) for run in runs], axis)
    return make("take", [x, literal(indices, INDEX)], shape, axis=axis)


def _rearranged(x: Term, positions: np.ndarray) -> Term:
    """The elements of `x` at flat `positions`, taken axis by axis if the axes are independent."""
    coordinates = np.unravel_index(positions, x.shape)
    varying = [[a for a in range(positions.ndim) if np.diff(c, axis=a).any()] for c in coordinates]
    order = list(itertools.chain(*varying))
    if len(order) != len(set(order)):
        return take(reshape(x, (x.size,)), positions.ravel(), 0)
    for axis, (coordinate, axes) in enumerate(zip(coordinates, varying, strict=True)):
        line = coordinate[tuple(slice(None) if a in axes else 0 for a in range(positions.ndim))]
        x = take(x, np.ravel(line), axis)
    rest = [axis for axis in range(positions.ndim) if axis not in order]
    x = reshape(x, [positions.shape[axis] for axis in order] + [1] * len(rest))
    return expand(transpose(x, np.argsort(order + rest).tolist()), positions.shape)


def _positions(x: Term) -> np.ndarray:
    return np.arange(x.size, dtype=INDEX).reshape(x.shape)


def _unwrapped(indices: Term) -> Term:
    """Without NumPy's counting of negative indices from the end, unless a subtraction may need it."""
    if indices.op in LAYOUTS:
        return remake(indices, [_unwrapped(indices.args[0])])
    if indices.op == "select":
        test, _, plain = indices.args
        if test.op == "lt" and test.args[0] is plain and test.args[1].number == 0:
            arithmetic = ordered([plain], lambda term: term.live and term.dtype.kind in "iu")
            return indices if any(map(_subtracts, arithmetic)) else plain
    return indices


def _subtracts(term: Term) -> bool:
    return term.op in ("sub", "neg") or any(arg.fixed and (arg.value < 0).any() for arg in term.args)


def _look_up(x: Term, indices: Term, axis: int) -> Term:
    flat = reshape(_unwrapped(indices), (indices.size,))
    return make("take", [x, flat], replaced(x.shape, axis, indices.size), axis=axis)


def gather(equation: core.JaxprEqn, x: Term, indices: Term) -> Term | None:
    params = equation.params
    if indices.fixed and x.live:
        filling = {**params, "fill_value": -1} if params["fill_value"] is not None else params
        positions = np.asarray(equation.primitive.bind(_positions(x), indices.value, **filling))
        return _rearranged(x, positions) if positions.size and positions.min() >= 0 else None
    if not indices.live:
        return None
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    columns = [(c, axis) for c, axis in enumerate(numbers.start_index_map) if sizes[axis] != x.shape[axis]]
    if any(x.shape[axis] != 1 for axis in numbers.operand_batching_dims):
        return None
    if len(columns) != 1 or sizes[columns[0][1]] != 1:
        # `vmap` makes a gather of a dynamic slice.
        starts = _starts(x, indices, numbers.start_index_map, params["mode"])
        return None if starts is None else _read_box(x, starts, sizes)
    column, axis = columns[0]
    x = section(x, [range(x.shape[a] if a == axis else size) for a, size in enumerate(sizes)])
    rows = _look_up(x, along(indices, indices.ndim - 1, column, column + 1), axis)
    rows = transpose(rows, [axis, *(a for a in range(x.ndim) if a != axis)])
    shape = type_of(equation.outvars[0]).shape
    order = [a for a in range(len(shape)) if a not in numbers.offset_dims] + list(numbers.offset_dims)
    return transpose(reshape(rows, [shape[a] for a in order]), np.argsort(order).tolist())


def _box(x: Term, starts: Sequence[Term], sizes: Sequence[int]) -> list[range]:
    """Like XLA, move a box that sticks out back inside. A live start gives the whole axis."""
    box = []
    for start, size, whole in zip(starts, sizes, x.shape, strict=True):
        first = min(max(int(start.number or 0), 0), whole - size)
        box.append(range(whole) if start.live else range(first, first + size))
    return box


def _moving_axes(x: Term, starts: Sequence[Term], sizes: Sequence[int]) -> list[int] | None:
    """Those along which a box moves. None unless it is one element thick there, and moves with the input."""
    axes = [axis for axis, start in enumerate(starts) if not start.fixed and sizes[axis] != x.shape[axis]]
    return axes if all(sizes[axis] == 1 and starts[axis].live for axis in axes) else None


def _starts(x: Term, indices: Term, axes: Sequence[int], mode: lax.GatherScatterMode) -> list[Term] | None:
    """Where a gather or a scatter starts on each axis, if it has one box and keeps that inside."""
    if indices.size != len(axes) or mode == lax.GatherScatterMode.FILL_OR_DROP:
        return None
    given = {axis: along(indices, indices.ndim - 1, column, column + 1) for column, axis in enumerate(axes)}
    return [reshape(given[axis], ()) if axis in given else literal(0, INDEX) for axis in range(x.ndim)]


def _live_starts(x: Term, starts: Sequence[Term], sizes: Sequence[int]) -> dict[int, Term] | None:
    """By axis, the starts of a box that follow the input, kept inside. None if one follows a parameter."""
    moving = [axis for axis, start in enumerate(starts) if not start.fixed and sizes[axis] != x.shape[axis]]
    if not all(starts[axis].live for axis in moving):
        return None
    return {axis: _clipped(starts[axis], x.shape[axis] - sizes[axis]) for axis in moving}


def _clipped(indices: Term, last: int) -> Term:
    return apply("min", apply("max", indices, 0), last)


def _read_box(x: Term, starts: Sequence[Term], sizes: Sequence[int]) -> Term | None:
    if (moving := _live_starts(x, starts, sizes)) is None:
        return None
    x = section(x, _box(x, starts, sizes))
    for axis, start in moving.items():
        x = _look_up(x, apply("add", start, literal(np.arange(sizes[axis]), INDEX)), axis)
    return x


def _write_box(x: Term, update: Term, starts: Sequence[Term]) -> Term | None:
    """Each place picks its own value, or the step of `update` that lands on it."""
    if (moving := _live_starts(x, starts, update.shape)) is None:
        return None
    box, inside = _box(x, starts, update.shape), literal(True)
    for axis, start in moving.items():
        steps, last = apply("sub", literal(_places(x, axis)), start), update.shape[axis] - 1
        nearest = _clipped(steps, last) if last else literal(0, INDEX)
        inside = apply("and", inside, apply("eq", steps, nearest))
        update = _look_up(update, nearest, axis) if last else update
    return _overwritten(x, apply("select", inside, update, section(x, box)), box)


def dynamic_slice(equation: core.JaxprEqn, x: Term, *starts: Term) -> Term | None:
    sizes = equation.params["slice_sizes"]
    if (moving := _moving_axes(x, starts, sizes)) is None:
        return _read_box(x, starts, sizes)
    x = section(x, _box(x, starts, sizes))
    for axis in moving:
        x = _look_up(x, starts[axis], axis)
    return x


def _overwritten(x: Term, update: Term, box: Sequence[range]) -> Term:
    for axis, part in enumerate(box):
        around = section(x, [*(range(size) for size in x.shape[: axis + 1]), *box[axis + 1 :]])
        before, after = along(around, axis, 0, part.start), along(around, axis, part.stop, x.shape[axis])
        update = concat([before, update, after], axis)
    return update


def dynamic_update_slice(equation: core.JaxprEqn, x: Term, update: Term, *starts: Term) -> Term | None:
    if (moving := _moving_axes(x, starts, update.shape)) is None:
        return _write_box(x, update, starts)
    box = _box(x, starts, update.shape)
    for axis in moving:
        update = apply("select", _is_at(starts[axis], x, axis), update, section(x, box))
    return _overwritten(x, update, box)


def _places(x: Term, axis: int) -> np.ndarray:
    return np.arange(x.shape[axis], dtype=INDEX).reshape(replaced((1,) * x.ndim, axis, -1))


def _is_at(start: Term, x: Term, axis: int) -> Term:
    """A mask along an axis of `x`. Like XLA, it takes a start beyond the end for the last place."""
    places, start = _places(x, axis), _unwrapped(start)
    first = np.where(places == 0, np.iinfo(INDEX).min, places)
    last = np.where(places == places.max(), np.iinfo(INDEX).max, places)
    return apply("and", apply("ge", start, literal(first, INDEX)), apply("le", start, literal(last, INDEX)))


def _set_at(numbers: lax.ScatterDimensionNumbers, x: Term, indices: Term, updates: Term) -> Term | None:
    """One write at computed indices, as to a ring buffer. One that lies outside is dropped."""
    axes = numbers.scatter_dims_to_operand_dims
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if indices.shape != (len(axes),) or updates.size != math.prod(shape):
        return None
    here = [
        apply("eq", _unwrapped(along(indices, 0, column, column + 1)), literal(_places(x, axis)))
        for column, axis in enumerate(axes)
    ]
    mask = functools.reduce(functools.partial(apply, "and"), here)
    return apply("select", mask, reshape(updates, shape), x)


def scatter(equation: core.JaxprEqn, x: Term, indices: Term, updates: Term) -> Term | None:
    numbers, mode = equation.params["dimension_numbers"], equation.params["mode"]
    combine = equation.primitive.name.partition("-")[2]
    if indices.live and not combine and mode == lax.GatherScatterMode.FILL_OR_DROP:
        return _set_at(numbers, x, indices, updates)
    if indices.live and not combine:
        # `vmap` makes a scatter of a dynamic update.
        starts = _starts(x, indices, numbers.scatter_dims_to_operand_dims, mode)
        thin = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
        sizes = iter(updates.shape[axis] for axis in numbers.update_window_dims)
        shape = [1 if axis in thin else next(sizes) for axis in range(x.ndim)]
        return None if starts is None else _write_box(x, reshape(updates, shape), starts)
    if not indices.fixed or not (x.live or updates.live):
        return None
    untouched = np.full(x.shape, -1, INDEX)
    origins = np.asarray(lax.scatter(untouched, indices.value, _positions(updates), numbers, mode=mode))
    written = origins >= 0
    if written.sum() != updates.size:
        return None
    lines = [np.unique(coordinate) for coordinate in np.nonzero(written)]
    box = [range(line[0], line[-1] + 1) for line in lines]
    if math.prod(map(len, box)) == updates.size:
        update = reshape(_rearranged(updates, origins[np.ix_(*lines)]), [len(part) for part in box])
        return _overwritten(x, apply(combine, section(x, box), update) if combine else update, box)
    update = reshape(_rearranged(updates, np.maximum(origins, 0)), x.shape)
    return apply("select", literal(written), apply(combine, x, update) if combine else update, x)
