"""Opening Parquet files, and Arrow's values as NumPy arrays."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, JaxtrajError, require
from jaxtraj._columns.column import TEXT
from jaxtraj._io.files import File

_MAGIC = b"PAR1"
_MAX_AXES = 16
_MAX_ROWS_PER_BYTE = 1000
_BUFFER_BYTES = 1 << 20
_LEAVE_OUT = "Leave the key out with `exclude`, or the episode with on_error='skip'."


def arrow() -> ModuleType:
    return require("pyarrow", "lerobot", "Reading Parquet files")


@contextlib.contextmanager
def open_parquet(file: File, footer: Any = None) -> Iterator[Any]:
    """A `ParquetFile`, in a block where any sign of damage or change is a `FormatError`."""
    pyarrow, parquet = arrow(), require("pyarrow.parquet", "lerobot", "Reading Parquet files")
    try:
        with pyarrow.OSFile(file.path) as source:
            table = parquet.ParquetFile(
                source,
                metadata=footer,
                pre_buffer=False,
                buffer_size=_BUFFER_BYTES,
                page_checksum_verification=True,
            )
            if not 0 <= (rows := table.metadata.num_rows) <= file.size * _MAX_ROWS_PER_BYTE:
                raise FormatError(
                    f"{file.path} declares {rows} rows, more than its {file.size} bytes can "
                    "hold. The file is damaged; download it again."
                )
            yield table
    except JaxtrajError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise FormatError(f"{file.path} {_why_unreadable(file, error)}") from error
    finally:
        file.check()


def read_columns(table: Any, names: list[str]) -> dict[str, Any]:
    """Those of the named columns that an open file has, as Arrow arrays."""
    read = table.read(names, use_threads=False)
    read.validate(full=True)
    if read.num_columns and read.num_rows != table.metadata.num_rows:
        raise ValueError(f"it holds {read.num_rows} of its {table.metadata.num_rows} rows")
    wanted = set(names)
    return {name: column for name, column in zip(read.column_names, read.columns) if name in wanted}


def to_numpy(values: Any) -> np.ndarray:
    """Numbers or text, with an axis for each level of lists."""
    pyarrow = arrow()
    types = pyarrow.types
    if isinstance(values, pyarrow.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    shape = [len(values)]
    while len(shape) <= _MAX_AXES:
        kind = values.type
        if values.null_count:
            raise FormatError(f"some of its values are missing (null). {_LEAVE_OUT}")
        if types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind):
            return _numbers(values).reshape(shape)
        if types.is_string(kind) or types.is_large_string(kind):
            return np.array(values.to_pylist(), TEXT).reshape(shape)
        if isinstance(kind, pyarrow.BaseExtensionType):
            values = values.storage
        elif types.is_dictionary(kind):
            values = values.dictionary_decode()
        elif types.is_fixed_size_list(kind):
            shape.append(kind.list_size)
            values = values.flatten()
        elif types.is_list(kind) or types.is_large_list(kind):
            sizes = np.diff(_numbers(values.offsets)) if len(values) else np.zeros(1, int)
            if sizes.min() != sizes.max():
                raise FormatError(
                    f"its size varies from {sizes.min()} to {sizes.max()} between steps. "
                    f"{_LEAVE_OUT}"
                )
            shape.append(int(sizes[0]))
            values = values.flatten()
        else:
            break
    raise FormatError(
        f"its values are {str(values.type)[:80]}, not numbers or text in at most {_MAX_AXES} "
        "axes. Leave the key out with `exclude`."
    )


def _numbers(values: Any) -> np.ndarray:
    """Straight from the buffer: pyarrow's own `to_numpy` imports pandas, if there is one."""
    data = values.buffers()[1] or b""
    begin, end = values.offset, values.offset + len(values)
    name = str(values.type)
    if name == "bool":
        bits = np.unpackbits(
            np.frombuffer(data, np.uint8)[begin // 8 : end // 8 + 1], bitorder="little"
        )
        return bits[begin % 8 :][: len(values)].view(bool)
    dtype = {"halffloat": "float16", "float": "float32"}.get(name, name)
    return np.frombuffer(data, dtype, end)[begin:]


def _why_unreadable(file: File, error: Exception) -> str:
    if isinstance(error, PermissionError):
        return "cannot be opened. Check its permissions."
    ends = [file.read(offset, 4) for offset in (0, file.size - 4)] if file.size >= 4 else [b""]
    if ends[0] != _MAGIC:
        return "is not a Parquet file. Download it again."
    if ends[-1] != _MAGIC or file.size < 12:
        return (
            f"ends after {file.size} bytes, without a Parquet footer. If the download was cut "
            "off, fetch it again. Otherwise its recorder was killed, is still writing, or did "
            "not call `finalize()`."
        )
    return f"is damaged ({' '.join(str(error).split())[:200]}). Download it again."
