"""Computes the nodes whose operands are constants, such as arithmetic on shapes, by ONNX's reference evaluator."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from qjax.errors import QjaxError
from qjax.frontend.jaxpr.sources import first_line
from qjax.frontend.jaxpr.terms import Term
from qjax.text import printable

from ..tflite import limits

READS_NO_VALUES = {"Shape": 0, "Size": 0, "CastLike": 1, "EyeLike": 0}
"""The position of the operand of which only the shape or the type counts."""
FOLDED_ONLY = frozenset(
    """Acos Asin Atan BitwiseAnd BitwiseNot BitwiseOr BlackmanWindow Ceil Compress Constant ConstantOfShape Cosh
    DequantizeLinear EyeLike Floor HammingWindow HannWindow IsInf NonZero QuantizeLinear Range Round
    ScatterElements Shape Sinh Size Tan TopK""".split()  # noqa: SIM905
)
"""Operators that are read only where their operands are constants."""
_SMALL = 1024
"""Shape inference is shown the values of constants up to this size."""


class Folder:
    """Folds the nodes of one model, and counts the memory that their results take."""

    def __init__(self, opset: int) -> None:
        self._opset, self._bytes = opset, 0

    def results(self, node: onnx.NodeProto, operands: Sequence[object]) -> list[np.ndarray]:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [array_of(node.attribute[0].t)]
        given = {name: _stand_in(x) for name, x in zip(node.input, operands, strict=True) if name}
        self._require_small(node, given)
        inputs, outputs = (
            list(map(helper.make_empty_tensor_value_info, names)) for names in (given, node.output)
        )
        # The evaluator has these two only from opset 19, which changed nothing for the older types.
        is_missing = node.op_type in ("QuantizeLinear", "DequantizeLinear")
        opsets = {node.domain: max(self._opset, 19) if is_missing else self._opset}
        evaluator = ReferenceEvaluator(helper.make_graph([node], "node", inputs, outputs), opsets=opsets)
        with np.errstate(all="ignore"):
            results = [np.asarray(y) for y in evaluator.run(None, given)]
        self._bytes += sum(y.nbytes for y in results)
        limits.require(self._bytes, 2 * limits.FILE_BYTES, "bytes of computed constants")
        return results

    def _require_small(self, node: onnx.NodeProto, given: Mapping[str, np.ndarray]) -> None:
        """Before anything is allocated. It also checks the node against its operator's schema."""
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        }
        values = {name: numpy_helper.from_array(x) for name, x in given.items() if x.size <= _SMALL}
        schema, opsets = (
            onnx.defs.get_schema(node.op_type, self._opset),
            [helper.make_opsetid("", self._opset)],
        )
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=opsets)
        for result in inferred.values():
            limits.require_shape([size.dim_value for size in result.tensor_type.shape.dim], "its result")


def array_of(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        message = (
            f"it is damaged: the tensor {tensor.name!r} does not fit its shape and type ({first_line(error)})"
        )
        raise QjaxError(printable(message)) from None


def _stand_in(x: object) -> np.ndarray:
    """An array that takes no memory, for a value of which only the shape or the type is read."""
    if isinstance(x, Term):
        return np.broadcast_to(np.zeros((), np.int64 if x.dtype == np.int32 else x.dtype), x.shape)
    return np.asarray(x)
