"""Measurements that each need a process of their own, since JAX and qjax remember what they have compiled."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from speed_models import as_function, build, data
from speed_training import BATCH, step_of

import qjax
from qjax import training
from qjax.native import library

Figures = dict[str, float]

GRADIENT_BATCH = 16
"""Small, so that a first call is nearly all compilation."""
GRAPHS = 30


def in_new_process(measurement: Callable[[str], Figures], model: str, backend: str = "") -> Figures:
    """One of the measurements below, for a model of speed_models.py."""
    environment = {**os.environ, "QJAX_BACKEND": backend or library.backend()}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    command = [sys.executable, __file__, measurement.__name__, model]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def warm_up() -> None:
    """What is paid once whatever the model: starting JAX's compiler, and building or loading the kernels."""
    library.selected()
    jax.jit(jax.grad(lambda x: jnp.tanh(x @ x).sum()))(np.ones((3, 3), np.float32)).block_until_ready()


@contextlib.contextmanager
def cpu_seconds(figures: Figures, name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    figures[name] = time.process_time() - start


def first_gradient(apply: Callable[..., jax.Array], params: Any, x: np.ndarray) -> None:
    jax.block_until_ready(jax.jit(jax.grad(lambda params, x: jnp.sum(apply(params, x) ** 2)))(params, x))


def float_calls(name: str) -> Figures:
    model, figures = build(name), Figures()
    (apply, params), (x, _) = as_function(model), data(model, GRADIENT_BATCH)
    with cpu_seconds(figures, "gradient"):
        first_gradient(apply, params, x)
    return figures


def quantized_calls(name: str) -> Figures:
    """The CPU seconds of each call, in the order in which a user makes them."""
    model, figures = build(name), Figures()
    x, _ = data(model, GRADIENT_BATCH)
    with cpu_seconds(figures, "trace"):
        net = qjax.trace(model, x[:1])
    with cpu_seconds(figures, "calibrate"):
        params = jax.block_until_ready(training.calibrate(net, [x]))
    with cpu_seconds(figures, "gradient"):
        first_gradient(net.apply, params, x)
    with cpu_seconds(figures, "freeze"):
        net.freeze(params)
    return figures


def first_step(name: str) -> Figures:
    """Seconds on the clock from the float model to the end of its first quantized step."""
    model = build(name)
    x, y = data(model, BATCH)
    start = time.perf_counter()
    step_of(model, x, y)()
    return {"seconds": time.perf_counter() - start}


def resident_bytes() -> int:
    gc.collect()
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def memory_kept(name: str) -> Figures:
    """How far the process grows while graphs with different weights are frozen, run and dropped."""
    model = build(name)
    x, _ = data(model, GRADIENT_BATCH)
    net = qjax.trace(model, x[:1])
    params = training.calibrate(net, [x])

    def freeze_and_run(index: int) -> int:
        graph = net.freeze(jax.tree.map(lambda a: np.roll(a, index, 0) if np.ndim(a) == 2 else a, params))
        graph(graph.inputs[0].quantize(x)).block_until_ready()
        operands = {tensor for node in graph.nodes for tensor in node.inputs if tensor}
        return sum(tensor.data.nbytes for tensor in operands if tensor.data is not None)

    size = freeze_and_run(0)
    before = resident_bytes()
    for index in range(1, GRAPHS + 1):
        freeze_and_run(index)
    return {"graph": size, "kept": resident_bytes() - before}


if __name__ == "__main__":
    measurements = {f.__name__: f for f in (float_calls, quantized_calls, first_step, memory_kept)}
    warm_up()
    print(json.dumps(measurements[sys.argv[1]](sys.argv[2])))
