"""The Arrow container, against pyarrow's own reading."""

import contextlib
import errno
import itertools
import os
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxtraj import FormatError
from jaxtraj._base.errors import Unsupported
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._containers.arrow import arrays
from jaxtraj._containers.arrow.arrays import ArrowArray, ArrowBytes
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._containers.arrow.values import to_numpy
from jaxtraj._io import faults
from jaxtraj._io.files import File


def write(path, table, **options):
    if path.suffix == ".arrow":
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=options.get("row_group_size"))
    else:
        pq.write_table(table, path, **options)
    return File(path)


def random_strings(rng, count, most):
    """Noise with a shared header, as images are; among it repeats, runs, text and empty ones."""
    header, strings = rng.bytes(40), []
    for kind in rng.integers(0, 10, count):
        size = int(rng.integers(0, most))
        if kind == 0 and strings:
            strings.append(strings[rng.integers(len(strings))])
        elif kind == 1:
            pattern = rng.bytes(int(rng.integers(1, 3000)))
            strings.append((pattern * (size // len(pattern) + 1))[:size])
        elif kind == 2:
            strings.append(rng.integers(0, 3, size // 8, np.uint8).tobytes())
        else:
            strings.append(b"" if kind == 3 else header + rng.bytes(size))
    return strings


def random_file(path, rng, most):
    """A column "image" under random options of the writer. Gives the file and its strings."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    strings = random_strings(rng, int(rng.integers(1, 60)), most)
    is_nullable = pick(True, True, False)
    if is_nullable and pick(True, False):
        strings = [None if rng.random() < 0.3 else data for data in strings]
    field = pa.field("image", pick(pa.binary(), pa.large_binary()), is_nullable)
    values = strings
    if pick(True, False):
        members = [pa.field("path", pa.string()), field.with_name("bytes")]
        field = pa.field("image", pa.struct(members), is_nullable)
        values = [{"bytes": data, "path": "a.png"} for data in strings]
        values = [None if v["bytes"] is None and pick(True, False) else v for v in values]
    columns = [pa.array([[1.0, 2.0]] * len(values)), pa.array(values, field.type)]
    schema = pa.schema([pa.field("state", columns[0].type), field])
    options = {
        "compression": pick("snappy", "snappy", "none"),
        "use_dictionary": pick(True, True, False),
        "dictionary_pagesize_limit": pick(None, 3 * most),
        "data_page_size": pick(None, 1, 5 * most),
        "write_batch_size": pick(None, 1, 7),
        "row_group_size": pick(None, 11),
        "data_page_version": pick("1.0", "2.0"),
        "version": pick("1.0", "2.6"),
        "write_page_checksum": pick(True, False, False),
        "write_page_index": pick(True, False),
        "write_statistics": pick(True, False),
    }
    return write(path, pa.table(columns, schema=schema), **options), strings


def strings_by_pyarrow(path):
    table = pq.ParquetFile(path, page_checksum_verification=True).read(["image"], use_threads=False)
    table.validate(full=True)
    column = table["image"]
    return (column.flatten()[1] if pa.types.is_struct(column.type) else column).to_pylist()


def fetched(file, rows, total=1000):
    return ArrowBytes(total, file, "image").take(np.asarray(rows)).tolist()


@pytest.fixture
def without_arrows_reading(count_calls):
    reads = count_calls(arrays, "_by_block")
    yield
    assert not reads


@pytest.fixture
def bytes_read(monkeypatch):
    counts, preadv = [], getattr(os, "preadv", None) or pytest.skip("needs os.preadv")
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    return counts


@pytest.mark.usefixtures("without_arrows_reading")
@pytest.mark.parametrize("seed", range(4))
def test_indexed_strings_are_pyarrows_under_any_options(tmp_path, seed, limits):
    limits(parquet_read_bytes=200_000)
    rng = np.random.default_rng(seed)
    for most in [20, 3000, 40_000, 200_000] * 5:
        file, strings = random_file(tmp_path / "a.parquet", rng, most)
        assert strings == strings_by_pyarrow(file.path)
        for row in rng.permutation(len(strings)):
            if strings[row] is None:
                with pytest.raises(FormatError, match="holds no image"):
                    fetched(file, [row])
            else:
                assert fetched(file, [row]) == [strings[row]]
        present = [row for row, data in enumerate(strings) if data is not None]
        assert fetched(file, present) == [strings[row] for row in present]


@pytest.mark.usefixtures("without_arrows_reading")
@pytest.mark.parametrize("length", [65_536 - 8, 65_536 - 6, 65_536 - 4, 65_536, 131_072 - 4])
def test_strings_that_meet_the_edge_of_a_block(tmp_path, length):
    rng = np.random.default_rng(0)
    strings = [rng.bytes(length), b"", rng.bytes(length), b"x", b""]
    file = write(tmp_path / "a.parquet", pa.table({"image": strings}))
    assert [fetched(file, [row])[0] for row in range(5)] == strings


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_file_gives_what_pyarrow_gives_or_an_error(tmp_path, seed):
    """Where pyarrow refuses the file, a changed byte may still show in the string that holds it."""
    rng, outcomes = np.random.default_rng(seed), set()
    for most in [12, 12, 200, 5000] * 2:
        file, strings = random_file(tmp_path / "sound.parquet", rng, most)
        rows = range(len(strings) - 1, -1, -4)
        for _ in range(15):
            data = file.read(0, file.size)
            near_an_end = int(rng.integers(-min(900, len(data)), 300))
            data[rng.choice([near_an_end, rng.integers(len(data))])] ^= 1 << int(rng.integers(8))
            (path := tmp_path / "damaged.parquet").write_bytes(data)
            found, damaged = {}, File(path)
            for row in rows:
                with contextlib.suppress(FormatError):
                    found[row] = fetched(damaged, [row])[0]
            try:
                theirs = dict(enumerate(strings_by_pyarrow(path)))
            except (pa.ArrowException, OSError, ValueError, LookupError):
                theirs = {}
            wrong = [row for row in found if found[row] not in (theirs.get(row), strings[row])]
            assert not wrong
            outcomes.add((bool(theirs), len(found) == len(rows)))
    assert {(True, True), (False, False)} <= outcomes


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "zstd"},
        {"compression": "gzip", "row_group_size": 7},
        {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"},
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ],
)
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_other_layouts_are_read_by_arrow(tmp_path, options, suffix, limits):
    limits(arrow_block_strings=4)
    strings = random_strings(np.random.default_rng(0), 30, 5000)
    file = write(tmp_path / f"a.{suffix}", pa.table({"image": strings}), **options)
    assert [fetched(file, [row])[0] for row in range(29, -1, -1)] == strings[::-1]
    assert ArrowBytes(20, file, "image", 10).load().tolist() == strings[10:]
    with pytest.raises(FormatError, match="lacks rows"):
        fetched(file, [30])


def test_a_snappy_copy_that_reaches_into_an_earlier_block(tmp_path):
    """The format allows it, though pyarrow never writes one. Here it replaces a literal."""
    rng = np.random.default_rng(0)
    first, second = rng.bytes(65_536 - 4), rng.bytes(65_536 - 4)
    path = tmp_path / "a.parquet"
    write(path, pa.table({"image": [first, second + b"tail"]}), write_statistics=False)
    literal, copy = b"\x0ctail", b"\x0f" + (131_072 - 4).to_bytes(4, "little")
    assert path.read_bytes().count(literal) == 1
    path.write_bytes(path.read_bytes().replace(literal, copy))
    assert strings_by_pyarrow(path) == [first, second + first[:4]]
    assert fetched(File(path), [0, 1]) == [first, second + first[:4]]


@pytest.mark.parametrize("compression", ["snappy", "zstd"])
def test_a_page_that_arrow_passes_over_moves_no_row(tmp_path, compression, limits):
    limits(arrow_block_strings=4)
    options = {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 1}
    options["data_page_version"] = "1.0"
    path, table = tmp_path / "a.parquet", pa.table({"image": [b"%d" % n for n in range(20)]})
    data = write(path, table, compression=compression, **options).read(0, path.stat().st_size)
    assert data[4:6] == b"\x15\x00"
    data[5] = 2  # The first data page becomes an index page.
    path.write_bytes(data)
    with pytest.raises(FormatError, match="damaged"):
        fetched(File(path), [1])


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"compression": "none"}])
def test_a_string_costs_little_more_than_its_own_bytes(tmp_path, bytes_read, options):
    rng = np.random.default_rng(0)
    strings = [rng.bytes(100_000) for _ in range(120)]
    file = write(tmp_path / "a.parquet", pa.table({"image": strings}), **options)
    # A first read imports modules, which are no cost of this file's.
    fetched(write(tmp_path / "first.parquet", pa.table({"image": strings[:2]}), **options), [0])
    tracemalloc.start()
    for row in range(120):
        assert fetched(file, [row]) == [strings[row]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.size / 3
    bytes_read.clear()
    for row in rng.permutation(120):
        assert fetched(file, [row]) == [strings[row]]
    assert len(bytes_read) == 120
    assert sum(bytes_read) < 120 * 170_000


@pytest.mark.usefixtures("without_arrows_reading")
def test_indexes_that_the_cache_has_dropped_are_made_again(tmp_path, request):
    strings = random_strings(np.random.default_rng(0), 60, 5000)
    file = write(tmp_path / "a.parquet", pa.table({"image": strings}), row_group_size=3)
    LRU_CACHE.reset(30_000)
    request.addfinalizer(LRU_CACHE.reset)
    for row in np.random.default_rng(0).integers(0, 60, 200):
        assert fetched(file, [row]) == [strings[row]]
        assert LRU_CACHE.nbytes <= 30_000


NUMBERS = np.arange(60).reshape(10, 3, 2)
COLUMNS = {
    "half": (pa.array(np.arange(10, dtype="f2")), np.arange(10, dtype="f2")),
    "flags": (pa.array((NUMBERS % 3 == 0).tolist()), NUMBERS % 3 == 0),
    "a": (pa.array(NUMBERS.tolist(), pa.list_(pa.list_(pa.uint8(), 2), 3)), NUMBERS.astype("u1")),
    "a.list": (pa.array(NUMBERS.tolist(), pa.large_list(pa.list_(pa.int64()))), NUMBERS),
    "text": (pa.array(list("abcabcabcü")).dictionary_encode(), np.array([*"abcabcabcü"], object)),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(NUMBERS), NUMBERS.reshape(10, 6)),
}


@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
@pytest.mark.parametrize("group_rows", [None, 4])
@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_columns_as_numpy(tmp_path, suffix, group_rows, small_bytes, limits):
    limits(arrow_small_file_bytes=small_bytes, arrow_block_bytes=150)
    stored = {name: values for name, (values, _) in COLUMNS.items()}
    members = stored | {"text": stored["text"].dictionary_decode()}  # For pyarrow 17.
    stored["group"] = pa.StructArray.from_arrays(list(members.values()), list(members))
    file = write(tmp_path / f"a.{suffix}", pa.table(stored), row_group_size=group_rows)
    for name, (_, expected) in COLUMNS.items():
        for column in (name, ("group", name)):
            with open_table(file) as table:
                assert table.rows == 10
                [values] = table.read([column, "absent", ("group", "absent")]).values()
                np.testing.assert_equal(to_numpy(table.first_row(column)), expected[:1])
            for start, stop in itertools.combinations([0, 3, 9, 10], 2):
                part = to_numpy(values[start:stop])
                np.testing.assert_array_equal(part, expected[start:stop], strict=True)
            array = ArrowArray((8, *expected.shape[1:]), expected.dtype, (file,), column, 2)
            rows = np.array([0, 1, 5, 7])
            np.testing.assert_equal(
                pickle.loads(pickle.dumps(array)).take(rows), expected[2:][rows]
            )


def test_values_that_are_no_array():
    for values, message in [([1, None], "null"), ([[1], [None]], "null"), ([[1], []], "0 to 1")]:
        with pytest.raises(FormatError, match=message):
            to_numpy(pa.array(values))
    with pytest.raises(Unsupported, match="struct"):
        to_numpy(pa.array([[{"role": "user"}]]))


def test_a_member_of_a_null_struct_is_null(tmp_path):
    group = pa.StructArray.from_arrays([[1, 2]], ["x"], mask=pa.array([False, True]))
    with open_table(write(tmp_path / "a.arrow", pa.table({"group": group}))) as table:
        assert table.read([("group", "x")])["group", "x"].to_pylist() == [1, None]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_small_file_is_one_read(tmp_path, bytes_read, suffix):
    file = write(tmp_path / f"a.{suffix}", pa.table({"a": [1, 2], "b": [3, 4]}))
    with open_table(file) as table:
        assert [to_numpy(table.read([name])[name]).tolist() for name in "ab"] == [[1, 2], [3, 4]]
    assert bytes_read == [file.size]


@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
@pytest.mark.parametrize("form", ["snappy", "zstd", "arrow"])
def test_a_fault_at_any_read_is_neither_damage_nor_remembered(
    tmp_path, monkeypatch, bytes_read, form, small_bytes, limits
):
    limits(arrow_small_file_bytes=small_bytes, retry_pauses=(0,))
    strings = random_strings(np.random.default_rng(0), 9, 30_000)
    path = tmp_path / ("a.arrow" if form == "arrow" else "a.parquet")
    write(path, pa.table({"image": strings, "n": range(9)}), compression=form)

    def read(file):
        numbers = ArrowArray((9,), np.dtype(np.int64), (file,), "n").load().tolist()
        assert (fetched(file, range(9)), numbers) == (strings, list(range(9)))

    read(File(path))
    preadv, reads = os.preadv, len(bytes_read)
    for first, count in itertools.product(range(reads), (1, 1000)):
        file, calls = File(path), itertools.count()

        def failing(*arguments, calls=calls, failures=range(first, first + count)):
            if next(calls) in failures:
                raise OSError(errno.EIO, "Input/output error")
            return preadv(*arguments)

        monkeypatch.setattr(os, "preadv", failing)
        if count > 1:
            with pytest.raises(faults.StorageError, match=path.name):
                read(file)
            monkeypatch.setattr(os, "preadv", preadv)
        read(file)
