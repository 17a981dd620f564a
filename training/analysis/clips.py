"""The bounded part of the data on which errors are traced to their causes."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from qjax.net.net import Net
from qjax.typing import PyTree

from ..samples import LARGEST_CHUNK, Inputs, Reservoir, checked_batches, chunks, size_of

ELEMENTS = 1 << 27
"""Of all activations of all samples. It bounds the time of one pass over the clips."""
FEWEST_SAMPLES, MOST_SAMPLES = 4, 256
MOST_STEPS = 1 << 12
"""Operators times frames, for a streaming model."""


@dataclasses.dataclass(frozen=True, eq=False)
class Clip:
    """A chunk of samples. For a streaming model, successive frames of some streams."""

    frames: Sequence[Inputs]
    count: int
    """The rows that are not padding."""


def activation_elements(net: Net) -> int:
    return max(sum(tensor.size for tensor in net.plan.graph.tensors if tensor.data is None), 1)


def clips_from_batches(net: Net, batches: Iterable[PyTree], model: PyTree) -> list[Clip]:
    """An even sample of the batches, or the first frames of a streaming model's."""
    stream = checked_batches(net, batches, model)
    if not net.source.state:
        reservoir = Reservoir(net)
        collections.deque(reservoir.watching(chunks(net, stream)), maxlen=0)
        return clips_from_chunks(net, reservoir.chunks)
    affordable = ELEMENTS // activation_elements(net)
    frames = list(itertools.islice(stream, max(min(MOST_STEPS // len(net.plan.graph.nodes), affordable), 2)))
    rows = min(*(size_of(net, frame) for frame in frames), LARGEST_CHUNK, max(affordable // len(frames), 1))
    return [Clip([[x[:rows] for x in frame] for frame in frames], rows)]


def clips_from_chunks(net: Net, sample: Sequence[tuple[Inputs, int]]) -> list[Clip]:
    """As many of a reservoir's chunks as are affordable, evenly spaced."""
    samples = np.clip(ELEMENTS // activation_elements(net), FEWEST_SAMPLES, MOST_SAMPLES)
    wanted = min(-(-samples // size_of(net, sample[0][0])), len(sample))
    return [
        Clip([inputs], count) for inputs, count in (sample[i * len(sample) // wanted] for i in range(wanted))
    ]
