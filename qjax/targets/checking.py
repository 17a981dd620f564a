"""Judges a model by a target's rules, and divides it between the NPU and the CPU."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from ..errors import QjaxError
from ..graph import Graph, Node, Tensor
from . import catalogue
from .budgets import over_budget
from .definition import Target
from .judging import MALFORMED, breaches, violations_of
from .report import Finding, Part, Report, Rewrite
from .runtimes import needs_litert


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

    It runs no compiler, unless the target has a board's budgets.
    """
    graph, scaled = _graph_of(net_or_graph, params)
    if target is None and net_or_graph.target is None:
        raise QjaxError(f"this graph was not traced for a target, so name one: {catalogue.known()}")
    chosen = catalogue.target(net_or_graph.target if target is None else target)
    broken, pending = _judge(graph, chosen, scaled)
    warnings: list[Finding] = []
    for index, node in enumerate(graph.nodes):
        on_npu = chosen.npu and not broken[index]
        warnings += breaches(chosen.warnings if on_npu else (), node, index, scaled, graph.producers)[0]
        warnings += needs_litert(node, index, on_npu) if chosen.npu else []
    violations = [finding for findings in broken for finding in findings] + over_budget(
        graph, chosen, any(broken)
    )
    parts = _divide(graph, [chosen.npu and not findings for findings in broken])
    return Report(chosen, violations, warnings, pending, parts, list(net_or_graph.rewrites))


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
