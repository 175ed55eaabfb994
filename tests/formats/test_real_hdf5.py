"""Real ManiSkill and robomimic files against the values that their own readers gave."""

import json
import warnings

import h5py
import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, flat, load

import jaxtraj

MANISKILL = [
    "bench/pickcube.rgbd.pd_ee_delta_pos.physx_cpu.h5",
    "maniskill/pickcube.state.pd_ee_delta_pos.physx_cpu.h5",
    *(f"maniskill/pickcube_{name}.h5" for name in ("merged", "mixed_first_fails", "none")),
    *(f"maniskill/pickcube_{name}.h5" for name in ("rgb_depth_seg", "state_dict")),
    "maniskill/tworobot_dict_actions_b4.h5",
]
ROBOMIMIC = [
    f"robomimic/lift_{name}.hdf5"
    for name in ("image", "image_compressed_no_next_obs", "low_dim", "raw", "robosuite_unconverted")
]
NAMES = {"actions": "action", "rewards": "reward", "dones": "done"}


def our_path(stored):
    top, slash, rest = stored.partition("/")
    return NAMES.get(top, top) + slash + rest


@pytest.mark.filterwarnings("ignore:.*raw recording")
@pytest.mark.parametrize("cache", CACHE_MODES)
@pytest.mark.parametrize("name", MANISKILL + ROBOMIMIC)
def test_expected_values(recording, name, cache):
    path = recording(f"recorded/{name}")
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    leaves = {our_path(stored): leaf for stored, leaf in expected["leaves"].items()}
    named = {path.split("/")[0] for path in leaves} & {"env_states", "states", "next_obs"}
    episodes = load(path, keys=["*", *named], cache=cache)

    assert [meta["name"] for meta in episodes.meta] == expected["episode_names"]
    assert episodes.lengths.tolist() == expected["episode_lengths"]
    success = expected["success"] if name in MANISKILL else [None] * len(episodes)
    assert [meta["success"] for meta in episodes.meta] == success
    steps = flat(episodes.steps())
    assert sorted(steps) == sorted(leaves)
    for key, leaf in leaves.items():
        assert (steps[key].dtype.name, list(steps[key].shape[1:])) == (leaf["dtype"], leaf["shape"])
        assert steps[key].sum(dtype=np.float64) == pytest.approx(leaf["sum"], rel=1e-6, abs=1e-6)
    for split, members in expected.get("masks", {}).items():
        in_split = [meta["name"] for meta in episodes.filter(splits=split).meta]
        assert set(in_split) == set(members) & set(expected["episode_names"])


@pytest.mark.parametrize("name", [MANISKILL[0], MANISKILL[5], ROBOMIMIC[1]])
def test_every_value_equals_h5py(real_data, name):
    """Sums would not show pixels that are in the wrong place."""
    path = real_data / "recorded" / name
    episodes = load(path, keys="obs", limit=4)
    with h5py.File(path) as file:
        for episode, meta in zip(episodes, episodes.meta):
            group = file.get("data", file)[meta["name"]]
            assert_same(episode, {key: group[key][: meta["length"]] for key in episodes.paths})


def test_a_killed_recording_is_a_format_error(real_data):
    with pytest.raises(jaxtraj.FormatError, match="pickcube_killed.h5.*killed"):
        load(real_data / "recorded/maniskill/pickcube_killed.h5")


def test_success_only_where_the_first_episode_failed(real_data):
    path = real_data / "recorded/maniskill/pickcube_mixed_first_fails.h5"
    assert [meta["id"] for meta in load(path, success_only=True).meta] == [1, 2, 4]


def test_observations_keep_their_stored_order(real_data):
    episodes = load(real_data / "recorded/maniskill/pickcube_rgb_depth_seg.h5", keys="obs/extra")
    assert [path.split("/")[-1] for path in episodes.paths] == [
        "is_grasped",
        "tcp_pose",
        "goal_pos",
    ]


def test_public_files(real_data):
    episodes = load(real_data / "public/maniskill_ppo_eval")
    assert (episodes.lengths.tolist(), episodes[1]["obs"].shape) == ([50, 50], (50, 42))
    with pytest.warns(UserWarning, match="dataset_states_to_obs.py"):
        assert load(real_data / "public/robosuite_raw").lengths[0] == 1382
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        states = load(real_data / "public/robosuite_raw", keys="states")
    assert states[0]["states"].shape == (1382, 31)
