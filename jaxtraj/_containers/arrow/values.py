"""Arrow's types and values in NumPy's terms, and back.

Values are taken straight from their buffers. pyarrow's own `to_numpy` and `flatten` import pandas
and `pyarrow.compute`, and each call costs more than reading a short column.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import LEAVE_OUT, FormatError, Unsupported, require

# A column's name, then the names of the struct fields that lead to a leaf.
Names = tuple[str, ...]

_MAX_AXES = 16
_NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_NUMBERS += ["float16", "float32", "float64"]


class Field(NamedTuple):
    """A leaf of a schema: a column, or a member of a struct, that is not itself a struct.

    Attributes:
        type: Arrow's name for its type.
        dtype: Of its numbers or text, under any levels of lists; `None` for anything else.
        is_bytes: Whether each row is a byte string.
        width: The number of items in a row, if it is a list of a fixed size.
        metadata: What the writer attached to it.
    """

    names: Names
    type: str
    dtype: np.dtype | None
    is_bytes: bool
    width: int | None
    metadata: Mapping[bytes, bytes]

    def unsupported(self) -> Unsupported:
        return _unsupported(self.type)


class _TypeIds(NamedTuple):
    dtypes: dict[int, np.dtype]
    list_offsets: dict[int, np.dtype]
    fixed_list: int
    bytes: frozenset[int]


def arrow(extra: str = "all", module: str = "pyarrow") -> ModuleType:
    """pyarrow. `extra` is the one to recommend if it is not installed."""
    return require(module, extra, "Reading Parquet or Arrow files")


@functools.cache
def _type_ids() -> _TypeIds:
    pa = arrow()
    dtypes = {getattr(pa, name)().id: np.dtype(name) for name in _NUMBERS}
    dtypes[pa.bool_().id] = np.dtype(bool)
    dtypes |= {kind.id: TEXT for kind in (pa.string(), pa.large_string(), pa.string_view())}
    item = pa.int8()
    offsets: dict[int, np.dtype]
    offsets = {pa.list_(item).id: np.dtype(np.int32), pa.large_list(item).id: np.dtype(np.int64)}
    binary = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1))
    return _TypeIds(dtypes, offsets, pa.list_(item, 1).id, frozenset(kind.id for kind in binary))


def leaf_fields(fields: Any, prefix: Names = ()) -> Iterator[Field]:
    """The leaves of a schema, in order. Arrow itself limits how deep structs nest."""
    ids = _type_ids()
    for field in fields:
        names, kind = (*prefix, field.name), _plain_type(field.type)
        if arrow().types.is_struct(kind):
            yield from leaf_fields(kind, names)
            continue
        item = kind
        while item.id == ids.fixed_list or item.id in ids.list_offsets:
            item = _plain_type(item.value_type)
        width = kind.list_size if kind.id == ids.fixed_list else None
        dtype, is_bytes = ids.dtypes.get(item.id), kind.id in ids.bytes
        yield Field(names, str(kind), dtype, is_bytes, width, field.metadata or {})


def _plain_type(kind: Any) -> Any:
    if isinstance(kind, arrow().BaseExtensionType):
        return _plain_type(kind.storage_type)
    return _plain_type(kind.value_type) if arrow().types.is_dictionary(kind) else kind


def member(values: Any, names: Sequence[str]) -> Any:
    """The values at a path of struct fields. They are null where a struct above them is."""
    for name in names:
        if isinstance(values, arrow().ExtensionArray):
            values = values.storage
        field = values.field(name)  # Raises if two have that name.
        values = values.flatten()[values.type.get_field_index(name)] if values.null_count else field
    return values


def to_numpy(values: Any) -> np.ndarray:
    """Numbers or text, with an axis for each level of lists. Numbers are a view of `values`.

    Raises `Unsupported` for any other type, and `FormatError` for nulls or uneven lists.
    """
    ids = _type_ids()
    shape = [len(values)]
    while len(shape) <= _MAX_AXES:
        kind = values.type
        type_id = kind.id
        if values.null_count:
            raise FormatError(f"some of its values are missing (null). {LEAVE_OUT}")
        if (dtype := ids.dtypes.get(type_id)) is not None:
            items = _items(values, dtype)
            return items if len(shape) == 1 else items.reshape(shape)
        if type_id == ids.fixed_list:
            size = kind.list_size
            first = values.offset * size
        elif type_id in ids.list_offsets:
            first, size = _even_lists(values, ids.list_offsets[type_id])
        elif isinstance(kind, arrow().BaseExtensionType):
            values = values.storage
            continue
        elif arrow().types.is_dictionary(kind):
            values = values.dictionary_decode()
            continue
        else:
            break
        shape.append(size)
        count, values = len(values) * size, values.values  # Those of the unsliced lists.
        if len(values) != count:
            values = values.slice(first, count)
    raise _unsupported(str(values.type))


def _items(values: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "O":
        return np.array(values.to_pylist(), TEXT)
    if not (count := len(values)):
        return np.empty(0, dtype)
    data, first = values.buffers()[1], values.offset
    if dtype.kind == "b":
        bits = np.frombuffer(data, np.uint8, (first % 8 + count + 7) // 8, first // 8)
        return np.unpackbits(bits, bitorder="little")[first % 8 : first % 8 + count].view(bool)
    return np.frombuffer(data, dtype, count, first * dtype.itemsize)


def _even_lists(lists: Any, dtype: np.dtype) -> tuple[int, int]:
    """Where the first list begins, and the size that all of them have."""
    if not len(lists):
        return 0, 0
    offsets = np.frombuffer(
        lists.buffers()[1], dtype, len(lists) + 1, lists.offset * dtype.itemsize
    )
    sizes = offsets[1:] - offsets[:-1]
    if np.count_nonzero(sizes != sizes[0]):
        raise FormatError(
            f"its size varies from {sizes.min()} to {sizes.max()} between steps. {LEAVE_OUT}"
        )
    return int(offsets[0]), int(sizes[0])


def _unsupported(type_name: str) -> Unsupported:
    return Unsupported(
        f"its values are {type_name[:80]}, not numbers or text in at most {_MAX_AXES} axes. "
        "Leave the key out with `exclude`."
    )


def to_arrow(values: np.ndarray, is_fixed: bool = False) -> Any:
    """The inverse of `to_numpy`: a level of lists for each axis after the first."""
    pa = arrow()
    if values.dtype.kind in "OUT":
        array = pa.array(values.ravel().tolist(), pa.string())
    else:
        array = pa.array(np.ascontiguousarray(values, values.dtype.newbyteorder("=")).ravel())
    for size in values.shape[:0:-1]:
        if is_fixed:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        else:
            offsets = np.arange(0, len(array) + 1, size, dtype=np.int32)
            array = pa.ListArray.from_arrays(offsets, array)
    return array


def write_parquet(stream: BinaryIO, blocks: Iterable[Mapping[str, Any]]) -> None:
    """A row group for each block, so that only one is in memory. Vectors get a fixed size.

    A column is an array of NumPy's or of Arrow's.
    """
    with contextlib.ExitStack() as stack:
        writer = None
        for block in blocks:
            ours = {name: v for name, v in block.items() if isinstance(v, np.ndarray)}
            table = arrow().table(
                {**block, **{n: to_arrow(v, v.ndim == 2) for n, v in ours.items()}}
            )
            writer = writer or stack.enter_context(
                arrow(module="pyarrow.parquet").ParquetWriter(stream, table.schema)
            )
            writer.write_table(table)
