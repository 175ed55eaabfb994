"""`index=` and `stream=`, for every format: the same episodes, and never stale ones."""

import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
from helpers import ROOT, assert_same, flat, load
from samples import write_sample, writers

import jaxtraj
from jaxtraj._formats import READERS
from jaxtraj._load import index as index_file


@pytest.fixture(scope="module", params=sorted(writers()))
def sample(request, tmp_path_factory):
    return write_sample(request.param, tmp_path_factory.mktemp("data"))


@pytest.fixture
def index(tmp_path):
    return tmp_path / "kept" / "demo.index"


@pytest.fixture
def demo(tmp_path):
    (tmp_path / "data").mkdir()
    return write_sample("maniskill.h5", tmp_path / "data").path


@pytest.fixture
def listings(monkeypatch):
    """Grows whenever a reader lists a dataset, which a load from an index never does."""
    calls = []
    for reader in READERS:
        monkeypatch.setattr(
            reader, "listing", lambda self, own=reader.listing: calls.append(self) or own(self)
        )
    return calls


def assert_alike(found, expected):
    assert (found.paths, found.tasks, found.cache) == (
        expected.paths,
        expected.tasks,
        expected.cache,
    )
    assert repr(found.meta) == repr(expected.meta) and repr(found.info) == repr(expected.info)
    assert_same(found.steps(), expected.steps())
    assert repr(jaxtraj.StepSource(found)) == repr(jaxtraj.StepSource(expected))


def assert_rebuilt(path, index, why, **arguments):
    with pytest.warns(UserWarning, match=f"index .* does not fit: .*{why}"):
        episodes = load(path, index=index, **arguments)
    assert_alike(episodes, load(path, **arguments))
    assert_alike(load(path, index=index, **arguments), episodes)


@pytest.mark.parametrize("arguments", [{}, {"stream": True}, {"cache": "disk"}])
def test_an_index_gives_what_a_load_gives(sample, index, listings, arguments):
    arguments = arguments | {"keys": ["*", "step_id", "goal_obs"]}
    expected = load(sample.path, **arguments)
    assert_alike(load(sample.path, index=index, **arguments), expected)
    listings.clear()
    episodes = load(sample.path, index=index, **arguments)
    assert not listings
    assert_alike(episodes, expected)
    assert_same(pickle.loads(pickle.dumps(episodes[[2, 0]])).steps(), expected[[2, 0]].steps())


def test_streaming_gives_the_same_values(sample):
    episodes = load(sample.path, stream=True)
    assert episodes.cache == "low_dim"
    assert_same(episodes.steps(), load(sample.path).steps())


def test_an_index_holds_for_a_copy_elsewhere(sample, index, listings, tmp_path):
    arguments = {"resize": {"obs": (40, 36)}, "cache": "low_dim"}
    for folder in ("first", "second"):
        shutil.copytree(sample.path.parent, tmp_path / folder, copy_function=shutil.copy)
    load(tmp_path / "first" / sample.path.name, index=index, **arguments)
    shutil.rmtree(tmp_path / "first")
    listings.clear()
    episodes = load(copy := tmp_path / "second" / sample.path.name, index=index, **arguments)
    assert not listings
    assert_alike(episodes, load(copy, **arguments))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stream", [False, True])
def test_no_changed_byte_gives_a_sample_that_a_load_would_not(sample, index, tmp_path, stream):
    """Even with the file's size and time as they were."""

    def outcome(**arguments):
        try:
            episodes = load(path, stream=stream, cache="low_dim", **arguments)
            return repr(episodes.meta), {p: v.tobytes() for p, v in flat(episodes.steps()).items()}
        except (jaxtraj.JaxtrajError, ValueError) as error:
            return type(error)

    path = shutil.copytree(sample.path.parent, tmp_path / "data") / sample.path.name
    files = sorted(file for file in path.parent.rglob("*") if file.is_file())
    rng = np.random.default_rng(0)
    load(path, stream=stream, cache="low_dim", index=index)
    built = index.read_bytes()
    for file in rng.choice(files, 3):
        data, times = bytearray(file.read_bytes()), file.stat()
        at = int(rng.integers(len(data)))
        file.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert outcome(index=index) == outcome()
        file.write_bytes(data)
        index.write_bytes(built)


