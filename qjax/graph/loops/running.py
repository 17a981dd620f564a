"""Runs a schedule for one sample: each loop as a `lax.scan`, with what differs between its steps stacked."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.operator import Spec
from ...core.portable import stop_gradient
from ...core.qarray import QArray
from ...fixedpoint.scales import namespace
from ...typing import Array
from ..ir import Tensor
from .schedule import STEP, Block, Loop, Schedule

T = TypeVar("T")

Evaluate = Callable[[Block, dict[Tensor, QArray], Mapping[Tensor, Spec]], None]
"""Adds a block's results to the values, which have what it reads. The specs are those of what it writes."""


class Runner:
    """Holds the values that a schedule has given so far. Those from loops are held without their formats.

    Args:
        schedule: What to run.
        values: Of the inputs and constants. A stack of constants may be given in place of its tensors.
        specs: Of the computed tensors that have a scale. Here too a stack may stand for its tensors.
    """

    def __init__(
        self, schedule: Schedule, values: Mapping[Tensor, QArray], specs: Mapping[Tensor, Spec]
    ) -> None:
        self._schedule, self._values, self._specs = schedule, dict(values), specs
        self._places: dict[Tensor, tuple[Tensor, int]] = {}
        """The stack and the row of each tensor that a loop has written."""
        self._last: dict[Tensor, QArray] = {}
        """What the last step of each loop would have carried on."""

    def run(self, outside: Evaluate, inside: Evaluate) -> None:
        """`outside` evaluates the nodes between the loops, and `inside` one step of a loop."""
        for item in self._schedule.items:
            if isinstance(item, Loop):
                self._run_loop(item, inside)
            else:
                self._values.update({tensor: self.value(tensor) for tensor in item.reads})
                outside(item, self._values, self._specs)

    def value(self, tensor: Tensor) -> QArray:
        """That of a tensor which the schedule wants or reads."""
        if tensor in self._values:
            return self._values[tensor]
        if tensor in self._schedule.merged:
            join, parts = self._schedule.merged[tensor]
            axis = join.attrs["axis"] % len(tensor.shape)
            joined = jax.tree.map(lambda x: jnp.moveaxis(x, 0, axis).reshape(tensor.shape), self.stack(parts))
            return _in_format(joined, self._specs.get(join.output))
        return _in_format(self._bare(tensor), self._specs.get(tensor))

    def stack(self, tensors: Sequence[Tensor]) -> QArray:
        """The values of computed tensors along a new first axis, without their formats."""
        parts = []
        for stack, run in itertools.groupby(tensors, lambda t: self._places.get(t, (None,))[0]):
            if stack is None:
                parts.append(jax.tree.map(lambda *xs: jnp.stack(xs), *map(self._bare, run)))
            else:
                rows = [self._places[tensor][1] for tensor in run]
                parts.append(jax.tree.map(lambda x, rows=rows: _rows(x, rows), self._values[stack]))
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)

    def _bare(self, tensor: Tensor) -> QArray:
        if tensor in self._values:
            return _without_format(self._values[tensor])
        if tensor in self._last:
            return self._last[tensor]
        stack, row = self._places[tensor]
        return jax.tree.map(lambda x: lax.index_in_dim(x, row, keepdims=False), self._values[stack])

    def _run_loop(self, loop: Loop, evaluate: Evaluate) -> None:
        columns = {tensor: self._schedule.columns[stack] for tensor, stack in loop.stacks.items()}
        shared = {tensor: self.value(tensor) for tensor in loop.body.reads if tensor not in columns}
        fed, specs = {STEP: QArray(np.arange(len(loop.steps), dtype=np.int32))}, {}
        for tensor, column in columns.items():
            stack = loop.stacks[tensor]
            if tensor.data is None:
                specs[tensor] = self._specs.get(stack) or _stacked_spec(list(map(self._specs.get, column)))
                if tensor in loop.body.reads and tensor not in loop.carried:
                    fed[tensor] = self.stack(column)
            elif stack in self._values:
                fed[tensor] = self._values[stack]
            elif all(
                self._values[t].values is self._values[tensor].values and t.scale is None for t in column
            ):
                shared[tensor] = self._values[tensor]
            else:
                fed[tensor] = jax.tree.map(_stacked, *map(self._values.__getitem__, column))
        quantized = {tensor: spec for tensor, spec in specs.items() if spec and spec.scale is not None}

        def step(
            carry: list[QArray], row: tuple[list[QArray], list[Array]]
        ) -> tuple[list[QArray], list[QArray]]:
            given = dict(zip((*loop.carried, *fed), (*carry, *row[0]), strict=True))
            now = {tensor: Spec(tensor.shape, tensor.dtype) for tensor in specs if tensor not in quantized}
            for (tensor, spec), (scale, zero_point) in zip(quantized.items(), row[1], strict=True):
                now[tensor] = dataclasses.replace(
                    spec, shape=tensor.shape, scale=scale, zero_point=zero_point
                )
            values = shared | {tensor: _in_format(x, now.get(tensor)) for tensor, x in given.items()}
            evaluate(loop.body, values, now)
            carry = [_without_format(values[tensor]) for tensor in loop.carried.values()]
            return carry, [_without_format(values[tensor]) for tensor in loop.stacked_results]

        first = [self._bare(columns[tensor][0]) for tensor in loop.carried]
        rows = list(fed.values()), [(spec.scale, spec.zero_point) for spec in quantized.values()]
        # Steps that only move values are one gather, whose gradient is not as large as the input in each step.
        at_once = not first and all(node.operator.keeps_scale for node in loop.body.nodes)
        last, stacks = _scan(step, first, rows, len(loop.steps), at_once)
        self._last.update(zip(loop.carried.values(), last, strict=True))
        for tensor, stacked in zip(loop.stacked_results, stacks, strict=True):
            self._values[loop.stacks[tensor]] = stacked
            self._places.update((t, (loop.stacks[tensor], row)) for row, t in enumerate(columns[tensor]))


