"""Warnings about arithmetic that the emulator assumes, or where the command stream differs from TFLM."""

from .definition import Rule

DEVIATIONS: tuple[Rule, ...] = ()
"""For the operators that an Ethos-U55 or U65 runs."""
