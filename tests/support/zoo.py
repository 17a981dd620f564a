"""Third-party models, from the folder that QJAX_ZOO names. Tests that need them skip where it is missing."""

import os
from pathlib import Path

import pytest

ZOO = Path(os.environ.get("QJAX_ZOO", Path(__file__).parents[3] / "shared" / "zoo"))


def zoo_path(name):
    if not ZOO.is_dir():
        pytest.skip("no folder of third-party models: set QJAX_ZOO")
    return ZOO / f"{name}.tflite"


def zoo_names(pattern="*"):
    """For `parametrize`: the models that match, or one case that skips."""
    names = sorted(path.stem for path in ZOO.glob(f"{pattern}.tflite"))
    return names or [pytest.param(None, marks=pytest.mark.skip("no third-party models: set QJAX_ZOO"))]
