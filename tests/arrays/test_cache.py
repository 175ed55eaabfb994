"""The cache policy, and the disk cache's life cycle."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import warnings

import h5py
import jax
import numpy as np
import pytest
from helpers import assert_same, assert_whole, load
from samples import write_sample
from samples.maniskill import write as write_maniskill

import jaxtraj
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._io import disk_cache as entries

RGB = "obs/camera/rgb"


@pytest.fixture
def sample(tmp_path):
    return write_sample("maniskill.h5", tmp_path)


@pytest.fixture
def reads(before_reads):
    """The large keys that are read from the dataset."""
    keys = set()
    before_reads(lambda array, rows: keys.update([array.key] * array.is_large))
    return keys


@pytest.mark.slow
def test_auto_takes_ram_then_a_built_cache_then_streams(sample, cache_folder):
    assert load(sample.path).cache == load(sample.path, max_memory="1MB").cache == "all"
    with pytest.warns(UserWarning, match=r"decoded for every batch.*disk.*785\.7 kB") as caught:
        assert load(sample.path, max_memory="0.5 MB").cache == "low_dim"
    assert len(caught) == 1 and not list(cache_folder.iterdir())
    load(sample.path, cache="disk")
    episodes = load(sample.path, max_memory=1000)
    assert episodes.cache == "disk"
    assert_whole(episodes, sample)


def test_auto_streams_plain_bytes_without_a_warning(tmp_path):
    assert load(write_sample("robomimic.hdf5", tmp_path).path, max_memory=0).cache == "low_dim"


@pytest.mark.parametrize("cache", ["none", None])
def test_none_warns(sample, cache):
    with pytest.warns(UserWarning, match="slow"):
        assert jaxtraj.load(sample.path, cache=cache).cache == "none"


def test_what_cannot_fit_is_refused_before_reading(sample, reads, limits):
    with pytest.raises(MemoryError, match=r"needs 79\d\.\d kB.*100.0 kB.*depth.*'disk'"):
        load(sample.path, cache="all", max_memory="100kB")
    streamed = load(sample.path, cache="low_dim")
    limits(always_fits_bytes=0, free_memory=lambda: 100_000)

    for refused in (
        lambda: load(sample.path, cache="all"),
        streamed.steps,
        lambda: jax.tree.leaves(streamed),
    ):
        with pytest.raises(jaxtraj.JaxtrajError, match="may use only 100.0 kB"):
            refused()
    assert not reads


def test_reshaping_reads_no_large_leaf(sample, reads):
    episodes = load(sample.path, cache="low_dim", keys=["*", "next_obs", "goal_obs"])
    episodes = episodes.derive("fast", lambda e, _: e["action"][:, 0] > 0, keys="action")
    episodes = jaxtraj.concat(episodes.filter(success=True).trim(1).split(0.3))
    repr(episodes), episodes.spec, jaxtraj.EpisodeSource(episodes.select({"x": RGB}))
    jaxtraj.batches(jaxtraj.StepSource(episodes, anchors="fast"), 4)
    assert not reads


def test_reopening_decodes_nothing_and_leaves_are_cached_one_by_one(sample, reads):
    load(sample.path, cache="disk", keys=RGB)
    reads.clear()
    assert_whole(load(sample.path, cache="disk"), sample)
    assert reads == {"obs/camera/depth"}
    reads.clear()
    source = jaxtraj.StepSource(load(sample.path, cache="disk", keys=["*", "next_obs"]))
    pickle.loads(pickle.dumps(source)).take([0, 9])
    assert not reads


def test_other_options_get_other_entries(sample):
    load(sample.path, cache="disk")
    assert (
        load(sample.path, cache="disk", dtypes={RGB: "i2"}).spec["obs"]["camera"]["rgb"].dtype
        == np.int16
    )
    for number in (2, 3):
        episodes = load(sample.path, cache="disk", where=lambda m, n=number: m["id"] == n)
        assert_same(episodes[0], sample.episodes[number])


def test_a_rewritten_dataset_replaces_its_stale_entries(sample, cache_folder):
    load(sample.path, cache="disk")
    before = sorted(cache_folder.glob("*/data.bin"))
    times = sample.path.stat()
    sample = write_maniskill(sample.path, np.random.default_rng(1))
    os.utime(sample.path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_whole(load(sample.path, cache="disk"), sample)
    assert sorted(cache_folder.glob("*/data.bin")) == before


def overwrite(path):
    with path.open("r+b") as stream:
        stream.seek(5000)
        stream.write(b"rot")


def rot(path):
    times = path.stat()
    overwrite(path)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def spoil_the_header(path):
    path.write_bytes(path.read_bytes().replace(b'"about"', b'"other"'))


def other_version(path):
    with path.open("r+b") as stream:
        stream.seek(16)
        stream.write(bytes(8))


@pytest.mark.parametrize(
    "spoil",
    [
        overwrite,
        rot,
        lambda path: os.truncate(path, 100),
        os.unlink,
        spoil_the_header,
        other_version,
    ],
)
def test_a_damaged_entry_is_rebuilt(sample, cache_folder, reads, spoil):
    load(sample.path, cache="disk")
    for path in cache_folder.glob("*/data.bin"):
        spoil(path)
    reads.clear()
    assert_whole(load(sample.path, cache="disk"), sample)
    assert len(reads) == 2


def test_an_entry_outlasts_its_notes_and_a_touch_of_the_dataset(sample, cache_folder, reads):
    load(sample.path, cache="disk")
    for path in cache_folder.glob("*/checked.json"):
        path.write_text("{")
    os.utime(sample.path, (1e9, 1e9))
    reads.clear()
    assert_whole(load(sample.path, cache="disk"), sample)
    assert not reads


def test_an_earlier_versions_entry_is_listed_and_replaced(sample, cache_folder):
    load(sample.path, cache="disk", keys=RGB)
    [path] = cache_folder.glob("*/data.bin")
    path.write_bytes(bytes(5000))
    about = {"dataset": str(sample.path), "label": "old"}
    path.with_name("entry.json").write_text(json.dumps({"jaxtraj_cache": 2, "about": about}))
    assert [entry.label for entry in entries.list_entries()] == ["old"]
    assert_whole(load(sample.path, cache="disk"), sample)
    assert sorted(os.listdir(path.parent)) == ["checked.json", "data.bin"]


def test_a_copied_cache_folder_is_checked_and_used(sample, cache_folder, reads, monkeypatch):
    load(sample.path, cache="disk")
    copy = shutil.copytree(cache_folder, sample.path.parent / "copy", copy_function=shutil.copy)
    monkeypatch.setenv("JAXTRAJ_CACHE_DIR", str(copy))
    reads.clear()
    assert_whole(load(sample.path, cache="disk"), sample)
    assert not reads


def test_an_entry_that_goes_while_in_use_does_no_harm(sample, cache_folder):
    episodes = load(sample.path, cache="disk")
    pickled = pickle.dumps(episodes)
    os.truncate(next(cache_folder.glob("*/data.bin")), 0)
    with pytest.raises(jaxtraj.JaxtrajError, match="truncated while in use"):
        jaxtraj.StepSource(episodes).take([50])
    shutil.rmtree(cache_folder)
    with pytest.warns(UserWarning, match="worker process, reads 'obs/camera/depth'.*gone"):
        worker = pickle.loads(pickled)
    assert worker.cache == "low_dim"
    assert_whole(worker, sample)


def test_a_worker_that_streams_what_its_parent_holds_warns(sample):
    with pytest.warns(UserWarning, match="had in RAM.*cache='disk'"):
        pickle.loads(pickle.dumps(load(sample.path, cache="all")))
    with warnings.catch_warnings(action="error"):
        for cache in ("disk", "low_dim"):
            assert pickle.loads(pickle.dumps(load(sample.path, cache=cache)[3:])).cache == cache


def test_lack_of_room_is_reported_before_the_work(sample, monkeypatch, reads):
    usage = shutil.disk_usage(sample.path)._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="needs 785.7 kB.*500.0 kB free.*JAXTRAJ_CACHE_DIR"):
        load(sample.path, cache="disk")
    assert not reads


def test_a_disk_that_fills_up_leaves_nothing(sample, monkeypatch, cache_folder):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(jaxtraj.JaxtrajError, match="No space left"):
        load(sample.path, cache="disk")
    assert not list(entries.list_entries())


BUILDER = """
import os, sys, time, jaxtraj
from jaxtraj._arrays.streamed import StreamedArray
read = StreamedArray.read
def slow_read(column, rows, out, *more):
    print("decoding", flush=True)
    if sys.argv[2] == "die":
        os._exit(9)
    time.sleep(1)
    read(column, rows, out, *more)
