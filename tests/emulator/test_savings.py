"""`compile` gives Vela cheaper forms of slow layers, and the file keeps the graph's integers."""

import dataclasses

import numpy as np
import pytest

import qjax
from qjax import export
from qjax.export.ethos_u.savings import choosing, layers
from support.graphs import random_inputs
from support.oracles import assert_equal, litert, tflm
from support.slow_layers import LAYERS, U55, from_bytes, graph_of, pool

QUICK = {"stem on bytes", "mean of each row"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in LAYERS]
)
def test_the_file_is_faster_and_gives_tflms_integers(name, rng, tmp_path):
    target, graph = LAYERS[name][0], LAYERS[name][1]()
    compiled = export.compile(graph, tmp_path / "model.tflite", target)
    assert compiled.verdict.status == "equal" and compiled.savings and not compiled.repairs
    assert compiled.revision.saved_cycles > 0.2 * (compiled.cycles + compiled.revision.saved_cycles)
    assert compiled.extra_cycles == 0 and not compiled.binary.cpu_nodes
    inputs = random_inputs(rng, graph)
    expected = (litert if graph.outputs[0].dtype == np.int64 else tflm)(
        graph, *inputs
    )  # TFLM has no int64 index.
    assert len(np.unique(expected)) > 16
    assert_equal(export.emulate(tmp_path / "model.tflite")(*inputs), expected)


def test_the_estimate_is_of_the_file_that_compile_writes(tmp_path):
    graph = LAYERS["constant for each channel"][1]()
    compiled, estimate = export.compile(graph, tmp_path / "model.tflite", U55), export.estimate(graph, U55)
    assert estimate.compiled.model == compiled.model == (tmp_path / "model.tflite").read_bytes()
    assert sum(layer.cycles for layer in estimate.layers) == estimate.cycles
    assert (
        export.estimate(graph, U55, verify=False).cycles == estimate.cycles + compiled.revision.saved_cycles
    )
    assert "a copy of its constant in SRAM" in str(estimate)


@pytest.mark.slow
def test_a_form_may_not_break_a_budget():
    graph = graph_of((64, 64, 16), pool("MAX_POOL_2D", (4, 4)))
    plain, free = (export.estimate(graph, U55, verify=verify) for verify in (False, True))
    assert free.sram > plain.sram
    assert export.estimate(graph, qjax.target(U55, sram=plain.sram)).sram <= plain.sram


@pytest.mark.slow
def test_bytes_stay_converted_where_vela_would_round_their_scale():
    compiled = export.estimate(
        graph_of((32, 32, 3), from_bytes, "uint8", 0, input_scale=1 / 255), U55
    ).compiled
    assert all(
        node.inputs[0].dtype == np.int8 for node in compiled.binary.graph.nodes if node.op == "CONV_2D"
    )


@pytest.mark.slow
def test_a_form_that_runs_wrong_is_dropped(monkeypatch):
    def without_bias(b, node, setting):
        return layers.one_group(b, dataclasses.replace(node, inputs=(*node.inputs[:2], None)), setting)

    (right,) = (form for form in choosing.FORMS if form.emit is layers.one_group)
    monkeypatch.setattr(choosing, "FORMS", [dataclasses.replace(right, emit=without_bias)])
    estimate = export.estimate(LAYERS["groups"][1](), U55)
    assert estimate.verdict.status == "equal" and not estimate.compiled.is_revised
