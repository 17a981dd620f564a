"""A small model with weights, and a way to change its file."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.export import tflite
from qjax.graph import Graph, Node, Tensor
from support.graphs import indices

INT8 = (np.dtype(np.int8), 0.1, 3)


def weights(shape, axis=0, largest=127, **extra):
    values = np.random.default_rng(0).integers(-largest - 1, largest + 1, shape)
    scale = np.linspace(0.1, 0.2, shape[axis]) / largest
    return Tensor.constant("weights", values, np.int8, scale=scale, axis=axis, **extra)


def bias(kernel, dtype=np.int32):
    return Tensor.constant("bias", 9 * np.arange(kernel.scale.size), dtype, scale=0.1 * kernel.scale)


def classifier(**packing):
    """Convolution, depthwise convolution, reshape and dense. Odd sizes leave a packed byte half full."""
    x, mixed, filtered = (Tensor(name, (1, 3, 3, 3), *INT8) for name in ("x", "mixed", "filtered"))
    flat, y = Tensor("flat", (1, 27), *INT8), Tensor("y", (1, 5), *INT8)
    kernels = (
        weights((3, 3, 3, 3), **packing),
        weights((1, 3, 3, 3), 3, **packing),
        weights((5, 27), **packing),
    )
    if packing:
        kernels = (*kernels[:2], Tensor.constant("dense", kernels[2].data, scale=0.02, file_type="INT4"))
    nodes = [
        Node("CONV_2D", (x, kernels[0], bias(kernels[0])), (mixed,)),
        Node("DEPTHWISE_CONV_2D", (mixed, kernels[1], bias(kernels[1])), (filtered,)),
        Node("RESHAPE", (filtered, indices([1, 27])), (flat,)),
        Node("FULLY_CONNECTED", (flat, kernels[2], None), (y,)),
    ]
    return Graph([x], [y], nodes)


def unpacked(graph=None):
    return schema.ModelT.InitFromPackedBuf(tflite.write(graph or classifier()))


def packed(model):
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def edited(path, value, graph=None):
    """The file, with the field at a path such as `subgraphs.0.inputs` set to `value`."""
    model = parent = unpacked(graph)
    *steps, last = path.split(".")
    for step in steps:
        parent = parent[int(step)] if step.isdigit() else getattr(parent, step)
    setattr(parent, last, value)
    return packed(model)
