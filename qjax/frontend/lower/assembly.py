"""From the drafts to a graph with named constants."""

from collections.abc import Hashable, Sequence

from ...core.operator import Family
from ...graph import Graph, Tensor
from ...graph.builder import Builder
from ..jaxpr.terms import INDEX, Term
from ..models.model import Model
from .constants import value_now
from .drafts import Draft, Drafts


def _needed(d: Drafts, outputs: Sequence[Tensor]) -> list[Draft]:
    wanted, drafts = set(outputs), []
    for draft in reversed(d.by_output.values()):
        if draft.output in wanted:
            drafts.append(draft)
            wanted.update(operand for operand in draft.operands if isinstance(operand, Tensor))
    return drafts[::-1]


def _role(draft: Draft, position: int) -> str:
    operator = draft.operator
    if operator.weights is not None and operator.bias is not None:
        return {operator.weights[0]: "weights", operator.bias: "bias"}.get(position, "shape")
    if isinstance(draft.operands[position], Term):
        return "table" if operator.family is Family.GATHER and position == 0 else "constant"
    return f"operand{position}"


def assemble(
    d: Drafts, model: Model, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> tuple[Graph, dict[str, Term]]:
    """The graph, and by name its constants that depend on parameters."""
    shared: dict[Hashable, Tensor] = {}
    trained, graph = {}, Builder()

    def tensor(draft: Draft, position: int) -> Tensor | None:
        operand, role = draft.operands[position], _role(draft, position)
        if operand is None or isinstance(operand, Tensor):
            return operand
        if not isinstance(operand, Term):
            return Tensor.constant(d.names.unique(f"{draft.output.name}/{role}"), operand)
        # A small fixed operand is repeated, so that each copy can take the scale that its operator wants.
        alone = operand.fixed and operand.size == 1 and role == "constant"
        key = operand.key, role, draft.output if alone else None, draft.op if role == "weights" else None
        if key not in shared:
            name = d.names.unique(f"{draft.output.name}/{role}")
            dtype = INDEX if operand.dtype.kind in "iu" else operand.dtype
            shared[key] = Tensor.constant(name, value_now(model, operand), dtype)
            if operand.leaves:
                trained[name] = operand
        return shared[key]

    for draft in _needed(d, outputs):
        operands = [tensor(draft, position) for position in range(len(draft.operands))]
        graph.add(draft.op, operands, [draft.output], draft.attrs, source=draft.source)
    return Graph(tuple(inputs), tuple(outputs), tuple(graph.nodes)), trained
