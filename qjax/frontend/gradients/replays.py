"""What each node replays of the tape, so that steps which replay the same can run as one loop."""

import collections
from collections.abc import Hashable, Mapping, Sequence

from ...graph import Graph, Node, Tensor
from ...graph.loops.schedule import Schedule, rolled, unrolled
from ..jaxpr.graph_calls import Operation
from ..jaxpr.terms import Term, ordered, type_of
from .paths import GradientPaths
from .rules import GradientRules


class Replays:
    """For one graph. Without rules it is empty."""

    def __init__(self, rules: GradientRules, graph: Graph) -> None:
        self._graph, self._rules, self.paths = graph, rules, GradientPaths(rules, graph)
        self.reads: dict[Node, Sequence[Tensor]] = {}
        """The tensors that a node's replays start from."""
        self._forms: dict[Node, Hashable] = {}
        self._users: dict[Hashable, set[Node | None]] = collections.defaultdict(set)
        """The nodes that replay each call of a `custom_vjp`. None stands for the outputs."""
        self._known = {term: tensor for tensor in graph.inputs for term in self.paths.held.get(tensor, ())}
        for node in graph.nodes if rules.views else ():
            as_read = self.paths.operands.get(node, {})
            roots = [as_read.get(tensor) for tensor in node.inputs]
            roots += [self.paths.owners[t] if t in self.paths.replayed else None for t in node.outputs]
            if any(roots):
                self.reads[node], self._forms[node] = self._replay(roots, node)
            self._known.update((term, t) for t in node.outputs for term in self.paths.held.get(t, ()))
        self._read_last, _ = self._replay(list(self.paths.outputs.values()), None)

    def read_for(self, wanted: Sequence[Tensor]) -> list[Tensor]:
        """The tensors from which the gradients of the `wanted` ones are replayed, once all nodes have run."""
        readers = (node for tensor in wanted for node in self._graph.consumers[tensor]) if self.reads else ()
        return [*self._read_last, *(tensor for node in readers for tensor in self.reads.get(node, ()))]

    def schedule(self, wanted: Sequence[Tensor], marks: Mapping[Node, Hashable]) -> Schedule:
        """`rolled`, as far as that keeps the rules."""
        nodes, needed = self._graph.nodes, [*wanted, *self.read_for(wanted)]
        marks = {node: (marks.get(node), self._forms.get(node)) for node in nodes}
        found = rolled(nodes, needed, marks, self.reads)
        step_of = {node: step[0] for loop in found.loops for step in loop.steps for node in step}
        # Each step replays by itself, and to clip a sum of gradients is not to clip each.
        if all(len({node and step_of.get(node) for node in users}) == 1 for users in self._users.values()):
            return found
        return unrolled(nodes, needed, self.reads)

    def _replay(self, roots: Sequence[Term | None], user: Node | None) -> tuple[list[Tensor], Hashable]:
        """The tensors that these terms are computed from, and a value that says how."""
        terms = ordered(filter(None, roots), lambda term: term.live and term not in self._known)
        numbers = {term: number for number, term in enumerate(terms)}
        reads: dict[Tensor, int] = {}

        def operand(term: Term) -> Hashable:
            if term in numbers:
                return numbers[term]
            if term.live:
                return (
                    reads.setdefault(self._known[term], len(reads)),
                    self._rules.views[term].axes,
                    term.dtype,
                )
            return term.key if term.number is None else (term.shape, term.dtype, term.number)

        for term in terms:
            if term.op == "primitive" and "custom_vjp" in term["name"]:
                self._users[term["run"], term.args].add(user)
        steps = tuple((_operation(term), *map(operand, term.args)) for term in terms)
        results = tuple(root and (operand(root), self._layout(root)) for root in roots)
        return list(reads), (steps, results)

    def _layout(self, term: Term) -> Hashable:
        return self._rules.views[term].axes if term in self._rules.views else None


def _operation(term: Term) -> Hashable:
    if term.op != "primitive":
        return term.op, term.shape, term.dtype, repr(term.params)
    if isinstance(term["run"], Operation):
        return term["run"], term["index"]
    equation = term["run"].equation
    return equation.primitive, *equation.params.items(), *map(type_of, equation.invars), term["index"]
