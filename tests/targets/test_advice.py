"""Advice on a missed budget is measured, and following it meets the budget."""

import functools
import json
import re

import jax
import numpy as np
import pytest

import qjax
from qjax import QjaxError, export, training
from qjax.cli import main
from qjax.export.advice import search
from qjax.export.ethos_u import budgets, vela
from qjax.graph.passes.channels import Channels
from qjax.targets.advice import NOTHING_MEETS

U55, U85 = "ethos-u55-128", "ethos-u85-256"
RNG = np.random.default_rng(0)
X = RNG.normal(size=(32, 24, 24, 3)).astype(np.float32)


def convolve(x, kernel, groups=1):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, groups)


def kernels(**shapes):
    rng = np.random.default_rng(0)
    return {
        name: (rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)
        for name, shape in shapes.items()
    }


def residual(params, x):
    x = jax.nn.relu(convolve(x, params["stem"]))
    x += convolve(jax.nn.relu(convolve(x, params["first"])), params["second"])
    return x.mean((1, 2)) @ params["head"]


def traced(channels=32, x=X, **options):
    inner = (3, 3, channels, channels)
    params = kernels(stem=(3, 3, 3, channels), first=inner, second=inner, head=(channels, 10))
    return qjax.trace(residual, x[:1], params=params, **options)


def frozen(net, x=X):
    return net.freeze(training.calibrate(net, [x], repair=False))


@functools.cache
def graph_of_32():
    return frozen(traced())


@pytest.fixture
def vela_runs(monkeypatch):
    runs, run = [], vela._run
    monkeypatch.setattr(vela, "_run", lambda *arguments: runs.append(arguments) or run(*arguments))
    return runs


def ways(report):
    """The advice that meets the budgets, by the kinds of its changes."""
    return {"+".join(c.kind for c in advice.changes): advice for advice in report.advice if advice.meets}


def code(change):
    return re.findall("`(.*?)`", change.how)


def keywords(change):
    return eval(f"dict({code(change)[0]})")


def figures(graph, board):
    return search.figures_of(export.estimate(graph, board).compiled)


def planned(graph):
    return search.figures_of(export.estimate(graph, verify=False).compiled)


def test_a_budget_that_is_met_costs_one_run_of_vela(vela_runs):
    report = qjax.check(traced(8, X[:, :4, :4]), qjax.target(U55, sram="1M", flash="1M", latency="1s"))
    assert report.ok and report.advice == [] and len(vela_runs) == 1


@pytest.mark.slow
def test_channels_just_above_a_block_are_named_and_cut():
    wanted = export.estimate(traced(32)).cycles
    report = qjax.check(traced(33), qjax.target(U55, cycles=1.1 * wanted))
    (violation,), advice = report.violations, report.advice[0]
    (change,) = advice.changes
    assert (violation.rule, advice.meets) == ("budget.cycles", True)
    assert change.value == {"stem": 32, "first": 32, "second": 32}
    assert advice.after["cycles"] == pytest.approx(wanted, rel=0.02)
    assert re.search(r"first \(.*test_advice.py:\d+\)", change.how)
    assert change.how in violation.fix and change.how in str(report)
    assert all(one.after["cycles"] < one.before["cycles"] for one in report.advice)


def test_cut_channels_give_the_shapes_of_the_thinner_model():
    def model(params, x):
        a, b = (convolve(x, params[name]) for name in "ab")
        a = convolve(a, params["depthwise"], a.shape[-1])
        a *= jax.nn.sigmoid(a.mean((1, 2)) @ params["gate"])[:, None, None]
        y = jax.numpy.concatenate([a[:, 1:3], jax.numpy.tanh(b * params["gain"])[:, :2]], -1)
        return y.reshape(len(y), -1) @ params["head"]

    def skeleton(a, b):
        shapes = {"depthwise": (3, 3, 1, a), "gate": (a, a), "gain": (1, 1, 1, b), "head": (8 * (a + b), 9)}
        return qjax.trace(
            model, X[:1, :4, :4], params=kernels(a=(1, 1, 3, a), b=(1, 1, 3, b), **shapes)
        ).skeleton

    channels = Channels(skeleton(17, 9))
    inner = [group for group in channels.groups if not group.ends]
    assert [sorted(group.names) for group in inner] == [["a", "gate"], ["b"]]
    cut = channels.cut(dict(zip(inner, (16, 8), strict=True)))
    assert [t.shape for t in cut.tensors] == [t.shape for t in skeleton(16, 8).tensors]


@pytest.mark.slow
def test_a_search_for_sram_tries_no_narrow_weights_and_calibrates_nothing(monkeypatch, vela_runs):
    monkeypatch.setattr("qjax.training.precision.candidates.calibrate", None)
    with pytest.raises(QjaxError, match=r"(?s)would save no SRAM.*would meet.*a smaller input") as refusal:
        training.search_precision(traced(16), [X], sram="16K")
    assert "int2" not in str(refusal.value) and len(vela_runs) <= 16


@pytest.mark.parametrize(
    ("given", "cycles"),
    [({"cycles": "2,000"}, 2000), ({"cycles": 2e6, "latency": "2 ms"}, 10**6), ({"latency": "10us"}, 5000)],
)
def test_a_budget_of_time_is_one_of_cycles(given, cycles):
    assert budgets.limits(qjax.target(U55, **given)) == {"cycles": cycles}


