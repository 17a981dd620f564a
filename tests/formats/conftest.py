import numpy as np
import pytest

from qjax.graph import Graph, Node, Tensor
from support.graphs import indices, random_values


@pytest.fixture
def classifier():
    """A convolution, a residual sum, pooling, a dense layer and softmax."""
    rng = np.random.default_rng(0)

    def layer(name, x, shape):
        scale = rng.uniform(0.001, 0.002, shape[0]).astype(np.float32)
        weights = np.maximum(random_values(rng, shape, np.int8), -127)
        bias = rng.integers(-999, 999, shape[0])
        return [
            x,
            Tensor.constant(f"{name}/weights", weights, scale=scale),
            Tensor.constant(f"{name}/bias", bias, np.int32, scale=scale * np.float32(x.scale)),
        ]

    x = Tensor("image", (1, 6, 6, 4), np.int8, 0.02, -3)
    features, total = (
        Tensor("features", x.shape, np.int8, 0.013, -128),
        Tensor("sum", x.shape, np.int8, 0.03, -40),
    )
    pooled, logits = (
        Tensor("pooled", (1, 4), np.int8, 0.008, -50),
        Tensor("logits", (1, 5), np.int8, 0.004, 7),
    )
    y = Tensor("probabilities", (1, 5), np.int8, 1 / 256, -128)
    nodes = [
        Node("CONV_2D", layer("conv", x, (4, 3, 3, 4)), [features], {"activation": "RELU"}),
        Node("ADD", [x, features], [total]),
        Node("MEAN", [total, indices([1, 2])], [pooled]),
        Node("FULLY_CONNECTED", layer("dense", pooled, (5, 4)), [logits]),
        Node("SOFTMAX", [logits], [y], {"beta": 8.0}),
    ]
    return Graph([x], [y], nodes)


@pytest.fixture
def streaming():
    """Adds each frame to what a variable holds."""
    x, before, y = (Tensor(name, (1, 4), np.int8, 0.1, 3) for name in ("frame", "before", "total"))
    handle = Tensor("handle", (), np.int32, file_type="RESOURCE")
    nodes = [
        Node("VAR_HANDLE", [], [handle], {"container": "", "shared_name": "total"}),
        Node("READ_VARIABLE", [handle], [before]),
        Node("ADD", [x, before], [y]),
        Node("ASSIGN_VARIABLE", [handle, y], []),
    ]
    return Graph([x], [y], nodes)
