"""`qjax.check`: a target's rules, applied to a net, a graph or a compiled file, and its board's budgets."""

import dataclasses
import os
from collections.abc import Mapping

from .errors import QjaxError
from .graph import Graph
from .graph.passes.shapes import require_sizes
from .net import Net
from .targets import Finding, Report, Target, catalogue
from .targets.boundary import float_boundary
from .targets.checking import check_graph, report_of
from .targets.ethos_u.compiled import compiled_for, violations_in_compiled
from .typing import Params


def check(
    net_or_graph: Net | Graph,
    target: Target | str | os.PathLike[str] | None = None,
    *,
    params: Params | None = None,
    advice: bool = True,
) -> Report:
    """What would miss the NPU, and why. It runs no compiler, unless the target has a board's budgets.

    ```python
    print(qjax.check(net))  # before calibration: rules about scales are pending
    print(qjax.check(net, params=params))  # after it
    assert qjax.check(export.load("model.tflite"), "ethos-u55-128").ok
    ```

    Args:
        net_or_graph: A traced net, or a graph. A file that Vela has compiled is judged as it is.
        target: A target, its name or its file. By default the one that the model was traced or compiled for.
        params: A net's calibrated parameters.
        advice: If a budget is missed, compile changed models to find what would meet it. False is quicker.
    """
    graph, scaled = _graph_of(net_or_graph, params)
    built_for = compiled_for(graph)
    if target is None:
        target = graph.target or next((name for name in built_for if name in catalogue.TARGETS), None)
    if target is None:
        raise QjaxError(f"this graph was not traced for a target, so name one: {catalogue.known()}")
    chosen = catalogue.target(target)
    if built_for and chosen.npu:
        violations = [violations_in_compiled(node, i, graph, chosen) for i, node in enumerate(graph.nodes)]
        report = report_of(graph, chosen, violations)
    else:
        report = check_graph(graph, chosen, scaled)
    report = _without_boundary(report, graph)
    if chosen.accelerator is not None and (chosen.board.has_budget or built_for):
        net = net_or_graph if isinstance(net_or_graph, Net) else None
        return _with_budgets(report, graph, net.for_params(params) if net and params else net, advice)
    return report


def _graph_of(model: Net | Graph, params: Params | None) -> tuple[Graph, bool]:
    """The graph to judge, and whether its scales are real."""
    if isinstance(model, Graph):
        if params is not None:
            raise QjaxError("a graph holds its own weights and scales: leave out `params`")
        require_sizes(model)
        return model, True
    if not isinstance(model, Net):
        way_out = "export.load(path)" if isinstance(model, str | os.PathLike) else "qjax.trace(model, x)"
        raise QjaxError(f"check takes a net or a graph, and got {type(model).__name__}: pass `{way_out}`")
    if params is None:
        return (model.freeze(model.params), True) if model.calibrated else (model.skeleton, False)
    lacks_ranges = isinstance(params, Mapping) and "model" in params and not params.get("ranges")
    if lacks_ranges and not model.calibrated:
        return model.skeleton, False
    return model.freeze(params), True


def _without_boundary(report: Report, graph: Graph) -> Report:
    """A float boundary is on the CPU by design, so it is one warning and no violation."""
    boundary = float_boundary(graph) if report.target.npu and not report.fatal else []
    if not boundary:
        return report
    message = "the model takes or gives float32 in its own units, and the CPU shifts and scales them"
    fix = "none is needed; to have integers there, give `trace` `pin_inputs` or `pin_outputs`"
    first, (index, *others) = graph.nodes[boundary[0]], boundary
    note = Finding(first.op, "boundary.float", message, first.source, fix, first.name, index, tuple(others))
    violations = [finding for finding in report.violations if finding.index not in boundary]
    return dataclasses.replace(report, violations=violations, warnings=[note, *report.warnings])


def _with_budgets(report: Report, graph: Graph, net: Net | None, advice: bool) -> Report:
    from .export.usage import held_to_budgets  # Only now, since it loads the vendors' tools.

    return held_to_budgets(report, graph, net, advice)
