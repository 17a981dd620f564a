"""An order in which to run a graph's nodes, with the steps of each loop as one item.

A loop runs the nodes of its last step, once for each step. A tensor of that step stands for a column: the
tensors that take its place in all steps. A column's values are held as a stack, with a leading axis of steps.
"""

import dataclasses
import functools
import graphlib
import heapq
import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import numpy as np

from ...core.operator import Family
from ..ir import Node, Tensor
from .finding import FEWEST_NODES, Column, Finder, is_index

Tensors = tuple[Tensor, ...]
Operands = Mapping[Node, Sequence[Tensor | None]]


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """Nodes that run one after another."""

    nodes: Sequence[Node]
    reads: Tensors
    """What they need from outside."""
    results: Tensors
    """What is needed outside of what they write."""


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """The tensors named here are those of the last step."""

    steps: Sequence[Sequence[Node]]
    body: Block
    stacks: Mapping[Tensor, Tensor]
    """The stack of each tensor that differs from step to step. All steps share the others."""
    carried: Mapping[Tensor, Tensor]
    """For a tensor that a step reads from the step before: the one that takes its place in the next."""
    stacked_results: Tensors
    """The results that are needed of more steps than the last."""


STEP = Tensor("step", (), np.int32)
"""Within a loop, its value is the number of the step."""


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    items: Sequence[Block | Loop]
    wanted: Tensors
    columns: Mapping[Tensor, Tensors] = dataclasses.field(default_factory=dict)
    """The tensors in each stack."""
    merged: Mapping[Tensor, tuple[Node, Tensors]] = dataclasses.field(default_factory=dict)
    """Operands that stand for several of a concatenation's, so that it needs none for each step."""

    @functools.cached_property
    def loops(self) -> list[Loop]:
        return [item for item in self.items if isinstance(item, Loop)]

    @functools.cached_property
    def wanted_in_groups(self) -> list[Tensors]:
        """The wanted tensors, with those of each column together."""
        wanted = dict.fromkeys(self.wanted)
        columns = (
            self.columns[loop.stacks[tensor]] for loop in self.loops for tensor in loop.stacked_results
        )
        groups = [group for column in columns if (group := tuple(t for t in column if t in wanted))]
        grouped = {tensor for group in groups for tensor in group}
        return groups + [(tensor,) for tensor in wanted if tensor not in grouped]

    @functools.cached_property
    def alone(self) -> set[Tensor]:
        """The tensors that are used by themselves, and not only as part of a stack."""
        tensors = set(self.wanted)
        for item in self.items:
            if isinstance(item, Block):
                tensors.update(item.reads, *(node.outputs for node in item.nodes))
            else:
                tensors.update(tensor for tensor in item.body.reads if tensor not in item.stacks)
        return tensors


def unrolled(
    nodes: Sequence[Node], wanted: Iterable[Tensor], also_read: Mapping[Node, Sequence[Tensor]] | None = None
) -> Schedule:
    """The schedule that runs the nodes as they stand. The arguments are those of `rolled`."""
    wanted = tuple(wanted)
    return Schedule([_block(nodes, _operands(nodes, also_read or {}), set(wanted))], wanted)


def rolled(
    nodes: Sequence[Node],
    wanted: Iterable[Tensor],
    marks: Mapping[Node, Hashable] | None = None,
    also_read: Mapping[Node, Sequence[Tensor]] | None = None,
) -> Schedule:
    """The schedule with a loop wherever steps repeat. Without a recurrence it is `unrolled`.

    Args:
        nodes: In an order in which they can run. None may change a tensor in place.
        wanted: The tensors whose values are needed afterwards.
        marks: Anything beyond the graph that decides what a node computes. Steps must agree in it.
        also_read: For a node that the caller runs in a way of its own, what that reads besides the inputs.
    """
    wanted, also_read = tuple(wanted), also_read or {}
    if len(nodes) >= FEWEST_NODES:
        operands = _operands(nodes, also_read)
        finder = Finder(operands, marks or {})
        if recurrences := finder.recurrences():
            return _Scheduler(finder, operands, wanted, also_read).schedule(recurrences)
    return unrolled(nodes, wanted, also_read)


def _operands(nodes: Sequence[Node], also_read: Mapping[Node, Sequence[Tensor]]) -> Operands:
    return {node: (*node.inputs, *also_read.get(node, ())) for node in nodes}


