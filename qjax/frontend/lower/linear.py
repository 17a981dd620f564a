"""Convolutions and matrix products, and the affine steps and clamps that fold into them."""

import math

import numpy as np

from ...core.operator import ACTIVATIONS, Operator
from ..jaxpr.arithmetic import apply, full
from ..jaxpr.moves import reshape, transpose
from ..jaxpr.terms import Term, long_axes, scalar, squeezed
from .drafts import Draft, Drafts, Operand, indices
from .elementwise import broadcasting, unary
from .views import Run, View, merged

_FUSED = {bounds: name for name, bounds in ACTIVATIONS.items()}


def convolution_of(term: Term) -> tuple[str, tuple[int, ...]]:
    """The operator for a `conv` term, and the order in which it takes the axes of the weights."""
    x, weights = term.args
    if weights.shape[3] == 1 and x.shape[3] > 1:
        return "DEPTHWISE_CONV_2D", (3, 1, 2, 0)
    return "CONV_2D", (0, 1, 2, 3)


def conv(d: Drafts, term: Term) -> View:
    x, weights = term.args
    op, order = convolution_of(term)
    data, weights = d.arranged(d.views[x], None, x.shape), transpose(weights, order)
    return View.of(d.emit(op, [data, weights, None], term.shape, layer=weights, **term.params), term.shape)


def transpose_conv(d: Drafts, term: Term) -> View:
    x, weights = term.args
    operands: list[Operand] = [indices(*term.shape), weights, d.arranged(d.views[x], None, x.shape), None]
    return View.of(d.emit("TRANSPOSE_CONV", operands, term.shape, layer=weights, **term.params), term.shape)


def matmul(d: Drafts, term: Term) -> View:
    x, y = term.args
    if term.shape[0] == 1 and not y.live:
        return _dense(d, d.views[x], reshape(transpose(y, (0, 2, 1)), (y.shape[2], y.shape[1])))
    if term.shape[0] == 1 and not x.live:
        return _dense(d, d.views[y].transposed((0, 2, 1)), reshape(x, x.shape[1:])).transposed((0, 2, 1))
    if not x.live:
        return _batched(d, d.views[y].transposed((0, 2, 1)), transpose(x, (0, 2, 1))).transposed((0, 2, 1))
    return _batched(d, d.views[x], y)


def _batched(d: Drafts, x: View, y: Term) -> View:
    adjoint = y.live and any(run.stride == 1 for run in d.views[y].axes[1])
    operands = [d.arranged(x, None, (1, *x.shape)), d.operand(y, [None, 0, *((2, 1) if adjoint else (1, 2))])]
    shape = (*x.shape[:2], y.shape[2])
    return View.of(d.emit("BATCH_MATMUL", operands, (1, *shape), adj_y=adjoint), shape)