@pytest.mark.parametrize("given", [{"cycles": "2M"}, {"cycles": 0}, {"latency": 20}, {"optimise": "fast"}])
def test_an_unclear_budget_is_refused(given):
    with pytest.raises(QjaxError, match=f"{next(iter(given))} is .* must be"):
        qjax.target(U55, **given)


@pytest.mark.slow
def test_following_advice_on_a_file_gives_its_very_figures(tmp_path, capsys):
    path = tmp_path / "model.tflite"
    export.save(graph_of_32(), path)
    budget = {"sram": 30_000, "flash": 17_000}
    with pytest.raises(SystemExit) as stop:
        main(
            ["check", str(path), "-t", U55, "--json", *(f"--{name}={size}" for name, size in budget.items())]
        )
    best = json.loads(capsys.readouterr().out)["advice"][0]
    narrower, smaller = best["changes"]
    assert stop.value.code == 1 and best["meets"]
    graph = export.load(path, input_shapes=smaller["value"])
    net = qjax.trace(graph, weights=narrower["value"])
    followed = figures(net.freeze(net.params), qjax.target(U55, **budget))
    assert followed == pytest.approx(best["after"], rel=0.005)
    assert all(followed[name] <= limit < best["before"][name] for name, limit in budget.items())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "budget", "share"), [(U55, "flash", 0.75), (U85, "cycles", 0.85)])
def test_following_advice_on_weights_meets_the_budget_after_calibration(name, budget, share):
    net = traced(target=name, activations="int8")
    board = qjax.target(name, **{budget: int(share * figures(net.skeleton, name)[budget])})
    found = ways(qjax.check(net, board))
    names = {"training": training, "net": net, "params": net.params, "batches": [X[:8]]}
    (pruning,) = found["sparsity"].changes
    graphs = [net.freeze(eval(code(pruning)[0], names))]
    if name == U55:
        graphs.append(frozen(traced(**keywords(found["weights"].changes[0])), X[:8]))
    assert (pruning.value == "2:4") == (name == U85)
    assert all(figures(graph, board)[budget] <= getattr(board.board, budget) for graph in graphs)


@pytest.mark.slow
def test_the_other_schedule_is_advised_by_compile_and_by_the_page(tmp_path):
    graph, path = graph_of_32(), tmp_path / "model.tflite"
    board = qjax.target(U55, cycles=export.estimate(graph, U55, verify=False).cycles)
    with pytest.raises(QjaxError, match=r'(?s)nothing is written.*would meet.*`optimise="Performance"`'):
        export.compile(graph, path, board, verify=False, optimise="Size")
    assert not path.exists()
    export.report(graph, tmp_path / "page.html", target=board, verify=False, optimise="Size")
    assert "<code>optimise=&quot;Performance&quot;</code>" in (tmp_path / "page.html").read_text()
    export.compile(graph, path, board.replace(optimise="Performance"), verify=False)


@pytest.mark.slow
def test_a_wide_input_is_pinned_and_wide_activations_are_narrowed():
    def model(params, x):
        return convolve(x, params["stem"])[:, ::4, ::4].mean((1, 2))

    x = RNG.normal(size=(8, 48, 48, 16)).astype(np.float32)
    trace = functools.partial(qjax.trace, model, x[:1], params=kernels(stem=(1, 1, 16, 2)))
    board = qjax.target(U55, sram="64K")
    for kind, wide in (
        ("boundary", {"pin_inputs": (2**-12, 0, "int16")}),
        ("activations", {"activations": "int16"}),
    ):
        (change,) = ways(qjax.check(trace(**wide), board))[kind].changes
        assert qjax.check(frozen(trace(**keywords(change)), x), board).ok


@pytest.mark.slow
def test_a_float_boundary_is_cut_off():
    x = (RNG.normal(size=(64, 512, 3)) * (1e-2, 1, 1e-3) + (101_325, 20, 0)).astype(np.float32)
    mean, deviation, weights = x.mean((0, 1)), x.std((0, 1)), kernels(head=(3, 4))["head"]
    net = qjax.trace(lambda x: jax.nn.relu((x - mean) / deviation @ weights).mean(1), x[:1])
    graph = net.freeze(training.calibrate(net, [x]))
    board = qjax.target(U55, sram=planned(graph)["sram"] * 2 // 3)
    (change,) = ways(qjax.check(graph, board))["boundary"].changes
    assert graph.inputs[0].dtype == np.float32 and qjax.check(eval(code(change)[0]), board).ok


@pytest.mark.slow
def test_a_float_file_is_quantized_before_its_weights_are_narrowed():
    graph = traced(x=X[:, :4, :4]).source.graph
    board = qjax.target(U55, flash="16K")
    quantizing, narrowing = ways(qjax.check(graph, board))["activations+weights"].changes
    net = qjax.trace(graph, **keywords(quantizing), **keywords(narrowing))
    assert figures(net.skeleton, board)["flash"] <= board.flash


@pytest.mark.slow
def test_nothing_meets_a_hopeless_budget_within_the_bound(monkeypatch):
    trials, build = [], search.build_for_figures
    monkeypatch.setattr(search, "build_for_figures", lambda *given: trials.append(given) or build(*given))
    monkeypatch.setattr(search, "MOST_TRIALS", 4)
    report = qjax.check(traced(8, X[:, :8, :8]), qjax.target(U55, flash=100, cycles=10))
    assert report.advice and not ways(report) and len(trials) == 4
    assert all(NOTHING_MEETS in text for text in (str(report), *(v.fix for v in report.violations)))
