"""Checkpoints of format version 1, which hold arrays and no record of the run."""

from pathlib import Path

import numpy as np

from qjax.errors import QjaxError
from qjax.net.net import Net

from .trees import Arrays

EIGHT_BITS = 127


def require_same_widths(net: Net, params: Arrays, place: Path) -> None:
    """Version 1 names no formats, but 8-bit weights show: calibration puts their peak at step 127."""
    if net.calibrated:  # Its scales are a file's.
        return
    for tensor, weights in net.plan.weights.items():
        peak, scale = (params.get(f"['ranges'][{tensor.name!r}]['{field}']") for field in ("peak", "scale"))
        if peak is None or scale is None:
            continue
        had_eight_bits = np.allclose(peak, EIGHT_BITS * scale, rtol=1e-3, atol=0)
        if had_eight_bits != (weights.max_magnitude >= EIGHT_BITS):
            raise QjaxError(
                f"{place} was trained with other formats: {tensor.name} had "
                f"{'8' if had_eight_bits else 'fewer than 8'} bits there. It is of format version 1, which does "
                "not list them, so trace the model with the `weights` that it was trained with"
            )
