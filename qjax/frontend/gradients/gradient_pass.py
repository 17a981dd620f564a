"""Runs a graph's nodes for one sample, and gives each result the gradient that it has in the model."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.qarray import QArray
from ...errors import QjaxError
from ...graph import Graph, Node, Tensor
from ...graph.interpret import Step, float_step, interpret
from ...typing import Array
from .paths import GradientPaths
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
    step: Step[QArray],
    wanted: Sequence[Tensor],
    bound: BoundRules | None = None,
) -> list[jax.Array]:
    """The real values of the `wanted` tensors for one sample, from the `values` of inputs and constants."""
    run = _Pass(graph, values, step, bound or BoundRules())
    interpret(graph.nodes, run.values, run.step, then=run.noted)
    return unless_refused(run.refusal, [real_value(run.result(tensor)) for tensor in wanted])


def run_in_float(
    graph: Graph, values: Mapping[Tensor, Array], wanted: Sequence[Tensor], bound: BoundRules | None = None
) -> list[jax.Array]:
    """`run_graph` with nothing rounded."""

    def step(node: Node, operands: Sequence[QArray | None]) -> list[QArray]:
        return [QArray(y) for y in float_step(node, [None if x is None else x.values for x in operands])]

    return run_graph(graph, {tensor: QArray(x) for tensor, x in values.items()}, step, wanted, bound)


class _Pass:
    """Wraps a step of the interpreter, and changes only gradients. Without rules it changes nothing."""

    def __init__(
        self, graph: Graph, values: Mapping[Tensor, QArray], step: Step[QArray], bound: BoundRules
    ) -> None:
        self._graph, self.values, self._step, rules = graph, dict(values), step, bound.rules
        has_custom = any(rule.kind != "stop_gradient" for rule in rules.found)
        if has_custom and any(varying_axes(values[tensor].values) for tensor in graph.inputs):
            cause = "`shard_map` checks types here that the rule was traced without"
            rules = rules.refused(cause, "pass `check_vma=False` to `shard_map`")
        self.refusal = rules.refusal
        self._paths = GradientPaths(GradientRules() if rules.refusal else rules, graph)
        self._player = Player(rules.views, bound.leaves, bound.gains)
        for tensor in graph.inputs:
            self.noted(tensor, values[tensor])

    def step(self, node: Node, operands: Sequence[QArray | None]) -> list[QArray]:
        read = [None if tensor is None else self._as_read_by(node, tensor) for tensor in node.inputs]
        results = list(self._step(node, read))
        for index, tensor in enumerate(node.outputs):
            if tensor in self._paths.replayed:
                real = self._player.tensor_of(self._paths.owners[tensor])
                activations = [self.values[x] for x in node.inputs if x is not None and x.data is None]
                results[index] = with_gradient(results[index], clipped(real, results[index], activations))
        return results

    def noted(self, tensor: Tensor, x: QArray) -> QArray:
        """`x`, which later replays start from."""
        for term in self._paths.held.get(tensor, ()):
            self._player.know(term, real_value(x))
        return x

    def result(self, tensor: Tensor) -> QArray:
        if tensor in self._paths.outputs:
            real = self._player.value(self._paths.outputs[tensor]).reshape(tensor.shape)
            return with_gradient(self.values[tensor], real)
        if tensor in self._graph.outputs:
            return self.values[tensor]
        # Logits have the gradient with which the final softmax reads them.
        for output in self._graph.outputs:
            node = self._graph.producers.get(output)
            while node is not None and node.inputs[0] is not tensor:
                node = self._graph.producers.get(node.inputs[0])
            if node is not None:
                return self._as_read_by(node, tensor)
        return self.values[tensor]

    def _as_read_by(self, node: Node, tensor: Tensor) -> QArray:
        """A tensor's values, with the gradient that they have where the model reads them for this node."""
        term, x = self._paths.operands.get(node, {}).get(tensor), self.values[tensor]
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
