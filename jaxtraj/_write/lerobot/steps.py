"""The tables and videos of an export, and the statistics of what they hold.

An episode is written a block at a time, and measured on the way. Quantiles of the whole dataset
cannot be merged from those of its episodes, so they take passes over the tables at the end.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from jaxtraj._base.errors import listing
from jaxtraj._base.progress import progress_bar
from jaxtraj._base.threads import ThreadPool, default_threads, for_each, map_in_order
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._containers.arrow.values import to_numpy, write_parquet
from jaxtraj._containers.video.encoder import encode_video
from jaxtraj._io.destination import Destination
from jaxtraj._io.files import File
from jaxtraj._io.locations import MissingFile
from jaxtraj._stats.accumulators import Moments
from jaxtraj._write.episodes import EpisodeToWrite
from jaxtraj._write.lerobot import language
from jaxtraj._write.lerobot.features import COUNTERS, ExportedFeature
from jaxtraj._write.lerobot.manifest import TABLE, ExportManifest, numbered
from jaxtraj._write.lerobot.statistics import (
    Extent,
    Statistics,
    of_moments,
    of_pixels,
    pixel_histogram,
    quantiles,
)

BLOCK_BYTES = 4 << 20
_TABLES_AHEAD = 16
# LeRobot refuses a frame whose time is further than this from the step's, unless told otherwise.
_TOLERANCE_S = 1e-4


class StepsWriter:
    """The episode that follows those of the manifest.

    Attributes:
        statistics: By feature, after `write`.
        pixels: The counts of each video's histogram, after `write`.
    """

    def __init__(
        self, episode: EpisodeToWrite, manifest: ExportManifest, task_numbers: Sequence[int]
    ) -> None:
        self._episode, self._manifest, self._length = episode, manifest, episode.length
        self._changes = np.array([step for step, _ in episode.tasks])
        self._task_numbers = np.array(task_numbers, np.int64)
        self._columns = [feature for feature in manifest.features if not feature.is_video]
        row_bytes = sum(math.prod(f.shape) * f.dtype.itemsize for f in self._columns)
        row_bytes += sum(len(text) + language.ROW_BYTES for _, text in episode.subtasks)
        self._starts = range(0, self._length, max(1, BLOCK_BYTES // row_bytes))
        self._only_block: dict[str, np.ndarray] = {}
        self.statistics: dict[str, Statistics] = {}
        self.pixels: dict[str, np.ndarray] = {}

    def write(self, table: BinaryIO, videos: Sequence[BinaryIO], threads: int = 0) -> None:
        """The table and each video in a thread of their own. `threads` are for each encoder."""
        threads = threads or max(1, default_threads() // max(1, len(videos)))
        jobs = [
            functools.partial(self._write_video, feature, stream, threads)
            for feature, stream in zip(self._manifest.videos, videos)
        ]
        for_each(lambda job: job(), [*jobs, functools.partial(self._write_table, table)])

    def inspect(self, notice: Callable[[str], None]) -> None:
        """Warns of what only the values show, after `write`."""
        measured = [f for f in self._columns if not f.is_text]
        if odd := [
            f.path for f in measured if not np.isfinite(self.statistics[f.name]["std"]).all()
        ]:
            notice(
                f"Some values of {listing(odd)} are NaN or infinite, and so are their statistics. "
                "A policy that normalises by them cannot train. `jaxtraj check` finds them."
            )
        if self._episode.valid is not None and not self._episode.valid[:-1].all():
            notice(
                "LeRobot ignores `step_valid`, and would train on the steps that are not valid. "
                "For its own loader, export episodes.cut(by='step_valid')."
            )
        unsigned = [f for f in measured if f.dtype == np.uint64]
        if odd := [f.path for f in unsigned if self.statistics[f.name]["max"].max() >= 2**63]:
            notice(f"LeRobot cannot read integers of 2**63 and more, as {listing(odd)} has.")
        rounding = np.spacing(np.float32(self._length / self._manifest.fps)) / 2
        if self._manifest.videos and rounding > _TOLERANCE_S:
            notice(
                "An episode is so long that LeRobot's float32 timestamps may miss its late frames. "
                f"Open the dataset there with tolerance_s={0.25 / self._manifest.fps:.2g}."
            )

    def _write_video(self, feature: ExportedFeature, stream: BinaryIO, threads: int) -> None:
        histogram = pixel_histogram()
        rows = self._episode.leaves[feature.path]

        def counted() -> Iterator[np.ndarray]:
            for frames in rows.blocks(self._length):
                histogram.add(frames.reshape(-1, 3))
                yield frames

        encode_video(stream, counted(), self._manifest.fps, threads, "lerobot")
        self.pixels[feature.name] = histogram.counts
        self.statistics[feature.name] = of_pixels(histogram) | {"count": np.array([self._length])}

    def _write_table(self, stream: BinaryIO) -> None:
        found = {feature: Moments(feature.dims) for feature in self._columns if not feature.is_text}

        def measured() -> Iterator[dict[str, np.ndarray]]:
            for start in self._starts:
                block = {feature.name: self._read(feature, start) for feature in self._columns}
                for feature in self._columns:
                    values = block[feature.name]
                    if not feature.is_text:
                        with np.errstate(all="ignore"):  # `inspect` tells of such values.
                            found[feature].add(values.reshape(-1, feature.dims).astype(np.float64))
                    if feature.path not in COUNTERS:
                        self._episode.leaves[feature.path].advance(values.nbytes)
                if len(self._starts) == 1:
                    self._only_block = block
                yield block | self._language(len(block["index"]))

        write_parquet(stream, measured())
        extents = {f.name: Extent(moments.count, f.dims, f.dtype) for f, moments in found.items()}
        ranked = quantiles(self._blocks, extents)
        for feature, moments in found.items():
            own = of_moments(moments) | ranked[feature.name]
            self.statistics[feature.name] = own | {"count": np.array([self._length])}

    def _language(self, steps: int) -> dict[str, Any]:
        if language.PERSISTENT not in self._manifest.declared:
            return {}
        changes, fps = self._episode.subtasks, self._manifest.fps
        return {language.PERSISTENT: language.language_column(changes, fps, steps)}

    def _blocks(self, names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        for feature in (feature for feature in self._columns if feature.name in names):
            for start in self._starts:
                yield feature.name, self._read(feature, start).reshape(-1, feature.dims)

    def _read(self, feature: ExportedFeature, start: int) -> np.ndarray:
        if feature.name in self._only_block:
            return self._only_block[feature.name]
        stop = min(start + self._starts.step, self._length)
        if feature.path in COUNTERS:
            return self._counter(feature.name, np.arange(start, stop)).astype(feature.dtype)
        values = self._episode.leaves[feature.path].read(start, stop)
        values = values.astype(feature.dtype, copy=False)
        return values[:, 0] if feature.shape == (1,) else values

    def _counter(self, name: str, steps: np.ndarray) -> np.ndarray:
        if name == "timestamp":
            return steps / self._manifest.fps
        if name == "episode_index":
            return np.full_like(steps, self._manifest.episodes)
        if name == "task_index":
            return self._task_numbers[np.searchsorted(self._changes, steps, "right") - 1]
        return steps + self._manifest.steps if name == "index" else steps


def stored_quantiles(folder: Destination, manifest: ExportManifest) -> dict[str, Statistics]:
    """Tables in a bucket are read where they lie, and only a few row groups are held at a time."""
    tables = folder.files([numbered(TABLE, number) for number in range(manifest.next_file)])
    if len(tables) != manifest.episodes:
        raise MissingFile(
            f"it has {len(tables)} of its {manifest.episodes} tables. Restore the others.",
            file=folder.path,
        )
    extents = {}
    for feature in (feature for feature in manifest.features if feature.name in manifest.moments):
        # The counters' upper bytes are zero, and would take a pass each.
        is_short = feature.path in COUNTERS and feature.dtype.kind == "i" and manifest.steps < 2**32
        dtype = np.dtype(np.uint32) if is_short else feature.dtype
        rows = manifest.steps * math.prod(feature.shape[:-1])
        extents[feature.name] = Extent(rows, feature.dims, dtype)

    def read(file: File, names: Sequence[str]) -> Iterator[list[tuple[str, np.ndarray]]]:
        with open_table(file, "lerobot") as table:
            for group, rows in enumerate(table.group_rows()):
                yield [
                    (name, to_numpy(block).reshape(-1, extents[name].dims))
                    for name in names
                    for block in table.blocks(name, group, rows)
                ]

    def blocks(names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        def begun(file: File) -> Iterator[list[tuple[str, np.ndarray]]]:
            groups = read(file, names)
            return itertools.chain([next(groups, [])], groups)

        with (
            ThreadPool(_TABLES_AHEAD) as pool,
            progress_bar(None, "Quantiles", len(tables), " tables") as advance,
        ):
            ahead = map_in_order(pool, begun, tables, _TABLES_AHEAD)
            for groups in map(begun, tables) if folder.is_local else ahead:
                yield from itertools.chain.from_iterable(groups)
                advance(1)

    return quantiles(blocks, extents)
