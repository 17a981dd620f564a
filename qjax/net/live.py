"""The forward pass in training mode: BatchNorm on the batch's statistics, dropout, moving ranges."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.fused import fused
from ..core.qarray import QArray
from ..errors import QjaxError
from ..frontend.gradients.gradient_pass import clipped, real_value, unless_refused, with_gradient
from ..frontend.gradients.paths import GradientPaths
from ..frontend.recognised import Recognised
from ..frontend.training_mode.replay import Norm, Replay
from ..graph import Node, Tensor
from ..graph.batches import is_batched
from ..graph.interpret import float_step, interpret, quantized_step
from ..typing import Array, Params, PyTree, Stats
from . import forward
from .live_player import BATCH, LivePlayer
from .plan.plan import Plan, Range, made_from
from .prepare import moving, operands
from .steps import Step, Steps, narrow_weights

T = TypeVar("T")


def run_live(
    source: Recognised,
    plan: Plan,
    params: Params,
    stats: Stats,
    key: jax.Array,
    inputs: Sequence[Array],
    moving_ranges: bool,
) -> tuple[list[jax.Array], Stats]:
    """The dequantized results for a batch, and the statistics after it."""
    replay = source.training.replay if source.training else Replay()
    steps, entries = Steps(plan, replay, GradientPaths(source.rules, plan.graph).replayed), params["ranges"]
    if steps.replays and any("input_gain" in entry for entry in entries.values()):
        raise QjaxError(
            "equalised layers need BatchNorm's frozen statistics, and no dropout inside a layer: "
            "calibrate with `equalise=False`"
        )

    def folded() -> list[Array]:
        return [*operands.real_constants(plan, source.constants(params["model"], stats["model"])).values()]

    constants = dict(zip(plan.sources, fused(folded), strict=True))
    model = _Model(plan, replay, steps, params["model"], stats["model"], entries, constants)

    def over_batch(program: Callable[[Sequence[Array]], T], inputs: Sequence[Array], out_axes: PyTree) -> T:
        axes = [0 if is_batched(tensor) else None for tensor in plan.graph.inputs]
        samples = [x if axis is None else x[:, None] for x, axis in zip(inputs, axes, strict=True)]
        return jax.vmap(program, (axes,), out_axes, axis_name=BATCH)(samples)

    averages = stats["ranges"]
    if moving_ranges:
        # The batch is seen in float first, so that it fits its ranges even on the first step.
        still, frames = model.without_gradient(), lax.stop_gradient(inputs)
        before = fused(lambda: operands.prepare(plan, still.entries, still.constants, averages))
        spans = over_batch(lambda sample: _Observing(still, key, before).spans(sample), frames, None)
        averages = moving.updated(averages, spans, before.sizes)
    prepared = fused(lambda: operands.prepare(plan, entries, constants, averages))
    results, after = over_batch(
        lambda sample: _Rounding(model, key, prepared).results(sample), inputs, (0, None)
    )
    results = unless_refused(source.rules.refusal or steps.refusal, results)
    return [lax.collapse(y, 0, 2) for y in results], {"model": after, "ranges": averages}


@dataclasses.dataclass(frozen=True)
class _Model:
    plan: Plan
    replay: Replay
    steps: Steps
    params: PyTree
    stats: PyTree
    entries: Mapping[str, Mapping[str, Array]]
    constants: Mapping[Tensor, Array]
    """In float, with the running statistics folded in."""

    def without_gradient(self) -> "_Model":
        params, entries = lax.stop_gradient((self.params, self.entries))
        constants = {tensor: lax.stop_gradient(x) for tensor, x in self.constants.items()}
        return dataclasses.replace(self, params=params, entries=entries, constants=constants)


class _Pass(abc.ABC):
    """Takes one sample through the steps. A value without a scale has not been rounded."""

    def __init__(self, model: _Model, key: jax.Array, prepared: operands.Operands) -> None:
        self.model, self.plan, self.prepared = model, model.plan, prepared
        gains = forward.channel_gains(model.plan, model.entries)
        self.player = LivePlayer(model.replay, model.params, model.stats, gains, key)

    def run(self, sample: Sequence[Array]) -> list[jax.Array]:
        results: dict[Step, QArray] = {}
        given = dict(zip(self.model.steps.inputs, sample, strict=True))
        for step in self.model.steps.order:
            if isinstance(step, Norm):
                self.player.normalise(step)
                continue
            if step in given:
                results[step] = self.held(step.tensor, given[step])
            else:
                results[step] = self.computed(step, {t: results[s] for t, s in step.sources.items()})
            if step.term is not None:
                self.player.know(step.term, _real(results[step]))
        return [real_value(results[step]) for step in self.model.steps.results]

    def computed(self, step: Step, sources: Mapping[Tensor, QArray]) -> QArray:
        if step.term is None or not step.replayed:
            return self.through_nodes(step, sources)
        values = self.player.tensor_of(step.term)
        # What a dropout keeps is scaled up, and would not fit the range that inference needs.
        return self.held(step.tensor, values) if step.nodes else QArray(values)

    def refolded(self, step: Step) -> dict[Tensor, Array]:
        """The float constants of a step's nodes, with the statistics that its BatchNorms measured."""
        inputs = (tensor for node in step.nodes for tensor in node.inputs)
        sources = {tensor: self.plan.sources[tensor] for tensor in inputs if tensor in self.plan.sources}
        names = {name for source in sources.values() for name in made_from(source)}
        part = dataclasses.replace(self.plan, sources=sources)
        return operands.real_constants(part, self.player.constants(names, step.norms))

    def rounded(self, step: Step) -> operands.Operands:
        """The integer constants for a step."""
        if not step.norms:
            return self.prepared
        changed = self.refolded(step)
        constants = {**self.model.constants, **changed}
        return operands.prepare_again(self.plan, self.model.entries, constants, changed, self.prepared)

    def in_float(self, node: Node, inputs: Sequence[QArray | None]) -> list[QArray]:
        """A node on the real values of its operands. Its results are held, unless it only passes values on."""
        results = float_step(node, [None if x is None else _real(x) for x in inputs])
        return [
            QArray(y) if _keeps_range(self.plan, node, tensor) else self.held(tensor, y)
            for tensor, y in zip(node.outputs, results, strict=True)
        ]

    @abc.abstractmethod
    def held(self, tensor: Tensor, values: Array) -> QArray:
        """Real values, as this pass keeps them in a tensor."""

    @abc.abstractmethod
    def through_nodes(self, step: Step, sources: Mapping[Tensor, QArray]) -> QArray:
        """A step's result, from its nodes."""


