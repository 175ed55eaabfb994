"""The `stats` function: which leaves to read, and their running statistics."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, SelectionError, listing
from jaxtraj._base.memory import available_memory
from jaxtraj._base.paths import Tree, as_patterns, covers, depth, matching, nest
from jaxtraj._base.progress import progress_bar
from jaxtraj._batches.stream import Transform
from jaxtraj._columns.column import LARGE_ROW_BYTES
from jaxtraj._columns.frames import MAX_POINT_FEATURES, frames_in, has_channels_first
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._sampling.source import Source
from jaxtraj._sampling.sources import StepSource
from jaxtraj._tools.masks import Block, is_real_number
from jaxtraj._tools.summaries import Stats, summary_for

_BLOCK_BYTES = 8 << 20
_PROBE_RECORDS = 8
_FEWEST_POINTS = 128


def stats(
    data: Episodes | Source,
    keys: str | Iterable[str] | None = None,
    *,
    transform: Transform | None = None,
) -> Tree:
    """A tree of `Stats`: per dimension (images: per channel), in float64, without padding.

    Time is pooled, so a leaf with steps of shape `(D,)` has statistics of shape `(D,)` for any
    source. The data is read once, in blocks.

    Args:
        data: Episodes, or a source, whose records then count one by one.
        keys: Slash paths; by default, every small leaf of numbers. A large leaf (4 KiB a step)
            is read only for a key that names it, or that covers no small leaf.
        transform: As for `batches`; `keys` then refers to its result. It gets no large leaf
            that `keys` leaves out, unless it fails without them.

    Raises:
        FormatError: A value is NaN or infinite. The message names the episode and step.

    Example:
        >>> action = jaxtraj.stats(episodes, ["action"])["action"]
        >>> action.count == episodes.num_steps, action.mean.shape, float(action.max[-1])
        (True, (4,), 1.0)
    """
    return nest({path: leaf.result() for path, leaf in measure(data, keys, transform).items()})


def measure(data: Any, keys: Any, transform: Transform | None) -> dict[str, "Measured"]:
    """Runs the data through one `Measured` for each chosen leaf."""
    if not isinstance(data, Episodes | Source):
        raise TypeError(
            f"Statistics take an Episodes or a source, not {type(data).__name__}. For a list of "
            "trees, use `jaxtraj.from_episodes`."
        )
    if not (transform is None or callable(transform)):
        raise TypeError(f"`transform` must be a function of (batch, rng), not {transform!r}.")
    source = StepSource(data) if isinstance(data, Episodes) else data
    patterns = None if keys is None else as_patterns("keys", keys)
    reader, probe, paths = _plan(source, patterns, transform)

    measured, room = {}, available_memory() // 2
    for path in paths:
        measured[path] = Measured(path, probe, room)
        room -= measured[path].summary.nbytes
    size = max(_BLOCK_BYTES // max(reader._record_bytes, 1), 1)
    with progress_bar(None, "Statistics", len(source), "record") as advance:
        for start in range(0, len(source), size):
            block = Block.read(reader, range(start, min(start + size, len(source))), transform)
            for leaf in measured.values():
                leaf.add(block)
            advance(len(block.records))
    return measured


def _plan(
    source: Source, patterns: tuple[str, ...] | None, transform: Transform | None
) -> tuple[Source, Block, list[str]]:
    """The source cut down to what must be read, its first records, and the leaves to measure.

    Decoding frames costs far more than all the rest, and nothing tells which leaves a transform
    reads. So it is first tried without the large leaves that no key names, and gets them only if
    it fails.
    """
    columns = {path: leaf.column for path, leaf in leaves_of(source.episodes).items()}
    large = {path: column.is_large for path, column in columns.items()}
    first = range(min(len(source), _PROBE_RECORDS))
    if transform is None:
        paths = _choose(patterns, large, lambda path: is_real_number(columns[path].dtype))
        reader = source._only(paths)
        return reader, Block.read(reader, first, None), paths

    def attempt(reader: Source) -> tuple[Source, Block, list[str]]:
        probe = Block.read(reader, first, transform)
        sizes = {path: large.get(path, probe.is_large(path)) for path in probe.leaves}
        return reader, probe, _choose(patterns, sizes, probe.is_measurable)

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
    patterns: tuple[str, ...] | None, large: Mapping[str, bool], measurable: Callable[[str], bool]
) -> list[str]:
    usable = {path: is_large for path, is_large in large.items() if measurable(path)}
    chosen = {path for path in usable if not usable[path]} if patterns is None else set()
    for key in patterns or ():
        found = matching("keys", key, large)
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


class Measured:
    """The running statistics of one leaf.

    A block's leaf is `(records, [time,] *step)`. Padding is dropped, and what is left is cut into
    rows with a column for each dimension of `shape`: one row a step, or one for each pixel.
    """

    def __init__(self, path: str, probe: Block, room: int) -> None:
        leaf = probe.leaves[path]
        self.path, self.dtype, self.count = path, leaf.dtype, 0
        self._mask_key = probe.mask_key(path)
        self._record_shape = leaf.shape[1:]
        leading = 1 if self._mask_key is None else probe.masks[self._mask_key].ndim
        step = leaf.shape[leading:]
        self._channels_first = has_channels_first(path, step, leaf.dtype)
        self.shape = (step[-3], 1, 1) if self._channels_first else _pooled(path, step, leaf.dtype)
        self._pixels = math.prod(step) // dims if (dims := math.prod(self.shape)) else 1
        most = len(probe.source) * math.prod(leaf.shape[1:leading]) * self._pixels
        self.summary = summary_for(leaf.dtype, dims, most, room)

    def add(self, block: Block) -> None:
        leaf = block.leaves.get(self.path, np.empty(()))
        expected = (len(block.records), *self._record_shape)
        if (leaf.shape, leaf.dtype) != (expected, self.dtype):
            raise ValueError(
                f"`transform` must give {self.path!r} one shape and dtype in every batch: "
                f"expected {self.dtype}{expected}, found {leaf.dtype}{leaf.shape}."
            )
        real = np.ones(len(leaf), bool) if self._mask_key is None else block.masks[self._mask_key]
        steps = leaf.reshape(real.size, *leaf.shape[real.ndim :])
        if not real.all():
            steps = steps.compress(real.ravel(), axis=0)
        if leaf.dtype.kind not in "biu" and not (finite := np.isfinite(steps)).all():
            first = int(finite.argmin())
            row = int(np.nonzero(real)[0][first // steps[0].size])
            value = "NaN" if np.isnan(steps.flat[first]) else "an infinite value"
            raise FormatError(
                f"{block.where(self.path, row)}: holds {value}, which would spoil the statistics. "
                "Leave the episode out with `filter`, or replace the value in a `transform`."
            )
        self.count += len(steps)
        if self._channels_first:
            steps = np.moveaxis(steps, -3, -1)
        self.summary.add(steps.reshape(len(steps) * self._pixels, math.prod(self.shape)))

    def result(self) -> Stats:
        if not self.count:
            raise SelectionError(f"{self.path!r} is padding in every record. Shorten its offsets.")
        return Stats(self.count, *(field.reshape(self.shape) for field in self.summary.result()))


def _pooled(path: str, step: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """The shape of the statistics: a step's own, or only the channels of pixels or points."""
    if len(step) == 2 and min(step) <= MAX_POINT_FEATURES:
        return step[1:] if step[0] >= _FEWEST_POINTS else step
    if frames := frames_in(path, step, dtype):
        return step[-1:] if frames.channels else ()
    # Feature maps, voxels and stacked point clouds have their channels last too.
    is_large = math.prod(step) * dtype.itemsize >= LARGE_ROW_BYTES
    return step[-1:] if len(step) > 2 and is_large else step
