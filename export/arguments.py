"""The model and the target that this package's functions are given."""

import os

from qjax import targets
from qjax.errors import QjaxError
from qjax.graph import Graph

from .loading import load

Model = Graph | str | os.PathLike[str]
TargetLike = targets.Target | str | os.PathLike[str] | None


def as_graph(model: Model, function: str) -> Graph:
    if isinstance(model, str | os.PathLike):
        return load(model)
    if not isinstance(model, Graph):
        way_out = ": call `net.freeze(params)` first" if hasattr(model, "freeze") else ""
        raise QjaxError(f"{function} takes a Graph or a file's path, and got {type(model).__name__}{way_out}")
    return model


def choose_target(graph: Graph, target: TargetLike) -> targets.Target:
    if target is None and graph.target is None:
        raise QjaxError(f"this graph was not traced for a target, so name one: {', '.join(targets.TARGETS)}")
    return targets.target(graph.target if target is None else target)
