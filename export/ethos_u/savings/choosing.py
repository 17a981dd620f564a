"""Tries the forms with Vela, and keeps those for which it estimates fewer cycles."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from qjax.graph import Graph, Node
from qjax.targets import Target
from qjax.targets.ethos_u.u85_deviations import deviations_of
from qjax.targets.footprint import SRAM
from qjax.targets.legalize.rewrites import apply
from qjax.targets.rules.applying import breaches, violations_of

from ..revision import Revision
from ..vela import VelaError, VelaTimeout
from ..verdict import Fault
from ..verification import Binary
from . import arrays, layers  # noqa: F401  Importing a family adds its forms.
from .form import FORMS, Setting

LEAST_GAIN = 0.05
"""Of the whole model's cycles. For less, Vela is given the graph as it is."""
_LEAST_SHARE = 0.005
"""A layer that takes less of the cycles is left alone."""
_ROUNDS = 2
"""The forms that are tried for one layer. All layers try theirs in the same runs of Vela."""

Measure = Callable[[Graph], Binary]
"""Compiles a graph, with Vela's estimates for each operation."""


@dataclasses.dataclass(frozen=True)
class Candidate:
    nodes: Sequence[Node]
    description: str


@dataclasses.dataclass(frozen=True)
class _Trial:
    revision: Revision
    chosen: Mapping[Node, Candidate]
    binary: Binary

    @property
    def total(self) -> int:
        return self.binary.compiled.summary.cycles

    @functools.cached_property
    def cycles(self) -> dict[Node, int]:
        steps = self.revision.steps_by_node(self.binary.compiled.steps)
        return {node: sum(step.cycles for step in own) for node, own in steps.items()}

    def on_cpu(self, nodes: Sequence[Node]) -> int:
        steps = self.revision.steps_by_node(self.binary.compiled.steps)
        return sum(not step.on_npu for node in nodes for step in steps[node])


def has_candidates(graph: Graph) -> bool:
    """Whether `cheapest` may want Vela's estimates for each operation."""
    ops = {node.op for node in graph.nodes}
    return not graph.subgraphs and any(not ops.isdisjoint(form.ops) for form in FORMS)


def cheapest(revision: Revision, target: Target, measure: Measure) -> Revision | None:
    """The revision with the forms that save the most, if any save enough. Nothing has run it yet."""
    graph = revision.original
    if not has_candidates(graph):
        return None
    try:
        base = _Trial(revision, {}, measure(revision.graph()))
    except VelaTimeout:
        raise
    except VelaError:  # The graph needs a repair first.
        return None
    candidates = _candidates(base, target)
    if sum(base.cycles[near] for near in _near(graph, list(candidates))) <= LEAST_GAIN * base.total:
        return None

    def tried(chosen: Mapping[Node, Candidate]) -> list[_Trial]:
        revised = _with_forms(revision, chosen)
        try:
            return [_Trial(revised, chosen, measure(revised.graph()))]
        except VelaError:  # These forms are optional, and the graph compiles without them.
            return []

    trials: list[_Trial] = []
    for turn in range(max(map(len, candidates.values()))):
        trials += tried({node: forms[turn] for node, forms in candidates.items() if turn < len(forms)})
    gains = {node: _best(node, base, trials) for node in candidates}
    best = {node: form for node, (gain, form) in gains.items() if form is not None}
    is_promising = sum(gain for gain, _ in gains.values()) > LEAST_GAIN * base.total
    if is_promising and all(best != trial.chosen for trial in trials):
        trials += tried(best)
    worthwhile = [trial for trial in trials if _is_worthwhile(trial, base, target)]
    return _with_notes(min(worthwhile, key=lambda trial: trial.total), base) if worthwhile else None


def _near(graph: Graph, nodes: Sequence[Node]) -> set[Node]:
    """The nodes, and those before them that a form may do without or that Vela may merge them into."""
    near, waiting = set(nodes), list(nodes)
    while waiting:
        node = waiting.pop()
        before = graph.producers.get(node.inputs[0])
        is_merged = before is not None and node.op == "TRANSPOSE" and before.operator.weights is not None
        if before is not None and before not in near and (is_merged or _only_moves(before)):
            near.add(before)
            waiting += [] if is_merged or not before.inputs else [before]
    return near


