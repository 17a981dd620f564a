"""How much of a model's output error each layer's rounding causes, by itself."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from qjax.graph import Tensor
from qjax.graph.batches import over_batch
from qjax.graph.interpret import float_step, interpret
from qjax.net import forward
from qjax.net.net import Net
from qjax.net.plan.plan import Range, Weights
from qjax.net.prepare import ranges
from qjax.net.prepare.rounding import simulate_weights
from qjax.typing import Array, PyTree

from ..samples import Inputs, size_of, unpadded

Sample = Sequence[tuple[Inputs, int]]


def relative_error(outputs: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> float:
    """The mean, over the outputs, of the squared error as a share of the mean square."""
    shares = []
    for output, wanted in zip(outputs, reference, strict=True):
        finite = np.isfinite(wanted)
        found, wanted = output[finite].astype(np.float64), wanted[finite].astype(np.float64)
        shares.append(np.square(found - wanted).sum() / (np.square(wanted).sum() + 1e-30))
    return float(np.mean(shares))


def outputs_on(net: Net, sample: Sample, function: Callable[[Inputs], PyTree]) -> list[np.ndarray]:
    """The leaves of `function(inputs)` for all of a sample."""
    parts = [
        [unpadded(leaf, count, size_of(net, inputs)) for leaf in jax.tree.leaves(function(inputs))]
        for inputs, count in sample
    ]
    return [np.concatenate(list(map(np.atleast_1d, leaves))) for leaves in zip(*parts, strict=True)]


class Sensitivity:
    """One float program, in which any weights can be replaced and any range can be switched on."""

    def __init__(self, net: Net, constants: Mapping[Tensor, np.ndarray], sample: Sample) -> None:
        self._net, self._constants, self._sample = net, constants, sample
        plan = net.plan
        on_device = jax.device_put([constants[tensor] for tensor in plan.sources])
        self._on_device = dict(zip(plan.sources, on_device, strict=True))
        self._rows = {range_: row for row, range_ in enumerate(dict.fromkeys(plan.ranges.values()))}
        self._program = jax.jit(self._run)
        self._reference = self._outputs({}, {})

    def of_weights(self, tensor: Tensor, weights: Weights) -> float:
        values = self._constants[tensor]
        rounded = simulate_weights(tensor, weights, values, ranges.least_error_scale(weights, values))
        return relative_error(self._outputs({tensor: jnp.asarray(rounded)}, {}), self._reference)

    def of_range(self, range_: Range, entries: Mapping[str, ranges.Entry]) -> float:
        grid = ranges.activation_grid(range_, entries)
        return relative_error(self._outputs({}, {range_: grid}), self._reference)

    def _outputs(
        self, replaced: Mapping[Tensor, Array], grids: Mapping[Range, np.ndarray]
    ) -> list[np.ndarray]:
        table = np.zeros((len(self._rows), 3), np.float32)
        for range_, grid in grids.items():
            table[self._rows[range_]] = grid
        constants = list({**self._on_device, **replaced}.values())
        return outputs_on(self._net, self._sample, lambda inputs: self._program(constants, table, inputs))

    def _run(self, constants: list[Array], table: jax.Array, inputs: Inputs) -> list[jax.Array]:
        plan = self._net.plan

        def held(tensor: Tensor, x: Array) -> Array:
            if tensor not in plan.ranges:
                return x
            scale, low, high = table[self._rows[plan.ranges[tensor]]]
            return jnp.where(scale > 0, jnp.clip(jnp.round(x / scale), low, high) * scale, x)

        def one_sample(*sample: jax.Array) -> list[jax.Array]:
            values = forward.float_constants(plan, dict(zip(plan.sources, constants, strict=True)))
            values |= {t: held(t, x) for t, x in zip(plan.graph.inputs, sample, strict=True)}
            interpret(plan.graph.nodes, values, float_step, then=held)
            return [jnp.asarray(values[tensor]) for tensor in plan.results]

        return over_batch(one_sample, plan.graph.inputs, inputs)
