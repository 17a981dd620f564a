"""Convolutions, pools and resizes as terms.

A `conv` or `transpose_conv` term is two-dimensional, with NHWC data and OHWI weights. A pool slides along
at most two axes of any array.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jax.extend import core

from .arithmetic import apply
from .moves import along, concat, move_axis, pad, reshape, reverse, spread, transpose
from .terms import REAL, Term, literal, long_axes, make, moves_units, replaced, type_of

Sizes = Sequence[int]
Widths = Sequence[tuple[int, int]]
ZERO = literal(np.float32(0))
HUGE = 1e4
"""A fill value or a mask that is this far below zero stands for minus infinity."""


def same_padding(sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> Widths:
    totals = (
        max((-(-size // stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def _padded(x: Term, fill: Term, edges: Widths, spans: Sizes, strides: Sizes) -> tuple[Term, str]:
    """`x` with the padding that TFLite's SAME cannot express, and the name of the rest."""
    widths = np.array(edges).reshape(-1, 2)
    if x.op == "pad" and (inner := x.args[1].number) is not None and (widths >= 0).all():
        sliding = all(span > 1 or pair == (0, 0) for span, pair in zip(spans, x["widths"], strict=True))
        if sliding and (inner == fill.number or (inner <= -HUGE and fill.number == -np.inf)):
            x, widths = x.args[0], widths + x["widths"]
    # Padding at the end matters only up to the end of the last window.
    steps = (np.add(x.shape, widths.sum(1)) - spans) // strides
    overhang = steps * strides + spans - np.add(x.shape, widths[:, 0])
    widths[:, 1] = np.where(widths[:, 1] < 0, widths[:, 1], np.maximum(overhang, 0))
    if widths.any() and np.array_equal(widths, same_padding(x.shape, spans, strides)):
        return x, "SAME"
    return pad(x, fill, widths.tolist()), "VALID"


def convolution(equation: core.JaxprEqn, x: Term, weights: Term) -> Term | None:
    params = equation.params
    if not x.live or weights.live or params["batch_group_count"] != 1 or x.dtype != REAL:
        return None
    data, kernel, result = params["dimension_numbers"]
    x = transpose(x, (data[0], *data[2:], data[1]))
    weights = transpose(weights, (kernel[0], *kernel[2:], kernel[1]))
    order = (result[0], *result[2:], result[1])
    shape = [type_of(equation.outvars[0]).shape[axis] for axis in order]
    geometry = [params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]
    groups = params["feature_group_count"]
    while x.ndim > 4:
        x, weights = _first_axis_as_channels(x, weights, groups, *(values[0] for values in geometry))
        geometry = [values[1:] for values in geometry]
    missing = 4 - x.ndim
    x, weights = (reshape(a, (a.shape[0], *(1,) * missing, *a.shape[1:])) for a in (x, weights))
    stride, widths, spacing, dilation = geometry
    stride, spacing, dilation = ((1,) * missing + tuple(map(int, xs)) for xs in (stride, spacing, dilation))
    widths = [(0, 0)] * missing + list(widths)
    if spacing != (1, 1):
        y = _transposed(x, _ungrouped(weights, groups), widths, spacing, dilation)
        y = along(along(y, 1, 0, y.shape[1], stride[0]), 2, 0, y.shape[2], stride[1])
    else:
        spans = [(size - 1) * step + 1 for size, step in zip(weights.shape[1:3], dilation, strict=True)]
        x, padding = _padded(x, ZERO, [(0, 0), *widths, (0, 0)], (1, *spans, 1), (1, *stride, 1))
        sizes = (x.shape[0], *(1,) * missing, *shape[1:][-3:])
        y = make("conv", [x, weights], sizes, stride=stride, dilation=dilation, padding=padding)
    return transpose(reshape(y, shape), np.argsort(order).tolist())


