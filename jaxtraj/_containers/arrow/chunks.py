"""Where a Parquet file's column chunks lie. A chunk is one column's part of one row group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._base.segments import Ranges
from jaxtraj._containers.arrow import thrift
from jaxtraj._io.files import File
from jaxtraj._io.remote.files import AHEAD_BYTES


def column_chunks(file: File, footer: Any) -> np.ndarray:
    """`thrift.read_chunks`, kept for a while; empty if the footer is not understood."""

    def read() -> tuple[np.ndarray, int]:
        try:
            chunks = thrift.read_chunks(file, footer.serialized_size)
        except thrift.UnknownLayout:
            chunks = np.empty(0, thrift.CHUNK)
        return chunks, chunks.nbytes

    return LRU_CACHE.get((column_chunks, file), read)


def chunk_ranges(
    file: File, footer: Any, groups: slice, columns: Sequence[int]
) -> list[tuple[int, int]]:
    """The starts and stops of these chunks, close ones joined. None that a damaged footer gives."""
    chunks = column_chunks(file, footer)
    if chunks.shape != (footer.num_row_groups, footer.num_columns):
        return []
    own = chunks[groups, list(columns)].ravel()
    own = own[(own["begin"] > 0) & (own["begin"] < own["end"]) & (own["end"] <= file.size)]
    if not len(own):
        return []
    joined = Ranges.covering(own["begin"], own["end"] + AHEAD_BYTES)
    return list(zip(joined.starts.tolist(), (joined.stops - AHEAD_BYTES).tolist()))
