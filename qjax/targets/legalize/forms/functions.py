"""Operators that a target lacks: division, roots and sines, from int16 arithmetic and int8 tables; and gathers."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ....graph import Graph, Node, Tensor
from ....graph.builder import around
from ....graph.names import Names
from ...definition import Target
from ...report import Rewrite
from ..search import runs_in
from .builder import INT16, FormBuilder, Limit, Notes, Span
from .rows import OVERSHOOT, inverse_root, rough_inverse_root

_ANGLE = Limit(
    2**14 * math.pi,
    "the angle of a sine or cosine reaches {} radians, where one step of int16 is over a quarter of a turn",
    "give the model the angle modulo 2 pi, or look the sines up in a constant table",
)
_POSITION = Limit(
    np.iinfo(INT16).max,
    "a position that is both an index and the angle of a sine reaches {}, which int16 cannot hold",
    "give the model the position twice, in one input for the index and in another for the angle",
)
_SMALL_ANGLE = 2**5 * math.pi
"""Below it, int16 has steps to spare, and a fold may fill its whole range."""
_SINE = (0.9996949, -0.1656700, 0.0075134)
"""The odd polynomial that is within 7e-5 of the sine, up to a right angle."""
_SINUSOIDS = ("SIN", "COS")
_TINY = 1e-30


class _Builder(FormBuilder):
    """Builds one form. It knows the graph, since some forms need the nodes before them in int16 too."""

    def __init__(self, node: Node, names: Names, graph: Graph, dtype: np.dtype) -> None:
        super().__init__(node, names, Notes())
        self.graph, self.dtype = graph, dtype
        self.widened: list[Node] = []

    def operand(self, x: Tensor) -> Tensor:
        """An input of the model takes the type of its first reader, which must not be a step in int16."""
        return self.in_own_type(x) if x in self.graph.inputs else x

    def in_own_type(self, x: Tensor) -> Tensor:
        """`x` in the type of the node that the form replaces."""
        if self.dtype == INT16:
            return x
        return self.noted(self.op("RESHAPE", (x, self.integers(x.shape)), x.shape), self.dtype)

    def inverse_root(self, x: Tensor) -> Tensor:
        """Within 5% for int8, and within 1% for int16. A step of Newton's method squares that error."""
        form = inverse_root if self.dtype == INT16 else rough_inverse_root
        return form(self, x, Span(0, 1, x.name, 1))[0]


def _quotient(b: _Builder, node: Node) -> Tensor:
    dividend, divisor = map(b.operand, node.inputs)
    root = b.inverse_root(b.step("ABS", divisor))
    estimate = b.step("MUL", root, root)
    # With an exact estimate this is the divisor's sign, so it gives both the sign and the error.
    unit = b.step("MUL", divisor, estimate, span=Span(-OVERSHOOT, OVERSHOOT))
    sign = b.step("MUL", unit, 4.0, span=Span(-1, 1), activation="RELU_N1_TO_1")
    correction = b.step("SUB", b.step("ADD", sign, sign, span=Span(-2, 2)), unit, span=Span(-2, 2))
    return b.step("MUL", dividend, b.step("MUL", estimate, correction), activation=node.attrs["activation"])


def _square_root(b: _Builder, node: Node) -> Tensor:
    b.widened += _sum_of_squares(b.graph, node.inputs[0])
    x = b.step("MAXIMUM", b.operand(node.inputs[0]), _TINY)
    inverse = b.inverse_root(x)
    root = b.step("MUL", x, inverse, span=Span(0, 1.1, x.name, 0.5))
    unit = b.step("MUL", root, inverse, span=Span(0, OVERSHOOT))
    correction = b.step("ADD", b.step("MUL", unit, -0.5, span=Span(-1, 0)), 1.5, span=Span(0, 1.5))
    return b.step("MUL", root, correction)


def _squared(node: Node | None) -> Tensor | None:
    return node.inputs[0] if node and node.op == "MUL" and node.inputs[0] is node.inputs[1] else None


def _is_sum(node: Node | None) -> bool:
    return node is not None and node.op == "ADD" and node.attrs["activation"] == "NONE"


