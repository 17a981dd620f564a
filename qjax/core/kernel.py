"""The kernel of an operator's primitive: one use of the operator, apart from what is computed."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..typing import Array
from .gradient import straight_through
from .operator import Call, Operator, Spec
from .primitive import Kernel, Tangents
from .qarray import QArray


class Arguments(NamedTuple):
    """What an operator is applied to, as a pytree. Its leaves that are JAX arrays go to the primitive."""

    operands: tuple[QArray | Any, ...]
    """None for one that is absent."""
    ranges: tuple[tuple[Any, Any], ...]
    """Each result's scale and zero point."""


@dataclasses.dataclass(frozen=True, eq=False)
class OperatorKernel(Kernel):
    """An operator with its attributes, its types, and whichever operands and scales are constants."""

    operator: Operator
    attrs: Mapping[str, object]
    arithmetic: str
    differentiable: bool
    """Each quantized result is followed by its real value."""
    formats: tuple[tuple[tuple[int, ...] | None, np.dtype, int], ...]
    """Each result's shape, type and channel axis."""
    structure: jax.tree_util.PyTreeDef
    """Of the `Arguments`."""
    constants: tuple[np.ndarray | None, ...]
    """Their leaves. None where the leaf is an operand of the primitive."""

    @functools.cached_property
    def _key(self) -> Hashable:
        constants = [None if c is None else (c.dtype, c.shape, c.tobytes()) for c in self.constants]
        options = (repr(sorted(self.attrs.items())), self.arithmetic, self.differentiable)
        return self.operator, options, self.formats, self.structure, *constants

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OperatorKernel) and self._key == other._key

    def __repr__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.attrs.items()) or self.operator.name

    def arrange(self, per_operand: Iterable[object]) -> Arguments:
        """One value for each operand of the primitive, laid out as the arguments. Constants get None."""
        remaining = iter(per_operand)
        return self.structure.unflatten(next(remaining) if c is None else None for c in self.constants)

    def unpack(self, leaves: Sequence[Array | None]) -> tuple[Call, Sequence[QArray | None]]:
        """The call and its operands, from the operands of the primitive."""
        remaining = iter(leaves)
        filled = (next(remaining) if c is None else c for c in self.constants)
        operands, ranges = self.structure.unflatten(filled)
        inputs = [
            None if x is None else _spec(x.shape, x.dtype, x.axis, x.scale, x.zero_point) for x in operands
        ]
        outputs = [_spec(*format_, *range_) for format_, range_ in zip(self.formats, ranges, strict=True)]
        return Call(self.attrs, tuple(inputs), tuple(outputs), self.arithmetic), operands

    def has_real(self, spec: Spec) -> bool:
        return self.differentiable and spec.scale is not None

    def with_reals(self, call: Call, results: Sequence[Array]) -> list[Array]:
        """The results of the primitive, from those of the operator."""
        flat = []
        for spec, result in zip(call.outputs, results, strict=True):
            flat.append(result)
            if self.has_real(spec):
                flat.append(QArray(result, spec.scale, spec.zero_point, axis=spec.axis).to_float())
        return flat

    def compute(self, *leaves: Array) -> list[Array]:
        call, operands = self.unpack(leaves)
        values = [None if operand is None else operand.values for operand in operands]
        results = self.operator.evaluate(call, *values)
        return self.with_reals(
            call, list(map(_kept_apart, results)) if self.operator.is_elementwise else results
        )

    def tangent(self, operands: Sequence[Array], results: Sequence[Array], tangents: Tangents) -> Tangents:
        call, inputs = self.unpack(operands)
        given = self.arrange(tangents)
        input_tangents = [
            _real_tangent(x, tangent) for x, tangent in zip(inputs, given.operands, strict=True)
        ]
        starts = np.cumsum([0] + [1 + self.has_real(spec) for spec in call.outputs]).tolist()
        exact = [results[start] for start in starts[:-1]]
        real_tangents = straight_through(self.operator, call, inputs, exact, input_tangents, given.ranges)
        flat: list[Array | None] = [None] * len(results)
        for spec, end, tangent in zip(call.outputs, starts[1:], real_tangents, strict=True):
            if spec.scale is None or self.differentiable:
                flat[end - 1] = tangent
        return flat


def _kept_apart(result: jax.Array) -> jax.Array:
    """A runtime rounds each float result. XLA would fuse a product into the next sum, even across a barrier."""
    return jnp.where(jnp.isnan(result), np.nan, result) if result.dtype == np.float32 else result


def _real_tangent(operand: QArray | None, tangents: QArray) -> Array | None:
    if operand is None:
        return None
    return tangents.values if operand.scale is None else tangents.real


def _spec(
    shape: tuple[int, ...] | None, dtype: np.dtype, axis: int, scale: Array | None, zero_point: Array
) -> Spec:
    # A learned zero point is a whole float, so that it can have a gradient.
    return Spec(shape, dtype, scale, None if scale is None else zero_point.astype(np.int32), axis)
