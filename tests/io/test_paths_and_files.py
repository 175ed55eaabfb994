"""Paths as people type them, and files as people have them."""

import os
import shutil

import h5py
import numpy as np
import pytest
from helpers import load
from samples import write_sample
from samples.maniskill import write_file

import jaxtraj


def write(path, value=1.0, width=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    episode = {"obs": np.zeros((3, 1)), "actions": np.full((2, width), value)}
    return write_file(path, [episode], [{"episode_id": 0, "success": True}])


def values(path, **arguments):
    return [episode["action"][0, 0] for episode in load(path, **arguments)]


@pytest.mark.parametrize(
    "name", ["a b/é ü.h5", "run[1]/demo[0].h5", "x.h5/y.h5", "d.HDF5", "plain"]
)
def test_odd_names(tmp_path, name):
    path = write(tmp_path / name)
    for form in (path, str(path), path.parent, [path], os.fsencode(path)):
        assert load(form).meta[0]["success"] is True


def test_an_existing_path_is_never_a_glob(tmp_path):
    write(tmp_path / "run[1]" / "a.h5", 1)
    write(tmp_path / "run1" / "a.h5", 2)
    assert values(tmp_path / "run[1]") == values(tmp_path / "run[1]" / "*.h5") == [1]


def test_order_of_folders_globs_and_lists(tmp_path, monkeypatch):
    paths = {n: write(tmp_path / f"part_{n}.h5", n) for n in (10, 2, 1)}
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    assert values(tmp_path) == values("~/part_*") == values("~/**/*.h5") == [1, 2, 10]
    assert values([paths[10], paths[1]]) == [10, 1]
    assert [meta["id"] for meta in load(tmp_path).meta] == [0, 1, 2]


def test_a_folder_as_downloaded(tmp_path):
    write(tmp_path / "PickCube" / "planned" / "trajectory.h5")
    for name in ("README.md", "0.mp4", "._trajectory.h5", ".git/x.h5", "__MACOSX/x.h5", "empty"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"" if name == "empty" else b"\0\5\26\7")
    (tmp_path / "PickCube" / "loop").symlink_to(tmp_path)
    tmp_path.chmod(0o555)
    assert values(tmp_path) == [1]


def test_a_link_finds_its_sidecar_on_either_side(tmp_path):
    target = write(tmp_path / "store" / "a.h5")
    (tmp_path / "b.h5").symlink_to(target)
    assert load(tmp_path / "b.h5").meta[0]["success"] is True
    target.with_suffix(".json").rename(tmp_path / "b.json")
    assert load(tmp_path / "b.h5").meta[0]["success"] is True


def test_a_later_change_of_directory_does_no_harm(tmp_path, monkeypatch):
    write(tmp_path / "a.h5", 5)
    monkeypatch.chdir(tmp_path)
    episodes = load("a.h5", cache="none")
    monkeypatch.chdir(tmp_path.parent)
    assert episodes[0]["action"][0, 0] == 5


def test_files_of_differing_layouts_are_named(tmp_path):
    write(tmp_path / "a.h5"), write(tmp_path / "b.h5", width=3), write(tmp_path / "c.h5")
    with pytest.raises(jaxtraj.FormatError, match=r"(?s)b.h5.*\(3,\).*files differ.*glob"):
        load(tmp_path)
    assert len(load(tmp_path, keys="obs")) == 3


def test_formats_in_one_folder_must_be_chosen_among(tmp_path):
    write(tmp_path / "a.h5")
    write_sample("robomimic.hdf5", tmp_path)
    with pytest.raises(jaxtraj.FormatError, match="(?s)2 formats.*robomimic.hdf5.*format="):
        load(tmp_path)
    assert values(tmp_path, format="maniskill") == [1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nothing.h5", "No such file"),
        ("nothing*.h5", "No file matches"),
        ("gs:/bucket/demos", "URL that has lost a slash"),
        ("lerobot/pusht", "hf://datasets/lerobot/pusht"),
    ],
)
def test_missing_paths(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=message):
        load(name, on_error="skip")


def unknown_layout(path, _):
    with h5py.File(path, "w") as file:
        file["my_rollouts"] = [1]


ACCIDENTS = {
    "empty \\(0 bytes": lambda path, _: path.write_bytes(b""),
    "git lfs pull": lambda path, _: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "web page": lambda path, _: path.write_text("\n<html><body>403</body></html>"),
    r"cut off: it has 1000 bytes of \d+": lambda path, good: path.write_bytes(good[:1000]),
    "killed": lambda path, good: path.write_bytes(good[:96] + bytes(len(good) - 96)),
    "no episodes": lambda path, _: h5py.File(path, "w").close(),
    "(?s:.*my_rollouts.*from_episodes)": unknown_layout,
    "not a dataset file": lambda path, _: path.write_bytes(b"\x1f\x8b some archive"),
}


@pytest.mark.parametrize(("cause", "spoil"), ACCIDENTS.items(), ids=range(len(ACCIDENTS)))
def test_each_unreadable_file_has_its_own_cause(tmp_path, cause, spoil):
    spoil(tmp_path / "bad.h5", write(tmp_path / "good.h5").read_bytes())
    for path in (tmp_path / "bad.h5", tmp_path):
        with pytest.raises(jaxtraj.FormatError, match=f"bad.h5.*{cause}"):
            load(path)
    with pytest.warns(UserWarning, match="Skipped 1"):
        episodes = load(tmp_path, on_error="skip")
    assert (len(episodes), episodes.info["skipped"][0]["file"]) == (1, str(tmp_path / "bad.h5"))
    with pytest.raises(jaxtraj.FormatError, match=f"No episode is left.*{cause}"):
        load(tmp_path / "bad.h5", on_error="skip")


def test_a_folder_without_data_says_what_it_holds(tmp_path):
    shutil.copy(__file__, tmp_path / "notes.txt")
    with pytest.raises(jaxtraj.FormatError, match="no dataset among 'notes.txt'"):
        load(tmp_path)


def test_names_from_a_file_cannot_steer_the_terminal(tmp_path):
    episode = {"actions": np.ones((2, 1)), "obs/\x1b[2Jx": np.ones((3, 1))}
    path = write_file(tmp_path / "\x1b[31m.h5", [episode])
    assert "\x1b" not in repr(load(path))
    with pytest.raises(ValueError) as caught:
        load(path, keys="nothing")
    assert "\x1b" not in str(caught.value)


def test_a_link_beside_its_target_counts_once_and_format_passes_over_companions(tmp_path):
    (tmp_path / "latest.h5").symlink_to(write(tmp_path / "run3.h5"))
    unknown_layout(tmp_path / "images.h5", None)
    assert values(tmp_path, format="maniskill") == [1]


@pytest.mark.parametrize("end", ["/", "/."])
def test_a_pattern_for_folders_matches_no_file(tmp_path, end):
    (tmp_path / "run").mkdir()
    for folder in (tmp_path, tmp_path / "run"):
        sample = write_sample("robomimic.hdf5", folder)
    assert len(load(f"{tmp_path}/*{end}")) == len(sample.episodes)
