import itertools
import json

import h5py
import numpy as np
import pytest
from helpers import assert_same, load
from samples import write_sample
from samples.robomimic import expected, stored_demo, write_file

import jaxtraj


@pytest.fixture
def demos():
    rng = np.random.default_rng(2)
    return {n: stored_demo(rng, length, images=False) for n, length in ((1, 3), (2, 5), (10, 4))}


def names(episodes):
    return [meta["name"] for meta in episodes.meta]


def test_filter_keys(tmp_path, demos):
    masks = {"train": [10, 1], "all": [1, 2, 10], "stale": [2, 77], "none": []}
    path = write_file(tmp_path / "a.hdf5", demos, masks)
    train = load(path, split="train")
    assert [(meta["id"], meta["name"]) for meta in train.meta] == [(0, "demo_1"), (2, "demo_10")]
    assert train.meta[0]["splits"] == ("all", "train")
    assert train.info["splits"] == ["all", "none", "stale", "train"]
    with pytest.raises(ValueError, match="no split 'valid'.*'stale', 'train'"):
        load(path, split="valid")
    with pytest.warns(UserWarning, match="demo_77"):
        assert names(load(path, split="stale")) == ["demo_2"]
    with pytest.raises(ValueError, match="'none' is empty"):
        load(path, split="none")


def test_attributes_become_meta_and_info(tmp_path, demos):
    ep_meta = json.dumps({"lang": "open the drawer", "layout_id": 4, "length": -1})
    attributes = {1: {"ep_meta": ep_meta, "success": np.bool_(True), "seed": np.int64(5)}}
    episodes = load(write_file(tmp_path / "a.hdf5", demos, attributes=attributes))
    first, second, _ = episodes.meta
    assert (first["task"], first["layout_id"], first["length"]) == ("open the drawer", 4, 3)
    assert (first["success"], first["seed"], second["success"], second["task"]) == (
        True,
        5,
        None,
        None,
    )
    assert first["ep_meta"]["layout_id"] == 4 and "model_file" not in first
    assert episodes.info["env_args"]["env_name"] == episodes.info["env_id"] == "Lift"
    assert episodes.info["fps"] == 20
    json.dumps([episodes.meta, episodes.info])


def test_a_folder_of_libero_tasks(tmp_path, demos):
    for name, text in (("b_10", "put it down"), ("b_2", '"pick it up"')):
        shared = {"problem_info": json.dumps({"language_instruction": text}), "env_args": ""}
        write_file(tmp_path / f"{name}.hdf5", demos, data_attributes=shared)
    episodes = load(tmp_path, keys=["action", "task_id"])
    assert episodes.tasks == ["pick it up", "put it down"]
    assert [episode["task_id"][0] for episode in episodes] == [0, 0, 0, 1, 1, 1]
    late = load(tmp_path, keys="task_id", where=lambda meta: meta["id"] > 3)
    assert late.tasks == episodes.tasks and late[0]["task_id"].tolist() == [1] * 5


def test_arrays_that_are_not_per_step_are_no_leaves_even_where_the_length_matches(tmp_path, demos):
    extras = {"src_demo_inds": np.arange(3), "initial_state/cube": np.ones((3, 7))}
    extras |= {"subtask_ends": np.arange(3), "scale": np.float64(2)}
    stored = {n: demo | extras | {"datagen_info/pose": demo["states"]} for n, demo in demos.items()}
    path = write_file(tmp_path / "a.hdf5", stored)
    assert load(path).paths == ["action", "datagen_info/pose", "done", "obs/object", "reward"]
    assert load(path, limit=1).paths == load(path).paths
    only = {1: {k: v for k, v in stored[1].items() if k != "subtask_ends"}}
    assert load(write_file(tmp_path / "b.hdf5", only)).paths == load(path).paths


