"""From float constants and learned ranges to the scales and integers of the graph.

`apply` and `train_apply` run this on JAX arrays, and `freeze` on NumPy arrays, with the same bits. Rounding
passes the gradient of each weight and bias straight through. Only a `stretch` has one through the scales.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ...core.fused import fused
from ...core.operator import Spec
from ...core.portable import in_float64, joined, stop_gradient
from ...core.qarray import QArray
from ...fixedpoint.scales import namespace
from ...graph import Graph, Tensor
from ...graph.loops.schedule import Schedule
from ...typing import Array
from ..plan.plan import Plan
from . import moving, ranges
from .growth import Growth
from .offsets import with_fractions
from .ranges import Entries, Entry
from .repeats import joined_once, once_each, picked, spans, stacked_once
from .rounding import quantize, quantize_weights
from .scales import Format, Scales

_SMALL = 4096


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Operands:
    """What the nodes of a plan need besides their inputs. A pytree, so that it can be the result of `fused`."""

    specs: Mapping[Tensor, Spec]
    """For every tensor; or, if prepared for a schedule, for its stacks and the tensors that it uses alone."""
    constants: Mapping[Tensor, QArray]
    sizes: Array
    """What `growth` estimates for each of `plan.ranges_by_name`."""

    def tree_flatten(self) -> tuple[Sequence[object], tuple[dict[Tensor, Spec], list[Tensor]]]:
        formats = [(spec.scale, spec.zero_point) for spec in self.specs.values()]
        bare = {t: dataclasses.replace(spec, scale=None, zero_point=None) for t, spec in self.specs.items()}
        return (formats, list(self.constants.values()), self.sizes), (bare, list(self.constants))

    @classmethod
    def tree_unflatten(
        cls, keys: tuple[dict[Tensor, Spec], list[Tensor]], parts: tuple[list[Format], list[QArray], Array]
    ) -> "Operands":
        (bare, tensors), (formats, constants, sizes) = keys, parts
        specs = {
            tensor: dataclasses.replace(spec, scale=scale, zero_point=zero_point)
            for (tensor, spec), (scale, zero_point) in zip(bare.items(), formats, strict=True)
        }
        return cls(specs, dict(zip(tensors, constants, strict=True)), sizes)


def real_constants(plan: Plan, from_model: Mapping[str, Array]) -> dict[Tensor, Array]:
    """The float value of each constant in `plan.sources`, given those that the model's parameters decide."""
    xp = namespace(*from_model.values())
    equal: dict[Hashable, Array] = {}

    @functools.cache
    def value(source: Tensor) -> Array:
        if source.origin is None and source.name in from_model:
            return from_model[source.name]
        if source.origin is None:
            # Each step of a loop has a copy of its small constants.
            key = (source.shape, source.dtype, source.data.tobytes()) if source.size <= _SMALL else source
            if key not in equal:
                equal[key] = xp.asarray(source.data)
            return equal[key]
        function, arguments = source.origin
        return in_float64(lambda *values: [function(*values)], *map(value, arguments))[0]

    return {tensor: value(source) for tensor, source in plan.sources.items()}


def corrected(plan: Plan, entries: Entries, constants: Mapping[Tensor, Array]) -> Mapping[Tensor, Array]:
    """`constants` with what equalisation, adaptive rounding and bias correction found."""
    tensors = [t for t in constants if ranges.is_correction(entries.get(t.name, {}))]
    if not tensors:
        return constants

    def correct(group: list[Tensor], found: list[Entry], values: list[Array]) -> list[Array]:
        return list(map(ranges.corrected, found, map(plan.weights.get, group), values))

    # One call compiles sooner. NumPy compiles nothing, and would hold a whole model in float64.
    is_numpy = namespace(*(constants[t] for t in tensors)) is np
    results = dict(constants)
    for group in [[tensor] for tensor in tensors] if is_numpy else [tensors]:
        arguments = [entries[t.name] for t in group], [constants[t] for t in group]
        results.update(zip(group, in_float64(functools.partial(correct, group), *arguments), strict=True))
    return results


