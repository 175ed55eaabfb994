"""`gather` and the chunk cache, on a small format of this file's own, against NumPy."""

import itertools
import pickle
import zlib

import numpy as np
import pytest

from jaxtraj import FormatError
from jaxtraj._arrays.array import Chunks, IndexedArray
from jaxtraj._arrays.chunk_cache import ByteRange, ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, PlainArray, chunks_holding, piece_starts
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import JoinedArray, MemoryArray, ReorderedArray
from jaxtraj._io.files import File
from jaxtraj._io.ranges import join_ranges

CHUNK_ROWS = 4


class ZlibArray(ChunkedArray):
    """Every few rows are deflated on their own, and lie end to end in one file."""

    def __init__(self, path, values):
        parts = [
            zlib.compress(values[at:][:CHUNK_ROWS]) for at in range(0, len(values), CHUNK_ROWS)
        ]
        path.write_bytes(b"".join(parts))
        super().__init__(values.shape, values.dtype, (File(path),))
        self.edges = [0, *itertools.accumulate(map(len, parts))]
        self.decoded = []

    def chunks(self, rows, cache=None):
        numbers = chunks_holding(rows, CHUNK_ROWS)
        first_rows = [number * CHUNK_ROWS for number in numbers]
        offsets = [self.edges[number] for number in numbers]
        sizes = [self.edges[number + 1] - self.edges[number] for number in numbers]
        return Chunks("encoded", first_rows, self.files * len(sizes), offsets, sizes, self.decode)

    def decode(self, chunk, out):
        self.decoded.append(chunk.first_row)
        try:
            values = np.frombuffer(zlib.decompress(chunk.data[0]), self.dtype)
        except zlib.error:
            raise FormatError("it does not inflate.") from None
        out[...] = values.reshape(-1, *self.row_shape)[np.subtract(chunk.rows, chunk.first_row)]


def plain(path, values):
    path.write_bytes(b"head" + values.tobytes())
    return PlainArray(values.shape, values.dtype, (File(path),), 4)


def any_array(rng, path, values, depth=2):
    """The values, through a random stack of the arrays that a reader may give."""
    kind = rng.integers(3 if not depth or len(values) < 2 else 8)
    if kind < 3:
        return [ZlibArray, plain, lambda _, own: MemoryArray(own)][kind](path, values)

    def inner(own, name="x"):
        return any_array(rng, path.with_name(path.name + name), own.copy(), depth - 1)

    if kind == 3:
        return inner(np.concatenate([values[:1], values, values[:1]])).part(1, 1 + len(values))
    if kind == 4:
        return IndexedArray(inner(values[::-1]), np.arange(len(values))[::-1])
    if kind == 5:
        return JoinedArray([inner(values[:1], "a"), inner(values[1:], "b")])
    if kind == 6:
        return ReorderedArray(inner(values[:, ::-1]), list(reversed(range(values.shape[1]))))
    return inner(values)


def column_of(arrays, dtype):
    spans = np.array([(number, 0, array.rows) for number, array in enumerate(arrays)]).T
    owners = [("data", f"episode_{number}") for number in range(len(arrays))]
    return StreamedArray(arrays, spans, np.dtype(dtype), "obs/x", owners)


@pytest.mark.parametrize("width", [3, 2048])
@pytest.mark.parametrize("seed", range(12))
def test_any_stack_of_arrays_gives_numpys_rows(tmp_path, seed, width):
    rng = np.random.default_rng(seed)
    episodes = [rng.integers(0, 999, (rng.integers(1, 14), width), np.int16) for _ in range(5)]
    arrays = [any_array(rng, tmp_path / str(n), values) for n, values in enumerate(episodes)]
    column, whole = column_of(arrays, ["i2", "i4"][seed % 2]), np.concatenate(episodes)
    np.testing.assert_array_equal(column.load(), whole)
    for array, values in [(column, whole), *zip(arrays, episodes)]:
        rows = rng.integers(len(values), size=30)
        targets = np.sort(rng.choice(40, 30, replace=False))
        out, expected = np.full((40, width), -1, array.dtype), np.full((40, width), -1)
        array.read(rows, out, targets)
        expected[targets] = values[rows]
        np.testing.assert_array_equal(out, expected)


