"""Decides which rows a step computes and which it keeps, and emits it."""

import collections
import dataclasses
import math
from collections.abc import Collection, Iterable

from ..errors import QjaxError
from ..graph import Graph, Node, Tensor
from ..graph.builder import swapped
from .rows import Row, RowBuilder, rows_of, with_length
from .stage import Timeline
from .timelines import Clip


@dataclasses.dataclass(frozen=True)
class History:
    """Rows of one of the clip's tensors that a step leaves for the next.

    The step drops the oldest rows as it reads them, and not before it writes them, which saves a copy.
    """

    tensor: Tensor
    axis: int
    rows: range
    hop: int
    """The rows that are new in each call."""


class Step:
    """One call of the streaming model."""

    def __init__(self, clip: Clip, outputs: Collection[Tensor], frames: int) -> None:
        self.clip, self.outputs, self.frames = clip, outputs, frames
        self.computed: dict[Node, list[int]] = {}
        """For each node with a stage, the rows that it computes."""
        self.histories: dict[Tensor, History] = {}
        self._axes = {stage.node.output: stage.timeline.axis for stage in clip.stages.values()}
        self._axes |= {x: clip.timelines[x].axis for x in clip.inputs}
        self._wanted: dict[Tensor, set[int]] = collections.defaultdict(set)
        self._plan()
        self._require_whole_hops()

    def _plan(self) -> None:
        self._want_whole(self.outputs)
        for node in reversed(self.clip.nodes):
            stage = self.clip.stages.get(node)
            if stage is None:
                self._want_whole(node.inputs)
            elif rows := self._wanted[node.output]:
                # The NPU copies only 8- and 16-bit values.
                y = node.output
                if stage.is_worth_keeping and y.scale is not None and y.dtype.itemsize <= 2:
                    rows = self._without_kept(y, stage.timeline, rows)
                self.computed[node] = sorted(rows)
                for x, read in stage.reads(self.computed[node]):
                    self._wanted[x].update(read)
        for x in self.clip.inputs:
            timeline = self.clip.timelines[x]
            rows = range(min(self._wanted[x], default=timeline.end), timeline.end)
            if len(rows) > self.frames:
                self.histories[x] = History(x, timeline.axis, rows, self.frames)

    def _want_whole(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(self._axes.__contains__, tensors):
            self._wanted[tensor].update(range(tensor.shape[self._axes[tensor]]))

    def _without_kept(self, tensor: Tensor, timeline: Timeline, rows: set[int]) -> set[int]:
        """The rows that are left to compute, if a history has the others."""
        steady, hop = [row for row in rows if row in timeline.steady], math.ceil(timeline.rate * self.frames)
        if len(steady) <= hop:
            return rows
        kept = range(min(steady), max(steady) + 1)
        self.histories[tensor] = History(tensor, timeline.axis, kept, hop)
        return rows.difference(kept).union(kept[-hop:])

    def _require_whole_hops(self) -> None:
        """Rows that fall between those of the last call are of no use to this one."""
        stages = [self.clip.stages[node] for node in reversed(self.computed)]
        strides = {stage.node: stage.timeline.rate.denominator for stage in stages if stage.length > 1}
        for node, stride in strides.items():
            if self.frames % stride:
                least = math.lcm(*strides.values())
                raise QjaxError(
                    f"{node.place}: the strides up to here take {stride} frames for each new result, and a call "
                    f"has {self.frames}\n  fix: take {least} frames a call, or a multiple of that"
                )

    def emit(self) -> tuple[dict[Tensor, Tensor], list[Node], list[Tensor], list[tuple[Tensor, Tensor]]]:
        """The input for each of the clip's, the nodes, the outputs, and each history before and after."""
        b, inputs, state = RowBuilder(self.clip.names), {}, {}
        for x in self.clip.inputs:
            axis, length = self._axes[x], self.clip.timelines[x].end
            inputs[x] = dataclasses.replace(x, shape=with_length(x, axis, self.frames))
            b.layer = x.name
            b.hold(x, axis, range(length - self.frames, length), rows_of(inputs[x], axis))
            state |= self._remember(b, x)
        for node in self.clip.nodes:
            b.layer, b.source = node.name, node.source
            if rows := self.computed.get(node):
                b.hold(node.output, self._axes[node.output], rows, self.clip.stages[node].emit(b, rows))
                state |= self._remember(b, node.output)
            elif node not in self.clip.stages:
                b.nodes.append(swapped(node, {x: b.whole(x) for x in node.inputs if x in b.axes}))
        outputs = {y: self._output(b, y) for y in self.outputs}
        return inputs, b.nodes, [outputs[y] for y in self.outputs], [state[x] for x in self.histories]

    def _remember(self, b: RowBuilder, tensor: Tensor) -> dict[Tensor, tuple[Tensor, Tensor]]:
        if (history := self.histories.get(tensor)) is None:
            return {}
        axis, rows, hop = history.axis, history.rows, history.hop
        before = dataclasses.replace(tensor, name=b.name("history"), shape=with_length(tensor, axis, len(rows)))
        older = [Row(before, position) for position in range(hop, len(rows))]
        after = b.joined([*older, *b.places(tensor, rows[-hop:])], axis)
        b.hold(tensor, axis, rows, rows_of(after, axis))
        return {tensor: (before, after)}

    def _output(self, b: RowBuilder, y: Tensor) -> Tensor:
        if y not in b.axes:
            return y
        b.layer = y.name
        return b.add("RESHAPE", (b.whole(y), b.integers(y.shape)), [dataclasses.replace(y)]).output
