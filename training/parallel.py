"""Data parallelism: every device has all the parameters, and a part of each batch."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from qjax.errors import QjaxError


class Placement:
    """Where a run's arrays go. With no devices, and one host, they stay where the user put them."""

    def __init__(self, devices: Any) -> None:
        if devices is None and jax.process_count() > 1:
            devices = jax.devices()
        self._mesh = None
        if devices is not None:
            listed = np.ravel(devices.devices if isinstance(devices, Mesh) else devices)
            if not listed.size or not all(isinstance(device, jax.Device) for device in listed):
                raise QjaxError(
                    f"`devices` is {devices!r}, and must be a mesh or a list like `jax.devices()`"
                )
            self._mesh = Mesh(listed, ("batch",))

    def jit(self, step: Callable[..., Any]) -> Callable[..., Any]:
        if self._mesh is None:
            return jax.jit(step)
        return jax.jit(step, out_shardings=NamedSharding(self._mesh, PartitionSpec()))

    def replicated(self, tree: Any) -> Any:
        if self._mesh is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda leaf: self._placed(leaf, PartitionSpec()), tree)

    def _placed(self, leaf: Any, spec: PartitionSpec) -> jax.Array:
        assert self._mesh is not None
        sharding = NamedSharding(self._mesh, spec)
        if sharding.is_fully_addressable or not getattr(leaf, "is_fully_addressable", True):
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

    def split(self, batch: Any, step: int) -> Any:
        if self._mesh is None:
            return batch
        count = len(self._mesh.local_devices)

        def split(leaf: Any) -> jax.Array:
            if np.ndim(leaf) and len(leaf) % count:
                raise QjaxError(
                    f"the batch of step {step} has {len(leaf)} samples, which {count} devices cannot share "
                    f"evenly; make every batch a multiple of {count}"
                )
            return self._placed(leaf, PartitionSpec("batch") if np.ndim(leaf) else PartitionSpec())

        return jax.tree.map(split, batch)

    def local(self, tree: Any) -> Any:
        """This host's copy of replicated arrays, which any later computation takes."""
        return tree if self._mesh is None else jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)
