"""A logarithm in stages, for an argument that spans more than 16 bits hold, such as a sound's power.

Each stage computes the argument again with a larger gain, saturates what is too loud for it, and takes the
logarithm of a band of `RATIO` to 1. The bands lie end to end, so their logarithms add up to the whole.
"""

import dataclasses
import math

import numpy as np

from ...core.operator import ACTIVATIONS, Family
from ...graph import Graph, Node, Tensor
from ...graph.builder import Builder, swapped

STAGED = "staged"
"""The kind of decision. Its value is the top of the first band and the number of bands, as in "0.5_4"."""

RATIO = 32.0
_SATURATES = "RELU_N1_TO_1"
HEADROOM = 8.0
"""A term of a sum saturates at this multiple of the band's top, so that small weights still reach the top."""


@dataclasses.dataclass(frozen=True)
class Argument:
    """The nodes that compute a logarithm's argument as a sum of terms that are never negative."""

    nodes: list[Node]
    degrees: dict[Tensor, float]
    """Where the argument is `c` times as large, each tensor is `c ** degree` times."""
    starts: list[Tensor]
    """What the nodes read: amplitudes, or terms of the sum."""
    gain: float
    """The least that the argument gets from one term of size 1 under the largest weight of a sum."""


def argument_of(graph: Graph, logarithm: Node) -> Argument:
    degrees, starts = {logarithm.inputs[0]: 1.0}, []
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if node.output in degrees and node.output not in starts and _scales_with_operands(node):
            nodes.insert(0, node)
            for tensor in _activations(node):
                degrees[tensor] = degrees[node.output] / _power(node)
                if _drops_sign(node):
                    starts.append(tensor)
    computed = {tensor for node in nodes for tensor in node.outputs}
    starts = [tensor for tensor in degrees if tensor not in computed]
    gains = dict.fromkeys(starts, 1.0)
    for node in nodes:
        gains[node.output] = min(gains[tensor] for tensor in _activations(node)) ** _power(node) * _gain(node)
    return Argument(nodes, degrees, starts, gains[logarithm.inputs[0]])


def _activations(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor is not None and tensor.data is None]


def _factors(node: Node) -> Tensor | None:
    """The constant that a node multiplies by."""
    constants = [t for t in node.inputs[:2] if t is not None and t.data is not None]
    return constants[0] if node.operator.is_product and constants else None


def _is_square(node: Node) -> bool:
    return node.op == "SQUARE" or (node.op == "MUL" and node.inputs[0] is node.inputs[1])


def _drops_sign(node: Node) -> bool:
    return _is_square(node) or node.op == "ABS"


def _power(node: Node) -> float:
    return 2 if _is_square(node) else 1


def _scales_with_operands(node: Node) -> bool:
    """Whether a node keeps the order of values that are not negative, and takes a factor through."""
    operator, factors = node.operator, _factors(node)
    if len(node.outputs) > 1 or np.isfinite(ACTIVATIONS[node.attrs.get("activation", "NONE")][1]):
        return False
    if any(tensor.dtype.kind != "f" for tensor in _activations(node)):
        return False
    if factors is not None:
        is_linear = len(_activations(node)) == 1 and operator.family is not Family.RECURRENT
        return is_linear and bool(factors.data.any() and (factors.data >= 0).all())
    is_sum = node.op == "ADD" or node.op == "MEAN" or node.op == "SUM"
    is_move = operator.keeps_scale and operator.family is not Family.CLAMP
    return is_sum or is_move or _drops_sign(node)


def _gain(node: Node) -> float:
    factors = _factors(node)
    if factors is None:
        averages = node.op == "MEAN"
        return node.output.size / node.inputs[0].size if averages else 1.0
    peaks = factors.data
    if node.operator.weights is not None:
        rows = np.moveaxis(factors.data, node.operator.weights[1], 0)
        peaks = rows.reshape(len(rows), -1).max(axis=1)
    return float(peaks[peaks > 0].min())


def in_stages(graph: Graph, logarithm: Node, top: float, count: int) -> tuple[Graph, dict[Node, str]]:
    """The graph with `count` stages for a logarithm whose argument stays below `top`, and their nodes' formats."""
    argument, b = argument_of(graph, logarithm), Builder(source=logarithm.source)
    has_sums = any(node.operator.weights or node.operator.axes is not None for node in argument.nodes)
    # A stage's terms saturate at 1, where the argument is `full` times the top of its band.
    full = (HEADROOM if has_sums else 1.0) / argument.gain
    total = None
    # Compilers build an 8-bit table as the runtimes do, and a 16-bit one differently.
    tables: set[Node] = set()
    for stage in range(count):
        b.layer = f"{logarithm.output.name}/stage_{stage}"
        band = b.binary(
            "MUL", _scaled(b, argument, logarithm, RATIO**stage / (top * full)), full, activation=_SATURATES
        )
        part = b.op("LOG", [b.binary("MAXIMUM", band, 1 / RATIO)], band.shape)
        tables.update(b.nodes[-2:])
        total = part if total is None else b.binary("ADD", total, part)
    offset = b.constant([math.log(top)])
    b.add("ADD", [total, offset], logarithm.outputs, name=logarithm.name)
    formats = {node: "int8" if node in tables else "int16" for node in b.nodes}
    nodes = [new for node in graph.nodes for new in (b.nodes if node is logarithm else [node])]
    return graph.replace(nodes=nodes).without_unused(), formats


def _scaled(b: Builder, argument: Argument, logarithm: Node, gain: float) -> Tensor:
    """The argument times `gain`, as far as no term saturates."""
    copies = {
        t: b.binary("MUL", t, gain ** argument.degrees[t], activation=_SATURATES) for t in argument.starts
    }
    for node in argument.nodes:
        factor = gain ** argument.degrees[node.output]

        def scaled(values: np.ndarray, factor: float = factor) -> np.ndarray:
            return values * factor

        # A constant that is added or compared is in the result's units.
        constants = [t for t in node.inputs if t is not None and t.data is not None and t.dtype.kind == "f"]
        offsets = {t: b.derived(scaled, t) for t in constants if t is not _factors(node)}
        copies[node.output] = dataclasses.replace(node.output, name=b.name(node.op))
        b.nodes.append(swapped(node, copies | offsets))
    return copies[logarithm.inputs[0]]
