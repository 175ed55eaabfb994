"""A source whose columns live on the devices."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec, Sharding

from jaxtraj._base.arguments import seed_number, whole_number
from jaxtraj._base.errors import MemoryLimitError
from jaxtraj._base.memory import available_memory, format_bytes, require_memory
from jaxtraj._base.paths import Tree, nest
from jaxtraj._devices.agreement import data_facts, require_agreement
from jaxtraj._devices.draws import Draws
from jaxtraj._devices.jax_versions import is_per_device, reshard, shard_map, with_spec
from jaxtraj._devices.narrowing import device_dtype, narrow
from jaxtraj._devices.placement import DeviceArgument, Placement
from jaxtraj._devices.transfer import flatten_with_names, from_shards, replicated
from jaxtraj._episodes.values import as_indices
from jaxtraj._sampling.goals import goal_key, random_bits, seed_words
from jaxtraj._sampling.orders import MixedOrder, OrderOptions
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.shares import Shares
from jaxtraj._sampling.sources import Source, plan_of
from jaxtraj._sampling.windows import Addressing, Tables, locate, make_addressing

_USE_LESS = "Select fewer keys or episodes, resize the images, or use `batches(device=...)`."


@dataclasses.dataclass(frozen=True)
class _Static:
    addressing: Addressing
    placement: Placement
    size: int


@jax.tree_util.register_pytree_node_class
class DeviceSource:
    """A copy of a source on every device, so that a training loop needs no host.

    It is a pytree. Pass it to `jit` as an argument: closed over, its data would become a
    constant of the program. Both methods work under `jit` and `lax.scan`.

    Args:
        source: A `StepSource`, `WindowSource` or `EpisodeSource`. Only its episodes are copied.
        device: As for `device_put`; says how batches are split.
        balance: For `sample`: a meta key, or else a bool or integer leaf, whose values get equal
            shares.
        weights: The relative share for each value of `balance`.
        step_weights: A leaf of numbers, in proportion to which `sample` draws a group's records.

    Examples:
        >>> on_device = jaxtraj.DeviceSource(jaxtraj.WindowSource(episodes, {"action": range(8)}))
        >>> sample = jax.jit(lambda source, key: source.sample(key, 32))
        >>> sample(on_device, jax.random.key(0))["action"].shape
        (32, 8, 4)
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        source: Source,
        device: DeviceArgument = "all",
        *,
        balance: str | None = None,
        weights: Shares | None = None,
        step_weights: str | None = None,
    ) -> None:
        plan = plan_of(source, "DeviceSource")
        placement = Placement.of(device)
        options = OrderOptions.checked(balance=balance, weights=weights, step_weights=step_weights)
        order = MixedOrder(options.grouping(plan), options) if options.is_grouped else None
        if placement.spans_hosts:
            require_agreement(placement, data_facts(plan) | {"shares or step weights": order})
        draws = None if order is None else Draws.of(order.grouping)
        addressing, tables, needed = _compact(plan)
        names = {read.column: read.path for read in reversed(addressing.reads)}
        _require_room(plan, needed, names, draws, _replicated(placement))
        copy = functools.partial(_copy_everywhere, placement)
        self._tables, self._records, self._draws = jax.tree.map(
            functools.partial(copy, "row numbers"),
            (tables, plan.records.find(np.arange(len(plan))), draws),
        )
        self._columns = [
            copy(names[number], column.take(rows), plan.leaves)
            for number, (column, rows) in enumerate(zip(plan.columns, needed))
        ]
        self._static = _Static(addressing, placement, len(source))

    def __len__(self) -> int:
        return self._static.size

    def __repr__(self) -> str:
        return f"DeviceSource(records={len(self)})"

    def take(self, indices: Any, *, seed: int | jax.Array = 0) -> Tree:
        """The batch of these records, equal to `device_put` of the host source's.

        Args:
            indices: Integers of shape `(B,)`. On a device they cannot be checked; one that is
                out of range gives the nearest record.
            seed: Draws the goals, with each record's number. It may be traced.
        """
        _require_same_mesh(self._static.placement)
        if not isinstance(indices, jax.Array):
            numbers = as_indices(indices, len(self), "record").astype(np.int32)
            indices = _copy_everywhere(self._static.placement, "indices", numbers)
        if indices.ndim != 1 or not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError(f"Expected integers of shape (B,), not {indices.dtype}{indices.shape}.")
        return _take(self, indices, indices, self._words_of(seed))

    def sample(self, key: jax.Array, batch_size: int) -> Tree:
        """A batch of `batch_size` records drawn with replacement, and their goals.

        The draw is uniform, or by `balance`, `weights` and `step_weights`.

        Args:
            key: A JAX random key, which decides the records and the goals.
            batch_size: The number of records. Under `jit` it must be static.
        """
        _require_same_mesh(self._static.placement)
        return _sample(self, key, whole_number("batch_size", batch_size, least=1))

    def _words_of(self, seed: int | jax.Array) -> jax.Array | None:
        """The seed as two uint32, if there is anything to draw."""
        if not isinstance(seed, jax.Array):
            words = seed_words(seed_number(seed))
            placement, has_goals = self._static.placement, self._static.addressing.goals
            return _copy_everywhere(placement, "seed", words) if has_goals else None
        if seed.ndim or not jnp.issubdtype(seed.dtype, jnp.integer):
            raise TypeError(f"`seed` must be an integer, not {seed.dtype}{seed.shape}.")
        return jnp.stack([seed, seed >> 16 >> 16]).astype(jnp.uint32)

    def tree_flatten(self) -> tuple[tuple[Any, ...], _Static]:
        return (self._columns, self._tables, self._records, self._draws), self._static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: tuple[Any, ...]) -> "DeviceSource":
        source = object.__new__(cls)
        source._columns, source._tables, source._records, source._draws = children
        source._static = static
        return source


