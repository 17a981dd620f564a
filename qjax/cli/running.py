"""Running a graph or an emulator over a data set, a batch at a time."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from qjax.core.operator import as_tuple
from qjax.export import Emulator
from qjax.export.ethos_u import probes
from qjax.graph import Graph, Tensor
from qjax.graph.batches import batch_size, is_batched
from qjax.typing import Array

from .inputs import Batch

LARGEST_BATCH, ELEMENTS_PER_BATCH = 256, 1 << 22


def samples_at_once(graph: Graph, stream: bool = False) -> int:
    """Few enough for the largest activation. With `stream`, a frame needs the state that the last one left."""
    if stream and graph.memory.tensors:
        return 1
    largest = max((tensor.size for tensor in graph.tensors if tensor.data is None), default=1)
    return min(LARGEST_BATCH, max(1, ELEMENTS_PER_BATCH // max(largest, 1)))


class Runner:
    """Gives a model's outputs for one batch after another. With `stream`, it keeps the state between them."""

    def __init__(self, model: Graph | Emulator, stream: bool) -> None:
        self._model, self._size = model, 0
        self._state: Mapping[str, Array] = model.init_state() if stream else {}

    def __call__(self, batch: Batch) -> list[np.ndarray]:
        model, count = self._model, batch_size(self._model.inputs, batch)
        # A graph would be compiled again for a short last batch.
        self._size = max(self._size, count) if isinstance(model, Graph) else count
        if count < self._size:
            rows, pairs = np.arange(self._size) % count, zip(model.inputs, batch, strict=True)
            batch = tuple(x[rows] if is_batched(tensor) else x for tensor, x in pairs)
        if self._state:
            self._state, results = model.step(self._state, *batch)
        else:
            results = model(*batch)
        # JAX gives int32 for a file's int64.
        outputs = [np.asarray(y, t.dtype) for y, t in zip(as_tuple(results), model.outputs, strict=True)]
        return [y[: len(y) // self._size * count] for y in outputs] if count < self._size else outputs


def random_batches(graph: Graph, count: int, size: int) -> Iterator[Batch]:
    rng = np.random.default_rng(0)
    drawn = [probes.draw(rng, graph, tensor, count if is_batched(tensor) else 1) for tensor in graph.inputs]
    for start in range(0, count if any(map(is_batched, graph.inputs)) else 1, size):
        pairs = zip(graph.inputs, drawn, strict=True)
        yield tuple(x[start : start + size, 0] if is_batched(tensor) else x[0] for tensor, x in pairs)


def real_values(tensors: Iterable[Tensor], arrays: Iterable[np.ndarray]) -> Batch:
    """Integers without a scale, such as tokens and class numbers, stay as they are."""
    pairs = zip(tensors, arrays, strict=True)
    return tuple(x if tensor.scale is None else np.asarray(tensor.dequantize(x)) for tensor, x in pairs)
