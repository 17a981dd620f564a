"""The promise, as one assertion: training, the integer graph, the saved file and the NPU agree."""

import jax
import numpy as np

import qjax
from qjax import export
from qjax.core.operator import as_tuple
from support.oracles import assert_equal, litert, tflm


def dequantized(graph, outputs):
    return tuple(t.dequantize(y) for t, y in zip(graph.outputs, as_tuple(outputs), strict=True))


def needs_litert(graph):
    return not qjax.check(graph, "tflm").ok


def assert_exact(net, params, *inputs, trained=None, emulate=True):
    """Returns the frozen graph. `trained` is the forward pass, if the caller has run it."""
    graph = net.freeze(params)
    integers = [t.quantize(x) for t, x in zip(graph.inputs, jax.tree.leaves(inputs), strict=True)]
    outputs = jax.jit(graph)(*integers)
    trained = net.apply(params, *inputs) if trained is None else trained
    assert_equal(tuple(jax.tree.leaves(trained)), dequantized(graph, outputs))
    if needs_litert(graph):
        assert_equal(graph.replace(arithmetic="litert")(*integers), litert(graph, *integers))
    else:
        assert_equal(outputs, tflm(graph, *integers))
    if emulate and net.target.emulation:
        assert_equal(export.emulate(graph, net.target)(*integers), outputs)
    return graph


def decibels(approximate, exact):
    """The least signal-to-noise ratio over the outputs."""
    pairs = zip(jax.tree.leaves(approximate), jax.tree.leaves(exact), strict=True)
    return min(10 * np.log10(np.sum(np.square(b)) / (np.sum(np.square(a - b)) + 1e-30)) for a, b in pairs)
