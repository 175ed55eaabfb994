"""What a `device` argument means: the sharding of each leaf, and this process's rows."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxtraj._base.lazy import cached_property

DeviceArgument = str | jax.Device | Mesh | Sharding  # type: ignore[name-defined]
_AXIS = "data"


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a batch is laid over devices.

    Attributes:
        sharding: Of the global batch; it decides which rows each process holds.
        for_pmap: Whether a process's rows become an array of its own, with a device axis.
    """

    sharding: Sharding
    for_pmap: bool = False

    @classmethod
    def of(cls, device: Any) -> "Placement":
        if isinstance(device, str) and device in ("all", "pmap"):
            # Unlike `jax.make_mesh`, this gives an Auto axis, which ordinary model code needs.
            mesh = Mesh(np.array(jax.devices()), (_AXIS,))
            return cls(NamedSharding(mesh, PartitionSpec(_AXIS)), for_pmap=device == "pmap")
        if isinstance(device, jax.Device):
            # The function replaces the class, which newer JAX deprecates.
            on_one = getattr(jax.sharding, "make_single_device_sharding", None)
            return cls((on_one or jax.sharding.SingleDeviceSharding)(device))
        if isinstance(device, Mesh):
            return cls(NamedSharding(device, PartitionSpec(device.axis_names[0])))
        if isinstance(device, NamedSharding) or (
            isinstance(device, Sharding) and device.num_devices == 1
        ):
            return cls(device)
        raise (ValueError if isinstance(device, str) else TypeError)(
            f"`device` must be 'all', 'pmap', a Device, a Mesh or a Sharding, not {device!r}."
        )

    @cached_property
    def spans_hosts(self) -> bool:
        return not self.sharding.is_fully_addressable

    @cached_property
    def row_shards(self) -> int:
        return self._shards_along(0)

    def require_divisible(self, rows: int, what: str, remedy: str = "") -> None:
        if rows % self.row_shards:
            raise ValueError(
                f"{what} has {rows} rows, which cannot be split evenly over {self.row_shards} "
                f"devices. {remedy or f'Use a multiple of {self.row_shards}.'}"
            )

    def local_rows(self, batch_size: int) -> np.ndarray:
        """The rows of a global batch that this process's devices hold, rising."""
        held = np.zeros(batch_size, bool)
        for index in self._leaf_sharding(1).addressable_devices_indices_map((batch_size,)).values():
            held[index] = True
        return np.flatnonzero(held)

    def global_size(self, local_size: int) -> int:
        held = len(self.local_rows(self.row_shards))
        if local_size % held:
            raise ValueError(
                f"This process's batch has {local_size} rows, which cannot be split evenly over "
                f"its {held} devices. Use a multiple of {held}."
            )
        return local_size // held * self.row_shards

    def sharding_of(self, name: str, shape: tuple[int, ...]) -> Sharding:
        """For a leaf of the global batch. A spec longer than the leaf has axes is cut short."""
        if shape:
            self.require_divisible(shape[0], f"The batch (leaf {name!r})")
        for axis in range(1, min(len(shape), len(getattr(self.sharding, "spec", ())))):
            if shape[axis] % (shards := self._shards_along(axis)):
                raise ValueError(
                    f"Axis {axis} of the leaf {name!r} has size {shape[axis]}, which `device` "
                    f"cannot split evenly {shards} ways. Shard the first axis only."
                )
        return self._leaf_sharding(len(shape))

    @cached_property
    def pmap_sharding(self) -> NamedSharding:
        """In `jax.local_devices()` order: pmap crashes on any other."""
        return NamedSharding(Mesh(np.array(jax.local_devices()), (_AXIS,)), PartitionSpec(_AXIS))

    def _leaf_sharding(self, rank: int) -> Sharding:
        if isinstance(self.sharding, NamedSharding) and len(self.sharding.spec) > rank:
            return self.sharding.update(spec=PartitionSpec(*tuple(self.sharding.spec)[:rank]))
        return self.sharding

    def _shards_along(self, axis: int) -> int:
        if not isinstance(self.sharding, NamedSharding) or len(self.sharding.spec) <= axis:
            return 1
        names = self.sharding.spec[axis] or ()
        sizes = self.sharding.mesh.shape
        return math.prod(sizes[name] for name in (names if isinstance(names, tuple) else [names]))
