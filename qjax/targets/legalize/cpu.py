"""Gives the operators that run on a board's CPU forms that its kernels compute correctly."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ...graph import Graph, Node, Tensor
from ..definition import Target
from ..report import Rewrite
from ..rules.applying import breaches, violations_of
from ..rules.rule import Rule
from ..runtimes.tflite import TFLM
from .dilation import fold_dilations
from .search import fit, is_float, typed, typed_producers
from .slow import without_slow_forms

INT8, INT16 = np.dtype(np.int8), np.dtype(np.int16)


def fit_board(
    graph: Graph, target: Target, dtype_of: Callable[[Node], np.dtype]
) -> tuple[Graph, list[Rewrite]]:
    """Like `fit`. Slow forms go too, and what stays on the CPU is rewritten to keep the rules of its kernels."""
    graph, folded = fold_dilations(graph)
    graph, fitted = fit(graph, target, dtype_of)
    graph, faster = without_slow_forms(graph, target, dtype_of)
    at_fault = {node for node in graph.nodes if _cpu_faults(node, graph, target, dtype_of)}
    cpu = TFLM.replace(rules=(*_for_planned_scales(target), *TFLM.rules), scales=target.scales)
    graph, mended = fit(graph, cpu, dtype_of, only=at_fault)
    return graph, [*folded, *fitted, *faster, *mended]


def needs_int16(node: Node, graph: Graph, target: Target) -> str | None:
    """Why a float node that no rewrite has mended must run in int16, if the CPU gets it wrong only in int8."""
    faults = _cpu_faults(node, graph, target, lambda _: INT8)
    if not faults or _cpu_faults(node, graph, target, lambda _: INT16):
        return None
    return None if violations_of(typed(node, target, INT16), TFLM, scaled=False)[0] else faults[0]


def _cpu_faults(node: Node, graph: Graph, target: Target, dtype_of: Callable[[Node], np.dtype]) -> list[str]:
    if not is_float(node) or not any(rule.applies_to(node) for rule in target.toolchain.cpu_rules):
        return []
    integer = typed(node, target, np.dtype(dtype_of(node)))
    if target.npu:
        producers = typed_producers(integer, node, graph.producers)
        if not violations_of(integer, target, scaled=False, producers=producers)[0]:
            return []
    return [finding.message for finding in breaches(_for_planned_scales(target), integer)[0]]


def _for_planned_scales(target: Target) -> list[Rule]:
    """The CPU's rules, for nodes whose placeholders have one scale where their weights will have many."""

    def planned(node: Node) -> Node:
        slot = node.operator.weights
        if slot is None or node.op in target.scales.per_tensor_weights:
            return node
        position, axis = slot
        weights: Tensor = node.inputs[position]
        if weights.data is None or weights.dtype != INT8:
            return node
        inputs = list(node.inputs)
        inputs[position] = dataclasses.replace(weights, scale=np.ones(weights.shape[axis]), axis=axis)
        return dataclasses.replace(node, inputs=tuple(inputs))

    def adapted(rule: Rule) -> Rule:
        return dataclasses.replace(
            rule, predicate=lambda node: rule.complaint(planned(node)), needs_producers=False
        )

    return [adapted(rule) for rule in target.toolchain.cpu_rules]
