"""What the episodes of a source with `stream=True` take in RAM, and so which pools fit."""

import bisect
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.chunk_cache import ByteRange
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.errors import MemoryLimitError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import available_memory, format_bytes
from jaxtraj._io.remote.files import concurrently
from jaxtraj._sampling.grouping import Grouping
from jaxtraj._sampling.orders import MAX_POOL, OrderOptions
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.pool_order import PoolOrder
from jaxtraj._sampling.shares import Schedule

_SAMPLED_EPISODES = 64
# What is open varies by chance. A pool fits if it does so with this many standard deviations.
_DEVIATIONS = 4
# It mixes as well as the shuffle buffers of published Open X and DROID pipelines.
_USUAL_POOL = 1024
# Each slot fetches one episode twice in an epoch, so a pool of this share costs a tenth more.
_EPISODES_A_SLOT = 10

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
        self.columns = {column for column, _ in self._stored_rows(slice(None))}
        self._streamings = {column.streaming for column in self.columns if column.streaming}
        self.is_remote = any(streaming.is_remote for streaming in self._streamings)

    def byte_ranges(self, episode: int) -> EpisodeRanges:
        """What to pin for an episode of the source."""
        found = self._stored_rows(slice(episode, episode + 1))
        parts = {(column, int(column.episodes_of(rows[0]))): None for column, rows in found}
        return {(column, own): column.byte_ranges(own) for column, own in parts}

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
        """Of the heaviest stage of the shares, among those in which some group has its most."""
        grouping = self._grouping or Grouping.of(self._plan, None, None)
        turns = grouping.schedule.turns
        stages = np.unique((turns / turns.sum(axis=1, keepdims=True)).argmax(axis=0))
        schedules = (Schedule([0], turns[[stage]]) for stage in stages)
        return max(self._sample(dataclasses.replace(grouping, schedule=own)) for own in schedules)

    def _sample(self, grouping: Grouping) -> "Sizes":
        """From the episodes that a pool opens with, since slots stay longer in long ones."""
        order = PoolOrder(grouping, OrderOptions(pool=_SAMPLED_EPISODES))
        records = order.compute(0, _SAMPLED_EPISODES)
        episodes, sizes = self._plan.records.episodes.find(records).tolist(), {}
        concurrently(lambda episode: sizes.update({episode: self.size(episode)}), [*{*episodes}])
        sample = np.array([sizes[episode] for episode in episodes], float)
        return Sizes(sample.mean(), sample.std(), sample.max())

    def require_local(self) -> None:
        """For a shuffle of all records, which would fetch an episode for each of them."""
        if self.is_remote:
            pool = min(_USUAL_POOL, len(self._plan.episodes) // _EPISODES_A_SLOT)
            pool = min(pool, self.sizes.most_within(self.budget) // 2)
            raise ValueError(
                "This source is streamed from remote storage, where shuffling all its records "
                f"would fetch a whole episode for each. Pass pool={_power_of_two(pool)}, which "
                "keeps that many episodes open; on several hosts, a multiple of the batch size. "
                "Or pass shuffle=False, or download the dataset by loading without stream=True."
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

    def _stored_rows(self, episodes: slice) -> Iterator[tuple[StreamedArray, np.ndarray]]:
        for leaf in self._leaves:
            starts = leaf.starts[episodes]
            for column, rows, _ in leaf.column.stored_rows(starts, starts):
                if isinstance(column, StreamedArray) and column.streaming:
                    yield column, rows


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
