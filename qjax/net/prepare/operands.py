"""From float constants and learned ranges to the scales and integers of the graph.

`apply` and `train_apply` run this on JAX arrays, and `freeze` on NumPy arrays, with the same bits. Rounding
passes the gradient of each weight and bias straight through. Only a `stretch` has one through the scales.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...core.fused import fused
from ...core.operator import Spec
from ...core.portable import in_float64, joined, pieces, stop_gradient
from ...core.qarray import QArray
from ...fixedpoint.scales import namespace
from ...graph import Graph, Tensor
from ...typing import Array
from ..plan.plan import Plan
from . import moving, ranges
from .growth import Growth
from .ranges import Entries, Entry
from .rounding import quantize, quantize_weights
from .scales import Format, Scales


@dataclasses.dataclass(frozen=True)
class Operands:
    """What the nodes of a plan need besides their inputs."""

    specs: Mapping[Tensor, Spec]
    """For every tensor."""
    constants: Mapping[Tensor, QArray]
    sizes: Array
    """What `growth` estimates for each of `plan.ranges_by_name`."""


def in_one_operation(function: Callable[[], Operands]) -> Operands:
    """What `function` prepares in hundreds of small operations, which XLA is slow to compile, as one."""
    found: list[Operands] = []

    def arrays() -> tuple[list[Format], list[QArray], Array]:
        found.append(operands := function())
        formats = [(spec.scale, spec.zero_point) for spec in operands.specs.values()]
        return formats, list(operands.constants.values()), operands.sizes

    formats, constants, sizes = fused(arrays)
    specs = {
        tensor: dataclasses.replace(spec, scale=scale, zero_point=zero_point)
        for (tensor, spec), (scale, zero_point) in zip(found[0].specs.items(), formats, strict=True)
    }
    return Operands(specs, dict(zip(found[0].constants, constants, strict=True)), sizes)


def real_constants(plan: Plan, from_model: Mapping[str, Array]) -> dict[Tensor, Array]:
    """The float value of each constant in `plan.sources`, given those that the model's parameters decide."""
    xp = namespace(*from_model.values())

    @functools.cache
    def value(source: Tensor) -> Array:
        if source.origin is None:
            return from_model[source.name] if source.name in from_model else xp.asarray(source.data)
        function, arguments = source.origin
        return in_float64(lambda *values: [function(*values)], *map(value, arguments))[0]

    return {tensor: value(source) for tensor, source in plan.sources.items()}


