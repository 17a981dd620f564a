"""Hands instructions to XLA as native calls."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...typing import Array
from ..library import Library
from .builder import Builder
from .instructions import Buffer, Instruction, InXla, Op, View
from .layout import encode
from .translation import translate

Step = Instruction | InXla


def interpret(kernels: Library, closed: Any, operands: Sequence[Array]) -> list[Array]:
    """The results of a jaxpr. For use in a lowering, where 64-bit types are on and nothing is differentiated."""
    builder = Builder()
    inputs = [View.new(x.dtype, x.shape) for x in operands]
    outputs = translate(builder, closed, inputs)
    steps, outputs = _with_whole_buffers(builder, outputs)
    runs = [list(run) for _, run in itertools.groupby(_needed(steps, outputs), type)]
    last_run = {x.buffer: index for index, run in enumerate(runs) for step in run for x in step.operands}
    last_run.update((x.buffer, len(runs)) for x in outputs)
    arrays = {view.buffer: x for view, x in zip(inputs, operands, strict=True)}

    def array(view: View) -> Array:
        if not view.size:
            return jnp.zeros(view.shape, view.dtype)
        return jnp.reshape(arrays[view.buffer] if view.buffer.data is None else view.buffer.data, view.shape)

    for index, run in enumerate(runs):
        for step in run:
            if isinstance(step, InXla):
                found = step.function(*map(array, step.operands))
                arrays.update(zip((x.buffer for x in step.results), found, strict=True))
        if instructions := [step for step in run if isinstance(step, Instruction)]:
            shapes = {x.buffer: x.shape for x in outputs}
            buffers = dict.fromkeys(
                x.buffer for step in instructions for x in step.views if x.buffer.data is None
            )
            known = [buffer for buffer in buffers if buffer in arrays]
            made = [buffer for buffer in buffers if buffer not in arrays and last_run.get(buffer, 0) > index]
            encoded = encode(instructions, known + made)
            types = [jax.ShapeDtypeStruct(shapes.get(x, (x.size,)), x.dtype) for x in made]
            scratch = jax.ShapeDtypeStruct((encoded.scratch_bytes,), jnp.uint8)
            call = jax.ffi.ffi_call(
                kernels.target("qjax_interpret"), [*types, scratch], vmap_method="sequential"
            )
            arrays.update(zip(made, call(encoded.code, *(arrays[x] for x in known)), strict=False))
    return [array(view) for view in outputs]


def _with_whole_buffers(builder: Builder, outputs: Sequence[View]) -> tuple[list[Step], list[View]]:
    """The steps and the outputs, with a copy of each view that XLA gets and that is not all of its buffer."""

    def whole(x: View) -> View:
        is_whole = x.is_contiguous and x.size == x.buffer.size and x.dtype == x.buffer.dtype
        return x if is_whole else builder.copy(x)

    steps, builder.steps = builder.steps, []
    for step in steps:
        if isinstance(step, InXla):
            step.operands = [whole(x) for x in step.operands]
        builder.steps.append(step)
    return builder.steps, [whole(x) for x in outputs]


def _needed(steps: Sequence[Step], outputs: Sequence[View]) -> list[Step]:
    """The steps that lead to the outputs. A loop stays as it is."""
    live: set[Buffer] = {x.buffer for x in outputs}
    kept, depth = [], 0
    for step in reversed(steps):
        if isinstance(step, InXla):
            is_needed = step.has_effects or any(x.buffer in live for x in step.results)
        else:
            depth += (-1 if step.target is step else 1) if step.op is Op.JUMP else 0
            is_needed = depth > 0 or step.result is None or step.result.buffer in live
        if is_needed:
            kept.append(step)
            live.update(x.buffer for x in step.operands)
    return kept[::-1]
