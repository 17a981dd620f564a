"""The entry to the report page, which stands above this package."""

import os
from collections.abc import Iterable
from typing import Unpack

from qjax.net import Net
from qjax.typing import Params, PyTree

from .arguments import Model, TargetLike
from .options import VelaOptions


def report(
    model: Net | Model,
    path: str | os.PathLike[str],
    *,
    params: Params | None = None,
    batches: Iterable[PyTree] | None = None,
    target: TargetLike = None,
    verify: bool = True,
    **options: Unpack[VelaOptions],
) -> None:
    """Write an HTML page: the partition, violations and their fixes, Vela's estimates, and noise per layer.

    ```python
    export.report(net, "report.html", params=params, batches=[x])
    ```

    Args:
        model: A net, a graph, or the path of a model.
        path: A `.html` file. It needs no other file and no network.
        params: What a net is frozen with.
        batches: Float data, as for `calibrate`. It adds the figures on accuracy.
        target: A target or its name. By default the one that the model was traced for.
        verify: As in `compile`.
        options: Vela's, as in `compile`.
    """
    from qjax import page

    page.write(model, path, params, batches, target, verify, options)
