"""The weights that a call of `prune` is to change, and the layers that use them."""

import collections
import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.graph import Tensor
from qjax.net.formats import Patterns
from qjax.net.plan.plan import Plan
from qjax.net.zeros import Parameters

from ..calibration.layers import Layer, layers_of
from .sparsity import DENSE, TWO_OF_FOUR, removes_weights

_NOT_PARAMETERS = "its weights are fixed, or are not a multiple of one parameter each"
_WAYS_OUT = (
    "make the weights trainable parameters of the model, with any adapter merged into them; or leave the layer "
    "out, as in `{'*': '2:4', 'layer': 0}`"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    layers: Sequence[Layer]
    """All that read these weights, as the steps of a recurrent cell do."""
    sparsity: str
    numbers: np.ndarray
    """Of the parameter behind each weight."""
    is_tied: bool
    """Some of those parameters also serve elsewhere: in an embedding, or transposed in a decoder."""


def kernels_of(
    plan: Plan, constants: Mapping[Tensor, np.ndarray], parameters: Parameters, patterns: Patterns
) -> list[Kernel]:
    """In the order of their first layers. A request that can change nothing is refused."""
    numbers = {source: parameters.numbers(source) for source in dict.fromkeys(plan.sources.values())}
    # Each step of a loop may have its own copy of the same arrangement of parameters.
    copies: dict[Hashable, Tensor] = {}
    first = {
        source: copies.setdefault((found.shape, hash(found.tobytes())), source) if found.any() else source
        for source, found in numbers.items()
    }
    uses = np.zeros(len(parameters.values), np.int32)
    for source in copies.values():
        np.add.at(uses, numbers[source][numbers[source] > 0], 1)
    readers = collections.defaultdict(list)
    for layer in layers_of(plan).values():
        if plan.weights[layer.weights].trained:
            readers[first[plan.sources[layer.weights]], layer.groups].append(layer)
    if not readers:
        raise QjaxError(
            "`prune` needs a convolution or a dense layer with integer weights, and the net has none"
        )
    patterns.require_matches([layer.node for layers in readers.values() for layer in layers])

    kernels, served = [], set()
    skipped: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for (source, _), layers in readers.items():
        paths = [path for layer in layers for path in plan.formats.paths(layer.node)]
        pattern = max(reversed(patterns.matching(paths)), key=len, default="*")
        sparsity = patterns.patterns.get(pattern, patterns.default)
        if removes_weights(sparsity):
            if reason := _obstacle(layers[0], sparsity, numbers[source], constants[layers[0].weights]):
                skipped[pattern][layers[0].node.name] = reason
                continue
        elif sparsity != DENSE:
            continue
        served.add(pattern)
        kernels.append(Kernel(layers, sparsity, numbers[source], bool((uses[numbers[source]] > 1).any())))
    _report(skipped, served)
    return kernels


def _obstacle(layer: Layer, sparsity: str, numbers: np.ndarray, weights: np.ndarray) -> str | None:
    if layer.weights.size == layer.channels:
        return "it has only one weight for each channel"
    if sparsity == TWO_OF_FOUR and layer.node.operator.is_depthwise:
        return "2:4 lies along input channels, and a depthwise filter reads only one"
    return _NOT_PARAMETERS if not numbers.any() or weights[numbers == 0].any() else None


def _report(skipped: Mapping[str, Mapping[str, str]], served: set[str]) -> None:
    """Layers that by their kind have nothing to remove are passed over, unless a pattern means only those."""
    for pattern, reasons in skipped.items():
        fixed = [name for name, reason in reasons.items() if reason == _NOT_PARAMETERS]
        if not (served if pattern == "*" else pattern in served):
            name = (fixed or list(reasons))[0]
            fix = _WAYS_OUT if fixed else "name other layers, or give a depthwise layer a fraction"
            raise QjaxError(f"{name} cannot be pruned: {reasons[name]}\n  fix: {fix}")
        if fixed:
            message = f"{', '.join(fixed)} stayed dense: in each, {_NOT_PARAMETERS}\n  fix: {_WAYS_OUT}"
            warnings.warn(message, QjaxWarning, stacklevel=4)
