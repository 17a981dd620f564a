import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from training_cases import dense_params, labelled, mlp

import qjax
from qjax import export, training

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_tflite.py"


@pytest.mark.slow
def test_an_integer_file_learns_a_new_task_in_four_bits(tmp_path, monkeypatch, capsys):
    x, y = next(labelled(2000))
    net = qjax.trace(lambda p, x: jax.nn.softmax(mlp(p, x)), x[:1], params=dense_params(16, 24, 4))
    monkeypatch.chdir(tmp_path)
    export.save(net.freeze(training.calibrate(net, [x])), "old.tflite")
    np.savez("data.npz", x=x, y=y)
    arguments = "old.tflite data.npz new.tflite --weights int4 --learning-rate 0.01"
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments.split()])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    before, after = (float(line.split()[1].rstrip("%")) for line in capsys.readouterr().out.splitlines()[-2:])
    assert before < 60 and after > 85
    *layers, last = export.load("new.tflite").nodes
    assert last.op == "SOFTMAX"
    assert [np.abs(layer.inputs[1].data).max() for layer in layers] == [7, 7]
