"""The way to one byte string of a Parquet column, without unpacking the others."""

import bisect
import itertools
from collections.abc import Sequence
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
NULL = -1


class StringIndex:
    """Where each row of one column chunk lies, in 40 to 80 bytes a row.

    At first only the pages' headers are read. A page is gone through when one of its rows is first
    wanted; from then on a row costs one read, of its own bytes and 64 KiB more on average.
    Threads share an index without a lock: two that index the same page write the same numbers.

    Args:
        source: What to read `file` through, which may be a view of it.
        footer: Arrow's `FileMetaData`.
        column: The number of the column, among those that the file stores.
    """

    def __init__(self, file: File, source: File, footer: Any, group: int, column: int) -> None:
        self._file = file
        self._pages: list[Page] = []
        self._dictionary: Page | None = None
        self._dictionary_spans: np.ndarray | None = None
        self.is_usable = True
        try:
            self._list_pages(source, footer, group, column)
        except UnknownLayout:
            self._pages, self._dictionary, self.is_usable = [], None, False
        self._edges = [0, *itertools.accumulate(page.values for page in self._pages)]
        self._spans = np.empty((self._edges[-1], _SPAN_NUMBERS), np.int64)
        self._is_indexed = [False] * len(self._pages)

    @property
    def nbytes(self) -> int:
        """Once every page is indexed."""
        strings = self._edges[-1] + (self._dictionary.values if self._dictionary else 0)
        return strings * _SPAN_NUMBERS * 8 + len(self._pages) * _PAGE_BYTES

    def spans(self, source: File, rows: Sequence[int]) -> list[list[int]] | None:
        """Each row's, as `PageReader.spans` gives them. `None` if Arrow has to read this chunk."""
        if not self.is_usable:
            return None
        spans = []
        for row in rows:
            number = bisect.bisect_right(self._edges, row) - 1
            if not self._is_indexed[number]:
                try:
                    with source.open() as handle:
                        found = self._page_spans(handle, self._pages[number])
                except UnknownLayout:
                    self.is_usable = False
                    return None
                self._spans[self._edges[number] : self._edges[number + 1]] = found
                self._is_indexed[number] = True
            spans.append(self._spans[row].tolist())
        return spans

    def _list_pages(self, source: File, footer: Any, group: int, column: int) -> None:
        rows, schema = footer.row_group(group).num_rows, footer.schema.column(column)
        expect(schema.physical_type == "BYTE_ARRAY" and schema.max_repetition_level == 0)
        self._defined: int = schema.max_definition_level
        chunks = column_chunks(self._file, footer)
        expect(chunks.shape == (footer.num_row_groups, footer.num_columns))
        begin, end, codec, values, levels = chunks[group, column].item()
        expect(0 < begin < end <= self._file.size and values == rows <= MAX_STRINGS)
        expect(codec in (thrift.SNAPPY, thrift.UNCOMPRESSED) and levels in (0, self._defined + 1))
        with source.open() as handle:
            found = thrift.read_pages(handle, begin, end, codec == thrift.SNAPPY)
            self._pages = list(itertools.islice(found, rows + 1))
        if self._pages[0].kind == thrift.DICTIONARY_PAGE:
            self._dictionary = dictionary = self._pages.pop(0)
            expect(dictionary.encoding in (thrift.PLAIN, thrift.PLAIN_DICTIONARY))
            expect(dictionary.values <= MAX_STRINGS)
        expect(all(page.kind != thrift.DICTIONARY_PAGE for page in self._pages))
        expect(sum(page.values for page in self._pages) == rows)

    def _page_spans(self, handle: Handle, page: Page) -> np.ndarray:
        reader = PageReader(handle, page)
        is_present = self._present(reader, page)
        count = int(is_present.sum())
        spans = np.full((page.values, _SPAN_NUMBERS), NULL)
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
