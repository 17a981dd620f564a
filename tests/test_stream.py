"""`qjax.stream`: TFLM on the streaming file gives, call by call, what TFLM gives on the latest clip."""

import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from qjax import QjaxError, QjaxWarning, export, training
from qjax.graph import Graph, Tensor
from support.clip_models import ClipModel, arbitrary_clip_model, frames_and_clips, random_clip_model
from support.oracles import assert_equal, tflm

KEEP_STATE = {"CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"}
U55, U85 = "ethos-u55-128", "ethos-u85-256"


def assert_streams(graph, frames=1, axis=1):
    """From the first call until the silence has left the clip. Gives the stream, its inputs and its outputs."""
    streaming, x = qjax.stream(graph, frames, axis), graph.inputs[0]
    new, clips = frames_and_clips(x, frames, axis, x.shape[axis] // frames + 8, np.random.default_rng(0))
    expected = tflm(graph, clips)
    assert_equal(tflm(streaming, new), expected)
    assert [(t.name, t.shape) for t in streaming.outputs] == [(t.name, t.shape) for t in graph.outputs]
    return streaming, new, expected


def misses(graph, target):
    return {violation.op for violation in qjax.check(graph, target).violations} - KEEP_STATE


def products(graph):
    layers = [node for node in graph.nodes if node.operator.weights]
    return sum(n.output.size * n.inputs[1].size // n.inputs[1].shape[n.operator.weights[1]] for n in layers)


def model(length=30, bands=1, depth=4, **options):
    return ClipModel(np.random.default_rng(0), (1, length, bands, depth), **options)


def four_layers(m, padding, dilations=(1, 1, 1, 1), filters=4, **options):
    x = m.input
    for dilation in dilations:
        x = m.conv(x, 3, filters, dilation=dilation, padding=padding, **options)
    return x


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 60))]
)
@pytest.mark.filterwarnings("error::qjax.QjaxWarning")
def test_a_random_model(seed):
    graph, axis, frames = random_clip_model(seed)
    streaming, _, expected = assert_streams(graph, frames, axis)
    assert all(len(np.unique(y, axis=0)) > 1 for y in jax.tree.leaves(expected))
    assert misses(streaming, U55) <= misses(graph, U55)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*needs the whole clip")
def test_any_model_is_equal_or_refused():
    refusals = []
    for seed in range(100):
        graph, axis, frames = arbitrary_clip_model(seed)
        try:
            assert_streams(graph, frames, axis)
        except QjaxError as error:
            refusals.append(str(error))
    assert len(refusals) < 40
    assert [text for text in refusals if not re.search("SAME|with the strides|is its channels", text)] == []


@pytest.mark.parametrize(("padding", "head"), [("VALID", "mean"), ("CAUSAL", "last")])
def test_a_step_computes_one_row_of_each_layer_where_it_needs_no_padding(padding, head):
    m = model()
    x = four_layers(m, padding, (1, 2, 4, 4))
    streaming, *_ = assert_streams(m.graph(m.last(x) if head == "last" else m.reduce("MEAN", x, 1)))
    assert products(streaming) == 4 * (4 * 3 * 4)


def test_the_last_row_of_a_causal_model_may_reach_the_padding():
    m = model()
    graph = m.graph(m.last(four_layers(m, "CAUSAL", (1, 2, 4, 8))))
    streaming, *_ = assert_streams(graph)
    assert products(streaming) < products(graph) / 8


def test_a_maximum_over_an_image_keeps_one_value_of_each_row_and_channel():
    m = model(bands=5)
    streaming, *_ = assert_streams(m.graph(m.reduce("REDUCE_MAX", m.conv(m.input, 1, 3), 1, 2)))
    assert [tensor.shape for tensor in streaming.memory.tensors.values()] == [(1, 30, 1, 3)]


