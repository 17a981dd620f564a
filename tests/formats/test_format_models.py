"""Whole models in each format, run in its makers' runtime and held to TFLM's or LiteRT's integers."""

import dataclasses
import json
import pickle
import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest

from qjax import QjaxError, export
from qjax.export.ethos_u import vela
from qjax.graph import Graph, Node, Tensor
from support import oracles
from support.formats import onnx_runtime, onnx_session, tosa_once, tosa_reference
from support.graphs import indices, random_inputs, single_operator
from support.models import ARCHITECTURES, calibrated

WITHOUT_QJAX = """
import os, pickle, sys
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
sys.modules["qjax"] = None
import jax
model = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
pickle.dump([jax.device_get(model.call(*arguments)) for arguments in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""

CONVOLUTIONAL = [
    *("arm_kws_dscnn_s_16x8", "arm_ssd_mobilenetv3_int8", "coral_deeplabv3_dm05_uint8"),
    *("coral_mobilenetv1_025_128_uint8", "coral_mobilenetv2_224_int8", "coral_movenet_lightning_int8"),
    *("mcunet_vww_int8", "mlperf_kws_dscnn_int8", "mlperf_resnet8_int8", "mlperf_vww_mobilenetv1_int8"),
    *("nxp_fastestdet_shufflenetv2_int8", "tflm_micro_speech_int8", "tflm_person_detect_int8"),
]
ONLY_IN_LITERT = (
    "coral_deeplabv3_dm05_uint8",
    "coral_mobilenetv1_025_128_uint8",
    "coral_movenet_lightning_int8",
)
TRACED = [
    *((name, "int8") for name in ARCHITECTURES),
    *(("unet", "uint8"), ("unet", "int16"), ("mobilenet_v3", "int16"), ("temporal", "int16")),
]


def saved(graph, path, **options):
    export.save(graph, path, **options)
    return path.read_bytes()


def stablehlo(path, *calls):
    command = [sys.executable, "-c", WITHOUT_QJAX, path]
    done = subprocess.run(
        command, input=pickle.dumps(calls), stdout=subprocess.PIPE, check=True, cwd=path.parent
    )
    return pickle.loads(done.stdout)


def on_the_npu(path, inputs, like):
    """Vela's file from TOSA has signed ports, and may have folded a reshape into them."""
    compiled = export.load(path)
    arrays = [x.view(t.dtype).reshape(-1, *t.shape[1:]) for x, t in zip(inputs, compiled.inputs, strict=True)]
    outputs = export.emulate(compiled)(*arrays)
    return jax.tree.map(
        lambda y, wanted: np.asarray(y).view(wanted.dtype).reshape(wanted.shape), outputs, like
    )


def zoo_case(zoo, name, rng, batch=1):
    """A graph, inputs, and the outputs of the runtime that can run it."""
    in_litert = name in ONLY_IN_LITERT
    graph = export.load(zoo(name), "litert" if in_litert else "tflm")
    inputs = random_inputs(rng, graph, batch)
    return graph, inputs, (oracles.litert if in_litert else oracles.tflm)(zoo(name), *inputs)


def test_onnx_is_exact_in_integers_for_any_batch(classifier, rng, tmp_path):
    model = saved(classifier, tmp_path / "model.onnx")
    for batch in (1, 5):
        inputs = random_inputs(rng, classifier, batch)
        oracles.assert_equal(onnx_runtime(model, *inputs), oracles.tflm(classifier, *inputs))
    proto = onnx.shape_inference.infer_shapes(onnx.load_from_string(model))
    types = {value.name: value.type.tensor_type.elem_type for value in proto.graph.value_info}
    types.update({tensor.name: tensor.data_type for tensor in proto.graph.initializer})
    assert {onnx.helper.tensor_dtype_to_np_dtype(code).kind for code in types.values()} == set("iub")
    # Products of uint8 and int8 would saturate on a CPU without VNNI.
    products = [node for node in proto.graph.node if node.op_type in ("ConvInteger", "MatMulInteger")]
    assert [types[name] for node in products for name in node.input] == [onnx.TensorProto.UINT8] * 8
    assert json.loads(proto.metadata_props[0].value)["probabilities"] == {
        "scale": 1 / 256,
        "zero_point": -128,
    }


def test_qdq_has_the_patterns_that_vendors_match(classifier, rng, tmp_path):
    model = saved(classifier, tmp_path / "model.onnx", qdq=True)
    nodes = onnx.load_from_string(model).graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    layers = [node for node in nodes if node.op_type in ("Conv", "Add", "ReduceMean", "Gemm")]
    assert len(layers) == 4
    assert {makers[name] for node in layers for name in node.input if name in makers} == {"DequantizeLinear"}
    inputs = random_inputs(rng, classifier, 16)
    difference = onnx_runtime(model, *inputs, optimised=False).astype(int) - oracles.tflm(classifier, *inputs)
    assert np.abs(difference).max() <= 2


