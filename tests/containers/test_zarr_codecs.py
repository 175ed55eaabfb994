"""Chunks and shards decode to what zarr itself reads, whatever their codecs."""

import json
import lzma
import pickle
import warnings
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from helpers import load
from samples.replay_buffer import write_buffer, zipped
from zarr import codecs
from zarr.codecs import numcodecs as wrapped

import jaxtraj
from jaxtraj._base.storable import NAMES, arguments
from jaxtraj._containers.zarr.codecs import ChunkCodec
from jaxtraj._containers.zarr.hierarchy import Fill, Hierarchy
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location

RAW_LZMA = {"format": lzma.FORMAT_RAW, "filters": [{"id": lzma.FILTER_LZMA2, "preset": 0}]}


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def format_2_options(rng, dtype):
    filters = [None, [numcodecs.Shuffle(dtype.itemsize)], [numcodecs.CRC32()]]
    if dtype.kind == "b":
        filters += [[numcodecs.PackBits()]] * 3
    elif dtype.kind != "c":
        filters += [[numcodecs.AsType("<i2", dtype)], [numcodecs.Delta(dtype)]]
    if dtype.kind == "f" and dtype.isnative:
        filters += [[numcodecs.FixedScaleOffset(1, 4, dtype, "<i4")], [numcodecs.BitRound(3)]]
    compressors = [numcodecs.Blosc(), numcodecs.Zstd(), numcodecs.LZ4(), numcodecs.GZip(), None]
    return {
        "filters": one_of(rng, *filters),
        "compressors": one_of(rng, *compressors, numcodecs.LZMA(**RAW_LZMA)),
        "order": one_of(rng, "C", "F"),
    }


def format_3_options(rng, dtype, chunks):
    filters = [[], [], [codecs.TransposeCodec(order=rng.permutation(len(chunks)).tolist())]]
    if dtype.kind == "f":
        filters += [
            [wrapped.AsType(encode_dtype="<i2", decode_dtype=dtype.str)],
            [wrapped.FixedScaleOffset(offset=1, scale=4, dtype=dtype.str, astype="<i4")],
            [wrapped.Quantize(digits=1, dtype=dtype.str)],
        ]
    elif dtype.kind in "iu":
        filters += [[wrapped.Delta(dtype=dtype.str)]]
    elif dtype.kind == "b":
        filters += [[wrapped.PackBits()]]
    filters = one_of(rng, *filters)
    # zarr hands a filter big-endian values as if they were little-endian.
    is_plain = all(isinstance(codec, codecs.TransposeCodec) for codec in filters)
    serializer = codecs.BytesCodec(endian=one_of(rng, "little", "big") if is_plain else "little")
    compressors = one_of(
        rng,
        [],
        [codecs.ZstdCodec()],
        [codecs.ZstdCodec(checksum=True), codecs.Crc32cCodec()],
        [codecs.Crc32cCodec(), codecs.BloscCodec(shuffle="bitshuffle")],
        [codecs.BloscCodec(cname="lz4")],
        [codecs.GzipCodec()],
        [wrapped.LZ4()],
        [wrapped.LZMA(**RAW_LZMA)],
        [wrapped.Adler32(), wrapped.Zlib()],
    )
    options = {"filters": filters, "serializer": serializer, "compressors": compressors}
    larger = tuple((chunks * rng.integers(1, 4, len(chunks))).tolist())
    location = one_of(rng, "start", "end")
    inside = codecs.ShardingCodec(chunk_shape=chunks, codecs=[*filters, serializer, *compressors])
    return one_of(
        rng,
        options,
        options | {"shards": {"shape": larger, "index_location": location}},
        options | {"shards": larger},
        # A shard that is compressed as a whole, and shards within shards.
        {"serializer": inside, "chunks": larger, "compressors": [codecs.GzipCodec()]},
        {"serializer": inside, "chunks": larger, "compressors": None, "shards": larger},
    )


