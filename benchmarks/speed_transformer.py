"""ViT-Tiny: a training step beside float JAX's, and inference beside LiteRT's reference kernels."""

import tempfile
from pathlib import Path

from speed_inference import check_equal, ours, reference_kernels
from speed_models import as_function, build, data
from speed_timing import heading, in_turns, milliseconds, row, spread
from speed_training import Step

import qjax
from qjax import export, training

BATCH = 4


def vit_tiny() -> None:
    of_steps = ("Step, ms", "Float, ms", "Time over float's")
    of_inference = ("Inference, ms", "Reference, ms", "Speed over the reference's")
    heading(
        f"ViT-Tiny: a step at batch {BATCH}, and inference at batch 1",
        "Activations",
        *of_steps,
        *of_inference,
    )
    model = build("ViT-Tiny")
    x, y = data(model, BATCH)
    in_float = Step(*as_function(model), x, y)
    for activations in ("int8", "int16"):
        net = qjax.trace(model, x[:1], activations=activations)
        # The cheapest calibration, since the ranges do not change the time of a step.
        params = training.calibrate(net, [x], "minmax")
        steps = in_turns({"qjax": Step(net.apply, params, x, y), "float": in_float}, 3)

        graph = net.freeze(params)
        sample = graph.inputs[0].quantize(x[:1])
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.tflite"
            export.save(graph, path)
            reference = reference_kernels(path.read_bytes(), sample)
        exact = ours(graph.replace(arithmetic="litert"), sample)
        check_equal(f"ViT-Tiny in {activations}", exact(), reference())
        runs = in_turns({"qjax": exact, "reference": reference}, 3)
        row(
            activations,
            *map(milliseconds, steps.values()),
            spread(steps["qjax"] / steps["float"]),
            *map(milliseconds, runs.values()),
            spread(runs["reference"] / runs["qjax"]),
        )