def _sum_of_squares(graph: Graph, total: Tensor) -> list[Node]:
    """The squares that make up `total`, and their sums. In int8 they would leave a root only 16 values."""
    found: dict[Node, None] = {}
    waiting = [graph.producers.get(total)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and (_is_sum(node) or _squared(node)):
            found[node] = None
            waiting += map(graph.producers.get, node.inputs) if _is_sum(node) else []
    return list(found) if any(map(_squared, found)) else []


def _sides(graph: Graph, node: Node) -> list[Tensor] | None:
    """`a` and `b`, if the node is the root of `a * a + b * b`."""
    total = graph.producers.get(node.inputs[0])
    if total is None or not _is_sum(total):
        return None
    sides = [side for x in total.inputs if (side := _squared(graph.producers.get(x))) is not None]
    return sides if len(sides) == 2 else None


def _magnitude(b: _Builder, node: Node) -> Tensor:
    """CORDIC: the vector is turned towards an axis, by half the angle each time. No square halves the precision."""
    first, second = (b.step("ABS", b.operand(side)) for side in _sides(b.graph, node) or ())
    along, across = b.step("ADD", first, second), b.step("ABS", b.step("SUB", first, second))
    gain = math.cos(math.pi / 4)
    *turns, last = (math.pi / 2**halvings for halvings in (3, 4, 5))
    for angle in turns:
        slope, gain = math.tan(angle), gain * math.cos(angle)
        left = b.step("ABS", b.step("SUB", across, b.step("MUL", along, slope)))
        along, across = b.step("ADD", along, b.step("MUL", across, slope)), left
    # What is left of the angle shortens the result by up to 0.5%. This splits the difference.
    gain *= 2 / (1 + math.cos(last))
    parts = b.step("MUL", along, gain * math.cos(last)), b.step("MUL", across, gain * math.sin(last))
    return b.step("ADD", *parts)


def _sinusoid(b: _Builder, node: Node) -> Tensor:
    """The cosine is symmetric about each multiple of pi, so the angle is folded in half until it is below pi."""
    b.widened += _angle(b.graph, node.inputs[0])
    angle = b.step("ABS", b.step("ADD", node.inputs[0], -math.pi / 2) if node.op == "SIN" else node.inputs[0])
    b.notes.limits[angle.name] = _ANGLE
    largest, middle = Span(0, 1, angle.name, 1), _ANGLE.largest / 2
    while middle >= _SMALL_ANGLE:
        # This fold leaves smaller angles as they are. The excess is below both bounds, and so below their mean.
        beyond = largest.power(0.5, math.sqrt(middle))
        excess = b.step("ADD", angle, -middle, span=beyond, activation="RELU")
        angle = b.step("SUB", angle, b.step("ADD", excess, excess, span=beyond.power(1, 2)), span=largest)
        middle /= 2
    while middle > 0.75 * math.pi:
        angle = b.step("ABS", b.step("ADD", angle, -middle, span=Span(-middle, middle)), span=Span(0, middle))
        middle /= 2
    # The last fold, about pi itself, changed the sign.
    x = b.step("ADD", angle, -middle, span=Span(-middle, middle))
    square, (first, third, fifth) = b.step("MUL", x, x, span=Span(0, middle**2)), _SINE
    inner = b.step("ADD", b.step("MUL", square, fifth, span=Span(0, 0.02)), third, span=Span(-0.17, 0))
    outer = b.step("ADD", b.step("MUL", square, inner, span=Span(-0.37, 0)), first, span=Span(0, 1))
    return b.step("MUL", x, outer, span=Span(-1, 1))


def _angle(graph: Graph, angle: Tensor) -> list[Node]:
    """The nodes that scale, shift and move a position into an angle, or the layer that computes it."""
    found: dict[Node, None] = {}
    waiting = [angle]
    while waiting:
        node = graph.producers.get(waiting.pop())
        if node is None or node in found or node.output.dtype.kind != "f":
            continue
        operator = node.operator
        if operator.weights is not None:
            found[node], (position, axis) = None, operator.weights
            is_scaling = node.inputs[position].size == node.inputs[position].shape[axis]
            waiting += [node.inputs[operator.data]] if is_scaling else []
        elif operator.keeps_scale or (operator.is_elementwise and operator.combines):
            found[node] = None
            waiting += filter(None, node.inputs)
    return list(found)


def _positions(graph: Graph, dtype_of: Callable[[Node], np.dtype]) -> set[Node]:
    """The casts of indices that are read only for the angles of quantized sines."""
    sines = [node for node in graph.nodes if node.op in _SINUSOIDS and dtype_of(node).kind != "f"]
    readers = {*sines, *(step for node in sines for step in _angle(graph, node.inputs[0]))}
    casts = (node for node in graph.nodes if node.op == "CAST" and node.inputs[0].dtype == np.int32)
    real = (node for node in casts if node.output.dtype.kind == "f" and node.output not in graph.outputs)
    return {node for node in real if readers.issuperset(graph.consumers[node.output])}


def _gathered_rows(b: _Builder, node: Node) -> Tensor:
    """An NPU looks up only whole rows of a table."""
    x, indices = node.inputs
    _, outer, size, inner = around(x.shape, node.attrs["axis"] % len(x.shape))
    table = b.reshape(b.transpose(b.reshape(x, (1, outer, size, inner)), (0, 2, 1, 3)), (size, outer * inner))
    rows = b.op("GATHER", (table, indices), (*indices.shape, outer * inner))
    columns = b.transpose(b.reshape(rows, (1, indices.size, outer, inner)), (0, 2, 1, 3))
    return b.reshape(columns, node.output.shape)


def _through_int16(b: _Builder, node: Node, notes: Notes) -> list[Node]:
    """A position that is an index too, cast to a real number by way of int16. The planner then needs no float."""
    position, short, long = node.inputs[0], np.iinfo(INT16), np.iinfo(np.int32)
    for op, end, farthest in (("MAXIMUM", short.min, long.min), ("MINIMUM", short.max, long.max)):
        bound = b.integers([end])
        notes.unclipped[bound.name] = np.array([farthest], np.int32)
        position = b.binary(op, position, bound)
    narrow = b.op("CAST", [position], position.shape, like=Tensor("", (), INT16))
    notes.limits[narrow.name] = _POSITION
    return [*b.nodes, dataclasses.replace(node, inputs=(narrow,))]


Form = tuple[Callable[[_Builder, Node], Tensor], str]


def _form_of(graph: Graph, node: Node) -> Form | None:
    if node.op == "GATHER" and node.attrs["axis"] and not node.attrs["batch_dims"]:
        is_computed = all(x.data is None for x in node.inputs)
        return (_gathered_rows, "a lookup of rows, between two transposes") if is_computed else None
    if node.op == "DIV" and node.inputs[1].data is None:
        return _quotient, "a product with the square of an inverse square root, in int16"
    if node.op == "SQRT" and _sides(graph, node):
        return _magnitude, "turns of the vector towards an axis, in int16"
    if node.op == "SQRT":
        return _square_root, "a product with the inverse square root, in int16"
    return (_sinusoid, "a polynomial of the folded angle, in int16") if node.op in _SINUSOIDS else None


def with_functions(
    graph: Graph,
    target: Target,
    dtype_of: Callable[[Node], np.dtype],
    is_named: Callable[[Node], bool],
    notes: Notes,
) -> tuple[Graph, list[Rewrite]]:
    """A float graph with the same meaning, and what was changed. What the planner must know is added to `notes`.

    `dtype_of` gives the type that is asked of a node, and `is_named` whether a pattern asks for it.
    """
    names = Names(taken=[*(tensor.name for tensor in graph.tensors), *(node.name for node in graph.nodes)])
    nodes, rewrites = [], []
    positions = _positions(graph, dtype_of) if "CAST" in target.operators else set()
    for node in graph.nodes:
        if node in positions:
            nodes += _through_int16(_Builder(node, names, graph, INT16), node, notes)
            continue
        form = _form_of(graph, node) if node.outputs and node.output.dtype.kind == "f" else None
        if (
            form is None
            or dtype_of(node).kind == "f"
            or runs_in(node, dtype_of(node), target, graph.producers)
        ):
            nodes.append(node)
            continue
        b = _Builder(node, names, graph, dtype_of(node))
        b.in_own_type(form[0](b, node))
        if not all(
            runs_in(new, b.notes.types.get(new.output.name, b.dtype), target, graph.producers)
            for new in b.nodes
        ):
            nodes.append(node)
            continue
        *steps, last = b.nodes
        nodes += [*steps, dataclasses.replace(last, outputs=node.outputs, name=node.name, alias=node.alias)]
        notes.types |= b.notes.types
        notes.spans |= b.notes.spans
        notes.narrowed |= b.notes.narrowed
        notes.limits |= b.notes.limits
        for earlier in b.widened:
            is_open = not is_named(earlier) and dtype_of(earlier).kind != "f"
            if is_open and runs_in(earlier, INT16, target, graph.producers):
                notes.types.setdefault(earlier.output.name, INT16)
        notes.types[node.output.name] = b.dtype
        message = f"{target.name} has no such {node.op} in {b.dtype}; it became {form[1]}"
        rewrites.append(Rewrite(node.op, "operator", message, node.source, node.name))
    return (graph.replace(nodes=nodes).without_unused() if rewrites else graph), rewrites
