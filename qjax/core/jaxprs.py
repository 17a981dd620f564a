"""Making and reading jaxprs, in ways that hold for every supported version of JAX."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ..typing import Array

Result = TypeVar("Result")

CALLS = {"jit", "pjit", "closed_call", "core_call", "call", "eval_jaxpr", "remat", "remat2", "checkpoint"}
CUSTOM_GRADIENTS = {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}


def body_of(equation: JaxprEqn) -> Any:
    """The jaxpr, open or closed, that one of the `CALLS` or `CUSTOM_GRADIENTS` evaluates."""
    params = equation.params
    return next(params[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in params)


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are not sliced, and how many of those are carried."""

    # JAX versions count the operands in different ways; the sliced ones always have one more axis.
    def whole(outer: list[Any], inner: list[Any]) -> int:
        return sum(x.aval.ndim == aval.ndim for x, aval in zip(outer, inner, strict=True))

    body = equation.params["jaxpr"]
    return whole(equation.invars, body.in_avals), whole(equation.outvars, body.out_avals)


def staged(function: Callable[[], Result]) -> tuple[Any, list[Array], Callable[[Sequence[Array]], Result]]:
    """A function without arguments as a closed jaxpr, its operands, and the way from its results to the function's.

    The operands are the JAX arrays that the function closes over. The results are the distinct JAX arrays in
    the pytree that it returns; the other leaves pass by.
    """
    returned: list[Any] = []

    def arrays() -> list[Array]:
        leaves, structure = jax.tree.flatten(function())
        distinct = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}
        positions = {key: position for position, key in enumerate(distinct)}
        places = [positions.get(id(leaf)) for leaf in leaves]
        others = [leaf if place is None else None for leaf, place in zip(leaves, places, strict=True)]
        returned.extend((structure, places, others))
        return list(distinct.values())

    def rebuild(results: Sequence[Array]) -> Result:
        structure, places, others = returned
        pairs = zip(places, others, strict=True)
        return structure.unflatten(other if place is None else results[place] for place, other in pairs)

    return *with_operands(jax.make_jaxpr(arrays)()), rebuild


def with_operands(closed: Any) -> tuple[Any, list[Array]]:
    """The jaxpr, taking the JAX arrays that it closes over before its own arguments; and those arrays."""
    jaxpr, pairs = closed.jaxpr, list(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    given = {variable: value for variable, value in pairs if isinstance(value, jax.Array)}
    kept = {variable: value for variable, value in pairs if variable not in given}
    info = jaxpr.debug_info._replace(arg_names=None)
    opened = Jaxpr(list(kept), [*given, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)
    return ClosedJaxpr(opened, list(kept.values())), list(given.values())
