"""Judges a model by a target's rules, and divides it between the NPU and the CPU."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from ..errors import QjaxError
from ..graph import Graph, Node, Tensor
from . import catalogue
from .budgets import needs_dram, over_budget, usage_of
from .definition import Target
from .ethos_u.compiled import compiled_for, violations_in_compiled
from .footprint import Footprint
from .legalize import dilation
from .report import Finding, Part, Report, Rewrite
from .rules.applying import MALFORMED, breaches, violations_of
from .runtimes.tflite import needs_litert


@runtime_checkable
class Traced(Protocol):
    """What `check` needs of a net."""

    @property
    def skeleton(self) -> Graph: ...
    @property
    def target(self) -> Any: ...
    @property
    def rewrites(self) -> Sequence[Rewrite]: ...
    @property
    def calibrated(self) -> bool: ...
    @property
    def params(self) -> Any: ...
    def freeze(self, params: Any) -> Graph: ...


def check(
    net_or_graph: Traced | Graph, target: Target | str | os.PathLike[str] | None = None, *, params: Any = None
) -> Report:
    """What would miss the NPU, and why.

    ```python
    print(qjax.check(net))                    # before calibration: rules about scales are pending
    print(qjax.check(net, params=params))     # after it
    assert qjax.check(export.load("model.tflite"), "ethos-u55-128").ok
    ```

    It runs no compiler, unless the target has a board's budgets. A file that Vela compiled is judged as it is,
    by default for the NPU that it was compiled for.
    """
    graph, scaled = _graph_of(net_or_graph, params)
    built_for = compiled_for(graph)
    if target is None:
        target = net_or_graph.target or next((name for name in built_for if name in catalogue.TARGETS), None)
    if target is None:
        raise QjaxError(f"this graph was not traced for a target, so name one: {catalogue.known()}")
    chosen = catalogue.target(target)
    broken, pending = _judge(graph, chosen, scaled)
    violations = [finding for findings in broken for finding in findings]
    warnings = [
        finding
        for index, node in enumerate(graph.nodes)
        for finding in _warnings(node, index, graph, chosen, scaled, bool(broken[index]))
    ]
    footprint = None
    if chosen.estimator is not None and (chosen.board.has_budget or built_for):
        footprint, exceeded = _hold_to_budgets(graph, chosen, bool(violations))
        violations += exceeded
        warnings += needs_dram(footprint) if footprint and chosen.board.has_budget else []
    parts = _divide(graph, [chosen.npu and not findings for findings in broken])
    rewrites = list(net_or_graph.rewrites)
    return Report(chosen, violations, _one_for_each_cause(warnings), pending, parts, rewrites, footprint)


def _warnings(
    node: Node, index: int, graph: Graph, target: Target, scaled: bool, is_broken: bool
) -> list[Finding]:
    on_npu = target.npu and not is_broken
    on_cpu = is_broken if target.npu else not is_broken
    rules = [*target.warnings] if on_npu else [*target.cpu_rules] if on_cpu else []
    if target.cpu_rules and scaled:
        rules.append(dilation.padding_value)
    found = breaches(rules, node, index, scaled, graph.producers)[0]
    if is_broken:
        found = [finding for finding in found if finding.rule != "malformed"]
    return found + needs_litert(node, index, on_npu) if target.npu else found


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


def _hold_to_budgets(
    graph: Graph, target: Target, has_violations: bool
) -> tuple[Footprint | None, list[Finding]]:
    try:
        usage = usage_of(graph, target)
    except QjaxError as error:
        if not has_violations:
            raise
        message = " ".join(f"its memory cannot be estimated, so the budgets cannot be held: {error}".split())
        return None, [Finding("", "budget.unknown", message, fix="mend the other violations first")]
    return usage.footprint, over_budget(usage, target.board)


def partition(graph: Graph, target: Target | str | os.PathLike[str]) -> list[Part]:
    """The parts that the NPU and the CPU run, in an order in which they can."""
    chosen = catalogue.target(target)
    return _divide(graph, [chosen.npu and not findings for findings in _judge(graph, chosen, True)[0]])


def _graph_of(model: Traced | Graph, params: Any) -> tuple[Graph, bool]:
    """The graph to judge, and whether its scales are real."""
    if isinstance(model, Graph):
        if params is not None:
            raise QjaxError("a graph holds its own weights and scales: leave out `params`")
        return model, True
    if not isinstance(model, Traced):
        way_out = "export.load(path)" if isinstance(model, str | os.PathLike) else "qjax.trace(model, x)"
        raise QjaxError(f"check takes a net or a graph, and got {type(model).__name__}: pass `{way_out}`")
    if params is None:
        return (model.freeze(model.params), True) if model.calibrated else (model.skeleton, False)
    if (
        isinstance(params, Mapping)
        and "model" in params
        and not params.get("ranges")
        and not model.calibrated
    ):
        return model.skeleton, False
    return model.freeze(params), True


def _judge(graph: Graph, target: Target, scaled: bool) -> tuple[list[list[Finding]], list[Finding]]:
    """Each node's violations, and the rules that are pending."""
    if target.npu and compiled_for(graph):
        return [violations_in_compiled(node, i, graph, target) for i, node in enumerate(graph.nodes)], []
    fused: set[Node] = set()
    for fusion in target.fusions:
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


def _has_effect(node: Node) -> bool:
    return node.op in ("READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE") or any(
        tensor and tensor.variable for tensor in node.inputs
    )


def _divide(graph: Graph, on_npu: Sequence[bool]) -> list[Part]:
    """Each node joins the first part on its device that is no earlier than what it depends on."""
    stage_of: dict[Tensor | None, int] = {}
    stages: dict[int, list[int]] = {}
    last_effect = 0
    for index, node in enumerate(graph.nodes):
        after: Iterable[int] = (stage_of.get(tensor, 0) for tensor in node.inputs)
        stage = max([last_effect if _has_effect(node) else 0, *after])
        stage += stage % 2 != (on_npu[index] != on_npu[0])
        last_effect = stage if _has_effect(node) else last_effect
        stage_of.update(dict.fromkeys(node.outputs, stage))
        stages.setdefault(stage, []).append(index)
    return [
        Part("npu" if on_npu[indices[0]] else "cpu", tuple(graph.nodes[i] for i in indices), tuple(indices))
        for _, indices in sorted(stages.items())
    ]
