"""`qjax eval`, and `qjax run --tensor`."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qjax import export
from qjax.cli import labels
from qjax.cli.inputs import DataSet
from qjax.cli.values import Reading
from qjax.errors import QjaxError
from qjax.graph import Graph, Node, Tensor
from support.graphs import random_values, single_operator
from support.oracles import assert_equal, tflm

RNG = np.random.default_rng(1)
X = random_values(RNG, (12, 2, 2, 3), np.int8)
WEIGHTS = random_values(RNG, (3, 12), np.int8)
REAL = (X + np.float32(128)) / 255
PIXELS = Tensor("pixels", (1, 2, 2, 3), np.int8, 1 / 255, -128)


def classifier(scale=None):
    """In float, or with outputs of that scale."""
    if scale is None:
        inputs = [
            Tensor("x", PIXELS.shape, np.float32),
            Tensor.constant("w", WEIGHTS / 100, np.float32),
            None,
        ]
        return single_operator("FULLY_CONNECTED", inputs, ("float32",))
    weights = Tensor.constant("w", WEIGHTS, scale=0.01)
    return single_operator("FULLY_CONNECTED", [PIXELS, weights, None], ("int8", scale, 0))


@pytest.fixture
def evaluate(qjax):
    for name, scale in ("fine", 0.05), ("coarse", 2), ("float", None):
        export.save(classifier(scale), f"{name}.tflite")
    np.save("x.npy", X)

    def run(*arguments):
        status, text, errors = qjax("eval", *arguments, "--json")
        assert status == 0, errors
        return json.loads(text)["files"]

    return run


def test_the_figures_are_those_of_tflms_outputs(evaluate, qjax, monkeypatch):
    monkeypatch.setattr("qjax.cli.running.LARGEST_BATCH", 5)
    wanted, truth = tflm(classifier(), REAL), np.arange(12) % 3
    np.savez("data.npz", images=X, labels=truth)
    command = ("fine.tflite", "coarse.tflite", "-i", "data.npz", "--labels", "data.npz")
    rows = evaluate(*command, "--reference", "float.tflite")
    for row, scale in zip(rows, (0.05, 2), strict=True):
        found = tflm(classifier(scale), X) * scale
        noise = np.square(found - wanted).mean(0)
        assert row["db"] == pytest.approx(10 * np.log10(wanted.var(0).sum() / noise.sum()), abs=0.01)
        assert row["worst_db"] == pytest.approx(10 * np.log10(wanted.var(0) / noise).min(), abs=0.01)
        assert row["agreement"] == np.mean(found.argmax(1) == wanted.argmax(1))
        assert (row["score"], row["float_score"]) == tuple(
            np.mean(y.argmax(1) == truth) for y in (found, wanted)
        )
    # These weights are not rounded, so each file's float twin is the reference.
    table = qjax("eval", *command)[1].splitlines()
    for line, row in zip(table[1:3], rows, strict=True):
        assert line.split()[:2] == [row["file"], f"{row['db']:.1f}"] and f"{row['score']:.1%}" in line


def test_subfolders_are_labels(evaluate, qjax):
    chosen = tflm(classifier(), REAL).argmax(1)
    truth, names = np.where(np.arange(12) < 9, chosen, (chosen + 1) % 3), ["c10", "c2", "c1"]
    for name in names:
        Path("photos", name).mkdir(parents=True)
    for index, (x, label) in enumerate(zip(X, truth, strict=True)):
        Image.fromarray((x.astype(int) + 128).astype(np.uint8)).save(f"photos/{names[label]}/{index}.png")
    Path("classes.txt").write_text("\n".join(names))
    command = ("float.tflite", "-i", "photos", "--pixel-range", 0, 1)
    assert evaluate(*command, "--classes", "classes.txt")[0]["score"] == 0.75
    assert evaluate(*command)[0]["score"] == np.mean(2 - truth == chosen)
    Path("photos/c11").mkdir()
    assert "--classes" in qjax("eval", *command)[2]


LABELS = {
    "numbers": "2\n0\n1\n0\n",
    "NumPy's": "2.000e+00\n0.000e+00\n1.000e+00\n0.000e+00\n",
    "one line": "2,0,1,0",
    "title and header": "My labels\n\nlabel\n2\n0\n1\n0",
    "names": "kind\nsea lion\ncat\ndog\ncat",
    "one-hot": "a;b;c\n0;0;1\n1;0;0\n0;1;0\n1;0;0",
    "counted": ",0\n0,2\n1,0\n2,1\n3,0",
    "by file": "file,label,note\nd.npy,cat,x\nz.npy,cat,x\nc,dog,x\ndata/b.npy,cat,x\na.npy,sea lion,x",
    "by file with spaces": "d.npy 0\nc.npy 1\nb.npy 0\na.npy 2",
}


def labels_in(text, folder):
    (folder / "data").mkdir()
    for name, x in zip("abcd", X, strict=False):
        np.save(folder / "data" / name, x)
    (folder / "y.csv").write_text(text)
    data = DataSet([folder / "data"], [PIXELS], Reading())
    return labels.from_file(folder / "y.csv", data, labels.Classes(3, None))


@pytest.mark.parametrize("kind", LABELS)
def test_labels_as_text(kind, tmp_path):
    found = labels_in(LABELS[kind], tmp_path)
    assert (found.argmax(1) if kind == "one-hot" else found).tolist() == [2, 0, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2\n0\n1", "3 labels"),
        ("2\n0\n1\n0\n1", "5 labels"),
        ("2\n0.5\n1\n0", "whole number"),
        ("2\noops\n1\n0", "oops"),
        ("a.npy,1\nb.npy,1\nc.npy,1\ne.npy,1", "one row for d.npy"),
        ("cat\ndog\ncat\ndog", "--classes"),
    ],
)
def test_doubtful_labels_are_refused(text, message, tmp_path):
    with pytest.raises(QjaxError, match=message):
        labels_in(text, tmp_path)


def test_one_probability_is_two_classes(evaluate):
    graph = single_operator("LOGISTIC", [Tensor("x", (1, 1), np.float32)], ("float32",))
    export.save(graph, "binary.tflite")
    Path("x.csv").write_text("-2\n-0.1\n0.1\n3")
    np.save("y.npy", [0, 1, 1, 1])
    assert evaluate("binary.tflite", "-i", "x.csv", "--labels", "y.npy")[0]["score"] == 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("float.tflite -i x.npy", "--reference FILE or --labels"),
        ("float.tflite -i x.npy --labels y.npy", "classes 0 to 2"),
        ("fine.tflite -i x.npy --reference model.tflite", "for model.tflite"),
    ],
)
def test_mistakes_in_eval(arguments, message, evaluate, qjax):
    np.save("y.npy", np.arange(12))
    status, _, errors = qjax("eval", *arguments.split())
    assert status == 2 and message in errors


def test_run_gives_inner_tensors(qjax):
    names = ("a", "b", "inner/relu", "y")
    a, b, inner, y = (Tensor(name, PIXELS.shape, np.int8, 0.1 * (i + 1), i) for i, name in enumerate(names))
    first = Node("RELU", [b], [inner])
    graph = Graph([a, b], [y], [first, Node("ADD", [a, inner], [y])])
    export.save(graph, "two.tflite")
    np.savez("ab.npz", a=X, b=X[::-1])
    command = ("run", "two.tflite", "-i", "ab.npz", "--tensor")
    expected = tflm(Graph([b], [inner], [first]), X[::-1])
    assert qjax(*command, "inner/relu", "-o", "t.npy")[0] == 0
    assert_equal(np.load("t.npy"), expected)
    assert qjax(*command, "y", "--tensor", "inner/relu", "-o", "t.npz")[0] == 0
    assert_equal(np.load("t.npz")["inner/relu"], expected)
    assert_equal(np.load("t.npz")["y"], tflm(graph, X, X[::-1]))
    status, _, errors = qjax(*command, "inner/rleu")
    assert status == 2 and "inner/relu" in errors
