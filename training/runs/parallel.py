"""Data parallelism: every device has all the parameters, and a part of each batch."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from qjax.errors import QjaxError
from qjax.typing import Array, PyTree

from .trees import Tree

Devices = Mesh | Sequence[jax.Device] | None


class Placement:
    """Where a run's arrays go. With no devices, and one host, they stay where the user put them."""

    def __init__(self, devices: Devices) -> None:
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

    def jit(self, step: Callable[..., Tree]) -> Callable[..., Tree]:
        if self._mesh is None:
            return jax.jit(step)
        return jax.jit(step, out_shardings=NamedSharding(self._mesh, PartitionSpec()))

    def replicated(self, tree: Tree) -> Tree:
        if self._mesh is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda leaf: self._placed(leaf, PartitionSpec()), tree)

    def _placed(self, leaf: Array, spec: PartitionSpec) -> jax.Array:
        assert self._mesh is not None
        sharding = NamedSharding(self._mesh, spec)
        if sharding.is_fully_addressable or not getattr(leaf, "is_fully_addressable", True):
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf))

    def split(self, batch: PyTree, step: int) -> PyTree:
        if self._mesh is None:
            return batch
        count = len(self._mesh.local_devices)

        def split(leaf: Array) -> jax.Array:
            if np.ndim(leaf) and len(leaf) % count:
                raise QjaxError(
                    f"the batch of step {step} has {len(leaf)} samples, which {count} devices cannot share "
                    f"evenly; make every batch a multiple of {count}"
                )
            return self._placed(leaf, PartitionSpec("batch") if np.ndim(leaf) else PartitionSpec())

        return jax.tree.map(split, batch)

    def local(self, tree: Tree) -> Tree:
        """This host's copy of replicated arrays, which any later computation takes."""
        return tree if self._mesh is None else jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def on_first_host(action: Callable[[], object]) -> None:
    """Do something once for all hosts. The others wait for it, and stop too if it fails."""
    failure = None
    if jax.process_index() == 0:
        try:
            action()
        except QjaxError as error:
            failure = error
    if jax.process_count() > 1 and multihost_utils.broadcast_one_to_all(np.int32(failure is not None)):
        raise failure or QjaxError("the first host cannot use the checkpoint folder; its own error says why")
    if failure:
        raise failure
