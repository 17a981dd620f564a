"""Imports run one way, each fact has one owner, and types are real."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qjax
from qjax.ops.registry import OPERATORS

ROOT = Path(__file__).parents[1]
FOLDERS = {"qjax": "qjax", "training": "qjax.training", "export": "qjax.export"}

# Each part may import those in earlier rows, and itself.
LAYERS = [
    {"errors", "text", "typing"},
    {"fixedpoint", "emulator"},
    {"core"},
    {"ops"},
    {"native"},
    {"graph"},
    {"frontend", "targets", "data"},
    {"net", "streaming"},
    {"export"},
    {"training", "checking"},
    {"page"},
    {"cli"},
]
THIN_ENTRY = ("qjax.export.reporting", "qjax.page")
"""`export.report` is public, and the page stands above `export`."""

GENERIC = ("qjax.graph", "qjax.net", "qjax.frontend", "qjax.native", "qjax.training")
LOWERINGS = ("qjax.frontend.lower", "qjax.native.operators", "qjax.native.gradient_shapes")
"""They say which operator a term becomes, or which kernel an operator, so their tables name several."""


def module_name(package, path):
    return ".".join([package, *path.with_suffix("").parts])


FILES = {
    module_name(package, path.relative_to(ROOT / folder)): path
    for folder, package in FOLDERS.items()
    for path in sorted((ROOT / folder).rglob("*.py"))
}
TREES = {name.removesuffix(".__init__"): ast.parse(path.read_text()) for name, path in FILES.items()}


def imports_of(file):
    """What a file imports anywhere, inside functions too: each module, and the name taken from it."""
    for node in ast.walk(TREES[file.removesuffix(".__init__")]):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = file.split(".")[: -node.level] if node.level else []
            source = ".".join(filter(None, [*base, node.module]))
            for alias in node.names:
                whole = f"{source}.{alias.name}"
                yield (whole, "") if whole in TREES else (source, alias.name)


IMPORTS = [(file.removesuffix(".__init__"), *found) for file in FILES for found in imports_of(file)]
INNER = {(module, imported) for module, imported, _ in IMPORTS if imported in TREES} - {THIN_ENTRY}


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def test_imports_run_one_way():
    rank = {f"qjax.{part}": index for index, layer in enumerate(LAYERS) for part in layer}
    rank["qjax"] = rank["qjax.page"] - 0.5
    parts = {edge: [".".join(name.split(".")[:2]) for name in edge] for edge in INNER}
    assert [
        edge for edge, (ours, theirs) in parts.items() if ours != theirs and rank[theirs] >= rank[ours]
    ] == []


def test_no_import_cycle():
    sorter = graphlib.TopologicalSorter()
    for module, imported in INNER:
        sorter.add(module, imported)
    assert {"qjax", "qjax.errors"} < set(sorter.static_order())


def test_nothing_of_qjax_is_imported_through_a_string():
    """Only the package itself does so, to load `training` and `export` when they are first used."""
    by_name = r"import_module\(|resolve_name\(|__import__\(|[\"']qjax[\w.]*:\w+[\"']"
    assert {name for name, path in FILES.items() if re.search(by_name, path.read_text())} == {"qjax.__init__"}


def test_private_names_stay_in_their_module():
    assert [entry for entry in IMPORTS if entry[1] in TREES and re.match("_[a-z]", entry[2], re.I)] == []
    private = {name for name in (*vars(qjax.Net), *qjax.Net.__annotations__) if re.match("_[a-z]", name)}
    reached = [
        (module, node.attr)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private and ast.unparse(node.value) != "self"
    ]
    assert {module for module, _ in reached} == {"qjax.net.net"}


def operators_named(node):
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        words = node.value.split()
        return len(words) if set(words) <= OPERATORS.keys() else 0
    if isinstance(node, ast.Dict):
        return sum(map(operators_named, [*node.keys, *node.values]))
    return sum(map(operators_named, node.elts)) if isinstance(node, ast.Tuple | ast.List | ast.Set) else 0


def test_generic_code_keeps_no_list_of_operators():
    lists = []
    for module, tree in TREES.items():
        nodes = list(ast.walk(tree)) if within(module, *GENERIC) else []
        if within(module, *LOWERINGS):
            nodes = [side for node in nodes if isinstance(node, ast.Compare) for side in node.comparators]
        lists += [(module, ast.unparse(node)) for node in nodes if operators_named(node) > 1]
    assert lists == []


def test_net_knows_no_vendor():
    for name, path in FILES.items():
        text = path.read_text().replace('"ethos-u55-128"', "the default target")
        assert not within(name, "qjax.net") or not re.search("vela|ethos|cmsis", text, re.I), name


def test_few_annotations_hold_any():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    found = (getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes)
    annotations = [ast.unparse(annotation) for annotation in found if annotation is not None]
    assert sum(bool(re.search(r"\bAny\b", text)) for text in annotations) < 0.05 * len(annotations)
    aliases = [node for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign) and node.value]
    assert [ast.unparse(node) for node in aliases if getattr(node.value, "id", None) == "Any"] == []


def test_the_emulator_does_not_use_the_operators_that_it_checks():
    used = {imported.split(".")[1] for module, imported in INNER if within(module, "qjax.emulator")}
    assert used == {"emulator", "errors"}


@pytest.mark.parametrize(
    ("library", "allowed"),
    [("jax._src", ()), ("jax.interpreters", ("qjax.core",)), ("tensorflow", ()), ("torch", ())],
)
def test_who_imports(library, allowed):
    importers = {module for module, imported, name in IMPORTS if within(f"{imported}.{name}", library)}
    assert [module for module in importers if not within(module, *allowed)] == []


def test_importing_qjax_loads_no_vendor_tool():
    code = "import sys, qjax; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "jax" in loaded
    assert not {"ethosu", "ai_edge_litert"} & set(loaded)
