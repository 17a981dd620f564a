"""Without the kernels, a CPU takes a large batch through a run in chunks."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from native_cases import backend, in_a_run

from qjax.graph import Tensor
from support.graphs import random_inputs, single_operator
from support.oracles import assert_equal, tflm

BATCH = 106
"""Neither it nor its half is a whole number of chunks."""


@pytest.fixture(autouse=True)
def without_kernels():
    with backend("xla"):
        yield


@pytest.fixture(scope="module")
def case():
    x, shared = Tensor("x", (1, 64, 64, 9), np.int8, 0.1, 3), Tensor("shared", (64, 9), np.int8, 0.03, -7)
    graph = in_a_run(single_operator("MUL", [x, shared], (np.int8, 0.2, 1)))
    inputs = random_inputs(np.random.default_rng(0), graph, BATCH)
    return graph, *inputs, tflm(graph, *inputs)


def looped(function, *inputs):
    lowered = jax.jit(function).lower(*inputs)
    assert "stablehlo.while" in lowered.as_text()
    return lowered.compile()(*inputs)


def test_an_uneven_batch_with_a_shared_input(case):
    graph, x, shared, expected = case
    assert_equal(looped(graph, x, shared), expected)


def test_under_another_vmap(case):
    graph, x, shared, expected = case
    halves = looped(jax.vmap(graph, (0, None)), x.reshape(2, -1, *x.shape[1:]), shared)
    assert_equal(halves.reshape(expected.shape), expected)


def test_in_each_shard(case):
    graph, x, shared, expected = case
    mesh, rows = Mesh(jax.devices()[:2], ("rows",)), PartitionSpec("rows")
    sharded = jax.shard_map(graph, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
    assert_equal(looped(sharded, x, shared), expected)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_batch_whose_type_says_that_it_is_sharded(case, devices):
    graph, x, shared, expected = case
    mesh = Mesh(jax.devices()[:devices], ("rows",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        result = jax.jit(graph)(jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows"))), shared)
    assert_equal(result, expected)


def test_a_small_batch_and_an_export_have_no_loop(case):
    graph, x, shared, _ = case
    assert "stablehlo.while" not in jax.jit(graph).lower(x[:8], shared).as_text()
    assert "stablehlo.while" not in jax.export.export(jax.jit(graph))(x, shared).mlir_module()
