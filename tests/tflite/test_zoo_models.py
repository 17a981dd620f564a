"""Third-party models give what the outside runtimes give, before and after they are saved."""

import jax
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from qjax import QjaxError, export
from qjax.export import tflite
from support.graphs import random_inputs
from support.oracles import assert_equal, litert, tflm
from support.zoo import zoo_names

COMPILED = "tflm_person_detect_vela"
NOT_IN_TFLM = {
    "coral_deeplabv3_dm05_uint8",
    "coral_mobilenetv1_025_128_uint8",
    "coral_mobilenetv2_224_int8",
    "coral_movenet_lightning_int8",
    "op_coral_split_concat_uint8",
}
NOT_IN_LITERT = {"tflm_keyword_svdf_int8", "op_tflm_seanet_quantize0"}
QUICK = ("op_", "tflm_hello", "tflm_micro", "mlperf_ad", "mlperf_kws", "mlperf_resnet8", "arm_kws")
STREAMING = ["esphome_okay_nabu_v2_int8", "tflm_keyword_svdf_int8", "tflm_mnist_lstm_int8"]


def cases(keep):
    names = zoo_names()
    if not isinstance(names[0], str):
        return names
    return [pytest.param(n, marks=() if n.startswith(QUICK) else pytest.mark.slow) for n in names if keep(n)]


def inputs_for(rng, graph, batch):
    inputs = random_inputs(rng, graph, batch)
    for node in graph.nodes:
        if node.op == "TRANSPOSE_CONV" and node.inputs[0] in graph.inputs:
            inputs[graph.inputs.index(node.inputs[0])] = np.array(node.output.shape, np.int32)
    return inputs


def check(rng, path, arithmetic, oracle, reference=None):
    graph = export.load(path, arithmetic)
    inputs = inputs_for(rng, graph, 2)
    actual, expected = jax.jit(graph)(*inputs), oracle(reference or path, *inputs)
    if path.stem.endswith("float"):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    else:
        assert_equal(actual, expected)


@pytest.mark.parametrize("name", cases(lambda name: name not in (COMPILED, *STREAMING, *NOT_IN_TFLM)))
def test_equals_tflm(rng, zoo, name):
    check(rng, zoo(name), "tflm", tflm)


@pytest.mark.parametrize("name", cases(lambda name: name not in (COMPILED, *STREAMING, *NOT_IN_LITERT)))
def test_equals_litert(rng, zoo, name):
    # LiteRT refuses this file's biases for their channel axis, which saving corrects.
    reference = export.load(zoo(name)) if name == "tflm_person_detect_int8" else None
    check(rng, zoo(name), "litert", litert, reference)


@pytest.mark.parametrize("name", cases(lambda name: name in NOT_IN_TFLM))
def test_the_default_arithmetic_equals_litert_where_tflm_cannot_run(rng, zoo, name):
    check(rng, zoo(name), "tflm", litert)


@pytest.mark.parametrize(
    ("name", "arithmetic"),
    [(name, "tflm") for name in STREAMING]
    + [(name, "litert") for name in STREAMING if name not in NOT_IN_LITERT],
)
def test_streams_for_a_hundred_frames(rng, zoo, name, arithmetic):
    graph, oracle = export.load(zoo(name), arithmetic), {"tflm": tflm, "litert": litert}[arithmetic]
    # The last operators squash the signal, so an earlier result is compared too.
    inner = next(n.output for n in graph.nodes if n.op in ("SVDF", "FULLY_CONNECTED"))
    graph = graph.replace(outputs=(*graph.outputs, inner))
    streams = [random_inputs(rng, graph, 100)[0] for _ in range(2)]
    _, outputs = jax.lax.scan(graph.step, graph.init_state(2), np.stack(streams, axis=1))
    for row, frames in enumerate(streams):
        assert_equal(outputs[0][:, row], oracle(zoo(name), frames))
        assert_equal(tuple(y[:, row] for y in outputs), oracle(graph, frames))
    # The SVDF model's weights are scrambled, and saturate its first layer whatever comes in.
    assert len(np.unique(outputs[1][:, 0], axis=0)) > 3 or "svdf" in name


def described(data):
    """What a file says about itself, by name and not by index."""
    model = schema.ModelT.InitFromPackedBuf(data)

    def tensors(subgraph, indices):
        chosen = [subgraph.tensors[i] for i in ([] if indices is None else indices) if i >= 0]
        return [
            (
                t.type,
                t.isVariable,
                *(np.ravel([] if s is None else s).tolist() for s in (t.shape, t.shapeSignature)),
            )
            for t in chosen
        ]

    main = model.subgraphs[0]
    return {
        "names": [main.tensors[i].name or None for i in (*main.inputs, *main.outputs)],
        "operators": [
            [tensors(g, side) for op in g.operators for side in (op.inputs, op.outputs, op.intermediates)]
            for g in model.subgraphs
        ],
        "signatures": [
            (s.signatureKey, [(e.name, main.tensors[e.tensorIndex].name) for e in (*s.inputs, *s.outputs)])
            for s in model.signatureDefs or ()
        ],
        "metadata": {
            entry.name: bytes(model.buffers[entry.buffer].data)
            for entry in model.metadata or ()
            if entry.name != b"OfflineMemoryAllocation"
        },
    }


@pytest.mark.parametrize("name", cases(lambda name: True))
def test_saving_keeps_the_model(rng, zoo, name, tmp_path):
    graph = export.load(zoo(name))
    export.save(graph, tmp_path / "saved.tflite")
    saved = (tmp_path / "saved.tflite").read_bytes()
    before, after = described(zoo(name).read_bytes()), described(saved)
    before["signatures"] = before["signatures"] or after["signatures"]
    before["names"] = [old or new for old, new in zip(before["names"], after["names"], strict=True)]
    assert after == before
    assert tflite.read(saved).attachments == graph.attachments
    if name != COMPILED:
        oracle, inputs = litert if name in NOT_IN_TFLM else tflm, inputs_for(rng, graph, 1)
        assert_equal(oracle(saved, *inputs), oracle(zoo(name), *inputs))


def test_the_compiled_file_keeps_its_memory_plan_and_is_not_run(zoo):
    graph = export.load(zoo(COMPILED))
    saved = tflite.read(tflite.publish(graph))
    assert [t.offset for t in saved.tensors] == [t.offset for t in graph.tensors]
    assert graph.inputs[0].offset is not None
    assert_equal(saved.nodes[0].inputs[0].data, graph.nodes[0].inputs[0].data)
    with pytest.raises(QjaxError, match=r"ethos-u.*export\.emulate"):
        graph(np.zeros((1, 96, 96, 1), np.int8))


def test_weights_are_not_copied_for_each_sample(zoo):
    graph = export.load(zoo("mlperf_ad_autoencoder_int8"))
    weights = sum(tensor.data.nbytes for tensor in graph.tensors if tensor.data is not None)
    usage = jax.jit(graph).lower(np.zeros((64, 640), np.int8)).compile().memory_analysis()
    assert usage.temp_size_in_bytes < 8 * weights
