"""Replays a JAX function on a builder, so that no format needs its own copy of an operator's arithmetic."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from qjax.core.promotion import standard_promotion
from qjax.fixedpoint.scales import round_half_away
from qjax.graph.builder import replaced
from qjax.ops.indexing import first_extreme
from qjax.targets.rules.rule import names

from .builder import IN_NUMPY, FormatBuilder, Geometry, Inexpressible, Operand, Results, Shape, Value

ELEMENTWISE = names(
    """
    abs add and ceil clz cos div eq erf erfc exp expm1 floor ge gt is_finite le log log1p logistic lt max min
    mul ne neg not or population_count pow rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sqrt sub tanh xor
    """
)
_DotAxes = Sequence[Sequence[Shape]]


def replay(
    builder: FormatBuilder, function: Callable[..., object], *operands: Operand | None
) -> list[Operand]:
    """The results of `function`. It gets constants as they are, and is traced with 64-bit types on."""
    computed = {index: x for index, x in enumerate(operands) if isinstance(x, Value)}

    def of_computed(*arrays: jax.Array) -> object:
        given = dict(zip(computed, arrays, strict=True))
        return function(*(given.get(index, x) for index, x in enumerate(operands)))

    values = list(computed.values())
    with jax.enable_x64(True), standard_promotion(), jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(of_computed)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values))
        return _Replay(builder).run(jaxpr, values)


def _aval(atom: Var | Literal) -> ShapedArray:
    assert isinstance(atom.aval, ShapedArray)
    return atom.aval


class _Replay:
    """A method for each primitive, which takes its operands and parameters."""

    def __init__(self, builder: FormatBuilder) -> None:
        self.builder = builder

    def run(self, closed: ClosedJaxpr | Jaxpr, operands: Sequence[Operand]) -> list[Operand]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values: dict[Var, Operand] = dict(zip(jaxpr.constvars, map(np.asarray, consts), strict=True))
        values.update(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Var | Literal) -> Operand:
            return np.asarray(atom.val, _aval(atom).dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            avals = [_aval(variable) for variable in equation.outvars]
            results: list[Operand] = [np.zeros(aval.shape, aval.dtype) for aval in avals if not aval.size]
            if len(results) < len(avals):
                found = self._results(equation, [read(atom) for atom in equation.invars], avals[0])
                results = list(found) if isinstance(found, list | tuple) else [found]
            for variable, aval, x in zip(equation.outvars, avals, results, strict=True):
                values[variable] = (
                    self.shaped(x, aval.shape) if aval.size else np.zeros(aval.shape, aval.dtype)
                )
        return [read(atom) for atom in jaxpr.outvars]

    def _results(self, equation: JaxprEqn, operands: list[Operand], result: ShapedArray) -> Results:
        name, params = equation.primitive.name, equation.params
        if name in ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint"):
            return self.run(params["call_jaxpr" if "call_jaxpr" in params else "jaxpr"], operands)
        if name in ("optimization_barrier", "copy", "stop_gradient", "reshape", "squeeze"):
            return operands
        constant = not any(isinstance(x, Value) for x in operands)
        if constant and name not in ("broadcast_in_dim", "convert_element_type", "transpose", "iota"):
            if name not in IN_NUMPY:
                return jax.tree.map(np.asarray, equation.primitive.bind(*operands, **params))
            with np.errstate(all="ignore"):
                return np.asarray(IN_NUMPY[name](*operands), result.dtype)
        if name == "round" and params["rounding_method"] == jax.lax.RoundingMethod.AWAY_FROM_ZERO:
            return replay(self.builder, round_half_away, *operands)
        if name in ELEMENTWISE:
            return self.spread(self.builder.apply(name, *operands), result.shape)
        if not hasattr(self, f"_{name}"):
            raise Inexpressible(f"its arithmetic needs {name}, which has no building block here")
        return getattr(self, f"_{name}")(*operands, **{**params, "result": result})

    def shaped(self, x: Operand, shape: Shape) -> Operand:
        return x if x.shape == tuple(shape) else self.builder.reshape(x, tuple(shape))

    def spread(self, x: Operand, shape: Shape) -> Operand:
        x = self.shaped(x, (1,) * (len(shape) - x.ndim) + x.shape)
        if x.shape == shape:
            return x
        return self.builder.broadcast(x, shape) if isinstance(x, Value) else np.broadcast_to(x, shape)

    def combine(self, name: str, *operands: Operand) -> Operand:
        if any(isinstance(x, Value) for x in operands):
            return self.builder.apply(name, *operands)
        return np.asarray(IN_NUMPY[name](*operands))

    def _convert_element_type(self, x: Operand, new_dtype: np.dtype, **_: object) -> Operand:
        return x if x.dtype == new_dtype else self.builder.cast(x, new_dtype)

    def _bitcast_convert_type(self, x: Operand, new_dtype: np.dtype, **_: object) -> Operand:
        if {x.dtype.kind, new_dtype.kind} - {"i", "u"} or x.dtype.itemsize != new_dtype.itemsize:
            raise Inexpressible("it reads the bits of a float")
        return self._convert_element_type(x, new_dtype)

    def _iota(self, dimension: int, result: ShapedArray, **_: object) -> Operand:
        line = np.arange(result.shape[dimension]).astype(result.dtype)
        return self._broadcast_in_dim(line, (dimension,), result)

    def _broadcast_in_dim(
        self, x: Operand, broadcast_dimensions: Shape, result: ShapedArray, **_: object
    ) -> Operand:
        sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
        return self.spread(self.shaped(x, tuple(sizes.get(i, 1) for i in range(result.ndim))), result.shape)

    def _transpose(self, x: Operand, permutation: Sequence[int], **_: object) -> Operand:
        if not isinstance(x, Value):
            return x.transpose(permutation)
        moved = [axis for axis in permutation if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self.shaped(x, tuple(x.shape[axis] for axis in permutation))
        return self.builder.transpose(x, tuple(map(int, permutation)))

    def _clamp(self, low: Operand, x: Operand, high: Operand, **_: object) -> Operand:
        return self.combine("min", self.combine("max", x, low), high)

    def _square(self, x: Operand, **_: object) -> Operand:
        return self.combine("mul", x, x)

    def _integer_pow(self, x: Operand, y: int, **_: object) -> Operand:
        one = np.ones(x.shape, x.dtype)
        power = functools.reduce(functools.partial(self.combine, "mul"), [x] * abs(y)) if y else one
        return self.combine("div", one, power) if y < 0 else power

    def _slice(
        self, x: Operand, start_indices: Shape, limit_indices: Shape, strides: Shape | None, **_: object
    ) -> Operand:
        return self.builder.slice(x, start_indices, limit_indices, strides or (1,) * x.ndim)

    def _split(self, x: Operand, sizes: Sequence[int], axis: int, **_: object) -> list[Operand]:
        edges = itertools.accumulate(map(int, sizes), initial=0)
        return [self.builder.along(x, axis, *ends) for ends in itertools.pairwise(edges)]

    def _unstack(self, x: Operand, axis: int, **_: object) -> list[Operand]:
        return self._split(x, [1] * x.shape[axis], axis)

    def _concatenate(self, *parts: Operand, dimension: int, **_: object) -> Operand:
        parts = tuple(x for x in parts if x.size)
        if not any(isinstance(x, Value) for x in parts):
            return np.concatenate([np.asarray(x) for x in parts], dimension)
        return self.builder.concatenate(parts, dimension) if len(parts) > 1 else parts[0]

    def _stack(self, *parts: Operand, axis: int, result: ShapedArray, **_: object) -> Operand:
        shape = replaced(result.shape, axis, 1)
        return self._concatenate(*(self.shaped(x, shape) for x in parts), dimension=axis)

    def _tile(self, x: Operand, reps: Sequence[int], **_: object) -> Operand:
        for axis, count in enumerate(reps):
            x = self._concatenate(*[x] * count, dimension=axis)
        return x

    def _rev(self, x: Operand, dimensions: Sequence[int], **_: object) -> Operand:
        for axis in dimensions:
            x = self.builder.take(x, np.arange(x.shape[axis], dtype=np.int32)[::-1], axis)
        return x

    def _pad(
        self, x: Operand, fill: Operand, padding_config: Sequence[tuple[int, int, int]], **_: object
    ) -> Operand:
        if any(between for *_, between in padding_config):
            raise Inexpressible("it pads between elements")
        for axis, (before, after, _between) in enumerate(padding_config):
            x = self.builder.along(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
        widths = [(max(int(before), 0), max(int(after), 0)) for before, after, _ in padding_config]
        if isinstance(x, Value) and not isinstance(fill, Value):
            return self.builder.pad(x, widths, fill) if np.any(widths) else x
        for axis, pair in enumerate(widths):
            shapes = [replaced(x.shape, axis, width) for width in pair]
            first, last = (self.spread(fill, s) if s[axis] else np.zeros(s, x.dtype) for s in shapes)
            x = self._concatenate(first, x, last, dimension=axis)
        return x

    def _clamped(self, index: Operand, last: int) -> Operand:
        index = self._convert_element_type(index, np.dtype(np.int32))
        return self._clamp(np.zeros((), np.int32), index, np.asarray(last, np.int32))

    def _take(self, x: Operand, indices: Operand, axis: int) -> Operand:
        indices = self.shaped(indices, (indices.size,))
        if isinstance(indices, Value):
            return self.builder.take(x, indices, axis)
        if not isinstance(x, Value):
            return x.take(indices, axis)
        first, last = int(indices[0]), int(indices[-1])
        if np.array_equal(indices, np.arange(first, last + 1)):
            return self.builder.along(x, axis, first, last + 1)
        return self.builder.take(x, indices, axis)

    def _dynamic_slice(self, x: Operand, *starts: Operand, slice_sizes: Shape, **_: object) -> Operand:
        for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
            if size != x.shape[axis]:
                first = self._clamped(start, x.shape[axis] - size)
                x = self._take(x, self.combine("add", first, np.arange(size, dtype=np.int32)), axis)
        return x

    def _dynamic_update_slice(self, x: Operand, update: Operand, *starts: Operand, **_: object) -> Operand:
        inside: Operand = np.ones((), bool)
        for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
            first = self._clamped(start, x.shape[axis] - size)
            place = self.combine("sub", np.arange(x.shape[axis], dtype=np.int32), first)
            nearest = self._clamped(place, size - 1)
            update = self._take(update, nearest, axis)
            line = self.shaped(self.combine("eq", place, nearest), replaced((1,) * x.ndim, axis, place.size))
            inside = self.combine("and", inside, line)
        return self.spread(self.combine("select_n", inside, x, update), x.shape)

    def _gather(
        self,
        x: Operand,
        indices: Operand,
        dimension_numbers: jax.lax.GatherDimensionNumbers,
        slice_sizes: Shape,
        result: ShapedArray,
        **_: object,
    ) -> Operand:
        """Indices are clamped. The indexed axes become one, which is then read with a single index."""
        numbers, places = dimension_numbers, indices.shape[:-1]
        coordinates = {}
        for i, axis in enumerate(numbers.start_index_map):
            column = self.shaped(self.builder.along(indices, indices.ndim - 1, i, i + 1), places)
            coordinates[axis] = self._clamped(column, x.shape[axis] - slice_sizes[axis])
        batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        for axis, shared in batching:
            coordinates[axis] = np.indices(places, np.int32)[shared]
        if any(slice_sizes[axis] != 1 for axis in coordinates):
            raise Inexpressible("it gathers slices that overlap")
        indexed, others = sorted(coordinates), [axis for axis in range(x.ndim) if axis not in coordinates]
        for axis in others:
            x = self.builder.along(x, axis, 0, slice_sizes[axis])
        index = coordinates[indexed[0]]
        for axis in indexed[1:]:
            index = self.combine("mul", index, np.asarray(x.shape[axis], np.int32))
            index = self.combine("add", index, coordinates[axis])
        at = indexed[0]
        sizes = [x.shape[axis] for axis in others]
        merged = (*sizes[:at], math.prod(x.shape[axis] for axis in indexed), *sizes[at:])
        x = self.shaped(self._transpose(x, [*others[:at], *indexed, *others[at:]]), merged)
        x = self.shaped(self._take(x, index, at), (*sizes[:at], *places, *sizes[at:]))
        # Axes of size 1 may be anywhere, so only the others are put in the result's order.
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [axis for axis in range(len(slice_sizes)) if axis not in dropped]
        position = dict(zip(kept, numbers.offset_dims, strict=True))
        of_places = [axis for axis in range(result.ndim) if axis not in numbers.offset_dims]
        of_others = [position.get(axis, -1) for axis in others]
        return self._transpose(x, np.argsort([*of_others[:at], *of_places, *of_others[at:]]).tolist())

    def _reduce_sum(self, x: Operand, axes: Sequence[int], kind: str = "sum", **_: object) -> Operand:
        axes = [int(axis) for axis in axes if x.shape[axis] > 1]
        return self.builder.reduce(kind, x, axes) if axes else x

    _reduce_prod = functools.partialmethod(_reduce_sum, kind="prod")
    _reduce_max = functools.partialmethod(_reduce_sum, kind="max")
    _reduce_min = functools.partialmethod(_reduce_sum, kind="min")
    _reduce_or = functools.partialmethod(_reduce_sum, kind="max")
    _reduce_and = functools.partialmethod(_reduce_sum, kind="min")

    def _argmax(
        self, x: Operand, axes: Sequence[int], result: ShapedArray, largest: bool = True, **_: object
    ) -> Results:
        return replay(self.builder, lambda x: first_extreme(x, axes[0], largest).astype(result.dtype), x)

    _argmin = functools.partialmethod(_argmax, largest=False)

    def _cumsum(self, x: Operand, axis: int, reverse: bool, **_: object) -> Operand:
        """Each pass adds the sums from twice as far away."""
        distance = 1
        while distance < x.shape[axis]:
            moves = [(0, 0, 0)] * x.ndim
            moves[axis] = (-distance, distance, 0) if reverse else (distance, -distance, 0)
            x = self.combine("add", x, self._pad(x, np.zeros((), x.dtype), moves))
            distance *= 2
        return x

    def _reduce_window_sum(
        self, x: Operand, result: ShapedArray, kind: str = "add", **window: Any
    ) -> Operand:
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        fill = np.asarray(0 if kind == "add" else lowest, x.dtype)
        x = self._pad(x, fill, [(before, after, 0) for before, after in window["padding"]])
        sides = zip(window["window_dimensions"], window["window_strides"], result.shape, strict=True)
        for axis, (size, stride, count) in enumerate(sides):
            if count == 1:
                x = self._reduce_sum(self.builder.along(x, axis, 0, size), [axis], kind.replace("add", "sum"))
            else:
                length = (count - 1) * stride + 1
                shifted = [self.builder.along(x, axis, i, i + length, stride) for i in range(size)]
                x = functools.reduce(functools.partial(self.combine, kind), shifted)
        return x

    _reduce_window_max = functools.partialmethod(_reduce_window_sum, kind="max")

    def _dot_general(
        self, a: Operand, b: Operand, dimension_numbers: _DotAxes, result: ShapedArray, **_: object
    ) -> Operand:
        def as_stack(x: Operand, side: int) -> Operand:
            summed, shared = (list(axes[side]) for axes in dimension_numbers)
            free = [axis for axis in range(x.ndim) if axis not in summed + shared]
            groups = [shared, summed, free] if side else [shared, free, summed]
            shape = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
            return self.shaped(self._transpose(x, [axis for group in groups for axis in group]), shape)

        return self.builder.matmul(as_stack(a, 0), as_stack(b, 1), result.dtype)

    def _conv_general_dilated(
        self, x: Operand, weights: Operand, result: ShapedArray, **params: Any
    ) -> Operand:
        if x.ndim != 4 or set(params["lhs_dilation"]) != {1} or np.min(params["padding"]) < 0:
            raise Inexpressible("it needs a kind of convolution that has no building block here")
        *specs, (batch, channels, *image) = params["dimension_numbers"]
        x, weights = (
            self._transpose(y, [first, *rest, second])
            for y, (first, second, *rest) in zip((x, weights), specs, strict=True)
        )
        geometry = Geometry(params["window_strides"], params["rhs_dilation"], params["padding"])
        y = self.builder.convolve(x, weights, result.dtype, geometry)
        return self._transpose(y, np.argsort([batch, *image, channels]).tolist())

    def _scan(
        self, *operands: Operand, jaxpr: ClosedJaxpr, length: int, reverse: bool, **params: Any
    ) -> list[Operand]:
        if "num_consts" in params:
            fixed, carried = params["num_consts"], params["num_carry"]
        else:
            fixed, carried, _ = map(len, params["ft_in"].unpack())
        carry, rows = list(operands[fixed : fixed + carried]), {}
        for step in reversed(range(length)) if reverse else range(length):
            frames = [
                self.shaped(self.builder.along(x, 0, step, step + 1), x.shape[1:])
                for x in operands[fixed + carried :]
            ]
            results = self.run(jaxpr, [*operands[:fixed], *carry, *frames])
            carry, rows[step] = results[:carried], [self.shaped(y, (1, *y.shape)) for y in results[carried:]]
        columns = zip(*(rows[step] for step in range(length)), strict=True)
        return [*carry, *(self._concatenate(*column, dimension=0) for column in columns)]
