"""What Vela compiles wrongly is repaired or refused, and the file that is written gives TFLM's integers."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import qjax
from qjax import QjaxError, QjaxWarning, export, training
from qjax.export.ethos_u import building, probes, repair, verification
from qjax.export.ethos_u.reference import Reference
from qjax.export.ethos_u.vela import VelaError
from qjax.fixedpoint.scales import quantize_multiplier
from qjax.graph import Graph, Node, Tensor
from qjax.graph.builder import Builder
from qjax.graph.names import Names
from qjax.targets.ethos_u import matching_scales
from support import oracles, random_models
from support.graphs import random_inputs

TARGET = "ethos-u55-128"
PROBABILITY = Tensor("", (), np.int8, 2**-8, -128)


class Layers(Builder):
    """Integer layers with random weights that leave their results unclipped."""

    def __init__(self, *shape):
        super().__init__(source="model.py:7", names=Names(["x"]))
        self.x, self.rng = Tensor("x", (1, *shape), np.int8, 0.05, 3), np.random.default_rng(0)

    def weighted(self, x, shape, channels, gain=1.0):
        scale = gain * channels**0.5 / (90 * np.prod(shape) ** 0.5)
        weights = self.constant(self.rng.integers(-127, 128, shape), np.int8, scale)
        return weights, self.constant(self.rng.integers(-99, 99, channels), np.int32, x.scale * weights.scale)

    def conv(self, x, stride=1, padding="SAME", gain=1.0):
        operands = self.weighted(x, (4, 3, 3, x.shape[3]), 4, gain)
        return self.op("CONV_2D", (x, *operands), stride=(stride, stride), padding=padding)

    def strided(self, x, *steps):
        bounds = [0] * 4, x.shape, [1, *steps, 1]
        return self.op("STRIDED_SLICE", (x, *map(self.integers, bounds)))

    def graph(self, *outputs):
        return Graph([self.x], outputs, self.nodes)


def shortcut(b):
    return b.binary("ADD", b.conv(b.x, stride=2), b.strided(b.x, 2, 2))


def silu_of_slice(b):
    x = b.strided(b.x, 1, 2)
    return b.binary("MUL", x, b.op("LOGISTIC", [x], like=PROBABILITY))


def pool_of_slice(b):
    return b.op("MAX_POOL_2D", [b.strided(b.x, 2, 2)], window=(3, 3), stride=(1, 1), padding="SAME")


def transposed_convolution_of_crop(b):
    x = b.slice(b.x, {1: (2, 4), 2: (2, 4)})
    weights, bias = b.weighted(x, (4, 3, 3, 4), 4)
    return b.op("TRANSPOSE_CONV", (b.integers([1, 8, 8, 4]), weights, x, bias), stride=(2, 2), padding="SAME")


def depth_multiplier_of_crop(b):
    x = b.slice(b.x, {1: (2, 8)})
    return b.op("DEPTHWISE_CONV_2D", (x, *b.weighted(x, (1, 3, 3, 8), 8)), padding="SAME")


def maximum_of_slice(b):
    return b.op("REDUCE_MAX", (b.strided(b.x, 1, 2), b.integers([1])), keep_dims=True)


def pad_of_maximum(b):
    return b.pad(b.op("REDUCE_MAX", (b.x, b.integers([2])), keep_dims=True), [(0, 0), (1, 1), (0, 0)])


def pad_that_is_an_output(b):
    padded = b.pad(b.x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return padded, b.conv(padded, padding="VALID")


def built(layers, *shape):
    b = Layers(*shape)
    outputs = layers(b)
    return b.graph(*(outputs if isinstance(outputs, tuple) else [outputs]))


def assert_written_right(rng, graph, path, target=TARGET):
    compiled = export.compile(graph, path, target)
    npu, inputs = export.emulate(path), random_inputs(rng, graph)
    oracles.assert_equal(npu(*inputs), oracles.tflm(graph, *inputs))
    assert compiled.verdict.status == "equal" and compiled.model == path.read_bytes()
    assert not npu.cpu_operators
    return compiled


slow = pytest.mark.slow
PAIRS = [
    pytest.param(silu_of_slice, (8, 8, 4), marks=slow),
    pytest.param(pool_of_slice, (8, 8, 4), marks=slow),
    pytest.param(transposed_convolution_of_crop, (8, 8, 4), marks=slow),
    pytest.param(depth_multiplier_of_crop, (16, 16, 4), marks=slow),
    pytest.param(maximum_of_slice, (8, 8, 4), marks=slow),
    (pad_of_maximum, (7, 8)),
    (pad_that_is_an_output, (8, 8, 4)),
]


@pytest.mark.parametrize(("layers", "shape"), PAIRS)
def test_pairs_that_vela_merges_wrongly_are_kept_apart(rng, tmp_path, layers, shape):
    compiled = assert_written_right(rng, built(layers, *shape), tmp_path / "model.tflite")
    assert len(compiled.repairs) == 1


@slow
def test_a_table_beyond_shram(rng, tmp_path):
    def model(x):
        return jax.nn.elu(jax.image.resize(x, (len(x), 12, 6, 8), "linear"))

    data = rng.normal(size=(8, 4, 2, 8)).astype(np.float32)
    net = qjax.trace(model, data[:1], target="ethos-u55-64")
    graph = net.freeze(training.calibrate(net, [data]))
    (found,) = assert_written_right(rng, graph, tmp_path / "model.tflite", "ethos-u55-64").repairs
    assert "SHRAM" in found.message


def test_a_repair_is_reported_with_its_evidence_and_its_cost(rng, tmp_path, capsys):
    graph = built(shortcut, 8, 8, 4)
    compiled = assert_written_right(rng, graph, tmp_path / "model.tflite")
    shown = capsys.readouterr().err
    assert shown.startswith(f"{TARGET}: equal") and "model.py:7  add  ADD" in shown
    assert compiled.repairs[0].stream == ("ADD of int8 1x1x4 and int8 4x4x4 to int8 4x4x4",)
    cost, plain = (export.estimate(graph, TARGET, verify=verify) for verify in (True, False))
    assert cost.compiled.model == compiled.model and plain.verdict.status == "cannot be verified"
    assert cost.cycles - plain.cycles == compiled.extra_cycles > 0 and f"+{compiled.extra_cycles}" in shown
    assert [layer.op for layer in cost.layers] == [node.op for node in graph.nodes]
    assert sum(layer.cycles for layer in cost.layers) == cost.cycles


def test_a_fault_is_found_where_every_output_hides_it(rng):
    def classifier(b):
        features = b.conv(shortcut(b))
        weights, bias = b.weighted(features, (2, 4, 4, 4), 2)
        decided = dataclasses.replace(bias, data=np.int32([10**8, -(10**8)]))
        logits = b.op("CONV_2D", (features, weights, decided), padding="VALID")
        return b.op("SOFTMAX", [logits], like=PROBABILITY, beta=1.0)

    graph = built(classifier, 8, 8, 4)
    assert len(np.unique(oracles.tflm(graph, *random_inputs(rng, graph, 32)), axis=0)) == 1
    compiled = export.estimate(graph, TARGET).compiled
    assert [each.op for each in compiled.repairs] == ["ADD"] and "2 layer(s)" in compiled.verdict.reason


def test_a_model_that_would_fill_the_table_of_hashes_still_shows_a_wrong_tensor(rng, monkeypatch):
    monkeypatch.setattr(verification, "_TABLE_BITS", 10)
    right, wrong = rng.integers(-128, 128, (2, 6, 20_000), np.int8)
    written = verification._Written()
    written.add(right)
    assert written.has(right) and not written.has(wrong)


def test_inputs_are_chosen_that_a_sensitive_layer_does_not_clip():
    graph = built(lambda b: b.conv(b.x, gain=60), 8, 8, 4)
    (frame,) = Reference(graph).frames
    assert probes.unclipped_share(graph.outputs[0], frame[graph.outputs[0]]).max() > 0.8


@slow
def test_a_fault_that_only_later_frames_show(rng):
    b = Layers(8, 8, 4)
    handle, before = (
        Tensor("handle", (), np.int32, file_type="RESOURCE"),
        dataclasses.replace(b.x, name="old"),
    )
    b.nodes += [
        Node("VAR_HANDLE", (), (handle,), {"container": "", "shared_name": "last"}),
        Node("READ_VARIABLE", (handle,), (before,)),
    ]
    y = b.op("MAX_POOL_2D", [b.strided(before, 2, 2)], window=(3, 3), stride=(1, 1), padding="SAME")
    b.nodes.append(Node("ASSIGN_VARIABLE", (handle, b.conv(b.x)), ()))
    npu, (frames,) = export.emulate(b.graph(y), TARGET), random_inputs(rng, b.graph(y))
    assert npu.verdict.status == "equal" and "frames" in npu.verdict.reason
    state, expected = npu.init_state(), oracles.tflm(b.graph(y), frames)
    outputs = []
    for frame in frames:
        state, output = npu.step(state, frame[None])
        outputs.append(output)
    oracles.assert_equal(np.concatenate(outputs)[1:], expected[1:])


def int16_inverse_root():
    b, x = Builder("norm", "model.py:9"), Tensor("x", (1, 64), np.int16, 2e-4)
    return Graph([x], [b.op("RSQRT", [x], like=Tensor("", (), np.int16, 1e-3))], b.nodes)


def test_what_nothing_repairs_is_not_written(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(b"old")
    with pytest.raises(QjaxError, match=r"(?s)nothing is written.*model\.py:9  norm/rsqrt  RSQRT"):
        export.compile(int16_inverse_root(), path, TARGET)
    assert path.read_bytes() == b"old"
    with pytest.warns(QjaxWarning, match="would refuse"):
        assert export.emulate(int16_inverse_root(), TARGET).verdict.status == "differs"
    on_cpu = export.compile(int16_inverse_root(), path, TARGET, flags=["--ignore-ops=RSQRT"])
    assert on_cpu.verdict.status == "cannot be verified" and "itself" in on_cpu.verdict.reason


@slow
def test_a_fault_that_the_search_cannot_repair_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "_changes", lambda *_: [])
    with pytest.raises(QjaxError, match=r"(?s)nothing repairs it.*model\.py:7  add  ADD"):
        export.compile(built(lambda b: b.conv(shortcut(b)), 8, 8, 4), tmp_path / "model.cc", TARGET)
    assert not list(tmp_path.iterdir())


@slow
@pytest.mark.parametrize(
    ("target", "flag"),
    [
        (name, flag)
        for name in (TARGET, "ethos-u85-256")
        for flag in qjax.target(name).toolchain.cautious_flags
    ],
)
def test_a_fault_that_only_a_flag_avoids(rng, tmp_path, monkeypatch, target, flag):
    run_vela = building.run_vela

    def failing_without_the_flag(graph, target, options, *rest, **named):
        if flag not in (options.get("flags") or ()) and any(node.op == "CONV_2D" for node in graph.nodes):
            raise VelaError("Vela failed")
        return run_vela(graph, target, options, *rest, **named)

    monkeypatch.setattr(building, "run_vela", failing_without_the_flag)
    graph = built(lambda b: b.binary("MAXIMUM", b.conv(b.conv(b.x)), b.x), 8, 8, 4)
    (found,) = assert_written_right(rng, graph, tmp_path / "model.tflite", target).repairs
    assert found.fix == f"Vela was given {flag}"


def rounded_product(b):
    """An int16 product for whose scales no float32 multiplier gives TFLM's integers."""
    b.x = Tensor("x", b.x.shape, np.int16, 0.000233446)
    factor = b.constant([9999], np.int16, 0.000101361)
    return b.binary("MUL", b.x, factor, like=Tensor("", (), np.int16, 0.000144950))


