"""How often pretrained ImageNet classifiers keep their top class after `calibrate`, and what that costs.

    pip install huggingface_hub safetensors pillow
    python benchmarks/pretrained_cnns.py PHOTOS [--models resnet18 FILE.tflite ...] [--weights int8 int4]

A fixed shuffle of the folder gives 130 photographs to calibrate, and 500 others to score the frozen integer graph.
`resnet18` is timm/resnet18.a1_in1k. A .tflite file must take 224 by 224 pixels from -1 to 1, as MobileNets do;
if it is quantized, its float model is the one with its dequantized weights.
"""

import argparse
import multiprocessing
import resource
import runpy
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import qjax
from qjax import export, training

RESNET18 = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "resnet18.py"))
CALIBRATION, BATCH = 130, 10


def batches(model, paths):
    for start in range(0, len(paths), BATCH):
        x = np.concatenate([RESNET18["load"](path) for path in paths[start : start + BATCH]])
        yield x if model == "resnet18" else 2 * (x * RESNET18["STD"] + RESNET18["MEAN"]) - 1


def traced(model, weights, target):
    if model == "resnet18":
        example = np.zeros((1, 224, 224, 3), np.float32)
        return qjax.trace(RESNET18["pretrained"](), example, weights=weights, target=target)
    return qjax.trace(export.load(model), weights=weights, target=target)


def agreement(net, graph, data):
    in_float, in_integers = jax.jit(net.apply_float), jax.jit(graph)
    same = [
        np.argmax(in_float(net.params, x), -1) == np.argmax(in_integers(graph.inputs[0].quantize(x)), -1)
        for x in data
    ]
    return np.mean(np.concatenate(same))


def row(model, weights, target, calibration, held_out):
    net = traced(model, weights, target)
    start = time.process_time()
    params = training.calibrate(net, batches(model, calibration))
    seconds, gigabytes = (
        time.process_time() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )
    graph = net.freeze(params)
    with tempfile.TemporaryDirectory() as folder:
        export.save(graph, path := Path(folder) / "model.tflite")
        estimate = export.estimate(path, target)
    return (
        f"| {Path(model).stem} | {weights} | {agreement(net, graph, batches(model, held_out)):.1%} "
        f"| {seconds:.0f} s | {gigabytes:.1f} GB | {estimate.cycles:,.0f} | {estimate.file_size:,} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="+", default=["resnet18"])
    parser.add_argument("--weights", nargs="+", default=["int8", "int4"])
    parser.add_argument("--target", default="ethos-u65-512")
    parser.add_argument("--held-out", type=int, default=500, help="the number of photographs to score")
    options = parser.parse_args()
    paths = sorted(
        p for p in options.photos.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")
    )
    if len(paths) < (needed := CALIBRATION + options.held_out):
        parser.error(f"{options.photos} has {len(paths)} JPEG, PNG or WebP images, and {needed} are needed")
    paths = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[:needed]]

    print("| Model | Weights | Agreement | Calibration, CPU time | Peak memory | Cycles | File, bytes |")
    print("|---" * 7 + "|")
    # Each row has a process of its own, so that its peak memory is its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for model in options.models:
            for weights in options.weights:
                arguments = model, weights, options.target, paths[:CALIBRATION], paths[CALIBRATION:]
                print(pool.submit(row, *arguments).result(), flush=True)


if __name__ == "__main__":
    main()