StreamedArray.read = slow_read
episodes = jaxtraj.load(sys.argv[1], keys="obs/camera/rgb", cache="disk")
print(episodes.steps()["obs"]["camera"]["rgb"].sum())
"""


@pytest.mark.slow
def test_after_a_kill_several_processes_build_it_once(sample):
    def start(fate):
        command = [sys.executable, "-c", BUILDER, sample.path, fate]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    assert start("die").communicate()[0] == "decoding\n"
    assert [entry.dataset for entry in entries.list_entries()] == [None]
    lines = [line for p in [start("live"), start("live")] for line in p.communicate()[0].split()]
    total = str(sum(int(episode[RGB].sum()) for episode in sample.episodes))
    assert sorted(lines) == [total, total, "decoding"]
    assert [entry.label for entry in entries.list_entries()] == [RGB]


def test_long_episodes_are_cached_in_bounded_pieces(sample, monkeypatch, limits):

    sizes, take = [], StreamedArray.take
    limits(fill_block_bytes=20_000)
    monkeypatch.setattr(
        StreamedArray, "take", lambda c, rows: sizes.append(len(rows)) or take(c, rows)
    )
    assert_whole(load(sample.path, cache="disk"), sample)
    assert max(sizes) <= 4


def test_types_that_numpy_spells_alike_get_entries_of_their_own(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["traj_0/actions"] = np.full((2, 5000), 1.5)
        file["traj_0/obs"] = np.full(3, 600.0)
    for dtype in (jax.numpy.float8_e4m3fn, jax.numpy.float8_e4m3fnuz):
        episodes = load(tmp_path / "a.h5", dtypes={"action": dtype}, cache="disk")
        assert (episodes[0]["action"] == 1.5).all()
        with pytest.raises(jaxtraj.FormatError, match="600.0 does not fit"):
            load(tmp_path / "a.h5", dtypes={"obs": dtype})


@pytest.mark.slow
def test_a_file_that_the_user_is_editing_is_not_served_from_the_cache(sample):
    with h5py.File(sample.path, "r+") as own:
        frames = own[f"traj_0/{RGB}"]
        for value in (7, 8):
            frames[0] = value
            assert (load(sample.path, cache="disk")[0]["obs"]["camera"]["rgb"][0] == value).all()


@pytest.mark.filterwarnings("ignore:Skipped 1")
def test_skipping_the_same_damage_again_decodes_nothing(sample, reads):
    with h5py.File(sample.path) as file:
        offset = file[f"traj_1/{RGB}"].id.get_chunk_info(0).byte_offset
    with sample.path.open("r+b") as stream:
        stream.seek(offset + 20)
        stream.write(b"damage")
    load(sample.path, cache="disk", on_error="skip")
    reads.clear()
    for cache in ("disk", "auto"):
        episodes = load(sample.path, cache=cache, on_error="skip", max_memory=0)
        assert (len(episodes), episodes.cache, reads) == (10, "disk", set())


def test_two_like_datasets_in_another_order_get_another_entry(tmp_path):
    from samples.lerobot import stored_episodes, write_dataset

    episodes = stored_episodes(np.random.default_rng(0), cameras=["front"])
    darker = [{k: v // 2 if "images" in k else v for k, v in e.items()} for e in episodes]
    paths = [tmp_path / "a", tmp_path / "b"]
    for path, own in zip(paths, (episodes, darker)):
        write_dataset(path, own)
    for order in (paths, paths[::-1]):
        assert_same(load(order, cache="disk").steps(), load(order, cache="all").steps())
