"""An open Parquet or Arrow IPC file: its schema, and whole columns or blocks of rows from it.

A dataset may have a file for each of 100,000 episodes, so opening one has to be cheap. A small
file is fetched by one read and parsed from memory, columns are chosen by number, and what follows
from a schema is worked out once for all files that share it. Reading and parsing release the GIL.
"""

import abc
import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jaxtraj._arrays.chunk_cache import ByteRange, cache_of
from jaxtraj._base.errors import FormatError, JaxtrajError
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._containers.arrow.thrift import chunk_ranges
from jaxtraj._containers.arrow.values import Field, Names, arrow, leaf_fields, member
from jaxtraj._io.files import File, FileObject
from jaxtraj._io.metadata import wrong_content

# A column by its name, or a member of a struct by its path. Dots in a name mean nothing.
ColumnName = str | Names
_Column = TypeVar("_Column", bound=ColumnName)

# A file up to this size is fetched by one read, whatever is wanted of it.
SMALL_FILE_BYTES = 1 << 20
_BUFFER_BYTES = 1 << 20
_MAX_ROWS_PER_BYTE = 1000


class Schema:
    """What the files of one schema share. They give the same object, so it can be a key.

    Attributes:
        names: Of the columns, in order.
        fields: The leaves, in order, by their path.
        numbers: For each column or member of a struct, what the file's reader must be asked for.
    """

    def __init__(self, schema: Any, stored_paths: Iterable[Sequence[str]]) -> None:
        self.names: tuple[str, ...] = tuple(schema.names)
        self.fields: dict[Names, Field] = {field.names: field for field in leaf_fields(schema)}
        self.numbers: dict[ColumnName, list[int]] = {}
        for number, path in enumerate(stored_paths):
            self.numbers.setdefault(path[0], []).append(number)
            for depth in range(len(path)):
                self.numbers.setdefault(tuple(path[: depth + 1]), []).append(number)
        for names in self.fields:  # An IPC file gives a struct only as a whole.
            for depth in range(len(names)):
                self.numbers.setdefault(names[: depth + 1], self.numbers.get(names[0], []))
        self.choose = functools.lru_cache(maxsize=8)(self._choose)

    def _choose(self, columns: tuple[Any, ...]) -> tuple[list[Any], list[int]]:
        """Those of the columns that there are, and the numbers of all that they need."""
        found = [column for column in columns if self.numbers.get(column)]
        return found, sorted({number for column in found for number in self.numbers[column]})


class ArrowTable(abc.ABC):
    """Get one from `open_table`. Its methods raise `FormatError` for a damaged file.

    Attributes:
        groups: The number of row groups, or of record batches.
    """

    file: File
    schema: Schema
    groups: int

    @property
    @abc.abstractmethod
    def rows(self) -> int: ...

    def read(self, columns: Iterable[_Column]) -> dict[_Column, Any]:
        """Those of the columns that the file has, as Arrow arrays for `to_numpy`.

        One call for many is much cheaper than many calls. If it fails, the file stays open, and
        the sound columns can still be read one by one.
        """
        found = self.schema.choose(tuple(columns))[0]
        table = self.read_unchecked(found)
        try:
            return {} if table is None else take_columns(table, found)
        except _arrow_errors() as error:
            raise _as_format_error(self.file, error) from error

    def read_unchecked(self, columns: Iterable[ColumnName]) -> Any:
        """An Arrow table for `take_columns`; `None` if the file has none of the columns."""
        if not (numbers := self.schema.choose(tuple(columns))[1]):
            return None
        try:
            table = self._read(numbers)
        except _arrow_errors() as error:
            raise _as_format_error(self.file, error) from error
        if table.num_rows != self.rows:
            raise too_short(self.file)
        return table

    def blocks(self, column: ColumnName, group: int, size: int) -> Generator[Any, None, None]:
        """A column's rows in one of `group_rows`, as Arrow arrays of `size` rows or fewer."""
        try:
            if numbers := self.schema.numbers.get(column):
                for block in self._blocks(numbers, group, size):
                    yield take_columns(block, [column])[column]
        except _arrow_errors() as error:
            raise _as_format_error(self.file, error) from error

    def first_row(self, column: ColumnName) -> Any:
        """An Arrow array of one value, for a column that is too large to read whole."""
        for group, rows in enumerate(self.group_rows()):
            for block in self.blocks(column, group, 1) if rows else ():
                return block
        raise too_short(self.file)

    @abc.abstractmethod
    def group_rows(self) -> list[int]:
        """The rows of each group that `blocks` knows."""

    @abc.abstractmethod
    def _read(self, numbers: list[int]) -> Any: ...

    @abc.abstractmethod
    def _blocks(self, numbers: list[int], group: int, size: int) -> Iterator[Any]: ...


