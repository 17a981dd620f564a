"""Calibration data: checked, and cut into chunks of one size so that each program compiles once."""

from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError
from qjax.graph import Graph
from qjax.graph.batches import batch_size, is_batched
from qjax.net import forward
from qjax.net.net import Net
from qjax.typing import Array, PyTree

Inputs = list[np.ndarray]

CHUNK_ELEMENTS, LARGEST_CHUNK = 1 << 24, 32
KEPT_ELEMENTS, MOST_KEPT = 1 << 25, 1024
ENOUGH_TO_CORRECT, LIVE_ELEMENTS = 256, 1 << 28
"""Corrections of weights get this many samples, if the activations that they hold at one time stay within that."""


def require_net(net: object, function: str) -> None:
    if not isinstance(net, Net):
        raise QjaxError(f"`{function}` takes the net that `qjax.trace` returns, and got {type(net).__name__}")


def checked_batches(net: Net, batches: Iterable[PyTree], model: PyTree = None) -> Iterator[Inputs]:
    """The flat inputs of each batch that has samples. There is at least one.

    Those of a streaming model end in the state that the batches before left, with `model` as its parameters.
    """
    checked = _checked(net, batches)
    return _with_state(net, checked, model) if net.source.state else checked


def _with_state(net: Net, frames: Iterable[Inputs], model: PyTree) -> Iterator[Inputs]:
    plan, kept = net.plan, len(net.source.state)

    @jax.jit
    def advance(model: PyTree, inputs: Inputs) -> Sequence[Array]:
        constants = net.constants(model)
        return forward.run_float(plan, constants, inputs, plan.graph.outputs[-kept:])

    model = net.source.params if model is None else model
    state, count = [first[:0] for first in net.source.state], 0
    for inputs in frames:
        # A batch with more rows than the last starts new streams.
        pairs = zip(state, inputs[-kept:], strict=True)
        inputs[-kept:] = [np.concatenate([old[: len(first)], first[len(old) :]]) for old, first in pairs]
        yield inputs
        state, count = jax.device_get(advance(model, inputs)), count + 1
    if count == 1:
        raise QjaxError(
            f"the model keeps the state {plan.graph.inputs[-kept].name}, and one batch shows only its first "
            "frame: give a batch for each frame, in order, with a row for each stream"
        )


def _checked(net: Net, batches: Iterable[PyTree]) -> Iterator[Inputs]:
    if isinstance(batches, np.ndarray | jax.Array):
        whole = batches.ndim == len(net.plan.graph.inputs[0].shape)
        batches = [batches] if whole or not batches.ndim else batches
    try:
        stream = iter(batches)
    except TypeError:
        raise QjaxError(f"`batches` must yield input arrays, and is {type(batches).__name__}") from None
    count = samples = 0
    for count, batch in enumerate(stream, 1):
        try:
            inputs = _flat(net, batch)
        except QjaxError as error:
            raise QjaxError(f"calibration batch {count}: {error}") from None
        if size := size_of(net, inputs):
            samples += size
            yield inputs
    if not samples:
        raise QjaxError(
            f"there is no calibration data: `batches` gave {count} batches and 0 samples, and must give at "
            "least 1. A generator is empty once it has been read"
        )


def _flat(net: Net, batch: PyTree) -> Inputs:
    tensors, arguments = net.plan.real_inputs, net.source.in_tree.children()
    is_one_argument = [jax.tree.structure(batch)] == arguments
    given = tuple(batch) if isinstance(batch, tuple | list) and not is_one_argument else (batch,)
    if len(given) != len(arguments):
        raise QjaxError(
            f"it has {len(given)} arrays, and the model takes {len(arguments)}; "
            "give the inputs alone, without labels"
        )
    inputs = [np.asarray(x) for x in net.flat_inputs(given)]
    # A state may start at infinity, as a running maximum does.
    for tensor, x in zip(tensors, inputs[: net.source.in_tree.num_leaves], strict=False):
        if jnp.issubdtype(x.dtype, jnp.floating) and not np.isfinite(x).all():
            kind, bad = ("NaN", np.isnan(x)) if np.isnan(x).any() else ("infinity", np.isinf(x))
            raise QjaxError(
                f"input {tensor.name} contains {kind}, first at index {np.argwhere(bad)[0].tolist()}; "
                "remove or repair those samples"
            )
    return inputs


