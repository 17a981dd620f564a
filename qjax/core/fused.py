"""Many small operations as one primitive, and their derivative as one more.

It means just what its jaxpr means. It is there so that a CPU form can run all of that jaxpr in one call.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Literal, jaxpr_as_fun
from jax.interpreters import ad, batching

from ..typing import Array
from .jaxprs import staged, with_operands
from .primitive import Kernel, Levels, Tangents, make_primitive
from .promotion import standard_promotion

Result = TypeVar("Result")
Mask = tuple[bool, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Fused(Kernel):
    """The kernel of `qjax_fused`."""

    jaxpr: Any
    _derived: dict[object, Any] = dataclasses.field(default_factory=dict)
    """Its derivatives and transposes. JAX's caches work only if those stay the same objects."""

    def __repr__(self) -> str:
        return f"{len(self.jaxpr.eqns)} equations"

    def compute(self, *operands: Array) -> Sequence[Array]:
        return jaxpr_as_fun(self.jaxpr)(*operands)

    def tangent(self, operands: Sequence[Array], results: Sequence[Array], tangents: Tangents) -> Tangents:
        raise AssertionError("the primitive has a rule of its own, which computes the results only once")

    def linearized(self, moving: Mask) -> tuple["Fused", "Fused", Mask]:
        """One kernel for the results and residuals, one from residuals and tangents, and which results move."""
        if moving not in self._derived:
            found: list[Any] = []

            def forward(*operands: Array) -> list[Array]:
                def of_moving(*values: Array) -> Sequence[Array]:
                    return self.compute(*_merged(moving, values, _without(moving, operands)))

                points = list(itertools.compress(operands, moving))
                results, linear = jax.linearize(of_moving, *points)
                closed, residuals = with_operands(jax.make_jaxpr(linear)(*points))
                moves = _depend_on(closed.jaxpr, closed.jaxpr.invars[len(residuals) :])
                found.extend((Fused(closed), moves))
                return [*results, *residuals]

            with standard_promotion():
                self._derived[moving] = Fused(jax.make_jaxpr(forward)(*self.jaxpr.in_avals)), *found
        return self._derived[moving]

    def transposed(self, linear: Mask, given: Mask) -> "Fused":
        """From the other operands, and the cotangents that are `given`, to those of the `linear` operands."""
        if (linear, given) not in self._derived:
            avals = self.jaxpr.in_avals

            def backward(residuals: list[Array], cotangents: list[Array]) -> Sequence[Array]:
                def forward(*tangents: Array) -> list[Array]:
                    return list(
                        itertools.compress(self.compute(*_merged(linear, tangents, residuals)), given)
                    )

                return jax.linear_transpose(forward, *itertools.compress(avals, linear))(cotangents)

            arguments = _without(linear, avals), list(itertools.compress(self.jaxpr.out_avals, given))
            with standard_promotion():
                self._derived[linear, given] = Fused(jax.make_jaxpr(backward)(*arguments))
        return self._derived[linear, given]


def _without(mask: Mask, values: Sequence[Any]) -> list[Any]:
    return [value for value, chosen in zip(values, mask, strict=True) if not chosen]


def _merged(mask: Mask, chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    sources = iter(others), iter(chosen)
    return [next(sources[is_chosen]) for is_chosen in mask]


def _depend_on(jaxpr: Any, inputs: Sequence[Any]) -> Mask:
    """For each result, whether any of these inputs reaches it."""
    reached = set(inputs)
    for equation in jaxpr.eqns:
        if any(not isinstance(x, Literal) and x in reached for x in equation.invars):
            reached.update(equation.outvars)
    return tuple(not isinstance(x, Literal) and x in reached for x in jaxpr.outvars)


def _bind(kernel: Fused, *operands: object) -> list[Array]:
    return _fused_p.bind(*operands, kernel=kernel, levels=())


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, kernel: Fused, levels: Levels
) -> tuple[list[Array], list[Array | ad.Zero]]:
    moving = tuple(not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0 for x in tangents)
    forward, linear, moves = kernel.linearized(moving)
    found = _bind(forward, *operands)
    results, residuals = found[: len(moves)], found[len(moves) :]
    moved = _bind(linear, *residuals, *itertools.compress(tangents, moving))
    return results, [
        tangent
        if is_moved and tangent.dtype != jax.dtypes.float0
        else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x, tangent, is_moved in zip(results, moved, moves, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Array | ad.Zero], *operands: Any, kernel: Fused, levels: Levels
) -> Tangents:
    linear = tuple(map(ad.is_undefined_primal, operands))
    given = tuple(not isinstance(x, ad.Zero) for x in cotangents)
    if not any(given):
        return [None] * len(operands)
    found = _bind(
        kernel.transposed(linear, given), *_without(linear, operands), *itertools.compress(cotangents, given)
    )
    return _merged(linear, found, [None] * len(operands))


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, kernel: Fused, levels: Levels
) -> tuple[Sequence[Array], Sequence[int | None]]:
    results = jax.vmap(kernel.compute, in_axes=tuple(axes))(*operands)
    return results, [0] * len(results)


_fused_p = make_primitive("fused")
_fused_p.def_abstract_eval(lambda *operands, kernel, levels: kernel.jaxpr.out_avals)
ad.primitive_jvps[_fused_p] = _jvp
ad.primitive_transposes[_fused_p] = _transpose
batching.primitive_batchers[_fused_p] = _batch


def fused(function: Callable[[], Result]) -> Result:
    """`function()`, a pytree, as one operation on the JAX arrays that it closes over."""
    if not jax.sharding.get_abstract_mesh().empty:  # Under a mesh, XLA must see what it is to split.
        return function()
    closed, operands, rebuild = staged(function)
    return rebuild(_bind(Fused(closed), *operands))
