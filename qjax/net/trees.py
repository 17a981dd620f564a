"""Comparing pytrees of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np


def by_path(tree: Any) -> dict[tuple[str, ...], Any]:
    """The leaves under their keys as text, which is all that a checkpoint keeps of a list, a dict or a class."""
    leaves = jax.tree.leaves_with_path(tree)
    return {tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf for path, leaf in leaves}


def shaped_like(template: Any, tree: Any) -> Any:
    """`tree` in the containers of `template`, if it has the same paths; else as it is."""
    structure = jax.tree.structure(template)
    if jax.tree.structure(tree) == structure:
        return tree
    given, paths = by_path(tree), by_path(template)
    return structure.unflatten(given[path] for path in paths) if given.keys() == paths.keys() else tree


def shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def first_difference(given: Any, expected: Any) -> str | None:
    """The first path at which two pytrees differ in presence or shape, and how."""
    (ours, our_structure), (theirs, their_structure) = jax.tree.flatten(given), jax.tree.flatten(expected)
    if our_structure == their_structure and list(map(np.shape, ours)) == list(map(np.shape, theirs)):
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
