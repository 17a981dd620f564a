"""From a graph to an ONNX model."""

import json
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qjax.errors import QjaxError
from qjax.graph import Graph, Tensor
from qjax.graph.batches import is_batched

from ..lowering.builder import Operand
from ..lowering.nodes import lower, port_names
from . import exact
from . import qdq as qdq_form
from .arrays import Array, type_code
from .builder import OnnxBuilder

EXACT_OPSET = 20
_OLDEST_OPSET = 13
"""The first with a scale for each channel."""
_INT16_OPSET = 21
"""The first with int16 in QuantizeLinear. ONNX Runtime's optimiser breaks some of its int8 QDQ graphs."""
_AXES_AS_INPUT = 18
"""Before it, every reduction but ReduceSum has its axes as an attribute."""


def _port(name: str, dtype: np.dtype, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, type_code(dtype), shape)


def _input(builder: OnnxBuilder, name: str, tensor: Tensor) -> tuple[Operand, onnx.ValueInfoProto]:
    if is_batched(tensor):
        builder.batch_source = builder.batch_source or name
        x = Array(name, tensor.shape, tensor.dtype, tensor.shape[1:], batched=True)
        return x, _port(name, tensor.dtype, ["batch", *tensor.shape[1:]])
    shared = builder.node("Unsqueeze", name, builder.ints([0]))
    x = Array(shared, tensor.shape, tensor.dtype, tensor.shape, batched=False)
    return x, _port(name, tensor.dtype, tensor.shape)


def _output(builder: OnnxBuilder, y: Operand) -> tuple[str, list[int | str]]:
    """The samples' results, joined along their first axis, and the shape of that."""
    axes = tuple(range(y.ndim))
    if not builder.batch_source:
        return builder.node("Squeeze", builder.read(y, axes), builder.ints([0])), list(y.shape)
    if y.shape[:1] in ((), (1,)):
        return builder.for_each_sample(y, axes[1:]), ["batch", *y.shape[1:]]
    joined = builder.node("Reshape", builder.for_each_sample(y, axes), builder.ints((-1, *y.shape[1:])))
    return joined, [f"batch*{y.shape[0]}", *y.shape[1:]]


def _needed(builder: OnnxBuilder, results: dict[str, str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on. `results` has the value of each output's name."""
    wanted, nodes = set(results.values()), []
    for node in reversed(builder.nodes):
        if node.output[0] in wanted:
            wanted.update(node.input)
            nodes.append(node)
    nodes.reverse()
    read = {name for node in nodes for name in node.input}
    producers = {node.output[0]: node for node in nodes}
    for name, value in results.items():
        if value in producers and value not in read and list(results.values()).count(value) == 1:
            producers[value].output[0] = name
        else:
            nodes.append(helper.make_node("Identity", [value], [name], f"qjax/output/{len(nodes)}"))
    return nodes


def _qdq_opset(graph: Graph, nodes: Sequence[onnx.NodeProto]) -> int:
    """The oldest that holds the nodes, since vendors' tools lag years behind."""
    if any(tensor.dtype == np.int16 for tensor in graph.tensors):
        return _INT16_OPSET
    ops = {node.op_type for node in nodes}
    opsets = range(_OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1)
    return next(opset for opset in opsets if all(onnx.defs.has(op, opset) for op in ops))


def _metadata(graph: Graph, names: Sequence[str], state_names: Sequence[str]) -> dict[str, str]:
    formats = {
        name: {"scale": np.asarray(t.scale).tolist(), "zero_point": np.asarray(t.zero_point).tolist()}
        for name, t in zip(names, (*graph.inputs, *graph.outputs), strict=True)
        if t.scale is not None
    }
    metadata = {"quantization": json.dumps(formats)}
    if state_names:
        state = graph.init_state()
        first = (np.asarray(state[key]).tolist() for key in graph.memory.tensors)
        metadata["initial_state"] = json.dumps(dict(zip(state_names, first, strict=True)))
    return metadata


def write(graph: Graph, qdq: bool = False) -> bytes:
    """The bytes of the `.onnx` file for a graph. A streaming model's state follows its inputs and outputs."""
    builder, names, memory = OnnxBuilder(), port_names(graph), graph.memory.tensors
    pairs = [_input(builder, name, tensor) for name, tensor in zip(names.inputs, graph.inputs, strict=True)]
    rows: int | str = "batch" if builder.batch_source else 1
    state = {
        key: Array(name, t.shape, t.dtype, t.shape, bool(builder.batch_source))
        for name, (key, t) in zip(names.state, memory.items(), strict=True)
    }
    rules = qdq_form.RULES if qdq else exact.RULES
    outputs, next_state = lower(graph, builder, rules, "ONNX", [x for x, _ in pairs], state)
    results = [_output(builder, y) for y in outputs]
    for y in next_state.values():
        results.append((builder.for_each_sample(y, tuple(range(y.ndim))), [rows, *y.shape]))
    tensors = (*graph.outputs, *memory.values())
    ports = list(zip((*names.outputs, *names.next_state), results, tensors, strict=True))
    nodes = _needed(builder, {name: value for name, (value, _), _ in ports})
    opset = _qdq_opset(graph, nodes) if qdq else EXACT_OPSET
    for node in nodes:
        if opset < _AXES_AS_INPUT and node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            axes = numpy_helper.to_array(builder.initializers[node.input.pop()])
            node.attribute.append(helper.make_attribute("axes", axes.tolist()))
    read = {name for node in nodes for name in node.input}
    initializers = [tensor for name, tensor in builder.initializers.items() if name in read]
    if sum(len(tensor.raw_data) for tensor in initializers) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise QjaxError("the constants take more than the 2 GB that one ONNX file holds; save a .tflite file")
    body = helper.make_graph(
        nodes,
        graph.name or "main",
        [*(port for _, port in pairs), *(_port(x.name, x.dtype, [rows, *x.shape]) for x in state.values())],
        [_port(name, tensor.dtype, shape) for name, (_, shape), tensor in ports],
        initializers,
    )
    imports = [helper.make_opsetid("", opset)]
    ir_version = helper.find_min_ir_version_for(imports)
    model = helper.make_model(body, producer_name="qjax", ir_version=ir_version, opset_imports=imports)
    helper.set_model_props(model, _metadata(graph, (*names.inputs, *names.outputs), names.state))
    return model.SerializeToString()
