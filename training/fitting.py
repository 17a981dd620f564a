"""Training on the device's integers, with Optax."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from qjax.errors import QjaxError
from qjax.net import ranges as range_entries

from .loop import State, run

Devices = jax.sharding.Mesh | Sequence[Any] | None


def fit(
    params: Any,
    loss: Callable[..., Any],
    data: Iterable[Any],
    optimizer: optax.GradientTransformation,
    steps: int | None = None,
    *,
    ranges: str = "learned",
    evaluate: Callable[[Any], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    every: int = 500,
    devices: Devices = None,
    progress: bool = True,
) -> Any:
    """Minimise `loss(params, *batch)`, and return the new `params`.

    ```python
    params = training.fit(params, loss, data, optax.adam(1e-4), steps=2000)
    ```

    Args:
        data: Yields the tuples that follow `params` in `loss`. It is read once.
        steps: How many batches to train on; by default all that there are.
        ranges: "learned", or "frozen" to keep `params["ranges"]` as it is.
        evaluate: Called with `params` every `every` steps and at the end. What it returns is printed.
        checkpoint: A folder that is saved to every `every` steps and at the end. If it has a checkpoint,
            training resumes there; give the same `data` from its start, and the used batches are skipped.
        devices: A mesh or a list of devices, over which each batch is split. With several hosts, `data`
            yields this host's part of each batch.
        progress: Show a progress bar, if there is a terminal or a notebook.

    Raises:
        TrainingStopped: If the loss is not finite or the data runs out. It holds the last good `params`.
    """
    _require_callable(loss, "loss(params, *batch)")
    step = _step(lambda params, stats, key, *batch: (loss(params, *batch), stats), optimizer, ranges, None)
    report = None if evaluate is None else lambda state: evaluate(state.params)
    state = State(params, None, optimizer.init(params))
    return run(state, step, data, steps, report, checkpoint, every, devices, progress).params


def fit_with_stats(
    params: Any,
    stats: Any,
    loss: Callable[..., Any],
    data: Iterable[Any],
    optimizer: optax.GradientTransformation,
    steps: int | None = None,
    *,
    key: jax.Array | None = None,
    ranges: str = "learned",
    evaluate: Callable[[Any, Any], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    every: int = 500,
    devices: Devices = None,
    progress: bool = True,
) -> tuple[Any, Any]:
    """`fit` for live BatchNorm, dropout and moving ranges. It returns `(params, stats)`.

    ```python
    def loss(params, stats, key, x, y):
        logits, stats = net.train_apply(params, stats, key, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), stats

    params, stats = training.fit_with_stats(params, net.stats, loss, data, optax.adam(1e-3), steps=2000)
    graph = net.with_stats(stats).freeze(params)
    ```

    Each step has its own key, made from `key` and the step's number. `evaluate` takes `(params, stats)`.
    """
    _require_callable(loss, "loss(params, stats, key, *batch)")

    def checked_loss(*arguments: Any) -> Any:
        result = loss(*arguments)
        if not isinstance(result, tuple) or len(result) != 2:
            raise QjaxError("`loss` must return `(loss, stats)`, with the stats from `net.train_apply`")
        return result

    step = _step(checked_loss, optimizer, ranges, jax.random.key(0) if key is None else key)
    report = None if evaluate is None else lambda state: evaluate(state.params, state.stats)
    state = State(params, stats, optimizer.init(params))
    state = run(state, step, data, steps, report, checkpoint, every, devices, progress)
    return state.params, state.stats


def trainable(params: Any, ranges: str = "learned") -> Any:
    """A tree like `params` that is False where calibration's findings are kept, for a loop of your own.

    ```python
    optimizer = optax.partition({True: optimizer, False: optax.set_to_zero()}, training.trainable(params))
    ```
    """
    if ranges not in ("learned", "frozen"):
        raise QjaxError(f"`ranges` is {ranges!r}, and must be 'learned' or 'frozen'")

    def mask(node: Any) -> Any:
        if not range_entries.is_entry(node):
            return True
        return {name: ranges == "learned" and name == range_entries.LEARNED for name in node}

    return jax.tree.map(mask, params, is_leaf=range_entries.is_entry)


def _require_callable(loss: Any, form: str) -> None:
    if not callable(loss):
        raise QjaxError(f"`loss` must be a function `{form}`, and is {type(loss).__name__}")


def _step(loss: Callable[..., Any], optimizer: Any, ranges: str, key: jax.Array | None) -> Callable[..., Any]:
    if not hasattr(optimizer, "init") or not hasattr(optimizer, "update"):
        raise QjaxError(
            f"`optimizer` must be one of Optax's, such as `optax.adam(1e-4)`, and is {optimizer!r}"
        )
    trainable({}, ranges)
    optimizer = optax.with_extra_args_support(optimizer)

    def scalar_loss(*arguments: Any) -> Any:
        value, stats = loss(*arguments)
        if isinstance(value, tuple | list | dict) or value is None or jnp.shape(value):
            found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise QjaxError(f"`loss` must give one number, and gave {found}: take the mean over the batch")
        return value, stats

    def step(state: State, number: jax.Array, batch: tuple[Any, ...]) -> tuple[State, jax.Array]:
        step_key = None if key is None else jax.random.fold_in(key, number)
        mask = trainable(state.params, ranges)
        (value, stats), gradients = jax.value_and_grad(scalar_loss, has_aux=True)(
            state.params, state.stats, step_key, *batch
        )
        gradients = jax.tree.map(lambda trains, g: g if trains else jnp.zeros_like(g), mask, gradients)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params, value=value)
        moved = optax.apply_updates(state.params, updates)
        params = jax.tree.map(lambda trains, new, old: new if trains else old, mask, moved, state.params)
        return State(params, stats, optimizer_state), value

    return step
