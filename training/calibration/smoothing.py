"""SmoothQuant (Xiao et al., 2023): outlier channels shrink before a dense layer, and its weights grow to match."""

import math
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from qjax.frontend.checks.values import compiled
from qjax.graph import Tensor
from qjax.net import forward
from qjax.net.plan.plan import Plan
from qjax.net.prepare import ranges
from qjax.typing import Array

from ..samples import Inputs

LEAST_GAIN = 1 / 64
"""The gains are one int16 constant, in which the least still has 512 steps."""
MOST_CHUNKS = 8
"""Outlier channels are the same in every sample, so a few show them."""


def smoothed(
    plan: Plan, constants: Mapping[Tensor, np.ndarray], entries: ranges.Entries, chunks: Iterable[Inputs]
) -> tuple[dict[Tensor, np.ndarray], dict[str, ranges.Entry]]:
    """The constants with the gains of `plan.smoothing`, and `entries` with the corrections that lead to them."""
    constants, entries = dict(constants), dict(entries)
    peaks = _channel_peaks(plan, constants, chunks) if plan.smoothing else []
    for node, peak in zip(plan.smoothing, peaks, strict=True):
        ones, weights = node.inputs[1], _weights_after(plan, node.output)
        columns = np.max([_relative_columns(constants[tensor]) for tensor in weights], axis=0)
        gain = _gain(peak, columns)
        for tensor, name, factor in [(ones, "gain", gain), *((w, "input_gain", 1 / gain) for w in weights)]:
            constants[tensor] = constants[tensor] * factor
            earlier = entries.get(tensor.name, {})
            entries[tensor.name] = ranges.with_corrections(earlier, **{name: factor * earlier.get(name, 1)})
    return constants, entries


def _channel_peaks(
    plan: Plan, constants: Mapping[Tensor, np.ndarray], chunks: Iterable[Inputs]
) -> list[np.ndarray]:
    """The largest magnitude in each channel of what is smoothed."""
    wanted = [node.output for node in plan.smoothing]

    def of_chunk(values: list[Array], inputs: Inputs) -> list[Array]:
        found = forward.run_float(plan, dict(zip(constants, values, strict=True)), inputs, wanted)
        return [jnp.abs(ranges.finite(x)).reshape(-1, x.shape[-1]).max(axis=0) for x in found]

    values, chunks = jax.device_put(list(constants.values())), list(chunks)
    chunks = chunks[:: math.ceil(len(chunks) / MOST_CHUNKS)]
    program = compiled(jax.jit(of_chunk).lower(values, chunks[0]))
    return [
        np.max(rows, axis=0) for rows in zip(*(program(values, inputs) for inputs in chunks), strict=True)
    ]


def _weights_after(plan: Plan, tensor: Tensor) -> list[Tensor]:
    """Those of the layers that read a tensor, through any conversions and reshapes."""
    found: list[Tensor] = []
    for node in plan.graph.consumers[tensor]:
        slot = node.operator.weights
        found += _weights_after(plan, node.output) if slot is None else [node.inputs[slot[0]]]
    return found


def _relative_columns(weights: np.ndarray) -> np.ndarray:
    """For each input channel, its largest weight as a share of the largest that has the same scale."""
    sizes = np.abs(weights).reshape(-1, weights.shape[-1])
    return (sizes / np.maximum(sizes.max(axis=1, keepdims=True), ranges.LOWEST_PEAK)).max(axis=0)


def _gain(peaks: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Activations and weights take equal shares of an outlier.

    A channel of the usual size or below stays as it is, and so has room to grow in training.
    """
    excess = np.sqrt(peaks / np.maximum(columns, LEAST_GAIN))
    usual = np.median(excess)
    if usual == 0:
        return np.ones_like(peaks)
    return np.maximum(usual / np.maximum(excess, usual), LEAST_GAIN).astype(np.float32)
