"""The `qjax` command."""

import contextlib
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

from qjax.errors import QjaxError
from qjax.text import printable

from .commands import app


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Python dies at once on SIGTERM. Raising instead stops Vela, and removes temporary files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _complain(kind: str, message: object) -> None:
    print(kind, "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit. A user's mistake is one message and status 2."""
    with warnings.catch_warnings(), _unwinding_on_sigterm():
        warnings.showwarning = lambda message, *_, **__: _complain("warning:", message)
        try:
            app(arguments, prog_name="qjax")
        except QjaxError as error:
            _complain("error:", error)
            sys.exit(2)
