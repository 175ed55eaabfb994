"""The protocol-buffer encoding of `tf.train.Example`, read by offset.

Every length is checked against its parent, so the work is bounded by the size of the input.
A general parser would have to read and copy all the frames, and could not tell their offsets.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.varint import MAX_VARINT_BYTES, read_varint
from jaxtraj._io.buffered import BufferedReader

# The lists that a feature can be, by their field numbers.
STRINGS, FLOATS, INTEGERS = 1, 2, 3

_VARINT, _DELIMITED, _FIXED32 = 0, 2, 5
_FIXED_BYTES = {1: 8, _FIXED32: 4}
_FIRST, _SECOND = 1 << 3 | _DELIMITED, 2 << 3 | _DELIMITED
_EMPTY = memoryview(b"")
# The most that a field's tag and length take.
FIELD_HEAD_BYTES = 2 * MAX_VARINT_BYTES


class Wire(BufferedReader):
    """A message of `size` bytes, of which only the parts that are used are read."""

    @classmethod
    def of(cls, data: Any) -> "Wire":
        """A message that is in memory."""
        view = memoryview(data)
        wire = cls(lambda start, count: view[start : start + count], len(view), len(view))
        wire.block = view
        return wire

    def bytes(self, start: int, stop: int) -> memoryview:
        return self.read(start, stop - start) if start < stop else _EMPTY

    def features(self) -> Iterator[tuple[Any, int, int, int]]:
        """For each feature of the Example: its key, which list it is, and where that lies."""
        for outer, start, stop in self._fields(0, self.size):
            if outer == _FIRST:
                for tag, begin, end in self._fields(start, stop):
                    if tag == _FIRST:
                        yield self._entry(begin, end)

    def strings(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where each string of a list lies."""
        return ((begin, end) for tag, begin, end in self._fields(start, stop) if tag == _FIRST)

    def packed(self, start: int, stop: int) -> tuple[int, int] | None:
        """Where the numbers of a list lie, if in one run, as TensorFlow writes them."""
        if start == stop:
            return start, stop
        tag, begin, end = self._field(start, stop)
        return (begin, end) if (tag, end) == (_FIRST, stop) else None

    def numbers(self, kind: int, start: int, stop: int) -> Any:
        """The numbers of a list as one run of bytes, however they were split."""
        if run := self.packed(start, stop):
            return self.bytes(*run)
        single = 1 << 3 | (_FIXED32 if kind == FLOATS else _VARINT)
        joined = bytearray()
        for tag, begin, end in self._fields(start, stop):
            if tag in (_FIRST, single):
                joined += self.bytes(begin, end)
        return joined

    def _entry(self, at: int, stop: int) -> tuple[Any, int, int, int]:
        key, values = b"", (0, 0, 0)
        while at < stop:
            tag, begin, at = self._field(at, stop)
            if tag == _FIRST:
                key = self.bytes(begin, at).tobytes()
            while tag == _SECOND and begin < at:
                kind, start, begin = self._field(begin, at)
                if kind & 7 == _DELIMITED and kind >> 3 <= INTEGERS:
                    values = kind >> 3, start, begin
        return key, *values

    def _fields(self, at: int, stop: int) -> Iterator[tuple[int, int, int]]:
        while at < stop:
            field = self._field(at, stop)
            yield field
            at = field[2]

    def _field(self, at: int, stop: int) -> tuple[int, int, int]:
        """The tag of the field at `at`, and where its value begins and ends."""
        window, base = self.block, self.start
        end = base + len(window)
        if at < base or (at + FIELD_HEAD_BYTES > end and end < self.size):
            self.move_to(at, min(FIELD_HEAD_BYTES, self.size - at))
            window, base = self.block, self.start
        try:
            tag, begin = window[at - base], at - base + 1
            if tag > 127:
                tag, begin = read_varint(window, begin - 1)
            if tag & 7 == _DELIMITED:
                size, begin = window[begin], begin + 1
                if size > 127:
                    size, begin = read_varint(window, begin - 1)
            elif tag & 7 == _VARINT:
                size = read_varint(window, begin)[1] - begin
            else:
                size = _FIXED_BYTES[tag & 7]
        except (IndexError, KeyError) as error:
            raise malformed(f"the field at byte {at} is cut off or of no known type") from error
        except OverflowError as error:
            raise malformed(str(error)) from error
        if tag < 8 or base + begin + size > stop:
            raise malformed(f"the field at byte {at} has no number or overruns its message")
        return tag, base + begin, base + begin + size


def string_in(data: memoryview) -> memoryview:
    """The string in the part of a list between the end of the string before it and its own."""
    if data[0] != _FIRST:  # Fields of unknown numbers may come first.
        return data[next(Wire.of(data).strings(0, len(data)))[0] :]
    at = 1
    while data[at] > 127:
        at += 1
    return data[at + 1 :]


def floats(data: Any) -> np.ndarray:
    if len(data) % 4:
        raise malformed("a list of floats is cut off")
    return np.frombuffer(data, "<f4")


def integer_ends(data: Any) -> np.ndarray:
    """The offset of the last byte of each varint in a run."""
    raw = np.frombuffer(data, np.uint8)
    if len(raw) and raw[-1] > 127:
        raise malformed("a list of integers is cut off")
    return np.flatnonzero(raw < 128)


def integers(data: Any) -> np.ndarray:
    raw, ends = np.frombuffer(data, np.uint8), integer_ends(data)
    values = raw[ends].astype(np.int64)
    if len(ends) == len(raw):
        return values
    # From the last byte, which is the highest, backwards. Before the first lies the very last.
    longer = np.arange(len(ends))
    for _ in range(MAX_VARINT_BYTES):
        lower = raw[ends - 1]
        goes_on = np.flatnonzero(lower > 127)
        if not len(goes_on):
            return values
        longer, ends = longer[goes_on], ends[goes_on] - 1
        values[longer] = values[longer] << 7 | lower[goes_on] & 127
    raise malformed("an integer has over 10 bytes")


def malformed(cause: str) -> FormatError:
    return FormatError(f"not a valid tf.train.Example: {cause}. Build or download it again.")
