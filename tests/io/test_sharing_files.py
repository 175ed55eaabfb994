"""Files that are shared with threads, workers, the user and writers, or that change."""

import concurrent.futures
import errno
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from helpers import assert_same, load, run_script

import jaxtraj

VALUES = np.random.default_rng(0).integers(1, 255, (12, 5000), np.uint8)
LAYOUTS = [{}, {"compression": "gzip"}, {"compression": "lzf"}]
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def write(path, values=VALUES, **layout):
    with h5py.File(path, "w") as file:
        file.create_dataset("traj_0/actions", data=values, **layout)
    return path


def source_of(path):
    return jaxtraj.StepSource(load(path, keys="action", cache="low_dim"))


def assert_reads(source):
    assert_same(source.take([7, 0, 11]), {"action": VALUES[[7, 0, 11]]})


def replace(path):
    os.replace(shutil.copy2(write(path.with_name("new"), VALUES[::-1]), path.with_name("n")), path)


def overwrite(path):
    with path.open("r+b") as stream:
        stream.seek(-9000, os.SEEK_END)
        stream.write(bytes(5000))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # Some clocks are coarse.


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", [lambda p: os.truncate(p, 0), replace, overwrite, os.unlink])
def test_a_file_that_changes_during_training_is_an_error(tmp_path, layout, change):
    source = source_of(write(tmp_path / "a.h5", **layout))
    assert_reads(source)
    change(tmp_path / "a.h5")
    with pytest.raises(OSError, match="traj_0.*a.h5 was .* after it was loaded") as caught:
        next(iter(jaxtraj.batches(source, 4)))
    assert not isinstance(caught.value, jaxtraj.FormatError)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "flags", [{"mode": "r"}, {"mode": "a"}, {"locking": False}, {"swmr": True}]
)
def test_the_user_has_the_file_open_too(tmp_path, layout, flags):
    path = write(tmp_path / "a.h5", **layout)
    with h5py.File(path, **flags) as own:
        source = source_of(path)
        assert_reads(source)
        assert own["traj_0/actions"][3, 0] == VALUES[3, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_handle_stays_open(tmp_path, layout):
    source = source_of(write(tmp_path / "a.h5", **layout))
    assert_reads(source)
    h5py.File(tmp_path / "a.h5", "w").close()  # Raises if this process holds the file.


def test_what_the_user_has_written_but_not_flushed_is_seen(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", 0 * VALUES, chunks=(2, 5000)), "a") as own:
        dataset = own["traj_0/actions"]
        dataset[...] = VALUES
        assert_reads(jaxtraj.StepSource(load(tmp_path / "a.h5", keys="action")))


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    path, opener = write(tmp_path / "a.h5", compression="lzf"), h5py.File.__init__

    def without_locks(self, name, mode="r", **flags):
        if flags.get("locking") is not False and isinstance(name, str):
            raise OSError(errno.ENOLCK, "unable to lock file, errno = 37")
        opener(self, name, mode, **flags)

    monkeypatch.setattr(h5py.File, "__init__", without_locks)
    assert_reads(source_of(path))


WRITER = """
import sys, h5py, numpy as np
values = np.random.default_rng(0).integers(1, 255, (12, 5000), np.uint8)
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    data = file.create_dataset(
        "traj_0/actions", data=values, chunks=(5, 5000), maxshape=(None, 5000),
        compression=sys.argv[3] or None,
    )
    if sys.argv[2] == "swmr":
        file.swmr_mode = True
    while True:
        file.flush()
        print("flushed", flush=True)
        if not sys.stdin.readline():
            break
        data.resize(len(data) + 7, axis=0)
        data[-7:] = 1
"""


def start_writer(*arguments):
    command = [sys.executable, "-c", WRITER, *arguments]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert writer.stdout.readline() == "flushed\n"
    return writer


@pytest.mark.parametrize("compression", ["", "gzip", "lzf"])
def test_a_swmr_writer_may_go_on_appending(tmp_path, compression):
    with start_writer(tmp_path / "a.h5", "swmr", compression) as writer:
        source = source_of(tmp_path / "a.h5")
        print(file=writer.stdin, flush=True)
        writer.stdout.readline()
        assert len(source) == 12
        assert_reads(source)
    assert_reads(source)


def test_an_ordinary_writer_live_or_killed_is_named(tmp_path):
    with start_writer(tmp_path / "a.h5", "plain", "") as writer:
        with pytest.raises(jaxtraj.FormatError, match="recorder may still be running"):
            load(tmp_path / "a.h5")
        writer.kill()
    with pytest.raises(jaxtraj.FormatError, match="killed.*h5clear"):
        load(tmp_path / "a.h5")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_threads(tmp_path, layout):
    source = source_of(write(tmp_path / "a.h5", **layout))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(assert_reads, [source] * 64))


@pytest.mark.slow
@needs_fork
def test_a_fork_in_the_middle_of_the_first_read(tmp_path):
    script = """
        import os, signal, sys, threading, jaxtraj
        from jaxtraj._arrays.chunked import PlainArray

        source = jaxtraj.StepSource(jaxtraj.load(sys.argv[1], keys="action", cache="low_dim"))
        chunks, inside = PlainArray.chunks, threading.Event()
        PlainArray.chunks = lambda *_: inside.set() or threading.Event().wait()
        threading.Thread(target=source.take, args=[0], daemon=True).start()
        assert inside.wait(20)
        PlainArray.chunks = chunks
        if not os.fork():
            signal.alarm(10)
            print(source.take(3)["action"].sum(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(tmp_path, script, write(tmp_path / "a.h5")) == f"{VALUES[3].sum()}\n"


@pytest.mark.slow
@needs_fork
def test_forked_workers_and_thousands_of_files_with_few_descriptors(tmp_path):
    (tmp_path / "many").mkdir()
    originals = [write(tmp_path / f"{n}.h5", VALUES[n : n + 1], **x) for n, x in enumerate(LAYOUTS)]
    for number in range(2000):
        os.link(originals[number % 3], tmp_path / "many" / f"{number}.h5")
    script = """
        import multiprocessing, resource, sys, jaxtraj
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        source = jaxtraj.StepSource(jaxtraj.load(sys.argv[1], keys="action", cache="low_dim"))
        batches = iter(jaxtraj.batches(source, 500, shuffle=False))
        next(batches)

        def total(_):
            return int(next(batches)["action"].sum())

        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(len(source), *pool.map(total, range(2), chunksize=1), total(0))
    """
    total = str(VALUES[np.arange(500, 1000) % 3].sum())
    assert run_script(tmp_path, script, tmp_path / "many").split() == ["2000", total, total, total]


@pytest.mark.slow
def test_no_reader_is_left_inside_hdf5_when_python_exits(tmp_path):
    """HDF5 frees its memory at the exit, which would crash a thread that still used it."""
    (tmp_path / "many").mkdir()
    original = write(tmp_path / "a.h5", VALUES[:1], compression="lzf")
    for number in range(300):
        os.link(original, tmp_path / "many" / f"{number}.h5")
    script = """
        import atexit, sys, threading, time
        from jaxtraj import load
        atexit.register(lambda: print(threading.active_count()))  # As a later library's.
        import h5py, jaxtraj

        source = jaxtraj.StepSource(jaxtraj.load(sys.argv[1], keys="action", cache="low_dim"))
        batches = iter(jaxtraj.batches(source, 300, num_threads=1))
        inside, open_file = threading.Event(), h5py.h5f.open

        def slowly(*arguments, **options):
            inside.set()
            time.sleep(0.05)
            return open_file(*arguments, **options)

        h5py.h5f.open = slowly
        batches.start_prefetch()
        assert inside.wait(60)
    """
    assert run_script(tmp_path, script, tmp_path / "many").split() == ["1"]
