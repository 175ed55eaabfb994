"""What differs between the versions of JAX that are supported: 0.5.3, which openpi pins, and on."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding


def _first_of(*names: str) -> Any:
    """The first of these, from the newest name to the oldest, that this JAX has."""
    for name in names:
        module, _, attribute = name.rpartition(".")
        found = getattr(importlib.import_module(module), attribute, None)
        if found is not None:
            return found
    raise ImportError(f"jaxtraj does not work with JAX {jax.__version__}: it has no {names[0]}.")


enable_x64: Callable[[bool], AbstractContextManager] = _first_of(
    "jax.enable_x64", "jax.experimental.enable_x64"
)
use_mesh: Callable[[Mesh], AbstractContextManager] = _first_of(
    "jax.set_mesh", "jax.sharding.use_mesh"
)
shard_map: Callable[..., Any] = _first_of("jax.shard_map", "jax.experimental.shard_map.shard_map")
reshard: Callable[[Any, Sharding], Any] = _first_of("jax.sharding.reshard", "jax._src.pjit.reshard")
on_one_device: Callable[[Any], Sharding] = _first_of(
    "jax.sharding.make_single_device_sharding", "jax.sharding.SingleDeviceSharding"
)
_get_mesh = _first_of("jax.sharding.get_mesh", "jax._src.mesh.get_concrete_mesh")


def mesh_in_context() -> Mesh | None:
    """The mesh that is set in this thread, if it has an axis to split over."""
    with jax.core.eval_context():  # JAX would refuse to tell while it traces.
        mesh = _get_mesh()
    return mesh if isinstance(mesh, Mesh) and mesh.axis_names else None


def is_per_device() -> bool:
    """Whether the code that is being traced runs inside a `shard_map`."""
    return jax.sharding.AxisType.Manual in jax.sharding.get_abstract_mesh().axis_types


def with_spec(sharding: NamedSharding, spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)
