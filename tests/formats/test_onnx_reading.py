"""`export.load` of ONNX files: whole models, names, batches, and what is refused."""

import importlib.util

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import qjax
from qjax import QjaxError, export, training
from qjax.export.onnx.operators import DEFINITIONS
from qjax.export.onnx.operators.definition import Definition
from support.onnx_models import Model, assert_reads, run
from support.promise import assert_exact, decibels


def refusal(path, **options):
    with pytest.raises(QjaxError) as error:
        export.load(path, **options)
    return str(error.value)


def classifier(folder, shape=("batch", 3, 8, 8), **options):
    m = Model(13)
    x = m.Conv(
        m.input("image", shape), m.weights(4, 3, 3, 3, name="stem.weight"), pads=[1] * 4, name="/stem/Conv"
    )
    x = m.Relu(m.BatchNormalization(x, *(m.Exp(m.weights(4)) for _ in range(4))), name="/stem/Relu")
    x = m.MaxPool(m.Add(x, m.Conv(x, m.weights(4, 4, 1, 1))), kernel_shape=[2, 2], strides=[2, 2])
    x = m.Reshape(m.GlobalAveragePool(x), m.Concat(m.Unsqueeze(m.Gather(m.Shape(x), 0), [0]), [-1], axis=0))
    return m.save(folder, m.Gemm(x, m.weights(5, 4, name="fc.weight"), transB=1, name="/fc/Gemm"), **options)


def dense(folder, **options):
    m = Model()
    return m.save(folder, m.MatMul(m.input("x", (1, 32)), m.weights(32, 32, name="w")), **options)


def test_a_convolutional_model_has_its_names_and_one_transpose(tmp_path):
    graph = assert_reads(classifier(tmp_path), (3, 3, 8, 8))
    assert [(t.name, t.shape) for t in (*graph.inputs, *graph.outputs)] == [
        ("image", (1, 3, 8, 8)),
        ("/fc/Gemm_output_0", (1, 5)),
    ]
    operators = "TRANSPOSE CONV_2D CONV_2D ADD MAX_POOL_2D MEAN RESHAPE FULLY_CONNECTED"
    assert [node.op for node in graph.nodes] == operators.split()
    stem = graph.nodes[1]
    assert (stem.name, stem.inputs[1].name, stem.output.name) == (
        "/stem/Conv",
        "stem.weight",
        "/stem/Relu_output_0",
    )


@pytest.mark.slow
def test_it_quantizes_for_the_npu(tmp_path):
    path, x = classifier(tmp_path), np.random.default_rng(1).normal(size=(32, 3, 8, 8)).astype(np.float32)
    net = qjax.trace(export.load(path), activations={"fc.*": "int16"})
    params = training.calibrate(net, x)
    graph = assert_exact(net, params, x[:2], emulate=False)
    assert qjax.check(graph).ok and graph.outputs[0].dtype == np.int16
    assert decibels(net.apply(params, x), run(path, x)) > 30


def test_open_sizes_need_input_shapes(tmp_path):
    path = classifier(tmp_path, ("batch", 3, "height", "width"))
    assert "input_shapes={'image': (1, 3, ?, ?)}" in refusal(path)
    assert_reads(path, (1, 3, 4, 6), input_shapes=(1, 3, 4, 6))
    assert "/stem/Conv  Conv cannot take operands of shapes (1, 2, 4, 6)" in refusal(
        path, input_shapes=(1, 2, 4, 6)
    )


@pytest.mark.slow
def test_a_fixed_size_can_be_changed(tmp_path):
    graph = export.load(classifier(tmp_path, (2, 3, 8, 8)), input_shapes={"image": (1, 3, 4, 6)})
    x = np.random.default_rng(1).normal(size=(3, 3, 4, 6)).astype(np.float32)
    np.testing.assert_allclose(graph(x), run(classifier(tmp_path, (3, 3, 4, 6)), x)[0], atol=1e-4)


