"""The forward pass of a plan: in integers with gradients, or in float as the model was."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Spec
from ..core.qarray import QArray
from ..frontend.gradients.gradient_pass import BoundRules, run_for_integers, run_graph, run_in_float
from ..frontend.gradients.tape import Gains
from ..frontend.recognised import Recognised
from ..graph import Tensor
from ..graph.batches import over_batch
from ..graph.interpret import float_spec, interpret, quantized_step, unrounded_step
from ..graph.loops.running import Runner
from ..graph.loops.schedule import Block, Schedule
from ..typing import Array, Params
from .plan.loops import schedule_of
from .plan.plan import Plan
from .prepare import ranges
from .prepare.operands import Operands
from .prepare.rounding import quantize


def bound_rules(source: Recognised, plan: Plan, params: Params) -> BoundRules:
    """What a pass needs to follow the model's own gradient rules. For a float pass, leave out the ranges."""
    if source.rules.model is None:
        return BoundRules()
    leaves = source.rules.model.gather(params["model"], source.stats)
    return BoundRules(source.rules, leaves, gains=channel_gains(plan, params.get("ranges", {})))


def channel_gains(plan: Plan, entries: Mapping[str, Mapping[str, Array]]) -> Gains:
    """The factors by which equalisation has scaled the channels between one layer and the next."""
    gains: dict[Tensor, jax.Array] = {}
    for node in plan.graph.nodes:
        weights = next((tensor for tensor in node.inputs if tensor in plan.weights), None)
        if weights is None and node.inputs[0] in gains:
            gains[node.output] = gains[node.inputs[0]]
        elif weights is not None and "gain" in entries.get(weights.name, {}):
            gains[node.output] = jnp.ravel(ranges.read(entries[weights.name], "gain"))
    return {tensor.name: gain for tensor, gain in gains.items()}


def held(specs: Mapping[Tensor, Spec], tensor: Tensor, x: Array) -> QArray:
    """Real values as the tensor holds them: rounded, unless it has no scale."""
    if tensor.scale is None:
        return tensor.holding(x)
    return quantize(x.astype(np.float32), specs[tensor])


def with_nan_of(sample: Sequence[Array], results: Sequence[jax.Array]) -> list[jax.Array]:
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
) -> list[jax.Array]:
    """The dequantized values of the `wanted` tensors for a batch."""
    schedule = schedule_of(plan, wanted, None if bound is None else bound.rules)
    step_for = functools.partial(quantized_step, arithmetic=plan.graph.arithmetic)

    def one_sample(*sample: Array) -> list[jax.Array]:
        values = dict(operands.constants)
        for tensor, x in zip(plan.graph.inputs, sample, strict=True):
            values[tensor] = held(operands.specs, tensor, x)
        results = run_graph(plan.graph, values, operands.specs, step_for, wanted, bound, schedule)
        return with_nan_of(sample, results)

    return over_batch(one_sample, plan.graph.inputs, inputs)


def run_every_tensor(
    plan: Plan, operands: Operands, inputs: Sequence[Array], bound: BoundRules, schedule: Schedule
) -> list[QArray]:
    """Each of the graph's tensors, in order, for a batch. `schedule` must want them all."""
    graph = plan.graph
    step_for = functools.partial(quantized_step, arithmetic=graph.arithmetic)
    computed = [tensor for tensor in graph.tensors if tensor.data is None]

    def one_sample(*sample: Array) -> list[tuple[Array, jax.Array]]:
        values = dict(operands.constants)
        for tensor, x in zip(graph.inputs, sample, strict=True):
            values[tensor] = held(operands.specs, tensor, x)
        return run_for_integers(graph, values, operands.specs, step_for, computed, bound, schedule)

    found = dict(operands.constants)
    for tensor, (values, real) in zip(computed, over_batch(one_sample, graph.inputs, inputs), strict=True):
        if tensor.scale is None:
            found[tensor] = tensor.holding(real)
        else:
            spec = operands.specs[tensor]
            found[tensor] = dataclasses.replace(
                tensor.holding(values), scale=spec.scale, zero_point=spec.zero_point, real=real
            )
    return [found[tensor] for tensor in graph.tensors]


def float_constants(plan: Plan, constants: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
    """`constants`, and the real values of those that do not come from the model."""
    fixed = {t: t.dequantize(t.data) for t in plan.graph.tensors if t.data is not None and t not in constants}
    return {**fixed, **plan.unclipped, **constants}


def run_float(
    plan: Plan,
    constants: Mapping[Tensor, Array],
    inputs: Sequence[Array],
    wanted: Sequence[Tensor],
    bound: BoundRules | None = None,
) -> list[jax.Array]:
    """The float model's values of the `wanted` tensors for a batch."""
    schedule = schedule_of(plan, wanted, None if bound is None else bound.rules)

    def one_sample(*sample: Array) -> list[jax.Array]:
        return run_in_float(plan.graph, _float_values(plan, constants, sample), wanted, bound, schedule)

    return over_batch(one_sample, plan.graph.inputs, inputs)


def evaluate_in_float(block: Block, values: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]) -> None:
    """For a `Runner` that rounds nothing."""
    interpret(block.nodes, values, unrounded_step)


def observe_float(
    plan: Plan, constants: Mapping[Tensor, Array], inputs: Sequence[Array], schedule: Schedule
) -> list[Array]:
    """`run_float` without gradient rules, and with one result for each of `schedule.wanted_in_groups`.

    A result has an axis of samples, then one along the group. So a loop has no result for each of its steps.
    """

    def one_sample(*sample: Array) -> list[Array]:
        values = _float_values(plan, constants, sample)
        runner = Runner(schedule, {tensor: QArray(x) for tensor, x in values.items()}, {})
        runner.run(evaluate_in_float, evaluate_in_float)
        return [runner.stack(group).values[None] for group in schedule.wanted_in_groups]

    return over_batch(one_sample, plan.graph.inputs, inputs)


def _float_values(
    plan: Plan, constants: Mapping[Tensor, Array], sample: Sequence[Array]
) -> dict[Tensor, Array]:
    inputs = zip(plan.graph.inputs, sample, strict=True)
    return float_constants(plan, constants) | {t: x.astype(float_spec(t).dtype) for t, x in inputs}
