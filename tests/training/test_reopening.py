"""Frozen layers, and trained nets that are opened again: from `save`, from `fit`, and from version 1."""

import functools
import itertools
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from training_cases import assert_same, classifier, dense_params, labelled, listed, mlp, normal

import qjax
from qjax import QjaxError, training
from support import needs

STORED = Path(__file__).parent / "stored"
EXAMPLE = Path(__file__).parents[2] / "examples" / "new_head.py"
X, Y = normal(0, 16, 6), normal(1, 16, 2)


class Model(nnx.Module):
    def __init__(self, seed, activation=nnx.relu, offset=0.25):
        rngs = nnx.Rngs(seed)
        self.backbone = nnx.Sequential(nnx.Linear(6, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs))
        self.head, self.activation, self.offset = nnx.Linear(5, 2, rngs=rngs), activation, offset

    def __call__(self, x):
        return self.head(self.activation(self.backbone(x)) + self.offset)


def traced(model, **options):
    model.eval()
    return qjax.trace(model, X[:1], **options)


@functools.cache
def calibrated():
    model = Model(0)
    model.backbone.layers[1].mean[...], model.backbone.layers[1].var[...] = normal(2, 5), np.float32([3] * 5)
    net = traced(model, weights={"head": "int4"})
    return net, training.calibrate(net, [X], adaround=False)


@functools.cache
def new_net():
    return traced(Model(1))


def assert_reopens(path, net, params):
    opened, its_params = training.restore(path, new_net())
    assert_same(its_params, params)
    assert_same(opened.apply(its_params, X), net.apply(params, X))


def test_a_saved_net_reopens_on_a_new_model_and_replaces_only_its_own_kind(tmp_path):
    net, params = calibrated()
    for _ in range(2):
        training.save(tmp_path / "new" / "net[1]", net, params)
    assert_reopens(tmp_path / "new" / "net[1]", net, params)
    np.savez(tmp_path / "mine.npz", x=X)
    with pytest.raises(QjaxError, match="not replaced"):
        training.save(tmp_path / "mine.npz", net, params)
    assert_same(np.load(tmp_path / "mine.npz")["x"], X)
    with pytest.raises(QjaxError, match="no checkpoint"):
        training.restore(tmp_path, net)
    training.save(tmp_path, net, params)
    assert_same(training.restore(tmp_path, net)[1], params)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "net.npz"
    training.save(path, *calibrated())
    return path


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: traced(Model(1), pin_inputs=(0.5, 0)),
            "input was int8, and here is int8 fixed at scale 0.5",
        ),
        (lambda: traced(Model(1, nnx.relu6)), "the layer backbone/layers/0 was .*RELU.*RELU6"),
        (lambda: traced(Model(1, offset=0.5)), "not among the parameters"),
        (lambda: classifier()[0], "another model"),
    ],
)
def test_a_net_that_would_give_other_integers_is_refused(saved, other, message):
    with pytest.raises(QjaxError, match=message):
        training.restore(saved, other())


