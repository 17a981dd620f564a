"""Tries each kind of change alone, and then several together, within a bounded number of compilations."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from tqdm.auto import tqdm

from qjax.errors import QjaxError
from qjax.graph import Graph
from qjax.net import Net
from qjax.targets import Target, partition
from qjax.targets.advice import Advice

from ..ethos_u import budgets, cost
from ..ethos_u.building import build, build_for_figures
from ..ethos_u.compiled import CompiledFile
from ..ethos_u.cost import Estimate
from ..options import VelaOptions
from . import activations, options, sizes, weights
from .steps import Ladder, Step, Subject

MOST_TRIALS = 32
"""Changed models that are compiled."""
LEAST_SAVING = 0.02

Kind = Callable[[Subject], Iterator[Ladder]]
KINDS: Sequence[Kind] = (
    options.ladders,
    activations.throughout,
    activations.at_the_boundary,
    sizes.fewer_channels,
    sizes.smaller_input,
    weights.ladders,
)
"""In the order in which they are applied together."""
ORDER = (
    "optimise",
    "memory_mode",
    "boundary",
    "channels",
    "activations",
    "weights",
    "sparsity",
    "input_shapes",
)
"""In which they are listed: roughly, by the accuracy that they cost."""

Choice = Mapping[Ladder, int]
"""A step on each of some ladders."""


def figures_of(compiled: CompiledFile) -> dict[str, int]:
    footprint = compiled.footprint
    return {
        "sram": footprint.sram,
        "dram": footprint.dram,
        "flash": footprint.flash,
        "cycles": compiled.cycles,
    }


def advise(
    estimate: Estimate, target: Target, net: Net | None, vela: VelaOptions, verify: bool = True
) -> list[Advice]:
    """What helps with the budgets of `target` that `estimate` exceeds. With none exceeded, it does nothing.

    Args:
        estimate: Of the model as it is.
        target: With its budgets, and all of Vela's options that a board holds.
        net: What the estimated graph comes from, if that is at hand.
        vela: Vela's other options.
        verify: As the user compiles. Without it, no layer gets a cheaper form.
    """
    limits, before = budgets.limits(target), figures_of(estimate.compiled)
    if not (missed := [name for name, limit in limits.items() if before[name] > limit]):
        return []
    with tqdm(desc="trying what would meet the budget", unit=" models", disable=None, leave=False) as bar:
        subject = Subject(estimate, target, net, missed, verify)
        kinds = [activations.throughout] if subject.is_float else KINDS
        found = list(_Search(subject, kinds, vela, bar).advice())
    if subject.is_float and found and found[0].missed:
        found += _after_quantizing(subject, found[0], vela)

    def rank(advice: Advice) -> tuple[bool, int, int]:
        return not advice.meets, len(advice.changes), ORDER.index(advice.changes[0].kind)

    return sorted({repr(advice.changes): advice for advice in found}.values(), key=rank)


def _after_quantizing(subject: Subject, first: Advice, vela: VelaOptions) -> list[Advice]:
    """A float model runs on the CPU, so all other changes start from the int8 one."""
    (ladder,) = activations.throughout(subject)
    graph = ladder.steps[0].edit(subject.graph)
    if subject.verify:
        estimate = cost.estimate_without_running(graph, subject.target, vela)
    else:
        estimate = cost.estimate(graph, subject.target, verify=False, **vela)
    if Subject(estimate, subject.target, None, ()).is_float:
        return []
    return [
        dataclasses.replace(further, changes=first.changes + further.changes, before=first.before)
        for further in advise(estimate, subject.target, None, vela, subject.verify)
    ]


class _Search:
    def __init__(self, subject: Subject, kinds: Sequence[Kind], vela: VelaOptions, bar: tqdm) -> None:
        self._subject, self._limits, self._vela, self._bar = (
            subject,
            budgets.limits(subject.target),
            vela,
            bar,
        )
        self._before = figures_of(subject.estimate.compiled)
        self._on_cpu = _on_cpu(subject.graph, subject.target)
        self._tried: dict[tuple[Step, ...], Advice | None] = {}
        every = (ladder for kind in kinds for ladder in kind(subject))
        self._ladders = [ladder for ladder in every if self._goals(ladder)]

    def advice(self) -> Iterator[Advice]:
        chosen = {ladder: step for ladder in self._ladders if (step := self._climb(ladder)) is not None}
        choices: list[Choice] = [{ladder: step} for ladder, step in chosen.items()]
        mild = [{ladder: step} for ladder, step in chosen.items() if step <= ladder.usual]
        if chosen and not any(self._meets(choice, self._limits) for choice in mild):
            choices.append(self._combined(chosen))
        for choice in choices:
            if (found := self._try(choice)) and (found.meets or self._is_progress(choice)):
                yield found
        # A milder change that meets the budgets only just may still be the one to take.
        for ladder in chosen:
            tried = filter(None, (self._tried.get((step,)) for step in ladder.steps))
            yield from itertools.islice((one for one in tried if not one.missed), 1)

    def _goals(self, ladder: Ladder) -> list[str]:
        return [name for name in self._subject.missed if name in ladder.moves]

    def _climb(self, ladder: Ladder) -> int | None:
        """The mildest step that meets the budgets that it can move; else the usual one; or None if it is no help."""
        goals, last = self._goals(ladder), len(ladder.steps) - 1

        def is_enough(step: int) -> bool:
            return self._meets({ladder: step}, goals)

        if is_enough(ladder.usual):
            low, high = -1, ladder.usual
        elif is_enough(last):
            low, high = ladder.usual, last
        else:
            return next((step for step in (ladder.usual, last) if self._helps({ladder: step})), None)
        while low + 1 < high:
            middle = (low + high) // 2
            low, high = (low, middle) if is_enough(middle) else (middle, high)
        return high

    def _combined(self, chosen: Choice) -> Choice:
        """Changes that together meet the budgets, and are as mild as was found; or else the nearest to that."""
        # One that breaks another budget is taken in only if the others are not enough.
        harmless = [ladder for ladder, step in chosen.items() if self._is_progress({ladder: step})]
        nearest = []
        for ladders in filter(None, (harmless, list(chosen))):
            choice = {ladder: min(chosen[ladder], ladder.usual) for ladder in ladders}
            strongest = {ladder: self._best_step(ladder) for ladder in ladders}
            if not self._meets(choice, self._limits) and not self._meets(strongest, self._limits):
                nearest.append(strongest)
                continue
            while not self._meets(choice, self._limits) and choice != strongest:
                # In turns, so that no one change is left to do it all.
                rising = (ladder for ladder in ladders if choice[ladder] < strongest[ladder])
                ladder = min(rising, key=lambda ladder: choice[ladder] - ladder.usual)
                choice[ladder] += 1
            return self._relaxed(choice)
        return min(nearest, key=self._excess)

    def _best_step(self, ladder: Ladder) -> int:
        """Not always the last: 2:4 is faster than more zeros in no pattern."""
        steps = (len(ladder.steps) - 1, ladder.usual)
        return min(steps, key=lambda step: self._excess({ladder: step}))

    def _relaxed(self, choice: Choice) -> Choice:
        """Drops each change that is not needed, the most harmful first, and then makes the others milder."""
        ladders = sorted(choice, key=lambda ladder: -ORDER.index(ladder.steps[0].change.kind))
        for ladder in ladders:
            without = {other: step for other, step in choice.items() if other is not ladder}
            choice = without if without and self._meets(without, self._limits) else choice
        movable = [ladder for ladder in ladders if ladder in choice]
        while movable:
            ladder = movable.pop(0)
            milder = {**choice, ladder: choice[ladder] - 1}
            if choice[ladder] and self._meets(milder, self._limits):
                choice = milder
                movable.append(ladder)
        return choice

    def _meets(self, choice: Choice, names: Collection[str]) -> bool:
        found = self._try(choice)
        return found is not None and self._is_within(found.after, self._steps(choice), names)

    def _is_within(self, figures: Mapping[str, int], steps: Sequence[Step], names: Collection[str]) -> bool:
        margin, unsure = max(step.margin for step in steps), self._subject.moved_by_weights
        # A figure that was met, and has not grown, needs no margin.
        room = {name: self._limits[name] * (1 - margin * (name in unsure)) for name in names}
        return all(
            figures[name] <= room[name] or figures[name] <= self._before[name] <= self._limits[name]
            for name in names
        )

    def _helps(self, choice: Choice) -> bool:
        found = self._try(choice)
        enough = {n: max((1 - LEAST_SAVING) * self._before[n], self._limits[n]) for n in self._subject.missed}
        return found is not None and any(found.after[name] <= figure for name, figure in enough.items())

    def _is_progress(self, choice: Choice) -> bool:
        """Whether it helps with one budget by more than it harms the others."""
        return self._excess(choice) < self._excess_of(self._before)

    def _excess(self, choice: Choice) -> float:
        found = self._try(choice)
        return math.inf if found is None else self._excess_of(found.after)

    def _excess_of(self, figures: Mapping[str, int]) -> float:
        return sum(max(figures[name] / limit - 1, 0) for name, limit in self._limits.items())

    def _steps(self, choice: Choice) -> tuple[Step, ...]:
        return tuple(ladder.steps[choice[ladder]] for ladder in self._ladders if ladder in choice)

    def _try(self, choice: Choice) -> Advice | None:
        """None if the model cannot be changed so, or if no trials are left."""
        steps = self._steps(choice)
        if steps not in self._tried and len(self._tried) < MOST_TRIALS:
            self._bar.update()
            self._tried[steps] = None
            if after := self._figures(steps):
                changes = sorted((step.change for step in steps), key=lambda change: ORDER.index(change.kind))
                meets = self._is_within(after, steps, self._limits)
                self._tried[steps] = Advice(tuple(changes), meets, self._before, after, self._limits)
        return self._tried.get(steps)

    def _figures(self, steps: Sequence[Step]) -> dict[str, int] | None:
        graph, target = self._subject.graph, self._subject.target
        try:
            for step in steps:
                graph, target = step.edit(graph), target.replace(**step.board)
            if _on_cpu(graph, target) > self._on_cpu:
                return None  # Vela counts no cycles there, so that would pass for a saving.
            # Repairs cost time and memory, so a model that needed some is run again to find them.
            if self._subject.verify and not self._subject.estimate.compiled.repairs:
                compiled = build_for_figures(graph, target, self._vela)
            else:
                compiled = build(graph, target, self._vela, verify=self._subject.verify)
        except QjaxError:  # A change that cannot be made or compiled is no advice.
            return None
        return None if compiled.verdict.faults else figures_of(compiled)


def _on_cpu(graph: Graph, target: Target) -> int:
    return sum(len(part.nodes) for part in partition(graph, target) if part.device == "cpu")
