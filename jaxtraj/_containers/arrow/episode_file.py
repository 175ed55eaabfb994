"""An Arrow or Parquet file that holds one episode, with the leaves of its structs as arrays."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.errors import FormatError, JaxtrajError, require
from jaxtraj._columns.column import LARGE_ROW_BYTES, TEXT
from jaxtraj._columns.encoded import ByteStrings
from jaxtraj._columns.stored import MAX_UNBACKED_BYTES, StoredArray, require_backing
from jaxtraj._containers.arrow.parquet_file import open_parquet, to_numpy
from jaxtraj._io.files import File

# A column's name, then the names of the struct fields that lead to a leaf.
Names = tuple[str, ...]

# A file up to this size is fetched by one read, whatever is wanted of it.
_SMALL_FILE_BYTES = 1 << 18


class Field(NamedTuple):
    """A leaf of the schema.

    Attributes:
        dtype: Of its numbers or text; `None` for bytes.
        width: The number of values in a row, if it is a list of a fixed size.
        shape: Of a row, if the field's own metadata says.
    """

    names: Names
    dtype: np.dtype | None
    width: int | None
    shape: tuple[int, ...] | None
    is_large: bool


def arrow() -> Any:
    return require("pyarrow", "minari", "Reading Minari's Arrow or Parquet files")


class EpisodeFile:
    """An open file, from `open_episode`."""

    def __init__(self, file: File, source: Any) -> None:
        self._file, self._source = file, source
        self._reader = source if _is_parquet(file) else _open_ipc(source)
        self._schema = source.schema_arrow if _is_parquet(file) else self._reader.schema
        self.fields = _fields_of(self._schema.serialize().to_pybytes())

    @property
    def blocks(self) -> int:
        """The number of row groups or record batches."""
        name = "num_row_groups" if _is_parquet(self._file) else "num_record_batches"
        return int(getattr(self._reader, name))

    def read(self, leaves: Sequence[Names]) -> Any:
        """A table with these leaves, and as little else as the format allows."""
        if _is_parquet(self._file):
            table = self._reader.read([".".join(names) for names in leaves], use_threads=False)
        elif self._file.size <= _SMALL_FILE_BYTES:
            table = self._reader.read_all()
        else:
            columns = {self._schema.names.index(names[0]) for names in leaves}
            table = _open_ipc(self._source, included_fields=sorted(columns)).read_all()
        table.validate(full=True)  # Arrow trusts a file's offsets unless it is asked not to.
        return table


def _is_parquet(file: File) -> bool:
    return file.path.endswith(".parquet")


def _open_ipc(source: Any, **options: Any) -> Any:
    ipc = arrow().ipc
    return ipc.open_file(source, options=ipc.IpcReadOptions(use_threads=False, **options))


@contextlib.contextmanager
def open_episode(file: File) -> Iterator[EpisodeFile]:
    """Within the block, Arrow's errors become `FormatError`."""
    pa = arrow()
    try:
        if _is_parquet(file):
            with open_parquet(file) as source:
                yield EpisodeFile(file, source)
        elif file.size <= _SMALL_FILE_BYTES:
            yield EpisodeFile(file, pa.BufferReader(file.read(0, file.size)))
        else:
            try:
                with pa.OSFile(file.path) as source:
                    yield EpisodeFile(file, source)
            finally:
                file.check()
    except (JaxtrajError, PermissionError):
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise FormatError(
            f"Arrow cannot read it ({error}). The file is damaged or cut off; record or download "
            "it again."
        ) from error


@functools.lru_cache(maxsize=8)
def _fields_of(schema: bytes) -> tuple[Field, ...]:
    """Episodes repeat their schema, and looking through it costs more than reading a short one."""
    return tuple(_leaves(arrow().ipc.read_schema(arrow().py_buffer(schema)), ()))


def _leaves(fields: Any, prefix: Names) -> Iterator[Field]:
    """Those that hold numbers, text or bytes. Arrow itself limits how deep structs nest."""
    types = arrow().types
    for field in fields:
        names, kind = (*prefix, field.name), field.type
        if types.is_struct(kind):
            yield from _leaves(kind, names)
        elif types.is_binary(kind) or types.is_large_binary(kind):
            yield Field(names, None, None, None, is_large=True)
        elif (dtype := _item_dtype(kind)) is not None:
            width, shape = getattr(kind, "list_size", None), None
            if (sizes := (field.metadata or {}).get(b"shape")) is not None:
                shape = tuple(map(int, filter(None, sizes.split(b","))))
            is_large = (width or 0) * dtype.itemsize >= LARGE_ROW_BYTES
            yield Field(names, dtype, width, shape, is_large)


def _item_dtype(kind: Any) -> np.dtype | None:
    types = arrow().types
    while types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind):
        kind = kind.value_type
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return np.dtype({"halffloat": "float16", "float": "float32"}.get(str(kind), str(kind)))
    return TEXT if types.is_string(kind) or types.is_large_string(kind) else None


def leaf_values(table: Any, field: Field, rows: int) -> np.ndarray:
    """The first `rows` of a leaf: numbers or text with an axis for each list, or `bytes`."""
    column = table.column(field.names[0])
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    for name in field.names[1:]:
        values = values.flatten()[values.type.get_field_index(name)]
    if rows < len(values):
        values = values.slice(0, rows)
    if field.dtype is None:
        return np.array([data or b"" for data in values.to_pylist()], object)
    return to_numpy(values)


class ArrowLeaf(StoredArray):
    """A large leaf. Any read decodes the episode's whole column."""

    __slots__ = ("_field",)

    def __init__(self, shape: tuple[int, ...], file: File, field: Field) -> None:
        super().__init__(shape, TEXT if field.dtype is None else field.dtype, (file,))
        self._field = field
        if (nbytes := math.prod(shape) * self.dtype.itemsize) > MAX_UNBACKED_BYTES:
            require_backing(nbytes, shape, file.size)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        with open_episode(self.files[0]) as episode:
            values = leaf_values(episode.read([self._field.names]), self._field, self.shape[0])
            values.reshape(self.shape).take(rows, axis=0, out=out, mode="clip")

    def cuts(self, rows: int) -> Sequence[int]:
        return (0,)


class ArrowBytes(ByteStrings):
    """A leaf of bytes. Any read decodes the episode's whole column."""

    __slots__ = ("_leaf",)

    def __init__(self, rows: int, file: File, field: Field) -> None:
        super().__init__((rows,), (file,))
        self._leaf = ArrowLeaf((rows,), file, field)

    def fetch(self, rows: np.ndarray) -> list[bytes]:
        return list(self._leaf.take(rows))

    def cuts(self, rows: int) -> Sequence[int]:
        return (0,)
