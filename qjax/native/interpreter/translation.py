"""From the equations of a jaxpr to instructions."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from ...core.jaxprs import CALLS, CUSTOM_GRADIENTS, body_of, scan_counts
from ...core.kernel import OperatorKernel
from ...core.primitive import Kernel, jaxpr_of
from ...core.qarray import along
from ...typing import Array
from .builder import Builder
from .instructions import BOOL, FLOAT64, INT64, TYPES, InXla, Op, Shape, Unsupported, View

Rule = Callable[..., View | Sequence[View]]
"""From the builder, the equation and its operands to its results."""

RULES: dict[str, Rule] = {}
"""By the name of a JAX primitive."""


def translate(builder: Builder, closed: Any, operands: Sequence[View]) -> list[View]:
    """The results of a jaxpr, open or closed. An equation without instructions is left to XLA."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.invars, operands, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        values[variable] = _constant(builder, value, variable.aval)

    def read(atom: Any) -> View:
        return _constant(builder, atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _equation(builder, equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _constant(builder: Builder, value: Array, aval: Any) -> View:
    if aval.dtype in TYPES and not isinstance(value, jax.core.Tracer):
        return builder.constant(value, aval.dtype)
    view = View.new(aval.dtype, aval.shape)
    builder.steps.append(InXla(lambda: [jax.numpy.asarray(value, aval.dtype)], [], [view], False))
    return view


def _equation(builder: Builder, equation: JaxprEqn, operands: list[View]) -> Sequence[View]:
    name, before = equation.primitive.name, len(builder.steps)
    if name in CALLS or name in CUSTOM_GRADIENTS:
        return translate(builder, body_of(equation), operands)
    if isinstance(equation.params.get("kernel"), Kernel):
        return translate(builder, _kernel_jaxpr(equation), operands)
    avals: list[Any] = [variable.aval for variable in equation.outvars]
    try:
        if name not in RULES or not all(x.dtype in TYPES for x in (*operands, *avals)):
            raise Unsupported
        found = RULES[name](builder, equation, *operands)
        if any(isinstance(step, InXla) for step in builder.steps[before:]):
            raise Unsupported  # A loop cannot leave the interpreter on each turn.
        return [found] if isinstance(found, View) else found
    except Unsupported:
        del builder.steps[before:]

    def in_xla(*values: Array) -> Sequence[Array]:
        found = equation.primitive.bind(*values, **equation.params)
        return found if equation.primitive.multiple_results else [found]

    results = [View.new(aval.dtype, aval.shape) for aval in avals]
    builder.steps.append(InXla(in_xla, operands, results, bool(equation.effects)))
    return results


def _kernel_jaxpr(equation: JaxprEqn) -> Any:
    kernel, levels = equation.params["kernel"], equation.params["levels"]
    avals = tuple(atom.aval for atom in equation.invars)
    if isinstance(kernel, OperatorKernel) and kernel.operator.rounds_operand and not levels:
        return _rounding_jaxpr(kernel, avals) or jaxpr_of(kernel, levels, avals)
    return jaxpr_of(kernel, levels, avals)


@functools.lru_cache(maxsize=256)
def _rounding_jaxpr(kernel: OperatorKernel, avals: tuple[Any, ...]) -> Any:
    """`quantize_real` in float32, which is several times as fast. Unlike XLA's, this division is exact."""
    call, _ = kernel.unpack([np.broadcast_to(np.zeros((), aval.dtype), aval.shape) for aval in avals])
    if call.input.dtype != np.float32 or call.output.dtype.itemsize > 2 or "levels" not in call.attrs:
        return None

    def rounded(*leaves: Array) -> list[Array]:
        call, (operand,) = kernel.unpack(leaves)
        assert operand is not None
        x, out = operand.values, call.output
        scale, zero_point = (along(part, out.axis, x.ndim) for part in (out.scale, out.zero_point))
        low, high = map(np.float32, call["levels"] or out.limits)
        steps = lax.round(jax.numpy.divide(x, scale)) + zero_point.astype(np.float32)
        return kernel.with_reals(call, [lax.clamp(low, steps, high).astype(np.int32).astype(out.dtype)])

    with jax.numpy_rank_promotion("allow"):
        return jax.make_jaxpr(rounded)(*avals)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _shape(equation: Any) -> Shape:
    return tuple(equation.outvars[0].aval.shape)


def _dtype(equation: Any) -> np.dtype:
    return equation.outvars[0].aval.dtype


# Elementwise operations.


def _elementwise(op: Op, builder: Builder, equation: JaxprEqn, *operands: View) -> View:
    result = builder.map(op, *operands)
    if result.dtype != _dtype(equation):
        raise Unsupported
    return result


def _in_float64(op: Op, builder: Builder, equation: JaxprEqn, *operands: View) -> View:
    wide = builder.map(op, *(builder.convert(x, FLOAT64) for x in operands))
    return builder.convert(wide, _dtype(equation))


for _op in Op:
    if _op >= Op.EXP:
        RULES[_op.name.lower()] = functools.partial(_in_float64, _op)
    elif _op >= Op.ADD:
        RULES[_op.name.lower()] = functools.partial(_elementwise, _op)

RULES |= {
    "add_any": RULES["add"],
    "gt": lambda b, _, x, y: b.map(Op.LT, y, x),
    "ge": lambda b, _, x, y: b.map(Op.LE, y, x),
    "not": lambda b, _, x: b.map(Op.XOR, x, 1 if x.dtype == BOOL else ~x.dtype.type(0)),
    "square": lambda b, _, x: b.map(Op.MUL, x, x),
    "rsqrt": lambda b, _, x: b.map(Op.DIV, b.constant(1, x.dtype), b.map(Op.SQRT, x)),
    "is_finite": lambda b, _, x: b.map(Op.LT, b.map(Op.ABS, x), np.inf),
    "clamp": lambda b, _, low, x, high: b.clip(x, low, high),
    "convert_element_type": lambda b, equation, x: b.convert(x, _dtype(equation)),
}


@rule("round")
def _round(builder: Builder, equation: JaxprEqn, x: View) -> View:
    away = equation.params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
    return builder.map(Op.ROUND_AWAY if away else Op.ROUND_EVEN, x)


@rule("logistic")
def _logistic(builder: Builder, _: JaxprEqn, x: View) -> View:
    below = builder.map(Op.ADD, builder.map(Op.EXP, builder.map(Op.NEG, builder.convert(x, FLOAT64))), 1)
    return builder.convert(builder.map(Op.DIV, builder.constant(1, FLOAT64), below), x.dtype)


@rule("integer_pow")
def _integer_power(builder: Builder, equation: JaxprEqn, x: View) -> View:
    """By squaring, in the order of JAX's own lowering."""
    exponent, factors = abs(equation.params["y"]), []
    while exponent:
        factors += [x] * (exponent & 1)
        exponent >>= 1
        x = builder.map(Op.MUL, x, x) if exponent else x
    one = builder.constant(1, x.dtype).broadcast(x.shape)
    power = functools.reduce(functools.partial(builder.map, Op.MUL), factors or [one])
    return builder.map(Op.DIV, one, power) if equation.params["y"] < 0 else power


@rule("select_n")
def _select(builder: Builder, _: JaxprEqn, which: View, result: View, *cases: View) -> View:
    for index, case in enumerate(cases, 1):
        result = builder.where(
            which if which.dtype == BOOL else builder.map(Op.EQ, which, index), case, result
        )
    return result


# Movement and reductions.


@rule("stop_gradient", "optimization_barrier", "copy", "copy_p", "name")
def _identity(builder: Builder, equation: JaxprEqn, *operands: View) -> Sequence[View]:
    return operands


@rule("bitcast_convert_type")
def _bitcast(_: Builder, equation: JaxprEqn, x: View) -> View:
    if _dtype(equation).itemsize != x.dtype.itemsize:
        raise Unsupported
    return x._replace(dtype=_dtype(equation))


@rule("broadcast_in_dim")
def _broadcast(_: Builder, equation: JaxprEqn, x: View) -> View:
    return x.broadcast(_shape(equation), equation.params["broadcast_dimensions"])


@rule("reshape", "squeeze")
def _reshape(builder: Builder, equation: JaxprEqn, x: View) -> View:
    order = equation.params["dimensions"] if equation.primitive.name == "reshape" else None
    return builder.reshape(x.transposed(order) if order else x, _shape(equation))


@rule("transpose")
def _transpose(builder: Builder, equation: JaxprEqn, x: View) -> View:
    # Weights are read several times, so they are turned once.
    return builder.contiguous(x.transposed(equation.params["permutation"]))


@rule("slice")
def _slice(_: Builder, equation: JaxprEqn, x: View) -> View:
    return x.window(equation.params["start_indices"], _shape(equation), equation.params["strides"])


@rule("rev")
def _reverse(_: Builder, equation: JaxprEqn, x: View) -> View:
    steps = [-1 if axis in equation.params["dimensions"] else 1 for axis in range(len(x.shape))]
    return x.window(
        [(size - 1) * (step < 0) for size, step in zip(x.shape, steps, strict=True)], x.shape, steps
    )


def _parts(x: View, axis: int, sizes: Sequence[int]) -> list[View]:
    starts = itertools.accumulate(sizes, initial=0)
    return [x.along(axis, int(start), int(size)) for start, size in zip(starts, sizes, strict=False)]


@rule("split")
def _split(_: Builder, equation: JaxprEqn, x: View) -> list[View]:
    return _parts(x, equation.params["axis"], equation.params["sizes"])


@rule("concatenate")
def _concatenate(builder: Builder, equation: JaxprEqn, *operands: View) -> View:
    result, axis = View.new(_dtype(equation), _shape(equation)), equation.params["dimension"]
    for part, x in zip(_parts(result, axis, [x.shape[axis] for x in operands]), operands, strict=True):
        builder.write(part, x)
    return result


@rule("stack")
def _stack(builder: Builder, equation: JaxprEqn, *operands: View) -> View:
    result, axis = View.new(_dtype(equation), _shape(equation)), equation.params["axis"]
    for index, x in enumerate(operands):
        builder.write(builder.reshape(result.along(axis, index, 1), x.shape), x)
    return result


@rule("unstack")
def _unstack(builder: Builder, equation: JaxprEqn, x: View) -> list[View]:
    axis = equation.params["axis"]
    return [builder.reshape(x.along(axis, index, 1), _shape(equation)) for index in range(x.shape[axis])]


@rule("pad")
def _pad(builder: Builder, equation: JaxprEqn, x: View, value: View) -> View:
    """Negative padding is a slice of what the positive padding gives."""
    config = [tuple(map(int, entry)) for entry in equation.params["padding_config"]]
    shape = tuple(
        size - min(low, 0) - min(high, 0)
        for size, (low, high, _) in zip(_shape(equation), config, strict=True)
    )
    if shape != x.shape:
        padded = builder.filled(value, shape)
        starts, steps = [max(low, 0) for low, _, _ in config], [inner + 1 for _, _, inner in config]
        builder.write(padded.window(starts, x.shape, steps), x)
        x = padded
    return x.window([-min(low, 0) for low, _, _ in config], _shape(equation))


@rule("iota")
def _iota(builder: Builder, equation: JaxprEqn) -> View:
    shape, axis = _shape(equation), equation.params["dimension"]
    return builder.constant(np.arange(shape[axis]), _dtype(equation)).broadcast(shape, [axis])


@rule("reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and")
def _reduce(builder: Builder, equation: JaxprEqn, x: View) -> View:
    how = equation.primitive.name.removeprefix("reduce_")
    if how in ("or", "and") and x.dtype != BOOL:
        raise Unsupported
    combine = {"sum": Op.ADD, "max": Op.MAX, "or": Op.MAX, "min": Op.MIN, "and": Op.MIN}[how]
    return builder.reduce(combine, x, equation.params["axes"])


# Indexing.


@rule("dynamic_slice")
def _dynamic_slice(builder: Builder, equation: JaxprEqn, x: View, *starts: View) -> View:
    x = builder.contiguous(x)
    return builder.take(x, builder.window_indices(x, starts, _shape(equation)))


@rule("dynamic_update_slice")
def _dynamic_update(builder: Builder, _: JaxprEqn, x: View, update: View, *starts: View) -> View:
    result = builder.copy(x)
    return builder.put(result, builder.window_indices(result, starts, update.shape), update, Op.SET)


def _windows(
    builder: Builder,
    x: View,
    indices: View,
    indexed: Sequence[int],
    shape: Shape,
    window_axes: Sequence[int],
    dropped: Sequence[int],
) -> tuple[View, View]:
    """For each element of a gather's result or a scatter's updates: its flat index in `x`, and if it was inside.

    Those have `shape`. Its `window_axes` run along the axes of `x` that are not `dropped`, and the rest along
    `indices`, whose last axis gives a start in each `indexed` axis of `x`.
    """
    if not x.size:
        raise Unsupported
    kept = [axis for axis in range(len(x.shape)) if axis not in dropped]
    sizes = dict(zip(kept, (shape[axis] for axis in window_axes), strict=True))
    first, inside = builder.constant(0, INT64), builder.constant(True, BOOL)
    for column, axis in enumerate(indexed):
        wanted = builder.reshape(indices.along(len(indices.shape) - 1, column, 1), indices.shape[:-1])
        wanted = builder.convert(wanted, INT64)
        start = builder.clip(wanted, 0, x.shape[axis] - sizes.get(axis, 1))
        inside = builder.map(Op.AND, inside, builder.map(Op.EQ, start, wanted))
        first = builder.map(Op.ADD, first, builder.map(Op.MUL, start, x.strides[axis]))
    batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    first, inside = (v.broadcast(indices.shape[:-1]).broadcast(shape, batch_axes) for v in (first, inside))
    if not kept:
        return first, inside
    offsets = builder.offsets(tuple(sizes.values()), [x.strides[axis] for axis in kept])
    return builder.map(Op.ADD, first, offsets.broadcast(shape, window_axes)), inside


@rule("gather")
def _gather(builder: Builder, equation: JaxprEqn, x: View, indices: View) -> View:
    axes, x = equation.params["dimension_numbers"], builder.contiguous(x)
    if axes.operand_batching_dims:
        raise Unsupported
    window = _shape(equation), axes.offset_dims, axes.collapsed_slice_dims
    flat, inside = _windows(builder, x, indices, axes.start_index_map, *window)
    found = builder.take(x, flat)
    fills = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return builder.where(inside, found, equation.params["fill_value"]) if fills else found


@rule("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter_add", "scatter_max", "scatter_min")
def _scatter(builder: Builder, equation: JaxprEqn, x: View, indices: View, updates: View) -> View:
    axes, combine = equation.params["dimension_numbers"], Op[equation.primitive.name[8:].upper() or "SET"]
    applies_function = combine is Op.SET and equation.params["update_jaxpr"] is not None
    if axes.operand_batching_dims or applies_function or (combine is not Op.SET and x.dtype.itemsize < 4):
        raise Unsupported
    result, window = builder.copy(x), (updates.shape, axes.update_window_dims, axes.inserted_window_dims)
    flat, inside = _windows(builder, result, indices, axes.scatter_dims_to_operand_dims, *window)
    if equation.params["mode"] != lax.GatherScatterMode.CLIP:
        flat = builder.where(inside, flat, -1)
    return builder.put(result, flat, updates, combine)


# Loops.


@rule("while")
def _while(builder: Builder, equation: JaxprEqn, *operands: View) -> list[View]:
    params = equation.params
    tested, shared = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    if params["cond_jaxpr"].out_avals[0].shape:
        raise Unsupported  # Under vmap, each sample stops by itself.
    carry = [builder.copy(x) for x in operands[shared:]]
    with builder.loop(lambda: translate(builder, params["cond_jaxpr"], [*operands[:tested], *carry])[0]):
        builder.assign(carry, translate(builder, params["body_jaxpr"], [*operands[tested:shared], *carry]))
    return carry


@rule("scan")
def _scan(builder: Builder, equation: Any, *operands: View) -> list[View]:
    length, (whole, carried) = equation.params["length"], scan_counts(equation)
    shared, carry = operands[: whole - carried], [builder.copy(x) for x in operands[whole - carried : whole]]
    columns = [builder.contiguous(x) for x in operands[whole:]]
    stacked = [View.new(y.aval.dtype, y.aval.shape) for y in equation.outvars[carried:]]
    stacked = [builder.filled(builder.constant(0, y.dtype), y.shape) for y in stacked]
    turn = builder.copy(builder.constant(0, INT64))

    def indices(x: View, row: View) -> View:
        return builder.map(
            Op.ADD, builder.map(Op.MUL, row, x.strides[0]), builder.offsets(x.shape[1:], x.strides[1:])
        )

    with builder.loop(lambda: builder.map(Op.LT, turn, length)):
        last = builder.constant(length - 1, INT64)
        row = builder.map(Op.SUB, last, turn) if equation.params["reverse"] else turn
        rows = [builder.take(x, indices(x, row)) for x in columns]
        results = translate(builder, equation.params["jaxpr"], [*shared, *carry, *rows])
        for y, value in zip(stacked, results[carried:], strict=True):
            builder.put(y, indices(y, row), value, Op.SET)
        builder.assign([*carry, turn], [*results[:carried], builder.map(Op.ADD, turn, 1)])
    return carry + stacked
