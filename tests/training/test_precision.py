import functools

import numpy as np
import pytest
from training_cases import classifier, convolve, dense_params, error, mlp, normal

import qjax
from qjax import QjaxError, export, training

X = normal(0, 128, 64)


def two_paths(params, x):
    return x @ params["main"] + (x @ params["faint"]) * 0.02


@functools.cache
def lopsided():
    """Two layers of one size, of which one hardly matters."""
    params = {"main": normal(1, 64, 96), "faint": normal(2, 64, 96)}
    return qjax.trace(two_paths, X[:1], params=params)


@pytest.mark.slow
def test_the_bits_go_where_they_matter_and_vela_confirms_the_size(tmp_path):
    net = lopsided()
    budget = int(0.8 * export.estimate(net).file_size)
    best = training.search_precision(
        net, iter([X]), flash=budget, weights=["int2", "int8"], activations=["int8"]
    )
    assert best.weights == {"main": "int8", "faint": "int2"}
    export.compile(best.net.freeze(best.params), tmp_path / "model.tflite", net.target)
    assert (tmp_path / "model.tflite").stat().st_size == best.estimate.file_size <= budget
    assert best.error == pytest.approx(error(best.net, best.params, X), rel=1e-3)


@pytest.mark.slow
def test_a_budget_that_cannot_be_met_gives_both_numbers():
    with pytest.raises(QjaxError, match=r"cannot be met.*int2.*[\d,]+ cycles, against a budget of 10\b"):
        training.search_precision(classifier()[0], [X[:, :16]], cycles=10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "no budget"),
        ({"min_db": float("nan")}, "finite number"),
        ({"accept": 0.9}, "must be a function"),
        ({"sram": -5}, "`sram` is -5"),
        ({"flash": "plenty"}, "number of bytes"),
        ({"flash": 10, "weights": ["int9"]}, "int2, int3"),
        ({"flash": 10, "activations": []}, "int8, int16"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(QjaxError, match=message):
        training.search_precision(classifier()[0], [X[:, :16]], **arguments)


@pytest.mark.slow
def test_int16_goes_where_an_outlier_is_if_sram_allows():
    params = dense_params(64, 256, 256, 8, 4)
    params["layer2"]["bias"][0] = 300
    params["layer3"]["kernel"][0] = 0
    net = qjax.trace(mlp, X[:1], params=params)
    all_wide = export.estimate(qjax.trace(mlp, X[:1], params=params, activations="int16"))
    best = training.search_precision(net, [X], sram=all_wide.sram - 1, weights=["int8"])
    # The outlier lies between the last two layers, and the SRAM peak is in layer 1.
    assert [best.activations.get(f"layer{i}") for i in (1, 2, 3)] == [None, "int16", "int16"]
    assert best.estimate.sram < all_wide.sram
    assert best.error < 0.1 * error(net, training.calibrate(net, [X], repair=False), X)
    again = qjax.trace(mlp, X[:1], params=params, weights=best.weights, activations=best.activations)
    np.testing.assert_array_equal(again.apply(best.params, X), best.net.apply(best.params, X))


@pytest.mark.slow
def test_an_integer_file_is_narrowed_to_its_targets_budget(zoo, rng):
    graph = export.load(zoo("mlperf_resnet8_int8"))
    board = qjax.target("ethos-u55-128", flash=60_000)
    images = rng.uniform(0, 255, (32, 32, 32, 3)).astype(np.float32)
    best = training.search_precision(qjax.trace(graph, target=board, logits=True), [images])
    assert 50_000 < best.estimate.file_size <= 60_000
    assert qjax.check(best.net.freeze(best.params)).ok


@pytest.mark.slow
def test_a_floor_narrows_only_what_has_room_and_can_be_traced_again():
    net = lopsided()
    best = training.search_precision(net, [X], min_db=28, weights=["int2", "int4", "int8"])
    assert (best.weights, best.activations) == ({"main": "int8", "faint": "int2"}, {"*": "int8"})
    model = net.params["model"]
    again = qjax.trace(two_paths, X[:1], params=model, weights=best.weights, activations=best.activations)
    found, wanted = again.apply(training.calibrate(again, [X]), X), two_paths(model, X)
    np.testing.assert_array_equal(found, best.net.apply(best.params, X))
    assert 10 * np.log10(wanted.var(0).mean() / np.square(found - wanted).mean()) >= 28


@pytest.mark.slow
def test_a_high_floor_takes_int16_and_a_higher_one_is_refused_with_the_best_figure():
    net = qjax.trace(mlp, X[:1], params=dense_params(64, 4))

    def accept(net, params):
        return error(net, params, X) < 5e-5

    best = training.search_precision(net, [X], accept=accept, weights=["int8"])
    assert best.activations == {"*": "int16"} and accept(best.net, best.params)
    with pytest.raises(QjaxError, match=rf"min_db=90: .* {best.evaluation.db:.1f} dB"):
        training.search_precision(net, [X], min_db=90, weights=["int8"])


@pytest.mark.slow
def test_a_search_keeps_what_calibration_decides():
    def model(params, x):
        return mlp(params, x) * np.float32([300, 0.5]) + np.float32([1013, 0])

    x, params = X[:, :8], dense_params(8, 2)
    best = training.search_precision(
        qjax.trace(model, x[:1], params=params), [x], 15, weights=["int4", "int8"]
    )
    assert best.evaluation.worst_db > 15
    assert best.net.plan.formats.decisions and best.weights == {"layer0": "int4"}
    again = qjax.trace(model, x[:1], params=params, weights=best.weights, activations=best.activations)
    assert training.evaluate(again, best.params, [x]) == best.evaluation
    assert training.evaluate(again, training.calibrate(again, [x]), [x]).db >= 15


@pytest.mark.slow
def test_vela_is_told_the_sram_before_the_search_gives_up():
    def model(kernels, x):
        return functools.reduce(convolve, kernels, x)

    x, kernels = (
        normal(0, 8, 48, 48, 2),
        [normal(1, 3, 3, 2, 16), normal(2, 3, 3, 16, 16), normal(3, 3, 3, 16, 2)],
    )
    net = qjax.trace(model, x[:1], params=kernels)
    budget = export.estimate(net, verify=False).sram * 2 // 3
    best = training.search_precision(net, [x], sram=budget, weights=["int8"], activations=["int8"])
    assert export.estimate(best.net.freeze(best.params), verify=False).sram <= budget