def test_isaac_lab_layout(tmp_path):
    def demo(n):
        return {
            "actions": np.ones((n, 2)),
            "obs": np.ones((n, 3)),
            "states/robot/q": np.ones((n, 1)),
        }

    stored = {0: demo(2), 3: {"initial_state/robot/q": np.ones((1, 1))}, 4: demo(1)}
    with pytest.warns(UserWarning, match="no steps: 'demo_3'"):
        episodes = load(
            write_file(tmp_path / "a.hdf5", stored, compression="gzip"), keys=["*", "states"]
        )
    assert (names(episodes), episodes.paths[-1]) == (["demo_0", "demo_4"], "states/robot/q")
    with pytest.raises(jaxtraj.FormatError, match="b.hdf5.*no episodes"):
        load(write_file(tmp_path / "b.hdf5", {}))


def test_raw_demonstrations(tmp_path, demos):
    raw = {n: {key: demo[key] for key in ("actions", "states")} for n, demo in demos.items()}
    path = write_file(tmp_path / "a.hdf5", raw)
    with pytest.warns(UserWarning, match="dataset_states_to_obs.py"):
        assert load(path).paths == ["action"]
    with pytest.raises(jaxtraj.FormatError, match="dataset_states_to_obs.py"):
        load(path, keys="obs")


def test_next_obs_has_the_leaves_and_dtypes_of_obs(tmp_path):
    sample = write_sample("robomimic.hdf5", tmp_path)
    keys = ["obs/object", "next_obs", "goal_obs"]
    episodes = load(sample.path, keys=keys, dtypes={"obs": np.float32})
    following = sample.next_obs[1]["next_obs/object"].astype(np.float32)
    assert sorted(episodes.paths) == ["goal_obs/object", "next_obs/object", "obs/object"]
    assert_same(episodes[1]["next_obs"], {"object": following})
    assert_same(episodes[1]["goal_obs"], {"object": following[[-1] * len(following)]})
    # The last row of `obs` is not the last observation that this file holds.
    with pytest.raises(ValueError, match="Name it when loading"):
        load(sample.path).select("goal_obs")


def test_stored_values_survive_gaps_in_ids_and_wrong_counts(tmp_path, demos):
    episodes = load(write_file(tmp_path / "a.hdf5", demos))
    for episode, demo in zip(episodes, demos.values(), strict=True):
        assert_same(episode, expected(demo))


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize(("stack", "length"), list(itertools.product((1, 3), (1, 2))))
def test_sequence_dataset_without_padding_is_pad_drop(tmp_path, demos, stack, length):
    steps = range(1 - stack, length)
    source = jaxtraj.WindowSource(
        load(write_file(tmp_path / "a.hdf5", demos)), {"action": steps}, pad="drop"
    )
    windows = [
        demo["actions"][first : first + len(steps)]
        for demo in demos.values()
        for first in range(len(demo["actions"]) - len(steps) + 1)
    ]
    np.testing.assert_array_equal(source.take(range(len(source)))["action"], windows)


def test_liberos_robot_states_stay_with_the_observations(tmp_path):
    t = np.arange(5.0)
    demo = {"actions": t, "states": t, "obs/joints": t + 1, "robot_states": t + 1}
    path = write_file(tmp_path / "a.hdf5", {0: demo})
    episode = load(path, keys=["*", "states"], align="drop_first_action")[0]
    assert_same(episode, dict.fromkeys(["action", "states", "obs/joints", "robot_states"], t[1:]))


def test_one_demo_with_short_actions_does_not_make_other_arrays_stray(tmp_path):
    demo = {"actions": np.ones(10), "actions_abs": np.ones(10), "obs/x": np.ones(10)}
    stored = dict.fromkeys(range(5), demo) | {5: demo | {"actions": np.ones(7)}}
    assert "actions_abs" in load(write_file(tmp_path / "a.hdf5", stored), limit=2).paths


def test_what_is_left_out_is_said(tmp_path, demos):
    extras = {"obs/pairs": np.zeros(3, "i4,f4"), "ends": np.arange(9), "step_id": np.ones(3)}
    path = write_file(tmp_path / "a.hdf5", {1: demos[1] | extras, "1_aug": {"notes": np.ones(2)}})
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        load(path, keys=["*", "step_id"])
    for warning, text in zip(caught, ("demo_1_aug", "dataset's own", "obs/pairs"), strict=True):
        assert text in str(warning.message)
    with pytest.warns(UserWarning, match="aug"), pytest.raises(ValueError, match="has 9 rows"):
        load(path, keys="ends")


