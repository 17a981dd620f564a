"""Takes a graph through a format's table of rules, and refuses all that the format lacks at once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from qjax.core.operator import Call
from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Tensor
from qjax.graph.folding import with_constants
from qjax.graph.state import handle_of, stalls, with_updates
from qjax.graph.verify import verify_runnable
from qjax.ops.registry import lookup

from .builder import Builder, Inexpressible, Operand, Value
from .equations import replay

Rule = Callable[..., Any]
"""From a builder, an operator's name, its `Call` and its operands to its result, or a list of them."""

FUNCTIONS_OF_ONE = (
    *("ABS", "DEQUANTIZE", "ELU", "EXP", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG", "LOGISTIC", "QUANTIZE"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "RSQRT", "SQRT", "TANH"),
)
"""A table of their results can stand for them."""

Refusals = dict[Node, str]
_PLACES_SHOWN = 3


def call_of(node: Node, arithmetic: str) -> Call:
    inputs = tuple(tensor and tensor.spec for tensor in node.inputs)
    return Call(node.attrs, inputs, tuple(tensor.spec for tensor in node.outputs), arithmetic)


def from_definition(builder: Builder, op: str, call: Call, *operands: Operand) -> list[Operand]:
    """The rule that suits any operator: its own code, replayed."""
    return replay(builder, functools.partial(lookup(op).evaluate, call), *operands)


def table_of(op: str, call: Call, *operands: np.ndarray) -> np.ndarray:
    """What an elementwise operator gives for these values."""
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return np.asarray(jax.jit(lambda *arrays: lookup(op).evaluate(call, *arrays)[0])(*operands))


def unrunnable(graph: Graph) -> Refusals:
    """The nodes that qjax itself cannot compute."""
    refusals = {}
    for node in graph.nodes:
        try:
            verify_runnable(graph, [node])
        except QjaxError as error:
            refusals[node] = str(error).removeprefix(f"{node.place}: ")
    return refusals


def refuse(format_name: str, refusals: Refusals) -> None:
    """Raise one error for all of `refusals`, if there are any."""
    places: dict[tuple[str, str], list[str]] = {}
    for node, reason in refusals.items():
        places.setdefault((node.op, reason), []).append(" ".join(filter(None, (node.source, node.name))))
    lines = [f"{format_name} cannot express {', '.join(dict.fromkeys(op for op, _ in places))}:"]
    for (op, reason), where in places.items():
        more = f" and {len(where) - _PLACES_SHOWN} more" * (len(where) > _PLACES_SHOWN)
        lines.append(f"  {op} at {', '.join(where[:_PLACES_SHOWN])}{more}: {reason}")
    lines.append("Change these layers, or save a .tflite file, which holds every operator")
    if places:
        raise QjaxError("\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines))


def lower(
    graph: Graph,
    builder: Builder,
    rules: Mapping[str, Rule],
    format_name: str,
    inputs: Sequence[Operand],
    state: Mapping[str, Operand],
) -> tuple[list[Operand], dict[str, Operand]]:
    """The outputs of `graph`, and its state after the call."""
    folded, keys, state = graph.folded, graph.memory.keys, dict(state)
    values: dict[Tensor, Any] = dict(zip(graph.inputs, inputs, strict=True))
    values.update({tensor: state[keys[tensor]] for tensor in graph.variables})
    refusals = unrunnable(graph)

    def read(tensor: Tensor) -> Operand:
        return values[tensor] if tensor in values else np.asarray(folded.get(tensor, tensor).data)

    def shaped(x: Operand, tensor: Tensor) -> Operand:
        return builder.reshape(x, tensor.shape) if isinstance(x, Value) else x.reshape(tensor.shape)

    def results_of(node: Node) -> Any:
        operands = [tensor and read(tensor) for tensor in node.inputs]
        if node.op == "VAR_HANDLE":
            return [handle_of(node)]
        if node.op == "READ_VARIABLE":
            return shaped(state[keys[operands[0]]], node.output)
        if node.op == "ASSIGN_VARIABLE":
            key = keys[operands[0]]
            state[key] = shaped(operands[1], graph.memory.tensors[key])
        if node.op in ("ASSIGN_VARIABLE", "CALL_ONCE"):
            return []
        if node.op in ("IF", "WHILE") or stalls(node):
            raise Inexpressible("qjax writes control flow only to .tflite, .cc and .stablehlo files")
        constant = not any(isinstance(x, Value) for x in operands) and node.op != "DEQUANTIZE"
        empty = any(x is not None and not x.size for x in (*operands[:1], *node.outputs))
        rule = from_definition if constant or empty else rules.get(node.op, from_definition)
        return rule(builder, node.op, call_of(node, graph.arithmetic), *operands)

    for node in graph.nodes:
        if not folded.keys().isdisjoint(node.outputs):
            continue
        defined, results = node, None
        if node not in refusals:
            defined = with_updates(with_constants(node, folded))
            try:
                results = results_of(defined)
            except (Inexpressible, QjaxError) as error:
                refusals[node] = str(error)
        if results is None:
            results = [builder.placeholder(tensor.shape, tensor.dtype) for tensor in defined.outputs]
        values.update(zip(defined.outputs, results if isinstance(results, list) else [results], strict=True))
    refuse(format_name, {node: refusals[node] for node in graph.nodes if node in refusals})
    state.update({keys[tensor]: values[tensor] for tensor in graph.variables})
    return [read(tensor) for tensor in graph.outputs], state
