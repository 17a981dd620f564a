"""The `qjax` command."""

import contextlib
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

from qjax.errors import QjaxError

from .commands import app
from .printing import tell_lines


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


class _Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell_lines(record.getMessage())


@contextlib.contextmanager
def _telling_the_log() -> Iterator[None]:
    """The library logs what it chooses by itself, such as wider types in calibration."""
    logger, handler = logging.getLogger("qjax"), _Teller()
    before = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit. A user's mistake is one message and status 2."""
    with warnings.catch_warnings(), _unwinding_on_sigterm(), _telling_the_log():
        warnings.showwarning = lambda message, *_, **__: tell_lines(f"warning: {message}")
        try:
            app(arguments, prog_name="qjax")
        except QjaxError as error:
            tell_lines(f"error: {error}")
            sys.exit(2)
