"""The page's pictures. They show positions and operators, never a name from the model."""

import base64
import io
import math
import re
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from qjax.graph import Graph
from qjax.ops.registry import OPERATORS

from .markup import Html, tag
from .noise import Noise

COLOURS = {"npu": "#2a7f8e", "cpu": "#d9480f"}
GREY = "#8a949e"
PER_ROW = 20

_SHORT_NAMES = {
    "DEPTHWISE_CONV_2D": "dw",
    "FULLY_CONNECTED": "dense",
    "AVERAGE_POOL_2D": "avg",
    "TRANSPOSE_CONV": "tconv",
    "CONCATENATION": "cat",
    "DEQUANTIZE": "deq",
    "LOGISTIC": "sigm",
    "SOFTMAX": "smax",
    "RESHAPE": "shape",
    "TRANSPOSE": "perm",
    "BATCH_MATMUL": "matmul",
}


def _inline(figure: Figure) -> Html:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qjax"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue()
    scalable = re.sub(r'<svg ([^>]*?)width="[^"]*" height="[^"]*"', r"<svg \1", svg[svg.index("<svg") :])
    return Html(scalable.replace(' target="_blank"', ""))


def graph_picture(graph: Graph, placement: Sequence[str]) -> Html:
    """The operators in running order, on a path that turns at the end of each row."""
    rows = max(math.ceil(len(graph.nodes) / PER_ROW), 1)
    figure = Figure(figsize=(12, 0.5 * rows + 0.2))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.6, PER_ROW - 0.4), ylim=(rows - 0.4, -0.8))
    axes.set_axis_off()

    def place(index: int) -> tuple[int, int]:
        row, column = divmod(index, PER_ROW)
        return PER_ROW - 1 - column if row % 2 else column, row

    position = {node: index for index, node in enumerate(graph.nodes)}
    for node, index in position.items():
        producers = (graph.producers[tensor] for tensor in node.inputs if tensor in graph.producers)
        for source in dict.fromkeys(position[producer] for producer in producers):
            (x0, y0), (x1, y1) = place(source), place(index)
            bend = 0.0 if source == index - 1 else 0.9 / (x0 - x1) if y0 == y1 else 0.12
            edge = FancyArrowPatch((x0, y0), (x1, y1), arrowstyle="-", connectionstyle=f"arc3,rad={bend}")
            edge.set(color=GREY, linewidth=0.9)
            axes.add_patch(edge)
        short_name = _SHORT_NAMES.get(node.op, node.op.split("_")[0][:5].lower())
        label = f"{index} {short_name if node.op in OPERATORS else 'other'}"
        box = {"boxstyle": "round,pad=0.25", "facecolor": COLOURS[placement[index]], "linewidth": 0}
        text = axes.text(*place(index), label, color="white", fontsize=6.5, ha="center", va="center")
        text.set(bbox=box, url=f"#layer-{index}")
    return _inline(figure)


def profile(cycles: Sequence[int], noise: Mapping[int, Noise], count: int) -> Html:
    """Cycles and signal-to-noise over the layers, as far as they are known."""
    panels = bool(cycles) + bool(noise)
    figure = Figure(figsize=(12, 0.4 + 1.5 * panels), layout="constrained")
    column = list(figure.subplots(panels, sharex=True, squeeze=False)[:, 0])
    if cycles:
        column[0].bar(range(count), np.array(cycles) / 1000, color=COLOURS["npu"])
        column[0].set_ylabel("1,000 cycles")
    if noise:
        alone, accumulated = np.array([(n.alone, n.accumulated) for n in noise.values()]).T
        column[-1].plot(list(noise), alone, "o", color=GREY, markersize=3, label="the layer alone")
        column[-1].plot(list(noise), accumulated, color="#5f3dc4", label="accumulated")
        column[-1].set_ylabel("signal to noise, dB")
        column[-1].legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.92))
    for axes in column:
        axes.spines[["top", "right"]].set_visible(False)
    column[-1].set(xlabel="layer", xlim=(-1, count))
    column[-1].locator_params(axis="x", integer=True)
    return _inline(figure)


def histograms(noise: Mapping[int, Noise]) -> dict[int, Html]:
    """Each layer's values on a logarithmic axis, over a band that is its range."""
    figure = Figure(figsize=(1.6, 0.3), dpi=200)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    pictures = {}
    for index, layer in noise.items():
        heights = np.log1p(layer.counts)
        band = axes.axvspan(layer.low, layer.high, color="#dbeef1", linewidth=0)
        bars = axes.stairs(heights, layer.edges, fill=True, color="#495057")
        axes.set(xlim=layer.edges[[0, -1]], ylim=(0, max(heights.max(), 1)))
        png = io.BytesIO()
        figure.savefig(png, format="png", metadata={"Software": None})
        band.remove()
        bars.remove()
        source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        pictures[index] = tag("img", src=source, width=160, height=30, alt=f"histogram of layer {index}")
    return pictures
