"""Decides which rows a step computes and which it keeps, and emits it."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable

from ..core.operator import Family
from ..errors import QjaxError
from ..graph import Graph, Node, Tensor
from ..graph.builder import swapped
from .rows import Row, RowBuilder, is_narrow, rows_of, with_length
from .stage import Stage
from .timelines import Clip
from .windows import Sliding


@dataclasses.dataclass(frozen=True)
class History:
    """Rows of one of the clip's tensors that a step leaves for the next.

    The next step drops the oldest as it reads them. Dropping them before they are written would take another copy.
    """

    rows: range
    carried: range
    """Those of `rows` that come from the last call, in which they lay `hop` rows further on."""
    hop: int


class Step:
    """One call of the streaming model, which takes `frames` new frames."""

    def __init__(self, clip: Clip, frames: int) -> None:
        self.clip, self.graph, self.frames = clip, clip.graph, frames
        self.histories: dict[Tensor, History] = {}
        self._computed: dict[Node, list[int]] = {}
        """For each node with a stage, the rows that it computes."""
        self._wanted: dict[Tensor, set[int]] = collections.defaultdict(set)
        self._plan()
        for node, rows in reversed(self._computed.items()):
            if isinstance(stage := clip.stages[node], Sliding):
                stage.require_causal(rows[-1])
        self._require_whole_hops()

    def _plan(self) -> None:
        self._want_whole(self.graph.outputs)
        for node in reversed(self.graph.nodes):
            stage = self.clip.stages.get(node)
            if stage is None:
                self._want_whole(node.inputs)
            elif rows := self._wanted[node.output]:
                if history := self._history(stage, rows):
                    self.histories[node.output] = history
                    rows = rows.union(history.rows).difference(history.carried)
                self._computed[node] = sorted(rows)
                for x, read in stage.reads(self._computed[node]):
                    self._wanted[x].update(read)
        for x in self.clip.inputs:
            length = x.shape[self.clip.axes[x]]
            kept = range(min(self._wanted[x], default=length), length)
            if len(kept) > self.frames:
                self.histories[x] = History(kept, kept[: -self.frames], self.frames)

    def _want_whole(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(self.clip.axes.__contains__, tensors):
            self._wanted[tensor].update(range(tensor.shape[self.clip.axes[tensor]]))

    def _history(self, stage: Stage, rows: set[int]) -> History | None:
        """What to keep of a result of which `rows` are wanted, if that leaves fewer to compute."""
        node, hop = stage.node, int(stage.timeline.rate * self.frames)
        if stage.length == 1 or self.frames % self.clip.strides[node.output] or not is_narrow(node.output):
            return None
        # Reshaping a history would copy it, so it is kept in the shape in which it is read.
        is_last_shape = node.operator.family is Family.RESHAPE and self._has_one_use(node.inputs[0])
        steady = _worth_keeping(sorted(rows), stage.timeline.steady)
        if len(steady) <= hop or not (stage.is_worth_keeping or is_last_shape):
            return None
        kept = range(steady[0], steady[-1] + 1)
        return History(range(stage.length) if len(rows) == stage.length else kept, kept[:-hop], hop)

    def _has_one_use(self, x: Tensor) -> bool:
        """No other node reads its rows, nor those that they are copies of."""
        if len(self.graph.consumers[x]) > 1 or x in self.graph.outputs:
            return False
        stage = self.clip.stages.get(self.graph.producers[x]) if x in self.graph.producers else None
        return (
            stage is None
            or stage.is_worth_keeping
            or all(self._has_one_use(source) for source in stage.node.inputs if source in self.clip.axes)
        )

    def _require_whole_hops(self) -> None:
        """A layer whose rows fall between those of the last call could keep none of them."""
        strides = {node: self.clip.strides.get(node.output, 1) for node in reversed(self._computed)}
        uneven = [node for node, stride in strides.items() if self.frames % stride]
        if any(node.operator.sums_products or node.operator.family is Family.POOL for node in uneven):
            raise QjaxError(
                f"{uneven[0].place}: with the strides up to here, a new result takes {strides[uneven[0]]} frames, "
                f"and a call has {self.frames}\n"
                f"  fix: take {math.lcm(*strides.values())} frames a call, or a multiple of that"
            )

    def emit(self) -> Graph:
        """Its last inputs are the `histories`, and its last outputs are their next values."""
        for_vela = self.graph.target is not None and self.graph.target.accelerator is not None
        b = RowBuilder(self.clip.names, self.clip.axes, for_vela)
        inputs: dict[Tensor, Tensor] = {}
        state: dict[Tensor, tuple[Tensor, Tensor]] = {}
        for x in self.clip.inputs:
            axis, b.layer = b.axes[x], x.name
            inputs[x] = dataclasses.replace(x, shape=with_length(x, axis, self.frames))
            b.hold(x, range(x.shape[axis])[-self.frames :], rows_of(inputs[x], axis))
            state |= self._remember(b, x)
        for node in self.graph.nodes:
            b.layer, b.source = node.name, node.source
            if rows := self._computed.get(node):
                b.hold(node.output, rows, self.clip.stages[node].emit(b, rows))
                state |= self._remember(b, node.output)
            elif node not in self.clip.stages:
                b.nodes.append(swapped(node, {x: b.whole(x) for x in node.inputs if x in b.axes}))
        renamed = self._name_outputs(b)
        step = self.graph.replace(
            inputs=[*(inputs.get(x, x) for x in self.graph.inputs), *(state[x][0] for x in self.histories)],
            outputs=[*self.graph.outputs, *(state[x][1] for x in self.histories)],
            nodes=b.nodes,
        )
        return step.with_tensors(renamed).without_unused()

    def _remember(self, b: RowBuilder, tensor: Tensor) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """The tensor's history before and after this call, if it has one."""
        if (history := self.histories.get(tensor)) is None:
            return {}
        axis, rows = b.axes[tensor], history.rows
        shape = with_length(tensor, axis, len(rows))
        before = dataclasses.replace(tensor, name=b.name("history"), shape=shape)
        places = (Row(before, row + history.hop - rows.start) for row in history.carried)
        b.hold(tensor, history.carried, places)
        after = b.take(tensor, rows)
        b.hold(tensor, rows, rows_of(after, axis))
        return {tensor: (before, after)}

    def _name_outputs(self, b: RowBuilder) -> dict[Tensor, Tensor]:
        """Which results of the step become the clip's outputs."""
        renamed = {}
        for y in dict.fromkeys(filter(b.axes.__contains__, self.graph.outputs)):
            b.layer = y.name
            result = b.whole(y)
            if result in renamed or result in self.graph.outputs or b.writer(result) is None:
                result = b.op("RESHAPE", (result, b.integers(y.shape)), y.shape)
            renamed[result] = y
        return renamed


def _worth_keeping(rows: list[int], steady: range) -> list[int]:
    """A few rows beside the padded edge cost less to compute again than to carry through the whole clip."""
    gaps = [newer for older, newer in itertools.pairwise(rows) if newer > 3 * (older + 1)]
    first = gaps[-1] if gaps and rows[0] < steady.start else 0
    return [row for row in rows if row >= first and row in steady]