def test_a_rounding_that_no_form_avoids_is_said_and_gives_the_npus_test_vectors(rng, tmp_path):
    graph, path = built(rounded_product, 32, 32, 4), tmp_path / "model.cc"
    (x,) = random_inputs(rng, graph, 4)
    verdict = export.compile(graph, path, TARGET, test_inputs=x).verdict
    assert verdict.status == "differs" and [each.op for each in verdict.roundings] == ["MUL"]
    on_npu = export.emulate(path)(x)
    assert np.abs(on_npu.astype(int) - oracles.tflm(graph, x)).max() == 1
    stored = re.search(r"test_output_0[^=]*=([^;]*);", path.read_text())[1]
    assert list(map(int, re.findall(r"-?\d+", stored))) == on_npu.ravel().tolist()


@slow
def test_a_rounding_excuses_no_other_fault():
    def layers(b):
        y = b.strided(rounded_product(b), 2, 2)
        return b.op("MAX_POOL_2D", [y], window=(3, 3), stride=(1, 1), padding="SAME")

    compiled = export.estimate(built(layers, 32, 32, 4), TARGET).compiled
    assert [each.op for each in (*compiled.verdict.roundings, *compiled.repairs)] == ["MUL", "MAX_POOL_2D"]


@slow
def test_the_layers_round_a_custom_operator_are_repaired(tmp_path):
    b = Layers(8, 8, 4)
    y = pool_of_slice(b)
    z = dataclasses.replace(y, name="z")
    b.nodes.append(Node("Mine", (y,), (z,), {"custom_options": b""}))
    compiled = export.compile(b.graph(z), tmp_path / "model.tflite", TARGET)
    assert compiled.verdict.status == "cannot be verified" and "Mine" in compiled.verdict.reason
    assert [each.op for each in compiled.repairs] == ["MAX_POOL_2D"]