def test_tosa_is_exact_in_the_reference_model_and_through_vela(classifier, rng, tmp_path):
    model, inputs = saved(classifier, tmp_path / "model.tosa"), random_inputs(rng, classifier)
    expected = oracles.tflm(classifier, *inputs)
    oracles.assert_equal(tosa_reference(model, classifier, *inputs), expected)
    (tmp_path / "npu.tflite").write_bytes(vela.compile_bytes(model, "ethos-u55-128").model)
    oracles.assert_equal(export.emulate(tmp_path / "npu.tflite")(*inputs), expected)


def test_tosa_leaves_out_float_ports_only_on_request(classifier, rng, tmp_path):
    (x,), (y,) = classifier.inputs, classifier.outputs
    real_x, real_y = Tensor("real_x", x.shape, np.float32), Tensor("real_y", y.shape, np.float32)
    nodes = [Node("QUANTIZE", [real_x], [x]), *classifier.nodes, Node("DEQUANTIZE", [y], [real_y])]
    graph, inputs = Graph([real_x], [real_y], nodes), random_inputs(rng, classifier)
    with pytest.raises(QjaxError, match=r"(?s)cannot express QUANTIZE, DEQUANTIZE:.*integer_io=True"):
        export.save(graph, tmp_path / "model.tosa")
    model = saved(graph, tmp_path / "model.tosa", integer_io=True)
    oracles.assert_equal(tosa_reference(model, classifier, *inputs), oracles.tflm(classifier, *inputs))


def test_ports_may_repeat_share_names_or_be_constant(classifier, rng, tmp_path):
    (x,), (y,) = classifier.inputs, classifier.outputs
    constant = Tensor.constant("qjax/1", [[1, 2, 3]], np.int8, scale=1.0)
    graph = classifier.replace(outputs=[y, x, y, constant]).with_tensors(
        {y: dataclasses.replace(y, name=x.name)}
    )
    (image,) = random_inputs(rng, graph, 2)
    result = oracles.tflm(classifier, image)
    expected = (result, image, result, constant.data.repeat(2, 0))
    oracles.assert_equal(onnx_runtime(saved(graph, tmp_path / "model.onnx"), image), expected)
    oracles.assert_equal(tosa_reference(saved(graph, tmp_path / "model.tosa"), graph, image), expected)


def test_stablehlo_runs_any_batch_without_qjax(classifier, rng, tmp_path):
    export.save(classifier, tmp_path / "model.stablehlo")
    calls = [random_inputs(rng, classifier, batch) for batch in (1, 5)]
    for inputs, outputs in zip(calls, stablehlo(tmp_path / "model.stablehlo", *calls), strict=True):
        oracles.assert_equal(outputs, oracles.tflm(classifier, *inputs))


def check_streaming(graph, frames, expected, folder):
    session = onnx_session(saved(graph, folder / "model.onnx"))
    first = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"])
    like = [*graph.outputs, *graph.memory.tensors.values()]
    state = [np.array(value, tensor.dtype) for value, tensor in zip(first.values(), like[1:], strict=True)]
    names, model = [port.name for port in session.get_inputs()], saved(graph, folder / "model.tosa")
    calls, wanted = [], []
    for frame, output in zip(frames[:, None], expected[:, None], strict=True):
        calls.append([dict(zip(graph.memory.tensors, state, strict=True)), frame])
        in_tosa = tosa_once(model, [frame, *(x[0] for x in state)], like)
        y, *state = session.run(None, dict(zip(names, [frame, *state], strict=True)))
        oracles.assert_equal((y, *(x[0] for x in state)), tuple(in_tosa))
        oracles.assert_equal(y, output)
        wanted.append((*state, y))
    export.save(graph, folder / "model.stablehlo", platforms="cpu")
    for (state, y), arrays in zip(stablehlo(folder / "model.stablehlo", *calls), wanted, strict=True):
        oracles.assert_equal((*(state[key] for key in graph.memory.tensors), y), arrays)