def test_a_stream_runs_under_jit_on_the_npu_and_from_a_c_file(tmp_path):
    m = model(bands=3)
    x = m.conv(m.conv(m.input, 3, 8, stride=2, padding="CAUSAL", across=3), 2, dilation=3, padding="CAUSAL")
    streaming, new, expected = assert_streams(
        m.graph(m.dense(m.flat(x), 4)).replace(target=qjax.target(U55)), 2
    )

    def run(runner, frames):
        return jax.lax.scan(runner.step, runner.init_state(2), np.stack([frames, frames[::-1]], 1))[1]

    outputs = run(streaming, new)
    assert_equal(outputs[:, 0], expected)
    assert_equal(outputs[:, 1], tflm(streaming, new[::-1]))
    export.save(streaming, tmp_path / "model.cc")
    assert_equal(tflm(export.load(tmp_path / "model.cc"), new), expected)

    assert misses(streaming, U55) == misses(streaming, U85) == set()
    verdict = export.compile(streaming, tmp_path / "npu.tflite", U55).verdict
    # The rows at the clip's old edge vary only if the verifier starts from full histories.
    assert verdict.status == "equal" and "vary" not in str(verdict)
    npu = export.emulate(tmp_path / "npu.tflite")
    state = npu.init_state()
    for frame, wanted in zip(new, expected, strict=True):
        state, y = npu.step(state, frame[None])
        assert_equal(y[0], wanted)


@pytest.mark.slow
def test_an_ethos_u85_starts_from_the_initial_state(tmp_path):
    """Two histories of one size, which Vela lays out in another order where it initializes them."""
    graph, axis, frames = random_clip_model(203)
    streaming, new, expected = assert_streams(graph, frames, axis)
    compiled = export.compile(streaming, tmp_path / "npu.tflite", U85)
    assert compiled.verdict.status == "equal" and "the CPU keeps the state" in str(compiled)
    npu = export.emulate(tmp_path / "npu.tflite")
    assert_equal(npu.step(npu.init_state(), new[:1])[1], expected[:1])


@pytest.mark.slow
def test_a_step_over_time_and_frequency_takes_half_of_the_cycles():
    m = model(bands=40, depth=1)
    graph = m.graph(m.dense(m.flat(m.last(four_layers(m, "VALID", filters=32, across=3))), 4))
    for target in (U55, U85):
        clip, step = (export.estimate(g, target, verify=False).cycles for g in (graph, qjax.stream(graph)))
        assert step <= clip / 2


@pytest.mark.slow
def test_the_cycles_of_a_step_leave_out_setting_the_initial_state():
    m = model(bands=1, depth=32)
    graph = m.graph(m.dense(m.flat(m.last(four_layers(m, "VALID", filters=32))), 4))
    cost = export.estimate(qjax.stream(graph), U85, verify=False)
    assert cost.cycles == pytest.approx(sum(layer.cycles for layer in cost.layers), rel=0.02)


def traced(function, shape, **options):
    x = np.random.default_rng(0).normal(size=(16, *shape)).astype(np.float32)
    net = qjax.trace(function, x[:1], **options)
    return net.freeze(training.calibrate(net, [x], repair=False))


def flax_model():
    """An Ethos-U55 takes the stride of 4 as a reshape, after more padding."""
    rngs = nnx.Rngs(0)
    layers = nnx.Sequential(
        nnx.Conv(4, 8, (3,), padding="CAUSAL", kernel_dilation=2, rngs=rngs),
        nnx.LayerNorm(8, rngs=rngs),
        nnx.Conv(8, 8, (5,), strides=4, padding="CAUSAL", rngs=rngs),
        lambda x: nnx.max_pool(x, (2,)),
        lambda x: (x.mean(1), x.max(1), x[:, -1]),
    )
    return layers, (61, 4), 4, 1


