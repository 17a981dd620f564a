"""The one factory of JAX primitives: abstract evaluation, lowering, gradient and batching.

What a primitive computes is its `Kernel`, a static parameter of each use.
"""

import abc
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..typing import Array
from .promotion import standard_promotion

Levels = tuple[tuple[bool, ...], ...]
"""For each enclosing `vmap`, innermost first: which operands carry its axis, in front."""

Tangents = Sequence[Array | None]
"""None stands for zero."""

ArrayFunction = Callable[..., Sequence[Array]]


class Kernel(abc.ABC):
    """The static, hashable part of one use of a primitive. It sees one sample, whatever `vmap` is around."""

    keeps_jaxpr = False
    """Whether to keep the trace that gave the results' types, because a lowering will read it."""

    @abc.abstractmethod
    def compute(self, *operands: Array) -> Sequence[Array]:
        """The results. Traced with 64-bit types on."""

    @abc.abstractmethod
    def tangent(self, operands: Sequence[Array], results: Sequence[Array], tangents: Tangents) -> Tangents:
        """The results' tangents."""

    def __call__(self, *operands: Array) -> Sequence[Array]:
        # JAX's caches hold a parameter weakly only if it is callable, and a kernel may hold a graph's weights.
        return self.compute(*operands)


CPU_FORMS: dict[type, Callable[..., ArrayFunction | None]] = {}
"""By the kernel's class: from a kernel and its levels to a faster `compute`, or to None where there is none.
`qjax.native` fills it."""


def batched_tangents(
    kernel: Kernel,
    levels: Levels,
    operands: Sequence[Array | None],
    results: Sequence[Array | None],
    tangents: Tangents,
) -> Tangents:
    """`kernel.tangent`, for all samples."""
    function: Callable[..., Tangents] = kernel.tangent
    for level in levels:
        function = jax.vmap(function, in_axes=(_axes(level), 0, _axes(level)))
    with standard_promotion():
        return function(tuple(operands), tuple(results), tuple(tangents))


def make_primitive(name: str, tangent_rule: Callable[..., Tangents] = batched_tangents) -> Primitive:
    """A primitive that is bound with a `kernel` and `levels=()`."""
    primitive = Primitive(f"qjax_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
    primitive.def_abstract_eval(_result_avals)
    mlir.register_lowering(primitive, mlir.lower_fun(_compute, multiple_results=True))
    mlir.register_lowering(primitive, _lower_for_cpu, platform="cpu")
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive, tangent_rule)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


def make_linear_primitive(
    name: str, avals: Callable[..., Sequence[ShapedArray]], transpose: Callable[..., Tangents]
) -> Primitive:
    """A primitive that is linear in some operands, and whose kernel sees whole batches.

    `avals(kernel, operands)` gives the results' types, and `transpose(kernel, operands, cotangents)` a
    cotangent for each operand.
    """

    def transpose_rule(cotangents: Tangents, *operands: object, kernel: Kernel, levels: Levels) -> Tangents:
        if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
            return [None] * len(operands)
        values = transpose(kernel, operands, [ad.instantiate_zeros(cotangent) for cotangent in cotangents])
        return [ct if ad.is_undefined_primal(x) else None for x, ct in zip(operands, values, strict=True)]

    def batching_rule(
        operands: Sequence[Array], axes: Sequence[int | None], *, kernel: Kernel, levels: Levels
    ) -> tuple[Sequence[Array], list[int]]:
        results = jax.vmap(kernel.compute, in_axes=tuple(axes))(*operands)
        return results, [0] * len(results)

    primitive = make_primitive(name)
    primitive.def_abstract_eval(lambda *operands, kernel, levels: avals(kernel, operands))
    ad.primitive_transposes[primitive] = transpose_rule
    batching.primitive_batchers[primitive] = batching_rule
    return primitive


def _lower_for_cpu(
    context: mlir.LoweringRuleContext, *operands: object, kernel: Kernel, levels: Levels
) -> Any:
    form = CPU_FORMS.get(type(kernel))
    function = form(kernel, levels) if form and _may_call_out(context.module_context) else None
    lower = mlir.lower_fun(functools.partial(_compute, function=function), multiple_results=True)
    return lower(context, *operands, kernel=kernel, levels=levels)


def _may_call_out(module: mlir.ModuleContext) -> bool:
    """An export must run anywhere, and XLA cannot split a foreign call across devices by itself."""
    axes = module.axis_context
    if module.lowering_parameters.for_export:
        return False
    if isinstance(axes, mlir.SPMDAxisContext):
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return getattr(axes, "num_devices", 1) == 1


def _compute(
    *operands: Array, kernel: Kernel, levels: Levels, function: ArrayFunction | None = None
) -> list[Array]:
    function = function or kernel.compute
    for level in levels:
        function = jax.vmap(function, in_axes=_axes(level))
    user_has_64_bits = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
    with standard_promotion(), jax.enable_x64(True):
        return [result if user_has_64_bits else _to_32_bits(result) for result in function(*operands)]


