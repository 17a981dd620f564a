"""Small ONNX files, built with `onnx.helper`, and what ONNX Runtime computes from them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from qjax import export
from qjax.core.operator import as_tuple


class Model:
    """`m.Relu(x)` adds a node. An operand is a name, an array, a list of integers, or None."""

    def __init__(self, opset=17):
        self.opset, self.nodes, self.inputs, self.constants = opset, [], [], []
        self.random = np.random.default_rng(0)

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        )
        return name

    def constant(self, value, name=None):
        value = np.float32(value) if isinstance(value, float) else value
        self.constants.append(numpy_helper.from_array(np.asarray(value), name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape, name=None):
        return self.constant(self.random.normal(0, 0.4, shape).astype(np.float32), name)

    def __getattr__(self, op):
        def add(*operands, name=None, results=1, **attributes):
            name = name or f"{op}_{len(self.nodes)}"
            inputs = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands]
            outputs = [f"{name}_output_{index}" for index in range(results)]
            self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
            return outputs[0] if results == 1 else outputs

        return add

    def proto(self, outputs):
        results = [
            helper.make_empty_tensor_value_info(y)
            for y in ([outputs] if isinstance(outputs, str) else outputs)
        ]
        graph = helper.make_graph(self.nodes, "model", self.inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def save(self, folder, outputs, **options):
        onnx.save(self.proto(outputs), folder / "model.onnx", **options)
        return folder / "model.onnx"


def run(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_reads(path, *inputs, input_shapes=None):
    """The graph gives ONNX Runtime's outputs, on other data than `load` tried. A tuple is a shape."""
    random = np.random.default_rng(5)
    inputs = [random.normal(size=x).astype(np.float32) if isinstance(x, tuple) else x for x in inputs]
    graph = export.load(path, input_shapes=input_shapes)
    found = graph(*(x.astype(tensor.dtype) for x, tensor in zip(inputs, graph.inputs, strict=True)))
    for ours, theirs in zip(as_tuple(found), run(path, *inputs), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max() + 1e-6)
    return graph
