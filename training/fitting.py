"""Training on the device's integers, with Optax."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, TypeVar

import jax
import optax

from qjax.errors import QjaxError
from qjax.net import usage
from qjax.net.net import Net
from qjax.net.plan.plan import Plan
from qjax.text import printable
from qjax.typing import Params, PyTree

from .freezing import Frozen, holding_frozen_ranges, training_mask
from .runs.batches import call_with_batch, numeric_batches, ran_out
from .runs.checkpoints import Checkpoints, Progress
from .runs.folder import Folder, local_path
from .runs.history import History
from .runs.loop import Loop, Options, TrainingStopped, require_callable, say
from .runs.optimizer import Optimizer
from .runs.parallel import Devices, Placement, on_first_host
from .runs.step import Loss, State, Step

Trained = TypeVar("Trained")
"""A net's `params`, or any pytree that holds them."""
Carried = TypeVar("Carried")
Metrics = Mapping[str, object]

_TRACE, _TRACE_NUMBERS = jax.make_user_context(), itertools.count()
"""Under a new number JAX traces afresh, also what `jit`, `scan` or `checkpoint` has seen before."""


def fit(
    params: Trained,
    loss: Callable[..., jax.Array | tuple[jax.Array, Metrics]],
    data: Iterable[PyTree],
    optimizer: optax.GradientTransformation,
    steps: int | None = None,
    *,
    ranges: Literal["learned", "frozen"] = "learned",
    frozen: Frozen = (),
    evaluate: Callable[[Trained], object] | None = None,
    best: str | None = None,
    history: History | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: Literal["same", "any"] = "same",
    every: int = 500,
    devices: Devices = None,
    progress: bool = True,
) -> Trained:
    """Minimise `loss(params, *batch)`, and return the new `params`.

    ```python
    params = training.fit(params, loss, data, optax.adam(1e-4), steps=2000)
    ```

    Args:
        params: What `calibrate` returned, or any pytree that holds it.
        loss: Returns one number, or that and a dict of metrics.
        data: Yields batches, and is read once. A tuple's items follow `params` in `loss`; any other pytree
            is one argument.
        optimizer: Any of Optax's. It is given the extra arguments that it takes, such as `value_fn`.
        steps: How many batches to train on; by default all that there are.
        ranges: "learned", or "frozen" to keep `params["ranges"]` as it is.
        frozen: Patterns of layers that keep their parameters and ranges, such as "backbone"; or a mapping
            with exceptions, such as `{"*": True, "head": False}`.
        evaluate: Called with `params` every `every` steps and at the end. What it returns is printed.
        best: Keep and return the `params` whose evaluation is highest in this number, such as "accuracy";
            with a minus, as in "-error", the lowest.
        history: A `History`, which is filled with the losses, metrics and evaluations.
        checkpoint: A folder that is saved to every `every` steps and at the end. If it has a checkpoint,
            training resumes there; give the same `data` from its start, and the used batches are skipped.
        resume: "same" refuses a checkpoint of another run, and "any" goes on from it.
        every: The steps from one evaluation and checkpoint to the next.
        devices: A mesh or a list of devices, over which each batch is split. With several hosts, `data`
            yields this host's part of each batch.
        progress: Show a progress bar, if there is a terminal or a notebook.

    Raises:
        TrainingStopped: If the loss is not finite, the data runs out, a save fails, or on Ctrl-C. It holds
            the last good `params`.
    """
    require_callable("loss", loss, "loss(params, *batch)")

    def full_loss(params: PyTree, stats: PyTree, key: jax.Array | None, batch: PyTree) -> tuple:
        result = call_with_batch(loss, (params,), batch)
        value, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        return value, stats, metrics

    report = (lambda params, stats: evaluate(params)) if callable(evaluate) else evaluate
    options = Options(steps, ranges, frozen, report, best, checkpoint, resume, every, devices, progress)
    return _fit(params, None, full_loss, data, optimizer, None, history, options)[0]


