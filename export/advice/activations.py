"""Narrower activations: throughout the model, or only at its inputs and outputs."""

import dataclasses
import json
from collections.abc import Iterator

import numpy as np

from qjax.core.operator import Family
from qjax.graph import Graph, Node, Tensor
from qjax.graph.names import unique_names
from qjax.net import trace
from qjax.net.formats import Formats
from qjax.net.prepare.skeleton import PLACEHOLDER
from qjax.targets.advice import UNITS, Change

from .steps import CALIBRATED, Ladder, Step, Subject


def throughout(subject: Subject) -> Iterator[Ladder]:
    graph, net = subject.graph, subject.net
    if not any(_is_wide(tensor) for node in graph.nodes for tensor in node.outputs):
        return

    def in_int8(graph: Graph) -> Graph:
        if net is None or net.calibrated:
            planned = trace(_in_float(graph), target=subject.target, activations="int8")
        else:
            int8 = Formats.parse("int8", "int8").activations
            planned = net.in_formats(dataclasses.replace(net.plan.formats, activations=int8, decisions=()))
        return _with_weights_of(graph, planned.skeleton)

    how = '`activations="int8"` in `qjax.trace`'
    if net is None or net.calibrated:
        how += " of the float model, or `--activations int8` with `--calibrate`"
    what = "int8 in place of float" if subject.is_float else "int8 activations"
    change = Change("activations", "int8", what, how)
    yield Ladder([Step(change, in_int8, margin=CALIBRATED)], UNITS)


