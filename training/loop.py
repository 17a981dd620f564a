"""The loop around a training step: data, devices, checks, evaluation and checkpoints."""

import contextlib
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from qjax.errors import QjaxError

from .parallel import Placement


class State(NamedTuple):
    params: Any
    stats: Any
    optimizer: Any


class TrainingStopped(QjaxError):
    """Training could not go on. `params` and `stats` are those after `step` steps, the last good ones."""

    def __init__(self, message: str, step: int = 0, params: Any = None, stats: Any = None) -> None:
        super().__init__(message)
        self.step, self.params, self.stats = step, params, stats


def run(
    state: State,
    step: Callable[..., tuple[State, jax.Array]],
    data: Iterable[Any],
    steps: int | None,
    evaluate: Callable[[State], Any] | None,
    checkpoint: str | os.PathLike[str] | None,
    every: int,
    devices: Any,
    progress: bool,
) -> State:
    _require_count("every", every, 1)
    if steps is not None:
        _require_count("steps", steps, 0)
    batches, placement = _batches(data, steps), Placement(devices)
    advance = placement.jit(_with_health(step))

    def stop(message: str, done: int) -> TrainingStopped:
        params, stats = placement.local((state.params, state.stats))
        return TrainingStopped(message, done, params, stats)

    with contextlib.ExitStack() as stack:
        state, done, saved = placement.replicated(state), 0, None
        if checkpoint is not None:
            from .checkpoints import Checkpoints  # Orbax takes a second to import.

            saved = stack.enter_context(contextlib.closing(Checkpoints(checkpoint)))
            state, done = saved.resume(state, steps)
        if (skipped := sum(1 for _ in itertools.islice(batches, done))) < done:
            raise stop(
                f"the checkpoint is at step {done}, and `data` has only {skipped} batches to skip", done
            )
        speaks = jax.process_index() == 0
        bar = tqdm(total=steps, initial=done, unit="step", disable=None if progress and speaks else True)
        stack.enter_context(bar)

        def milestone() -> None:
            if saved is not None:
                saved.save(state, done)
            if evaluate is not None and (result := evaluate(placement.local(state))) is not None and speaks:
                bar.write(f"step {done}: {_described(result)}")

        start = done
        upcoming = itertools.islice(batches, None if steps is None else steps - done)
        for batch in upcoming:
            new_state, value, healthy = advance(state, np.int32(done), placement.split(batch, done + 1))
            if not healthy:
                raise stop(_diagnosis(done + 1, float(value), batch), done)
            state, done = new_state, done + 1
            bar.set_postfix(loss=f"{float(value):.4g}", refresh=False)
            bar.update()
            if done % every == 0:
                milestone()
        if done > start and done % every:
            milestone()
        if done < (1 if steps is None else steps):
            raise stop(
                _ran_out(done, steps) + ". This error's `params` has the training so far" * bool(done), done
            )
    return placement.local(state)


def _require_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise QjaxError(f"`{name}` is {value!r}, and must be a whole number from {least}")


def _ran_out(count: int, steps: int | None) -> str:
    if not count:
        wanted = "at least 1 is needed" if steps is None else f"`steps` is {steps}"
        return f"`data` is empty: it gave 0 batches, and {wanted}. A generator is empty once it has been read"
    return (
        f"`data` ran out after {count} batches, and `steps` is {steps}: "
        "lower `steps`, or repeat the data with `itertools.cycle`"
    )


def _batches(data: Iterable[Any], steps: int | None) -> Iterator[tuple[Any, ...]]:
    if isinstance(data, list | tuple) and len(data) < (steps or 0):
        raise QjaxError(_ran_out(len(data), steps))
    try:
        stream = iter(data)
    except TypeError:
        raise QjaxError(f"`data` must yield tuples of arrays, and is {type(data).__name__}") from None
    return (tuple(batch) if isinstance(batch, tuple | list) else (batch,) for batch in stream)


def _floats(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]


def _with_health(step: Callable[..., tuple[State, jax.Array]]) -> Callable[..., Any]:
    """Rounding turns NaN into an integer, so a finite loss does not show that all is well."""

    def checked(state: State, number: jax.Array, batch: tuple[Any, ...]) -> Any:
        state, value = step(state, number, batch)
        leaves = [jnp.ravel(leaf).astype(np.float32) for leaf in _floats((value, state.params))]
        return state, value, jnp.isfinite(jnp.concatenate(leaves)).all() & ~_has_nan(batch)

    return checked


def _has_nan(batch: tuple[Any, ...]) -> jax.Array:
    return jnp.asarray([jnp.isnan(leaf).any() for leaf in _floats(batch)], bool).any()


def _diagnosis(step: int, value: float, batch: tuple[Any, ...]) -> str:
    if _has_nan(batch):
        fault, way_out = "its batch contains NaN, which is not finite", "remove or repair those samples"
    else:
        fault, way_out = "the new parameters are not finite", "lower the learning rate, or clip the gradients"
        fault = fault if np.isfinite(value) else f"the loss is {value}, which is not finite"
    return (
        f"training stopped at step {step} (counting from 1) because {fault}: {way_out}. "
        "This error's `params` is from before that step"
    )


def _described(result: Any) -> str:
    if isinstance(result, Mapping):
        return ", ".join(f"{name} {_described(value)}" for name, value in result.items())
    is_number = isinstance(result, float | np.floating | jax.Array) and not np.ndim(result)
    return f"{float(result):.5g}" if is_number else str(result)
