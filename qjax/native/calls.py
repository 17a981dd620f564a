"""Calls into the kernels from a lowering: for a packed run, and for one operator of a training step."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..core.kernel import OperatorKernel
from ..core.primitive import ArrayFunction, Levels
from ..fixedpoint.scales import namespace
from ..typing import Array
from . import library, operators
from .steps import Link, outline, pack


def call(
    target: str, fixed: Sequence[Array], inputs: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
) -> list[Array]:
    """Run a program on `inputs`. They and `results`, which give only shapes and types, end in one sample."""
    # Under vmap the kernels see more leading axes, and `fixed` is not copied for each sample.
    return list(jax.ffi.ffi_call(target, results, vmap_method="expand_dims")(*fixed, *inputs))


@jax.custom_batching.custom_vmap
def for_each_sample(*arrays: Array) -> list[Array]:
    """The arrays. Under `vmap`, those that the samples share are copied for each, as the kernels need."""
    return list(arrays)


@for_each_sample.def_vmap
def _copy_shared(size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
    pairs = zip(arrays, mapped, strict=True)
    copies = (x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in pairs)
    return for_each_sample(*copies), [True] * len(arrays)


def operator_form(kernel: OperatorKernel, levels: Levels) -> ArrayFunction | None:
    """The native stand-in for `kernel.compute`."""
    operator = kernel.operator
    kernels = library.selected() if operators.has_kernel(operator) else None
    if kernels is None or not all(maps_only_data(kernel, level) for level in levels):
        return None

    def compute(*leaves: Array) -> list[Array]:
        use, operands = kernel.unpack(leaves)
        count = operators.data_operands(operator)
        values = [None if operand is None else operand.values for operand in operands]
        if not operators.supports(operator, use, *values[count:]):
            return kernel.compute(*leaves)
        step = operators.describe(operator, use, *values[count:])
        sizes = zip(operators.reads(operator, use), (math.prod(step.input), step.second_size), strict=False)
        inputs = [jnp.asarray(values[index]).reshape(-1, size) for index, size in sizes]
        results = [jax.ShapeDtypeStruct((len(inputs[0]), math.prod(step.output)), use.output.dtype)]
        links, buffers = [Link(step, tuple(range(count)), count)], range(count + 1)
        numbers = step.numbers()
        if namespace(numbers, step.weights) is np:
            (flat,) = call(kernels.target("qjax_run"), [pack(kernels, links, buffers)], inputs, results)
        else:
            unpacked = [outline(links, buffers), numbers, step.weights]
            (flat,) = call(kernels.target("qjax_pack_and_run"), unpacked, inputs, results)
        shape = use.output.shape or jax.eval_shape(kernel.compute, *leaves)[0].shape
        return kernel.with_reals(use, [flat.reshape(shape)])

    return compute


def maps_only_data(kernel: OperatorKernel, level: Sequence[bool]) -> bool:
    """Whether a `vmap` runs over samples, with one set of weights and scales for all of them."""
    operands, ranges = kernel.arrange(level)
    count = operators.data_operands(kernel.operator)
    shared = (operands[count:], ranges, [(x.scale, x.zero_point) for x in operands[:count]])
    return all(x.values for x in operands[:count]) and not any(jax.tree.leaves(shared))