def test_an_edit_in_place_is_noticed(demo, index):
    load(demo, index=index)
    times = demo.stat()
    with h5py.File(demo, "r+") as file:
        file["traj_3/actions"][0] = 99
    os.utime(demo, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert demo.stat().st_size == times.st_size
    assert_rebuilt(demo, index, "other content")


def test_hdf5_that_is_too_large_to_compare_must_be_untouched(demo, index, listings, limits):
    limits(fingerprint_opaque_bytes=1000)
    for _ in range(2):
        load(demo, index=index)
    assert len(listings) == 1
    shutil.copy2(demo, demo.with_name("copy")).replace(demo)
    assert_rebuilt(demo, index, "too large to compare")


def test_a_link_that_leads_to_another_sidecar(demo, index, tmp_path):
    other = shutil.copytree(demo.parent, tmp_path / "other") / demo.name
    sidecar = other.with_suffix(".json")
    sidecar.write_text(sidecar.read_text().replace("PickCube", "PullCube"))
    (link := tmp_path / "current.h5").symlink_to(demo)
    load(link, index=index)
    link.unlink()
    link.symlink_to(other)
    assert_rebuilt(link, index, "leads elsewhere")


@pytest.mark.filterwarnings("ignore:Skipped 1")
def test_a_file_that_has_become_readable(tmp_path, index, monkeypatch):
    folder = write_sample("aloha_dataset", tmp_path).path
    closed, access = str(max(folder.glob("*.hdf5"))), os.access
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: path != closed and access(path, mode))
        assert len(load(folder, index=index, on_error="skip").info["skipped"]) == 1
    assert_rebuilt(folder, index, "permissions", on_error="skip")


def test_the_first_loads_warnings_are_given_again(demo, index):
    with h5py.File(demo, "r+") as file:
        file["traj_0/obs/pose"] = np.zeros(3, [("x", "f4")])
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"^{demo}: left out 'obs/pose'") as said:
            load(demo, index=index)
        assert len(said) == 1


def test_a_budget_that_nothing_fits(demo, index):
    with pytest.raises(MemoryError, match="max_memory"):
        load(demo, keys="action", index=index, cache="all", max_memory=1)


def test_files_that_come_and_go(tmp_path, index):
    folder = write_sample("aloha_dataset", tmp_path).path
    count = len(load(folder, index=index))
    first = min(folder.glob("*.hdf5"))
    (folder / ".DS_Store").touch()
    load(folder, index=index)
    shutil.copy(first, folder / "episode_99.hdf5")
    assert_rebuilt(folder, index, "holds other files")
    assert len(load(folder, index=index)) == count + 1
    first.unlink()
    assert_rebuilt(folder, index, "holds other files")


def test_a_sidecar_that_appears(demo, index):
    sidecar = demo.with_suffix(".json").rename(index.parent.parent / "away")
    load(demo, index=index)
    sidecar.rename(demo.with_suffix(".json"))
    assert_rebuilt(demo, index, "has appeared")


