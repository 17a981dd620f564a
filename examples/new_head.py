"""Train a new head of zeros on a frozen backbone, then reopen it and run it on an emulated NPU.

    python examples/new_head.py train     # stop it however you like, and run it again
    python examples/new_head.py deploy    # a new process, with no training data

The backbone learns the digits 0 to 4, and the head tells all ten apart from its features.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import qjax
from qjax import export, training

TARGET, STEPS, FEATURES = "ethos-u55-128", 1000, 16 * 4 * 4


class Backbone(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return x.reshape(len(x), -1)


class Classifier(nnx.Module):
    def __init__(self, backbone, classes):
        self.backbone = backbone
        self.head = nnx.Linear(FEATURES, classes, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(self.backbone(x))


def digits(test):
    data = load_digits()
    chosen = (np.arange(len(data.target)) % 3 == 0) == test
    return (data.images[chosen, ..., None] / 16).astype(np.float32), data.target[chosen]


def batches(x, y):
    """The same at each call, so that a resumed run can skip those that it has seen."""
    rng = np.random.default_rng(0)
    while True:
        chosen = rng.choice(len(x), 64, replace=False)
        yield {"image": x[chosen], "label": y[chosen]}


def cross_entropy(logits, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def accuracy(scores, y):
    return (scores.argmax(axis=1) == y).mean()


def train_in_float(model, data, steps, trained=nnx.Param):
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=trained)
    gradient = nnx.grad(
        lambda model, batch: cross_entropy(model(batch["image"]), batch), argnums=nnx.DiffState(0, trained)
    )
    step = nnx.jit(lambda model, optimizer, batch: optimizer.update(model, gradient(model, batch)))
    for batch in itertools.islice(data, steps):
        step(model, optimizer, batch)


def train(folder):
    (x, y), (x_test, y_test) = digits(test=False), digits(test=True)
    backbone = Backbone(nnx.Rngs(0))
    train_in_float(Classifier(backbone, 5), batches(x[y < 5], y[y < 5]), 100)

    model = Classifier(backbone, 10)
    model.eval()
    net = qjax.trace(model, x[:1], target=TARGET)
    params = training.calibrate(net, [x[:512]])

    def loss(params, batch):
        return cross_entropy(net.apply(params, batch["image"]), batch)

    training.fit(
        params,
        loss,
        batches(x, y),
        optax.adam(1e-2),
        steps=STEPS,
        frozen="backbone",
        evaluate=lambda params: {"accuracy": accuracy(net.apply(params, x_test), y_test)},
        checkpoint=folder / "run",
        every=200,
    )

    # The same training in float, to compare with.
    train_in_float(model, batches(x, y), STEPS, nnx.All(nnx.Param, nnx.PathContains("head")))
    (folder / "float.json").write_text(json.dumps(float(accuracy(model(x_test), y_test))))


def deploy(folder):
    x_test, y_test = digits(test=True)
    model = Classifier(Backbone(nnx.Rngs(1)), 10)  # Only its architecture counts.
    model.eval()
    net, params = training.restore(folder / "run", qjax.trace(model, x_test[:1], target=TARGET))

    graph = net.freeze(params)
    export.save(graph, folder / "model.tflite")
    scores = export.emulate(folder / "model.tflite", TARGET)(graph.inputs[0].quantize(x_test))
    print(f"accuracy in float:   {json.loads((folder / 'float.json').read_text()):.2%}")
    print(f"accuracy on the NPU: {accuracy(scores, y_test):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=["train", "deploy"])
    parser.add_argument("--folder", type=Path, default=Path("new_head"))
    arguments = parser.parse_args()
    (train if arguments.stage == "train" else deploy)(arguments.folder)
