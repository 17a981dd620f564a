"""Changes a traced graph as calibration decided, before it is planned."""

from ...errors import QjaxError
from ...graph import Graph, Node, Tensor
from ...graph.builder import swapped
from ...graph.names import renamed_apart
from ...targets import Rewrite
from ...targets.boundary import with_float_boundary
from ..formats import FLOAT, Decision, Formats
from . import stages, units


def as_decided(traced: Graph, formats: Formats) -> tuple[Graph, Formats]:
    """The float graph with its units at the boundary and its logarithms in stages, and the formats of its nodes."""
    if not formats.decisions:
        return traced.replace(rewrites=()), formats
    graph, notes = traced, []
    implied: list[tuple[Node, str]] = []
    for decision in formats.decisions:
        if decision.kind == units.STANDARDISED:
            graph = units.standardised(graph, _named(graph, decision), units.Units.parse(decision.value))
            message = f"{decision.place} has units of its own, so it is standardised before it is rounded"
            notes.append(Rewrite("", "calibration.units", message, name=decision.place))
        elif decision.kind == units.RESTORED:
            graph = units.restored(graph, _named(graph, decision), units.Units.parse(decision.value))
            message = "it is rounded in standardised form, and gets its units afterwards"
            notes.append(Rewrite("", "calibration.units", message, name=decision.place))
        elif decision.kind == stages.STAGED:
            node, (top, count) = graph.producers[_named(graph, decision)], decision.value.split("_")
            graph, added = stages.in_stages(graph, node, float(top), int(count))
            implied += added.items()
            message = f"its argument spans more than 16 bits hold, so it is taken in {count} stages"
            notes.append(Rewrite(node.op, "calibration.range", message, node.source, node.name))
    renamed = renamed_apart(graph.tensors, settled=traced.tensors) if notes else {}
    graph = graph.replace(nodes=[swapped(node, renamed) for node in graph.nodes], rewrites=tuple(notes))
    wide = [Decision("activations", swapped(node, renamed).output.name, dtype) for node, dtype in implied]
    formats = formats.with_decisions([*formats.decisions, *wide])
    in_float = [n for n in graph.nodes if n.outputs and formats.decided("activations", n.output) == FLOAT]
    # A node that only moves values would follow its operand, and stay on the CPU too.
    after = [reader for node in in_float for tensor in node.tensors for reader in graph.consumers[tensor]]
    kept = [Decision("activations", node.output.name, formats.dtype_of(node).name) for node in after]
    return with_float_boundary(graph, in_float), formats.with_decisions([*formats.decisions, *kept])


def _named(graph: Graph, decision: Decision) -> Tensor:
    tensor = next((tensor for tensor in graph.tensors if tensor.name == decision.place), None)
    if tensor is None:
        raise QjaxError(
            f"`params` was calibrated for a model with the tensor {decision.place}, which this one lacks: "
            "convert it with `params = training.calibrate(net, batches, params=params)`"
        )
    return tensor
