"""The loop round a training step: data, evaluation, checkpoints, and every way of stopping."""

import dataclasses
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from qjax.errors import QjaxError
from qjax.typing import PyTree

from ..freezing import Frozen
from .batches import ran_out
from .checkpoints import Best, Checkpoints, Progress
from .history import History, add_row, cut_after, described, numbers_in, score
from .parallel import Devices, Placement, on_first_host
from .step import Step, has_nan

_KEPT = "This error's `params` has the training so far"


class TrainingStopped(QjaxError):
    """Training could not go on. `params` and `stats` are those after `step` steps, the last good ones.

    ```python
    try:
        params = training.fit(params, loss, data, optimizer)
    except training.TrainingStopped as stopped:
        params = stopped.params
    ```
    """

    def __init__(self, message: str, step: int = 0, params: Any = None, stats: Any = None) -> None:
        super().__init__(message)
        self.step, self.params, self.stats = step, params, stats


class TrainingInterrupted(TrainingStopped, KeyboardInterrupt):
    """Ctrl-C stopped the training. A handler for either base gets the last good `params`."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `fit`, with an `evaluate` that takes `(params, stats)`."""

    steps: int | None
    ranges: str
    frozen: Frozen
    evaluate: Callable[..., object] | None
    best: str | None
    checkpoint: str | os.PathLike[str] | None
    resume: str
    every: int
    devices: Devices
    progress: bool

    def __post_init__(self) -> None:
        _require_count("every", self.every, 1)
        if self.steps is not None:
            _require_count("steps", self.steps, 0)
        if self.evaluate is not None:
            require_callable("evaluate", self.evaluate, "evaluate(params)")
        if self.best is not None and (self.evaluate is None or not isinstance(self.best, str)):
            raise QjaxError(
                f"`best` is {self.best!r}, and must name a number that `evaluate` returns, such as 'accuracy'"
            )
        if self.resume not in ("same", "any"):
            raise QjaxError(f"`resume` is {self.resume!r}, and must be 'same' or 'any'")


def require_callable(name: str, value: object, form: str) -> None:
    if not callable(value):
        raise QjaxError(f"`{name}` must be a function `{form}`, and is {type(value).__name__}")


def _require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise QjaxError(f"`{name}` is {value!r}, and must be a whole number from {least}")


@dataclasses.dataclass
class Loop:
    step: Step
    progress: Progress
    """It is replaced whole, so that Ctrl-C never finds it half changed."""
    history: History
    placement: Placement
    checkpoints: Checkpoints | None
    options: Options

    def __post_init__(self) -> None:
        self._saved = self.progress.done

    def run(self, batches: Iterator[PyTree]) -> tuple:
        """Train, and give the best or else the last `(params, stats)`."""
        try:
            self._train(batches)
        except TrainingStopped:
            raise
        except KeyboardInterrupt:
            message = f"training was interrupted after step {self.progress.done}. {self._rescue()}"
            raise self._stopped(message + _KEPT, TrainingInterrupted) from None
        except Exception as error:  # The user's own, from `data` or `evaluate`, so its type stays.
            if note := self._rescue():
                error.add_note(note)
            raise
        best = self.progress.best
        return self._current() if best is None else (best.params, best.stats)

    def _train(self, batches: Iterator[PyTree]) -> None:
        start, steps, every = self.progress.done, self.options.steps, self.options.every
        if (skipped := sum(1 for _ in itertools.islice(batches, start))) < start:
            raise self._stopped(
                f"the checkpoint is at step {start}, and `data` has only {skipped} batches to skip"
            )
        if start and start % every == 0:
            self._milestone()  # Its evaluation may be what was interrupted.
        advance = self.placement.jit(self.step)
        shown = self.options.progress and jax.process_index() == 0
        with tqdm(total=steps, initial=start, unit="step", disable=None if shown else True) as bar:
            for batch in itertools.islice(batches, None if steps is None else steps - start):
                state, done = self.progress.state, self.progress.done
                parts = self.placement.split(batch, done + 1)
                state, metrics, healthy = advance(state, np.int32(done), parts)
                row = {name: float(value) for name, value in metrics.items()}
                if not healthy:
                    raise self._stopped(_diagnosis(done + 1, row["loss"], batch))
                add_row(self.history.training, done + 1, row)
                self.progress = Progress(state, done + 1, self.progress.best)
                bar.set_postfix({name: f"{value:.4g}" for name, value in row.items()}, refresh=False)
                bar.update()
                if self.progress.done % every == 0:
                    self._milestone()
        done = self.progress.done
        self._milestone()
        if steps is not None and done < steps:
            raise self._stopped(f"{ran_out(done, steps)}. {_KEPT}")

    def _milestone(self) -> None:
        """Evaluate and save, unless that has been done at this step."""
        done, evaluate = self.progress.done, self.options.evaluate
        if evaluate is not None and done not in self.history.evaluation.get("step", ())[-1:]:
            self._evaluate(evaluate)
        elif self._saved == done:
            return
        try:
            on_first_host(self._save)
        except QjaxError as error:
            raise self._stopped(
                f"training stopped after step {done}, which could not be saved: {error}. {_KEPT}, "
                "and `training.save` can write it elsewhere"
            ) from None
        self._saved = done

    def _evaluate(self, evaluate: Callable[..., object]) -> None:
        done, best = self.progress.done, self.progress.best
        params, stats = self._current()
        result = evaluate(params, stats)
        if result is not None:
            say(f"step {done}: {described(result)}")
        row = numbers_in(result)
        if self.options.best is not None:
            try:
                found = score(self.options.best, row)
            except QjaxError as error:
                raise self._stopped(f"{error}. {self._rescue()}{_KEPT}") from None
            if found > (-math.inf if best is None else best.score):
                best = Best(self.options.best, done, found, params, stats)
                self.progress, self.history.best_step = dataclasses.replace(self.progress, best=best), done
        add_row(self.history.evaluation, done, row)

    def _save(self) -> None:
        if self.checkpoints is not None:
            local = dataclasses.replace(self.progress, state=self.placement.local(self.progress.state))
            self.checkpoints.save(local, self.step, self.history)

    def _rescue(self) -> str:
        """Save what an exception would lose, and say how that went. No host waits for another here."""
        done = self.progress.done
        cut_after(self.history.training, done)
        if self.checkpoints is None or self._saved == done or jax.process_index() != 0:
            return ""
        try:
            self._save()
        except (QjaxError, KeyboardInterrupt) as error:
            return f"Step {done} could not be saved: {str(error) or 'that was interrupted too'}. "
        return f"Step {done} is saved in {self.checkpoints.folder.path}. "

    def _current(self) -> tuple[PyTree, PyTree]:
        state = self.placement.local(self.progress.state)
        return self.step.result(state), state.stats

    def _stopped(self, message: str, kind: type[TrainingStopped] = TrainingStopped) -> TrainingStopped:
        return kind(message, self.progress.done, *self._current())


def say(text: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(text)


def _diagnosis(step: int, value: float, batch: PyTree) -> str:
    if has_nan(batch):
        fault, way_out = "its batch contains NaN, which is not finite", "remove or repair those samples"
    else:
        fault, way_out = "the new parameters are not finite", "lower the learning rate, or clip the gradients"
        fault = fault if np.isfinite(value) else f"the loss is {value}, which is not finite"
    return (
        f"training stopped at step {step} (counting from 1) because {fault}: {way_out}. "
        "This error's `params` is from before that step"
    )