def _only_moves(node: Node) -> bool:
    return node.op in ("QUANTIZE", "PAD", "RESHAPE", "EXPAND_DIMS", "SQUEEZE")


def _candidates(base: _Trial, target: Target) -> dict[Node, list[Candidate]]:
    revision, graph = base.revision, base.revision.original
    setting = Setting(graph, base.binary.compiled.footprint.arena_in != SRAM)
    warnings = [rule for rule in deviations_of(target.accelerator) if rule.id.startswith("differs.")]

    def is_exact(new: Node, node: Node) -> bool:
        """It runs on the NPU, which rounds it no differently from the node that it stands for."""
        known = {revision.remaining[node].rule} if node in revision.remaining else set()
        warned = {finding.rule for finding in breaches(warnings, new)[0]}
        return warned <= known and not violations_of(new, target)[0]

    found: dict[Node, list[Candidate]] = {}
    for node in graph.nodes:
        forms = [form for form in FORMS if node.op in form.ops]
        if not forms or node in revision.replacements or violations_of(node, target)[0]:
            continue
        if sum(base.cycles[near] for near in _near(graph, [node])) <= _LEAST_SHARE * base.total:
            continue
        for form in forms:
            strategy = form.strategy(setting)
            nodes = apply(strategy, node) if len(found.get(node, ())) < _ROUNDS else None
            if nodes and all(is_exact(new, node) for new in nodes):
                found.setdefault(node, []).append(Candidate(nodes, form.description))
    return found


def _with_forms(revision: Revision, chosen: Mapping[Node, Candidate]) -> Revision:
    """The revision with these forms, and without the nodes that they read past."""
    graph = revision.original
    revised = revision.replacing({node: form.nodes for node, form in chosen.items()})
    passed, needed, unused = _near(graph, list(chosen)), set(graph.outputs), {}
    for node in reversed(graph.nodes):
        if node in passed and needed.isdisjoint(node.outputs):
            unused[node] = ()
        else:
            needed.update(tensor for new in revised.nodes_for(node) for tensor in new.inputs)
    return revised.replacing(unused)


def _best(node: Node, base: _Trial, trials: Sequence[_Trial]) -> tuple[int, Candidate | None]:
    """The form that gains the most, with what it costs its neighbours by changing their layout."""
    graph = base.revision.original
    near = {*_near(graph, [node]), *graph.consumers[node.output]}
    near |= {graph.producers[tensor] for tensor in node.inputs if tensor in graph.producers}
    best: tuple[int, Candidate | None] = 0, None
    for trial in trials:
        if node in trial.chosen and not trial.on_cpu([node]):
            own = [other for other in near if other is node or other not in trial.chosen]
            gain = sum(base.cycles[other] - trial.cycles[other] for other in own)
            if gain > max(best[0], _LEAST_SHARE * base.total / 2):
                best = gain, trial.chosen[node]
    return best


def _is_worthwhile(trial: _Trial, base: _Trial, target: Target) -> bool:
    """A file may grow within a board's budget. Without one, by no larger a share than it saves in cycles."""
    gain, nodes = 1 - trial.total / base.total, base.revision.original.nodes
    if gain < LEAST_GAIN or trial.on_cpu(nodes) > base.on_cpu(nodes):
        return False
    new, old = trial.binary.compiled.footprint, base.binary.compiled.footprint
    goal = base.revision.options.get("optimise") or target.board.optimise
    growth = 1 if str(goal).capitalize() == "Size" else 1 + gain
    sram, flash = target.board.sram, target.board.flash
    has_ram = new.arena <= growth * old.arena if sram is None else new.sram <= max(sram, old.sram)
    return has_ram and new.flash <= (growth * old.flash + 2**12 if flash is None else max(flash, old.flash))


def _with_notes(trial: _Trial, base: _Trial) -> Revision:
    """The greatest saving comes first."""
    graph, notes = base.revision.original, {}
    for node, form in trial.chosen.items():
        near = [other for other in _near(graph, [node]) if other is node or other not in trial.chosen]
        before, after = (sum(each.cycles[other] for other in near) for each in (base, trial))
        notes[Fault.at(node, f"{before:,} cycles became {after:,}", form.description)] = after - before
    return dataclasses.replace(
        trial.revision,
        savings=tuple(sorted(notes, key=notes.__getitem__)),
        saved_cycles=base.total - trial.total,
    )
