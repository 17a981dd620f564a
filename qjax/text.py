"""Text from a model, made safe to show."""


def printable(text: object) -> str:
    """`text` on one line, with control characters spelled out so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
