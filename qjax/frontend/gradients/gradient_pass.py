"""Runs a graph's nodes for one sample, and gives each result the gradient that it has in the model."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.operator import Spec
from ...core.qarray import QArray
from ...errors import QjaxError
from ...graph import Graph, Node, Tensor
from ...graph.interpret import Step, interpret, unrounded_step
from ...graph.loops.running import Runner
from ...graph.loops.schedule import Block, Schedule
from ...typing import Array
from .replays import Replays
from .rules import GradientRules
from .tape import Gains, Leaves, Player, varying_axes

_MARGIN = 0.02
"""Of a range. A binary activation lies at its very ends, give or take the rounding of earlier steps."""


@dataclasses.dataclass(frozen=True)
class BoundRules:
    """A model's rules, with what it takes to run its tape."""

    rules: GradientRules = dataclasses.field(default_factory=GradientRules)
    leaves: Leaves = dataclasses.field(default_factory=dict)
    gains: Gains = dataclasses.field(default_factory=dict)


def real_value(x: QArray) -> jax.Array:
    """The numbers that `x` stands for, with their gradient if they have one."""
    return jnp.asarray(x.to_float() if x.real is None else x.real)


def run_graph(
    graph: Graph,
    values: Mapping[Tensor, QArray],
    specs: Mapping[Tensor, Spec],
    step_for: Callable[[Mapping[Tensor, Spec]], Step[QArray]],
    wanted: Sequence[Tensor],
    bound: BoundRules | None = None,
    schedule: Schedule | None = None,
) -> list[jax.Array]:
    """The real values of the `wanted` tensors for one sample.

    Args:
        graph: What to run.
        values: Those of the inputs and constants.
        specs: Those of the computed tensors that have a scale.
        step_for: From the specs of some results to the step that computes them.
        wanted: Any of the graph's tensors.
        bound: The model's gradient rules, if it has any.
        schedule: One that `Replays` made for these rules and `wanted`. Left out, it is made here.
    """
    runner, outside, refusal = _run(graph, values, specs, step_for, wanted, bound, schedule)
    results = [outside.result(tensor, runner.value(tensor)) for tensor in wanted]
    return unless_refused(refusal, list(map(real_value, results)))


def run_for_integers(
    graph: Graph,
    values: Mapping[Tensor, QArray],
    specs: Mapping[Tensor, Spec],
    step_for: Callable[[Mapping[Tensor, Spec]], Step[QArray]],
    wanted: Sequence[Tensor],
    bound: BoundRules,
    schedule: Schedule,
) -> list[tuple[Array, jax.Array]]:
    """`run_graph` for inner tensors: the values of each as it holds them, and as real numbers.

    A tensor has the gradient with which its layer wrote it, whatever rule a later layer reads it through.
    """
    runner, outside, refusal = _run(graph, values, specs, step_for, wanted, bound, schedule)
    found = {tensor: runner.value(tensor) for tensor in wanted}
    found |= {tensor: outside.result(tensor, found[tensor]) for tensor in graph.outputs if tensor in found}
    reals = unless_refused(refusal, list(map(real_value, found.values())))
    return [(x.values, real) for x, real in zip(found.values(), reals, strict=True)]


def _run(
    graph: Graph,
    values: Mapping[Tensor, QArray],
    specs: Mapping[Tensor, Spec],
    step_for: Callable[[Mapping[Tensor, Spec]], Step[QArray]],
    wanted: Sequence[Tensor],
    bound: BoundRules | None,
    schedule: Schedule | None,
) -> tuple[Runner, "_Pass", str | None]:
    """What holds the values, what gives results their gradients, and why those are refused, if they are."""
    bound = bound or BoundRules()
    rules = bound.rules
    has_custom = any(rule.kind != "stop_gradient" for rule in rules.found)
    if has_custom and any(varying_axes(values[tensor].values) for tensor in graph.inputs):
        cause = "`shard_map` checks types here that the rule was traced without"
        rules = rules.refused(cause, "pass `check_vma=False` to `shard_map`")
    replays = Replays(GradientRules() if rules.refusal else rules, graph)
    runner = Runner(schedule or replays.schedule(wanted, {}), values, specs)
    new_pass = functools.partial(_Pass, graph, replays, bound, step_for)
    outside = new_pass()
    # A step of a loop replays by itself, since nothing that it traces may outlive it.
    runner.run(outside.evaluate, lambda *arguments: new_pass().evaluate(*arguments))
    outside.know({tensor: runner.value(tensor) for tensor in replays.read_for(wanted)})
    return runner, outside, rules.refusal


