"""Turns a definition into a JAX primitive: abstract evaluation, lowering, gradient and batching."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..errors import QjaxError
from ..typing import Array
from .gradient import straight_through
from .operator import Call, Operator, Spec
from .qarray import QArray

Levels = tuple[tuple[bool, ...], ...]
"""For each enclosing `vmap`, innermost first: which operands carry its axis, in front."""


class Kernel(Hashable, Protocol):
    """The static part of one use of a primitive. Both methods see one sample, whatever `vmap` is around."""

    def compute(self, *operands: Array) -> Sequence[Array]:
        """The results. Traced with 64-bit types on."""

    def tangent(
        self, operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        """The results' tangents. None stands for zero."""


CpuForm = Callable[[Any, Levels], Callable[..., Sequence[Array]] | None]
"""From a kernel to a faster function with the results of its `compute`, or None where there is none."""

CPU_FORMS: dict[type, CpuForm] = {}
"""By the kernel's class. `qjax.native` fills it."""

DEFERRED: set[str] = set()
"""Besides those with weights, the operators whose derivative is a primitive. `qjax.native` fills it."""


def make_primitive(name: str) -> Primitive:
    """A primitive that is bound with a `kernel` and `levels=()`."""
    primitive = Primitive(f"qjax_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    primitive.def_abstract_eval(lambda *avals, kernel, levels: _result_avals(kernel, levels, avals))
    mlir.register_lowering(primitive, mlir.lower_fun(_compute, multiple_results=True))
    mlir.register_lowering(primitive, _lower_for_cpu, platform="cpu")
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


def _lower_for_cpu(context: Any, *operands: Any, kernel: Kernel, levels: Levels) -> Any:
    form = CPU_FORMS.get(type(kernel))
    function = form(kernel, levels) if form and _may_call_out(context.module_context) else None
    lower = mlir.lower_fun(functools.partial(_compute, function=function), multiple_results=True)
    return lower(context, *operands, kernel=kernel, levels=levels)


def _may_call_out(module: Any) -> bool:
    """An export must run anywhere, and XLA cannot split a foreign call across devices by itself."""
    axes = module.axis_context
    if module.lowering_parameters.for_export:
        return False
    if isinstance(axes, mlir.SPMDAxisContext):
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", 1) == 1


def _compute(*operands: Array, kernel: Kernel, levels: Levels, function: Any = None) -> list[Array]:
    function = function or kernel.compute
    for level in levels:
        function = jax.vmap(function, in_axes=_axes(level))
    # The caller's strict settings are for the caller's code.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        user_has_64_bits = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        with jax.enable_x64(True):
            results = function(*operands)
            return [result if user_has_64_bits else _to_32_bits(result) for result in results]


def _to_32_bits(x: Array) -> Array:
    return x.astype(f"{x.dtype.kind}4") if x.dtype.itemsize == 8 else x


def _axes(level: Sequence[bool]) -> tuple[int | None, ...]:
    return tuple(0 if mapped else None for mapped in level)


def _result_avals(kernel: Kernel, levels: Levels, avals: tuple[Any, ...]) -> list[Any]:
    return _traced_avals(kernel, levels, avals, jax.dtypes.canonicalize_dtype(np.int64))


@functools.lru_cache(maxsize=1024)
def _traced_avals(kernel: Kernel, levels: Levels, avals: tuple[Any, ...], widest: Any) -> list[Any]:
    # Tracing, unlike a hand-made ShapedArray, carries what shard_map knows of each operand.
    return jax.make_jaxpr(functools.partial(_compute, kernel=kernel, levels=levels))(*avals).out_avals


@functools.lru_cache(maxsize=256)
def _compiled(primitive: Primitive, kernel: Kernel, levels: Levels) -> Callable[..., Any]:
    return jax.jit(functools.partial(primitive.bind, kernel=kernel, levels=levels))


def _run_eagerly(primitive: Primitive, *operands: Array, kernel: Kernel, levels: Levels) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(primitive, kernel, levels)(*operands)


def _batch(
    primitive: Primitive, operands: Sequence[Array], axes: Sequence[Any], *, kernel: Kernel, levels: Levels
) -> tuple[list[Array], list[int]]:
    # Binding again keeps the gradient; a vmap of the integer function would lose it.
    pairs = list(zip(operands, axes, strict=True))
    operands = [operand if axis is None else jnp.moveaxis(operand, axis, 0) for operand, axis in pairs]
    level = tuple(axis is not None for axis in axes)
    results = primitive.bind(*operands, kernel=kernel, levels=(*levels, level))
    return results, [0] * len(results)


def _jvp(
    primitive: Primitive,
    operands: Sequence[Array],
    tangents: Sequence[Any],
    *,
    kernel: Kernel,
    levels: Levels,
) -> tuple[list[Array], list[Any]]:
    results = primitive.bind(*operands, kernel=kernel, levels=levels)
    moving = tuple(None if _is_zero(tangent) else tangent for tangent in tangents)
    result_tangents: Sequence[Array | None]
    if isinstance(kernel, OperatorKernel) and kernel.defers_gradient(moving):
        result_tangents = _deferred_tangents(kernel, levels, operands, results, moving)
    else:
        result_tangents = _tangents(kernel, levels, operands, results, moving)
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, result_tangents, strict=True)
    ]


