"""The manual's code runs, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from support.oracles import assert_equal, tflm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_blocks(page, namespace):
    source = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(source, str(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("then_the_readme", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tutorial(then_the_readme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutorial = run_blocks(ROOT / "docs" / "tutorial.md", {"__name__": "tutorial"})
    assert_equal(tutorial["yq"], tflm("digits.tflite", tutorial["xq"]))
    if then_the_readme:
        given = {name: tutorial[name] for name in ("model", "x", "data")}
        readme = run_blocks(ROOT / "README.md", {**given, "batches": [given["x"][:256]]})
        assert_equal(readme["yq"], tflm("model.tflite", readme["xq"]))


@pytest.mark.slow
def test_the_linen_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(ROOT / "examples" / "linen_loop.py"))["accuracy"] > 0.85


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    ):
        destination = page.parent / path if path else page
        assert destination.exists(), path
        assert not anchor or anchor in anchors(destination), anchor
