"""The graph that `freeze` will give, as far as it is known before calibration."""

import dataclasses

import numpy as np

from ...graph import Graph, Tensor
from ...graph.passes.offsets import offset_in_steps
from ...typing import Array
from ..plan.plan import Plan, Weights
from . import ranges
from .offsets import offset_of
from .rounding import quantize_weights

PLACEHOLDER = 1 / 16, 0
"""The scale and zero point of a range that calibration will choose."""


def skeleton(plan: Plan) -> Graph:
    """Fixed scales are final, weights are rounded as they stand, and other scales are placeholders."""
    filled: dict[Tensor, Tensor] = {}
    for tensor, range_ in plan.ranges.items():
        scale, zero_point = range_.fixed or PLACEHOLDER
        filled[tensor] = dataclasses.replace(tensor, scale=scale, zero_point=zero_point)
    for tensor, source in plan.sources.items():
        values = np.asarray(source.data, np.float32)
        if weights := plan.weights.get(tensor):
            widest = ranges.peak(weights, values) / weights.max_magnitude
            filled[tensor] = with_rounded_weights(tensor, weights, values, widest)
        elif tensor not in plan.biases:
            formatted = filled.get(tensor, tensor)
            filled[tensor] = dataclasses.replace(formatted, data=formatted.quantize(np.nan_to_num(values)))
    for node in plan.offsets:
        x, constant = filled[node.inputs[0]], node.inputs[1]
        offset = offset_of(plan, node, x.spec.scale, x.spec.zero_point)
        # A range that calibration chooses will hold the data's zero, whatever the placeholder does.
        is_learned = plan.ranges[node.inputs[0]].fixed is None
        if is_learned or offset.fits:
            steps = 0 if is_learned else int(offset.steps)
            filled[constant] = offset_in_steps(constant.name, x, steps)
            filled[node.output] = dataclasses.replace(
                node.output, scale=x.scale, zero_point=x.zero_point - steps
            )
    for tensor, bias in plan.biases.items():
        product = filled[bias.input].spec.scale * filled[bias.weights].spec.scale
        filled[tensor] = dataclasses.replace(tensor, scale=product, zero_point=0)
    return plan.graph.with_tensors(filled)


def with_rounded_weights(tensor: Tensor, weights: Weights, values: np.ndarray, scale: Array) -> Tensor:
    """`tensor` holding `values` at this scale, or at one that is not too small beside the placeholders."""
    scale = np.maximum(scale, np.float32(2.0**-30))
    data = quantize_weights(tensor, weights, values, scale).values
    return dataclasses.replace(tensor, scale=scale, zero_point=weights.zero_point, data=data)
