"""`.cc` files: compiled by g++, read back, and run in TFLM with the arena that they state."""

import dataclasses
import re
import subprocess
import sys

import numpy as np
import pytest

from qjax import QjaxError, QjaxWarning, export
from qjax.export import tflite
from qjax.export.c_source.operators import REGISTRATIONS
from qjax.graph import Graph, Node, Tensor
from support import board, needs, oracles
from support.arithmetic import Draw, side_by_side
from support.graphs import random_inputs
from support.references import USES, in_tflm
from support.zoo import zoo_names

PROGRAM = """
#include <stdio.h>
#include "model.h"
enum { kTfLiteOk };
struct Resolver { %s } resolver;
template <class T> void put(const T& value) { fwrite(&value, sizeof value, 1, stdout); }
int main() {
  if ((uintptr_t)model_data %% 16 || !MODEL_ADD_OPERATORS(resolver)) return 1;
  %s
}
"""

IN_ARENA = """
import os, pathlib, sys
from tflite_micro.python.tflite_micro import runtime
for path, size in zip(sys.argv[1::2], sys.argv[2::2]):
    print(path, flush=True)
    kept = runtime.Interpreter.from_bytes(pathlib.Path(path).read_bytes(), arena_size=int(size))
    globals()[path] = kept
os._exit(0)
"""


def printed(
    folder, statements, methods=("AddAdd", "AddConv2D", "AddFullyConnected", "AddMean", "AddSoftmax")
):
    """What a program writes that is linked with `model.cc`."""
    resolver = " ".join(f"int {method}() {{ return kTfLiteOk; }}" for method in methods)
    (folder / "main.cc").write_text(PROGRAM % (resolver, statements))
    flags = ["-std=c++11", "-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs"]
    subprocess.run(
        [needs.program("g++"), *flags, "main.cc", "model.cc", "-o", "main"], cwd=folder, check=True
    )
    return subprocess.run([folder / "main"], capture_output=True, check=True).stdout


def macro(header, name):
    return int(re.search(rf"_{name} (\d+)", header.read_text())[1])


def allocates(*files_and_sizes):
    needs.tflm()
    command = [sys.executable, "-P", "-c", IN_ARENA, *map(str, files_and_sizes)]
    return subprocess.run(command, capture_output=True, text=True)


def stated_arena(graph, folder, name="model"):
    export.save(graph, folder / f"{name}.cc")
    (folder / f"{name}.tflite").write_bytes(tflite.write(graph))
    return folder / f"{name}.tflite", macro(folder / f"{name}.h", "ARENA_SIZE")


def test_a_program_gets_the_model_its_formats_and_its_test_vectors(classifier, rng, tmp_path):
    (x,) = random_inputs(rng, classifier, 3)
    export.save(classifier, tmp_path / "model.cc", test_inputs=x, section=".rodata.nn")
    output = printed(
        tmp_path,
        "put(model_data); put(model_test_input_0); put(model_test_output_0); put(MODEL_INPUT_0_SCALE);"
        "int shape[] = MODEL_INPUT_0_SHAPE; put(shape); put(-MODEL_OUTPUT_0_ZERO_POINT); put(MODEL_OPERATOR_COUNT);",
    )
    model = output[: macro(tmp_path / "model.h", "DATA_SIZE")]
    facts = np.float32(0.02).tobytes() + np.int32([1, 6, 6, 4, 128, 5]).tobytes()
    assert output == model + x.tobytes() + oracles.tflm(model, x).tobytes() + facts
    oracles.assert_equal(export.load(tmp_path / "model.cc")(x), oracles.tflm(classifier, x))
    subprocess.run(["gcc", "-Wall", "-Werror", "-fsyntax-only", "-x", "c", tmp_path / "model.h"], check=True)


def test_names_stay_text(classifier, tmp_path):
    name = 'a"\\\n*/ #error ??/ \u00e9\u202e %s \0 1\\'
    graph = classifier.with_tensors(
        {classifier.inputs[0]: dataclasses.replace(classifier.inputs[0], name=name)}
    )
    export.save(graph.replace(name=name, description=name), tmp_path / "model.cc")
    assert printed(tmp_path, "put(MODEL_INPUT_0_NAME);") == name.encode() + b"\0"


def test_float_vectors_keep_their_bits(tmp_path):
    x, y = (Tensor(name, (1, 5), np.float32) for name in "xy")
    values = np.float32([[1 / 3, -0.0, 1e-30, np.inf, -3e38]])
    export.save(Graph([x], [y], [Node("NEG", [x], [y])]), tmp_path / "model.cc", test_inputs=values)
    assert printed(tmp_path, "put(model_test_output_0);", ["AddNeg"]) == (-values).tobytes()


