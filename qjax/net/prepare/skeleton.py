"""The graph that `freeze` will give, as far as it is known before calibration."""

import dataclasses

import numpy as np

from ...core.qarray import along
from ...graph import Graph, Tensor
from ..plan.plan import Plan
from . import ranges

PLACEHOLDER = 1 / 16, 0


def skeleton(plan: Plan) -> Graph:
    """Fixed scales are final, weights are rounded as they stand, and other scales are placeholders."""
    filled: dict[Tensor, Tensor] = {}
    for tensor, range_ in plan.ranges.items():
        scale, zero_point = range_.fixed or PLACEHOLDER
        filled[tensor] = dataclasses.replace(tensor, scale=scale, zero_point=zero_point)
    for tensor, source in plan.sources.items():
        values = np.asarray(source.data, np.float32)
        if tensor in plan.weights:
            weights = plan.weights[tensor]
            scale = np.maximum(ranges.peak(weights, values) / weights.max_magnitude, 2.0**-30)
            data = np.round(values / along(scale, tensor.axis, values.ndim)) + weights.zero_point
            filled[tensor] = dataclasses.replace(
                tensor, scale=scale, zero_point=weights.zero_point, data=data.astype(tensor.dtype)
            )
        elif tensor not in plan.biases:
            filled[tensor] = filled.get(tensor, tensor)
            filled[tensor] = dataclasses.replace(
                filled[tensor], data=filled[tensor].quantize(np.nan_to_num(values))
            )
    for tensor, bias in plan.biases.items():
        product = filled[bias.input].spec.scale * filled[bias.weights].spec.scale
        filled[tensor] = dataclasses.replace(tensor, scale=product, zero_point=0)
    return plan.graph.with_tensors(filled)