def test_state_is_an_input_and_an_output(streaming, rng, tmp_path):
    frames = random_inputs(rng, streaming)[0] // 4
    check_streaming(streaming, frames, oracles.tflm(streaming, frames), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["esphome_okay_nabu_v2_int8", "tflm_keyword_svdf_int8", "tflm_mnist_lstm_int8"]
)
def test_real_streaming_model(zoo, name, rng, tmp_path):
    graph, (frames,), expected = zoo_case(zoo, name, rng, 1 if "lstm" in name else 3)
    check_streaming(graph, frames, expected, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_real_model_in_onnx(zoo, name, rng, tmp_path):
    graph, inputs, expected = zoo_case(zoo, name, rng)
    oracles.assert_equal(onnx_runtime(saved(graph, tmp_path / "model.onnx"), *inputs), expected)
    onnx_session(saved(graph, tmp_path / "qdq.onnx", qdq=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVOLUTIONAL)
@pytest.mark.exhaustive
def test_real_model_in_stablehlo(zoo, name, rng, tmp_path):
    graph, inputs, expected = zoo_case(zoo, name, rng)
    export.save(graph, tmp_path / "model.stablehlo", platforms="cpu")
    oracles.assert_equal(*stablehlo(tmp_path / "model.stablehlo", inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVOLUTIONAL)
@pytest.mark.exhaustive
def test_real_model_in_tosa(zoo, name, rng, tmp_path):
    graph, inputs, expected = zoo_case(zoo, name, rng)
    if name == "coral_movenet_lightning_int8":
        with pytest.raises(QjaxError, match=r"cannot express .*SQRT.*DIV"):
            export.save(graph, tmp_path / "model.tosa", integer_io=True)
        return
    model = saved(graph, tmp_path / "model.tosa", integer_io=True)
    if name == "mcunet_vww_int8":
        x, y = graph.nodes[0].output, graph.nodes[-1].inputs[0]
        outputs = y.dequantize(tosa_reference(model, graph.replace(outputs=[y]), x.quantize(*inputs)))
    else:
        outputs = tosa_reference(model, graph, *inputs)
    oracles.assert_equal(outputs, expected)
    assert vela.compile_bytes(model, "ethos-u55-128").summary.cycles


@pytest.mark.slow
@pytest.mark.parametrize(("name", "activations"), TRACED)
def test_traced_architecture(name, activations, rng, tmp_path):
    case, net, params = calibrated(name, **({} if activations == "int8" else {"activations": activations}))
    graph = net.freeze(params)
    inputs = case.batch(rng, 3)
    inputs = [t.quantize(x) for t, x in zip(graph.inputs, inputs, strict=True)]
    expected = graph(*inputs)
    oracles.assert_equal(onnx_runtime(saved(graph, tmp_path / "model.onnx"), *inputs), expected)
    onnx_runtime(saved(graph, tmp_path / "qdq.onnx", qdq=True), *inputs)
    model = saved(graph, tmp_path / "model.tosa")
    oracles.assert_equal(tosa_reference(model, graph, *inputs), expected)
    (tmp_path / "npu.tflite").write_bytes(vela.compile_bytes(model, graph.target.accelerator).model)
    if "u55" in graph.target.accelerator:
        oracles.assert_equal(on_the_npu(tmp_path / "npu.tflite", inputs, expected), expected)
    export.save(graph, tmp_path / "model.stablehlo", platforms="cpu")
    oracles.assert_equal(*stablehlo(tmp_path / "model.stablehlo", inputs), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_vela_keeps_the_offset_of_a_slice_in_tosa(dtype, rng, tmp_path):
    x, part, y = (
        Tensor(name, (1, 3, 3, depth), dtype, 0.1, 5) for name, depth in (("x", 16), ("part", 8), ("y", 8))
    )
    alpha = Tensor.constant("alpha", rng.integers(0, 99, 8), dtype, scale=0.01)
    nodes = [
        Node("SLICE", [x, indices([0, 0, 0, 8]), indices(part.shape)], [part]),
        Node("PRELU", [part, alpha], [y]),
    ]
    graph = Graph([x], [y], nodes)
    model, inputs = saved(graph, tmp_path / "model.tosa"), random_inputs(rng, graph)
    expected = oracles.litert(graph, *inputs)
    oracles.assert_equal(tosa_reference(model, graph, *inputs), expected)
    (tmp_path / "npu.tflite").write_bytes(vela.compile_bytes(model, "ethos-u55-128").model)
    oracles.assert_equal(on_the_npu(tmp_path / "npu.tflite", inputs, expected), expected)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("MAX_POOL_2D", {"window": (1, 16000), "stride": (1, 1)}),
        ("MAX_POOL_2D", {"window": (1, 2), "stride": (1, 9000)}),
        ("CONV_2D", {"dilation": (1, 4096)}),
    ],
)
def test_tosa_refuses_what_is_beyond_its_level(op, attrs, tmp_path):
    x = Tensor("x", (1, 1, 16000, 1), np.int8, 0.1, 0)
    weights = [Tensor.constant("w", np.ones((1, 1, 3, 1)), np.int8, scale=0.1), None] * (op == "CONV_2D")
    graph = single_operator(op, [x, *weights], ("int8", 0.1, 0), padding="VALID", **attrs)
    with pytest.raises(QjaxError, match="level 8K allows 8,192"):
        export.save(graph, tmp_path / "model.tosa")


def test_the_qdq_form_has_the_oldest_opset_that_holds_it(classifier, rng, tmp_path):
    x = Tensor("x", (1, 4), np.int8, 0.1, 0)
    for graph, opset in ((classifier, 13), (single_operator("HARD_SWISH", [x], ("int8", 0.1, 0)), 14)):
        model, (xq,) = saved(graph, tmp_path / "model.onnx", qdq=True), random_inputs(rng, graph)
        assert onnx.load_from_string(model).opset_import[0].version == opset
        assert onnx_runtime(model, xq).shape == oracles.tflm(graph, xq).shape


def test_stablehlo_has_one_version_whatever_jax_writes_it(classifier, tmp_path):
    assert b"StableHLO_v1.9.0" in saved(classifier, tmp_path / "model.stablehlo")
