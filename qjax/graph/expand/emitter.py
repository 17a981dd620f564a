"""Writes out nodes over other operands than their own, and works out at once what is constant."""

import dataclasses
from collections.abc import Hashable, Sequence

from ...core.operator import Family
from ...ops.registry import OPERATORS
from .. import limits
from ..abstract import result_shapes, shape_key
from ..builder import Builder, swapped
from ..folding import LARGEST_FOLDED, evaluated, with_constants
from ..ir import Node, Tensor
from ..state import with_updates
from ..verify import is_hybrid
from . import recurrent
from .sequences import Sequences

LARGEST_FILLED = 2**20
"""Elements. A constant is not worked out if it has more, and more than its operands."""


@dataclasses.dataclass
class Known:
    """What is worked out once for all the steps of a model's loops, and what that has cost."""

    arithmetic: str
    shapes: dict[Hashable, list[tuple[int, ...]]] = dataclasses.field(default_factory=dict)
    constants: dict[Hashable, list[Tensor]] = dataclasses.field(default_factory=dict)
    nodes: int = 0
    elements: int = 0

    def shapes_of(self, node: Node) -> list[tuple[int, ...]]:
        """The shapes that follow from the operands, or the stated ones if nothing follows."""
        whole, stated = with_constants(node, {}), [tensor.shape for tensor in node.outputs]
        if recurrent.is_layer(node):
            return recurrent.result_shapes(node)
        static = (whole.inputs[i] for i in node.operator.static if i < len(node.inputs))
        if node.op not in OPERATORS or any(tensor and tensor.data is None for tensor in static):
            return stated
        if node.operator.is_elementwise:
            # A counter has another value at each step, and the same shape.
            whole = swapped(whole, {t: dataclasses.replace(t, data=None) for t in whole.inputs if t})
        if is_hybrid(whole):
            floats = {
                t: Tensor(t.name, t.shape, "float32") for t in whole.inputs if t and t.scale is not None
            }
            whole = swapped(whole, floats)
        key = shape_key(whole)
        if key not in self.shapes:
            self.shapes[key] = result_shapes(with_updates(whole), self.arithmetic, stated=False)[
                : len(stated)
            ]
        return self.shapes[key]


class Emitter:
    """Collects the nodes in `nodes`. Some may turn out to be unused."""

    def __init__(self, known: Known) -> None:
        self.known, self._builder = known, Builder()
        self.nodes, self.sequences = self._builder.nodes, Sequences(self._builder)

    def emit(self, node: Node, operands: Sequence[Tensor | None], suffix: str) -> list[Tensor]:
        """The results of `node` for these operands. `suffix` tells this use of it from others."""
        self.known.nodes += 1
        limits.require(self.known.nodes, 4 * limits.OPERATORS, "the operators that its loops run")
        limits.require(len(self.nodes), limits.OPERATORS, "the operators of the unrolled model")
        outputs = [dataclasses.replace(t, name=t.name + suffix, shape_signature=None) for t in node.outputs]
        use = dataclasses.replace(
            node, inputs=tuple(operands), outputs=tuple(outputs), name=node.name + suffix
        )
        if _converts_nothing(use):
            return list(use.inputs)
        if (followed := self.sequences.follow(use)) is not None:
            return [followed]
        if list(map(_layout, operands)) != list(map(_layout, node.inputs)):
            use = _with_shapes(use, self.known.shapes_of(use))
        if _is_constant(use):
            return self._constants(node, use)
        for operand in filter(None, operands):
            self.sequences.build(operand)
        self.nodes.append(use)
        return list(use.outputs)

    def _constants(self, node: Node, use: Node) -> list[Tensor]:
        """Steps that work out the same constant share it, so weights stay one parameter."""
        key = node, *map(_contents, use.inputs)
        if key not in self.known.constants:
            self.known.elements += sum(tensor.size for tensor in use.outputs)
            limits.require(
                self.known.elements, limits.TENSOR_ELEMENTS, "the elements of its computed constants"
            )
            self.known.constants[key] = list(evaluated(use, self.known.arithmetic).values())
        return self.known.constants[key]


def _layout(tensor: Tensor | None) -> Hashable:
    return tensor and (tensor.shape, tensor.data is None)


def _contents(tensor: Tensor | None) -> Hashable:
    if tensor is None or tensor.data is None or tensor.size > LARGEST_FOLDED:
        return tensor
    return tensor.shape, tensor.data.tobytes()


def _with_shapes(node: Node, shapes: Sequence[tuple[int, ...]]) -> Node:
    for tensor, shape in zip(node.outputs, shapes, strict=True):
        limits.require_shape(shape, tensor.name)
    outputs = [dataclasses.replace(t, shape=shape) for t, shape in zip(node.outputs, shapes, strict=True)]
    return dataclasses.replace(node, outputs=tuple(outputs))


def _converts_nothing(node: Node) -> bool:
    """It dequantized weights, which are floats now."""
    is_conversion = node.operator.family in (Family.CONVERSION, Family.CAST)
    return is_conversion and all(tensor.dtype == "float32" for tensor in node.tensors)


def _is_constant(node: Node) -> bool:
    operator = node.operator
    if operator.family is Family.SHAPE:
        return True
    operands = list(filter(None, node.inputs))
    if node.op not in OPERATORS or operator.family is Family.BUFFER or any(t.data is None for t in operands):
        return False
    room = max(LARGEST_FILLED, sum(tensor.size for tensor in operands))
    return all(t.scale is None for t in node.tensors) and all(t.size <= room for t in node.outputs)
