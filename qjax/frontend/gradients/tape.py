"""The model's own equations in a flat list, with calls inlined and loops unrolled.

Terms say only what a value is, so `x` and `stop_gradient(x)` are one term. The tape keeps them apart, and
can run any stretch of the model again to find its gradient.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..jaxpr.reading import CUSTOM_GRADIENTS, Equation, Reading, scan_counts
from ..jaxpr.terms import REAL, Term, held_as, literal
from .own_rules import Rule, Zeros, jax_function, rule_at


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    term: Term
    dtype: np.dtype
    """Its type in the model."""
    live: bool
    """It is computed from an input. Any other value is known from its term alone."""
    step: "Step | None" = None
    after_rule: bool = False
    """A rule lies between the inputs and it."""

    @property
    def has_gradient(self) -> bool:
        return self.live and held_as(self.dtype) == REAL


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    run: Callable[..., Sequence[jax.Array]]
    operands: Sequence[Value]
    rule: Rule | None = None
    results: Sequence[Value] = ()


def ancestors(roots: Iterable[Value], known: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """The live values that `roots` are computed from, back to the `known` ones. Operands come first."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, finished = stack.pop()
        if finished:
            order.append(value)
        elif value.live and value not in seen:
            seen.add(value)
            stack.append((value, True))
            if value.step is not None and not known(value):
                stack.extend((operand, False) for operand in reversed(value.step.operands))
    return order


class Tape:
    def __init__(self, reading: Reading, zeros: Zeros) -> None:
        self._zeros = zeros
        self._steps: dict[Hashable, Step] = {}
        terms = reading.terms
        arguments = [Value(terms[x], _dtype(x), terms[x].live) for x in reading.jaxpr.invars]
        self.inputs = [value for value in arguments if value.live]
        self.outputs = self._call(reading, arguments)

    def _call(self, reading: Reading, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = reading.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def value(atom: core.Var | core.Literal) -> Value:
            if isinstance(atom, core.Literal):
                return Value(literal(atom.val), _dtype(atom), live=False)
            return values.get(atom) or Value(reading.terms[atom], _dtype(atom), live=False)

        for equation, inner, place in zip(jaxpr.eqns, reading.inner, reading.places, strict=True):
            operands = [value(atom) for atom in equation.invars]
            if any(operand.live for operand in operands):
                results = self._equation(reading, equation, inner, operands, place)
                values.update(zip(equation.outvars, results, strict=True))
        return [value(atom) for atom in jaxpr.outvars]

    def _equation(
        self,
        reading: Reading,
        equation: core.JaxprEqn,
        inner: Sequence[Reading],
        operands: list[Value],
        place: str,
    ) -> Sequence[Value]:
        name = equation.primitive.name
        results = [(reading.terms[variable], _dtype(variable)) for variable in equation.outvars]
        # A custom rule stays whole. So does a loop that could not be unrolled, which no output needs.
        if not inner or name in CUSTOM_GRADIENTS or (name == "while" and not _has_ended(inner[-1])):
            run = functools.partial(_run, Equation(reading.jaxpr, equation))
            rule = rule_at(reading, equation, place, self._zeros)
            return self._step(name, Step(run, operands, rule), results)
        if name == "scan":
            return self._scan(equation, inner, operands, results)
        if name == "while":
            tested = equation.params["cond_nconsts"]
            end = tested + equation.params["body_nconsts"]
            carry = operands[end:]
            for turn in inner[1::2]:
                carry = self._call(turn, [*operands[tested:end], *carry])
            return carry
        return self._call(inner[0], operands[1:] if name == "cond" else operands)

    def _scan(
        self,
        equation: core.JaxprEqn,
        turns: Sequence[Reading],
        operands: list[Value],
        results: Sequence[tuple[Term, np.dtype]],
    ) -> list[Value]:
        whole, carried = scan_counts(equation)
        shared, carry = operands[: whole - carried], operands[whole - carried : whole]
        indices = range(len(turns))[:: -1 if equation.params["reverse"] else 1]
        rows = {}
        for index, turn in zip(indices, turns, strict=True):
            sliced: list[Value] = []
            for x, variable in zip(operands[whole:], turn.jaxpr.invars[whole:], strict=True):
                step = Step(functools.partial(_row, index), [x])
                sliced += self._step(("row", index), step, [(turn.terms[variable], x.dtype)])
            outputs = self._call(turn, [*shared, *carry, *sliced])
            carry, rows[index] = outputs[:carried], outputs[carried:]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        stacks = zip(columns, results[carried:], strict=True)
        return [*carry, *(self._step("stack", Step(_stack, column), [y])[0] for column, y in stacks)]

    def _step(self, name: Hashable, step: Step, results: Sequence[tuple[Term, np.dtype]]) -> Sequence[Value]:
        """Equal steps become one, but for rules: to clip a sum of gradients is not to clip each."""
        live = any(operand.live for operand in step.operands)
        after_rule = step.rule is not None or any(operand.after_rule for operand in step.operands)
        step.results = [Value(term, dtype, live, step, after_rule) for term, dtype in results]
        if step.rule is not None:
            return step.results
        key = name, tuple(x if x.live else x.term.key for x in step.operands), tuple(results)
        return self._steps.setdefault(key, step).results


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which `x` differs between devices, if it keeps track of that."""
    return jax.typeof(x).manual_axis_type.varying


def _run(equation: Equation, *operands: jax.Array) -> Sequence[jax.Array]:
    varying = frozenset().union(*map(varying_axes, operands))
    if not varying:
        return equation(jnp, *operands)
    # The equation was traced outside `shard_map`, so it lacks the casts that JAX's functions add there.
    if (function := jax_function(equation.equation)) is not None:
        return [function(*operands)]
    return equation(
        jnp, *(jax.lax.pcast(x, tuple(varying - varying_axes(x)), to="varying") for x in operands)
    )


def _dtype(atom: core.Var | core.Literal) -> np.dtype:
    # A token has no type.
    return getattr(atom.aval, "dtype", np.dtype(bool))


def _has_ended(test: Reading) -> bool:
    (result,) = test.jaxpr.outvars
    return isinstance(result, core.Literal) or test.terms[result].number == 0


def _row(index: int, x: jax.Array) -> list[jax.Array]:
    return [x[index]]


def _stack(*rows: jax.Array) -> list[jax.Array]:
    return [jnp.stack(rows)]