class _Rounding(_Pass):
    """On the device's integers."""

    def results(self, sample: Sequence[Array]) -> tuple[list[jax.Array], PyTree]:
        return forward.with_nan_of(sample, self.run(sample)), self.player.stats

    def computed(self, step: Step, sources: Mapping[Tensor, QArray]) -> QArray:
        result = super().computed(step, sources)
        if not step.replays_gradient or step.term is None or step.term.dtype != np.float32:
            return result
        real = self.player.tensor_of(step.term)
        return with_gradient(result, clipped(real, result, sources.values()) if step.nodes else real)

    def held(self, tensor: Tensor, values: Array) -> QArray:
        return forward.held(self.prepared, tensor, values)

    def through_nodes(self, step: Step, sources: Mapping[Tensor, QArray]) -> QArray:
        prepared = self.rounded(step)
        on_integers = quantized_step(prepared.specs, self.plan.graph.arithmetic)
        values = {**prepared.constants, **sources}

        def compute(node: Node, inputs: Sequence[QArray | None]) -> Sequence[QArray]:
            after_dropout = any(t and t.scale is not None and values[t].scale is None for t in node.inputs)
            return self.in_float(node, inputs) if after_dropout else on_integers(node, inputs)

        interpret(step.nodes, values, compute)
        return values[step.tensor]


class _Observing(_Pass):
    """In float, noting what each range has to hold."""

    def __init__(self, model: _Model, key: jax.Array, prepared: operands.Operands) -> None:
        super().__init__(model, key, prepared)
        self.seen: dict[Range, list[jax.Array]] = {range_: [] for range_ in self.plan.ranges_by_name}
        corrected = operands.corrected(self.plan, model.entries, model.constants)
        constants = forward.float_constants(self.plan, corrected)
        self.constants = {tensor: self.held(tensor, x) for tensor, x in constants.items()}

    def spans(self, sample: Sequence[Array]) -> list[tuple[jax.Array, jax.Array]]:
        """The lowest and highest value in the batch, for each of `plan.ranges_by_name`."""
        self.run(sample)
        ends = [jnp.concatenate(found) for found in self.seen.values()]
        return [(lax.pmin(x.min(), BATCH), lax.pmax(x.max(), BATCH)) for x in ends]

    def held(self, tensor: Tensor, values: Array) -> QArray:
        values = values if tensor.scale is None else values.astype(np.float32)
        if (range_ := self.plan.ranges.get(tensor)) in self.seen:
            # Masks and padding saturate, and must not drag the range along.
            finite = jnp.where(jnp.isfinite(values), values, 0)
            self.seen[range_].append(jnp.stack([finite.min(), finite.max()]))
        return QArray(values)

    def computed(self, step: Step, sources: Mapping[Tensor, QArray]) -> QArray:
        if step.replayed and step.nodes:
            self.through_nodes(step, sources)  # For the ranges between its nodes.
        return super().computed(step, sources)

    def through_nodes(self, step: Step, sources: Mapping[Tensor, QArray]) -> QArray:
        values = {**self.constants, **sources}
        if step.norms:
            corrected = operands.corrected(self.plan, self.model.entries, self.refolded(step))
            values |= {tensor: QArray(x) for tensor, x in corrected.items()}
        # Rounding to a few bits changes the size of a layer's results.
        if narrow := narrow_weights(self.plan, step.nodes):
            rounded = self.rounded(step).constants
            values |= {tensor: QArray(real_value(rounded[tensor])) for tensor in narrow}
        interpret(step.nodes, values, self.in_float)
        return values[step.tensor]


def _real(x: QArray) -> Array:
    return x.values if x.scale is None else real_value(x)


def _keeps_range(plan: Plan, node: Node, result: Tensor) -> bool:
    """The node moves or picks values within the range of its operands."""
    shared = plan.ranges.get(result)
    moves = node.operator.keeps_scale
    return moves and shared is not None and any(plan.ranges.get(tensor) is shared for tensor in node.inputs)
