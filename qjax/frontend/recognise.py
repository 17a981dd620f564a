"""From a user's model to a float graph that computes the same."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import core

from ..errors import QjaxError
from ..typing import PyTree
from .checks.gradients import verified
from .checks.values import verify
from .gradients.rules import read_rules
from .jaxpr import sources
from .jaxpr.reading import Reader
from .jaxpr.terms import Term, held_as
from .layer_results import layer_results
from .lower.building import build
from .lower.constants import Constants
from .models.adapt import adapt, has_keras
from .models.calls import Forward
from .models.model import Model, Role
from .models.streaming import with_state_passed
from .models.tracing import Inputs, first_that_traces, flat_function, input_terms, leaf_terms
from .patterns.statistics import leaf_behind, with_statistics_found
from .recognised import Recognised
from .training_mode.reading import Training


def recognise(model: object, inputs: Sequence[PyTree], params: PyTree = None) -> Recognised:
    """Read a model at batch 1, and check the result against it on random inputs.

    ```python
    graph = recognise(model, [x[:1]]).graph
    ```

    Args:
        model: A module, a function of `inputs`, or a function of `params` and `inputs`.
        inputs: An example of each argument. Axis 0 is the batch.
        params: The first argument of `model`, if it takes its parameters.
    """
    examples = Inputs.of(inputs)
    adapted = adapt(model, params, examples)
    found = _recognised(*with_state_passed(adapted, examples.named(adapted.input_names)))

    @functools.cache
    def version_1() -> Recognised:
        earlier = adapted.version_1() if adapted.version_1 else adapted
        return _recognised(dataclasses.replace(earlier, declares_roles=True, expands_nets=True), examples, [])

    same_params = len(jax.tree.leaves(found.params)) == len(jax.tree.leaves(adapted.params))
    if adapted.version_1 or found.state or found.calls_nets or not same_params:
        return dataclasses.replace(found, version_1=version_1)
    return found


def _recognised(model: Model, inputs: Inputs, state: Sequence[np.ndarray]) -> Recognised:
    forward, jaxpr, results = first_that_traces(model, inputs)
    caller, reader = sources.of_caller(), Reader(model.expands_nets)
    given = input_terms(inputs.abstract(1), caller)
    args = leaf_terms(model) + given
    outputs = reader.read(jaxpr, args, caller)
    _require_outputs(outputs, results, caller)
    model = _with_frozen_found(with_statistics_found(model, outputs), forward, inputs, jaxpr)
    built = build(model, inputs.names, given, outputs, reader.low_precision)
    trial = verify(built, model, flat_function(model, forward, inputs), inputs)
    rules = read_rules(model, jaxpr, args, reader, built, caller)
    out_tree = jax.tree.structure(results)
    return Recognised(
        graph=built.graph,
        params=model.filled(model.params),
        stats=model.filled(model.stats),
        constants=Constants(model, built.trained),
        to_model=model.to_model,
        in_tree=jax.tree_util.treedef_children(inputs.tree)[0] if state else inputs.tree,
        out_tree=jax.tree_util.treedef_children(out_tree)[0] if state else out_tree,
        rules=verified(rules, built, trial),
        state=tuple(first.astype(held_as(jax.dtypes.canonicalize_dtype(first.dtype))) for first in state),
        output_names=model.output_names,
        layer_results=layer_results(reader, built) if model.scopes_layers else {},
        calls_nets=reader.calls_nets,
        training=Training(model, forward, inputs, built.graph, caller),
    )


def _with_frozen_found(model: Model, forward: Forward, inputs: Inputs, jaxpr: core.ClosedJaxpr) -> Model:
    """`model`, in which no array trains that it gives to Keras in place of a variable that does not."""
    if model.declares_roles or not has_keras() or not model.positions(Role.PARAMETER):
        return model
    from .models.keras_stateless import not_trainable

    found = set(map(leaf_behind, not_trainable(model, forward, inputs, jaxpr)))
    return model.with_role(Role.FROZEN, model.positions(Role.PARAMETER) & found)


def _require_outputs(outputs: Sequence[Term], results: PyTree, caller: str) -> None:
    if not outputs:
        raise QjaxError(f"{caller}  the model returns no array")
    for (path, _), term in zip(jax.tree.leaves_with_path(results), outputs, strict=True):
        if not term.live:
            raise QjaxError(
                f"{caller}  output{jax.tree_util.keystr(path)} does not depend on any input\n"
                "  fix: return only what is computed from the inputs, and no state or statistics"
            )
