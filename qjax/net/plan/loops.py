"""The schedule by which a plan runs, with the steps of its loops rolled up."""

from collections.abc import Hashable, Sequence

from ...frontend.gradients.replays import Replays
from ...frontend.gradients.rules import GradientRules
from ...graph import Node, Tensor
from ...graph.loops.schedule import Schedule
from .plan import Plan


def schedule_of(plan: Plan, wanted: Sequence[Tensor], rules: GradientRules | None = None) -> Schedule:
    """The same object for the same arguments, since prepared operands are found by its stacks."""
    rules = rules if rules is not None and rules.views and not rules.refusal else None
    known, key = plan.schedules, (rules, *wanted)
    if key not in known:
        marks = {node: roles(plan, node) for node in plan.graph.nodes}
        known[key] = Replays(rules or GradientRules(), plan.graph).schedule(wanted, marks)
    return known[key]


def roles(plan: Plan, node: Node) -> Hashable:
    """How the node's constants are prepared, and whether its results pass the gradient of clipped elements."""
    constants = [tensor for tensor in node.tensors if tensor.data is not None]
    prepared = [(t in plan.sources, t in plan.biases, t if t in plan.weights else None) for t in constants]
    return *prepared, *(tensor in plan.head for tensor in node.outputs)