def _first_axis_as_channels(
    x: Term, weights: Term, groups: int, stride: int, widths: tuple[int, int], spacing: int, dilation: int
) -> tuple[Term, Term]:
    """One spatial axis fewer: its positions join the batch, and the kernel's offsets along it join the channels."""
    x = pad(spread(x, ZERO, 1, spacing), ZERO, replaced([(0, 0)] * x.ndim, 1, widths))
    size, length = weights.shape[1], x.shape[1] - (weights.shape[1] - 1) * dilation
    pieces = [along(x, 1, at * dilation, at * dilation + length, stride) for at in range(size)]
    batch, sides = x.shape[0] * pieces[0].shape[1], x.shape[2:-1]
    pieces = [reshape(piece, (batch, *sides, groups, x.shape[-1] // groups)) for piece in pieces]
    stacked = reshape(concat(pieces, x.ndim - 1), (batch, *sides, size * x.shape[-1]))
    outputs, _, *kernel, inputs = weights.shape
    return stacked, reshape(move_axis(weights, 1, -2), (outputs, *kernel, size * inputs))


def _ungrouped(weights: Term, groups: int) -> Term:
    """Grouped weights as a dense kernel with zeros between the groups."""
    outputs, inputs = weights.shape[0] // groups, weights.shape[3]
    blocks = []
    for group in range(groups):
        block = along(weights, 0, group * outputs, (group + 1) * outputs)
        around = group * inputs, (groups - 1 - group) * inputs
        blocks.append(pad(block, ZERO, [(0, 0), (0, 0), (0, 0), around]))
    return concat(blocks, 0)


def _transposed(x: Term, weights: Term, widths: Widths, stride: Sizes, dilation: Sizes) -> Term:
    """Zeros around the kernel turn any padding into SAME, or into VALID and a crop."""
    for axis in (1, 2):
        weights = spread(weights, ZERO, axis, dilation[axis - 1])
    weights = reverse(weights, (1, 2))
    kernel, sizes = np.array(weights.shape[1:3]), np.array(x.shape[1:3])
    crops = kernel[:, None] - 1 - np.array(widths)
    same = bool((kernel - crops.sum(1) == stride).all())
    kept = np.maximum(crops, 0)
    if same:
        before = np.maximum(kept[:, 0], kept[:, 1] - 1)
        kept = np.stack([before, np.maximum(kept[:, 1], before)], 1)
    else:
        kept[:, 1] += np.maximum(stride - kernel - (kept - crops).sum(1), 0)
    weights = pad(weights, ZERO, [(0, 0), *(kept - crops).tolist(), (0, 0)])
    sizes = sizes * stride if same else (sizes - 1) * stride + weights.shape[1:3]
    shape, padding = (x.shape[0], *sizes, weights.shape[0]), "SAME" if same else "VALID"
    y = make("transpose_conv", [x, weights], shape, stride=tuple(map(int, stride)), padding=padding)
    return y if same else pad(y, ZERO, [(0, 0), *(-kept).tolist(), (0, 0)])


def pool(equation: core.JaxprEqn, x: Term, start: Term | None = None) -> Term | None:
    params, kind = equation.params, equation.primitive.name.rpartition("_")[2]
    if start is not None:
        steps = [step.primitive.name for step in params["jaxpr"].eqns]
        kind = {"add": "sum", "max": "max", "min": "min"}.get(steps[0], "") if len(steps) == 1 else ""
        if start.number is None or not kind or (kind == "sum" and start.number):
            return None
    if not x.live or x.dtype != REAL or set(params["base_dilation"]) != {1}:
        return None
    geometry = [params[key] for key in ("window_dimensions", "window_strides", "padding", "window_dilation")]
    negated = (lambda x: apply("neg", x)) if kind == "min" else (lambda x: x)
    y = negated(_pooled("sum" if kind == "sum" else "max", negated(x), *geometry))
    return y if start is None or kind == "sum" else apply(kind, y, start)


def _pooled(kind: str, x: Term, window: Sizes, stride: Sizes, widths: Widths, dilation: Sizes) -> Term:
    fill = ZERO if kind == "sum" else literal(np.float32(-np.inf))
    axes = [a for a in range(x.ndim) if (window[a], stride[a], *widths[a]) != (1, 1, 0, 0)]
    for axis in [axis for axis in axes if dilation[axis] > 1]:
        x = pad(x, fill, replaced([(0, 0)] * x.ndim, axis, widths[axis]))
        length = x.shape[axis] - (window[axis] - 1) * dilation[axis]
        starts = range(0, window[axis] * dilation[axis], dilation[axis])
        shifted = [along(x, axis, start, start + length, stride[axis]) for start in starts]
        x = functools.reduce(functools.partial(apply, "add" if kind == "sum" else "max"), shifted)
        axes.remove(axis)
    while axes:
        pair, axes = tuple(axes[-2:]), axes[:-2]
        sides = tuple(window[axis] if axis in pair else 1 for axis in range(x.ndim))
        steps = tuple(stride[axis] if axis in pair else 1 for axis in range(x.ndim))
        edges = [widths[axis] if axis in pair else (0, 0) for axis in range(x.ndim)]
        shape = ((np.add(x.shape, np.sum(edges, 1)) - sides) // steps + 1).tolist()
        x, padding = _padded(x, fill, edges, sides, steps)
        x = make(f"window_{kind}", [x], shape, axes=pair, window=sides, stride=steps, padding=padding)
    return x


def averaged(total: Term, scale: Term) -> tuple[Term, Term]:
    """A `window_sum` times `scale`, as a `window_mean` and what is left of the scale.

    TFLite's average leaves the padding out, so the divisor decides whether the padding must be explicit.
    """
    x, window, stride = total.args[0], total["window"], total["stride"]
    if total["padding"] == "SAME":
        widths, counts = same_padding(x.shape, window, stride), np.ones((1,) * x.ndim)
        for axis in total["axes"]:
            starts = np.arange(total.shape[axis]) * stride[axis] - widths[axis][0]
            inside = np.minimum(starts + window[axis], x.shape[axis]) - np.maximum(starts, 0)
            counts = counts * inside.reshape(replaced((1,) * x.ndim, axis, -1))
        if scale.fixed and np.allclose(left := counts * scale.value, left.flat[0], rtol=1e-6, atol=0):
            return make("window_mean", [x], total.shape, **total.params), literal(left.flat[0])
        x = pad(x, ZERO, widths)
    mean = make("window_mean", [x], total.shape, **{**total.params, "padding": "VALID"})
    return mean, apply("mul", scale, math.prod(window))


def resize(x: Term, axis: int, size: int, method: tuple[str, bool, bool]) -> Term:
    """`method` is the kind of interpolation, whether corners align, and whether pixels are centred."""
    shape = replaced(x.shape, axis, size)
    if x.op == "transpose":
        return transpose(resize(x.args[0], x["order"][axis], size, method), x["order"])
    if moves_units(x) and x.shape[axis] > 1:
        inner = long_axes(x.args[0].shape)[long_axes(x.shape).index(axis)]
        return reshape(resize(x.args[0], inner, size, method), shape)
    if x.op == "resize" and x["method"] == method and len(x["axes"]) == 1 and x["axes"] != (axis,):
        return make("resize", x.args, shape, axes=tuple(sorted((axis, *x["axes"]))), method=method)
    return make("resize", [x], shape, axes=(axis,), method=method)


def interpolation(a: Term, b: Term, contracted: Sequence[Sizes], batch: Sequence[Sizes]) -> Term | None:
    """The product of `a` and `b` as a resize, if one of them is a matrix of linear interpolation."""
    side = int(a.live)
    matrix, x = (b, a) if side else (a, b)
    if not (matrix.fixed and matrix.ndim == 2 and x.live and x.ndim > 2):
        return None
    if batch[0] or len(contracted[0]) != 1:
        return None
    weights = matrix.value.T if contracted[side][0] else matrix.value
    old, new = weights.shape
    if min(old, new) < 2 or np.count_nonzero(weights) > 3 * new:
        return None
    steps, axis = np.arange(new), contracted[1 - side][0]
    centres = {
        (False, True): (steps + 0.5) * old / new - 0.5,
        (True, False): steps * (old - 1) / (new - 1),
        (False, False): steps * old / new,
    }
    for options, at in centres.items():
        expected = np.maximum(1 - np.abs(np.clip(at, 0, old - 1) - np.arange(old)[:, None]), 0)
        if np.allclose(weights, expected, atol=1e-4):
            return move_axis(resize(x, axis, new, ("bilinear", *options)), axis, -side)
    return None
