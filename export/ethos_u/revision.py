"""A graph with some of its nodes replaced by others that give the same integers."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from qjax.graph import Graph, Node
from qjax.graph.control import callees
from qjax.targets import Finding, Target
from qjax.targets.ethos_u import deviations
from qjax.targets.ethos_u.u85_deviations import deviations_of
from qjax.targets.ethos_u.vela import fused_dilations
from qjax.targets.legalize.rewrites import apply
from qjax.targets.rules.applying import breaches, violations_of
from qjax.targets.rules.rule import Rule
from qjax.targets.runtimes.tflite import padding_value

from ..options import VelaOptions
from .forms import FORMS, masks
from .reference import computed_tensors
from .vela import Step
from .verdict import Fault

_DEEPEST = 3
"""A form may need forms of its own, as a sum needs a transpose."""
_STATE = ("VAR_HANDLE", "CALL_ONCE", "READ_VARIABLE", "ASSIGN_VARIABLE")


@dataclasses.dataclass(frozen=True)
class Revision:
    """What Vela is given in the place of `original`. Each tensor that both have keeps its values."""

    original: Graph
    options: VelaOptions
    replacements: Mapping[Node, Sequence[Node]] = dataclasses.field(default_factory=dict)
    repairs: tuple[Fault, ...] = ()
    remaining: Mapping[Node, Finding] = dataclasses.field(default_factory=dict)
    """The nodes that Vela is known to compile otherwise, and that have no exact form."""
    savings: tuple[Fault, ...] = ()
    """The layers that were right already, and have another form since that takes fewer cycles."""
    saved_cycles: int = 0

    def nodes_for(self, node: Node) -> Sequence[Node]:
        return self.replacements.get(node, (node,))

    def replacing(self, replacements: Mapping[Node, Sequence[Node]]) -> "Revision":
        return dataclasses.replace(self, replacements={**self.replacements, **replacements})

    def steps_by_node(self, steps: Sequence[Step]) -> dict[Node, list[Step]]:
        """Vela's operations for each of the original's nodes. What takes a node's place counts towards it."""
        nodes = self.original.nodes
        given = [(node, new) for node in nodes for new in self.nodes_for(node)]
        producers = {tensor.name: node for node, new in given for tensor in new.outputs}
        positions = [node for node, new in given if new.op != "CALL_ONCE"]
        found: dict[Node, list[Step]] = {node: [] for node in nodes}
        node = None
        for step in steps:
            # A step that Vela adds of its own accord counts towards its tensor's producer, or else the layer before.
            node = producers.get(step.tensor, node) if step.operator is None else positions[step.operator]
            found[node or nodes[0]].append(step)
        return found

    def _revised(self, nodes: Sequence[Node]) -> list[Node]:
        return [new for node in nodes for new in self.nodes_for(node)]

    def graph(self, count: int | None = None) -> Graph:
        """The whole, or the part that stands for the original's first `count` nodes."""
        original = self.original
        subgraphs = [graph.replace(nodes=self._revised(graph.nodes)) for graph in original.subgraphs]
        if count is None or count == len(original.nodes):
            if not self.replacements:
                return original
            return original.replace(nodes=self._revised(original.nodes), subgraphs=subgraphs)
        # A part may lack the nodes that update the state, so what it reads of that becomes an input.
        nodes = [node for node in original.nodes[:count] if node.op not in _STATE]
        made = {tensor for node in nodes for tensor in node.outputs}
        read = {tensor for node in nodes for tensor in node.inputs}
        needed = {*original.outputs, *(t for node in original.nodes[count:] for t in node.inputs)}
        needed |= {node.inputs[1] for node in original.nodes if node.op == "ASSIGN_VARIABLE"}
        computed = computed_tensors(original)
        return Graph(
            inputs=tuple(t for t in (*original.inputs, *computed) if t in read and t not in made),
            outputs=tuple(t for t in computed if t in made and t in needed),
            nodes=tuple(self._revised(nodes)),
            arithmetic=original.arithmetic,
            subgraphs=tuple(subgraphs) if any(callees(original, node) for node in nodes) else (),
        )


def with_exact_forms(graph: Graph, target: Target, options: VelaOptions) -> Revision:
    """The graph without the forms that `check` warns of, as far as they can be avoided.

    The warnings cover every input, where running the file would miss a rounding that few inputs show.
    """
    rules = [rule for rule in deviations_of(target.accelerator) if rule.id.startswith("differs.")]
    # Vela's `--ignore-ops` names operators that are to stay on the CPU.
    ignored = {word for flag in options.get("flags") or () for word in re.split("[=,]", str(flag))}
    replacements, repairs, remaining = {}, [], {}
    every_node = [node for each in (graph, *graph.subgraphs) for node in each.nodes]
    on_cpu = {node for node in every_node if node.op in ignored or _stays_on_cpu(node, target)}
    for node in every_node:
        findings = [] if node in on_cpu else breaches(rules, node)[0]
        if not findings:
            continue
        nodes, descriptions, left = _reformed(node, findings, rules, target, _DEEPEST)
        if descriptions:
            replacements[node] = nodes
            became = ", with ".join(dict.fromkeys(descriptions))
            repairs.append(Fault.at(node, findings[0].message, f"it became {became}"))
        if left:
            remaining[node] = min(left, key=deviations.is_rounding)
    for node in graph.nodes if "CAST" in target.operators and "CAST" not in ignored else ():
        if misread := masks.misread(graph, node, on_cpu):
            replacements[node] = masks.converting(replacements.get(node, [node]), misread, node in on_cpu)
            repairs.append(Fault.at(node, masks.FAULT, "it reads a converted copy"))
    if graph.arithmetic == "tflm":
        # Here the NPU is right and TFLM is not, so giving the graph's integers would be no repair.
        for node in (node for group, _ in fused_dilations(graph) for node in group):
            if findings := breaches([padding_value], node)[0]:
                remaining[node] = findings[0]
    return Revision(graph, options, replacements, tuple(repairs), remaining)


def _stays_on_cpu(node: Node, target: Target) -> bool:
    return any(not violation.rule.startswith("vela.") for violation in violations_of(node, target)[0])


def _reformed(
    node: Node, findings: list[Finding], rules: Sequence[Rule], target: Target, depth: int
) -> tuple[list[Node], list[str], list[Finding]]:
    """The nodes to take a node's place, the forms that led to them, and the warnings that are left."""
    best: tuple[list[Node], list[str], list[Finding]] = [node], [], findings
    forms = [form for finding in findings for form in FORMS[finding.rule] if node.op in form.strategy.ops]
    for form in forms if depth else ():
        emitted = apply(form.strategy, node)
        if emitted is None:
            continue
        nodes, descriptions, left = [], [form.strategy.description], []
        for new in emitted:
            found = [] if form.for_vela_only else breaches(rules, new)[0]
            inner_nodes, inner_descriptions, inner_left = _reformed(new, found, rules, target, depth - 1)
            nodes += inner_nodes
            descriptions += inner_descriptions
            left += inner_left
        if any(violations_of(new, target)[0] for new in nodes):
            continue
        if not left:
            return nodes, descriptions, left
        if all(map(deviations.is_rounding, left)) and not all(map(deviations.is_rounding, best[2])):
            best = nodes, descriptions, left
    return best
