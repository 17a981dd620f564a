"""Where quantization adds noise, layer by layer."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from qjax.core.operator import as_tuple
from qjax.graph import Graph, Tensor
from qjax.graph.batches import over_batch
from qjax.graph.interpret import float_step
from qjax.net import Net, forward
from qjax.training import samples
from qjax.training.analysis.passes import float_constants
from qjax.training.analysis.scores import Tally, decibels
from qjax.typing import Array, Params, PyTree

BINS, MARGIN = 48, 0.25
"""A histogram extends this share of the range beyond each end; its outer bins take the rest."""


@dataclasses.dataclass
class Noise:
    """Running sums for one layer's first result."""

    low: float
    high: float
    """The ends of its range."""
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(BINS, np.int64))
    clipped_count: int = 0
    _local_energy: float = 0.0
    _local_error: float = 0.0
    _model: Tally = dataclasses.field(default_factory=Tally)

    @property
    def edges(self) -> np.ndarray:
        margin = MARGIN * (self.high - self.low)
        return np.linspace(self.low - margin, self.high + margin, BINS + 1)

    def add(self, step: float, exact: np.ndarray, local: np.ndarray, model: np.ndarray) -> None:
        """`local` is the float layer on the quantized inputs, and `model` the float model's value."""
        self._model.add([exact], [model])
        finite = np.isfinite(local)  # Masks saturate on purpose.
        exact, local = exact[finite], local[finite]
        self._local_energy += float(np.square(local, dtype=np.float64).sum())
        self._local_error += float(np.square(exact - local, dtype=np.float64).sum())
        self.clipped_count += int(((local < self.low - step / 2) | (local > self.high + step / 2)).sum())
        ends = self.edges[0], self.edges[-1]
        self.counts += np.histogram(np.clip(local, *ends).astype(np.float64), BINS, ends)[0]

    @property
    def alone(self) -> float:
        """Mean square over squared error: how well the format holds the layer's values, with their offset."""
        if not self._local_energy:
            return -math.inf if self._local_error else math.inf
        return decibels(self._local_error / self._local_energy)

    @functools.cached_property
    def accumulated(self) -> float:
        return self._model.result().db

    @property
    def clipped(self) -> float:
        return self.clipped_count / max(self.counts.sum(), 1)


def first_position(net: Net, graph: Graph) -> int:
    """Of the plan's nodes in the frozen graph. Those that read a streaming model's state come before."""
    return [node.name for node in graph.nodes].index(net.plan.graph.nodes[0].name) if net.source.state else 0


def measure(
    net: Net, params: Params, graph: Graph, batches: Iterable[PyTree]
) -> tuple[dict[int, Noise], int]:
    """The noise of each node with a quantized result, by position, and the count of samples.

    `graph` is `net.freeze(params)`.
    """
    net, params = net.for_params(params), net.checked(params)
    nodes = enumerate(net.plan.graph.nodes, first_position(net, graph))
    plan, graph = net.plan, net.freeze_plan(params)
    frozen = dict(zip(plan.graph.tensors, graph.tensors, strict=True))
    real = float_constants(net, params)
    constants = {tensor: jax.device_put(real[tensor]) for tensor in plan.sources}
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
