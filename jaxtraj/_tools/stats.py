"""The `stats` function: which leaves and records to read."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.memory import available_memory
from jaxtraj._base.paths import Tree, as_patterns, covers, depth, matching, nest, root
from jaxtraj._base.progress import progress_bar
from jaxtraj._base.segments import Ranges, starts_of
from jaxtraj._batches.transforms import Transform, require_transform
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._sampling.source import Source
from jaxtraj._sampling.sources import StepSource
from jaxtraj._tools.masks import Block, is_real_number, labels_of
from jaxtraj._tools.measured import Measured

_BLOCK_BYTES = 8 << 20
_PROBE_RECORDS = 8


def stats(
    data: Episodes | Source,
    keys: str | Iterable[str] | None = None,
    *,
    transform: Transform | None = None,
) -> Tree:
    """A tree of `Stats`: per dimension (images: per channel), in float64, without padding.

    Time is pooled, so a leaf with steps of shape `(D,)` has statistics of shape `(D,)` for any
    source. The data is read once, in blocks. In a padded mixture, each dimension counts only
    where it is present.

    Args:
        data: Episodes, or a source, whose records then count one by one.
        keys: Slash paths; by default, every small leaf of numbers. A large leaf (4 KiB a step)
            is read only for a key that names it, or that covers no small leaf.
        transform: As for `batches`; `keys` then refers to its result. It gets no large leaf
            that `keys` leaves out, unless it fails without them.

    Raises:
        FormatError: A value is NaN or infinite. The message names the episode and step.

    Examples:
        >>> action = jaxtraj.stats(episodes, ["action"])["action"]
        >>> action.count == episodes.num_steps, action.mean.shape, float(action.max[-1])
        (True, (4,), 1.0)
    """
    measured = Measuring(data, keys, transform).run()
    return nest({path: leaf.result() for path, leaf in measured.items()})


class Measuring:
    """Runs a source's records through one `Measured` for each chosen leaf."""

    def __init__(self, data: Any, keys: Any, transform: Transform | None) -> None:
        if not isinstance(data, Episodes | Source):
            raise TypeError(
                f"Statistics take an Episodes or a source, not {type(data).__name__}. For a list "
                "of trees, use `jaxtraj.from_episodes`."
            )
        require_transform(transform)
        self.source = StepSource(data) if isinstance(data, Episodes) else data
        patterns = None if keys is None else as_patterns("keys", keys)
        self._probe, self.paths = _plan(self.source, patterns, transform)

    def run(self) -> dict[str, Measured]:
        """Over all records."""
        with progress_bar(None, "Statistics", len(self.source), "record") as advance:
            return self._measure(Ranges.whole(len(self.source)), advance, pooled=True)

    def run_each(self, groups: np.ndarray) -> Iterator[tuple[int, dict[str, Measured]]]:
        """For each group that has records, in turn. `groups` has a number for each episode."""
        counts = self.source._records.episodes.counts
        starts = starts_of(counts)
        with progress_bar(None, "Statistics", len(self.source), "record") as advance:
            for group in np.unique(groups[counts > 0]).tolist():
                own = (groups == group) & (counts > 0)
                records = Ranges.covering(starts[own], starts[own] + counts[own])
                yield group, self._measure(records, advance, pooled=False)

    def _measure(
        self, records: Ranges, advance: Callable[[int], object], pooled: bool
    ) -> dict[str, Measured]:
        reader, transform = self._probe.source, self._probe.transform
        measured, room = {}, available_memory() // 2
        for path in self.paths:
            measured[path] = Measured(path, self._probe, records.rows, room)
            room -= measured[path].summary.nbytes
            if pooled:
                measured[path].require_known_presence()
        size = max(_BLOCK_BYTES // max(reader._record_bytes, 1), 1)
        for start in range(0, records.rows, size):
            numbers = records.original(np.arange(start, min(start + size, records.rows)))
            block = Block.read(reader, numbers, transform)
            for leaf in measured.values():
                leaf.add(block)
            advance(len(numbers))
        return measured


def _plan(
    source: Source, patterns: tuple[str, ...] | None, transform: Transform | None
) -> tuple[Block, list[str]]:
    """The first records of the source, cut down to what must be read; and the leaves to measure.

    Decoding frames costs far more than all the rest, and nothing tells which leaves a transform
    reads. So it is first tried without the large leaves that no key names, and gets them only if
    it fails.
    """
    leaves = source._record_leaves
    distances = [f"steps_to/{name}" for name in source._goals]
    labels = labels_of(source)
    large = {p: x.column.is_large for p, x in leaves.items()} | dict.fromkeys(distances, False)
    first = np.arange(min(len(source), _PROBE_RECORDS))
    if transform is None:
        numbers = {path for path, x in leaves.items() if is_real_number(x.column.dtype)}
        paths = _choose(patterns, large, {*numbers, *distances}.__contains__, labels)
        return Block.read(source._only(paths), first, None), paths

    def attempt(reader: Source) -> tuple[Block, list[str]]:
        probe = Block.read(reader, first, transform)
        sizes = {path: large.get(path, probe.is_large(path)) for path in probe.leaves}
        return probe, _choose(patterns, sizes, probe.is_measurable, labels)

    named = {
        path
        for key in patterns or ()
        for path in _reached(key, {p: large[p] for p in large if covers(key, p)})
    }
    needed = [path for path in large if not large[path] or path in named]
    if len(needed) < len(large):
        try:
            return attempt(source._only(needed))
        except OSError:
            raise
        except Exception:  # It wants an image; if it is simply broken, it fails again below.
            pass
    return attempt(source)


def _choose(
    patterns: tuple[str, ...] | None,
    large: Mapping[str, bool],
    measurable: Callable[[str], bool],
    labels: Collection[str],
) -> list[str]:
    """A leading `*` does not reach the top-level keys in `labels`."""
    usable = {path: is_large for path, is_large in large.items() if measurable(path)}
    data = [path for path in large if root(path) not in labels]
    chosen = {p for p in data if p in usable and not usable[p]} if patterns is None else set()
    for key in patterns or ():
        found = matching("keys", key, large if root(key) in labels else data)
        if not (reached := _reached(key, {p: usable[p] for p in found if p in usable})):
            raise SelectionError(
                f"There are no statistics of {listing(found)}: they need real numbers, with a "
                "row for each record. Leave that key out."
            )
        chosen.update(reached)
    if not chosen:
        raise SelectionError(f"No leaf is chosen for statistics. Name some of {listing(large)}.")
    return [path for path in large if path in chosen]


def _reached(key: str, large: Mapping[str, bool]) -> list[str]:
    """Of the leaves that a key covers: the small ones, and a large one that it names in full.

    If all are large, the key can only mean them.
    """
    if all(large.values()):
        return list(large)
    is_named = key.rpartition("/")[2] != "*"
    return [path for path in large if not large[path] or (is_named and depth(path) == depth(key))]