@pytest.mark.parametrize("keys", [None, ["obs", "action"]])
def test_skipping_keeps_the_demos_that_have_observations(tmp_path, demos, keys):
    write_file(tmp_path / "a_raw.hdf5", {n: {"actions": d["actions"]} for n, d in demos.items()})
    write_file(tmp_path / "b.hdf5", {1: demos[1]})
    with pytest.warns(UserWarning, match="Skipped 3"):
        assert "obs/object" in load(tmp_path, keys=keys, on_error="skip").paths


def write_isaac_lab(path, version=None, **env_args):
    env_args = json.dumps({"env_name": "Stack", "type": 2} | env_args)
    demo = {"actions": np.ones((5, 2)), "obs/eef_quat": np.ones((5, 4))}
    write_file(path, {0: demo}, data_attributes={"env_args": env_args})
    if version is not None:
        with h5py.File(path, "a") as file:
            file.attrs["format_version"] = version
    return path


def test_isaac_labs_two_quaternion_orders_are_shown_and_not_joined_in_silence(tmp_path):
    old, new = (jaxtraj.load(write_isaac_lab(tmp_path / f"{v}.hdf5", v)) for v in (None, 1))
    for episodes, marks in ((old, (None, "wxyz")), (new, (1, "xyzw"))):
        for shown in (episodes.info, episodes.meta[0]):
            assert (shown["format_version"], shown["quaternion_order"]) == marks
    with pytest.raises(jaxtraj.FormatError, match="quaternions"):
        jaxtraj.load(tmp_path)


def test_robosuites_controller_is_the_control_mode(tmp_path):
    def arm(**config):
        return {"type": "BASIC", "body_parts": {"right": {"type": "OSC_POSE", **config}}}

    def write(name, config):
        with h5py.File(tmp_path / name, "w") as file:
            file["data/demo_0/actions"], file["data/demo_0/obs/x"] = np.zeros((2, 3, 7))
            env_args = {"type": 1, "env_kwargs": {"controller_configs": config}}
            file["data"].attrs["env_args"] = json.dumps(env_args)
        return tmp_path / name

    deltas = [{"type": "OSC_POSE", "control_delta": True}, arm(input_type="delta"), arm()]
    paths = [write(f"{number}.hdf5", config) for number, config in enumerate(deltas)]
    assert {meta["control_mode"] for meta in jaxtraj.load(paths).meta} == {"OSC_POSE"}
    others = [{"type": "OSC_POSE", "control_delta": False}, arm(input_type="absolute")]
    for config in [*others, {"type": "JOINT_VELOCITY"}]:
        with pytest.raises(jaxtraj.FormatError, match="control modes"):
            jaxtraj.load([paths[0], write("other.hdf5", config)])


@pytest.mark.parametrize("env_args", [{"type": 1}, {"env_kwargs": {}}])
def test_no_quaternion_order_is_claimed_for_other_recorders(tmp_path, env_args):
    episodes = jaxtraj.load(write_isaac_lab(tmp_path / "a.hdf5", **env_args))
    assert not {"quaternion_order", "format_version"} & {*episodes.info, *episodes.meta[0]}


def test_robomimics_script_is_advised_only_for_states_that_it_can_replay(tmp_path):
    demo = {"action": np.ones((8, 11)), "state": np.ones((8, 20)), "state_size": np.full(8, 20)}
    assert set(jaxtraj.load(write_file(tmp_path / "a.hdf5", {0: demo})).paths) == set(demo)
    demo = {"actions": np.ones((8, 7)), "states": np.ones((8, 20))}
    with pytest.warns(UserWarning, match="dataset_states_to_obs"):
        jaxtraj.load(write_file(tmp_path / "b.hdf5", {0: demo}))


LIBERO = {"problem_info": json.dumps({"language_instruction": "go"}), "bddl_file_name": "a.bddl"}


def write_walk(path, observes_after, attributes, lengths=(6, 4)):
    """A point that each action moves. `states` is where it was before the action."""
    rng, demos = np.random.default_rng(len(path.name)), {}
    for number, length in enumerate(lengths):
        actions = rng.integers(1, 99, (length, 2))
        before = actions.cumsum(axis=0) - actions
        seen = before + actions * observes_after
        demos[number] = {"actions": actions, "states": before, "obs/at": seen, "robot_states": seen}
        demos[number]["dones"] = np.arange(length) == length - 1
    return write_file(path, demos, data_attributes=attributes)