def equinox_model():
    """Channels come first, and padding on both sides is cut off again, as in PyTorch's temporal convolutions."""
    import equinox as eqx

    first, second = jax.random.split(jax.random.key(0))
    layers = [
        eqx.nn.Conv1d(4, 8, 3, dilation=2, padding=4, key=first),
        eqx.nn.Lambda(lambda x: jax.nn.tanh(x[:4, :-4]) * jax.nn.sigmoid(x[4:, :-4])),
        eqx.nn.MaxPool1d(2, 2),
        eqx.nn.Conv1d(4, 8, 3, key=second),
        eqx.nn.Lambda(lambda x: x.mean(1)),
    ]
    return jax.vmap(eqx.nn.Sequential(layers)), (4, 40), 2, -1


def keras_model():
    from support.keras_library import keras, layers, randomised

    stack = [
        layers.Conv1D(8, 3, padding="causal", activation="relu"),
        layers.SeparableConv1D(8, 3, dilation_rate=2),
        layers.AveragePooling1D(2),
        layers.Dense(8),
        layers.Flatten(),
        layers.Dense(3),
    ]
    return randomised(keras.Sequential([keras.Input((40, 6)), *stack])), (40, 6), 2, 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "target", "activations"),
    [
        (flax_model, U55, "int8"),
        (flax_model, U85, "int16"),
        (equinox_model, "ethos-n78", "int8"),
        (keras_model, U55, "int8"),
    ],
)
def test_a_traced_model(build, target, activations):
    function, shape, frames, axis = build()
    graph = traced(function, shape, target=target, activations=activations)
    streaming, *_ = assert_streams(graph, frames, axis)
    assert products(streaming) < products(graph) / 2
    assert target == "ethos-n78" or not misses(streaming, target)


def test_a_float_boundary_a_flat_input_and_a_second_input():
    m = model()
    flat, gain = Tensor("flat", (1, 120), np.float32), m.new_format("gain", (1, 4))
    image = m.reshape(m.op("QUANTIZE", [flat], like=m.input), m.input.shape)
    y = m.combine("MUL", m.flat(m.reduce("MEAN", m.conv(image, 3, 4), 1)), gain)
    graph = Graph([flat, gain], [y], m.nodes)
    new, clips = frames_and_clips(flat, 8, 1, 20, m.rng)
    gains = m.rng.integers(-128, 128, (20, 4), np.int8)
    streaming = qjax.stream(graph, frames=8)
    assert_equal(tflm(streaming, new, gains), tflm(graph, clips, gains))
    assert {tensor.dtype.name for tensor in streaming.memory.tensors.values()} == {"int8"}


def test_dilation_as_tensorflow_writes_it():
    m = model(29)
    block, spare = m.integers([3, 1]), m.integers([[0, 1], [0, 0]])
    x = m.op("SPACE_TO_BATCH_ND", (m.input, block, spare))
    x = m.op("CONV_2D", (x, *m.weights(x, (4, 3, 1, 4))), like=m.new_format(), padding="VALID")
    streaming, *_ = assert_streams(m.graph(m.op("BATCH_TO_SPACE_ND", (x, block, spare))))
    assert products(streaming) == 4 * 3 * 4


def test_a_slice_that_changes_the_scale_keeps_its_meaning():
    m = model()
    x = m.conv(m.input, 3, 4)
    y = m.op("SLICE", (x, m.integers([0, 1, 0, 0]), m.integers([1, 27, 1, 4])), like=m.new_format())
    assert_streams(m.graph(m.combine("ADD", y, m.last(m.input, 27))))


def test_outputs_that_are_the_input_or_each_other():
    m = model()
    x = m.conv(m.input, 3, 4)
    copy = m.op("RESHAPE", (x, m.integers(x.shape)))
    assert_streams(m.graph(m.last(m.input), x, copy, m.crop(m.input, 0, 30)))


