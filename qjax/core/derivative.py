"""An operator's derivative as a primitive of its own, where a faster backward pass can take over."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from ..typing import Array
from .kernel import Arguments, OperatorKernel
from .operator import Operator, Scale
from .primitive import Kernel, Levels, Tangents, batched_tangents, make_linear_primitive, plain_tangents

HAS_CPU_BACKWARD: list[Callable[[Operator], bool]] = []
"""Tests for the operators without weights that gain from it too. `qjax.native` adds its own."""


@dataclasses.dataclass(frozen=True)
class Derivative(Kernel):
    """The kernel of `qjax_derivative`: an operator's linear map from tangents, or its transpose.

    Its operands are the operator's own and its result, all without their real values, and then the
    tangents. So the backward pass keeps integers, and has one place where a CPU form can take over.
    """

    kernel: OperatorKernel
    levels: Levels
    kept: tuple[bool, ...]
    """For each of the operator's operands."""
    moving: tuple[int, ...]
    """The operands that have tangents."""
    tangents: tuple[jax.ShapeDtypeStruct, ...]
    transposed: bool = False

    def __repr__(self) -> str:
        name = self.kernel.operator.name.lower()
        return f"{name} transposed" if self.transposed else name

    def split(self, operands: Sequence[Array]) -> tuple[list[Array | None], Array, Sequence[Array]]:
        """The operator's operands, its integer result, and the tangents or the cotangent."""
        remaining = iter(operands)
        return [next(remaining) if kept else None for kept in self.kept], next(remaining), list(remaining)

    def compute(self, *operands: Array) -> Sequence[Array]:
        leaves, result, linear = self.split(operands)

        def forward(*tangents: Array) -> Any:
            by_index = dict(zip(self.moving, tangents, strict=True))
            moving = [by_index.get(index) for index in range(len(leaves))]
            return batched_tangents(self.kernel, self.levels, leaves, (result, None), moving)[1]

        if not self.transposed:
            return [forward(*linear)]
        return jax.vjp(forward, *(jnp.zeros(t.shape, t.dtype) for t in self.tangents))[1](linear[0])

    def tangent(self, operands: Sequence[Array], results: Sequence[Array], tangents: Tangents) -> Tangents:
        return plain_tangents(self.compute, operands, tangents)


def operator_tangents(
    kernel: OperatorKernel,
    levels: Levels,
    operands: Sequence[Array],
    results: Sequence[Array],
    tangents: Tangents,
) -> Tangents:
    """The tangent rule of every operator's primitive."""
    positions = kernel.arrange(range(len(operands)))
    counted = _with_effect(kernel.operator, positions)
    moving = {
        index: tangent for index, tangent in enumerate(tangents) if tangent is not None and index in counted
    }
    if not (moving and _is_worth_a_primitive(kernel, operands)):
        return batched_tangents(kernel, levels, operands, results, tangents)
    reals = {operand.real for operand in positions.operands if operand is not None}
    kept = tuple(index not in reals for index in range(len(operands)))
    shapes = tuple(jax.ShapeDtypeStruct(tangent.shape, tangent.dtype) for tangent in moving.values())
    derivative = Derivative(kernel, levels, kept, tuple(moving), shapes)
    residuals = (*itertools.compress(operands, kept), results[0])
    return [None, *_derivative_p.bind(*residuals, *moving.values(), kernel=derivative, levels=())]


def _with_effect(operator: Operator, positions: Arguments) -> Container[object]:
    """The operands whose tangents reach the result. Those of an input's scale are part of its real value's."""
    inputs = {x.values if x.real is None else x.real for x in positions.operands if x is not None}
    return inputs.union(*positions.ranges) if operator.scale is Scale.OWN else inputs


def _is_worth_a_primitive(kernel: OperatorKernel, operands: Sequence[Array]) -> bool:
    """Under a mesh the derivative is plain JAX, which XLA can split across devices."""
    operator = kernel.operator
    gains = operator.weights is not None or any(test(operator) for test in HAS_CPU_BACKWARD)
    if not (gains and kernel.differentiable and jax.sharding.get_abstract_mesh().empty):
        return False
    present = kernel.structure.unflatten([True] * len(kernel.constants))
    result_scale, _ = present.ranges[0]
    rounds_floats = operator.rounds_operand and operands[0].dtype == np.float32
    return len(present.ranges) == 1 and bool((present.operands[0].scale or rounds_floats) and result_scale)


def _transpose(derivative: Derivative, operands: Sequence[Array], cotangents: Sequence[Array]) -> Tangents:
    residuals = operands[: sum(derivative.kept) + 1]
    opposite = dataclasses.replace(derivative, transposed=not derivative.transposed)
    results = _derivative_p.bind(*residuals, *cotangents, kernel=opposite, levels=())
    return [None] * len(residuals) + list(results)


def _result_avals(derivative: Derivative, operands: Sequence[ShapedArray]) -> list[ShapedArray]:
    if derivative.transposed:
        return [ShapedArray(tangent.shape, tangent.dtype) for tangent in derivative.tangents]
    result = operands[sum(derivative.kept)]
    return [ShapedArray(result.shape, np.dtype(np.float32))]


_derivative_p = make_linear_primitive("derivative", _result_avals, _transpose)
