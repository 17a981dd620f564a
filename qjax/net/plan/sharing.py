"""Which tensors share a scale, and how scales bound one another."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from ...core.operator import ACTIVATIONS, Scale
from ...graph import Graph, Node, Tensor
from ...ops.registry import OPERATORS
from ...targets import Target
from .plan import Range, ScaleBound

PRODUCTS = ("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MUL", "TRANSPOSE_CONV")
"""Operators whose accumulator has the product of their operands' scales."""

# The most that an operator may magnify one step of its input or accumulator. Runtimes refuse or overflow
# beyond these, and a finer result would gain no precision.
MAGNIFICATION = {
    **dict.fromkeys((*PRODUCTS, "ADD", "SUB", "RELU", "LEAKY_RELU", "PRELU", "ABS", "SUM"), 127.0),
    "HARD_SWISH": 64.0,
    "MEAN": 1024.0,
    "QUANTIZE": 16384.0,
}

MASKED_SHARE = 2.0**-10
"""What all masked positions together may take of a softmax: a quarter of an int8 step."""


def real_operands(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor is not None and tensor.scale is not None]


@dataclasses.dataclass(frozen=True)
class ScaleRules:
    """The operators' own scale rules, and what a target adds to them."""

    target: Target

    def keeps_scale(self, node: Node) -> bool:
        matching = self.target.toolchain.matching
        if node.op in self.target.scales.shared or (matching is not None and node.op in matching.shared):
            return True
        return node.op in OPERATORS and OPERATORS[node.op].scale is Scale.SAME

    def fixed_scale(self, node: Node, dtype: np.dtype) -> tuple[float, int] | None:
        """The scale and zero point that a node's result must have."""
        own = OPERATORS[node.op].scale if node.op in OPERATORS else None
        rules = self.target.scales.fixed.get(node.op, {}), own if isinstance(own, Mapping) else {}
        return next((rule[dtype.name] for rule in rules if dtype.name in rule), None)

    def floors(self, node: Node) -> list[ScaleBound]:
        # The target's bound is strict, and scales are rounded to float32.
        limit = min(
            MAGNIFICATION.get(node.op, math.inf), 0.999 * self.target.scales.max_ratio.get(node.op, math.inf)
        )
        operands = real_operands(node)
        if math.isinf(limit) or not operands:
            return []
        products = [operands[:2]] if node.op in PRODUCTS else [[operand] for operand in operands]
        return [ScaleBound(tuple(factors), limit) for factors in products]


@dataclasses.dataclass(eq=False)
class Group:
    members: list[Tensor]
    fixed: tuple[float, int] | None
    product_of: tuple[Tensor, ...] = ()

    @property
    def is_free(self) -> bool:
        return self.fixed is None and not self.product_of


class Groups:
    """Disjoint sets of tensors that share a scale."""

    def __init__(self) -> None:
        self.of: dict[Tensor, Group] = {}

    def add(self, tensor: Tensor, fixed: tuple[float, int] | None = None) -> None:
        self.of[tensor] = Group([tensor], fixed)

    def join(self, tensors: Iterable[Tensor]) -> None:
        first, *others = dict.fromkeys(self.of[tensor] for tensor in tensors)
        for other in others:
            first.members += other.members
            first.fixed, first.product_of = first.fixed or other.fixed, first.product_of or other.product_of
            self.of.update(dict.fromkeys(other.members, first))

    def ranges(self, graph: Graph, floors: Mapping[Node, list[ScaleBound]]) -> dict[Tensor, Range]:
        """Each range is named after its first computed member."""
        order = {tensor: (tensor.data is not None, index) for index, tensor in enumerate(graph.tensors)}
        ranges, possible = {}, _possible_values(graph)
        for group in dict.fromkeys(self.of[tensor] for tensor in graph.tensors if tensor in self.of):
            members = tuple(
                sorted((member for member in group.members if member in order), key=order.__getitem__)
            )
            producers = dict.fromkeys(graph.producers[m] for m in members if m in graph.producers)
            bounds = tuple(floor for node in producers for floor in floors.get(node, ()))
            range_ = Range(
                members[0].name,
                members[0].dtype,
                members,
                group.fixed,
                scale_bounds=bounds,
                product_of=group.product_of,
                signed=any(possible[member][0] < 0 for member in members),
                ceiling=max(max(-possible[member][0], possible[member][1]) for member in members),
            )
            ranges.update(dict.fromkeys(members, range_))
        return ranges


def _possible_values(graph: Graph) -> dict[Tensor, tuple[float, float]]:
    """What each tensor stays within, whatever the inputs are and whatever training does."""
    possible = dict.fromkeys(graph.tensors, (-math.inf, math.inf))
    for node in graph.nodes:
        operator, operands = OPERATORS[node.op], real_operands(node)
        clamp = ACTIVATIONS[node.attrs.get("activation", "NONE") if operator.fuses_activation else "NONE"]
        low, high = max(clamp[0], operator.bounds[0]), min(clamp[1], operator.bounds[1])
        keeps_signs = operator.combines != "sum" and operator.degree == 1
        if operands and keeps_signs and all(possible[tensor][0] >= 0 for tensor in operands):
            low = max(low, 0)
        if operands and (operator.scale is Scale.SAME or operator.rounds_operand):
            high = min(high, max(0, *(possible[tensor][1] for tensor in operands)))
        possible.update(dict.fromkeys(node.outputs, (low, high)))
    return possible


def with_headroom(
    graph: Graph, ranges: Mapping[Tensor, Range], masks: Iterable[Tensor]
) -> dict[Tensor, Range]:
    """`masks` are constants of minus infinity. They saturate, so before a softmax the range must go lower."""
    widened = dict(ranges)
    for range_ in dict.fromkeys(ranges[mask] for mask in masks if mask in ranges):
        softmaxes = [n for member in range_.tensors for n in graph.consumers[member] if n.op == "SOFTMAX"]
        gaps = [math.log(n.output.shape[-1] / MASKED_SHARE) / n.attrs["beta"] for n in softmaxes]
        if gaps:
            widened.update(dict.fromkeys(range_.tensors, dataclasses.replace(range_, headroom=max(gaps))))
    return widened
