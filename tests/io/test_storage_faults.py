"""A storage that fails, moves or is shared: right values or an `OSError`, none remembered."""

import errno
import itertools
import os
import pickle
import shutil
import sys
import threading
import warnings

import h5py
import numpy as np
import pytest
from builders.damage import damage_a_frame
from helpers import assert_same, assert_whole, load, run_script
from insides import set_limits, watch_reads
from samples import write_sample, writers

import jaxtraj
from jaxtraj._io import cache_file, faults
from jaxtraj._io import disk_cache as entries

RGB = "obs/camera/rgb"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's system calls")


@pytest.fixture(scope="module", params=sorted(writers()))
def any_sample(request, tmp_path_factory):
    return write_sample(request.param, tmp_path_factory.mktemp("data"))


@pytest.fixture
def sample(tmp_path):
    (tmp_path / "data").mkdir()
    return write_sample("maniskill.h5", tmp_path / "data")


def during_reads(monkeypatch, act):
    """Calls `act()` before each read of a large leaf."""
    watch_reads(monkeypatch, lambda array, rows: array.is_large and act())


class Flaky:
    """Makes the calls on a dataset's files fail with EIO, from the `first` to before the `stop`."""

    def __init__(self, monkeypatch, folder):
        self.calls, self.first, self.stop = 0, 0, 0
        set_limits(monkeypatch, retry_pauses=(0, 0, 0))
        for name in ("stat", "open", "listdir", "scandir", "preadv"):
            monkeypatch.setattr(os, name, self._failing(getattr(os, name), str(folder)))

    def _failing(self, call, folder):
        def failing(target, *arguments, **options):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else target
            if str(path).startswith(folder):
                self.calls += 1
                if self.first < self.calls <= self.stop:
                    raise OSError(errno.EIO, "Input/output error")
            return call(target, *arguments, **options)

        return failing

    def fail(self, first, count):
        self.calls, self.first, self.stop = 0, first, first + count


@pytest.mark.slow
@needs_linux
def test_a_fault_at_any_point_of_a_load(any_sample, monkeypatch):
    def attempt():
        return load(any_sample.path, cache="all", on_error="skip")

    flaky = Flaky(monkeypatch, any_sample.path.parent)
    attempt()
    for first in np.unique(np.geomspace(1, flaky.calls * 0.8, 7).astype(int)):
        flaky.fail(first, 2)
        assert_whole(attempt(), any_sample)
        flaky.fail(first, 10**9)
        with pytest.raises(OSError, match="fault of the storage") as caught:
            attempt()
        assert not isinstance(caught.value, jaxtraj.FormatError)
        assert caught.value.filename.startswith(str(any_sample.path.parent))


@pytest.mark.parametrize("stage", ["listing", "reading"])
def test_a_folder_that_is_away_is_never_skipped_or_remembered(
    any_sample, tmp_path, monkeypatch, stage
):
    from jaxtraj._load.catalog import Catalog

    folder = shutil.copytree(any_sample.path.parent, tmp_path / "mount")
    path, describe = folder / any_sample.path.name, Catalog.describe

    def leave():
        with lock:
            if folder.exists():
                folder.rename(tmp_path / "away")

    lock = threading.Lock()
    with monkeypatch.context() as patch:
        set_limits(patch, retry_pauses=(0,))
        if stage == "reading":
            during_reads(patch, leave)
        else:
            patch.setattr(Catalog, "describe", lambda *given: leave() or describe(*given))
        with pytest.raises(OSError, match="mount") as caught:
            load(path, cache="disk", on_error="skip")
    assert not isinstance(caught.value, jaxtraj.FormatError)
    (tmp_path / "away").rename(folder)
    assert_whole(load(path, cache="disk", on_error="skip"), any_sample)


def test_a_short_outage_is_waited_out(sample, monkeypatch, tmp_path):
    episodes = load(sample.path, cache="low_dim")
    away = sample.path.parent.rename(tmp_path / "away")
    monkeypatch.setattr(
        faults.time, "sleep", lambda _: away.exists() and away.rename(sample.path.parent)
    )
    assert_whole(episodes[:1], type(sample)(sample.path, "", sample.episodes[:1]))


def test_a_file_that_changes_during_a_load_is_not_damage(sample, monkeypatch):
    with monkeypatch.context() as patch:
        during_reads(patch, lambda: os.utime(sample.path, (1, 1)))
        with pytest.raises(OSError, match="was changed after it was loaded"):
            load(sample.path, cache="disk", on_error="skip")
    assert not list(entries.list_entries())


def test_an_error_tells_its_file_episode_and_key(sample):
    damage_a_frame(sample.path, f"traj_1/{RGB}")
    for read in (lambda: load(sample.path), lambda: load(sample.path, cache="low_dim")[1]):
        with pytest.raises(jaxtraj.FormatError) as caught:
            read()
        error = caught.value
        assert (error.file, error.episode, error.key) == (str(sample.path), "traj_1", RGB)


