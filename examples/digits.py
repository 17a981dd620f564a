"""Train a small CNN in float, fine-tune it on the NPU's integers, export it, and run it on an emulated NPU."""

import argparse
import gzip
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import qjax
from qjax import export, training

TARGET = "ethos-u55-128"


class Block(nnx.Module):
    def __init__(self, inputs, outputs, size, rngs, stride=1, groups=1):
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, feature_group_count=groups, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)

    def __call__(self, x):
        return nnx.relu(self.norm(self.conv(x)))


class SeparableCnn(nnx.Module):
    def __init__(self, side, rngs):
        self.stem = Block(1, 16, 3, rngs, stride=1 if side < 16 else 2)
        self.depthwise = Block(16, 16, 3, rngs, groups=16)
        self.pointwise = Block(16, 32, 1, rngs)
        self.head = nnx.Linear(32 * (side // (2 if side < 16 else 4)) ** 2, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(self.pointwise(self.depthwise(self.stem(x))), (2, 2), (2, 2))
        return self.head(x.reshape(len(x), -1))


def digits():
    from sklearn.datasets import load_digits

    data = load_digits()
    x, y = (data.images[..., None] / 16).astype(np.float32), data.target
    test = np.arange(len(x)) % 4 == 0
    return x[~test], y[~test], x[test], y[test]


def fashion_mnist(folder):
    def read(name, header):
        packed = folder / f"{name}-ubyte.gz"
        data = (
            gzip.decompress(packed.read_bytes()) if packed.exists() else packed.with_suffix("").read_bytes()
        )
        return np.frombuffer(data, np.uint8, offset=header)

    def part(name):
        images = read(f"{name}-images-idx3", 16).reshape(-1, 28, 28, 1)
        return images.astype(np.float32) / 255, read(f"{name}-labels-idx1", 8).astype(np.int32)

    return *part("train"), *part("t10k")


def shuffled(x, y, size=64):
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(x))
        for chosen in order[: len(x) // size * size].reshape(-1, size):
            yield x[chosen], y[chosen]


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def train_in_float(model, data, steps):
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(3e-3, steps)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(x), y))(model))

    for _ in range(steps):
        step(model, optimizer, *next(data))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fashion-mnist", type=Path, metavar="FOLDER", help="train on the IDX files in FOLDER"
    )
    parser.add_argument("--output", default="model.tflite")
    arguments = parser.parse_args()
    try:
        x, y, x_test, y_test = fashion_mnist(arguments.fashion_mnist) if arguments.fashion_mnist else digits()
    except OSError as error:
        parser.error(f"cannot read the data: {error}")
    data, steps = shuffled(x, y), 2000 if arguments.fashion_mnist else 300

    model = SeparableCnn(x.shape[1], nnx.Rngs(0))
    print(f"training in float for {steps} steps")
    train_in_float(model, data, steps)
    model.eval()

    net = qjax.trace(model, x[:1], target=TARGET)
    print(qjax.check(net))
    params = training.calibrate(net, [next(data)[0] for _ in range(8)])

    def loss(params, x, y):
        return cross_entropy(net.apply(params, x), y)

    params = training.fit(params, loss, data, optax.adam(1e-4), steps=steps // 4)

    graph = net.freeze(params)
    export.save(graph, arguments.output)
    xq = graph.inputs[0].quantize(x_test)
    yq = np.asarray(jax.jit(graph)(xq))
    on_npu = export.emulate(arguments.output, TARGET)(xq)
    in_training = net.apply(params, x_test)
    cost = export.estimate(graph)

    for name, scores in (
        ("float", nnx.jit(lambda m, x: m(x))(model, x_test)),
        ("integer graph", yq),
        ("emulated NPU", on_npu),
    ):
        print(f"accuracy, {name + ':':15} {np.mean(scores.argmax(axis=1) == y_test):.2%}")
    differing = [int(np.sum(on_npu != yq)), int(np.sum(graph.outputs[0].dequantize(yq) != in_training))]
    print(
        f"of {yq.size} outputs, {differing[0]} differ on the NPU and {differing[1]} in training's forward pass"
    )
    print(f"Vela's estimates for {TARGET}: {cost.cycles:,} cycles, {cost.sram / 1024:.1f} KiB of SRAM")
    raise SystemExit(any(differing))


if __name__ == "__main__":
    main()
