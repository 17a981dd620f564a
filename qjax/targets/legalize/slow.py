"""Replaces forms that a target runs, but far more slowly than another with the same integers."""

from collections.abc import Callable

import numpy as np

from ...graph import Graph, Node
from ..definition import Target
from ..report import Finding, Rewrite
from ..rules.applying import breaches
from .rewrites import STRATEGIES, apply, convolutions
from .search import Solution, is_float, keeps_rules, with_solutions

_REMEDIES = [strategy for strategy in STRATEGIES if strategy.emit is convolutions.blocks_as_channels]
"""A longer search would find forms that keep the rules and are slower still."""


def without_slow_forms(
    graph: Graph, target: Target, dtype_of: Callable[[Node], np.dtype]
) -> tuple[Graph, list[Rewrite]]:
    """A float graph with the same meaning, and what was changed."""
    costs = target.toolchain.costs

    def solve(node: Node) -> tuple[Solution, Finding] | None:
        if costs is None or not is_float(node) or not (findings := breaches(costs.slow, node)[0]):
            return None
        dtype = np.dtype(dtype_of(node))
        for strategy in _REMEDIES if dtype.kind != "f" else ():
            nodes = apply(strategy, node) if node.op in strategy.ops else None
            if nodes and all(keeps_rules(new, dtype, target, graph.producers) for new in nodes):
                return (nodes, [strategy.description]), findings[0]
        return None

    return with_solutions(graph, solve)