def run_in_float(
    graph: Graph,
    values: Mapping[Tensor, Array],
    wanted: Sequence[Tensor],
    bound: BoundRules | None = None,
    schedule: Schedule | None = None,
) -> list[jax.Array]:
    """`run_graph` with nothing rounded."""
    given = {tensor: QArray(x) for tensor, x in values.items()}
    return run_graph(graph, given, {}, lambda _: unrounded_step, wanted, bound, schedule)


class _Pass:
    """Wraps a step of the interpreter, and changes only gradients. Without rules it changes nothing."""

    def __init__(
        self,
        graph: Graph,
        replays: Replays,
        bound: BoundRules,
        step_for: Callable[[Mapping[Tensor, Spec]], Step[QArray]],
    ) -> None:
        self._graph, self._step_for, self._paths, self._reads = graph, step_for, replays.paths, replays.reads
        self._player = Player(bound.rules.views, bound.leaves, bound.gains)
        self._known: set[Tensor] = set()

    def evaluate(self, block: Block, values: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]) -> None:
        plain = self._step_for(specs)

        def step(node: Node, operands: Sequence[QArray | None]) -> Sequence[QArray]:
            if node not in self._reads:
                return plain(node, operands)
            self.know({tensor: values[tensor] for tensor in self._reads[node]})
            read = [None if t is None else self._as_read_by(node, t, values[t]) for t in node.inputs]
            results = list(plain(node, read))
            for index, tensor in enumerate(node.outputs):
                if tensor in self._paths.replayed:
                    real = self._player.tensor_of(self._paths.owners[tensor])
                    activations = [values[x] for x in node.inputs if x is not None and x.data is None]
                    results[index] = with_gradient(results[index], clipped(real, results[index], activations))
            return results

        interpret(block.nodes, values, step)

    def know(self, values: Mapping[Tensor, QArray]) -> None:
        """Later replays start from these."""
        for tensor, x in values.items():
            for term in () if tensor in self._known else self._paths.held[tensor]:
                self._player.know(term, real_value(x))
        self._known.update(values)

    def result(self, tensor: Tensor, x: QArray) -> QArray:
        """The values `x` of a tensor, with the gradient that they have as a result of the model."""
        if tensor in self._paths.outputs:
            return with_gradient(x, self._player.value(self._paths.outputs[tensor]).reshape(tensor.shape))
        if tensor in self._graph.outputs or not self._reads:
            return x
        # Logits have the gradient with which the final softmax reads them.
        for output in self._graph.outputs:
            node = self._graph.producers.get(output)
            while node is not None and node.inputs[0] is not tensor:
                node = self._graph.producers.get(node.inputs[0])
            if node is not None:
                return self._as_read_by(node, tensor, x)
        return x

    def _as_read_by(self, node: Node, tensor: Tensor, x: QArray) -> QArray:
        """A tensor's values, with the gradient that they have where the model reads them for this node."""
        term = self._paths.operands.get(node, {}).get(tensor)
        return x if term is None else with_gradient(x, self._player.tensor_of(term))


def clipped(real: jax.Array, result: QArray, operands: Iterable[QArray]) -> jax.Array:
    """`real`, or the end of the result's range where it lies farther out than rounding explains."""
    if result.scale is None:
        return real
    limits = np.iinfo(result.dtype)
    low, high = ((np.float32(end) - result.zero_point) * result.scale for end in (limits.min, limits.max))
    margin = _MARGIN * (high - low) + sum(x.scale for x in operands if x.scale is not None)
    return jnp.where(real < low - margin, low, jnp.where(real > high + margin, high, real))


def with_gradient(x: QArray, like: jax.Array) -> QArray:
    """The values of `x`, with the gradient of `like`."""
    real = real_value(x)
    real = _with_tangent_of(lax.stop_gradient(real), like.astype(real.dtype))
    return QArray(real) if x.scale is None else dataclasses.replace(x, real=real)


@jax.custom_jvp
def _with_tangent_of(value: jax.Array, like: jax.Array) -> jax.Array:
    """`value` with the gradient of `like`. A forward pass does not read `like`, so XLA drops the replay."""
    return value


_with_tangent_of.defjvps(None, lambda tangent, *_: tangent)


def unless_refused(refusal: str | None, results: list[jax.Array]) -> list[jax.Array]:
    """`results`. If there is a refusal, differentiating them raises it as a `QjaxError`."""
    return results if refusal is None else _without_derivative(refusal, results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(refusal: str, results: list[jax.Array]) -> list[jax.Array]:
    return results


@_without_derivative.defjvp
def _refuse(refusal: str, primals: object, tangents: object) -> NoReturn:
    raise QjaxError(refusal)
