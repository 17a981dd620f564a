"""Saving a run, and resuming it."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.net.net import Net
from qjax.net.trees import first_shape_difference
from qjax.typing import PyTree

from . import version_1
from .archive import Archive
from .description import Description
from .folder import Folder
from .history import Columns, History
from .identity import Identity
from .step import State, Step
from .trees import filled, leaves_by_path, shapes, to_arrays, with_stored_ranges

Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Best:
    """The best evaluation so far."""

    by: str
    step: int
    score: float
    params: PyTree
    stats: PyTree


@dataclasses.dataclass(frozen=True)
class Progress:
    state: State
    done: int = 0
    best: Best | None = None


class Checkpoints:
    """The folder keeps the last two, and the best."""

    def __init__(
        self, folder: Folder, state: State, step: Step, nets: Sequence[Net], steps: int | None
    ) -> None:
        self.folder, self._nets = folder, nets
        self._identity = Identity.of(state, step, nets, steps)
        self._descriptions = self._identity.nets
        self._kept: list[int | None] = []
        """The last checkpoint, and the best one that it refers to."""

    def describe(self, nets: Sequence[Net]) -> None:
        """Store these nets for `restore`: a checkpoint's ranges can be for an older plan than this run's."""
        self._nets, self._descriptions = nets, [Description.of(net) for net in nets]

    def contents(self, progress: Progress, step: Step, history: History) -> Archive:
        state, best = progress.state, progress.best
        params, point = to_arrays(step.result(state)), to_arrays(step.as_stored(state.params))
        parts = {
            "params": params,
            "stats": to_arrays(state.stats),
            "net_stats": to_arrays([net.stats for net in self._nets]),
            "optimizer": to_arrays(state.optimizer),
            # Where the next gradient is taken, if that is not where the model is evaluated.
            "point": {path: x for path, x in point.items() if not np.array_equal(x, params[path])},
            "training/": {name: np.array(column) for name, column in history.training.items()},
            "evaluation/": {name: np.array(column) for name, column in history.evaluation.items()},
        }
        record = {
            "run": dataclasses.asdict(self._identity),
            "nets": [dataclasses.asdict(description) for description in self._descriptions],
            "best": None if best is None else {"by": best.by, "step": best.step, "score": best.score},
        }
        return Archive(parts, record)

    def save(self, progress: Progress, step: Step, history: History) -> None:
        self.folder.write(progress.done, self.contents(progress, step, history))
        best = None if progress.best is None else progress.best.step
        if progress.done not in self._kept[:1]:
            self.folder.remove_before(progress.done, keep=[*self._kept, best])
        self._kept = [progress.done, best]

    def resume(
        self, state: State, step: Step, history: History, *, best_by: str | None, any_run: bool
    ) -> tuple[Progress, Step]:
        """Where to go on from, and the step that goes on from there. `history` gets the saved one."""
        latest = self.folder.latest()
        if latest is None:
            return Progress(state), step
        done, saved = latest
        self._require_same_model(done, saved, state)
        other_optimizer = _optimizer_difference(saved, state)
        if not any_run:
            self._require_same_run(done, saved, other_optimizer)
        if self._identity.steps is not None and done > self._identity.steps:
            raise QjaxError(
                f"the checkpoint of step {done} in {self.folder.path} is past `steps`, which is "
                f"{self._identity.steps}; raise `steps`, or use another folder"
            )

        point = filled(state.params, {**saved.parts["params"], **saved.parts.get("point", {})})
        optimizer = step.optimizer.init(point)
        if not other_optimizer:
            optimizer = filled(optimizer, saved.parts["optimizer"])
        params = with_stored_ranges(state.params, saved.parts["params"])
        if saved.parts["params"].keys() != leaves_by_path(state.params).keys():
            step = dataclasses.replace(step, stored=jax.device_put(params))
        history.training, history.evaluation = _columns(saved, "training/"), _columns(saved, "evaluation/")
        state = State(point, with_stored_ranges(state.stats, saved.parts["stats"]), optimizer)
        self._kept = [done, (saved.record.get("best") or {}).get("step")]
        best = self._best(saved, state, best_by)
        history.best_step = None if best is None else best.step
        return Progress(state, done, best), step

    def _best(self, saved: Archive, state: State, by: str | None) -> Best | None:
        found = saved.record.get("best")
        if found is None or found["by"] != by:
            return None
        try:
            parts = self.folder.read(found["step"]).parts
        except QjaxError as error:
            raise QjaxError(
                f"{error}. It was the best checkpoint: put back a copy, or leave `best` out"
            ) from None
        params = with_stored_ranges(state.params, parts["params"])
        stats = with_stored_ranges(state.stats, parts["stats"])
        return Best(**found, params=jax.device_put(params), stats=jax.device_put(stats))

    def _require_same_model(self, done: int, saved: Archive, state: State) -> None:
        for part in ("params", "stats"):
            there, here = shapes(saved.parts[part]), shapes(to_arrays(getattr(state, part)))
            # Which leaves the ranges have depends on the calibration, and on the qjax that did it.
            one_sided = {path for path in there.keys() ^ here.keys() if "['ranges'][" in path}
            if difference := first_shape_difference(_without(there, one_sided), _without(here, one_sided)):
                raise QjaxError(
                    f"the checkpoint of step {done} in {self.folder.path} is from another model: "
                    f"its {part}{difference}. Use another folder"
                )
        if saved.version == 1:
            for net in self._nets:
                version_1.require_same_widths(net, saved.parts["params"], self.folder.at(done))

    def _require_same_run(self, done: int, saved: Archive, other_optimizer: str | None) -> None:
        difference = next(self._differences(done, saved), None)
        if difference is None and other_optimizer:
            difference = f"it has another optimizer, whose state{other_optimizer}"
        if difference:
            raise QjaxError(
                f"the checkpoint of step {done} in {self.folder.path} is from another run: {difference}. "
                "To start afresh, use another folder. To go on from it anyway, pass `resume='any'`, or open it "
                "with `training.restore`"
            )

    def _differences(self, done: int, saved: Archive) -> Iterator[str]:
        if saved.version == 1:  # It has only its arrays to go by.
            return
        run, steps = Identity.from_record(saved.record["run"]), self._identity.steps
        if steps is not None and steps > done and self._identity.starts_at(saved.parts["params"]):
            # What `fit` returned has been passed back to it, for more steps of the same run.
            trained = ("params", "stats", "net") if saved.parts["stats"] else ("params",)
            start = {path: digest for path, digest in run.start.items() if path.startswith(trained)}
            self._identity = dataclasses.replace(self._identity, start={**self._identity.start, **start})
        yield from self._identity.differences(run)


def _without(found: Shapes, endings: Collection[str]) -> Shapes:
    return {path: shape for path, shape in found.items() if not path.endswith(tuple(endings))}


def _optimizer_difference(saved: Archive, state: State) -> str | None:
    """Its state for a leaf of the ranges that only one side has does not count."""
    one_sided = saved.parts["params"].keys() ^ to_arrays(state.params).keys()
    there, here = shapes(saved.parts["optimizer"]), shapes(to_arrays(state.optimizer))
    return first_shape_difference(_without(there, one_sided), _without(here, one_sided))


def _columns(saved: Archive, part: str) -> Columns:
    return {name: column.tolist() for name, column in saved.parts.get(part, {}).items()}