def assert_leads_on(positions, actions):
    np.testing.assert_array_equal(np.diff(positions, axis=0), actions[:-1])


@pytest.mark.parametrize("way", ["all", "low_dim", "stream", "index", "saved"])
@pytest.mark.parametrize("first", ["a", "c"])
def test_liberos_own_files_are_aligned_beside_regenerated_ones(tmp_path, way, first):
    (folder := tmp_path / "data").mkdir()
    write_walk(folder / f"{first}_own.hdf5", True, LIBERO)
    write_walk(folder / "b_replayed.hdf5", False, {})
    arguments = {"stream": {"stream": True}, "index": {"index": tmp_path / "index"}, "saved": {}}
    for _ in range(2):
        episodes = load(folder, keys=["*", "states"], **arguments.get(way, {"cache": way}))
    assert [entry["undo"] for entry in episodes.info["corrections"]] == ['align="as_stored"']
    if way == "saved":
        episodes.save(tmp_path / "copy")
        episodes = load(tmp_path / "copy")
    assert episodes.lengths.tolist() == ([5, 3, 6, 4] if first == "a" else [6, 4, 5, 3])
    for episode in episodes:
        assert episode["done"][-1]
        for positions in (episode["obs"]["at"], episode["robot_states"], episode["states"]):
            assert_leads_on(positions, episode["action"])
    with pytest.raises(ValueError, match="b_replayed.*drop_last_action"):
        load(folder, keys="next_obs")
    assert "corrections" not in load(folder, where=lambda meta: "replayed" in meta["file"]).info


def test_an_explicit_align_replaces_liberos_default(tmp_path):
    path = write_walk(tmp_path / "a.hdf5", True, LIBERO)
    with h5py.File(path) as file:
        actions, seen = file["data/demo_0/actions"][()], file["data/demo_0/obs/at"][()]
    for align, kept in (
        ("as_stored", actions),
        ("drop_first_action", actions[1:]),
        ("drop_last_action", actions[:-1]),
    ):
        episodes = load(path, keys=["obs", "action"], align=align)
        assert_same(episodes[0], {"action": kept, "obs/at": seen[: len(kept)]})
        assert "corrections" not in episodes.info
    assert_same(load(path, keys="next_obs")[0], {"next_obs/at": seen[1:]})
    assert jaxtraj.from_steps({"action": actions}, [6], align="as_stored").lengths.tolist() == [6]


def test_a_new_name_does_not_undo_liberos_alignment(tmp_path):
    path = write_walk(tmp_path / "a.hdf5", True, LIBERO)
    episode = load(path, rename={"at": "obs/at", "obs/sim": "states"})[0]
    assert_leads_on(episode["at"], episode["action"])
    assert_same(episode["obs"], {"sim": episode["at"]})


def test_only_liberos_whole_signature_aligns(tmp_path):
    for name in LIBERO:
        path = write_walk(tmp_path / "a.hdf5", False, {name: LIBERO[name]})
        assert load(path).lengths.tolist() == [6, 4]
    steps = np.ones((4, 2))
    for more in ({"obs/at": steps}, {"obs/at": np.ones((5, 2)), "robot_states": steps}):
        path = write_file(tmp_path / "b.hdf5", {0: {"actions": steps} | more}, None, None, LIBERO)
        assert load(path).lengths.tolist() == [4]


