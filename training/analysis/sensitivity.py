"""Which layers cause the error at a net's outputs."""

import dataclasses
from collections.abc import Iterable

from qjax.net.net import Net
from qjax.net.plan.plan import Plan
from qjax.typing import Params, PyTree

from ..samples import require_net
from .attribution import Attribution
from .clips import clips_from_batches
from .passes import Cause
from .scores import decibels

Place = tuple[str, str, str | None]
"""A layer's name, operator and source."""


@dataclasses.dataclass(frozen=True)
class LayerError:
    """The squared error that one layer causes at the outputs, as a share of their variance.

    ```python
    worst = training.sensitivity(net, params, batches)[0]
    print(worst.name, worst.db, worst.weights, worst.activations)
    ```
    """

    name: str
    """As in `print(net)`: a layer's, or an input's."""
    op: str
    """Its operator, or "input"."""
    source: str | None
    """The user's `file:line`, if traced."""
    weights: float
    """From rounding its weights, its bias and its other constants."""
    activations: float
    """From rounding and clipping its result, and from the device's approximation of its function."""

    @property
    def error(self) -> float:
        return self.weights + self.activations

    @property
    def db(self) -> float:
        """What `evaluate` would give if all other layers were exact."""
        return decibels(self.error)


def sensitivity(net: Net, params: Params, batches: Iterable[PyTree]) -> list[LayerError]:
    """For each layer and input, the error that its weights and its activations cause at the outputs.

    ```python
    for layer in training.sensitivity(net, params, batches)[:3]:
        print(f"{layer.name}: {layer.db:.1f} dB")
    ```

    The worst comes first. Each error is what that cause gives with all else in float. The largest are
    measured, and in a large model the others are estimated from gradients.

    Args:
        net: What `qjax.trace` returned.
        params: As for `net.apply`.
        batches: Inputs, as for `calibrate`. Up to 256 samples are used, and as few as 4 for a large model.
    """
    require_net(net, "sensitivity")
    params, net = net.checked(params), net.for_params(params)
    return layer_errors(Attribution(net, params, clips_from_batches(net, batches, params["model"])))


def layer_errors(attribution: Attribution) -> list[LayerError]:
    plan = attribution.plan
    errors = attribution.by(lambda cause: (layer_of(plan, cause), cause.constants))
    places: list[Place] = [(tensor.name, "input", None) for tensor in plan.graph.inputs]
    places += [(node.name, node.op, node.source) for node in plan.graph.nodes]
    layers = [
        LayerError(*place, errors.get((place, True), 0.0), errors.get((place, False), 0.0))
        for place in dict.fromkeys(places)
    ]
    return sorted(layers, key=lambda layer: -layer.error)


def layer_of(plan: Plan, cause: Cause) -> Place:
    node = plan.graph.producers.get(cause.tensor)
    return (cause.tensor.name, "input", None) if node is None else (node.name, node.op, node.source)
