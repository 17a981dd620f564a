"""Flax Linen, whose modules are watched and switched by intercepting their methods."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping

import jax
from flax import linen
from flax.core.scope import LazyRng
from flax.linen.module import InterceptorContext

from ...errors import QjaxError
from ...typing import Array, PyTree
from . import switches
from .calls import Arguments, Forward, Function, Values, Writing, Written
from .model import Model, Path, changed_leaves, plain_path

_KEY_ARGUMENTS = {linen.Dropout: "rng", linen.MultiHeadDotProductAttention: "dropout_rng"}
"""The layers that drop values, and the argument that takes the key."""


def as_function(model: object, params: PyTree) -> object:
    """A module's `apply`. Any other model stays as it is."""
    if not isinstance(model, linen.Module):
        return model
    if params is None:
        raise QjaxError("a Linen module needs its variables: `qjax.trace(module.apply, x, params=variables)`")
    return model.apply


def extended(model: Model, variables: PyTree, function: Function) -> Model:
    """`model`, in whose training mode every Linen BatchNorm is live and every dropout is on."""

    def in_training(forward: Forward, frozen: Collection[Path]) -> Writing:
        return linen.intercept_methods(_switch)(model.in_training(forward, frozen))

    switched = dataclasses.replace(model, in_training=in_training)
    return _with_collections(switched, variables, function) if isinstance(variables, Mapping) else switched


def _with_collections(model: Model, variables: Collection[str], function: Function) -> Model:
    """Collections other than `params` and `batch_stats`, such as `cache`, may be written."""
    bare = function.func if isinstance(function, functools.partial) else function
    is_apply = getattr(bare, "__func__", None) is linen.Module.apply
    model = dataclasses.replace(model, declares_roles=is_apply)
    others = [name for name in variables if name not in ("params", "batch_stats")]
    if not others or not (is_apply or "params" in variables):
        return model

    def run(values: Values, inputs: Arguments) -> PyTree:
        if is_apply and "mutable" not in getattr(function, "keywords", {}):
            results = function(model.rebuild(values), *inputs, mutable=others)
            assert isinstance(results, tuple)  # The outputs, and the collections.
            return results[0]
        return switches.call(function, model.rebuild(values), *inputs)

    def watched(forward: Forward, values: Values, inputs: Arguments) -> Written:
        after: dict[Path, Array] = {}
        with switches.traced_anew(), linen.intercept_methods(functools.partial(_note_writes, after)):
            return forward(values, inputs), changed_leaves(model.leaves, values, after)

    def in_training(forward: Forward, frozen: Collection[Path]) -> Writing:
        call = model.in_training(forward, frozen)
        return functools.partial(watched, lambda values, inputs: call(values, inputs)[0])

    return dataclasses.replace(
        model,
        forwards=[run],
        in_training=in_training,
        writing=functools.partial(watched, run),
        writable=[index for index, leaf in enumerate(model.leaves) if leaf.path[0] in others],
    )


def _is_root(module: linen.Module) -> bool:
    return module.scope is not None and not module.path and not isinstance(module.parent, linen.Module)


def _note_writes(
    written: dict[Path, Array], method: Function, args: tuple, kwargs: dict, context: InterceptorContext
) -> PyTree:
    if not _is_root(context.module):
        return method(*args, **kwargs)
    before = dict(jax.tree.leaves_with_path(context.module.variables))
    result = method(*args, **kwargs)
    after = jax.tree.leaves_with_path(context.module.variables)
    written.update((plain_path(path), value) for path, value in after if value is not before.get(path))
    return result


def _switch(method: Function, args: tuple, kwargs: dict, context: InterceptorContext) -> PyTree:
    # `apply` runs copies of the user's modules, so these may be changed.
    assert isinstance(context.orig_method, functools.partial)
    module, own = context.module, inspect.unwrap(context.orig_method.func)
    bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
    given = bound.arguments
    if own is inspect.unwrap(linen.BatchNorm.__call__):
        object.__setattr__(module, "use_running_average", None)
        mean: jax.Array = module.get_variable("batch_stats", "mean")
        variance: jax.Array = module.get_variable("batch_stats", "var")
        x = switches.marked_for_flax(module, given["x"], mean, variance, True, given.get("mask"))
        return method(x, True)
    for kind, key in _KEY_ARGUMENTS.items():
        if own is inspect.unwrap(kind.__call__):
            object.__setattr__(module, "deterministic", None)
            given.update({"deterministic": False, key: jax.random.key(switches.ANY_KEY)})
            return method(*bound.args, **bound.kwargs)
    if _is_root(module):
        _switch_root(module, bound)
    return method(*bound.args, **bound.kwargs)


def _switch_root(module: linen.Module, bound: inspect.BoundArguments) -> None:
    """Turn the model's own switch, for what it does only in training, and give it a key for that."""
    assert module.scope is not None
    # Linen falls back on the stream `params` for any other.
    module.scope.rngs.setdefault("params", LazyRng.create(jax.random.key(switches.ANY_KEY)))
    module.scope.rng_counters.setdefault("params", 0)
    bound.apply_defaults()
    for name, value in switches.FLAGS.items():
        if isinstance(bound.arguments.get(name), bool):
            bound.arguments[name] = value
        if isinstance(getattr(module, name, None), bool):
            object.__setattr__(module, name, value)
