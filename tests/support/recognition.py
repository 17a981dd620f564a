"""Compares what the front end recognises with the model itself."""

import jax
import numpy as np

from qjax.frontend import recognise


def batch_of(inputs, size=3):
    """A tuple is the shape of one real sample; an array is a batch already."""
    rng = np.random.default_rng(7)
    return [rng.normal(size=(size, *x)).astype(np.float32) if isinstance(x, tuple) else x for x in inputs]


def assert_close(found, expected, tolerance=1e-4):
    for y, z in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        z = np.asarray(z, np.float32)
        np.testing.assert_allclose(np.reshape(y, z.shape), z, atol=tolerance * np.abs(z).max() + 1e-6)


def assert_same(model, *inputs, params=None, tolerance=1e-4):
    """Recognise `model`, and run its graph on other data than the trace did."""
    batch = batch_of(inputs)
    recognised = recognise(model, batch, params)
    expected = jax.jit(lambda *x: model(*x) if params is None else model(params, *x))(*batch)
    graph = recognised.graph
    found = graph(*(x.astype(t.dtype) for x, t in zip(jax.tree.leaves(batch), graph.inputs, strict=True)))
    assert_close(found, expected, tolerance)
    return recognised


def operators(recognised):
    """The operators in order, with fused activations and without reshapes, which cost nothing."""
    return " ".join(
        "+".join([node.op, node.attrs.get("activation", "NONE")]).removesuffix("+NONE")
        for node in recognised.graph.nodes
        if node.op != "RESHAPE"
    )
