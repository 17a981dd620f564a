"""Which tensors share a scale, and how scales bound one another."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping

from ...core.operator import ACTIVATIONS
from ...graph import Graph, Node, Tensor
from ...targets import Target
from .plan import Range, ScaleBound, Tie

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
        return node.operator.keeps_scale

    def scale_bounds(self, node: Node) -> list[ScaleBound]:
        # The target's bound is strict, and scales are rounded to float32.
        limit = min(node.operator.max_gain, 0.999 * self.target.scales.max_ratio.get(node.op, math.inf))
        operands = real_operands(node)
        if math.isinf(limit) or not operands:
            return []
        products = [operands[:2]] if node.operator.is_product else [[operand] for operand in operands]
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

    def ranges(self, graph: Graph, bounds_of: Callable[[Node], list[ScaleBound]]) -> dict[Tensor, Range]:
        """Each range is named after its first computed member."""
        order = {tensor: (tensor.data is not None, index) for index, tensor in enumerate(graph.tensors)}
        ranges, possible = {}, _possible_values(graph)
        for group in dict.fromkeys(self.of[tensor] for tensor in graph.tensors if tensor in self.of):
            members = tuple(sorted(order.keys() & group.members, key=order.__getitem__))
            producers = dict.fromkeys(graph.producers[m] for m in members if m in graph.producers)
            bounds = tuple(bound for node in producers for bound in bounds_of(node))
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
        operator, operands = node.operator, real_operands(node)
        clamp = ACTIVATIONS[node.attrs.get("activation", "NONE") if operator.fuses_activation else "NONE"]
        low, high = max(clamp[0], operator.bounds[0]), min(clamp[1], operator.bounds[1])
        keeps_signs = operator.combines != "sum" and operator.degree == 1
        if operands and keeps_signs and all(possible[tensor][0] >= 0 for tensor in operands):
            low = max(low, 0)
        if operands and (operator.keeps_scale or operator.rounds_operand):
            high = min(high, max(0, *(possible[tensor][1] for tensor in operands)))
        possible.update(dict.fromkeys(node.outputs, (low, high)))
    return possible


def with_ties(ranges: Mapping[Tensor, Range], ties: Mapping[Tensor, Tie]) -> dict[Tensor, Range]:
    tied = dict(ranges)
    for tensor, tie in ties.items():
        source = None if tie.source is None else ranges[tie.source]
        if source is not None and source.fixed is not None:
            (scale, zero_point), limits = source.fixed, source.tensors[0].spec.limits
            factor = (scale * max(abs(limit - zero_point) for limit in limits)) ** tie.degree
            tie = Tie(tie.low * factor, tie.high * factor)
        tied.update(dict.fromkeys(ranges[tensor].tensors, dataclasses.replace(ranges[tensor], tie=tie)))
    return tied


def with_headroom(
    graph: Graph, ranges: Mapping[Tensor, Range], masks: Iterable[Tensor], replaced: Mapping[str, Node]
) -> dict[Tensor, Range]:
    """`masks` are constants of minus infinity. They saturate, so before a softmax the range must go lower.

    `replaced` has the softmaxes that a form stands for, by the name of their operand.
    """
    widened = dict(ranges)
    for range_ in dict.fromkeys(ranges[mask] for mask in masks if mask in ranges):
        readers = [node for tensor in range_.tensors for node in graph.consumers[tensor]]
        softmaxes = [node for node in readers if node.op == "SOFTMAX"]
        softmaxes += [replaced[tensor.name] for tensor in range_.tensors if tensor.name in replaced]
        gaps = [math.log(node.output.shape[-1] / MASKED_SHARE) / node.attrs["beta"] for node in softmaxes]
        if gaps:
            widened.update(dict.fromkeys(range_.tensors, dataclasses.replace(range_, headroom=max(gaps))))
    return widened
