"""What all sources share: record numbers in, one gather for each leaf, a batch out."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxtraj._arrays.column import Column, blank
from jaxtraj._base.arguments import seed_number
from jaxtraj._base.digest import digest
from jaxtraj._base.errors import SelectionError, listing, warn
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import require_memory
from jaxtraj._base.paths import Tree, nest, root
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.values import as_indices
from jaxtraj._sampling.draws import host_key, random_bits
from jaxtraj._sampling.goals import Future, find_goal, goal_paths
from jaxtraj._sampling.records import Records
from jaxtraj._sampling.single import SingleReader
from jaxtraj._sampling.windows import AT_T, Read, Window, locate, make_plan

if TYPE_CHECKING:
    from jaxtraj._sampling.batched import Batched

Remainder = Literal["keep", "drop", "pad"]
Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
# A batch of this size is checked against free memory first.
_HUGE_BATCH_BYTES = 1 << 30
_FROM_PLAN = ("_single", "_gathers")
_PLANNED = ("_found_goals", "_record_leaves", "_plan", "_tables", "_columns", *_FROM_PLAN)


class Source:
    """A Grain `RandomAccessDataSource` that can also gather a whole batch at once.

    Attributes:
        _goal_paths: For each leaf of a goal, by its path in a record, the leaf it comes from.
        _record_leaves: The episodes' leaves and the goals', by their path in a record.
    """

    def __init__(
        self,
        episodes: Episodes,
        records: Records,
        windows: Mapping[str, Window],
        masks: Mapping[str, Window],
        goals: Mapping[str, Future],
    ) -> None:
        """`windows` is by leaf path, and `masks` by the key that the user gave."""
        if masks:
            require_no_mask_leaf(episodes)
        _report_unused(episodes, records)
        self.episodes = episodes
        self._records = records
        self._windows, self._masks, self._goals = windows, masks, goals
        self._goal_paths = goal_paths(goals, episodes.paths)
        self._make_plan()
        self._record_bytes = sum(
            leaf.column.row_bytes * len(windows.get(path, AT_T).steps)
            for path, leaf in self._record_leaves.items()
        )
        # Stored iterator states carry this digest, so what goes into it never changes.
        self._fingerprint = digest(
            [entry["name"] for entry in episodes.meta],
            episodes.lengths,
            sorted(
                (p, x.column.row_shape, x.column.dtype.name) for p, x in leaves_of(episodes).items()
            ),
            sorted((path, w.offsets, w.pad) for path, w in windows.items()),
            sorted((key, w.offsets, w.pad) for key, w in masks.items()),
            [records.episodes.counts, records.stride, records.steps],
            *sorted((name, g.path, g.max_steps, g.discount) for name, g in goals.items()),
        )

    def __copy__(self) -> "Source":
        vars(other := object.__new__(type(self))).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Without the plan, since the episodes pickle with columns of only their own rows."""
        return {k: v for k, v in vars(self).items() if k not in _PLANNED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_plan()

    def __len__(self) -> int:
        return self._records.episodes.total

    def __getitem__(self, index: int | np.integer) -> Tree:
        """One record, with no batch axis.

        Args:
            index: The record's number, below `len(source)`.
        """
        index = operator.index(index)
        if self._single is None or not 0 <= index < self._records.episodes.total:
            return self.take(index)
        return self._single.read(index, *self._records.find_one(index))

    def __iter__(self) -> Iterator[Tree]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(records={len(self)}, episodes={len(self.episodes)}, "
            f"fingerprint={self._fingerprint!r})"
        )

    def take(self, indices: Any, *, seed: int = 0) -> Tree:
        """The records with these numbers, stacked, in fresh arrays.

        Each leaf has the shape of `indices`, then its time axis if it has one, then its own.

        Args:
            indices: Record numbers, in an array or list of any shape.
            seed: Draws the goals, with each record's number.
        """
        numbers = as_indices(indices, len(self), "record")
        if (nbytes := numbers.size * self._record_bytes) > _HUGE_BATCH_BYTES:
            require_memory(nbytes, f"A batch of {numbers.size} records", "Take fewer at a time.")
        return self._gather(numbers, self._draw(seed_number(seed), numbers), np.empty)

    def batched(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        num_epochs: int | None = None,
        balance: str | None = None,
        weights: Mapping[Any, float] | None = None,
        remainder: Remainder = "keep",
        pool: int | None = None,
    ) -> "Batched":
        """A `grain.MapDataset` whose element n is batch n of `batches` with these arguments.

        It has no threads, and gathers each batch at once, so all of Grain chains on at the speed
        of whole batches. After `map` and the like, pass small `ReadOptions` to `to_iter_dataset`.

        Args:
            batch_size: The number of records in a batch.
            seed: Picks the order and the goals.
            shuffle: False gives the records in order.
            num_epochs: `None` goes on for ever. Batches run across epochs.
            balance: A meta key whose values get equal shares.
            weights: The relative share for each value of `balance`.
            remainder: For a short last batch: `"keep"`, `"drop"` or `"pad"`.
            pool: Keeps only about this many episodes open at a time; see `Sampler`.
        """
        from jaxtraj._sampling.batched import Batched
        from jaxtraj._sampling.batching import Batching
        from jaxtraj._sampling.sampler import Sampler

        sampler = Sampler(
            self,
            seed=seed,
            shuffle=shuffle,
            num_epochs=num_epochs,
            balance=balance,
            weights=weights,
            pool=pool,
        )
        return Batched(Batching(self, sampler, batch_size, remainder))

    @cached_property
    def _single(self) -> SingleReader | None:
        """`None` where `take` is needed: to share a decoding or check the memory."""
        if self._is_streamed or self._record_bytes > _HUGE_BATCH_BYTES:
            return None
        return SingleReader(self._plan, self._tables, self._columns)

    def _make_plan(self) -> None:
        leaves, lengths = leaves_of(self.episodes), self.episodes.lengths
        self._found_goals = {
            name: find_goal(name, future, leaves, lengths) for name, future in self._goals.items()
        }
        self._record_leaves = dict(leaves)
        for goal in self._found_goals.values():
            self._record_leaves.update(goal.leaves)
        self._plan, self._tables, self._columns = make_plan(
            self._record_leaves, lengths, self._windows, self._masks, self._found_goals
        )

    def _draw(self, seed: int, numbers: np.ndarray) -> list[np.ndarray]:
        """For each goal, flat random bits that follow from the seed and each number."""
        return [random_bits(host_key(name, seed), numbers.ravel()) for name in self._goals]

    def _only(self, paths: Collection[str]) -> "Source":
        """The same records and masks, for which only these leaves are read."""
        part = copy.copy(self)
        reads = tuple(read for read in self._plan.reads if read.path in paths)
        for name in _FROM_PLAN:
            vars(part).pop(name, None)
        part._plan = dataclasses.replace(self._plan, reads=reads)
        part._record_bytes = sum(
            self._columns[read.column].row_bytes * len(self._windows.get(read.path, AT_T).steps)
            for read in reads
        )
        return part

    def _with_leaves(self, leaves: Mapping[str, Leaf]) -> "Source":
        """For `_gather`: the same records, with these leaves in place of a record's own."""
        other = copy.copy(self)
        for name in _FROM_PLAN:
            vars(other).pop(name, None)
        other._record_leaves = {**self._record_leaves, **leaves}
        other._plan, other._tables, other._columns = make_plan(
            other._record_leaves,
            self.episodes.lengths,
            self._windows,
            self._masks,
            self._found_goals,
        )
        return other

    def _gather(self, indices: np.ndarray, bits: Sequence[np.ndarray], allocate: Allocate) -> Tree:
        """`take` for valid indices, with goals by these `bits`, into arrays from `allocate`."""
        plan = self._plan
        episode, t = self._records.find(indices.ravel())
        rows, real, steps_to = locate(np, plan, self._tables, episode, t, bits)

        arrays = dict.fromkeys([read.path for read in plan.reads])
        for column, reads in self._gathers:
            if len(reads) == 1:
                joined = rows[reads[0].address].ravel()
            else:
                joined = np.concatenate([rows[read.address].ravel() for read in reads])
            out, done = allocate((len(joined), *column.row_shape), column.dtype), 0
            column.read(joined, out)
            for path, _, address, zero_outside in reads:
                own = rows[address]
                values = out[done : (done := done + own.size)]
                if zero_outside is not None:
                    values[~real[zero_outside].ravel()] = blank(column.dtype)
                arrays[path] = values.reshape(indices.shape + own.shape[1:] + column.row_shape)

        batch = nest(arrays)
        if steps_to:
            batch["steps_to"] = {name: k.reshape(indices.shape) for name, k in steps_to.items()}
        if plan.masks:
            batch["mask"] = {
                key: real[number].copy().reshape(indices.shape + real[number].shape[1:])
                for key, number in plan.masks
            }
        return batch

    @cached_property
    def _gathers(self) -> list[tuple[Column, list[Read]]]:
        """The reads to make together: `obs` and `next_obs` should decode a chunk only once."""
        together: dict[int | str, list[Read]] = {}
        for read in self._plan.reads:
            is_shared = self._columns[read.column].is_streamed
            together.setdefault(read.column if is_shared else read.path, []).append(read)
        return [(self._columns[reads[0].column], reads) for reads in together.values()]

    @property
    def _is_streamed(self) -> bool:
        return any(column.is_streamed for column in self._columns)


def require_source(source: Any, caller: str) -> None:
    if not isinstance(source, Source):
        hint = " Wrap them: StepSource(episodes)." if isinstance(source, Episodes) else ""
        raise TypeError(
            f"{caller} takes a StepSource, WindowSource or EpisodeSource, not "
            f"{type(source).__name__}.{hint}"
        )


def require_no_mask_leaf(episodes: Episodes) -> None:
    if any(root(path) == "mask" for path in episodes.paths):
        raise SelectionError(
            "The data has a key named 'mask', where the padding masks would go. Rename or drop "
            "it with `select`, as in episodes.select({'stored_mask': 'mask', 'obs': 'obs', ...})."
        )


def _report_unused(episodes: Episodes, records: Records) -> None:
    unused = np.flatnonzero(records.episodes.counts == 0).tolist()
    why = "too short for a window with pad='drop', or without an anchor"
    if len(unused) == len(episodes):
        raise SelectionError(
            f"The source has no record: every episode is {why} (the longest has "
            f"{episodes.lengths.max()} steps). Shorten the offsets, or use pad='edge'."
        )
    if unused:
        names = listing(episodes.meta[number]["name"] for number in unused)
        warn(f"{len(unused)} of {len(episodes)} episodes give no record, being {why}: {names}.")
