"""A board's limits, and Vela's figures against them."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING

from qjax.errors import QjaxError
from qjax.targets import Target
from qjax.targets.advice import UNITS
from qjax.targets.board import parse_cycles, parse_size
from qjax.targets.footprint import SRAM

if TYPE_CHECKING:
    from qjax.export import Estimate

FIGURES = {"flash": "file_size", "sram": "sram", "cycles": "cycles"}
"""The field of an estimate that each limit holds."""


@dataclasses.dataclass(frozen=True)
class Budget:
    limits: Mapping[str, int]

    @classmethod
    def parse(cls, target: Target, **given: float | str | None) -> "Budget":
        """What is not given is the target's."""
        from qjax.export.ethos_u import budgets  # Calibration and training need neither Vela nor LiteRT.

        limits = budgets.limits(target)
        for name, limit in given.items():
            if limit is None:
                continue
            if isinstance(limit, str):
                limit = parse_cycles(limit) if name == "cycles" else parse_size(name, limit)
            is_number = isinstance(limit, numbers.Real) and not isinstance(limit, bool)
            if not is_number or not 1 <= float(limit) < 2**63:
                raise QjaxError(f"`{name}` is {limit!r}, and must be a positive number of {UNITS[name]}")
            limits[name] = int(float(limit))
        return cls(limits)

    def exceeded(self, estimate: "Estimate") -> list[str]:
        return [name for name, limit in self.limits.items() if getattr(estimate, FIGURES[name]) > limit]

    def is_beyond_weights(self, estimate: "Estimate") -> bool:
        """Whether it exceeds a limit that narrower weights are no way to meet: SRAM, unless they live there."""
        return "sram" in self.exceeded(estimate) and estimate.footprint.model_in != SRAM

    def describe(self, estimate: "Estimate") -> str:
        """The limits that it exceeds."""
        return "; ".join(
            f"{getattr(estimate, FIGURES[name]):,} {UNITS[name]}, against a budget of {self.limits[name]:,}"
            for name in self.exceeded(estimate)
        )
