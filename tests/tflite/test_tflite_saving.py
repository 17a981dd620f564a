"""What qjax writes into a .tflite file."""

import dataclasses

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from small_models import INT8, bias, classifier, edited, packed, unpacked, weights

from qjax import QjaxError, export
from qjax.export import tflite
from qjax.export.tflite.options import OPERATOR_NAMES
from qjax.export.tflite.versions import VERSIONS, version
from qjax.graph import Graph, Node, Signature, Tensor
from qjax.graph.control import STRUCTURAL
from qjax.ops.registry import OPERATORS
from support.graphs import indices, random_inputs, single_operator
from support.oracles import assert_equal, litert, tflm


def test_every_builtin_operator_has_its_versions():
    builtin = (OPERATORS.keys() | STRUCTURAL) & set(OPERATOR_NAMES.values())
    assert builtin - VERSIONS.keys() == set()
    assert VERSIONS.keys() <= set(OPERATOR_NAMES.values())
    assert all("custom_options" in OPERATORS[name].attrs for name in OPERATORS.keys() - builtin)


def test_litert_knows_the_highest_version_of_every_operator():
    def is_known(op, number):
        model = unpacked(Graph([], [], [Node(op, (), (), version=number)]))
        try:
            Interpreter(model_content=packed(model))
        except ValueError as error:
            return "Didn't find op" not in str(error)
        return True

    highest = {op: max(features.values(), default=1) for op, features in VERSIONS.items()}
    # The int16 LSTM of version 5 is TFLM's alone.
    assert {op for op in highest if not is_known(op, highest[op])} <= {"UNIDIRECTIONAL_SEQUENCE_LSTM"}
    assert not is_known("CONV_2D", 99)


def typed(dtype, shape=(1, 4, 4, 4)):
    return Tensor("t", shape, dtype, None if dtype == "float32" else 0.5)


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "expected"),
    [
        ("CONV_2D", [typed("uint8")] * 2, {}, 1),
        ("CONV_2D", [typed("int8")] * 2, {}, 3),
        ("CONV_2D", [typed("int16"), typed("int8"), typed("int64")], {}, 4),
        ("CONV_2D", [typed("int16"), typed("int8"), typed("int32")], {}, 8),
        ("CONV_2D", [typed("int8"), typed("int8", (4, 1, 1, 2))], {}, 6),
        ("DEPTHWISE_CONV_2D", [typed("float32")] * 2, {"dilation": (2, 1)}, 2),
        ("FULLY_CONNECTED", [typed("int8")] * 3, {"keep_num_dims": True}, 5),
        ("FULLY_CONNECTED", [typed("int8")] * 2, {}, 6),
        ("ADD", [typed("int16")] * 2, {"pot_scale_int16": False}, 3),
        ("SPLIT", [indices(0), typed("int16")], {}, 4),
        ("BROADCAST_TO", [typed("float32")], {}, 2),
        ("RESIZE_BILINEAR", [typed("int8")], {"half_pixel_centers": True}, 3),
        ("TRANSPOSE", [typed("int8", (1,) * 5)], {}, 4),
        ("TRANSPOSE_CONV", [indices(0), *[typed("int8")] * 3], {"activation": "RELU"}, 4),
    ],
)
def test_versions(op, operands, attrs, expected):
    assert version(Node(op, operands, [operands[OPERATORS[op].data]], attrs)) == expected


def test_buffers_are_aligned_and_names_unique():
    data = tflite.publish(classifier())
    model, start = schema.Model.GetRootAs(data), np.frombuffer(data, np.uint8).ctypes.data
    buffers = [model.Buffers(i).DataAsNumpy() for i in range(1, model.BuffersLength())]
    assert {(buffer.ctypes.data - start) % 16 for buffer in buffers} == {0}
    names = [tensor.name for tensor in tflite.read(data).tensors]
    assert len(set(names)) == len(names)
    assert {"x", "y", "weights", "weights_1"} <= set(names)


def test_signatures_metadata_and_attached_files_survive(rng):
    graph = classifier().replace(
        signatures=(Signature("classify", {"image": 0}, {"logits": 0}),),
        metadata={"TFLITE_METADATA": b"abc"},
        attachments={"labels.txt": b"cat\ndog\n"},
        description="a test",
    )
    data = tflite.publish(tflite.read(tflite.publish(graph)))
    loaded = tflite.read(data)
    for field in ("signatures", "metadata", "attachments", "description"):
        assert getattr(loaded, field) == getattr(graph, field)
    (x,) = random_inputs(rng, graph, 1)
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    assert_equal(interpreter.get_signature_runner("classify")(image=x)["logits"], litert(graph, x))


@pytest.mark.parametrize(("arithmetic", "oracle"), [("tflm", tflm), ("litert", litert)])
def test_packed_int4_weights(rng, arithmetic, oracle):
    graph = classifier(largest=7, file_type="INT4")
    data, (x,) = tflite.publish(graph), random_inputs(rng, graph)
    model = schema.ModelT.InitFromPackedBuf(data)
    stored = model.subgraphs[0].tensors[1]
    assert (stored.type, len(model.buffers[stored.buffer].data)) == (schema.TensorType.INT4, 41)
    assert_equal(tflite.read(data, arithmetic)(x), oracle(data, x))


