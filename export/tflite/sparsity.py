"""Where the stored values of a sparse tensor belong. Each axis is dense, or compressed as in CSR."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.errors import QjaxError

from .limits import RANK


def positions(
    sparsity: schema.SparsityParametersT, shape: tuple[int, ...], count: int, name: str
) -> np.ndarray:
    """For each of the `count` stored values, its place among the elements of the dense tensor."""

    def require(holds: object) -> None:
        if not holds:
            raise QjaxError(f"the model is damaged: the indices of the sparse tensor {name} do not fit it")

    order, blocked, levels = (
        _listed(sparsity.traversalOrder),
        _listed(sparsity.blockMap),
        sparsity.dimMetadata,
    )
    require(levels and len(levels) == len(shape) + len(blocked) and sorted(order) == list(range(len(levels))))
    require(len(set(blocked)) == len(blocked) and all(axis in range(len(shape)) for axis in blocked))
    # An axis that is cut into blocks counts those, and a further axis runs through each block.
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for axis in blocked:
        block = levels[order.index(len(sizes))].denseSize
        require(block > 0 and shape[axis] % block == 0)
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = shape[axis] // block, strides[axis] * block

    # The file holds a number for each entry of a level, so counting first bounds the memory by its size.
    entries, compressed = 1, {}
    for axis, level in zip(order, levels, strict=True):
        if level.format == schema.DimensionType.DENSE:
            require(level.denseSize == sizes[axis] > 0)
            entries *= sizes[axis]
            continue
        ends, indices = (
            np.asarray(_values(part), np.int64) for part in (level.arraySegments, level.arrayIndices)
        )
        require(ends.size == entries + 1 and ends[0] == 0 and ends[-1] == indices.size)
        require(np.all(np.diff(ends) >= 0) and np.all((indices >= 0) & (indices < sizes[axis])))
        entries, compressed[axis] = indices.size, (np.diff(ends), indices)
    require(entries == count)

    places = np.zeros(min(count, 1), np.int64)
    for axis in order if count else ():
        if axis in compressed:
            lengths, indices = compressed[axis]
            places = np.repeat(places, lengths) + indices * strides[axis]
        else:
            places = np.add.outer(places, np.arange(sizes[axis]) * strides[axis]).ravel()
    return places


def index_count(sparsity: schema.SparsityParametersT) -> int:
    levels = sparsity.dimMetadata or ()
    return sum(len(_values(part)) for level in levels for part in (level.arraySegments, level.arrayIndices))


def _listed(vector: np.ndarray | None) -> list[int]:
    return [] if vector is None else [int(number) for number in vector[: 2 * RANK + 1]]


def _values(vector: schema.Int32VectorT | None) -> np.ndarray:
    return np.zeros(0, np.int64) if vector is None or vector.values is None else vector.values
