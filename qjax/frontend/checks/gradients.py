"""Compares the graph's gradients with the model's, where the model has gradient rules of its own."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..gradients.gradient_pass import BoundRules, run_in_float
from ..gradients.rules import GradientRules
from ..gradients.tape import Leaves
from ..jaxpr import sources
from ..jaxpr.terms import constants_of
from ..lower.building import Built
from .values import Trial, compiled, plain_settings

_TOLERANCE, _LOW_PRECISION_TOLERANCE = 0.02, 0.3
"""Of the norm of each parameter's gradient."""
_NOISE = 1e-3
"""Of the largest norm. A gradient that is zero by cancellation is rounding error in both."""
_SIZES = (1.0, 1e4)
"""Of the gradients at the outputs. A rule that clips shows itself only on large ones."""

Function = Callable[[Leaves, Sequence[jax.Array]], object]
"""From the real-valued leaves and a batch of flat inputs to the outputs."""


def verified(rules: GradientRules, built: Built, trial: Trial) -> GradientRules:
    """`rules` in a form that gives the model's gradients, or with the reason why none does.

    A net whose rules cannot be kept is still right for inference, so nothing is raised here.
    """
    if not rules.found:
        return rules
    # Operators may share out the gradient of a tie in another way than the model, and after a binary
    # activation all is ties. The tape has no such difference, but is slower.
    forms = rules, dataclasses.replace(rules, replays_all=True)
    tolerance = _LOW_PRECISION_TOLERANCE if built.low_precision else _TOLERANCE
    with plain_settings():
        try:
            expected = _gradients(trial.function, trial)
            if not any(np.isfinite(gradient).all() for gradient in expected[0]):
                return rules.refused("the model's gradient is NaN on test inputs", "make the rule finite")
            for form in forms:
                pairs = zip(expected, _gradients(_as_function(built, form), trial), strict=True)
                if all(_agree(*pair, tolerance) for pair in pairs):
                    return form
        except Exception as error:  # The user's rule may raise anything.
            return rules.refused(
                f"differentiating it raised {type(error).__name__}: {sources.first_line(error)}",
                "it must work under `jax.grad(jax.jit(model))`; pass what it needs as arguments, not by closure",
            )
    return rules.refused(
        "the model's gradient for a batch is not the sum of those for its samples, which qjax runs one by one",
        "keep the rule within one sample, with no norm or mean over axis 0; or do that step in the optimizer",
    )


def _as_function(built: Built, rules: GradientRules) -> Function:
    graph, terms = built.graph, list(built.trained.values())

    def function(leaves: Leaves, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        trained = dict(zip(built.trained, constants_of(terms, leaves), strict=True))
        constants = {t: trained.get(t.name, t.data) for t in graph.tensors if t.data is not None}

        def sample(*flat: jax.Array) -> list[jax.Array]:
            values = {t: x.astype(t.dtype)[None] for t, x in zip(graph.inputs, flat, strict=True)}
            return run_in_float(graph, constants | values, graph.outputs, BoundRules(rules, leaves))

        return jax.vmap(sample)(*inputs)

    return function


def _gradients(function: Function, trial: Trial) -> list[list[np.ndarray]]:
    """For each of `_SIZES`, the gradients of a random sum of the outputs: for the leaves, then the inputs."""

    def total(leaves: Leaves, inputs: Sequence[jax.Array], size: jax.Array) -> jax.Array:
        random = np.random.default_rng(0)
        results = jax.tree.leaves(function(leaves, inputs))
        outputs = [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]
        parts = [y.astype(np.float32).ravel() @ random.standard_normal(y.size, np.float32) for y in outputs]
        return size * sum(parts)

    jitted = jax.jit(jax.grad(total, (0, 1), allow_int=True))
    gradient = compiled(jitted.lower(trial.leaves, trial.inputs, np.float32(1)))
    results = [jax.tree.leaves(gradient(trial.leaves, trial.inputs, np.float32(size))) for size in _SIZES]
    return [[np.asarray(x, np.float64) for x in flat if x.dtype != jax.dtypes.float0] for flat in results]


def _agree(expected: Sequence[np.ndarray], found: Sequence[np.ndarray], tolerance: float) -> bool:
    pairs = [(x, y) for x, y in zip(expected, found, strict=True) if np.isfinite(x).all()]
    noise = _NOISE * max((np.linalg.norm(x) for x, _ in pairs), default=0)
    return all(np.linalg.norm(y - x) <= tolerance * (np.linalg.norm(x) + noise) for x, y in pairs)
