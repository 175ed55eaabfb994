"""The `Sampler`: an order, as users and Grain ask for it."""

import operator
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxtraj._base.arguments import whole_number
from jaxtraj._sampling.batching import make_order
from jaxtraj._sampling.orders import Order, OrderOptions, PlainOrder
from jaxtraj._sampling.shares import Weights
from jaxtraj._sampling.sources import Source, plan_of

if TYPE_CHECKING:
    import grain


class Sampler:
    """The order of records: a pure function of seed and position, and a Grain sampler.

    Each epoch is a new permutation, computed without being stored, and the same in every release.

    Args:
        source: What to draw from.
        seed: Picks the order.
        shuffle: False gives the records in order.
        num_epochs: `None` goes on for ever. An epoch is `len(source)` records.
        balance: A meta key, or else a bool or integer leaf. The records are grouped by it, and
            each group gets an equal share and runs through its own permutations.
        weights: The relative share for each value of `balance`, instead of equal ones. Or a
            schedule of them, `[(first position, shares), ...]`, which begins at position 0.
        step_weights: A leaf with a number for each step. Records are drawn in proportion to it,
            inside their group, so an epoch is then no permutation.
        pool: Keeps only about this many episodes open at a time, for data that is costly to
            reach. Each epoch is still a permutation. Make it a multiple of the batch size, so
            that an open episode stays in one row of the batches, and so on one host.
        run: With `pool`, what is open is stretches of at most this many consecutive steps, rather
            than whole episodes. Windows and goals still see the whole episode.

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
        weights: Weights | None = None,
        step_weights: str | None = None,
        pool: int | None = None,
        run: int | None = None,
    ) -> None:
        if not len(source):
            raise ValueError("The source has no record to sample.")
        options = OrderOptions.checked(
            seed, shuffle, num_epochs, balance, weights, pool, run, step_weights
        )
        self._order: Order
        if isinstance(source, Source) or options.is_grouped:
            option = "balance" if balance is not None else "pool" if pool else "step_weights"
            plan = plan_of(source, f"`{option}`")
            self._order = make_order(plan, options)
        else:  # Any other source of Grain's.
            self._order = PlainOrder(len(source), options)

    def indices(self, start: int, stop: int) -> np.ndarray:
        """The record numbers at positions `start` to `stop`, as int64; fewer at the very end.

        Args:
            start: The first position in the order, counted from 0 across epochs.
            stop: The position after the last.
        """
        start = whole_number("start", start, least=0)
        stop = min(whole_number("stop", stop, least=0), self._order.length)
        if stop <= start:
            return np.empty(0, np.int64)
        return self._order.between(start, stop)

    def __len__(self) -> int:
        """The number of positions; `sys.maxsize` for an endless sampler, as in Grain."""
        return self._order.length

    def __getitem__(self, index: int) -> "grain.RecordMetadata":
        """What Grain asks of a sampler: `record_key` is the record's number.

        Args:
            index: The position in the order, counted from 0 across epochs.
        """
        import grain

        index = operator.index(index)
        if not 0 <= index < self._order.length:
            raise IndexError(f"There is no position {index}: there are {self._order.length}.")
        record = self._order.at(index)
        rng = np.random.Generator(np.random.Philox(key=self._order.options.seed << 64 | index))
        return grain.RecordMetadata(index=index, record_key=record, rng=rng)

    def __repr__(self) -> str:
        return repr(self._order)

    @property
    def _shard_options(self) -> Any:
        """Lets `grain.DataLoader` be built without `shard_options`, as with Grain's samplers."""
        import grain

        return grain.sharding.NoSharding()
