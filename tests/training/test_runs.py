"""A run is never lost or mixed up. No net is needed to show that, so these train two numbers."""

import collections
import contextlib
import itertools
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from training_cases import assert_same, listed

from qjax import QjaxError, QjaxWarning, training

START = {"w": np.float32([0.5, -1]), "b": np.float32(2)}
X = np.float32([1, 3])
ADAM = optax.adam(0.1)


def square(params, x):
    return jnp.sum(jnp.square(params["w"] - x)) + jnp.square(params["b"])


def fit(steps, optimizer=ADAM, params=START, loss=square, data=None, **options):
    data = itertools.repeat(X) if data is None else data
    return training.fit(params, loss, data, optimizer, steps, **options)


def then(count, action):
    """Batches, with something that happens after `count` of them."""
    yield from [X] * count
    action()
    yield from itertools.repeat(X)


def recipe(rate=0.1, steps=100, clip=1.0, **options):
    schedule = optax.warmup_cosine_decay_schedule(0, rate, 2, steps)
    return optax.chain(optax.clip_by_global_norm(clip), optax.adamw(schedule, **options))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, fit(4, recipe(), checkpoint=folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": {**START, "b": np.float32(2.000001)}}, r"other weights.*\['b'\]"),
        ({"optimizer": recipe(rate=0.101), "steps": 8}, "another optimizer"),
        ({"optimizer": recipe(weight_decay=0.0)}, "another optimizer"),
        ({"optimizer": recipe(steps=200)}, "another optimizer"),
        ({"frozen": "b"}, r"\['b'\] trained in it"),
        pytest.param({"optimizer": recipe(b2=0.99)}, "another optimizer", marks=pytest.mark.slow),
        pytest.param({"optimizer": recipe(eps=1e-6)}, "another optimizer", marks=pytest.mark.slow),
        pytest.param({"optimizer": recipe(clip=5.0)}, "another optimizer", marks=pytest.mark.slow),
    ],
)
def test_another_run_is_refused(finished, change, message):
    with pytest.raises(QjaxError, match=f"{message}.*resume='any'"):
        fit(**{"steps": 4, "optimizer": recipe(), **change}, checkpoint=finished[0])
    assert listed(finished[0]) == ["qjax_step_4"]


def test_the_same_run_says_that_it_resumes(finished, capsys):
    folder, params = finished
    assert_same(fit(4, recipe(), checkpoint=folder), params)
    assert f"resuming from step 4 in {folder}" in capsys.readouterr().out
    with pytest.raises(QjaxError, match="other weights"):  # A second stage would train nothing.
        fit(4, recipe(), params, checkpoint=folder)


def test_more_steps_continue_a_run_and_any_run_can_be_taken_over(tmp_path):
    history = training.History()
    params = fit(4, recipe(steps=4), checkpoint=tmp_path)
    fit(6, recipe(steps=6), params, checkpoint=tmp_path)
    params = fit(8, recipe(steps=8), checkpoint=tmp_path)
    after = fit(9, optax.sgd(0.25), checkpoint=tmp_path, resume="any", history=history)
    assert after["b"] == params["b"] / 2
    assert history.training["step"] == list(range(1, 10))


