"""A whole export as tasks: each writes its episodes' tables and videos, and the merge `meta`.

A task numbers an episode as if none were skipped. If some are, the files keep their names, and the
merge numbers the later tables' rows anew.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import warn
from jaxtraj._containers.arrow.values import arrow
from jaxtraj._formats.lerobot.listing import MARK
from jaxtraj._formats.saved.manifest import from_json
from jaxtraj._io.locations import Location
from jaxtraj._io.remote.files import concurrently
from jaxtraj._write.episodes import EpisodeToWrite
from jaxtraj._write.format import WriteOptions, as_json
from jaxtraj._write.job import Claim, Parts, SaveLayout, WriteEpisode
from jaxtraj._write.lerobot import manifest as files
from jaxtraj._write.lerobot.features import losses
from jaxtraj._write.lerobot.manifest import ExportManifest, numbered
from jaxtraj._write.lerobot.meta import meta_columns
from jaxtraj._write.lerobot.steps import StepsWriter, stored_quantiles
from jaxtraj._write.lerobot.writer import OWN_FILE, LeRobotWriter


class LeRobotLayout(SaveLayout):
    last, mark = files.INFO, MARK

    def __init__(self, options: WriteOptions, episodes: Callable[[], Iterable[EpisodeToWrite]]):
        # It says how an episode is stored, and never looks at its folder.
        self._writer = writer = LeRobotWriter(Location(""), options)
        writer.expect(episodes())
        writer.require_match(first := next(iter(episodes())))
        first = writer.as_stored(first)
        self._manifest = writer.first_manifest(first)
        for message in losses(first, self._manifest.features):
            warn(message)
        texts, self._first_steps = dict.fromkeys(options.tasks), [0]
        for episode in episodes():
            texts |= dict.fromkeys(writer.task_texts(episode))
            self._first_steps.append(self._first_steps[-1] + episode.length)
        self._tasks = {text: number for number, text in enumerate(texts)}

    @staticmethod
    def is_own(name: str) -> bool:
        return OWN_FILE.fullmatch(name) is not None

    def description(self) -> str:
        own = [dataclasses.asdict(self._manifest), list(self._tasks)]
        return json.dumps(own) + self._writer.encoded_mark().decode()

    def writing(self, number: int, episode: EpisodeToWrite) -> tuple[WriteEpisode, EpisodeToWrite]:
        before = dataclasses.replace(
            self._manifest, episodes=number, steps=self._first_steps[number]
        )
        tasks = [(text, self._tasks[text]) for text in self._writer.task_texts(episode)]
        return functools.partial(_write, before, tasks), self._writer.as_stored(episode)

    @staticmethod
    def encode(written: Sequence[Any]) -> bytes:
        return json.dumps(written, default=np.ndarray.tolist).encode()

    def merge(self, claim: Claim, parts: Parts) -> None:
        manifest, tables, moved = self._manifest, [], []
        lists = _Lists(claim)
        for own in (written for part in parts for written in json.loads(part)):
            number, length = own["number"], own["length"]
            manifest = dataclasses.replace(manifest, skipped=number - manifest.episodes)
            statistics = {
                name: {key: np.array(values) for key, values in found.items()}
                for name, found in own["statistics"].items()
            }
            tables.append(numbered(files.TABLE, number))
            if manifest.skipped:
                moved.append((tables[-1], manifest.episodes, manifest.steps))
                _shift(statistics["episode_index"], manifest.skipped)
                _shift(statistics["index"], self._first_steps[number] - manifest.steps)
            episode = EpisodeToWrite(length, from_json(json.loads(own["meta"])), {}, own["changes"])
            meta, kinds = meta_columns(episode, manifest.meta_kinds)
            record = manifest.record(length, own["tasks"], statistics)
            pixels = {name: np.array(counts) for name, counts in own["pixels"].items()}
            lists.add(manifest, record, meta)
            manifest = manifest.after(length, kinds, statistics, pixels)
            parts.notices += set(own["notices"]).difference(parts.notices)
        written = set(tables)  # LeRobot reads every table that it finds.
        claim.require_none(
            lambda name: name.startswith("data/") and self.is_own(name) and name not in written
        )
        lists.close(manifest)
        concurrently(lambda own: _renumber(claim, *own), moved)
        quantiles = stored_quantiles(claim.destination, manifest)
        with claim.writing(files.TASKS) as stream:
            files.write_tasks(stream, list(self._tasks))
        with claim.writing(files.STATS) as stream:
            manifest.write_stats(stream, quantiles)
        with claim.writing(MARK) as stream:
            stream.write(self._writer.encoded_mark(parts.skipped, parts.digest))
        with claim.writing(files.INFO) as stream:
            manifest.write_info(stream, len(self._tasks))


def _write(
    before: ExportManifest,
    tasks: Sequence[tuple[str, int]],
    claim: Claim,
    episode: EpisodeToWrite,
) -> dict[str, Any]:
    number = before.episodes
    names = [numbered(files.VIDEO, number, feature.name) for feature in before.videos]
    names.append(numbered(files.TABLE, number))
    steps = StepsWriter(episode, before, [own for _, own in tasks])
    with contextlib.ExitStack() as stack:
        *videos, table = (stack.enter_context(claim.writing(name)) for name in names)
        # With more threads the encoder gives other pixels, and machines differ in their cores.
        steps.write(table, videos, threads=1)
    notices: list[str] = []
    steps.inspect(notices.append)
    return {
        "number": number,
        "length": episode.length,
        "meta": as_json("meta", episode.meta),
        "changes": episode.tasks,
        "tasks": list(dict(tasks)),
        "statistics": steps.statistics,
        "pixels": steps.pixels,
        "notices": notices,
    }


class _Lists:
    """Writes the list of episodes in parts. The first waits, since it must have all columns."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._first: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._rows = self._first

    def add(self, before: ExportManifest, record: dict[str, Any], meta: dict[str, Any]) -> None:
        if len(self._rows) == files.EPISODES_PER_LIST:
            self._write_last(before)
            self._rows = []
        self._rows.append((record, meta))

    def close(self, manifest: ExportManifest) -> None:
        self._write(manifest, self._first, 0)
        self._write_last(manifest)

    def _write_last(self, manifest: ExportManifest) -> None:
        if self._rows is not self._first:
            self._write(manifest, self._rows, (manifest.episodes - 1) // files.EPISODES_PER_LIST)

    def _write(self, manifest: ExportManifest, rows: Sequence[Any], number: int) -> None:
        pa = arrow("lerobot")
        tables = [
            manifest.with_meta_columns(pa.Table.from_pylist([record | meta]), list(record))
            for record, meta in rows
        ]
        with self._claim.writing(numbered(files.LIST, number)) as stream:
            manifest.write_list(stream, pa.concat_tables(tables).combine_chunks())


def _shift(statistics: dict[str, np.ndarray], amount: int) -> None:
    for key in statistics.keys() - {"std", "count"}:
        statistics[key] = statistics[key] - amount


def _renumber(claim: Claim, name: str, episode: int, first_step: int) -> None:
    pa, parquet = arrow("lerobot"), arrow("lerobot", "pyarrow.parquet")
    stored = parquet.ParquetFile(pa.BufferReader(claim.destination.read(name)))
    if stored.read_row_group(0, ["index"], use_threads=False)["index"][0].as_py() == first_step:
        return  # An earlier merge got this far.
    with (
        claim.writing(name, replace=True) as stream,
        parquet.ParquetWriter(stream, stored.schema_arrow) as writer,
    ):
        for group in range(stored.num_row_groups):
            table = stored.read_row_group(group, use_threads=False)
            steps = table["frame_index"].to_numpy()
            for key, values in (
                ("index", steps + first_step),
                ("episode_index", steps * 0 + episode),
            ):
                table = table.set_column(table.column_names.index(key), key, pa.array(values))
            writer.write_table(table)
