"""The entry to the report page, which stands above this package."""

import os
from collections.abc import Iterable
from typing import Any

from .arguments import TargetLike


def report(
    model: Any,
    path: str | os.PathLike[str],
    *,
    params: Any = None,
    batches: Iterable[Any] | None = None,
    target: TargetLike = None,
    **options: Any,
) -> None:
    """Write an HTML page: the partition, violations and their fixes, Vela's estimates, and noise per layer."""
    from qjax import page

    page.report(model, path, params=params, batches=batches, target=target, **options)