@pytest.mark.slow
@pytest.mark.parametrize("is_vast", [False, True])
def test_which_episodes_are_skipped_does_not_depend_on_memory(sample, is_vast, limits):
    limits(load_checked_bytes=0 if is_vast else 1 << 30)
    damage_a_frame(sample.path, f"traj_1/{RGB}")
    names = [f"traj_{number}" for number in range(11) if is_vast or number != 1]
    index = sample.path.parent / ".index"
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):  # Nor on what the disk cache knows.
            for budget, more in itertools.product(("1GB", 0), ({}, {"index": index})):
                episodes = load(sample.path, on_error="skip", max_memory=budget, **more)
                assert [meta["name"] for meta in episodes.meta] == names
                assert_same(episodes[-1], sample.episodes[-1])
                for entry in episodes.info.get("corrections", ()):
                    old = eval(f"load(sample.path, on_error='skip', {entry['undo']})")
                    assert len(old) == (10 if budget else 11) != len(episodes)
            assert len(load(sample.path, on_error="skip", cache="disk")) == 10
    if is_vast:
        with pytest.warns(UserWarning, match="will show in a batch"):
            episodes = load(sample.path, on_error="skip")
        with pytest.raises(jaxtraj.FormatError, match="traj_1"):
            episodes[1]


def renumber_inodes(path, monkeypatch):
    class Status:
        def __init__(self, real):
            self._real, self.st_ino = real, real.st_ino + 1

        def __getattr__(self, name):
            return getattr(self._real, name)

    def renumbering(call):
        return lambda *arguments, **options: Status(call(*arguments, **options))

    for name in ("stat", "fstat"):
        monkeypatch.setattr(os, name, renumbering(getattr(os, name)))


@pytest.mark.parametrize(
    "touch",
    [
        lambda path, _: path.chmod(0o444),
        lambda path, _: os.link(path, path.with_name(".link")),
        lambda path, _: path.rename(path.with_name("other")).rename(path),
        renumber_inodes,
    ],
)
def test_what_leaves_the_content_neither_stops_a_run_nor_discards_a_cache(
    sample, monkeypatch, touch
):
    running = load(sample.path, cache="low_dim")
    load(sample.path, cache="disk")
    touch(sample.path, monkeypatch)
    assert_whole(running, sample)
    during_reads(monkeypatch, lambda: pytest.fail("decoded again"))
    assert_whole(load(sample.path, max_memory=0), sample)


def test_changed_content_with_the_old_size_and_time_discards_the_cache(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["traj_0/actions"], file["traj_0/obs"] = np.zeros((99, 1)), np.zeros((100, 5000), "u1")
    load(tmp_path / "a.h5", cache="disk")
    times = (tmp_path / "a.h5").stat()
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["traj_0/obs"][50, 777] = 1
    os.utime(tmp_path / "a.h5", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load(tmp_path / "a.h5", cache="disk")[0]["obs"][50, 777] == 1


@needs_linux
@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK, 524])
def test_two_builders_need_no_lock(sample, monkeypatch, cache_folder, code, limits):
    """The second begins and ends while the first is halfway, as on another node."""
    import fcntl

    def flock(*_):
        if code:
            raise OSError(code, os.strerror(code))

    def second_builder():
        if len(calls := calls_of.setdefault(threading.get_ident(), [])) == 2 and not others:
            others.append(None)
            thread = threading.Thread(target=lambda: others.append(build()))
            thread.start()
            thread.join()
            published.append(next(cache_folder.glob("*[0-9a-f]/data.bin")).stat().st_ino)
        calls.append(None)

    def build():
        with jaxtraj._base.threads.thread_budget(1):
            return load(sample.path, keys=RGB, cache="disk")

    calls_of, others, published = {}, [], []
    monkeypatch.setattr(fcntl, "flock", flock)
    limits(fill_block_bytes=50_000)
    during_reads(monkeypatch, second_builder)
    expected = {RGB: np.concatenate([episode[RGB] for episode in sample.episodes])}
    for episodes in (build(), others[1], build()):
        assert_same(episodes.steps(), expected)
    assert [path.stat().st_ino for path in cache_folder.glob("*/data.bin")] == published


@pytest.mark.parametrize("by_kernel", [True, False])
def test_a_cache_file_that_is_overwritten_in_use(sample, cache_folder, monkeypatch, by_kernel):
    if not by_kernel:
        monkeypatch.setattr(cache_file, "_kernel_copy", None)
    episodes = load(sample.path, keys=RGB, cache="disk")
    first, expected = episodes[10], {RGB: sample.episodes[10][RGB]}
    [path] = cache_folder.glob("*/data.bin")
    content = path.read_bytes()
    os.truncate(path, 0)
    assert_same(first, expected)  # A view of the file would kill the process here.
    os.truncate(path, len(content))
    with pytest.raises(OSError, match="overwritten while in use"):
        episodes[10]
    path.write_bytes(content)
    assert_same(episodes[10], expected)
    shutil.rmtree(cache_folder)
    assert_same(episodes[10], expected)


