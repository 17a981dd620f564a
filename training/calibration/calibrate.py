"""Post-training quantization."""

import logging
import warnings
from collections.abc import Iterable

from qjax.core.promotion import standard_promotion
from qjax.errors import QjaxError, QjaxWarning
from qjax.net.masks import masks_of
from qjax.net.net import Net
from qjax.typing import Params, PyTree

from ..samples import Inputs, Reservoir, checked_batches, chunks, require_net
from .attempt import Attempt, Job
from .histogram import METHODS
from .repair import Repair
from .verdict import announcement, doubts

LOGGER = logging.getLogger("qjax")


def calibrate(
    net: Net,
    batches: Iterable[PyTree],
    method: str = "mse",
    *,
    params: Params | None = None,
    equalise: bool | None = None,
    correct_bias: bool | None = None,
    adaround: bool | None = None,
    repair: bool = True,
) -> Params:
    """Choose every range from unlabelled data, and return the `params` that `apply` and `freeze` take.

    ```python
    params = training.calibrate(net, (x for x, _ in data))
    ```

    The model's own parameters stay as they are: all that is found goes into `params["ranges"]`. The zeros of
    a pruned layer stay zero, here and in training.

    It measures its result. Where plain int8 loses too much, it chooses wider types or better forms for the layers
    whose activations `trace` was not told, and says so on the logger "qjax". If the result is still poor, or the
    data cannot tell, it gives a `QjaxWarning`.

    Args:
        net: What `qjax.trace` returned.
        batches: Yields an input array, or a tuple of them for several inputs. It is read once, in constant
            memory, and its batches may differ in size. For a streaming model each batch is the next frame,
            and each of its rows is a stream.
        method: "mse" (least squared error), "minmax", "percentile" or "entropy". With any but "minmax",
            weights narrower than 8 bits are clipped where that gives the least squared error.
        params: Calibrate these instead of `net.params`, as after training. Their ranges are replaced, so they
            may come from the same model in other formats.
        equalise: Even out the channels of successive layers. By default, if weights have one scale a layer.
        correct_bias: Take out each channel's mean error. By default, if weights are narrower than 8 bits
            or have one scale a layer.
        adaround: Round weights so as to keep each layer's outputs. By default, those narrower than 8 bits.
        repair: False calibrates the net as it was traced, and measures nothing.
    """
    require_net(net, "calibrate")
    if not isinstance(method, str) or method not in METHODS:
        raise QjaxError(f"there is no calibration method {method!r}; the methods are {', '.join(METHODS)}")
    given = net.params if params is None else params
    job = Job(
        net.model_params(given), masks_of(given), params is None, method, equalise, correct_bias, adaround
    )
    with standard_promotion():
        stream = chunks(net, checked_batches(net, batches, job.model))
    return calibrated_on(net, job, stream, repair)


def calibrated_on(net: Net, job: Job, stream: Iterable[tuple[Inputs, int]], repair: bool) -> Params:
    """`calibrate`, for checked arguments and for data in chunks."""
    sample, larger = Reservoir(net), Reservoir(net, for_corrections=True)
    with standard_promotion():
        attempt = Attempt(net, job, larger.watching(sample.watching(stream)))
        if repair:
            search = Repair(attempt, sample.chunks)
            del attempt  # A better one replaces it, and each holds the weights.
            attempt = search.run().attempt
        calibrated = attempt.params(larger.chunks)
        problems = [*attempt.seen.warnings, *(doubts(search, calibrated) if repair else ())]
    if repair and search.taken:
        LOGGER.warning(announcement(search))
    for problem in problems:
        warnings.warn(problem, QjaxWarning, stacklevel=3)
    return calibrated
