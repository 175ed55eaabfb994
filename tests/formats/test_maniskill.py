import json

import numpy as np
import pytest
from helpers import assert_same, load
from samples.maniskill import expected, stored_episode, write_file

import jaxtraj


@pytest.fixture
def stored():
    rng = np.random.default_rng(1)
    episodes = [stored_episode(rng, length, images=False) for length in (5, 3, 6)]
    for episode, success in zip(episodes, (False, True, True)):
        episode["success"][:] = not success
        episode["success"][-1] = success
    return episodes


def successes(episodes):
    return [meta["success"] for meta in episodes.meta]


def test_success_is_the_sidecars_else_the_last_steps(tmp_path, stored):
    assert successes(load(write_file(tmp_path / "a.h5", stored), keys="action")) == [
        False,
        True,
        True,
    ]
    records = [
        {"episode_id": 0, "success": True, "episode_seed": 7},
        {"episode_id": 1, "info": {"success": False}, "reset_kwargs": {"seed": 8}},
        {"episode_id": 2, "control_mode": {"panda-0": "pd_joint_pos"}},
    ]
    episodes = load(write_file(tmp_path / "b.h5", stored, records))
    assert successes(episodes) == [True, False, True]
    assert [meta["seed"] for meta in episodes.meta] == [7, 8, None]
    assert episodes.meta[2]["control_mode"] == {"panda-0": "pd_joint_pos"}
    assert episodes.info["env_id"] == episodes.meta[0]["env_id"] == "PickCube-v1"


def test_unknown_success_cannot_be_filtered(tmp_path, stored):
    path = write_file(tmp_path / "a.h5", [{k: e[k] for k in e if k != "success"} for e in stored])
    assert successes(load(path)) == [None] * 3
    with pytest.raises(ValueError, match="traj_0.*success_only"):
        load(path, success_only=True)


def test_maniskill2_layout(tmp_path):
    def episode(n):
        return {
            "obs/image/depth": np.arange((n + 1) * 4, dtype=np.uint16).reshape(n + 1, 2, 2) + 60000,
            "obs/extra": {},
            "actions": np.ones((n, 2), np.float32),
            "success": np.ones(n, bool),
            "env_states": np.arange(n + 1.0)[:, None],
            "env_init_state": np.zeros(n),
        }

    path = write_file(tmp_path / "a.h5", {10: episode(1), 2: episode(1), 5: episode(0)})
    with pytest.warns(UserWarning, match="1 episode.* no steps.*traj_5"):
        episodes = load(path, keys=["*", "env_states"])
    assert [(meta["id"], meta["name"]) for meta in episodes.meta] == [(0, "traj_2"), (2, "traj_10")]
    assert episodes.paths == ["obs/image/depth", "action", "success", "env_states"]
    assert_same(episodes[0]["obs"], {"image/depth": episode(1)["obs/image/depth"][:1]})
    assert episodes[0]["env_states"].tolist() == [[0.0]]


def test_dict_actions_and_array_observations(tmp_path):
    episode = {"obs": np.arange(5.0), "actions/left": np.ones((4, 2)), "actions/right": np.ones(4)}
    episodes = load(write_file(tmp_path / "a.h5", [episode | {"fail": np.zeros(4, bool)}]))
    assert episodes.paths == ["obs", "action/left", "action/right", "fail"]
    assert episodes[0]["obs"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("obs", [{"obs": {}}, {}])
def test_raw_demonstrations(tmp_path, obs):
    path = write_file(tmp_path / "raw.h5", [obs | {"actions": np.ones((n, 2))} for n in (2, 3)])
    with pytest.warns(UserWarning, match="replay_trajectory --traj-path") as caught:
        assert load(path).paths == ["action"]
    assert [warning.filename for warning in caught] == [load.__code__.co_filename]
    for key in ("obs", "obs/agent", "next_obs"):
        with pytest.raises(jaxtraj.FormatError, match="replay_trajectory"):
            load(path, keys=[key, "action"])
    assert load(path, keys="action").num_steps == 5


SIDECAR = {
    "env_info": {"env_id": "Würfel-v1", "limit": float("nan")},
    "episodes": [
        {"episode_id": "2", "success": "False", "elapsed_steps": "6"},
        {"episode_id": 0.0, "success": "true"},
        {"episode_id": 1, "success": 0},
    ],
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_sidecars_as_people_save_them(tmp_path, stored, encoding):
    path = write_file(tmp_path / "a.H5", stored)
    text = "\n" + json.dumps(SIDECAR, indent=1, ensure_ascii=False) + "\n\n"
    path.with_suffix(".json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    episodes = load(path)
    assert successes(episodes) == [True, False, False]
    assert (episodes.info["format"], episodes.info["env_id"]) == ("maniskill", "Würfel-v1")
    assert_same(episodes[1], expected(stored[1]))


@pytest.mark.parametrize(
    ("ids", "labels"),
    [
        ([2, 0], [True, True, False]),
        ([0, 1, 2, 3], [True, False, False]),
        ([0, 1, 1], [True, True, True]),
        ([None, None, None], [False, True, True]),
    ],
)
def test_a_sidecar_of_other_episodes_never_mislabels(tmp_path, stored, ids, labels):
    records = [{"episode_id": number, "success": number == 0} for number in ids]
    with pytest.warns(UserWarning, match=f"lists {len(ids)} episodes.*holds 3"):
        assert successes(load(write_file(tmp_path / "a.h5", stored, records))) == labels


def test_a_record_of_another_length_is_ignored(tmp_path, stored):
    records = [{"episode_id": n, "elapsed_steps": 5, "success": False} for n in range(3)]
    with pytest.warns(UserWarning, match="gives 'traj_1' 5 steps, but it has 3"):
        episodes = load(write_file(tmp_path / "a.h5", stored, records), success_only=True)
    assert [meta["id"] for meta in episodes.meta] == [1, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"episodes": [', "not valid JSON"),
        ("[]", "expected a JSON object"),
        ('{"episodes": 3}', "should be a list"),
        ("[" * 100_000, "nests too deeply"),
        ("", "empty"),
        ("<!DOCTYPE html><p>404", "web page"),
    ],
    ids=range(6),
)
def test_a_broken_sidecar_is_named(tmp_path, stored, text, cause):
    path = write_file(tmp_path / "a.h5", stored)
    path.with_suffix(".json").write_text(text)
    with pytest.raises(jaxtraj.FormatError, match=f"a.json.*{cause}"):
        load(path)


def test_a_sidecar_over_the_size_limit_is_refused_unread(tmp_path, stored):
    path = write_file(tmp_path / "a.h5", stored)
    with path.with_suffix(".json").open("wb") as sidecar:
        sidecar.truncate(2**30)
    with pytest.raises(jaxtraj.FormatError, match="over the limit"):
        load(path)
