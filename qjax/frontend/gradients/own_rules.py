"""Finds the equations whose gradient is not what the graph's operators would give."""

import dataclasses
import os
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ...core.jaxprs import CUSTOM_GRADIENTS
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.graph_calls import GraphCall
from ..jaxpr.reading import Position, Reader, Visit
from ..jaxpr.terms import REAL, Term, compute, ordered
from ..models.model import Model

_JAX = os.path.dirname(jax.__file__) + os.sep
_JAX_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "logaddexp": jnp.logaddexp,
}
"""The common functions that JAX gives a rule."""
_PIECEWISE = ("abs", "clamp", "max", "min", "select_n")
_PRODUCTS = ("mul", "matmul", "conv", "transpose_conv")


@dataclasses.dataclass(frozen=True)
class Rule:
    kind: Literal["stop_gradient", "custom_jvp", "custom_vjp", "subgradient"]
    """A subgradient is no rule of the model's. It is a point, met too often to ignore, at which a function
    is not differentiable, and the graph's operators choose another slope than JAX does."""
    source: str


class _Zeros:
    """The terms that are zero for every input, with the parameters as they are."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._known: dict[Term, bool] = {}

    def __contains__(self, root: Term) -> bool:
        if root.fixed:
            return root.number == 0
        for term in ordered([root], lambda term: not term.fixed and term not in self._known):
            self._known[term] = term.dtype == REAL and self._is_zero(term)
        return self._known[root]

    def _is_zero(self, term: Term) -> bool:
        if term.op == "leaf":
            return not np.asarray(self._model.leaves[term["index"]].value).any()
        operands = [arg in self for arg in term.args if arg.dtype == REAL]
        if term.op in _PRODUCTS:
            return any(operands)
        if term.op == "div":
            return operands[0]
        if term.op in ELEMENTWISE and len(term.args) == 1 and operands == [True]:
            return not compute(term, np, [np.zeros(1)], REAL).any()
        return bool(operands) and all(operands)


def rules_in(reader: Reader, model: Model) -> dict[Position, Rule]:
    """On activations or on parameters. What lies inside a custom rule does not count."""
    zeros, found = _Zeros(model), {}
    for visit in reader.visits:
        is_inside = any(caller.primitive.name in CUSTOM_GRADIENTS for caller in visit.callers)
        if not is_inside and (rule := _rule_at(visit, reader, zeros)):
            found[visit.position] = rule
    return found


def _rule_at(visit: Visit, reader: Reader, zeros: _Zeros) -> Rule | None:
    results = reader.results[visit.position]
    if all(term.fixed for term in visit.args):
        return None
    if is_own_rule(visit.equation, reader.expands_nets):
        if visit.name == "stop_gradient":
            return Rule("stop_gradient", visit.source)
        return Rule("custom_jvp" if "jvp" in visit.name else "custom_vjp", visit.source)
    live = [term for term in visit.args if term.live]
    if visit.name == "custom_jvp_call":
        # Softplus is smooth, but the graph makes it of a ReLU and an absolute value.
        differs = bool(live) and jax_function(visit.equation) is jnp.logaddexp
    else:
        # `jnp.maximum(x, 0)` has half a slope at zero, which lets a layer of zeros train. ReLU has none.
        differs = visit.name in _PIECEWISE and any(term in zeros for term in live) and results[0] not in live
    return Rule("subgradient", visit.source) if differs else None


def is_own_rule(equation: core.JaxprEqn, expands_nets: bool = False) -> bool:
    """JAX's functions have rules too. Those equal the derivative, and do not count.

    The call of a net with rules counts as one rule, unless the reader `expands_nets` and meets them itself.
    """
    name = equation.primitive.name
    if not expands_nets and (call := GraphCall.on(equation)):
        return call.has_rules
    if name == "stop_gradient":
        return not _stabilises_a_softmax(equation)
    return name in CUSTOM_GRADIENTS and not (name == "custom_jvp_call" and _is_jaxs_derivative(equation))


def jax_function(equation: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    """The function of JAX's that the equation calls, if it is a common one with a rule."""
    if equation.primitive.name != "custom_jvp_call" or not _is_jaxs_derivative(equation):
        return None
    return _JAX_FUNCTIONS.get(_body(equation).debug_info.func_name)


def _stabilises_a_softmax(equation: core.JaxprEqn) -> bool:
    frames = equation.source_info.traceback
    if frames is None:
        return False
    for code in frames.raw_frames()[0]:
        if not code.co_filename.startswith(_JAX):
            break
        if code.co_name in ("softmax", "log_softmax", "logsumexp"):
            return True
    return False


def _body(equation: core.JaxprEqn) -> core.Jaxpr:
    return equation.params["call_jaxpr"].jaxpr


def _is_jaxs_derivative(equation: core.JaxprEqn) -> bool:
    function, derivative = _body(equation).debug_info, equation.params["jvp_jaxpr_fun"].debug_info
    if not all((info.func_filename or "").startswith(_JAX) for info in (function, derivative)):
        return False
    if not derivative.func_filename.endswith("custom_derivatives.py"):
        return True
    # `defjvps` hides whose rule it is. A rule of the user's round JAX's ReLU has JAX's own inside it.
    is_wrapped = any(inner.primitive.name in CUSTOM_GRADIENTS for inner in _body(equation).eqns)
    return function.func_name in _JAX_FUNCTIONS and not is_wrapped
