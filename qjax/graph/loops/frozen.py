"""Runs nodes whose scales are known, with their loops rolled up."""

from collections.abc import Collection, Mapping, Sequence

from ...core.operator import Spec
from ...core.qarray import QArray
from ...typing import Array
from ..fusion import evaluate_fused
from ..interpret import interpret, quantized_step
from ..ir import Node, Tensor
from .running import Runner
from .schedule import Block, rolled


def evaluate_frozen(
    nodes: Sequence[Node], values: dict[Tensor, Array], wanted: Collection[Tensor], arithmetic: str
) -> None:
    """Interpret the nodes, and add at least the `wanted` results to `values`."""
    written = [tensor for node in nodes for tensor in node.outputs]
    in_place = any(tensor.variable or tensor in values for tensor in written)
    schedule = None if in_place else rolled(nodes, [tensor for tensor in written if tensor in wanted])
    if schedule is None or not schedule.loops:
        return evaluate_fused(nodes, values, wanted, arithmetic)

    def outside(block: Block, held: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]) -> None:
        bare = {tensor: held[tensor].values for tensor in block.reads}
        evaluate_fused(block.nodes, bare, block.results, arithmetic)
        held.update({tensor: tensor.holding(bare[tensor]) for tensor in block.results})

    def inside(block: Block, held: dict[Tensor, QArray], specs: Mapping[Tensor, Spec]) -> None:
        interpret(block.nodes, held, quantized_step(specs, arithmetic, differentiable=False))

    given = {tensor: tensor.holding(x) for tensor, x in values.items()}
    runner = Runner(schedule, given, {t: t.spec for t in (*values, *written)})
    runner.run(outside, inside)
    values.update({tensor: runner.value(tensor).values for tensor in schedule.wanted})
