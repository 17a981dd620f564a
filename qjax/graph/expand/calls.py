"""Puts the nodes of subgraphs in the place of their calls: composites, and loops of a known length."""

import dataclasses
from collections.abc import Sequence

from ...errors import QjaxError
from .. import limits
from ..blame import blaming
from ..control import Control, G, callees, control_of
from ..dataflow import Dataflow
from ..ir import Node, Tensor
from .dead_code import needed
from .emitter import Emitter, Known


def inlined(graph: G, inputs: Sequence[Tensor] | None = None) -> G:
    """`graph`, without the calls whose course is known before it runs, and with its constants worked out.

    Args:
        graph: A model whose subgraphs do not call each other in a cycle.
        inputs: Tensors of other shapes, to take the place of its inputs.
    """
    inputs = graph.inputs if inputs is None else inputs
    emitter = Emitter(Known(graph.arithmetic))
    results = _Inliner(graph, emitter).run(graph, graph.nodes, inputs, "", limits.LOOP_STEPS)
    outputs = [emitter.sequences.build(results.get(tensor, tensor)) for tensor in graph.outputs]
    flat = graph.replace(inputs=inputs, outputs=outputs, nodes=needed(emitter.nodes, outputs))
    return with_output_names(flat, graph.outputs)


def with_output_names(graph: G, named: Sequence[Tensor]) -> G:
    """The graph, with its first outputs named as these tensors are."""
    pairs = zip(graph.outputs, named, strict=False)
    return graph.with_tensors(
        {t: dataclasses.replace(t, name=o.name) for t, o in pairs if t in graph.producers}
    )


class _Inliner:
    def __init__(self, model: Dataflow, emitter: Emitter) -> None:
        self.model, self.emitter = model, emitter

    def run(
        self, graph: Dataflow, nodes: Sequence[Node], given: Sequence[Tensor], suffix: str, steps_left: int
    ) -> dict[Tensor, Tensor]:
        """What stands for each input of `graph` and each result of `nodes`, once those are written out."""
        values = dict(zip(graph.inputs, given, strict=True))
        for node in nodes:
            operands = [values.get(tensor, tensor) for tensor in node.inputs]
            with blaming(node):
                results = self._node(node, operands, suffix, steps_left)
                values.update(zip(node.outputs, results, strict=True))
        return values

    def _call(self, graph: Dataflow, given: Sequence[Tensor], suffix: str, steps_left: int) -> list[Tensor]:
        values = self.run(graph, graph.nodes, given, suffix, steps_left)
        return [values.get(tensor, tensor) for tensor in graph.outputs]

    def _node(self, node: Node, operands: list[Tensor], suffix: str, steps_left: int) -> list[Tensor]:
        control, called = control_of(node), callees(self.model, node)
        if control is Control.STABLEHLO_COMPOSITE:
            return self._call(called[0], operands, suffix, steps_left)
        if control is Control.IF and operands[0].data is not None:
            return self._call(called[0 if operands[0].data.item() else 1], operands[1:], suffix, steps_left)
        if control is Control.WHILE:
            condition, body = called
            if (steps := self._length(condition, body, operands, steps_left)) is not None:
                return self._unroll(condition, body, operands, suffix, steps, steps_left // max(steps, 1))
        if called and [t.size for t in operands] != [t.size for t in node.inputs]:
            raise QjaxError(
                "its course depends on the input's values, so its operands must keep their shapes"
            )
        return self.emitter.emit(node, operands, suffix)

    def _unroll(
        self,
        condition: Dataflow,
        body: Dataflow,
        carried: list[Tensor],
        suffix: str,
        steps: int,
        steps_left: int,
    ) -> list[Tensor]:
        effects = needed(condition.nodes, [])
        for step in range(steps + 1):
            self.run(condition, effects, carried, f"{suffix}/step_{step}", steps_left)
            if step < steps:
                carried = self._call(body, carried, f"{suffix}/step_{step}", steps_left)
        return carried

    def _length(self, condition: Dataflow, body: Dataflow, carried: list[Tensor], most: int) -> int | None:
        """The steps of a loop, from running its counters alone. None if they depend on an input's values."""
        test = needed(condition.nodes, condition.outputs, effects=False)
        counters = _read(condition, test, condition.outputs)
        while True:
            wanted = [body.outputs[position] for position in counters]
            count = needed(body.nodes, wanted, effects=False)
            if _read(body, count, wanted) <= counters:
                break
            counters |= _read(body, count, wanted)
        trial, (flag,) = _Inliner(self.model, Emitter(self.emitter.known)), condition.outputs
        for steps in range(most + 1):
            goes_on = trial.run(condition, test, carried, "", most).get(flag, flag).data
            if goes_on is None or not goes_on.item():
                return None if goes_on is None else steps
            values = trial.run(body, count, carried, "", most)
            carried = [values.get(t, t) if i in counters else carried[i] for i, t in enumerate(body.outputs)]
        raise QjaxError(
            f"it has more steps than qjax's limit of {limits.LOOP_STEPS:,} for unrolling, nested loops multiplied\n"
            "  fix: convert the model for a shorter sequence, or for one step with its state as input and output"
        )


def _read(graph: Dataflow, nodes: Sequence[Node], wanted: Sequence[Tensor]) -> set[int]:
    """The positions of the inputs that are wanted, or that the nodes read."""
    read = {*wanted, *(tensor for node in nodes for tensor in node.inputs)}
    return {position for position, tensor in enumerate(graph.inputs) if tensor in read}
