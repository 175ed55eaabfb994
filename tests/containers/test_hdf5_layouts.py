"""Reading by offset against h5py, over layouts, filters, byte orders and user blocks."""

import contextlib
import os
import pickle
import threading
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, load, run_script

import jaxtraj
from jaxtraj._base.storable import arguments
from jaxtraj._containers.hdf5.store import HDF5Store
from jaxtraj._io.locations import Location

FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "gzip", "fletcher32": True},
    {"compression": "lzf"},
    {"shuffle": True},
    dict(hdf5plugin.Zstd()),
    dict(hdf5plugin.Blosc()),
]


def assert_reads_like_h5py(path, modes=CACHE_MODES):
    with h5py.File(path) as file:
        values = np.concatenate([file[f"traj_{n}/actions"][()] for n in range(len(file))])
    values = values.astype(values.dtype.newbyteorder("="))
    picks = np.random.default_rng(0).integers(0, len(values), 9)
    for cache in modes:
        episodes = load(path, keys="action", cache=cache)
        assert_same(episodes.steps(), {"action": values})
        assert_same(jaxtraj.StepSource(episodes).take(picks), {"action": values[picks]})


@pytest.mark.parametrize("seed", range(120))
def test_random_layouts(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = [(), (5,), (7, 3), (33, 35, 4), (3, 2, 6, 5), (70, 61, 1)][rng.integers(6)]
    dtype = rng.choice(["u1", "<i2", ">u2", "<f4", ">f8", "<f2", "?", "<i8", "<c8"])
    options = {
        "userblock_size": int(rng.choice([0, 512, 2048])),
        "libver": ["earliest", "latest"][seed % 2],
    }
    with h5py.File(tmp_path / "a.h5", "w", **options) as file:
        for number in range(3):
            full = (int(rng.integers(1, 14)), *shape)
            settings = dict(FILTERS[rng.choice(8, p=[0.25, 0.3, 0.2, *[0.05] * 5])])
            if settings or rng.random() < 0.6:
                whole_rows = rng.random() < 0.3
                sides = [n if whole_rows else int(rng.integers(n // 5 + 1, n + 1)) for n in shape]
                settings |= {
                    "chunks": (int(rng.integers(1, 16)), *sides),
                    "maxshape": (None, *shape),
                }
            values = rng.integers(0, 2 if dtype == "?" else 250, full).astype(dtype)
            file.create_dataset(f"traj_{number}/actions", data=values, **settings)
    assert_reads_like_h5py(tmp_path / "a.h5", ["all", "none"])


@pytest.mark.parametrize("userblock", [0, 512])
def test_unwritten_data_is_the_fill_value(tmp_path, userblock):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock) as file:
        file.create_dataset("traj_0/actions", (4, 2), "f4", fillvalue=7)
        for number, settings in enumerate([{}, {"compression": "gzip"}], 1):
            name = f"traj_{number}/actions"
            file.create_dataset(name, (6, 2), "f4", chunks=(2, 2), fillvalue=9, **settings)[2:4] = 1
    assert_reads_like_h5py(tmp_path / "a.h5")


def test_a_chunk_that_skipped_its_filter_and_compact_and_narrow_types(tmp_path):
    values = np.arange(8, dtype="i2").reshape(4, 2) - 3
    with h5py.File(tmp_path / "a.h5", "w") as file:
        skipped = file.create_dataset(
            "traj_0/actions", data=values, chunks=(2, 2), compression="gzip"
        )
        skipped.id.write_direct_chunk((2, 0), values[:2].tobytes(), filter_mask=1)
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("traj_1/actions", data=values, dcpl=compact)
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        twelve_bits.set_offset(3)
        space = h5py.h5s.create_simple(values.shape)
        narrow = h5py.h5d.create(file.create_group("traj_2").id, b"actions", twelve_bits, space)
        narrow.write(h5py.h5s.ALL, h5py.h5s.ALL, values)
    assert_reads_like_h5py(tmp_path / "a.h5")


@pytest.fixture
def linked(tmp_path):
    """A file whose three episodes lie in `far.h5`, each reached in another way."""
    values = np.random.default_rng(0).integers(1, 255, (3, 4, 5000), np.uint8)
    with h5py.File(tmp_path / "far.h5", "w") as file:
        file["plain"], file["source"] = values[0], values[2]
        file.create_dataset("episode/actions", data=values[1], compression="gzip")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["traj_0/actions"] = h5py.ExternalLink("far.h5", "plain")
        file["traj_1"] = h5py.ExternalLink("far.h5", "episode")
        layout = h5py.VirtualLayout(values[2].shape, np.uint8)
        layout[:] = h5py.VirtualSource("far.h5", "source", values[2].shape)
        file.create_virtual_dataset("traj_2/actions", layout)
    return tmp_path / "a.h5"


def test_external_links_and_virtual_datasets(linked):
    assert_reads_like_h5py(linked)
    assert load(linked, keys="action").steps()["action"].all()


def test_a_missing_linked_file_is_an_error_and_never_zeros(linked):
    episodes = load(linked, keys="action", cache="low_dim")
    linked.with_name("far.h5").unlink()
    for number in range(3):
        with pytest.raises(OSError, match=f"traj_{number}.*far.h5 was removed"):
            episodes[number]
    with pytest.raises(jaxtraj.FormatError, match="(?s)No episode.*far.h5"):
        load(linked, keys="action", on_error="skip")


def test_a_virtual_source_that_is_too_short_is_an_error(linked):
    with h5py.File(linked.with_name("far.h5"), "a") as file:
        del file["source"]
        file["source"] = np.ones((2, 5000), np.uint8)
    with pytest.raises(jaxtraj.FormatError, match="traj_2"):
        load(linked, keys="action")


@pytest.mark.slow
def test_a_missing_filter_names_the_package(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("traj_0/actions", data=np.ones((4, 5000)), **hdf5plugin.Zstd())
    source = jaxtraj.StepSource(load(tmp_path / "a.h5", keys="action", cache="low_dim"))
    (tmp_path / "source").write_bytes(pickle.dumps(source))
    script = """
        import pathlib, pickle, sys, jaxtraj
        sys.modules["hdf5plugin"] = None
        try:
            jaxtraj.load("a.h5", keys="action")
        except jaxtraj.FormatError as error:
            print(error)
        del sys.modules["hdf5plugin"]
        print(pickle.loads(pathlib.Path("source").read_bytes())[2]["action"].sum())
    """
    printed = run_script(tmp_path, script, cwd=tmp_path)
    assert "pip install hdf5plugin" in printed and "5000.0" in printed


@pytest.mark.parametrize("settings", [*FILTERS[:3], {"chunks": (1, 5000)}])
@pytest.mark.parametrize("has_preadv", [True, False])
def test_streaming_needs_neither_h5pys_lock_nor_preadv(tmp_path, monkeypatch, settings, has_preadv):
    values = np.random.default_rng(0).integers(0, 9, (200, 5000), np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("traj_0/actions", data=values, **settings)
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    source = jaxtraj.StepSource(load(tmp_path / "a.h5", keys="action", cache="low_dim"))
    picks, results = [150, 3, 3, 4], []
    reader = threading.Thread(target=lambda: results.append(source.take(picks)))
    with h5py._objects.phil:
        reader.start()
        reader.join(20)
        assert_same(results[0], {"action": values[picks]})


def test_each_needed_chunk_is_inflated_once_a_batch(tmp_path, monkeypatch):
    import deflate

    with h5py.File(tmp_path / "a.h5", "w") as file:
        frames = np.zeros((41, 5000), np.uint8)
        for key in ("obs/a", "obs/b"):
            file.create_dataset(f"traj_0/{key}", data=frames, chunks=(5, 2500), compression="gzip")
        file["traj_0/actions"] = np.zeros(40)
    episodes = load(tmp_path / "a.h5", keys=["obs/a", "next_obs"], cache="low_dim")
    calls, inflate = [], deflate.zlib_decompress
    monkeypatch.setattr(deflate, "zlib_decompress", lambda *a: calls.append(1) or inflate(*a))
    jaxtraj.WindowSource(episodes, {"obs": [-1, 0]}).take([1, 31, 2, 1, 32])
    assert len(calls) == 2 * 2


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    ("action", "obs"),
    [
        ("traj_0/actions", "traj_0/obs"),
        ("data/demo_0/actions", "data/demo_0/obs"),
        ("action", "observations"),
    ],
)
def test_rows_that_cannot_be_a_leaf_are_left_out_with_one_warning(tmp_path, libver, action, obs):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file[action], file[f"{obs}/q"], file[f"{obs}/one"] = np.ones((3, 2)), np.ones((3, 2)), 1
        file[f"{obs}/pose"] = np.zeros(3, [("x", "f4"), ("y", "f4")])
        file.create_dataset(f"{obs}/points", (3,), h5py.vlen_dtype("f4"))
        file.create_dataset(f"{obs}/blank", (3,), h5py.vlen_dtype("u1"))
        file.create_dataset(f"{obs}/packet", (3,), h5py.vlen_dtype("u1"))[0] = np.uint8([1, 2])
    with pytest.warns(UserWarning, match="left out") as caught:
        assert set(jaxtraj.load(tmp_path / "a.h5").paths) == {"action", "obs/q"}
    assert len(caught) == 1
    assert "left out 'obs/blank', 'obs/packet', 'obs/points', 'obs/pose'." in str(caught[0].message)
    for key in ("obs/pose", "obs/points", "obs/packet"):
        with pytest.raises(jaxtraj.FormatError, match=f"{key}.*not numbers of one shape"):
            jaxtraj.load(tmp_path / "a.h5", keys=key)


def test_compound_actions_do_not_hide_the_other_keys(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["traj_0/actions"] = np.zeros(3, [("x", "f4"), ("y", "f4")])
        file["traj_0/obs"], file["traj_0/rewards"] = np.ones((4, 2)), np.arange(3.0)
    with pytest.warns(UserWarning, match="left out 'action'"):
        assert jaxtraj.load(tmp_path / "a.h5").steps()["reward"].tolist() == [0, 1, 2]


def test_chains_of_links_lead_where_h5py_goes(tmp_path):
    (tmp_path / "far").mkdir()
    with h5py.File(tmp_path / "far/c.h5", "w") as file:
        file["deep/values"] = np.arange(6.0).reshape(3, 2)
    with h5py.File(tmp_path / "far/b.h5", "w") as file:
        file["group/own"], file["top"] = np.ones((2, 2)), np.zeros((4, 2))
        file["group/relative"], file["group/absolute"] = map(h5py.SoftLink, ["./own", "/top"])
        file["onward"] = h5py.ExternalLink("c.h5", "/deep")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["door"] = h5py.ExternalLink("far/b.h5", "/")
        for number, name in enumerate(["group/relative", "group/absolute", "onward/values"]):
            file[f"traj_{number}/actions"] = h5py.SoftLink(f"/door/{name}")
        expected = [file[f"traj_{number}/actions"][()] for number in range(3)]
    steps = load(tmp_path / "a.h5", keys="action").steps()
    assert_same(steps, {"action": np.concatenate(expected)})


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("settings", [*FILTERS[:5], {"chunks": (1, 50), "compression": "gzip"}])
def test_an_array_is_made_again_from_its_arguments(tmp_path, libver, settings):
    values = np.random.default_rng(0).integers(0, 9, (20, 500), np.int16)
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        file.create_dataset("values", data=values, **settings)
    with contextlib.closing(HDF5Store(Location(tmp_path / "a.h5"))) as store:
        array = store.arrays("", {}, lambda path: True)["values"]
    array.prepare()
    assert len(pickle.dumps(array)) < 1500
    np.testing.assert_array_equal(type(array)(*arguments(array)).load(), values)


@pytest.mark.parametrize("dtype", ["u1", ">i2", "<f4", "<c16"])
@pytest.mark.parametrize(("channels", "side"), [(3, 1), (3, 2), (4, 2), (4, 3), (3, 3)])
def test_windows_and_scattered_rows_of_chunks_that_cut_through_pixels(
    tmp_path, dtype, channels, side
):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 250, (23, 9, 10, channels)).astype(dtype)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("frames", data=values, chunks=(6, 4, 5, side), compression="gzip")
    with contextlib.closing(HDF5Store(Location(tmp_path / "a.h5"))) as store:
        array = store.arrays("", {}, lambda path: True)["frames"]
    for rows in (np.arange(5, 15), np.arange(22, 23), np.arange(1, 23, 2), np.r_[0:3, 11:14]):
        np.testing.assert_array_equal(array.take(rows), values[rows], strict=True)


@pytest.mark.parametrize("chunk_rows", [2, 4])
@pytest.mark.parametrize(("compression", "pack"), [(None, bytes), ("gzip", zlib.compress)])
def test_a_chunk_that_is_too_short_is_an_error(tmp_path, chunk_rows, compression, pack):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        settings = {"chunks": (chunk_rows, 5), "compression": compression}
        dataset = file.create_dataset("traj_0/actions", (4, 5), "u1", **settings)
        for row in range(0, 4, chunk_rows):
            dataset.id.write_direct_chunk((row, 0), pack(b"short"))
    with pytest.raises(jaxtraj.FormatError, match="traj_0.*chunk is shorter"):
        load(tmp_path / "a.h5", keys="action")