def _tangents(
    kernel: Kernel, levels: Levels, operands: Sequence[Any], results: Sequence[Any], moving: Sequence[Any]
) -> Sequence[Array | None]:
    function = kernel.tangent
    for level in levels:
        function = jax.vmap(function, in_axes=(_axes(level), 0, _axes(level)))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return function(tuple(operands), tuple(results), tuple(moving))


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0


@dataclasses.dataclass(frozen=True, eq=False)
class OperatorKernel:
    """An operator with its attributes, its types, and whichever operands and scales are constants."""

    operator: Operator
    attrs: Mapping[str, Any]
    arithmetic: str
    differentiable: bool
    """Each quantized result is followed by its real value."""
    formats: tuple[tuple[Any, np.dtype, int], ...]
    """Each result's shape, type and channel axis."""
    structure: Any
    """Of the pytree `(operands, each result's scale and zero point)`."""
    constants: tuple[np.ndarray | None, ...]
    """Its leaves. None where the leaf is an operand of the primitive."""

    @functools.cached_property
    def _key(self) -> Hashable:
        constants = [None if c is None else (c.dtype, c.shape, c.tobytes()) for c in self.constants]
        attrs = repr(sorted(self.attrs.items()))
        return (
            self.operator,
            attrs,
            self.arithmetic,
            self.differentiable,
            self.formats,
            self.structure,
            *constants,
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OperatorKernel) and self._key == other._key

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.attrs.items()) or self.operator.name

    def unpack(self, leaves: Sequence[Array]) -> tuple[Call, Sequence[QArray | None]]:
        """The call and its operands, from the operands of the primitive."""
        remaining = iter(leaves)
        operands, ranges = self.structure.unflatten(
            next(remaining) if c is None else c for c in self.constants
        )
        inputs = [x and _spec(x.shape, x.dtype, x.axis, x.scale, x.zero_point) for x in operands]
        outputs = [_spec(*format_, *range_) for format_, range_ in zip(self.formats, ranges, strict=True)]
        return Call(self.attrs, tuple(inputs), tuple(outputs), self.arithmetic), operands

    def defers_gradient(self, tangents: Sequence[Array | None]) -> bool:
        """Whether the derivative is worth a primitive of its own. Under a mesh it is plain JAX."""
        heavy = self.operator.weights is not None or self.operator.name in DEFERRED
        if not (heavy and self.differentiable and jax.sharding.get_abstract_mesh().empty):
            return False
        (first, *_), ((scale, _), *others) = self.structure.unflatten([True] * len(self.constants))
        quantized = bool(first.scale and scale) and not others
        return quantized and any(tangent is not None for tangent in tangents)

    def has_real(self, spec: Spec) -> bool:
        return self.differentiable and spec.scale is not None

    def with_reals(self, call: Call, results: Sequence[Array]) -> list[Array]:
        """The results of the primitive, from those of the operator."""
        flat = []
        for spec, result in zip(call.outputs, results, strict=True):
            flat.append(result)
            if self.has_real(spec):
                flat.append(QArray(result, spec.scale, spec.zero_point, axis=spec.axis).to_float())
        return flat

    def compute(self, *leaves: Array) -> list[Array]:
        call, operands = self.unpack(leaves)
        return self.with_reals(call, self.operator.evaluate(call, *(x and x.values for x in operands)))

    def tangent(
        self, operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        call, inputs = self.unpack(operands)
        remaining = iter(tangents)
        moves, range_moves = self.structure.unflatten(
            next(remaining) if c is None else None for c in self.constants
        )
        starts = np.cumsum([0] + [1 + self.has_real(spec) for spec in call.outputs])
        exact = [results[start] for start in starts[:-1]]
        input_moves = [
            x and (move.values if x.scale is None else move.real)
            for x, move in zip(inputs, moves, strict=True)
        ]
        real_moves = straight_through(self.operator, call, inputs, exact, input_moves, range_moves)
        flat: list[Array | None] = [None] * len(results)
        for spec, end, move in zip(call.outputs, starts[1:], real_moves, strict=True):
            if spec.scale is None or self.differentiable:
                flat[end - 1] = move
        return flat


def _spec(shape: Any, dtype: np.dtype, axis: int, scale: Array, zero_point: Array) -> Spec:
    # A learned zero point is a whole float, so that it can have a gradient.
    return Spec(shape, dtype, scale, None if scale is None else zero_point.astype(np.int32), axis)


@dataclasses.dataclass(frozen=True)
class Derivative:
    """The kernel of `qjax_derivative`: an operator's linear map from tangents, or its transpose.

    Its operands are the operator's own and its result, all without their real values, and then the
    tangents. So the backward pass keeps integers, and has one place where a CPU form can take over.
    """

    kernel: OperatorKernel
    levels: Levels
    kept: tuple[bool, ...]
    """For each of the operator's operands."""
    moving: tuple[int, ...]
    """The operands that have tangents."""
    tangents: tuple[jax.ShapeDtypeStruct, ...]
    transposed: bool = False

    def __repr__(self) -> str:
        return self.kernel.operator.name.lower() + " transposed" * self.transposed

    def split(self, operands: Sequence[Array]) -> tuple[list[Array | None], Array, Sequence[Array]]:
        """The operator's operands, its integer result, and the tangents or the cotangent."""
        remaining = iter(operands)
        return [next(remaining) if kept else None for kept in self.kept], next(remaining), list(remaining)

    def compute(self, *operands: Array) -> Sequence[Array]:
        leaves, result, linear = self.split(operands)

        def forward(*tangents: Array) -> Array:
            by_index = dict(zip(self.moving, tangents, strict=True))
            moving = [by_index.get(index) for index in range(len(leaves))]
            return _tangents(self.kernel, self.levels, leaves, (result, None), moving)[1]

        if not self.transposed:
            return [forward(*linear)]
        return jax.vjp(forward, *(jnp.zeros(t.shape, t.dtype) for t in self.tangents))[1](linear[0])

    def tangent(
        self, operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        return _plain_tangents(self.compute, operands, tangents)


def _deferred_tangents(
    kernel: OperatorKernel,
    levels: Levels,
    operands: Sequence[Array],
    results: Sequence[Array],
    moves: Sequence[Any],
) -> list[Array | None]:
    positions = iter(range(len(operands)))
    places, _ = kernel.structure.unflatten(next(positions) if c is None else -1 for c in kernel.constants)
    reals = {place.real for place in places if place is not None}
    kept = tuple(index not in reals for index in range(len(operands)))
    moving = {index: move for index, move in enumerate(moves) if move is not None}
    shapes = tuple(jax.ShapeDtypeStruct(move.shape, move.dtype) for move in moving.values())
    derivative = Derivative(kernel, levels, kept, tuple(moving), shapes)
    residuals = (*itertools.compress(operands, kept), results[0])
    return [None, *_derivative_p.bind(*residuals, *moving.values(), kernel=derivative, levels=())]


def _transpose_derivative(
    cotangents: Sequence[Any], *operands: Any, kernel: Derivative, levels: Levels
) -> list[Array | None]:
    count = sum(kernel.kept) + 1
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    opposite = dataclasses.replace(kernel, transposed=not kernel.transposed)
    linear = _derivative_p.bind(
        *operands[:count], *map(ad.instantiate_zeros, cotangents), kernel=opposite, levels=()
    )
    pairs = zip(operands[count:], linear, strict=True)
    return [None] * count + [value if ad.is_undefined_primal(operand) else None for operand, value in pairs]


def _batch_derivative(
    operands: Sequence[Array], axes: Sequence[Any], *, kernel: Derivative, levels: Levels
) -> tuple[Sequence[Array], list[int]]:
    results = jax.vmap(kernel.compute, in_axes=tuple(axes))(*operands)
    return results, [0] * len(results)


def _derivative_avals(*avals: Any, kernel: Derivative, levels: Levels) -> list[Any]:
    result = avals[sum(kernel.kept)]
    shapes = kernel.tangents if kernel.transposed else [jax.ShapeDtypeStruct(result.shape, np.float32)]
    return [jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes]


_derivative_p = make_primitive("derivative")
_derivative_p.def_abstract_eval(_derivative_avals)
ad.primitive_transposes[_derivative_p] = _transpose_derivative
batching.primitive_batchers[_derivative_p] = _batch_derivative


@functools.cache
def operator_primitive(operator: Operator) -> Primitive:
    """The primitive `qjax_<name>` of an operator."""
    return make_primitive(operator.name.lower())


def bind(
    operator: Operator,
    operands: Sequence[QArray | None],
    outputs: Sequence[Spec],
    attrs: Mapping[str, Any],
    *,
    arithmetic: str = "tflm",
    differentiable: bool = True,
) -> list[QArray]:
    """Apply an operator. JAX arrays become operands of its primitive; NumPy arrays are compiled in."""
    for index in operator.static:
        operand = operands[index] if index < len(operands) else None
        if operand is not None and isinstance(operand.values, jax.Array):
            raise QjaxError(f"operand {index} of {operator.name} is computed, and must be a constant")
    leaves, structure = jax.tree.flatten((tuple(operands), tuple((s.scale, s.zero_point) for s in outputs)))
    kernel = OperatorKernel(
        operator,
        {**operator.attrs, **attrs},
        arithmetic,
        differentiable,
        tuple((spec.shape, np.dtype(spec.dtype), spec.axis) for spec in outputs),
        structure,
        tuple(None if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves),
    )
    live = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    flat = iter(operator_primitive(operator).bind(*live, kernel=kernel, levels=()))
    return [
        QArray(
            next(flat),
            spec.scale,
            spec.zero_point,
            next(flat) if kernel.has_real(spec) else None,
            spec.axis,
            np.dtype(spec.dtype) if np.dtype(spec.dtype).itemsize == 8 else None,
        )
        for spec in outputs
    ]


@dataclasses.dataclass(frozen=True)
class _ReproducibleKernel:
    function: Callable[..., Sequence[Array]]
    in_float64: Callable[..., Sequence[Array]]

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def compute(self, *operands: Array) -> list[Array]:
        results = self.in_float64(*(_floats_as(x, np.float64) for x in operands))
        return jax.lax.optimization_barrier([_floats_as(jnp.asarray(x), np.float32) for x in results])

    def tangent(
        self, operands: Sequence[Array], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        def in_float32(*values: Array) -> list[Array]:
            return [_floats_as(jnp.asarray(x), np.float32) for x in self.function(*values)]

        return _plain_tangents(in_float32, operands, tangents)


def _plain_tangents(
    function: Callable[..., Sequence[Array]], operands: Sequence[Array], tangents: Sequence[Array | None]
) -> list[Array | None]:
    """JAX's own tangents of `function`."""
    moving = [index for index, tangent in enumerate(tangents) if tangent is not None]

    def of_moving(*values: Array) -> Sequence[Array]:
        replaced = dict(zip(moving, values, strict=True))
        return function(*(replaced.get(i, x) for i, x in enumerate(operands)))

    _, moves = jax.jvp(of_moving, [operands[i] for i in moving], [tangents[i] for i in moving])
    return [None if _is_zero(move) else move for move in moves]


def _floats_as(x: Array, dtype: Any) -> Array:
    return x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x


_reproducible_p = make_primitive("reproducible")


def reproducible(
    function: Callable[..., Sequence[Array]],
    *operands: Array,
    in_float64: Callable[..., Sequence[Array]] | None = None,
) -> list[Array]:
    """`function(*operands)` as float32, with the same bits eagerly, under `jit` and as folded constants.

    XLA moves the last bit of float code around, and a weight near a tie would then round two ways. So
    the value is computed in float64, where such changes are 29 bits below float32's last; the gradient
    is `function`'s own. Give `in_float64` if `function` does not follow its operands' type.
    """
    kernel = _ReproducibleKernel(function, in_float64 or function)
    return _reproducible_p.bind(*operands, kernel=kernel, levels=())
