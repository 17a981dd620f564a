"""A model in training mode, as terms that can be run in float from any of the graph's tensors on."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.operator import Call, Spec
from ...ops.registry import lookup
from ..jaxpr.terms import INDEX, REAL, Term, compute, evaluate, ordered
from ..lower.constants import Constants
from ..lower.views import View
from ..models.model import Model

BATCH = "qjax_batch"
"""The name of the axis over which the program of one sample is mapped."""


@dataclasses.dataclass(frozen=True, eq=False)
class Norm:
    """One call of a BatchNorm."""

    x: Term
    mean: Term
    """A leaf; or part of one, where layers are stacked for a scan."""
    variance: Term
    feature_axes: tuple[int, ...]
    momentum: float | None
    """None if it is frozen."""
    axis_name: Any = None
    mask: Term | None = None
    """The elements that count."""

    @property
    def operands(self) -> list[Term]:
        return [self.x] if self.mask is None else [self.mask, self.x]

    @property
    def leaves(self) -> frozenset[int]:
        return self.mean.leaves | self.variance.leaves


@dataclasses.dataclass(frozen=True, eq=False)
class Replay:
    """A graph from a file has no training mode, so its replay is empty."""

    model: Model | None = None
    inputs: Sequence[Term] = ()
    outputs: Sequence[Term] = ()
    views: Mapping[Term, View] = dataclasses.field(default_factory=dict)
    """The terms that have a tensor in the graph. What a dropout takes and what it gives have the same."""
    noise: Collection[Term] = ()
    """The steps that inference leaves out."""
    rules: Collection[Term] = ()
    """The results of the model's own gradient rules."""
    norms: Sequence[Norm] = ()
    """In the order of their calls."""
    norms_read: Mapping[Term, Sequence[Norm]] = dataclasses.field(default_factory=dict)
    """The calls whose statistics a term's constant operands are made of."""
    trained: Mapping[str, Term] = dataclasses.field(default_factory=dict)
    """The graph's constants that depend on leaves, by name."""


