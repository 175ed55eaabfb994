"""What has been learnt of a split's records, and keeping that in the disk cache."""

import array
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxtraj._formats.rlds.features import Schema
from jaxtraj._formats.rlds.records import Outline, Record, read_outline
from jaxtraj._formats.rlds.shards import Split
from jaxtraj._io.cache_folder import CacheEntry
from jaxtraj._io.files import File

# Raise this whenever the same files could give another outline or index than before.
_VERSION = 2


class SplitScan:
    """The outlines of a split's records, each read when it is first needed."""

    def __init__(self, split: Split, schema: Schema, schema_file: File) -> None:
        self.split = split
        self._schema = schema
        self._schema_file = schema_file
        self._outlines: dict[tuple[int, int], Outline] = {}
        self._entry: CacheEntry | None = None
        self._kept = 0

    def outline(self, shard: int, number: int) -> Outline:
        if self._entry is None:
            files = [self._schema_file, *(s.file for s in self.split.shards if s.file)]
            present = [shard.file is not None for shard in self.split.shards]
            label = f"RLDS scan of {self.split.name}"
            self._entry = CacheEntry.of(files, label, [_VERSION, present])
            self._restore(self._entry.find())
        if (shard, number) not in self._outlines:
            outline = read_outline(self._schema, self.split.shards[shard], number)
            self._outlines[shard, number] = outline
        return self._outlines[shard, number]

    def keep(self) -> None:
        """Writes the cache entry, unless it has all that is known."""
        if self._entry is not None and self._known() > self._kept:
            self._entry.replace(self._write)
            self._kept = self._known()

    def _known(self) -> int:
        return sum(1 + (outline.record.index is not None) for outline in self._outlines.values())

    def _write(self, path: Path) -> None:
        table, numbers = [], []
        for (shard, _), outline in self._outlines.items():
            record = outline.record
            index = record.index if record.index is not None else np.empty(0, np.uint32)
            numbers += [np.array(record.spans, np.uint32), index]
            where = [record.number, record.start, record.size, record.length]
            table.append(
                [shard, where, len(record.spans), len(index), outline.fields, outline.tasks]
            )
        # An archive, for its checksums.
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("table", json.dumps(table))
            archive.writestr("numbers", np.concatenate(numbers).astype("<u4").tobytes())

    def _restore(self, path: Path | None) -> None:
        if path is None:
            return
        try:
            with zipfile.ZipFile(path) as archive:
                table: list[Any] = json.loads(archive.read("table"))
                numbers = np.frombuffer(archive.read("numbers"), "<u4")
        except (OSError, KeyError, zipfile.BadZipFile):  # Damaged, or being replaced.
            return
        at = 0
        for shard, where, span_count, index_count, fields, tasks in table:
            record = Record(self._schema, self.split.shards[shard].require_file(), *where)
            record.spans = array.array("I", numbers[at : at + span_count].tolist())
            at += span_count + index_count
            record.index = numbers[at - index_count : at] if index_count else None
            self._outlines[shard, record.number] = Outline(record, fields, tasks)
        self._kept = self._known()
