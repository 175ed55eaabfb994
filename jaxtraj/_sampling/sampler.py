"""The `Sampler`."""

import operator
import sys
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxtraj._base.arguments import seed_number, whole_number
from jaxtraj._base.digest import digest
from jaxtraj._sampling.footprint import Footprint
from jaxtraj._sampling.orders import Grouping, MixedOrder, PlainOrder
from jaxtraj._sampling.pool_order import PoolOrder, pool_size
from jaxtraj._sampling.source import Source, require_source

if TYPE_CHECKING:
    import grain

# Positions are computed this many at a time, so that NumPy's cost per call does not count.
_CHUNK = 1 << 15


class Sampler:
    """The order of records: a pure function of seed and position, and a Grain sampler.

    Each epoch is a new permutation, computed without being stored, and the same in every release.

    Args:
        source: What to draw from.
        seed: Picks the order.
        shuffle: False gives the records in order.
        num_epochs: `None` goes on for ever. An epoch is `len(source)` records.
        balance: A meta key. The records are grouped by it, and each group gets an equal share
            and runs through its own permutations.
        weights: The relative share for each value of `balance`, instead of equal ones.
        pool: Keeps only about this many episodes open at a time, for data that is costly to
            reach. Each epoch is still a permutation. Make it a multiple of the batch size, so
            that an open episode stays in one row of the batches, and so on one host.

    Examples:
        >>> sampler = jaxtraj.Sampler(jaxtraj.StepSource(episodes), seed=0, num_epochs=1)
        >>> order = sampler.indices(0, episodes.num_steps)
        >>> sorted(order) == list(range(episodes.num_steps)), sampler[3].record_key == int(order[3])
        (True, True)
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        source: Sized,
        *,
        seed: int = 0,
        shuffle: bool = True,
        num_epochs: int | None = None,
        balance: str | None = None,
        weights: Mapping[Any, float] | None = None,
        pool: int | None = None,
    ) -> None:
        self._size = len(source)
        if not self._size:
            raise ValueError("The source has no record to sample.")
        self._seed = seed_number(seed)
        self._shuffle = bool(shuffle)
        self._balance = balance
        self._num_epochs = num_epochs
        self._length = sys.maxsize
        if num_epochs is not None:
            self._num_epochs = whole_number("num_epochs", num_epochs, least=1)
            self._length = min(self._length, self._size * self._num_epochs)
        self._pool = None if pool is None else pool_size(pool)
        self._order = self._make_order(source, weights)
        if self._shuffle and pool is None and isinstance(source, Source):
            Footprint(source).require_local()
        # The last two chunks: threads that read ahead straddle a boundary now and then.
        self._recent: tuple[tuple[int, np.ndarray], ...] = ()

    def indices(self, start: int, stop: int) -> np.ndarray:
        """The record numbers at positions `start` to `stop`, as int64; fewer at the very end.

        Args:
            start: The first position in the order, counted from 0 across epochs.
            stop: The position after the last.
        """
        start = whole_number("start", start, least=0)
        stop = min(whole_number("stop", stop, least=0), self._length)
        if stop <= start:
            return np.empty(0, np.int64)
        return self._span(start, stop)

    def __len__(self) -> int:
        """The number of positions; `sys.maxsize` for an endless sampler, as in Grain."""
        return self._length

    def __getitem__(self, index: int) -> "grain.RecordMetadata":
        """What Grain asks of a sampler: `record_key` is the record's number.

        Args:
            index: The position in the order, counted from 0 across epochs.
        """
        import grain

        index = operator.index(index)
        if not 0 <= index < self._length:
            raise IndexError(f"There is no position {index}: there are {self._length}.")
        record = int(self._chunk(index - index % _CHUNK)[index % _CHUNK])
        rng = np.random.Generator(np.random.Philox(key=self._seed << 64 | index))
        return grain.RecordMetadata(index=index, record_key=record, rng=rng)

    def __repr__(self) -> str:
        mixture = ""
        if self._balance is not None:
            mixture = f", balance={self._balance!r}, mixture={self._order.fingerprint!r}"
        pool = "" if self._pool is None else f", pool={self._pool}"
        return (
            f"Sampler(records={self._size}, seed={self._seed}, shuffle={self._shuffle}, "
            f"num_epochs={self._num_epochs}{mixture}{pool})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_recent": ()}

    @property
    def _fingerprint(self) -> str:
        """Of the order alone, which `num_epochs` only cuts short. Stored states carry it."""
        return digest(self._size, self._seed, self._shuffle, self._order.fingerprint)

    @property
    def _shard_options(self) -> Any:
        """Lets `grain.DataLoader` be built without `shard_options`, as with Grain's samplers."""
        import grain

        return grain.sharding.NoSharding()

    def _make_order(
        self, source: Any, weights: Mapping[Any, float] | None
    ) -> PlainOrder | MixedOrder | PoolOrder:
        if self._balance is None and weights is not None:
            raise ValueError("`weights` needs `balance`, the meta key whose values it weighs.")
        if self._balance is None and self._pool is None:
            return PlainOrder(self._size, self._seed, self._shuffle)
        require_source(source, "`pool`" if self._balance is None else "`balance`")
        grouping = Grouping.of(source, self._balance, weights)
        if self._pool is None:
            return MixedOrder(grouping, self._seed, self._shuffle)
        return PoolOrder(grouping, self._pool, self._seed, self._shuffle)

    def _span(self, start: int, stop: int) -> np.ndarray:
        """`indices` for at least one position, all of which exist."""
        first = start - start % _CHUNK
        if stop - first <= _CHUNK:
            return self._chunk(first)[start - first : stop - first].copy()
        firsts = range(first, stop, _CHUNK)
        return np.concatenate([self._chunk(at)[max(start - at, 0) : stop - at] for at in firsts])

    def _chunk(self, first: int) -> np.ndarray:
        for position, indices in self._recent:
            if position == first:
                return indices
        indices = self._order.at(first, min(first + _CHUNK, self._length))
        self._recent = ((first, indices), *self._recent[:1])
        return indices
