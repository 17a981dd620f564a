"""An Optax optimizer, called as its own contract asks."""

import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from qjax.errors import QjaxError
from qjax.typing import PyTree

from .trees import made_up_like

Kind = TypeVar("Kind")

SCHEDULE_STEPS = (0, 1, 30, 1000, 30_000)
GRADIENT_SIZES = (0, 1e-7, 1e-3, 1, -0.1, 1e3, -10, 1e-2) * 2
"""Zero shows weight decay, a tiny gradient Adam's epsilon, a large one clipping, and a turn momentum."""


class _Lookahead(NamedTuple):
    state: optax.LookaheadState
    slow: PyTree


class Optimizer:
    def __init__(self, given: optax.GradientTransformation) -> None:
        if isinstance(given, type) or not hasattr(given, "init") or not hasattr(given, "update"):
            raise QjaxError(
                f"`optimizer` must be one of Optax's, such as `optax.adam(1e-4)`, and is {given!r}"
            )
        self._given = given

    def init(self, params: PyTree) -> optax.OptState:
        if isinstance(params, optax.LookaheadParams):
            raise QjaxError(
                "`fit` keeps the slow weights of `optax.lookahead` itself: give it plain `params`"
            )
        state = self._given.init(params)
        return _Lookahead(state, params) if isinstance(state, optax.LookaheadState) else state

    def update(
        self,
        gradients: PyTree,
        state: PyTree,
        params: PyTree,
        value: jax.Array,
        loss: Callable[[PyTree], jax.Array],
    ) -> tuple[PyTree, optax.OptState]:
        """The updates and the next state. `loss` is that of this batch, as a function of the parameters."""
        extras = {"value": value, "grad": gradients, "value_fn": loss}
        # A line search refuses arguments that it does not know, so these go only where they are needed.
        if _states(state, optax.contrib.HutchinsonState):
            extras["obj_fn"] = loss
        if _states(state, optax.contrib.SAMState):
            extras["grad_fn"] = lambda params, _: jax.grad(loss)(params)
        # The signature decides, since `MultiSteps` takes extra arguments and its type does not say so.
        accepted = inspect.signature(self._given.update).parameters
        if not any(argument.kind is argument.VAR_KEYWORD for argument in accepted.values()):
            extras = {name: extra for name, extra in extras.items() if name in accepted}
        if not isinstance(state, _Lookahead):
            return self._given.update(gradients, state, params, **extras)
        both = optax.LookaheadParams(params, state.slow)
        updates, inner = self._given.update(gradients, state.state, both, **extras)
        return updates.fast, _Lookahead(inner, optax.apply_updates(state.slow, updates.slow))

    def responses(self, params: PyTree, mask: PyTree) -> np.ndarray:
        """The size of each trained leaf's updates for made-up gradients, at each of `SCHEDULE_STEPS`.

        Optax keeps hyperparameters inside closures, so what an optimizer does is all that can be compared.
        """

        def respond(params: PyTree, schedule_step: jax.Array) -> jax.Array:
            def update(state: PyTree, size: jax.Array) -> tuple[PyTree, jax.Array]:
                def loss(moved: PyTree) -> jax.Array:
                    gap = optax.tree.add(optax.tree.sub(moved, params), gradients)
                    return jnp.asarray(optax.tree.norm(gap, squared=True) / 2, np.float32)

                gradients = jax.tree.map(lambda trains, p: (size * trains * p).astype(p.dtype), mask, params)
                held = _with_counts(state, schedule_step)
                updates, new_state = self.update(gradients, held, params, loss(params), loss)
                pairs = zip(jax.tree.leaves(mask), jax.tree.leaves(updates), strict=True)
                sizes = [jnp.abs(leaf).sum(dtype=np.float32) for trains, leaf in pairs if trains]
                return jax.tree.map(_in_type_of, state, new_state), jnp.asarray(sizes)

            return lax.scan(update, self.init(params), jnp.asarray(GRADIENT_SIZES, np.float32))[1]

        @jax.jit
        def at_each_step(params: PyTree) -> jax.Array:
            return lax.map(lambda step: respond(params, step), jnp.asarray(SCHEDULE_STEPS))

        with jax.numpy_dtype_promotion("standard"):
            return np.asarray(at_each_step(made_up_like(params)))


def _in_type_of(old: jax.Array, new: jax.Array) -> jax.Array:
    return new if jnp.result_type(new) == jnp.result_type(old) else new.astype(jnp.result_type(old))


def _with_counts(state: optax.OptState, count: jax.Array) -> optax.OptState:
    def leaf_at(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        counts = jax.tree_util.keystr(path).endswith((".count", ".step_count"))
        return jnp.full_like(leaf, count) if counts else leaf

    return jax.tree.map_with_path(leaf_at, state)


def _states(state: optax.OptState, kind: type[Kind]) -> list[Kind]:
    """The states of one kind, however deep in chains and wrappers they lie."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def survives_bad_gradients(state: optax.OptState) -> bool:
    """Whether the optimizer has a rule of its own for gradients that are not finite."""
    skips = any(found.skip_state for found in _states(state, optax.MultiStepsState))
    return skips or any(_states(state, kind) for kind in (optax.ApplyIfFiniteState, optax.ZeroNansState))


def evaluation_point(state: optax.OptState, params: PyTree) -> PyTree:
    """The parameters to use. Schedule-free and lookahead optimizers take their gradients at other ones."""
    if isinstance(state, _Lookahead):
        return state.slow
    for found in _states(state, optax.contrib.ScheduleFreeState):

        def averaged(leaf: jax.Array, z: PyTree, found: optax.contrib.ScheduleFreeState = found) -> jax.Array:
            if isinstance(z, optax.MaskedNode):  # Another optimizer of a partition trains this leaf.
                return leaf
            return optax.contrib.schedule_free_eval_params(found._replace(z=z), leaf)

        params = jax.tree.map(averaged, params, found.z)
    return params
