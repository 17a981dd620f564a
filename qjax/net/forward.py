"""The forward pass of a plan: in integers with gradients, or in float as the model was."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Spec
from ..core.qarray import QArray
from ..frontend.gradients.gradient_pass import BoundRules, Pass, float_pass
from ..frontend.gradients.gradient_pass import real_value as real_value
from ..frontend.gradients.tape import Gains
from ..frontend.recognised import Recognised
from ..graph import Node, Tensor
from ..graph.batches import over_batch
from ..graph.floats import float_node as float_node
from ..graph.floats import float_spec
from ..graph.interpret import quantized_step
from ..typing import Array
from .plan.plan import Plan
from .prepare import ranges
from .prepare.operands import Operands, quantize


def bound_rules(source: Recognised, plan: Plan, params: Mapping[str, Any]) -> BoundRules:
    """What a pass needs to follow the model's own gradient rules. For a float pass, leave out the ranges."""
    if source.rules.model is None:
        return BoundRules()
    leaves = source.rules.model.gather(params["model"], source.stats)
    return BoundRules(source.rules, leaves, gains=channel_gains(plan, params.get("ranges", {})))


def channel_gains(plan: Plan, entries: Mapping[str, Any]) -> Gains:
    """The factors by which equalisation has scaled the channels between one layer and the next."""
    gains: dict[Tensor, Array] = {}
    for node in plan.graph.nodes:
        weights = next((tensor for tensor in node.inputs if tensor in plan.weights), None)
        if weights is None and node.inputs[0] in gains:
            gains[node.output] = gains[node.inputs[0]]
        elif weights is not None and "gain" in entries.get(weights.name, {}):
            gains[node.output] = ranges.read(entries[weights.name], "gain").reshape(-1)
    return {tensor.name: gain for tensor, gain in gains.items()}


def quantized_inputs(plan: Plan, operands: Operands, inputs: Sequence[Array]) -> dict[Tensor, QArray]:
    return {
        tensor: tensor.holding(x)
        if tensor.scale is None
        else quantize(x.astype(np.float32), operands.specs[tensor])
        for tensor, x in zip(plan.graph.inputs, inputs, strict=True)
    }


def quantized_node(
    plan: Plan, node: Node, specs: Mapping[Tensor, Spec], values: Mapping[Tensor, QArray]
) -> dict[Tensor, QArray]:
    """A node's results for one sample, from the device's arithmetic."""
    inputs = [tensor and values[tensor] for tensor in node.inputs]
    results = quantized_step(specs, plan.graph.arithmetic)(node, inputs)
    return dict(zip(node.outputs, results, strict=True))


def with_nan_of(sample: Sequence[Array], results: Sequence[Array]) -> list[Array]:
    """A sample's results, or NaN if it has one. No integer stands for NaN, so rounding has hidden it."""
    real = [lax.stop_gradient(x) for x in sample if jnp.issubdtype(x.dtype, jnp.floating)]
    zero_or_nan = sum(jnp.where(jnp.isnan(x), x, 0).sum() for x in real)
    return [y + zero_or_nan if real and jnp.issubdtype(y.dtype, jnp.floating) else y for y in results]


def run_quantized(
    plan: Plan,
    operands: Operands,
    inputs: Sequence[Array],
    wanted: Sequence[Tensor],
    bound: BoundRules | None = None,
) -> list[Array]:
    """The dequantized values of the `wanted` tensors for a batch."""

    def one_sample(*sample: Array) -> list[Array]:
        run = Pass(plan.graph, {**operands.constants, **quantized_inputs(plan, operands, sample)}, bound)
        for node in plan.graph.nodes:
            run.step(node, lambda node, values: quantized_node(plan, node, operands.specs, values))
        return with_nan_of(sample, run.results(wanted))

    return over_batch(one_sample, plan.graph.inputs, inputs)


def float_constants(plan: Plan, constants: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """`constants`, and the real values of those that do not come from the model."""
    fixed = {t: t.dequantize(t.data) for t in plan.graph.tensors if t.data is not None and t not in constants}
    return {**fixed, **constants}


def run_float(
    plan: Plan,
    constants: Mapping[Tensor, Array],
    inputs: Sequence[Array],
    wanted: Sequence[Tensor],
    bound: BoundRules | None = None,
) -> list[Array]:
    """The float model's values of the `wanted` tensors for a batch."""

    def one_sample(*sample: Array) -> list[Array]:
        values = float_constants(plan, constants)
        values.update(
            (t, x.astype(float_spec(t).dtype)) for t, x in zip(plan.graph.inputs, sample, strict=True)
        )
        return float_pass(plan.graph, values, bound).results(wanted)

    return over_batch(one_sample, plan.graph.inputs, inputs)
