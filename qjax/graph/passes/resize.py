"""A loaded model for inputs of other shapes."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...errors import QjaxError
from ...ops.registry import OPERATORS
from .. import limits, signatures
from ..blame import blaming
from ..builder import swapped
from ..control import Control, arguments, callees, control_of, without_uncalled
from ..expand import recurrent
from ..expand.calls import inlined
from ..expand.emitter import Known
from ..folding import can_fold, evaluated
from ..graph import Graph
from ..ir import Node, Tensor
from .new_sizes import NewSizes, Shape, with_new_length
from .shapes import open_axes

_WAY_OUT = (
    "\n  fix: choose a size that this layer takes, or save the part before it with "
    "`export.save(graph.cut(...), path)` and load that"
)


def resized(model: Graph, shapes: Sequence[Shape]) -> Graph:
    """The model with these shapes for its inputs, and none left open.

    Along axes that the file leaves open it is followed to the letter, as LiteRT does. Along others its constants
    were written for one size, and `NewSizes` writes them again.
    """
    _ = model.memory  # It refuses subgraphs that call each other without end.
    partway = [
        tuple(
            new if axis in open_axes(tensor) else old
            for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True))
        )
        for tensor, shape in zip(model.inputs, shapes, strict=True)
    ]
    for wanted, rewrites in ((partway, False), (list(shapes), True)):
        if wanted != [tensor.shape for tensor in model.inputs]:
            model = _Resizer(model, rewrites).model_for(wanted)
    closed = {
        t: dataclasses.replace(t, shape_signature=None, offset=None) for t in model.tensors if t.data is None
    }
    model = model.with_tensors(closed)
    model.verify()
    return model


class _Resizer:
    def __init__(self, model: Graph, rewrites: bool) -> None:
        self.model, self.rewrites, self.known = model, rewrites, Known(model.arithmetic)
        self.subgraphs, self.loops = list(model.subgraphs), list[str]()

    def model_for(self, shapes: Sequence[Shape]) -> Graph:
        try:
            model = self._graph(self.model, shapes).replace(subgraphs=self.subgraphs)
            # Only its steps tell the shapes inside a loop.
            model = inlined(model) if self.loops else model
        except QjaxError as error:
            raise QjaxError(f"{error}{_WAY_OUT}") from None
        for node in model.nodes:
            if node.place in self.loops:
                raise QjaxError(
                    f"{node.place}: its length depends on the input's values, so its shapes are fixed"
                )
        return without_uncalled(model, signatures.others(model))

    def _graph(self, graph: Graph, shapes: Sequence[Shape]) -> Graph:
        new = {t: dataclasses.replace(t, shape=shape) for t, shape in zip(graph.inputs, shapes, strict=True)}
        sizes, nodes = NewSizes(graph, new), []
        folded: dict[Tensor, Tensor] = {}
        for old in graph.nodes:
            with blaming(old):
                node = swapped(old, new)
                node = sizes.rewritten(old, node) if self.rewrites else node
                if control_of(node):
                    node, results = self._call(old, node)
                else:
                    results = self._shapes(old, swapped(node, folded))
                for tensor, result, shape in zip(old.outputs, node.outputs, results, strict=True):
                    limits.require_shape(shape, tensor.name)
                    if 0 in shape and tensor.size:
                        raise QjaxError(
                            f"its input is too small: nothing is left of it, in the shape {shape}"
                        )
                    new[tensor] = dataclasses.replace(result, shape=shape)
                nodes.append(dataclasses.replace(node, outputs=tuple(new[tensor] for tensor in old.outputs)))
                settled = swapped(nodes[-1], folded)
                if can_fold(settled, {}) and all(tensor.dtype != np.float16 for tensor in settled.tensors):
                    folded.update(evaluated(settled, graph.arithmetic))
        inputs, outputs = ([new.get(t, t) for t in side] for side in (graph.inputs, graph.outputs))
        return graph.replace(inputs=inputs, outputs=outputs, nodes=nodes)

    def _shapes(self, old: Node, node: Node) -> list[Shape]:
        """`node` has the new operands, with constants for the results of shape arithmetic."""
        pairs = [(a, b) for a, b in zip(old.inputs, node.inputs, strict=False) if a and b]
        if all(a.shape == b.shape and a.data is b.data for a, b in pairs) and node.attrs == old.attrs:
            return [tensor.shape for tensor in old.outputs]
        if node.op not in OPERATORS and not recurrent.is_layer(node) and _is_resized(old, node):
            raise QjaxError("qjax does not know the shapes that this operator gives for another input")
        return self.known.shapes_of(node)

    def _call(self, old: Node, node: Node) -> tuple[Node, list[Shape]]:
        control, called = control_of(node), callees(self.model, node)
        assert control is not None
        if not _is_resized(old, node):
            return node, [tensor.shape for tensor in node.outputs]
        if control.accesses_variable:
            raise QjaxError(
                f"its variable has the shape {old.inputs[-1].shape}, and not {node.inputs[-1].shape}"
            )
        if control is Control.WHILE:
            if self.rewrites:
                node, called = with_new_length(old, node, *called)
            self.loops.append(node.place)
            results = node.inputs
        else:
            called = [self._graph(graph, [tensor.shape for tensor in arguments(node)]) for graph in called]
            results = tuple(called[0].outputs)
        numbers = {name: len(self.subgraphs) + i for i, name in enumerate(control.subgraph_attrs, 1)}
        self.subgraphs += called
        return dataclasses.replace(node, attrs={**node.attrs, **numbers}), [
            tensor.shape for tensor in results
        ]


def _is_resized(old: Node, node: Node) -> bool:
    return any(a and a.shape != b.shape for a, b in zip(old.inputs, node.inputs, strict=True))
