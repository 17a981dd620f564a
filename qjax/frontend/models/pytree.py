"""A function of a pytree of parameters, which is how most libraries can be called."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import jax

from ...typing import PyTree
from . import switches
from .calls import Arguments, Forward, Function, Values, Writing, Written
from .model import MEANS, VARIANCES, Leaf, Model, Path, Role, plain_path


def from_pytree(tree: PyTree, functions: Sequence[Function]) -> Model:
    """Each of `functions` is a way to call the model: `function(tree, *inputs)`."""
    flat, structure = jax.tree.flatten_with_path(tree)
    paths = [plain_path(path) for path, _ in flat]
    running = _named_as_statistics(paths)
    leaves = [
        Leaf(path, value, Role.STATISTIC if path in running else Role.PARAMETER)
        for path, (_, value) in zip(paths, flat, strict=True)
    ]
    rebuild = functools.partial(jax.tree.unflatten, structure)

    def arrange(positions: Collection[int]) -> PyTree:
        return _pruned(rebuild(index if index in positions else None for index in range(len(leaves))), tree)

    def forward(function: Function, values: Values, inputs: Arguments) -> PyTree:
        return switches.call(function, rebuild(values), *inputs)

    return Model(leaves, arrange, rebuild, [functools.partial(forward, f) for f in functions], _in_training)


def _in_training(forward: Forward, frozen: Collection[Path]) -> Writing:
    def writing(values: Values, inputs: Arguments) -> Written:
        with switches.training():
            return forward(values, inputs), {}

    return writing


def _named_as_statistics(paths: Sequence[Path]) -> set[Path]:
    """Linen's `batch_stats`, and a mean and a variance that stand side by side."""
    means, variances = ({p[:-1] for p in paths if p and p[-1] in names} for names in (MEANS, VARIANCES))
    layers = means & variances
    return {p for p in paths if "batch_stats" in p or (p[:-1] in layers and p[-1] in MEANS + VARIANCES)}


def _pruned(tree: PyTree, original: PyTree) -> PyTree:
    """Without the entries of mappings that have lost all their leaves."""
    if not isinstance(tree, Mapping) or not isinstance(original, Mapping):
        return tree
    if len(jax.tree.leaves(tree)) == len(jax.tree.leaves(original)):
        return tree
    kept = (key for key in tree if jax.tree.leaves(tree[key]) or not jax.tree.leaves(original[key]))
    container: Callable[..., PyTree] = dict if isinstance(tree, dict) else type(tree)
    return container({key: _pruned(tree[key], original[key]) for key in kept})
