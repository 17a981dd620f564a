"""Convolutions and dense layers, all seen as products of matrices."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from qjax.core.operator import Family
from qjax.graph import Node, Tensor
from qjax.net.plan.plan import Plan
from qjax.ops.windows import Window

MOST_ROWS, FEWEST_ROWS, ROWS_PER_TERM, MOST_ELEMENTS = 1 << 14, 1 << 12, 256, 1 << 25


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A node with weights, and its operands."""

    node: Node
    input: Tensor
    weights: Tensor
    bias: Tensor | None
    axis: int
    """The weights' axis of output channels."""
    shared: bool
    """Another node reads the same weights."""

    @property
    def channels(self) -> int:
        return self.weights.shape[self.axis]

    @property
    def groups(self) -> int:
        if self.node.operator.family is Family.MATMUL:
            return 1
        return self.input.shape[-1] // (1 if self.axis else self.weights.shape[-1])

    def matrices(self, weights: np.ndarray) -> np.ndarray:
        """`weights` as (group, term, output channel)."""
        return np.moveaxis(weights, self.axis, 0).reshape(self.groups, self.channels // self.groups, -1).mT

    def from_matrices(self, matrices: np.ndarray) -> np.ndarray:
        others = [size for axis, size in enumerate(self.weights.shape) if axis != self.axis]
        return np.moveaxis(matrices.mT.reshape(self.channels, *others), 0, self.axis)

    def patches(self, chunks: Sequence[np.ndarray]) -> np.ndarray:
        """What the weights multiply in these chunks of inputs, as (group, position, term).

        Where there are too many positions, the chunks' shapes alone decide which are taken.
        """
        terms = self.weights.size // self.channels
        positions = self.node.output.size // self.channels
        counts = [chunk.size // self.input.size * positions for chunk in chunks]
        wanted = max(
            min(ROWS_PER_TERM * terms, MOST_ELEMENTS // (terms * self.groups), MOST_ROWS), FEWEST_ROWS
        )
        rows = np.sort(np.random.default_rng(0).choice(sum(counts), min(sum(counts), wanted), replace=False))
        patches, starts = np.empty((self.groups, len(rows), terms), np.float32), np.cumsum([0, *counts])
        for index, chunk in enumerate(chunks):
            part = slice(*np.searchsorted(rows, starts[index : index + 2]))
            patches[:, part] = self._at(chunk, rows[part] - starts[index])
        return patches

    def _at(self, inputs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        if self.node.operator.family is Family.MATMUL:
            return inputs.reshape(-1, self.weights.shape[-1])[positions][None]
        images = inputs.reshape(-1, *self.input.shape[1:])
        image, y, x = np.unravel_index(positions, (len(images), *self.node.output.shape[1:3]))
        (rows, real_rows), (columns, real_columns) = self._under_kernel(0, y), self._under_kernel(1, x)
        found = images[image[:, None, None], rows[:, :, None], columns[:, None, :]]
        found *= (real_rows[:, :, None] & real_columns[:, None, :])[..., None]
        area, depth = math.prod(self.weights.shape[1:3]), images.shape[-1] // self.groups
        by_group = found.reshape(len(image), area, self.groups, depth).transpose(2, 0, 1, 3)
        return by_group.reshape(self.groups, len(image), area * depth)

    def _under_kernel(self, side: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The input's row or column under each element of the kernel, and whether it lies in the image."""
        attrs, transposed = self.node.attrs, self.node.operator.is_transposed
        _, height, width, _ = (self.node.output if transposed else self.input).shape
        size, same = (self.weights.shape[1], self.weights.shape[2]), attrs["padding"] == "SAME"
        window = Window((height, width), size, attrs["stride"], attrs.get("dilation", (1, 1)), same)
        offsets = np.arange(size[side]) * window.dilation[side] - window.padding[side][0] * same
        if transposed:
            index, between = np.divmod(positions[:, None] - offsets, window.stride[side])
        else:
            index = positions[:, None] * window.stride[side] + offsets
            between = np.zeros_like(index)
        inside = np.clip(index, 0, self.input.shape[1 + side] - 1)
        return inside, (inside == index) & (between == 0)


def layers_of(plan: Plan) -> dict[Node, Layer]:
    """The nodes whose weights are quantized with learned scales."""
    layers = {}
    for node in plan.graph.nodes:
        operator = node.operator
        if operator.weights is None or (weights := node.inputs[operator.weights[0]]) not in plan.weights:
            continue
        # Within a form, values differ from the float model's by factors that cancel later.
        if (range_ := plan.ranges.get(node.output)) is not None and range_.tie is not None:
            continue
        bias = next((tensor for tensor in node.inputs if tensor in plan.biases), None)
        shared = len(plan.graph.consumers[weights]) > 1
        layers[node] = Layer(node, node.inputs[operator.data], weights, bias, operator.weights[1], shared)
    return layers
