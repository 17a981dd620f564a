"""Models that nobody here wrote give the runtimes' integers on the emulator."""

import numpy as np
import pytest
from side_by_side import warnings

from qjax import export
from qjax.export.ethos_u.vela import ACCELERATORS
from support import oracles
from support.graphs import random_inputs
from support.zoo import zoo_names

QUICK = ("mlperf_kws_dscnn_int8", "tflm_mnist_lstm_int8")
NOT_IN_TFLM = ("uint8", "movenet")
# Vela's stream differs from TFLM on enough of their inputs for a few samples to show it.
DIFFER = {"op_litert_mul_int16": "differs.multiplier"}
CRASHES_VELA_FOR_U85 = "op_tflm_seanet_quantize0"  # it has no way to rescale an int32 input


def outputs(npu, inputs):
    """As the oracles give them: the samples of a streaming model are its frames."""
    state = npu.init_state()
    if not state:
        return npu(*inputs)
    results = []
    for frame in zip(*inputs, strict=True):
        state, result = npu.step(state, *(x[None] for x in frame))
        results.append(result)
    return np.concatenate(results)


def assert_exact(rng, path, target="ethos-u55-128", **options):
    graph = export.load(path)
    inputs = random_inputs(rng, graph, 1 if path.stat().st_size > 500_000 else 4)
    if graph.nodes[0].op == "RSQRT":
        inputs = [np.maximum(inputs[0], np.int8(graph.inputs[0].zero_point))]
    runtime = oracles.litert if any(word in path.stem for word in NOT_IN_TFLM) else oracles.tflm
    emulated, expected = outputs(export.emulate(path, target, **options), inputs), runtime(path, *inputs)
    if path.stem in DIFFER:
        assert warnings(graph, target) == [DIFFER[path.stem]]
        assert np.abs(emulated.astype(int) - expected).max() <= 1
    else:
        oracles.assert_equal(emulated, expected)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) if isinstance(name, str) else name
        for name in zoo_names()
        if not str(name).endswith(("float", "vela"))
    ],
)
def test_a_quantized_model(rng, zoo, name):
    # Verifying DeepLab's 66,000 operations takes a minute, and the runtime's outputs are the check here.
    assert_exact(rng, zoo(name), verify="deeplab" not in name)


@pytest.mark.parametrize(
    ("name", "macs"),
    [
        pytest.param(name, 128 << index % 5, marks=() if name in QUICK else pytest.mark.slow)
        for index, name in enumerate(zoo_names())
        if isinstance(name, str) and not name.endswith(("float", "vela", CRASHES_VELA_FOR_U85))
    ],
)
def test_a_quantized_model_on_the_u85(rng, zoo, name, macs):
    assert_exact(rng, zoo(name), f"ethos-u85-{macs}", verify=False)


@pytest.mark.parametrize("accelerator", ["u55_128", "u85_256"])
def test_the_vectors_that_arm_ships(zoo, accelerator):
    stem = zoo("any").parents[1] / "field" / f"arm_kws_cnn_{accelerator}"
    if not stem.parent.is_dir():
        pytest.skip("no folder of vendors' files beside the third-party models")
    npu, vectors = export.emulate(f"{stem}_vela.tflite"), np.load(f"{stem}_vectors.npz")
    assert (npu.kind, npu.target) == ("command stream", f"ethos-{accelerator.replace('_', '-')}")
    oracles.assert_equal(npu(vectors["input"].reshape(npu.inputs[0].shape)).ravel(), vectors["output"])


def test_a_file_from_vela_3(rng, zoo):
    npu = export.emulate(zoo("tflm_person_detect_vela"))
    (x,) = random_inputs(rng, npu, 2)
    assert npu.target == "ethos-u55-256"
    oracles.assert_equal(npu(x), oracles.tflm(zoo("tflm_person_detect_int8"), x))


@pytest.mark.slow
@pytest.mark.parametrize("target", ACCELERATORS)
def test_every_configuration(rng, zoo, target):
    assert_exact(rng, zoo("mlperf_vww_mobilenetv1_int8"), target, optimise="Size")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*QUICK, "mlperf_resnet8_int8", "arm_kws_dscnn_s_16x8", "esphome_okay_nabu_v2_int8"]
)
def test_the_legacy_compiler_on_whole_models(rng, zoo, name):
    assert_exact(rng, zoo(name), flags=["--debug-force-legacy-core"])


@pytest.mark.slow
def test_estimates_for_a_model_with_variables(zoo):
    cost = export.estimate(zoo("esphome_okay_nabu_v2_int8"), "ethos-u55-128")
    convolutions = [layer for layer in cost.layers if "CONV" in layer.op]
    assert convolutions and all(layer.on_npu and layer.macs for layer in convolutions)
    assert sum(layer.cycles for layer in cost.layers) == cost.cycles
