"""The types that all of qjax shares."""

from typing import TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
"""NumPy's in a frozen graph, where work is done once on the host, and JAX's in training."""
