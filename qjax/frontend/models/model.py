"""Each way of writing a model, as one function of a flat list of arrays."""

import collections
import dataclasses
import enum
import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import QjaxError
from . import training_switches

MEANS = ("mean", "running_mean", "moving_mean")
VARIANCES = ("var", "variance", "running_var", "running_variance", "moving_var", "moving_variance")
Path = tuple[Any, ...]
Forward = Callable[[Sequence[Any], Sequence[Any]], Any]
"""From the values of all leaves and the tuple of inputs to the outputs."""
Writing = Callable[[Sequence[Any], Sequence[Any]], tuple[Any, dict[int, jax.Array]]]
"""A `Forward` that also gives the new value of each leaf that the call may have written, by position."""


class Role(enum.Enum):
    PARAMETER = "trains by gradient"
    STATISTIC = "follows the data in training, as BatchNorm's mean does"
    BUFFER = "is left alone by training"
    STATE = "is written by each call, and read by the next"


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    path: Path
    value: Any
    role: Role = Role.PARAMETER

    @property
    def trains(self) -> bool:
        return self.role is Role.PARAMETER

    @property
    def is_array(self) -> bool:
        return isinstance(self.value, jax.Array | np.ndarray | np.floating)

    @property
    def is_real(self) -> bool:
        return self.is_array and jnp.issubdtype(self.value.dtype, jnp.floating)

    @property
    def is_kernel(self) -> bool:
        return sum(size > 1 for size in self.value.shape) > 1 and self.path[-1:] not in (("bias",), ("b",))


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    leaves: Sequence[Leaf]
    arrange: Callable[[Collection[int]], Any]
    """From the positions of some leaves to a tree of those positions, under the user's own paths."""
    rebuild: Callable[[Sequence[Any]], Any]
    forwards: Sequence[Forward]
    """Ways to call the model, of which the first that works is used."""
    in_training: Callable[[Forward, Collection[Path]], Writing]
    """From one of `forwards`, and the layers that are frozen, to that call in training mode."""
    writing: Writing | None = None
    """The call for inference, in a library whose models can write to their variables."""
    writable: Collection[int] = ()
    """The positions of the leaves that could be state."""
    declares_roles: bool = False
    """Its library says which leaves train."""

    @functools.cached_property
    def params(self) -> Any:
        """The tree of what trains, with the position of each leaf in place of its value."""
        return self.arrange(self.positions(Role.PARAMETER))

    @functools.cached_property
    def stats(self) -> Any:
        positions = self.positions(Role.STATISTIC, Role.BUFFER)
        return self.arrange(positions) if positions else {}

    def positions(self, *roles: Role) -> set[int]:
        """Of the real-valued leaves that have one of these roles."""
        return {index for index, leaf in enumerate(self.leaves) if leaf.is_real and leaf.role in roles}

    def with_role(self, role: Role, positions: Collection[int]) -> "Model":
        leaves = [
            dataclasses.replace(leaf, role=role) if index in positions else leaf
            for index, leaf in enumerate(self.leaves)
        ]
        return dataclasses.replace(self, leaves=leaves)

    def filled(self, tree: Any) -> Any:
        return jax.tree.map(lambda index: jnp.asarray(self.leaves[index].value, jnp.float32), tree)

    def gather(self, params: Any, stats: Any) -> dict[int, Any]:
        """The real-valued leaves, by position."""
        positions = jax.tree.leaves((self.params, self.stats))
        return dict(zip(positions, jax.tree.leaves((params, stats)), strict=True))

    def values(self, real: Mapping[int, Any]) -> list[Any]:
        """All leaves, in the user's types, with the real-valued ones replaced."""
        return [
            jnp.asarray(real[index], jax.dtypes.canonicalize_dtype(leaf.value.dtype))
            if index in real
            else leaf.value
            for index, leaf in enumerate(self.leaves)
        ]

    def to_model(self, params: Any, stats: Any) -> Any:
        return self.rebuild(self.values(self.gather(params, stats)))

    @functools.cached_property
    def layer_names(self) -> dict[int, str]:
        """For each real-valued leaf, the path of its layer, or its own where siblings could be confused."""
        real = {index: leaf for index, leaf in enumerate(self.leaves) if leaf.is_real}
        kernels = collections.Counter(leaf.path[:-1] for leaf in real.values() if leaf.is_kernel)
        names = {}
        for index, leaf in real.items():
            path = leaf.path[1:] if leaf.path[:1] in (("params",), ("batch_stats",)) else leaf.path
            own = len(path) < 2 or kernels[leaf.path[:-1]] > 1
            names[index] = "/".join(map(str, path if own else path[:-1])) or "params"
        return names


