"""Ethos-U files: compiling them with Vela, running them on the emulator, and repairing them."""

from .building import build
from .compiled import CompiledFile
from .operator import is_compiled
from .verdict import Difference, Fault, Verdict

__all__ = ["CompiledFile", "Difference", "Fault", "Verdict", "build", "is_compiled"]