def test_the_u85_gets_slices_for_a_resize_that_vela_would_centre(rng, tmp_path):
    graph = built(lambda b: b.op("RESIZE_NEAREST_NEIGHBOR", (b.x, b.integers([15, 14]))), 5, 6, 4)
    compiled = assert_written_right(rng, graph, tmp_path / "model.tflite", "ethos-u85-256")
    assert {node.op for node in compiled.binary.graph.nodes} == {"SLICE", "CONCATENATION", "RESHAPE"}


def test_dilation_that_tflm_pads_wrongly_is_refused_with_a_way_out(rng, tmp_path):
    def dilated(b):
        block = b.integers([2, 2])
        batch = b.op("SPACE_TO_BATCH_ND", (b.x, block, b.integers([[2, 2], [2, 2]])))
        return b.op(
            "BATCH_TO_SPACE_ND", (b.conv(batch, padding="VALID"), block, b.integers([[0, 0], [0, 0]]))
        )

    graph, path = built(dilated, 8, 8, 4), tmp_path / "model.tflite"
    with pytest.raises(QjaxError, match="arithmetic='litert'"):
        export.compile(graph, path, TARGET)
    assert export.compile(graph.replace(arithmetic="litert"), path, TARGET).verdict.status == "equal"
    inputs = random_inputs(rng, graph)
    oracles.assert_equal(export.emulate(path)(*inputs), oracles.litert(graph, *inputs))


