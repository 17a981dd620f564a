"""The commands on ONNX and Keras files, open sizes and several signatures."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from qjax import export
from qjax.graph import Graph, Node, Tensor, signatures
from qjax.graph.graph import Signature
from support.clip_models import ClipModel, frames_and_clips
from support.command_line import U55, X
from support.oracles import assert_equal, tflm

REAL = X / np.float32(128)


def decibels(found, wanted):
    return 10 * np.log10(wanted.var() / np.square(found - wanted).mean())


def on_tflm(path, x):
    graph = export.load(path)
    return graph.outputs[0].dequantize(tflm(path, graph.inputs[0].quantize(x)))


def test_an_onnx_file_with_open_sizes(qjax):
    weights = numpy_helper.from_array(REAL[:2, :3, :3], "w")
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", 3, "h", "w"])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 2, None, None])
    graph = helper.make_graph([helper.make_node("Conv", ["x", "w"], ["y"])], "g", [x], [y], [weights])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "m.onnx")
    data = REAL.transpose(0, 3, 1, 2)
    np.save("data.npy", data)
    (wanted,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": data})

    assert "--input-shape" in qjax("inspect", "m.onnx")[2]
    assert "must be sizes" in qjax("inspect", "m.onnx", "--input-shape", "big")[2]
    assert "float32[1, 3, 4, 4]" in qjax("inspect", "m.onnx", "--input-shape", "x=1x3x4x4")[1]
    shape = ("--input-shape", "1,3,4,4")
    status, text, errors = qjax("convert", "m.onnx", *shape, "--calibrate", "data.npy", "--json")
    assert status == 0, errors
    assert json.loads(text)["formats"]["inputs"] == {"x": "int8"}
    assert decibels(on_tflm("m_quantized.tflite", data), wanted) > 30
    text = qjax("eval", "m_quantized.tflite", "-i", "data.npy", "--reference", "m.onnx", *shape, "--json")[1]
    assert json.loads(text)["files"][0]["db"] > 30


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_keras_file(name, qjax):
    from support.keras_library import assert_close, keras, layers, predicted, randomised

    model = randomised(keras.Sequential([keras.Input((4, 4, 3)), layers.Conv2D(2, 3, activation="relu")]))
    model.save(name)
    np.save("data.npy", REAL)
    wanted = np.asarray(predicted(model, REAL))
    assert qjax("run", name, "-i", "data.npy", "-o", "y.npy")[0] == 0
    assert_close(np.load("y.npy"), wanted)
    assert qjax("check", name, *U55)[0] == 1
    assert qjax("convert", name, "--calibrate", "data.npy")[0] == 0
    assert decibels(on_tflm("m_quantized.tflite", REAL), wanted) > 30


def test_open_axes_are_shown_and_must_be_set(qjax):
    x, y = (Tensor(name, (1, 1, 1, 3), np.int8, 0.1, 0, shape_signature=(-1, -1, -1, 3)) for name in "xy")
    export.save(Graph([x], [y], [Node("RELU", [x], [y])]), "open.tflite")
    assert "int8[1, 1?, 1?, 3]" in qjax("inspect", "open.tflite")[1]
    assert json.loads(qjax("inspect", "open.tflite", "--json")[1])["inputs"][0]["open_axes"] == [0, 1, 2]
    assert "--input-shape" in qjax("run", "open.tflite", "-i", "x.npy")[2]
    assert qjax("run", "open.tflite", "-i", "x.npy", "--input-shape", "1,4,4,3", "-o", "y.npy")[0] == 0
    assert_equal(np.load("y.npy"), np.maximum(X, 0))


def test_every_signature_is_quantized(qjax):
    graphs = []
    for key, op, size in ("first", "TANH", 4), ("second", "LOGISTIC", 6):
        x, y = (Tensor(f"{key}_{name}", (1, size), np.float32) for name in "xy")
        graphs.append(Graph([x], [y], [Node(op, [x], [y])], signatures=(Signature(key, {"x": 0}, {"y": 0}),)))
    export.save(signatures.joined(graphs), "both.tflite")
    np.save("one.npy", REAL.reshape(-1, 4))
    assert "for the signature second" in qjax("convert", "both.tflite", "--calibrate", "one.npy")[2]
    assert "first, second" in qjax("run", "both.tflite", "-i", "one.npy")[2]
    np.savez("both.npz", first_x=REAL.reshape(-1, 4), second_x=REAL.reshape(-1, 6))
    status, _, errors = qjax("convert", "both.tflite", "--calibrate", "both.npz")
    assert status == 0, errors
    for key, size in ("first", 4), ("second", 6):
        text = qjax("inspect", "both_quantized.tflite", "--signature", key)[1]
        assert f"int8[1, {size}]" in text and "float32" not in text


def test_calibration_may_choose_formats_unless_they_are_named(qjax):
    """Two outputs in units so far apart that one int8 scale loses the smaller."""
    x, y = Tensor("x", (1, 3), np.float32), Tensor("y", (1, 3), np.float32)
    gains = np.float32([300, 0.5, 1])
    export.save(
        Graph([x], [y], [Node("FULLY_CONNECTED", [x, Tensor.constant("w", np.diag(gains)), None], [y])]),
        "u.tflite",
    )
    data = REAL.reshape(-1, 3)
    np.save("data.npy", data)
    command = ("convert", "u.tflite", "--calibrate", "data.npy", "-o", "out.tflite")
    status, text, errors = qjax(*command)
    assert status == 0 and errors and "gives int8" not in text
    assert decibels(on_tflm("out.tflite", data)[:, 1], data[:, 1] * gains[1]) > 20
    assert "takes int8 and gives int8" in qjax(*command, "--activations", "int8")[1]


@pytest.mark.slow
def test_a_streaming_model_is_calibrated_on_consecutive_frames(qjax):
    x, before, total = (Tensor(name, (1, 3), np.float32) for name in ("x", "before", "total"))
    handle = Tensor("handle", (), np.int32, file_type="RESOURCE")
    nodes = [
        Node("VAR_HANDLE", [], [handle], {"container": "", "shared_name": "sum"}),
        Node("READ_VARIABLE", [handle], [before]),
        Node("ADD", [before, x], [total]),
        Node("ASSIGN_VARIABLE", [handle, total], []),
    ]
    export.save(Graph([x], [total], nodes), "sum.tflite")
    frames = np.abs(REAL.reshape(-1, 3)[:16])
    np.save("frames.npy", frames)
    command = ("convert", "sum.tflite", "--calibrate", "frames.npy", "-o", "out.tflite")
    assert "pass --stream" in qjax(*command)[2]
    status, _, errors = qjax(*command, "--stream")
    assert status == 0, errors
    assert qjax("run", "out.tflite", "-i", "frames.npy", "--stream", "-o", "y.npy")[0] == 0
    found = export.load("out.tflite").outputs[0].dequantize(np.load("y.npy"))
    assert decibels(found, frames.cumsum(0)) > 25


def test_convert_makes_a_model_of_clips_stream(qjax):
    m = ClipModel(np.random.default_rng(0), (1, 1, 12, 3), axis=2)
    export.save(m.graph(m.reduce("MEAN", m.conv(m.input, 3, 4, stride=2), 2)), "clip.tflite")
    status, _, errors = qjax("convert", "clip.tflite", "--stream", "--axis", 2)
    assert status == 2 and "take 2 frames a call" in errors
    assert "need --stream" in qjax("convert", "clip.tflite", "--frames", 2, "-o", "out.tflite")[2]
    status, _, errors = qjax("convert", "clip.tflite", "--stream", "--axis", 2, "--frames", 2)
    assert status == 0 and "a call takes (1, 1, 2, 3)" in errors
    frames, clips = frames_and_clips(m.input, 2, 2, 10, m.rng)
    assert_equal(tflm("clip_stream.tflite", frames), tflm("clip.tflite", clips))
    status, _, errors = qjax("convert", "clip.tflite", "--stream", "--axis", 2, "--frames", 2, *U55)
    assert status == 0 and "equal" in errors
    assert export.load("clip_stream_vela.tflite").memory.tensors


def test_convert_quantizes_on_clips_and_then_streams(qjax):
    x, y = Tensor("x", (1, 4, 4, 3), np.float32), Tensor("y", (1, 3, 4, 3), np.float32)
    pool = Node("AVERAGE_POOL_2D", [x], [y], {"window": (2, 1), "stride": (1, 1)})
    export.save(Graph([x], [y], [pool]), "pool.tflite")
    np.save("real.npy", REAL)
    command = ("convert", "pool.tflite", "--calibrate", "real.npy")
    assert qjax(*command)[0] == qjax(*command, "--stream")[0] == 0
    graph = export.load("pool_quantized.tflite")
    frames, clips = frames_and_clips(graph.inputs[0], 1, 1, 8, np.random.default_rng(0))
    assert_equal(tflm("pool_quantized_stream.tflite", frames), tflm(graph, clips))
