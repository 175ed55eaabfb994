"""Nothing is lost: not to a kill, a full disk, a second writer or `overwrite=True`."""

import concurrent.futures
import errno
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_same

import jaxtraj


def tree(number, steps=4):
    return {"obs": np.full((steps + 1, 2048), number, "f4"), "action": np.full(steps, number)}


def dataset(*numbers):
    return jaxtraj.from_episodes([tree(number) for number in numbers])


def numbers_in(path):
    episodes = jaxtraj.load(path, keys=["*", "next_obs"])
    for episode in episodes:
        assert (episode["next_obs"] == episode["action"][:, None]).all()
    return [int(episode["action"][0]) for episode in episodes]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


# The third episode stops halfway, in its first block of rows, until the process is killed.
STALLING = """
import sys, time
import h5py, numpy as np, jaxtraj

write, calls = h5py.Dataset.__setitem__, []
def stall(*arguments):
    write(*arguments)
    calls.append(None)
    if len(calls) == 5:
        print("halfway", flush=True)
        time.sleep(60)
h5py.Dataset.__setitem__ = stall
trees = [{"obs": np.full((5, 2048), n, "f4"), "action": np.full(4, n)} for n in range(4)]
jaxtraj.from_episodes(trees).save(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_running_save_keeps_its_path_and_a_killed_one_can_be_repeated(tmp_path):
    command = [sys.executable, "-c", STALLING, path := tmp_path / "saved"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "halfway\n"
        try:
            with pytest.raises(FileExistsError, match="Another writer"):
                dataset(8).save(path, overwrite=True)
            with pytest.raises(FileExistsError, match="Another writer"):
                jaxtraj.Writer(path, append=True)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL and len(list(tmp_path.glob(".*.partial"))) == 1
    assert not path.exists()
    dataset(9).save(path)
    assert numbers_in(path) == [9] and os.listdir(tmp_path) == ["saved"]


def test_missing_episodes_are_refused_even_after_others_were_appended(tmp_path):
    dataset(0, 1, 2, 3).with_meta(splits=["train"] * 4).save(tmp_path)
    with jaxtraj.Writer(tmp_path, append=True) as writer:
        writer.add(tree(4))
    (tmp_path / "episode_000001.h5").unlink()
    for arguments in ({}, {"stream": True}, {"split": "train"}, {"limit": 2}, {"where": bool}):
        with pytest.raises(jaxtraj.FormatError, match="000001.h5.*3 of the 4.*on_error='skip'"):
            jaxtraj.load(tmp_path, **arguments)
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert [m["id"] for m in jaxtraj.load(tmp_path, on_error="skip").meta] == [0, 2, 3, 4]
    manifest = tmp_path / "jaxtraj.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"episodes": None}))
    assert numbers_in(tmp_path) == [0, 2, 3, 4]


@pytest.fixture
def room():
    """Sets how large a file may grow. Beyond that, the system refuses a write as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def run(nbytes, work):
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
        try:
            with pytest.raises(OSError) as caught:
                work()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert caught.value.errno == errno.EFBIG

    return run


def test_a_full_disk_costs_only_the_episode_at_hand(tmp_path, room):
    with jaxtraj.Writer(tmp_path) as writer:
        room(2000, lambda: writer.add(tree(7)))
        assert not os.listdir(tmp_path)
        writer.add(tree(0))
        before = contents(tmp_path)
        for nbytes in (0, 100, 3000, 20_000, len(before[tmp_path / "episode_000000.h5"]) - 1):
            room(nbytes, lambda: writer.add(tree(7)))
            assert contents(tmp_path) == before
        writer.add(tree(1))
    assert numbers_in(tmp_path) == [0, 1]


def test_an_overwrite_that_fails_keeps_the_old_dataset(tmp_path, room, monkeypatch):
    dataset(1, 2).save(path := tmp_path / "saved")
    before, rename = contents(tmp_path), os.rename
    longer = jaxtraj.from_episodes([tree(3), tree(4, steps=20)])
    room(100_000, lambda: longer.save(path, overwrite=True))
    with pytest.raises(TypeError, match=r"meta\['robot'\].*cannot be saved"):
        longer.with_meta(robot=[1, object()]).save(path, overwrite=True)

    def refuse_the_new_one(source, target):
        if os.path.basename(source) == "new":
            raise PermissionError(errno.EACCES, "refused")
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(PermissionError):  # noqa: PT012
        patch.setattr(os, "rename", refuse_the_new_one)
        longer.save(path, overwrite=True)
    assert contents(tmp_path) == before
    (tmp_path / "link").symlink_to(path)
    longer.save(tmp_path / "link", overwrite=True)
    assert numbers_in(path) == [3, 4] and sorted(os.listdir(tmp_path)) == ["link", "saved"]


