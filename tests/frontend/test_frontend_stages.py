"""The front end's folders are its stages."""

import ast
import importlib.util
from pathlib import Path

import pytest

from qjax import frontend

STAGES = ["jaxpr", "models", "patterns", "lower", "gradients", "training_mode", "checks"]
ROOT = Path(frontend.__file__).parent


def test_every_folder_is_a_stage():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(STAGES)


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_imports_only_earlier_ones(stage):
    for path in (ROOT / stage).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                parts = importlib.util.resolve_name(relative, f"qjax.frontend.{stage}").split(".")
                if parts[:2] == ["qjax", "frontend"]:
                    assert parts[2] in STAGES[: STAGES.index(stage) + 1], f"{path.name} imports {relative}"