def test_an_observation_that_is_the_label_loads_only_by_its_full_path(tmp_path):
    actions = np.random.default_rng(0).normal(size=(9, 3))
    demo = {"actions": actions, "obs/joints": actions, "obs/prev_actions": np.roll(actions, 1, 0)}
    resting = {name: 0 * values for name, values in demo.items()}
    write_file(tmp_path / "a.hdf5", {0: demo | {"obs/actions": demo["obs/prev_actions"]}})
    assert "obs/actions" in load(tmp_path).paths
    leaky = [own | {"obs/actions": own["actions"].astype("f4")} for own in (resting, demo)]
    write_file(tmp_path / "b.hdf5", dict(enumerate(leaky)))
    for keys in (["*"], ["obs"], ["obs/*"], ["obs", "goal_obs"]):
        with pytest.warns(UserWarning, match="'obs/actions': left out, since it equals"):
            episodes = load(tmp_path, keys=keys)
        assert {"obs/joints", "obs/prev_actions"} <= set(episodes.paths)
        assert not {"obs/actions", "goal_obs/actions"} & set(episodes.paths)
        whole = eval(f"load(tmp_path, {episodes.info['corrections'][0]['undo']})")
        assert "obs/actions" in whole.paths and "corrections" not in whole.info
    assert "corrections" not in load(tmp_path, exclude="obs/actions").info
    for rename, path in (({"a": "action"}, "obs/actions"), ({"in": "obs"}, "in/actions")):
        with pytest.warns(UserWarning, match="left out, since it equals"):
            assert path not in load(tmp_path, rename=rename).paths
        assert path in load(tmp_path, rename=rename, keys=["*", path]).paths
    assert "label" in load(tmp_path, rename={"label": "obs/actions"}).paths
    # Aligned, it is the action before.
    assert "obs/actions" in load(tmp_path / "b.hdf5", align="drop_first_action").paths


def test_an_observation_that_is_another_form_of_the_label_is_left_out(tmp_path):
    deltas = np.random.default_rng(0).normal(size=(9, 3))
    absolute = dict.fromkeys(("actions_abs", "obs/actions_abs"), deltas.cumsum(axis=0))
    write_file(tmp_path / "a.hdf5", {0: {"actions": deltas, "obs/joints": -deltas} | absolute})
    with pytest.warns(UserWarning, match="'obs/actions_abs': left out"):
        assert load(tmp_path).paths == ["action", "actions_abs", "obs/joints"]


def test_a_file_without_demos_is_left_out_beside_others(tmp_path, demos):
    write_file(tmp_path / "a.hdf5", demos)
    write_file(tmp_path / "b.hdf5", {}, data_attributes={"total": 0})
    with pytest.warns(UserWarning, match="1 dataset.*no episodes.*b.hdf5"):
        assert len(load(tmp_path)) == 3
    write_file(tmp_path / "b.hdf5", {}, data_attributes={"total": 40})
    with pytest.raises(jaxtraj.FormatError, match="b.hdf5.*no episodes.*on_error='skip'"):
        load(tmp_path)


@pytest.mark.parametrize(("group", "prefix"), [("data/", "demo_"), ("", "traj_")])
def test_every_group_with_actions_is_an_episode(tmp_path, group, prefix):
    stored = [f"aug_{prefix}1", f"{prefix}0", f"{prefix}0_aug", f"{prefix}2", f"{prefix}10_b"]
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        for number, name in enumerate(stored):
            file[f"{group}{name}/actions"] = file[f"{group}{name}/obs"] = np.full((3, 2), number)
        file[f"{group}statistics/mean"] = file[f"{group}scale"] = np.ones(2)
    episodes = load(path)
    assert names(episodes) == stored
    assert [episode["action"][0, 0] for episode in episodes] == [0, 1, 2, 3, 4]
    numbered = eval(f"load(path, {episodes.info['corrections'][0]['undo']})")
    assert names(numbered) == [f"{prefix}0", f"{prefix}2"] and "corrections" not in numbered.info
    with h5py.File(path, "a") as file:
        file[f"{group}{prefix}3_aug"] = h5py.ExternalLink("lost.hdf5", "/")
    with pytest.raises(jaxtraj.FormatError, match="3_aug.*lost.hdf5"):
        load(path)


def test_exclude_takes_a_key_that_only_later_demos_have(tmp_path, demos):
    demos[10]["obs/extra"] = demos[10]["actions"]
    path = write_file(tmp_path / "a.hdf5", demos)
    with pytest.raises(jaxtraj.FormatError, match="'obs/extra'.*`exclude`"):
        load(path)
    assert len(load(path, exclude="obs/extra")) == 3
    with pytest.raises(ValueError, match="'obs/extre', which matches no key"):
        load(path, exclude="obs/extre")
