"""`.keras` and `.h5` files. The oracle is Keras, and for Keras 2's spellings the formula in NumPy."""

import json
import os
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

import qjax
from qjax import QjaxError, export, training
from support.keras_library import assert_close, keras, layers, predicted, randomised
from support.placement import left_on_cpu
from support.promise import assert_exact
from support.zoo import ZOO

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 4)).astype(np.float32)


def saved(path, *parts, shape=(4,)):
    model = randomised(keras.Sequential([keras.Input(shape, name="x"), *parts]))
    model.save(path)
    return model


def rewritten(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name == member else data)


def with_layers(path, change):
    def changed(text):
        config = json.loads(text)
        change(config["config"]["layers"])
        return json.dumps(config)

    rewritten(path, "config.json", changed)


def refusal(path, **options):
    with pytest.raises(QjaxError) as raised:
        export.load(path, **options)
    return str(raised.value)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_file_gives_keras_outputs_under_its_names(tmp_path, suffix):
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    inner = keras.Sequential(
        [layers.Normalization(), layers.Dense(4, activation="swish", name="fc")], name="inner"
    )
    both = inner(left) * (right + 3.0)
    outputs = [layers.Dense(4, activation="softmax", name="kind")(both), layers.ReLU(name="size")(both)]
    model = randomised(keras.Model([left, right], outputs))
    inner.layers[0].finalize_state()
    model.save(tmp_path / f"model.{suffix}")
    graph = export.load((tmp_path / f"model.{suffix}").rename(tmp_path / "any name"))
    assert [t.name for t in (*graph.inputs, *graph.outputs)] == ["left", "right", "kind", "size"]
    assert {"inner/fc", "kind"} <= {node.name for node in graph.nodes if node.op == "FULLY_CONNECTED"}
    assert_close(graph(X, -X), predicted(model, [X, -X]))


def test_a_graph_is_cut_at_layers_that_have_no_weights(tmp_path):
    parts = [layers.Dense(4, name="fc"), layers.BatchNormalization(), layers.ReLU(name="relu")]
    model = saved(
        tmp_path / "model.keras", *parts, layers.Softmax(name="shares"), layers.Dense(4, name="head")
    )
    graph = export.load(tmp_path / "model.keras")
    assert [node.name for node in graph.nodes] == ["fc", "shares", "head"]
    inner = keras.Model(model.inputs[0], [model.get_layer(name).output for name in ("relu", "shares")])
    assert_close(graph.cut(["relu", "shares"])(X), predicted(inner, X))


def test_input_shapes_set_the_length(tmp_path):
    path, x = tmp_path / "model.keras", RNG.normal(size=(2, 5, 4)).astype(np.float32)
    model = saved(path, layers.Conv1D(4, 2), shape=(None, 4))
    assert "input_shapes={'x': (1, ?, 4)}" in refusal(path)
    assert_close(export.load(path, input_shapes={"x": (1, 5, 4)})(x), predicted(model, x))
    saved(path, layers.Flatten(), layers.Dense(4, name="head"), shape=(2, 4))
    assert "head" in refusal(path, input_shapes=(1, 5, 4))


def test_a_file_of_keras_2(tmp_path):
    """It has a nested model, TensorFlow's functions, options that are gone, and another `hard_sigmoid`."""

    def layer(kind, name, *calls, **options):
        return {"class_name": kind, "name": name, "config": {"name": name, **options}, "inbound_nodes": calls}

    shape = {"batch_input_shape": [None, 1, 1, 4], "dtype": "float32"}
    options = {"kernel_size": [1, 1], "groups": 1, "kernel_initializer": "ones", "activation": "hard_sigmoid"}
    inner = [layer("DepthwiseConv2D", "a/conv", trainable=True, use_bias=False, **shape, **options)]
    everything = {"start": None, "stop": None, "step": None}
    parts = [
        layer("InputLayer", "x", **shape, ragged=False),
        layer("Sequential", "inner", [["x", 0, 0, {}]], layers=inner),
        layer(
            "TFOpLambda",
            "sub",
            ["_CONSTANT_VALUE", -1, 1.0, {"y": ["inner", 1, 0]}],
            function="math.subtract",
        ),
        layer(
            "SlicingOpLambda",
            "y",
            ["sub", 0, 0, {"slice_spec": [everything, 0, 0]}],
            function="__operators__.getitem",
        ),
    ]
    config = layer("Model", "m", layers=parts, input_layers=[["x", 0, 0]], output_layers=[["y", 0, 0]])
    kernel = np.array([1, -2, 3, 0.5], np.float32)
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs.update(keras_version="2.4.0", backend="tensorflow", model_config=json.dumps(config))
        file["model_weights/inner/a/conv/depthwise_kernel:0"] = kernel.reshape(1, 1, 4, 1)
        file["model_weights"].attrs["layer_names"] = ["inner"]
        file["model_weights/inner"].attrs["weight_names"] = ["a/conv/depthwise_kernel:0"]
    outputs = export.load(tmp_path / "old.h5")(X.reshape(2, 1, 1, 4))
    assert_close(outputs, 1 - np.clip(0.2 * X * kernel + 0.5, 0, 1))


