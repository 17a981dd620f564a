"""Rewrites the table at the end of operators.md from the definitions."""

from pathlib import Path

from qjax.core.operator import Operator, Scale
from qjax.ops.registry import OPERATORS

MARKER = "<!-- The rest is written by generate_operators.py. -->\n"


def types_of(operator: Operator) -> str:
    return "; ".join(operator.signatures).replace(",", " and ").replace(">", " to ")


def scale_of(operator: Operator) -> str:
    signatures = operator.signatures
    if signatures and not any(signature.endswith(("int8", "int16")) for signature in signatures):
        return ""
    if isinstance(operator.scale, Scale):
        return operator.scale.value
    return "; ".join(f"{name}: 1/{1 / scale:g}, {zero}" for name, (scale, zero) in operator.scale.items())


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def options_of(operator: Operator) -> str:
    return ", ".join(f"`{name}`" for name in operator.attrs)


def with_table(page: str) -> str:
    operators = [OPERATORS[name] for name in sorted(OPERATORS)]
    lines = [
        "",
        "### Operators that compute",
        "",
        row("Operator", "Types", "Result's scale", "Options"),
        "|---|---|---|---|",
    ]
    lines += [row(op.name, types_of(op), scale_of(op), options_of(op)) for op in operators if op.signatures]
    lines += [
        "",
        "### Conversions, data movement, state and custom operators",
        "",
        row("Operator", "Options"),
        "|---|---|",
    ]
    lines += [row(op.name, options_of(op)) for op in operators if not op.signatures]
    return page.partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    path = Path(__file__).with_name("operators.md")
    path.write_text(with_table(path.read_text()))
