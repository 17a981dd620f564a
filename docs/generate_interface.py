"""Writes `interface.md` from the public names' signatures and docstrings: `python docs/generate_interface.py`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import qjax
from qjax import data, export, fixedpoint, ops, training
from qjax.graph import Node, Tensor

PAGE = Path(__file__).with_name("interface.md")
HEAD = """# Interface

<!-- Written by generate_interface.py from the docstrings. Change those, and run it again. -->

These names are public and keep working. Every error about a model, a file or an argument is a `qjax.QjaxError`, and
every warning a `qjax.QjaxWarning`. The package is typed, so mypy checks your calls.

Axis 0 is the batch, and any batch size works. Files are stored with batch 1. In a loaded file, an input without a
leading 1 is shared by the whole batch, and the samples' outputs are joined along axis 0.

`QJAX_BACKEND` in the environment is `xla` or `native`, and forces that lowering; see [Speed](speed.md).

[`qjax`](#qjax) | [`qjax.training`](#qjaxtraining) | [`qjax.export`](#qjaxexport) | [`qjax.data`](#qjaxdata) |
[`qjax.ops`](#qjaxops) | [`qjax.fixedpoint`](#qjaxfixedpoint)
"""
MEMBERS = {
    qjax.Net: "params stats target rewrites calibrated skeleton apply apply_float train_apply with_stats "
    "intermediates init_state step freeze to_model",
    qjax.Graph: "inputs outputs nodes __call__ init_state step cut",
    Tensor: "name shape dtype scale zero_point data quantize dequantize",
    Node: "op name alias source inputs outputs attrs",
}
"""Of these classes only so much is public. Of the others, all that is documented."""


def definition(value: object) -> ast.FunctionDef | ast.ClassDef:
    """From the source, where annotations stand as they were written in every version of Python."""
    found = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(value)))).body[0]
    assert isinstance(found, ast.FunctionDef | ast.ClassDef)
    return found


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args)).replace("=", " = ")
    result = "" if function.returns is None else f" -> {ast.unparse(function.returns)}"
    return f"`{name}({arguments}){result}`"


def markdown(docstring: str) -> str:
    """A docstring with its `Args:` and like sections as lists."""

    def as_list(section: re.Match[str]) -> str:
        items = re.split(r"\n(?=    \S)", section[2].rstrip())
        lines = [re.sub(r"^([\w*, ]+):", r"`\1`:", " ".join(item.split())) for item in items]
        heading = "" if section[1] == "Args" else f"{section[1]}:\n\n"
        return heading + "".join(f"- {line}\n" for line in lines)

    return re.sub(
        r"^(Args|Returns|Raises|Attributes):\n((?:    .*\n?)+)", as_list, docstring, flags=re.M
    ).strip()


def members(value: type) -> Iterator[str]:
    """Its fields and properties as a table, and then its methods."""
    body, listed = definition(value).body, MEMBERS.get(value, "").split()
    rows, methods = [], []
    for statement, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(statement, ast.AnnAssign):
            name, kind = ast.unparse(statement.target), statement.annotation
            text = following.value.value if isinstance(following, ast.Expr) else ""
        elif isinstance(statement, ast.FunctionDef):
            name, kind, text = statement.name, statement.returns, ast.get_docstring(statement) or ""
        else:
            continue
        documented = text or isinstance(statement, ast.AnnAssign)
        if not (name in listed if listed else documented and not name.startswith("_")):
            continue
        if isinstance(statement, ast.AnnAssign) or "property" in "".join(
            map(ast.unparse, statement.decorator_list)
        ):
            cells = f"`{name}`", f"`{ast.unparse(kind)}`", " ".join(text.split())
            rows.append(f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |")
        else:
            methods += [f"#### `{value.__name__}.{name}`", signature(name, statement), markdown(text)]
    if rows:
        yield "\n".join(["| Attribute | Type | |", "|---|---|---|", *rows]).replace("&#124;", "\\|")
    yield from methods


def described(name: str, value: object) -> Iterator[str]:
    source = definition(value)
    yield f"### `{name}`"
    if isinstance(source, ast.FunctionDef):
        yield signature(name, source)
    yield markdown(ast.get_docstring(source) or "")
    if isinstance(value, type):
        yield from members(value)


def public() -> dict[object, dict[str, object]]:
    """The functions and classes of each public module."""
    found = {}
    for module in (qjax, training, export, data, ops, fixedpoint):
        values = {name: getattr(module, name) for name in module.__all__}
        found[module] = {n: v for n, v in values.items() if getattr(v, "__module__", "").startswith("qjax")}
    found[qjax] |= {"Tensor": Tensor, "Node": Node}
    return found


def page() -> str:
    blocks = [HEAD.strip()]
    for module, values in public().items():
        blocks += [f"## `{module.__name__}`", markdown(inspect.getdoc(module))]
        for name in sorted(values, key=lambda name: (isinstance(values[name], type), name)):
            blocks += described(name, values[name])
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
