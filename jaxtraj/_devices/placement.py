"""What a `device` argument means: the sharding of each leaf, and this process's rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, Protocol

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxtraj._base.lazy import cached_property
from jaxtraj._devices.jax_versions import mesh_in_context, on_one_device, use_mesh, with_spec


class Device(Protocol):
    """`jax.Device`, which type checkers cannot see into, and so would let any text pass for."""

    @property
    def process_index(self) -> int: ...


DeviceArgument = Literal["all", "pmap"] | Device | Mesh | Sharding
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
        """From any form of `device`. What `"all"` means is settled now, in the caller's thread."""
        if isinstance(device, str) and device == "all":
            return cls(_over_all_devices())
        if isinstance(device, str) and device == "pmap":
            mesh = Mesh(np.array(jax.devices()), (_AXIS,))
            return cls(NamedSharding(mesh, PartitionSpec(_AXIS)), for_pmap=True)
        if isinstance(device, jax.Device):
            return cls(on_one_device(device))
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
        """Into how many parts a batch's rows are split."""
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
        """The rows of the batch of which this process holds `local_size`."""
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
            shards = self._shards_along(axis)
            if shape[axis] % shards:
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
            return with_spec(self.sharding, PartitionSpec(*tuple(self.sharding.spec)[:rank]))
        return self.sharding

    def _shards_along(self, axis: int) -> int:
        if not isinstance(self.sharding, NamedSharding) or len(self.sharding.spec) <= axis:
            return 1
        names = self.sharding.spec[axis] or ()
        sizes = self.sharding.mesh.shape
        return math.prod(sizes[name] for name in (names if isinstance(names, tuple) else [names]))


def is_simulated(placement: Placement) -> bool:
    """Whether this process's devices are several parts of its CPU."""
    devices: set = placement.sharding.addressable_devices
    return len(devices) > 1 and all(device.platform == "cpu" for device in devices)


@functools.lru_cache(maxsize=8)
def queue_drain(placement: Placement) -> Callable[[], object]:
    """A function that returns once the programs launched so far on these devices have run.

    It keeps a training loop on simulated devices from deadlocking. XLA's CPU client admits 32
    programs at a time for each device. A further one waits in a thread that an earlier all-reduce
    needs, so a loop that never waits for its results hangs. A slow loader hides this; a quick one
    has to set the pace. No other process takes part.
    """
    devices: set = placement.sharding.addressable_devices
    mesh = Mesh(np.array(sorted(devices, key=lambda device: device.id)), ("device",))
    with use_mesh(mesh):
        token = jax.device_put(np.float32(0), NamedSharding(mesh, PartitionSpec()))
        # Programs that span several CPU devices run in the order of their launch.
        program = jax.jit(jax.lax.neg).lower(token).compile()
    return lambda: program(token).block_until_ready()


def _over_all_devices() -> NamedSharding:
    """What `device="all"` means: a sharding that can enter a program beside the user's arrays.

    On Auto axes the compiler moves rows to wherever the model needs them, so every device takes
    its own. An Explicit axis is part of an array's type, and rows that were split over the
    model's axis could not be multiplied by its weights. There, only one axis is used.
    """
    mesh = mesh_in_context()
    if mesh is None:
        mesh = _default_mesh()
    axes = mesh.axis_names
    if len(axes) == 1 or AxisType.Explicit in mesh.axis_types:
        return NamedSharding(mesh, PartitionSpec(_AXIS if _AXIS in axes else axes[0]))
    return NamedSharding(mesh, PartitionSpec(axes))


def _default_mesh() -> Mesh:
    """One Auto axis, which ordinary model code needs, in the device order of `jax.make_mesh`.

    On TPUs that order is a ring, not that of the ids, and arrays in different orders cannot meet.
    """
    devices = jax.devices()
    if len({getattr(device, "slice_index", 0) for device in devices}) > 1:
        return Mesh(np.array(devices), (_AXIS,))  # `make_mesh` has no order for several slices.
    return jax.make_mesh((len(devices),), (_AXIS,), axis_types=(AxisType.Auto,))
