"""Where quantization adds noise, layer by layer."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from qjax.core.operator import as_tuple
from qjax.graph import Graph, Tensor
from qjax.graph.batches import over_batch
from qjax.graph.interpret import float_step
from qjax.net import Net, forward
from qjax.net.prepare.operands import corrected
from qjax.training import samples
from qjax.typing import Array, Params, PyTree

BINS, MARGIN = 48, 0.25
"""A histogram extends this share of the range beyond each end; its outer bins take the rest."""


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal else -math.inf


def _energy(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())


@dataclasses.dataclass
class Noise:
    """Running sums for one layer's first result."""

    low: float
    high: float
    """The ends of its range."""
    weights: float = math.inf
    """The signal-to-noise ratio of its rounded weights, in dB."""
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(BINS, np.int64))
    local_energy: float = 0.0
    local_error: float = 0.0
    """Sums of squares, of the float layer's result on the quantized inputs and of the distance from it."""
    model_energy: float = 0.0
    model_error: float = 0.0
    """The same for the float model's value."""
    clipped_count: int = 0
    clipped_error: float = 0.0

    @property
    def edges(self) -> np.ndarray:
        margin = MARGIN * (self.high - self.low)
        return np.linspace(self.low - margin, self.high + margin, BINS + 1)

    def add(self, step: float, exact: np.ndarray, local: np.ndarray, model: np.ndarray) -> None:
        """`local` is the float layer on the quantized inputs, and `model` the float model's value."""
        finite = np.isfinite(local) & np.isfinite(model)  # Masks saturate on purpose.
        exact, local, model = exact[finite], local[finite], model[finite]
        outside = (local < self.low - step / 2) | (local > self.high + step / 2)
        error, edges = exact - local, self.edges
        self.local_energy += _energy(local)
        self.local_error += _energy(error)
        self.model_energy += _energy(model)
        self.model_error += _energy(exact - model)
        self.clipped_count += int(outside.sum())
        self.clipped_error += _energy(error[outside])
        ends = edges[0], edges[-1]
        self.counts += np.histogram(np.clip(local, *ends).astype(np.float64), BINS, ends)[0]

    @property
    def alone(self) -> float:
        return decibels(self.local_energy, self.local_error)

    @property
    def accumulated(self) -> float:
        return decibels(self.model_energy, self.model_error)

    @property
    def clipped(self) -> float:
        return self.clipped_count / max(self.counts.sum(), 1)

    @property
    def mostly_clipping(self) -> bool:
        return self.clipped_error > self.local_error / 2


def measure(
    net: Net, params: Params, graph: Graph, batches: Iterable[PyTree]
) -> tuple[dict[int, Noise], int]:
    """The noise of each node with a quantized result, by position, and the count of samples.

    `graph` is `net.freeze(params)`.
    """
    net, params = net.for_params(params), net.checked(params)
    plan, first = net.plan, 0
    if net.source.state:
        # The nodes that read the state come before the plan's.
        first = [node.name for node in graph.nodes].index(plan.graph.nodes[0].name)
        graph = net.freeze_plan(params)
    nodes = enumerate(plan.graph.nodes, first)
    frozen = dict(zip(plan.graph.tensors, graph.tensors, strict=True))

    @jax.jit
    def float_constants(params: Params) -> list[Array]:
        # Equalisation rescales the layers between, so the float model needs it too. It needs no other correction.
        kept = ("gain", "input_gain", "unit")
        gains = {name: {k: entry[k] for k in kept if k in entry} for name, entry in params["ranges"].items()}
        values = corrected(plan, gains, net.constants(params["model"]))
        return [values[tensor] for tensor in plan.sources]

    constants = dict(zip(plan.sources, float_constants(params), strict=True))
    computed = [tensor for node in plan.graph.nodes for tensor in node.outputs]
    watched = {index: node for index, node in nodes if node.output.scale is not None}
    every_tensor = graph.replace(outputs=[frozen[tensor] for tensor in computed], signatures=())
    activations = [*plan.graph.inputs, *computed]

    @jax.jit
    def in_float(
        values: Sequence[Array], inputs: Sequence[Array], exact: Sequence[Array]
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        given = dict(zip(constants, values, strict=True))

        def locally(*sample: Array) -> list[Array]:
            known = forward.float_constants(plan, given)
            known.update((tensor, x[0]) for tensor, x in zip(activations, sample, strict=True))
            return [
                float_step(node, [None if tensor is None else known[tensor] for tensor in node.inputs])[0]
                for node in watched.values()
            ]

        stacked = [Tensor(t.name, (1, *t.shape), t.dtype) for t in activations]
        results = [node.output for node in watched.values()]
        return over_batch(locally, stacked, exact), forward.run_float(plan, given, inputs, results)

    noise = {}
    for index, node in watched.items():
        result = frozen[node.output]
        noise[index] = Noise(*result.dequantize(np.array(result.spec.limits, result.dtype)).tolist())
        for tensor in filter(plan.weights.__contains__, node.inputs):
            real, rounded = np.asarray(constants[tensor]), frozen[tensor].dequantize(frozen[tensor].data)
            noise[index].weights = decibels(_energy(real), _energy(real - rounded))
    total = 0
    for inputs, count in samples.chunks(net, samples.checked_batches(net, batches, params["model"])):
        size = samples.size_of(net, inputs)
        integers = [tensor.quantize(x) for tensor, x in zip(graph.inputs, inputs, strict=True)]
        values = zip(activations, (*integers, *as_tuple(every_tensor(*integers))), strict=True)
        exact = {tensor: _per_sample(frozen[tensor].dequantize(x), tensor, size) for tensor, x in values}
        local, model = in_float(list(constants.values()), inputs, list(exact.values()))
        for (index, node), *pair in zip(watched.items(), local, model, strict=True):
            views = (_per_sample(x, node.output, size)[:count] for x in (exact[node.output], *pair))
            noise[index].add(frozen[node.output].scale, *views)
        total += count
    return noise, total


def _per_sample(values: Array, tensor: Tensor, size: int) -> np.ndarray:
    """With an axis of samples before the tensor's own shape."""
    return np.broadcast_to(np.asarray(values).reshape(-1, *tensor.shape), (size, *tensor.shape))
