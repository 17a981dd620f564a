"""Rewrites what would miss a target into an equivalent that does not."""

import collections
import dataclasses
from collections.abc import Callable, Container, Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ...core.operator import Family
from ...graph import Graph, Node, Tensor, fuse_conversions
from ...graph.builder import swapped
from ...graph.names import renamed_apart
from ...ops.registry import OPERATORS
from ..definition import Target
from ..report import Finding, Rewrite
from ..rules import operands as on
from ..rules.applying import breaches, violations_of
from ..rules.rule import Producers
from ..runtimes.tflite import LITERT, TFLM
from .rewrites import STRATEGIES, Strategy, apply

DEEPEST = 7
"""How many rewrites may follow one another on the way from an operator to its final form."""
MOST_ATTEMPTS = 600
"""For one operator, so that tracing stays quick where nothing helps."""

Solution = tuple[list[Node], list[str]]
"""Nodes, and the descriptions of the rewrites that gave them."""


def fit(
    graph: Graph, target: Target, dtype_of: Callable[[Node], DTypeLike], only: Container[Node] | None = None
) -> tuple[Graph, list[Rewrite]]:
    """A float graph with the same meaning that suits `target`, and what was changed.

    `dtype_of` gives the type that a node's activations will have. A node is left as it is unless every one
    of its replacements runs on the target. With `only`, so are all nodes but those.
    """

    def solve(node: Node) -> tuple[Solution, Finding] | None:
        if not is_float(node) or (only is not None and node not in only):
            return None
        dtype = np.dtype(dtype_of(node))
        # No rewrite brings a layer that stays in float to an NPU.
        return None if dtype.kind == "f" and target.npu else _improve(node, target, dtype, graph.producers)

    return with_solutions(graph, solve)


def with_solutions(
    graph: Graph, solve: Callable[[Node], tuple[Solution, Finding] | None]
) -> tuple[Graph, list[Rewrite]]:
    """The graph with each node replaced for which `solve` gives other nodes and a cause, and what was changed."""
    nodes: list[Node] = []
    rewrites = []
    for node in graph.nodes:
        if (solved := solve(node)) is None:
            nodes.append(node)
            continue
        (replacements, descriptions), cause = solved
        nodes += replacements
        message = f"{cause.message}; it became {', with '.join(dict.fromkeys(descriptions))}"
        rewrites.append(Rewrite(node.op, cause.rule, message, node.source, node.name))
    if not rewrites:
        return graph, []
    original = set(graph.nodes)
    merged = _merge_reshapes(nodes, graph.outputs, lambda node: node not in original)
    fitted = graph.replace(nodes=merged)
    # Ranges are saved under their tensors' names, so a new tensor needs one of its own.
    renamed = renamed_apart(fitted.tensors, settled=graph.tensors)
    return fitted.replace(nodes=[swapped(node, renamed) for node in merged]), rewrites


def is_float(node: Node) -> bool:
    """Whether it is an operator that qjax defines, with results that are real numbers."""
    return node.op in OPERATORS and all(tensor.dtype.kind == "f" for tensor in node.outputs)


def runs_in(node: Node, dtype: np.dtype, target: Target, producers: Producers) -> bool:
    """Whether the target runs a float node in this type, as it is or as `fit` would rewrite it."""
    if node.operator.signatures and not node.operator.takes(dtype):
        return False
    return keeps_rules(node, dtype, target, producers) or _improve(node, target, dtype, producers) is not None


def keeps_rules(node: Node, dtype: np.dtype, target: Target, producers: Producers) -> bool:
    """Whether the target runs a float node in this type as it is."""
    return not _Search(target, dtype, None, producers).faults(node)


def fuse_islands(graph: Graph, target: Target) -> Graph:
    """An integer graph, with one operator for each float sigmoid or tanh between DEQUANTIZE and QUANTIZE."""

    def gains(node: Node) -> bool:
        return target.npu and node.operator.family is Family.SIGMOID and not violations_of(node, target)[0]

    fused, old = fuse_conversions(graph, gains), set(graph.nodes)
    message = "it was float32, between DEQUANTIZE and QUANTIZE; the three became one integer operator"
    rewrites = [
        Rewrite(node.op, "type", message, node.source, node.name) for node in fused.nodes if node not in old
    ]
    return fused.replace(rewrites=(*graph.rewrites, *rewrites))


def _improve(
    node: Node, target: Target, dtype: np.dtype, producers: Producers
) -> tuple[Solution, Finding] | None:
    """First look for a form that the runtime has too. Failing that, for any that the target runs."""
    # TFLM has no uint8 operators.
    runtime = (LITERT if dtype == np.uint8 else TFLM) if target.npu else None
    strict, lenient = (_Search(target, dtype, other, producers) for other in (runtime, None))
    must_go = lenient.faults(node)
    for search in (strict, lenient) if must_go else (strict,):
        faults = must_go or search.faults(node)
        solution = search.solve(node, DEEPEST, bool(must_go)) if faults else None
        if solution is None or solution[0] == [node]:
            continue
        nodes = _merge_reshapes(solution[0], node.outputs, lambda _: True)
        outer = {*node.inputs, *node.outputs}
        if not any(search.faults(new) for new in nodes if not outer & {new.inputs[0], new.output}):
            return (nodes, solution[1]), faults[0]
    return None


