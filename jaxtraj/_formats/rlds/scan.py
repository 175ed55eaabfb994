"""What is learnt of each record, which is one episode, and keeping that in the disk cache.

A record's outline is its length, fields and tasks. It steps over the frames, so listing and
choosing episodes reads little. Only the chosen records are then scanned in full.
"""

import dataclasses
import json
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError
from jaxtraj._base.loose_values import as_bool
from jaxtraj._containers.tfrecord.features import Feature
from jaxtraj._containers.tfrecord.records import OpenRecord, Record, open_record
from jaxtraj._formats.rlds.schema import FEATURES_FILE, MAX_META_VALUES, EpisodeField, RLDSSchema
from jaxtraj._formats.rlds.splits import Shard, Split
from jaxtraj._io.disk_cache import CacheEntry
from jaxtraj._io.files import Handle

# Raise this whenever the same files could give another outline or index than before.
_VERSION = 3
_MAX_FIELD_BYTES = 1 << 20


@dataclasses.dataclass(slots=True)
class Outline:
    """What a record tells without its frames.

    Attributes:
        fields: The episode's own, by their key in `meta`.
        tasks: Each instruction, with the step at which it begins.
        step_success: The success that all its steps state, if they do.
    """

    record: Record
    fields: dict[str, Any]
    tasks: list[Any]
    step_success: bool | None


class SplitScan:
    """The outlines of a split's records, each read when it is first needed.

    Only what was read without an error is kept, so neither damage nor a fault is remembered.
    """

    def __init__(
        self, split: Split, schema: RLDSSchema, is_streaming: bool, uses_cache: bool = True
    ) -> None:
        self._uses_cache = uses_cache
        self.split = split
        self._schema = schema
        self._is_streaming = is_streaming
        self._outlines: dict[tuple[int, int], Outline] = {}
        self._entry: CacheEntry | None = None
        self._kept = 0

    def open(self) -> None:
        """Takes what the disk cache has. After this, threads may work on different shards."""
        if self._entry is None and self._uses_cache:
            shards = self.split.shards
            files = [self._schema.file, *(s.records.file for s in shards if s.records)]
            request = [_VERSION, [s.records is not None for s in shards]]
            self._entry = CacheEntry.of(files, f"RLDS scan of {self.split.name}", request)
            self._restore(self._entry.read())

    def knows(self, shard: int, number: int) -> bool:
        return (shard, number) in self._outlines

    def outline(self, shard: int, number: int, through: Handle | None = None) -> Outline:
        """With a handle to read `through`, the record is gone through even if it is known."""
        self.open()
        if through or not self.knows(shard, number):
            outline = self._read(self.split.shards[shard], number, through)
            self._outlines.setdefault((shard, number), outline)
        return self._outlines[shard, number]

    def of_shard(self, shard: int) -> "SplitScan":
        """For a worker: a scan of this one shard, which knows nothing and uses no cache."""
        split = Split(self.split.name, [self.split.shards[shard]])
        return SplitScan(split, self._schema, self._is_streaming, uses_cache=False)

    def learn(self, shard: int, outline: Outline) -> Record:
        """Takes an outline that a worker has read. Returns its record, in this scan's own file."""
        file = self.split.shards[shard].require_records().file
        if file.log:
            file.log.note_elsewhere(file)
        record = dataclasses.replace(outline.record, file=file, features=self._schema.features)
        own = dataclasses.replace(outline, record=record)
        return self._outlines.setdefault((shard, record.number), own).record

    def keep(self) -> None:
        """Writes the cache entry, unless it has all that is known."""
        if self._entry is not None and self._known() > self._kept:
            self._entry.write(self._encoded())
            self._kept = self._known()

    def _read(self, shard: Shard, number: int, through: Handle | None) -> Outline:
        schema = self._schema
        with open_record(shard.require_records(), number, schema.features, through) as opened:
            outline = _outline(opened, schema)
        # An empty episode is dropped before it is scanned, and a missing key would be blamed.
        record, steps = outline.record, (f for f in schema.steps.values() if isinstance(f, Feature))
        is_odd = not self._is_streaming and any(record.mismatch(f, record.rows) for f in steps)
        if is_odd or not record.rows:
            record.verify()
        return outline

    def _known(self) -> int:
        return sum(1 + (outline.record.index is not None) for outline in self._outlines.values())

    def _encoded(self) -> bytes:
        """A line of JSON, and then the bytes of each record's state."""
        table, states = [], []
        for (shard, _), outline in self._outlines.items():
            states.append(state := outline.record.to_bytes())
            table.append([shard, len(state), outline.fields, outline.tasks, outline.step_success])
        return b"".join([json.dumps(table).encode(), b"\n", *states])

    def _restore(self, kept: bytes | None) -> None:
        if not kept:
            return
        at = kept.index(b"\n") + 1
        for shard, size, *told in json.loads(kept[:at]):
            file = self.split.shards[shard].require_records().file
            record = Record.from_bytes(file, self._schema.features, kept[at : at + size])
            at += size
            self._outlines[shard, record.number] = Outline(record, *told)
        self._kept = self._known()


def _outline(opened: OpenRecord, schema: RLDSSchema) -> Outline:
    counter = next(filter(opened.holds, schema.counters), None)
    if counter is None:
        raise FormatError(
            f"it has none of the step features that were declared. The record does not match "
            f"{FEATURES_FILE}: take both from the same download, or use on_error='skip'."
        )
    opened.record.rows = opened.count_rows(counter)
    fields = {key: _field(opened, field) for key, field in schema.fields.items()}
    tasks = next(filter(None, (_tasks(opened, feature) for feature in schema.instructions)), [])
    return Outline(opened.record, fields, tasks, _step_success(opened, schema.step_success))


def _field(opened: OpenRecord, field: EpisodeField) -> Any:
    """As plain Python values; `None` if it is absent or too large."""
    feature, is_list = field
    if not 0 < (size := opened.stored_bytes(feature)) <= _MAX_FIELD_BYTES:
        return [] if is_list and not size else None
    rows = opened.count_rows(feature) if is_list else 1
    if rows * feature.row_bytes > MAX_META_VALUES * feature.dtype.itemsize:
        return None
    values = opened.values(feature, rows).tolist()
    values = _readable(values) if feature.dtype == TEXT else values
    return values if is_list else values[0]


def _readable(text: Any) -> Any:
    if isinstance(text, list):
        return list(map(_readable, text))
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _tasks(opened: OpenRecord, feature: Feature) -> list[Any]:
    """Steps with an empty instruction go with the one before them, or else with the first."""
    if not opened.stored_bytes(feature):
        return []
    rows = opened.record.rows if feature.key.startswith("steps/") else 1
    if feature.dtype == TEXT:
        strings = list(map(bytes, opened.strings_or_repeated(feature, rows)))
    else:
        codes = opened.values(feature, rows)
        if codes.size and not 0 <= codes.min() <= codes.max() < 256:
            return []  # Tokens, not bytes.
        strings = [row.tobytes().partition(b"\0")[0] for row in codes.astype(np.uint8)]
    runs: list[Any] = []
    for number, string in enumerate(strings):
        if (text := string.decode(errors="replace")) and (not runs or runs[-1][1] != text):
            runs.append((number if runs else 0, text))
    return runs


def _step_success(opened: OpenRecord, feature: Feature | None) -> bool | None:
    if feature is None or not opened.holds(feature):
        return None
    try:
        labels = set(opened.values(feature, opened.record.rows).ravel().tolist())
    except FormatError:  # It is reported if the key is chosen.
        return None
    return as_bool(labels.pop()) if len(labels) == 1 else None
