"""What all formats share: options, refusals and atomic writes."""

import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest

from qjax import QjaxError, export
from qjax.export.saving import OPTIONS
from qjax.graph import Graph, Node, Tensor
from support import needs
from support.graphs import indices

KILLED_WHILE_WRITING = """
import os, pickle, signal, sys
from qjax import export
graph = pickle.load(sys.stdin.buffer)
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
export.save(graph, sys.argv[1])
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("suffix", OPTIONS)
def test_a_full_disk_leaves_the_old_files_whole(classifier, streaming, tmp_path, suffix):
    resource = pytest.importorskip("resource", reason="Windows has no limit on the size of a file")
    path = tmp_path / f"model{suffix}"
    export.save(streaming, path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    # A header fits in the room that is left, and its array does not.
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096 if suffix == ".cc" else 512, limits[1]))
    try:
        with pytest.raises(QjaxError, match=f"cannot write .*model{suffix}: File too large"):
            export.save(classifier, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", [".cc", pytest.param(".tosa", marks=pytest.mark.slow)])
def test_a_kill_leaves_the_old_files_whole(classifier, streaming, tmp_path, suffix):
    needs.posix("SIGKILL")
    export.save(streaming, tmp_path / f"model{suffix}")
    before = contents(tmp_path)
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path / f"model{suffix}"]
    assert subprocess.run(command, input=pickle.dumps(classifier)).returncode == -signal.SIGKILL
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("suffix", OPTIONS)
def test_saving_twice_gives_the_same_bytes(streaming, tmp_path, suffix):
    files = []
    for _ in range(2):
        export.save(streaming, tmp_path / f"model{suffix.upper()}")
        files.append(contents(tmp_path))
    assert files[0] == files[1]


@pytest.mark.parametrize("suffix", [".tosa", ".onnx"])
def test_all_refusals_come_at_once_and_nothing_is_written(tmp_path, suffix):
    x, best, other, y = (Tensor(name, (1, 4), np.int8, 0.1, 0) for name in ("x", "best\x1b[2J", "other", "y"))
    nodes = [
        Node("TOPK_V2", [x, indices(4)], [best, Tensor("places", (1, 4), np.int32)], source="model.py:7"),
        Node("ADD", [best, x], [other]),
        Node("MyKernel", [other], [y], {"custom_options": b""}),
    ]
    with pytest.raises(QjaxError, match="cannot express TOPK_V2, MyKernel:") as raised:
        export.save(Graph([x], [y], nodes), tmp_path / f"model{suffix}")
    assert "TOPK_V2 at model.py:7 best?[2J" in str(raised.value)
    assert not contents(tmp_path)


def test_stablehlo_refuses_an_unknown_operator(tmp_path):
    x, y = (Tensor(name, (1, 4), np.int8, 0.1, 0) for name in "xy")
    with pytest.raises(QjaxError, match="StableHLO cannot express MyKernel"):
        export.save(
            Graph([x], [y], [Node("MyKernel", [x], [y], {"custom_options": b""})]), tmp_path / "m.stablehlo"
        )


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("model.pb", {}, "must be one of .tflite, .tosa, .onnx, .stablehlo, .cc"),
        ("model.tosa", {"qdq": True}, "no option 'qdq'; it has integer_io"),
        ("model.stablehlo", {"platforms": ["npu"]}, "must be some of cpu"),
        ("missing/model.cc", {}, "cannot write .*missing/model.h: No such file"),
    ],
)
def test_bad_arguments_are_named(classifier, tmp_path, file, options, message):
    with pytest.raises(QjaxError, match=message):
        export.save(classifier, tmp_path / file, **options)
    assert not contents(tmp_path)


def test_a_missing_package_is_named_with_its_command(classifier, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(QjaxError, match="python -m pip install onnx"):
        export.save(classifier, tmp_path / "model.onnx")
