"""The command line, on files as users bring them."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qjax import export
from qjax.graph import Graph, Node, Tensor
from support.command_line import RNG, U55, X, convolution, float_convolution, outputs_for
from support.graphs import random_values, single_operator
from support.oracles import assert_equal, tflm


def test_inspect(qjax):
    status, text, _ = qjax("inspect", "model.tflite")
    assert status == 0 and "int8[1, 4, 4, 3] scale 0.00392157 zero point -128" in text and "1 CONV_2D" in text
    assert json.loads(qjax("inspect", "model.tflite", "--json")[1])["inputs"][0]["name"] == "pixels"


def test_an_unknown_operator_with_a_hostile_name_stops_only_run(qjax):
    x, y = (Tensor(name, (1, 4, 4, 3), np.int8, 0.1, 0) for name in ("x", "\x1b[2J<script>"))
    export.save(Graph([x], [y], [Node("Mine\x1b[31m", [x], [y], {"custom_options": b""})]), "custom.tflite")
    results = [
        qjax("inspect", "custom.tflite"),
        qjax("check", "custom.tflite", *U55),
        qjax("run", "custom.tflite", "-i", "x.npy"),
    ]
    assert [status for status, *_ in results] == [0, 1, 2]
    assert all("Mine" in out + errors and "\x1b" not in out + errors for _, out, errors in results)


def test_check(qjax):
    assert qjax("check", "model.tflite", *U55)[0] == 0
    status, text, _ = qjax("check", "float.tflite", *U55, "--json")
    assert status == 1 and json.loads(text)["violations"][0]["op"] == "CONV_2D"


def test_run_and_emulate_give_tflms_integers(qjax):
    expected = tflm(convolution(), X)
    assert_equal(outputs_for(qjax, "x.npy", command=("emulate", *U55, "--compare")), expected)
    assert (
        json.loads(qjax("run", "model.tflite", "-i", "x.npy", "--json")[1])["outputs"][0]["values"]
        == expected.tolist()
    )
    assert qjax("convert", "model.tflite", *U55)[0] == 0
    assert_equal(outputs_for(qjax, "x.npy", command=("emulate",), model="model_vela.tflite"), expected)
    assert qjax("convert", "model.tflite", "-o", "model.cc")[0] == 0
    assert_equal(outputs_for(qjax, "x.npy", model="model.cc"), expected)


@pytest.mark.parametrize(
    "stored",
    [
        X,
        X[0],
        X[:, None],
        X.astype(">i4"),
        np.asfortranarray(X),
        X.astype(np.int64),
        ((X + 128.0) / 255).astype(">f8"),
    ],
    ids=["plain", "no batch", "stacked", "big-endian", "Fortran", "int64", "real"],
)
def test_arrays_in_any_layout(stored, qjax):
    np.save("a.npy", stored)
    np.savez_compressed("a.npz", images=stored, labels=np.arange(5))
    expected = tflm(convolution(), X[:1] if stored.ndim == 3 else X)
    assert_equal(outputs_for(qjax, "a.npy"), expected)
    assert_equal(outputs_for(qjax, "a.npz"), expected)


def test_several_inputs_go_by_name_or_in_order(qjax):
    a, b = (Tensor(name, (1, 4, 4, 3), np.int8, 0.1, 0) for name in "ab")
    graph = single_operator("SUB", [a, b], ("int8", 0.2, 0))
    export.save(graph, "two.tflite")
    np.save("b.npy", X[::-1])
    np.savez("named.npz", b=X[::-1], a=X)
    np.savez("unclear.npz", left=X, right=X)
    for files in ["x.npy", "b.npy"], ["named.npz"]:
        assert_equal(outputs_for(qjax, *files, model="two.tflite"), tflm(graph, X, X[::-1]))
    assert "use those names" in qjax("run", "two.tflite", "-i", "unclear.npz")[2]


def test_a_folder_of_images(qjax):
    Path("photos").mkdir()
    for index, image in enumerate(X):
        Image.fromarray((image.astype(int) + 128).astype(np.uint8)).save(f"photos/{index}.PNG")
    assert_equal(outputs_for(qjax, "photos"), tflm(convolution(), X))
    assert "pixels 0 to 255 stand for 0 to 1" in qjax("run", "model.tflite", "-i", "photos")[2]
    assert "--pixel-range" in qjax("run", "float.tflite", "-i", "photos")[2]
    Path("photos/broken.jpg").write_text("no picture")
    assert "broken.jpg" in qjax("run", "model.tflite", "-i", "photos")[2]


def test_a_streaming_model_keeps_its_state(qjax, zoo):
    path = zoo("tflm_keyword_svdf_int8")
    frames = random_values(RNG, (6, 96), np.int16)
    np.save("frames.npy", frames)
    assert_equal(outputs_for(qjax, "frames.npy", command=("run", "--stream"), model=path), tflm(path, frames))


def test_convert_quantizes_a_float_model(qjax):
    x = X / np.float32(128)
    np.save("data.npy", x)
    assert qjax("convert", "float.tflite", "--calibrate", "data.npy")[0] == 0
    graph = export.load("float_quantized.tflite")
    ours = graph.outputs[0].dequantize(tflm("float_quantized.tflite", graph.inputs[0].quantize(x)))
    np.testing.assert_allclose(ours, tflm(float_convolution(), x), atol=2 * graph.outputs[0].scale)
    assert "exists already" in qjax("convert", "float.tflite", "--calibrate", "data.npy")[2]


def test_the_advice_on_feedback_can_be_followed(qjax):
    x, state, mixed, after = (Tensor(name, (1, 4), np.float32) for name in ("x", "state", "mixed", "after"))
    nodes = [Node("TANH", [x], [mixed]), Node("MUL", [mixed, state], [after])]
    export.save(Graph([x, state], [after], nodes), "cell.tflite")
    np.savez("cell.npz", x=np.linspace(-1, 1, 64).reshape(-1, 4), state=np.linspace(0, 9, 64).reshape(-1, 4))
    command = ("convert", "cell.tflite", "--calibrate", "cell.npz", "-o", "out.tflite")
    assert "--feedback 1:0" in qjax(*command)[2]
    for feedback, shared in (("1:0", True), ("none", False)):
        status, _, errors = qjax(*command, "--feedback", feedback)
        graph = export.load("out.tflite")
        assert (status, errors) == (0, "")
        assert (graph.inputs[1].scale == graph.outputs[0].scale) == shared


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


BAD_DATA = {
    "too wide": (lambda f: np.save(f, X.astype(np.int16) * 2), "whole numbers from -128 to 127"),
    "shape": (lambda f: np.save(f, X[..., :2]), r"needs (4, 4, 3)"),
    "empty": (lambda f: np.save(f, X[:0]), "no sample"),
    "NaN": (lambda f: np.save(f, np.where(X > 100, np.nan, X)), "NaN, first at"),
    "text": (lambda f: np.save(f, X.astype(str)), "must hold real numbers"),
    "objects": (lambda f: np.save(f, np.array([Trap()])), "pickled"),
    "archived objects": (lambda f: np.savez(f, x=np.array([Trap()])), "pickled"),
    "pickle": (lambda f: pickle.dump(Trap(), f), "pickled"),
    "cut short": (lambda f: f.write(Path("x.npy").read_bytes()[:-9]), "damaged"),
    "absurd": (
        lambda f: np.lib.format.write_array_header_1_0(
            f, {"descr": "|i1", "fortran_order": False, "shape": (2**50, 4, 4, 3)}
        ),
        "damaged",
    ),
}


@pytest.mark.parametrize("kind", BAD_DATA)
def test_bad_data_is_one_message(kind, qjax):
    write, message = BAD_DATA[kind]
    with open("bad.npy", "wb") as file:
        write(file)
    status, _, errors = qjax("run", "model.tflite", "-i", "bad.npy", "-o", "y.npz")
    assert (status, errors.count("\n")) == (2, 1) and message in errors
    assert not Path("y.npz").exists() and not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect missing.tflite", "missing.tflite"),
        ("inspect x.npy", "x.npy"),
        ("check model.tflite", "ethos-u55-128"),
        ("check model.tflite --target ethos-u56", "ethos-u65-512"),
        ("run model.tflite", "--input"),
        ("run model.tflite -i x.npy -o x.npy", "also read"),
        ("run model.tflite -i x.npy -o y.csv", ".npz"),
        ("run model.tflite -i x.npy -o nowhere/y.npz", "cannot write"),
        ("convert model.tflite -o model.tflite", "also read"),
        ("convert model.tflite -o model.pt", ".onnx"),
        ("convert model.tflite --calibrate x.npy", "quantized already"),
        ("report model.tflite --target ethos-u55-128 -o page.pdf", ".html"),
        ("convert float.tflite --calibrate x.npy --feedback 1=1", "INPUT:OUTPUT"),
        ("convert model.tflite --target ethos-u55-128 --qdq", "--qdq is for"),
        ("convert model.tflite --target ethos-u55-128 -i x.npy", "for a .cc file"),
        ("frobnicate", "No such command"),
    ],
)
def test_mistakes_exit_with_two_and_change_nothing(arguments, message, qjax):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, errors = qjax(*arguments.split())
    assert status == 2 and message in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_report(qjax):
    assert json.loads(qjax("report", "model.tflite", *U55, "--json")[1])["cycles"] > 0
    assert qjax("report", "model.tflite", *U55, "-i", "x.npy", "-o", "report.html")[0] == 0
    assert "Measured on 5 samples" in Path("report.html").read_text()


def test_the_installed_command_prints_no_traceback(tmp_path):
    done = subprocess.run(
        [Path(sys.executable).with_name("qjax"), "inspect", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 2 and done.stderr.startswith("error:") and "Traceback" not in done.stderr


def test_a_board_on_the_command_line(qjax):
    Path("board.ini").write_text("# Mine\n[Memory_Mode.Mine]\nconst_mem_area=Axi0\n", encoding="utf-8-sig")
    status, _, errors = qjax("convert", "model.tflite", *U55, "--sram", "1K")
    assert status == 2 and "at most 1024" in errors and not Path("model_vela.tflite").exists()
    status, text, errors = qjax(
        "convert", "model.tflite", *U55, "--sram", "64K", "--config", "board.ini", "--json"
    )
    written = json.loads(text)
    assert (status, written["verdict"]["status"], written["footprint"]["model_in"]) == (0, "equal", "SRAM")
    assert "equal" in errors
    assert "compiled by Vela for ethos-u55-128\nnothing on the CPU" in qjax("inspect", "model_vela.tflite")[1]
    options = [["--sram", "64K"], ["--sram", "1K"], ["--target", "ethos-u55-64"]]
    assert [qjax("check", "model_vela.tflite", *each)[0] for each in options] == [0, 1, 1]
    assert qjax("convert", "model_vela.tflite", "-o", "board.cc", "-i", "x.npy")[0] == 0
    assert Path("board_self_test.cc").exists()


def test_emulating_by_operator_claims_no_comparison(qjax):
    text = qjax("emulate", "model.tflite", "--target", "ethos-n78", "--compare")[1]
    assert "not compared" in text and "no output differs" not in text


def test_a_header_that_holds_the_model_is_not_overwritten(qjax):
    array = "const unsigned char model[] = {" + ", ".join(map(hex, Path("model.tflite").read_bytes())) + "};"
    for name in ("model.h", "model.cc"):
        Path(name).write_text(array)
    status, _, errors = qjax("convert", "model.h", "--output", "model.cc")
    assert status == 2 and "also read" in errors and Path("model.h").read_text() == array


def test_escape_codes_in_a_path_stay_text(qjax):
    commands = [
        ("convert", "model.tflite", "-o", "a\x1b[2J.tflite"),
        ("run", "model.tflite", "-i", "x.npy", "-o", "b\x1b[2J.npz"),
        ("inspect", "c\x1b]0;title\x07"),
        ("inspect", "model.tflite", "d\x1b]0;title\x07"),
    ]
    for command in commands:
        printed = "".join(qjax(*command)[1:])
        assert "\x1b" not in printed and "\\x1b" in printed


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM to catch")
def test_sigterm_stops_vela(qjax, monkeypatch):
    """This Vela sends the signal itself, and would then sleep for a minute."""
    Path("fake/ethosu/vela").mkdir(parents=True)
    Path("fake/ethosu/__init__.py").touch()
    Path("fake/ethosu/vela/__main__.py").write_text(
        f"import os, time\nopen({str(Path('pid').resolve())!r}, 'w').write(str(os.getpid()))\n"
        "os.kill(os.getppid(), 15)\ntime.sleep(60)"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("fake").resolve()))
    assert qjax("convert", "model.tflite", *U55)[0] == 143
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