@functools.partial(jax.jit, static_argnums=2)
def _sample(source: DeviceSource, key: jax.Array, batch_size: int) -> Tree:
    if source._draws is None:
        indices = jax.random.randint(key, (batch_size,), 0, len(source), jnp.int32)
    else:
        indices = source._draws.sample(jax.random.fold_in(key, 3), batch_size)
    seed = jax.random.bits(jax.random.fold_in(key, 2), (2,), jnp.uint32)
    return _take(source, indices, jnp.arange(batch_size), seed)


@jax.jit
def _take(source: DeviceSource, indices: jax.Array, numbers: jax.Array, seed: Any) -> Tree:
    """The records, with goals that follow from `seed` and each of `numbers`."""
    bits = [
        random_bits(goal_key(name, seed), numbers) for name, _ in source._static.addressing.goals
    ]
    chosen = [indices, *bits]
    placement = source._static.placement
    sharding = placement.sharding
    # Inside the user's own `shard_map` or `pmap`, each device is already on its own.
    if not isinstance(sharding, NamedSharding) or is_per_device():
        return _gather(source, chosen)
    placement.require_divisible(len(indices), "The batch")
    if placement.for_pmap:
        sharding = placement.pmap_sharding
        local = placement.local_rows(len(indices))
        chosen = [array[local].reshape(sharding.mesh.size, -1) for array in chosen]

    # Each device gathers its own rows from its own copy, with no traffic between them.
    rows = PartitionSpec(*tuple(sharding.spec)[:1])
    gather = shard_map(
        _gather, mesh=sharding.mesh, in_specs=(PartitionSpec(), rows), out_specs=rows
    )
    batch = gather(source, [_constrain(array, with_spec(sharding, rows)) for array in chosen])
    names, leaves, structure = flatten_with_names(batch)
    return structure.unflatten(
        _constrain(
            leaf, sharding if placement.for_pmap else placement.sharding_of(name, leaf.shape)
        )
        for name, leaf in zip(names, leaves)
    )


def _constrain(array: jax.Array, sharding: Any) -> jax.Array:
    if AxisType.Explicit in sharding.mesh.axis_types:
        return reshard(array, sharding)
    return jax.lax.with_sharding_constraint(array, sharding)


def _gather(source: DeviceSource, chosen: list[jax.Array]) -> Tree:
    addressing, (indices, *bits) = source._static.addressing, chosen
    episode, t = (table[indices.ravel()] for table in source._records)
    rows, real, steps_to = locate(
        jnp, addressing, source._tables, episode, t, [b.ravel() for b in bits]
    )
    arrays = {}
    for read in addressing.reads:
        values = source._columns[read.column].at[rows[read.address]].get(mode="clip")
        if read.zero_outside is not None:
            inside = real[read.zero_outside]
            inside = inside.reshape(inside.shape + (1,) * (values.ndim - inside.ndim))
            values = jnp.where(inside, values, jnp.zeros((), values.dtype))
        arrays[read.path] = values
    batch = nest(arrays)
    if steps_to:
        batch["steps_to"] = steps_to
    if addressing.masks:
        batch["mask"] = {key: real[number] for key, number in addressing.masks}
    return jax.tree.map(lambda leaf: leaf.reshape(indices.shape + leaf.shape[1:]), batch)


