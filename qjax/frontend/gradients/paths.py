"""Decides, tensor by tensor, whether the gradient goes through the graph's nodes or through the tape.

Some terms of the tape are held by tensors of the graph. The first term that a tensor holds is its owner,
and the tensor carries that term's gradient. Between one owned tensor and the next lie a few nodes, and a
few terms. If those terms have no rule, the nodes' own gradient is right, provided that they read their
operand as the model did: as `stop_gradient(x)`, say, and not as `x`. Otherwise the terms are replayed in
float for their gradient, whatever was fused or rewritten there.
"""

from collections.abc import Collection, Mapping, Sequence

from ...graph import Graph, Node, Tensor
from ..jaxpr.terms import REAL, Term, live_terms, ordered
from .rules import GradientRules


def has_gradient(term: Term) -> bool:
    return term.live and term.dtype == REAL


class GradientPaths:
    """For one graph: the traced one, or that as fitted to a target."""

    def __init__(self, rules: GradientRules, graph: Graph) -> None:
        self._rules, self._graph = rules, graph
        # Rewrites and the planner make new tensors, under the same names.
        tensors = {(tensor.name, tensor.shape): tensor for tensor in graph.tensors}
        self._tensors = {
            term: tensors[view.tensor.name, view.tensor.shape]
            for term, view in rules.views.items()
            if (view.tensor.name, view.tensor.shape) in tensors
        }
        self._after_rule = set(rules.results)
        for term in live_terms(rules.outputs):
            if not self._after_rule.isdisjoint(term.args):
                self._after_rule.add(term)
        self.owners: dict[Tensor, Term] = {}
        self.held: dict[Tensor, list[Term]] = {}
        """The terms that a replay takes from each tensor: its owner, and any integers or booleans."""
        for term, tensor in self._tensors.items():
            if not has_gradient(term) or self.owners.setdefault(tensor, term) is term:
                self.held.setdefault(tensor, []).append(term)
        self.operands: dict[Node, Mapping[Tensor, Term]] = {}
        """The tensors that a node must read with the gradient of another term than their owner."""
        self.replayed: set[Tensor] = set()
        """The tensors whose gradient comes from the tape, and not from their node."""
        for tensor in graph.producers:
            if tensor in self.owners:
                self._decide(tensor)
        self.outputs = {
            output: term
            for output, term in zip(graph.outputs, rules.outputs, strict=False)
            if has_gradient(term) and not self._has_gradient_of(output, term)
        }
        """The outputs that must be given the gradient of this term."""

    def _decide(self, tensor: Tensor) -> None:
        nodes, sources = nodes_between(self._graph, self.owners, tensor, real_only=True)
        read, has_rule = self._as_read(self.owners[tensor], sources)
        as_owned = all(read[source] == {self.owners[source]} for source in sources)
        # A fusion of several operands may rely on how they depend on one another, which a rule changes.
        single = len(sources) == 1 and len(read[sources[0]]) == 1
        operands = {sources[0]: next(iter(read[sources[0]]))} if single and not as_owned else {}
        agreed = True
        for node in nodes:
            earlier = self.operands.setdefault(node, operands)
            agreed &= all(earlier.get(x) is operands.get(x) for x in node.inputs if x)
        is_right = agreed and not has_rule and (as_owned or single)
        if self._rules.replays_all or not is_right or self._may_saturate(tensor, nodes, sources):
            self.replayed.add(tensor)

    def _as_read(self, result: Term, sources: Collection[Tensor]) -> tuple[dict[Tensor, set[Term]], bool]:
        """The terms as which the model reads each source for a result, and whether a rule comes between."""
        if self._after_rule.isdisjoint([result, *(self.owners[source] for source in sources)]):
            return {source: {self.owners[source]} for source in sources}, False
        between = ordered(
            [result], lambda term: has_gradient(term) and self._tensors.get(term) not in sources
        )
        read: dict[Tensor, set[Term]] = {source: set() for source in sources}
        for arg in (arg for term in between for arg in term.args):
            if has_gradient(arg) and self._tensors.get(arg) in sources:
                read[self._tensors[arg]].add(self._earliest(arg))
        return read, any(term in self._rules.results for term in between)

    def _earliest(self, term: Term) -> Term:
        """The first term of the same tensor that has the same gradient, as before a reshape."""
        tensor = self._tensors[term]
        if self._after_rule.isdisjoint([term, self.owners[tensor]]):
            return self.owners[tensor]
        while term not in self._rules.results:
            operands = [arg for arg in term.args if has_gradient(arg)]
            if len(operands) != 1 or self._tensors.get(operands[0]) is not tensor:
                break
            term = operands[0]
        return term

    def _may_saturate(self, tensor: Tensor, nodes: Sequence[Node], sources: Sequence[Tensor]) -> bool:
        """Arithmetic on a binary activation gives only the two ends of its range. A node takes those for
        clipped and passes no gradient, where a replay knows better."""
        elementwise = all(source in self.replayed and source.size == tensor.size for source in sources)
        return bool(sources) and elementwise and not any(node.operator.weights for node in nodes)

    def _has_gradient_of(self, output: Tensor, term: Term) -> bool:
        """Whether the graph gives an output the gradient of this term by itself."""
        nodes: list[Node] = []
        sources = [output]
        if output not in self.owners:
            nodes, sources = nodes_between(self._graph, self.owners, output, real_only=True)
        if any(self.operands.get(node) for node in nodes) or [self._tensors.get(term)] != sources:
            return False
        return self._earliest(term) is self.owners[sources[0]]


def nodes_between(
    graph: Graph, known: Collection[Tensor], result: Tensor, real_only: bool = False
) -> tuple[list[Node], list[Tensor]]:
    """The nodes that compute `result` from the nearest `known` tensors, in no order, and those tensors.

    With `real_only`, the way does not lead through indices and masks.
    """
    nodes: dict[Node, None] = {}
    sources: dict[Tensor, None] = {}
    waiting = [result]
    while waiting:
        node = graph.producers.get(waiting.pop())
        if node is not None and node not in nodes:
            nodes[node] = None
            operands = [x for x in node.inputs if x is not None]
            if real_only:
                operands = [x for x in operands if x.scale is not None or x.dtype.kind == "f"]
            sources.update(dict.fromkeys(x for x in operands if x in known))
            waiting += [x for x in operands if x not in known]
    return list(nodes), list(sources)
