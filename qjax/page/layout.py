"""Puts the page together."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from qjax.export.ethos_u.cost import Estimate
from qjax.graph import Graph
from qjax.targets import Finding, Report

from . import advice, plots
from .markup import Html, joined, tag
from .noise import Noise

STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #212529; max-width: 1240px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: .3em } h2 { font-size: 1.15em; margin: 1.6em 0 .5em } a { color: #1864ab }
svg { width: 100% } svg text { font-family: system-ui, sans-serif !important }
.figures, .columns { display: flex; flex-wrap: wrap; gap: 0 3em } .columns > * { flex: 1 1 26em; min-width: 0 }
.figures b { display: block; font-size: 1.5em } .note, small { color: #5c666f } li { margin-bottom: .4em }
table { border-collapse: collapse; width: 100%; font-size: 12.5px; font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: white; vertical-align: bottom }
th, td { padding: 2px 6px; text-align: right; border-bottom: 1px solid #e9ecef } td { white-space: nowrap }
:is(th, td):is(:nth-child(2), :nth-child(3)) { text-align: left } td img { display: block }
tr { scroll-margin-top: 5em } tr:target { background: #fff3bf }
.name { display: inline-block; max-width: 18em; overflow: hidden; text-overflow: ellipsis; white-space: nowrap;
  vertical-align: bottom }
.npu { color: #2a7f8e } .cpu { color: #d9480f; font-weight: 600 }
"""


@dataclasses.dataclass(frozen=True)
class Page:
    title: str
    graph: Graph
    verdict: Report
    estimate: Estimate | None
    noise: Mapping[int, Noise]
    notes: Sequence[str]

    def html(self) -> str:
        cycles = [layer.cycles for layer in self.estimate.layers] if self.estimate else []
        body = [
            tag("h1", f"{self.title} on {self.verdict.target.name}"),
            self._figures(),
            tag("div", *self._advice(), class_="columns"),
            *self._findings("What misses the NPU", self.verdict.violations),
            *self._findings("Warnings", self.verdict.warnings),
            tag("h2", "Graph: ", tag("span", "NPU", class_="npu"), " and ", tag("span", "CPU", class_="cpu")),
            plots.graph_picture(self.graph, self.verdict.placement),
            tag("h2", "Layers"),
            plots.profile(cycles, self.noise, len(self.graph.nodes)) if cycles or self.noise else "",
            *(tag("p", note, class_="note") for note in self.notes),
            self._table(),
        ]
        head = joined(Html('<meta charset="utf-8">'), tag("title", self.title), tag("style", Html(STYLE)))
        return "<!DOCTYPE html>\n" + tag("html", tag("head", head), tag("body", *body), lang="en")

    def _figures(self) -> Html:
        placement = self.verdict.placement
        figures = [(f"{placement.count('npu')} of {len(placement)}", "operators on the NPU")]
        if cost := self.estimate:
            time = f"{1e3 * cost.seconds:.3g} ms at {cost.clock_hz / 1e6:g} MHz"
            figures += [
                (f"{cost.cycles:,}", f"cycles, estimated: {time}"),
                (f"{cost.sram / 1024:,.1f} KiB", "SRAM, estimated"),
                (f"{cost.file_size / 1024:,.1f} KiB", "compiled file"),
            ]
        nodes, outputs = self.graph.nodes, self.graph.outputs
        if ends := [noise.accumulated for i, noise in self.noise.items() if nodes[i].output in outputs]:
            figures.append((f"{_decibels(min(ends))} dB", "signal to noise at the output"))
        return tag("div", *(tag("div", tag("b", value), label) for value, label in figures), class_="figures")

    def _link(self, index: int) -> Html:
        node = self.graph.nodes[index]
        name = tag("a", f"{index} {node.name}", href=f"#layer-{index}", class_="name", title=node.name)
        return joined(name, " ", tag("small", f"{node.op} {Path(node.source or '').name}"))

    def _advice(self) -> list[Html]:
        lists = {
            "Costs the most accuracy": advice.for_accuracy(self.graph, self.noise),
            "Costs the most time": advice.for_time(self.graph, self.estimate) if self.estimate else [],
        }
        columns = []
        for heading, entries in lists.items():
            items = [
                tag("li", self._link(a.index), tag("div", tag("b", a.cost), ". ", a.remedy)) for a in entries
            ]
            if items:
                columns.append(tag("div", tag("h2", heading), tag("ol", *items)))
        return columns

    def _findings(self, heading: str, findings: Sequence[Finding]) -> list[Html]:
        """Layers with the same complaint share an item."""
        alike: dict[tuple[str, str], list[int]] = {}
        for finding in findings:
            indices = alike.setdefault((finding.message, finding.fix), [])
            indices += [] if finding.index is None else [finding.index, *finding.others]
        items = [
            tag(
                "li",
                self._link(indices[0]) if indices else "",
                *(joined(", ", tag("a", index, href=f"#layer-{index}")) for index in indices[1:]),
                tag("div", message),
                tag("div", tag("b", "Fix: "), fix) if fix else "",
            )
            for (message, fix), indices in alike.items()
        ]
        return [tag("h2", heading), tag("ul", *items)] if items else []

    def _table(self) -> Html:
        headings = ["", "layer", "operator", "output", "on"]
        headings += ["cycles", "SRAM bytes", "weight bytes"] if self.estimate else ["weight bytes"]
        headings += ["dB alone", "dB so far", "clipped", "values and range", ""] if self.noise else []
        pictures = plots.histograms(self.noise)
        rows = []
        for index, (node, device) in enumerate(zip(self.graph.nodes, self.verdict.placement, strict=True)):
            output = f"{node.output.dtype} {'x'.join(map(str, node.output.shape))}" if node.outputs else ""
            name = tag("span", node.name, class_="name", title=node.place)
            cells: list[object] = [index, name, node.op, output, tag("span", device.upper(), class_=device)]
            if self.estimate:
                cost = self.estimate.layers[index]
                cells += [f"{count:,}" if count else "" for count in (cost.cycles, cost.sram, cost.flash)]
            else:
                cells.append(f"{sum(t.data.nbytes for t in node.inputs if t and t.data is not None):,}")
            if noise := self.noise.get(index):
                cells += [_decibels(noise.alone), _decibels(noise.accumulated), f"{noise.clipped:.2%}"]
                cells += [pictures[index], tag("small", f"{noise.low:.3g} to {noise.high:.3g}")]
            rows.append(tag("tr", *(tag("td", cell) for cell in cells), id=f"layer-{index}"))
        return tag("table", tag("tr", *(tag("th", heading) for heading in headings)), *rows)


def _decibels(ratio: float) -> str:
    return "exact" if ratio == math.inf else f"{ratio:.1f}"
