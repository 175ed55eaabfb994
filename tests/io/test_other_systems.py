"""Rules of macOS and Windows, imposed here."""

import errno
import os

import numpy as np
import psutil
import pytest
from builders.runs import write_run
from helpers import assert_same, load

import jaxtraj


@pytest.mark.skipif(not hasattr(os, "preadv"), reason="needs preadv")
def test_a_large_read_is_made_in_parts(tmp_path, monkeypatch, limits):
    path, limit, preadv = write_run(tmp_path / "run.h5", 1), 5000, os.preadv
    expected = load(path)[0]

    def limited(descriptor, buffers, offset):
        if sum(map(len, buffers)) > limit:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, buffers, offset)

    limits(system_read_bytes=limit)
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


@pytest.mark.parametrize("format", ["arrays", "lerobot"])
@pytest.mark.parametrize("folder", ["new", "."])
def test_a_dataset_is_saved_appended_to_and_replaced(tmp_path, open_files_stay, format, folder):
    if format == "lerobot":
        pytest.importorskip("av")
    path, rows = tmp_path / folder, np.ones((5, 2), np.float32)
    tree = {"obs": {"state": rows, "camera": np.zeros((5, 32, 32, 3), np.uint8)}, "action": rows}
    episodes = jaxtraj.from_episodes([tree], meta={"task": ["reach"]})
    episodes.save(path, format=format, fps=10)
    with jaxtraj.Writer(path, format=format, append=True) as writer:
        writer.add(tree, {"task": "lift"})
    assert len(load(path)) == 2
    episodes.save(path, format=format, fps=10, overwrite=True)
    assert len(load(path)) == 1 and not list(tmp_path.rglob("*.partial"))
