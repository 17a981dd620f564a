"""Files that Vela has compiled. Their placement is settled: an operator is in a command stream, or on the CPU."""

import numpy as np

from ...graph import Graph, Node
from ..definition import Target
from ..report import Finding
from ..rules.applying import finding, violations_of

ETHOS_U = "ethos-u"
UNKNOWN = "an unknown NPU"
_CONFIGURATION_AT = {b"COP1": 8, b"COP2": 40}
_PRODUCTS = {0: "u55", 1: "u65", 2: "u85"}


def accelerator_of(node: Node) -> str:
    """The NPU that an `ethos-u` operator is for, which is the only one whose driver accepts it."""
    stream = node.inputs[0] if node.inputs else None
    payload = b"" if stream is None or stream.data is None else np.asarray(stream.data).tobytes()
    start = _CONFIGURATION_AT.get(payload[:4])
    if start is None or len(payload) < start + 4:
        return UNKNOWN
    # The configuration word has the product at the top, and the logarithm of the MACs at the bottom.
    word = int.from_bytes(payload[start : start + 4], "little")
    product = _PRODUCTS.get(word >> 28)
    return UNKNOWN if product is None else f"ethos-{product}-{1 << (word & 15)}"


def compiled_for(graph: Graph) -> list[str]:
    """The NPUs that a graph's command streams are for: none if it is not compiled, and otherwise as a rule one."""
    nodes = (node for each in (graph, *graph.subgraphs) for node in each.nodes)
    return list(dict.fromkeys(accelerator_of(node) for node in nodes if node.op == ETHOS_U))


def violations_in_compiled(node: Node, index: int, graph: Graph, target: Target) -> list[Finding]:
    """What keeps an operator of a compiled file off the NPU of `target`."""
    if node.op == ETHOS_U:
        found = accelerator_of(node)
        if found == target.accelerator:
            return []
        message = f"it was compiled for {found}, and must be compiled for {target}"
        return [finding(node, index, "compiled", message, "compile the original model for this target")]
    found_now = violations_of(node, target, index, producers=graph.producers)[0]
    if reasons := [reason for reason in found_now if reason.rule not in target.fatal_rules]:
        return reasons
    message = "the Vela that compiled this file left it on the CPU"
    fix = "check the original model, and compile it again with `qjax convert --target`"
    return [finding(node, index, "compiled.cpu", message, fix)]
