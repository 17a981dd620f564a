"""Haiku, whose transformed functions take parameters, perhaps state, and perhaps a key."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from ...errors import QjaxError
from ...typing import Array, PyTree
from . import switches
from .calls import Arguments, Forward, Function, Values, Writing, Written
from .model import Leaf, Model, Path, Role, changed_leaves, nested_positions, plain_path
from .pytree import from_pytree

_AVERAGES = ("mean_ema", "var_ema")
"""The modules in which a BatchNorm keeps its statistics."""


def adapt(model: object, params: PyTree) -> Model | None:
    """For a transformed function or its `apply`. None for any other model."""
    apply = model.apply if isinstance(model, hk.Transformed | hk.TransformedWithState) else model
    bare = apply.func if isinstance(apply, functools.partial) and not apply.args else apply
    if not (callable(apply) and inspect.isfunction(bare) and bare.__module__.startswith("haiku.")):
        return None
    leading = [*inspect.signature(bare).parameters][:3]
    has_state = leading[1:2] == ["state"]
    has_key = leading[1 + has_state : 2 + has_state] == ["rng"]
    is_pair = isinstance(params, tuple | list) and len(params) == 2
    if params is None or is_pair != has_state:
        given = "(params, state)" if has_state else "params"
        raise QjaxError(f"this Haiku function needs what `init` gave: `qjax.trace(f, x, params={given})`")

    def function(variables: PyTree, *inputs: PyTree) -> PyTree:
        first = [*variables] if isinstance(variables, tuple | list) else [variables]
        if has_key:
            first.append(jax.random.key(switches.ANY_KEY))
        bound = functools.partial(apply, *first)
        return switches.call(functools.partial(bound, **_unset_switches(bound, len(inputs))), *inputs)

    model = from_pytree(params, [function])
    return extended(_with_state(model) if has_state else model)


def _unset_switches(function: Function, given: int) -> dict[str, bool]:
    """Haiku's models often have an `is_training` without a default. These are the values for inference."""
    left = [*inspect.signature(function).parameters.values()][given:]
    return {
        p.name: not switches.FLAGS[p.name] for p in left if p.name in switches.FLAGS and p.default is p.empty
    }


def _with_state(model: Model) -> Model:
    """From the model of the pair `(params, state)`, which returns the outputs and the new state."""
    leaves = []
    for leaf in model.leaves:
        role = Role.STATISTIC if _is_of_batch_norm(leaf.path) else Role.BUFFER
        leaves.append(Leaf(leaf.path[1:], leaf.value, role if leaf.path[0] else Role.PARAMETER))

    def writing(values: Values, inputs: Arguments) -> Written:
        results = model.forwards[0](values, inputs)
        assert isinstance(results, tuple)
        after = {(1, *plain_path(path)): value for path, value in jax.tree.leaves_with_path(results[1])}
        return results[0], changed_leaves(model.leaves, values, after)

    return Model(
        leaves,
        functools.partial(nested_positions, leaves),
        model.rebuild,
        [lambda values, inputs: writing(values, inputs)[0]],
        lambda forward, frozen: switches.training()(writing),
        writing,
        [index for index, leaf in enumerate(leaves) if leaf.role is Role.BUFFER],
        declares_roles=True,
    )


def _is_of_batch_norm(path: Path) -> bool:
    return len(path) > 1 and str(path[-2]).endswith(_AVERAGES)


def extended(model: Model) -> Model:
    """`model`, in whose training mode each BatchNorm that is called with `is_training=True` is live."""

    def in_training(forward: Forward, frozen: Collection[Path]) -> Writing:
        call = model.in_training(forward, frozen)

        def intercepted(values: Values, inputs: Arguments) -> Written:
            with hk.intercept_methods(_switch):
                return call(values, inputs)

        return intercepted

    def rebuild(values: Values) -> PyTree:
        return model.rebuild(_with_sums_in_step(model.leaves, values))

    return dataclasses.replace(model, in_training=in_training, rebuild=rebuild)


def _switch(method: Function, args: tuple, kwargs: Mapping[str, object], context: hk.MethodContext) -> PyTree:
    layer = context.module
    if context.orig_class is not hk.BatchNorm or context.method_name != "__call__":
        return method(*args, **kwargs)
    assert isinstance(layer, hk.BatchNorm)
    given = inspect.signature(hk.BatchNorm.__call__).bind(layer, *args, **kwargs).arguments
    # A call for inference may be frozen on purpose, or beyond qjax's switches. `batch_norms` must say which.
    if not given["is_training"]:
        return method(*args, **kwargs)
    x = given["inputs"]
    features = (
        [layer.channel_index] if layer.axis is None else [a for a in range(x.ndim) if a not in layer.axis]
    )
    x = switches.marked(
        x,
        layer.mean_ema.average,
        layer.var_ema.average,
        None,
        live=True,
        momentum=layer.mean_ema.decay,
        axes=features,
        axis_names=layer.cross_replica_axis,
    )
    return method(x, False, scale=given.get("scale"), offset=given.get("offset"))


def _with_sums_in_step(leaves: Sequence[Leaf], values: Values) -> Values:
    """Haiku derives a running `average` from a `hidden` sum, so it would forget one that moved by itself."""
    positions, updated = {leaf.path: index for index, leaf in enumerate(leaves)}, list(values)
    for path, index in positions.items():
        hidden = positions.get((*path[:-1], "hidden"))
        if _is_of_batch_norm(path) and path[-1] == "average" and hidden is not None:
            before, now = leaves[index].value, jnp.asarray(values[index])
            share = _size(leaves[hidden].value) / (_size(before) or 1)
            updated[hidden] = jnp.where(now == before, jnp.asarray(values[hidden]), now * share)
    return updated


def _size(values: Array) -> float:
    return float(np.abs(np.asarray(values, np.float64)).sum())
