"""Parameters know what they belong to, and stored ones keep their integers."""

import pickle

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from stored_nets import CASES, STORED, Model, X, integers

import qjax
from qjax import QjaxError, training
from support.promise import decibels

VERSION_1 = pickle.loads((STORED / "version_1.pickle").read_bytes())


@pytest.fixture(scope="module")
def int8():
    net = qjax.trace(Model(), X[:1])
    return net, training.calibrate(net, [X])


@pytest.mark.parametrize("name", CASES)
def test_version_1_gives_the_integers_that_it_gave(name):
    params, stats, expected, outputs = VERSION_1[name]
    net = CASES[name]() if stats is None else CASES[name]().with_stats(stats)
    np.testing.assert_equal(integers(net.freeze(params)), expected)
    if name in ("int4", "file"):
        np.testing.assert_array_equal(jax.jit(net.apply)(params, X), outputs)


@pytest.mark.parametrize(
    ("formats", "difference"),
    [
        ({"weights": "int4"}, "int8 weights in conv, and not int4"),
        ({"weights": {"head": "int2"}}, "int8 weights in head, and not int2"),
        ({"activations": "uint8"}, "int8 activations in conv, and not uint8"),
        ({"activations": {"gate": "int16"}}, "int8 activations in gate, and not int16"),
    ],
)
def test_other_formats_are_refused(int8, formats, difference):
    other = qjax.trace(Model(), X[:1], **formats)
    for use in (lambda p: jax.jit(other.apply)(p, X), other.freeze, lambda p: qjax.check(other, params=p)):
        with pytest.raises(QjaxError, match=rf"(?s){difference}.*calibrate\(net, batches, params=params\)"):
            use(int8[1])


@pytest.mark.slow
def test_the_call_that_the_refusal_names_keeps_what_was_trained(int8):
    net, params = int8
    params = {**params, "model": jax.tree.map(lambda leaf: 1.5 * leaf + 0.1, params["model"])}
    narrow = qjax.trace(Model(), X[:1], weights="int4")
    converted = training.calibrate(narrow, [X], params=params)
    assert decibels(narrow.apply(converted, X), net.apply_float(params, X)) > 20


@pytest.mark.parametrize(("formats", "cause"), [("int4", "int8 weights"), ("uint8", r"4 scale\(s\)")])
def test_version_1_is_refused_where_its_values_show_other_formats(formats, cause):
    with pytest.raises(QjaxError, match=cause):
        CASES[formats]().freeze(VERSION_1["moving"][0])


def test_other_statistics_are_refused_unless_the_user_gave_them(int8):
    net, params = int8
    model = Model()
    model.norm.var[...] = np.ones(4, np.float32)
    fresh = qjax.trace(model, X[:1])
    for use in (
        lambda: fresh.apply(params, X),
        lambda: fresh.apply_float(params, X),
        lambda: fresh.to_model(params),
    ):
        with pytest.raises(
            QjaxError, match=r"(?s)norm/var had a mean size of 1.625, and here has 1\n.*restore"
        ):
            use()
    np.testing.assert_array_equal(fresh.with_stats(net.stats).apply(params, X), net.apply(params, X))


def test_the_same_formats_in_other_words_and_at_another_resolution(int8):
    net, params = int8
    larger = qjax.trace(Model(), np.zeros((1, 12, 12, 2), np.float32), weights={"*": "int8", "h*": "int8"})
    ours, theirs = (integers(each.freeze(params)) for each in (net, larger))
    np.testing.assert_equal(theirs, ours)


def test_a_record_that_was_dropped_is_noticed(int8):
    net, params = int8
    ranges = {name: entry for name, entry in params["ranges"].items() if name != "qjax_recipe"}
    with pytest.raises(QjaxError, match="lost its entry 'qjax_recipe'"):
        net.freeze({**params, "ranges": ranges})


def through_orbax(params, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "uncalibrated", template)
        checkpointer.save(folder / "params", params)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "params")


def after_weight_decay(params, template, folder):
    decay = optax.adamw(0.5, weight_decay=1.0)
    updates, _ = decay.update(jax.tree.map(np.zeros_like, params), decay.init(params), params)
    return {**params, "ranges": optax.apply_updates(params, updates)["ranges"]}


WAYS = {
    "pickle": lambda params, *_: pickle.loads(pickle.dumps(params)),
    "flax": lambda params, template, _: serialization.from_bytes(template, serialization.to_bytes(params)),
    "flax alone": lambda params, *_: serialization.msgpack_restore(serialization.to_bytes(params)),
    "orbax alone": through_orbax,
    "weight decay": after_weight_decay,
}


@pytest.fixture(scope="module")
def eleven_layers():
    """A list, whose positions become text in a checkpoint, where 10 sorts before 2."""
    model = nnx.Sequential(*(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in range(11)))
    net = qjax.trace(model, X[:1], weights={"layers/[01]": "int4"})
    return net, training.calibrate(net, [X], adaround=False, correct_bias=False)


@pytest.mark.filterwarnings("ignore:Sharding info")
@pytest.mark.parametrize("way", WAYS)
def test_params_survive(way, eleven_layers, tmp_path):
    net, params = eleven_layers
    restored = WAYS[way](params, net.params, tmp_path)
    np.testing.assert_equal(integers(net.freeze(restored)), integers(net.freeze(params)))
