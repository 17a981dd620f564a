"""Forms with the very integers of an operator that Vela is known to compile otherwise.

Each answers warnings of `qjax.targets.ethos_u.deviations` or `u85_deviations`.
"""

from . import common, u85
from .registry import FORMS

__all__ = ["FORMS", "common", "u85"]