def test_a_batch_that_reshapes_spell_out_becomes_one_sample(tmp_path):
    """As PyTorch exports attention: steps first, and the batch merged with the heads and with the steps."""
    m = Model()
    tokens, mask = m.input("tokens", (3, 4), np.int64), m.input("mask", (3, 4), np.int64)
    x = m.Add(
        m.Gather(m.weights(9, 6), tokens),
        np.tile(np.linspace(0, 1, 24, dtype=np.float32).reshape(4, 6), (3, 1, 1)),
    )
    heads = m.Transpose(m.Reshape(m.Transpose(x, perm=[1, 0, 2]), [4, 6, 3]), perm=[1, 0, 2])
    scores = m.Reshape(m.MatMul(heads, m.Transpose(heads, perm=[0, 2, 1])), [3, 2, 4, 4])
    hidden = m.Mul(m.Sub(1.0, m.Cast(m.Unsqueeze(mask, [1, 2]), to=TensorProto.FLOAT)), -3.4e38)
    mixed = m.MatMul(m.Reshape(m.Softmax(m.Add(scores, hidden)), [6, 4, 4]), heads)
    y = m.Gemm(m.Reshape(m.Transpose(mixed, perm=[1, 0, 2]), [12, 6]), m.weights(6, 2))
    path = m.save(tmp_path, m.Transpose(m.Reshape(y, [4, 3, 2]), perm=[1, 0, 2]))
    graph = assert_reads(path, np.arange(12).reshape(3, 4) % 9, np.tri(3, 4, 1, np.int64))
    assert [t.shape for t in (*graph.inputs, *graph.outputs)] == [(1, 4), (1, 4), (1, 4, 2)]


def test_a_mask_that_is_filled_where_it_is_not_zero(tmp_path):
    m = Model()
    mask = m.Cast(m.Unsqueeze(m.input("mask", (1, 4), np.int64), [1]), to=TensorProto.FLOAT)
    inverted = m.Sub(1.0, m.Expand(mask, [1, 3, 4]))
    hidden = m.Where(m.Cast(inverted, to=TensorProto.BOOL), -3.4e38, inverted)
    path = m.save(tmp_path, m.Softmax(m.Add(m.input("scores", (1, 3, 4)), hidden)))
    graph = assert_reads(path, np.array([[1, 1, 0, 1]]), (1, 3, 4))
    assert [node.op for node in graph.nodes[-2:]] == ["SELECT_V2", "SOFTMAX"]


def test_a_first_axis_that_is_no_batch(tmp_path):
    m = Model()
    path = m.save(
        tmp_path, m.RNN(m.input("x", ("steps", 1, 3)), m.weights(1, 2, 3), m.weights(1, 2, 2), hidden_size=2)
    )
    assert "first axis of 'x' is no batch" in refusal(path)
    assert assert_reads(path, (3, 1, 3), input_shapes=(3, 1, 3)).inputs[0].shape == (3, 1, 3)


def test_samples_with_constants_of_their_own_stay_together(tmp_path):
    m = Model()
    assert assert_reads(m.save(tmp_path, m.Add(m.input("x", (2, 3)), m.weights(2, 3))), (2, 3)).inputs[
        0
    ].shape == (2, 3)


def test_functions_and_branches_on_shapes_are_inlined(tmp_path):
    m = Model()
    x = m.input("x", (1, 4))

    def branch(op, **domain):
        node = helper.make_node(op, [x], [op], **domain)
        return helper.make_graph([node], op, [], [helper.make_tensor_value_info(op, TensorProto.FLOAT, None)])

    model = m.proto(
        m.If(m.Equal(m.Size(x), 4), then_branch=branch("Own", domain="own"), else_branch=branch("Neg"))
    )
    body = [helper.make_node("Tanh", ["a"], ["b"])]
    model.functions.append(helper.make_function("own", "Own", ["a"], ["b"], body, list(model.opset_import)))
    model.opset_import.append(helper.make_opsetid("own", 1))
    onnx.save(model, tmp_path / "model.onnx")
    assert [node.op for node in assert_reads(tmp_path / "model.onnx", (1, 4)).nodes] == ["TANH"]


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    m = Model()
    x = m.input("x", (1, 4))
    m.Tan(x)  # It reaches no output.
    best, _ = m.TopK(x, [2], results=2, name="best")
    padded = m.Concat(m.Floor(best, name="floor\x1b[2J"), m.ConstantOfShape(m.Shape(best)), axis=1)
    outputs = [m.Fancy(padded, domain="vendor", name="own"), m.Cast(x, to=TensorProto.INT64, name="cast")]
    assert refusal(m.save(tmp_path, outputs)).splitlines()[1:-1] == [
        "  Cast from real numbers to integers: cast",
        r"  Floor: floor\x1b[2J",
        "  TopK: best",
        "  vendor.Fancy: own",
    ]