@pytest.mark.parametrize("mixing", ["mean", "positions", "reversal"])
def test_what_needs_the_whole_clip_is_equal_and_is_named(mixing):
    m = model()
    x, m.layer = m.input, "mixer"
    if mixing == "mean":
        x = m.combine("SUB", x, m.reduce("MEAN", x, 1))
    elif mixing == "positions":
        x = m.combine("ADD", x, m.constant(m.rng.integers(-99, 99, x.shape), np.int8, 0.01))
    else:
        x = m.op("REVERSE_V2", (x, m.integers([1])))
    m.layer = "later"
    with pytest.warns(QjaxWarning, match="mixer.* needs the whole clip, so each call repeats 100%"):
        assert_streams(m.graph(m.conv(x, 3, 4)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda m, x: m.conv(x, 3, 4, padding="SAME"),
        lambda m, x: m.pool("AVERAGE_POOL_2D", x, 2, padding="SAME"),
        lambda m, x: m.conv(m.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), 3, across=3),
    ],
)
def test_padding_after_the_newest_frame_is_refused(layer):
    m = model()
    x = m.conv(m.input, 3, 4)
    m.layer, m.source = "second", "model.py:7"
    y, m.layer = layer(m, x), "third"
    y = m.conv(y, 3, 4, padding="SAME")
    with pytest.raises(QjaxError, match=r"(?s)model.py:7  second.*SAME.*1 step.*fix: .*VALID.*causal"):
        qjax.stream(m.graph(m.reduce("MEAN", y, 1)))


@pytest.mark.parametrize(
    ("name", "frames"),
    [("mlperf_kws_dscnn_int8", 2), ("arm_kws_dscnn_s_16x8", 20), ("tflm_micro_speech_int8", 80)],
)
def test_public_keyword_models_are_padded_in_time(zoo, name, frames):
    with pytest.raises(QjaxError, match="CONV_2D: its padding is SAME in time"):
        qjax.stream(export.load(zoo(name)), frames)


def test_strides_must_divide_the_frames():
    m = model()
    m.layer = "first"
    x = m.conv(m.input, 3, 4, stride=2)
    m.layer = "second"
    graph = m.graph(m.pool("MAX_POOL_2D", x, 3, stride=3))
    for frames, layer in ((1, "first"), (4, "second")):
        with pytest.raises(QjaxError, match=rf"(?s){layer}.*fix: take 6 frames"):
            qjax.stream(graph, frames)
    assert_streams(graph, 6)
    assert_streams(graph, 30)


@pytest.mark.parametrize("between", ["slice", "blocks"])
def test_rows_that_fall_between_those_of_the_last_call_are_not_kept(between):
    """Flattened, they move by a whole number of elements all the same."""
    m = model()
    x = m.conv(m.input, 3, 4)
    x = m.crop(x, 0, 28, 2) if between == "slice" else m.reduce("MEAN", m.reshape(x, (1, 14, 2, 4)), 2)
    assert_streams(m.graph(m.dense(m.flat(x), 3)))


def test_a_join_along_time_with_a_last_step_that_lies_another_way():
    m = model(depth=1, bands=4)
    x = m.conv(m.input, 3, 4)
    last = m.slice(m.transpose(x, (0, 2, 1, 3)), {2: (27, 1)})
    assert_streams(m.graph(m.concat([m.reduce("REDUCE_MAX", x, 2), last], 1)))


def test_bad_arguments():
    m = model()
    graph = m.graph(m.conv(m.input, 3, 4))
    x, y = (Tensor(name, (1, 8), np.float32) for name in "xy")
    for arguments, message in [
        ((graph, 0), "frames is 0"),
        ((graph, 31), "to the clip's 30"),
        ((graph, 1.5), "frames is 1.5"),
        ((graph, 1, 0), "more than one step"),
        ((graph, 1, 4), "axis of time is 4"),
        ((graph, 1, 3), r"(?s)is its channels.*the axis of time, 1"),
        ((qjax.stream(graph),), "keeps state already"),
        (("model.tflite",), "export.load"),
        ((Graph([x], [y], [qjax.graph.Node("RELU", [x], [y])]),), "quantize it first"),
    ]:
        with pytest.raises(QjaxError, match=message):
            qjax.stream(*arguments)


@pytest.mark.slow
def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "wake_word.py"))
    assert_equal(tflm("wake_word.tflite", example["frames"][:, 0]), tflm(example["graph"], example["clips"]))
    assert example["heard"] == example["spoken"]
