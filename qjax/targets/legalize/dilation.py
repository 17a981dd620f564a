"""Dilation as TensorFlow writes it: a convolution between SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from ...graph import Graph, Node, Tensor
from ...graph.builder import Builder
from ...graph.names import Names
from ..report import Rewrite
from ..rules import operands as on
from ..runtimes.tflite import padding_value, pads_batches


@dataclasses.dataclass(frozen=True)
class Dilated:
    """The nodes of one dilated convolution."""

    to_batch: Node
    convolution: Node
    to_space: Node
    reshapes: tuple[Node, ...]
    """Those round the convolution of a sequence, which add and remove an axis of size 1."""

    @property
    def nodes(self) -> list[Node]:
        return [self.to_batch, self.convolution, self.to_space, *self.reshapes]


def _through_reshape(node: Node | None, neighbour: Callable[[Node], Node | None]) -> list[Node | None]:
    """`node`, and the one beyond it if `node` only moves axes of size 1."""
    if node is None or node.op not in on.RESHAPES:
        return [node]
    before, after = ([size for size in t.shape if size != 1] for t in (node.inputs[0], node.output))
    return [node, neighbour(node) if before == after else None]


def find_dilated(graph: Graph) -> Iterator[Dilated]:
    def previous(node: Node) -> Node | None:
        x = node.inputs[0]
        return graph.producers.get(x) if len(graph.consumers[x]) == 1 else None

    def following(node: Node) -> Node | None:
        readers = graph.consumers[node.output]
        return readers[0] if len(readers) == 1 else None

    for node in graph.nodes:
        if node.op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            *before, first = _through_reshape(previous(node), previous)
            *after, last = _through_reshape(following(node), following)
            if first and last and (first.op, last.op) == ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"):
                yield Dilated(first, node, last, tuple(filter(None, before + after)))


def fold_dilations(graph: Graph) -> tuple[Graph, list[Rewrite]]:
    """A float graph with one convolution for each group, and with a PAD for any other that pads."""
    replacements: dict[Node, list[Node]] = {}
    rewrites, names = [], Names(taken=(tensor.name for tensor in graph.tensors))

    def note(node: Node, message: str) -> None:
        rewrites.append(Rewrite(node.op, padding_value.id, message, node.source, node.name))

    for group in find_dilated(graph):
        hidden = {node.output for node in group.nodes if node is not group.to_space}
        if hidden.isdisjoint(graph.outputs) and (nodes := _as_one_convolution(group, names)):
            replacements |= {node: [] for node in group.nodes} | {group.to_space: nodes}
            message = "with SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND, it became one dilated convolution"
            note(group.convolution, message)
    for node in graph.nodes:
        if node not in replacements and pads_batches(node):
            x, block, paddings = node.inputs
            b = Builder(node.name, node.source, names=names)
            inputs = _padded(b, x, paddings.data), block, b.integers(np.zeros_like(paddings.data))
            replacements[node] = [*b.nodes, dataclasses.replace(node, inputs=inputs)]
            message = "TFLM would pad it with the wrong value; it became a PAD, then the same without padding"
            note(node, message)
    if not replacements:
        return graph, []
    nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    return graph.replace(nodes=nodes), rewrites


def fold_integer_dilations(graph: Graph) -> Graph:
    """An integer graph with one convolution for each group that then keeps its integers."""
    replacements: dict[Node, list[Node]] = {}
    names = Names(taken=(tensor.name for tensor in graph.tensors))
    for group in find_dilated(graph):
        hidden = {node.output for node in group.nodes if node is not group.to_space}
        moves = (node for node in group.nodes if node is not group.convolution)
        keeps_formats = all(on.same_format(node.inputs[0], node.output) for node in moves)
        if (
            keeps_formats
            and hidden.isdisjoint(graph.outputs)
            and (nodes := _as_one_convolution(group, names))
        ):
            # TFLM pads int8 blocks with the integer 0, and a convolution with its zero point.
            x, _, paddings = group.to_batch.inputs
            reads_padding = np.any(paddings.data != group.to_space.inputs[2].data)
            if not (reads_padding and graph.arithmetic == "tflm" and x.dtype == np.int8 and x.zero_point):
                replacements |= {node: [] for node in group.nodes} | {group.to_space: nodes}
    return graph.replace(nodes=[new for node in graph.nodes for new in replacements.get(node, [node])])


def _as_one_convolution(group: Dilated, names: Names) -> list[Node] | None:
    node, y = group.convolution, group.to_space.output
    x, block, paddings = group.to_batch.inputs
    _, block_back, crops = group.to_space.inputs
    plain = tuple(node.attrs["stride"]) == on.dilation(node) == (1, 1) and node.attrs["padding"] == "VALID"
    if not plain or on.all_constant([block, paddings, block_back, crops]):
        return None
    dilation, pads = on.integers(block), (paddings.data - crops.data).reshape(-1, 2).tolist()
    if dilation != on.integers(block_back) or np.min(pads) < 0:
        return None
    b, result = Builder(node.name, node.source, names=names), y
    if len(dilation) == 1:
        # A sequence lies along the height or the width. The other side has size 1, and so has the kernel there.
        side = 0 if node.inputs[0].shape[1] == on.kernel(node)[0] == 1 else 1
        dilation.insert(side, 1)
        pads.insert(side, [0, 0])
        image = _like(x, b.name("image"), np.insert(x.shape, side + 1, 1))
        x = b.add("RESHAPE", (x, b.integers(image.shape)), [image]).output
        result = _like(y, b.name("dilated"), np.insert(y.shape, side + 1, 1))
    attrs = {**node.attrs, "dilation": tuple(dilation), "padding": "SAME"}
    same_padding = on.padding(Node(node.op, (x, *node.inputs[1:]), (), attrs))
    if not np.array_equal(same_padding, pads):
        x, attrs["padding"] = _padded(b, x, np.array(pads)), "VALID"
    b.add(node.op, (x, *node.inputs[1:]), [result], attrs, name=node.name)
    if result is not y:
        b.add("RESHAPE", (result, b.integers(y.shape)), [y])
    return b.nodes


def _padded(b: Builder, x: Tensor, sides: np.ndarray) -> Tensor:
    """`sides` has the padding of each axis between the batch and the channels."""
    if not sides.any():
        return x
    pads = np.pad(sides.reshape(-1, 2), [(1, 1), (0, 0)])
    y = _like(x, b.name("padded"), x.shape + pads.sum(1))
    return b.add("PAD", (x, b.integers(pads)), [y]).output


def _like(x: Tensor, name: str, shape: np.ndarray) -> Tensor:
    return Tensor(name, shape, x.dtype, x.scale, x.zero_point)
