"""The model's own gradient rules, kept beside a graph that has no operator for them.

Some values of the tape are held by tensors of the graph. The first value that a tensor holds is its owner,
and the tensor carries that value's gradient. Between one owned tensor and the next lie a few nodes, and a
few steps of the tape. If those steps have no rule, the nodes' own gradient is right, provided that they
read their operand as the model did: as `stop_gradient(x)`, say, and not as `x`. Otherwise the steps are
replayed in float for their gradient, whatever was fused or rewritten there.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from ...graph import Graph, Node, Tensor
from ...ops.registry import OPERATORS
from ..jaxpr.reading import Reading
from ..lower.builder import Builder
from ..lower.views import View
from ..models.model import Model
from ..patterns.simplify import Program
from .own_rules import Rule, Zeros, rules_in
from .tape import Tape, Value, ancestors


@dataclasses.dataclass(frozen=True, eq=False)
class GradientRules:
    """Empty where the graph's operators give the model's gradient by themselves."""

    found: Sequence[Rule] = ()
    """Those that the model states."""
    model: Model | None = None
    outputs: Sequence[Value] = ()
    places: Mapping[Value, View] = dataclasses.field(default_factory=dict)
    """Where the traced graph holds values of the tape, operands first."""
    replays_all: bool = False
    """No node's own gradient is used."""
    refusal: str | None = None
    """Why the rules cannot be kept, if they cannot."""

    @classmethod
    def of(
        cls, reading: Reading, program: Program, b: Builder, graph: Graph, model: Model
    ) -> "GradientRules":
        """`program` is what `reading` was simplified to, and `b` lowered it to `graph`."""
        zeros = Zeros(model)
        found = rules_in(reading, zeros)
        if not found:
            return cls()
        tape = Tape(reading, zeros)
        places = {x: View.of(t, x.term.shape) for x, t in zip(tape.inputs, graph.inputs, strict=True)}
        for value in ancestors(tape.outputs):
            image = program.image(value.term)
            view = None if image is None else b.holding(image)
            if view is not None and not view.repeats:
                places.setdefault(value, view)
        return cls([rule for rule in found if rule.kind != "kink"], model, tape.outputs, places)

    def refused(self, cause: str, fix: str) -> "GradientRules":
        suspects = [rule for rule in self.found if rule.kind != "stop_gradient"] or self.found
        places = "\n".join(f"{rule.source}  {rule.kind}" for rule in suspects)
        which = "this gradient rule" if len(suspects) == 1 else "one of these gradient rules"
        return dataclasses.replace(self, refusal=f"{places}: qjax cannot keep {which}: {cause}\n  fix: {fix}")


