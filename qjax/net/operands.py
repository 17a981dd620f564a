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
from . import scales
from .plan import Plan


@dataclasses.dataclass(frozen=True)
class Operands:
    specs: Mapping[Tensor, Spec]
    """For every tensor."""
    constants: Mapping[Tensor, QArray]


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """`reproducible` for a function of pytrees of floats."""
    leaves, structure = jax.tree.flatten(arguments)
    result_structure = []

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


def resolve(plan: Plan, entries: Mapping[str, Any], constants: Mapping[Tensor, Array]) -> Operands:
    """The scales and integer constants for these ranges and float constants."""
    tensors = [*dict.fromkeys(range_.members[0] for range_ in plan.learned_ranges)]
    tensors += [t for t in constants if t.scale is not None and t not in plan.ranges and t not in plan.biases]

    def formats_of_tensors(entries: Mapping[str, Any], values: list[Array]) -> list[scales.Format]:
        formats = scales.formats(plan, entries, dict(zip(constants, values, strict=True)))
        return [(formats[t][0], None if t in plan.weights else formats[t][1]) for t in tensors]

    formats = dict(
        zip(tensors, in_float64(formats_of_tensors, entries, list(constants.values())), strict=True)
    )
    specs = {tensor: tensor.spec for tensor in plan.graph.tensors}
    for tensor, spec in specs.items():
        range_ = plan.ranges.get(tensor)
        if range_ is not None and range_.fixed is not None:
            scale, zero_point = np.asarray(range_.fixed[0], np.float32), np.asarray(range_.fixed[1], np.int32)
        elif tensor in plan.weights:
            scale = formats[tensor][0]
            zero_point = np.full(scale.shape, plan.weights[tensor].zero_point, np.int32)
        elif range_ is not None or tensor in formats:
            scale, zero_point = formats[range_.members[0] if range_ else tensor]
        else:
            continue
        specs[tensor] = dataclasses.replace(spec, scale=scale, zero_point=zero_point)

    quantized = {
        t: t.holding(t.data) for t in plan.graph.tensors if t.data is not None and t not in constants
    }
    for tensor, values in constants.items():
        if tensor in plan.biases:
            bias = plan.biases[tensor]
            scale = specs[bias.input].scale * specs[bias.weights].scale
            rounded = quantize_bias(values, scale, tensor.dtype)
            exact = rounded.values if bias.remainder is None else rounded.values + bias.remainder
            quantized[tensor] = dataclasses.replace(rounded, values=exact)
        elif tensor.scale is None:
            quantized[tensor] = QArray(values)
        else:
            levels = plan.weights[tensor].levels if tensor in plan.weights else None
            quantized[tensor] = quantize(
                jnp.nan_to_num(values, nan=np.nan) if np.isinf(plan.sources[tensor].data).any() else values,
                specs[tensor],
                levels,
            )
    return Operands(specs, quantized)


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
