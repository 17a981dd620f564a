"""The steps of a loop each have their own constants, which are mostly one array. These handle that array once."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ...core.portable import joined, pieces
from ...typing import Array

Result = TypeVar("Result")


def distinct(arrays: Sequence[Array]) -> tuple[list[Array], np.ndarray]:
    """Each object once, and where each of `arrays` is among those."""
    by_id = {id(x): x for x in arrays}
    positions = {key: position for position, key in enumerate(by_id)}
    return list(by_id.values()), np.array([positions[id(x)] for x in arrays], np.int32)


def once_each(function: Callable[[Array], Result], arrays: Sequence[Array]) -> list[Result]:
    """`map`, which gives one object for one object."""
    originals, positions = distinct(arrays)
    results = list(map(function, originals))
    return [results[position] for position in positions]


def joined_once(arrays: Sequence[Array]) -> Array:
    """`joined`, in few operations however often an array repeats."""
    originals, positions = distinct(arrays)
    if 2 * len(originals) >= len(arrays):
        return joined(arrays)
    elements = spans([x.size for x in originals])
    return joined(originals)[np.concatenate([elements[position] for position in positions])]


def stacked_once(arrays: Sequence[Array]) -> Array:
    return joined_once(arrays).reshape(len(arrays), *arrays[0].shape)


def spans(sizes: Sequence[int]) -> list[np.ndarray]:
    """Where the elements of arrays of these sizes lie once they are joined."""
    return np.split(np.arange(sum(sizes), dtype=np.int32), np.cumsum(sizes))[:-1]


def picked(vector: Array, indices: Sequence[np.ndarray]) -> list[Array]:
    """`vector[index]` for each array of indices, from one gather."""
    flat = joined(indices).astype(np.int32)
    in_order = np.array_equal(flat, np.arange(len(flat)))
    return pieces(vector if in_order else vector[flat], [index.shape for index in indices])
