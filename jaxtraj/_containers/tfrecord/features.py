"""The lists of values in a record, as rows of a declared shape and dtype.

A `tf.train.Example` holds flat lists of floats, integers or strings, by key. It says nothing of
shapes or finer types, so the caller declares them, and every list is checked against that.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np

from jaxtraj._arrays.array import LARGE_ROW_BYTES
from jaxtraj._arrays.dtypes import misfit
from jaxtraj._base.errors import FormatError
from jaxtraj._base.storable import storable
from jaxtraj._containers.tfrecord.wire import (
    FLOATS,
    INTEGERS,
    STRINGS,
    Wire,
    floats,
    integer_ends,
    integers,
)
from jaxtraj._io.zip import MAX_DEFLATE_RATIO

_KINDS = {"floats": FLOATS, "integers": INTEGERS}
# The most that one stored byte can stand for. A PNG adds a palette to deflate.
_MAX_EXPANSION = {"zlib": MAX_DEFLATE_RATIO, "image": MAX_DEFLATE_RATIO * 32, "bytes": 1, "text": 4}


@storable("tfrecord_feature", slots=False)
class Feature:
    """The declaration of one list that each record has.

    Attributes:
        number: Its place in `Features`.
        encoding: `"floats"` or `"integers"`; or, for a list of strings, `"text"`, `"bytes"`,
            `"zlib"` or `"image"`. Images are handed over as they are stored.
        outer: The axes of a row over which there is one number or string each.
        inner: The axes inside a string. Those of an image may be -1, for unknown.
        declared_in: The name of the file that declares it, for messages.
        per_row: The numbers or strings in a row.
        is_large: Whether batches read its rows one by one, rather than `load` all at once.
    """

    number: int
    key: str
    encoding: str
    dtype: np.dtype
    outer: tuple[int, ...]
    inner: tuple[int, ...]
    declared_in: str

    def __post_init__(self) -> None:
        encoding, dtype, outer, inner = self.encoding, self.dtype, self.outer, self.inner
        self.kind = _KINDS.get(encoding, STRINGS)
        self.shape = (*outer, *inner)
        self.per_row = math.prod(outer)
        self.row_bytes = math.prod(map(abs, self.shape)) * dtype.itemsize
        self.is_large = encoding != "text" and (self.row_bytes >= LARGE_ROW_BYTES or -1 in inner)

    def least_bytes(self, rows: int) -> int:
        """What a list must have, to hold that many rows."""
        if self.kind == STRINGS:
            return rows * self.row_bytes // _MAX_EXPANSION[self.encoding]
        return rows * self.per_row * (4 if self.kind == FLOATS else 1)

    def count_rows(self, wire: Wire, start: int, stop: int) -> int:
        if self.kind == STRINGS:
            count = sum(1 for _ in wire.strings(start, stop))
        elif self.kind == FLOATS:
            begin, end = wire.packed(start, stop) or (0, len(wire.numbers(FLOATS, start, stop)))
            count = (end - begin) // 4
        else:
            count = len(integer_ends(wire.numbers(self.kind, start, stop)))
        if count % self.per_row:
            raise self.mismatch(f"has {count} values, not whole rows of {self.shape}")
        return count // self.per_row

    def strings(self, data: Any, rows: int) -> list[memoryview]:
        """Each string in the bytes of a whole list."""
        wire = Wire.of(data)
        # One more than is right is enough to tell that there are too many.
        spans = itertools.islice(wire.strings(0, wire.size), rows * self.per_row + 1)
        strings = [wire.bytes(*span) for span in spans]
        self.require_count(len(strings), rows)
        return strings

    def decode(self, data: Any, out: np.ndarray) -> None:
        """Fills `out` from the bytes of a whole list."""
        if self.kind == STRINGS:
            self.decode_strings(self.strings(data, len(out)), out)
        else:
            self.decode_numbers(Wire.of(data).numbers(self.kind, 0, len(data)), out)

    def decode_numbers(self, data: Any, out: np.ndarray) -> None:
        values = floats(data) if self.kind == FLOATS else integers(data)
        self.require_count(len(values), len(out))
        if out.dtype == np.uint64:
            values = values.view(np.uint64)
        elif (value := misfit(values, out.dtype)) is not None:
            raise self.mismatch(f"holds {value}, which is no {out.dtype}")
        with np.errstate(invalid="ignore", over="ignore"):
            np.copyto(out, values.reshape(out.shape), casting="unsafe")

    def decode_strings(self, strings: Sequence[Any], out: np.ndarray) -> None:
        if self.encoding == "text":
            # Some datasets keep binary data in strings, and this way none of it is lost.
            out.reshape(-1)[:] = [str(data, "utf-8", "surrogateescape") for data in strings]
        elif out.size:
            for data, target in zip(strings, out.reshape(len(strings), -1).view(np.uint8)):
                raw = self._inflate(data, len(target)) if self.encoding == "zlib" else data
                if len(raw) != len(target):
                    raise self.mismatch(f"has a value of {len(raw)} bytes, not {len(target)}")
                target[:] = np.frombuffer(raw, np.uint8)

    def require_count(self, count: int, rows: int) -> None:
        if count != (expected := rows * self.per_row):
            raise self.mismatch(
                f"has {'more' if count > expected else count} values, where {rows} row(s) of "
                f"shape {self.shape} take {expected}"
            )

    def mismatch(self, what: str) -> FormatError:
        return FormatError(
            f"{self.key!r} {what}. The record does not match {self.declared_in}: take both from "
            "the same download, or leave the key out with `exclude`, or the record with "
            "on_error='skip'."
        )

    def _inflate(self, data: Any, size: int) -> Any:
        try:
            return deflate.zlib_decompress(data, size)
        except (deflate.DeflateError, ValueError) as error:
            raise self.mismatch(f"has a value that does not decompress to {size} bytes") from error


@storable("tfrecord_features", slots=False)
class Features:
    """Every declared list, in the order of their numbers. All records of a dataset share one.

    Attributes:
        indexed: The lists of large strings, whose offsets a record's index holds.
    """

    members: Sequence[Feature]

    def __post_init__(self) -> None:
        self.members = members = tuple(self.members)
        self.by_key = {feature.key.encode(errors="replace"): feature for feature in members}
        self.indexed = [f for f in members if f.kind == STRINGS and f.is_large]