class _Search:
    """Finds the shortest chain of rewrites after which no node has a fault."""

    def __init__(self, target: Target, dtype: np.dtype, runtime: Target | None, producers: Producers) -> None:
        self.producers = collections.ChainMap(dict(producers))
        self.target, self.dtype, self.runtime = target, dtype, runtime
        self.attempts = 0
        self.failed: dict[Hashable, int] = {}
        """For each form of node, the depth to which nothing was found."""

    def faults(self, node: Node) -> list[Finding]:
        integer = typed(node, self.target, self.dtype)
        producers = self.producers.new_child(typed_producers(integer, node, self.producers))
        found = violations_of(integer, self.target, scaled=False, producers=producers)[0]
        found = found or breaches(self.target.avoid, integer, producers=producers)[0]
        return found or (violations_of(integer, self.runtime, scaled=False)[0] if self.runtime else [])

    def solve(self, node: Node, depth: int, last_resort: bool) -> Solution | None:
        # A reshape to a rank that the target lacks may yet cancel against its neighbour.
        if node.op == "RESHAPE" or not self.faults(node):
            return [node], []
        form = _form(node)
        for limit in range(self.failed.get(form, 0) + 1, depth + 1):
            for strategy in STRATEGIES:
                usable = node.op in strategy.ops and (last_resort or not strategy.last_resort)
                if usable and (solution := self.attempt(strategy, node, limit - 1, last_resort)):
                    return solution
            self.failed[form] = limit
        return None

    def attempt(self, strategy: Strategy, node: Node, depth: int, last_resort: bool) -> Solution | None:
        replacements = apply(strategy, node) if self.attempts < MOST_ATTEMPTS else None
        if replacements is None:
            return None
        self.attempts += 1
        self.producers.update((tensor, new) for new in replacements for tensor in new.outputs)
        nodes, descriptions = [], [strategy.description]
        for replacement in replacements:
            solution = self.solve(replacement, depth, last_resort)
            if solution is None:
                return None
            nodes += solution[0]
            descriptions += solution[1]
        return nodes, descriptions


def _form(node: Node) -> Hashable:
    """All that a verdict on a node can depend on."""

    def outline(tensor: Tensor | None) -> Hashable:
        if tensor is None or tensor.data is None:
            return None if tensor is None else tensor.shape
        return tensor.shape, tensor.dtype.kind == "f" or tensor.data.tobytes()

    return node.op, repr(sorted(node.attrs.items())), *map(outline, (*node.inputs, *node.outputs))


def typed(node: Node, target: Target, dtype: np.dtype) -> Node:
    """A float node with the types that it will have, and placeholders for its scales and constants."""
    if dtype.kind == "f":
        return node
    operator = node.operator

    def placeholder(tensor: Tensor, own: DTypeLike, scale: float = 1.0, zero_point: int = 0) -> Tensor:
        if tensor.dtype.kind != "f":
            return tensor
        data = None if tensor.data is None else np.broadcast_to(np.zeros((), own), tensor.shape)
        return Tensor(tensor.name, tensor.shape, np.dtype(own), scale, zero_point, data=data)

    def operand(position: int, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if tensor.data is not None and operator.weights and position == operator.weights[0]:
            return placeholder(tensor, dtype if dtype == np.uint8 else np.int8)
        if position == operator.bias:
            return placeholder(tensor, np.int64 if dtype == np.int16 else np.int32)
        return placeholder(tensor, dtype)

    operands = list(node.inputs)
    if operator.bias is not None and operands[operator.bias :] == [None]:
        # `trace` gives every layer a bias.
        operands[-1] = Tensor.constant("bias", np.zeros(node.output.shape[-1], np.float32))
    result_format = target.scales.fixed_format(node, dtype) or (1.0, 0)
    inputs = tuple(operand(position, tensor) for position, tensor in enumerate(operands))
    outputs = tuple(placeholder(tensor, dtype, *result_format) for tensor in node.outputs)
    return dataclasses.replace(node, inputs=inputs, outputs=outputs)


def typed_producers(integer: Node, node: Node, producers: Producers) -> dict[Tensor, Node]:
    """Each operand of `integer`, the `typed` form of `node`, has the producer of the float one."""
    pairs = zip(integer.inputs, node.inputs, strict=True)
    return {new: producers[old] for new, old in pairs if old in producers}


def _merge_reshapes(
    nodes: Sequence[Node], outputs: Iterable[Tensor], is_new: Callable[[Node], bool]
) -> list[Node]:
    """Two reshapes in a row become one or none, where a rewrite made either."""
    needed = set(outputs)
    sources: dict[Tensor, tuple[Tensor, bool]] = {}
    aliases: dict[Tensor, Tensor] = {}
    merged = []
    for node in nodes:
        new, node = is_new(node), swapped(node, aliases)
        if node.op in on.RESHAPES:
            x, y = node.inputs[0], node.output
            source, after_new = sources.get(x, (x, False))
            if source is not x and (new or after_new):
                if source.shape == y.shape and y not in needed:
                    aliases[y] = source
                    continue
                shape = Tensor.constant(f"{y.name}/shape", y.shape, np.int32)
                node, new = Node("RESHAPE", (source, shape), (y,), {}, node.name, node.source), True
            sources[y] = node.inputs[0], new
        merged.append(node)
    kept = []
    for node in reversed(merged):
        if node.op not in on.RESHAPES or node.output in needed:
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]