def corrected(plan: Plan, entries: Entries, constants: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
    """`constants` with what equalisation, adaptive rounding and bias correction found."""
    tensors = [t for t in constants if ranges.is_correction(entries.get(t.name, {}))]
    if not tensors:
        return constants

    def correct(found: list[Entry], values: list[Array]) -> list[Array]:
        return list(map(ranges.corrected, found, map(plan.weights.get, tensors), values))

    results = in_float64(correct, [entries[t.name] for t in tensors], [constants[t] for t in tensors])
    return {**constants, **dict(zip(tensors, results, strict=True))}


def prepare(
    plan: Plan, entries: Entries, constants: Mapping[Tensor, Array], averages: moving.Moving | None = None
) -> Operands:
    """The scales and integer constants for these ranges and float constants, and for moving ranges if any."""
    # A constant that no parameter decides may be NumPy's, and must follow the others.
    xp = namespace(*constants.values(), *jax.tree.leaves(entries))
    constants = {tensor: xp.asarray(values) for tensor, values in constants.items()}
    activations, sizes = _activations(plan, entries, constants, averages)
    specs = {t: dataclasses.replace(t.spec, passes_clipped=t in plan.head) for t in plan.graph.tensors}
    specs, rounded = _rounded(Scales(plan), specs, entries, constants, activations, sizes)
    fixed = {t: t.holding(t.data) for t in plan.graph.tensors if t.data is not None and t not in constants}
    return Operands(specs, fixed | rounded, sizes[1] if sizes else xp.zeros(len(plan.learned_ranges)))


def prepare_again(
    plan: Plan,
    entries: Entries,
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
    constants = {tensor: jnp.asarray(constants[tensor]) for tensor in part.sources}

    def anew() -> Operands:
        specs, rounded = _rounded(Scales(part, before.specs), before.specs, entries, constants, None, None)
        return Operands({tensor: specs[tensor] for tensor in part.sources}, rounded, np.zeros(0))

    found = in_one_operation(anew)
    return Operands({**before.specs, **found.specs}, {**before.constants, **found.constants}, before.sizes)


def frozen_graph(plan: Plan, operands: Operands) -> Graph:
    """The plan's graph with these scales and integers, which must be NumPy's."""
    replacements = {}
    for tensor in dict.fromkeys([*plan.ranges, *plan.sources]):
        constant = operands.constants.get(tensor)
        held = operands.specs[tensor] if constant is None else constant
        data = None if constant is None else np.array(constant.values, tensor.dtype, order="C")
        replacements[tensor] = dataclasses.replace(
            tensor, scale=held.scale, zero_point=held.zero_point, data=data
        )
    return plan.graph.with_tensors(replacements)


def _activations(
    plan: Plan, entries: Entries, constants: Mapping[Tensor, Array], averages: moving.Moving | None
) -> tuple[Entry | None, Sequence[Array] | None]:
    """The arguments of `ranges.activation_formats`."""
    learned = [entries[range_.name] for range_ in plan.ranges_by_name]
    if not learned:
        return None, None
    stacked, sizes = ranges.stack(learned, ranges.ACTIVATION_FIELDS), None
    if plan.formats.version > 1:
        sizes = Growth(plan).sizes(entries, constants)
    if averages is not None:
        xp, started = namespace(*averages.values(), stacked["unit"]), moving.has_average(averages)
        ends = stop_gradient(averages["low"]), stop_gradient(averages["high"])
        found = in_float64(functools.partial(moving.formats, plan), *ends)
        for field, values in zip(("scale", "zero_point"), found, strict=True):
            stacked[field] = xp.where(started, values * stacked["unit"], stacked[field])
        if sizes is not None:
            sizes[0] = xp.where(started, averages.get("size", sizes[1]), sizes[0])
    return stacked, sizes


def _rounded(
    scales: Scales,
    specs: Mapping[Tensor, Spec],
    entries: Entries,
    constants: Mapping[Tensor, Array],
    activations: Entry | None,
    sizes: Sequence[Array] | None,
) -> tuple[dict[Tensor, Spec], dict[Tensor, QArray]]:
    plan, specs = scales.plan, dict(specs)
    constants = corrected(plan, entries, constants)
    formats, bias_scales = scales.resolve(entries, constants, activations, sizes)
    for tensor, (scale, zero_point) in formats.items():
        specs[tensor] = dataclasses.replace(specs[tensor], scale=scale, zero_point=zero_point)

    rounded = _biases(plan, constants, bias_scales) if plan.biases else {}
    for tensor, values in constants.items():
        if tensor.scale is None:
            rounded[tensor] = QArray(values)
        elif tensor in plan.weights:
            rounded[tensor] = quantize_weights(tensor, plan.weights[tensor], values, formats[tensor][0])
        elif tensor not in plan.biases:
            if np.isinf(plan.sources[tensor].data).any():
                # An infinite mask saturates either way, but would make the gradient of its scale NaN.
                values = values.clip(-1e20, 1e20)
            rounded[tensor] = quantize(values, specs[tensor])
    return specs, rounded


def _biases(plan: Plan, constants: Mapping[Tensor, Array], scales: Array) -> dict[Tensor, QArray]:
    """All biases, rounded in one operation. That is far below a step of the result, so gradients ignore it."""
    values = joined([stop_gradient(constants[tensor]) for tensor in plan.biases])
    rounded = quantize(values, Spec(None, np.dtype(np.int32), scales, np.zeros(scales.shape, np.int32)))
    shapes = [tensor.shape for tensor in plan.biases]
    parts = zip(plan.biases.items(), pieces(rounded.values, shapes), pieces(scales, shapes), strict=True)
    biases = {}
    for (tensor, bias), integers, scale in parts:
        integers = integers if bias.remainder is None else integers + bias.remainder
        scale = scale.ravel()[0] if plan.weights[bias.weights].axis is None else scale.ravel()
        zero_point = np.zeros(scale.shape, np.int32)
        biases[tensor] = QArray(integers, scale, zero_point, constants[tensor], stored_as=tensor.dtype)
    return biases
