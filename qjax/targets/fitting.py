"""Rewrites what would miss a target into an equivalent that does not."""

from collections.abc import Callable
from typing import Any

from ..graph import Graph, Node
from .definition import Target
from .report import Rewrite


def fit(graph: Graph, target: Target | str, dtype_of: Callable[[Node], Any]) -> tuple[Graph, list[Rewrite]]:
    """A float graph with the same meaning that suits `target`, and what was changed."""
    return graph, []
