"""Errors that say which node they are about."""

import contextlib
from collections.abc import Iterator

from ..errors import QjaxError
from .ir import Node
from .names import with_names_shortened

# What NumPy and JAX raise for operands of the wrong rank, shape or type.
_MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Say which node an error is about."""
    try:
        yield
    except QjaxError as error:
        raise QjaxError(f"{node.place}: {with_names_shortened(str(error), node)}") from None
    except _MISFITS as error:
        operands = ", ".join(f"{t.dtype}{list(t.shape)}" if t else "none" for t in node.inputs)
        cause = str(error).partition("\n")[0]
        raise QjaxError(f"{node.place}: it cannot take the operands {operands} ({cause})") from error
