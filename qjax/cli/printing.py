"""Results go to standard output, and all else to standard error."""

import json
import sys
from pathlib import Path

from tqdm import tqdm

from qjax.text import printable


def tell(message: object) -> None:
    tqdm.write(printable(message), file=sys.stderr)


def tell_lines(message: object) -> None:
    for line in str(message).split("\n"):
        tell(line)


def to_json(data: object) -> str:
    # JSON has no infinity, and a file can have an infinite scale.
    return json.dumps(json.loads(json.dumps(data), parse_constant=str))


def show(as_json: bool, data: object, text: object) -> None:
    print(to_json(data) if as_json else text)


def wrote(path: Path) -> str:
    return printable(f"wrote {path}")
