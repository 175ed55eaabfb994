"""Keeping a training loop on several CPU devices from deadlocking.

XLA's CPU client admits 32 programs at a time for each device. A further one waits in a thread
that an earlier all-reduce needs, so a loop that never waits for its results hangs. A slow loader
hides this; a quick one has to set the pace.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtraj._devices.placement import Placement


def is_simulated(placement: Placement) -> bool:
    devices: set = placement.sharding.addressable_devices
    return len(devices) > 1 and all(device.platform == "cpu" for device in devices)


@functools.lru_cache(maxsize=8)
def queue_drain(placement: Placement) -> Callable[[], object]:
    """A function that returns once the programs launched so far on these devices have run."""
    devices: set = placement.sharding.addressable_devices
    mesh = Mesh(np.array(sorted(devices, key=lambda device: device.id)), ("device",))
    with jax.set_mesh(mesh):
        token = jax.device_put(np.float32(0), NamedSharding(mesh, PartitionSpec()))
        # Programs that span several CPU devices run in the order of their launch.
        program = jax.jit(jax.lax.neg).lower(token).compile()
    return lambda: program(token).block_until_ready()