def test_vectors_of_a_streaming_model_are_consecutive_frames(streaming, rng, tmp_path):
    (x,) = random_inputs(rng, streaming, 4)
    export.save(streaming, tmp_path / "model.cc", test_inputs=x // 4)
    methods = ["AddAdd", "AddAssignVariable", "AddReadVariable", "AddVarHandle"]
    assert (
        printed(tmp_path, "put(model_test_output_0);", methods) == oracles.tflm(streaming, x // 4).tobytes()
    )
    assert macro(tmp_path / "model.h", "RESOURCE_VARIABLE_COUNT") == 1


def test_a_compiled_model_lists_the_npu_and_fits_its_plan(classifier, rng, tmp_path):
    (x,) = random_inputs(rng, classifier, 2)
    export.compile(classifier, tmp_path / "model.cc", "ethos-u55-128", test_inputs=x)
    (tmp_path / "board.tflite").write_bytes(printed(tmp_path, "put(model_data);", ["AddEthosU"]))
    compiled = export.load(tmp_path / "board.tflite")
    oracles.assert_equal(export.emulate(compiled)(x), oracles.tflm(classifier, x))
    planned = max(t.offset + t.size * t.dtype.itemsize for t in compiled.tensors if t.offset is not None)
    assert planned + 1024 < macro(tmp_path / "model.h", "ARENA_SIZE") < planned + 4096


def test_a_header_of_another_model_does_not_compile(classifier, streaming, tmp_path):
    export.save(streaming, tmp_path / "model.cc")
    header = (tmp_path / "model.h").read_bytes()
    export.save(classifier, tmp_path / "model.cc")
    (tmp_path / "model.h").write_bytes(header)
    done = subprocess.run(
        [needs.program("g++"), "-fsyntax-only", tmp_path / "model.cc"], capture_output=True, text=True
    )
    assert done.returncode and "written for another model" in done.stderr


def test_the_arena_is_enough(classifier, streaming, rng, tmp_path):
    graphs = [classifier, streaming]
    for use in USES:
        if in_tflm(*use) and use[1] in ("int8", "int16", "int16,int8>int16") and use[0] in REGISTRATIONS:
            graphs.append(side_by_side([Draw(rng, *use) for _ in range(4)])[0])
    done = allocates(*(x for i, graph in enumerate(graphs) for x in stated_arena(graph, tmp_path, f"m{i}")))
    assert done.returncode == 0, (graphs[len(done.stdout.split()) - 1].nodes[0].op, done.stderr)
    assert allocates(tmp_path / "m0.tflite", 1024).returncode


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo_names("[!o]*_[if1][nl6]*"))
def test_the_arena_of_a_real_model_is_enough_and_close(zoo, name, tmp_path):
    graph = export.load(zoo(name))
    model, size = stated_arena(graph, tmp_path)
    done = allocates(model, size)
    assert done.returncode == 0, done.stderr
    # These kernels do not keep Helium's sum of weights for each unit of a dense layer.
    units = sum(node.inputs[1].shape[0] for node in graph.nodes if node.op == "FULLY_CONNECTED")
    assert allocates(model, max((size - 4 * units) // 2, 1024)).returncode


def test_what_tflm_lacks_is_refused(rng, tmp_path):
    graph, _ = side_by_side([Draw(rng, op, "float32") for op in ("GELU", "ADD", "POW")])
    with pytest.raises(QjaxError, match="has no 'GELU', 'POW'"):
        export.save(graph, tmp_path / "model.cc")
    graph, _ = side_by_side([Draw(rng, "CONV_2D", "uint8")])
    with pytest.raises(QjaxError, match="arithmetic='tflm'"):
        export.save(graph.replace(arithmetic="litert"), tmp_path / "model.cc")
    assert not list(tmp_path.iterdir())
    with pytest.warns(QjaxWarning, match="no uint8 kernels for CONV_2D"):
        export.save(graph, tmp_path / "model.cc")


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("model.cc", {"name": "9 lives"}, "C identifier"),
        ("model.cc", {"section": '")'}, "linker section"),
        ("model.cc", {"test_inputs": np.zeros((1, 3), np.int8)}, "must have shape"),
        ("model.cc", {"test_inputs": np.zeros((0, 6, 6, 4), np.int8)}, "empty batch"),
        ('mo"del.cc', {}, "cannot include"),
        ("own.cc", {}, "qjax did not write it"),
    ],
)
def test_bad_arguments_write_nothing(classifier, tmp_path, file, options, message):
    (tmp_path / "own.h").write_text("mine")
    with pytest.raises(QjaxError, match=message):
        export.save(classifier, tmp_path / file, **options)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"own.h": "mine"}