class ParquetTable(ArrowTable):
    def __init__(self, file: File, source: Any, footer: Any, stream: FileObject | None) -> None:
        """`stream` is the one behind `source`, unless that is in memory."""
        self.file, self._stream = file, stream
        # `ParquetFile` would go through the schema in Python, and take dots in a name for nesting.
        self._reader = reader = arrow(module="pyarrow.parquet").ParquetReader()
        reader.open(
            source,
            metadata=footer,
            pre_buffer=False,
            buffer_size=0 if file.size <= SMALL_FILE_BYTES else _BUFFER_BYTES,
            page_checksum_verification=True,
        )
        self.footer = reader.metadata
        self._rows, self.groups = self.footer.num_rows, self.footer.num_row_groups
        if not 0 <= self._rows <= file.size * _MAX_ROWS_PER_BYTE:
            raise FormatError(
                f"it declares {self._rows} rows, more than its {file.size} bytes can hold. The "
                "file is damaged; download it again.",
                file=file.path,
            )
        self.schema = _shared_schema(self, reader.schema_arrow, lambda: reader.column_paths)

    @property
    def rows(self) -> int:
        return self._rows

    def group_rows(self) -> list[int]:
        counts = [self.footer.row_group(n).num_rows for n in range(self.groups)]
        if min(counts, default=-1) < 0 or sum(counts) != self._rows:
            raise too_short(self.file)
        return counts

    def _read(self, numbers: list[int]) -> Any:
        """Arrow reads one chunk after another, and a file may have thousands."""
        file, stream = self.file, self._stream
        if stream is None or not file.is_remote:
            return self._reader.read_all(numbers, use_threads=False)
        spans = chunk_ranges(file, self.footer, slice(None), numbers)
        cache = cache_of([ByteRange(file, start, stop) for start, stop in spans])
        handle = stream.handle
        stream.handle = cache.view_handle(file, handle)
        try:
            return self._reader.read_all(numbers, use_threads=False)
        finally:
            stream.handle = handle

    def _blocks(self, numbers: list[int], group: int, size: int) -> Iterator[Any]:
        return self._reader.iter_batches(size, [group], numbers, use_threads=False)


class IpcTable(ArrowTable):
    """Only a record batch itself tells its rows, so `blocks` takes the file as one group."""

    def __init__(self, file: File, source: Any) -> None:
        self.file, self._source = file, source
        self._reader = reader = arrow().ipc.open_file(source, options=_ipc_options())
        self.groups = reader.num_record_batches
        schema = reader.schema
        self.schema = _shared_schema(self, schema, lambda: ([name] for name in schema.names))
        self._rows: int | None = None

    @property
    def rows(self) -> int:
        if self._rows is None:
            self.read_unchecked(self.schema.names[-1:])
        return self._rows or 0

    def group_rows(self) -> list[int]:
        return [self.rows]

    def _read(self, numbers: list[int]) -> Any:
        reader = self._reader
        if self.file.size > SMALL_FILE_BYTES:  # Else it is in memory, and all columns are views.
            reader = arrow().ipc.open_file(self._source, options=_ipc_options(*numbers))
        table = reader.read_all()
        self._rows = table.num_rows
        return table

    def _blocks(self, numbers: list[int], group: int, size: int) -> Iterator[Any]:
        table = self._read(numbers)
        table.validate()
        return (table.slice(first, size) for first in range(0, table.num_rows, size))


