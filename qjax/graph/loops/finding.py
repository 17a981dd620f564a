"""Finds the steps of unrolled loops, from the wiring alone: the order of the nodes does not show them.

A loop is found as a table of nodes with a row for each step. The nodes of one column do the same work.
What is found here only decides how much is rolled; `schedule.py` checks every operand again.
"""

import collections
import heapq
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...core.operator import Family
from ..ir import Node, Tensor

FEWEST_STEPS = 4
FEWEST_NODES = 24
"""A smaller recurrence compiles as fast unrolled."""
_CONTEXT = 3
"""Two nodes are taken for the ends of successive steps if this many layers of nodes before them are alike."""

Column = tuple[Node, ...]


class _Link(NamedTuple):
    """Within a step, or from the step before: node `reader` has a result of node `writer` as an operand."""

    reader: int
    operand: int
    writer: int
    result: int


class Finder:
    """Hands out each node at most once.

    Args:
        operands: All that each node reads, in an order in which the nodes can run.
        marks: What else must be equal among the nodes of a column.
    """

    def __init__(
        self, operands: Mapping[Node, Sequence[Tensor | None]], marks: Mapping[Node, Hashable]
    ) -> None:
        self._operands, self._marks, self._nodes = operands, marks, list(operands)
        self.positions = {node: position for position, node in enumerate(operands)}
        self.producers: dict[Tensor | None, Node] = {t: node for node in operands for t in node.outputs}
        self.readers: dict[Tensor | None, list[Node]] = collections.defaultdict(list)
        for node, tensors in operands.items():
            for tensor in tensors:
                self.readers[tensor].append(node)
        self._kinds = _numbered({node: self._signature(node) for node in operands})
        self._taken: set[Node] = set()

    def recurrences(self) -> list[list[Column]]:
        """The loops in which each step reads the one before."""
        alike = collections.defaultdict(list)
        for node, context in self._contexts().items():
            alike[context].append(node)
        counts, loops = collections.Counter(self._kinds.values()), []
        # From the end, since the last step is whole where the first has lost what a state of zeros cancels.
        for nodes in sorted(alike.values(), key=lambda nodes: -self.positions[nodes[-1]]):
            while len(free := [node for node in nodes if node not in self._taken]) > 1:
                repeats = counts[self._kinds[free[-1]]] >= FEWEST_STEPS
                steps = self._steps_up_to(free[-1], free[-2]) if repeats else []
                if len(steps) < FEWEST_STEPS:
                    break
                self._taken.update(node for step in steps for node in step)
                loops.append(list(zip(*steps, strict=True)))
        loops = [self._with_feeders(columns) for columns in loops]
        return [columns for columns in loops if len(columns) * len(columns[0]) >= FEWEST_NODES]

    def making(self, tensors: Sequence[Tensor]) -> list[Column]:
        """A loop of independent steps that writes most of these tensors, or no columns if there is none."""
        alike = collections.defaultdict(list)
        for node in dict.fromkeys(map(self.producers.get, tensors)):
            if node is not None and node not in self._taken:
                alike[self._signature(node, any_start=True)].append(node)
        columns: list[Column] = [(), *map(tuple, alike.values())]
        column = max(columns, key=len)
        if len(column) < FEWEST_STEPS:
            return []
        self._taken.update(column)
        return self._with_feeders([column])

    def _signature(self, node: Node, any_start: bool = False) -> Hashable:
        """Equal for nodes that one piece of code can compute, given their scales and real-valued constants."""
        operator = node.operator
        if any(t.variable or (t.data is None and np.ndim(t.scale)) for t in node.tensors):
            return node
        is_box = operator.family is Family.SLICE and len(operator.parameters) == 1
        operands: list[Hashable] = []
        for position, tensor in enumerate(self._operands[node]):
            # Weights of their own make layers, and not steps: stacking them would copy them in each call.
            if tensor is None or (operator.weights is not None and position == operator.weights[0]):
                operands.append(tensor)
            elif any_start and is_box and position in operator.parameters:
                operands.append(_type(tensor))
            elif tensor.data is not None and (
                is_index(tensor) or position in operator.static or _is_wide(tensor)
            ):
                operands.append((_type(tensor), tensor.data.tobytes()))
            else:
                operands.append(_type(tensor))
        results = tuple(map(_type, node.outputs))
        return node.op, repr(node.attrs), tuple(operands), results, self._marks.get(node)

    def _contexts(self) -> Mapping[Node, int]:
        """Equal for nodes that are alike, and come after nodes and weights that are alike."""
        layers: dict[Node | None, int] = {}
        for node, tensors in self._operands.items():
            before = (layers[writer] for writer in map(self.producers.get, tensors) if writer in layers)
            layer = self._kinds[node] if node.operator.weights else next(before, None)
            if layer is not None:
                layers[node] = layer
        contexts = self._kinds
        for _ in range(_CONTEXT):
            written = {tensor: contexts[node] for tensor, node in self.producers.items()}
            contexts = _numbered(
                {n: (contexts[n], *map(written.get, self._operands[n])) for n in self._nodes}
            )
        return _numbered({node: (context, layers.get(node)) for node, context in contexts.items()})

    def _steps_up_to(self, last: Node, before: Node) -> list[list[Node]]:
        """The steps of the recurrence through `last`, if `before` does its work one step earlier."""
        earlier = self._paired(last, before)
        step = self._on_cycle(earlier, last)
        inner = list(self._links(step, step))
        carried = list(self._links(step, [earlier[node] for node in step]))
        steps, used = [], set[Node]()
        while step and len(set(step)) == len(step) and used.isdisjoint(step) and self._taken.isdisjoint(step):
            steps.append(step)
            used.update(step)
            step = self._step_before(step, inner, carried)
        return steps[::-1]

    def _paired(self, last: Node, before: Node) -> dict[Node, Node]:
        """For the nodes that lead to `last` within its step, their counterparts in the step before."""
        earlier, counterparts, paired = {last: before}, {before}, {}
        waiting = [-self.positions[last]]
        while waiting:
            node = self._nodes[-heapq.heappop(waiting)]
            if node in counterparts:
                continue
            paired[node] = earlier[node]
            for pair in zip(self._operands[node], self._operands[earlier[node]], strict=True):
                ours, theirs = map(self.producers.get, pair)
                if ours is None or theirs is None or ours is theirs or ours in earlier or ours in self._taken:
                    continue
                if self._kinds[ours] == self._kinds[theirs]:
                    earlier[ours] = theirs
                    counterparts.add(theirs)
                    heapq.heappush(waiting, -self.positions[ours])
        return paired

    def _on_cycle(self, earlier: Mapping[Node, Node], last: Node) -> list[Node]:
        """The nodes of a step that depend on an earlier step's `last`, in order."""
        found: set[Node] = set()
        waiting = [earlier[last]]
        while waiting:
            for reader in (node for tensor in waiting.pop().outputs for node in self.readers[tensor]):
                if reader in earlier and reader not in found:
                    found.add(reader)
                    waiting += [reader, earlier[reader]]
        return sorted(found, key=self.positions.__getitem__)

    def _links(self, readers: Sequence[Node], writers: Sequence[Node]) -> Iterator[_Link]:
        """From the last reader to the first."""
        written = {t: (i, j) for i, node in enumerate(writers) for j, t in enumerate(node.outputs)}
        for reader in reversed(range(len(readers))):
            for operand, tensor in enumerate(self._operands[readers[reader]]):
                if tensor in written:
                    yield _Link(reader, operand, *written[tensor])

    def _step_before(
        self, step: Sequence[Node], inner: Sequence[_Link], carried: Sequence[_Link]
    ) -> list[Node]:
        """The nodes that are wired among themselves and to `step` as the links say, or none."""
        found: dict[int, Node] = {}
        for readers, links in ((dict(enumerate(step)), carried), (found, inner)):
            for link in links:
                if link.reader not in readers:
                    return []
                tensor = self._operands[readers[link.reader]][link.operand]
                node = self.producers.get(tensor)
                if node is None or self._kinds[node] != self._kinds[step[link.writer]]:
                    return []
                if found.setdefault(link.writer, node).outputs[link.result] is not tensor:
                    return []
        return [found[index] for index in range(len(step))] if len(found) == len(step) else []

    def _with_feeders(self, columns: Sequence[Column]) -> list[Column]:
        """`columns`, and those before them whose results are read by the same step alone, in order."""
        step_of = {node: step for column in columns for step, node in enumerate(column)}
        found, waiting = list(columns), list(columns)
        while waiting:
            for tensors in zip(*map(self._operands.__getitem__, waiting.pop()), strict=True):
                column = tuple(self.producers[tensor] for tensor in tensors if tensor in self.producers)
                if len(column) < len(tensors) or not self._taken.isdisjoint(column):
                    continue
                roles = {(self._kinds[n], n.outputs.index(t)) for n, t in zip(column, tensors, strict=True)}
                readers = (
                    (i, r) for i, node in enumerate(column) for t in node.outputs for r in self.readers[t]
                )
                if len(roles) == 1 and all(step_of.get(reader) == step for step, reader in readers):
                    self._taken.update(column)
                    step_of.update((node, step) for step, node in enumerate(column))
                    found.append(column)
                    waiting.append(column)
        return sorted(found, key=lambda column: self.positions[column[-1]])


def is_index(tensor: Tensor) -> bool:
    """It holds no real numbers, but a shape, axes, indices or a mask."""
    return tensor.scale is None and tensor.dtype.kind != "f"


def _is_wide(constant: Tensor) -> bool:
    """JAX's arrays cannot hold its values, so it must stay compiled in."""
    return constant.dtype.itemsize == 8 and not np.array_equal(constant.data, constant.data.astype(np.int32))


def _type(tensor: Tensor) -> Hashable:
    scales = None if tensor.scale is None else getattr(tensor.scale, "shape", ())
    return tensor.shape, tensor.dtype, tensor.data is None, scales, tensor.axis


def _numbered(keys: Mapping[Node, Hashable]) -> dict[Node, int]:
    numbers: dict[Hashable, int] = {}
    return {node: numbers.setdefault(key, len(numbers)) for node, key in keys.items()}
