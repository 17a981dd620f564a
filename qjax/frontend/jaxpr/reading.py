"""Reads a jaxpr into terms: calls are inlined, and loops of a known length unrolled."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from . import sources
from .primitives import translate
from .terms import REAL, Term, along, concat, held_as, literal, make, reshape, stamp

CALLS = {"jit", "pjit", "closed_call", "core_call", "call", "eval_jaxpr", "remat", "remat2", "checkpoint"}
CUSTOM_GRADIENTS = {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
_LONGEST_LOOP = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Equation:
    """Runs an equation that has no term of its own, or whose own gradient is wanted."""

    parent: Any
    equation: Any

    def __call__(self, xp: Any, *args: Any) -> Sequence[Any]:
        equation = self.equation
        nested = any(True for _ in core.jaxprs_in_params(equation.params))
        typed = nested or any(isinstance(value, np.dtype) for value in equation.params.values())
        if typed or xp is np:
            types = [variable.aval.dtype for variable in equation.invars]
            args = tuple(x.astype(t) if held_as(t) == REAL else x for x, t in zip(args, types, strict=True))
        if not nested:
            results = equation.primitive.bind(*map(jnp.asarray, args), **equation.params)
            return results if equation.primitive.multiple_results else [results]
        given = {v: x for v, x in zip(equation.invars, args, strict=True) if isinstance(v, core.Var)}
        info = self.parent.debug_info._replace(arg_names=None, result_paths=None)
        alone = core.Jaxpr([], list(given), equation.outvars, [equation], equation.effects, info)
        return core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))(*given.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """One pass through a jaxpr. The body of a loop has one for each turn."""

    jaxpr: core.Jaxpr
    terms: dict[core.Var, Term]
    inner: list[list["Reading"]] = dataclasses.field(default_factory=list)
    """For each equation, the passes through the jaxprs that it holds."""
    places: list[str] = dataclasses.field(default_factory=list)
    """For each equation, the user's line."""


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are not sliced, and how many of those are carried."""
    # JAX versions count the operands in different ways; the sliced ones always have one more axis.
    body = equation.params["jaxpr"]
    operands = zip(equation.invars, body.in_avals, strict=True)
    results = zip(equation.outvars, body.out_avals, strict=True)
    whole, carried = (sum(x.aval.ndim == aval.ndim for x, aval in pairs) for pairs in (operands, results))
    return whole, carried


class Reader:
    def __init__(self) -> None:
        self.readings: list[Reading] = []
        """One for each call of `read` from outside."""
        self.low_precision = False
        """The model computes in a float type narrower than float32."""
        self._constants: dict[int, tuple[Any, Term]] = {}

    def read(self, closed: Any, args: Sequence[Term], source: str) -> list[Term]:
        jaxpr = getattr(closed, "jaxpr", closed)
        terms = dict(zip(jaxpr.constvars, map(self._constant, getattr(closed, "consts", ())), strict=True))
        terms.update(zip(jaxpr.invars, args, strict=True))

        def term(atom: Any) -> Term:
            if not isinstance(atom, core.Literal):
                return terms[atom]
            aval: Any = atom.aval
            return self._constant(atom.val) if aval.shape else literal(atom.val, aval.dtype)

        reading, siblings = Reading(jaxpr, terms), self.readings
        for equation in jaxpr.eqns:
            place = sources.of_equation(equation, source)
            self.readings = []
            reading.inner.append(self.readings)
            reading.places.append(place)
            results = self._equation(jaxpr, equation, [term(atom) for atom in equation.invars], place)
            for variable, result in zip(equation.outvars, results, strict=True):
                terms[variable] = stamp(result, place)
                self.low_precision |= result.dtype == REAL and variable.aval.dtype.itemsize < 4
        siblings.append(reading)
        self.readings = siblings
        return [term(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any) -> Term:
        """An array that the model closes over is one term wherever it is used."""
        if id(value) not in self._constants:
            self._constants[id(value)] = value, literal(value)
        return self._constants[id(value)][1]

    def _equation(self, parent: Any, equation: Any, args: list[Term], source: str) -> list[Term]:
        name, params = equation.primitive.name, equation.params
        trains = any(arg.leaves for arg in args) and not any(arg.live for arg in args)
        results: list[Term] | None
        if name in CALLS or (name in CUSTOM_GRADIENTS and not trains):
            body = next(params[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in params)
            results = self.read(body, args, source)
        elif name == "scan":
            results = self._scan(equation, args, source)
        elif name == "while":
            results = self._while(params, args, source)
        elif name == "cond" and args[0].number is not None:
            results = self.read(params["branches"][int(args[0].number)], args[1:], source)
        else:
            results = translate(equation, args)
        if results is not None:
            return results
        run = Equation(parent, equation)
        avals = [variable.aval for variable in equation.outvars]
        avals = [aval if hasattr(aval, "dtype") else jax.ShapeDtypeStruct((), bool) for aval in avals]
        return [
            make("primitive", args, aval.shape, aval.dtype, name=name, run=run, index=index)
            for index, aval in enumerate(avals)
        ]

    def _scan(self, equation: Any, args: list[Term], source: str) -> list[Term]:
        body, length = equation.params["jaxpr"], equation.params["length"]
        whole, carried = scan_counts(equation)
        shared, carry = args[: whole - carried], args[whole - carried : whole]
        steps = {}
        for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
            sliced = [stamp(reshape(along(x, 0, step, step + 1), x.shape[1:]), source) for x in args[whole:]]
            outputs = self.read(body, [*shared, *carry, *sliced], source)
            carry, steps[step] = outputs[:carried], outputs[carried:]
        columns = zip(*(steps[step] for step in range(length)), strict=True)
        return [*carry, *(concat([reshape(y, (1, *y.shape)) for y in column], 0) for column in columns)]

    def _while(self, params: Any, args: list[Term], source: str) -> list[Term] | None:
        tested, shared = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = args[shared:]
        for _ in range(_LONGEST_LOOP):
            goes_on = self.read(params["cond_jaxpr"], [*args[:tested], *carry], source)[0].number
            if not goes_on:
                return None if goes_on is None else carry
            carry = self.read(params["body_jaxpr"], [*args[tested:shared], *carry], source)
        return None