def adapt(model: Any, params: Any) -> Model:
    nnx, linen = (sys.modules.get(name) for name in ("flax.nnx", "flax.linen"))
    owner = getattr(model, "__self__", model)
    if nnx and isinstance(owner, nnx.Module):
        if params is not None:
            raise QjaxError("an NNX module holds its own parameters: call `qjax.trace` without `params`")
        if not callable(model):
            raise QjaxError(f"{type(model).__name__} has no `__call__`: pass the method that runs it")
        return _from_nnx(nnx, owner, _call if owner is model else model.__func__)
    if linen and isinstance(model, linen.Module):
        if params is None:
            raise QjaxError(
                "a Linen module needs its variables: `qjax.trace(module.apply, x, params=variables)`"
            )
        model = model.apply
    if not callable(model):
        raise QjaxError(f"the model is a {type(model).__name__}, and must be a module, a function or a Graph")
    if nnx and isinstance(params, nnx.Module):
        return _from_nnx(nnx, params, model)
    if params is not None:
        return _from_tree(params, [model])
    if not any(Leaf((), leaf).is_real for leaf in jax.tree.leaves(model)):
        return _from_tree({}, [functools.partial(_closure, model)])
    # Equinox modules are written for one example.
    equinox = sys.modules.get("equinox")
    return _from_tree(model, [_mapped, _call] if equinox and isinstance(model, equinox.Module) else [_call])


def _call(model: Any, *inputs: Any) -> Any:
    return training_switches.call(model, *inputs)


def _closure(function: Callable[..., Any], _: Any, *inputs: Any) -> Any:
    return training_switches.call(function, *inputs)


def _mapped(model: Any, *inputs: Any) -> Any:
    return jax.vmap(functools.partial(_call, model))(*inputs)


def _plain(path: Path) -> Path:
    """The keys alone, and without the `.value` of Flax's boxes."""
    if path[-1:] == (jax.tree_util.GetAttrKey("value"),):
        path = path[:-1]
    return tuple(next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)) for key in path)


