"""Puts the page together."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from qjax.export.ethos_u.cost import Estimate
from qjax.graph import Graph
from qjax.net.formats import Decision
from qjax.targets import Finding, Report
from qjax.targets.advice import Advice, grouped
from qjax.training import LayerError
from qjax.training.analysis.scores import decibels

from . import plots
from .accuracy import Accuracy
from .markup import Html, joined, tag
from .noise import Noise
from .timing import SHOWN, slowest_layers
from .trials import Tried

STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #212529; max-width: 1240px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: .3em } h2 { font-size: 1.15em; margin: 1.6em 0 .5em } a { color: #1864ab }
svg { width: 100% } svg text { font-family: system-ui, sans-serif !important }
.figures, .columns { display: flex; flex-wrap: wrap; gap: .6em 2em } .columns > * { flex: 1 1 26em; min-width: 0 }
.figures b { display: block; font-size: 1.5em } .note, small { color: #5c666f } li { margin-bottom: .4em }
table { border-collapse: collapse; width: 100%; font-size: 12.5px; font-variant-numeric: tabular-nums }
th { position: sticky; top: 0; background: white; vertical-align: bottom }
th, td { padding: 2px 6px; text-align: right; border-bottom: 1px solid #e9ecef } td { white-space: nowrap }
:is(th, td):is(:nth-child(2), :nth-child(3)) { text-align: left } td img { display: block; width: 120px }
tr { scroll-margin-top: 5em } tr:target { background: #fff3bf }
.name { display: inline-block; max-width: 15em; overflow: hidden; text-overflow: ellipsis; white-space: nowrap;
  vertical-align: bottom }
code { background: #f1f3f5; padding: 1px 4px; overflow-wrap: anywhere } summary { cursor: pointer }
.npu { color: #2a7f8e } .cpu { color: #d9480f; font-weight: 600 }
"""


