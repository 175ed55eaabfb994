"""One record, which is one episode, read in two stages.

The outline steps over the frames, so that listing and choosing episodes reads little. The scan
reads every byte once, to verify the checksum and to index the strings. No step is given before it.
"""

import array
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._columns.column import TEXT
from jaxtraj._containers.tfrecord.wire import STRINGS, Wire
from jaxtraj._formats.rlds.features import MAX_META_VALUES, Feature, Schema
from jaxtraj._formats.rlds.shards import CHECKSUM_BYTES, REMEDY, Shard, crc32c, masked
from jaxtraj._formats.rlds.values import count_rows, decode_list, least_bytes, mismatch
from jaxtraj._io.files import File, Handle

_PIECE_BYTES = 8 << 20
_MAX_META_BYTES = 1 << 20
# What `Record.spans` has for each feature.
SPAN = 4


@dataclasses.dataclass(slots=True, eq=False)
class Record:
    """Offsets other than `start` count from the start of the record's data.

    Attributes:
        number: Its place in the shard.
        length: The episode's steps.
        spans: For each feature: which list it is (0 for none), the list's start and stop, and
            the start of its numbers if they are packed (else 0).
        index: Once scanned: for each feature and one more, where its strings begin in the rest,
            which is the start and stop of each string.
    """

    schema: Schema
    file: File
    number: int
    start: int
    size: int
    length: int = 0
    spans: Any = None
    index: np.ndarray | None = None

    def span(self, feature: Feature) -> Any:
        return self.spans[SPAN * feature.number : SPAN * (feature.number + 1)]

    def wire(self, handle: Handle) -> Wire:
        def fetch(start: int, count: int) -> memoryview:
            data = np.empty(count, np.uint8).data
            handle.read_into(data, self.start + start)
            return data

        return Wire(fetch, self.size)

    def fault(self, feature: Feature, rows: int) -> FormatError | None:
        """What shows, without reading it, that a list cannot hold that many rows."""
        kind, start, stop, _ = self.span(feature)
        if kind != feature.kind and start < stop:
            return mismatch(f"{feature.key!r} is not stored as {feature.dtype} would be")
        if stop - start < least_bytes(feature, rows):
            return mismatch(
                f"{feature.key!r} has {stop - start} bytes, too few for {rows} row(s) of "
                f"{feature.dtype} of shape {feature.shape}"
            )
        return None

    def strings(self, feature: Feature) -> np.ndarray:
        """The start and stop of each string of a step feature."""
        index = self.scan()
        return index[index[feature.number] : index[feature.number + 1]].reshape(-1, 2)

    def scan(self) -> np.ndarray:
        if self.index is None:
            with self.file.open() as handle, _naming(self):
                wire = self.wire(handle)
                self.verify(wire)
                self.index = self._index(wire)
        return self.index

    def verify(self, wire: Wire) -> None:
        crc = 0
        for start in range(0, self.size, _PIECE_BYTES):
            crc = crc32c(wire.bytes(start, min(self.size, start + _PIECE_BYTES)), crc)
        stored = self.file.read(self.start + self.size, CHECKSUM_BYTES)
        if masked(crc) != int.from_bytes(stored, "little"):
            raise FormatError(f"its data fails the checksum. {REMEDY}")

    def _index(self, wire: Wire) -> np.ndarray:
        index = array.array("I", [0] * (len(self.schema.features) + 1))
        for feature in self.schema.features:
            index[feature.number] = len(index)
            kind, start, stop, _ = self.span(feature)
            if kind == feature.kind == STRINGS and feature.key.startswith("steps/"):
                # One more than is right is enough to tell that there are too many.
                most = min(self.length * feature.per_row + 1, stop - start)
                spans = itertools.islice(wire.strings(start, stop), most)
                index.extend(itertools.chain.from_iterable(spans))
        index[len(self.schema.features)] = len(index)
        return np.array(index, np.uint32)


@dataclasses.dataclass(slots=True)
class Outline:
    """What a record tells without its frames.

    Attributes:
        fields: The episode's own, by their key in `meta`.
        tasks: Each instruction, with the step at which it begins.
    """

    record: Record
    fields: dict[str, Any]
    tasks: list[Any]


