"""Many small graphs through one run of Vela, each held to an outside runtime."""

import dataclasses
import itertools

import numpy as np

import qjax
from qjax import export, targets
from qjax.export.ethos_u.building import run_vela
from qjax.graph import Graph
from support import oracles
from support.graphs import random_inputs
from support.random_operators import OPERATORS, random_operator


def warnings(graph, target="ethos-u55-128", kind="differs"):
    return [each.rule for each in qjax.check(graph, target).warnings if each.rule.startswith(kind)]


def on_npu(rng, target, count, ops=OPERATORS, **options):
    """`count` random operators that the target's NPU runs, taking `ops` in turn."""
    graphs = (random_operator(rng, op, **options) for op in itertools.cycle(ops))
    return list(itertools.islice((graph for graph in graphs if qjax.check(graph, target).ok), count))


def joined(graphs):
    parts = ("inputs", "outputs", "nodes")
    return Graph(*([each for graph in graphs for each in getattr(graph, part)] for part in parts))


def reference(graph, *inputs):
    """TFLM's outputs as a tuple, or else LiteRT's, or None if neither runs the graph."""
    is_uint8 = any(tensor.dtype == np.uint8 for tensor in graph.inputs)
    if is_uint8 and graph.nodes[0].op == "FULLY_CONNECTED":
        return _as_convolution(graph, *inputs)
    for runtime in [oracles.litert] if is_uint8 else [oracles.tflm, oracles.litert]:
        try:
            outputs = runtime(graph, *inputs)
        except oracles.RuntimeRefused:
            continue
        return outputs if isinstance(outputs, tuple) else (outputs,)
    return None


def _as_convolution(graph, x):
    """Only LiteRT has a uint8 dense layer, and rounds it once. Its convolution rounds as TFLM's rule does."""
    (node,) = graph.nodes
    data, weights, *bias = node.inputs
    outputs, depth = weights.shape
    image = dataclasses.replace(data, shape=(1, 1, x.size // depth, depth))
    shape = (outputs, 1, 1, depth)
    kernel = dataclasses.replace(weights, shape=shape, data=weights.data.reshape(shape))
    result = dataclasses.replace(node.output, shape=(*image.shape[:3], outputs))
    attrs = {"activation": node.attrs["activation"]}
    node = dataclasses.replace(
        node, op="CONV_2D", inputs=[image, kernel, *bias], outputs=[result], attrs=attrs
    )
    return (oracles.litert(Graph([image], [result], [node]), x.reshape(image.shape)),)


def defined_inputs(rng, graph, batch):
    """Random inputs on which the runtimes' kernels are defined."""
    inputs = random_inputs(rng, graph, batch)
    if graph.nodes[0].op == "RSQRT":
        return [np.maximum(inputs[0], graph.inputs[0].zero_point).astype(inputs[0].dtype)]
    return [x >> 17 if x.dtype == np.int32 else x for x in inputs]


def as_vela_compiles(graph, target, **options):
    """The emulator of Vela's own file. An exact form need not be a graph that the runtimes could run."""
    return export.emulate(run_vela(graph, targets.target(target), options).loaded)


def differences(graphs, inputs, target, **options):
    """For each graph, by how much Vela's own stream and the runtime differ at most; None without a runtime."""
    emulator = export.emulate(joined(graphs), target, verify=False, **options)
    assert not emulator.cpu_operators
    return differences_on(emulator, graphs, inputs)


def differences_on(emulator, graphs, inputs):
    outputs = emulator(*itertools.chain(*inputs))
    remaining = iter(outputs if isinstance(outputs, tuple) else [outputs])
    largest = []
    for graph, arrays in zip(graphs, inputs, strict=True):
        ours, theirs = [next(remaining) for _ in graph.outputs], reference(graph, *arrays)
        # An operator without a batch axis gives the same for every sample of the others.
        pairs = zip(ours, theirs or (), strict=False)
        errors = [np.abs(a.reshape(-1, b.size).astype(np.int64) - b.ravel()).max() for a, b in pairs]
        largest.append(int(max(errors)) if errors else None)
    return largest
