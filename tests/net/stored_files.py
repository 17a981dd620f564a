"""The nets behind `stored/files_of_version_1.json`. To write that file, run this one with commit a7478a4 installed."""

import json
from pathlib import Path

import jax
import numpy as np

import qjax
from qjax import training
from qjax.export import tflite
from qjax.graph import Graph, Node, Tensor

STORED = Path(__file__).parent / "stored" / "files_of_version_1.json"
X = np.cos(np.arange(4 * 9 * 9 * 2, dtype=np.float32) ** 2).reshape(4, 9, 9, 2).round(2)
STEM = "model/activation/Relu;model/batch_normalization/FusedBatchNormV3;model/conv2d/BiasAdd;model/conv2d/Conv2D"
BLOCK = (
    "model/activation_1/Relu;model/batch_normalization_1/FusedBatchNormV3;model/depthwise_conv2d/depthwise"
)


def float_file():
    """Its layers are named as TensorFlow's converter names them, and the stem's stride needs a rewrite."""

    def weights(name, *shape):
        values = np.sin(np.arange(np.prod(shape)) ** 2.0).round(2).reshape(shape)
        return Tensor.constant(name, values, np.float32)

    x = Tensor("x", (1, 9, 9, 2), np.float32)
    stem, block = Tensor(STEM, (1, 3, 3, 3), np.float32), Tensor(BLOCK, (1, 3, 3, 3), np.float32)
    first = [x, weights("model/conv2d/Conv2D", 3, 3, 3, 2), weights("stem_bias", 3)]
    second = [stem, weights("model/depthwise_conv2d/depthwise", 1, 2, 2, 3), weights("block_bias", 3)]
    nodes = [
        Node("CONV_2D", first, [stem], {"stride": (4, 4), "activation": "RELU"}),
        Node("DEPTHWISE_CONV_2D", second, [block], {"activation": "RELU"}),
    ]
    return tflite.read(tflite.write(Graph([x], [block], nodes)))


def with_a_head():
    backbone = qjax.trace(float_file())
    return qjax.trace(lambda x: {"score": backbone.apply_float(backbone.params, x).mean((1, 2))}, X)


CASES = {
    "full name": lambda: qjax.trace(float_file(), activations={STEM: "int16"}),
    # The short name of the stem matches this pattern too, and its full name does not.
    "wildcard": lambda: qjax.trace(float_file(), weights={"model/[ad]*[eu]": "int4"}),
    "backbone": with_a_head,
}


def calibrated(name):
    net = CASES[name]()
    params = training.calibrate(net, [X])
    found = {"ranges": params["ranges"], "outputs": net.apply(params, X)}
    return jax.tree.map(lambda x: np.asarray(x).tolist(), found)


if __name__ == "__main__":
    STORED.write_text(json.dumps({name: calibrated(name) for name in CASES}) + "\n")