def test_nothing_that_a_config_names_is_run_and_all_of_it_is_listed(tmp_path, monkeypatch):
    path, witness = tmp_path / "model.keras", tmp_path / "imported"
    (tmp_path / "keras_hub.py").write_text(f"open({str(witness)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    saved(path, layers.Lambda(lambda x: x, name="code"), *(layers.Dense(4, name=name) for name in "abcd"))

    def change(parts):
        parts[2].update(module="keras_hub", class_name="Backbone")
        parts[3]["config"]["activation"] = {
            "module": "keras.utils",
            "class_name": "function",
            "config": "get_file",
        }
        parts[4].update(
            class_name="StringLookup", config={"name": "c", "vocabulary": str(tmp_path / "words")}
        )
        parts[5].update(class_name="TFSMLayer", config={"name": "d\x1b[2J", "filepath": str(tmp_path)})

    with_layers(path, change)
    message = refusal(path)
    for fault in (
        "Lambda in code",
        "Backbone in a",
        "get_file in b",
        "StringLookup in c",
        r"TFSMLayer in d\x1b",
    ):
        assert fault in message
    assert not witness.exists()


class Doubling(keras.Layer):
    def call(self, x):
        return 2 * x


def test_a_custom_layer_loads_once_the_program_registers_it(tmp_path):
    saved(tmp_path / "model.keras", Doubling(name="twice"))
    assert "Doubling in twice" in refusal(tmp_path / "model.keras")
    with keras.saving.custom_object_scope({"Doubling": Doubling}):
        assert_close(export.load(tmp_path / "model.keras")(X), 2 * X)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize("kind", ["link", "storage", "virtual", "huge"])
def test_weights_lie_in_the_file_and_within_the_limits(tmp_path, suffix, kind):
    path, other = tmp_path / f"model.{suffix}", str(tmp_path / "other")
    saved(path, layers.Dense(4))

    def add_entry(weights):
        with h5py.File(weights, "r+") as file:
            if kind == "link":
                file["extra"] = h5py.ExternalLink(other, "/")
            elif kind == "storage":
                file.create_dataset("extra", (4,), "f4", external=[(other, 0, 16)])
            elif kind == "virtual":
                layout = h5py.VirtualLayout((4,), "f4")
                layout[:] = h5py.VirtualSource(other, "data", (4,))
                file.create_virtual_dataset("extra", layout)
            else:
                file.create_dataset("extra", (2**14, 2**14), "f4", chunks=True)

    def in_archive(data):
        (tmp_path / "weights").write_bytes(data)
        add_entry(tmp_path / "weights")
        return (tmp_path / "weights").read_bytes()

    add_entry(path) if suffix == "h5" else rewritten(path, "model.weights.h5", in_archive)
    assert (
        "above qjax's limit" if kind == "huge" else "extra is a link or refers to another file"
    ) in refusal(path)


@pytest.mark.parametrize(
    ("position", "options", "cause"),
    [
        (2, {"units": 10**6}, "more weights than the file holds"),
        (1, {"n": 10**9}, "elements of a tensor"),
        (1, {"n": 10**6}, "the count of its steps"),
    ],
)
def test_sizes_in_a_config_are_refused_before_they_are_allocated(tmp_path, position, options, cause):
    path = tmp_path / "model.keras"
    saved(path, layers.RepeatVector(2), layers.SimpleRNN(4, unroll=True))
    with_layers(path, lambda parts: parts[position]["config"].update(options))
    assert cause in refusal(path)


def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "model.keras"
    saved(path, layers.Dense(4))
    rewritten(path, "model.weights.h5", lambda data: data + bytes(2**20))
    monkeypatch.setattr(export.tflite.limits, "UNZIPPED_BYTES", 2**20)
    assert "when unzipped" in refusal(path)


def test_damaged_and_partial_files_are_explained(tmp_path):
    saved(tmp_path / "model.h5", layers.Dense(4)).save_weights(tmp_path / "only.weights.h5")
    assert "save the whole model" in refusal(tmp_path / "only.weights.h5")
    (tmp_path / "short.h5").write_bytes((tmp_path / "model.h5").read_bytes()[:2000])
    assert "damaged" in refusal(tmp_path / "short.h5")
    saved(tmp_path / "model.keras", layers.Dense(4))
    rewritten(tmp_path / "model.keras", "config.json", lambda text: b"[" * 10**5)
    assert "damaged" in refusal(tmp_path / "model.keras")


def test_a_missing_library_gives_the_extra(tmp_path, monkeypatch):
    saved(tmp_path / "model.keras", layers.Dense(4))
    monkeypatch.setitem(sys.modules, "keras", None)
    assert "pip install --upgrade keras h5py" in refusal(tmp_path / "model.keras")


@pytest.mark.slow
def test_no_back_end_need_be_set(tmp_path):
    saved(tmp_path / "model.keras", layers.Dense(4))
    code = "import os, sys, qjax; print(qjax.export.load(sys.argv[1]).outputs[0].shape, 'KERAS_BACKEND' in os.environ)"
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    environment["KERAS_HOME"] = str(tmp_path / "home")
    command = [sys.executable, "-c", code, tmp_path / "model.keras"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == "(1, 4) False"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the calibration data has only")
def test_mlperf_resnet_8_from_keras_2():
    path = ZOO.parent / "field" / "mlperf_resnet8.h5"
    if not path.exists():
        pytest.skip("no folder of third-party models: set QJAX_ZOO")
    images = RNG.uniform(0, 255, (2, 32, 32, 3)).astype(np.float32)
    graph = export.load(path)
    assert_close(graph(images), predicted(keras.saving.load_model(path, compile=False), images))
    net = qjax.trace(graph)
    frozen = assert_exact(net, training.calibrate(net, [images]), images, emulate=False)
    assert left_on_cpu(frozen, "ethos-u55-128") == []
