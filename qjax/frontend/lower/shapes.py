"""Terms that move data, or that work along axes: slices, pads, pools, reductions and softmax."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ...graph import Tensor
from ..jaxpr.terms import INDEX, REAL, Shape, Term, long_axes, replaced, reshape
from .builder import Builder, indices
from .views import Frame, View, frame_order, framed_shape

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


def reshaped(b: Builder, term: Term) -> View:
    view = b.views[term.args[0]]
    return view.reshaped(term.shape) or View.of(b.arranged(view, None, (1, term.size)), term.shape)


def transposed(b: Builder, term: Term) -> View:
    return b.views[term.args[0]].transposed(term["order"])


def expanded(b: Builder, term: Term) -> View:
    return b.views[term.args[0]].expanded(term.shape)


def _result(b: Builder, op: str, operands: Sequence[Any], term: Term, frame: Frame, **attrs: Any) -> View:
    y = b.emit(op, operands, framed_shape(frame, term.shape), **attrs)
    return View.of(y, term.shape, frame_order(frame, term.ndim))


def sliced(b: Builder, term: Term) -> View:
    frame = b.views[term.args[0]].frame()
    x = b.in_frame(term.args[0], frame)
    ranges = [range(1) if axis is None else term["ranges"][axis] for axis in frame]
    strided = [axis for axis, part in enumerate(ranges) if part.step > 1]
    if len(frame) <= 4 and set(strided) <= {len(frame) - 3, len(frame) - 2} - {0}:
        return View.of(_sliced(b, x, ranges), term.shape, frame_order(frame, term.ndim))
    # NPUs take steps along height and width only, so each axis in turn is made the width.
    y, sizes = x, list(x.shape)
    for axis in (axis for axis, part in enumerate(ranges) if len(part) < x.shape[axis]):
        shape = 1, math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
        y = _sliced(b, b.reshaped(y, shape), replaced([range(size) for size in shape], 2, ranges[axis]))
        sizes[axis] = len(ranges[axis])
    return View.of(y, term.shape, frame_order(frame, term.ndim))


def _sliced(b: Builder, x: Tensor, ranges: Sequence[range]) -> Tensor:
    starts, stops, steps = zip(*((r.start, r.stop, r.step) for r in ranges), strict=True)
    shape = [len(part) for part in ranges]
    if max(steps) == 1:
        return b.emit("SLICE", [x, indices(*starts), indices(*shape)], shape)
    return b.emit("STRIDED_SLICE", [x, indices(*starts), indices(*stops), indices(*steps)], shape)


def concatenated(b: Builder, term: Term) -> View:
    axis = term["axis"]
    views = [b.views[piece] for piece in term.args if piece.live]
    main = max(views, key=lambda view: (view.shape[axis] > 1, view.tensor in b.drafts, view.tensor.size))
    frame = main.frame([axis])
    y = b.joined([b.in_frame(piece, frame) for piece in term.args], frame.index(axis))
    return View.of(y, term.shape, frame_order(frame, term.ndim))


def padded(b: Builder, term: Term) -> View:
    x, fill = term.args
    frame = b.views[x].frame(axis for axis, pair in enumerate(term["widths"]) if any(pair))
    if any(user.op == "conv" for user in term.users.values()):
        # An NPU merges the padding into the convolution only if nothing comes between them.
        frame = [0, 1, 2, 3]
    widths = indices(*((0, 0) if axis is None else term["widths"][axis] for axis in frame))
    if fill.number == 0:
        return _result(b, "PAD", [b.in_frame(x, frame), widths], term, frame)
    return _result(b, "PADV2", [b.in_frame(x, frame), widths, reshape(fill, (1,))], term, frame)


def reversed_axes(b: Builder, term: Term) -> View:
    frame = b.views[term.args[0]].frame()
    x = b.in_frame(term.args[0], frame)
    for axis in term["axes"]:
        x = b.emit("REVERSE_V2", [x, indices(frame.index(axis))], x.shape)
    return View.of(x, term.shape, frame_order(frame, term.ndim))


def taken(b: Builder, term: Term) -> View:
    x, positions = term.args
    axis = term["axis"]
    frame: Frame = b.views[x].frame([axis]) if x.live else [axis, *(a for a in range(x.ndim) if a != axis)]
    if math.prod(framed_shape(frame[: frame.index(axis)], x.shape)) > 1:
        operands = [b.in_frame(x, frame), b.in_frame(positions, [0])]
        return _result(b, "GATHER", operands, term, frame, axis=frame.index(axis))
    # Rows of a table are the one thing that NPUs gather.
    order, shape = frame_order(frame, x.ndim), (x.shape[axis], x.size // x.shape[axis])
    table = b.arranged(b.views[x], order, shape) if x.live else reshape(b.in_frame(x, frame), shape)
    operands = [table, b.in_frame(positions, [None, 0])]
    return View.of(b.emit("GATHER", operands, (1, positions.size, shape[1]), x.dtype), term.shape, order)


def _stored_order(view: View) -> list[int]:
    return frame_order(view.frame(), len(view.axes))


def _image(b: Builder, term: Term) -> tuple[Tensor, Shape, list[int], list[int | None]]:
    """The operand as NHWC with the term's axes as H and W; the result's shape and order; and H and W."""
    x, axes = term.args[0], term["axes"]
    order = _stored_order(b.views[x])
    sides = [axis for axis in order if axis in axes]
    others = [axis for axis in order if axis not in axes]
    before = [axis for axis in order[: order.index(sides[0])] if x.shape[axis] > 1]
    if len(sides) == 2 and order[-1] in axes:
        before = []
    after = [axis for axis in others if axis not in before]
    groups = [before, sides[:1], sides[1:], after] if len(sides) == 2 else [[], before, sides, after]
    order = list(itertools.chain(*groups))
    old, new = (
        tuple(math.prod(shape[a] for a in group) for group in groups) for shape in (x.shape, term.shape)
    )
    return b.arranged(b.views[x], order, old), new, order, [None, *sides][-2:]


def pooled(b: Builder, term: Term) -> View:
    x, shape, order, sides = _image(b, term)
    window, stride = (
        tuple(1 if axis is None else int(term[name][axis]) for axis in sides) for name in ("window", "stride")
    )
    op = "MAX_POOL_2D" if term.op == "window_max" else "AVERAGE_POOL_2D"
    y = b.emit(op, [x], shape, window=window, stride=stride, padding=term["padding"])
    return View.of(y, term.shape, order)


def resized(b: Builder, term: Term) -> View:
    x, shape, order, _ = _image(b, term)
    kind, corners, centred = term["method"]
    op = "RESIZE_BILINEAR" if kind == "bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    y = b.emit(op, [x, indices(*shape[1:3])], shape, align_corners=corners, half_pixel_centers=centred)
    return View.of(y, term.shape, order)


def reduced(b: Builder, term: Term) -> View:
    view, op = b.views[term.args[0]], REDUCTIONS[term.op]
    frame = view.frame()
    x = b.in_frame(term.args[0], frame)
    axes = sorted(frame.index(axis) for axis in term["axes"])
    over_image = len(frame) == 4 and set(axes) <= {1, 2}
    if over_image or (len(frame) < 4 and len(axes) == 1 and axes[0] > 0):
        return _result(b, op, [x, indices(*axes)], term, frame, keep_dims=True)
    order = frame_order(frame, term.ndim)
    # Kept and reduced sizes alternate, with neighbouring axes of one kind taken as one.
    parts = [1]
    for axis in long_axes(x.shape):
        if (axis in axes) == bool(len(parts) % 2):
            parts.append(1)
        parts[-1] *= x.shape[axis]
    parts += [1] * (1 - len(parts) % 2)
    if len(parts) == 5 and term.op in _POOLS and x.dtype == REAL and max(parts[1::2]) <= _LARGEST_POOL:
        rows, down, columns, across, channels = parts
        image, window = b.reshaped(x, (1, rows * down, columns * across, channels)), (down, across)
        y = b.emit(_POOLS[term.op], [image], (1, rows, columns, channels), window=window, stride=window)
        return View.of(y, term.shape, order)
    for at in range(1, len(parts), 2):
        before, after = math.prod(parts[:at]), math.prod(parts[at + 1 :])
        shape = (1, before, parts[at], after)[: 3 + (after > 1)]
        x = b.emit(op, [b.reshaped(x, shape), indices(2)], replaced(shape, 2, 1), keep_dims=True)
        parts[at] = 1
    return View.of(x, term.shape, order)


def _as_rows(b: Builder, term: Term) -> tuple[Tensor, list[int]]:
    """The operand with the term's axes as its last one, and the order of all axes."""
    view, axes = b.views[term.args[0]], term["axes"]
    order = sorted(_stored_order(view), key=lambda axis: axis in axes)
    length = math.prod(view.shape[axis] for axis in axes)
    rows = [view.shape[axis] for axis in order if axis not in axes and view.shape[axis] > 1]
    shape = (1, *(rows if len(rows) < 3 else [math.prod(rows[:-1]), rows[-1]]), length)
    return b.arranged(view, order, shape), order


def softmax(b: Builder, term: Term) -> View:
    x, order = _as_rows(b, term)
    return View.of(b.emit(term.op.upper(), [x], x.shape), term.shape, order)


def position_of_extreme(b: Builder, term: Term) -> View:
    x, order = _as_rows(b, term)
    op = "ARG_MAX" if term.op == "argmax" else "ARG_MIN"
    return View.of(b.emit(op, [x, indices(len(x.shape) - 1)], x.shape[:-1], INDEX), term.shape, order)
