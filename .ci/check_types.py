"""Runs mypy on the source as it is installed.

In a checkout, `export/` and `training/` lie beside `qjax/`, where mypy would not follow an import of them.
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
INSTALLED = ROOT / "build" / "typed"

shutil.rmtree(INSTALLED / "qjax", ignore_errors=True)
for folder, place in {"qjax": "qjax", "export": "qjax/export", "training": "qjax/training"}.items():
    shutil.copytree(ROOT / folder, INSTALLED / place)
command = [sys.executable, "-m", "mypy", "--config-file", str(ROOT / "pyproject.toml"), "qjax"]
sys.exit(subprocess.run(command, cwd=INSTALLED).returncode)