def test_a_damaged_file_is_refused_or_whole(saved, tmp_path, rng):
    data, (net, params) = saved.read_bytes(), calibrated()
    (tmp_path / "net").write_bytes(data[: len(data) // 2])
    with pytest.raises(QjaxError, match="damaged"):
        training.restore(tmp_path / "net", net)
    for at in rng.integers(len(data), size=20):
        (tmp_path / "net").write_bytes(data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :])
        try:
            assert_same(training.restore(tmp_path / "net", net)[1], params)
        except QjaxError as error:
            assert "damaged" in str(error)


@pytest.mark.slow
def test_a_frozen_backbone_stays_whole_and_the_run_reopens(tmp_path):
    net, params = calibrated()

    @jax.jit
    @jax.checkpoint
    def loss(both, x, y):
        return optax.squared_error(both["gain"] * net.apply(both["net"], x), y).mean()

    start = {"net": params, "gain": np.float32(1)}
    loss.trace(start, X, Y)  # Traced already, so `fit` has to look inside it.
    options = {"frozen": "backbone", "checkpoint": tmp_path}
    trained = training.fit(start, loss, [(X, Y)] * 3, optax.adamw(0.1, weight_decay=0.1), **options)["net"]
    assert_same(trained["model"]["backbone"], params["model"]["backbone"])
    moved = {
        name
        for name, entry in params["ranges"].items()
        if any(np.any(leaf != trained["ranges"][name][field]) for field, leaf in entry.items())
    }
    assert moved == {"head", "head/weights"}
    assert_same(
        training.trainable(params, frozen={"*": True, "head": False}, net=net),
        training.trainable(params, frozen="backbone", net=net),
    )
    assert_reopens(tmp_path, net, trained)
    with pytest.raises(QjaxError, match="checkpoints of `fit`"):
        training.save(tmp_path, net, params)


@pytest.mark.slow
def test_other_calibration_resumes_and_other_formats_do_not(tmp_path):
    def fit(net, params):
        def loss(params, x):
            return net.apply(params, x).sum()

        return training.fit(params, loss, [x], optax.sgd(0.01), checkpoint=tmp_path)

    (net, params, _), (x, _) = classifier("int8"), next(labelled())
    assert_same(fit(net, params), fit(net, training.calibrate(net, [x])))
    with pytest.raises(QjaxError, match=r"other formats.*-127 to 127.*-7 to 7"):
        fit(*classifier("int4")[:2])


@pytest.mark.slow
def test_the_best_checkpoint_reopens_with_the_statistics_that_it_had(tmp_path):
    net, params = calibrated()
    scores = iter([1, 3, 2, 0, 1])

    def loss(params, stats, key, x, y):
        outputs, stats = net.train_apply(params, stats, key, x)
        return optax.squared_error(outputs, y).mean(), stats, {"mean": outputs.mean()}

    options = {"evaluate": lambda *_: next(scores), "best": "value", "every": 1, "checkpoint": tmp_path}
    data = itertools.repeat((X, Y))
    params, stats = training.fit_with_stats(params, net.stats, loss, data, optax.adam(0.1), 5, **options)
    assert stats["ranges"]["steps"] == 2
    assert_reopens(tmp_path, net.with_stats(stats), params)
    assert training.restore(tmp_path / "qjax_step_5", new_net())[0].stats["ranges"]["steps"] == 5


@pytest.mark.slow
def test_the_layers_of_a_file_freeze_by_name_and_it_reopens(tmp_path):
    source, params, _ = classifier("int8")
    graph = source.freeze(params)
    net, (x, _) = qjax.trace(graph), next(labelled())
    loss = training.distillation_loss(net, lambda x: mlp(dense_params(16, 24, 4), 2 * x))
    trained = training.fit(net.params, loss, [x] * 5, optax.adam(0.01), frozen="layer0", checkpoint=tmp_path)
    before, after = ([node.inputs[1].data for node in g.nodes] for g in (graph, net.freeze(trained)))
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [True, False]
    opened, params = training.restore(tmp_path, qjax.trace(graph))
    assert_same(opened.apply(params, x), net.apply(trained, x))


def test_a_folder_of_version_1_opens_and_resumes(tmp_path):
    program = runpy.run_path(str(STORED / "write_version_1_run.py"))
    wanted, x, net = np.load(STORED / "version_1_run.npz"), program["X"], program["traced"]()
    folder = shutil.copytree(STORED / "version_1_run", tmp_path / "run")
    opened, stored = training.restore(folder, net)
    assert_same(opened.apply(stored, x), wanted["outputs"])
    with pytest.raises(QjaxError, match="other formats"):
        training.restore(folder, program["traced"]("int8"))

    start = training.calibrate(net, [x])
    assert_same(program["train"](net, start, 4, folder), stored)
    later = program["train"](net, start, 8, folder)
    assert jax.tree.structure(later) == jax.tree.structure(stored)
    # Adam's moments carried on. Not every weight agrees: a channel's largest then had its scale's gradient too.
    assert np.median(np.abs(later["model"][0]["kernel"] - wanted["later_kernel"])) < 5e-5
    assert listed(folder) == ["qjax_step_4", "qjax_step_8"]
    assert_same(program["train"](net, start, 8, folder), later)
    opened, params = training.restore(folder, net)
    assert_same(opened.apply(params, x), net.apply(later, x))


@pytest.mark.slow
def test_the_example_is_killed_resumed_and_reopened(tmp_path):
    needs.posix("SIGKILL")
    command = [sys.executable, "-u", str(EXAMPLE), "--folder", str(tmp_path)]

    def finish(stage):
        return subprocess.run([*command, stage], capture_output=True, text=True, check=True).stdout

    with subprocess.Popen([*command, "train"], stdout=subprocess.PIPE, text=True) as first:
        next(line for line in first.stdout if line.startswith("step 400"))
        first.kill()
    assert first.returncode == -signal.SIGKILL
    resumed = finish("train")
    assert "resuming from step" in resumed and "which was the last" not in resumed
    scores = dict(line.split(":") for line in finish("deploy").splitlines() if line.startswith("accuracy"))
    in_float, on_npu = (float(scores[f"accuracy {name}"].strip(" %")) for name in ("in float", "on the NPU"))
    assert in_float > 90 and on_npu >= in_float - 1
