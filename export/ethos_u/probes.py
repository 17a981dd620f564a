"""Inputs that make every layer of a graph work.

Noise over the whole range drives many trained layers into saturation, where a fault changes nothing. So
candidates of many strengths and textures are drawn, and those are kept that leave the most values unclipped.
"""

import numpy as np

from qjax.core.operator import Family
from qjax.graph import Graph, Tensor
from qjax.graph.control import Control, control_of
from qjax.graph.state import handle_of

_LARGEST_INDEX = 15
"""For integers without a scale, which may be indices or the count of a loop."""
_LARGEST_WIDE = 2**14
"""For scaled 32-bit integers, whose products must not overflow."""
_SHIFTS = ({Family.SLICE}, {Family.JOIN}, {Family.SLICE, Family.JOIN})


def draw(rng: np.random.Generator, graph: Graph, tensor: Tensor, count: int) -> np.ndarray:
    """`count` values for one of the graph's inputs, along a new first axis."""
    shape = (count, *tensor.shape)
    if tensor.dtype == bool:
        return rng.random(shape) < 0.5
    if tensor.dtype.kind == "f":
        for node in graph.consumers[tensor]:
            if node.op == "QUANTIZE":
                return np.asarray(node.output.dequantize(draw(rng, graph, node.output, count)), tensor.dtype)
        return np.stack([4 * _signal(rng, tensor.shape) for _ in range(count)]).astype(tensor.dtype)
    if tensor.scale is None and tensor.dtype.itemsize >= 4:
        return rng.integers(0, _LARGEST_INDEX, shape, tensor.dtype, endpoint=True)
    low, high = tensor.spec.limits if tensor.dtype.itemsize < 4 else (-_LARGEST_WIDE, _LARGEST_WIDE)
    # Real data lies round the real zero, or round the middle of the range, as an image does.
    centres = np.mean(tensor.zero_point if tensor.scale is not None else 0), (low + high) / 2
    faintest = 7 if tensor.dtype.itemsize == 1 else 11
    samples = [
        centres[index % 2] + (high - low) * _signal(rng, tensor.shape, faintest) for index in range(count)
    ]
    return np.rint(samples).clip(low, high).astype(tensor.dtype)


def filled_histories(rng: np.random.Generator, graph: Graph, count: int) -> dict[str, np.ndarray]:
    """`count` values for each entry of the state that is only sliced or joined as it is read, as past frames are."""
    filled = {}
    for node in graph.nodes:
        if control_of(node) is Control.READ_VARIABLE and node.output.scale is not None:
            handle = graph.producers[node.inputs[0]]
            uses = {reader.operator.family for reader in graph.consumers[node.output]}
            if uses in _SHIFTS and control_of(handle) is Control.VAR_HANDLE:
                filled[graph.memory.keys[handle_of(handle)]] = draw(rng, graph, node.output, count)
    return filled


def _signal(rng: np.random.Generator, shape: tuple[int, ...], faintest: int = 7) -> np.ndarray:
    """Noise of a random strength from `2**-faintest` to 1, on top of patches that a pool does not average away."""
    patches = rng.uniform(-1, 1, [min(size, int(rng.choice([1, 2, 4, 16]))) for size in shape])
    for axis, size in enumerate(shape):
        patches = patches.take(np.arange(size) * patches.shape[axis] // max(size, 1), axis)
    share = rng.choice([0.1, 0.5, 1.0])
    strength = 2.0 ** -rng.choice([0, 1, 1, 1, 2, 2, 3, 4, 5, 7, faintest])
    return strength * (share * rng.uniform(-1, 1, shape) + (1 - share) * patches)


def unclipped_share(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """For each sample, the share of a quantized tensor that is neither zero nor at an end of its range."""
    low, high = tensor.spec.limits
    rows = values.reshape(len(values), -1)
    unclipped = (rows > low) & (rows < high) & (rows != np.ravel(tensor.zero_point)[0].item())
    return np.count_nonzero(unclipped, axis=1) / max(tensor.size, 1)


def choose(shares: np.ndarray, count: int) -> list[int]:
    """The `count` rows of `shares`, candidates by layers, that together leave no layer out if any do."""
    chosen: list[int] = []
    covered = np.full(shares.shape[1], 1e-3)
    for _ in range(count):
        # The logarithm favours a first look at a layer over a better look at another.
        gains = np.log(covered + shares).sum(axis=1)
        gains[chosen] = -np.inf
        chosen.append(int(gains.argmax()))
        covered += shares[chosen[-1]]
    return chosen
