"""From float constants and learned ranges to the scales and integers of the graph.

`apply` and `freeze` both take theirs from here.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..definition import Spec
from ..fixedpoint.scales import Array
from ..graph import Graph, Tensor
from ..ops.functions import quantize_bias
from ..ops.registry import OPERATORS
from ..primitive import bind, reproducible
from ..qarray import QArray
from . import ranges
from .plan import Plan
from .scales import Scales, joined


@dataclasses.dataclass(frozen=True)
class Operands:
    specs: Mapping[Tensor, Spec]
    """For every tensor."""
    constants: Mapping[Tensor, QArray]


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """`reproducible` for a function of pytrees of floats."""
    structure: Any
    leaves, structure = jax.tree.flatten(arguments)
    result_structure: list[Any] = []

    def flat(*flat_arguments: Array) -> list[Array]:
        results, tree = jax.tree.flatten(function(*structure.unflatten(flat_arguments)))
        result_structure.append(tree)
        return results

    results = reproducible(flat, *(jnp.asarray(leaf, np.float32) for leaf in leaves))
    return result_structure[0].unflatten(results)


def real_constants(plan: Plan, from_model: Mapping[str, Array]) -> dict[Tensor, Array]:
    """The float value of each constant in `plan.sources`, given those that the model's parameters decide."""

    @functools.cache
    def value(source: Tensor) -> Array:
        if source.origin is not None:
            function, arguments = source.origin
            return in_float64(function, *map(value, arguments))
        return from_model[source.name] if source.name in from_model else jnp.asarray(source.data)

    return {tensor: value(source) for tensor, source in plan.sources.items()}


def quantize(values: Array, spec: Spec, levels: tuple[int, int] | None = None) -> QArray:
    return bind(OPERATORS["QUANTIZE"], [QArray(values)], [spec], {"levels": levels})[0]


def corrected(
    plan: Plan, entries: Mapping[str, Any], constants: Mapping[Tensor, Array]
) -> Mapping[Tensor, Array]:
    """`constants` with what equalisation, adaptive rounding and bias correction found."""
    tensors = [t for t in constants if ranges.is_correction(entries.get(t.name, {}))]

    def correct(found: list[Any], values: list[Array]) -> list[Array]:
        return list(map(ranges.corrected, found, map(plan.weights.get, tensors), values))

    if not tensors:
        return constants
    results = in_float64(correct, [entries[t.name] for t in tensors], [constants[t] for t in tensors])
    return {**constants, **dict(zip(tensors, results, strict=True))}


def resolve(plan: Plan, entries: Mapping[str, Any], constants: Mapping[Tensor, Array]) -> Operands:
    """The scales and integer constants for these ranges and float constants."""
    constants = corrected(plan, entries, constants)
    scales = Scales(plan)
    by_slot, zero_points, channels = in_float64(scales.compute, scales.arguments(entries, constants))
    specs = {tensor: tensor.spec for tensor in plan.graph.tensors}
    for tensor, (scale, zero_point) in scales.by_tensor(by_slot, zero_points, channels).items():
        specs[tensor] = dataclasses.replace(specs[tensor], scale=scale, zero_point=zero_point)

    quantized = {
        t: t.holding(t.data) for t in plan.graph.tensors if t.data is not None and t not in constants
    }
    for tensor, values in constants.items():
        if tensor.scale is None:
            quantized[tensor] = QArray(values)
        elif tensor not in plan.biases:
            # An infinite mask saturates either way, but would make the gradient of its scale NaN.
            values = jnp.clip(values, -1e20, 1e20) if np.isinf(plan.sources[tensor].data).any() else values
            levels = plan.weights[tensor].levels if tensor in plan.weights else None
            quantized[tensor] = quantize(values, specs[tensor], levels)
    if plan.biases:
        inputs = np.repeat(scales.bias_slots[0], [tensor.size for tensor in plan.biases])
        quantized |= _biases(plan, constants, by_slot[inputs] * channels[scales.bias_channels()])
    return Operands(specs, quantized)


def _biases(plan: Plan, constants: Mapping[Tensor, Array], scales: Array) -> dict[Tensor, QArray]:
    """All biases, rounded in one operation."""
    rounded = quantize_bias(joined([constants[tensor] for tensor in plan.biases]), scales)
    biases, end = {}, 0
    for tensor, bias in plan.biases.items():
        start, end = end, end + tensor.size
        integers = rounded.values[start:end].reshape(tensor.shape)
        integers = integers if bias.remainder is None else integers + bias.remainder
        scale = rounded.scale[start] if plan.weights[bias.weights].axis is None else rounded.scale[start:end]
        zero_point = np.zeros(scale.shape, np.int32)
        biases[tensor] = QArray(integers, scale, zero_point, constants[tensor], stored_as=tensor.dtype)
    return biases


def frozen_values(plan: Plan, operands: Operands) -> list[tuple[Any, Any, Any]]:
    """The scale, zero point and data of each tensor of the graph."""
    held = (operands.constants.get(tensor) or operands.specs[tensor] for tensor in plan.graph.tensors)
    return [(x.scale, x.zero_point, x.values if isinstance(x, QArray) else None) for x in held]


def filled(plan: Plan, values: list[tuple[Any, Any, Any]]) -> Graph:
    """The plan's graph with the values of `frozen_values`."""
    replacements = {
        tensor: dataclasses.replace(
            tensor,
            scale=scale,
            zero_point=zero_point,
            data=None if data is None else np.asarray(data, tensor.dtype),
        )
        for tensor, (scale, zero_point, data) in zip(plan.graph.tensors, values, strict=True)
        if tensor in plan.ranges or tensor in plan.sources
    }
    return plan.graph.with_tensors(replacements)
