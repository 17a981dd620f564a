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
from ..jaxpr.terms import Term, evaluate, ordered
from .rules import GradientRules, Routes
from .tape import Value, ancestors, varying_axes

Compute = Callable[[Node, Mapping[Tensor, QArray]], Mapping[Tensor, QArray]]
"""From a node and the values that it reads to its results."""
Leaves = Mapping[int, jax.Array]
"""Parameters and statistics, by their position in the model."""

_MARGIN = 0.02
"""Of a range. A binary activation lies at its very ends, give or take the rounding of earlier steps."""


@dataclasses.dataclass(frozen=True)
class BoundRules:
    """A model's rules, with what it takes to run its tape."""

    rules: GradientRules = dataclasses.field(default_factory=GradientRules)
    leaves: Leaves = dataclasses.field(default_factory=dict)
    gains: Mapping[Tensor, jax.Array] = dataclasses.field(default_factory=dict)
    """The tensors that hold the model's values times a factor for each channel."""


def real_value(x: QArray) -> jax.Array:
    """The numbers that `x` stands for, with their gradient if they have one."""
    return jnp.asarray(x.to_float()) if x.real is None else x.real


class Pass:
    """One sample's way through a graph. Without rules, it only keeps the values."""

    def __init__(
        self, graph: Graph, values: Mapping[Tensor, QArray], bound: BoundRules | None = None
    ) -> None:
        self.graph, self.values = graph, dict(values)
        self._bound = bound or BoundRules()
        self._rules = self._bound.rules
        custom = [rule for rule in self._rules.found if rule.kind != "stop_gradient"]
        if custom and any(varying_axes(self.values[tensor].values) for tensor in graph.inputs):
            cause = "`shard_map` checks types here that the rule was traced without"
            self._rules = self._rules.refused(cause, "pass `check_vma=False` to `shard_map`")
        self._routes = Routes(GradientRules() if self._rules.refusal else self._rules, graph)
        self._results: dict[Value, jax.Array] = {}
        """What has been replayed. Each step runs once, since a rule must see the whole of its gradient."""

    def _seen_by(self, node: Node) -> Mapping[Tensor, QArray]:
        """`values`, with the gradients that they have where the model reads them for this node."""
        operands = self._routes.operands.get(node, {})
        changed = {
            tensor: with_gradient(self.values[tensor], self._stored(value))
            for tensor, value in operands.items()
        }
        return collections.ChainMap(changed, self.values)

    def step(self, node: Node, compute: Compute) -> None:
        """Add a node's results to `values`."""
        for tensor, result in compute(node, self._seen_by(node)).items():
            if tensor in self._routes.replayed:
                real = self._stored(self._routes.owners[tensor])
                operands = [self.values[x] for x in node.inputs if x is not None and x.data is None]
                result = with_gradient(result, clipped(real, result, operands))
            self.values[tensor] = result

    def results(self, wanted: Sequence[Tensor]) -> list[jax.Array]:
        """The real values of some tensors, once all nodes have run."""
        return unless_refused(self._rules, [real_value(self._result(tensor)) for tensor in wanted])

    def _result(self, tensor: Tensor) -> QArray:
        if tensor in self._routes.outputs:
            real = self._value(self._routes.outputs[tensor]).reshape(tensor.shape)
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

    def _stored(self, value: Value) -> jax.Array:
        """A value of the tape, in the form in which its tensor holds it."""
        view, gains = self._routes.places[value], self._bound.gains
        x = view.written(self._value(value))
        return x * gains[view.tensor] if view.tensor in gains else x

    def _loaded(self, value: Value) -> jax.Array:
        view, gains = self._routes.places[value], self._bound.gains
        x = real_value(self.values[view.tensor])
        if not value.has_gradient and x.dtype.kind == "f":
            x = jnp.round(x)  # An integer input that the graph takes as a real number.
        return view.read(x / gains[view.tensor] if view.tensor in gains else x)

    def _is_held(self, value: Value) -> bool:
        view = self._routes.places.get(value)
        if view is None or view.tensor not in self.values:
            return False
        return not value.has_gradient or self._routes.owners[view.tensor] is value

    def _value(self, wanted: Value) -> jax.Array:
        """A value of the tape, computed from the nearest tensors that the pass has so far."""

        def known(value: Value) -> bool:
            return self._is_held(value) or value in self._results

        for value in ancestors([wanted], known):
            if value.step is not None and not known(value):
                results = value.step.run(*map(self._array, value.step.operands))
                self._results.update(zip(value.step.results, results, strict=True))
        return self._array(wanted)

    def _array(self, value: Value) -> jax.Array:
        if not value.live:
            (x,) = constants_of([value.term], self._bound.leaves)
        else:
            x = self._loaded(value) if self._is_held(value) else self._results[value]
        return jnp.asarray(x, value.dtype) if isinstance(value.dtype, np.dtype) else x


def constants_of(terms: Sequence[Term], leaves: Leaves) -> list[jax.Array]:
    """The values of terms that depend on no input."""
    needed = (term for term in ordered(terms, lambda term: bool(term.leaves)) if term.op == "leaf")
    given = {leaf: jnp.asarray(leaves[leaf["index"]], np.float32) for leaf in needed}
    return evaluate(terms, given, jnp, np.float32)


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
    real = _borrowing(lax.stop_gradient(real), like.astype(real.dtype))
    return QArray(real) if x.scale is None else dataclasses.replace(x, real=real)


@jax.custom_jvp
def _borrowing(value: jax.Array, like: jax.Array) -> jax.Array:
    """`value` with the gradient of `like`. A forward pass does not read `like`, so XLA drops the replay."""
    return value


_borrowing.defjvps(None, lambda tangent, *_: tangent)


def unless_refused(rules: GradientRules, results: list[jax.Array]) -> list[jax.Array]:
    """`results`. If the rules cannot be kept, differentiating them raises a `QjaxError`."""
    return results if rules.refusal is None else _without_derivative(rules.refusal, results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(refusal: str, results: list[jax.Array]) -> list[jax.Array]:
    return results


@_without_derivative.defjvp
def _refuse(refusal: str, primals: object, tangents: object) -> NoReturn:
    raise QjaxError(refusal)
