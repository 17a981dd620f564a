"""The forward pass in training mode: BatchNorm on the batch's statistics, dropout, moving ranges."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.fused import fused
from ..core.operator import Spec
from ..core.qarray import QArray
from ..errors import QjaxError
from ..frontend.gradients.gradient_pass import clipped, real_value, unless_refused, with_gradient
from ..frontend.gradients.paths import GradientPaths
from ..frontend.recognised import Recognised
from ..frontend.training_mode.replay import Norm, Replay
from ..graph import Node, Tensor
from ..graph.batches import is_batched
from ..graph.interpret import float_step, interpret, quantized_step
from ..graph.loops.running import Runner
from ..graph.loops.schedule import Block, rolled
from ..typing import Array, Params, PyTree, Stats
from . import forward
from .live_player import BATCH, LivePlayer
from .plan.plan import Plan, made_from
from .prepare import moving, operands
from .prepare.repeats import once_each
from .rolled_steps import Joined, keeps_range, whole_schedule, with_loops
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
    if steps.replays and any("gain" in entries[tensor.name] for tensor in plan.weights):
        raise QjaxError(
            "equalised layers need BatchNorm's frozen statistics, and no dropout inside a layer: "
            "calibrate with `equalise=False`"
        )

    def folded() -> list[Array]:
        return [*operands.real_constants(plan, source.constants(params["model"], stats["model"])).values()]

    constants = dict(zip(plan.sources, fused(folded), strict=True))
    order = with_loops(plan, steps)
    model = _Model(plan, replay, steps, order, params["model"], stats["model"], entries, constants)

    def over_batch(program: Callable[[Sequence[Array]], T], inputs: Sequence[Array], out_axes: PyTree) -> T:
        axes = [0 if is_batched(tensor) else None for tensor in plan.graph.inputs]
        samples = [x if axis is None else x[:, None] for x, axis in zip(inputs, axes, strict=True)]
        return jax.vmap(program, (axes,), out_axes, axis_name=BATCH)(samples)

    averages, schedule = stats["ranges"], whole_schedule(order)
    if moving_ranges:
        # The batch is seen in float first, so that it fits its ranges even on the first step.
        still, frames = model.without_gradient(), lax.stop_gradient(inputs)
        before = fused(lambda: operands.prepare(plan, still.entries, still.constants, averages, schedule))
        spans = over_batch(lambda sample: _Observing(still, key, before).spans(sample), frames, None)
        averages = moving.updated(averages, spans, before.sizes)
    prepared = fused(lambda: operands.prepare(plan, entries, constants, averages, schedule))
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
    order: Sequence[Norm | Step | Joined]
    params: PyTree
    stats: PyTree
    entries: Mapping[str, Mapping[str, Array]]
    constants: Mapping[Tensor, Array]
    """In float, with the running statistics folded in."""

    def without_gradient(self) -> "_Model":
        params, entries = lax.stop_gradient((self.params, self.entries))
        constants = dict(
            zip(self.constants, once_each(lax.stop_gradient, [*self.constants.values()]), strict=True)
        )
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
        for item in self.model.order:
            if isinstance(item, Norm):
                self.player.normalise(item)
                continue
            sources = {tensor: results[step] for tensor, step in item.sources.items()}
            if isinstance(item, Joined):
                runner = self.through_loops(item, sources)
                found = {step: runner.value(step.tensor) for step in item.results}
            else:
                found = {
                    item: self.held(item.tensor, given[item])
                    if item in given
                    else self.computed(item, sources)
                }
            results.update(found)
            for step, x in found.items():
                if step.term is not None:
                    self.player.know(step.term, _real(x))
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

    def in_float(
        self, held: Callable[[Tensor, Array], QArray], node: Node, inputs: Sequence[QArray | None]
    ) -> list[QArray]:
        """A node on the real values of its operands. Its results are held, unless it only passes values on."""
        results = float_step(node, [None if x is None else _real(x) for x in inputs])
        return [
            QArray(y) if keeps_range(self.plan, node, tensor) else held(tensor, y)
            for tensor, y in zip(node.outputs, results, strict=True)
        ]

    @abc.abstractmethod
    def held(self, tensor: Tensor, values: Array) -> QArray:
        """Real values, as this pass keeps them in a tensor."""

    @abc.abstractmethod
    def through_nodes(self, step: Step, sources: Mapping[Tensor, QArray]) -> QArray:
        """A step's result, from its nodes."""

    @abc.abstractmethod
    def through_loops(self, joined: Joined, sources: Mapping[Tensor, QArray]) -> Runner:
        """A runner that has run the nodes of these steps."""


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
        return forward.held(self.prepared.specs, tensor, values)

    def through_nodes(self, step: Step, sources: Mapping[Tensor, QArray]) -> QArray:
        prepared = self.rounded(step)
        values = {**prepared.constants, **sources}
        self._interpret(step.nodes, values, prepared.specs)
        return values[step.tensor]

    def through_loops(self, joined: Joined, sources: Mapping[Tensor, QArray]) -> Runner:
        def evaluate(block: Block, values: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]) -> None:
            self._interpret(block.nodes, values, specs)

        stacks = (
            stack for stack, column in joined.schedule.columns.items() if column[-1] in joined.unrounded
        )
        floats = {*joined.unrounded, *stacks}
        specs = {tensor: spec for tensor, spec in self.prepared.specs.items() if tensor not in floats}
        runner = Runner(joined.schedule, {**self.prepared.constants, **sources}, specs)
        runner.run(evaluate, evaluate)
        return runner

    def _interpret(
        self, nodes: Sequence[Node], values: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]
    ) -> None:
        on_integers = quantized_step(specs, self.plan.graph.arithmetic)
        in_float = functools.partial(self.in_float, functools.partial(forward.held, specs))

        def compute(node: Node, inputs: Sequence[QArray | None]) -> Sequence[QArray]:
            after_dropout = any(t and t.scale is not None and values[t].scale is None for t in node.inputs)
            return in_float(node, inputs) if after_dropout else on_integers(node, inputs)

        interpret(nodes, values, compute)


