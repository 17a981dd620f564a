"""Runs a graph's nodes for one sample, and gives each result the gradient that it has in the model."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..errors import QjaxError
from ..graph import Graph, Node, Tensor
from ..graph.floats import float_node
from ..qarray import QArray
from .rules import GradientRules, Routes
from .tape import Step, Value, ancestors
from .terms import Term, evaluate, ordered, unexpanded
from .views import View

Compute = Callable[[Node, Mapping[Tensor, QArray]], Mapping[Tensor, QArray]]
"""From a node and the values that it reads to its results."""
Leaves = Mapping[int, jax.Array]
"""Parameters and statistics, by their position in the model."""


@dataclasses.dataclass(frozen=True)
class BoundRules:
    """A model's rules, with what it takes to run its tape."""

    rules: GradientRules = dataclasses.field(default_factory=GradientRules)
    leaves: Leaves = dataclasses.field(default_factory=dict)
    measured: Sequence[tuple[int, int]] = ()
    """The leaves of each mean and variance that come from the batch."""
    batch_axis: str | None = None
    """The name of the `vmap` over the batch, if anything is measured."""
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
        rules = self._bound.rules
        self._routes = Routes(GradientRules() if rules.refusal else rules, graph)
        self._results: dict[Value, jax.Array] = {}
        """What has been replayed. Each step runs once, since a rule must see the whole of its gradient."""
        self._batch_statistics: dict[Step | None, Leaves] = {}

    def seen_by(self, node: Node) -> Mapping[Tensor, QArray]:
        """`values`, with the gradients that they have where the model reads them for this node."""
        operands = self._routes.operands.get(node, {})
        changed = {
            tensor: _with_gradient(self.values[tensor], self._stored(value))
            for tensor, value in operands.items()
        }
        return collections.ChainMap(changed, self.values)

    def step(self, node: Node, compute: Compute) -> None:
        """Add a node's results to `values`."""
        for tensor, result in compute(node, self.seen_by(node)).items():
            if tensor in self._routes.replayed:
                real = self._stored(self._routes.owners[tensor])
                result = _with_gradient(result, self._clipped(node, tensor, result, real))
            self.values[tensor] = result

    def results(self, wanted: Sequence[Tensor]) -> list[jax.Array]:
        """The real values of some tensors, once all nodes have run."""
        results = [real_value(self._result(tensor)) for tensor in wanted]
        refusal = self._bound.rules.refusal
        return results if refusal is None else _without_derivative(refusal, results)

    def _result(self, tensor: Tensor) -> QArray:
        if tensor in self._routes.outputs:
            real = self._value(self._routes.outputs[tensor]).reshape(tensor.shape)
            return _with_gradient(self.values[tensor], real)
        if tensor in self.graph.outputs:
            return self.values[tensor]
        # Logits have the gradient with which the final softmax reads them.
        for output in self.graph.outputs:
            node = self.graph.producers.get(output)
            while node is not None and node.inputs[0] is not tensor:
                node = self.graph.producers.get(node.inputs[0])
            if node is not None:
                return self.seen_by(node)[tensor]
        return self.values[tensor]

    def _clipped(self, node: Node, tensor: Tensor, result: QArray, real: jax.Array) -> jax.Array:
        """`real`, or the end of the range where it lies beyond that by more than rounding explains."""
        if result.scale is None:
            return real
        operands = (self.values[x] for x in node.inputs if x is not None and x.data is None)
        margin = result.scale + sum(x.scale for x in operands if x.scale is not None)
        low, high = ((np.float32(limit) - result.zero_point) * result.scale for limit in tensor.spec.limits)
        return jnp.where(real < low - margin, low, jnp.where(real > high + margin, high, real))

    def _stored(self, value: Value) -> jax.Array:
        """A value of the tape, in the form in which its tensor holds it."""
        view = self._routes.places[value]
        sizes, order = _layout(view)
        x = self._value(value).reshape(sizes).transpose(order).reshape(view.tensor.shape)
        return x * self._bound.gains[view.tensor] if view.tensor in self._bound.gains else x

    def _loaded(self, value: Value) -> jax.Array:
        view = self._routes.places[value]
        x = real_value(self.values[view.tensor])
        x = x / self._bound.gains[view.tensor] if view.tensor in self._bound.gains else x
        if not value.has_gradient and x.dtype.kind == "f":
            x = jnp.round(x)  # An integer input that the graph takes as a real number.
        sizes, order = _layout(view)
        return x.reshape([sizes[run] for run in order]).transpose(np.argsort(order)).reshape(view.shape)

    def _is_held(self, value: Value) -> bool:
        view = self._routes.places.get(value)
        if view is None or view.tensor not in self.values:
            return False
        return not value.has_gradient or self._routes.owners[view.tensor] is value

    def _value(self, wanted: Value) -> jax.Array:
        """A value of the tape, computed from the nearest tensors that the pass has so far."""

        def known(value: Value) -> bool:
            return self._is_held(value) or value in self._results

        def array(value: Value, statistics: Leaves) -> jax.Array:
            if not value.live:
                x = self._constant(value.term, statistics)
            else:
                x = self._loaded(value) if self._is_held(value) else self._results[value]
            return jnp.asarray(x, value.dtype) if isinstance(value.dtype, np.dtype) else x

        for value in ancestors([wanted], known):
            if value.step is not None and not known(value):
                statistics = self._statistics(value.step, functools.partial(array, statistics={}))
                results = value.step.run(*(array(x, statistics) for x in value.step.operands))
                self._results.update(zip(value.step.results, results, strict=True))
        return array(wanted, {})

    def _constant(self, term: Term, statistics: Leaves) -> jax.Array:
        leaves = {**self._bound.leaves, **statistics}
        needed = ordered([term], lambda term: bool(term.leaves))
        given = {leaf: jnp.asarray(leaves[leaf["index"]], np.float32) for leaf in needed if leaf.op == "leaf"}
        return evaluate([term], given, jnp, np.float32)[0]

    def _statistics(self, step: Step, array: Callable[[Value], jax.Array]) -> Leaves:
        """The batch's own mean and variance, if the step is part of a BatchNorm in training mode."""
        x = next(operand for operand in step.operands if operand.live)
        statistics = dict(self._batch_statistics.get(x.step, {}))
        for mean, variance in self._bound.measured:
            constant = next((c.term for c in step.operands if c.term.leaves & {mean, variance}), None)
            if constant is None:
                continue
            if mean not in statistics:
                # The first of its steps reads what is normalised.
                z, shape = array(x).astype(np.float32), self._bound.leaves[mean].shape
                axes = tuple(axis for axis, size in enumerate(unexpanded(constant).shape) if size == 1)
                centre = lax.pmean(z.mean(axes, keepdims=True), self._bound.batch_axis)
                spread = lax.pmean(jnp.square(z - centre).mean(axes), self._bound.batch_axis)
                statistics |= {mean: centre.reshape(shape), variance: spread.reshape(shape)}
            self._batch_statistics[step] = statistics
        return statistics


