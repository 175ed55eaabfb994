"""What the episodes of a source with `stream=True` take in RAM and cost to fetch."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.chunk_cache import ByteRange
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.errors import MemoryLimitError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import available_memory, format_bytes
from jaxtraj._io.remote.files import RemoteFile, concurrently
from jaxtraj._sampling.grouping import Grouping
from jaxtraj._sampling.orders import MAX_POOL, OrderOptions
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.pool_order import PoolOrder
from jaxtraj._sampling.shares import ShareSchedule

_SAMPLED_EPISODES = 64
# What is open varies by chance. A pool fits if it does so with this many standard deviations.
_DEVIATIONS = 4
# It mixes as well as the shuffle buffers of published Open X and DROID pipelines.
_USUAL_POOL = 1024
# A full shuffle may fetch so many times what a record's rows take on average, or else these few
# bytes; and make so many requests for a record.
_MAX_WASTE, _FEW_BYTES, _MAX_REQUESTS = 8, 64 << 10, 16
_COSTED_RECORDS = 16
# For more of a stored episode, all of it is fetched, which spares the requests for its header.
_MOST_OF_EPISODE = 0.75

# By each column that an episode has rows in, and its number there.
EpisodeRanges = dict[tuple[StreamedArray, int], list[ByteRange]]


class WorkingSet:
    """The stored episodes behind a source's, through whatever joins and views lie between.

    Args:
        grouping: Of the order, whose weights decide which episodes are usual.

    Attributes:
        columns: Those that the source reads and that can be fetched ahead.
    """

    def __init__(self, plan: SourcePlan, grouping: Grouping | None = None) -> None:
        self._plan, self._grouping = plan, grouping
        self._leaves = [x for x in plan.leaves.values() if x.column.is_streamed]
        self.columns = {
            column for leaf in self._leaves for column, _ in _stored_rows(leaf.column, leaf.starts)
        }
        self._streamings = {column.streaming for column in self.columns if column.streaming}
        self.is_remote = any(streaming.is_remote for streaming in self._streamings)

    def byte_ranges(self, episode: int) -> EpisodeRanges:
        """What to pin for an episode of the source, which may be a part of a stored one."""
        parts: dict[tuple[StreamedArray, int], list[int]] = collections.defaultdict(list)
        length = self._plan.episodes.lengths[episode]
        for leaf in self._leaves:
            steps = np.arange(length + leaf.has_terminal)
            for column, rows in _stored_rows(
                leaf.column, leaf.starts[episode] + leaf.stride * steps
            ):
                for own, local in column.by_episode(np.unique(rows)).items():
                    parts[column, own] += local[[0, -1]].tolist()
        ranges = {}
        for (column, own), ends in parts.items():
            rows = np.arange(min(ends), max(ends) + 1)
            is_most = len(rows) > _MOST_OF_EPISODE * column.counts[own]
            ranges[column, own] = column.byte_ranges(own, None if is_most else rows)
        return ranges

    def prefers_chunks(self, run: int | None) -> bool:
        """Whether stretches are better fetched chunk by chunk than with their whole episodes."""
        remote = [column for column in self.columns if column.is_remote]
        is_short = run is not None and 2 * run < self._plan.episodes.lengths.mean()
        return bool(is_short and remote) and all(column.has_exact_ranges for column in remote)

    def size(self, episode: int) -> int:
        return bytes_in(self.byte_ranges(episode))

    @cached_property
    def budget(self) -> int:
        """The least `max_memory` of the datasets; by default, half of what the process may use."""
        given = {streaming.max_memory for streaming in self._streamings}
        room = available_memory()
        return min((min(size, room) for size in given if size is not None), default=room // 2)

    @cached_property
    def sizes(self) -> "Sizes":
        """Of the heaviest stage of the shares."""
        return max(map(self._sizes_of, self._usual_records(_SAMPLED_EPISODES)))

    def _sizes_of(self, records: np.ndarray) -> "Sizes":
        episodes, sizes = self._plan.records.episodes.find(records).tolist(), {}
        concurrently(lambda episode: sizes.update({episode: self.size(episode)}), [*{*episodes}])
        sample = np.array([sizes[episode] for episode in episodes], float)
        return Sizes(sample.mean(), sample.std(), sample.max())

    def require_cheap_shuffle(self) -> None:
        """For a shuffle of all records, which fetches the chunks of each by themselves."""
        if not self.is_remote:
            return
        costs = map(self._cost_of_records, self._usual_records(_COSTED_RECORDS))
        if cost := next(filter(None, costs), None) or self._cost_of_files():
            fitting = self.sizes.most_within(self.budget) // 2  # As many again are fetched ahead.
            pool = min(_USUAL_POOL, len(self._plan.episodes), fitting)
            raise ValueError(
                "This source is streamed from remote storage, where shuffling all its records "
                f"would {cost}. Pass pool={_power_of_two(pool)}, which keeps that many episodes "
                "open; a larger pool shuffles better, and on several hosts it is a multiple of the "
                "batch size. Or pass shuffle=False, or download the dataset by loading without "
                "stream=True."
            )

    def too_large(self, pool: int | None, open_episodes: int, fitting: int) -> MemoryLimitError:
        """`fitting` is the largest pool that fits, or 0."""
        needed = self.sizes.of(open_episodes)
        remedy = f"Use pool={fitting}" if fitting else "Use a smaller batch size, or more hosts"
        return MemoryLimitError(
            f"{'Each batch' if pool is None else f'pool={pool}'} keeps {open_episodes} episode(s) "
            f"of about {format_bytes(self.sizes.mean)} open in this process, which needs "
            f"{format_bytes(needed)}, but `max_memory` allows {format_bytes(self.budget)}. "
            f"{remedy}, or load with max_memory={needed:_} or more."
        )

    def _cost_of_records(self, records: np.ndarray) -> str | None:
        """What is too costly about fetching each of these by itself, if anything is."""
        rows: dict[tuple[int, StreamedArray], set[int]] = collections.defaultdict(set)
        for column, found, places in self._plan.stored_rows(records, self._plan.draw(0, records)):
            if isinstance(column, StreamedArray) and column.is_remote:
                for place, row in zip(places.tolist(), found.tolist()):
                    rows[place, column].add(row)
        fetched: set[tuple[int, ByteRange]] = set()
        shares: dict[tuple[int, ByteRange], float] = {}  # Cameras may lie in the same range.

        def measure(key: tuple[int, StreamedArray]) -> None:
            place, column = key
            for episode, own in column.by_episode(np.array(sorted(rows[key]))).items():
                fetched.update([(place, each) for each in column.byte_ranges(episode, own)])
                share = len(own) / column.counts[episode]
                shares.update({(place, x): share * x.nbytes for x in column.byte_ranges(episode)})

        concurrently(measure, list(rows))
        nbytes = sum(each.nbytes for _, each in fetched) / len(records)
        needed = sum(shares.values()) / len(records)
        if nbytes > max(_FEW_BYTES, _MAX_WASTE * needed):
            return f"fetch {format_bytes(nbytes)} for each, to use {format_bytes(needed)}"
        if len(fetched) > _MAX_REQUESTS * len(records):
            return f"make {len(fetched) / len(records):.0f} requests for each"
        return None

    def _cost_of_files(self) -> str | None:
        files = {
            file for column in self.columns if column.is_remote for file in column.used_files()
        }
        stores = collections.Counter(file.store for file in files if isinstance(file, RemoteFile))
        for store, count in stores.items():
            if count > store.max_shuffled_files:
                return f"open {count:,} files at once, which the rate limit of {store.url} delays"
        return None

    def _usual_records(self, count: int) -> Iterator[np.ndarray]:
        """For each stage of the shares in which some group has its most, and for any seed.

        They are those that a pool opens with, since slots stay longer in long episodes.
        """
        grouping = self._grouping or Grouping.of(self._plan, None, None)
        turns = grouping.schedule.turns
        for stage in np.unique((turns / turns.sum(axis=1, keepdims=True)).argmax(axis=0)):
            own = dataclasses.replace(grouping, schedule=ShareSchedule([0], turns[[stage]]))
            yield PoolOrder(own, OrderOptions(pool=count)).compute(0, count)


def _stored_rows(column: Array, rows: np.ndarray) -> Iterator[tuple[StreamedArray, np.ndarray]]:
    for stored, own, _ in column.stored_rows(rows, rows):
        if isinstance(stored, StreamedArray) and stored.streaming:
            yield stored, own


class Sizes(NamedTuple):
    """Of a sample of episodes, in bytes."""

    mean: float
    deviation: float
    largest: float

    def of(self, count: int) -> int:
        """What so many open episodes will hardly ever exceed."""
        likely = count * self.mean + _DEVIATIONS * self.deviation * math.sqrt(count)
        return math.ceil(min(likely, count * self.largest))

    def most_within(self, budget: int) -> int:
        return bisect.bisect_right(range(1, MAX_POOL + 1), budget, key=self.of)


def bytes_in(ranges: EpisodeRanges) -> int:
    """As stored. The cameras of a record share theirs."""
    return sum(each.nbytes for each in {each for own in ranges.values() for each in own})


def _power_of_two(most: int) -> int:
    return 1 << max(1, most).bit_length() - 1
