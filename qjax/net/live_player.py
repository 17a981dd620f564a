"""The float side of a pass in training mode: random draws, and BatchNorm's statistics of the batch."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.operator import Call, Spec
from ..frontend.gradients.tape import Gains, Leaves, Player
from ..frontend.jaxpr.terms import INDEX, REAL, Term, evaluate, ordered
from ..frontend.lower.constants import Constants
from ..frontend.lower.linear import convolution_of
from ..frontend.training_mode.replay import Norm, Replay
from ..ops.registry import lookup
from ..typing import Array, PyTree

BATCH = "qjax_batch"
"""The name of the axis over which the program of one sample is mapped."""


class LivePlayer(Player):
    """Plays the tape of training mode for one sample, under a `vmap` over `BATCH`."""

    def __init__(self, replay: Replay, params: PyTree, stats: PyTree, gains: Gains, key: jax.Array) -> None:
        super().__init__(replay.views, replay.model.gather(params, stats) if replay.model else {}, gains)
        self._replay, self._params, self._key = replay, params, key
        self._positions = replay.model.stats if replay.model else {}
        self._used: dict[Norm, dict[int, Array]] = {}
        """The statistics with which each call normalises."""

    @property
    def stats(self) -> PyTree:
        """The model's running statistics, as far as they have been updated."""
        return jax.tree.map(self._leaves.__getitem__, self._positions)

    def constants(self, names: Collection[str], norms: Sequence[Norm]) -> dict[str, Array]:
        """Some of the graph's constants, with the statistics that these calls use."""
        model, trained = self._replay.model, self._replay.trained
        assert model is not None
        stats = jax.tree.map(self._leaves_in(norms).__getitem__, self._positions)
        constants = Constants(model, {name: trained[name] for name in names if name in trained})
        return constants(self._params, stats)

    def normalise(self, norm: Norm) -> None:
        """Measure the batch for a call of BatchNorm, and update its running statistics."""
        self._used[norm] = {index: self._leaves[index] for index in norm.leaves}
        if norm.momentum is None:
            return
        x = self.value(norm.x)
        others = tuple(axis for axis in range(x.ndim) if axis not in norm.feature_axes)
        counted = np.ones((), REAL) if norm.mask is None else self.value(norm.mask)
        weights = jnp.broadcast_to(counted.astype(REAL), x.shape)

        def batch_mean(values: jax.Array) -> jax.Array:
            axes = BATCH, *_mapped(norm.axis_names)
            return functools.reduce(lax.pmean, axes, values.mean(others, keepdims=True))

        if norm.mask is not None:
            weights = weights / batch_mean(weights)
        mean = batch_mean(weights * x)
        variance = batch_mean(weights * jnp.square(x - mean))
        for term, measured in ((norm.mean, mean.ravel()), (norm.variance, variance.ravel())):
            (index,) = term.leaves
            old = jnp.asarray(self._leaves[index])
            average = norm.momentum * self.value(term).ravel() + (1 - norm.momentum) * measured
            self._used[norm][index] = _with_part(old, term, measured)
            self._leaves[index] = _with_part(old, term, lax.stop_gradient(average))

    def _leaves_for(self, term: Term) -> Leaves:
        return self._leaves_in(self._replay.norms_read.get(term, ()))

    def _leaves_in(self, norms: Sequence[Norm]) -> Leaves:
        return functools.reduce(lambda leaves, norm: leaves | self._used[norm], norms, self._leaves)

    def _computed(self, term: Term, args: Sequence[Array]) -> Array:
        if term.op == "draw":
            key = jax.random.fold_in(self._key, term["seed"])
            key = key if term["shared"] else jax.random.fold_in(key, lax.axis_index(BATCH))
            return jax.random.bits(key, term.shape, term.dtype)
        return _convolved(term, *args) if term.op == "conv" else super()._computed(term, args)


def _mapped(axis_names: Sequence[str]) -> list[str]:
    """Those of the user's axes that are mapped here. Under `jit` alone the batch is whole already."""
    try:
        return [name for name in axis_names if lax.axis_size(name)]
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


def _convolved(term: Term, x: Array, weights: Array) -> Array:
    op, order = convolution_of(term)
    operator, weights = lookup(op), weights.transpose(order)
    operands = Spec(x.shape, REAL), Spec(weights.shape, REAL), None
    call = Call({**operator.attrs, **term.params}, operands, (Spec(term.shape, REAL),))
    return operator.evaluate(call, x, weights, None)[0]