def test_a_read_decodes_each_of_its_chunks_once(tmp_path):
    array = ZlibArray(tmp_path / "a", np.arange(40.0).reshape(20, 2))
    column_of([array], "f8").take(np.array([17, 1, 3, 17, 18, 0]))
    assert sorted(array.decoded) == [0, 16]


def test_pieces_begin_where_chunks_do(tmp_path):
    array = ZlibArray(tmp_path / "a", np.zeros((30, 2)))
    assert list(piece_starts(array, 9)) == [0, 8, 16, 24]
    assert list(piece_starts(array.part(3, 20), 2)) == [0, 1, 5, 9, 13]
    assert list(piece_starts(plain(tmp_path / "b", np.zeros((30, 2))), 9)) == [0, 9, 18, 27]


def test_an_error_names_the_episode_whose_chunk_is_damaged(tmp_path):
    array = ZlibArray(tmp_path / "a", np.arange(48.0).reshape(24, 2))
    array.edges[4] += 1  # Of rows 16 to 20.
    owners = [("data", name) for name in "abc"]
    spans = np.array([(0, 0, 8), (0, 8, 8), (0, 16, 8)]).T
    column = StreamedArray([array], spans, array.dtype, "obs/x", owners)
    with pytest.raises(FormatError, match="does not inflate") as caught:
        column.take(np.array([17, 2, 9]))
    assert (caught.value.file, caught.value.episode, caught.value.key) == ("data", "c", "obs/x")


def test_plain_and_joined_arrays_pickle_as_their_fields(tmp_path):
    values = np.arange(24).reshape(12, 2)
    array = JoinedArray([plain(tmp_path / "a", values).part(2, 7), MemoryArray(values[7:])])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array)).load(), values[2:])


def test_pinned_chunks_are_read_without_their_file(tmp_path):
    values = np.arange(40.0).reshape(20, 2)
    column, cache = column_of([ZlibArray(tmp_path / "a", values)], "f8"), ChunkCache(1000)
    assert cache.pin({"episode": column.byte_ranges(0)})
    (tmp_path / "a").unlink()
    np.testing.assert_array_equal(column.take(np.array([13, 2]), cache), values[[13, 2]])
    cache.release(["episode"])
    with pytest.raises(OSError, match="was removed"):
        column.take(np.array([13, 2]), cache)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(200)))
    return File(tmp_path / "bytes")


def test_close_ranges_of_one_file_are_joined_within_a_size(file):
    def joined(files, *limits):
        found = join_ranges(files, [0, 2, 15, 20, 26, 0], [10, 3, 5, 0, 4, 1], *limits)
        return [(each.start, each.stop, each.members) for each in found]

    assert joined([file] * 6, 5) == [(0, 20, [0, 1, 2]), (26, 30, [4]), (0, 1, [5])]
    assert joined([file] * 6, 6, 19) == [(0, 10, [0, 1]), (15, 30, [2, 4]), (0, 1, [5])]
    assert joined([file, File(file.path)], 5) == [(0, 10, [0]), (2, 5, [1])]


def test_a_shared_range_counts_once_and_stays_until_its_last_release(file):
    cache = ChunkCache(100)
    assert cache.pin({"a": [ByteRange(file, 10, 90)], "b": [ByteRange(file, 10, 90)]})
    assert cache.pin({"c": [ByteRange(file, 20, 80)]})
    cache.release(["a", "b"])
    assert cache.nbytes == 80 and "c" in cache and "a" not in cache
    assert cache.view(file).read(5, 10) == bytes(range(5, 15))
    assert cache.pinned(file, 30, 33) == bytes([30, 31, 32])
    cache.release(["c"])
    assert cache.nbytes == 0 and cache.view(file) is file


def test_what_does_not_fit_or_fails_leaves_nothing_pinned(file):
    cache = ChunkCache(100)
    assert cache.pin({"a": [ByteRange(file, 0, 60)]})
    assert not cache.pin({"b": [ByteRange(file, 0, 10), ByteRange(file, 100, 150)]})
    with pytest.raises(FormatError, match="ends before"):
        cache.pin({"c": [ByteRange(file, 0, 10), ByteRange(file, 190, 210)]})
    assert cache.nbytes == 60 and "b" not in cache and "c" not in cache
    cache.release(["a"])
    assert cache.nbytes == 0
