"""Rules of macOS and Windows, imposed here."""

import errno
import os

import h5py
import numpy as np
import psutil
import pytest
from helpers import assert_same, load


def write_run(path, value):
    with h5py.File(path, "w") as file:
        file["action"] = np.full((5, 2), value, np.float32)
        file["obs/camera"] = np.arange(5 * 48 * 48 * 3, dtype=np.uint8).reshape(5, 48, 48, 3)
    return path


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="needs preadv")
def test_a_large_read_is_made_in_parts(tmp_path, monkeypatch):
    path, limit, preadv = write_run(tmp_path / "run.h5", 1), 5000, os.preadv
    expected = load(path)[0]

    def limited(descriptor, buffers, offset):
        if sum(map(len, buffers)) > limit:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr("jaxtraj._io.files._MAX_READ_BYTES", limit)
    monkeypatch.setattr(os, "preadv", limited)
    assert_same(load(path, cache="low_dim")[0], expected)


@pytest.fixture
def open_files_stay(monkeypatch):
    """A file that is open cannot be renamed, replaced or removed, nor can its folder."""

    def guarded(call, count):
        def checked(*paths, **options):
            held = [f"{file.path}/" for file in psutil.Process().open_files()]
            for path in map(os.path.realpath, paths[:count]):
                if any(other.startswith(f"{path}/") for other in held):
                    raise PermissionError(errno.EACCES, "The file is in use", path)
            return call(*paths, **options)

        return checked

    for name, count in {"rename": 2, "replace": 2, "unlink": 1, "remove": 1}.items():
        monkeypatch.setattr(os, name, guarded(getattr(os, name), count))


@pytest.mark.filterwarnings("ignore:The index .* does not fit")
@pytest.mark.parametrize("kept", ["index", "disk"])
def test_an_index_and_a_cache_are_built_and_rebuilt(tmp_path, open_files_stay, kept):
    options = {"index": tmp_path / "index"} if kept == "index" else {"cache": "disk"}
    for value in (1, 2):
        path = write_run(tmp_path / "run.h5", value)
        assert_same(load(path, **options)[0], load(path)[0])
