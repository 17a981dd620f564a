"""Each rewrite keeps the meaning of the float operator, by LiteRT's reference kernels."""

import dataclasses
import zlib

import numpy as np
import pytest

import qjax
from qjax import export
from qjax.graph import Graph, Node, Tensor
from qjax.targets.legalize.rewrites import STRATEGIES, apply
from qjax.targets.legalize.search import fit
from support.graphs import indices, random_inputs
from support.oracles import litert, tflm
from support.placement import left_on_cpu
from support.random_operators import MAKERS, random_operator


def real(*shape):
    return Tensor("x", shape, np.float32)


def constant(*shape):
    return Tensor.constant("w", np.random.default_rng(0).standard_normal(shape), np.float32)


def one(op, inputs, shape, **attrs):
    y = Tensor("y", shape, np.float32)
    computed = [tensor for tensor in inputs if tensor and tensor.data is None]
    return Graph(computed, [y], [Node(op, inputs, [y], attrs, "layer", "model.py:7")])


MASK = Tensor.constant("mask", np.tri(4, dtype=bool))
# Forms that the random operators seldom or never take.
RARE = [
    one("CONV_2D", [real(1, 1, 50, 2), constant(3, 1, 12, 2), constant(3)], (1, 1, 10, 3), stride=(1, 5)),
    one(
        "CONV_2D",
        [real(1, 53, 1, 2), constant(3, 7, 1, 2), None],
        (1, 12, 1, 3),
        stride=(4, 1),
        padding="VALID",
    ),
    one("CONV_2D", [real(1, 6, 6, 6), constant(9, 3, 3, 2), constant(9)], (1, 6, 6, 9), activation="RELU"),
    one("FULLY_CONNECTED", [real(1, 140000), constant(2, 140000), constant(2)], (1, 2), activation="RELU"),
    one("FULLY_CONNECTED", [real(1, 2, 3, 4), constant(5, 24), constant(5)], (1, 5)),
    one("BATCH_MATMUL", [constant(5, 3), real(1, 2, 3, 4)], (1, 2, 5, 4)),
    one("BATCH_MATMUL", [constant(3, 5), real(1, 4, 3)], (1, 5, 4), adj_x=True, adj_y=True),
    one("BATCH_MATMUL", [real(1, 3, 4), constant(3, 5)], (1, 4, 5), adj_x=True),
    one("BATCH_MATMUL", [real(1, 2, 3, 4, 5), real(1, 2, 3, 5, 2)], (1, 2, 3, 4, 2)),
    one("AVERAGE_POOL_2D", [real(1, 25, 5, 3)], (1, 1, 1, 3), window=(25, 5)),
    one("AVERAGE_POOL_2D", [real(1, 12, 13, 3)], (1, 2, 2, 3), window=(6, 6), stride=(6, 6)),
    one("MEAN", [real(1, 2, 4099, 2), indices([2])], (1, 2, 2)),
    one("MEAN", [real(1, 1, 9000, 2), indices([2])], (1, 1, 2)),
    one("CUMSUM", [real(1, 5, 3), indices(1)], (1, 5, 3), exclusive=True, reverse=True),
    one("CUMSUM", [real(1, 5, 3), indices(-1)], (1, 5, 3)),
    one("GATHER", [real(1, 7, 3), indices([1, 3, 5])], (1, 3, 3), axis=1),
    one("GATHER", [real(1, 2, 3), indices([[0, 0], [1, 1]])], (1, 2, 2, 3), axis=1),
    one("PAD", [real(1, 3, 3, 2), indices([[0, 0], [9, 1], [0, 16], [0, 0]])], (1, 13, 19, 2)),
    one("BROADCAST_TO", [real(1, 1, 3), indices([1, 23, 3])], (1, 23, 3)),
    one("CONCATENATION", [real(1, n) for n in range(1, 14)], (1, 91), axis=1),
    one("SOFTMAX", [real(1, 300, 300, 2)], (1, 300, 300, 2)),
    one("SQUARE", [real(1, 5)], (1, 5)),
    one("ADD_N", [real(1, 5), real(1, 5), real(1, 5)], (1, 5)),
    one("DIV", [real(1, 2, 5), constant(5)], (1, 2, 5), activation="RELU"),
    one("SUB", [constant(5), real(1, 2, 5)], (1, 2, 5)),
    one("SUB", [real(1, 2, 5), constant(5)], (1, 2, 5)),
    one("SELECT_V2", [MASK, real(1, 4, 4), Tensor.constant("fill", -np.inf, np.float32)], (1, 4, 4)),
    one("SELECT_V2", [MASK, constant(4), real(1, 4, 4)], (1, 4, 4)),
    one("SELECT_V2", [MASK, real(1, 4, 4), real(1, 4, 4)], (1, 4, 4)),
]


