"""Post-training quantization."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from qjax.errors import QjaxError
from qjax.net import ranges
from qjax.net.net import Net, Params

from .histogram import METHODS
from .observation import Observations
from .samples import checked_batches, chunks, require_finite, require_net


def calibrate(
    net: Net, batches: Iterable[Any], method: str = "mse", *, params: Params | None = None
) -> dict[str, Any]:
    """Choose every range from unlabelled data, and return the `params` that `apply` and `freeze` take."""
    require_net(net, "calibrate")
    if not isinstance(method, str) or method not in METHODS:
        raise QjaxError(f"there is no calibration method {method!r}; the methods are {', '.join(METHODS)}")
    plan, start = net._plan, net._checked(net.params if params is None else params, ranges=False)
    require_finite(start)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        values = jax.jit(lambda start: list(net._constants(start).values()))(start)
        constants = dict(zip(plan.sources, jax.device_get(values), strict=True))
        entries = Observations(net, constants, chunks(net, checked_batches(net, batches))).entries(method)
    for tensor, weights in plan.weights.items():
        clip = method != "minmax" and weights.reach < 127
        scale = ranges.least_error_scale(weights, constants[tensor]) if clip else None
        entries[tensor.name] = ranges.weight_entry(weights, constants[tensor], scale)
    return jax.tree.map(jnp.asarray, {"model": start["model"], "ranges": entries})