def test_weights_that_do_not_fit_int4_are_not_written():
    with pytest.raises(QjaxError, match="do not fit INT4"):
        tflite.write(classifier(largest=8, file_type="INT4"))


def with_every_way_to_spell_the_batch():
    graph = classifier()
    x, (a, b, c, d) = (
        graph.inputs[0],
        (Tensor("t", s, *INT8) for s in ((1, 2, 3, 3), (1, 1, 3, 3), (1, 3, 3), (3, 3))),
    )
    nodes = [
        Node("SLICE", (x, indices([0, 1, 0, 0]), indices(a.shape)), (a,)),
        Node("STRIDED_SLICE", (a, indices([0] * 4), indices(b.shape), indices([1] * 4)), (b,)),
        Node("SQUEEZE", (b,), (c,), {"squeeze_dims": (0,)}),
        Node("RESHAPE", (c, indices(d.shape)), (d,)),
    ]
    rows, kernel = Tensor("rows", (3, 40), *INT8), weights((40, 3))
    nodes.append(Node("FULLY_CONNECTED", (d, kernel, bias(kernel)), (rows,)))
    return Graph([x], [*graph.outputs, rows], [*graph.nodes, *nodes])


def test_litert_resizes_a_saved_file_to_another_batch(rng):
    graph = with_every_way_to_spell_the_batch()
    data, (x,) = tflite.publish(graph), random_inputs(rng, graph, 5)
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.resize_tensor_input(0, x.shape, strict=True)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    outputs = tuple(interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details())
    assert_equal(graph.replace(arithmetic="litert")(x), outputs)
    assert_equal(graph(x), tflm(data, x))


def test_an_open_batch_costs_nothing_on_the_npu(rng, tmp_path):
    graph = with_every_way_to_spell_the_batch()
    export.save(graph, tmp_path / "model.tflite")
    export.compile(export.load(tmp_path / "model.tflite"), tmp_path / "compiled.tflite", "ethos-u55-128")
    assert [node.op for node in export.load(tmp_path / "compiled.tflite").nodes] == ["ethos-u"]
    (x,) = random_inputs(rng, graph)
    assert_equal(export.emulate(tmp_path / "compiled.tflite", "ethos-u55-128")(x), tflm(graph, x))


@pytest.mark.parametrize(
    ("op", "constants", "attrs"),
    [
        ("TRANSPOSE", [[1, 0]], {}),
        ("MEAN", [[0]], {}),
        ("PAD", [[[1, 0], [0, 0]]], {}),
        ("PACK", [], {"axis": 0}),
    ],
)
def test_the_batch_stays_fixed_where_samples_would_mix(op, constants, attrs):
    graph = single_operator(op, [Tensor("x", (1, 4), *INT8), *map(indices, constants)], INT8, **attrs)
    assert tflite.read(tflite.publish(graph)).inputs[0].shape_signature == (1, 4)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("LOCAL_RESPONSE_NORMALIZATION", {"radius": 2, "beta": 0.5}),
        ("Mine", {"custom_options": b"\1\2"}),
        ("SignalWindow", {"custom_options": b""}),
        ("BUILTIN_999", {}),
    ],
)
def test_an_operator_that_qjax_lacks_loads_and_saves_but_does_not_run(tmp_path, op, attrs):
    x, y = Tensor("x", (1, 2, 2, 2), np.float32), Tensor("y", (1, 2, 2, 2), np.float32)
    export.save(Graph([x], [y], [Node(op, (x,), (y,), attrs, version=2)]), tmp_path / "first.tflite")
    export.save(export.load(tmp_path / "first.tflite"), tmp_path / "second.tflite")
    graph = export.load(tmp_path / "second.tflite")
    assert (graph.nodes[0].op, graph.nodes[0].version) == (op, 2)
    assert attrs.items() <= graph.nodes[0].attrs.items()
    with pytest.raises(QjaxError, match=f"qjax has no operator {op}"):
        graph(np.zeros(x.shape, np.float32))


def test_a_missing_options_table_means_zeros_before_and_after_saving():
    x = Tensor("x", (1, 2), "int16", 0.25)
    graph = single_operator("ADD", [x, x], ("int16", 0.5), pot_scale_int16=True)
    loaded = tflite.read(edited("subgraphs.0.operators.0.builtinOptionsType", 0, graph))
    assert tflite.read(tflite.write(loaded)).nodes[0].attrs["pot_scale_int16"] is False


def test_an_int32_bias_with_int16_inputs_is_declared():
    kernel = weights((3, 8))
    graph = single_operator(
        "FULLY_CONNECTED", [Tensor("x", (1, 8), "int16", 0.1), kernel, bias(kernel)], ("int16", 0.1)
    )
    assert (
        unpacked(graph).subgraphs[0].operators[0].builtinOptions.quantizedBiasType == schema.TensorType.INT32
    )


def test_a_malformed_graph_can_be_written_but_not_saved(tmp_path):
    graph = classifier()
    graph = graph.replace(nodes=[dataclasses.replace(graph.nodes[0], inputs=graph.inputs), *graph.nodes[1:]])
    assert len(tflite.read(tflite.write(graph)).nodes[0].inputs) == 1
    with pytest.raises(QjaxError, match="mixed  CONV_2D: it has 1 operand"):
        export.save(graph, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())
