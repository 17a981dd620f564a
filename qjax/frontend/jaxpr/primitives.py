"""JAX's primitives in the vocabulary of terms."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend import core

from . import complex_numbers, indexing, windows
from .arithmetic import apply, matmul, reduce
from .evaluation import ELEMENTWISE
from .moves import along, concat, expand, move_axis, pad, remake, reshape, reverse, section, spread, transpose
from .terms import BOOL, LAYOUTS, REAL, Term, held_as, literal, replaced, type_of

_IDENTITIES = {
    "copy",
    "copy_p",
    "device_put",
    "name",
    "optimization_barrier",
    "reduce_precision",
    "reshard",
    "sharding_constraint",
    "unvmap_any",
}
_REDUCTIONS = {
    "reduce_sum": "sum",
    **{op: op for op in ("reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "argmin")},
}


def translate(equation: core.JaxprEqn, args: list[Term]) -> list[Term] | None:
    """The results of an equation, or None if no terms say what it does."""
    name = equation.primitive.name
    if name in _IDENTITIES or (name == "stop_gradient" and not args[0].leaves):
        return args
    if not all(isinstance(getattr(v.aval, "dtype", None), np.dtype) for v in equation.outvars):
        return None
    if not any(map(complex_numbers.is_complex, (*equation.invars, *equation.outvars))):
        return _translate_real(equation, args)
    is_live = any(arg.live for arg in args)
    return complex_numbers.translate(equation, args, _translate_real) if is_live else None


def _translate_real(equation: core.JaxprEqn, args: list[Term]) -> list[Term] | None:
    name, params = equation.primitive.name, equation.params
    if name in _SEVERAL_RESULTS:
        return _SEVERAL_RESULTS[name](*args, **params)
    if len(equation.outvars) != 1:
        return None
    out = type_of(equation.outvars[0])
    if any(not isinstance(arg.dtype, np.dtype) for arg in args):
        return None
    result: Term | None = None
    if name in _RULES:
        result = _RULES[name](equation, *args)
    elif name in _REDUCTIONS:
        dtype = out.dtype if name.startswith("arg") else None
        result = reduce(_REDUCTIONS[name], args[0], params["axes"], dtype)
    elif name in ELEMENTWISE:
        result = apply(name, *args)
    return None if result is None else [reshape(result, out.shape)]


def _broadcast(equation: core.JaxprEqn, x: Term) -> Term:
    shape, axes = equation.params["shape"], list(equation.params["broadcast_dimensions"])
    sizes = dict(zip(axes, x.shape, strict=True))
    x = transpose(x, np.argsort(axes).tolist())
    return expand(reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(equation: core.JaxprEqn, x: Term) -> Term:
    order = equation.params["dimensions"]
    return x if order is None else transpose(x, order)


def _slice(equation: core.JaxprEqn, x: Term) -> Term:
    params = equation.params
    steps = params["strides"] or (1,) * x.ndim
    return section(x, list(map(range, params["start_indices"], params["limit_indices"], steps)))


def _pad(equation: core.JaxprEqn, x: Term, fill: Term) -> Term | None:
    if fill.live:
        return None
    for axis, (_, _, interior) in enumerate(equation.params["padding_config"]):
        x = spread(x, fill, axis, interior + 1)
    return pad(x, fill, [widths[:2] for widths in equation.params["padding_config"]])


def _iota(equation: core.JaxprEqn) -> Term:
    shape, axis = equation.params["shape"], equation.params["dimension"]
    steps = np.arange(shape[axis]).reshape(replaced((1,) * len(shape), axis, -1))
    return expand(literal(steps, held_as(equation.params["dtype"])), shape)


def _stack(equation: core.JaxprEqn, *pieces: Term) -> Term:
    axis = equation.params["axis"]
    return concat([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in pieces], axis)


def _tile(equation: core.JaxprEqn, x: Term) -> Term:
    ones = [size for length in x.shape for size in (1, length)]
    many = [size for pair in zip(equation.params["reps"], x.shape, strict=True) for size in pair]
    return expand(reshape(x, ones), many)


def _split(x: Term, sizes: Sequence[int], axis: int) -> list[Term]:
    ends = np.cumsum(sizes).tolist()
    return [along(x, axis, end - int(size), end) for size, end in zip(sizes, ends, strict=True)]


def _unstack(x: Term, axis: int) -> list[Term]:
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return [reshape(piece, shape) for piece in _split(x, [1] * x.shape[axis], axis)]


def convert(x: Term, dtype: np.dtype) -> Term:
    dtype = held_as(dtype)
    if x.dtype == dtype or (x.live and x.dtype.kind in "iu" and dtype.kind in "iu"):
        return x
    if dtype == BOOL:
        return apply("ne", x, 0)
    if x.live and dtype == REAL and x.dtype != BOOL:
        # Arithmetic on integers that end up as real numbers is done on real numbers, which have scales.
        if x.op == "convert" and x.args[0].dtype == BOOL:
            return convert(x.args[0], REAL)
        if x.op in ("add", "sub", "mul", "max", "min", "neg", "abs"):
            return apply(x.op, *(convert(arg, REAL) for arg in x.args))
        if x.op in (*LAYOUTS, "slice", "sum", "concat", "pad", "rev"):
            args = [convert(arg, REAL) for arg in x.args]
            return remake(Term(x.op, x.args, x.params, x.shape, REAL), args)
    return apply("convert", x, to=dtype)


def _select(equation: core.JaxprEqn, which: Term, *cases: Term) -> Term:
    if which.dtype == BOOL:
        return apply("select", which, cases[1], cases[0])
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        result = apply("select", apply("eq", which, index), case, result)
    return result


def power(x: Term, exponent: float) -> Term:
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent != int(exponent) or exponent == 0:
        return apply("pow", x, exponent)
    if exponent < 0:
        return apply("div", 1, power(x, -exponent))
    if exponent == 1:
        return x
    half = power(x, exponent // 2)
    return apply("mul", apply("mul", half, half), x if exponent % 2 else 1)


def _pow(equation: core.JaxprEqn, x: Term, exponent: Term) -> Term:
    if x.live and exponent.number is not None:
        return power(x, exponent.number)
    return apply("pow", x, convert(exponent, x.dtype))


def _dot(equation: core.JaxprEqn, a: Term, b: Term) -> Term:
    contracted, batch = equation.params["dimension_numbers"]
    dtype = type_of(equation.outvars[0]).dtype
    a, b = convert(a, dtype), convert(b, dtype)
    if (resized := windows.interpolation(a, b, contracted, batch)) is not None:
        return resized
    operands: list[Term] = []
    for x, summed, shared in zip((a, b), contracted, batch, strict=True):
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *shared)]
        groups = (shared, summed, free) if operands else (shared, free, summed)
        moved = transpose(x, [axis for group in groups for axis in group])
        operands.append(reshape(moved, [math.prod(x.shape[axis] for axis in group) for group in groups]))
    return matmul(*operands)


def _cumsum(equation: core.JaxprEqn, x: Term) -> Term | None:
    """A product with a triangle of ones, which every NPU runs. Indices are summed in doubling steps."""
    if not x.live:
        return None
    axis, backwards = equation.params["axis"], equation.params["reverse"]
    size, moved = x.shape[axis], move_axis(x, axis, -1)
    if x.dtype != REAL:
        for step in (2**bit for bit in range((size - 1).bit_length())):
            widths = replaced([(0, 0)] * x.ndim, axis, (-step, step) if backwards else (step, -step))
            x = apply("add", x, pad(x, literal(0, x.dtype), widths))
        return x
    triangle = (np.tril if backwards else np.triu)(np.ones((1, size, size), REAL))
    sums = matmul(reshape(moved, (1, x.size // size, size)), literal(triangle))
    return move_axis(reshape(sums, moved.shape), -1, axis)


def _remainder(equation: core.JaxprEqn, a: Term, b: Term) -> Term | None:
    return None if a.dtype == REAL else apply("sub", a, apply("mul", apply("div", a, b), b))


def _product(equation: core.JaxprEqn, x: Term) -> Term | None:
    if not x.live:
        return None
    for axis in equation.params["axes"]:
        x = functools.reduce(functools.partial(apply, "mul"), _split(x, [1] * x.shape[axis], axis))
    return x


_SEVERAL_RESULTS: dict[str, Callable[..., list[Term]]] = {"split": _split, "unstack": _unstack}

_RULES: dict[str, Callable[..., Term | None]] = {
    "add_any": lambda equation, a, b: apply("add", a, b),
    "broadcast_in_dim": _broadcast,
    "clamp": lambda equation, low, x, high: apply("min", apply("max", x, low), high),
    "concatenate": lambda equation, *pieces: concat(pieces, equation.params["dimension"]),
    "conv_general_dilated": windows.convolution,
    "convert_element_type": lambda equation, x: convert(x, equation.params["new_dtype"]),
    "cumsum": _cumsum,
    "dot_general": _dot,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "integer_pow": lambda equation, x: power(x, equation.params["y"]),
    "iota": _iota,
    "pad": _pad,
    "pow": _pow,
    "reduce_prod": _product,
    "reduce_window": windows.pool,
    "reduce_window_max": windows.pool,
    "reduce_window_min": windows.pool,
    "reduce_window_sum": windows.pool,
    "rem": _remainder,
    "reshape": _reshape,
    "rev": lambda equation, x: reverse(x, equation.params["dimensions"]),
    "scatter": indexing.scatter,
    "scatter-add": indexing.scatter,
    "scatter-mul": indexing.scatter,
    "select_n": _select,
    "slice": _slice,
    "square": lambda equation, x: apply("mul", x, x),
    "squeeze": lambda equation, x: x,
    "stack": _stack,
    "tile": _tile,
    "transpose": lambda equation, x: transpose(x, equation.params["permutation"]),
}
"""A rule's result is given the shape of the equation's."""
