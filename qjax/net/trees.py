"""Comparing pytrees of arrays."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np

from ..typing import Array, PyTree

Tree = TypeVar("Tree")


def by_path(tree: PyTree) -> dict[tuple[str, ...], Array]:
    """The leaves under their keys as text, which is all that a checkpoint keeps of a list, a dict or a class."""
    leaves = jax.tree.leaves_with_path(tree)
    return {tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf for path, leaf in leaves}


def shaped_like(template: PyTree, tree: Tree) -> Tree:
    """`tree` in the containers of `template`, if it has the same paths; else as it is."""
    if _same_structure(tree, template):
        return tree
    given, paths = by_path(tree), by_path(template)
    if given.keys() != paths.keys():
        return tree
    return jax.tree.unflatten(jax.tree.structure(template), [given[path] for path in paths])


def _same_structure(first: PyTree, second: PyTree) -> bool:
    """The usual case, which needs no path to be spelled out."""
    return len({jax.tree.structure(first), jax.tree.structure(second)}) == 1


def shapes_by_path(tree: PyTree) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def first_difference(given: PyTree, expected: PyTree) -> str | None:
    """The first path at which two pytrees differ in presence or shape, and how."""
    our_shapes, their_shapes = (list(map(np.shape, jax.tree.leaves(tree))) for tree in (given, expected))
    if our_shapes == their_shapes and _same_structure(given, expected):
        return None
    return first_shape_difference(shapes_by_path(given), shapes_by_path(expected))


def first_shape_difference(
    ours: Mapping[str, Sequence[int]], theirs: Mapping[str, Sequence[int]]
) -> str | None:
    for path, shape in theirs.items():
        if path not in ours:
            return f"{path} is missing"
        if tuple(ours[path]) != tuple(shape):
            return f"{path} has shape {tuple(ours[path])}, and must have shape {tuple(shape)}"
    return next((f"{path} is not expected" for path in ours if path not in theirs), None)
