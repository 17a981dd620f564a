"""One step from plain int8 towards the float model's answers."""

import dataclasses

from qjax.net.formats import Decision


@dataclasses.dataclass(frozen=True)
class Remedy:
    description: str
    """For the user, as in "int16 for the residual stream and 25 norms"."""
    decisions: tuple[Decision, ...]
