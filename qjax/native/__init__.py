"""Optional CPU kernels behind XLA's FFI: a second lowering of the same primitives. See docs/speed.md."""

from ..core.primitive import CPU_FORMS, DEFERRED, Derivative, OperatorKernel
from .calls import operator_form
from .gradients import OPERATORS, gradient_form

CPU_FORMS[OperatorKernel] = operator_form
CPU_FORMS[Derivative] = gradient_form
DEFERRED.update(OPERATORS)
