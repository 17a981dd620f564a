"""Cross-layer equalisation (Nagel et al., 2019).

A channel that is scaled up in one layer and down in the next computes the same function, if all between
them commutes with a positive factor. Choosing the factors well evens out the channels that share a scale.
"""

from collections.abc import Mapping

import numpy as np

from qjax.core.qarray import along
from qjax.graph import Node, Tensor
from qjax.net.plan.plan import Plan
from qjax.net.prepare import ranges

from .layers import Layer, layers_of

SWEEPS = 20
LARGEST_GAIN = 256.0


def equalised(
    plan: Plan, constants: Mapping[Tensor, np.ndarray]
) -> tuple[dict[Tensor, np.ndarray], dict[str, ranges.Entry]]:
    """The constants after equalisation, and the entries that lead to them."""
    layers = {node: layer for node, layer in layers_of(plan).items() if not layer.shared}
    pairs = [(layer, layers[reader]) for layer in layers.values() if (reader := _reader(plan, layer, layers))]
    values = {tensor: np.array(value) for tensor, value in constants.items()}
    totals = [np.ones(first.channels, np.float32) for first, _ in pairs]
    for _ in range(SWEEPS):
        for (first, second), total in zip(pairs, totals, strict=True):
            gain = (
                np.clip(total * _balancing_gain(first, second, values), 1 / LARGEST_GAIN, LARGEST_GAIN)
                / total
            )
            for tensor, _, factor in _factors(first, second, gain):
                values[tensor] *= factor
            total *= gain
    entries: dict[str, ranges.Entry] = {}
    for (first, second), total in zip(pairs, totals, strict=True):
        for tensor, name, factor in _factors(first, second, total):
            entries[tensor.name] = ranges.with_corrections(entries.get(tensor.name), **{name: factor})
    return values, entries


def _factors(first: Layer, second: Layer, gain: np.ndarray) -> list[tuple[Tensor, str, np.ndarray]]:
    inverse = np.repeat(1 / gain, second.weights.shape[-1] // first.channels)
    factors = [(first.weights, "gain", np.asarray(along(gain, first.axis, len(first.weights.shape))))]
    factors += [(first.bias, "gain", gain)] if first.bias else []
    return [*factors, (second.weights, "input_gain", inverse)]


def _balancing_gain(first: Layer, second: Layer, values: Mapping[Tensor, np.ndarray]) -> np.ndarray:
    written = (
        np.abs(np.moveaxis(values[first.weights], first.axis, 0)).reshape(first.channels, -1).max(axis=1)
    )
    if first.bias:
        # A channel that is nearly all bias would otherwise grow until it swamped the others' range.
        written = np.maximum(written, np.abs(values[first.bias]))
    read = np.abs(np.moveaxis(values[second.weights], -1, 0)).reshape(first.channels, -1).max(axis=1)
    alive = (written > 1e-12) & (read > 1e-12)
    return np.sqrt(np.where(alive, read, 1) / np.where(alive, written, 1))


def _reader(plan: Plan, layer: Layer, layers: Mapping[Node, Layer]) -> Node | None:
    """The one layer that reads this one's channels, if a factor passes unchanged to it."""
    node = layer.node
    while node.attrs.get("activation", "NONE") in ("NONE", "RELU"):
        tensor, range_ = node.output, plan.ranges.get(node.output)
        readers = plan.graph.consumers[tensor]
        if range_ is None or range_.fixed is not None or tensor in (*plan.graph.outputs, *plan.results):
            return None
        if len(readers) != 1 or tensor.shape[-1:] != (layer.channels,):
            return None
        node = readers[0]
        if node in layers:
            whole = node.operator.is_depthwise or layers[node].weights.shape[-1] == layer.channels
            return node if whole and layers[node].input is tensor else None
        if not node.operator.homogeneous or _mixes_channels(node):
            return None
    return None


def _mixes_channels(node: Node) -> bool:
    if node.operator.axes is None:
        return False
    axes, rank = node.inputs[node.operator.axes].data, len(node.inputs[0].shape)
    return axes is None or rank - 1 in np.ravel(axes) % rank