@pytest.mark.parametrize("name", ["demo.index", "new/demo.index"])
def test_an_index_may_lie_in_the_dataset_beside_a_log(demo, listings, name, tmp_path):
    (link := tmp_path / "link").symlink_to(demo.parent)
    for turn in range(2):
        (demo.parent / "train.log").write_text("step\n" * (turn + 1))
        load(link, index=demo.parent / name)
    assert len(listings) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        {"keys": "action"},
        {"exclude": "reward"},
        {"success_only": True},
        {"limit": 3},
        {"where": lambda meta: meta["length"] > 4},
        {"dtypes": {"action": "float16"}},
        {"resize": {"obs": (40, 40)}},
        {"on_error": "skip"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_other_arguments_rebuild_it(demo, index, arguments):
    load(demo, index=index)
    assert_rebuilt(demo, index, f"another `{next(iter(arguments))}`", **arguments)


def test_where_is_asked_again(demo, index, listings):
    load(demo, index=index, where=lambda meta: meta["length"] > 4)
    load(demo, index=index, where=lambda meta: meta["length"] >= 5)
    assert len(listings) == 1
    assert_rebuilt(demo, index, "`where` now chooses", where=lambda meta: meta["length"] > 6)


def test_an_index_that_checked_less_does_not_stand_in(demo, index, listings):
    load(demo, index=index, stream=True)
    assert_rebuilt(demo, index, "stream=True")
    listings.clear()
    load(demo, index=index, stream=True)
    assert not listings


@pytest.mark.slow
def test_any_damage_rebuilds_it(demo, index):
    load(demo, index=index)
    data = index.read_bytes()
    for at in np.random.default_rng(0).integers(24, len(data), 12):
        index.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert_rebuilt(demo, index, "damaged")
    for size in (16, 60, len(data) - 1):
        index.write_bytes(data[:size])
        assert_rebuilt(demo, index, "damaged")
    index.write_bytes(data[:24].ljust(len(data), b"\0"))
    assert_rebuilt(demo, index, "damaged")


def test_another_version_is_rebuilt(demo, index, monkeypatch):
    load(demo, index=index)
    monkeypatch.setattr(index_file, "INDEX_VERSION", index_file.INDEX_VERSION + 1)
    assert_rebuilt(demo, index, "has version")


def test_what_is_not_an_index_is_never_replaced(demo):
    before = demo.read_bytes()
    for path in (demo, demo.parent):
        with pytest.raises(OSError, match="is not an index"):
            load(demo, index=path)
    assert demo.read_bytes() == before


def test_a_full_disk_leaves_the_old_index(demo, index, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    load(demo, index=index)
    before = index.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="does not fit"), pytest.raises(OSError, match="No space"):
        load(demo, index=index, limit=2)
    assert list(index.parent.iterdir()) == [index] and index.read_bytes() == before


def test_what_was_skipped_is_said_again(demo, index):
    with h5py.File(demo, "r+") as file:
        del file["traj_2/obs/camera/rgb"]
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped 1.*\n.*traj_2"):
            assert len(load(demo, index=index, on_error="skip")) == 10


@pytest.fixture
def long_demo(tmp_path):
    values = np.random.default_rng(0).random((60_000, 7), np.float32)
    with h5py.File(tmp_path / "long.h5", "w") as file:
        for number, own in enumerate(np.split(values, 20)):
            file[f"traj_{number}/actions"], file[f"traj_{number}/obs"] = own, own[:, 0]
    return tmp_path / "long.h5", values


def test_small_leaves_beyond_the_budget_are_read_from_the_index(long_demo, index):
    import tracemalloc

    path, values = long_demo
    load(path, index=index)
    tracemalloc.start()
    episodes = load(path, index=index, max_memory="300kB")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert episodes.cache == "low_dim" and 240_000 < held < values.nbytes / 3
    source = jaxtraj.WindowSource(episodes, {"action": range(3)})
    pickled, rows = pickle.dumps(source), np.random.default_rng(1).integers(0, 2990, 3000) + 3000
    assert len(pickled) < values.nbytes / 3
    for copy in (source, pickle.loads(pickled)):
        np.testing.assert_array_equal(
            copy.take(rows)["action"], values[rows[:, None] + np.arange(3)]
        )
    with pytest.raises(MemoryError, match="`max_memory` is 300.0 kB"):
        load(path, index=index, max_memory="300kB", cache="all")


@pytest.mark.parametrize("in_use", [False, True])
def test_damage_to_leaves_that_stay_in_the_index_is_an_error(long_demo, index, in_use):
    path, values = long_demo
    source = jaxtraj.StepSource(load(path, index=index, max_memory=0))
    np.testing.assert_array_equal(source[30_000]["action"], values[30_000])
    with index.open("r+b") as stream:
        stream.seek(index.read_bytes().index(values[30_000].tobytes()))
        stream.write(bytes(4))
    os.utime(index, (1, 1))  # Some clocks are coarse.
    if not in_use:
        source = jaxtraj.StepSource(load(path, index=index, max_memory=0))
    np.testing.assert_array_equal(source[5]["action"], values[5])
    with pytest.raises(OSError, match="demo.index is damaged"):
        source[30_000]


@pytest.mark.parametrize("cache", ["all", "disk"])
def test_stream_refuses_a_mode_that_reads_everything(demo, cache):
    with pytest.raises(ValueError, match="stream=True"):
        load(demo, stream=True, cache=cache)


# Written by `jaxtraj index RECORDING --stream --keys KEY -o tests/golden/NAME.index`.
GOLDEN = {
    "video": ("lerobot/v30_video", "obs"),
    "parquet": ("lerobot/v30_image", "obs/images"),
    "tfrecord": ("rlds/toy_rlds", "obs/image"),
    "zarr": ("zarr/dp_pusht.zarr.zip", "obs/img"),
    "hdf5": ("../../examples/data/pickcube_rgb.h5", "obs/sensor_data"),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_a_stored_index_of_this_version_is_still_understood(name, tmp_path, listings):
    """If not, raise `INDEX_VERSION` so that users' indexes are rebuilt, and write these again."""
    recording, key = GOLDEN[name]
    path = ROOT / "tests/recordings" / recording
    index = shutil.copy(ROOT / f"tests/golden/{name}.index", tmp_path)
    episodes = load(path, keys=key, stream=True, index=index)
    assert not listings
    assert_alike(episodes, load(path, keys=key, stream=True))
