"""From the nodes and ranges of a plan back to the patterns that a user gives to `trace`."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping

from qjax.errors import QjaxError
from qjax.graph import Node
from qjax.net.formats import Formats, Patterns, weights_of
from qjax.net.net import Net
from qjax.net.plan.plan import Plan, Range
from qjax.net.program import Program
from qjax.targets import Target, check_graph

from ..calibration.remedies.widening import widened


class Layers:
    """The layers of a traced model, by name."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self._nodes = {node.name: node for node in net.source.graph.nodes}
        self.names = frozenset(self._nodes)
        self._patterns = Patterns("", "", {name: name for name in self._nodes})
        self._enclosing = functools.cache(lambda name: self._patterns.chosen([name]))
        by_weights = collections.defaultdict(list)
        for node in net.source.graph.nodes:
            if slot := weights_of(node):
                by_weights[node.inputs[slot[0]]].append(node.name)
        self.sharing_weights: list[list[str]] = list(by_weights.values())
        """The layers that read each tensor of weights."""

    @functools.cached_property
    def widenable(self) -> frozenset[str]:
        """Those that the target computes exactly in int16."""
        plain = traced_again(self._net, Formats.parse("int8", None))
        places = {decision.place for decision in widened(plain, self._nodes.values())}
        return frozenset(name for name, node in self._nodes.items() if node.output.name in places)

    def name_of(self, node: Node) -> str | None:
        """The layer that a node of a plan comes from."""
        return node.name if node.name in self._nodes else self._enclosing(node.name)

    def around(self, plan: Plan, parts: Iterable[Range | Node]) -> frozenset[str]:
        """The layers that must be wider for these to be: those that write or read a range, and those of nodes."""
        graph, nodes = plan.graph, set[Node | None]()
        for part in parts:
            if isinstance(part, Node):
                nodes.add(part)
            else:
                nodes.update(n for t in part.tensors for n in (graph.producers.get(t), *graph.consumers[t]))
        return frozenset(filter(None, (self.name_of(node) for node in nodes if node is not None)))

    def int16_patterns(self, formats: Formats, wide: Collection[str]) -> dict[str, str]:
        """The patterns that add int16 for just these layers to `formats`."""
        if len(wide) == len(self.names):
            return {"*": "int16"}
        # A pattern also matches the paths below it, so such layers are spelled out as they were.
        asked = Patterns("", "", dict.fromkeys(wide, "int16"))
        reached = (name for name, node in self._nodes.items() if asked.matching(formats.paths(node)))
        return {
            name: "int16" if name in wide else formats.dtype_of(self._nodes[name]).name for name in reached
        }


def with_patterns(
    formats: Formats, weights: Mapping[str, str] | None = None, activations: Mapping[str, str] | None = None
) -> Formats:
    """`formats`, as if the user had added these entries to the two arguments of `trace`."""

    def added(patterns: Patterns, entries: Mapping[str, str] | None) -> Patterns:
        named = {**patterns.patterns, **(entries or {})}
        if (default := named.pop("*", None)) is None:
            return dataclasses.replace(patterns, patterns=named)
        return dataclasses.replace(patterns, default=default, patterns=named, names_default=True)

    return dataclasses.replace(
        formats, weights=added(formats.weights, weights), activations=added(formats.activations, activations)
    )


def traced_again(net: Net, formats: Formats, target: Target | None = None) -> Net:
    """The net that `trace` would give for these formats, and for a target that differs only in its budgets.

    `net.in_formats` will not do: it takes a default that the user named for the same as one that was left open.
    """
    found = net.in_formats(formats)
    asked = dataclasses.replace(found.plan.formats, activations=formats.activations)
    graph = found.plan.graph if target is None else found.plan.graph.replace(target=target)
    program = Program(
        found.source, dataclasses.replace(found.plan, graph=graph, formats=asked), found.averages
    )
    return Net(program, lambda other: traced_again(net, other, target), found.given_ranges)


def stays_on_npu(net: Net, formats: Formats) -> bool:
    """Whether the model can be planned in these formats, with no more misses than `net` has."""

    def misses(planned: Net) -> int:
        return len(check_graph(planned.skeleton, net.target.replace(sram=None, flash=None)).violations)

    try:
        other = net.in_formats(formats)
    except QjaxError:  # An operator has no form in that type.
        return False
    return misses(other) <= misses(net)