@dataclasses.dataclass(frozen=True)
class Page:
    title: str
    graph: Graph
    verdict: Report
    estimate: Estimate | None
    accuracy: Accuracy | None
    other_estimates: Mapping[Tried, Estimate]
    decisions: Sequence[Decision]
    notes: Sequence[str]

    @property
    def noise(self) -> Mapping[int, Noise]:
        return self.accuracy.noise if self.accuracy else {}

    def html(self) -> str:
        cycles = [layer.cycles for layer in self.estimate.layers] if self.estimate else []
        body = [
            tag("h1", f"{self.title} on {self.verdict.target.name}"),
            self._figures(),
            *self._budgets(),
            tag("div", *self._causes(), *self._slowest(), class_="columns"),
            *self._trials(),
            *self._decisions(),
            *self._findings(
                "What misses the NPU", [v for v in self.verdict.violations if v.index is not None]
            ),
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
        if self.accuracy:
            found = self.accuracy.evaluation
            doubt = "" if found.varied else ", on outputs that do not vary"
            figures.append((_in_db(found.db), f"signal to noise{doubt}"))
            figures.append((_in_db(found.worst_db), f"worst channel ({self._worst_channel()})"))
        return tag("div", *(tag("div", tag("b", value), label) for value, label in figures), class_="figures")

    def _budgets(self) -> list[Html]:
        """The findings about the whole model, and the advice that is their fix."""
        missed, advice = [v for v in self.verdict.violations if v.index is None], self.verdict.advice
        plain = [dataclasses.replace(finding, fix="") for finding in missed]
        parts = self._findings("What does not fit", plain if advice else missed)
        for heading, listed in grouped(advice).items():
            parts += [tag("h2", heading[0].upper() + heading[1:]), tag("ul", *map(_saving, listed))]
        return parts

    def _link(self, index: int) -> Html:
        node = self.graph.nodes[index]
        name = tag("a", f"{index} {node.name}", href=f"#layer-{index}", class_="name", title=node.name)
        return joined(name, " ", tag("small", f"{node.op} {Path(node.source or '').name}"))

    def _worst_channel(self) -> str:
        assert self.accuracy is not None
        found = self.accuracy.evaluation
        output = f" of output {found.worst_output}" if len(found.channel_db) > 1 else ""
        return f"{found.worst_channel}{output}"

    def _layer(self, layer: LayerError) -> Html:
        assert self.accuracy is not None
        for index, other in self.accuracy.caused.items():
            if (other.name, other.op) == (layer.name, layer.op):
                return self._link(index)
        return joined(tag("span", layer.name, class_="name", title=layer.name), " ", tag("small", layer.op))

    def _causes(self) -> list[Html]:
        if self.accuracy is None or not (total := sum(layer.error for layer in self.accuracy.causes)):
            return []
        items = []
        for layer in (layer for layer in self.accuracy.causes[:SHOWN] if layer.error):
            share = tag("b", f"{layer.error / total:.0%} of the error at the outputs")
            text = [share, ". ", _by_itself(layer)]
            for tried in self.accuracy.tried:
                if tried.helps and layer.name in tried.change.layers:
                    text.append(
                        f" With {tried.change.action}, as below, the net has {_in_db(tried.after.db)}."
                    )
                    break
            items.append(tag("li", self._layer(layer), tag("div", *text)))
        parts = [tag("h2", "Costs the most accuracy"), tag("ol", *items)]
        if cause := self.accuracy.channel_cause:
            parts.append(tag("p", "In the worst channel: ", self._layer(cause), ". ", _by_itself(cause)))
        return [tag("div", *parts)]

    def _slowest(self) -> list[Html]:
        items = [
            tag("li", self._link(slow.index), tag("div", tag("b", slow.cost), ". ", slow.reason))
            for slow in (slowest_layers(self.graph, self.estimate) if self.estimate else [])
        ]
        return [tag("div", tag("h2", "Costs the most time"), tag("ol", *items))] if items else []

    def _trials(self) -> list[Html]:
        if self.accuracy is None or not self.accuracy.tried:
            return []
        items = [self._advice(tried) for tried in self.accuracy.tried if tried.helps]
        if not items:
            count = len(self.accuracy.tried)
            return [tag("p", f"{count} change(s) of calibration or formats were tried, and none helps.")]
        return [tag("h2", "What helps, as tried on this data"), tag("ul", *items)]

    def _advice(self, tried: Tried) -> Html:
        before, after = tried.before, tried.after
        gain = f", from {_decibels(before.db)}; the worst channel has {_in_db(after.worst_db)}."
        if self.estimate and (cost := self.other_estimates.get(tried)):
            cycles, size = (
                cost.cycles / max(self.estimate.cycles, 1),
                cost.file_size / self.estimate.file_size,
            )
            gain += f" Cycles change by {cycles - 1:+.0%}, and the file by {size - 1:+.0%}."
        change = joined(f"With {tried.change.action}: ", tag("code", tried.change.code))
        return tag("li", change, tag("div", tag("b", _in_db(after.db)), gain))

    def _decisions(self) -> list[Html]:
        places: dict[str, list[str]] = {}
        for one in self.decisions:
            # A value is a format or the name of a form; or else numbers, which mean nothing to a reader.
            label = f"{one.kind}: {one.value}" if one.value.isidentifier() else one.kind
            places.setdefault(label, []).append(one.place)
        items = [
            tag("details", tag("summary", tag("b", label), f", in {len(names)} place(s)"), ", ".join(names))
            for label, names in places.items()
        ]
        return [tag("h2", "What calibration decided"), *items] if items else []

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
        if self.noise:
            headings += ["output dB: weights", "output dB: result", "dB alone", "dB so far"]
            headings += ["clipped", "values and range", ""]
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
            if self.accuracy and (noise := self.noise.get(index)):
                caused = self.accuracy.caused[index]
                cells += [_decibels(decibels(e)) if e else "" for e in (caused.weights, caused.activations)]
                cells += [_decibels(noise.alone), _decibels(noise.accumulated), f"{noise.clipped:.2%}"]
                cells += [pictures[index], tag("small", f"{noise.low:.3g} to {noise.high:.3g}")]
            rows.append(tag("tr", *(tag("td", cell) for cell in cells), id=f"layer-{index}"))
        return tag("table", tag("tr", *(tag("th", heading) for heading in headings)), *rows)


def _saving(advice: Advice) -> Html:
    ways = (
        tag("div", *(tag("code", part) if i % 2 else part for i, part in enumerate(change.how.split("`"))))
        for change in advice.changes
    )
    return tag("li", tag("b", advice.what), ": ", advice.effect, *ways)


def _decibels(ratio: float) -> str:
    return "exact" if ratio == math.inf else f"{ratio:.1f}"


def _in_db(ratio: float) -> str:
    return "no error" if ratio == math.inf else f"{ratio:.1f} dB"


def _by_itself(layer: LayerError) -> str:
    if layer.weights > layer.activations:
        return f"Rounding its weights alone leaves {_in_db(decibels(layer.weights))}."
    return f"Rounding and clipping its values alone leaves {_in_db(decibels(layer.activations))}."
