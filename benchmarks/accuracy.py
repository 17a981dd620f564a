"""Points of accuracy lost on Fashion-MNIST, by method, with Qwix beside qjax.

    python benchmarks/accuracy.py [--rows PATTERN ...] [--models resnet dscnn] [--seeds 0 1 2] [--cached]

qjax is scored on the frozen integer graph. Qwix has none, and is scored on its float imitation of one.
Each score is cached as it comes, beside the float models; `--fresh` measures them again.
"""

import argparse
import fnmatch
import functools
import itertools
import json
import time

import jax
import numpy as np
import optax
from accuracy_models import CACHE, MODELS, accuracy, fashion_mnist, float_model, training_batches
from flax import nnx

import qjax
from qjax import export, training

STEPS, BATCH, CALIBRATION_BATCHES = 1500, 64, 16
SCORES = CACHE / "scores.jsonl"
NEAREST = {"adaround": False, "correct_bias": False, "repair": False}


def optimizer():
    return optax.adam(optax.cosine_decay_schedule(1e-3, STEPS))


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def unlabelled(seed):
    return (
        images for images, _ in itertools.islice(training_batches(100 + seed, BATCH), CALIBRATION_BATCHES)
    )


def labelled(seed):
    return itertools.islice(training_batches(200 + seed, BATCH), STEPS)


@functools.cache
def traced(name, seed, weights, activations):
    example = fashion_mnist("train")[0][:1]
    return qjax.trace(float_model(name, seed), example, weights=weights, activations=activations)


def in_float(name, seed):
    net = traced(name, seed, "int8", "int8")
    return accuracy(functools.partial(net.apply_float, net.params))


def with_qjax(
    name,
    seed,
    weights,
    activations="int8",
    train=None,
    ranges="learned",
    sparsity=None,
    flash=False,
    **calibration,
):
    net = traced(name, seed, weights, activations)
    if sparsity:
        params = training.prune(net, net.params, unlabelled(seed), sparsity)
    else:
        params = training.calibrate(net, unlabelled(seed), **calibration)
    if train:
        losses = {
            "labels": lambda params, x, y: cross_entropy(net.apply(params, x), y),
            "distillation": training.distillation_loss(net),
        }
        params = training.fit(params, losses[train], labelled(seed), optimizer(), STEPS, ranges=ranges)
    graph = net.freeze(params)
    if flash:
        print(f"{export.estimate(graph, net.target, verify=False).file_size:,} bytes for {net.target.name}")
    run = jax.jit(graph)
    return accuracy(lambda images: run(graph.inputs[0].quantize(images)))


def with_qwix(name, seed, weights, train=False):
    """Its provider for on-device models, with its defaults. BatchNorm is frozen, as it is for qjax."""
    import qwix

    provider = qwix.OdmlQatProvider([qwix.QuantizationRule(weight_qtype=weights, act_qtype="int8")])
    example = jax.device_put(fashion_mnist("train")[0][:1])
    model = qwix.quantize_model(float_model(name, seed), provider, example)
    graphdef, params, stats = nnx.split(model, nnx.Param, ...)
    adam = optimizer()

    @jax.jit
    def run(params, stats, x):
        model = nnx.merge(graphdef, params, stats, copy=True)
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    def loss(params, stats, x, y):
        logits, stats = run(params, stats, x)
        return cross_entropy(logits, y), stats

    @jax.jit
    def step(params, stats, state, x, y):
        gradients, stats = jax.grad(loss, has_aux=True)(params, stats, x, y)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(params, updates), stats, state

    for images in unlabelled(seed):
        _, stats = run(params, stats, images)
    state = adam.init(params)
    for batch in labelled(seed) if train else ():
        params, stats, state = step(params, stats, state, *batch)
    return accuracy(lambda images: run(params, stats, images)[0])


def row(function, *arguments, **options):
    return lambda name, seed: function(name, seed, *arguments, **options)


ROWS = {
    "float": in_float,
    "int8 calibrate (default: mse)": row(with_qjax, "int8", flash=True),
    **{f"int8 {m}": row(with_qjax, "int8", method=m) for m in ("minmax", "percentile", "entropy")},
    "int8 Qwix calibrated": row(with_qwix, "int8"),
    "uint8 ranges alone": row(with_qjax, "int8", "uint8", equalise=False, **NEAREST),
    "uint8 + equalisation": row(with_qjax, "int8", "uint8", **NEAREST),
    "uint8 + bias correction (default)": row(with_qjax, "int8", "uint8"),
    "int4 minmax": row(with_qjax, "int4", method="minmax", **NEAREST),
    "int4 mse": row(with_qjax, "int4", **NEAREST),
    "int4 + bias correction": row(with_qjax, "int4", adaround=False),
    "int4 + AdaRound (default)": row(with_qjax, "int4"),
    "int4 + equalisation": row(with_qjax, "int4", equalise=True),
    "int4 Qwix calibrated": row(with_qwix, "int4"),
    "int4 fit (default)": row(with_qjax, "int4", train="labels"),
    "int4 Qwix trained": row(with_qwix, "int4", train=True),
    "int8 2:4 prune": row(with_qjax, "int8", sparsity="2:4"),
    "int4 2:4 prune": row(with_qjax, "int4", sparsity="2:4"),
    "int4 2:4 fit": row(with_qjax, "int4", sparsity="2:4", train="labels", flash=True),
    "int2 calibrate (default)": row(with_qjax, "int2"),
    "int2 fit (default)": row(with_qjax, "int2", train="labels"),
    "int2 fit, frozen ranges": row(with_qjax, "int2", train="labels", ranges="frozen"),
    "int2 fit, from nearest rounding": row(with_qjax, "int2", train="labels", **NEAREST),
    "int2 fit, distilled without labels": row(with_qjax, "int2", train="distillation"),
    "int2 Qwix trained": row(with_qwix, "int2", train=True),
}


def cached_scores():
    lines = SCORES.read_text().splitlines() if SCORES.exists() else []
    return {(label, name, seed): score for label, name, seed, score in map(json.loads, lines)}


def print_table(scores):
    print(f"| Method | {' | '.join(MODELS)} |\n|---|{'---|' * len(MODELS)}")
    for label in ROWS:
        cells = []
        for name in MODELS:
            found = {key[2]: score for key, score in sorted(scores.items()) if key[:2] == (label, name)}
            lost = [s if label == "float" else scores["float", name, seed] - s for seed, s in found.items()]
            cells.append(f"{np.mean(lost):.2f} ({', '.join(f'{x:.2f}' for x in lost)})" if lost else "")
        print(f"| {label} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", default=["*"], help="shell patterns on the methods' names")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--fresh", action="store_true", help="measure again what is cached")
    parser.add_argument("--cached", action="store_true", help="measure nothing, and print the table")
    options = parser.parse_args()
    chosen = [label for label in ROWS if any(fnmatch.fnmatch(label, p) for p in ["float", *options.rows])]
    for seed, name, label in itertools.product(
        options.seeds, options.models, [] if options.cached else chosen
    ):
        if options.fresh or (label, name, seed) not in cached_scores():
            start, score = time.process_time(), ROWS[label](name, seed)
            print(
                f"{name} seed {seed}, {label}: {score:.2f}% in {time.process_time() - start:.0f} s",
                flush=True,
            )
            with SCORES.open("a") as file:
                print(json.dumps([label, name, seed, score]), file=file)
    print_table(cached_scores())


if __name__ == "__main__":
    main()
