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
from . import library, operators, plans
from .scalars import in_one_call
from .steps import Link, Step, outline, pack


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
        own = [
            i for i in range(count) if (any(mapped[i]) if levels else isinstance(values[i], jax.Array))
        ] or [0]
        planned = plans.plan(operator, use, [None if i in own else x for i, x in enumerate(values)])
        if planned is None:
            return kernel.compute(*leaves)
        describe, reads = planned
        entry_point, fixed, size = in_one_call(lambda: _alone(kernels, describe(), len(reads)))()
        images = use.input.shape[0] if operators.slides(operator) else 1
        inputs = [jnp.asarray(values[index]).reshape(images, -1) for index in reads]
        if not all(all(mapped[index]) for index in reads):
            inputs = for_each_sample(*inputs)
        results = [jax.ShapeDtypeStruct((images, size), use.output.dtype)]
        (flat,) = call(kernels.target(entry_point), fixed, inputs, results)
        shape = use.output.shape or jax.eval_shape(kernel.compute, *leaves)[0].shape
        return kernel.with_reals(use, [flat.reshape(shape)])

    return compute


def _alone(kernels: library.Library, step: Step, inputs: int) -> tuple[str, list[Array], int]:
    """For a run of one step: its entry point, the operands before its inputs, and the size of its result."""
    links, buffers = [Link(step, tuple(range(inputs)), inputs)], range(inputs + 1)
    numbers, size = step.numbers(), math.prod(step.output)
    if namespace(numbers, step.weights) is np:
        return "qjax_run", [pack(kernels, links, buffers)], size
    return "qjax_pack_and_run", [outline(links, buffers), numbers, step.weights], size


def _maps_parameters(kernel: OperatorKernel, level: Sequence[bool], count: int) -> bool:
    """Whether a `vmap` runs over anything but the values of the first `count` operands."""
    operands, ranges = kernel.arrange(level)
    shared = (operands[count:], ranges, [(x.scale, x.zero_point) for x in operands[:count]])
    return any(jax.tree.leaves(shared))
