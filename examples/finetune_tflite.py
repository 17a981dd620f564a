"""Fine-tune a .tflite classifier, integer or float, on new data or to narrower weights.

    python examples/finetune_tflite.py model.tflite data.npz tuned.tflite [--weights int4] [--steps 1000]

`data.npz` holds `x`, the real-valued inputs (not their integers), and `y`, the number of each one's class.
A fifth of it is held out for the scores.
"""

import argparse

import jax
import numpy as np
import optax

import qjax
from qjax import export, training


def accuracy(graph, x, y):
    run = jax.jit(graph)
    scores = [run(graph.inputs[0].quantize(x[start : start + 64])) for start in range(0, len(x), 64)]
    return np.mean(np.concatenate(scores).reshape(len(x), -1).argmax(axis=1) == y)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "data", "output"):
        parser.add_argument(name)
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--target", default="ethos-u55-128")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    options = parser.parse_args()

    data, generator = np.load(options.data), np.random.default_rng(0)
    x, y = data["x"].astype(np.float32), data["y"].astype(np.int32)
    held_out, rows = np.split(generator.permutation(len(x)), [len(x) // 5])

    original = export.load(options.model)
    # `apply` stops before the softmax, which is what cross-entropy needs; `freeze` keeps it.
    net = qjax.trace(original, target=options.target, weights=options.weights, logits=True)
    # An integer file is calibrated already, but new data or narrower weights are better off with new ranges.
    params = training.calibrate(net, [x[rows[:1024]]])

    def loss(params, x, y):
        logits = net.apply(params, x).reshape(len(x), -1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    batches = ((x[batch], y[batch]) for batch in generator.choice(rows, (options.steps, 32)))
    optimizer = optax.adam(optax.cosine_decay_schedule(options.learning_rate, options.steps))
    graph = net.freeze(training.fit(params, loss, batches, optimizer, steps=options.steps))

    export.save(graph, options.output)
    print(qjax.check(graph))
    for path in (options.model, options.output):
        print(
            f"{path}: {accuracy(export.load(path), x[held_out], y[held_out]):.1%} of {len(held_out)} held out"
        )


if __name__ == "__main__":
    main()
