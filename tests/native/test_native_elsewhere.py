"""Every instruction set, whatever this processor has: under qemu, under SIMDe, and under sanitizers."""

import platform
import subprocess
from pathlib import Path

import gradient_cases
import jax
import numpy as np
import pytest
from native_cases import FAMILIES, backend, network, run_on
from transformer_cases import CASES

from qjax.graph import fusion
from qjax.native import library
from qjax.native.steps import outline
from support import needs
from support.graphs import random_inputs

pytestmark = pytest.mark.slow

ARM = ("aarch64-linux-gnu-g++", "-static")
EMULATED = ("g++", "-DQJAX_EMULATED_INTRINSICS", "-Wno-psabi", "-O1")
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


def backward_case(rng, kernels, graph, batch=5):
    """This processor's results, which test_native_gradients.py holds to XLA's."""
    call = gradient_cases.native_call(*gradient_cases.trainable(rng, graph, batch))
    header, cotangent, *stored = call.arguments
    # Whole numbers have one sum in any order, and the order depends on the lanes and the threads.
    arguments = [header, rng.integers(-3, 9, cotangent.shape).astype(np.float32), *stored]
    results = jax.ffi.ffi_call(kernels.target("qjax_gradient"), call.results)(*arguments)
    return message(1, batch, arguments, results)


def make_cases(kernels, seeds):
    rng = np.random.default_rng(seeds[0])
    sizes = [(12, 10, 29), (40, 24, 1), (40, 24, 2), (200, 40, 1)]
    found = [forward_case(rng, network(rng, side, channels), batch) for side, channels, batch in sizes]
    found += [backward_case(rng, kernels, graph, 35) for graph in gradient_cases.large(rng)]
    for seed in seeds:
        for family in FAMILIES:
            graph = family(rng, "uint8" if seed % 4 == 3 else "int8")
            found.append(forward_case(rng, graph, 3))
        found += [forward_case(rng, family(rng, dtype), 3) for family, dtype in CASES]
        for family in gradient_cases.FAMILIES:
            found.append(backward_case(rng, kernels, family(rng, gradient_cases.TYPES[seed % 3])))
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
