"""One step of training."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from qjax.errors import QjaxError
from qjax.net.masks import masked, masks_of
from qjax.typing import PyTree

from .history import by_name
from .optimizer import Optimizer, evaluation_point, survives_bad_gradients
from .trees import filled, is_float, is_params, leaves_by_path

Loss = Callable[[PyTree, PyTree, jax.Array | None, PyTree], tuple[jax.Array, PyTree, Mapping[str, jax.Array]]]
"""From `(params, stats, key, batch)` to `(loss, stats, metrics)`."""


class State(NamedTuple):
    params: PyTree
    stats: PyTree
    optimizer: optax.OptState


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    loss: Loss
    optimizer: Optimizer
    mask: PyTree
    """True for each leaf that trains."""
    key: jax.Array | None
    stored: PyTree = None
    """A checkpoint's parameters, if their ranges have other leaves than this run's. The loss and the user get
    that structure, which decides the integers. The optimizer keeps this run's, for which its masks were made."""

    def __call__(
        self, state: State, number: jax.Array, batch: PyTree
    ) -> tuple[State, dict[str, jax.Array], jax.Array]:
        """The next state, the loss and its metrics, and whether training can go on."""
        key = None if self.key is None else jax.random.fold_in(self.key, number)

        def loss(params: PyTree) -> tuple[jax.Array, PyTree]:
            params = self._where_trained(params, state.params)
            value, stats, metrics = self.loss(self.as_stored(params), state.stats, key, batch)
            return _one_number(value), (stats, _named_numbers(metrics))

        (value, (stats, metrics)), gradients = jax.value_and_grad(loss, has_aux=True)(state.params)
        # Rounding can turn NaN into an integer, so a finite loss does not show that the batch was sound.
        bad_batch = has_nan(batch)
        sound = jnp.isfinite(value) & ~bad_batch
        if survives_bad_gradients(state.optimizer):
            spoiled = jax.tree.map(lambda leaf: jnp.where(bad_batch, np.nan, leaf), gradients)
            gradients = self._where_trained(spoiled, gradients)
            kept = sound & _all_finite(gradients)
            stats = jax.tree.map(lambda new, old: jnp.where(kept, new, old), stats, state.stats)
            sound = jnp.asarray(True)
        updates, optimizer_state = self.optimizer.update(
            gradients, state.optimizer, state.params, value, lambda params: loss(params)[0]
        )
        params = self._where_trained(optax.apply_updates(state.params, updates), state.params)
        return State(params, stats, optimizer_state), {**metrics, "loss": value}, sound & _all_finite(params)

    def result(self, state: State) -> PyTree:
        """The parameters that the user gets."""
        point = evaluation_point(state.optimizer, state.params)
        params = self.as_stored(self._where_trained(point, state.params))
        return jax.tree.map(_under_masks, params, is_leaf=is_params)

    def as_stored(self, params: PyTree) -> PyTree:
        return params if self.stored is None else filled(self.stored, leaves_by_path(params))

    def _where_trained(self, new: PyTree, old: PyTree) -> PyTree:
        return jax.tree.map(lambda trains, new, old: new if trains else old, self.mask, new, old)


def _under_masks(node: PyTree) -> PyTree:
    """A net ignores what an optimizer's noise adds to pruned weights, and the user should not see it either."""
    if is_params(node) and (masks := masks_of(node)):
        return {**node, "model": masked(node["model"], masks)}
    return node


def has_nan(batch: PyTree) -> jax.Array:
    found = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(batch) if is_float(leaf)]
    return jnp.asarray(found, bool).any()


def _all_finite(tree: PyTree) -> jax.Array:
    leaves = [jnp.ravel(leaf).astype(np.float32) for leaf in jax.tree.leaves(tree) if is_float(leaf)]
    return jnp.isfinite(jnp.concatenate([np.zeros(0, np.float32), *leaves])).all()


def _one_number(value: jax.Array) -> jax.Array:
    if isinstance(value, tuple | list | dict) or value is None or jnp.shape(value):
        found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise QjaxError(f"`loss` must give one number, and gave {found}: take the mean over the batch")
    return value


def _named_numbers(metrics: object) -> dict[str, PyTree]:
    if not isinstance(metrics, Mapping):
        raise QjaxError(
            "`loss` must give one number and, if wanted, a dict of metrics: `return loss, {'accuracy': ...}`"
        )
    named = by_name(metrics)
    for name, value in named.items():
        if not isinstance(value, jax.Array | np.ndarray | np.number | int | float) or jnp.shape(value):
            raise QjaxError(f"the metric {name!r} must be one number: take the mean over the batch")
        if name in ("step", "loss"):
            raise QjaxError(f"the history has a column {name!r} already: give the metric another name")
    return named
