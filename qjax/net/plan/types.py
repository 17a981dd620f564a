"""Which type each operator runs in."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ...core.operator import Family
from ...errors import QjaxError
from ...graph import Graph, Node, Tensor
from ...targets import Rewrite
from ...targets.legalize.cpu import needs_int16
from ..formats import Formats
from .sharing import ScaleRules

FLOAT32, INT8, INT16 = np.dtype(np.float32), np.dtype(np.int8), np.dtype(np.int16)


def is_real(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype.kind == "f"


def casts_to_float(node: Node) -> bool:
    return node.operator.family is Family.CAST and is_real(node.output)


class NodeTypes:
    """The type that is asked of each node: by the user, by calibration, or by the form that it is part of.

    Args:
        graph: The float graph before it is fitted to the target.
        formats: They know that graph's nodes, and by their patterns what a rewrite makes of those.
        required: Types that hold whatever the formats say, by the name of the node's result.
    """

    def __init__(self, graph: Graph, formats: Formats, required: Mapping[str, np.dtype]) -> None:
        self._formats, self._patterns = formats, formats.with_decisions(())
        self._required, self._results = required, {tensor.name for tensor in graph.producers}
        self._by_name = {node.name: node for node in graph.nodes}

    def dtype_of(self, node: Node) -> np.dtype:
        origin = self._origin(node)
        if origin.output.name in self._required:
            return self._required[origin.output.name]
        return self._formats.dtype_of(origin if self.is_decided(node) else node)

    def is_named(self, node: Node) -> bool:
        """Whether a pattern gives it its type."""
        return self._origin(node).output.name not in self._required and self._patterns.singles_out(node)

    def is_decided(self, node: Node) -> bool:
        """Whether calibration or a form gives it its type."""
        origin = self._origin(node)
        is_given = origin.output.name in self._required or self._formats.singles_out(origin)
        return is_given and not self.is_named(node)

    def _origin(self, node: Node) -> Node:
        """The node that a rewrite replaced by this one, which it names `layer/part`; or else this one."""
        layer = "" if node.output.name in self._results else node.name.rpartition("/")[0]
        while layer and layer not in self._by_name:
            layer = layer.rpartition("/")[0]
        return self._by_name.get(layer, node)


@dataclasses.dataclass
class Types:
    """Follows the nodes of a float graph in order."""

    graph: Graph
    formats: Formats
    asked: NodeTypes
    rules: ScaleRules
    rewrite: bool
    """Whether a node may leave a type in which the target would compute it wrongly."""
    wanted: dict[Tensor, np.dtype] = dataclasses.field(default_factory=dict)
    """The type that the user asked of each activation, which its operator may not have."""
    rewrites: list[Rewrite] = dataclasses.field(default_factory=list)

    def of_input(self, tensor: Tensor) -> np.dtype:
        """That of the first layer that computes from it."""
        readers = self.graph.consumers[tensor]
        while readers and self._follows(readers[0]):
            readers = self.graph.consumers[readers[0].output]
        return self.asked.dtype_of(readers[0]) if readers else np.dtype(self.formats.activations.default)

    def of_node(self, node: Node) -> np.dtype:
        computed = [self.wanted.get(t) for t in node.inputs if is_real(t) and t.data is None]
        wanted = self.asked.dtype_of(node)
        # TFLM has no uint8 operators, so a camera's bytes are converted at once.
        if self._follows(node) and len(computed) == 1 and computed[0] is not None and computed[0] != np.uint8:
            wanted = computed[0]
        self.wanted.update(dict.fromkeys(node.outputs, wanted))
        if node.operator.family is Family.CAST or wanted == FLOAT32:
            return FLOAT32
        if wanted == INT8 and (reason := self._wrong_in_int8(node)):
            self._note(node, f"{reason}; it runs in int16")
            return INT16
        inexact = (node.op, wanted.name) in self.rules.target.toolchain.inexact_types
        if self._has_form(node, wanted) and not (inexact and self._may_change_type(node)):
            return wanted
        if not self._has_form(node, INT8):
            raise QjaxError(
                f"{node.place}: no runtime has an integer form of this operator; replace the layer, or keep "
                f"it in float on the CPU with activations={{{node.name!r}: 'float32'}}"
            )
        self._note(node, f"it has no exact {wanted} form, so it runs in int8")
        return INT8

    def _note(self, node: Node, message: str) -> None:
        self.rewrites.append(Rewrite(node.op, "type", message, node.source, node.name))

    def _wrong_in_int8(self, node: Node) -> str | None:
        """Why the board's CPU computes a node correctly only in int16, if so."""
        if self.formats.version >= 2 and self._may_change_type(node) and self._has_form(node, INT16):
            return needs_int16(node, self.graph, self.rules.target)
        return None

    def _may_change_type(self, node: Node) -> bool:
        return self.asked.is_decided(node) or (self.rewrite and not self.asked.is_named(node))

    def _follows(self, node: Node) -> bool:
        """An operator that only moves values follows its input, unless it was given a type of its own."""
        return self.rules.keeps_scale(node) and not (self.asked.is_named(node) or self.asked.is_decided(node))

    def _has_form(self, node: Node, dtype: np.dtype) -> bool:
        return node.operator.takes(dtype) if node.operator.signatures else self.rules.keeps_scale(node)
