"""Orders the instructions of one call, plans their memory, and encodes them for kernels/interpreter.h."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from .instructions import MOST_AXES, TYPES, Buffer, Instruction, Op, View

TILE = 1024
"""`kTile`: a group of instructions works through this many elements at a time, which stay in the cache."""
ALIGNMENT = 64


@dataclasses.dataclass
class _Group:
    """Instructions over as many elements, none of which needs an element before its tile has come."""

    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    touched: set[Buffer] = dataclasses.field(default_factory=set)
    written: set[Buffer] = dataclasses.field(default_factory=set)
    in_order: set[View] = dataclasses.field(default_factory=set)
    """The results that are written one tile after another."""

    def add(self, instruction: Instruction) -> None:
        assert instruction.result is not None
        self.instructions.append(instruction)
        self.touched.update(view.buffer for view in instruction.views)
        self.written.add(instruction.result.buffer)
        if instruction.result is not instruction.scattered:
            self.in_order.add(_flat(instruction.result))

    def is_independent(self, instruction: Instruction, streams: bool = False) -> bool:
        """Whether it may run before the group or, if it `streams` the group's results, within it."""
        if instruction.result is None or instruction.result.buffer in self.touched:
            return False
        return all(
            x.buffer not in self.written
            or (streams and x is not instruction.scattered and _flat(x) in self.in_order)
            for x in instruction.operands
        )

    def takes(self, instruction: Instruction) -> bool:
        same_count = instruction.count == self.instructions[0].count and instruction.op is not Op.TRANSPOSE
        return same_count and self.is_independent(instruction, streams=True)


def _flat(view: View) -> View:
    return View(view.buffer, view.buffer.dtype, (view.size,), (1,), view.offset)


def _grouped(instructions: Sequence[Instruction]) -> list[list[Instruction]]:
    groups: list[list[Instruction]] = []
    current: _Group | None = None
    for instruction in instructions:
        if current and current.takes(instruction):
            current.add(instruction)
            continue
        # Far smaller instructions, such as those on a scale, move ahead of the group and do not end it.
        is_minor = current and instruction.count <= max(TILE, current.instructions[0].count // 8)
        if current and not (is_minor and current.is_independent(instruction)):
            groups.append(current.instructions)
            current = None
        if current or instruction.count <= TILE or instruction.op is Op.TRANSPOSE:
            groups.append([instruction])
        else:
            current = _Group()
            current.add(instruction)
    return groups + ([current.instructions] if current else [])


def _lifetimes(groups: Sequence[Sequence[Instruction]]) -> dict[Buffer, list[int]]:
    """The first and the last group in which each buffer is needed."""
    spans: dict[Buffer, list[int]] = {}
    starts: dict[Instruction | None, int] = {}
    for index, group in enumerate(groups):
        for instruction in group:
            for view in instruction.views:
                spans.setdefault(view.buffer, [index, index])[1] = index
        if group[0].op is Op.JUMP and (start := starts.setdefault(group[0].target, index)) < index:
            for span in spans.values():  # What comes from before a loop is needed on every turn.
                span[1] = index if span[0] < start <= span[1] else span[1]
    return spans


class _Arena:
    """Hands out offsets, and reuses freed ones of the same size."""

    def __init__(self) -> None:
        self.bytes = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)

    def take(self, size: int) -> int:
        if free := self._free[_aligned(size)]:
            return free.pop()
        self.bytes += _aligned(size)
        return self.bytes - _aligned(size)

    def give_back(self, offset: int, size: int) -> None:
        self._free[_aligned(size)].append(offset)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclasses.dataclass
class Encoded:
    code: np.ndarray
    """A count, the instructions, and then the constants, as int64."""
    scratch_bytes: int


def encode(instructions: Sequence[Instruction], outside: Sequence[Buffer]) -> Encoded:
    """The call's memory is its code, then the buffers `outside` as arguments and results, then its scratch."""
    groups = _grouped(instructions)
    ordered = [instruction for group in groups for instruction in group]
    positions = {instruction: index for index, instruction in enumerate(ordered)}
    places = {buffer: (slot, 0) for slot, buffer in enumerate(outside, 1)}
    spans = _lifetimes(groups)
    constants, end = [], 8 * (1 + _FIELDS * len(ordered))
    born, dying = collections.defaultdict(list), collections.defaultdict(list)
    for buffer, (first, last) in spans.items():
        if buffer.data is not None:
            places[buffer] = (0, end)
            constants.append(buffer.data.tobytes() + bytes(-buffer.bytes % 8))
            end += len(constants[-1])
        elif buffer not in places:
            born[first].append(buffer)
            dying[last].append(buffer)

    arena, fields, scratch = _Arena(), [len(ordered)], len(outside) + 1
    for index, group in enumerate(groups):
        # What only one group needs takes the memory of one tile, and only until its last use.
        in_order = {x.result.buffer for x in group if x.result is not None and x.result is not x.scattered}
        local = in_order.intersection(dying[index], born[index]) if len(group) > 1 else set()
        last_use = {view.buffer: instruction for instruction in group for view in instruction.views}
        for buffer in born[index]:
            if buffer not in local:
                places[buffer] = (scratch, arena.take(buffer.bytes))
        for instruction in group:
            if instruction.result is not None and instruction.result.buffer in local:
                places[instruction.result.buffer] = (scratch, arena.take(8 * TILE))
            fields += _fields(instruction, len(group), positions, places, local)
            for buffer in dict.fromkeys(view.buffer for view in instruction.views):
                if buffer in local and last_use[buffer] is instruction:
                    arena.give_back(places[buffer][1], 8 * TILE)
        for buffer in dying[index]:
            if buffer not in local:
                arena.give_back(places[buffer][1], buffer.bytes)
    code = np.concatenate([np.array(fields, np.int64), np.frombuffer(b"".join(constants), np.int64)])
    return Encoded(code, arena.bytes + ALIGNMENT)


_FIELDS = 6 + 3 * 4 + 2 * MOST_AXES


def _fields(
    instruction: Instruction,
    group_size: int,
    positions: dict[Instruction, int],
    places: dict[Buffer, tuple[int, int]],
    local: set[Buffer],
) -> list[int]:
    """`Instruction` in kernels/interpreter.h."""
    scattered, detail = instruction.scattered, instruction.detail
    if instruction.target is not None:
        detail = positions[instruction.target] + 1
    axes = scattered.axes() if scattered is not None and instruction.op not in (Op.TAKE, Op.PUT) else []
    fields = [
        int(instruction.op),
        TYPES[instruction.dtype],
        int(detail),
        instruction.count,
        group_size,
        len(axes),
    ]
    for view in instruction.views:
        (slot, start), size = places[view.buffer], view.dtype.itemsize
        fields += (slot, start + view.offset * size, 0 if view is scattered or view.buffer in local else size)
    fields += (0, 0, 0) * (4 - len(instruction.views))
    for axis in axes:
        fields += axis
    return fields + [0, 0] * (MOST_AXES - len(axes))
