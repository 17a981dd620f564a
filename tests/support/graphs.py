"""Small graphs and random data for tests."""

import dataclasses

import jax
import numpy as np

from qjax.core.binding import bind
from qjax.graph import Graph, Node, Tensor
from qjax.ops.registry import lookup


def random_values(rng, shape, dtype):
    """Uniform over the type, with its two ends more frequent."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    info = np.iinfo(dtype)
    values = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.05, rng.choice([info.min, info.max], shape), values).astype(dtype)


def random_inputs(rng, graph, batch=4):
    shapes = [(batch, *t.shape[1:]) if t.shape[:1] == (1,) else t.shape for t in graph.inputs]
    return [random_values(rng, shape, t.dtype) for shape, t in zip(shapes, graph.inputs, strict=True)]


def random_format(rng, dtype="int8", low=1e-3, high=0.3):
    """`(dtype, scale, zero_point)`, with a scale that is log-uniform between `low` and `high`."""
    zero_point = 0 if np.dtype(dtype) == np.int16 else int(random_values(rng, (), dtype))
    return np.dtype(dtype), float(np.exp(rng.uniform(np.log(low), np.log(high)))), zero_point


def activation(name, shape, format_):
    return Tensor(name, shape, *format_)


def indices(values, name="indices"):
    return Tensor.constant(name, values, np.int32)


def single_operator(op, inputs, *formats, **attrs):
    """A graph of one node. Each result has a format `(dtype, scale, zero_point)`; its shape is inferred."""
    computed = list(dict.fromkeys(tensor for tensor in inputs if tensor is not None and tensor.data is None))
    specs = [dataclasses.replace(Tensor("", (), *format_).spec, shape=None) for format_ in formats]

    def results(*arrays):
        values = dict(zip(computed, arrays, strict=True))
        operands = [tensor and tensor.holding(values.get(tensor, tensor.data)) for tensor in inputs]
        return [result.values for result in bind(lookup(op), operands, specs, attrs, differentiable=False)]

    shapes = jax.eval_shape(results, *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in computed))
    outputs = [
        Tensor(f"output_{i}", result.shape, *format_)
        for i, (result, format_) in enumerate(zip(shapes, formats, strict=True))
    ]
    return Graph(computed, outputs, [Node(op, inputs, outputs, attrs)])