def fit_with_stats(
    params: Trained,
    stats: Carried,
    loss: Callable[..., tuple[jax.Array, Carried] | tuple[jax.Array, Carried, Metrics]],
    data: Iterable[PyTree],
    optimizer: optax.GradientTransformation,
    steps: int | None = None,
    *,
    key: jax.Array | None = None,
    ranges: Literal["learned", "frozen"] = "learned",
    frozen: Frozen = (),
    evaluate: Callable[[Trained, Carried], object] | None = None,
    best: str | None = None,
    history: History | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: Literal["same", "any"] = "same",
    every: int = 500,
    devices: Devices = None,
    progress: bool = True,
) -> tuple[Trained, Carried]:
    """`fit` for live BatchNorm, dropout and moving ranges. It returns `(params, stats)`.

    ```python
    def loss(params, stats, key, x, y):
        logits, stats = net.train_apply(params, stats, key, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), stats


    params, stats = training.fit_with_stats(params, net.stats, loss, data, optax.adam(1e-3), steps=2000)
    graph = net.with_stats(stats).freeze(params)
    ```

    Args:
        stats: What the loss carries from step to step, usually `net.stats`. `frozen` holds its
            moving ranges, and not the statistics of BatchNorm, which follow the model's own mode.
        loss: Returns `(loss, stats)` or `(loss, stats, metrics)`.
        key: Each step has its own key, made from this one and the step's number.
        evaluate: Takes `(params, stats)`.
        params, data, optimizer, steps, ranges, frozen, best, history, checkpoint, resume, every, devices, progress:
            As for `fit`.
    """
    require_callable("loss", loss, "loss(params, stats, key, *batch)")

    def full_loss(params: PyTree, stats: PyTree, key: jax.Array | None, batch: PyTree) -> tuple:
        result = call_with_batch(loss, (params, stats, key), batch)
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise QjaxError("`loss` must return `(loss, stats)`, with the stats from `net.train_apply`")
        return result if len(result) == 3 else (*result, {})

    options = Options(steps, ranges, frozen, evaluate, best, checkpoint, resume, every, devices, progress)
    key = jax.random.key(0) if key is None else key
    return _fit(params, stats, full_loss, data, optimizer, key, history, options)


def _fit(
    params: Trained,
    stats: Carried,
    loss: Loss,
    data: Iterable[PyTree],
    given_optimizer: optax.GradientTransformation,
    key: jax.Array | None,
    history: History | None,
    options: Options,
) -> tuple[Trained, Carried]:
    optimizer, placement = Optimizer(given_optimizer), Placement(options.devices)
    folder = None if options.checkpoint is None else Folder(local_path(options.checkpoint))
    history = History() if history is None else history
    if not isinstance(history, History):
        raise QjaxError(f"`history` must be a `training.History()`, and is {type(history).__name__}")
    history.training, history.evaluation, history.best_step = {}, {}, None
    params, stats = jax.device_put((params, stats))
    if options.steps == 0:
        return params, stats
    batches = numeric_batches(data, options.steps)
    try:
        first = next(batches)
    except StopIteration:
        raise TrainingStopped(ran_out(0, options.steps), 0, params, stats) from None
    nets = _trained_nets(loss, params, stats, key, first) if folder or options.frozen else []
    if options.frozen and stats is not None:
        # `ranges="frozen"` stops what ranges learn, and not their averages.
        loss = holding_frozen_ranges(loss, training_mask(params, "learned", options.frozen, nets))
    step = Step(loss, optimizer, training_mask(params, options.ranges, options.frozen, nets), key)
    progress, checkpoints = Progress(State(params, stats, optimizer.init(params))), None

    with contextlib.ExitStack() as stack:
        if folder is not None:
            on_first_host(lambda: stack.enter_context(folder.locked()))
            checkpoints = Checkpoints(folder, progress.state, step, nets, options.steps)
            progress, step = checkpoints.resume(
                progress.state, step, history, best_by=options.best, any_run=options.resume == "any"
            )
            if step.stored is not None:
                checkpoints.describe(_trained_nets(loss, step.stored, progress.state.stats, key, first))
            trial = checkpoints.contents(progress, step, history)
            on_first_host(lambda: folder.try_out(trial))
            if progress.done:
                ending = ", which was the last" if progress.done == options.steps else ""
                say(f"resuming from step {progress.done} in {printable(folder.path)}{ending}")
        progress = dataclasses.replace(progress, state=placement.replicated(progress.state))
        loop = Loop(step, progress, history, placement, checkpoints, options)
        return loop.run(itertools.chain([first], batches))


def _trained_nets(
    loss: Loss, params: PyTree, stats: PyTree, key: jax.Array | None, batch: PyTree
) -> list[Net]:
    """The nets that the loss runs on `params`. A teacher, which has parameters of its own, is not one."""

    def is_traced(tree: PyTree) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))

    nets: dict[Plan, tuple[Net, Params]] = {}

    def run(params: PyTree) -> None:
        with usage.recording() as calls, _TRACE(next(_TRACE_NUMBERS)):
            loss(params, stats, key, jax.device_put(batch))
        for net, given in calls:
            assert isinstance(net, Net)
            if is_traced(given) and not is_traced((net.source.stats, net.averages)):
                keys = jax.tree.map(lambda _: None, given)  # They hold the recipe, and outlive this trace.
                nets.setdefault(net.plan, (net, keys))

    jax.eval_shape(run, params)
    return [net.for_params(keys) for net, keys in nets.values()]