def _block(nodes: Sequence[Node], operands: Operands, needed: Collection[Tensor]) -> Block:
    written = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
    read = dict.fromkeys(tensor for node in nodes for tensor in operands[node] if tensor is not None)
    return Block(nodes, tuple(t for t in read if t not in written), tuple(t for t in written if t in needed))


@dataclasses.dataclass(frozen=True, eq=False)
class _Wiring:
    """Where the operands of a loop's steps come from."""

    steps: Sequence[Sequence[Node]]
    columns: Mapping[Tensor, Tensors]
    """For each tensor of the last step that differs from step to step."""
    carried: Mapping[Tensor, Tensor]
    fed: Sequence[Tensors]
    """The columns that are computed outside."""
    reads: Sequence[Tensor]
    """All that must be there before the first step."""

    @classmethod
    def of(cls, table: Sequence[Column], operands: Operands) -> "_Wiring | None":
        """None if a tensor of the last step would have to stand for two columns."""
        written = [c for nodes in table for c in zip(*(node.outputs for node in nodes), strict=True)]
        columns, by_start = {c[-1]: c for c in written}, {c[:-1]: c[-1] for c in written}
        carried, fed, reads = {}, [], []
        for column in (c for nodes in table for c in zip(*map(operands.__getitem__, nodes), strict=True)):
            last = column[-1]
            if last is None or columns.get(last) == column:
                continue
            if last in columns:
                return None
            columns[last] = column
            if column[1:] in by_start:
                carried[last] = by_start[column[1:]]
                reads.append(column[0])
            else:
                reads += column
                fed += [column] if last.data is None and not _is_shared(column) else []
        varying = {last: column for last, column in columns.items() if not _is_shared(column)}
        return cls(list(zip(*table, strict=True)), varying, carried, fed, reads)


def _is_shared(column: Tensors) -> bool:
    last = column[-1]
    if last.data is not None and is_index(last):
        return all(np.array_equal(tensor.data, last.data) for tensor in column)
    return all(tensor is last for tensor in column)


