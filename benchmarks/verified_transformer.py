"""CPU time to compile and verify a pretrained transformer, and to compare one input on the emulated NPU.

    python benchmarks/verified_transformer.py dinov2 --photographs FOLDER

The model takes all of calibration's steps at once, which gives its largest graph, and ranges from four samples.
"""

import argparse
import os
import resource
from pathlib import Path

# An idle thread of BLAS spins, which would count as CPU time.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from pretrained_transformer_models import MODELS

import qjax
from qjax import export, training
from qjax.training.calibration.remedies.transformers import remedies


def cpu_seconds():
    """Vela's process included."""
    return sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--photographs", type=Path, help="a folder of them, for the vision models")
    parser.add_argument("--target", default="ethos-u85-256")
    options = parser.parse_args()
    if options.model != "distilbert" and options.photographs is None:
        parser.error(f"{options.model} needs --photographs")

    case = MODELS[options.model](options.photographs, 1)
    (samples,), (unseen,) = case.calibration, case.scored
    net = qjax.trace(case.apply, samples[:1], params=case.params, target=options.target)
    decisions = [decision for remedy in remedies(net) for decision in remedy.decisions]
    net = net.in_formats(net.plan.formats.with_decisions(decisions))
    graph = net.freeze(training.calibrate(net, [samples[:4]], "minmax", repair=False, correct_bias=False))
    (port,) = graph.inputs

    start = cpu_seconds()
    npu = export.emulate(graph)
    print(f"{npu}\n{len(graph.nodes)} operators, compiled and verified in {cpu_seconds() - start:.0f} s")
    start = cpu_seconds()
    difference = npu.compare(unseen[:1] if port.scale is None else port.quantize(unseen[:1]))
    print(f"{difference or 'no output differs'} on one input, in {cpu_seconds() - start:.0f} s")
    print(f"peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()
