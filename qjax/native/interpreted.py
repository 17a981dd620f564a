"""The two ways into the interpreter: from a lowering, and as the CPU form of `qjax_fused`."""

from collections.abc import Callable
from typing import TypeVar

import jax

from ..core.fused import Fused
from ..core.jaxprs import staged
from ..core.primitive import ArrayFunction, Levels
from . import library
from .interpreter.calls import interpret

Result = TypeVar("Result")


def in_one_call(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, run by the interpreter. For use in a lowering; it may close over traced arrays.

    What is no traced array in its result, a pytree, stays as it is. So do NumPy arguments.
    """

    def interpreted(*arguments: object) -> Result:
        kernels = library.selected()
        if kernels is None:
            return function(*arguments)
        with jax.enable_x64(True):
            closed, operands, rebuild = staged(lambda: function(*arguments))
            return rebuild(interpret(kernels, closed, operands))

    return interpreted


def fused_form(kernel: Fused, levels: Levels) -> ArrayFunction | None:
    """The native stand-in for `kernel.compute`."""
    kernels = library.selected()
    return None if kernels is None else lambda *operands: interpret(kernels, kernel.jaxpr, operands)
