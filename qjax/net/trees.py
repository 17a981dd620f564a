"""Comparing pytrees of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np


def shapes_by_path(tree: Any) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def first_difference(given: Any, expected: Any) -> str | None:
    """The first path at which two pytrees differ in presence or shape, and how."""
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