def test_traced_products_have_scales_on_which_vela_and_tflm_agree(rng):
    slopes = rng.uniform(0, 0.5, (1, 1, 64)).astype(np.float32)

    def model(x):
        y = jax.numpy.where(x >= 0, x, slopes * x)
        return y @ (x + 2).swapaxes(1, 2), (x * x) @ (x + 1).swapaxes(1, 2)

    data = rng.normal(size=(4, 4, 64)).astype(np.float32)
    net = qjax.trace(model, data[:1])
    graph = net.freeze(training.calibrate(net, [data], "minmax"))
    ratios = {
        "PRELU": matching_scales.vela_product_ratio,
        "BATCH_MATMUL": matching_scales.vela_weighted_ratio,
    }
    products = [node for node in graph.nodes if node.op in ratios]
    assert len(products) == 3
    for node in products:
        scales = [tensor.scale for tensor in (*node.inputs, node.output)]
        vela, tflm = ratios[node.op](*scales), matching_scales.tflm_ratio(*scales)
        assert quantize_multiplier(vela) == quantize_multiplier(tflm)


def test_a_sources_memory_plan_is_left_behind(rng, tmp_path):
    graph = built(lambda b: b.conv(b.x), 8, 8, 4)
    planned = graph.with_tensors({graph.inputs[0]: dataclasses.replace(graph.inputs[0], offset=0)})
    compiled = assert_written_right(rng, planned, tmp_path / "model.tflite")
    assert compiled.model.count(b"OfflineMemoryAllocation") == 1 and not compiled.repairs


def test_the_arena_lives_across_operators(rng, tmp_path):
    """Older Vela lists a concatenation among the results of only the first stream that writes into it."""

    def layers(b):
        first = b.conv(b.x)
        joined = b.concat([first, b.conv(b.gather(first, 3, [2, 0, 1, 3]))], 3)
        return b.binary("ADD", joined, b.gather(joined, 3, range(7, -1, -1)))

    graph = built(layers, 8, 8, 4)
    export.compile(graph, tmp_path / "model.tflite", TARGET, flags=["--debug-force-legacy-core"])
    compiled, inputs = export.load(tmp_path / "model.tflite"), random_inputs(rng, graph)
    first, _, second, *rest = compiled.nodes
    (joined,) = second.outputs
    unlisted = [
        dataclasses.replace(first, outputs=dict.fromkeys((*first.outputs, joined))),
        compiled.nodes[1],
        dataclasses.replace(second, inputs=[t for t in second.inputs if t is not joined], outputs=[]),
    ]
    npu = export.emulate(compiled.replace(nodes=[*unlisted, *rest]))
    oracles.assert_equal(npu(*inputs), oracles.tflm(graph, *inputs))


@pytest.mark.parametrize(
    "seed", [27, 127, *(pytest.param(seed, marks=slow) for seed in (33, 34, 68, 70, 108))]
)
def test_random_float_models_reach_a_u85_exactly(seed, tmp_path):
    result = random_models.trial(seed, tmp_path / "model.tflite", calibrate=False, family="u85")
    assert (result["outcome"], result.get("verdict")) == ("exact", "equal") and result["repairs"], result


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=slow) for seed in (*range(2, 12), 399))]
)
def test_random_float_models_reach_the_board_exactly(seed, tmp_path):
    result = random_models.trial(seed, tmp_path / "model.tflite")
    assert (result["outcome"], result.get("verdict")) == ("exact", "equal"), result
