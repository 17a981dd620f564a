"""Pretrained transformers through `calibrate` with its default options, beside plain int8.

    python benchmarks/pretrained_transformers.py MODEL [--photographs FOLDER] [--target ethos-u85-256]

Scores are those of the frozen integer graph against the float model, on data that calibration did not see.
The repository EliSchwartz/imagenet-sample-images has photographs. The weights come from Hugging Face.
"""

import argparse
import functools
import json
import resource
import time
from pathlib import Path

import jax
import numpy as np
from pretrained_transformer_models import MODELS

import qjax
from qjax import export, training

BATCH = 5


def batches(inputs):
    return [tuple(x[start : start + BATCH] for x in inputs) for start in range(0, len(inputs[0]), BATCH)]


def outputs_of(function, inputs):
    return np.concatenate([np.asarray(function(*batch)) for batch in batches(inputs)])


def scores(graph, inputs, expected):
    def on_integers(*batch):
        integers = [tensor.quantize(x) for tensor, x in zip(graph.inputs, batch, strict=True)]
        return graph.outputs[0].dequantize(graph(*integers))

    found = outputs_of(on_integers, inputs)
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    return {
        "cosine": round(float(np.mean(np.sum(found * expected, axis=1) / lengths)), 4),
        "agreement": round(float(np.mean(found.argmax(axis=1) == expected.argmax(axis=1))), 4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--photographs", type=Path, help="a folder of them, for the vision models")
    parser.add_argument("--scored", type=int, default=30, help="how many photographs to score")
    parser.add_argument("--target", default="ethos-u85-256")
    parser.add_argument("--plain", action="store_true", help="plain int8, with no repair")
    options = parser.parse_args()
    if options.model != "distilbert" and options.photographs is None:
        parser.error(f"{options.model} needs --photographs")

    case = MODELS[options.model](options.photographs, options.scored)
    net = qjax.trace(
        case.apply, *(x[:1] for x in case.calibration), params=case.params, target=options.target
    )
    start = time.process_time()
    params = training.calibrate(net, batches(case.calibration), repair=not options.plain)
    row = {
        "model": options.model,
        "plain": options.plain,
        "calibration CPU seconds": round(time.process_time() - start),
        "peak GB": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1),
    }
    print(json.dumps(row), flush=True)
    graph, in_float = net.freeze(params), functools.partial(jax.jit(case.apply), params["model"])
    row = scores(graph, case.scored, outputs_of(in_float, case.scored))
    row["all on the NPU"] = qjax.check(graph).ok
    print(json.dumps(row), flush=True)
    for name, model in (("cycles", graph), ("cycles of plain int8", net)):
        print(json.dumps({name: export.estimate(model, verify=False).cycles}), flush=True)


if __name__ == "__main__":
    main()
