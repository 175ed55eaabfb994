"""`load`'s arguments, and episodes that disagree with each other."""

import h5py
import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, load
from samples import write_sample
from samples.maniskill import expected, stored_episode, write_file

import jaxtraj

SMALL = ["obs/agent/qpos", "obs/extra/is_grasped"]
CAMERA = ["obs/camera/depth", "obs/camera/rgb"]
OTHERS = ["action", "terminated", "truncated", "success", "reward"]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write_sample("maniskill.h5", tmp_path_factory.mktemp("load"))


@pytest.fixture
def stored():
    rng = np.random.default_rng(3)
    return [stored_episode(rng, length) for length in (4, 5, 6)]


def ids(episodes):
    return [meta["id"] for meta in episodes.meta]


@pytest.mark.parametrize(
    ("arguments", "paths"),
    [
        ({}, SMALL + CAMERA + OTHERS),
        ({"keys": "obs/camera/"}, CAMERA),
        ({"keys": ["*/*/rgb", "act*"]}, ["obs/camera/rgb", "action"]),
        ({"keys": ["*/a*"]}, ["obs/agent/qpos"]),
        ({"exclude": "obs"}, OTHERS),
        (
            {"keys": ["obs", "env_states"], "exclude": ["obs/camera"]},
            [*SMALL, "env_states/actors/cube"],
        ),
        ({"keys": ["obs/agent", "next_obs"]}, ["obs/agent/qpos", "next_obs/agent/qpos"]),
        ({"keys": ["obs/agent", "goal_obs/*/rgb"]}, ["obs/agent/qpos", "goal_obs/camera/rgb"]),
        (
            {"keys": ["*", "next_obs"], "exclude": ["obs/camera", "obs/extra", "env_states"]},
            ["obs/agent/qpos", *OTHERS, "next_obs/agent/qpos"],
        ),
    ],
)
def test_keys_and_exclude(sample, arguments, paths):
    assert sorted(load(sample.path, **arguments).paths) == sorted(paths)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keys": ["actions"]}, "'actions'.*Did you mean 'action'"),
        ({"keys": ["rgb"]}, "Did you mean.*'obs/camera/rgb'"),
        ({"keys": ["obs/cam"]}, "matches no key"),
        ({"exclude": ["obs/camra"]}, "`exclude`.*'obs/camera'"),
        ({"keys": "action", "exclude": "action"}, "leave no key"),
        ({"keys": []}, "empty"),
        ({"dtypes": {"acton": "float16"}}, "`dtypes`.*'action'"),
        ({"dtypes": {"action": str}}, "numeric"),
        ({"where": lambda meta: False}, "no episode of its 11 is left after where"),
        ({"where": lambda meta: meta["sucess"]}, "no meta key 'sucess'.*'success'"),
        ({"limit": 0}, "at least 1"),
        ({"cache": "ram"}, "'low_dim'"),
        ({"max_memory": "lots"}, "8GB"),
        ({"align": "first"}, "drop_first_action"),
        ({"on_error": "ignore"}, "'skip'"),
        ({"format": "hdf5"}, "'maniskill'"),
        ({"format": "robomimic"}, "its format is 'maniskill'"),
        ({"options": {"bgr": True}}, "no option 'bgr'"),
        ({"split": "train"}, "no split 'train'"),
        ({"keys": "task_id"}, "no task.*with_meta"),
    ],
)
def test_bad_arguments_say_what_would_work(sample, arguments, message):
    with pytest.raises(ValueError, match=message):
        load(sample.path, **arguments)


def test_success_only_then_where_then_limit(sample):
    seen = []

    def is_long(meta):
        seen.append(meta["id"])
        return meta["length"] > 4

    episodes = load(sample.path, success_only=True, where=is_long, limit=3)
    assert (ids(episodes), seen) == ([1, 4, 5], [1, 2, 4, 5])
    assert_same(episodes[2], sample.episodes[5])


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_dtypes_convert_but_never_wrap(sample, cache):
    dtypes = {"obs": np.float32, "obs/camera/rgb": "uint8", "action": ">f8"}
    episode = load(sample.path, dtypes=dtypes, cache=cache)[3]
    wanted = dict.fromkeys(SMALL + CAMERA[:1], np.float32) | {"action": np.float64}
    assert_same(
        episode, {p: v.astype(wanted.get(p, v.dtype)) for p, v in sample.episodes[3].items()}
    )
    with pytest.raises(jaxtraj.FormatError, match="traj_0.*depth.*does not fit in uint8"):
        load(sample.path, dtypes={"obs/camera/depth": np.uint8}, cache=cache)[0]


@pytest.mark.parametrize(("value", "dtype"), [(1e6, "float16"), (np.nan, "int32"), (-1.0, "uint8")])
def test_a_float_that_does_not_fit_is_an_error(tmp_path, value, dtype):
    path = write_file(tmp_path / "a.h5", [{"actions": np.array([0.0, value])}])
    with pytest.raises(jaxtraj.FormatError, match=f"does not fit in {dtype}"):
        load(path, keys="action", dtypes={"action": dtype})


def test_text_loads_only_when_named(tmp_path, stored):
    for episode in stored:
        episode["obs/note"] = np.array(["é"] * (len(episode["actions"]) + 1), h5py.string_dtype())
    path = write_file(tmp_path / "a.h5", stored)
    assert "obs/note" not in load(path, keys=["obs", "obs/*"]).paths
    source = jaxtraj.WindowSource(load(path, keys="obs/note"), {"obs": [-1, 0]}, pad="zero")
    assert source[0]["obs"]["note"].tolist() == ["", "é"]


