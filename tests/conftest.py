import os

# Several CPU devices, for the tests of sharding. It must be set before JAX starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")

import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from support.zoo import zoo_path

settings.register_profile(
    "qjax",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("qjax")


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def zoo():
    """From a third-party model's name to its path."""
    return zoo_path
