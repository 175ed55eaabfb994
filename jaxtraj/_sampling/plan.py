"""A source's plan: record numbers in, one gather for each leaf, a batch out.

Steps, windows and padded episodes differ only in the arguments of their plan. So batches, devices
and statistics take a `SourcePlan`, and know nothing of the three public classes.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array, StoredRows, blank
from jaxtraj._arrays.chunk_cache import NO_CACHE, UNPLANNED, ChunkCache
from jaxtraj._base.arguments import seed_number
from jaxtraj._base.digest import digest
from jaxtraj._base.errors import SelectionError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import require_memory
from jaxtraj._base.paths import Tree, nest, root
from jaxtraj._base.segments import Segments, expand, starts_of
from jaxtraj._episodes.corrections import EDITS_DIGEST
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.values import as_indices
from jaxtraj._sampling.goals import Future, Goal, find_goal, goal_paths, host_key, random_bits
from jaxtraj._sampling.single import SingleReader
from jaxtraj._sampling.validity import Gaps, Valid, with_valid_goals
from jaxtraj._sampling.windows import (
    AT_T,
    Addressing,
    LeafRead,
    Tables,
    Window,
    locate,
    make_addressing,
)

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]
# A batch of this size is checked against free memory first.
_RECORDS_AT_ONCE = 1 << 14
_HUGE_BATCH_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Which steps of which episodes are records, numbered by episode and then by step.

    They are evenly spaced in each episode, or the listed `steps` where only some of those count.

    Attributes:
        episodes: How many records each episode has.
        origins: The number that each episode's step 0 has, or would have.
    """

    episodes: Segments
    origins: np.ndarray
    stride: int
    steps: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        lengths: np.ndarray,
        windows: Iterable[Window] = (),
        stride: int = 1,
        anchors: np.ndarray | None = None,
        valid: np.ndarray | None = None,
    ) -> "Records":
        """Each valid t that is a multiple of `stride` and an anchor, with whole `"drop"` windows.

        `anchors` and `valid` have a bool for every step, episodes end to end.
        """
        reach = [0, *(step for w in windows if w.pad == "drop" for step in w.steps)]
        skipped = -(min(reach) // stride)
        counts = np.maximum((lengths - 1 - max(reach)) // stride + 1 - skipped, 0)
        origins = starts_of(counts) - skipped
        if anchors is None and valid is None:
            return cls(Segments(counts), origins, stride)
        steps = expand(np.full(len(counts), skipped * stride), counts, stride)
        episode = np.repeat(np.arange(len(counts)), counts)
        rows = starts_of(lengths)[episode] + steps
        kept = np.ones(len(rows), bool) if anchors is None else anchors[rows]
        if valid is not None:
            for step in set(reach):
                kept &= valid[rows + step]
        counts = np.bincount(episode[kept], minlength=len(counts))
        return cls(Segments(counts), origins, stride, steps[kept])

    def of_episodes(self, numbers: np.ndarray) -> "Records":
        """Those of some episodes, numbered from 0."""
        starts, counts = self.episodes.starts[numbers], self.episodes.counts[numbers]
        origins = self.origins[numbers] - starts + starts_of(counts)
        steps = None if self.steps is None else self.steps[expand(starts, counts)]
        return Records(Segments(counts), origins, self.stride, steps)

    def find_one(self, index: int) -> tuple[int, int]:
        episode = int(self.episodes.ends.searchsorted(index, "right"))
        if self.steps is not None:
            return episode, self.steps.item(index)
        return episode, (index - self.origins.item(episode)) * self.stride

    def find(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the step t of each record."""
        episode = self.episodes.find(indices)
        if self.steps is not None:
            return episode, self.steps[indices]
        t = indices - self.origins[episode]
        return episode, t if self.stride == 1 else t * self.stride


@dataclasses.dataclass(frozen=True, eq=False)
class SourcePlan:
    """What the records of a source are, and how to gather them. Any thread may use it.

    Attributes:
        kind: The name of the source's class, for `repr`.
        windows: By the path of a leaf. One that has none comes at t.
        masks: By the key that the user gave.
        goals: By their name in a record.
        leaves: The episodes' leaves and the goals', by their path in a record.
        addressing: With `tables`, what `locate` needs. Its `reads` are the leaves to gather.
        columns: The distinct columns of `leaves`.
        valid: The source's argument.
    """

    kind: str
    episodes: Episodes
    records: Records
    windows: Mapping[str, Window]
    masks: Mapping[str, Window]
    goals: Mapping[str, Goal]
    leaves: Mapping[str, Leaf]
    addressing: Addressing
    tables: Tables
    columns: Sequence[Array]
    valid: Valid

    @classmethod
    def of(
        cls,
        kind: str,
        episodes: Episodes,
        records: Records,
        windows: Mapping[str, Window],
        masks: Mapping[str, Window],
        futures: Mapping[str, Future],
        valid: Valid,
    ) -> "SourcePlan":
        episodes = with_valid_goals(episodes, valid)
        stored, lengths = leaves_of(episodes), episodes.lengths
        goals = {name: find_goal(name, future, stored, lengths) for name, future in futures.items()}
        leaves = dict(stored)
        for goal in goals.values():
            leaves.update(goal.leaves)
        gaps = Gaps.of(episodes, valid) if masks or goals else None
        located = make_addressing(leaves, lengths, windows, masks, goals, gaps)
        return cls(kind, episodes, records, windows, masks, goals, leaves, *located, valid)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is planned anew, since the episodes pickle with columns of only their own rows."""
        arguments = self.kind, self.episodes, self.records, self.windows, self.masks, self.futures
        return _unpickled, ((*arguments, self.valid), {read.path for read in self.addressing.reads})

    def __len__(self) -> int:
        return self.records.episodes.total

    def __repr__(self) -> str:
        """Grain's checkpoints carry this, as the source's."""
        return (
            f"{self.kind}(records={len(self)}, episodes={len(self.episodes)}, "
            f"fingerprint={self.fingerprint!r})"
        )

    @property
    def futures(self) -> dict[str, Future]:
        """The goals as the user gave them."""
        return {name: goal.future for name, goal in self.goals.items()}

    @cached_property
    def goal_paths(self) -> dict[str, str]:
        """For each leaf of a goal, by its path in a record, the leaf that it comes from."""
        return goal_paths(self.futures, self.episodes.paths)

    @cached_property
    def record_bytes(self) -> int:
        return sum(
            self.columns[read.column].row_bytes * len(self.windows.get(read.path, AT_T).steps)
            for read in self.addressing.reads
        )

    @property
    def is_streamed(self) -> bool:
        return any(column.is_streamed for column in self.columns)

    @cached_property
    def fingerprint(self) -> str:
        """Stored iterator states carry this digest, so what goes into it never changes."""
        episodes, records = self.episodes, self.records
        stored = {path: leaf.column for path, leaf in leaves_of(episodes).items()}
        return digest(
            [entry["name"] for entry in episodes.meta],
            episodes.lengths,
            sorted((path, column.row_shape, column.dtype.name) for path, column in stored.items()),
            sorted((path, w.offsets, w.pad) for path, w in self.windows.items()),
            sorted((key, w.offsets, w.pad) for key, w in self.masks.items()),
            [records.episodes.counts, records.stride, records.steps],
            *sorted((name, f.path, f.max_steps, f.discount) for name, f in self.futures.items()),
            *(self.tables.gaps or ()),
            *([episodes.info[EDITS_DIGEST]] if episodes.info.get(EDITS_DIGEST) else ()),
        )

    @cached_property
    def single_reader(self) -> SingleReader | None:
        """`None` where `take` is needed: to share a decoding, check the memory or fill gaps."""
        if self.is_streamed or self.tables.gaps or self.record_bytes > _HUGE_BATCH_BYTES:
            return None
        return SingleReader(self.addressing, self.tables, self.columns)

    def only(self, paths: Collection[str]) -> "SourcePlan":
        """The same records and masks, for which only these leaves are read."""
        reads = tuple(read for read in self.addressing.reads if read.path in paths)
        addressing = dataclasses.replace(self.addressing, reads=reads)
        return dataclasses.replace(self, addressing=addressing)

    def of_episodes(self, numbers: np.ndarray) -> "SourcePlan":
        """The records of some episodes, for a pickle that need not carry the others."""
        episodes, records = self.episodes[numbers], self.records.of_episodes(numbers)
        rebuild, arguments = dataclasses.replace(
            self, episodes=episodes, records=records
        ).__reduce__()
        return rebuild(*arguments)

    def with_leaves(self, changed: Mapping[str, Leaf]) -> "SourcePlan":
        """The same records, with these leaves in place of their own. A pickle loses them."""
        leaves = {**self.leaves, **changed}
        addressing, tables, columns = make_addressing(
            leaves, self.episodes.lengths, self.windows, self.masks, self.goals, self.tables.gaps
        )
        return dataclasses.replace(
            self, leaves=leaves, addressing=addressing, tables=tables, columns=columns
        )

    def take(self, indices: Any, *, seed: int = 0) -> Tree:
        """As `Source.take`."""
        numbers = as_indices(indices, self.records.episodes.total, "record")
        nbytes = numbers.size * self.record_bytes
        if nbytes > _HUGE_BATCH_BYTES:
            require_memory(nbytes, f"A batch of {numbers.size} records", "Take fewer at a time.")
        return self.gather(numbers, self.draw(seed_number(seed), numbers), np.empty, UNPLANNED)

    def draw(self, seed: int, numbers: np.ndarray) -> list[np.ndarray]:
        """For each goal, flat random bits that follow from the seed and each number."""
        return [random_bits(host_key(name, seed), numbers.ravel()) for name in self.goals]

    def gather(
        self,
        indices: np.ndarray,
        bits: Sequence[np.ndarray],
        allocate: Allocate,
        cache: ChunkCache = NO_CACHE,
    ) -> Tree:
        """`take` for valid indices, with goals by these `bits`, into arrays from `allocate`."""
        addressing = self.addressing
        episode, t = self.records.find(indices.ravel())
        rows, real, steps_to = locate(np, addressing, self.tables, episode, t, bits)

        arrays = dict.fromkeys([read.path for read in addressing.reads])  # Fixes the keys' order.
        for column, row_shape, reads in self._reads_by_column:
            if len(reads) == 1:
                joined = rows[reads[0].address].ravel()
            else:
                joined = np.concatenate([rows[read.address].ravel() for read in reads])
            out = allocate((len(joined), *row_shape), column.dtype)
            column.read(joined, out, None, cache)
            start = 0
            for path, _, address, zero_outside in reads:
                own = rows[address]
                values = out[start : start + own.size]
                start += own.size
                if zero_outside is not None:
                    values[~real[zero_outside].ravel()] = blank(column.dtype)
                arrays[path] = values.reshape(indices.shape + own.shape[1:] + row_shape)

        batch = nest(arrays)
        if steps_to:
            batch["steps_to"] = {name: k.reshape(indices.shape) for name, k in steps_to.items()}
        if addressing.masks:
            batch["mask"] = {
                key: real[number].copy().reshape(indices.shape + real[number].shape[1:])
                for key, number in addressing.masks
            }
        return batch

    def stored_rows(self, indices: np.ndarray, bits: Sequence[np.ndarray]) -> Iterator[StoredRows]:
        """What `gather` would read of frames and large leaves, tagged with each record's place."""
        reads = [(self.columns[read.column], read.address) for read in self.addressing.reads]
        reads = [own for own in reads if own[0].is_streamed and not own[0].is_low_dim]
        indices = indices.ravel()
        # A piece at a time, since `locate` also finds the long windows of small leaves.
        for start in range(0, len(indices), _RECORDS_AT_ONCE):
            own = slice(start, start + _RECORDS_AT_ONCE)
            episode, t = self.records.find(indices[own])
            rows, *_ = locate(np, self.addressing, self.tables, episode, t, [x[own] for x in bits])
            for column, address in reads:
                found = rows[address].ravel()
                places = np.arange(start, start + len(t)).repeat(len(found) // len(t))
                yield from column.stored_rows(found, places)

    @cached_property
    def _reads_by_column(self) -> list[tuple[Array, tuple[int, ...], list[LeafRead]]]:
        """The reads to make together: `obs` and `next_obs` should decode a chunk only once."""
        together: dict[int | str, list[LeafRead]] = {}
        for read in self.addressing.reads:
            is_shared = self.columns[read.column].is_streamed
            together.setdefault(read.column if is_shared else read.path, []).append(read)
        groups = [(self.columns[reads[0].column], reads) for reads in together.values()]
        return [(column, column.row_shape, reads) for column, reads in groups]


def _unpickled(arguments: tuple[Any, ...], paths: Collection[str]) -> SourcePlan:
    return SourcePlan.of(*arguments).only(paths)


def require_no_mask_leaf(episodes: Episodes) -> None:
    if any(root(path) == "mask" for path in episodes.paths):
        raise SelectionError(
            "The data has a key named 'mask', where the padding masks would go. Rename or drop "
            "it with `select`, as in episodes.select({'stored_mask': 'mask', 'obs': 'obs', ...})."
        )
