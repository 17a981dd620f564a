"""From float constants and learned ranges to the scales and integers of the graph.

`apply`, `train_apply` and `freeze` all take theirs from here.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.binding import bind
from ...core.operator import Spec
from ...core.qarray import QArray
from ...core.reproducible import reproducible
from ...graph import Graph, Tensor
from ...ops.functions import quantize_bias
from ...ops.registry import OPERATORS
from ...typing import Array
from ..plan.plan import Plan
from . import moving, ranges
from .growth import Growth
from .ranges import joined
from .scales import Scales


@dataclasses.dataclass(frozen=True)
class Operands:
    specs: Mapping[Tensor, Spec]
    """For every tensor."""
    constants: Mapping[Tensor, QArray]
    sizes: Array
    """What `growth` estimates for each of `plan.ranges_by_name`."""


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


def prepare(
    plan: Plan,
    entries: Mapping[str, Any],
    constants: Mapping[Tensor, Array],
    averages: moving.Moving | None = None,
) -> Operands:
    """The scales and integer constants for these ranges and float constants, and for moving ranges if any."""
    activations, sizes = _activations(plan, entries, constants, averages)
    specs = {t: dataclasses.replace(t.spec, passes_clipped=t in plan.head) for t in plan.graph.tensors}
    specs, rounded = _rounded(Scales(plan), specs, entries, constants, activations, sizes)
    fixed = {t: t.holding(t.data) for t in plan.graph.tensors if t.data is not None and t not in constants}
    return Operands(specs, fixed | rounded, sizes[1] if sizes else jnp.zeros(len(plan.learned_ranges)))


def prepare_again(
    plan: Plan,
    entries: Mapping[str, Any],
    constants: Mapping[Tensor, Array],
    changed: Collection[Tensor],
    before: Operands,
) -> Operands:
    """`before`, with the `changed` constants rounded anew. The activations keep their formats."""
    changed = {*changed, *(bias.weights for tensor, bias in plan.biases.items() if tensor in changed)}
    changed |= {tensor for tensor, bias in plan.biases.items() if bias.weights in changed}
    part = dataclasses.replace(
        plan,
        sources={tensor: source for tensor, source in plan.sources.items() if tensor in changed},
        weights={tensor: weights for tensor, weights in plan.weights.items() if tensor in changed},
        biases={tensor: bias for tensor, bias in plan.biases.items() if tensor in changed},
    )
    constants = {tensor: constants[tensor] for tensor in part.sources}
    specs, rounded = _rounded(Scales(part, before.specs), before.specs, entries, constants, None, None)
    return Operands(specs, {**before.constants, **rounded}, before.sizes)


def _activations(
    plan: Plan, entries: Mapping[str, Any], constants: Mapping[Tensor, Array], averages: moving.Moving | None
) -> tuple[ranges.Entry | None, Sequence[Array] | None]:
    """The arguments of `ranges.activation_formats`."""
    order = plan.ranges_by_name
    if not order:
        return None, None
    stacked = {
        field: jnp.stack([entries[r.name][field] for r in order]) for field in ranges.ACTIVATION_FIELDS
    }
    sizes = None
    if plan.formats.version > 1:
        stacked["bound"] = jnp.stack([entries[range_.name]["bound"] for range_ in order])
        sizes = _sizes(plan, stacked, entries, constants)
    if averages is not None:
        started = averages["steps"] > 0
        found = in_float64(functools.partial(moving.formats, plan), lax.stop_gradient(dict(averages)))
        for field, values in zip(("scale", "zero_point"), found, strict=True):
            stacked[field] = jnp.where(started, values * stacked["unit"], stacked[field])
        if sizes is not None:
            sizes[0] = jnp.where(started, averages.get("size", sizes[1]), sizes[0])
    return stacked, sizes


def _sizes(
    plan: Plan, stacked: ranges.Entry, entries: Mapping[str, Any], constants: Mapping[Tensor, Array]
) -> list[Array]:
    """The size of each range when it was calibrated, or zero if it held only zeros; and its size now."""
    growth = Growth(plan)
    norms = {field: joined([entries[t.name][field] for t in growth.weights]) for field in ("norm", "unit")}
    values = [[constants[tensor] for tensor in group] for group in (growth.weights, growth.constants)]

    def both(stacked: ranges.Entry, *others: Any) -> list[Array]:
        extents = ranges.stacked_extents(stacked, [range_.dtype for range_ in growth.ranges])
        return [jnp.where(stacked["bound"] == 0, 0, extents), growth.sizes(stacked, *others)]

    return in_float64(both, *lax.stop_gradient((stacked, norms, values)))


def _rounded(
    scales: Scales,
    specs: Mapping[Tensor, Spec],
    entries: Mapping[str, Any],
    constants: Mapping[Tensor, Array],
    activations: ranges.Entry | None,
    sizes: Sequence[Array] | None,
) -> tuple[dict[Tensor, Spec], dict[Tensor, QArray]]:
    plan, specs = scales.plan, dict(specs)
    constants = corrected(plan, entries, constants)
    arguments = scales.arguments(entries, constants)
    by_slot, zero_points, channels = in_float64(scales.compute, arguments, activations, sizes)
    for tensor, (scale, zero_point) in scales.by_tensor(by_slot, zero_points, channels).items():
        specs[tensor] = dataclasses.replace(specs[tensor], scale=scale, zero_point=zero_point)

    rounded = {}
    for tensor, values in constants.items():
        if tensor.scale is None:
            rounded[tensor] = QArray(values)
        elif tensor in plan.weights:
            rounded[tensor] = _weights(plan, tensor, values, specs[tensor])
        elif tensor not in plan.biases:
            # An infinite mask saturates either way, but would make the gradient of its scale NaN.
            values = jnp.clip(values, -1e20, 1e20) if np.isinf(plan.sources[tensor].data).any() else values
            rounded[tensor] = quantize(values, specs[tensor])
    if plan.biases:
        inputs = np.repeat(scales.bias_slots[0], [tensor.size for tensor in plan.biases])
        rounded |= _biases(plan, constants, by_slot[inputs] * channels[scales.bias_channels()])
    return specs, rounded


def _weights(plan: Plan, tensor: Tensor, values: Array, spec: Spec) -> QArray:
    """Each weight gets its gradient, clipped or not: the scale follows the largest, so none is held back."""
    learns = plan.learns_scale(tensor)
    spec = spec if learns else dataclasses.replace(spec, scale=lax.stop_gradient(spec.scale))
    rounded = quantize(lax.stop_gradient(values), spec, plan.weights[tensor].levels)
    return dataclasses.replace(rounded, real=rounded.real + (values - lax.stop_gradient(values)))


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
