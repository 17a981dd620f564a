"""Which layers must have the same number of channels, and the graph with fewer of them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...core.operator import Family
from ..builder import swapped
from ..graph import Graph
from ..ir import Node, Tensor
from .shapes import fold_shapes

_ALONG_OTHER_AXES = (Family.POOL, Family.RESIZE, Family.NORMALIZATION, Family.PAD, Family.SLICE, Family.SPLIT)


@dataclasses.dataclass(eq=False)
class Group:
    """Channels whose count can only change together, such as those of all the layers that a residual sums."""

    size: int
    layers: list[Node] = dataclasses.field(default_factory=list)
    """Those whose weights make the channels."""
    users: list[Node] = dataclasses.field(default_factory=list)
    """All that read or write them."""
    ends: list[Tensor] = dataclasses.field(default_factory=list)
    """The model's inputs and outputs that have them."""
    is_fixed: bool = False
    """An operator depends on the count in a way that is not followed."""

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.layers] or [tensor.name for tensor in self.ends]


class Channels:
    """Follows the last axis of each tensor through a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph = fold_shapes(graph)
        self._layouts: dict[Tensor, list[Group]] = {}
        """The groups that lie one after another along each tensor's last axis."""
        self._merged: dict[Group, Group] = {}
        for tensor in graph.inputs:
            self._layouts[tensor] = [Group(_depth(tensor))]
        for node in graph.nodes:
            operands = [tensor for tensor in node.inputs if tensor is not None and tensor.data is None]
            layout = self._follow(node, operands) if set(operands) <= self._layouts.keys() else None
            for group in (g for tensor in operands for g in self._layout(tensor) if layout is None):
                group.is_fixed = True
            for tensor in node.outputs:
                self._layouts[tensor] = layout or [Group(_depth(tensor), is_fixed=True)]
        for node in graph.nodes:
            for group in {group for tensor in node.tensors for group in self._layout(tensor)}:
                group.users.append(node)
        for tensor in dict.fromkeys((*graph.inputs, *graph.outputs)):
            for group in set(self._layout(tensor)):
                group.ends.append(tensor)
        every = dict.fromkeys(group for tensor in self._layouts for group in self._layout(tensor))
        self.groups = [group for group in every if not group.is_fixed]
        """Those that can be cut."""

    def cut(self, counts: Mapping[Group, int]) -> Graph:
        """The graph with only the first channels of these groups. It computes something else, at their cost."""
        masks = {
            tensor: np.concatenate([np.arange(g.size) < counts.get(g, g.size) for g in self._layout(tensor)])
            for tensor in self._layouts
            if not counts.keys().isdisjoint(self._layout(tensor))
        }
        thinner = {tensor: _kept(tensor, -1, mask) for tensor, mask in masks.items()}
        nodes = [_with_cut_constants(node, masks) for node in self._graph.nodes]
        graph = self._graph.replace(nodes=nodes).with_tensors(thinner)
        graph.verify()
        return graph

    def _layout(self, tensor: Tensor) -> list[Group]:
        return [self._current(group) for group in self._layouts.get(tensor, ())]

    def _current(self, group: Group) -> Group:
        while group in self._merged:
            group = self._merged[group]
        return group

    def _follow(self, node: Node, operands: Sequence[Tensor]) -> list[Group] | None:
        """The layout of a node's results, or None if it fixes the counts of its operands."""
        if (
            not operands
            or not node.outputs
            or not all(t.shape and t.size for t in (*operands, *node.outputs))
        ):
            return None
        operator, family, x = node.operator, node.operator.family, operands[0]
        before, after = _depth(x), _depth(node.output)
        if operator.weights is not None:
            kernel = node.inputs[operator.weights[0]]
            if len(operands) > 1 or kernel.data is None or operator.bias is None or _depth(kernel) % before:
                return None
            if operator.is_depthwise:
                return self._layout(x) if before == after else None
            return [Group(after, layers=[node])]
        if family is Family.JOIN and len(operands) == len(node.inputs) and before != after:
            is_whole = sum(map(_depth, operands)) == after and len(x.shape) == len(node.output.shape)
            return [group for tensor in operands for group in self._layout(tensor)] if is_whole else None
        if operator.is_elementwise or family is Family.JOIN:
            return self._joined([tensor for tensor in operands if _depth(tensor) == after])
        if len(operands) > 1:
            return None
        if family is Family.REDUCTION and operator.axes is not None:
            over_channels = len(x.shape) - 1 in node.inputs[operator.axes].data % len(x.shape)
            return [Group(after, is_fixed=True)] if over_channels else self._layout(x)
        if family is Family.RESHAPE and after % before == 0:
            return self._layout(x) * (after // before)
        keeps_axis = family in _ALONG_OTHER_AXES or (
            family is Family.REARRANGE and x.shape.count(before) == 1
        )
        return self._layout(x) if keeps_axis and before == after else None

    def _joined(self, tensors: Sequence[Tensor]) -> list[Group] | None:
        """Merges the groups of tensors that meet element by element."""
        if len({tuple(group.size for group in self._layout(tensor)) for tensor in tensors}) != 1:
            return None
        for tensor in tensors[1:]:
            for pair in zip(self._layouts[tensors[0]], self._layouts[tensor], strict=True):
                kept, other = map(self._current, pair)
                if kept is not other:
                    self._merged[other] = kept
                    kept.layers += other.layers
                    kept.is_fixed |= other.is_fixed
        return self._layout(tensors[0])


def _depth(tensor: Tensor) -> int:
    return math.prod(tensor.shape[-1:])


def _kept(tensor: Tensor, axis: int, mask: np.ndarray) -> Tensor:
    """The tensor with those positions along `axis` that `mask` holds."""
    axis %= len(tensor.shape)
    shape = tuple(int(mask.sum()) if a == axis else size for a, size in enumerate(tensor.shape))
    data = None if tensor.data is None else tensor.data.compress(mask, axis)
    scale, zero_point = tensor.scale, tensor.zero_point
    if np.ndim(scale) and (tensor.axis == axis or len(shape) == 1):
        scale, zero_point = np.asarray(scale)[mask], np.asarray(zero_point)[mask]
    return dataclasses.replace(
        tensor, shape=shape, data=data, scale=scale, zero_point=zero_point, shape_signature=None, origin=None
    )


def _with_cut_constants(node: Node, masks: Mapping[Tensor, np.ndarray]) -> Node:
    if masks.keys().isdisjoint(node.tensors):
        return node
    operator, results, changed = node.operator, masks.get(node.output), {}
    for position, tensor in enumerate(node.inputs):
        if tensor is None or tensor.data is None or not tensor.shape:
            continue
        if operator.weights is not None and position == operator.weights[0]:
            changed[tensor] = tensor if results is None else _kept(tensor, operator.weights[1], results)
            if (read := masks.get(node.inputs[operator.data])) is not None and not operator.is_depthwise:
                # A dense layer may flatten its input by itself.
                changed[tensor] = _kept(changed[tensor], -1, np.tile(read, _depth(tensor) // len(read)))
        elif results is None:
            continue
        elif position == operator.result_shape or operator.family is Family.SLICE:
            changed[tensor] = dataclasses.replace(tensor, data=_with_count(tensor.data, results))
        elif _depth(tensor) == len(results) and position not in operator.static:
            changed[tensor] = _kept(tensor, -1, results)
    node = swapped(node, changed)
    if results is not None and node.attrs.get("new_shape"):
        shape = tuple(_with_count(np.array(node.attrs["new_shape"]), results).tolist())
        node = dataclasses.replace(node, attrs={**node.attrs, "new_shape": shape})
    return node


def _with_count(sizes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """A shape or some bounds, with the new count where they end in the old one."""
    sizes = sizes.copy()
    sizes[-1:][sizes[-1:] == len(mask)] = mask.sum()
    return sizes
