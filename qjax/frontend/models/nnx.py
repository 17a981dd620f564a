"""Flax NNX. Each call runs on a copy of the module, so the user's is never changed."""

import functools
from collections.abc import Collection, Sequence

import jax
from flax import nnx

from ...errors import QjaxError
from ...typing import PyTree
from . import switches
from .calls import Arguments, Forward, Function, Values, Writing, Written
from .model import Leaf, Model, Path, Role, changed_leaves, nested_positions, plain_path

_FLAGS = ("deterministic", "use_running_average")
_OTHER_VARIABLES = nnx.Not((nnx.Param, nnx.RngState))


def adapt(model: object, params: PyTree) -> Model | None:
    """For a module, a method of one, or a function whose `params` are one. None for any other model."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nnx.Module):
        return _from_module(params, model) if isinstance(params, nnx.Module) and callable(model) else None
    if params is not None:
        raise QjaxError("an NNX module holds its own parameters: call `qjax.trace` without `params`")
    if not callable(model):
        raise QjaxError(f"{type(model).__name__} has no `__call__`: pass the method that runs it")
    return _from_module(owner, getattr(model, "__func__", switches.call))


def _from_module(module: nnx.Module, function: Function) -> Model:
    definition, state = nnx.split(module)
    structure, leaves = jax.tree.structure(state), _leaves(state)

    def rebuild(values: Values) -> nnx.Module:
        return nnx.merge(definition, jax.tree.unflatten(structure, values))

    def run(copy: nnx.Module, values: Values, inputs: Arguments) -> Written:
        outputs = switches.call(function, copy, *inputs)
        _require_no_new_cache(copy, leaves)
        after = {leaf.path: leaf.value for leaf in _leaves(nnx.state(copy, _OTHER_VARIABLES))}
        return outputs, changed_leaves(leaves, values, after)

    def writing(values: Values, inputs: Arguments) -> Written:
        copy = rebuild(values)
        copy.eval()
        return run(copy, values, inputs)

    def in_training(_: Forward, frozen: Collection[Path]) -> Writing:
        def call(values: Values, inputs: Arguments) -> Written:
            copy = rebuild(values)
            _set_to_training(copy, frozen)
            with switches.training():
                return run(copy, values, inputs)

        return call

    arrange = functools.partial(nested_positions, leaves)
    batch_norms = {path for path, layer in nnx.iter_graph(module) if type(layer) is nnx.BatchNorm}
    others = _leaves(nnx.state(module, _OTHER_VARIABLES))
    paths = {leaf.path for leaf in others if leaf.path[:-1] not in batch_norms}
    writable = [index for index, leaf in enumerate(leaves) if leaf.path in paths]
    forwards = [lambda values, inputs: writing(values, inputs)[0]]
    return Model(leaves, arrange, rebuild, forwards, in_training, writing, writable, declares_roles=True)


def _leaves(state: PyTree) -> list[Leaf]:
    leaves = []
    for path, variable in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        role = Role.STATISTIC if isinstance(variable, nnx.BatchStat) else Role.BUFFER
        role = Role.PARAMETER if isinstance(variable, nnx.Param) else role
        for inner, value in jax.tree.leaves_with_path(variable):
            leaves.append(Leaf(plain_path(path) + plain_path(inner)[1:], value, role))
    return leaves


def _require_no_new_cache(module: nnx.Module, before: Sequence[Leaf]) -> None:
    for cache in _leaves(nnx.state(module, nnx.Cache)):
        if all(leaf.path != cache.path for leaf in before):
            raise QjaxError(
                f"the model makes its cache {'/'.join(map(str, cache.path))} during the call, so its initial "
                "state is unknown\n  fix: make the cache before tracing, for a batch of one"
            )


def _set_to_training(module: nnx.Module, frozen: Collection[Path]) -> None:
    """As `module.train()`; but if part of it is in training mode already, the rest was frozen on purpose."""
    layers = {path: layer for path, layer in nnx.iter_graph(module) if isinstance(layer, nnx.Module)}
    flags = [(layer, flag) for layer in layers.values() for flag in _FLAGS if hasattr(layer, flag)]
    partly = any(getattr(layer, flag) is False for layer, flag in flags)
    for layer, flag in flags:
        if not partly or getattr(layer, flag) is None:
            setattr(layer, flag, False)
    for seed, (path, layer) in enumerate(layers.items()):
        if path in frozen:
            layer.eval()
        if isinstance(layer, nnx.BatchNorm):
            kind: type = type(layer)
            object.__setattr__(layer, "__class__", _with_marking(kind))
        if isinstance(layer, nnx.Dropout | nnx.MultiHeadAttention) and layer.rngs is None:
            layer.rngs = nnx.data(nnx.Rngs(seed).dropout)


class _Marking(nnx.BatchNorm):
    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        x = switches.marked_for_flax(self, x, self.mean[...], self.var[...], not frozen, mask)
        return super().__call__(x, True)


@functools.cache
def _with_marking(kind: type) -> type:
    """`kind` with the mark just before Flax's own call, so that a subclass's call still runs round it."""
    return _Marking if kind is nnx.BatchNorm else type(kind.__name__, (kind, _Marking), {})