def float_pass(graph: Graph, values: Mapping[Tensor, jax.Array], bound: BoundRules | None = None) -> Pass:
    """All nodes in float, from the values of the inputs and the constants."""

    def compute(node: Node, held: Mapping[Tensor, QArray]) -> dict[Tensor, QArray]:
        results = float_node(node, {tensor: held[tensor].values for tensor in node.inputs if tensor})
        return {tensor: QArray(result) for tensor, result in results.items()}

    run = Pass(graph, {tensor: QArray(x) for tensor, x in values.items()}, bound)
    for node in graph.nodes:
        run.step(node, compute)
    return run


def _layout(view: View) -> tuple[list[int], list[int]]:
    """The sizes of a view's runs, and the order in which its tensor has them."""
    runs = view.runs()
    return [run.size for run in runs], sorted(range(len(runs)), key=lambda index: -runs[index].stride)


def _with_gradient(x: QArray, like: jax.Array) -> QArray:
    real = real_value(x)
    real = _borrowing(lax.stop_gradient(real), like.astype(real.dtype))
    return QArray(real) if x.scale is None else dataclasses.replace(x, real=real)


@jax.custom_jvp
def _borrowing(value: jax.Array, like: jax.Array) -> jax.Array:
    """`value` with the gradient of `like`. A forward pass does not read `like`, so XLA drops the replay."""
    return value


_borrowing.defjvps(None, lambda tangent, *_: tangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(refusal: str, results: list[jax.Array]) -> list[jax.Array]:
    return results


@_without_derivative.defjvp
def _refuse(refusal: str, primals: object, tangents: object) -> NoReturn:
    raise QjaxError(refusal)
