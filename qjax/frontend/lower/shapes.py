"""Terms that move data, or that work along axes: slices, pads, pools, reductions and softmax."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...graph import Tensor
from ..jaxpr.moves import reshape
from ..jaxpr.terms import INDEX, REAL, Shape, Term, long_axes, replaced
from .drafts import Drafts, Operand, indices
from .views import Frame, View, constant_in_frame, frame_order, framed_shape

REDUCTIONS = {
    "sum": "SUM",
    "mean": "MEAN",
    "reduce_max": "REDUCE_MAX",
    "reduce_min": "REDUCE_MIN",
    "reduce_and": "REDUCE_ALL",
    "reduce_or": "REDUCE_ANY",
}
_POOLS = {"mean": "AVERAGE_POOL_2D", "reduce_max": "MAX_POOL_2D"}
_LARGEST_POOL = 8
"""A reduction over blocks up to this side is a pool, written as a reshape."""


def reshaped(d: Drafts, term: Term) -> View:
    view = d.views[term.args[0]]
    return view.reshaped(term.shape) or View.of(d.arranged(view, None, (1, term.size)), term.shape)


def _result(d: Drafts, op: str, operands: Sequence[Operand], term: Term, frame: Frame, **attrs: Any) -> View:
    y = d.emit(op, operands, framed_shape(frame, term.shape), **attrs)
    return View.of(y, term.shape, frame_order(frame, term.ndim))


def sliced(d: Drafts, term: Term) -> View:
    frame = d.views[term.args[0]].frame()
    x = d.in_frame(term.args[0], frame)
    ranges = [range(1) if axis is None else term["ranges"][axis] for axis in frame]
    strided = [axis for axis, part in enumerate(ranges) if part.step > 1]
    if len(frame) <= 4 and set(strided) <= {len(frame) - 3, len(frame) - 2} - {0}:
        return View.of(_sliced(d, x, ranges), term.shape, frame_order(frame, term.ndim))
    # NPUs take steps along height and width only, so each axis in turn is made the width.
    y, sizes = x, list(x.shape)
    for axis in (axis for axis, part in enumerate(ranges) if len(part) < x.shape[axis]):
        shape = 1, math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
        y = _sliced(d, d.reshaped(y, shape), replaced([range(size) for size in shape], 2, ranges[axis]))
        sizes[axis] = len(ranges[axis])
    return View.of(y, term.shape, frame_order(frame, term.ndim))


def _sliced(d: Drafts, x: Tensor, ranges: Sequence[range]) -> Tensor:
    starts, stops, steps = zip(*((r.start, r.stop, r.step) for r in ranges), strict=True)
    shape = [len(part) for part in ranges]
    if max(steps) == 1:
        return d.emit("SLICE", [x, indices(*starts), indices(*shape)], shape)
    return d.emit("STRIDED_SLICE", [x, indices(*starts), indices(*stops), indices(*steps)], shape)


def concatenated(d: Drafts, term: Term) -> View:
    axis = term["axis"]
    views = [d.views[piece] for piece in term.args if piece.live]
    main = max(views, key=lambda view: (view.shape[axis] > 1, view.tensor in d.by_output, view.tensor.size))
    frame = main.frame([axis])
    y = d.joined([d.operand(piece, frame) for piece in term.args], frame.index(axis))
    return View.of(y, term.shape, frame_order(frame, term.ndim))


def padded(d: Drafts, term: Term) -> View:
    x, fill = term.args
    frame = d.views[x].frame(axis for axis, pair in enumerate(term["widths"]) if any(pair))
    if any(user.op == "conv" for user in term.users.values()):
        # An NPU merges the padding into the convolution only if nothing comes between them.
        frame = [0, 1, 2, 3]
    widths = indices(*((0, 0) if axis is None else term["widths"][axis] for axis in frame))
    if fill.number == 0:
        return _result(d, "PAD", [d.in_frame(x, frame), widths], term, frame)
    return _result(d, "PADV2", [d.in_frame(x, frame), widths, reshape(fill, (1,))], term, frame)


def reversed_axes(d: Drafts, term: Term) -> View:
    frame = d.views[term.args[0]].frame()
    x = d.in_frame(term.args[0], frame)
    for axis in term["axes"]:
        x = d.emit("REVERSE_V2", [x, indices(frame.index(axis))], x.shape)
    return View.of(x, term.shape, frame_order(frame, term.ndim))


def taken(d: Drafts, term: Term) -> View:
    x, positions = term.args
    axis = term["axis"]
    frame: Frame = d.views[x].frame([axis]) if x.live else [axis, *(a for a in range(x.ndim) if a != axis)]
    if math.prod(framed_shape(frame[: frame.index(axis)], x.shape)) > 1:
        operands = [d.operand(x, frame), d.operand(positions, [0])]
        return _result(d, "GATHER", operands, term, frame, axis=frame.index(axis))
    # Rows of a table are the one thing that NPUs gather.
    order, shape = frame_order(frame, x.ndim), (x.shape[axis], x.size // x.shape[axis])
    table = d.arranged(d.views[x], order, shape) if x.live else reshape(constant_in_frame(x, frame), shape)
    operands = [table, d.operand(positions, [None, 0])]
    return View.of(d.emit("GATHER", operands, (1, positions.size, shape[1]), x.dtype), term.shape, order)


def _image(d: Drafts, term: Term) -> tuple[Tensor, Shape, list[int], list[int | None]]:
    """The operand as NHWC with the term's axes as H and W; the result's shape and order; and H and W."""
    x, axes = term.args[0], term["axes"]
    order = d.views[x].stored_order()
    sides = [axis for axis in order if axis in axes]
    others = [axis for axis in order if axis not in axes]
    before = [axis for axis in order[: order.index(sides[0])] if x.shape[axis] > 1]
    if len(sides) == 2 and order[-1] in axes:
        before = []
    after = [axis for axis in others if axis not in before]
    groups = [before, sides[:1], sides[1:], after] if len(sides) == 2 else [[], before, sides, after]
    order = list(itertools.chain(*groups))
    old = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    new = tuple(math.prod(term.shape[axis] for axis in group) for group in groups)
    return d.arranged(d.views[x], order, old), new, order, [None, *sides][-2:]


def pooled(d: Drafts, term: Term) -> View:
    x, shape, order, sides = _image(d, term)
    window = tuple(1 if axis is None else int(term["window"][axis]) for axis in sides)
    stride = tuple(1 if axis is None else int(term["stride"][axis]) for axis in sides)
    op = "MAX_POOL_2D" if term.op == "window_max" else "AVERAGE_POOL_2D"
    y = d.emit(op, [x], shape, window=window, stride=stride, padding=term["padding"])
    return View.of(y, term.shape, order)


def resized(d: Drafts, term: Term) -> View:
    x, shape, order, _ = _image(d, term)
    kind, corners, centred = term["method"]
    op = "RESIZE_BILINEAR" if kind == "bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    y = d.emit(op, [x, indices(*shape[1:3])], shape, align_corners=corners, half_pixel_centers=centred)
    return View.of(y, term.shape, order)


def reduced(d: Drafts, term: Term) -> View:
    view, op = d.views[term.args[0]], REDUCTIONS[term.op]
    frame = view.frame()
    x = d.in_frame(term.args[0], frame)
    axes = sorted(frame.index(axis) for axis in term["axes"])
    over_image = len(frame) == 4 and set(axes) <= {1, 2}
    if over_image or (len(frame) < 4 and len(axes) == 1 and axes[0] > 0):
        return _result(d, op, [x, indices(*axes)], term, frame, keep_dims=True)
    order = frame_order(frame, term.ndim)
    # Kept and reduced sizes alternate, with neighbouring axes of one kind taken as one.
    parts = [1]
    for axis in long_axes(x.shape):
        if (axis in axes) == bool(len(parts) % 2):
            parts.append(1)
        parts[-1] *= x.shape[axis]
    if len(parts) % 2 == 0:
        parts.append(1)
    if len(parts) == 5 and term.op in _POOLS and x.dtype == REAL and max(parts[1::2]) <= _LARGEST_POOL:
        rows, down, columns, across, channels = parts
        image, window = d.reshaped(x, (1, rows * down, columns * across, channels)), (down, across)
        y = d.emit(_POOLS[term.op], [image], (1, rows, columns, channels), window=window, stride=window)
        return View.of(y, term.shape, order)
    for at in range(1, len(parts), 2):
        before, after = math.prod(parts[:at]), math.prod(parts[at + 1 :])
        shape = (1, before, parts[at], after) if after > 1 else (1, before, parts[at])
        x = d.emit(op, [d.reshaped(x, shape), indices(2)], replaced(shape, 2, 1), keep_dims=True)
        parts[at] = 1
    return View.of(x, term.shape, order)


def _as_rows(d: Drafts, term: Term) -> tuple[Tensor, list[int]]:
    """The operand with the term's axes as its last one, and the order of all axes."""
    view, axes = d.views[term.args[0]], term["axes"]
    order = sorted(view.stored_order(), key=lambda axis: axis in axes)
    length = math.prod(view.shape[axis] for axis in axes)
    rows = [view.shape[axis] for axis in order if axis not in axes and view.shape[axis] > 1]
    shape = (1, *(rows if len(rows) < 3 else [math.prod(rows[:-1]), rows[-1]]), length)
    return d.arranged(view, order, shape), order


def softmax(d: Drafts, term: Term) -> View:
    x, order = _as_rows(d, term)
    return View.of(d.emit(term.op.upper(), [x], x.shape), term.shape, order)


def position_of_extreme(d: Drafts, term: Term) -> View:
    x, order = _as_rows(d, term)
    op = "ARG_MAX" if term.op == "argmax" else "ARG_MIN"
    return View.of(d.emit(op, [x, indices(len(x.shape) - 1)], x.shape[:-1], INDEX), term.shape, order)
