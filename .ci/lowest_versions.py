"""Print pip constraints that hold each of a user's dependencies at its lower bound in `pyproject.toml`."""

import re
import sys
import tomllib
from pathlib import Path

FOR_DEVELOPMENT = {"benchmark", "examples", "fuzz", "lint", "test"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = project["dependencies"]
for extra, more in project["optional-dependencies"].items():
    if extra not in FOR_DEVELOPMENT:
        requirements += more

for requirement in requirements:
    bound = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
    if bound is None:
        sys.exit(f"pyproject.toml gives {requirement} no lower bound: write it as name>=version")
    print(f"{bound[1]}=={bound[2]}")
