"""What the errors and warnings of `load` tell users to do works on the data that caused them."""

import re
import warnings

import h5py
import numpy as np
import pytest
from helpers import load

import jaxtraj


def demos(path, *changes):
    """A demo for each mapping of arrays to add or replace. Demo n has 5 + n steps."""
    with h5py.File(path, "w") as file:
        for number, change in enumerate(changes):
            rows = np.random.default_rng(number).random((5 + number, 3))
            for key, values in ({"actions": rows, "obs/x": -rows} | change).items():
                if values is not None:
                    file[f"data/demo_{number}/{key}"] = values
    return path


def refusal(path, match, **arguments):
    with pytest.raises(jaxtraj.JaxtrajError, match=match) as caught:
        load(path, **arguments)
    return str(caught.value)


def skipping(path, **arguments):
    with pytest.warns(UserWarning, match="Skipped"):
        return load(path, on_error="skip", **arguments)


@pytest.mark.parametrize("odd", [None, np.zeros((6, 4)), np.zeros((2, 3))])
def test_one_odd_episode(tmp_path, odd):
    path = demos(tmp_path / "a.h5", {}, {"obs/x": odd}, {})
    refusal(path, "`exclude`, or the episode with `where` or on_error='skip'")
    assert load(path, exclude="obs/x").paths == ["action"]
    assert len(load(path, where=lambda meta: meta["name"] != "demo_1")) == len(skipping(path)) == 2


def test_skipping_is_not_offered_where_it_would_leave_nothing(tmp_path):
    path = demos(tmp_path / "a.h5", *[{"obs/x": np.zeros((2, 3))}] * 2)
    assert "on_error" not in refusal(path, "`exclude`")
    assert len(load(path, exclude="obs/x")) == 2


@pytest.mark.parametrize("count", [1, 3])
def test_skipping_is_offered_only_while_a_shared_fault_spares_an_episode(tmp_path, count):
    pytest.importorskip("av")
    pytest.importorskip("pyarrow")
    obs = {"state": np.zeros((4, 2)), "camera": np.zeros((4, 32, 32, 3), np.uint8)}
    tree = {"obs": obs, "action": obs["state"]}
    for name in ("a", "b"):
        episodes = jaxtraj.from_episodes([tree] * count, meta={"task": [name] * count})
        episodes.save(tmp_path / name, format="lerobot", fps=10)
    for video in (tmp_path / "a").rglob("*.mp4"):
        video.write_bytes(video.read_bytes()[:100])
    for arguments in ({}, {"on_error": "skip"}, {"index": tmp_path / "index"}):
        assert "on_error" not in refusal(tmp_path / "a", r"file again\.", **arguments)
    refusal(tmp_path, "on_error='skip'")
    assert len(skipping(tmp_path)) == count


def test_resize_is_offered_only_for_frames_that_it_makes_alike(tmp_path):
    def frames(*shape):
        return [{"obs/rgb": np.zeros((5, 16, 16, 3), "u1")}, {"obs/rgb": np.zeros(shape, "u1")}]

    path = demos(tmp_path / "a.h5", *frames(6, 20, 24, 3))
    refusal(path, "`resize`")
    assert len(load(path, resize={"obs/rgb": (8, 8)})) == 2
    assert "`resize`" not in refusal(demos(path, *frames(6, 16, 16, 4)), "shape")


def test_types_that_differ(tmp_path):
    wide = [{"obs/n": np.ones(5, np.int64)}, {"obs/n": np.ones(6, np.uint64)}]
    refusal(path := demos(tmp_path / "a.h5", *wide), "dtypes={'obs/n': ...}")
    assert len(load(path, dtypes={"obs/n": "int64"})) == 2
    path = demos(tmp_path / "b.h5", wide[0], {"obs/n": [b"one"] * 6})
    assert "dtypes" not in refusal(path, "`keys`, or the episode out with on_error='skip'")
    assert len(skipping(path)) == 1
    assert len(load(path, keys=["obs/x", "action"])) == 2


def test_an_array_of_the_wrong_length_can_be_excluded(tmp_path):
    path = demos(tmp_path / "a.h5", *({"force": np.zeros(7 + n)} for n in range(3)))
    with pytest.warns(UserWarning, match="name it in `exclude`"):
        load(path)
    with warnings.catch_warnings(action="error"):
        assert load(path, exclude="force").paths == ["action", "obs/x"]


def test_what_was_left_out_is_told_of_one_file_and_can_be_excluded(tmp_path):
    for steps in (7, 9):
        rows = np.zeros((steps, 2))
        np.savez(tmp_path / f"of_{steps}", obs=rows, action=rows, offsets=np.ones(3))
    with pytest.warns(UserWarning, match=r"of_(\d).npz: left out 'offsets'.*\b\1 steps"):
        load(tmp_path)
    with warnings.catch_warnings(action="error"):
        assert len(load(tmp_path, exclude="offsets")) == 2


def test_a_datasets_own_counter(tmp_path):
    path = demos(tmp_path / "a.h5", {"step_id": np.full(5, 9)})
    with pytest.warns(UserWarning, match="load with `exclude`, then add it"):
        load(path, keys="step_id")
    episodes = load(path, exclude="step_id").select(["*", "step_id"])
    assert episodes[0]["step_id"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "rename", [{"obs/x": "obs/y"}, {"obs/x/z": "obs/y"}, {"obs": "extra"}, {"action": "extra"}]
)
def test_a_rename_that_collides(tmp_path, rename):
    path = demos(tmp_path / "a.h5", {"obs/y": np.ones(5), "extra": np.ones(5)})
    more = eval(re.search(r"as in (\{.*\})", refusal(path, "Rename one more", rename=rename))[1])
    assert {*rename} <= {*load(path, rename=rename | more).paths}


def test_two_renames_to_one_branch(tmp_path):
    path = demos(tmp_path / "a.h5", {"obs/y": np.ones(5)})
    rename = {"q": "obs/x", "q/y": "obs/y"}
    assert "as in" not in refusal(path, "Give one of them another new path", rename=rename)


def test_unknown_success(tmp_path):
    path = demos(tmp_path / "a.h5", {}, {})
    refusal(path, r"with_meta\(success=", success_only=True)
    assert len(load(path).with_meta(success=[True, False]).filter(success=True)) == 1


def test_a_folder_of_unlike_things(tmp_path):
    demos(tmp_path / "a.h5", {})
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["obs"], file["action"] = np.zeros((2, 4, 3))
    refusal(tmp_path, "Load it by itself, as 'arrays'.*give `format=`")
    assert load(tmp_path / "b.h5", format="arrays").num_steps == 4
    assert load(tmp_path, format="robomimic").num_steps == 5
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["traj_0/obs"], file["traj_0/actions"] = np.zeros((2, 4, 3))
    refusal(tmp_path, "Choose one with `format=`")
    assert load(tmp_path, format="maniskill").num_steps == 4
    refusal(tmp_path / "a.h5", "Leave out `format`", format="maniskill")


def test_too_little_memory(tmp_path):
    path = demos(tmp_path / "a.h5", {})
    refusal(path, "cache='none', or `index` with cache='auto'", cache="all", max_memory=10)
    assert len(load(path, cache="none", max_memory=10)) == 1
    assert len(load(path, cache="auto", index=tmp_path / "index", max_memory=10)) == 1
    path = demos(tmp_path / "b.h5", {"obs/x": np.zeros((5, 600))})
    refusal(path, "cache='disk' or 'low_dim'", cache="all", max_memory=10)
    assert all(len(load(path, cache=cache, max_memory=10)) for cache in ("disk", "low_dim"))
