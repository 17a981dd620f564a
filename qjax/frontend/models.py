"""Each way of writing a model, as one function of a flat list of arrays."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import QjaxError

MEANS = ("mean", "running_mean", "moving_mean")
VARIANCES = ("var", "variance", "running_var", "running_variance", "moving_var", "moving_variance")
_MOMENTUM = 0.99
Path = tuple[Any, ...]
Forward = Callable[[Sequence[Any], Sequence[Any]], Any]
"""From the values of all leaves and the tuple of inputs to the outputs."""


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    path: Path
    value: Any
    trains: bool
    momentum: float = _MOMENTUM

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
    params: Any
    """The tree of what trains, with the position of each leaf in place of its value."""
    stats: Any
    rebuild: Callable[[Sequence[Any]], Any]
    forwards: Sequence[Forward]
    """Ways to call the model, of which the first that works is used."""
    with_dropout: Forward | None = None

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
    if not any(Leaf((), leaf, True).is_real for leaf in jax.tree.leaves(model)):
        return _from_tree({}, [lambda _, *inputs: model(*inputs)])
    # Equinox modules are written for one example.
    equinox = sys.modules.get("equinox")
    return _from_tree(model, [_mapped, _call] if equinox and isinstance(model, equinox.Module) else [_call])


def _call(model: Any, *inputs: Any) -> Any:
    return model(*inputs)


def _mapped(model: Any, *inputs: Any) -> Any:
    return jax.vmap(model)(*inputs)


def _plain(path: Path) -> Path:
    """The keys alone, and without the `.value` of Flax's boxes."""
    if path[-1:] == (jax.tree_util.GetAttrKey("value"),):
        path = path[:-1]
    return tuple(next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)) for key in path)


def _from_tree(tree: Any, functions: Sequence[Callable[..., Any]]) -> Model:
    flat = jax.tree.leaves_with_path(tree)
    structure: Any = jax.tree.structure(tree)
    paths = [_plain(path) for path, _ in flat]
    running = _running_statistics(tree, paths)
    leaves = [Leaf(path, value, path not in running) for path, (_, value) in zip(paths, flat, strict=True)]

    def positions(trains: bool) -> Any:
        kept = (
            index if leaf.is_real and leaf.trains == trains else None for index, leaf in enumerate(leaves)
        )
        return _pruned(structure.unflatten(kept), tree)

    forwards = [lambda values, inputs, f=f: f(structure.unflatten(values), *inputs) for f in functions]
    return Model(leaves, positions(True), positions(False) if running else {}, structure.unflatten, forwards)


def _running_statistics(tree: Any, paths: Sequence[Path]) -> set[Path]:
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
    layers = dict(nnx.iter_graph(module))
    leaves = []
    for path, variable in jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        path, parts = _plain(path), jax.tree.leaves_with_path(variable)
        momentum = getattr(layers.get(path[:-1]), "momentum", _MOMENTUM)
        for inner, value in parts:
            leaves.append(Leaf(path + _plain(inner)[1:], value, isinstance(variable, nnx.Param), momentum))

    def rebuild(values: Sequence[Any]) -> Any:
        return nnx.merge(definition, structure.unflatten(values))

    def forward(values: Sequence[Any], inputs: Sequence[Any], dropout: bool = False) -> Any:
        copy = rebuild(values)
        copy.eval()
        for layer in _dropping(nnx, copy) if dropout else ():
            layer.deterministic = False
            if layer.rngs is None:
                layer.rngs = nnx.data(nnx.Rngs(0))
        return function(copy, *inputs)

    def positions(trains: bool) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for index, leaf in enumerate(leaves):
            if leaf.is_real and leaf.trains == trains:
                functools.reduce(lambda node, key: node.setdefault(key, {}), leaf.path[:-1], tree)[
                    leaf.path[-1]
                ] = index
        return tree

    with_dropout = functools.partial(forward, dropout=True) if _dropping(nnx, module) else None
    return Model(leaves, positions(True), positions(False), rebuild, [forward], with_dropout)


def _dropping(nnx: Any, module: Any) -> list[Any]:
    return [
        layer
        for _, layer in nnx.iter_graph(module)
        if (isinstance(layer, nnx.Dropout) and layer.rate > 0)
        or (isinstance(layer, nnx.MultiHeadAttention) and layer.dropout_rate > 0)
    ]
