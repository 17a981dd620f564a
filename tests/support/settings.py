"""Environment variables for a part of a test."""

import os
from unittest import mock


def environment(**variables):
    """Only Python sees them. XLA's threads read the real environment, and crash if it changes under them."""
    return mock.patch.object(os, "environ", {**os.environ, **variables})
