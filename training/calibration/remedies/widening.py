"""int16 for a set of layers, as far as the user allows it and the target computes it exactly."""

from collections.abc import Iterable, Mapping

from qjax.core.operator import Family
from qjax.graph import Graph, Node, Tensor
from qjax.net.formats import Decision
from qjax.net.net import Net
from qjax.net.plan.decided import as_decided
from qjax.net.plan.plan import Range
from qjax.net.plan.types import INT8, INT16
from qjax.targets.checking import check_graph
from qjax.targets.legalize.forms.applying import has_int16_form
from qjax.targets.legalize.search import is_float, runs_in

from .remedy import Remedy


def widened(net: Net, nodes: Iterable[Node]) -> tuple[Decision, ...]:
    """The decisions for those of the float graph's nodes that can have 16 bits at no loss."""
    formats, graph = net.plan.formats, float_graph(net)

    def can_widen(node: Node) -> bool:
        is_int8 = formats.leaves_open(node) and formats.dtype_of(node) == INT8
        # A compiler builds a 16-bit table otherwise than the runtimes, but for those that have a form.
        is_table = node.op == "LOG" or node.op == "EXP" or node.operator.family is Family.SIGMOID
        if not is_int8 or not is_float(node) or is_table:
            return False
        # What the target lacks in either type, such as a square root, is built from other operators.
        return has_int16_form(node, graph, net.target) or not runs_in(node, INT8, net.target, graph.producers)

    return tuple(Decision("activations", node.output.name, INT16.name) for node in filter(can_widen, nodes))


def with_decisions(net: Net, decisions: Iterable[Decision]) -> Net:
    formats = net.plan.formats
    return net.in_formats(formats.with_decisions([*formats.decisions, *decisions]))


def missing_layers(net: Net) -> set[str]:
    """The names of the integer layers that the target does not run."""
    graph = net.skeleton
    violations = check_graph(graph, net.target, scaled=False).violations
    nodes = [graph.nodes[finding.index] for finding in violations if finding.index is not None]
    return {node.name for node in nodes if all(tensor.dtype.kind != "f" for tensor in node.tensors)}


def float_graph(net: Net) -> Graph:
    return as_decided(net.source.graph, net.plan.formats)[0]


def everywhere(net: Net) -> Remedy:
    return Remedy("int16 for all layers that have it", widened(net, float_graph(net).nodes))


def where_it_matters(net: Net, errors: Mapping[Range | Node, float], allowed: float) -> Remedy:
    """int16 for the ranges that cause the most error, until what the others cause is `allowed`."""
    narrow = {key: error for key, error in errors.items() if isinstance(key, Range) and key.dtype == INT8}
    left, tensors = sum(narrow.values()), set[Tensor]()
    for range_, error in sorted(narrow.items(), key=lambda item: -item[1]):
        if left > allowed:
            left, tensors = left - error, tensors | set(range_.tensors)
    # A tensor keeps 16 bits only if both the layer that writes it and those that read it have them.
    touching = [node for node in net.plan.graph.nodes if not tensors.isdisjoint(node.tensors)]
    names = {node.name for node in touching}
    nodes = [node for node in float_graph(net).nodes if _any_within(names, node.name)]
    decisions = widened(net, nodes)
    shown = list(dict.fromkeys(node.name for node in nodes if not node.operator.keeps_scale))
    others = f" and {len(shown) - 4} more layers" if len(shown) > 4 else ""
    return Remedy(f"int16 for {', '.join(shown[:4])}{others}", decisions)


def _any_within(names: set[str], layer: str) -> bool:
    """Whether one of `names` is the layer's, or that of a step which a rewrite made of it."""
    return layer in names or any(name.rpartition("/")[0] == layer for name in names)
