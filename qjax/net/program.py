"""The computations behind a net's methods, and their compiled forms."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax
import numpy as np

from ..core.fused import fused
from ..core.promotion import standard_promotion
from ..core.qarray import QArray
from ..frontend.jaxpr.graph_calls import GraphCall
from ..frontend.recognised import Recognised
from ..graph import Graph, Tensor
from ..graph.loops.schedule import Schedule
from ..typing import Array, Params, PyTree, Stats
from . import forward, live, saturation
from .plan.boundary import logits_of
from .plan.loops import schedule_of
from .plan.plan import Plan
from .prepare import operands
from .prepare.moving import Moving

Result = TypeVar("Result")
State = dict[str, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A model with its statistics, and its plan. The methods take checked parameters and flat inputs."""

    source: Recognised
    plan: Plan
    averages: Moving | None = None
    """The moving ranges, if the net came from `with_stats`."""
    compiled: dict[Hashable, Callable[..., object]] = dataclasses.field(default_factory=dict)
    """Statistics are arguments of these, so programs that differ only in those share them."""

    def run(self, method: Callable[..., Result], *arguments: object, **static: Hashable) -> Result:
        """One of the methods below under `jit`, and under JAX's usual promotion rules whatever the caller's are."""
        key = (method, *static.items())
        if key not in self.compiled:
            # The compiled function outlives this call, so it must not hold statistics that may be traced.
            source, plan = dataclasses.replace(self.source, stats=None), self.plan

            @functools.partial(jax.jit, inline=True)
            def function(stats: PyTree, averages: Moving | None, *arguments: object) -> Result:
                program = Program(dataclasses.replace(source, stats=stats), plan, averages)
                with standard_promotion():
                    return method(program, *arguments, **static)

            self.compiled[key] = function
        compiled: Callable = self.compiled[key]
        return compiled(self.source.stats, self.averages, *arguments)

    @property
    def state_names(self) -> list[str]:
        """The state of a streaming model comes after the model's own inputs, and after its outputs."""
        return [tensor.name for tensor in self.plan.real_inputs[self.source.in_tree.num_leaves :]]

    def constants(self, model: PyTree) -> dict[Tensor, Array]:
        """The float value of each constant that comes from the model's parameters."""
        return operands.real_constants(self.plan, self.source.constants(model, self.source.stats))

    def step(self, params: Params, inputs: Sequence[Array]) -> tuple[State, PyTree]:
        rules = forward.bound_rules(self.source, self.plan, params)
        schedule = schedule_of(self.plan, self.plan.results, rules.rules)
        prepared = fused(lambda: self._prepared(params, schedule))
        results = forward.run_quantized(self.plan, prepared, inputs, self.plan.results, rules)
        results = saturation.watched(self.plan, results)
        state = zip(self.state_names, results[self.source.out_tree.num_leaves :], strict=True)
        return dict(state), self._outputs(results)

    def apply(self, params: Params, inputs: Sequence[Array]) -> PyTree:
        return self.step(params, inputs)[1]

    def apply_float(self, params: Params, inputs: Sequence[Array]) -> PyTree:
        def results(model: PyTree, stats: PyTree, inputs: Sequence[Array]) -> Sequence[Array]:
            program = Program(dataclasses.replace(self.source, stats=stats), self.plan)
            rules = forward.bound_rules(program.source, self.plan, {"model": model})
            return forward.run_float(self.plan, program.constants(model), inputs, self.plan.results, rules)

        leaves = params["model"], self.source.stats
        return self._outputs(self._graph_call(leaves).wrap(results)(*leaves, inputs))

    def intermediates(self, params: Params, inputs: Sequence[Array]) -> list[QArray]:
        rules = forward.bound_rules(self.source, self.plan, params)
        schedule = schedule_of(self.plan, self.plan.graph.tensors, rules.rules)
        prepared = fused(lambda: self._prepared(params, schedule))
        return forward.run_every_tensor(self.plan, prepared, inputs, rules, schedule)

    def train_apply(
        self, params: Params, key: jax.Array, inputs: Sequence[Array], moving_ranges: bool
    ) -> tuple[PyTree, Stats]:
        stats = {"model": self.source.stats, "ranges": self.averages}
        results, stats = live.run_live(self.source, self.plan, params, stats, key, inputs, moving_ranges)
        return self._outputs(saturation.watched(self.plan, results)), stats

    def freeze(self, params: Params) -> Graph:
        """In NumPy, and not under `run`, so that nothing is compiled."""
        params, stats, averages = jax.tree.map(np.asarray, (params, self.source.stats, self.averages))
        program = Program(dataclasses.replace(self.source, stats=stats), self.plan, averages)
        return operands.frozen_graph(self.plan, program._prepared(params))

    def _prepared(self, params: Params, schedule: Schedule | None = None) -> operands.Operands:
        constants = self.constants(params["model"])
        return operands.prepare(self.plan, params["ranges"], constants, self.averages, schedule)

    def _graph_call(self, leaves: PyTree) -> GraphCall:
        """What a model that calls `apply_float` is traced to: the graph before it was fitted to a target."""
        source = dataclasses.replace(self.source, stats=None)  # The statistics may be traced.
        graph, results = source.graph, tuple(source.graph.outputs)
        if tuple(self.plan.results) != self.plan.graph.outputs:
            count = source.out_tree.num_leaves
            results = (*logits_of(graph.replace(outputs=results[:count])), *results[count:])
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), leaves)
        return GraphCall(graph, results, shapes, source.constant_terms, has_rules=bool(source.rules.found))

    def _outputs(self, values: Sequence[Array]) -> PyTree:
        """In the model's own structure. Logits take the shape of the output that they stand before."""
        shaped = (
            value if result is output else value.reshape(-1, *output.shape[1:])
            for value, result, output in zip(values, self.plan.results, self.plan.graph.outputs, strict=True)
        )
        return self.source.out_tree.unflatten(itertools.islice(shaped, self.source.out_tree.num_leaves))