class Replaying:
    """The float side of one sample's pass in training mode, under a `vmap` over `BATCH`."""

    def __init__(self, replay: Replay, params: Any, stats: Any, key: jax.Array) -> None:
        self._replay, self._params, self._key = replay, params, key
        self._positions = replay.model.stats if replay.model else {}
        self._real = replay.model.gather(params, stats) if replay.model else {}
        """Each real leaf, with the statistics as far as they have been updated."""
        self._used: dict[Norm, dict[int, jax.Array]] = {}
        """The statistics with which each call normalises."""
        self._values: dict[Term, jax.Array] = {}

    @property
    def stats(self) -> Any:
        return jax.tree.map(self._real.__getitem__, self._positions)

    def constants(self, names: Collection[str], norms: Sequence[Norm]) -> dict[str, jax.Array]:
        """Some of the graph's constants, with the statistics that these calls use."""
        model, trained = self._replay.model, self._replay.trained
        assert model is not None
        stats = jax.tree.map(self._leaves_for(norms).__getitem__, self._positions)
        return Constants(model, {name: trained[name] for name in names if name in trained})(
            self._params, stats
        )

    def know(self, term: Term, tensor: jax.Array) -> None:
        """Later terms are computed from these values of the term's tensor."""
        self._values[term] = self._replay.views[term].read(tensor).astype(term.dtype)

    def tensor_of(self, term: Term) -> jax.Array:
        return self._replay.views[term].written(self._value(term))

    def _value(self, root: Term) -> jax.Array:
        """A term's value, from the nearest that are known."""
        for term in ordered([root], lambda term: term.live and term not in self._values):
            real = self._leaves_for(self._replay.norms_read.get(term, ()))
            args = [self._operand(arg, real) for arg in term.args]
            if term.op == "draw":
                self._values[term] = self._draw(term)
            elif term.op == "conv":
                self._values[term] = _convolved(term, *args)
            else:
                self._values[term] = compute(term, jnp, args, REAL)
        return self._values[root]

    def normalise(self, norm: Norm) -> None:
        """Measure the batch for a call of BatchNorm, and update its running statistics."""
        self._used[norm] = {index: self._real[index] for index in norm.leaves}
        if norm.momentum is None:
            return
        x = self._value(norm.x)
        others = tuple(axis for axis in range(x.ndim) if axis not in norm.feature_axes)
        counted = np.ones((), REAL) if norm.mask is None else self._operand(norm.mask, self._real)
        weights = jnp.broadcast_to(counted.astype(REAL), x.shape)

        def batch_mean(values: jax.Array) -> jax.Array:
            axes = BATCH, *_bound(norm.axis_name)
            return functools.reduce(lax.pmean, axes, values.mean(others, keepdims=True))

        if norm.mask is not None:
            weights = weights / batch_mean(weights)
        mean = batch_mean(weights * x)
        variance = batch_mean(weights * jnp.square(x - mean))
        for term, measured in ((norm.mean, mean.ravel()), (norm.variance, variance.ravel())):
            (index,) = term.leaves
            old = self._real[index]
            average = (
                norm.momentum * self._constant(term, self._real).ravel() + (1 - norm.momentum) * measured
            )
            self._used[norm][index] = _with_part(old, term, measured)
            self._real[index] = _with_part(old, term, lax.stop_gradient(average))

    def _operand(self, term: Term, real: Mapping[int, jax.Array]) -> jax.Array:
        return self._value(term) if term.live else self._constant(term, real)

    def _leaves_for(self, norms: Sequence[Norm]) -> Mapping[int, jax.Array]:
        return functools.reduce(lambda real, norm: real | self._used[norm], norms, self._real)

    def _constant(self, term: Term, real: Mapping[int, jax.Array]) -> jax.Array:
        leaves = (leaf for leaf in ordered([term], lambda term: bool(term.leaves)) if leaf.op == "leaf")
        return evaluate([term], {leaf: real[leaf["index"]] for leaf in leaves}, jnp, REAL)[0]

    def _draw(self, term: Term) -> jax.Array:
        key = jax.random.fold_in(self._key, term["seed"])
        key = key if term["shared"] else jax.random.fold_in(key, lax.axis_index(BATCH))
        return jax.random.bits(key, term.shape, term.dtype)


def _bound(axis_name: Any) -> list[Any]:
    """Those of the user's axis names that are mapped here. Under `jit` alone the batch is whole already."""
    names = axis_name if isinstance(axis_name, list) else [axis_name] if axis_name else []
    try:
        return [name for name in names if lax.axis_size(name)]
    except NameError:
        return []


def _with_part(whole: jax.Array, part: Term, values: jax.Array) -> jax.Array:
    """The leaf `whole`, with `values` in the elements that `part` takes from it."""
    values = values.astype(whole.dtype)
    if part.size == whole.size:
        return values.reshape(whole.shape)
    leaf = ordered([part], lambda term: bool(term.leaves))[0]
    positions = evaluate([part], {leaf: np.arange(whole.size).reshape(whole.shape)}, np, INDEX)[0]
    return whole.ravel().at[positions.ravel()].set(values).reshape(whole.shape)


def _convolved(term: Term, x: jax.Array, weights: jax.Array) -> jax.Array:
    depthwise = weights.shape[3] == 1 and x.shape[3] > 1
    operator = lookup("DEPTHWISE_CONV_2D" if depthwise else "CONV_2D")
    weights = weights.transpose(3, 1, 2, 0) if depthwise else weights
    operands = Spec(x.shape, REAL), Spec(weights.shape, REAL), None
    call = Call({**operator.attrs, **term.params}, operands, (Spec(term.shape, REAL),))
    return operator.evaluate(call, x, weights, None)[0]
