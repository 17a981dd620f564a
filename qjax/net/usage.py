"""Which nets a function calls. That is how `fit`, which is given only a loss, knows what it trains."""

import contextlib
import contextvars
from collections.abc import Iterator

from ..typing import Params

Calls = list[tuple[object, Params]]
_CALLS: contextvars.ContextVar[Calls | None] = contextvars.ContextVar("calls", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Calls]:
    """Lists each net that is run inside it, with the `params` of that call."""
    calls: Calls = []
    token = _CALLS.set(calls)
    try:
        yield calls
    finally:
        _CALLS.reset(token)


def record(net: object, params: Params) -> None:
    calls = _CALLS.get()
    if calls is not None:
        calls.append((net, params))
