"""Finds the arithmetic with constants that lies between a model's pixels and a layer."""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ...core.operator import Family
from ...fixedpoint.scales import namespace
from ...graph import Graph, Node, Tensor
from ...graph.interpret import float_step
from ...typing import Array
from ..rules import operands as on

_MOVING = (Family.RESHAPE, Family.REARRANGE, Family.SLICE, Family.GATHER)


@dataclasses.dataclass(frozen=True)
class Step:
    """`x op constant`. "SUB_FROM" takes `x` from the constant."""

    op: str
    constant: Tensor


@dataclasses.dataclass(frozen=True)
class Affine:
    """`factor * x + offset`, with a number for each channel, as a function of the constants of its steps."""

    steps: Sequence[Step]
    positions: Sequence[np.ndarray]
    """For each step, where in its flat constant each channel's number is."""

    @property
    def constants(self) -> list[Tensor]:
        return [step.constant for step in self.steps]

    @property
    def has_offset(self) -> bool:
        return any(step.op not in ("MUL", "DIV") for step in self.steps)

    def __call__(self, *constants: Array) -> tuple[Array, Array]:
        xp, channels = namespace(*constants), len(self.positions[0])
        factor, offset = xp.ones(channels, constants[0].dtype), xp.zeros(channels, constants[0].dtype)
        for step, positions, constant in zip(self.steps, self.positions, constants, strict=True):
            value = constant.reshape(-1)[positions] if constant.size > 1 else constant.reshape(1)
            if step.op in ("MUL", "DIV"):
                value = value if step.op == "MUL" else 1 / value
                factor, offset = factor * value, offset * value
            elif step.op == "SUB_FROM":
                factor, offset = -factor, value - offset
            else:
                offset = offset + value if step.op == "ADD" else offset - value
        return factor, offset

    def now(self) -> tuple[np.ndarray, np.ndarray]:
        """The factors and offsets that the model was traced with."""
        with np.errstate(all="ignore"):
            factor, offset = self(*(constant.data.astype(np.float64) for constant in self.constants))
        return np.asarray(factor), np.asarray(offset)


@dataclasses.dataclass(frozen=True)
class Chain:
    """Nodes that each read the one before. The first does arithmetic, and the others that or move values."""

    nodes: Sequence[Node]

    @property
    def start(self) -> Tensor:
        return computed(self.nodes[0])

    @property
    def arithmetic(self) -> list[Node]:
        return [node for node in self.nodes if steps_of(node)]

    @property
    def without_last_moves(self) -> "Chain":
        return Chain(self.nodes[: self.nodes.index(self.arithmetic[-1]) + 1])

    def affine(self, depth: int) -> Affine | None:
        """What it does to rows of `depth` elements of its result, if that is the same for all rows."""
        steps, positions = [], []
        for index, node in enumerate(self.nodes):
            for step in steps_of(node):
                found = _positions(step.constant, node.output, self.nodes[index + 1 :], depth)
                if found is None:
                    return None
                steps.append(step)
                positions.append(found)
        return Affine(steps, positions)


def computed(node: Node) -> Tensor:
    return next(tensor for tensor in node.inputs if tensor is not None and tensor.data is None)


def _has_one_operand(node: Node) -> bool:
    return sum(tensor is not None and tensor.data is None for tensor in node.inputs) == 1


def steps_of(node: Node) -> list[Step]:
    """What a node does, if it only scales and shifts."""
    if not _has_one_operand(node) or node.attrs.get("activation") != "NONE":
        return []
    x = computed(node)
    if x.shape != node.output.shape or x.dtype.kind != "f":
        return []
    if node.op == "DEPTHWISE_CONV_2D" and x is node.inputs[0] and on.kernel(node) == (1, 1):
        bias = on.bias(node)
        return [Step("MUL", on.weights(node)), *([] if bias is None else [Step("ADD", bias)])]
    if node.op in ("ADD", "SUB", "MUL", "DIV") and x is node.inputs[0]:
        return [Step(node.op, node.inputs[1])]
    if node.op in ("ADD", "SUB", "MUL"):
        return [Step("SUB_FROM" if node.op == "SUB" else node.op, node.inputs[0])]
    return []


def _moves(node: Node) -> bool:
    is_moving = node.operator.family in _MOVING or node.op == "PAD"
    return is_moving and _has_one_operand(node) and node.inputs[0].data is None


def chain_before(graph: Graph, layer: Node) -> Chain | None:
    """All the arithmetic that leads to a layer. Padding may follow that, and not lie within it."""
    nodes: list[Node] = []
    node = graph.producers.get(layer.inputs[0])
    while node is not None and (steps_of(node) or _moves(node)):
        if node.op == "PAD" and any(map(steps_of, nodes)):
            break
        nodes.insert(0, node)
        node = graph.producers.get(computed(node))
    while nodes and not steps_of(nodes[0]):
        del nodes[0]
    return Chain(nodes) if nodes else None


def inputs_behind(
    graph: Graph, inputs: Collection[Tensor], may_pass: Callable[[Node], bool]
) -> dict[Tensor, Tensor]:
    """For each tensor that holds the values of one of `inputs` in their own units, that input."""
    found = {tensor: tensor for tensor in inputs}
    for node in graph.nodes:
        operands = {found.get(t) for t in node.inputs if t is not None and t.data is None}
        keeps_values = node.operator.keeps_scale or node.operator.family is Family.CAST
        if keeps_values and len(operands) == 1 and (source := operands.pop()) and may_pass(node):
            found.update(dict.fromkeys(node.outputs, source))
    return found


def _positions(constant: Tensor, result: Tensor, later: Sequence[Node], depth: int) -> np.ndarray | None:
    """Follows the elements of a constant through the `later` nodes. They count from 1, so that padding is 0."""
    if constant.size == 1:
        return np.zeros(depth, np.int32)
    numbers = np.arange(1, constant.size + 1, dtype=np.float32).reshape(constant.shape)
    moved: Array = np.broadcast_to(numbers, result.shape)
    for node in later:
        if not steps_of(node):
            (moved,) = float_step(node, [moved, *(tensor.data for tensor in node.inputs[1:])])
    rows = np.asarray(moved).reshape(-1, depth)
    first = rows.max(axis=0)
    return first.astype(np.int32) - 1 if first.all() and ((rows == first) | (rows == 0)).all() else None
