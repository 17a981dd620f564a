"""A training step, value and gradient, beside the same Flax model in float and under Qwix."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from speed_models import DSCNN, Bottlenecks, PooledCNN, ResNet8
from speed_timing import heading, in_turns, milliseconds, row, spread

import qjax
from qjax import training

MODELS = {
    "DS-CNN": DSCNN,
    "ResNet-8": ResNet8,
    "CNN with max pooling": PooledCNN,
    "MobileNetV3 blocks": Bottlenecks,
}


class Compiled:
    """A compiled function with its arguments. `memory` is what XLA allocates for a call, in bytes."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.arguments = jax.device_put(arguments)
        self.function = jax.jit(function).lower(*self.arguments).compile()
        use: Any = self.function.memory_analysis()
        self.memory = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes

    def __call__(self) -> None:
        jax.block_until_ready(self.function(*self.arguments))


def data(model: Any, batch: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((batch, *model.input_shape), np.float32), rng.integers(
        0, model.classes, batch, np.int32
    )


def step(apply: Callable[..., Any], params: Any, x: np.ndarray, y: np.ndarray) -> Compiled:
    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y).mean()

    return Compiled(jax.value_and_grad(loss), params, x, y)


def flax_step(model: Any, x: np.ndarray, y: np.ndarray) -> Compiled:
    structure, params, rest = nnx.split(model, nnx.Param, ...)
    return step(lambda params, x: nnx.merge(structure, params, rest, copy=True)(x), params, x, y)


def under_qwix(model: Any, x: np.ndarray) -> Any:
    import qwix  # Only this part needs it: pip install -e ".[benchmark]"

    rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")
    return qwix.quantize_model(model, qwix.OdmlQatProvider([rule], strict=False), x)


@functools.cache
def prepared(name: str) -> tuple[Any, Any, Any, Compiled]:
    """The float model, its net and calibrated parameters, and their step at batch 64."""
    model = MODELS[name](nnx.Rngs(0))
    model.eval()
    x, y = data(model, 64)
    net = qjax.trace(model, x[:1])
    params = training.calibrate(net, [x])
    return model, net, params, step(net.apply, params, x, y)


def against_float() -> None:
    times = ("qjax, ms", "Float, ms", "Qwix, ms", "Time over float's", "Time over Qwix's")
    heading("A training step at batch 64", "Model", *times, "qjax, MB", "Float, MB", "Qwix, MB")
    for name in MODELS:
        model, _, _, ours = prepared(name)
        x, y = data(model, 64)
        steps = {"qjax": ours, "float": flax_step(model, x, y), "qwix": flax_step(under_qwix(model, x), x, y)}
        seconds = in_turns(steps, 5)
        over_float, over_qwix = (spread(seconds["qjax"] / seconds[peer]) for peer in ("float", "qwix"))
        memory = (f"{compiled.memory / 1e6:.0f}" for compiled in steps.values())
        row(name, *map(milliseconds, seconds.values()), over_float, over_qwix, *memory)


def scaling() -> None:
    heading("Batch 640 over batch 64", "Model", "Work", "Time", "Memory")
    for name in ("DS-CNN", "ResNet-8"):
        model, net, params, small_step = prepared(name)
        x, y = data(model, 640)
        graph = net.freeze(params)
        integers = graph.inputs[0].quantize(x)
        for work, small, large in (
            ("Training step", small_step, step(net.apply, params, x, y)),
            ("Inference", Compiled(graph, integers[:64]), Compiled(graph, integers)),
        ):
            seconds = in_turns({"small": small, "large": large}, 5)
            row(name, work, spread(seconds["large"] / seconds["small"]), f"{large.memory / small.memory:.1f}")