def _compact(plan: SourcePlan) -> tuple[Addressing, Tables, list[np.ndarray]]:
    """The addressing and tables for columns cut down to the rows in use, and those rows.

    Where a leaf is absent, its episodes begin at one last row of zeros, to which gathers clip.
    """
    leaves, lengths, goals = plan.leaves, plan.episodes.lengths, plan.goals
    reach = {path: goal.last_steps + 1 for goal in goals.values() for path in goal.leaves}
    needed, starts = [], {}
    for column in plan.columns:
        users = {path: leaf for path, leaf in leaves.items() if leaf.column is column}
        absent = {path: leaf.real_widths() == 0 for path, leaf in users.items()}
        in_use = np.zeros(column.rows, bool)
        for path, leaf in users.items():
            in_use[leaf.rows(np.where(absent[path], 0, reach.get(path, lengths)))] = True
        rows = np.flatnonzero(in_use)
        for path, leaf in users.items():
            starts[path] = np.where(absent[path], len(rows), np.searchsorted(rows, leaf.starts))
        zeros = np.concatenate([leaf.starts[absent[path]] for path, leaf in users.items()])
        needed.append(np.append(rows, zeros[:1]))
    compacted = {path: leaf.replace(starts=starts[path]) for path, leaf in leaves.items()}
    addressing, tables, _ = make_addressing(
        compacted, lengths, plan.windows, plan.masks, goals, plan.tables.gaps
    )
    return addressing, tables, needed


def _replicated(placement: Placement) -> Sharding:
    return replicated(placement.pmap_sharding if placement.for_pmap else placement.sharding)


def _copy_everywhere(
    placement: Placement, name: str, array: np.ndarray, others: Collection[str] = ()
) -> jax.Array:
    array = narrow(name, array, others)
    return from_shards(array.shape, _replicated(placement), lambda _: array)


def _require_same_mesh(placement: Placement) -> None:
    current, own = jax.sharding.get_abstract_mesh(), getattr(placement.sharding, "mesh", None)
    if not (current.empty or is_per_device() or (own and own.abstract_mesh == current)):
        raise ValueError(
            f"This DeviceSource is not on the mesh that `jax.set_mesh` has set, {current}. "
            "Build it after setting the mesh, or with DeviceSource(source, device=mesh)."
        )


def _require_room(
    plan: SourcePlan,
    needed: list[np.ndarray],
    names: dict[int, str],
    draws: Draws | None,
    everywhere: Sharding,
) -> None:
    sizes, host_bytes = {}, 0
    for number, (column, rows) in enumerate(zip(plan.columns, needed)):
        dtype = device_dtype(names[number], column.dtype)
        sizes[names[number]] = (
            len(rows) * column.row_bytes * dtype.itemsize // column.dtype.itemsize
        )
        host_bytes = max(host_bytes, len(rows) * column.row_bytes)
    total = sum(sizes.values()) + 8 * len(plan)
    total += sum(table.nbytes for table in jax.tree.leaves((draws, plan.tables.gaps)))
    devices: set[Any] = everywhere.addressable_devices
    for device in devices:
        usage = device.memory_stats() or {}
        if "bytes_limit" in usage:
            room = usage["bytes_limit"] - usage.get("bytes_in_use", 0)
        else:  # CPU devices share the host's memory.
            room = available_memory() // len(devices)
        if total > room:
            largest = sorted(sizes.items(), key=lambda item: -item[1])[:4]
            raise MemoryLimitError(
                f"DeviceSource needs {format_bytes(total)} on each device, but {device} has "
                f"{format_bytes(room)} free. The largest keys: "
                f"{', '.join(f'{name!r} {format_bytes(n)}' for name, n in largest)}. {_USE_LESS}"
            )
    require_memory(host_bytes, "Copying the largest key through the host", _USE_LESS)
