"""Reading whole streamed columns, in threads, into RAM or a cache file."""

from collections.abc import Callable

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.progress import Advance
from jaxtraj._base.threads import for_each, thread_budget
from jaxtraj._columns.column import MemoryColumn
from jaxtraj._columns.streamed import StreamedColumn

_PIECE_BYTES = 16 << 20


class UnreadableEpisodes(FormatError):
    """Some of a column's arrays cannot be read. The message is the first one's."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons[min(reasons)])
        self.reasons = reasons

    def __reduce__(self) -> tuple[type, tuple[dict[int, str]]]:
        return UnreadableEpisodes, (self.reasons,)


def in_pieces(
    column: StreamedColumn, read: Callable[[int, int], None], advance: Advance, find_all: bool
) -> None:
    """Calls `read(start, stop)` over the column. `find_all` goes on past errors, to list them."""
    reasons: dict[int, str] = {}

    def read_piece(piece: tuple[int, int]) -> None:
        start, stop = piece
        try:
            read(start, stop)
        except FormatError:
            if not find_all:
                raise
            first, last = column.array_numbers([start, stop - 1]).tolist()
            for number in range(first, last + 1):
                begin = int(column.starts[number])
                try:
                    read(max(start, begin), min(stop, begin + int(column.counts[number])))
                except FormatError as error:
                    reasons[number] = str(error)
        advance((stop - start) * column.row_bytes)

    pieces = list(column.pieces(_PIECE_BYTES))
    if column.is_large:
        for_each(read_piece, pieces)
    else:
        with thread_budget(1):  # Small reads are mostly Python; threads would queue for the GIL.
            for_each(read_piece, pieces)
    if reasons:
        raise UnreadableEpisodes(reasons)


def into_memory(column: StreamedColumn, advance: Advance, find_all: bool) -> MemoryColumn:
    array = np.empty((column.rows, *column.shape), column.dtype)
    in_pieces(
        column,
        lambda start, stop: column.read(np.arange(start, stop), array[start:stop]),
        advance,
        find_all,
    )
    array.flags.writeable = False
    return MemoryColumn(array, origin=column if column.is_large else None)


def prepare_streaming(column: StreamedColumn, advance: Advance, find_all: bool) -> StreamedColumn:
    reasons: dict[int, str] = {}
    for number in range(len(column.arrays)):
        try:
            column.prepare(number)
        except FormatError as error:
            if not find_all:
                raise
            reasons[number] = str(error)
        advance(int(column.counts[number]) * column.row_bytes)
    if reasons:
        raise UnreadableEpisodes(reasons)
    return column
