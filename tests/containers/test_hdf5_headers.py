"""Our parser of HDF5's object headers, against h5py."""

import contextlib
import os
from unittest import mock

import h5py
import numpy as np
import pytest

from jaxtraj import FormatError
from jaxtraj._arrays.array import Array
from jaxtraj._containers.hdf5 import store as hdf5_store
from jaxtraj._containers.hdf5.headers import Headers
from jaxtraj._containers.hdf5.store import HDF5Store
from jaxtraj._io.locations import Location

DTYPES = ("?", "u1", "<i2", ">i4", "<i8", "<f2", "<f4", ">f8")
ATTRIBUTES = {"id": 3, "seed": np.uint64(2**63 + 1), "mean": -0.25, "a_longer_name": np.int32(-7)}
ATTRIBUTES |= {"success": True, "task": "lève le cube", "byte": np.uint8(200)}


def write(path, seed=0, count=24, file_options=None, ordered=False, **options):
    rng, written = np.random.default_rng(seed), {}
    with h5py.File(path, "w", **(file_options or {})) as file:
        group = file.create_group("episode", track_order=ordered)
        for number in range(count):
            shape = tuple(rng.integers(1, 9, rng.integers(1, 4)).tolist())
            name = f"{rng.choice(['', 'inner/', 'inner/déep/'])}array_{number}"
            written[name] = rng.integers(0, 100, shape).astype(DTYPES[number % len(DTYPES)])
            chunks = shape if number % 3 else tuple(rng.integers(1, np.add(shape, 1)).tolist())
            chunks = None if number % 5 == 1 else chunks
            group.create_dataset(name, data=written[name], chunks=chunks, **options)
        group.attrs.update(ATTRIBUTES)
    return written


def read_with_h5py(path):
    with mock.patch.object(Headers, "of", return_value=None):
        return read(path)


def read(path):
    with contextlib.closing(HDF5Store(Location(path))) as store:
        arrays = store.arrays("episode", {}, lambda path: True)
        values = {p: a.load() if isinstance(a, Array) else None for p, a in arrays.items()}
        return values, store.attributes("episode")


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}, {"count": 500}],
)
def test_plain_files_are_read_without_h5py(tmp_path, seed, options, count_calls):
    written = write(tmp_path / "f.h5", seed, **options)
    order = list(read_with_h5py(tmp_path / "f.h5")[0])
    opened = [count_calls(module, "open") for module in (h5py.h5o, h5py.h5g, h5py.h5d)]
    values, attributes = read(tmp_path / "f.h5")
    assert not any(opened)
    assert_equal(values, written)
    assert (list(values), attributes) == (order, ATTRIBUTES)


def test_plain_datasets_in_a_newer_kind_of_group_are_not_opened(tmp_path, count_calls):
    written = write(tmp_path / "f.h5", ordered=True)
    order = list(read_with_h5py(tmp_path / "f.h5")[0])
    described_by_h5py = count_calls(hdf5_store, "from_h5py")
    values, _ = read(tmp_path / "f.h5")
    assert not described_by_h5py
    assert_equal(values, written)
    assert list(values) == order


@pytest.mark.parametrize(
    "options",
    [
        {"file_options": {"libver": "latest"}},
        {"file_options": {"userblock_size": 512}},
        {"fletcher32": True},
        {"shuffle": True},
    ],
)
def test_other_files_give_the_same(tmp_path, options):
    written = write(tmp_path / "f.h5", **options)
    values, attributes = read(tmp_path / "f.h5")
    assert_equal(values, written)
    assert attributes == ATTRIBUTES


def test_links_text_and_unwritten_chunks(tmp_path):
    written = write(path := tmp_path / "f.h5", count=2)
    with h5py.File(path, "a") as file:
        group = file["episode"]
        group.create_dataset("unwritten", (4,), "i4", chunks=(4,), fillvalue=5)
        group.create_dataset("blank", (4,), "i4", fillvalue=6)
        group.create_dataset("half", (4,), "i4", chunks=(2,), fillvalue=5)[:2] = 1
        group.create_dataset("shrunk", data=np.arange(6), chunks=(6,)).resize((4,))
        group.create_dataset("many_chunks", data=np.arange(300), chunks=(1,))
        group["text"] = ["a", "b"]
        group.attrs.update({"name": "first", "goal": [1, 2]})
    written |= {"unwritten": np.int32([5] * 4), "half": np.int32([1, 1, 5, 5])}
    written |= {"shrunk": np.arange(4), "many_chunks": np.arange(300)}
    written["blank"] = np.int32([6] * 4)
    written["text"] = np.array(["a", "b"], object)
    values, attributes = read(path)
    assert_equal(values, written)
    assert attributes == ATTRIBUTES | {"name": "first", "goal": [1, 2]}
    with h5py.File(path, "a") as file:
        file["episode/link"] = h5py.SoftLink("/episode/half")
    assert_equal(read(path)[0], written | {"link": written["half"]})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"ordered": True}, {"compression": 4, "shuffle": True}])
def test_an_altered_header_never_gives_other_values_than_hdf5_does(tmp_path, options):
    write(path := tmp_path / "f.h5", count=4, **options)
    intact, rng, compared = np.fromfile(path, np.uint8), np.random.default_rng(0), 0
    for at in rng.choice(np.flatnonzero(intact), int(os.environ.get("JAXTRAJ_TEST_TRIALS", 150))):
        data = intact.copy()
        data[at] ^= 1 << int(rng.integers(8))
        data.tofile(path)
        try:
            values, attributes = read(path)
            reference, their_attributes = read_with_h5py(path)
        except FormatError:
            continue
        readable = {name: array for name, array in reference.items() if array is not None}
        assert_equal({name: values[name] for name in readable}, readable)
        np.testing.assert_equal(attributes, their_attributes)
        compared += 1
    assert compared > 20
