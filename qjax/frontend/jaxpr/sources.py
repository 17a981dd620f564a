"""Finds the line of the user's code behind an equation or an exception."""

import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

from jax.extend import core

from ...text import printable

_LIBRARIES = ("jax", "jaxlib", "flax", "equinox", "haiku", "keras", "einops", "jaxtyping", "numpy", "qjax")


@functools.cache
def _is_users(file: str) -> bool:
    # In a checkout, some of qjax's packages lie outside its folder.
    own = [name for name in list(sys.modules) if name.startswith("qjax.")]
    modules = [sys.modules.get(name) for name in (*_LIBRARIES, *own)]
    folders = [folder for module in modules for folder in getattr(module, "__path__", ())]
    if file.startswith(("<frozen", *(os.path.join(folder, "") for folder in folders))):
        return False
    return "-packages" in file or not file.startswith(sysconfig.get_path("stdlib"))


def is_keras(file: str) -> bool:
    folders = getattr(sys.modules.get("keras"), "__path__", ())
    return any(file.startswith(folder + os.sep) for folder in folders)


def _place(file: str, line: int | None) -> str:
    here = os.path.join(os.getcwd(), "")
    return f"{file.removeprefix(here)}:{line}"


def of_equation(equation: core.JaxprEqn, outer: str) -> str:
    """`outer` stands in where the function that was being traced has no line of the user's.

    Frames beyond that function are ignored: JAX caches its trace, and they may be of an earlier call.
    """
    frames = equation.source_info.traceback
    if not frames:
        return outer
    in_keras = False
    for code, instruction in zip(*frames.raw_frames(), strict=True):
        in_keras = in_keras or is_keras(code.co_filename)
        if _is_users(code.co_filename):
            return _place(code.co_filename, frames.code_addr2line(code, instruction))
        if code.co_name.startswith("trace_to_jaxpr"):
            break
    # No line of the user's calls the layers of a functional Keras model, but each opens a scope under its name.
    layer = str(equation.source_info.name_stack).rpartition("/")[2] if in_keras else ""
    return f"{outer} ({printable(layer)})" if layer and not outer.endswith(")") else outer


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((_place(file, line) for file, line in places if _is_users(file)), None)


def of_caller() -> str:
    return _innermost(traceback.walk_stack(sys._getframe())) or "<unknown>:0"


def of_exception(error: BaseException) -> str:
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__)))) or of_caller()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
