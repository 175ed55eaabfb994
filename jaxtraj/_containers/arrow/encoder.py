"""Writing NumPy arrays as the columns of a Parquet file."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from jaxtraj._containers.arrow.values import arrow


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


def write_parquet(stream: BinaryIO, blocks: Iterable[Mapping[str, np.ndarray]]) -> None:
    """A row group for each block, so that only one is in memory. Vectors get a fixed size."""
    with contextlib.ExitStack() as stack:
        writer = None
        for block in blocks:
            table = arrow().table({name: to_arrow(v, v.ndim == 2) for name, v in block.items()})
            writer = writer or stack.enter_context(
                arrow(module="pyarrow.parquet").ParquetWriter(stream, table.schema)
            )
            writer.write_table(table)
