"""Joins the steps of training mode that only run nodes, where those hold a loop that can be rolled."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..frontend.jaxpr.terms import Term, ordered
from ..frontend.training_mode.replay import Norm
from ..graph import Node, Tensor
from ..graph.loops.schedule import Schedule, rolled
from .plan.loops import roles
from .plan.plan import Plan
from .steps import Step, Steps


@dataclasses.dataclass(frozen=True, eq=False)
class Joined:
    """Successive steps with no dropout, BatchNorm or gradient rule among them."""

    nodes: Sequence[Node]
    sources: Mapping[Tensor, Step]
    results: Sequence[Step]
    """Those that something later needs."""
    unrounded: Collection[Tensor]
    """The tensors that hold floats here, since they only pass on what a dropout gave."""
    schedule: Schedule


def keeps_range(plan: Plan, node: Node, result: Tensor) -> bool:
    """The node moves or picks values within the range of its operands."""
    shared = plan.ranges.get(result)
    moves = node.operator.keeps_scale
    return moves and shared is not None and any(plan.ranges.get(tensor) is shared for tensor in node.inputs)


def with_loops(plan: Plan, steps: Steps) -> list[Norm | Step | Joined]:
    """`steps.order`, with one item for each group of steps that has a loop."""
    groups = _groups(steps.order)
    group_of = {item: number for number, group in enumerate(groups) for item in group}
    needed = {*steps.results, *_replayed_from(steps.order)}
    unrounded: set[Step] = set()
    for step in (item for item in steps.order if isinstance(item, Step)):
        needed.update(source for source in step.sources.values() if group_of[source] != group_of[step])
        given = [tensor for tensor, source in step.sources.items() if source in unrounded]
        is_dropout = step.replayed and not step.nodes
        if is_dropout or (not step.replayed and step.tensor in _unrounded(plan, step.nodes, given)):
            unrounded.add(step)
    positions = {node: position for position, node in enumerate(plan.graph.nodes)}
    order: list[Norm | Step | Joined] = []
    for group in groups:
        plain = [item for item in group if isinstance(item, Step) and _is_plain(item)]
        nodes = sorted({node for step in plain for node in step.nodes}, key=positions.__getitem__)
        sources = {t: s for step in plain for t, s in step.sources.items() if group_of[s] != group_of[step]}
        floats = _unrounded(
            plan, nodes, [tensor for tensor, source in sources.items() if source in unrounded]
        )
        in_float = {node: () for node in nodes if not floats.isdisjoint(node.inputs)}
        marks = {node: (roles(plan, node), *(t in floats for t in node.tensors)) for node in nodes}
        results = [step for step in plain if step in needed]
        schedule = rolled(nodes, [step.tensor for step in results], marks, in_float)
        if schedule.loops and not any(tensor in sources for node in nodes for tensor in node.outputs):
            order.append(Joined(nodes, sources, results, floats, schedule))
        else:
            order += group
    return order


def whole_schedule(order: Sequence[Norm | Step | Joined]) -> Schedule:
    """What operands must be prepared for: all the loops, and the tensors of the other steps by themselves."""
    schedules = [item.schedule for item in order if isinstance(item, Joined)]
    steps = [item for item in order if isinstance(item, Step)]
    wanted = [step.tensor for step in steps] + [
        t for step in steps for node in step.nodes for t in node.tensors
    ]
    return Schedule(
        [item for schedule in schedules for item in schedule.items],
        (*wanted, *(tensor for schedule in schedules for tensor in schedule.wanted)),
        {stack: column for schedule in schedules for stack, column in schedule.columns.items()},
    )


def _is_plain(step: Step) -> bool:
    return bool(step.nodes) and not (step.norms or step.replayed or step.replays_gradient)


def _groups(order: Sequence[Norm | Step]) -> list[list[Norm | Step]]:
    """Runs of plain steps in which each tensor holds one value, and every other item by itself."""
    groups: list[list[Norm | Step]] = []
    holding: dict[Tensor, Step] = {}
    for item in order:
        used = {**item.sources, item.tensor: item} if isinstance(item, Step) and _is_plain(item) else {}
        if used and holding and all(holding.get(tensor, step) is step for tensor, step in used.items()):
            groups[-1].append(item)
            holding.update(used)
        else:
            groups.append([item])
            holding = used
    return groups


def _replayed_from(order: Sequence[Norm | Step]) -> set[Step]:
    """The steps whose values the replays in float start from."""
    known: dict[Term, Step] = {}
    passed: set[Term] = set()
    found: set[Step] = set()
    for item in order:
        if isinstance(item, Norm):
            roots = item.operands
        else:
            roots = [item.term] if item.term and (item.replayed or item.replays_gradient) else []
        terms = ordered(roots, lambda term: term.live and term not in known and term not in passed)
        passed.update(terms)
        found.update(known[x] for x in (*roots, *(x for term in terms for x in term.args)) if x in known)
        if isinstance(item, Step) and item.term:
            known[item.term] = item
    return found


def _unrounded(plan: Plan, nodes: Sequence[Node], given: Iterable[Tensor]) -> set[Tensor]:
    found = {tensor for tensor in given if tensor.scale is not None}
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(tensor for tensor in node.outputs if keeps_range(plan, node, tensor))
    return found
