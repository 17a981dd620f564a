"""The model and the target that this package's functions are given."""

import os

from qjax.errors import QjaxError
from qjax.graph import Graph
from qjax.graph.passes.shapes import require_sizes
from qjax.net import Net
from qjax.targets import TARGETS, Target, catalogue
from qjax.typing import Params

from .loading import load

Model = Graph | str | os.PathLike[str]
TargetLike = Target | str | os.PathLike[str] | None


def as_graph(model: Model, function: str) -> Graph:
    """The graph to save; or, for any other function, one that has the sizes of its inputs."""
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if not isinstance(model, Graph):
        way_out = ": call `net.freeze(params)` first" if isinstance(model, Net) else ""
        raise QjaxError(f"{function} takes a Graph or a file's path, and got {type(model).__name__}{way_out}")
    if function != "save":
        require_sizes(model)
    return model


def frozen(net: Net, params: Params | None) -> Graph:
    """Without `params`, the net's weights as they stand, with placeholders for scales that it lacks."""
    if params is None and not net.calibrated:
        return net.skeleton
    return net.freeze(net.params if params is None else params)


def choose_target(graph: Graph, target: TargetLike) -> Target:
    named = graph.target if target is None else target
    if named is None:
        raise QjaxError(f"this graph was not traced for a target, so name one: {', '.join(TARGETS)}")
    return catalogue.target(named)
