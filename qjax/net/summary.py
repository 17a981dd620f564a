"""The table that `print(net)` shows."""

from collections.abc import Iterable

from ..graph import Node, Tensor
from ..text import printable, table
from .plan.plan import Plan


def _weight_format(plan: Plan, node: Node) -> str:
    formats = (plan.weights[tensor] for tensor in node.inputs if tensor in plan.weights)
    return next((f"int{(w.levels[1] - w.levels[0]).bit_length()}" for w in formats), "")


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)


def summary(plan: Plan, target: str) -> str:
    rows = [("layer", "operator", "output", "type", "weights", "stored bytes", "output bytes")]
    counted: set[Tensor] = set()
    for node in plan.graph.nodes:
        fresh = {t for t in node.inputs if t in plan.sources} - counted
        counted |= fresh
        stored = _bytes(fresh)
        activation = node.attrs.get("activation", "NONE")
        op = node.op if activation == "NONE" else f"{node.op}+{activation}"
        shapes = " ".join("x".join(map(str, tensor.shape)) for tensor in node.outputs)
        sizes = f"{stored:,}" if stored else "", f"{_bytes(node.outputs):,}"
        rows.append((node.name, op, shapes, node.output.dtype.name, _weight_format(plan, node), *sizes))
    inputs = ", ".join(f"{printable(t.name)} {t.dtype}{list(t.shape)}" for t in plan.graph.inputs)
    footer = f"{len(plan.graph.nodes)} operators, {_bytes(counted):,} bytes of weights before compression"
    return "\n".join([f"Net for {target}; input {inputs}", table(rows, "<<<<<>>"), footer])
