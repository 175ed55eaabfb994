"""Faults of the storage, in each form that h5py gives them, are retried and never called damage."""

import errno
import itertools
import os

import h5py
import numpy as np
import pytest
from helpers import load, run_script

import jaxtraj

VALUES = np.random.default_rng(0).integers(1, 255, (4, 3, 5000), np.uint8)
TEXT = "file read failed: file descriptor = 3, errno = 5, error message = 'Input/output error'"
ERRORS = [lambda: OSError(errno.EIO, TEXT), lambda: KeyError(TEXT), lambda: RuntimeError(TEXT)]
CALLS = [
    (h5py.h5f, "is_hdf5"),
    (h5py.h5f, "open"),
    (h5py.h5o, "open"),
    (h5py.h5g, "open"),
    (h5py.h5d, "open"),
    (h5py.AttributeManager, "__getitem__"),
    (h5py.Dataset, "__getitem__"),
    (os, "preadv"),
]


@pytest.fixture
def path(tmp_path):
    """Four demos: behind a link, virtual, read by h5py, and read by offset."""
    (tmp_path / "far").mkdir()
    with h5py.File(tmp_path / "far/b.h5", "w") as file:
        file["plain"], file["source"] = VALUES[:2]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data/demo_0/actions"] = h5py.ExternalLink("far/b.h5", "plain")
        layout = h5py.VirtualLayout(VALUES[1].shape, np.uint8)
        layout[:] = h5py.VirtualSource("far/b.h5", "source", VALUES[1].shape)
        file.create_virtual_dataset("data/demo_1/actions", layout)
        file.create_dataset("data/demo_2/actions", data=VALUES[2], compression="lzf")
        file.create_dataset("data/demo_3/actions", data=VALUES[3], compression=4, chunks=(1, 200))
        for demo in file["data"].values():
            demo.attrs.update({"task": "lift", "goal": [1, 2]})
        file["mask/train"] = [b"demo_1"]
    return tmp_path / "a.h5"


def break_calls(patch, owner, name, error, fails):
    """Makes call number n raise if `fails(n)`. Returns the counter of calls."""
    real, calls = getattr(owner, name), itertools.count()

    def flaky(*arguments, **options):
        if fails(next(calls)):
            raise error()
        return real(*arguments, **options)

    patch.setattr(owner, name, flaky)
    return calls


def assert_whole(episodes):
    np.testing.assert_array_equal(episodes.steps()["action"], np.concatenate(VALUES))
    assert [(meta["task"], list(meta["goal"])) for meta in episodes.meta] == [("lift", [1, 2])] * 4
    assert list(episodes.info["splits"]) == ["train"]


def assert_is_fault(caught, name):
    assert name in str(caught.value) and caught.value.errno == errno.EIO
    assert not isinstance(caught.value, jaxtraj.FormatError)


@pytest.mark.parametrize(("owner", "name"), CALLS)
def test_any_one_call_may_fail(path, monkeypatch, owner, name, limits):
    limits(retry_pauses=(0, 0))
    with monkeypatch.context() as patch:
        calls = break_calls(patch, owner, name, None, lambda n: False)
        assert_whole(load(path, keys="action", on_error="skip"))
    count = next(calls)
    assert count
    for failing in range(0, count, 1 + count // 12):
        error = ERRORS[0 if owner is os else failing % 3]
        with monkeypatch.context() as patch:
            break_calls(patch, owner, name, error, failing.__eq__)
            assert_whole(load(path, keys="action", on_error="skip"))


@pytest.mark.parametrize(("owner", "name"), CALLS)
@pytest.mark.parametrize("error", ERRORS)
def test_a_lasting_fault_is_neither_skipped_nor_remembered(
    path, monkeypatch, owner, name, error, limits
):
    limits(retry_pauses=(0, 0))
    with monkeypatch.context() as patch:
        break_calls(patch, owner, name, ERRORS[0] if owner is os else error, lambda n: True)
        with pytest.raises(OSError) as caught:
            load(path, keys="action", cache="disk", on_error="skip")
    assert_is_fault(caught, "a.h5")
    assert_whole(load(path, keys="action", cache="disk", on_error="skip"))


@pytest.mark.parametrize("error", ERRORS)
def test_a_fault_in_a_batch(path, monkeypatch, error):
    source = jaxtraj.StepSource(load(path, keys="action", cache="low_dim"))
    with monkeypatch.context() as patch:
        break_calls(patch, h5py.Dataset, "__getitem__", error, lambda n: n < 2)
        np.testing.assert_array_equal(source.take([7])["action"][0], VALUES[2, 1])
    break_calls(monkeypatch, h5py.Dataset, "__getitem__", error, lambda n: True)
    with pytest.raises(OSError) as caught:
        source.take([7])
    assert_is_fault(caught, "a.h5")


@pytest.mark.parametrize("name", ["demo_0", "demo_1"])
def test_a_fault_of_a_linked_file_names_that_file(path, monkeypatch, name):
    real = h5py.h5f.open

    def flaky(file, *arguments, **options):
        if file.endswith(b"b.h5"):
            raise OSError(errno.EIO, TEXT)
        return real(file, *arguments, **options)

    monkeypatch.setattr(h5py.h5f, "open", flaky)
    with pytest.raises(OSError) as caught:
        load(path, keys="action", where=lambda meta: meta["name"] == name, on_error="skip")
    assert_is_fault(caught, "b.h5")


def test_a_virtual_source_that_is_away_for_one_read_gives_no_fill_values(path, monkeypatch):
    source = jaxtraj.StepSource(load(path, keys="action", cache="low_dim"))
    real, seen = h5py.Dataset.__getitem__, []

    def during_an_outage(dataset, key):
        monkeypatch.setattr(h5py.Dataset, "__getitem__", real)
        away = path.with_name("far").rename(path.with_name("away"))
        seen.append(real(dataset, key))
        away.rename(path.with_name("far"))
        return seen[0]

    monkeypatch.setattr(h5py.Dataset, "__getitem__", during_an_outage)
    np.testing.assert_array_equal(source.take([4])["action"][0], VALUES[1, 1])
    assert not seen[0].any()


def test_a_failure_without_an_errno_is_damage(path, monkeypatch):
    def error():
        return OSError("Can't synchronously read data (filter returned failure during read)")

    break_calls(monkeypatch, h5py.Dataset, "__getitem__", error, lambda n: n > 0)
    with pytest.warns(UserWarning, match="(?s)Skipped 2.*damaged"):
        assert len(load(path, keys="action", on_error="skip")) == 2


@pytest.mark.slow
def test_a_process_ends_cleanly_after_a_fault_in_the_stream_that_h5py_reads(path, tmp_path):
    script = """
        import errno, os, sys, h5py, jaxtraj, jaxtraj._io.faults
        jaxtraj._io.faults.PAUSES = ()
        opener = h5py.File.__init__

        def fail(*_):
            raise OSError(errno.EIO, "Input/output error")

        def opening(self, name, *arguments, **options):
            if hasattr(name, "readinto"):
                os.preadv = fail
            opener(self, name, *arguments, **options)

        h5py.File.__init__ = opening
        try:
            jaxtraj.load(sys.argv[1], keys="action")
        except OSError as error:
            print(error.errno)
    """
    assert run_script(tmp_path, script, path) == f"{errno.EIO}\n"