@pytest.mark.slow
def test_copying_over_a_cache_file_beside_a_reader_never_kills_it(sample, tmp_path):
    script = """
        import glob, os, pathlib, sys, threading, numpy as np, jaxtraj
        source = jaxtraj.StepSource(jaxtraj.load(sys.argv[1], keys=sys.argv[2], cache="disk"))
        rows = np.arange(len(source))[::-1]
        expected = source.take(rows)["obs"]["camera"]["rgb"]
        [path] = pathlib.Path(os.environ["JAXTRAJ_CACHE_DIR"]).glob("*/data.bin")
        content = path.read_bytes()
        copier = threading.Thread(target=lambda: [path.write_bytes(content) for _ in range(200)])
        copier.start()
        while copier.is_alive():
            try:
                assert (source.take(rows)["obs"]["camera"]["rgb"] == expected).all()
            except OSError:
                pass
        print((source.take(rows)["obs"]["camera"]["rgb"] == expected).all())
    """
    assert run_script(tmp_path, script, sample.path, RGB) == "True\n"


@needs_linux
def test_a_cold_cache_reads_little_more_than_the_batch(tmp_path, cache_folder):
    import psutil

    frames = np.random.default_rng(0).integers(0, 256, (1001, 128, 128, 3), np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["traj_0/actions"], file["traj_0/obs"] = np.zeros((1000, 1)), frames
    source = jaxtraj.StepSource(load(tmp_path / "a.h5", cache="disk"))
    with next(cache_folder.glob("*/data.bin")).open("rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for rows in np.random.default_rng(0).permutation(1000)[:48].reshape(3, 16):
        before = psutil.Process().io_counters().read_bytes
        np.testing.assert_array_equal(source.take(rows)["obs"], frames[rows])
        if not (fetched := psutil.Process().io_counters().read_bytes - before):
            pytest.skip("this file system keeps the file in RAM, or counts no reads")
        assert fetched < 1.5 * frames[rows].nbytes


def test_all_of_a_cache_that_exceeds_the_memory_still_comes_as_views(tmp_path, limits):
    import jax

    path = write_sample("robomimic.hdf5", tmp_path).path
    episodes, expected = load(path, cache="disk"), load(path, cache="all")
    limits(episodes_free_memory=lambda: 1000)
    for take in (lambda e: e.steps(), lambda e: jax.tree.map(lambda x: x, e)[1]):
        assert_same(take(episodes), take(expected))
        assert not any(leaf.flags.owndata for leaf in jax.tree.leaves(take(episodes)))


def test_a_mount_point_that_is_empty_for_a_moment(tmp_path, monkeypatch):
    from jaxtraj._load import discover

    sample = write_sample("aloha_dataset", tmp_path)
    recognise, calls, away = discover._recognise, [], tmp_path / "away"

    def unmounting(probe):
        found = recognise(probe)
        calls.append(probe)
        if len(calls) == 3:
            sample.path.rename(away)
            sample.path.mkdir()
        return found

    monkeypatch.setattr(discover, "_recognise", unmounting)
    monkeypatch.setattr(faults.time, "sleep", lambda _: away.exists() and away.replace(sample.path))
    assert_whole(load(sample.path, on_error="skip"), sample)


def test_absent_sidecars_cost_no_listing_of_their_folder(sample, tmp_path, monkeypatch):
    (folder := tmp_path / "many").mkdir()
    for number in range(20):
        os.link(sample.path, folder / f"{number}.h5")
    scandir, listed = os.scandir, []
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert len(load(folder, keys="action")) == 20 * len(sample.episodes)
    assert 0 < listed.count(str(folder)) < 10


def test_a_closed_folder_is_not_an_absent_one(tmp_path, monkeypatch):
    path, stat = write_sample("lerobot_dataset", tmp_path).path, os.stat

    def closed(name, **options):
        if "images.wrist" + os.sep in str(name):
            raise PermissionError(errno.EACCES, "Permission denied")
        return stat(name, **options)

    monkeypatch.setattr(os, "stat", closed)
    with pytest.raises(PermissionError, match="wrist.*permissions") as caught:
        load(path, on_error="skip")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.errno, copy.filename) == (errno.EACCES, caught.value.filename)


def test_a_cache_does_not_depend_on_episodes_that_were_not_chosen(tmp_path):
    path = write_sample("lerobot_v21", tmp_path).path
    first = {"where": lambda meta: meta["id"] < 3}
    last = max(path.glob("data/*/*.parquet"))
    last.rename(tmp_path / "later")
    load(path, cache="disk", **first)
    (tmp_path / "later").rename(last)
    assert load(path, max_memory=0, **first).cache == "disk"
