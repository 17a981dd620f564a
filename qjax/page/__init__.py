"""One self-contained page on where a model runs, and where its time and accuracy go."""

import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import qjax
from qjax.errors import QjaxError
from qjax.export.arguments import TargetLike, as_graph
from qjax.export.atomic import write_atomically
from qjax.export.ethos_u.cost import estimate
from qjax.graph import Graph
from qjax.net import Net
from qjax.net.plan import from_graph

_EXPLANATION = (
    "Measured on {count} samples. 'Alone' compares a layer with the same layer in float on the same quantized "
    "inputs; 'so far' compares with the float model. Histograms have a logarithmic height, and the band is the range."
)
_FROM_FILE = " A file has no float weights, so the float model here has the rounded ones."


def report(
    model: Any,
    path: str | os.PathLike[str],
    *,
    params: Any = None,
    batches: Iterable[Any] | None = None,
    target: TargetLike = None,
    **options: Any,
) -> None:
    """Write an HTML page: the partition, violations and their fixes, Vela's estimates, and noise per layer.

    ```python
    export.report(net, "report.html", params=params, batches=[x])
    ```

    `model` is a net, a graph or a file's path. `batches` are float, as for `calibrate`, and add the figures
    on accuracy. `options` are those of `compile`.
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise QjaxError(f"cannot write {path}: the suffix of a report must be .html")
    if importlib.util.find_spec("matplotlib") is None:
        raise QjaxError("a report needs the package matplotlib: run `python -m pip install matplotlib`")
    from .layout import Page
    from .noise import Noise, measure

    net = model if isinstance(model, Net) else None
    if net and (params is not None or net.calibrated or batches is not None):
        params = net.params if params is None else params
        model = net.freeze(params)
    graph = net.skeleton if net and model is net else as_graph(model, "report")
    verdict = qjax.check(net if net and model is net else graph, target)
    notes = []
    noise: dict[int, Noise] = {}
    if batches is None:
        notes.append("With data, this page also shows where accuracy goes.")
    elif net:
        noise, count = measure(net, params, graph, batches)
        notes.append(_EXPLANATION.format(count=count))
    else:
        net = _as_net(graph, verdict.target)
        found, count = measure(net, net.params, net.freeze(net.params), batches)
        # Tracing drops shape arithmetic, which moves the nodes after it.
        kept = [
            index for index, node in enumerate(graph.nodes) if graph.folded.keys().isdisjoint(node.outputs)
        ]
        noise = {kept[index]: layer for index, layer in found.items()}
        notes.append(_EXPLANATION.format(count=count) + _FROM_FILE)
    cost = estimate(graph, verdict.target, **options) if verdict.target.accelerator else None
    notes.append(
        "Cycles and memory are Vela's estimates, not measurements, and leave out the CPU's time."
        if cost
        else f"Vela does not compile for {verdict.target.name}, so there are no estimates of cycles and memory."
    )
    title = Path(model).name if isinstance(model, str | os.PathLike) else "The model"
    write_atomically(path, Page(title, graph, verdict, cost, noise, notes).html().encode())


def _as_net(graph: Graph, target: qjax.Target) -> Net:
    if not from_graph.is_quantized(graph):
        raise QjaxError("a float model has no quantization noise: quantize it first, or leave the data out")
    try:
        return qjax.trace(graph, target=target)
    except QjaxError as error:
        raise QjaxError(
            f"noise is measured against a float twin, which cannot be made; leave the data out ({error})"
        ) from None
