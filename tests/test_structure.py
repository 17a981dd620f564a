"""Imports run one way, and the package is whole."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"qjax": "qjax", "training": "qjax.training", "export": "qjax.export"}

# Each part may import those in earlier rows, and itself.
LAYERS = [
    {"errors", "text"},
    {"fixedpoint", "emulator"},
    {"qarray"},
    {"definition"},
    {"gradient"},
    {"primitive"},
    {"ops"},
    {"native"},
    {"graph"},
    {"frontend", "targets"},
    {"net"},
]
PEERS = {"training", "export"}


def modules():
    for folder, package in FOLDERS.items():
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield [package, *path.relative_to(ROOT / folder).with_suffix("").parts], path


def imports_of(parts, path):
    name = ".".join(parts).split(".")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = name[: -node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


IMPORTS = [(".".join(parts), imported) for parts, path in modules() for imported in imports_of(parts, path)]


def test_imports_run_one_way():
    rank = {part: index for index, layer in enumerate([*LAYERS, PEERS]) for part in layer}
    upward = []
    for module, imported in IMPORTS:
        ours, theirs = module.split(".")[1], [*imported.split("."), ""][1]
        if ours == "__init__":
            ours = "net"
        if imported.startswith("qjax.") and theirs != ours and theirs in rank:
            allowed = rank[theirs] < rank[ours] or {ours, theirs} == PEERS
            upward += [] if allowed else [(module, imported)]
    assert upward == []


def test_the_emulator_does_not_use_the_operators_that_it_checks():
    used = {
        name.split(".")[1]
        for module, name in IMPORTS
        if module.startswith("qjax.emulator") and name.startswith("qjax.")
    }
    assert used == {"emulator", "errors"}


@pytest.mark.parametrize(
    ("library", "importers"),
    [
        ("jax._src", set()),
        ("jax.interpreters", {"qjax.core.primitive"}),
        ("tensorflow", set()),
        ("torch", set()),
    ],
)
def test_who_imports(library, importers):
    assert {module for module, name in IMPORTS if f"{name}.".startswith(f"{library}.")} == importers


def test_importing_qjax_loads_no_vendor_tool():
    code = "import sys, qjax; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "jax" in loaded
    assert not {"ethosu", "ai_edge_litert"} & set(loaded)
