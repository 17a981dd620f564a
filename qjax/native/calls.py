"""Calls into the kernels from a lowering: for a packed run, and for one operator of a training step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.kernel import OperatorKernel
from ..core.primitive import ArrayFunction, Levels
from ..fixedpoint.scales import namespace
from ..typing import Array
from . import library, operators, plans
from .interpreted import in_one_call
from .steps import Constants, Link, outline, pack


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
    operator, count = kernel.operator, plans.data_operands(kernel.operator)
    kernels = library.selected() if plans.pays_alone(operator) else None
    if kernels is None or any(_maps_parameters(kernel, level, count) for level in levels):
        return None
    mapped = [[bool(kernel.arrange(level).operands[i].values) for level in levels] for i in range(count)]

    def compute(*leaves: Array) -> list[Array]:
        use, operands = kernel.unpack(leaves)
        values = [None if operand is None else operand.values for operand in operands]
        changing = [any(mapped[i]) if levels else isinstance(values[i], jax.Array) for i in range(count)]
        own = [index for index in range(count) if changing[index]] or [0]
        constants = [None if index in own else x for index, x in enumerate(values)]
        alone = in_one_call(lambda: _alone(kernels, kernel, leaves, constants))()
        if alone is None:
            return kernel.compute(*leaves)
        entry_point, fixed, reads, size = alone
        images = use.input.shape[0] if operators.slides(operator) else 1
        inputs = [jnp.asarray(values[index]).reshape(images, -1) for index in reads]
        if not all(all(mapped[index]) for index in reads):
            inputs = for_each_sample(*inputs)
        results = [jax.ShapeDtypeStruct((images, size), use.output.dtype)]
        (flat,) = call(kernels.target(entry_point), fixed, inputs, results)
        shape = use.output.shape or jax.eval_shape(kernel.compute, *leaves)[0].shape
        return kernel.with_reals(use, [flat.reshape(shape)])

    return compute


class _Alone(NamedTuple):
    """A run of one step."""

    entry_point: str
    fixed: list[Array]
    """The arguments before the inputs."""
    reads: tuple[int, ...]
    """The positions of the inputs among the operator's operands."""
    result_size: int


def _alone(
    kernels: library.Library, kernel: OperatorKernel, leaves: Sequence[Array], constants: Constants
) -> _Alone | None:
    # Unpacking rounds the zero points. Done here, that is no fusion of XLA's.
    planned = plans.plan(kernel.operator, kernel.unpack(leaves)[0], constants)
    if planned is None:
        return None
    describe, reads = planned
    step, buffers = describe(), range(len(reads) + 1)
    links = [Link(step, tuple(buffers[:-1]), buffers[-1])]
    numbers, size = step.numbers(), math.prod(step.output)
    if namespace(numbers, step.weights) is np:
        return _Alone("qjax_run", [pack(kernels, links, buffers)], reads, size)
    return _Alone("qjax_pack_and_run", [outline(links, buffers), numbers, step.weights], reads, size)


def _maps_parameters(kernel: OperatorKernel, level: Sequence[bool], count: int) -> bool:
    """Whether a `vmap` runs over anything but the values of the first `count` operands."""
    operands, ranges = kernel.arrange(level)
    shared = (operands[count:], ranges, [(x.scale, x.zero_point) for x in operands[:count]])
    return any(jax.tree.leaves(shared))
