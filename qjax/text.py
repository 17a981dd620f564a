"""Text from a model, made safe to show."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """`text` on one line, with control characters spelled out so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """Printable cells in columns, each aligned as its character in `sides` says: `<` or `>`."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)
        ).rstrip()
        for row in cells
    )
