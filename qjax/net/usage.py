"""Which nets a function calls. That is how `fit`, which is given only a loss, knows what it trains."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

_USED: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("nets", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Any]]:
    """Lists each net whose `apply` or `train_apply` is called inside it, with the `params` of that call."""
    nets: list[Any] = []
    token = _USED.set(nets)
    try:
        yield nets
    finally:
        _USED.reset(token)


def record(net: object, params: object) -> None:
    nets = _USED.get()
    if nets is not None:
        nets.append((net, params))
