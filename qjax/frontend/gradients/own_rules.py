"""Finds the equations whose gradient is not what the graph's operators would give."""

import dataclasses
import os
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.reading import CUSTOM_GRADIENTS, Reading
from ..jaxpr.terms import REAL, Term, compute, ordered
from ..models.model import Model

_JAX = os.path.dirname(jax.__file__) + os.sep
_JAX_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "logaddexp": jnp.logaddexp,
}
"""The common functions that JAX gives a rule."""
_KINKED = ("abs", "clamp", "max", "min", "select_n")
_PRODUCTS = ("mul", "matmul", "conv", "transpose_conv")


@dataclasses.dataclass(frozen=True)
class Rule:
    kind: Literal["stop_gradient", "custom_jvp", "custom_vjp", "kink"]
    """A kink is no rule of the model's. It is a point, met too often to ignore, at which the graph's
    operators have another slope than the model's function."""
    source: str


class Zeros:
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


def rules_in(reading: Reading, zeros: Zeros) -> list[Rule]:
    """On activations or on parameters."""
    found = []
    for equation, inner, place in zip(reading.jaxpr.eqns, reading.inner, reading.places, strict=True):
        if (rule := rule_at(reading, equation, place, zeros)) is not None:
            found.append(rule)
        elif equation.primitive.name not in CUSTOM_GRADIENTS:
            found += [rule for nested in inner for rule in rules_in(nested, zeros)]
    return list(dict.fromkeys(found))


def rule_at(reading: Reading, equation: core.JaxprEqn, source: str, zeros: Zeros) -> Rule | None:
    name = equation.primitive.name
    operands = [reading.terms[atom] for atom in equation.invars if isinstance(atom, core.Var)]
    if all(term.fixed for term in operands):
        return None
    if is_own_rule(equation):
        kind: Literal["custom_jvp", "custom_vjp"] = "custom_jvp" if "jvp" in name else "custom_vjp"
        return Rule("stop_gradient" if name == "stop_gradient" else kind, source)
    live = [term for term in operands if term.live]
    if name == "custom_jvp_call":
        # Softplus is smooth, but the graph makes it of a ReLU and an absolute value.
        is_kinked = bool(live) and jax_function(equation) is jnp.logaddexp
    else:
        # `jnp.maximum(x, 0)` has half a slope at zero, which lets a layer of zeros train. ReLU has none.
        at_zero = name in _KINKED and any(term in zeros for term in live)
        is_kinked = at_zero and reading.terms[equation.outvars[0]] not in live
    return Rule("kink", source) if is_kinked else None


def is_own_rule(equation: core.JaxprEqn) -> bool:
    """JAX's functions have rules too. Those equal the derivative, and do not count."""
    name = equation.primitive.name
    if name == "stop_gradient":
        return not _steadies_a_softmax(equation)
    return name in CUSTOM_GRADIENTS and not (name == "custom_jvp_call" and _is_jaxs_derivative(equation))


def jax_function(equation: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    """The function of JAX's that the equation calls, if it is a common one with a rule."""
    if equation.primitive.name != "custom_jvp_call" or not _is_jaxs_derivative(equation):
        return None
    return _JAX_FUNCTIONS.get(_body(equation).debug_info.func_name)


def _steadies_a_softmax(equation: core.JaxprEqn) -> bool:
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
