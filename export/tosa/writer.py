"""From a graph to a TOSA file."""

import dataclasses

import numpy as np

from qjax.errors import QjaxError
from qjax.graph import Graph, Tensor

from ..lowering.builder import Inexpressible, Operand, Value
from ..lowering.nodes import lower, port_names
from .builder import INT8, INT32, TosaBuilder
from .flatbuffer import TYPE_CODES, Operation, pack
from .level import MOST_AXES
from .limbs import LimbBuilder
from .rules import RULES


def _with_integer_ports(graph: Graph) -> Graph:
    """The graph between the QUANTIZE of each float input and the DEQUANTIZE of each float output."""
    for x in graph.inputs:
        # Converters put the change from NCHW to NHWC before the QUANTIZE.
        moved, chain = x, []
        while (
            len(users := graph.consumers[moved]) == 1 and x.dtype.kind == "f" and moved not in graph.outputs
        ):
            chain.append(moved)
            moved = users[0].outputs[0]
            if users[0].op == "QUANTIZE":
                integers = {
                    t: Tensor(t.name, t.shape, moved.dtype, moved.scale, moved.zero_point) for t in chain
                }
                graph = graph.replace(nodes=[node for node in graph.nodes if node is not users[0]])
                graph = graph.with_tensors({**integers, moved: integers[chain[-1]]})
            if users[0].op not in ("RESHAPE", "TRANSPOSE"):
                break
    last = {
        y: graph.producers[y]
        for y in graph.outputs
        if y in graph.producers and graph.producers[y].op == "DEQUANTIZE" and not graph.consumers[y]
    }
    return graph.replace(
        outputs=[last[y].inputs[0] if y in last else y for y in graph.outputs],
        nodes=[node for node in graph.nodes if node not in last.values()],
    )


def _without_int64(graph: Graph) -> Graph:
    """Indices are int32, as they are when JAX runs the graph. Only a bias keeps its width."""
    narrowed = {}
    for tensor in graph.tensors:
        if tensor.dtype == np.int64 and (tensor.data is None or tensor.scale is None):
            data = None if tensor.data is None else tensor.data.astype(INT32)
            is_bias = any(node.operator.bias for node in graph.consumers[tensor])
            if data is None or (np.array_equal(data, tensor.data) and not is_bias):
                narrowed[tensor] = dataclasses.replace(tensor, dtype=INT32, data=data)
    return graph.with_tensors(narrowed) if narrowed else graph


def _received(builder: TosaBuilder, name: str, tensor: Tensor) -> Operand:
    x = Value(name, tensor.shape, tensor.dtype)
    if tensor.dtype != np.uint8 or len(tensor.shape) > MOST_AXES:
        return x
    lowered = builder.constant(builder.rescale(x, dtype=INT8, zero_points=(128, 0), unsigned=(True, False)))
    return dataclasses.replace(lowered, dtype=x.dtype)


def _returned(builder: TosaBuilder, y: Operand, taken: set[str]) -> str:
    """The name of a result that can take an output's name."""
    if y.dtype == np.uint8:
        y = builder.rescale(y, dtype=INT8, zero_points=(128, 128), unsigned=(False, True))
    y = builder.constant(y)
    while y.name in taken or y.name not in builder.operations or builder.operations[y.name].op == "CONST":
        y = builder.emit("IDENTITY", [y], y.shape, y.dtype)
    taken.add(y.name)
    return y.name


def _needed(builder: TosaBuilder, names: dict[str, str]) -> list[Operation]:
    """The operations that the outputs depend on. `names` gives each output its name in the file."""
    wanted, operations = set(names), []
    for operation in reversed(builder.operations.values()):
        if operation.name in wanted:
            wanted.update(operation.inputs)
            name, *inputs = (names.get(x, x) for x in (operation.name, *operation.inputs))
            operations.append(dataclasses.replace(operation, name=name, inputs=tuple(inputs)))
    return operations[::-1]


def write(graph: Graph, integer_io: bool = False) -> bytes:
    """The bytes of the `.tosa` file for a graph. A streaming model's state follows its inputs and outputs."""
    names, builder = port_names(graph), LimbBuilder()
    graph = _without_int64(_with_integer_ports(graph) if integer_io else graph)
    memory = graph.memory.tensors
    ports = dict(zip((*names.inputs, *names.state), (*graph.inputs, *memory.values()), strict=True))
    received = [_received(builder, name, tensor) for name, tensor in ports.items()]
    count = len(graph.inputs)
    state = dict(zip(memory, received[count:], strict=True))
    outputs, state = lower(graph, builder, RULES, "TOSA", received[:count], state)
    for port in (*ports.values(), *graph.outputs):
        if port.dtype.name not in TYPE_CODES or not port.size or len(port.shape) > MOST_AXES:
            raise QjaxError(f"TOSA's integer profile has no input or output like {port}; save a .tflite file")
    taken: set[str] = set()
    try:
        results = [_returned(builder, y, taken) for y in (*outputs, *state.values())]
    except Inexpressible as error:
        raise QjaxError(f"TOSA cannot express an output: {error}") from None
    output_names = dict(zip(results, (*names.outputs, *names.next_state), strict=True))
    inputs = [Operation("", (), name, tensor.shape, tensor.dtype) for name, tensor in ports.items()]
    return pack(inputs, _needed(builder, output_names), list(output_names.values()))