class _Observing(_Pass):
    """In float, noting what each range has to hold."""

    def __init__(self, model: _Model, key: jax.Array, prepared: operands.Operands) -> None:
        super().__init__(model, key, prepared)
        self._numbers = {range_: number for number, range_ in enumerate(self.plan.ranges_by_name)}
        self._seen: list[tuple[list[int], jax.Array]] = []
        """The numbers of some ranges, with a lowest and a highest value for each."""
        corrected = operands.corrected(self.plan, model.entries, model.constants)
        constants = forward.float_constants(self.plan, corrected)
        self.constants = {tensor: self.held(tensor, x) for tensor, x in constants.items()}

    def spans(self, sample: Sequence[Array]) -> Array:
        """A row for each of `plan.ranges_by_name`, with its lowest and highest value in the batch."""
        self.run(sample)
        if not self._seen:
            return np.zeros((0, 2), np.float32)
        numbers, ends = zip(*self._seen, strict=True)
        rows = jnp.full((len(self._numbers), 2), -np.inf, np.float32).at[np.concatenate(numbers)]
        # The lowest value is the highest of the negated ones.
        signs = np.array([[-1, 1]], np.float32)
        return signs * lax.pmax(rows.max(signs * jnp.concatenate(ends)), BATCH)

    def held(self, tensor: Tensor, values: Array) -> QArray:
        values = values if tensor.scale is None else values.astype(np.float32)
        if self.plan.ranges.get(tensor) in self._numbers:
            self._see([tensor], values)
        return QArray(values)

    def _see(self, tensors: Sequence[Tensor], values: Array) -> None:
        """`values` are those of the tensors in turn."""
        # Masks and padding saturate, and must not drag the range along.
        rows = jnp.where(jnp.isfinite(values), values, 0).reshape(len(tensors), -1)
        numbers = [self._numbers[self.plan.ranges[tensor]] for tensor in tensors]
        self._seen.append((numbers, jnp.stack([rows.min(axis=1), rows.max(axis=1)], axis=1)))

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
        interpret(step.nodes, values, functools.partial(self.in_float, self.held))
        return values[step.tensor]

    def through_loops(self, joined: Joined, sources: Mapping[Tensor, QArray]) -> Runner:
        plan, narrow = self.plan, narrow_weights(self.plan, joined.nodes)
        own = (t for node in joined.nodes for t in node.outputs if not keeps_range(plan, node, t))
        watched = dict.fromkeys(tensor for tensor in own if plan.ranges.get(tensor) in self._numbers)
        schedule = rolled(joined.nodes, [*watched, *joined.schedule.wanted])
        rounded = {
            tensor: QArray(real_value(self.prepared.constants[tensor])) for tensor in dict.fromkeys(narrow)
        }
        runner = Runner(schedule, {**self.constants, **sources, **rounded}, {})
        runner.run(forward.evaluate_in_float, forward.evaluate_in_float)
        for group in schedule.wanted_in_groups:
            if tensors := [tensor for tensor in group if tensor in watched]:
                self._see(tensors, runner.stack(tensors).values)
        return runner


def _real(x: QArray) -> Array:
    return x.values if x.scale is None else real_value(x)
