"""`check` says NPU exactly where Vela places an operator there. Where Vela fails, it says CPU."""

import numpy as np
import pytest

import qjax
from qjax import export
from qjax.export.tflite.writer import unique_names
from qjax.graph import Graph, Node, Tensor
from qjax.targets import TARGETS
from support.graphs import indices
from support.placement import left_on_cpu
from support.random_operators import OPERATORS, random_operator
from support.zoo import zoo_names, zoo_path

FAMILIES = ["u55", "u65", "u85"]


def configurations(family):
    return [name for name in TARGETS if name.startswith(f"ethos-{family}-")]


def assert_agreement_on_random_operators(family, seeds):
    names, disagreements, on_npu = configurations(family), [], 0
    for seed in seeds:
        graph = random_operator(np.random.default_rng([FAMILIES.index(family), seed]), limits=True)
        target = names[seed % len(names)]
        report, left = qjax.check(graph, target), left_on_cpu(graph, target)
        on_npu += report.ok
        if report.ok != (left == []):
            node = graph.nodes[0]
            disagreements.append(
                f"{seed} {target} {node.op} {node.inputs} {node.attrs}: {left}, {report.violations}"
            )
    assert not disagreements, "\n".join(disagreements)
    assert 0.4 < on_npu / len(seeds) < 0.9


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sample_of_random_operators(family):
    assert_agreement_on_random_operators(family, range(70))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_random_operators_around_the_limits(family):
    assert_agreement_on_random_operators(family, range(70, 1070))


def assert_agreement_on_a_model(graph, target):
    report, left = qjax.check(graph, target), left_on_cpu(graph, target)
    assert (left is None) == any(violation.rule.startswith("vela.") for violation in report.violations)
    if left is None:
        assert "npu" not in report.placement
    else:
        names = unique_names(dict.fromkeys((*graph.inputs, *graph.outputs, *graph.tensors)))
        on_cpu = [node for part in report.partition if part.device == "cpu" for node in part.nodes]
        assert sorted(names[node.output] if node.outputs else "" for node in on_cpu) == sorted(left)


@pytest.mark.parametrize(
    "name", ["mlperf_kws_dscnn_int8", "esphome_okay_nabu_v2_int8", "tflm_mnist_lstm_int8"]
)
@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_some_published_models(name, target):
    graph = export.load(zoo_path(name))
    assert_agreement_on_a_model(graph, target)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo_names())
def test_every_published_model(name):
    graph = export.load(zoo_path(name))
    if name.endswith("_vela"):
        # Vela has placed its operators already, and a board runs them where the file has them.
        assert list(qjax.check(graph).placement) == [
            "npu" if n.op == "ethos-u" else "cpu" for n in graph.nodes
        ]
        return
    for target in ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256"):
        assert_agreement_on_a_model(graph, target)


def int8(name, *shape, **fields):
    return Tensor(name, shape, np.int8, 0.1, **fields)


@pytest.mark.parametrize("stride", [(1, 1), (4, 4)])
def test_a_convolution_between_space_to_batch_and_back(stride):
    side = (6 - 3) // stride[0] + 1
    x, tiles = int8("x", 1, 8, 8, 4), int8("tiles", 4, 6, 6, 4)
    result, y = int8("result", 4, side, side, 4), int8("y", 1, 2 * side, 2 * side, 4)
    weights = int8("weights", 1, 3, 3, 4, data=np.ones((1, 3, 3, 4), np.int8))
    nodes = [
        Node("SPACE_TO_BATCH_ND", [x, indices([2, 2]), indices([[2, 2], [2, 2]])], [tiles]),
        Node("DEPTHWISE_CONV_2D", [tiles, weights, None], [result], {"padding": "VALID", "stride": stride}),
        Node("BATCH_TO_SPACE_ND", [result, indices([2, 2]), indices([[0, 0], [0, 0]])], [y]),
    ]
    graph = Graph([x], [y], nodes)
    assert qjax.check(graph, "ethos-u55-128").ok == (stride == (1, 1))
    assert_agreement_on_a_model(graph, "ethos-u55-128")


def test_a_large_stride_after_a_pad(rng):
    verdicts = set()
    for _ in range(25):
        pads, kernel, side = rng.integers(0, 4, (2, 2)) * (rng.random((2, 2)) < 0.6), rng.integers(2, 6), 9
        sizes = side + pads.sum(axis=1)
        x, padded = int8("x", 1, side, side, 2), int8("padded", 1, *sizes, 2)
        y, shape = int8("y", 1, *((sizes - kernel) // 4 + 1), 3), (3, kernel, kernel, 2)
        inputs = [padded, int8("weights", *shape, data=np.ones(shape, np.int8)), None]
        nodes = [
            Node("PAD", [x, indices([[0, 0], *pads, [0, 0]])], [padded]),
            Node("CONV_2D", inputs, [y], {"padding": "VALID", "stride": (4, 4)}),
        ]
        graph = Graph([x], [y], nodes)
        verdicts.add(ok := qjax.check(graph, "ethos-u55-128").ok)
        assert ok == (left_on_cpu(graph, "ethos-u55-128") == []), (pads, kernel)
    assert verdicts == {True, False}


@pytest.mark.parametrize(("value", "fits"), [(127, True), (-128, False)])
def test_the_sum_of_the_weights_at_its_limit(value, fits):
    x, y = int8("x", 1, 2**16), int8("y", 1, 1)
    weights = int8("weights", 1, 2**16, data=np.full((1, 2**16), value, np.int8))
    graph = Graph([x], [y], [Node("FULLY_CONNECTED", [x, weights, None], [y])])
    assert qjax.check(graph, "ethos-u55-128").ok == fits == (left_on_cpu(graph, "ethos-u55-128") == [])


def test_the_random_operators_cover_what_vela_places():
    stateful = {"UNIDIRECTIONAL_SEQUENCE_LSTM", "READ_VARIABLE", "ASSIGN_VARIABLE", "ethos-u"}
    assert TARGETS["ethos-u85-128"].operators - set(OPERATORS) == stateful
