"""Whatever stops a save, in either format, the path has the whole dataset or the one before."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from helpers import load

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._io import atomic
from jaxtraj._write import episodes as to_write

pytest.importorskip("av")
pytest.importorskip("pyarrow")

TASK = {"task": "lift"}


@pytest.fixture(params=["arrays", "lerobot"])
def options(request):
    return {"format": request.param, "fps": 10}


def tree(number):
    rows = np.full((3, 2), number, np.float32)
    return {"obs": {"state": rows}, "action": rows}


def dataset(*numbers):
    return jaxtraj.from_episodes([tree(n) for n in numbers], meta=[TASK] * len(numbers))


def numbers_in(path):
    """`None` if nothing loads."""
    try:
        return [int(episode["action"][0, 0]) for episode in load(path)]
    except (jaxtraj.FormatError, FileNotFoundError):
        return None


def prepare(path, before, options):
    path.parent.mkdir()
    if before == "empty":
        path.mkdir()
    elif before == "dataset":
        dataset(7).save(path, **options)
    return options | {"overwrite": before == "dataset"}, numbers_in(path)


def at_episode(patch, number, action):
    """Calls `action` once, when that episode's rows are read."""
    read, pending = to_write.LeafRows.read, [action]

    def reading(rows, start, stop):
        values = read(rows, start, stop)
        if values.ndim == 2 and values[0, 0] == number and pending:
            pending.pop()()
        return values

    patch.setattr(to_write.LeafRows, "read", reading)


def raising(error):
    def action():
        raise error

    return action


@pytest.mark.parametrize("before", ["nothing", "empty", "dataset"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
def test_an_error_leaves_nothing_behind(tmp_path, options, before, error, monkeypatch):
    options, old = prepare(path := tmp_path / "in/out", before, options)
    files = sorted(tmp_path.rglob("*"))
    at_episode(monkeypatch, 2, raising(error))
    with pytest.raises(type(error)):
        dataset(1, 2).save(path, **options)
    assert sorted(tmp_path.rglob("*")) == files and numbers_in(path) == old
    dataset(1, 2).save(path, **options)
    assert numbers_in(path) == [1, 2]


@pytest.mark.parametrize("before", ["nothing", "empty", "dataset"])
def test_a_kill_at_any_rename_is_mended_by_repeating(tmp_path, options, before, monkeypatch):
    """The folder is copied before each rename, which is what a kill there would leave."""
    options, old = prepare(path := tmp_path / "in/out", before, options)
    moments, rename = [], os.rename

    def copying(source, destination):
        moments.append(shutil.copytree(path.parent, tmp_path / str(len(moments))) / "out")
        rename(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copying)
        dataset(1, 2).save(path, **options)
    assert moments
    for copy in moments:
        assert numbers_in(copy) in (None, old, [1, 2])
        dataset(1, 2).save(copy, **options)
        assert numbers_in(copy) == [1, 2] and not list(copy.parent.rglob("*.partial"))


def test_an_empty_folder_stays_the_same_folder(tmp_path, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset(1).save(".", **options)
    assert os.path.samefile(".", tmp_path) and numbers_in(".") == [1]


@pytest.mark.parametrize("before", ["nothing", "empty"])
def test_a_save_gives_way_to_a_writer_that_began_meanwhile(tmp_path, options, before, monkeypatch):
    prepare(path := tmp_path / "in/out", before, options)
    with jaxtraj.Writer(path, **options) as writer:
        if before == "nothing":
            path.rmdir()
        at_episode(monkeypatch, 2, lambda: (path.mkdir(exist_ok=True), writer.add(tree(9), TASK)))
        with pytest.raises(FileExistsError, match="Another writer"):
            dataset(1, 2).save(path, **options)
    assert numbers_in(path) == [9]


def test_without_locks_one_of_two_saves_wins(tmp_path, options, monkeypatch):
    monkeypatch.setattr(atomic, "held_lock", lambda path, timeout=0: open(os.devnull))  # noqa: SIM115
    at_episode(monkeypatch, 2, lambda: dataset(8, 9).save(tmp_path / "out", **options))
    with pytest.raises(OSError):
        dataset(1, 2, 3).save(tmp_path / "out", **options)
    assert numbers_in(tmp_path / "out") == [8, 9] and os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("other", ["arrays", "lerobot"])
def test_two_writers_do_not_share_a_folder_unasked(tmp_path, options, other):
    with (
        jaxtraj.Writer(tmp_path, **options) as first,
        jaxtraj.Writer(tmp_path, format=other, fps=10) as second,
    ):
        for number in (1, 2):
            first.add(tree(number), TASK)
            with pytest.raises(FileExistsError, match="Another writer"):
                second.add(tree(9), TASK)
    assert numbers_in(tmp_path) == [1, 2]


def test_a_writer_never_adds_to_the_dataset_that_replaced_its_own(tmp_path, options):
    writer = jaxtraj.Writer(path := tmp_path / "out", **options)
    writer.add(tree(1), TASK)
    dataset(7).save(path, **options, overwrite=True)
    with pytest.raises(OSError, match="jaxtraj.json was (replaced|changed)"):
        writer.add(tree(2), TASK)
    assert numbers_in(path) == [7]


def test_a_writer_whose_first_episode_fails_leaves_its_folder_empty(tmp_path, options, monkeypatch):
    at_episode(monkeypatch, 1, raising(OSError(errno.ENOSPC, "full")))
    with jaxtraj.Writer(tmp_path, **options) as writer:
        with pytest.raises(OSError, match="full"):
            writer.add(tree(1), TASK)
        assert not os.listdir(tmp_path)
        writer.add(tree(2), TASK)
    assert numbers_in(tmp_path) == [2]


def test_an_export_that_got_no_further_than_its_first_folder_can_go_on(tmp_path):
    for name in "ab":
        (tmp_path / name / "meta").mkdir(parents=True)
    dataset(1).save(tmp_path / "a", format="lerobot", fps=10, overwrite=True)
    with jaxtraj.Writer(tmp_path / "b", format="lerobot", fps=10, append=True) as writer:
        writer.add(tree(1), TASK)
    assert numbers_in(tmp_path / "a") == numbers_in(tmp_path / "b") == [1]


@pytest.mark.filterwarnings("default")
def test_convert_that_skips_is_whole_or_absent_and_says_what_it_lacks(
    tmp_path, options, monkeypatch
):
    dataset(1, 2, 3, 4).save(source := tmp_path / "source", fps=10)
    (source / "episode_000000.h5").unlink()
    out = tmp_path / "out"
    command = ["convert", str(source), str(out), "--to", options["format"], "--on-error", "skip"]
    at_episode(monkeypatch, 4, raising(KeyboardInterrupt()))
    assert main(command) == 130 and not out.exists()
    at_episode(monkeypatch, 3, raising(jaxtraj.FormatError("it is damaged")))
    assert main(command) == 0 and numbers_in(out) == [2, 4]
    [record] = out.rglob("jaxtraj.json")
    skipped = json.loads(record.read_text())["skipped"]
    assert [entry["episode"] for entry in skipped] == ["episode_0", "episode_2"]
