"""Vela 5.2 as a target's toolchain: what it fuses, and where it rounds in its own way."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from ...graph import Graph, Node
from ..legalize.dilation import find_dilated
from ..rules import operands as on
from ..rules.rule import Rule
from ..runtimes import cmsis_nn
from ..toolchain import COMMAND_STREAM, Fusion, Toolchain
from .costs import COSTS
from .matching_scales import MATCHING

INEXACT_TYPES = (("SUM", "uint8"), ("TRANSPOSE", "uint8"), ("RSQRT", "int16"), ("SOFTMAX", "int16"))


def toolchain(accelerator: str, cautious_flags: Sequence[str], *fusions: Fusion) -> Toolchain:
    return Toolchain(
        accelerator,
        COMMAND_STREAM,
        fusions=(fused_dilations, *fusions),
        matching=MATCHING,
        inexact_types=INEXACT_TYPES,
        cpu_rules=cmsis_nn.RULES,
        cautious_flags=cautious_flags,
        costs=COSTS,
    )


def as_warnings(deviations: Iterable[Rule]) -> list[Rule]:
    """The rules as `check` gives them. A `differs.` one is about Vela alone, since `compile` steps in."""
    repaired = "`export.compile` repairs this, or says that it cannot; for Vela on its own, "
    return [
        dataclasses.replace(rule, fix=repaired + rule.fix) if rule.id.startswith("differs.") else rule
        for rule in deviations
    ]


def fused_dilations(graph: Graph) -> Iterator[tuple[list[Node], list[Node]]]:
    """Vela makes one convolution of the group, unless it has a fused activation."""
    for group in find_dilated(graph):
        node = group.convolution
        if node.attrs["activation"] == "NONE":
            ends = group.to_batch.inputs[0], group.to_space.output
            x, y = (dataclasses.replace(t, shape=on.as_4d(t.shape)) for t in ends)
            attrs = {**node.attrs, "dilation": tuple(on.integers(group.to_batch.inputs[1]) * 2)[:2]}
            yield group.nodes, [Node(node.op, (x, *node.inputs[1:]), (y,), attrs)]
