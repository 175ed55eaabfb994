"""Moving host batches onto devices, in the dtypes that JAX has for them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxtraj._base.paths import Tree
from jaxtraj._devices.jax_versions import with_spec
from jaxtraj._devices.narrowing import narrow_all
from jaxtraj._devices.placement import DeviceArgument, Placement


@overload
def device_put(batch: Tree, device: DeviceArgument = ..., *, local: bool | None = ...) -> Tree: ...
@overload
def device_put(batch: Any, device: DeviceArgument = ..., *, local: bool | None = ...) -> Any: ...
def device_put(batch: Any, device: DeviceArgument = "all", *, local: bool | None = None) -> Any:
    """Puts a tree of arrays of shape `(B, ...)` on devices, split along its first axis.

    64-bit leaves are narrowed as JAX would, but it is an error if an integer does not fit, or a
    float of 2**24 or more, such as a Unix time, would be rounded. So is text. JAX may alias the
    arrays, so don't write to them afterwards.

    Args:
        batch: Any pytree. Leaves with no axis are replicated.
        device: `"all"` (the mesh that `jax.set_mesh` has set, else every device on an Auto mesh
            with the axis `"data"`), a `Device`, a `Mesh` (split over its first axis), a
            `Sharding`, or `"pmap"` (shape `(local devices, B / devices, ...)`).
        local: Needed under several processes: True if `batch` is this process's rows, of which
            every process must have as many; False if it is the whole batch.

    Examples:
        >>> batch = jaxtraj.device_put(jaxtraj.StepSource(episodes).take(range(64)))
        >>> batch["action"].shape, batch["action"].sharding.spec[0]
        ((64, 4), 'data')
    """
    placement = Placement.of(device)
    if local is None and jax.process_count() > 1:
        raise ValueError(
            f"With {jax.process_count()} processes, say what `batch` is: local=True for this "
            "process's rows, or local=False for the whole batch."
        )
    return put_batch(batch, placement, is_local=bool(local))


def put_batch(batch: Any, placement: Placement, is_local: bool) -> Any:
    """`device_put`. `is_local` says that `batch` has only this process's rows."""
    names, leaves, structure = flatten_with_names(batch)
    leaves = narrow_all(names, leaves)
    if placement.spans_hosts and not placement.for_pmap:
        return structure.unflatten(
            _put_across_hosts(name, leaf, placement, is_local) for name, leaf in zip(names, leaves)
        )
    if placement.spans_hosts and not is_local:
        leaves = [_own_rows(name, leaf, placement) for name, leaf in zip(names, leaves)]
    layouts = [_layout(name, leaf.shape, placement) for name, leaf in zip(names, leaves)]
    if placement.for_pmap:
        leaves = [_with_device_axis(leaf, shape) for leaf, (shape, _) in zip(leaves, layouts)]
    return structure.unflatten(jax.device_put(leaves, [sharding for _, sharding in layouts]))


def put_stacked(stack: Any, count: int, placement: Placement) -> list[Any]:
    """`count` batches from leaves of shape `(count, B, ...)`, for a single process.

    A transfer costs far more for each leaf than for each byte. So the stack moves once, and the
    devices cut it up.
    """
    names, leaves, structure = flatten_with_names(stack)
    layouts = [_layout(name, leaf.shape[1:], placement) for name, leaf in zip(names, leaves)]
    shardings = tuple(sharding for _, sharding in layouts)
    stacks = [
        leaf.reshape(count, *shape) for leaf, (shape, _) in zip(narrow_all(names, leaves), layouts)
    ]
    on_device = jax.device_put(stacks, [_with_leading_axis(sharding) for sharding in shardings])
    number = jax.device_put(np.int32(0), replicated(shardings[0]))
    cut, batches = _cutter(shardings), []
    # A NaN in the data is no fault of this program, and would be blamed on the wrong batch.
    with jax.debug_nans(False), jax.debug_infs(False):
        for _ in range(count):
            batch, number = cut(on_device, number)
            batches.append(structure.unflatten(batch))
    return batches


@functools.lru_cache(maxsize=16)
def _cutter(shardings: tuple[Sharding, ...]) -> Callable[..., Any]:
    """One batch a call: a program that cut them all would take seconds to compile."""

    def cut(stacks: Sequence[jax.Array], number: jax.Array) -> tuple[Any, jax.Array]:
        batch = [jax.lax.dynamic_index_in_dim(stack, number, keepdims=False) for stack in stacks]
        return tuple(batch), number + 1

    return jax.jit(cut, out_shardings=(shardings, replicated(shardings[0])))


def replicated(sharding: Sharding) -> Sharding:
    """A whole copy on each of the sharding's devices."""
    return with_spec(sharding, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def _with_leading_axis(sharding: Sharding) -> Sharding:
    if isinstance(sharding, NamedSharding):
        return with_spec(sharding, PartitionSpec(None, *sharding.spec))
    return sharding


def _layout(
    name: str, shape: tuple[int, ...], placement: Placement
) -> tuple[tuple[int, ...], Sharding]:
    """The shape and sharding of a leaf that lies wholly on this process's devices."""
    if not placement.for_pmap:
        return shape, placement.sharding_of(name, shape)
    devices = jax.local_device_count()
    if shape:
        placement.global_size(shape[0])
    return (devices, *([shape[0] // devices, *shape[1:]] if shape else ())), placement.pmap_sharding


def _with_device_axis(leaf: Any, shape: tuple[int, ...]) -> Any:
    return leaf.reshape(shape) if leaf.ndim else leaf.reshape(1).repeat(shape[0])


def _own_rows(name: str, leaf: Any, placement: Placement) -> Any:
    placement.sharding_of(name, leaf.shape)
    return leaf[placement.local_rows(len(leaf))] if leaf.ndim else leaf


def _put_across_hosts(name: str, leaf: Any, placement: Placement, is_local: bool) -> jax.Array:
    """Unlike `jax.device_put`, this needs no other host to take part."""
    if not (is_local and leaf.ndim):
        return from_shards(leaf.shape, placement.sharding_of(name, leaf.shape), leaf.__getitem__)
    shape = (placement.global_size(len(leaf)), *leaf.shape[1:])
    rows = placement.local_rows(shape[0])

    def shard(index: Any) -> Any:
        first, last = np.searchsorted(rows, index[0].indices(shape[0])[:2])
        return leaf[(slice(first, last), *index[1:])]

    return from_shards(shape, placement.sharding_of(name, shape), shard)


def from_shards(
    shape: tuple[int, ...], sharding: Sharding, shard_at: Callable[[Any], Any]
) -> jax.Array:
    """An array of which this process gives its own shards, each from its index."""
    with jax.transfer_guard("allow"):  # It is asked for, but JAX takes it for an implicit one.
        return jax.make_array_from_callback(shape, sharding, shard_at)


def flatten_with_names(tree: Any) -> tuple[list[str], list[Any], Any]:
    """A pytree's slash paths, leaves and structure."""
    keyed, structure = jax.tree.flatten_with_path(tree)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in keyed]
    return names, [leaf for _, leaf in keyed], structure
