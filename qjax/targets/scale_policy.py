"""What a target asks of scales."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from ..core.operator import FixedScale
from ..graph import Node
from .rules.rule import names
from .rules.spelling import require_operators


@dataclasses.dataclass(frozen=True)
class ScalePolicy:
    """What `trace` follows when it chooses scales for a target, beyond each operator's own scale rule.

    ```python
    ScalePolicy(per_tensor_weights="FULLY_CONNECTED", fixed={"TANH": {"int8": (1 / 128, 0)}})
    ```

    Args:
        per_tensor_weights: Operators whose weights have one scale.
        fixed: By operator and type, the scale and zero point of the result.
        shared: Operators whose real-valued operands and results share one scale and zero point.
        max_ratio: By operator, what input scale (times weight scale, if it has weights) / output scale
            stays below.
    """

    per_tensor_weights: Collection[str] = frozenset()
    fixed: Mapping[str, FixedScale] = dataclasses.field(default_factory=dict)
    shared: Collection[str] = frozenset()
    max_ratio: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field in ("per_tensor_weights", "shared"):
            object.__setattr__(self, field, names(getattr(self, field)))
        listed = [*self.per_tensor_weights, *self.shared, *self.fixed, *self.max_ratio]
        require_operators("the scale policy", listed)

    def fixed_format(self, node: Node, dtype: np.dtype) -> tuple[float, int] | None:
        """The scale and zero point that this policy, or else the operator, requires of a node's result."""
        for formats in (self.fixed.get(node.op), node.operator.scale):
            if isinstance(formats, Mapping) and dtype.name in formats:
                return formats[dtype.name]
        return None
