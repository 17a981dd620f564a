"""Reads a jaxpr into terms: calls are inlined, and loops of a known length unrolled."""

import dataclasses
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from ...core.jaxprs import CALLS, CUSTOM_GRADIENTS, body_of, scan_counts
from ...typing import Array
from . import sources
from .graph_calls import GraphCall
from .moves import along, concat, reshape
from .primitives import translate
from .terms import REAL, Term, held_as, literal, make, stamp, type_of

_LONGEST_LOOP = 10_000


Position = tuple[int, ...]
"""An equation's number in its call or loop, after the numbers of those round it. Loops count on from turn to turn."""


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """Runs an equation that has no term of its own, or whose own gradient is wanted."""

    parent: core.Jaxpr
    equation: core.JaxprEqn

    def __call__(self, xp: ModuleType, *args: Array) -> Sequence[jax.Array]:
        equation = self.equation
        nested = any(True for _ in core.jaxprs_in_params(equation.params))
        # Terms hold every float as float32, which will do unless the equation names its types.
        typed = nested or xp is np or any(isinstance(value, np.dtype) for value in equation.params.values())
        operands = []
        for x, variable in zip(args, equation.invars, strict=True):
            dtype = type_of(variable).dtype
            is_cast = typed if held_as(dtype) == REAL else jnp.issubdtype(dtype, jnp.integer)
            operands.append(x.astype(dtype) if is_cast else x)
        if not nested:
            results = equation.primitive.bind(*map(jnp.asarray, operands), **equation.params)
            return results if equation.primitive.multiple_results else [results]
        given = {v: x for v, x in zip(equation.invars, operands, strict=True) if isinstance(v, core.Var)}
        info = self.parent.debug_info._replace(arg_names=None, result_paths=None)
        alone = core.Jaxpr([], list(given), equation.outvars, [equation], equation.effects, info)
        return core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))(*given.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Visit:
    """One reading of an equation. In a loop there is one for each turn."""

    equation: core.JaxprEqn
    parent: core.Jaxpr
    args: list[Term]
    source: str
    """The user's line."""
    position: Position
    callers: tuple[core.JaxprEqn, ...]
    """The calls and loops round it."""

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def live(self) -> bool:
        return any(arg.live for arg in self.args)


class Reader:
    """Reads one jaxpr, and remembers what each equation gave. Subclasses read some in another way."""

    def __init__(self, expands_nets: bool = False) -> None:
        self.expands_nets = expands_nets
        """A net that the model calls is read as the JAX code that runs it, as version 1 of `params` needs."""
        self.calls_nets = False
        self.visits: list[Visit] = []
        self.results: dict[Position, list[Term]] = {}
        self.low_precision = False
        """The model computes in a float type narrower than float32."""
        self._constants: dict[int, tuple[ArrayLike, Term]] = {}
        self._position = [0]
        self._callers: list[core.JaxprEqn] = []

    def read(self, closed: core.ClosedJaxpr | core.Jaxpr, args: Sequence[Term], source: str) -> list[Term]:
        """The terms of the results. `source` stands in for equations that have no line of the user's."""
        jaxpr = closed.jaxpr if isinstance(closed, core.ClosedJaxpr) else closed
        terms = dict(zip(jaxpr.constvars, map(self._constant, getattr(closed, "consts", ())), strict=True))
        terms.update(zip(jaxpr.invars, args, strict=True))

        def term(atom: core.Var | core.Literal) -> Term:
            if not isinstance(atom, core.Literal):
                return terms[atom]
            return self._constant(atom.val) if type_of(atom).shape else literal(atom.val, type_of(atom).dtype)

        for equation in jaxpr.eqns:
            self._position[-1] += 1
            operands, line = [term(atom) for atom in equation.invars], sources.of_equation(equation, source)
            visit = Visit(equation, jaxpr, operands, line, tuple(self._position), tuple(self._callers))
            for variable, result in zip(equation.outvars, self._visit(visit), strict=True):
                terms[variable] = stamp(result, line)
                self.low_precision |= result.dtype == REAL and type_of(variable).dtype.itemsize < 4
        return [term(atom) for atom in jaxpr.outvars]

    def _visit(self, visit: Visit) -> list[Term]:
        self.visits.append(visit)
        self._position.append(0)
        self._callers.append(visit.equation)
        self.results[visit.position] = self._equation(visit)
        self._position.pop()
        self._callers.pop()
        return self.results[visit.position]

    def _constant(self, value: ArrayLike) -> Term:
        """An array that the model closes over is one term wherever it is used."""
        if id(value) not in self._constants:
            self._constants[id(value)] = value, literal(value)
        return self._constants[id(value)][1]

    def _equation(self, visit: Visit) -> list[Term]:
        name, params, args = visit.name, visit.equation.params, visit.args
        trains = any(arg.leaves for arg in args) and not visit.live
        results: list[Term] | None
        if not self.expands_nets and (call := GraphCall.on(visit.equation)):
            self.calls_nets = True
            results = call.read(visit.equation, args, self._note)
        elif name in CALLS or (name in CUSTOM_GRADIENTS and not trains):
            body = body_of(visit.equation)
            results = self.read(body, args, visit.source)
        elif name == "scan":
            results = self._scan(visit)
        elif name == "while":
            results = self._while(visit)
        elif name == "cond" and args[0].number is not None:
            results = self.read(params["branches"][int(args[0].number)], args[1:], visit.source)
        else:
            results = translate(visit.equation, args)
        if results is not None:
            return results
        run = Equation(visit.parent, visit.equation)
        return [
            make("primitive", args, result.shape, result.dtype, name=name, run=run, index=index)
            for index, result in enumerate(map(type_of, visit.equation.outvars))
        ]

    def _note(self, results: list[Term]) -> list[Term]:
        """Gives a position to a node of a net that the model calls."""
        self._position[-1] += 1
        self.results[tuple(self._position)] = results
        return results

    def _scan(self, visit: Visit) -> list[Term]:
        params, args = visit.equation.params, visit.args
        whole, carried = scan_counts(visit.equation)
        shared, carry = args[: whole - carried], args[whole - carried : whole]
        rows = {}
        for turn in range(params["length"])[:: -1 if params["reverse"] else 1]:
            sliced = [stamp(self._row(x, turn), visit.source) for x in args[whole:]]
            outputs = self.read(params["jaxpr"], [*shared, *carry, *sliced], visit.source)
            carry, rows[turn] = outputs[:carried], outputs[carried:]
        columns = zip(*(rows[turn] for turn in sorted(rows)), strict=True)
        stacked = [concat([reshape(y, (1, *y.shape)) for y in column], 0) for column in columns]
        return carry + stacked

    def _row(self, x: Term, turn: int) -> Term:
        return reshape(along(x, 0, turn, turn + 1), x.shape[1:])

    def _while(self, visit: Visit) -> list[Term] | None:
        params, args = visit.equation.params, visit.args
        tested, shared = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = args[shared:]
        for _ in range(_LONGEST_LOOP):
            goes_on = self.read(params["cond_jaxpr"], args[:tested] + carry, visit.source)[0].number
            if not goes_on:
                return None if goes_on is None else carry
            carry = self.read(params["body_jaxpr"], args[tested:shared] + carry, visit.source)
        return None
