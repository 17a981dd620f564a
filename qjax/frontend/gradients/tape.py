"""The model's own equations as terms, and their replay in float. Gradient rules and training mode share this.

A term of the first reading says only what a value is, so `x` and `stop_gradient(x)` are one term there. On a
tape each equation on the data has a term of its own, so that any part of the model can be run as written.
"""

from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from ...core.jaxprs import CALLS
from ...typing import Array
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.graph_calls import GraphCall, Operation
from ..jaxpr.reading import Equation, Position, Reader, Visit
from ..jaxpr.terms import REAL, Term, compute, constants_of, held_as, ordered, type_of
from ..lower.views import View
from .own_rules import jax_function

Leaves = Mapping[int, Array]
"""Parameters and statistics, by their position in the model."""
Gains = Mapping[str, jax.Array]
"""By name, the tensors that hold the model's values times a factor for each channel, as after equalisation."""


class TapeReader(Reader):
    """Reads a jaxpr as it is written, in step with an earlier reading that the graph was built from."""

    def __init__(self, earlier: Reader) -> None:
        super().__init__(earlier.expands_nets)
        self._earlier = earlier
        self.twins: dict[Term, Term] = {}
        """For each term, the one that the earlier reading had at its position."""
        self.rules: set[Term] = set()
        """The results of gradient rules."""

    def _equation(self, visit: Visit) -> list[Term]:
        is_whole = visit.live and not self._is_opened(visit.equation)
        results = self._whole(visit) if is_whole else super()._equation(visit)
        return self._with_twins(results, visit.position)

    def _note(self, results: list[Term]) -> list[Term]:
        return self._with_twins(super()._note(results), tuple(self._position))

    def _with_twins(self, results: list[Term], position: Position) -> list[Term]:
        for result, twin in zip(results, self._earlier.results[position], strict=True):
            if result.live and twin.live:
                self.twins.setdefault(result, twin)
        return results

    def _is_opened(self, equation: core.JaxprEqn) -> bool:
        """Calls and loops are read through. A function with a custom gradient stays whole."""
        if not self.expands_nets and (call := GraphCall.on(equation)):
            return not call.has_rules
        return equation.primitive.name in (*CALLS, "scan", "while", "cond")

    def _whole(self, visit: Visit) -> list[Term]:
        """New terms that run the equation itself."""
        args, results = tuple(visit.args), [type_of(variable) for variable in visit.equation.outvars]
        # The term `clamp` has other operands than the primitive.
        if visit.name in ELEMENTWISE and visit.name != "clamp" and held_as(results[0].dtype) == REAL:
            return [Term(visit.name, args, {}, results[0].shape, REAL, live=True)]
        params = {"name": visit.name, "run": Equation(visit.parent, visit.equation)}
        return [
            Term("primitive", args, {**params, "index": index}, y.shape, held_as(y.dtype), live=True)
            for index, y in enumerate(results)
        ]


class Player:
    """Computes the terms of a tape for one sample, from the nearest whose values it has been told.

    Args:
        views: Where the graph's tensors hold terms.
        leaves: The model's real-valued leaves.
        gains: What equalisation has multiplied some of those tensors by.
    """

    def __init__(self, views: Mapping[Term, View], leaves: Leaves, gains: Gains) -> None:
        self._views, self._leaves, self._gains = views, dict(leaves), gains
        self._values: dict[Term, Array] = {}
        self._calls: dict[Hashable, Sequence[jax.Array]] = {}

    def know(self, term: Term, x: Array) -> None:
        """Later terms are computed from these values of the term's tensor."""
        view = self._views[term]
        if view.tensor.name in self._gains:
            x = x / self._gains[view.tensor.name]
        if term.dtype != REAL and x.dtype.kind == "f":
            x = jnp.round(x)  # An integer input that the graph takes as a real number.
        self._values[term] = view.read(jnp.asarray(x)).astype(term.dtype)

    def tensor_of(self, term: Term) -> jax.Array:
        """A term's value, in the form in which its tensor holds it."""
        view = self._views[term]
        x = view.written(self.value(term))
        return x * self._gains[view.tensor.name] if view.tensor.name in self._gains else x

    def value(self, root: Term) -> jax.Array:
        if not root.live:
            return jnp.asarray(constants_of([root], self._leaves)[0])
        for term in ordered([root], lambda term: term.live and term not in self._values):
            leaves = self._leaves_for(term)
            args = [self._values[x] if x.live else constants_of([x], leaves)[0] for x in term.args]
            self._values[term] = self._computed(term, args)
        return jnp.asarray(self._values[root])

    def _leaves_for(self, term: Term) -> Leaves:
        """What the term's constant operands are made of."""
        return self._leaves

    def _computed(self, term: Term, args: Sequence[Array]) -> Array:
        if term.op != "primitive":
            return compute(term, jnp, args, REAL)
        # An equation with several results runs once, since a rule must see the whole of its gradient.
        key = term["run"], term.args
        if key not in self._calls:
            self._calls[key] = _run(term["run"], args)
        result = self._calls[key][term["index"]]
        return result.astype(REAL) if term.dtype == REAL else result


def varying_axes(x: Array) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which `x` differs between devices, if it keeps track of that."""
    return jax.typeof(x).manual_axis_type.varying


def _run(equation: Equation | Operation, operands: Sequence[Array]) -> Sequence[jax.Array]:
    varying = frozenset[Hashable]().union(*map(varying_axes, operands))
    if not varying:
        return equation(jnp, *operands)
    # The equation was traced outside `shard_map`, so it lacks the casts that JAX's functions add there.
    if isinstance(equation, Equation) and (function := jax_function(equation.equation)) is not None:
        return [function(*operands)]
    cast = [jax.lax.pcast(jnp.asarray(x), tuple(varying - varying_axes(x)), to="varying") for x in operands]
    return equation(jnp, *cast)