FAULTS = {
    "missing": ("rewards", None, "'reward'.*is missing"),
    "extra": ("fail", np.zeros(5, bool), "'fail'.*has 5 rows.*is missing"),
    "shape": ("obs/agent/qpos", np.zeros((6, 8), np.float32), r"qpos.*\(8,\).*\(9,\)"),
    "no terminal": ("obs/agent/qpos", np.zeros((5, 9), np.float32), "qpos.*has 5 rows"),
    "long obs": ("obs/agent/qpos", np.zeros((7, 9), np.float32), "qpos.*7 rows.*5 or 6"),
    "long reward": ("rewards", np.zeros(6, np.float32), "reward.*6 rows.*5 were expected"),
    "dangling": ("rewards", h5py.ExternalLink("gone.h5", "/r"), "reward.*gone.h5"),
}


@pytest.mark.parametrize(("key", "value", "message"), FAULTS.values(), ids=FAULTS)
def test_an_odd_episode_is_named_or_skipped(tmp_path, stored, key, value, message):
    stored[1] = {k: v for k, v in (stored[1] | {key: value}).items() if v is not None}
    path = write_file(tmp_path / "a.h5", stored)
    with pytest.raises(jaxtraj.FormatError, match=f"^[^:]*a.h5, episode 'traj_1'.*{message}"):
        load(path)
    with pytest.warns(UserWarning, match="Skipped 1") as caught:
        episodes = load(path, on_error="skip")
    assert len(caught) == 1 and ids(episodes) == [0, 2]
    assert [entry["episode"] for entry in episodes.info["skipped"]] == ["traj_1"]
    assert_same(episodes[1], expected(stored[2]))
    # What is not selected is not looked at.
    assert len(load(path, keys="action")) == 3
    assert len(load(path, where=lambda meta: meta["id"] != 1)) == 2


def test_the_odd_one_out_may_be_the_first(tmp_path, stored):
    del stored[0]["rewards"]
    with pytest.raises(jaxtraj.FormatError, match="^[^:]*'traj_0', key 'reward': is missing"):
        load(write_file(tmp_path / "a.h5", stored))


@pytest.mark.parametrize("cache", ["all", "disk"])
def test_a_damaged_chunk_is_named_or_skipped(tmp_path, stored, cache):
    path = write_file(tmp_path / "a.h5", stored)
    with h5py.File(path) as file:
        chunk = file["traj_1/obs/camera/rgb"].id.get_chunk_info(5)
    with path.open("r+b") as stream:
        stream.seek(chunk.byte_offset + 20)
        stream.write(b"damage")
    with pytest.raises(jaxtraj.FormatError, match="traj_1.*rgb.*damaged"):
        load(path, cache=cache)
    with pytest.warns(UserWarning, match="Skipped 1"):
        episodes = load(path, cache=cache, on_error="skip")
    assert ids(episodes) == [0, 2]
    assert_same(episodes[1], expected(stored[2]))
    assert len(load(path, exclude="obs/camera/rgb", cache=cache)) == 3


@pytest.mark.parametrize(
    ("dtypes", "common"),
    [
        (("i2", "u2"), "i4"),
        (("f4", ">f8"), "f8"),
        (("?", "u1"), "u1"),
        (("i8", "f8"), None),
        (("u8", "i1"), None),
    ],
)
def test_dtypes_that_differ_are_promoted_without_loss_or_refused(tmp_path, dtypes, common):
    arrays = [np.array([0, 1 if dtype == "?" else 101], dtype) for dtype in dtypes]
    path = write_file(tmp_path / "a.h5", [{"actions": array} for array in arrays])
    if common is None:
        with pytest.raises(jaxtraj.FormatError, match="traj_1.*dtypes="):
            load(path, keys="action")
    else:
        steps = load(path, keys="action").steps()
        assert_same(steps, {"action": np.concatenate(arrays).astype(common)})


def test_skipping_costs_only_the_episode_whose_dtype_cannot_join(tmp_path):
    arrays = [np.ones(2, dtype) for dtype in ("i8", "f4", "f8", "f4")]
    path = write_file(tmp_path / "a.h5", [{"actions": array} for array in arrays])
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert ids(load(path, keys="action", on_error="skip")) == [1, 2, 3]


def test_progress_is_shown_when_asked_for_and_not_in_logs(sample, capsys):
    load(sample.path)
    assert capsys.readouterr() == ("", "")
    load(sample.path, progress=True)
    assert "Loading: 100%" in capsys.readouterr().err


def test_views_take_the_dtype_of_obs_rather_than_that_of_a_star(sample):
    dtypes = {"*": "float32", "obs/camera/rgb": "uint8"}
    spec = load(sample.path, keys=["*", "next_obs"], dtypes=dtypes).spec
    assert spec["next_obs"] == spec["obs"] and spec["obs"]["camera"]["rgb"].dtype == np.uint8


def test_select_gives_next_obs_the_leaves_of_obs_as_load_does(sample):
    loaded = load(sample.path, keys=["*", "next_obs"])
    keys = ["obs/agent", "next_obs"]
    assert loaded.select(keys).paths == load(sample.path, keys=keys).paths
    assert loaded.select("*").paths == loaded.paths


def test_align_is_refused_for_a_terminal_observation_even_if_that_is_not_loaded(sample):
    with pytest.raises(ValueError, match="terminal observation already"):
        load(sample.path, keys="action", align="drop_last_action")
