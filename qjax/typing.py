"""The types that all of qjax shares."""

from typing import Any, TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray
"""NumPy's in a frozen graph, where work is done once on the host, and JAX's in training."""

Params: TypeAlias = dict[str, Any]
"""`{"model": the model's parameters, "ranges": ...}`. The first is a pytree of the user's own making."""

Stats: TypeAlias = dict[str, Any]
"""`{"model": the model's running statistics, "ranges": the moving ranges}`."""

PyTree: TypeAlias = object
"""Arrays in any containers, of which qjax knows only what `jax.tree` tells it."""
