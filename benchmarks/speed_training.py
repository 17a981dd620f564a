"""A training step, value and gradient, beside the same Flax model in float."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from speed_models import as_function, build, data
from speed_timing import heading, in_turns, milliseconds, row, spread

import qjax
from qjax import training

BATCH = 64
MODELS = ("DS-CNN", "ResNet-8", "Eight dense layers", "Squeeze-and-excite blocks", "Small transformer")


class Step:
    """The compiled value and gradient of a cross-entropy. `memory` is the bytes that XLA allocates for it."""

    def __init__(self, apply: Callable[..., Any], params: Any, x: np.ndarray, y: np.ndarray) -> None:
        def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y).mean()

        self.arguments = jax.device_put((params, x, y))
        self.function = jax.jit(jax.value_and_grad(loss)).lower(*self.arguments).compile()
        use: Any = self.function.memory_analysis()
        self.memory = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes

    def __call__(self) -> None:
        jax.block_until_ready(self.function(*self.arguments))


def step_of(model: Any, x: np.ndarray, y: np.ndarray) -> Step:
    """All that comes between a float model and its quantized step."""
    net = qjax.trace(model, x[:1])
    return Step(net.apply, training.calibrate(net, [x]), x, y)


@functools.cache
def quantized_step(name: str) -> Step:
    model = build(name)
    return step_of(model, *data(model, BATCH))


def against_float() -> None:
    columns = ("qjax, ms", "Float, ms", "Time over float's", "qjax, MB", "Float, MB")
    heading(f"A training step at batch {BATCH}, beside float JAX", "Model", *columns)
    for name in MODELS:
        model = build(name)
        steps = {"qjax": quantized_step(name), "float": Step(*as_function(model), *data(model, BATCH))}
        seconds = in_turns(steps, 5)
        memory = (f"{step.memory / 1e6:.1f}" for step in steps.values())
        row(name, *map(milliseconds, seconds.values()), spread(seconds["qjax"] / seconds["float"]), *memory)
