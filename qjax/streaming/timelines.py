"""Follows the axis of time through a graph."""

import dataclasses
import math
from fractions import Fraction

import numpy as np

from ..core.operator import Family
from ..errors import QjaxError
from ..graph import Graph, Node, Tensor
from ..graph.names import Names
from .framewise import framewise
from .moves import copies, moved
from .parts import parts_of
from .stage import Stage, Timeline
from .windows import Sliding, slides


class Clip:
    """A graph's nodes, with a stage for each that works along time.

    A node without a stage, such as a mean over time, is given its operands whole. That is right for any operator.

    Args:
        graph: Plain operators, without state.
        axis: The axis of time in its first input, and in each other input that has the same size there.
    """

    def __init__(self, graph: Graph, axis: int) -> None:
        length = graph.inputs[0].shape[axis]
        self.inputs = [x for x in graph.inputs if x.shape[axis : axis + 1] == (length,)]
        self.timelines = dict.fromkeys(self.inputs, Timeline(axis, Fraction(1), range(length), length))
        """A result of one row has none: to the nodes that follow, it is as a mean over time would be."""
        self.axes = dict.fromkeys(self.inputs, axis)
        """The axis of time in these inputs, and in the result of each stage."""
        self.strides = dict.fromkeys(self.inputs, 1)
        """For each timeline, the fewest frames that move it and all before it by whole rows."""
        self.stages: dict[Node, Stage] = {}
        self.names = Names(taken=(tensor.name for tensor in graph.tensors))
        self._nodes: list[Node] = []
        self._fixed: set[Tensor] = set()
        """The tensors that depend on no input."""
        self._readers, self._has_layers = graph.consumers, False
        self._before_reshape: dict[Tensor, Tensor] = {}
        """For the result of a reshape that leaves no axis of time: its input."""
        for node in map(self._past_reshape, graph.nodes):
            timed = [self.timelines[x].axis for x in node.inputs if x in self.timelines]
            for part in parts_of(node, timed[0], self.names) if timed else [node]:
                self._add(part)
        self.graph = graph.replace(nodes=self._nodes).without_unused()

    def _past_reshape(self, node: Node) -> Node:
        """Converters put a dense layer between two reshapes, and neither it nor the second needs the first."""
        source = self._before_reshape.get(node.inputs[0])
        if source is None:
            return node
        if node.op == "RESHAPE":
            return dataclasses.replace(node, inputs=(source, *node.inputs[1:]))
        if node.op == "FULLY_CONNECTED" and len(node.output.shape) == 2:
            attrs = {**node.attrs, "keep_num_dims": False}
            return dataclasses.replace(node, inputs=(source, *node.inputs[1:]), attrs=attrs)
        return node

    def _add(self, node: Node) -> None:
        self._nodes.append(node)
        self._fixed.update(x for x in node.inputs if x is not None and x.data is not None)
        if all(x is None or x in self._fixed for x in node.inputs):
            self._fixed.update(node.outputs)
        timed = [x for x in node.inputs if x in self.timelines]
        if timed and (stage := self._stage(node, timed[0])):
            self.stages[node], self.axes[node.output] = stage, stage.timeline.axis
            self._has_layers |= node.operator.sums_products
            if stage.length > 1:
                earlier = (self.strides[x] for x in timed)
                self.strides[node.output] = math.lcm(stage.timeline.rate.denominator, *earlier)
                self.timelines[node.output] = stage.timeline
        elif timed and _merges_rows(node):
            self._before_reshape[node.output] = timed[0]

    def _stage(self, node: Node, x: Tensor) -> Stage | None:
        timeline, y = self.timelines[x], node.output
        # A runtime sums floats in an order of its own, so the first state could be a step from what it computes.
        sums_floats = y.scale is None and node.operator.sums_products
        if len(node.outputs) > 1 or not y.size or sums_floats or not isinstance(y.scale, float | None):
            return None
        if slides(node, timeline.axis):
            return None if self._begins_global_pool(node, timeline.axis) else Sliding(node, timeline)
        if node.operator.family is Family.CONVOLUTION and timeline.axis == 3 and x is node.inputs[0]:
            self._require_other_layers(node)
        if stage := framewise(node, self.timelines, self._fixed):
            return stage
        is_aligned = all(self.axes.get(operand, timeline.axis) == timeline.axis for operand in node.inputs)
        return moved(node, timeline.axis, self.timelines) if is_aligned else None

    def _begins_global_pool(self, node: Node, axis: int) -> bool:
        """A pool over the whole clip may have become several to suit a target. Their strides are not the model's."""
        readers = self._readers.get(node.output, [])
        while len(readers) == 1 and readers[0].operator.family is Family.PAD:
            readers = self._readers[readers[0].output]
        if len(readers) != 1 or readers[0].op != node.op or not (_pools(node) and _pools(readers[0])):
            return False
        ends = readers[0].output.shape[axis] == 1
        return node.attrs["stride"][axis - 1] > 1 and (ends or self._begins_global_pool(readers[0], axis))

    def _require_other_layers(self, node: Node) -> None:
        """A first layer that has time as its channels is a sign of the wrong axis."""
        if not self._has_layers and math.prod(node.inputs[0].shape[1:3]) > 1:
            first, axis = self.inputs[0], self.timelines[self.inputs[0]].axis
            others = [str(other) for other, size in enumerate(first.shape) if size > 1 and other != axis]
            raise QjaxError(
                f"{node.place}: axis {axis} of the input {first.shape} is its channels, and not time\n"
                f"  fix: pass the axis of time, {' or '.join(others) or 'if there is one'}"
            )


def _merges_rows(node: Node) -> bool:
    return node.op == "RESHAPE" and copies(node) and node.inputs[0].shape[-1:] == node.output.shape[-1:]


def _pools(node: Node) -> bool:
    if node.operator.is_depthwise and (weights := node.inputs[1].data) is not None:
        return len(np.unique(weights[weights != 0])) <= 1
    return node.operator.family is Family.POOL
