"""One step feature of one record, read by the row."""

from typing import Any

import numpy as np

from jaxtraj._columns.image_codec import require_decoders
from jaxtraj._columns.stored import Extents, StoredArray
from jaxtraj._containers.tfrecord.wire import FLOATS, STRINGS
from jaxtraj._formats.rlds.features import Feature
from jaxtraj._formats.rlds.records import Record
from jaxtraj._formats.rlds.values import decode_list, decode_numbers, decode_strings, require_count

_PIECE_BYTES = 1 << 20


def step_array(record: Record, feature: Feature, files: Any) -> StoredArray:
    return (_Strings if feature.kind == STRINGS else _Numbers)(record, feature, files)


class _StepArray(StoredArray):
    __slots__ = ("_feature", "_record")

    def __init__(self, record: Record, feature: Feature, files: Any) -> None:
        super().__init__((record.length, *feature.shape), feature.dtype, files)
        self._record = record
        self._feature = feature

    def _fetch(self, spans: list[Any]) -> list[bytearray]:
        pieces = [bytearray(stop - start) for start, stop in spans]
        with self._record.file.open() as handle:
            for piece, (start, _) in zip(pieces, spans):
                handle.read_into(memoryview(piece), self._record.start + start)
        return pieces


class _Strings(_StepArray):
    """Frames, text, and tensors that are stored as their bytes."""

    __slots__ = ()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        spans = self._spans()
        if self._feature.outer:
            spans = spans.reshape(self.shape[0], -1, 2)
        decode_strings(self._feature, self._fetch(spans[rows].reshape(-1, 2).tolist()), out)

    def prepare(self) -> None:
        self._spans()

    def _spans(self) -> np.ndarray:
        if self._feature.encoding == "image":
            require_decoders("rlds")
        spans = self._record.strings(self._feature)
        require_count(self._feature, len(spans), self.shape[0])
        return spans


class _Numbers(_StepArray):
    """A list of float32 or of varints, all steps end to end."""

    __slots__ = ("_varint_edges",)

    def __init__(self, record: Record, feature: Feature, files: Any) -> None:
        super().__init__(record, feature, files)
        self._varint_edges: np.ndarray | None = None

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self._record.scan()
        _, start, stop, packed = self._record.span(self._feature)
        if not (packed and out.size):
            with self._record.file.open() as handle:
                wire = self._record.wire(handle)
                out[...] = decode_list(self._feature, wire, start, stop, self.shape[0])[rows]
        elif len(rows) == self.shape[0]:
            decode_numbers(self._feature, self._fetch([(packed, stop)])[0], out)
        else:
            edges = self._edges()
            spans = list(zip(edges[rows].tolist(), edges[rows + 1].tolist()))
            for piece, number in zip(self._fetch(spans), range(len(rows))):
                decode_numbers(self._feature, piece, out[number : number + 1])

    def extents(self) -> Extents | None:
        record = self._record
        _, _, stop, packed = record.span(self._feature)
        is_plain = self.dtype == "<f4" and stop - packed == self.shape[0] * self._feature.row_bytes
        if not (is_plain and packed) or record.index is None:
            return None
        return Extents(record.file, [0], [record.start + packed])

    def prepare(self) -> None:
        self._record.scan()
        if self._record.span(self._feature)[3] and self._feature.per_row:
            self._edges()

    def _edges(self) -> np.ndarray:
        """Where each row begins, and the last one ends."""
        feature, rows = self._feature, self.shape[0]
        _, _, stop, packed = self._record.span(feature)
        if feature.kind == FLOATS:
            require_count(feature, (stop - packed) // 4, rows)
            return packed + 4 * feature.per_row * np.arange(rows + 1)
        if self._varint_edges is None:
            self._varint_edges = self._find_varint_edges(packed, stop)
        return self._varint_edges

    def _find_varint_edges(self, start: int, stop: int) -> np.ndarray:
        per_row, count, edges = self._feature.per_row, 0, [np.array([start])]
        for begin in range(start, stop, _PIECE_BYTES):
            [piece] = self._fetch([(begin, min(stop, begin + _PIECE_BYTES))])
            ends = np.flatnonzero(np.frombuffer(piece, np.uint8) < 128)
            edges.append(begin + 1 + ends[(-count - 1) % per_row :: per_row])
            count += len(ends)
        require_count(self._feature, count, self.shape[0])
        return np.concatenate(edges)
