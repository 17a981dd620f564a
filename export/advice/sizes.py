"""Fewer channels, and a smaller input."""

import functools
import math
from collections.abc import Iterator, Sequence

from qjax.errors import QjaxError
from qjax.graph import Graph, Node
from qjax.graph.passes.channels import Channels, Group
from qjax.graph.passes.resize import resized
from qjax.targets.advice import UNITS, Change

from .steps import CALIBRATED, Ladder, Step, Subject

BRICK = 16
"""An Ethos-U stores channels in bricks of this many, and computes in blocks of half, one or two bricks."""
EXCESSES = (1 / 8, 1 / 4)
"""How far above a multiple of a block a count is taken to be just above it."""
NOTABLE = 0.02
"""Channels are cut only where their layers have this share of a figure that is over its budget."""
SCALES, USUAL_SCALE = (7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4), 3 / 4
SHORTEST_SIDE = 8


def fewer_channels(subject: Subject) -> Iterator[Ladder]:
    groups = [group for group in Channels(subject.graph).groups if _is_costly(subject, group)]
    inner = [group for group in groups if not group.ends]
    # A vector at the boundary holds classes or sensors, and so does a thin picture.
    maps = [g for g in groups if g.size > BRICK and all(math.prod(end.shape[:-1]) > 1 for end in g.ends)]
    choices: list[dict[Group, int]] = []
    for among, excess in (*((inner, excess) for excess in EXCESSES), ([*inner, *maps], EXCESSES[-1])):
        counts = {group: count for group in among if (count := _round_count(group.size, excess))}
        if counts and counts not in choices:
            choices.append(counts)
    if choices:
        yield Ladder([_cutting(counts) for counts in choices], UNITS, len(choices) - 1)


def _round_count(count: int, excess: float) -> int | None:
    floors = (count // block * block for block in (2 * BRICK, BRICK, BRICK // 2) if count % BRICK)
    return next((floor for floor in floors if 0 < count - floor <= excess * floor), None)


def _is_costly(subject: Subject, group: Group) -> bool:
    estimate, names = subject.estimate, {node.name for node in group.users}
    layers = [layer for layer in estimate.layers if layer.name in names]
    shares = {
        "cycles": sum(layer.cycles for layer in layers) / max(estimate.cycles, 1),
        "flash": sum(layer.flash for layer in layers) / estimate.file_size,
        "sram": max((layer.sram for layer in layers), default=0) / max(estimate.sram, 1),
    }
    return any(shares[name] >= NOTABLE for name in subject.missed)


def _cutting(counts: dict[Group, int]) -> Step:
    by_name = {name: count for group, count in counts.items() for name in group.names}
    places = [
        f"{count} for {group.size} in {', '.join([*map(_place, group.layers), *_ends(group)])}"
        for group, count in counts.items()
    ]
    rounded = ", ".join(
        dict.fromkeys(f"{count} channels for {group.size}" for group, count in counts.items())
    )

    def edit(graph: Graph) -> Graph:
        channels = Channels(graph)
        named = {g: by_name[name] for g in channels.groups for name in g.names if name in by_name}
        return channels.cut(named)

    how = f"train the model with {'; '.join(places)}"
    return Step(Change("channels", by_name, rounded, how), edit, margin=CALIBRATED)


def _place(node: Node) -> str:
    return f"{node.name} ({node.source})" if node.source else node.name


def _ends(group: Group) -> list[str]:
    made = {tensor for node in group.users for tensor in node.outputs}
    return [f"the model's {'output' if end in made else 'input'} {end.name}" for end in group.ends]


def smaller_input(subject: Subject) -> Iterator[Ladder]:
    graph = subject.graph
    if not graph.inputs:
        return
    shape = max(graph.inputs, key=lambda tensor: tensor.size).shape
    # The sides of a picture or the length of a sequence, with the channels last or else first.
    layouts = [range(1, len(shape) - 1), range(min(2, len(shape) - 1), len(shape))]
    for layout in dict.fromkeys(
        tuple(a for a in axes if a and shape[a] >= SHORTEST_SIDE) for axes in layouts
    ):
        sizes = {scale: _scaled(shape, layout, scale) for scale in SCALES}
        shapes = [new for new in dict.fromkeys(sizes.values()) if new != shape]
        if sizes[USUAL_SCALE] in shapes and _takes(graph, _input_shapes(graph, shape, sizes[USUAL_SCALE])):
            steps = [_resizing(subject, shape, new) for new in shapes]
            yield Ladder(steps, {"sram", "cycles"}, shapes.index(sizes[USUAL_SCALE]))
            return


def _scaled(shape: tuple[int, ...], axes: Sequence[int], scale: float) -> tuple[int, ...]:
    """A side keeps as many factors of two as it can, for the model's strides."""

    def side(size: int) -> int:
        unit = math.gcd(size, 2 ** max(size.bit_length() - 3, 0))
        return max(int(size * scale) // unit, 1) * unit

    return tuple(side(size) if axis in axes else size for axis, size in enumerate(shape))


def _input_shapes(graph: Graph, old: tuple[int, ...], new: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Inputs with the same sides, such as a mask, change together."""
    axes = [axis for axis in range(len(old)) if old[axis] != new[axis]]
    return [
        tuple(new[axis] if axis in axes else size for axis, size in enumerate(tensor.shape))
        if all(tensor.shape[axis : axis + 1] == (old[axis],) for axis in axes)
        else tensor.shape
        for tensor in graph.inputs
    ]


def _takes(graph: Graph, shapes: list[tuple[int, ...]]) -> bool:
    try:
        resized(graph, shapes)
    except QjaxError:  # A layer has weights for each position, or the like.
        return False
    return True


def _resizing(subject: Subject, old: tuple[int, ...], new: tuple[int, ...]) -> Step:
    shapes = _input_shapes(subject.graph, old, new)
    listed = shapes[0] if len(shapes) == 1 else shapes
    flags = " ".join(f"--input-shape {','.join(map(str, shape))}" for shape in shapes)
    how = f"`input_shapes={listed}` in `export.load`, or `{flags}`"
    example = f"an example of shape `{listed}` for `qjax.trace`"
    if subject.net is None and subject.is_traced:
        how = f"{example}; for a file, {how}"
    elif subject.net is not None and subject.net.source.training is not None:  # It is from no file.
        how = example
    what = f"a smaller input, {'x'.join(map(str, new[1:]))}"
    change = Change("input_shapes", [list(shape) for shape in shapes], what, how)
    return Step(change, functools.partial(resized, shapes=shapes))