def test_only_a_saved_dataset_is_overwritten_and_only_when_asked(tmp_path):
    for name in ("saved", "annotated", "nested"):
        dataset(1).save(tmp_path / name)
    (tmp_path / "annotated" / "notes.txt").write_text("mine")
    (tmp_path / "nested" / "episode_000009.h5").mkdir()
    (tmp_path / "lookalike").mkdir()
    (tmp_path / "lookalike" / "jaxtraj.json").write_text("{}")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "dangling").symlink_to("nowhere")
    before = contents(tmp_path)
    for path in [tmp_path, *tmp_path.iterdir()]:
        with pytest.raises(FileExistsError, match="already exists"):
            dataset(2).save(path)
        with pytest.raises(FileExistsError, match="already exists"):
            jaxtraj.Writer(path)
        if path.name != "saved":
            with pytest.raises((FileExistsError, jaxtraj.FormatError)):
                dataset(2).save(path, overwrite=True)
    with pytest.raises(FileExistsError, match="nothing can be appended"):
        jaxtraj.Writer(tmp_path, append=True)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_what_is_being_read_is_never_overwritten(tmp_path):
    dataset(1, 2).save(path := tmp_path / "saved")
    (tmp_path / "link").symlink_to(path)
    for cache in ("all", "low_dim"):
        mixed = jaxtraj.concat([dataset(3), jaxtraj.load(tmp_path / "link", cache=cache)[1:]])
        with pytest.raises(FileExistsError, match="loaded from"):
            mixed.save(path, overwrite=True)
    with pytest.raises(FileExistsError, match="still read from"):
        dataset(4).save(path, overwrite=True)
    del mixed
    in_memory, writer = jaxtraj.load(path), jaxtraj.Writer(path, append=True)
    dataset(4).save(path, overwrite=True)
    with pytest.raises(OSError, match="jaxtraj.json was (replaced|changed)"):
        writer.add(tree(5))
    assert numbers_in(path) == [4] and len(in_memory.steps()["obs"]) == 8


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"action": np.ones(4, "f4")}, "key 'action'.*float32.*int64"),
        ({"action": np.ones((4, 1), int)}, r"int64\[1\]"),
        ({"obs": np.ones((4, 2048), "f4")}, r"T rows.*T \+ 1 rows"),
        ({"obs": np.ones((6, 2048), "f4")}, "6 rows for 4 steps"),
        ({"obs": None}, "key 'obs'.*no such key"),
        ({"reward": np.ones(4)}, "key 'reward'.*no such key"),
        (tree(0, steps=0), "no step"),
    ],
)
def test_an_episode_that_does_not_match_is_refused(change, words, tmp_path):
    for append in (False, True):
        with jaxtraj.Writer(tmp_path, append=append) as writer:
            if not append:
                writer.add(tree(0))
            with pytest.raises(jaxtraj.FormatError, match=words):
                writer.add(tree(7) | change)
            writer.add(tree(1))
    assert numbers_in(tmp_path) == [0, 1, 1]
    with pytest.raises(ValueError, match="closed"):
        writer.add(tree(2))


def test_bad_arguments_and_values_write_nothing(tmp_path):
    for arguments in ({"jpeg": 0}, {"jpeg": True}, {"fps": 0}, {"format": "zarr"}):
        with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
            dataset(1).save(tmp_path / "new", **arguments)
    with pytest.raises(ValueError, match="nothing to save"):
        dataset(1)[:0].save(tmp_path / "new")
    with pytest.raises(jaxtraj.FormatError, match="key 'says'.*NUL"):
        jaxtraj.Writer(tmp_path).add({"says": ["a\0b"]})
    assert not os.listdir(tmp_path)
    dataset(1).save(tmp_path, fps=30)
    with pytest.raises(ValueError, match="has fps=30"):
        jaxtraj.Writer(tmp_path, fps=10, append=True)


def test_writers_append_side_by_side_while_a_training_runs(tmp_path):
    writers = [jaxtraj.Writer(tmp_path, append=True) for _ in range(3)]
    rival = jaxtraj.Writer(tmp_path)
    writers[0].add(tree(0), {"task": "first"})
    with pytest.raises(FileExistsError, match="Another writer"):
        rival.add(tree(99))
    with pytest.raises(jaxtraj.FormatError, match="no such key"):
        writers[1].add({"action": np.ones(4, int)})
    training = iter(jaxtraj.batches(jaxtraj.StepSource(jaxtraj.load(tmp_path, stream=True)), 2))

    def record(number):
        for own in range(1 + number, 19, 3):
            writers[number].add(tree(own), {"task": f"task {own}"})

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        recordings, seen = [pool.submit(record, number) for number in range(3)], []
        while not seen or not all(recording.done() for recording in recordings):
            assert_same(next(training), {"obs": np.zeros((2, 2048), "f4"), "action": [0, 0]})
            seen.append(jaxtraj.load(tmp_path).tasks)
        assert [recording.result() for recording in recordings] == [None] * 3
    assert sorted(numbers_in(tmp_path)) == list(range(19))
    episodes = jaxtraj.load(tmp_path)
    assert [meta["name"] for meta in episodes.meta] == [f"episode_{n}" for n in range(19)]
    assert all(tasks == episodes.tasks[: len(tasks)] for tasks in seen)


def test_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    writers = [jaxtraj.Writer(tmp_path, append=True) for _ in range(2)]
    for number in range(4):
        writers[number % 2].add(tree(number))
    assert numbers_in(tmp_path) == [0, 1, 2, 3] and len(os.listdir(tmp_path)) == 5
