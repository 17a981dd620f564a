import numpy as np
import pytest

from qjax import export
from qjax.cli import main
from support.command_line import X, convolution, float_convolution


@pytest.fixture
def qjax(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with a model and data, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    export.save(convolution(), "model.tflite")
    export.save(float_convolution(), "float.tflite")
    np.save("x.npy", X)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