def prepare(
    plan: Plan,
    entries: Entries,
    constants: Mapping[Tensor, Array],
    averages: moving.Moving | None = None,
    schedule: Schedule | None = None,
) -> Operands:
    """The scales and integer constants for these ranges and float constants, and for moving ranges if any.

    With a `schedule`, what differs between the steps of a loop comes as stacks, in as many operations as one step.
    """
    # A constant that no parameter decides may be NumPy's, and must follow the others.
    xp = namespace(*constants.values(), *jax.tree.leaves(entries))
    constants = dict(zip(constants, once_each(xp.asarray, list(constants.values())), strict=True))
    activations, sizes = _activations(plan, entries, constants, averages)
    graph, stacks = plan.graph, schedule.columns if schedule else {}
    alone = {*schedule.alone, *graph.inputs} if schedule and stacks else graph.consumers
    like = {t: t for t in graph.tensors if t in alone} | {
        stack: column[-1] for stack, column in stacks.items()
    }
    specs = {t: dataclasses.replace(one.spec, passes_clipped=one in plan.head) for t, one in like.items()}
    specs, rounded = _rounded(Scales(plan), specs, entries, constants, activations, sizes, stacks)
    fixed = {t: t.holding(t.data) for t in graph.tensors if t.data is not None and t not in constants}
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
        specs, rounded = _rounded(
            Scales(part, before.specs), before.specs, entries, constants, None, None, {}
        )
        return Operands({tensor: specs[tensor] for tensor in part.sources}, rounded, np.zeros(0))

    found = fused(anew)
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
        sizes = Growth(plan).sizes(stacked, entries, constants)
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
    stacks: Mapping[Tensor, Sequence[Tensor]],
) -> tuple[dict[Tensor, Spec], dict[Tensor, QArray]]:
    """`specs` with their scales, and the integers of the constants and stacks among them."""
    plan, specs = scales.plan, dict(specs)
    constants = corrected(plan, entries, constants)
    wanted = {*specs, *(bias.offset.constant for bias in plan.biases.values() if bias.offset)}
    formats, bias_scales = scales.resolve(entries, constants, activations, sizes, wanted, stacks)
    for tensor, (scale, zero_point) in formats.items():
        if tensor in specs:
            specs[tensor] = dataclasses.replace(specs[tensor], scale=scale, zero_point=zero_point)
    constants = with_fractions(plan, constants, lambda t: formats[t][0] if t in formats else specs[t].scale)

    members = {t: (t,) for t in constants if t in specs} | {
        s: c for s, c in stacks.items() if c[-1] in constants
    }
    reals = {
        tensor: stacked_once([constants[t] for t in column]) if tensor in stacks else constants[tensor]
        for tensor, column in members.items()
    }
    rounded = _biases(plan, constants, bias_scales, members, reals) if plan.biases else {}
    for tensor, values in reals.items():
        if tensor.scale is None:
            rounded[tensor] = QArray(values)
        elif tensor in plan.weights:
            rounded[tensor] = quantize_weights(tensor, plan.weights[tensor], values, formats[tensor][0])
        elif tensor not in rounded:
            if any(np.isinf(plan.sources[member].data).any() for member in members[tensor]):
                # An infinite mask saturates either way, but would make the gradient of its scale NaN.
                values = values.clip(-1e20, 1e20)
            rounded[tensor] = quantize(values, dataclasses.replace(specs[tensor], shape=tensor.shape))
    return specs, rounded


def _biases(
    plan: Plan,
    constants: Mapping[Tensor, Array],
    scales: Array,
    members: Mapping[Tensor, Sequence[Tensor]],
    reals: Mapping[Tensor, Array],
) -> dict[Tensor, QArray]:
    """All biases, rounded in one operation. That is far below a step of the result, so gradients ignore it.

    `members` has the tensors in each constant or stack that is wanted, and `reals` its float values.
    """
    values = joined_once(once_each(stop_gradient, [constants[tensor] for tensor in plan.biases]))
    integers = quantize(
        values, Spec(None, np.dtype(np.int32), scales, np.zeros(scales.shape, np.int32))
    ).values
    if any(bias.remainder is not None for bias in plan.biases.values()):
        lost = [
            np.zeros(t.size, np.int32) if b.remainder is None else b.remainder for t, b in plan.biases.items()
        ]
        integers = integers + joined(lost)
    span_of = dict(zip(plan.biases, spans([tensor.size for tensor in plan.biases]), strict=True))
    elements, channels = {}, []
    for tensor, column in members.items():
        if column[-1] in plan.biases:
            rows = np.stack([span_of[member] for member in column])
            elements[tensor] = rows.reshape(tensor.shape)
            rows = rows[:, 0] if plan.weights[plan.biases[column[-1]].weights].axis is None else rows
            channels.append(rows[0, ...] if tensor is column[-1] else rows)
    parts = zip(elements, picked(integers, list(elements.values())), picked(scales, channels), strict=True)
    return {
        tensor: QArray(part, scale, np.zeros(scale.shape, np.int32), reals[tensor], stored_as=tensor.dtype)
        for tensor, part, scale in parts
    }