def _dense(d: Drafts, view: View, weights: Term) -> View:
    """[1, rows, depth] by [units, depth]. Rows and depth may lie in any order: the weights adapt."""
    units, depth = weights.shape
    _, rows, columns = view.axes
    if view.repeats or any(run.stride >= depth for run in columns) or any(r.stride < depth for r in rows):
        view = View.of(d.arranged(view, None, view.shape), view.shape)
        _, rows, columns = view.axes
    runs = merged(columns)
    order = sorted(range(len(runs)), key=lambda index: -runs[index].stride)
    split = transpose(reshape(weights, (units, *(run.size for run in runs))), (0, *(i + 1 for i in order)))
    weights, x = reshape(split, (units, depth)), view.tensor
    if x.shape[-1:] != (depth,) or x.size == depth or not 2 <= len(x.shape) <= 4:
        x = d.reshaped(x, (1, depth) if x.size == depth else (1, x.size // depth, depth))
    shape, keep = (*x.shape[:-1], units), len(x.shape) > 2
    y = d.emit("FULLY_CONNECTED", [x, weights, None], shape, layer=weights, keep_num_dims=keep)
    rows = tuple(Run(run.size, run.stride // depth * units) for run in rows)
    return View(y, ((), rows, (Run(units, 1),) if units > 1 else ()))


def _open(d: Drafts, view: View) -> Draft | None:
    """The node behind a view, if nothing else reads it and it can take one more step."""
    draft = d.by_output.get(view.tensor) if d.readers[view.tensor] <= 1 else None
    return draft if draft and "activation" not in draft.attrs else None


def _fuses_clamps(operator: Operator) -> bool:
    """Layers, sums and products. A pool or a concatenation could too, but has no range of its own to narrow."""
    is_arithmetic = operator.is_elementwise and operator.combines is not None
    return "activation" in operator.attrs and (operator.bias is not None or is_arithmetic)


def _folded(d: Drafts, view: View, scale: Term, shift: Term) -> bool:
    """Fold an affine step into the weights and the bias of the layer behind a view, if that can be done."""
    draft = _open(d, view)
    if draft is None or draft.operator.weights is None or draft.operator.bias is None:
        return False
    (at, axis), bias_at = draft.operator.weights, draft.operator.bias
    weights, bias = draft.operands[at], draft.operands[bias_at]
    assert isinstance(weights, Term) and isinstance(bias, Term | None)
    factor, offset = (view.along_channels(part, weights.shape[axis]) for part in (scale, shift))
    if factor is None or offset is None:
        return False
    d.overwrite(view.tensor)
    shape = [size if index == axis else 1 for index, size in enumerate(weights.shape)]
    draft.operands[at] = apply("mul", weights, reshape(factor, shape))
    bias = offset if bias is None else apply("add", apply("mul", bias, factor), offset)
    draft.operands[bias_at] = None if bias.number == 0 else bias
    return True


def _per_channel(d: Drafts, view: View, scale: Term, shift: Term) -> View | None:
    """A 1x1 depthwise convolution that changes nothing, for a step to fold into.

    Its scales are per channel and its bias has 32 bits, where MUL and ADD would round both to 8.
    """
    axes = long_axes(np.broadcast_shapes(scale.shape, shift.shape))
    if len(axes) == 1 and view.axes[axes[0]][-1].stride > 1 and len(squeezed(view.shape)) > 2:
        # An image with its channels first is about to be transposed in any case.
        order = sorted(view.stored_order(), key=lambda axis: axis in axes)
        sizes = squeezed(tuple(view.shape[axis] for axis in order))
        view = View.of(d.arranged(view, order, (1, math.prod(sizes[:-2]), *sizes[-2:])), view.shape, order)
    varying = view.runs(axes)
    channels = max(run.size * run.stride for run in varying)
    if view.repeats or channels != math.prod(run.size for run in varying):
        return None
    x = view.tensor
    if len(x.shape) != 4 or x.shape[3] != channels:
        x = d.reshaped(x, (1, 1, x.size // channels, channels))
    ones, layer = full(1, (1, 1, 1, channels)), scale if scale.leaves else shift
    return view.over(d.emit("DEPTHWISE_CONV_2D", [x, ones, None], x.shape, layer=layer, padding="VALID"))


def affine(d: Drafts, term: Term) -> View:
    x, scale, shift = term.args
    view = d.views[x]
    if x.shape == term.shape:
        if _folded(d, view, scale, shift):
            return view
        if scale.size > 1 and (own := _per_channel(d, view, scale, shift)) is not None:
            _folded(d, own, scale, shift)
            return own
        if scale.number != 1 and _folded(d, view, scale, scalar(0, x)):
            scale = scalar(1, x)
    return _multiplied_and_added(d, view, scale, shift)


def _multiplied_and_added(d: Drafts, view: View, scale: Term, shift: Term) -> View:
    for op, constant, neutral in (("MUL", scale, 1), ("ADD", shift, 0)):
        if constant.number != neutral:
            view = broadcasting(d, op, [view, constant])
    return view


def clamp(d: Drafts, term: Term) -> View:
    x, low, high = term.args[0], term["low"], term["high"]
    view, name = d.views[x], _FUSED.get((low, high))
    if name and (draft := _open(d, view)) and _fuses_clamps(draft.operator):
        draft.attrs["activation"] = name
        d.overwrite(view.tensor)
        return view
    if name and low == 0:
        return unary(d, name, view)
    # Other bounds fuse after a change of units, so that no integer is spent on values outside them.
    name, step, origin = _as_fused(low, high)
    if _folded(d, view, scalar(1 / step, x), scalar(-origin / step, x)):
        d.by_output[view.tensor].attrs["activation"] = name
        return _multiplied_and_added(d, view, scalar(step, x), scalar(origin, x))
    for op, bound in (("MAXIMUM", low), ("MINIMUM", high)):
        if np.isfinite(bound):
            view = broadcasting(d, op, [view, scalar(bound, x)])
    return view


def _as_fused(low: float, high: float) -> tuple[str, float, float]:
    """A fused activation, and the step and origin of the units in which it has these bounds."""
    if np.isinf(high - low):
        return ("RELU", 1.0, low) if np.isinf(high) else ("RELU", -1.0, high)
    return ("RELU_N1_TO_1", high, 0.0) if low == -high else ("RELU6", (high - low) / 6, low)
