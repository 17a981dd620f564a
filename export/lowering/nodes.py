"""Takes a graph through a format's table of rules, and refuses all that the format lacks at once."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from qjax.core.operator import Call
from qjax.core.promotion import standard_promotion
from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Tensor
from qjax.graph.control import Control, control_of
from qjax.graph.folding import with_constants
from qjax.graph.interpret import interpret
from qjax.graph.names import Names
from qjax.graph.state import Handle, stalls, with_updates
from qjax.graph.verify import verify_runnable
from qjax.ops.registry import lookup

from .builder import FormatBuilder, Inexpressible, Operand, Results, Value
from .equations import replay

Rule = Callable[..., Results]
"""From a builder, an operator's name, its `Call` and its operands to its result, or a list of them."""

Refusals = dict[Node, str]
_PLACES_SHOWN = 3


def from_definition(builder: FormatBuilder, op: str, call: Call, *operands: Operand | None) -> list[Operand]:
    """The rule that suits any operator: its own code, replayed."""
    return replay(builder, functools.partial(lookup(op).evaluate, call), *operands)


def table_of(op: str, call: Call, *operands: np.ndarray) -> np.ndarray:
    """What an elementwise operator gives for these values."""
    with jax.enable_x64(True), standard_promotion():
        return np.asarray(jax.jit(lambda *arrays: lookup(op).evaluate(call, *arrays)[0])(*operands))


def unrunnable(graph: Graph) -> Refusals:
    """The nodes that qjax itself cannot compute, and why."""
    refusals = {}
    for node in graph.nodes:
        try:
            verify_runnable(graph, [node])
        except QjaxError as error:
            refusals[node] = str(error)
    return refusals


def refuse(format_name: str, refusals: Refusals) -> None:
    """Raise one error for all of `refusals`, if there are any."""
    places: dict[tuple[str, str], list[str]] = {}
    for node, message in refusals.items():
        reason = message.removeprefix(f"{node.place}: ")
        places.setdefault((node.op, reason), []).append(" ".join(filter(None, (node.source, node.name))))
    lines = [f"{format_name} cannot express {', '.join(dict.fromkeys(op for op, _ in places))}:"]
    for (op, reason), where in places.items():
        more = f" and {len(where) - _PLACES_SHOWN} more" if len(where) > _PLACES_SHOWN else ""
        lines.append(f"  {op} at {', '.join(where[:_PLACES_SHOWN])}{more}: {reason}")
    lines.append("Change these layers, or save a .tflite file, which holds every operator")
    if places:
        raise QjaxError("\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines))


def lower(
    graph: Graph,
    builder: FormatBuilder,
    rules: Mapping[str, Rule],
    format_name: str,
    inputs: Sequence[Operand],
    state: Mapping[str, Operand],
) -> tuple[list[Operand], dict[str, Operand]]:
    """The outputs of `graph`, and its state after the call."""
    folded, memory, state = graph.folded, graph.memory, dict(state)
    refusals = unrunnable(graph)
    originals = {
        node if node in refusals else with_updates(with_constants(node, folded)): node
        for node in graph.nodes
        if folded.keys().isdisjoint(node.outputs)
    }

    def results_of(node: Node, operands: Sequence[Operand | Handle | None]) -> Sequence[Operand | Handle]:
        control = control_of(node)
        if control is Control.CALL_ONCE:
            return []  # The initial state has its effect.
        if control is not None and control.accesses_variable:
            return memory.access(node, operands, state, lambda x, tensor: builder.reshape(x, tensor.shape))
        if control is not None or stalls(node):
            raise Inexpressible("qjax writes control flow only to .tflite, .cc and .stablehlo files")
        arrays = [x for x in operands if not isinstance(x, Handle)]
        constant = not any(isinstance(x, Value) for x in arrays) and node.op != "DEQUANTIZE"
        empty = any(tensor is not None and not tensor.size for tensor in (*node.inputs[:1], *node.outputs))
        rule = from_definition if constant or empty else rules.get(node.op, from_definition)
        results = rule(builder, node.op, node.call(graph.arithmetic), *arrays)
        return results if isinstance(results, list) else [results]

    def step(node: Node, operands: Sequence[Operand | Handle | None]) -> Sequence[Operand | Handle]:
        if node not in refusals:
            try:
                return results_of(node, operands)
            except (Inexpressible, QjaxError) as error:
                refusals[originals[node]] = str(error)
        return [builder.placeholder(tensor.shape, tensor.dtype) for tensor in node.outputs]

    read = [*graph.outputs, *(tensor for node in originals for tensor in node.inputs if tensor)]
    values: dict[Tensor, Operand | Handle] = {t: np.asarray(folded.get(t, t).data) for t in read}
    values.update(zip(graph.inputs, inputs, strict=True))
    values.update({tensor: state[memory.keys[tensor]] for tensor in graph.variables})
    interpret(originals, values, step)
    refuse(format_name, {node: refusals[node] for node in graph.nodes if node in refusals})
    results = {tensor: x for tensor, x in values.items() if not isinstance(x, Handle)}
    if handles := [tensor.name for tensor in graph.outputs if tensor not in results]:
        raise QjaxError(f"{format_name} cannot return {handles[0]}, a variable's handle; save a .tflite file")
    state.update({memory.keys[tensor]: results[tensor] for tensor in graph.variables})
    return [results[tensor] for tensor in graph.outputs], state


class PortNames(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    state: list[str]
    next_state: list[str]


def port_names(graph: Graph) -> PortNames:
    """The graph's own names, made distinct from each other and from those that a builder makes up."""
    names = Names(first=1)

    def distinct(wanted: Iterable[str]) -> list[str]:
        printable = ("".join(c if c.isprintable() else "_" for c in name) or "tensor" for name in wanted)
        return [names.unique(name.replace("qjax/", "qjax_")) for name in printable]

    return PortNames(
        distinct(tensor.name for tensor in graph.inputs),
        distinct(tensor.name for tensor in graph.outputs),
        distinct(f"state/{key}" for key in graph.memory.tensors),
        distinct(f"next_state/{key}" for key in graph.memory.tensors),
    )