def _scan(
    step: Callable[..., tuple[list[QArray], T]], first: list[QArray], rows: object, length: int, at_once: bool
) -> tuple[list[QArray], T]:
    """`lax.scan`, or `vmap` if `at_once`. What NumPy holds, and is equal in all rows, stays a constant."""
    leaves, structure = jax.tree.flatten(rows)
    varying = {id(x): x for x in leaves if not isinstance(x, np.ndarray) or (x != x[0]).any()}

    def turn(carry: list[QArray], row: Sequence[Array]) -> tuple[list[QArray], T]:
        now = dict(zip(varying, row, strict=True))
        filled = [now[id(x)] if id(x) in now else x[0, ...] for x in leaves]
        after, results = step(carry, jax.tree.unflatten(structure, filled))
        return jax.tree.map(lambda x: _varying_along(x, axes), after), results

    # Under `shard_map` a carry must differ between the same devices at both ends of a step.
    axes = _varying_axes(jax.tree.leaves((first, leaves)))
    xs = [jnp.asarray(x) for x in varying.values()]
    if at_once:
        return first, jax.vmap(lambda row: turn(first, row)[1], axis_size=length)(xs)
    return lax.scan(turn, jax.tree.map(lambda x: _varying_along(x, axes), first), xs, length)


def _varying_axes(arrays: Iterable[Array]) -> frozenset[Hashable]:
    return frozenset[Hashable]().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def _varying_along(x: Array, axes: frozenset[Hashable]) -> Array:
    missing = axes - _varying_axes([x])
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def _rows(stack: Array, rows: Sequence[int]) -> Array:
    low, high = min(rows), max(rows) + 1
    if list(rows) == list(range(low, high)):
        return lax.slice_in_dim(stack, low, high)
    if list(rows) == list(reversed(range(low, high))):
        return lax.rev(lax.slice_in_dim(stack, low, high), (0,))
    return stack[np.array(rows)]


def _stacked(*arrays: Array) -> Array:
    return namespace(*arrays).stack(arrays)


def _stacked_spec(specs: Sequence[Spec | None]) -> Spec | None:
    last = specs[-1]
    if last is None or last.scale is None:
        return None
    scales, zero_points = zip(*((spec.scale, spec.zero_point) for spec in specs if spec), strict=True)
    return dataclasses.replace(last, scale=_stacked(*scales), zero_point=_stacked(*zero_points))


def _without_format(x: QArray) -> QArray:
    return QArray(jnp.asarray(x.values), real=x.real)


def _in_format(x: QArray, spec: Spec | None) -> QArray:
    """A reader's gradient reaches the scale through `real` alone."""
    if spec is None or spec.scale is None:
        return x
    stored_as = spec.dtype if spec.dtype.itemsize == 8 else None
    return QArray(
        x.values, stop_gradient(spec.scale), stop_gradient(spec.zero_point), x.real, spec.axis, stored_as
    )