def _is_wide(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "f" or (tensor.scale is not None and tensor.dtype.itemsize > 1)


def _in_float(graph: Graph) -> Graph:
    """The float model that a quantized graph stands for."""
    floats = {
        t: Tensor(
            t.name, t.shape, np.float32, data=None if t.data is None else np.asarray(t.dequantize(t.data))
        )
        for t in graph.tensors
        if t.scale is not None
    }
    nodes = []
    for node in graph.nodes:
        if node.operator.family is Family.CONVERSION:
            floats[node.output] = floats.get(node.inputs[0], node.inputs[0])
        else:
            nodes.append(node)
    return graph.replace(nodes=nodes, metadata={}).with_tensors(floats)


def _with_weights_of(graph: Graph, skeleton: Graph) -> Graph:
    """A skeleton has the weights as they were traced, and `graph` has them as they were trained and pruned."""
    trained = {(t.name, t.shape, t.dtype): t.data for t in graph.tensors if t.data is not None}
    kernels = (node.inputs[node.operator.weights[0]] for node in skeleton.nodes if node.operator.weights)
    found = {t: trained.get((t.name, t.shape, t.dtype)) for t in kernels if t.data is not None}
    return skeleton.with_tensors(
        {t: dataclasses.replace(t, data=x) for t, x in found.items() if x is not None}
    )


def at_the_boundary(subject: Subject) -> Iterator[Ladder]:
    """Inputs and outputs in the format that the layers work in, so that the firmware does what converted them."""
    graph, steps = subject.graph, []
    inputs, outputs = _inner_ends(graph)
    pins = _pins(subject)
    if (inputs, outputs) != (list(graph.inputs), list(graph.outputs)):
        steps.append(_cut(subject, inputs, outputs))
    if pins:
        how = f"`pin_inputs={{{', '.join(f'{i}: {pin}' for i, pin in pins.items())}}}` in `qjax.trace`"
        change = Change("boundary", [graph.inputs[i].name for i in pins], "a pinned int8 input", how)
        pinned = Step(change, lambda graph: _with_int8_inputs(graph, list(pins)), margin=CALIBRATED)
        # Where the two come to the same, a pin is the plainer way.
        same = outputs == list(graph.outputs) and inputs == [_converted(graph, t) for t in graph.inputs]
        steps = [pinned] if same else [*steps, pinned]
    if steps:
        yield Ladder(steps, UNITS)


def _cut(subject: Subject, inputs: list[Tensor], outputs: list[Tensor]) -> Step:
    graph, names = subject.graph, unique_names(subject.graph.tensors)
    sides = {"input": (inputs, graph.inputs), "output": (outputs, graph.outputs)}
    moved = {side: [t for t in new if t not in old] for side, (new, old) in sides.items()}
    ends = " and ".join(f"{ends[0].dtype} {side}" for side, ends in moved.items() if ends)
    arguments = json.dumps([names[t] for t in outputs]) if moved["output"] else "graph.outputs"
    arguments += f", inputs={json.dumps([names[t] for t in inputs])}" if moved["input"] else ""
    how = f"`graph.cut({arguments})`" + ("" if subject.net is None else " of the frozen graph")
    how += ", and the firmware does the conversions and scaling that are cut off"

    def edit(graph: Graph) -> Graph:
        inputs, outputs = _inner_ends(graph)
        return graph.cut(outputs, inputs)

    return Step(Change("boundary", [names[t] for t in (*inputs, *outputs)], f"a pinned {ends}", how), edit)


def _inner_ends(graph: Graph) -> tuple[list[Tensor], list[Tensor]]:
    """The integers nearest the layers, from which the inputs and outputs differ only by a shift and a scale."""

    def after(tensor: Tensor) -> Tensor | None:
        readers = graph.consumers[tensor]
        return readers[0].output if len(readers) == 1 and _rescales(readers[0]) else None

    inputs, outputs = list(graph.inputs), list(graph.outputs)
    for position, tensor in enumerate(graph.inputs):
        while tensor not in graph.outputs and (following := after(tensor)) and following not in graph.outputs:
            tensor = following
            if tensor.scale is not None and tensor.dtype.itemsize <= inputs[position].dtype.itemsize:
                inputs[position] = tensor
    for position, tensor in enumerate(graph.outputs):
        while (node := graph.producers.get(tensor)) and _rescales(node) and tensor not in inputs:
            (tensor,) = (operand for operand in node.inputs if operand and operand.data is None)
            # An output is cut only for a narrower type: the last layer's own scaling is part of the model.
            is_narrower = (
                tensor.scale is not None and tensor.dtype.itemsize < outputs[position].dtype.itemsize
            )
            if is_narrower and tensor not in (*inputs, *outputs):
                outputs[position] = tensor
    return inputs, outputs


def _rescales(node: Node) -> bool:
    """Whether it converts one tensor, or shifts or scales it by constants."""
    operator, operands = node.operator, [tensor for tensor in node.inputs if tensor and tensor.data is None]
    if len(operands) != 1 or len(node.outputs) != 1 or operands[0].shape != node.output.shape:
        return False
    if node.attrs.get("activation", "NONE") != "NONE":
        return False
    if operator.is_depthwise:
        return node.inputs[1].size == node.output.shape[-1]
    is_arithmetic = operator.is_elementwise and operator.combines is not None and operator.degree == 1
    return operator.family is Family.CONVERSION or (is_arithmetic and not operator.keeps_scale)


def _pins(subject: Subject) -> dict[int, str]:
    """For each int16 input of a net, the int8 format with the same range. Calibration's own types stay."""
    net, pins = subject.net, {}
    if net is None or net.calibrated or net.plan.formats.decisions:
        return {}
    for position, tensor in enumerate(subject.graph.inputs):
        if tensor.dtype == np.int16 and net.plan.real_inputs[position].dtype.kind == "f":
            is_known = tensor.scale != PLACEHOLDER[0]
            pins[position] = (
                f'({f"{256 * tensor.scale:.6g}, 0" if is_known else "scale, zero_point"}, "int8")'
            )
    return pins


def _converted(graph: Graph, tensor: Tensor) -> Tensor:
    """The int8 tensor that an input is converted to at once, or else the input."""
    readers = graph.consumers[tensor]
    converts = len(readers) == 1 and readers[0].operator.family is Family.CONVERSION
    return readers[0].output if converts and readers[0].output.dtype == np.int8 else tensor


def _with_int8_inputs(graph: Graph, positions: list[int]) -> Graph:
    """As `trace` plans it: int16 layers get their operand from a conversion."""
    inputs, nodes = list(graph.inputs), list(graph.nodes)
    for position in positions:
        wide = inputs[position]
        inputs[position] = _converted(graph, wide)
        if inputs[position] is not wide:
            nodes.remove(graph.consumers[wide][0])
        elif wide.dtype == np.int16:
            inputs[position] = Tensor(f"{wide.name}/pinned", wide.shape, np.int8, 256 * wide.scale)
            nodes.insert(0, Node("QUANTIZE", [inputs[position]], [wide]))
    return graph.replace(inputs=inputs, nodes=nodes)
