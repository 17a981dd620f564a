"""From the terms of a model's outputs to a float graph, with the way from each term to its tensor."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from ...core.operator import Family
from ...graph import Graph, Tensor
from ...graph.builder import Builder
from ..jaxpr.terms import INDEX, REAL, Shape, Term, live_terms
from ..models.model import Model, Role
from ..patterns.simplify import Program, simplify
from .constants import value_now
from .drafts import Draft, Drafts
from .lowering import lower
from .views import View

QUANTIZED_INPUTS = ("int8", "uint8", "int16")
"""An input of such a type needs no work to become a real number: its scale is 1."""


@dataclasses.dataclass(frozen=True)
class Built:
    graph: Graph
    trained: dict[str, Term]
    """The constants that depend on parameters, by name."""
    program: Program
    drafts: Drafts
    masks: list[int]
    """The positions of the inputs that hold zeros and ones."""
    low_precision: bool

    def views(self, inputs: Sequence[Term], twins: Mapping[Term, Term]) -> dict[Term, View]:
        """Where the graph holds the terms of a tape, given its inputs and each term as it was first read."""
        pairs = zip(inputs, self.graph.inputs, strict=True)
        views = {term: View.of(tensor, term.shape) for term, tensor in pairs}
        for term, twin in twins.items():
            image = self.program.image(twin)
            view = None if image is None else self.drafts.holding(image)
            if view is not None and not view.repeats:
                views.setdefault(term, view)
        return views


def build(
    model: Model,
    names: Sequence[str],
    inputs: Sequence[Term],
    outputs: Sequence[Term],
    low_precision: bool,
    sizes: Sequence[Shape] | None = None,
) -> Built:
    """Unless `sizes` gives the outputs' shapes, those that lack a batch axis get one."""
    program, inputs = _with_real_inputs(Program(outputs), inputs)
    statistics = model.positions(Role.STATISTIC, Role.BUFFER)
    layers = {index: model.leaves[index].path[:-1] for index in statistics}
    program = simplify(program, layers, low_precision)

    d = Drafts(lambda term: _layer_of(model, term), [leaf.path for leaf in model.leaves])
    graph_inputs: list[Tensor] = []
    for name, term in zip(names, inputs, strict=True):
        graph_inputs.append(d.input(name, term.shape, term.dtype))
        d.views[term] = View.of(graph_inputs[-1], term.shape)
    sizes = sizes or [y.shape if y.shape[:1] == (1,) else (1, *y.shape) for y in outputs]
    graph, trained = _assemble(d, model, graph_inputs, lower(d, program, sizes))
    masks = [index for index, term in enumerate(inputs) if term.params.get("binary")]
    return Built(graph, trained, program, d, masks, low_precision)


def _with_real_inputs(program: Program, inputs: Sequence[Term]) -> tuple[Program, list[Term]]:
    """The inputs in the types that the graph takes.

    An integer that is only ever cast to float, as an image is, is a real number. With 8 or 16 bits it is
    quantized already and keeps its type. Any other integer is an index.
    """
    terms = live_terms(program.outputs)
    retyped = {}
    for x in (x for x in inputs if x.dtype.kind in "iu"):
        users = [term for term in terms if x in term.args]
        is_real = bool(users) and all(user.op == "convert" and user.dtype == REAL for user in users)
        dtype = (x.dtype if x.dtype in QUANTIZED_INPUTS else REAL) if is_real else INDEX
        if dtype != x.dtype:
            retyped[x] = Term("input", (), {}, x.shape, dtype, live=True, source=x.source)

    def retype(term: Term) -> Term:
        is_idle_cast = term.op == "convert" and term.args[0].dtype == term.dtype
        return term.args[0] if is_idle_cast else retyped.get(term, term)

    return program.rewritten(retype) if retyped else program, [retyped.get(x, x) for x in inputs]


def _layer_of(model: Model, constant: Term) -> str | None:
    """The layer that gives a constant most of its values."""
    if not constant.leaves:
        return None
    leaves = model.leaves
    main = max(sorted(constant.leaves), key=lambda index: (leaves[index].is_weight, leaves[index].value.size))
    return model.layer_names[main]


def _needed(d: Drafts, outputs: Sequence[Tensor]) -> list[Draft]:
    wanted, drafts = set(outputs), []
    for draft in reversed(dict.fromkeys(d.by_output.values())):
        if not wanted.isdisjoint(draft.outputs):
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


def _assemble(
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
        graph.add(draft.op, operands, draft.outputs, draft.attrs, source=draft.source)
    return Graph(tuple(inputs), tuple(outputs), tuple(graph.nodes)), trained
