"""The parsers' read buffer."""

import numpy as np
import pytest

from jaxtraj._io.buffered import BufferedReader

DATA = np.random.default_rng(0).bytes(5000)


def reader_of(fetched, *options):
    def fetch(offset, count):
        fetched.append((offset, offset + count))
        return memoryview(DATA)[offset : offset + count]

    return BufferedReader(fetch, len(DATA), 100, *options)


@pytest.mark.parametrize("max_blocks", [1, 4, None])
@pytest.mark.parametrize("block_start", [None, lambda offset: offset - offset % 64])
def test_any_reads_give_the_files_bytes(max_blocks, block_start):
    rng, fetched = np.random.default_rng(1), []
    reader, offset = reader_of(fetched, max_blocks, block_start), 0
    for step in range(2000):
        offset = (offset + int(rng.integers(-200, 300))) % len(DATA)
        count = min(int(rng.integers(0, 250)), len(DATA) - offset)
        assert reader.read(offset, count) == DATA[offset : offset + count]
        if step % 7 == 0:
            reader.drop_before(offset)
    assert all(0 <= start <= stop <= len(DATA) for start, stop in fetched)


def test_small_steps_are_all_there_afterwards_and_leaps_are_not():
    fetched = []
    reader = reader_of(fetched, None)
    for offset in (0, 150, 300, 2000):
        reader.read(offset, 8)
    assert reader.read(0, 400) == DATA[:400]
    assert fetched == [(0, 100), (100, 250), (250, 400), (2000, 2100)]
    reader.drop_before(2000)
    assert reader.has(2000, 100) and not reader.has(0, 8)
