"""The commands. Each returns nothing if all is well, and exits with 1 if something misses the NPU or differs."""

import typer

from .convert import convert
from .examine import check, inspect, report
from .run import emulate, evaluate, run

app = typer.Typer(
    help="Inspect, check, run, evaluate and convert quantized models. Exit status: 0 fine, 1 something misses the NPU "
    "or differs, 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(inspect)
app.command()(check)
app.command()(run)
app.command("eval")(evaluate)
app.command()(emulate)
app.command()(convert)
app.command()(report)