def test_a_quantized_model_is_refused_and_quantized_weights_are_read(tmp_path):
    m = Model()
    x, scale = m.input("x", (1, 4)), (0.1, np.int8(0))
    assert "quantized already" in refusal(
        m.save(tmp_path, m.DequantizeLinear(m.QuantizeLinear(x, *scale), *scale))
    )
    m = Model()
    y = m.Mul(m.input("x", (1, 4)), m.DequantizeLinear(np.arange(4, dtype=np.int8), *scale))
    assert_reads(m.save(tmp_path, y), (1, 4))


def test_a_wrong_reading_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(DEFINITIONS, "MatMul", Definition(lambda a, b: a @ b.T, frozenset(), ("a", "b")))
    assert "qjax and ONNX Runtime differ" in refusal(dense(tmp_path))


def with_external_data(folder, **entries):
    """A model in `folder/inner`, with a copy of its weights in `folder` too."""
    (folder / "inner").mkdir()
    path = dense(folder / "inner", save_as_external_data=True, location="weights")
    (folder / "weights").write_bytes((folder / "inner" / "weights").read_bytes())
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data(tmp_path):
    assert_reads(with_external_data(tmp_path), (1, 32))


@pytest.mark.parametrize("location", ["../weights", "{}/weights", "{}/inner/weights", "link", "up/weights"])
def test_external_data_outside_the_folder(tmp_path, location):
    path = with_external_data(tmp_path, location=location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "weights")
    (path.parent / "up").symlink_to(tmp_path)
    assert "outside the model's folder" in refusal(path)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent"}, "missing"),
        ({"offset": "4"}, "cut short"),
        ({"length": "many"}, "no number"),
        ({"length": "8"}, "does not fit its shape"),
    ],
)
def test_damaged_external_data(tmp_path, entries, cause):
    assert cause in refusal(with_external_data(tmp_path, **entries))


def test_a_file_that_is_cut_short(tmp_path):
    path = dense(tmp_path)
    whole = path.read_bytes()
    for size in (40, len(whole) // 2, len(whole) - 6):
        path.write_bytes(whole[:size])
        assert "cut short" in refusal(path)


@pytest.mark.parametrize(
    "huge",
    [
        lambda m, x: m.Add(x, m.ConstantOfShape([2**20, 2**20, 1, 1])),
        lambda m, x: m.Gather(x, m.Range(0, 2**40, 1)),
        lambda m, x: m.Expand(x, [2**30, 1, 1]),
        lambda m, x: m.Pad(x, [0, 0, 2**40, 0, 0, 0]),
        lambda m, x: m.Resize(x, None, None, [1, 1, 2**24], mode="linear"),
        lambda m, x: m.RNN(
            m.Reshape(m.Tile(x, [1, 1, 2**12]), [-1, 1, 1]), m.weights(1, 2, 1), m.weights(1, 2, 2)
        ),
    ],
)
def test_the_limits_on_size_hold(tmp_path, huge):
    m = Model()
    assert "above qjax's limit" in refusal(m.save(tmp_path, huge(m, m.input("x", (1, 1, 64)))))


def test_functions_that_multiply_are_refused_before_they_are_inlined(tmp_path):
    m = Model()
    model = m.proto(m.F40(m.input("x", (1, 4)), domain="own"))
    for level in range(1, 41):
        body = [helper.make_node(f"F{level - 1}", [a], [b], domain="own") for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("own", f"F{level}", ["a"], ["c"], body, []))
    onnx.save(model, tmp_path / "model.onnx")
    assert "the count of operators" in refusal(tmp_path / "model.onnx")


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    path, find = dense(tmp_path), importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "onnxruntime" else find(name)
    )
    assert "pip install onnx onnxruntime" in refusal(path)
