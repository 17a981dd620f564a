import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import qjax
from qjax import export

EXAMPLE = Path(__file__).parents[2] / "examples" / "transfer.py"
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


def pretrained(p, x):
    x = jax.lax.conv_general_dilated(x, p["conv"], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return jax.nn.softmax(jax.nn.relu(x).mean((1, 2)) @ p["head"])


@pytest.mark.slow
def test_from_a_file_and_a_folder_to_c_files(tmp_path, monkeypatch, capsys, rng):
    monkeypatch.chdir(tmp_path)
    params = {"conv": rng.normal(0, 0.3, (3, 3, 3, 8)), "head": rng.normal(size=(8, 10))}
    net = qjax.trace(pretrained, np.zeros((1, 16, 16, 3), np.float32), params=params)
    export.save(net.source.graph, "old.tflite")
    for name, colour in COLOURS.items():
        Path("pictures", name).mkdir(parents=True)
        for index in range(10):
            pixels = np.uint8(colour + rng.integers(-40, 40, (12, 12, 3)))
            Image.fromarray(pixels).save(f"pictures/{name}/{index}.png")
    arguments = "old.tflite pictures new.cc --range -1 1 --size 8 --steps 50"
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments.split()])
    script = runpy.run_path(str(EXAMPLE), run_name="__main__")

    assert "classes: blue, green, red" in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("new*")} == {"new.cc", "new.h", "new_self_test.cc"}
    x = (
        script["graph"]
        .inputs[0]
        .quantize(np.ones((3, 8, 8, 3)) * np.array([*COLOURS.values()])[:, None, None] / 127.5 - 1)
    )
    assert export.emulate("new.cc", "ethos-u55-128")(x).argmax(axis=1).tolist() == [0, 1, 2]
    assert len(EXAMPLE.read_text().splitlines()) < 60