def read_outline(schema: Schema, shard: Shard, number: int) -> Outline:
    file = shard.require_file()
    with file.open() as handle:
        record = Record(schema, file, number, *shard.locate(handle, number))
        wire = record.wire(handle)
        # Whatever looks wrong may be damage, and then the checksum is the cause to report.
        with _naming(record):
            try:
                outline = _outline(record, wire)
            except FormatError:
                record.verify(wire)
                raise
            steps = (f for f in schema.steps.values() if isinstance(f, Feature))
            if not record.length or any(record.fault(f, record.length) for f in steps):
                record.verify(wire)
        return outline


@contextlib.contextmanager
def _naming(record: Record) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"record {record.number}: {error}") from error


def _outline(record: Record, wire: Wire) -> Outline:
    schema = record.schema
    record.spans = spans = array.array("I", bytes(4 * SPAN * len(schema.features)))
    for key, kind, start, stop in wire.features():
        if feature := schema.by_key.get(key):
            run = None if kind == STRINGS else wire.packed(start, stop)
            at = SPAN * feature.number
            spans[at : at + SPAN] = array.array("I", (kind, start, stop, run[0] if run else 0))

    counter = next((f for f in schema.counters if record.span(f)[0] == f.kind), None)
    if counter is None:
        raise mismatch("it has none of the step features that were declared")
    record.length = count_rows(counter, wire, *record.span(counter)[1:3])
    fields = {key: _field(record, wire, feature) for key, feature in schema.meta.items()}
    candidates = (_tasks(record, wire, feature) for feature in schema.instructions)
    return Outline(record, fields, next(filter(None, candidates), []))


def _field(record: Record, wire: Wire, feature: Feature) -> Any:
    """As plain Python values; `None` if it is absent or too large."""
    _, start, stop, _ = record.span(feature)
    if start == stop or stop - start > _MAX_META_BYTES:
        return [] if start == stop and feature.is_list else None
    if fault := record.fault(feature, 0):
        raise fault
    is_small_scalar = stop - start <= 64 and not (feature.shape or feature.is_list)
    decode = _remembered_value if is_small_scalar else _value
    return decode(feature, wire.bytes(start, stop).tobytes())


def _value(feature: Feature, data: bytes) -> Any:
    wire = Wire.of(data)
    rows = count_rows(feature, wire, 0, len(data)) if feature.is_list else 1
    if rows * feature.row_bytes > MAX_META_VALUES * feature.dtype.itemsize:
        return None
    values = decode_list(feature, wire, 0, len(data), rows)
    if feature.dtype == TEXT:
        values.flat[:] = [_readable(text) for text in values.flat]
    return values.tolist() if feature.is_list else values.tolist()[0]


# Flags and small numbers repeat, and decoding them would be half the cost of an outline.
_remembered_value = functools.lru_cache(maxsize=1024)(_value)


def _tasks(record: Record, wire: Wire, feature: Feature) -> list[Any]:
    """Steps with an empty instruction go with the one before them, or else with the first."""
    _, start, stop, _ = record.span(feature)
    if start == stop:
        return []
    rows = record.length if feature.key.startswith("steps/") else 1
    if fault := record.fault(feature, rows):
        raise fault
    if feature.dtype != TEXT:
        codes = decode_list(feature, wire, start, stop, rows)
        if codes.size and not 0 <= codes.min() <= codes.max() < 256:
            return []  # Tokens, not bytes.
        strings = [row.tobytes().partition(b"\0")[0] for row in codes.astype(np.uint8)]
    else:
        data = wire.bytes(start, stop).tobytes()
        step = data[: len(data) // max(1, rows)]
        texts = Wire.of(step if step * rows == data else data)  # Mostly, all steps have the same.
        spans = itertools.islice(texts.strings(0, texts.size), rows)
        strings = [texts.bytes(*span).tobytes() for span in spans]
    runs: list[Any] = []
    for number, string in enumerate(strings):
        if (text := string.decode(errors="replace")) and (not runs or runs[-1][1] != text):
            runs.append((number if runs else 0, text))
    return runs


def _readable(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")
