"""The table that `print(net)` shows."""

from ..graph import Node, Tensor
from ..text import printable, table
from .plan.plan import Plan


def _weight_format(plan: Plan, node: Node) -> str:
    formats = (plan.weights[tensor] for tensor in node.inputs if tensor in plan.weights)
    return next((f"int{(w.levels[1] - w.levels[0]).bit_length()}" for w in formats), "")


def summary(plan: Plan, target: str) -> str:
    rows = [("layer", "operator", "output", "type", "weights", "stored bytes", "output bytes")]
    counted: set[Tensor] = set()
    total = 0
    for node in plan.graph.nodes:
        fresh = {t for t in node.inputs if t in plan.sources} - counted
        counted |= fresh
        stored = sum(tensor.size * tensor.dtype.itemsize for tensor in fresh)
        total += stored
        activation = node.attrs.get("activation", "NONE")
        rows.append(
            (
                node.name,
                node.op if activation == "NONE" else f"{node.op}+{activation}",
                " ".join("x".join(map(str, tensor.shape)) for tensor in node.outputs),
                node.output.dtype.name,
                _weight_format(plan, node),
                f"{stored:,}" if stored else "",
                f"{sum(tensor.size * tensor.dtype.itemsize for tensor in node.outputs):,}",
            )
        )
    inputs = ", ".join(f"{printable(t.name)} {t.dtype}{list(t.shape)}" for t in plan.graph.inputs)
    footer = f"{len(plan.graph.nodes)} operators, {total:,} bytes of weights before compression"
    return "\n".join([f"Net for {target}; input {inputs}", table(rows, "<<<<<>>"), footer])