def runnable(graph):
    """LiteRT wants a bias for each convolution."""

    def biased(node):
        if node.op not in ("CONV_2D", "DEPTHWISE_CONV_2D") or node.inputs[2] is not None:
            return node
        zeros = Tensor.constant("zeros", np.zeros(node.output.shape[-1], np.float32))
        return dataclasses.replace(node, inputs=(*node.inputs[:2], zeros))

    return graph.replace(nodes=map(biased, graph.nodes))


def assert_same_meaning(before, after, rng):
    inputs = [(3 * rng.standard_normal(x.shape)).astype(np.float32) for x in before.inputs]
    inputs = [x > 0 if tensor.dtype == bool else x for x, tensor in zip(inputs, before.inputs, strict=True)]
    expected, found = (litert(runnable(graph), *inputs) for graph in (before, after))
    for ours, theirs in zip(*(r if isinstance(r, tuple) else (r,) for r in (found, expected)), strict=True):
        assert ours.shape == theirs.shape
        # Sums in another order round differently in float32.
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * max(size, 10), err_msg=str(before.nodes))


def float_operators(ops, rng, count):
    drawn = sorted(set(ops) & set(MAKERS))
    for i in range(count if drawn else 0):
        graph = random_operator(rng, drawn[i % len(drawn)], "float32", limits=True)
        node = graph.nodes[0]
        usable = (
            all(x.dtype.kind in "fb" for x in graph.inputs) and max(t.size for t in graph.tensors) < 20000
        )
        contradictory = node.attrs.get("align_corners") and node.attrs["half_pixel_centers"]
        beyond_litert = node.op.startswith("PAD") and len(node.output.shape) > 5
        if usable and not contradictory and not beyond_litert and node.output.shape:
            yield graph


def check_strategy(strategy, wanted):
    rng = np.random.default_rng(zlib.crc32(strategy.description.encode()))
    rare = [graph for graph in RARE if graph.nodes[0].op in strategy.ops]
    tried = 0
    for graph in (*rare, *float_operators(strategy.ops, rng, 12 * wanted)):
        if tried < wanted + len(rare) and (nodes := apply(strategy, graph.nodes[0])):
            assert_same_meaning(graph, graph.replace(nodes=nodes), rng)
            tried += 1
    assert tried


EVERY_STRATEGY = pytest.mark.parametrize(
    "strategy", STRATEGIES, ids=lambda s: f"{min(s.ops)}: {s.description}"
)


@EVERY_STRATEGY
def test_a_strategy_keeps_the_meaning(strategy):
    check_strategy(strategy, 3)


@pytest.mark.slow
@EVERY_STRATEGY
def test_a_strategy_keeps_the_meaning_of_many_operators(strategy):
    check_strategy(strategy, 20)


@pytest.mark.parametrize("count", [30, pytest.param(250, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u-2020", "ethos-n78"])
def test_chains_of_rewrites_keep_the_meaning(target, count, rng):
    ops = {op for strategy in STRATEGIES for op in strategy.ops} - {"LOG", "RSQRT"}
    rewritten = 0
    for graph in (*RARE, *float_operators(ops, rng, count)):
        dtype = rng.choice(["int8", "int8", "int16", "uint8"])
        fitted, rewrites = fit(graph, qjax.target(target), lambda node, dtype=dtype: dtype)
        if rewrites:
            assert fitted.outputs == graph.outputs
            assert len({tensor.name for tensor in fitted.producers}) == len(fitted.producers)
            assert all(node.name.startswith(graph.nodes[0].name) for node in fitted.nodes)
            assert {node.source for node in fitted.nodes} == {graph.nodes[0].source}
            assert_same_meaning(graph, fitted, rng)
            rewritten += 1
    assert rewritten > count / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "activations"),
    [("ethos-u55-128", "int8"), ("ethos-u65-256", "int16"), ("ethos-u85-128", "int8")],
)
@pytest.mark.exhaustive
def test_vela_takes_what_was_rewritten_and_computes_what_tflm_does(target, activations, rng):
    ops = {op for strategy in STRATEGIES for op in strategy.ops} - {"LOG", "RSQRT", "SELECT"}
    kinds, faults = set(), []
    for graph in (*RARE, *float_operators(ops, rng, 400)):
        _, rewrites = fit(graph, qjax.target(target), lambda node: activations)
        kind = rewrites and (rewrites[0].op, rewrites[0].message.partition("it became")[2])
        if not rewrites or kind in kinds or any(x.shape[:1] != (1,) for x in graph.inputs):
            continue
        kinds.add(kind)
        integer = qjax.trace(graph, target=target, activations=activations).skeleton
        report = qjax.check(integer)
        if not report.ok or left_on_cpu(integer, target) != []:
            faults.append(f"{kind} misses the NPU: {graph.nodes[0].inputs} {graph.nodes[0].attrs}")
        elif report.emulation == "command stream" and not report.warnings:
            inputs = random_inputs(rng, integer, 1)
            if not np.array_equal(export.emulate(integer, target)(*inputs), tflm(integer, *inputs)):
                faults.append(f"{kind} differs: {graph.nodes[0].inputs} {graph.nodes[0].attrs}")
    assert not faults, "\n".join(faults)
    assert len(kinds) > 15
