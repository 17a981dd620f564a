"""The HTML report."""

import ast
import html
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


def section(page, heading):
    """The first item under a heading, as text."""
    return html.unescape(re.sub("<.*?>", "", re.search(f"{heading}.*?<li>(.*?)</li>", page)[1]))


def decibels(net, params, x):
    found, wanted = np.asarray(net.apply(params, x)), np.asarray(net.apply_float(params, x))
    return 10 * np.log10(wanted.var(0).mean() / np.square(found - wanted).mean())


def test_the_page_opens_with_that_layer_and_a_remedy_that_gives_what_it_says(narrow_in_the_middle, tmp_path):
    net, params = narrow_in_the_middle
    export.report(net, tmp_path / "report.html", params=params, batches=iter([X]))
    page = (tmp_path / "report.html").read_text()
    first = section(page, "Costs the most accuracy")
    assert "layers/1" in first and "wider weights" in first
    assert f"<b>{decibels(net, params, X):.1f} dB</b>signal to noise" in page
    assert page.count("data:image/png") == 3
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    code, promised = re.search(r"weights=(\{.*?\})</code><div><b>(\S+) dB", html.unescape(page)).groups()
    wide = qjax.trace(net.to_model(params), X[:1], weights=ast.literal_eval(code))
    assert promised == f"{decibels(wide, training.calibrate(wide, [X]), X):.1f}"
    assert float(promised) > 30


@pytest.mark.slow
def test_an_offset_is_no_signal_and_a_crushed_channel_is_shown(tmp_path):
    def model(kernel, x):
        return x @ kernel + np.float32([1013, 0])

    kernel = np.random.default_rng(1).normal(size=(16, 2)).astype(np.float32) * np.float32([30, 0.05])
    net = qjax.trace(model, X[:1], params=kernel, activations="int8")
    params = training.calibrate(net, [X], repair=False)
    export.report(net, tmp_path / "report.html", params=params, batches=[X])
    page = (tmp_path / "report.html").read_text()
    assert f"<b>{decibels(net, params, X):.1f} dB</b>signal to noise" in page
    assert float(re.search(r"<b>(\S+) dB</b>worst channel \(1\)", page)[1]) < 1
    assert "With wider activations" in page and "activations=None" in page
    assert "What calibration decided" not in page

    net = qjax.trace(model, X[:1], params=kernel)
    export.report(net, tmp_path / "report.html", params=training.calibrate(net, [X]))
    assert "What calibration decided" in (tmp_path / "report.html").read_text()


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
