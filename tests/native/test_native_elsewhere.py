"""Every instruction set, whatever this processor has: under qemu, under SIMDe, and under sanitizers."""

import platform
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from native_cases import FAMILIES, WITH_GRADIENTS, backend, network, run_on
from transformer_cases import CASES

from qjax.graph import Graph, fusion
from qjax.native import library, operators
from qjax.native.steps import Kind, Link, outline
from qjax.ops.registry import OPERATORS
from support import needs
from support.graphs import random_inputs, random_values

pytestmark = pytest.mark.slow

ARM = ("aarch64-linux-gnu-g++", "-static")
EMULATED = ("g++", "-DQJAX_EMULATED_INTRINSICS", "-Wno-psabi")
BUILDS = {
    "neon-dot": (*ARM, *library.INSTRUCTION_SETS["neon-dot"].flags),
    "neon": (*ARM, *library.INSTRUCTION_SETS["neon"].flags),
    "avx512-vnni": (*EMULATED, "-DQJAX_AVX512_VNNI"),
    "avx-vnni": (*EMULATED, "-DQJAX_AVX_VNNI"),
    "address-sanitizer": ("g++", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1"),
    "thread-sanitizer": ("g++", "-fsanitize=thread", "-O1"),
}


def message(backward, samples, arrays, results):
    """A case as driver.cc reads it, and the results that it should give."""
    header = np.array([backward, samples, len(results)], np.int32)
    parts = [np.asarray(a).tobytes() for a in (header, *arrays, *map(np.zeros_like, results))]
    return np.int64(len(parts)).tobytes() + b"".join(np.int64(len(p)).tobytes() + p for p in parts), results


def forward_case(rng, graph, batch):
    inputs = random_inputs(rng, graph, batch)
    with backend("xla"):
        links, stored = fusion.Run(graph.nodes, graph.inputs, graph.outputs, graph.arithmetic).links()
    arrays = [outline(links, [stored[tensor] for tensor in (*graph.inputs, *graph.outputs)])]
    arrays += [array for link in links for array in (link.step.numbers(), link.step.weights)]
    return message(0, batch, [*arrays, *inputs], jax.tree.leaves(run_on("xla", graph, *inputs)))


def backward_cases(rng, kernels, graph, batch=5):
    """This processor's results, which test_native_gradients.py holds to XLA's."""
    (node,) = graph.nodes
    step = operators.geometry(OPERATORS[node.op], node.call("tflm"))
    if step is None:
        return
    shapes = {Kind.MULTIPLY: ((2,), (batch, step.second_size)), Kind.TABLE: ((256,), (256,))}
    of_weights = [node.inputs[1].shape if node.op.endswith("CONV_2D") else (0,)] * 2
    weights, weights_result = shapes.get(step.kind, of_weights)
    sizes = (np.prod(step.input), step.second_size, node.output.size)
    x, second, y = (random_values(rng, (batch, size), node.output.dtype) for size in sizes)
    numbers = np.array([step.input_zero, 7, 3, 126], np.int32)
    arrays = [outline([Link(step, (0,), 1)], [0, 1]), numbers, random_values(rng, weights, np.float32)]
    arrays += [x, second, y, random_values(rng, y.shape, np.float32)]
    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in (x.shape, weights_result, (2 + step.output[2],))]
    yield message(1, batch, arrays, jax.ffi.ffi_call(kernels.target("qjax_gradient"), shapes)(*arrays))


def make_cases(kernels, seeds):
    rng = np.random.default_rng(seeds[0])
    sizes = [(12, 10, 29), (40, 24, 1), (40, 24, 2), (200, 40, 1)]
    found = [forward_case(rng, network(rng, side, channels), batch) for side, channels, batch in sizes]
    large = network(rng, 32, 8)
    for node in (node for node in large.nodes if node.op.endswith("CONV_2D")):
        found += backward_cases(rng, kernels, Graph(node.inputs[:1], node.outputs, [node]), 35)
    for seed in seeds:
        for family in FAMILIES:
            graph = family(rng, "uint8" if seed % 4 == 3 else "int8")
            found.append(forward_case(rng, graph, 3))
            if family in WITH_GRADIENTS:
                found += backward_cases(rng, kernels, graph)
        found += [forward_case(rng, family(rng, dtype), 3) for family, dtype in CASES]
    return found


@pytest.fixture(scope="module")
def cases(kernels):
    return make_cases(kernels, range(8))


@pytest.mark.parametrize("build", BUILDS)
def test_the_results_are_the_same(build, cases, kernels, tmp_path):
    command, runner = list(BUILDS[build]), ["qemu-aarch64"] if build.startswith("neon") else []
    for tool in (command[0], *runner):
        needs.program(tool)
    if build.startswith("avx") and not (
        platform.machine() == "x86_64" and Path("/usr/include/simde").is_dir()
    ):
        pytest.skip("no SIMDe headers (Debian's libsimde-dev)")
    if build.endswith("sanitizer"):
        command += library.INSTRUCTION_SETS[kernels.instruction_set].flags
    driver, source = tmp_path / "driver", Path(__file__).with_name("driver.cc")
    subprocess.run(
        [command[0], *library.FLAGS, *command[1:], "-pthread", "-I", library.SOURCES, source, "-o", driver],
        check=True,
    )
    done = subprocess.run([*runner, driver], input=b"".join(case for case, _ in cases), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    offset = 0
    for index, (_, results) in enumerate(cases):
        for expected in map(np.ravel, results):
            actual = np.frombuffer(done.stdout, expected.dtype, expected.size, offset)
            offset += expected.nbytes
            tolerance = 1e-5 * np.abs(expected).max(initial=0) if expected.dtype == np.float32 else 0
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=f"case {index}")
