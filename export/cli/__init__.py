"""The `qjax` command."""

import sys
import warnings
from collections.abc import Sequence

from qjax.errors import QjaxError
from qjax.text import printable

from .commands import app, tell


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit. A user's mistake is one message and status 2."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
        try:
            app(arguments, prog_name="qjax")
        except QjaxError as error:
            print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
            sys.exit(2)
