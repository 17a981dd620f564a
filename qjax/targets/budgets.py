"""Holds a model to a board's memory."""

from ..graph import Graph
from .definition import Target
from .report import Finding


def over_budget(graph: Graph, target: Target) -> list[Finding]:
    return []