class _Scheduler:
    """Adds the loops that feed the recurrences and that gather their results, and puts all in order."""

    def __init__(
        self, finder: Finder, operands: Operands, wanted: Tensors, special: Collection[Node]
    ) -> None:
        self._finder, self._operands, self._wanted = finder, dict(operands), wanted
        self._plain = {node for node in operands if _only_concatenates(node) and node not in special}
        self._columns: dict[Tensor, Tensors] = {}
        self._merged: dict[Tensor, tuple[Node, Tensors]] = {}

    def schedule(self, recurrences: Sequence[Sequence[Column]]) -> Schedule:
        loops = self._with_others(recurrences)
        while True:
            try:
                order = self._in_order(loops)
                break
            except graphlib.CycleError as error:
                # Its steps are linked through nodes outside it, or over more than one step.
                loops.remove(next(item for item in error.args[1] if isinstance(item, _Wiring)))
        order = self._with_merged_operands(order)
        needed = {*self._wanted, *(t for _, tensors in self._merged.values() for t in tensors)}
        groups: list[list[Node] | _Wiring] = []
        for item in order:
            if isinstance(item, Node) and groups and isinstance(groups[-1], list):
                groups[-1].append(item)
            else:
                groups.append([item] if isinstance(item, Node) else item)
        for group in groups:
            needed.update(
                group.reads if isinstance(group, _Wiring) else _block(group, self._operands, ()).reads
            )
        blocks_and_loops = [
            self._loop(group, needed) if isinstance(group, _Wiring) else _block(group, self._operands, needed)
            for group in groups
        ]
        return Schedule(blocks_and_loops, self._wanted, self._columns, self._merged)

    def _with_others(self, recurrences: Sequence[Sequence[Column]]) -> list[_Wiring]:
        loops = [loop for table in recurrences if (loop := _Wiring.of(table, self._operands))]
        joins = [node for node in self._operands if node.operator.family is Family.JOIN]
        outermost = [node for node in joins if not self._is_nested(node.output)]
        waiting = [*(self._parts(node, ()) for node in outermost), *(c for loop in loops for c in loop.fed)]
        while waiting:
            table = self._finder.making(waiting.pop())
            if table and (loop := _Wiring.of(table, self._operands)):
                loops.append(loop)
                waiting += loop.fed
        return loops

    def _is_nested(self, tensor: Tensor) -> bool:
        """A concatenation writes it for another along the same axis, as where a target limits the operands."""
        inner, readers = self._finder.producers.get(tensor), self._finder.readers[tensor]
        if inner is None or len(readers) != 1 or not self._plain.issuperset([inner, *readers]):
            return False
        return inner.attrs == readers[0].attrs

    def _parts(self, join: Node, kept: Collection[Tensor]) -> Tensors:
        """The operands, with those of nested concatenations in their places, unless their results are `kept`."""
        parts, waiting = [], list(reversed(join.inputs))
        while waiting:
            tensor = waiting.pop()
            if tensor not in kept and self._is_nested(tensor):
                waiting += reversed(self._finder.producers[tensor].inputs)
            else:
                parts.append(tensor)
        return tuple(parts)

    def _in_order(self, loops: Sequence[_Wiring]) -> list[Node | _Wiring]:
        """As near to the graph's own order as the loops allow."""
        loop_of = {node: loop for loop in loops for step in loop.steps for node in step}
        items: list[Node | _Wiring] = list(dict.fromkeys(loop_of.get(node, node) for node in self._operands))
        ranks = {item: rank for rank, item in enumerate(items)}
        sorter = graphlib.TopologicalSorter[Node | _Wiring]()
        for item in items:
            reads = item.reads if isinstance(item, _Wiring) else self._operands[item]
            writers = filter(None, map(self._finder.producers.get, reads))
            sorter.add(item, *{loop_of.get(node, node): None for node in writers})
        sorter.prepare()
        order: list[Node | _Wiring] = []
        ready: list[int] = []
        while sorter.is_active():
            for item in sorter.get_ready():
                heapq.heappush(ready, ranks[item])
            order.append(items[heapq.heappop(ready)])
            sorter.done(order[-1])
        return order

    def _with_merged_operands(self, order: Sequence[Node | _Wiring]) -> list[Node | _Wiring]:
        """Each concatenation gets one operand for each run of operands that one column holds."""
        loops = [item for item in order if isinstance(item, _Wiring)]
        column_of = {
            tensor: nodes[-1].outputs[index]
            for loop in loops
            for nodes in zip(*loop.steps, strict=True)
            for node in nodes
            for index, tensor in enumerate(node.outputs)
        }
        kept = {*self._wanted, *column_of, *(tensor for loop in loops for tensor in loop.reads)}
        result: list[Node | _Wiring] = []
        for item in order:
            if not isinstance(item, Node) or item not in self._plain:
                result.append(item)
            elif item.output in kept or not self._is_nested(item.output):
                runs = itertools.groupby(self._parts(item, kept), lambda t: column_of.get(t, t))
                inputs = tuple(tensor for _, run in runs for tensor in self._merge(item, *run))
                node = dataclasses.replace(item, inputs=inputs)
                self._operands[node] = node.inputs
                result.append(node)
        return result

    def _merge(self, join: Node, *tensors: Tensor) -> Tensors:
        if len(set(tensors)) == 1:
            return tensors
        shape = list(tensors[0].shape)
        shape[join.attrs["axis"]] *= len(tensors)
        merged = dataclasses.replace(tensors[0], shape=tuple(shape))
        self._merged[merged] = join, tensors
        return (merged,)

    def _loop(self, wiring: _Wiring, needed: set[Tensor]) -> Loop:
        stacks = {}
        for last, column in wiring.columns.items():
            stacks[last] = Tensor(
                last.name, (len(column), *last.shape), last.dtype, last.scale, last.zero_point
            )
            self._columns[stacks[last]] = column
        nodes, sources = wiring.steps[-1], set(wiring.carried.values())
        stacked = tuple(
            tensor
            for node in nodes
            for tensor in node.outputs
            if not needed.isdisjoint(wiring.columns[tensor][: -1 if tensor in sources else None])
        )
        body = _block(nodes, self._operands, {*stacked, *sources})
        return Loop(wiring.steps, body, stacks, wiring.carried, stacked)


def _only_concatenates(node: Node) -> bool:
    """It joins along an axis that its operands have, and neither rescales nor clamps them."""
    if node.operator.family is not Family.JOIN or node.attrs.get("activation", "NONE") != "NONE":
        return False
    return len({(len(t.shape), repr(t.scale), repr(t.zero_point)) for t in node.tensors}) == 1
