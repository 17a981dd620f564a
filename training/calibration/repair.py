"""Measures a calibration, and tries remedies until it is near enough to the float model."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from tqdm.auto import tqdm

from qjax.graph import Graph
from qjax.graph.batches import is_batched

from ..analysis.attribution import Attribution
from ..analysis.clips import clips_from_chunks
from ..analysis.scores import Evaluation, Tally, decibels
from .attempt import Attempt, Chunks
from .observation import judged_tensors
from .remedies import boundary, logarithms, transformers, widening
from .remedies.remedy import Remedy

GOOD_DB, FAIR_DB = 20.0, 14.0
"""Forms that are known to be fragile are mended up to the first. Other layers widen only below the second, which
pretrained image classifiers reach in int8 while they lose no accuracy."""
UNITS_DB = 26.0
"""For each channel of a model with physical units. It leaves a margin for data that calibration has not seen."""
POOR_DB = 10.0
"""An error of a third of the standard deviation."""
WORTHWHILE_DB, NOTICEABLE_DB = 3.0, 1.0
FEWEST_SAMPLES = 8


@dataclasses.dataclass(frozen=True)
class Trial:
    attempt: Attempt
    evaluation: Evaluation
    db: float
    """The figure that decides: that of the worst channel if they have their own units, and else that of all."""


class Repair:
    """The search from a plain attempt. `taken` lists the remedies that `best` has."""

    def __init__(self, attempt: Attempt, sample: Chunks) -> None:
        self._sample = sample
        self.clips = clips_from_chunks(attempt.net, sample)
        self._measured = [(clip.frames[0], clip.count) for clip in self.clips]
        names = [tensor.name for tensor in judged_tensors(attempt.net)]
        outputs = attempt.seen.values(names, self._measured)
        self.reference = [outputs[name] for name in names]
        self._plain_outputs = self._outputs(attempt, attempt.graph())
        self.ports: list[boundary.Port] = []
        evaluation = self._scored(attempt, self._plain_outputs).evaluation
        if evaluation.samples >= FEWEST_SAMPLES and evaluation.worst_db < UNITS_DB:
            self.ports = boundary.Boundary(attempt, self._measured).ports(outputs)
        self.best = self._scored(attempt, self._plain_outputs)
        # Not the attempt itself, which holds two copies of the weights.
        self.plain_net, self.plain_db, self.samples = attempt.net, self.best.db, attempt.seen.samples
        self.taken: list[Remedy] = []

    def run(self) -> Trial:
        # A file's integers are planned by the file, and data that does not vary cannot tell remedies apart.
        if self.plain_net.given_ranges or not self.best.evaluation.varied:
            return self.best
        with tqdm(desc="calibrate", unit=" trials", delay=5, disable=None, leave=False) as self._progress:
            # Scales for each output channel go stale if training changes the model much, so they need more cause.
            if self.best.db < GOOD_DB or any(port.role == "input" for port in self.ports):
                self._climb(boundary.remedies(self.ports), UNITS_DB, WORTHWHILE_DB)
            has_units = bool(self.taken)
            # A norm in int8 fails on the first window that is quieter than any of calibration.
            goal = math.inf if has_units else GOOD_DB
            if self.best.db < goal:
                self._climb(logarithms.remedies(self.best.attempt, self._measured), goal, NOTICEABLE_DB)
            if self.best.db < goal:
                self._climb(transformers.remedies(self.best.attempt.net), goal, NOTICEABLE_DB)
            if self.best.db < (UNITS_DB - WORTHWHILE_DB if has_units else FAIR_DB) and not self.hardly_varies:
                self._widen(UNITS_DB if has_units else GOOD_DB)
        return self.best

    def _climb(self, ladder: Iterable[Remedy], goal: float, gain: float) -> None:
        """Each remedy is tried on top of those before it, since some help only together."""
        waiting: list[Remedy] = []
        for remedy in ladder:
            if self.best.db >= goal:
                return
            waiting.append(remedy)
            trial = self._with(waiting)
            if trial is not None and trial.db >= self.best.db + gain:
                self._take(trial, waiting)
                waiting = []
            del trial

    def _widen(self, goal: float) -> None:
        """int16 for all layers shows what there is to gain. Then those that gain the most are tried alone."""
        attempt = self.best.attempt
        everywhere = widening.everywhere(attempt.net)
        widest = self._with([everywhere])
        if widest is None or widest.db < max(self.best.db, 0) + WORTHWHILE_DB:
            return
        goal = min(goal, widest.db - NOTICEABLE_DB)
        errors = Attribution(attempt.net, attempt.uncorrected_params(), self.clips).by_range()
        some = widening.where_it_matters(attempt.net, errors, 10 ** (-(goal + 2 * WORTHWHILE_DB) / 10))
        trial = self._with([some]) if len(some.decisions) < len(everywhere.decisions) else None
        self._take(*((trial, [some]) if trial is not None and trial.db >= goal else (widest, [everywhere])))

    def _take(self, trial: Trial, remedies: Sequence[Remedy]) -> None:
        """A remedy whose every place a later one decides again is gone."""
        self.best = trial
        for remedy in remedies:
            places = {(one.kind, one.place) for one in remedy.decisions}
            self.taken = [old for old in self.taken if {(d.kind, d.place) for d in old.decisions} - places]
            self.taken.append(remedy)

    def _with(self, remedies: Sequence[Remedy]) -> Trial | None:
        """None if the remedies change nothing, or would take a layer off the NPU."""
        before = self.best.attempt
        net = widening.with_decisions(before.net, (one for remedy in remedies for one in remedy.decisions))
        if net is before.net or len(widening.missing_layers(net)) > len(widening.missing_layers(before.net)):
            return None
        attempt = Attempt(net, before.job, self._sample)
        trial = self.trial_of(attempt, attempt.graph())
        self._progress.set_postfix_str(f"{max(trial.db, self.best.db):.1f} dB", refresh=False)
        self._progress.update()
        return trial

    def trial_of(self, attempt: Attempt, graph: Graph) -> Trial:
        return self._scored(attempt, self._outputs(attempt, graph))

    def _outputs(self, attempt: Attempt, graph: Graph) -> list[np.ndarray]:
        pairs = zip(attempt.outputs(graph, self._measured), self.reference, strict=True)
        return [found.reshape(wanted.shape) for found, wanted in pairs]

    def _scored(self, attempt: Attempt, outputs: Sequence[np.ndarray]) -> Trial:
        evaluation = Tally().add(outputs, self.reference).result()
        return Trial(attempt, evaluation, min([evaluation.db, *self._channel_figures(outputs)]))

    def _channel_figures(self, outputs: Sequence[np.ndarray]) -> Iterable[float]:
        is_joined = any(port.is_joined for port in self.ports)
        for found, wanted in zip(outputs, self.reference, strict=True):
            if self.ports and wanted.dtype.kind == "f" and wanted.ndim > 1:
                axis = boundary.channel_axis(wanted)
                pair = ([np.moveaxis(values, axis, -1)] for values in (found, wanted))
                figures = np.sort(Tally().add(*pair).result().channel_db[0])
                if is_joined or len(figures) <= boundary.FEW_CHANNELS:
                    yield float(figures[int(boundary.IGNORED_SHARE * len(figures))])
                elif (lower_quartile := float(figures[len(figures) // 4])) < POOR_DB:
                    yield lower_quartile

    @functools.cached_property
    def hardly_varies(self) -> bool:
        """Whether int8 keeps how the channels differ, and the samples differ far less, as in an untrained model."""
        shares = [
            np.square(found - wanted).mean() / (wanted.var() or math.nan)
            for found, wanted in zip(self._plain_outputs, self.reference, strict=True)
            if wanted.dtype.kind == "f" and np.isfinite(wanted).all()
        ]
        return not self.ports and bool(shares) and decibels(float(np.max(shares))) >= UNITS_DB

    @property
    def is_constant(self) -> bool:
        """Whether every sample that was kept is the same."""
        net, (first, _) = self.plain_net, self._sample[0]
        given = net.plan.graph.inputs[: net.source.in_tree.num_leaves]
        pairs = (row for inputs, _ in self._sample for row in zip(given, inputs, first, strict=False))
        return all((x == (y[:1] if is_batched(tensor) else y)).all() for tensor, x, y in pairs)
