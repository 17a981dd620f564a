"""Runs a graph's nodes for one sample, and gives each result the gradient that it has in the model."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.qarray import QArray
from ...errors import QjaxError
from ...graph import Graph, Node, Tensor
from ...graph.floats import float_node
from .paths import GradientPaths
from .rules import GradientRules
from .tape import Gains, Leaves, Player, varying_axes

Compute = Callable[[Node, Mapping[Tensor, QArray]], Mapping[Tensor, QArray]]
"""From a node and the values that it reads to its results."""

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
    return jnp.asarray(x.to_float()) if x.real is None else x.real


class Pass:
    """One sample's way through a graph. Without rules, it only keeps the values."""

    def __init__(
        self, graph: Graph, values: Mapping[Tensor, QArray], bound: BoundRules | None = None
    ) -> None:
        self.graph, self.values = graph, dict(values)
        bound = bound or BoundRules()
        self._rules = bound.rules
        custom = [rule for rule in self._rules.found if rule.kind != "stop_gradient"]
        if custom and any(varying_axes(self.values[tensor].values) for tensor in graph.inputs):
            cause = "`shard_map` checks types here that the rule was traced without"
            self._rules = self._rules.refused(cause, "pass `check_vma=False` to `shard_map`")
        self._paths = GradientPaths(GradientRules() if self._rules.refusal else self._rules, graph)
        self._player = Player(self._rules.views, bound.leaves, bound.gains)
        for tensor in graph.inputs:
            self._keep(tensor, self.values[tensor])

    def _keep(self, tensor: Tensor, x: QArray) -> None:
        self.values[tensor] = x
        for term in self._paths.held.get(tensor, ()):
            self._player.know(term, real_value(x))

    def _seen_by(self, node: Node) -> Mapping[Tensor, QArray]:
        """`values`, with the gradients that they have where the model reads them for this node."""
        operands = self._paths.operands.get(node, {})
        changed = {
            tensor: with_gradient(self.values[tensor], self._player.tensor_of(term))
            for tensor, term in operands.items()
        }
        return collections.ChainMap(changed, self.values)

    def step(self, node: Node, compute: Compute) -> None:
        """Add a node's results to `values`."""
        for tensor, result in compute(node, self._seen_by(node)).items():
            if tensor in self._paths.replayed:
                real = self._player.tensor_of(self._paths.owners[tensor])
                operands = [self.values[x] for x in node.inputs if x is not None and x.data is None]
                result = with_gradient(result, clipped(real, result, operands))
            self._keep(tensor, result)

    def results(self, wanted: Sequence[Tensor]) -> list[jax.Array]:
        """The real values of some tensors, once all nodes have run."""
        return unless_refused(self._rules.refusal, [real_value(self._result(tensor)) for tensor in wanted])

    def _result(self, tensor: Tensor) -> QArray:
        if tensor in self._paths.outputs:
            real = self._player.value(self._paths.outputs[tensor]).reshape(tensor.shape)
            return with_gradient(self.values[tensor], real)
        if tensor in self.graph.outputs:
            return self.values[tensor]
        # Logits have the gradient with which the final softmax reads them.
        for output in self.graph.outputs:
            node = self.graph.producers.get(output)
            while node is not None and node.inputs[0] is not tensor:
                node = self.graph.producers.get(node.inputs[0])
            if node is not None:
                return self._seen_by(node)[tensor]
        return self.values[tensor]


def float_pass(graph: Graph, values: Mapping[Tensor, jax.Array], bound: BoundRules | None = None) -> Pass:
    """All nodes in float, from the values of the inputs and the constants."""

    def compute(node: Node, held: Mapping[Tensor, QArray]) -> dict[Tensor, QArray]:
        results = float_node(node, {tensor: held[tensor].values for tensor in node.inputs if tensor})
        return {tensor: QArray(result) for tensor, result in results.items()}

    run = Pass(graph, {tensor: QArray(x) for tensor, x in values.items()}, bound)
    for node in graph.nodes:
        run.step(node, compute)
    return run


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
