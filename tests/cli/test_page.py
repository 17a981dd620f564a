"""The HTML report."""

import os
import re
import subprocess

import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import export, training
from qjax.graph import Graph, Node, Tensor
from qjax.page.noise import measure
from support import needs
from support.models import Linear
from support.promise import decibels

X = np.random.default_rng(0).uniform(-1, 1, (70, 16)).astype(np.float32)
HOSTILE = "\"><script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">$\\x$"


@pytest.fixture(scope="module")
def narrow_in_the_middle():
    model = nnx.Sequential(*(Linear(16, 16, rngs=nnx.Rngs(seed)) for seed in range(3)))
    model.layers[0], model.layers[1] = (nnx.Sequential(layer, nnx.relu) for layer in model.layers[:2])
    net = qjax.trace(model, X[:1], weights={"layers/1": "int3"})
    return net, training.calibrate(net, [X], method="minmax")


def test_noise_is_laid_at_the_layer_that_makes_it(narrow_in_the_middle):
    net, params = narrow_in_the_middle
    graph = net.freeze(params)
    noise, count = measure(net, params, graph, [X])
    assert count == 70 and noise[1].counts.sum() == 70 * 16
    assert noise[1].alone < 20 < 35 < min(noise[0].alone, noise[2].alone)
    assert noise[0].clipped == 0 < measure(net, params, graph, [3 * X])[0][2].clipped + noise[2].clipped
    assert noise[2].accumulated < 20


def test_the_page_opens_with_that_layer_and_a_remedy(narrow_in_the_middle, tmp_path):
    net, params = narrow_in_the_middle
    export.report(net, tmp_path / "report.html", params=params, batches=[X])
    page = (tmp_path / "report.html").read_text()
    first = re.search(r"Costs the most accuracy.*?<li>(.*?)</li>", page)[1]
    assert "layers/1" in first and "wider weights" in first
    assert (
        f"{decibels(np.asarray(net.apply(params, X)), np.asarray(net.apply_float(params, X))):.1f} dB" in page
    )
    assert page.count("data:image/png") == 3
    assert not re.search(r'(src|href)="(?!data:|#)', page)


def test_a_net_has_a_page_before_calibration(narrow_in_the_middle, tmp_path):
    export.report(narrow_in_the_middle[0], tmp_path / "report.html", target="ethos-n78")
    assert "no estimates" in (tmp_path / "report.html").read_text()


def test_names_stay_text_in_a_browser(tmp_path):
    browser = needs.program("chromium")
    x, y = (Tensor(name, (1, 4), np.int8, 0.1, 0) for name in ("x", HOSTILE))
    graph = Graph([x], [y], [Node(HOSTILE, [x], [y], {"custom_options": b""})])
    export.report(graph, tmp_path / "report.html", target="ethos-u55-128")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    if os.name == "posix" and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [
        browser,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "report.html").as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>The model</title>" in document and "What misses the NPU" in document
    assert "&lt;script&gt;document.title" in document
