"""The way to one byte string of a Parquet column, without unpacking the others."""

import bisect
import itertools
from typing import Any

import numpy as np

from jaxtraj._containers.arrow import pages, thrift
from jaxtraj._containers.arrow.chunks import column_chunks
from jaxtraj._containers.arrow.pages import PageReader
from jaxtraj._containers.arrow.thrift import Page, UnknownLayout, expect
from jaxtraj._io.files import File, Handle

# Of a column chunk or its dictionary. An index then takes 80 MiB at most.
MAX_STRINGS = 1 << 20
_SPAN_NUMBERS = 5
_PAGE_BYTES = 400
_NULL = -1


class StringIndex:
    """Where each row of one column chunk lies, in 40 to 80 bytes a row.

    At first only the pages' headers are read. A page is gone through when one of its rows is first
    wanted; from then on a row costs one read, of its own bytes and 64 KiB more on average.
    Threads share an index without a lock: two that index the same page write the same numbers.

    Args:
        footer: Arrow's `FileMetaData`.
        column: The number of the column, among those that the file stores.
    """

    def __init__(self, file: File, footer: Any, group: int, column: int) -> None:
        self._file = file
        self._pages: list[Page] = []
        self._dictionary: Page | None = None
        self._dictionary_spans: np.ndarray | None = None
        self._is_usable = True
        try:
            self._list_pages(footer, group, column)
        except UnknownLayout:
            self._pages, self._dictionary, self._is_usable = [], None, False
        self._edges = [0, *itertools.accumulate(page.values for page in self._pages)]
        self._spans = np.empty((self._edges[-1], _SPAN_NUMBERS), np.int64)
        self._is_indexed = [False] * len(self._pages)

    @property
    def nbytes(self) -> int:
        """Once every page is indexed."""
        strings = self._edges[-1] + (self._dictionary.values if self._dictionary else 0)
        return strings * _SPAN_NUMBERS * 8 + len(self._pages) * _PAGE_BYTES

    def fetch(self, rows: np.ndarray) -> list[memoryview | None] | None:
        """The rows' bytes, with `None` for a null. `None` if Arrow has to read this chunk."""
        if self._is_usable:
            try:
                with self._file.open() as handle:
                    return self._fetch(handle, rows.tolist())
            except UnknownLayout:
                self._is_usable = False
        return None

    def _list_pages(self, footer: Any, group: int, column: int) -> None:
        rows, schema = footer.row_group(group).num_rows, footer.schema.column(column)
        expect(schema.physical_type == "BYTE_ARRAY" and schema.max_repetition_level == 0)
        self._defined: int = schema.max_definition_level
        chunks = column_chunks(self._file, footer)
        expect(chunks.shape == (footer.num_row_groups, footer.num_columns))
        begin, end, codec, values, levels = chunks[group, column].item()
        expect(0 < begin < end <= self._file.size and values == rows <= MAX_STRINGS)
        expect(codec in (thrift.SNAPPY, thrift.UNCOMPRESSED) and levels in (0, self._defined + 1))
        with self._file.open() as handle:
            found = thrift.read_pages(handle, begin, end, codec == thrift.SNAPPY)
            self._pages = list(itertools.islice(found, rows + 1))
        if self._pages[0].kind == thrift.DICTIONARY_PAGE:
            self._dictionary = dictionary = self._pages.pop(0)
            expect(dictionary.encoding in (thrift.PLAIN, thrift.PLAIN_DICTIONARY))
            expect(dictionary.values <= MAX_STRINGS)
        expect(all(page.kind != thrift.DICTIONARY_PAGE for page in self._pages))
        expect(sum(page.values for page in self._pages) == rows)

    def _fetch(self, handle: Handle, rows: list[int]) -> list[memoryview | None]:
        strings: list[memoryview | None] = []
        blocks: dict[tuple[int, int], memoryview] = {}  # Small or repeated strings share theirs.
        for row in rows:
            number = bisect.bisect_right(self._edges, row) - 1
            if not self._is_indexed[number]:
                spans = self._page_spans(handle, self._pages[number])
                self._spans[self._edges[number] : self._edges[number + 1]] = spans
                self._is_indexed[number] = True
            begin, end, size, start, stop = self._spans[row].tolist()
            if begin == _NULL:
                strings.append(None)
                continue
            if (begin, end) not in blocks:
                blocks[begin, end] = pages.read_blocks(handle, begin, end, size)
            strings.append(blocks[begin, end][start:stop])
        return strings

    def _page_spans(self, handle: Handle, page: Page) -> np.ndarray:
        reader = PageReader(handle, page)
        is_present = self._present(reader, page)
        count = int(is_present.sum())
        spans = np.full((page.values, _SPAN_NUMBERS), _NULL)
        if page.encoding == thrift.PLAIN:
            spans[is_present] = reader.spans(count)
        elif count:
            expect(page.encoding in (thrift.PLAIN_DICTIONARY, thrift.RLE_DICTIONARY))
            expect(reader.size <= 16 * MAX_STRINGS)
            bits, runs = reader.read(1)[0], reader.read(reader.size - reader.position)
            numbers = pages.run_length_values(runs, bits, count)
            dictionary = self._read_dictionary(handle)
            expect(numbers.max() < len(dictionary))
            spans[is_present] = dictionary[numbers]
        return spans

    def _present(self, reader: PageReader, page: Page) -> np.ndarray:
        """Which rows are not null: those whose definition level is the highest."""
        if not self._defined:
            return np.ones(page.values, bool)
        runs = reader.levels
        if page.kind == thrift.DATA_PAGE:
            size = int.from_bytes(reader.read(4), "little")
            expect(size <= 16 * MAX_STRINGS)
            runs = reader.read(size)
        levels = pages.run_length_values(runs, self._defined.bit_length(), page.values)
        expect(levels.max(initial=0) <= self._defined)
        return levels == self._defined

    def _read_dictionary(self, handle: Handle) -> np.ndarray:
        if self._dictionary is None:
            raise UnknownLayout
        if self._dictionary_spans is None:
            reader = PageReader(handle, self._dictionary)
            self._dictionary_spans = reader.spans(self._dictionary.values)
        return self._dictionary_spans
