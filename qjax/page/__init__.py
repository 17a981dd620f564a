"""One self-contained page on where a model runs, and where its time and accuracy go."""

import dataclasses
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path

import qjax
from qjax.errors import QjaxError
from qjax.export.arguments import Model, TargetLike, as_graph, choose_target, frozen
from qjax.export.atomic import write_atomically
from qjax.export.ethos_u.budgets import with_options
from qjax.export.ethos_u.cost import estimate
from qjax.export.options import VelaOptions
from qjax.export.usage import with_estimate
from qjax.graph import Graph
from qjax.net import Net
from qjax.net.plan import from_graph
from qjax.targets.board import Board
from qjax.typing import Params, PyTree

_EXPLANATION = (
    "Measured on {count} samples{sampled}. 'Output dB' is what a layer's weights or result would leave at the outputs "
    "with all else in float. 'So far' compares a layer's result with the float model's. Like the headline, both take "
    "no offset for signal. 'Alone' does, and compares with the same layer in float on the same quantized inputs. "
    "Histograms have a logarithmic height, and the band is the range."
)
_FROM_FILE = " A file has no float weights, so the float model here has the rounded ones."


def write(
    model: Net | Model,
    path: str | os.PathLike[str],
    params: Params | None,
    batches: Iterable[PyTree] | None,
    target: TargetLike,
    verify: bool,
    options: VelaOptions,
) -> None:
    """What `export.report` does."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise QjaxError(f"cannot write {path}: the suffix of a report must be .html")
    if importlib.util.find_spec("matplotlib") is None:
        raise QjaxError("a report needs the package matplotlib: run `python -m pip install matplotlib`")
    from .accuracy import Accuracy, examine
    from .layout import Page

    planned: Net | None = None
    if isinstance(model, Net):
        # Data needs ranges, and freezing says so if there are none.
        params = model.params if params is None and batches is not None else params
        graph = frozen(model, params)
        planned = model if params is None else model.for_params(params)
    else:
        graph = as_graph(model, "report")
    chosen = choose_target(graph, target)
    # The budgets are held further down, against the estimates that the page shows.
    judged = planned if planned and params is None and not planned.calibrated else graph
    verdict = dataclasses.replace(qjax.check(judged, chosen.replace(board=Board())), target=chosen)
    accuracy: Accuracy | None = None
    if batches is not None and isinstance(model, Net) and params is not None:
        accuracy = examine(model, params, graph, batches)
    elif batches is not None:
        net = _as_net(graph, verdict.target)
        # Tracing drops shape arithmetic, which moves the nodes after it.
        kept = [i for i, node in enumerate(graph.nodes) if graph.folded.keys().isdisjoint(node.outputs)]
        accuracy = examine(net, net.params, net.freeze(net.params), batches).at(kept)
    notes = ["With data, this page also shows where accuracy goes."]
    if accuracy is not None:
        count, sampled = accuracy.evaluation.samples, accuracy.sampled
        part = "" if sampled == count else f", and the layers and trials on {sampled} of them"
        notes = [
            _EXPLANATION.format(count=count, sampled=part) + ("" if isinstance(model, Net) else _FROM_FILE)
        ]
    cost, other_costs = None, {}
    if verdict.target.accelerator:
        chosen, options = with_options(chosen, options)
        cost = estimate(graph, chosen, verify=verify, **options)
        verdict = with_estimate(dataclasses.replace(verdict, target=chosen), cost, planned, options, verify)
        advised = [
            tried for tried in (accuracy.tried if accuracy else ()) if tried.helps and tried.change.formats
        ]
        other_costs = {
            tried: estimate(tried.graph, verdict.target, verify=verify, **options) for tried in advised
        }
    notes.append(
        "Cycles and memory are Vela's estimates, not measurements, and leave out the CPU's time."
        if cost
        else f"Vela does not compile for {verdict.target.name}, so there are no estimates of cycles and memory."
    )
    title = Path(model).name if isinstance(model, str | os.PathLike) else "The model"
    decisions = planned.plan.formats.decisions if planned else ()
    page = Page(title, graph, verdict, cost, accuracy, other_costs, decisions, notes)
    write_atomically(path, page.html().encode())


def _as_net(graph: Graph, target: qjax.Target) -> Net:
    if not from_graph.is_quantized(graph):
        raise QjaxError("a float model has no quantization noise: quantize it first, or leave the data out")
    try:
        return qjax.trace(graph, target=target, rewrite=False)
    except QjaxError as error:
        raise QjaxError(
            f"noise is measured against a float twin, which cannot be made; leave the data out ({error})"
        ) from None
