"""Optional CPU kernels behind XLA's FFI: a second lowering of the same primitives. See docs/speed.md."""

from ..primitive import CPU_FORMS, OperatorKernel
from .calls import operator_form

CPU_FORMS[OperatorKernel] = operator_form