def _to_32_bits(x: Array) -> Array:
    return x.astype(f"{x.dtype.kind}4") if x.dtype.itemsize == 8 else x


def _axes(level: Sequence[bool]) -> tuple[int | None, ...]:
    return tuple(0 if mapped else None for mapped in level)


_TRACED = weakref.WeakKeyDictionary[Kernel, dict[Hashable, tuple[Any, Sequence[ShapedArray]]]]()
"""Each use's jaxpr and the types of its results. Weak, because a kernel of a frozen graph holds weights."""


def _traced(kernel: Kernel, levels: Levels, avals: Sequence[object]) -> tuple[Any, Sequence[ShapedArray]]:
    known = _TRACED.setdefault(kernel, {})
    key = (levels, *avals, jax.dtypes.canonicalize_dtype(np.int64))
    if key not in known:
        closed = jax.make_jaxpr(functools.partial(_compute, kernel=kernel, levels=levels))(*avals)
        known[key] = closed if kernel.keeps_jaxpr else None, closed.out_avals
    return known[key]


def jaxpr_of(kernel: Kernel, levels: Levels, avals: Sequence[object]) -> Any:
    """The closed jaxpr of what a primitive computes in XLA."""
    compute = functools.partial(_compute, kernel=kernel, levels=levels)
    return _traced(kernel, levels, avals)[0] if kernel.keeps_jaxpr else jax.make_jaxpr(compute)(*avals)


def _result_avals(*avals: ShapedArray, kernel: Kernel, levels: Levels) -> Sequence[ShapedArray]:
    # Tracing, unlike a hand-made ShapedArray, carries what shard_map knows of each operand.
    if not levels or not all(aval.sharding.mesh.empty for aval in avals):
        return _traced(kernel, levels, avals)[1]
    # One sample has been traced already.
    pairs = list(zip(avals, levels[-1], strict=True))
    size = next(aval.shape[0] for aval, mapped in pairs if mapped)
    samples = (ShapedArray(x.shape[1:], x.dtype, x.weak_type) if mapped else x for x, mapped in pairs)
    results = _result_avals(*samples, kernel=kernel, levels=levels[:-1])
    return [ShapedArray((size, *y.shape), y.dtype, y.weak_type) for y in results]


@functools.lru_cache(maxsize=256)
def _compiled(primitive: Primitive, kernel: Kernel, levels: Levels) -> ArrayFunction:
    return jax.jit(functools.partial(primitive.bind, kernel=kernel, levels=levels))


def _run_eagerly(primitive: Primitive, *operands: Array, kernel: Kernel, levels: Levels) -> Sequence[Array]:
    with jax.disable_jit(False):
        return _compiled(primitive, kernel, levels)(*operands)


def _batch(
    primitive: Primitive,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    kernel: Kernel,
    levels: Levels,
) -> tuple[list[Array], list[int]]:
    # Binding again keeps the gradient; a vmap of the integer function would lose it.
    operands = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(operands, axes, strict=True)]
    level = tuple(axis is not None for axis in axes)
    results = primitive.bind(*operands, kernel=kernel, levels=(*levels, level))
    return results, [0] * len(results)


def _jvp(
    primitive: Primitive,
    rule: Callable[..., Tangents],
    operands: Sequence[Array],
    tangents: Sequence[Array | ad.Zero],
    *,
    kernel: Kernel,
    levels: Levels,
) -> tuple[list[Array], list[Array | ad.Zero]]:
    results = primitive.bind(*operands, kernel=kernel, levels=levels)
    result_tangents = rule(kernel, levels, operands, results, list(map(_none_if_zero, tangents)))
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, result_tangents, strict=True)
    ]


def _none_if_zero(tangent: Array | ad.Zero) -> Array | None:
    return None if isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0 else tangent


def sparse_jvp(
    function: ArrayFunction, operands: Sequence[Array | None], tangents: Tangents
) -> tuple[Sequence[Array], Sequence[Array]]:
    """`jax.jvp`, where an operand without a tangent is a constant."""
    moving = [index for index, tangent in enumerate(tangents) if tangent is not None]

    def of_moving(*values: Array) -> Sequence[Array]:
        replaced = dict(zip(moving, values, strict=True))
        return function(*(replaced.get(index, x) for index, x in enumerate(operands)))

    return jax.jvp(of_moving, [jnp.asarray(operands[i]) for i in moving], [tangents[i] for i in moving])


def plain_tangents(function: ArrayFunction, operands: Sequence[Array], tangents: Tangents) -> Tangents:
    """JAX's own tangents of `function`."""
    _, result_tangents = sparse_jvp(function, operands, tangents)
    return [_none_if_zero(tangent) for tangent in result_tangents]