class Routes:
    """Which way the gradient takes through one graph: the traced one, or that as fitted to a target."""

    def __init__(self, rules: GradientRules, graph: Graph) -> None:
        self._rules, self._graph = rules, graph
        # Rewrites and the planner make new tensors, under the same names.
        tensors = {(tensor.name, tensor.shape): tensor for tensor in graph.tensors}
        self.places = {
            value: view.over(tensors[view.tensor.name, view.tensor.shape])
            for value, view in rules.places.items()
            if (view.tensor.name, view.tensor.shape) in tensors
        }
        self.owners: dict[Tensor, Value] = {}
        self.operands: dict[Node, Mapping[Tensor, Value]] = {}
        """The tensors that a node must read with the gradient of another value than their owner."""
        self.replayed: set[Tensor] = set()
        """The tensors whose gradient comes from the tape, and not from their node."""
        self.outputs: dict[Tensor, Value] = {}
        """The outputs that have the gradient of this value."""
        for value, view in self.places.items():
            if value.has_gradient:
                self.owners.setdefault(view.tensor, value)
        for tensor in graph.producers:
            if tensor in self.owners:
                self._route(tensor)
        if rules.outputs:
            pairs = zip(graph.outputs, rules.outputs, strict=True)
            self.outputs = {t: value for t, value in pairs if value.has_gradient and not self._has(t, value)}

    def _route(self, tensor: Tensor) -> None:
        nodes, sources = self._back_to_owned(tensor)
        owner = self.owners[tensor]
        read, has_rule = self._as_read(owner, sources)
        as_owned = all(read[source] == {self.owners[source]} for source in sources)
        # A fusion of several operands may rely on how they depend on one another, which a rule changes.
        single = len(sources) == 1 and len(read[sources[0]]) == 1
        operands = {sources[0]: next(iter(read[sources[0]]))} if single and not as_owned else {}
        claims = [self.operands.setdefault(node, operands) for node in nodes]
        agreed = all(
            claim.get(x) is operands.get(x)
            for node, claim in zip(nodes, claims, strict=True)
            for x in node.inputs
        )
        is_right = agreed and not has_rule and (as_owned or single)
        if self._rules.replays_all or not is_right or self._may_saturate(tensor, nodes, sources):
            self.replayed.add(tensor)

    def _back_to_owned(self, tensor: Tensor) -> tuple[list[Node], list[Tensor]]:
        """The nodes that compute a tensor from the nearest owned ones, and those."""
        nodes: dict[Node, None] = {}
        sources: dict[Tensor, None] = {}
        waiting = [tensor]
        while waiting:
            node = self._graph.producers.get(waiting.pop())
            if node is not None and node not in nodes:
                nodes[node] = None
                real = [x for x in node.inputs if x and (x.scale is not None or x.dtype.kind == "f")]
                sources.update(dict.fromkeys(x for x in real if x in self.owners))
                waiting += [x for x in real if x not in self.owners]
        return list(nodes), list(sources)

    def _as_read(self, result: Value, sources: Collection[Tensor]) -> tuple[dict[Tensor, set[Value]], bool]:
        """The values as which the model reads each source for a result, and whether a rule comes between."""
        if not any(value.after_rule for value in (result, *(self.owners[source] for source in sources))):
            return {source: {self.owners[source]} for source in sources}, False

        def ends(value: Value) -> bool:
            return not value.has_gradient or self._tensor(value) in sources

        read: dict[Tensor, set[Value]] = {source: set() for source in sources}
        has_rule = False
        for value in ancestors([result], ends):
            if value.has_gradient and ends(value):
                read[self.places[value].tensor].add(self._plainest(value))
            elif value.has_gradient and value.step is not None:
                has_rule |= value.step.rule is not None
        return read, has_rule

    def _tensor(self, value: Value) -> Tensor | None:
        return self.places[value].tensor if value in self.places else None

    def _plainest(self, value: Value) -> Value:
        """The earliest value of the same tensor that has the same gradient, as before a reshape."""
        tensor = self.places[value].tensor
        if not (value.after_rule or self.owners[tensor].after_rule):
            return self.owners[tensor]
        while value.step is not None and value.step.rule is None:
            operands = [operand for operand in value.step.operands if operand.has_gradient]
            if len(operands) != 1 or self._tensor(operands[0]) is not tensor:
                break
            value = operands[0]
        return value

    def _may_saturate(self, tensor: Tensor, nodes: Sequence[Node], sources: Sequence[Tensor]) -> bool:
        """Arithmetic on a binary activation gives only the two ends of its range. A node takes those for
        clipped and passes no gradient, where a replay knows better."""
        elementwise = all(source in self.replayed and source.size == tensor.size for source in sources)
        return bool(sources) and elementwise and not any(OPERATORS[node.op].weights for node in nodes)

    def _has(self, output: Tensor, value: Value) -> bool:
        """Whether the graph gives an output the gradient of this value by itself."""
        nodes, sources = ([], [output]) if output in self.owners else self._back_to_owned(output)
        if any(self.operands.get(node) for node in nodes) or [self._tensor(value)] != sources:
            return False
        return self._plainest(value) is self.owners[sources[0]]
