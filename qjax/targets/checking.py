"""Judges a graph by a target's rules, and divides it between the NPU and the CPU."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence

from ..graph import Graph, Node, Tensor
from .definition import Target
from .report import Finding, Part, Report
from .rules.applying import MALFORMED, breaches, violations_of
from .runtimes.tflite import needs_litert, padding_value

Violations = Sequence[Sequence[Finding]]
"""For each node of a graph, what keeps it off the target."""


def check_graph(graph: Graph, target: Target, scaled: bool = True) -> Report:
    """The verdict of the target's rules, which takes no compiler. `qjax.check` adds the board's budgets.

    Args:
        graph: A graph that is not compiled.
        target: Whose rules to apply.
        scaled: False if the scales are placeholders. Rules about them are then pending.
    """
    violations, pending = _judge(graph, target, scaled)
    return dataclasses.replace(report_of(graph, target, violations, scaled), pending=pending)


def report_of(graph: Graph, target: Target, by_node: Violations, scaled: bool = True) -> Report:
    """The report of these violations, with the warnings and the partition that follow from them."""
    violations = [finding for findings in by_node for finding in findings]
    warnings = [
        finding
        for index, findings in enumerate(by_node)
        for finding in _warnings(graph, index, target, scaled, is_broken=bool(findings))
    ]
    compiles = target.fatal_rules.isdisjoint(finding.rule for finding in violations)
    parts = _divide(graph, [target.npu and compiles and not findings for findings in by_node])
    return Report(target, violations, _one_for_each_cause(warnings), [], parts, list(graph.rewrites))


def partition(graph: Graph, target: Target) -> list[Part]:
    """The parts that the NPU and the CPU run by the target's rules, in an order in which they can."""
    violations, _ = _judge(graph, target, scaled=True)
    return _divide(graph, [target.npu and not findings for findings in violations])


def _judge(graph: Graph, target: Target, scaled: bool) -> tuple[Violations, list[Finding]]:
    """Each node's violations, and the rules that are pending."""
    fused: set[Node] = set()
    for fusion in target.toolchain.fusions:
        # The rules report a malformed node, and nothing after it is fused.
        with contextlib.suppress(*MALFORMED):
            for group, replacements in fusion(graph):
                if not any(violations_of(node, target, scaled=scaled)[0] for node in replacements):
                    fused.update(group)
    verdicts = [
        ([], []) if node in fused else violations_of(node, target, index, scaled, graph.producers)
        for index, node in enumerate(graph.nodes)
    ]
    return [found for found, _ in verdicts], [entry for _, waiting in verdicts for entry in waiting]


def _warnings(graph: Graph, index: int, target: Target, scaled: bool, is_broken: bool) -> list[Finding]:
    node, cpu_rules = graph.nodes[index], target.toolchain.cpu_rules
    on_npu = target.npu and not is_broken
    if on_npu:
        rules = list(target.warnings)
    elif target.npu or not is_broken:
        rules = list(cpu_rules)
    else:
        rules = []  # A runtime has nowhere else to run it.
    if cpu_rules and scaled:
        rules.append(padding_value)
    found, _ = breaches(rules, node, index, scaled, graph.producers)
    if is_broken:
        found = [finding for finding in found if finding.rule != "malformed"]
    if target.npu:
        found += needs_litert(node, index, on_npu)
    return found


def _one_for_each_cause(warnings: Iterable[Finding]) -> list[Finding]:
    """Warnings of one rule have one cause if they are about one kind of operator, or say the same."""
    by_operator = _merged(warnings, lambda finding: (finding.rule, finding.fix, finding.op))
    return _merged(by_operator, lambda finding: (finding.rule, finding.fix, finding.message))


def _merged(findings: Iterable[Finding], cause: Callable[[Finding], Hashable]) -> list[Finding]:
    """The first finding of each cause, with the positions of the others."""
    firsts: dict[Hashable, Finding] = {}
    for finding in findings:
        first = firsts.setdefault(cause(finding), finding)
        if first is not finding and finding.index is not None:
            others = sorted({*first.others, finding.index, *finding.others})
            firsts[cause(finding)] = dataclasses.replace(first, others=tuple(others))
    return list(firsts.values())


def _touches_state(node: Node) -> bool:
    if node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"):
        return True
    return any(tensor.variable for tensor in node.inputs if tensor is not None)


def _divide(graph: Graph, on_npu: Sequence[bool]) -> list[Part]:
    """Each node joins the first part on its device that is no earlier than what it depends on.

    The parts alternate between the devices, and the even ones are on that of the first node.
    """
    stage_of: dict[Tensor | None, int] = {}
    stages: dict[int, list[int]] = {}
    state_stage = 0
    for index, node in enumerate(graph.nodes):
        stage = max((stage_of.get(tensor, 0) for tensor in node.inputs), default=0)
        if _touches_state(node):
            stage = max(stage, state_stage)
        if (stage % 2 == 0) != (on_npu[index] == on_npu[0]):
            stage += 1
        if _touches_state(node):
            state_stage = stage
        stage_of.update(dict.fromkeys(node.outputs, stage))
        stages.setdefault(stage, []).append(index)
    return [
        Part("npu" if on_npu[indices[0]] else "cpu", tuple(graph.nodes[i] for i in indices), tuple(indices))
        for _, indices in sorted(stages.items())
    ]
