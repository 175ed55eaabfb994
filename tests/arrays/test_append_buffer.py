"""Small columns that a format has read are kept without a second copy, where that is right."""

import numpy as np
import pytest

from jaxtraj._arrays.fill import AppendBuffer, into_memory, rejoined
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import MemoryArray

VALUES = np.arange(20, dtype=np.float32).reshape(10, 2)


def taped(rows):
    own = AppendBuffer(rows, (2,), VALUES.dtype)
    return [own.append([VALUES[:1], VALUES[1:4]]), own.append([VALUES[4:]])]


@pytest.mark.parametrize("rows", [0, 5, 10, 12, 10**15])
def test_parts_are_rejoined_only_if_they_fill_their_block(rows, limits):
    limits(append_block_bytes=1000)
    parts = taped(rows)
    np.testing.assert_array_equal(np.concatenate(parts), VALUES)
    assert (rejoined(parts) is not None) == (rows == 10)
    assert rejoined(parts[::-1]) is None


@pytest.mark.parametrize(
    ("spans", "dtype", "is_shared"),
    [
        ([(0, 0, 4), (1, 0, 2), (1, 2, 4)], "f4", True),
        ([(0, 0, 4), (1, 0, 6)], "f8", False),
        ([(0, 0, 4), (1, 2, 4), (1, 0, 2)], "f4", False),
        ([(0, 0, 4), (1, 0, 5)], "f4", False),
        ([(0, 0, 4), (1, 0, 3), (1, 0, 3)], "f4", False),
    ],
)
def test_a_column_shares_them_only_if_it_is_the_same_rows(spans, dtype, is_shared):
    parts = taped(10)
    arrays, owners = [MemoryArray(part, ()) for part in parts], [("file", "name")] * len(spans)
    column = StreamedArray(arrays, np.array(spans).T, np.dtype(dtype), "key", owners)
    kept = into_memory(column, lambda nbytes: None, False).values
    expected = np.concatenate([parts[n][first:][:count] for n, first, count in spans])
    np.testing.assert_array_equal(kept, expected.astype(dtype), strict=True)
    assert np.shares_memory(kept, parts[0]) == is_shared