def test_a_folder_in_use_is_locked(tmp_path):
    def second_run():
        with pytest.raises(QjaxError, match="another run is training"):
            fit(2, checkpoint=tmp_path)

    fit(2, data=then(1, second_run), checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("path", "message"),
    [("run[1]", "pattern"), ("gs://bucket/run", "URI"), (Path("s3://bucket/run"), "URI"), ("", "no path")],
)
def test_paths_that_would_lose_the_run_are_refused(path, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(QjaxError, match=message):
        fit(2, checkpoint=path)
    assert not list(tmp_path.iterdir())


@contextlib.contextmanager
def disk_that_fills():
    """Gives the function after which no file can pass 20 kB."""
    resource = pytest.importorskip("resource", reason="Windows has no limit on the size of a file")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's other writes.
@pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache")
def test_a_full_disk_is_found_first_or_leaves_the_parameters_in_hand(tmp_path, rng, caplog):
    options = {"params": {**START, "large": rng.random(20_000, np.float32)}, "every": 2}
    with disk_that_fills() as fill, pytest.raises(training.TrainingStopped, match="not be saved") as caught:
        fit(6, data=then(3, fill), checkpoint=tmp_path, **options)
    assert_same(caught.value.params, fit(4, **options))
    with disk_that_fills() as fill, pytest.raises(QjaxError, match="cannot keep checkpoints"):
        fill()
        fit(6, data=then(1, pytest.fail), checkpoint=tmp_path, **options)
    assert "Traceback" not in caplog.text
    assert_same(fit(6, checkpoint=tmp_path, **options), fit(6, **options))
    assert listed(tmp_path) == ["qjax_step_4", "qjax_step_6"]


def test_ctrl_c_and_errors_in_the_data_lose_no_step(tmp_path):
    with pytest.raises(training.TrainingStopped, match="Step 3 is saved") as caught:
        fit(9, data=then(3, lambda: signal.raise_signal(signal.SIGINT)), checkpoint=tmp_path)
    assert isinstance(caught.value, KeyboardInterrupt)
    assert_same(caught.value.params, fit(3))
    with pytest.raises(ZeroDivisionError, match="Step 5 is saved"):
        fit(9, data=then(5, lambda: 1 / 0), checkpoint=tmp_path)
    assert listed(tmp_path) == ["qjax_step_3", "qjax_step_5"]


def truncate(step):
    for file in step.glob("state/**/d/*"):
        file.write_bytes(file.read_bytes()[:40])


def test_a_truncated_checkpoint_gives_way_to_the_one_before(tmp_path, capfd):
    params = fit(4, checkpoint=tmp_path, every=2)
    truncate(tmp_path / "qjax_step_4")
    with pytest.warns(QjaxWarning, match="qjax_step_4 cannot be read.*taking step 2"):
        assert_same(fit(4, checkpoint=tmp_path, every=2), params)
    for step in tmp_path.glob("qjax_step_*"):
        truncate(step)
    with pytest.raises(QjaxError, match="No earlier checkpoint"):
        fit(4, checkpoint=tmp_path)
    assert "Traceback" not in capfd.readouterr().err


def test_metrics_history_and_the_best_survive_a_resume(tmp_path):
    def loss(params, x):
        return square(params, x), {"b": params["b"]}

    def evaluate(params):  # `b` halves at each step, so it is nearest to this after two.
        return {"gap": abs(params["b"] - 0.5), "note": "text"}

    history = training.History()
    options = {"loss": loss, "evaluate": evaluate, "best": "-gap", "every": 1, "history": history}
    for steps in (4, 6):
        assert fit(steps, optax.sgd(0.25), checkpoint=tmp_path, **options)["b"] == 0.5
    assert history.training["b"] == [2, 1, 0.5, 0.25, 0.125, 0.0625]
    assert history.training["loss"][0] == square(START, X)
    assert history.evaluation == {"step": [1, 2, 3, 4, 5, 6], "gap": [0.5, 0, 0.25, 0.375, 0.4375, 0.46875]}
    assert history.best_step == 2
    assert listed(tmp_path) == ["qjax_step_2", "qjax_step_5", "qjax_step_6"]
    with pytest.raises(training.TrainingStopped, match="no number of that name: it returned 'gap'"):
        fit(2, **{**options, "best": "accuracy"})


Pair = collections.namedtuple("Pair", "x scale")


@pytest.mark.parametrize(
    ("batch", "loss"),
    [
        ({"x": X, "file": np.array(["a", "b"])}, lambda params, batch: square(params, batch["x"])),
        ({"x": X, "scale": 1.0}, lambda params, x, scale: scale * square(params, x)),
        (collections.UserDict(x=X), lambda params, batch: square(params, batch["x"])),
        (Pair(X, 1.0), lambda params, batch: batch.scale * square(params, batch.x)),
        (({"x": [X]}, None), lambda params, inputs, _: square(params, inputs["x"][0])),
    ],
)
def test_a_batch_is_any_pytree(batch, loss):
    assert fit(1, optax.sgd(0.5), loss=loss, data=[batch])["w"].tolist() == X.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": [{"image": X}], "loss": lambda params, x, y: 0.0}, "does not fit a batch"),
        ({"data": [(X, "a")], "loss": lambda params, x, task: square(params, x) * (task == "a")}, "text"),
        ({"data": {"x": X}}, "must yield batches"),
        ({"loss": lambda params, x: (square(params, x), {"each": x})}, "metric 'each'"),
        ({"frozen": "c"}, "'c' in `frozen` matches no layer"),
        ({"frozen": "*"}, "nothing to train"),
        ({"best": "accuracy"}, "`evaluate`"),
        ({"history": []}, "History"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, message):
    with pytest.raises(QjaxError, match=message):
        fit(1, **options)


@pytest.mark.slow
def test_lbfgs_searches_along_the_parameters_that_train():
    params = fit(3, optax.lbfgs(), frozen="b")
    np.testing.assert_allclose(params["w"], X, atol=1e-5)
    assert params["b"] == START["b"]


def test_multi_steps_passes_the_loss_on():
    on_plateau = optax.chain(optax.sgd(1.0), optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
    # A full step mirrors the parameters and leaves the loss as it was; half a step ends at the minimum.
    assert fit(4, optax.MultiSteps(on_plateau, 2))["b"] == 0


def by_hand(optimizer, params, steps, point=lambda params: params):
    state = optimizer.init(params)
    for _ in range(steps):
        gradients = {"w": 2 * (point(params)["w"] - X), "b": 2 * point(params)["b"]}
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def test_schedule_free_gives_its_evaluation_point_and_resumes_from_the_other(tmp_path):
    optimizer = optax.contrib.schedule_free_sgd(0.1)
    params, state = by_hand(optimizer, START, 5)
    wanted, chained = optax.contrib.schedule_free_eval_params(state, params), optax.chain(optimizer)
    fit(3, chained, checkpoint=tmp_path)
    found = fit(5, chained, checkpoint=tmp_path)
    np.testing.assert_allclose(found["w"], wanted["w"], rtol=1e-5)
    assert_same(found, fit(5, chained))


def test_lookahead_gives_its_slow_weights():
    optimizer = optax.lookahead(optax.sgd(0.25), 2, 0.5)
    wanted, _ = by_hand(optimizer, optax.LookaheadParams.init_synced(START), 5, lambda params: params.fast)
    assert_same(fit(5, optimizer), wanted.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.contrib.sophia(0.1),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), opaque_mode=True),
        optax.polyak_sgd(),
        optax.noisy_sgd(0.1, key=0),
        optax.inject_hyperparams(optax.adam)(0.1, mu_dtype=None),
        optax.adam(0.1, mu_dtype=jnp.bfloat16),
        optax.lookahead(ADAM, 2, 0.5),
        optax.partition(
            {"w": optax.contrib.schedule_free_adamw(0.1), "b": optax.adafactor(0.1)}, {"w": "w", "b": "b"}
        ),
    ],
)
def test_optimizers_with_contracts_of_their_own_train_and_resume(optimizer, tmp_path):
    fit(3, optimizer, checkpoint=tmp_path)
    params = fit(6, optimizer, checkpoint=tmp_path)
    assert_same(params, fit(6, optimizer))
    assert square(params, X) < square(START, X)


def test_apply_if_finite_skips_bad_batches_until_it_gives_up():
    def loss(params, stats, key, x):
        return square(params, x), stats + x.sum()

    optimizer = optax.apply_if_finite(optax.sgd(0.25), 2)
    params, total = training.fit_with_stats(START, 0.0, loss, [X, X * np.inf, X * np.nan, X], optimizer)
    assert (params["b"], total) == (0.5, 8)
    with pytest.raises(training.TrainingStopped, match="step 4") as caught:
        fit(4, optimizer, data=[X, *[X * np.inf] * 3])
    assert caught.value.params["b"] == 1
