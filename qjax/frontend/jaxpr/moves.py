"""The constructors of terms that only move values."""

from collections.abc import Iterable, Sequence

import numpy as np

from .terms import LAYOUTS, Term, carried, literal, long_axes, make, moves_units, replaced, squeezed

_SHORT = 4


def remake(term: Term, args: Sequence[Term]) -> Term:
    """`term` over other operands of the same shapes."""
    if all(new is old for new, old in zip(args, term.args, strict=True)):
        return term
    if term.op == "reshape":
        return reshape(args[0], term.shape)
    return make(term.op, args, term.shape, term.dtype, **term.params)


def reshape(x: Term, shape: Sequence[int]) -> Term:
    shape = tuple(int(size) for size in shape)
    if x.op == "reshape":
        x = x.args[0]
    if x.shape == shape:
        return x
    if x.op == "expand" and x.args[0].size == 1:
        return expand(reshape(x.args[0], (1,) * len(shape)), shape)
    if x.op in ("expand", "pad") and squeezed(shape) == squeezed(x.shape):
        inner = reshape(x.args[0], carried(x.args[0].shape, x.shape, shape, 1))
        if x.op == "expand":
            return expand(inner, shape)
        return pad(inner, x.args[1], carried(x["widths"], x.shape, shape, (0, 0)))
    return make("reshape", [x], shape, shape=shape)


def transpose(x: Term, order: Sequence[int]) -> Term:
    order = tuple(int(axis) for axis in order)
    if x.op == "transpose":
        x, order = x.args[0], tuple(x["order"][axis] for axis in order)
    shape = tuple(x.shape[axis] for axis in order)
    if [axis for axis in order if x.shape[axis] != 1] == long_axes(x.shape):
        return reshape(x, shape)
    if x.op == "expand":
        return expand(transpose(x.args[0], order), shape)
    if x.op == "pad":
        return pad(transpose(x.args[0], order), x.args[1], [x["widths"][axis] for axis in order])
    return make("transpose", [x], shape, order=order)


def move_axis(x: Term, source: int, destination: int) -> Term:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return transpose(x, order)


def expand(x: Term, shape: Sequence[int]) -> Term:
    """Repeat axes of size 1."""
    shape = tuple(int(size) for size in shape)
    x = unexpanded(x)
    return x if x.shape == shape else make("expand", [x], shape, shape=shape)


def unexpanded(x: Term) -> Term:
    return x.args[0] if x.op == "expand" else x


def section(x: Term, ranges: Sequence[range]) -> Term:
    """A slice with positive steps. It is moved towards the pieces of a concatenation, as a scan leaves."""
    ranges = tuple(range(r[0], r[-1] + 1, r.step if len(r) > 1 else 1) if r else range(0) for r in ranges)
    shape = tuple(len(r) for r in ranges)
    if shape == x.shape:
        return x
    if 0 in shape:
        return literal(np.zeros(shape, x.dtype))
    inner = x.args[0] if x.args else x
    if x.op == "slice":
        pairs = zip(x["ranges"], ranges, strict=True)
        return section(inner, [outer[r.start : r.stop : r.step] for outer, r in pairs])
    if x.op == "expand":
        kept = [r if size != 1 else range(1) for r, size in zip(ranges, inner.shape, strict=True)]
        return expand(section(inner, kept), shape)
    if x.op == "transpose":
        return transpose(section(inner, [ranges[axis] for axis in np.argsort(x["order"])]), x["order"])
    if moves_units(x):
        return reshape(section(inner, carried(ranges, x.shape, inner.shape, range(1))), shape)
    if x.op == "rev" and all(shape[axis] == 1 for axis in x["axes"]):
        for axis in x["axes"]:
            ranges = replaced(ranges, axis, range(x.shape[axis])[::-1][ranges[axis].start :][:1])
        return section(inner, ranges)
    if x.op == "concat":
        axis, start = x["axis"], 0
        along = ranges[axis]
        for piece in x.args:
            if start <= along.start and along.stop <= start + piece.shape[axis]:
                within = range(along.start - start, along.stop - start, along.step)
                return section(piece, replaced(ranges, axis, within))
            start += piece.shape[axis]
    return make("slice", [x], shape, ranges=ranges)


def along(x: Term, axis: int, start: int, stop: int, step: int = 1) -> Term:
    return section(x, replaced([range(size) for size in x.shape], axis, range(start, stop, step)))


def concat(pieces: Sequence[Term], axis: int) -> Term:
    pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    shape = replaced(pieces[0].shape, axis, sum(piece.shape[axis] for piece in pieces))
    return make("concat", pieces, shape, axis=int(axis))


def reverse(x: Term, axes: Iterable[int]) -> Term:
    """Few NPUs reverse, so a short axis, or the steps of a scan, are joined in the other order."""
    axes = {int(axis) for axis in axes if x.shape[axis] > 1}
    if x.op == "rev":
        x, axes = x.args[0], axes ^ set(x["axes"])
    for axis in sorted(axes) if x.live else ():
        steps = range(x.shape[axis])[::-1]
        if len(steps) <= _SHORT or not any(_is_slice(along(x, axis, step, step + 1)) for step in steps):
            x, axes = concat([along(x, axis, step, step + 1) for step in steps], axis), axes - {axis}
    return make("rev", [x], x.shape, axes=tuple(sorted(axes))) if axes else x


def _is_slice(x: Term) -> bool:
    return _is_slice(x.args[0]) if x.op in LAYOUTS else x.op == "slice"


def pad(x: Term, fill: Term, widths: Sequence[Sequence[int]]) -> Term:
    """`fill` has no axes. A negative width crops."""
    pairs = list(zip(x.shape, widths, strict=True))
    x = section(x, [range(max(-low, 0), size - max(-high, 0)) for size, (low, high) in pairs])
    widths = tuple((max(int(low), 0), max(int(high), 0)) for low, high in widths)
    if not np.any(widths):
        return x
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    return make("pad", [x, fill], shape, widths=widths)


def spread(x: Term, fill: Term, axis: int, step: int) -> Term:
    """Put `step - 1` fills between neighbours."""
    if step == 1:
        return x
    size = x.shape[axis]
    pairs = reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    pairs = pad(pairs, fill, replaced([(0, 0)] * pairs.ndim, axis + 1, (0, step - 1)))
    return along(reshape(pairs, replaced(x.shape, axis, size * step)), axis, 0, (size - 1) * step + 1)
