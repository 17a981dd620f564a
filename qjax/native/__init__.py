"""Optional CPU kernels behind XLA's FFI: a second lowering of the same primitives. See docs/speed.md."""

from ..core.derivative import HAS_CPU_BACKWARD, Derivative
from ..core.fused import Fused
from ..core.kernel import OperatorKernel
from ..core.primitive import CPU_FORMS
from .calls import operator_form
from .gradient_shapes import has_backward
from .gradients import gradient_form
from .interpreted import fused_form

CPU_FORMS[OperatorKernel] = operator_form
CPU_FORMS[Fused] = fused_form
CPU_FORMS[Derivative] = gradient_form
HAS_CPU_BACKWARD.append(has_backward)