def _from_tree(tree: Any, functions: Sequence[Callable[..., Any]]) -> Model:
    flat = jax.tree.leaves_with_path(tree)
    structure: Any = jax.tree.structure(tree)
    paths = [_plain(path) for path, _ in flat]
    running = _named_as_statistics(tree, paths)
    leaves = [
        Leaf(path, value, Role.STATISTIC if path in running else Role.PARAMETER)
        for path, (_, value) in zip(paths, flat, strict=True)
    ]

    def arrange(positions: Collection[int]) -> Any:
        kept = (index if index in positions else None for index in range(len(leaves)))
        return _pruned(structure.unflatten(kept), tree)

    def forward(function: Callable[..., Any], values: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return training_switches.call(function, structure.unflatten(values), *inputs)

    def in_training(forward: Forward, frozen: Collection[Path]) -> Writing:
        def writing(values: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, dict[int, jax.Array]]:
            training_switches.refuse_equinox_dropout(tree)
            with training_switches.training(), training_switches.linen_in_training():
                return forward(values, inputs), {}

        return writing

    forwards = [functools.partial(forward, function) for function in functions]
    model = Model(leaves, arrange, structure.unflatten, forwards, in_training)
    linen = sys.modules.get("flax.linen")
    if linen and isinstance(tree, Mapping):
        return _with_linen_collections(linen, model, tree, functions[0])
    return model


def _with_linen_collections(linen: Any, model: Model, variables: Any, function: Callable[..., Any]) -> Model:
    """Linen's collections other than `params` and `batch_stats`, such as `cache`, may be written."""
    bare = function.func if isinstance(function, functools.partial) else function
    is_apply = getattr(bare, "__func__", None) is linen.Module.apply
    model = dataclasses.replace(model, declares_roles=is_apply)
    others = [name for name in variables if name not in ("params", "batch_stats")]
    if not others or not (is_apply or "params" in variables):
        return model

    def run(values: Sequence[Any], inputs: Sequence[Any]) -> Any:
        if is_apply and "mutable" not in getattr(function, "keywords", {}):
            return function(model.rebuild(values), *inputs, mutable=others)[0]
        return training_switches.call(function, model.rebuild(values), *inputs)

    def watched(forward: Forward, values: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
        after: dict[Path, Any] = {}

        def keep_variables(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if not training_switches.is_root(linen, context.module):
                return method(*args, **kwargs)
            before = dict(jax.tree.leaves_with_path(context.module.variables))
            result = method(*args, **kwargs)
            found = jax.tree.leaves_with_path(context.module.variables)
            after.update((_plain(path), value) for path, value in found if value is not before.get(path))
            return result

        with training_switches.traced_anew(), linen.intercept_methods(keep_variables):
            return forward(values, inputs), _written(model.leaves, values, after)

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


def _written(leaves: Sequence[Leaf], before: Sequence[Any], after: Mapping[Path, Any]) -> dict[int, Any]:
    pairs = enumerate(zip(leaves, before, strict=True))
    return {index: after[leaf.path] for index, (leaf, old) in pairs if after.get(leaf.path, old) is not old}


def _named_as_statistics(tree: Any, paths: Sequence[Path]) -> set[Path]:
    """Linen's `batch_stats`, Equinox's state, and a mean and a variance that stand side by side."""
    holders = []
    if equinox := sys.modules.get("equinox"):
        state = equinox.nn.State, equinox.nn.StateIndex
        nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, state))
        holders = [_plain(path) for path, node in nodes if isinstance(node, state)]
    means, variances = ({p[:-1] for p in paths if p and p[-1] in names} for names in (MEANS, VARIANCES))
    return {
        path
        for path in paths
        if "batch_stats" in path
        or any(path[: len(holder)] == holder for holder in holders)
        or (path[:-1] in means and path[:-1] in variances and path[-1] in MEANS + VARIANCES)
    }


def _pruned(tree: Any, original: Any) -> Any:
    """Without the entries of mappings that have lost all their leaves."""
    if not isinstance(tree, Mapping) or len(jax.tree.leaves(tree)) == len(jax.tree.leaves(original)):
        return tree
    kept = (key for key in tree if jax.tree.leaves(tree[key]) or not jax.tree.leaves(original[key]))
    entries = {key: _pruned(tree[key], original[key]) for key in kept}
    return entries if isinstance(tree, dict) else type(tree)(entries)  # type: ignore[call-arg]


def _from_nnx(nnx: Any, module: Any, function: Callable[..., Any]) -> Model:
    definition, state = nnx.split(module)
    structure: Any = jax.tree.structure(state)
    leaves = _nnx_leaves(nnx, state)

    def rebuild(values: Sequence[Any]) -> Any:
        return nnx.merge(definition, structure.unflatten(values))

    def written(copy: Any, values: Sequence[Any]) -> dict[int, jax.Array]:
        for cache in _nnx_leaves(nnx, nnx.state(copy, nnx.Cache)):
            if all(leaf.path != cache.path for leaf in leaves):
                raise QjaxError(
                    f"the model makes its cache {'/'.join(map(str, cache.path))} during the call, so its initial "
                    "state is unknown\n  fix: make the cache before tracing, for a batch of one"
                )
        kept = nnx.state(copy, nnx.Not((nnx.Param, nnx.RngState)))
        return _written(leaves, values, {leaf.path: leaf.value for leaf in _nnx_leaves(nnx, kept)})

    def writing(values: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, dict[int, jax.Array]]:
        copy = rebuild(values)
        copy.eval()
        return function(copy, *inputs), written(copy, values)

    def forward(values: Sequence[Any], inputs: Sequence[Any]) -> Any:
        return writing(values, inputs)[0]

    def in_training(_: Forward, frozen: Collection[Path]) -> Writing:
        def call(values: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, dict[int, jax.Array]]:
            copy = rebuild(values)
            training_switches.set_nnx_to_training(nnx, copy, frozen)
            with training_switches.training():
                return training_switches.call(function, copy, *inputs), written(copy, values)

        return call

    def arrange(positions: Collection[int]) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for index in sorted(positions):
            *parents, name = leaves[index].path
            functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[name] = index
        return tree

    batch_norms = {path for path, layer in nnx.iter_graph(module) if type(layer) is nnx.BatchNorm}
    others = _nnx_leaves(nnx, nnx.state(module, nnx.Not((nnx.Param, nnx.RngState))))
    paths = {leaf.path for leaf in others if leaf.path[:-1] not in batch_norms}
    writable = [index for index, leaf in enumerate(leaves) if leaf.path in paths]
    return Model(leaves, arrange, rebuild, [forward], in_training, writing, writable, declares_roles=True)


def _nnx_leaves(nnx: Any, state: Any) -> list[Leaf]:
    leaves = []
    for path, variable in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        role = Role.STATISTIC if isinstance(variable, nnx.BatchStat) else Role.BUFFER
        role = Role.PARAMETER if isinstance(variable, nnx.Param) else role
        for inner, value in jax.tree.leaves_with_path(variable):
            leaves.append(Leaf(_plain(path) + _plain(inner)[1:], value, role))
    return leaves