def test_any_file_name_gives_identifiers(classifier, tmp_path):
    export.save(classifier, tmp_path / "3 caf\u00e9s.v2.cc")
    subprocess.run([needs.program("g++"), "-fsyntax-only", tmp_path / "3 caf\u00e9s.v2.cc"], check=True)
    assert "model_3_caf_s_v2_data" in (tmp_path / "3 caf\u00e9s.v2.h").read_text()


@pytest.mark.parametrize(
    ("name", "largest_need"),
    [
        ("mlperf_kws_dscnn_int8", 27_348),
        ("mlperf_resnet8_int8", 55_028),
        ("mlperf_ad_autoencoder_int8", 9_268),
        ("arm_kws_dscnn_s_16x8", 41_524),
    ],
)
def test_the_arena_covers_what_a_cortex_m55_was_measured_to_need(zoo, name, largest_need, tmp_path):
    assert largest_need <= stated_arena(export.load(zoo(name)), tmp_path)[1] <= 1.5 * largest_need


def dense(units, dtype="int8", scale=0.01):
    x, y = Tensor("x", (1, 4), dtype, 0.1, 0), Tensor("y", (1, units), dtype, 0.1, 0)
    weights = Tensor.constant("w", np.ones((units, 4)), np.int8, scale=scale)
    return Graph([x], [y], [Node("FULLY_CONNECTED", [x, weights, None], [y])])


def test_the_arena_has_room_for_heliums_sums_of_weights(tmp_path):
    # For each unit: its output, and the int32 sum.
    assert 5 * 2000 < stated_arena(dense(2000), tmp_path)[1] < 6 * 2000


def test_the_arena_has_room_to_unpack_int4_weights(tmp_path):
    graph = dense(2000)
    weights = graph.nodes[0].inputs[1]
    packed = graph.with_tensors({weights: dataclasses.replace(weights, file_type="INT4")})
    model, size = stated_arena(packed, tmp_path)
    assert size > weights.size and allocates(model, size).returncode == 0


def complaints(folder, *flags):
    command = [needs.program("g++"), "-std=c++11", "-fsyntax-only", *flags, "model.cc"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr


def test_the_header_stops_kernels_that_would_compute_it_wrongly(tmp_path):
    kernel = tmp_path / "tflm/tensorflow/lite/micro/kernels/fully_connected.h"
    kernel.parent.mkdir(parents=True)
    with pytest.warns(QjaxWarning, match="stops a build with CMSIS-NN"):
        export.save(dense(2, "int16", [0.01, 0.02]), tmp_path / "model.cc")
    kernel.write_text("namespace tflite { struct OpDataFullyConnected { int output_shift; }; }")
    assert "too old" in complaints(tmp_path, "-Itflm")
    kernel.write_text("namespace tflite { struct OpDataFullyConnected { bool is_per_channel; }; }")
    assert not complaints(tmp_path, "-Itflm")
    assert "CMSIS-NN does not compute" in complaints(tmp_path, "-Itflm", "-DCMSIS_NN")


def test_side_files_that_qjax_did_not_write_are_kept(classifier, rng, tmp_path):
    (x,) = random_inputs(rng, classifier, 1)
    export.save(classifier, tmp_path / "model.cc", test_inputs=x)
    export.save(classifier, tmp_path / "model.cc")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.cc", "model.h"]
    for name in ("model_self_test.cc", "model.h"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(QjaxError, match=f"{name} exists and qjax did not write it"):
            export.save(classifier, tmp_path / "model.cc", test_inputs=x)
        assert (tmp_path / name).read_text() == "mine"


@pytest.mark.slow
def test_the_self_test_passes_twice_with_state_and_finds_a_wrong_output(streaming, rng, tmp_path):
    (x,) = random_inputs(rng, streaming, 4)
    export.save(streaming, tmp_path / "model.cc", test_inputs=x // 4)
    assert board.self_test(tmp_path) is None
    source = (tmp_path / "model.cc").read_text()
    wrong = re.sub(
        r"(test_output_0.*?{\s*{\s*)(-?\d+)", lambda m: f"{m[1]}{int(m[2]) ^ 1}", source, flags=re.S
    )
    (tmp_path / "model.cc").write_text(wrong)
    assert board.self_test(tmp_path) == "output 0 differs"


@pytest.mark.slow
def test_the_self_test_of_a_float_model_passes(rng, tmp_path):
    x, y = (Tensor(name, (1, 50), np.float32) for name in "xy")
    graph = Graph([x], [y], [Node("SOFTMAX", [x], [y])])
    export.save(graph, tmp_path / "model.cc", test_inputs=rng.standard_normal((4, 50), np.float32))
    assert board.self_test(tmp_path) is None
