"""What XLA has to compile for a training step, and that it can be cached."""

import itertools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from native_cases import backend

import qjax
from qjax import training

pytestmark = pytest.mark.usefixtures("kernels")


def gradient_of(widths):
    """The lowered gradient of dense layers with a folded gain, and its arguments."""
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    layers = [{"w": rng.standard_normal(s, np.float32), "gain": np.ones(s[1], np.float32)} for s in shapes]

    def model(layers, x):
        for layer in layers:
            x = jax.nn.relu(x @ layer["w"] * layer["gain"] + 0.5)
        return x

    x = rng.standard_normal((4, widths[0]), np.float32)
    net = qjax.trace(model, x[:1], params=layers)
    params = training.calibrate(net, [x])
    return jax.jit(jax.grad(lambda params: net.apply(params, x).sum())).lower(params), params


def test_more_layers_bring_no_more_code_to_generate():
    def fusions(widths):
        with backend("native"):
            text = gradient_of(widths)[0].compile().as_text()
        # XLA generates code once for all the `wrapped` ones that do the same.
        return sum(" fusion(" in line and "%wrapped_" not in line.split("=")[0] for line in text.splitlines())

    assert 0 < fusions([3, 4, 5, 6, 7, 8, 2]) <= fusions([3, 4, 2])


@pytest.mark.slow
def test_no_tracer_outlives_its_trace():
    with backend("native"), jax.checking_leaks():
        assert "qjax_interpret" in gradient_of([3, 2])[0].as_text()


@pytest.mark.slow
def test_the_persistent_cache_serves_a_second_process(tmp_path):
    program = (
        "import jax, test_compile_time as t\n"
        "lowered, params = t.gradient_of([3, 4, 2])\n"
        "assert 'custom_call @qjax' in lowered.as_text()\n"
        "hits = []\n"
        "jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith('cache_hits')))\n"
        "compiled = lowered.compile()\n"
        "print(any(hits), [x.tolist() for x in jax.tree.leaves(compiled(params))])"
    )
    variables = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "QJAX_BACKEND": "native",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).split(" ", 1)
        for _ in range(2)
    )
    assert (first[0], second[0]) == ("False", "True")
    assert first[1] == second[1]
