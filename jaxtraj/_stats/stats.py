"""The `stats` function: it chooses leaves and records, cuts them into tasks, and merges."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxtraj._base.arguments import Transform, require_transform, whole_number
from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.executors import TASKS_IN_FLIGHT, Executor, require_executor, run_on
from jaxtraj._base.memory import available_memory
from jaxtraj._base.paths import Tree, as_patterns, depth, matching, nest, root
from jaxtraj._base.permutation import mix, stream_key
from jaxtraj._base.progress import Advance, progress_bar
from jaxtraj._base.segments import Ranges, expand, starts_of
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.sources import Source, StepSource, plan_of
from jaxtraj._stats.leaves import LeafAccumulator, LeafShape
from jaxtraj._stats.masks import TransformedBlock, are_large_frames, is_real_number, labels_of
from jaxtraj._stats.reading import RecordReader

# About 1 GiB of records. The last digits of a mean or a deviation depend on it.
_TASK_BLOCKS = 128
# Smaller data still has this many tasks. More would each send back most of their values.
_LEAST_TASKS, _LEAST_TASK_BLOCKS = 16, 4
# For exact quantiles. It is fixed, so that hosts with different memory fit the same normaliser.
_EXACT_BYTES = 2 << 30

Accumulators = dict[str, LeafAccumulator]


def stats(
    data: Episodes | Source,
    keys: str | Iterable[str] | None = None,
    *,
    transform: Transform | None = None,
    max_records: int | None = None,
    executor: Executor | None = None,
) -> Tree:
    """A tree of `Stats`: per dimension (images: per channel), in float64, without padding.

    Time is pooled, so a leaf with steps of shape `(D,)` has statistics of shape `(D,)` for any
    source. The data is read once, in blocks. In a padded mixture, each dimension counts only
    where it is present.

    Args:
        data: Episodes, or a source, whose records then count one by one.
        keys: Slash paths; by default, every leaf of numbers. Frames of 4 KiB or more are measured
            only for a key that names them, or that covers nothing else.
        transform: As for `batches`; `keys` then refers to its result. Frames are not decoded if
            it only passes them on, or works on them with NumPy for leaves that are not measured.
        max_records: Measures only this many records, spread evenly over the data. They are the
            same on every call and host.
        executor: Reads and transforms the records on its workers, as for `Episodes.save`.

    Raises:
        FormatError: A value is NaN or infinite. The message names the episode and step.

    Examples:
        >>> action = jaxtraj.stats(episodes, ["action"])["action"]
        >>> action.count == episodes.num_steps, action.mean.shape, float(action.max[-1])
        (True, (4,), 1.0)
    """
    accumulators = StatsJob(data, keys, transform, max_records, executor).run()
    return nest({path: own.result() for path, own in accumulators.items()})


@dataclasses.dataclass(frozen=True)
class StatsTask:
    """Some consecutive records of those to measure. It pickles, and changes nothing when it runs.

    Attributes:
        reader: Gives the records after the transform.
        leaves: Each leaf to measure, and the bytes that its exact quantiles may take.
        records: All that the statistics stand for.
        count: How many of them all tasks together measure.
        positions: This task's share of that count.
    """

    reader: RecordReader
    leaves: Mapping[LeafShape, int]
    records: Ranges
    count: int
    positions: range

    def run(self, advance: Advance | None = None) -> Accumulators:
        accumulators = {
            leaf.path: LeafAccumulator(leaf, self.count, room, seed=self.positions.start)
            for leaf, room in self.leaves.items()
        }
        for block in self.reader.blocks(self.positions, self._numbers):
            for accumulator in accumulators.values():
                accumulator.add(block)
            if advance is not None:
                advance(len(block.records))
        return accumulators

    def _numbers(self, positions: np.ndarray) -> np.ndarray:
        return _spread(positions, self.count, self.records)


def merged(results: Iterable[Accumulators]) -> Accumulators:
    """Of at least one task, in the order of the tasks."""
    total: Accumulators = {}
    for result in results:
        for path in list(result):
            if path in total:
                total[path].merge(result.pop(path))  # Freed before the next task runs.
            else:
                total[path] = result[path]
    return total


class StatsJob:
    """One call of `stats` or `Normalizer.fit`: its checked arguments, and its tasks.

    Without an executor, the tasks run one after another in the caller's thread. Decoding and
    sorting spread over the cores by themselves, and the transform need not be safe for threads.

    Attributes:
        plan: The source's.
        paths: The leaves to measure.
    """

    def __init__(
        self,
        data: Any,
        keys: Any,
        transform: Transform | None,
        max_records: int | None,
        executor: Executor | None = None,
    ) -> None:
        if not isinstance(data, Episodes | Source):
            raise TypeError(
                f"Statistics take an Episodes or a source, not {type(data).__name__}. For a list "
                "of trees, use `jaxtraj.from_episodes`."
            )
        require_transform(transform)
        require_executor(executor)
        self._executor = executor
        self.plan = plan_of(StepSource(data) if isinstance(data, Episodes) else data)
        patterns = None if keys is None else as_patterns("keys", keys)
        self._most = len(self.plan)
        if max_records is not None:
            self._most = min(self._most, whole_number("max_records", max_records, least=1))
        self._reader = _reader_for(self.plan, patterns, transform)
        self.paths = self._reader.paths
        self._leaves = [LeafShape(path, self._reader.probe) for path in self.paths]

    def tasks(self, records: Ranges) -> list[StatsTask]:
        """For these records, or for `max_records` of them. Each task has whole blocks."""
        count = min(records.rows, self._most)
        leaves, room = {}, _EXACT_BYTES
        for leaf in self._leaves:
            leaves[leaf] = room
            room -= LeafAccumulator(leaf, count, room).nbytes
        blocks = max(_LEAST_TASK_BLOCKS, -(-count // (_LEAST_TASKS * self._reader.block_size)))
        size = min(blocks, _TASK_BLOCKS) * self._reader.block_size
        shares = [range(start, min(start + size, count)) for start in range(0, count, size)]
        return [StatsTask(self._reader, leaves, records, count, share) for share in shares]

    def run(self) -> Accumulators:
        """Over all records."""
        records = Ranges.whole(len(self.plan))
        for leaf in self._leaves:
            leaf.require_known_presence()
        if self._most < records.rows:
            self._require_every_dimension(_spread(np.arange(self._most), self._most, records))
        with progress_bar(None, "Statistics", self._most, "record") as advance:
            return merged(self._results(records, advance))

    def run_each(self, groups: np.ndarray) -> Iterator[tuple[int, Accumulators]]:
        """For each group that has records, in turn. `groups` has a number for each episode."""
        counts = self.plan.records.episodes.counts
        starts = starts_of(counts)
        total = int(np.bincount(groups, counts).clip(max=self._most).sum())
        with progress_bar(None, "Statistics", total, "record") as advance:
            for group in np.unique(groups[counts > 0]).tolist():
                own = (groups == group) & (counts > 0)
                records = Ranges.covering(starts[own], starts[own] + counts[own])
                yield group, merged(self._results(records, advance))

    def _results(self, records: Ranges, advance: Advance) -> Iterator[Accumulators]:
        tasks = self.tasks(records)
        if self._executor is None:
            yield from (task.run(advance) for task in tasks)
            return
        # Results that come early wait in memory, each with a quarter of an accumulator's slots.
        own = (LeafAccumulator(leaf, tasks[0].count, x) for leaf, x in tasks[0].leaves.items())
        ahead = min(TASKS_IN_FLIGHT, available_memory() // max(1, sum(x.nbytes for x in own)))
        sent = (self._to_send(task).run for task in tasks)
        for result, task in zip(run_on(self._executor, sent, ahead), tasks):
            advance(len(task.positions))
            yield result

    def _to_send(self, task: StatsTask) -> StatsTask:
        """With only the episodes that it reads."""
        episodes, positions = self.plan.records.episodes, task.positions
        if task.count < task.records.rows:
            sample = _spread(np.arange(positions.start, positions.stop), task.count, task.records)
            used = np.unique(episodes.search(sample))
        else:
            first, last = task.records.original(np.array([positions[0], positions[-1]]))
            own = task.records.within(first, last + 1)
            firsts, lasts = (episodes.search(first + n) for n in (own.starts, own.stops - 1))
            used = np.unique(expand(firsts, lasts - firsts + 1))
        return dataclasses.replace(task, reader=task.reader.to_send(used))

    def _require_every_dimension(self, sample: np.ndarray) -> None:
        """What only a small part of a mixture has would otherwise pass for absent."""
        records, leaves = self.plan.records, self.plan.leaves
        sampled, used = records.find(sample)[0], records.episodes.counts > 0
        is_made = any(path not in leaves for path in self.paths)
        for path in leaves if is_made else self.paths:
            widths = leaves[path].real_widths()
            if widths[sampled].max() < widths[used].max():
                raise SelectionError(
                    f"The sample of {len(sample):,} records misses the only episodes that have "
                    f"all of {path!r}. Raise `max_records`, or leave it out."
                )


def _spread(positions: np.ndarray, count: int, records: Ranges) -> np.ndarray:
    """The records at these positions of a sample, which has one out of each of `count` equal runs.

    It is drawn at random, since even steps could fall on the same moment of every episode.
    """
    total = records.rows
    if count == total:
        return records.original(positions)
    whole, rest = divmod(total, count)
    start, stop = (n * whole + n * rest // count for n in (positions, positions + 1))
    bits = mix(stream_key(0, "stats"), positions)
    return records.original(start + (bits % (stop - start).astype(np.uint64)).astype(np.int64))


def _reader_for(
    plan: SourcePlan, patterns: tuple[str, ...] | None, transform: Transform | None
) -> RecordReader:
    """Chooses the leaves to measure, and how to read no more than they need."""
    labels = labels_of(plan)

    def choose(probe: TransformedBlock) -> list[str]:
        frames = {path: probe.has_large_frames(path) for path in probe.leaves}
        return _choose(patterns, frames, probe.is_measurable, labels)

    if transform is not None:
        return RecordReader(plan, transform, choose)
    columns = {path: leaf.column for path, leaf in plan.leaves.items()}
    distances = dict.fromkeys((f"steps_to/{name}" for name in plan.goals), False)
    frames = {path: are_large_frames(path, x.row_shape, x.dtype) for path, x in columns.items()}
    numbers = {path for path, x in columns.items() if is_real_number(x.dtype)} | set(distances)
    paths = _choose(patterns, frames | distances, numbers.__contains__, labels)
    return RecordReader(plan.only(paths), None, lambda probe: paths)


def _choose(
    patterns: tuple[str, ...] | None,
    frames: Mapping[str, bool],
    measurable: Callable[[str], bool],
    labels: Collection[str],
) -> list[str]:
    """`frames` tells of every leaf whether it has large ones. `*` does not reach `labels`."""
    usable = {path: has_frames for path, has_frames in frames.items() if measurable(path)}
    data = [path for path in frames if root(path) not in labels]
    chosen = {p for p in data if p in usable and not usable[p]} if patterns is None else set()
    for key in patterns or ():
        found = matching("keys", key, frames if root(key) in labels else data)
        reached = _reached(key, {p: usable[p] for p in found if p in usable})
        if not reached:
            raise SelectionError(
                f"There are no statistics of {listing(found)}: they need real numbers, with a "
                "row for each record. Leave that key out."
            )
        chosen.update(reached)
    if not chosen:
        raise SelectionError(f"No leaf is chosen for statistics. Name some of {listing(frames)}.")
    return [path for path in frames if path in chosen]


def _reached(key: str, frames: Mapping[str, bool]) -> list[str]:
    """Of the leaves that a key covers: all but the frames that it does not name in full.

    If all are frames, the key can only mean them.
    """
    if all(frames.values()):
        return list(frames)
    is_named = key.rpartition("/")[2] != "*"
    return [path for path in frames if not frames[path] or (is_named and depth(path) == depth(key))]