def _batched(net: Net) -> list[bool]:
    return [is_batched(tensor) for tensor in net.plan.graph.inputs]


def size_of(net: Net, inputs: Inputs) -> int:
    return batch_size(net.plan.graph.inputs, inputs)


def _rows(net: Net, inputs: Inputs, rows: slice | np.ndarray) -> Inputs:
    return [x[rows] if batched else x for x, batched in zip(inputs, _batched(net), strict=True)]


def chunks(net: Net, batches: Iterable[Inputs]) -> Iterator[tuple[Inputs, int]]:
    """Copies of the samples in chunks of one size, each with the number that are not padding."""
    elements = sum(tensor.size for tensor in net.plan.graph.tensors if tensor.data is None)
    size = int(np.clip(CHUNK_ELEMENTS // max(elements, 1), 1, LARGEST_CHUNK)) if any(_batched(net)) else 1
    # An input that a whole batch shares ties its samples together, so such batches are not joined.
    joinable = all(_batched(net))
    waiting: Inputs = []
    for inputs in batches:
        inputs = [np.concatenate(pair) for pair in zip(waiting, inputs, strict=True)] if waiting else inputs
        total = size_of(net, inputs)
        end = total - total % size if joinable else total
        for start in range(0, end, size):
            yield _padded(net, _rows(net, inputs, slice(start, start + size)), size)
        waiting = [x[end:].copy() for x in inputs] if end < total else []
    if waiting:
        yield _padded(net, waiting, size)


def _padded(net: Net, inputs: Inputs, size: int) -> tuple[Inputs, int]:
    count = size_of(net, inputs)
    return [x.copy() for x in _rows(net, inputs, np.arange(size) % count)], count


class Reservoir:
    """A bounded, even sample of a stream of chunks, for the methods that go layer by layer.

    One that is `for_corrections` keeps more of a large model's samples, since weights are fitted to them.
    """

    def __init__(self, net: Net, *, for_corrections: bool = False) -> None:
        widest = max(tensor.size for tensor in net.plan.graph.tensors if tensor.data is None)
        self._net, self._capacity = net, min(KEPT_ELEMENTS // max(widest, 1), MOST_KEPT)
        if for_corrections and self._capacity < ENOUGH_TO_CORRECT:
            affordable = LIVE_ELEMENTS // _most_live_elements(net.plan.graph)
            self._capacity = max(self._capacity, min(affordable, ENOUGH_TO_CORRECT))
        self._generator, self._seen = np.random.default_rng(0), 0
        self.chunks: list[tuple[Inputs, int]] = []

    def watching(self, stream: Iterable[tuple[Inputs, int]]) -> Iterator[tuple[Inputs, int]]:
        for chunk in stream:
            self._seen += 1
            if len(self.chunks) < max(self._capacity // size_of(self._net, chunk[0]), 1):
                self.chunks.append(chunk)
            elif (place := self._generator.integers(self._seen)) < len(self.chunks):
                self.chunks[place] = chunk
            yield chunk


def _most_live_elements(graph: Graph) -> int:
    """The most of one sample's activations that wait, between two nodes, to be read."""
    last_reader = {tensor: node for node in graph.nodes for tensor in node.inputs}
    live = {*graph.inputs}
    most = sum(tensor.size for tensor in live)
    for node in graph.nodes:
        live = {tensor for tensor in live if last_reader.get(tensor, node) is not node} | {*node.outputs}
        most = max(most, sum(tensor.size for tensor in live))
    return most


def unpadded(values: Array, count: int, size: int) -> np.ndarray:
    """The part of a chunk's result that comes from its first `count` samples."""
    values = np.asarray(values)
    return values if count == size else values[: len(values) // size * count]


def without_padding(net: Net, inputs: Inputs, count: int) -> tuple[PyTree, ...]:
    """A chunk as the batch that a user would give."""
    if net.source.state:
        raise QjaxError(
            "the frames of a streaming model cannot be sampled apart from their state: choose its formats by "
            "hand, or have it take and return its state, with `feedback`"
        )
    return net.source.in_tree.unflatten(_rows(net, inputs, slice(count)))
