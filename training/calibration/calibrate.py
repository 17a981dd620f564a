"""Post-training quantization."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from qjax.core.promotion import standard_promotion
from qjax.errors import QjaxError
from qjax.graph import Tensor
from qjax.net import recipe
from qjax.net.net import Net
from qjax.net.prepare import ranges
from qjax.net.prepare.operands import real_constants
from qjax.net.prepare.repeats import once_each
from qjax.net.steps import INT8_MAGNITUDE
from qjax.typing import Params, PyTree

from ..samples import Reservoir, checked_batches, chunks, require_net
from .equalisation import equalised
from .histogram import METHODS
from .observation import Observations
from .reconstruction import reconstructed


def calibrate(
    net: Net,
    batches: Iterable[PyTree],
    method: str = "mse",
    *,
    params: Params | None = None,
    equalise: bool | None = None,
    correct_bias: bool | None = None,
    adaround: bool | None = None,
) -> Params:
    """Choose every range from unlabelled data, and return the `params` that `apply` and `freeze` take.

    ```python
    params = training.calibrate(net, (x for x, _ in data))
    ```

    The model's own parameters stay as they are: all that is found goes into `params["ranges"]`.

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
    """
    require_net(net, "calibrate")
    if not isinstance(method, str) or method not in METHODS:
        raise QjaxError(f"there is no calibration method {method!r}; the methods are {', '.join(METHODS)}")
    plan, model = net.plan, net.model_params(net.params if params is None else params)
    narrow = [tensor for tensor, weights in plan.weights.items() if weights.max_magnitude < INT8_MAGNITUDE]
    # The 8-bit weights of an integer graph lie on their grid already.
    settled = {
        t.name for t in plan.weights if params is None and t.name in net.given_ranges and t not in narrow
    }
    coarse = any(t.dtype == np.uint8 and t.name not in settled for t in plan.weights)
    adaptive = narrow
    if adaround is not None:
        adaptive = list(plan.weights) if adaround else []
    correct_bias = bool(narrow or coarse) if correct_bias is None else correct_bias

    with standard_promotion():
        constants = unequalised = model_constants(net, model)
        entries: dict[str, ranges.Entry] = {}
        if equalise or (equalise is None and coarse):
            constants, entries = equalised(plan, constants)
        sample = Reservoir(net)
        stream = chunks(net, checked_batches(net, batches, model))
        seen = Observations(net, constants, sample.watching(stream) if adaptive or correct_bias else stream)
        for tensor, weights in plan.weights.items():
            if tensor.name in settled and tensor.name not in entries:
                entries[tensor.name] = jax.device_get(net.given_ranges[tensor.name])
                continue
            values, clip = constants[tensor], method != "minmax" and tensor in narrow
            entry = ranges.weight_entry(
                weights, values, ranges.least_error_scale(weights, values) if clip else None
            )
            entries[tensor.name] = {**entry, **entries.get(tensor.name, {})}
        entries |= seen.entries(method)
        if adaptive or correct_bias:
            entries = reconstructed(net, constants, entries, sample.chunks, adaptive, correct_bias)
    entries = recipe.completed(plan, entries, unequalised, net.stats["model"], seen.silent)
    return {"model": jax.tree.map(jnp.asarray, model), "ranges": jax.device_put(entries)}


def model_constants(net: Net, model: PyTree) -> dict[Tensor, np.ndarray]:
    """The float constants that these parameters give, with BatchNorm folded in."""
    from_model = net.source.constants(*jax.tree.map(np.asarray, (model, net.source.stats)))
    real = real_constants(net.plan, from_model)
    values = dict(zip(real, once_each(lambda x: np.array(x, order="C"), list(real.values())), strict=True))
    for tensor, value in values.items():
        multiplies = tensor in net.plan.weights or tensor in net.plan.biases
        if np.isnan(value).any() or (multiplies and np.isinf(value).any()):
            raise QjaxError(f"the model's constant {tensor.name} is not finite; load parameters that are")
    return values
