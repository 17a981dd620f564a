"""Files, the vendor's compiler and the emulated NPU."""

from .compilation import compile
from .emulation import Emulator, emulate
from .ethos_u.compiled import CompiledFile
from .ethos_u.cost import Estimate, estimate
from .loading import load
from .reporting import report
from .saving import save

__all__ = ["CompiledFile", "Emulator", "Estimate", "compile", "emulate", "estimate", "load", "report", "save"]
