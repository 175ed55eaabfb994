"""Recognising an RLDS dataset, listing its episodes and handing over their arrays."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxtraj._base.errors import FormatError, Unsupported, listing, warn
from jaxtraj._base.loose_values import as_bool, as_int
from jaxtraj._base.paths import Wants, natural_key
from jaxtraj._base.progress import progress_bar
from jaxtraj._columns.stored import Arrays
from jaxtraj._formats.reader import Contents, Entry, Listing, Probe, Reader, ReadOptions
from jaxtraj._formats.rlds.arrays import step_array
from jaxtraj._formats.rlds.features import Schema
from jaxtraj._formats.rlds.kept_scan import SplitScan
from jaxtraj._formats.rlds.records import Outline
from jaxtraj._formats.rlds.shards import SHARD_NAME, list_splits
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json

_ABOUT, _FEATURES = "dataset_info.json", "features.json"
_VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


class RLDSReader(Reader):
    format = "rlds"
    terminal_roots = ()

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(location, options)
        self._scans: list[SplitScan] = []
        self._entries: list[Entry] = []
        self._has_verified = False

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        return probe.is_folder and (_is_version(probe.path) or bool(_versions(probe.path)))

    def listing(self) -> Listing:
        folder = self._version_folder()
        about = read_json((Location(folder) / _ABOUT).file())
        self._schema = Schema(os.path.join(folder, _FEATURES))
        self._schema_file = File(self._schema.path)
        splits = list_splits(os.path.join(folder, _ABOUT), about)
        info = about | {"splits": [split.name for split in splits]}
        self._scans = [SplitScan(split, self._schema, self._schema_file) for split in splits]
        for scan in self._scans:
            name, places = scan.split.name, itertools.count()
            meta = {"splits": (name,)}
            self._entries += [
                Entry(f"{name}_{next(places)}", shard.path, meta, (scan, at, number))
                for at, shard in enumerate(scan.split.shards)
                for number in range(shard.count)
            ]
        return Listing(self._entries, info)

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        outline = _outline(entry)
        record = outline.record
        files = record.file, self._schema_file
        arrays: Arrays = {}
        for path, feature in self._schema.steps.items():
            if not wants(path):
                continue
            if isinstance(feature, str):
                arrays[path] = Unsupported(feature)
            elif record.span(feature)[0]:
                fault = record.fault(feature, record.length)
                arrays[path] = fault or step_array(record, feature, files)
        return Contents(record.length, arrays, _meta(outline) | entry.meta, _step_tasks(outline))

    def verify(self, entry: Entry) -> None:
        _outline(entry).record.scan()
        self._has_verified = True

    def close(self) -> None:
        if self._has_verified and self.options.cache == "disk":
            for scan in self._scans:
                scan.keep()

    def find_tasks(self) -> Sequence[str]:
        total = len(self._entries) if self._schema.instructions else 0
        texts: dict[str, None] = {}
        with progress_bar(self.options.progress, "Listing tasks", total, " episodes") as advance:
            for entry in self._entries[:total]:
                with contextlib.suppress(FormatError):  # It is reported if it is chosen.
                    texts |= {text: None for _, text in _outline(entry).tasks}
                advance(1)
        return list(texts)

    def _version_folder(self) -> str:
        if _is_version(self.path):
            return self.path
        *older, newest = _versions(self.path)
        if older:
            warn(
                f"{self.path}: reading version {newest!r}, not {listing(older)}. "
                "To choose, pass a version's folder."
            )
        return os.path.join(self.path, newest)


def _outline(entry: Entry) -> Outline:
    scan, shard, number = entry.where
    return scan.outline(shard, number)


def _meta(outline: Outline) -> dict[str, Any]:
    fields = outline.fields
    known = {
        "success": as_bool(fields.get("success")),
        "task": outline.tasks[0][1] if outline.tasks else None,
        "seed": as_int(fields.get("seed")),
    }
    # A field of such a name that says something else, such as the number of a task, is kept too.
    others = {
        f"episode_metadata/{key}": fields[key]
        for key, value in known.items()
        if fields.get(key) not in (None, value)
    }
    return fields | known | others


def _step_tasks(outline: Outline) -> list[str] | None:
    if len(outline.tasks) < 2:
        return None
    stops = [*(start for start, _ in outline.tasks[1:]), outline.record.length]
    return [text for (start, text), stop in zip(outline.tasks, stops) for _ in range(start, stop)]


def _names(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield from os.listdir(folder)


def _is_version(folder: str) -> bool:
    """Shards alone count too, so that the error can name what is missing."""
    names = set(_names(folder))
    return {_ABOUT, _FEATURES} <= names or any(map(SHARD_NAME.fullmatch, names))


def _versions(folder: str) -> list[str]:
    names = filter(_VERSION.fullmatch, _names(folder))
    return sorted((n for n in names if _is_version(os.path.join(folder, n))), key=natural_key)
