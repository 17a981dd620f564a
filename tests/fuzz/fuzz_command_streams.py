"""Fuzzes the decoder of Ethos-U command streams, and runs what it accepts.

    python tests/fuzz/fuzz_command_streams.py CORPUS -max_total_time=120 -rss_limit_mb=2000 -timeout=10

An input is the payload's length in four bytes, the payload, and the constants.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import numpy as np

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("", "tflite")]

with atheris.instrument_imports(include=["qjax.emulator"]):
    from qjax import QjaxError, emulator, export

SIZES = {1: 4096, 2: 4096}


def u85_graphs():
    """What only its streams have: chains, kept accumulators, matrix products, resizing, gathers, both formats."""
    from small_models import INT8

    from qjax.graph import Graph, Tensor
    from qjax.graph.builder import Builder

    rng, x = np.random.default_rng(0), Tensor("x", (1, 6, 6, 4), *INT8)
    rows = Tensor("rows", (3,), np.int32)

    def convolution(b, x, weights, **attrs):
        bias = b.constant(np.zeros(len(weights)), np.int32, x.scale / 64)
        return b.op("CONV_2D", (x, b.constant(weights, np.int8, 1 / 64), bias), padding="SAME", **attrs)

    def sparse(b):
        return convolution(b, x, rng.integers(-9, 9, (9, 2, 2, 4)) * [1, 0, 1, 0], stride=(4, 4))

    def few_values(b):
        return convolution(b, b.reshape(x, (1, 1, 1, 144)), rng.choice([-3, 1, 5], (32, 1, 1, 144)))

    def chain(b):
        mask = b.binary("LESS", b.binary("MUL", b.binary("ADD", x, x), x), 0.5, like=Tensor("", (), bool))
        return b.op("SELECT_V2", (mask, x, b.op("TANH", [x])), like=x)

    def matrices(b):
        product = b.op("BATCH_MATMUL", (x, b.transpose(x, (0, 1, 3, 2))))
        return b.op("ARG_MAX", (product, b.integers(3)), like=rows, output_type=2)

    def resized(b):
        larger = b.op("RESIZE_BILINEAR", (x, b.integers([12, 12])), half_pixel_centers=True)
        return b.op("GATHER", (b.reshape(larger, (12, 48)), rows), axis=0)

    for layers in (sparse, few_values, chain, matrices, resized):
        b = Builder()
        y = layers(b)
        yield Graph([x, rows] if layers is resized else [x], [y], b.nodes)


def seeds():
    from small_models import INT8, classifier

    from qjax.graph import Graph, Node, Tensor

    x, pooled, doubled = (Tensor("t", (1, size, size, 3), *INT8) for size in (4, 2, 2))
    y = Tensor("y", doubled.shape, np.int8, 1 / 256, -128)
    nodes = [
        Node("AVERAGE_POOL_2D", (x,), (pooled,)),
        Node("ADD", (pooled, pooled), (doubled,)),
        Node("LOGISTIC", (doubled,), (y,)),
    ]
    cases = [(classifier(), "ethos-u55-128"), (Graph([x], [y], nodes), "ethos-u65-512")]
    cases += [(classifier(), "ethos-u85-256"), (Graph([x], [y], nodes), "ethos-u85-128")]
    cases += zip(u85_graphs(), (f"ethos-u85-{macs}" for macs in (1024, 512, 256, 2048, 128)), strict=True)
    for graph, target in cases:
        with tempfile.TemporaryDirectory() as folder:
            export.compile(graph, Path(folder, "compiled.tflite"), target, verify=False)
            operands = export.load(Path(folder, "compiled.tflite")).nodes[0].inputs
        payload, constants = (tensor.data.tobytes() for tensor in operands[:2])
        yield len(payload).to_bytes(4, "little") + payload + constants


def one_input(data):
    end = 4 + int.from_bytes(data[:4], "little")
    try:
        program = emulator.decode(data[4:end], data[end:], SIZES)
        program.run({region: np.zeros((1, size), np.uint8) for region, size in SIZES.items()})
    except QjaxError:
        return


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed_{index}").write_bytes(seed)
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
