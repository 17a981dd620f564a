"""The oldest ONNX opset that holds a graph, since vendors' tools lag years behind."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper, numpy_helper

OLDEST = 13
"""The first with a scale for each channel."""
INT16 = 21
"""The first with int16 in QuantizeLinear. ONNX Runtime's optimiser breaks some of its int8 QDQ graphs."""
_AXES_AS_INPUT = 18
"""Before it, every reduction but ReduceSum has its axes as an attribute."""


def oldest_opset(nodes: Sequence[onnx.NodeProto]) -> int:
    """The first opset, from `OLDEST` on, that has each of the operators."""
    ops = {node.op_type for node in nodes}
    opsets = range(OLDEST, onnx.defs.onnx_opset_version() + 1)
    return next(opset for opset in opsets if all(onnx.defs.has(op, opset) for op in ops))


def respell(nodes: Sequence[onnx.NodeProto], constants: Mapping[str, onnx.TensorProto], opset: int) -> None:
    """Changes in place the nodes that `opset` spells in an older way."""
    for node in nodes:
        if opset < _AXES_AS_INPUT and node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            axes = numpy_helper.to_array(constants[node.input.pop()])
            node.attribute.append(helper.make_attribute("axes", axes.tolist()))
