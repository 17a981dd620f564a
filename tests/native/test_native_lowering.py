"""When the kernels are used, and that JAX's transformations do not notice them."""

import ctypes
import gc
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from native_cases import backend, network, run_on

import qjax
from qjax.native import library
from support.graphs import random_inputs
from support.oracles import assert_equal
from support.settings import environment


@pytest.fixture(scope="module")
def case(kernels):
    rng = np.random.default_rng(0)
    graph = network(rng)
    (x,) = random_inputs(rng, graph, batch=6)
    return graph, x, run_on("xla", graph, x)


@pytest.fixture(autouse=True)
def native():
    with backend("native"):
        yield


def test_a_whole_model_is_one_call_with_one_copy_of_the_weights(case):
    graph, x, expected = case
    lowered = jax.jit(graph).lower(x)
    (call,) = (line for line in lowered.as_text().splitlines() if "custom_call" in line)
    assert ": (tensor<1x" in call
    assert "f32" not in lowered.as_text()
    assert_equal(lowered.compile()(x), expected)


def test_a_dropped_graph_frees_its_weights_without_the_collector():
    rng = np.random.default_rng(0)
    graph = network(rng)
    gc.disable()
    try:
        jax.block_until_ready(graph(*random_inputs(rng, graph, batch=1)))
        weights = weakref.ref(next(node.inputs[1] for node in graph.nodes if node.op == "CONV_2D"))
        del graph
        assert weights() is None
    finally:
        gc.enable()


def test_vmap_and_an_empty_batch(case):
    graph, x, expected = case
    nested = jax.jit(jax.vmap(graph))(x.reshape(2, 3, *x.shape[1:]))
    assert_equal(tuple(y.reshape(6, *y.shape[2:]) for y in nested), expected)
    assert_equal(graph(x[:0]), tuple(y[:0] for y in expected))


def test_sharding(case):
    graph, x, expected = case
    mesh, rows = Mesh(jax.devices()[:2], ("rows",)), PartitionSpec("rows")
    x = jax.device_put(x, NamedSharding(mesh, rows))
    by_hand = jax.jit(jax.shard_map(graph, mesh=mesh, in_specs=rows, out_specs=rows))
    assert "custom_call @qjax" in by_hand.lower(x).as_text()
    assert_equal(by_hand(x), expected)
    automatic = jax.jit(graph)(x)
    assert_equal(automatic, expected)
    assert not automatic[0].sharding.is_fully_replicated


def test_an_export_never_calls_the_kernels(case):
    graph, x, _ = case
    assert "custom_call" not in jax.export.export(jax.jit(graph))(x).mlir_module()


def test_choosing_a_backend_leaves_the_environment_that_xla_reads_alone():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    before = getenv(b"QJAX_INSTRUCTION_SET")
    with backend("native", "changed"):
        assert getenv(b"QJAX_INSTRUCTION_SET") == before


def test_unknown_settings_are_errors(case):
    graph, x, _ = case
    with backend("fast"), pytest.raises(qjax.QjaxError, match="QJAX_BACKEND is 'fast'"):
        graph.replace()(x)
    with backend("", "mmx"), pytest.raises(qjax.QjaxError, match=r"QJAX_INSTRUCTION_SET is 'mmx'.*portable"):
        graph.replace()(x)


@pytest.fixture
def fresh_process():
    """Forgets what this process knows of the compiler."""
    caches = (library._host_macros, library._load_or_warn)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_xla_is_used_after_one_warning(compiler, fresh_process):
    with (
        environment(CXX=compiler),
        backend(""),
        pytest.warns(qjax.QjaxWarning, match=f"{compiler}.*Using XLA") as warnings,
    ):
        assert library.selected() is None
        assert library.selected() is None
    assert len(warnings) == 1
    with environment(CXX=compiler), pytest.raises(qjax.QjaxError, match=compiler):
        library.selected()


@pytest.mark.slow
def test_processes_that_start_together_share_one_build(kernels, tmp_path):
    command = [sys.executable, "-c", "from qjax.native import library; library.load()"]
    variables = {**os.environ, "QJAX_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen(command, env=variables) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    (built,) = (path for path in tmp_path.iterdir() if path.name != "lock")
    built.write_bytes(b"damaged")
    subprocess.run(command, env=variables, check=True)
    assert built.stat().st_size > 1000
