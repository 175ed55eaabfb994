"""Drawing records by shares and step weights under `jit`, with no 64-bit number."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtraj._base.segments import starts_of
from jaxtraj._sampling.grouping import Grouping
from jaxtraj._sampling.weighting import CELL_BITS


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["owners", "firsts", "sizes", "records", "first_items", "ends"],
    meta_fields=["halvings"],
)
@dataclasses.dataclass(frozen=True)
class Draws:
    """A `Grouping` as tables. A draw takes a group, one of its cells, and a point in that.

    A running sum of the weights in float32 would lose the small ones among millions.

    Attributes:
        owners: Each group's number, once for each of its turns.
        firsts: Each group's first item.
        records: The record of each item.
        first_items: As in `Weighting`, if there is one.
        ends: The low 32 bits of where each item ends, which are enough inside one cell.
        halvings: How many a search among the items of any one cell takes.
    """

    owners: Any
    firsts: Any
    sizes: Any
    records: Any
    first_items: Any = None
    ends: Any = None
    halvings: int = 0

    @classmethod
    def of(cls, grouping: Grouping) -> "Draws":
        sizes, weighting = grouping.sizes, grouping.weighting
        if len(grouping.schedule.firsts) > 1:
            raise ValueError(
                "A DeviceSource draws from a key and has no position, so `weights` cannot be a "
                "schedule. Pass the indices of a `Sampler` with that schedule to `take`."
            )
        owners = np.repeat(np.arange(len(sizes)), grouping.schedule.turns[0])
        tables = owners, starts_of(sizes), sizes, grouping.records_of(np.arange(sizes.sum()))
        draws = cls(*jax.tree.map(lambda table: table.astype(np.int32), tables))
        if weighting is None:
            return draws
        return dataclasses.replace(
            draws,
            first_items=weighting.first_items.astype(np.int32),
            ends=weighting.edges[1:].astype(np.uint32),
            halvings=int(np.diff(weighting.first_items).max()).bit_length(),
        )

    def sample(self, key: jax.Array, count: int) -> jax.Array:
        """So many record numbers."""
        group_key, cell_key, point_key = jax.random.split(key, 3)
        turns = jax.random.randint(group_key, (count,), 0, len(self.owners), jnp.int32)
        groups = self.owners[turns]
        cells = jax.random.randint(cell_key, (count,), 0, self.sizes[groups], jnp.int32)
        cells += self.firsts[groups]
        if self.ends is None:
            return self.records[cells]

        points = jax.random.bits(point_key, (count,), jnp.uint32) >> (32 - CELL_BITS)
        origins = cells.astype(jnp.uint32) << CELL_BITS
        low, high = self.first_items[cells], self.first_items[cells + 1]
        for _ in range(self.halvings):
            middle = low + (high - low) // 2
            is_later = (middle < high) & (self.ends[middle] - origins <= points)
            low, high = jnp.where(is_later, middle + 1, low), jnp.where(is_later, high, middle)
        return self.records[low]
