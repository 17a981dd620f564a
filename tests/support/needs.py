"""What tests need and not every machine has. A test skips without it, but fails in CI, which must run them all."""

import importlib.util
import os
import shutil

import pytest


def missing(reason):
    if "CI" in os.environ:
        pytest.fail(f"{reason}, and CI may not skip")
    pytest.skip(reason)


def program(name):
    """The path of a program."""
    return shutil.which(name) or missing(f"{name} is not installed")


def tflm():
    if importlib.util.find_spec("tflite_micro") is None:
        missing("tflite-micro is not installed: it has wheels only for Linux on x86-64")


def posix(feature):
    if os.name != "posix":
        missing(f"Windows has no {feature}")
