"""Going through whole streamed columns, in threads: to read them, or to see that they can be.

A reader that has to decode small values anyway lays them in an `AppendBuffer`, so that keeping
their column in memory copies nothing.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.progress import Advance
from jaxtraj._base.segments import equal_runs, starts_of
from jaxtraj._base.threads import for_each

_PIECE_BYTES = 16 << 20

# Pages cost nothing until they are written, but the system refuses to promise any amount.
_MAX_BLOCK_BYTES = 1 << 30


class UnreadableEpisodes(Exception):
    """Tells `load` which episodes to skip, or to raise about. Users never see it.

    Attributes:
        errors: By the episode's position.
    """

    def __init__(self, errors: dict[int, FormatError]) -> None:
        super().__init__(errors)
        self.errors = errors


class Damage:
    """Collects episodes' errors from any thread. Without `find_all`, the first is raised."""

    def __init__(self, find_all: bool) -> None:
        self._find_all = find_all
        self.errors: dict[int, FormatError] = {}

    def add(self, episode: int, error: FormatError) -> None:
        if not self._find_all:
            raise error
        self.errors[episode] = error.with_traceback(None)

    def raise_any(self) -> None:
        if self.errors:
            raise UnreadableEpisodes(self.errors)


def in_pieces(
    column: StreamedArray,
    read: Callable[[int, int], None],
    advance: Advance,
    find_all: bool,
    out: np.ndarray | None = None,
) -> None:
    """Calls `read(start, stop)` over the column. `find_all` goes on past damage, to list it.

    `out` is where `read` leaves the rows, if that is in memory.
    """
    damage = Damage(find_all)

    def read_piece(piece: tuple[int, int]) -> None:
        start, stop = piece
        try:
            read(start, stop)
        except FormatError:
            if not find_all:
                raise
            first, last = column.episodes_of([start, stop - 1]).tolist()
            for episode in range(first, last + 1):
                begin = int(column.starts[episode])
                try:
                    read(max(start, begin), min(stop, begin + int(column.counts[episode])))
                except FormatError as own:
                    damage.add(episode, own)
        advance((stop - start) * column.row_bytes)

    pieces = list(column.pieces(_PIECE_BYTES))
    if column.is_large or column.has_long_runs:
        for_each(read_piece, pieces)
    else:  # Small reads are mostly Python; threads would queue for the GIL.
        for piece in pieces:
            read_piece(piece)
    _verify(column, damage, out)
    damage.raise_any()


def _verify(column: StreamedArray, damage: Damage, values: np.ndarray | None = None) -> None:
    if column.rows:
        for episode, error in column.failed_checksums(range(column.rows), values, is_loading=True):
            damage.add(episode, error)


def into_memory(column: StreamedArray, advance: Advance, find_all: bool) -> MemoryArray:
    if (array := _already_in_memory(column)) is not None:
        advance(column.nbytes)
    else:
        array = out = np.empty(column.shape, column.dtype)
        in_pieces(
            column, lambda a, b: column.read(np.arange(a, b), out[a:b]), advance, find_all, out
        )
    array.flags.writeable = False
    return MemoryArray(array, origin=column if column.is_large else None)


def read_through(column: StreamedArray, advance: Advance) -> None:
    """Decodes every row and keeps none, to raise `UnreadableEpisodes` for those that fail."""

    def read(start: int, stop: int) -> None:
        column.take(np.arange(start, stop))

    in_pieces(column, read, advance, find_all=True)


def _already_in_memory(column: StreamedArray) -> np.ndarray | None:
    """The column's rows, if its format has laid exactly these end to end."""
    parts = [array.values for array in column.arrays if isinstance(array, MemoryArray)]
    if len(parts) < len(column.arrays) or (whole := rejoined(parts)) is None:
        return None
    numbers, firsts, _ = column.spans
    places = starts_of(np.array([len(part) for part in parts]))[numbers] + firsts
    is_same = len(whole) == column.rows and np.array_equal(places, column.starts)
    return whole if is_same and whole.dtype == column.dtype else None


def prepare_streaming(column: StreamedArray, advance: Advance, find_all: bool) -> StreamedArray:
    """Has every episode's array index what reading will need, and say if it cannot be read."""
    damage = Damage(find_all)
    for number, begin, end in equal_runs(column.spans[0]):
        array, rows = column.arrays[number], int(column.counts[begin:end].sum())
        # An array that episodes share is asked once, if all of it is used and nothing is wrong.
        if not (end - begin > 1 and rows == array.shape[0] and _prepares(array)):
            for episode in range(begin, end):
                try:
                    column.prepare_episode(episode)
                except FormatError as error:
                    damage.add(episode, error)
        advance(rows * column.row_bytes)
    if not column.is_large:
        _verify(column, damage)
    damage.raise_any()
    return column


def _prepares(array: Array) -> bool:
    try:
        array.prepare()
    except FormatError:
        return False
    return True


class AppendBuffer:
    """Room for about `rows` rows. It also spares the allocator thousands of freed megabytes."""

    def __init__(self, rows: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._rows_left = rows
        self._free = np.empty((0, *shape), dtype)

    def append(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The parts joined, directly after the last ones if there is room."""
        count, shape, dtype = sum(map(len, parts)), self._free.shape[1:], self._free.dtype
        if dtype.hasobject:  # NumPy would fill the whole block at once.
            return np.concatenate(parts)
        if count > len(self._free):
            most = _MAX_BLOCK_BYTES // max(1, math.prod(shape) * dtype.itemsize)
            self._free = np.empty((max(count, min(self._rows_left, most)), *shape), dtype)
        out, self._free = self._free[:count], self._free[count:]
        self._rows_left -= count
        return np.concatenate(parts, out=out)


def rejoined(parts: Sequence[np.ndarray]) -> np.ndarray | None:
    """`np.concatenate(parts)` without a copy, if they are all of one array, in order."""
    first, whole = parts[0], parts[0].base
    if not (isinstance(whole, np.ndarray) and whole.flags.c_contiguous and whole.size):
        return None
    address = whole.ctypes.data
    for part in parts:
        is_alike = part.dtype == whole.dtype and part.shape[1:] == first.shape[1:]
        if not (is_alike and part.flags.c_contiguous and part.ctypes.data == address):
            return None
        address += part.nbytes
    is_all = address == whole.ctypes.data + whole.nbytes
    return whole.reshape(-1, *first.shape[1:]) if is_all else None