@pytest.mark.parametrize("seed", range(90))
def test_rows_equal_those_that_zarr_reads(tmp_path, seed):
    rng = np.random.default_rng(seed)
    zarr_format = 3 if seed % 3 else 2
    dtypes = ["?", "u1", "<i4", "<f4", "<f8", "<c8", *([">f4", ">i8"] * (zarr_format == 2))]
    dtype = np.dtype(one_of(rng, *dtypes))
    shape = (int(rng.integers(8, 20)), *rng.integers(1, 5, rng.integers(3)).tolist())
    chunks = (int(rng.integers(2, 7)), *(int(rng.integers(n // 2 or 1, n + 2)) for n in shape[1:]))
    values = (rng.uniform(0, 99, shape) * rng.integers(0, 2, shape)).astype(dtype)
    fill = dtype.type(rng.integers(2))
    values[3:8] = fill
    with warnings.catch_warnings(action="ignore"):
        group = zarr.open_group(tmp_path / "z", mode="w", zarr_format=zarr_format)
        is_2 = zarr_format == 2
        options = format_2_options(rng, dtype) if is_2 else format_3_options(rng, dtype, chunks)
        options = {"chunks": chunks, "fill_value": fill} | options
        expected = group.create_array("x", data=values, **options)[...]
    path, packing = tmp_path / "z", one_of(rng, None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if packing is not None:
        path = zipped(path, tmp_path / "z.zip", packing)

    array = Hierarchy(Location(path), roots=["x"]).array("x")
    for start, stop in [(0, shape[0]), (0, 5), (5, shape[0])]:
        stored = array.rows(start, stop, Fill.ALWAYS)
        assert stored.dtype == dtype
        np.testing.assert_array_equal(stored.load(), expected[start:stop])
        rows = np.unique(rng.integers(0, stop - start, 5))
        copy = pickle.loads(pickle.dumps(stored))
        np.testing.assert_array_equal(copy.take(rows), expected[start + rows])


def test_an_array_is_made_again_from_plain_arguments(tmp_path):
    values = np.arange(1.0, 25).reshape(12, 2)
    write_buffer(tmp_path, {"x": values}, [12], 2, zarr_format=3, shards=(6, 2))

    def again(value):
        if type(value) in NAMES:
            return type(value)(*map(again, arguments(value)))
        if isinstance(value, dict):
            return json.loads(json.dumps(value))
        if type(value) is tuple:
            return tuple(map(again, value))
        assert isinstance(value, int | File | np.ndarray)
        return value

    stored = Hierarchy(Location(tmp_path)).array("data/x").rows(3, 11, Fill.NEVER)
    np.testing.assert_array_equal(again(stored).load(), values[3:11])


@pytest.fixture
def sharded(tmp_path):
    values = np.random.default_rng(0).normal(size=(16, 4))
    write_buffer(tmp_path, {"action": values}, [8, 8], 2, zarr_format=3, shards=(8, 4))
    return tmp_path, values


def test_a_row_costs_one_chunk_of_its_shard(sharded, monkeypatch):
    source = jaxtraj.StepSource(load(sharded[0], cache="none"))
    shapes, decode = [], ChunkCodec.decode

    def counted(*arguments):
        values = decode(*arguments)
        shapes.append(values.shape)
        return values

    monkeypatch.setattr(ChunkCodec, "decode", counted)
    np.testing.assert_array_equal(source[11]["action"], sharded[1][11])
    assert shapes == [(2, 4)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: data[40:],
        lambda data: data[:-30] + b"\xff" * 16 + data[-14:],
        lambda data: bytes(8) + data[8:],
    ],
)
def test_a_damaged_shard_costs_only_its_episode(sharded, damage):
    folder, values = sharded
    shard = folder / "data/action/c/1/0"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(jaxtraj.FormatError, match="'episode_1', key 'action': chunk 'c/1/0'"):
        load(folder)
    with pytest.warns(UserWarning, match="Skipped 1 "):
        np.testing.assert_array_equal(load(folder, on_error="skip").steps()["action"], values[:8])


@pytest.mark.parametrize("name", ["blosc", "zstd", "lz4"])
@pytest.mark.parametrize("rows", [39, 40, 41])
def test_a_chunk_of_another_size_never_leaves_old_memory(tmp_path, name, rows):
    values = np.arange(1.0, 42)
    write_buffer(tmp_path, {"action": values[:40]}, [40], 40, compressors={"id": name})
    codec = numcodecs.get_codec({"id": name})
    (tmp_path / "data/action/0").write_bytes(codec.encode(values[:rows]))
    if rows == 40:
        np.testing.assert_array_equal(load(tmp_path)[0]["action"], values[:40])
    else:
        with pytest.raises(jaxtraj.FormatError, match=f"holds {8 * rows} bytes"):
            load(tmp_path)