@contextlib.contextmanager
def open_table(file: File, extra: str = "all", footer: Any = None) -> Iterator[ArrowTable]:
    """Opens an Arrow IPC file if its name ends in `.arrow`, else a Parquet file.

    Args:
        extra: The one to recommend if pyarrow is not installed.
        footer: `ParquetTable.footer` from an earlier opening, which is then not parsed again.
    """
    pa = arrow(extra)
    if file.size <= SMALL_FILE_BYTES:
        yield _open(file, pa.BufferReader(file.read(0, file.size)), footer, None)
    else:
        with file.stream() as stream:
            yield _open(file, pa.PythonFile(stream, "r"), footer, stream)


def too_short(file: File) -> FormatError:
    return FormatError(
        "it lacks rows that it declares. The file is damaged; download it again.", file=file.path
    )


def is_ipc(file: File) -> bool:
    return file.path.endswith(".arrow")


@functools.lru_cache(maxsize=8)
def _ipc_options(*columns: int) -> Any:
    """For reading these columns, or all."""
    return arrow().ipc.IpcReadOptions(use_threads=False, included_fields=list(columns))


def _open(file: File, source: Any, footer: Any, stream: FileObject | None) -> ArrowTable:
    try:
        if is_ipc(file):
            return IpcTable(file, source)
        return ParquetTable(file, source, footer, stream)
    except _arrow_errors() as error:
        raise _as_format_error(file, error) from error


def _shared_schema(table: ArrowTable, schema: Any, stored_paths: Any) -> Schema:
    # The table's own metadata may differ in each file, as pandas' does.
    data = schema.remove_metadata().serialize().to_pybytes()
    return LRU_CACHE.get(
        (type(table), data), lambda: (Schema(schema, stored_paths()), 8 * len(data))
    )


def take_columns(table: Any, columns: Sequence[_Column]) -> dict[_Column, Any]:
    """Columns of a table or a record batch. Arrow trusts a file's offsets unless asked not to."""
    rows = table.num_rows
    try:
        table.validate(full=True)
        is_sound = True
    except ValueError:  # Perhaps in a column that only came along.
        is_sound = False
    tops: dict[str, Any] = {}
    arrays = {}
    for column in columns:
        name, *path = (column,) if isinstance(column, str) else column
        if name not in tops:
            tops[name] = _joined(table.column(name), is_sound)
        arrays[column] = values = member(tops[name], path)
        if not is_sound:
            values.validate(full=True)
            if len(values) != rows:
                raise ValueError(f"a column holds {len(values)} of its {rows} rows")
    return arrays


def _joined(values: Any, is_sound: bool) -> Any:
    """A column as one array, whose members are safe to take out."""
    count = getattr(values, "num_chunks", None)
    if not is_sound:
        values.validate(full=count not in (None, 1))
    if count is None:
        return values
    return values.chunk(0) if count == 1 else values.combine_chunks()


def _arrow_errors() -> tuple[type[Exception], ...]:
    """What pyarrow raises for bad bytes. It never touches the storage itself."""
    return arrow().ArrowException, OSError, ValueError, OverflowError, KeyError


def _as_format_error(file: File, error: Exception) -> FormatError:
    """Raises `error` itself if it is one of ours, such as a `StorageError` from the stream."""
    if isinstance(error, JaxtrajError):
        raise error
    kind, magic = ("an Arrow", b"ARROW1") if is_ipc(file) else ("a Parquet", b"PAR1")
    head = file.head()
    if cause := wrong_content(head):
        return FormatError(cause, file=file.path)
    if not head.startswith(magic):
        cause = f"it is not {kind} file. Download it again."
    elif file.size < 12 or file.read(file.size - len(magic), len(magic)) != magic:
        cause = (
            f"it ends after {file.size} bytes, without {kind} footer. If the download was cut "
            "off, fetch it again. Otherwise its recorder was killed, is still writing, or did "
            "not finalize it."
        )
    else:
        cause = f"it is damaged ({' '.join(str(error).split())[:200]}). Download it again."
    return FormatError(cause, file=file.path)
