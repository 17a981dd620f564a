"""What narrower weights, pruning, streaming and cheaper forms save, by Vela's estimates.

Run it as `python benchmarks/smaller.py`, with words after it to run only the rows that hold one. It prints the
table of docs/smaller.md. The weights are random.
"""

import functools
import sys
from collections.abc import Callable

import numpy as np
from flax import nnx

import qjax
from qjax import export, training
from qjax.export.ethos_u.cost import estimate_without_running

U55, U85 = "ethos-u55-128", "ethos-u85-256"
NO_FORMS = "as written"

ROWS: dict[tuple[str, str], Callable[[str], qjax.Graph]] = {}
"""From a model and a change to a function that gives the integer graph for a target."""


def samples(*shape):
    return np.random.default_rng(0).normal(size=(16, *shape)).astype(np.float32)


def calibrated(model, x, target, **options):
    net = qjax.trace(model, x[:1], target=target, **options)
    return net, training.calibrate(net, [x])


def frozen(model, x, target, **options):
    net, params = calibrated(model, x, target, **options)
    return net.freeze(params)


class Residual(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        self.first = nnx.Conv(inputs, outputs, (3, 3), stride, rngs=rngs)
        self.second = nnx.Conv(outputs, outputs, (3, 3), rngs=rngs)
        self.shortcut = nnx.Conv(inputs, outputs, (1, 1), stride, rngs=rngs) if stride > 1 else None

    def __call__(self, x):
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


@functools.cache
def resnet8():
    """MLPerf Tiny's, on 32x32 pictures."""
    rngs = nnx.Rngs(0)
    stem = nnx.Conv(3, 16, (3, 3), rngs=rngs)
    blocks = [Residual(16, 16, 1, rngs), Residual(16, 32, 2, rngs), Residual(32, 64, 2, rngs)]
    return nnx.Sequential(stem, nnx.relu, *blocks, lambda x: x.mean((1, 2)), nnx.Linear(64, 10, rngs=rngs))


PICTURES = samples(32, 32, 3)
ROWS["ResNet-8", "int8"] = lambda target: frozen(resnet8(), PICTURES, target)
ROWS["ResNet-8", "int4 weights"] = lambda target: frozen(resnet8(), PICTURES, target, weights="int4")

# Pruning


def pruned(target, sparsity, **options):
    net = qjax.trace(resnet8(), PICTURES[:1], target=target, **options)
    return net.freeze(training.prune(net, net.params, [PICTURES], sparsity))


ROWS["ResNet-8", "75% zeros"] = lambda target: pruned(target, 0.75)
ROWS["ResNet-8", "2:4"] = lambda target: pruned(target, "2:4")
ROWS["ResNet-8", "2:4 and int4 weights"] = lambda target: pruned(target, "2:4", weights="int4")


# Streaming


@functools.cache
def temporal(target, shape, filters, padding, head):
    """Four convolutions, 3 wide along each axis of `shape` but its channels."""
    rngs, kernel = nnx.Rngs(0), (3,) * (len(shape) - 1)
    layers = [
        nnx.Sequential(nnx.Conv(depth, filters, kernel, padding=padding, rngs=rngs), nnx.relu)
        for depth in (shape[-1], filters, filters, filters)
    ]

    def pooled(x):
        x = x[:, -1:] if head == "last step" else x
        return x.mean(range(1, len(shape)))

    model = nnx.Sequential(*layers, pooled, nnx.Linear(filters, 4, rngs=rngs))
    return frozen(model, samples(*shape), target, activations="int8")


for name, *model in [
    ("Four 3x3 layers on 30x40, last step", (30, 40, 1), 32, ((2, 0), (1, 1)), "last step"),
    ("Four 3x3 layers on 30x40, valid, mean", (30, 40, 1), 32, "VALID", "mean"),
    ("Four 1-D layers on 30 frames, last step", (30, 40), 64, "CAUSAL", "last step"),
]:
    ROWS[name, "a clip"] = lambda target, model=model: temporal(target, *model)
    ROWS[name, "a streamed frame"] = lambda target, model=model: qjax.stream(temporal(target, *model))


# Cheaper forms


def stem(target, rewrite, shape, normalise, *layer, **options):
    conv = nnx.Conv(shape[-1], *layer, **options, rngs=nnx.Rngs(0))
    pixels = np.zeros((1, *shape), np.int8)
    net = qjax.trace(lambda x: conv(normalise(x.astype(np.float32))), pixels, target=target, rewrite=rewrite)
    return net.skeleton


for name, arguments, padding in [
    ("14x14 patches of 224x224x3", ((224, 224, 3), lambda x: x, 384, (14, 14), 14), "VALID"),
    ("400 samples every 160, of 16,000", ((16000, 1), lambda x: x, 64, (400,), 160), "VALID"),
    ("Stem after one factor and offset", ((96, 96, 3), lambda x: (x + 128) / 255, 16, (3, 3), 2), "SAME"),
    (
        "Stem after a shift for each channel",
        ((96, 96, 3), lambda x: x - np.float32([5, 12, 24]), 16, (3, 3), 2),
        "SAME",
    ),
]:
    for change, rewrite in ((NO_FORMS, False), ("cheaper forms", True)):
        ROWS[name, change] = lambda target, given=(rewrite, *arguments), padding=padding: stem(
            target, *given, padding=padding
        )


def estimate(graph, target, change):
    """Of the file that `compile` writes, but for any repairs."""
    if change == NO_FORMS:
        return export.estimate(graph, target, verify=False)
    return estimate_without_running(graph, qjax.target(target), {})


def main(words):
    print("| Model | Change | Flash, KiB | SRAM, KiB | Cycles on U55 | Cycles on U85 |")
    print("|---|---|--:|--:|--:|--:|")
    previous = None
    for (model, change), graph_for in ROWS.items():
        if not words or any(word in f"{model} {change}" for word in words):
            u55, u85 = (estimate(graph_for(target), target, change) for target in (U55, U85))
            memory = f"{u55.file_size / 1024:.1f} | {u55.sram / 1024:.1f}"
            label, previous = "" if model == previous else model, model
            print(f"| {label} | {change} | {memory} | {u55.cycles:,} | {u85.cycles:,} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
