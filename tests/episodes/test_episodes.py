import collections
import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, flat, load, random_trees, stack, without_terminal
from samples import write_sample

import jaxtraj

LENGTHS = [4, 1, 7, 3, 5]


@pytest.fixture
def trees():
    return random_trees(np.random.default_rng(0), LENGTHS)


@pytest.fixture
def episodes(trees):
    meta = {"operator": [7, 7, 8, 7, 8], "task": list("abbab"), "success": [0, 1, 0, 0, 1]}
    return jaxtraj.from_episodes(trees, meta=meta)


def ids(episodes):
    return [meta["id"] for meta in episodes.meta]


def test_the_sequence_and_its_description(episodes, trees):
    expected = without_terminal(trees)
    assert (len(episodes), episodes.num_steps, episodes.lengths.tolist()) == (5, 20, LENGTHS)
    assert episodes.paths == ["obs/state", "obs/arm/joints", "action", "reward", "flag"]
    assert episodes.spec["obs"]["arm"]["joints"] == jax.ShapeDtypeStruct((2, 2), np.float32)
    for number in (0, -1, np.int32(2)):
        assert_same(episodes[number], expected[number])
    assert_same(
        episodes.steps(), {p: np.concatenate([e[p] for e in expected]) for p in expected[0]}
    )
    assert ids(episodes[3:0:-2]) == ids(episodes[[3, -4]]) == ids(episodes[1:][[2, 0]]) == [3, 1]
    assert ids(episodes[episodes.lengths > 4]) == [2, 4]
    assert_same(
        episodes[[4, 4, 0]].steps(), jaxtraj.from_episodes([trees[n] for n in (4, 4, 0)]).steps()
    )
    assert episodes[[]].steps()["action"].shape == (0, 2)
    assert repr(episodes).startswith("Episodes(5 episodes, 20 steps, arrays, 2 successful, 2 tasks")
    assert_same(pickle.loads(pickle.dumps(episodes))[2], copy.deepcopy(episodes)[2])


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (5, IndexError),
        ([0, -6], IndexError),
        ([True], IndexError),
        ("obs", TypeError),
        (1.0, TypeError),
    ],
)
def test_bad_indices(episodes, index, error):
    with pytest.raises(error):
        episodes[index]


def test_nothing_that_is_handed_out_can_change_the_dataset(episodes):
    for array in (episodes[0]["action"], episodes.steps()["action"], episodes.lengths):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    with pytest.raises(TypeError, match="with_meta"):
        episodes.meta[0]["task"] = "other"
    assert np.shares_memory(episodes[1:3][1]["obs"]["state"], episodes[2]["obs"]["state"])


def test_to_jax_it_is_the_list_of_its_episodes(episodes):
    doubled = jax.tree.map(lambda x: 2 * x, episodes)
    assert type(doubled) is list and len(jax.tree.leaves(episodes)) == 25
    np.testing.assert_array_equal(doubled[2]["action"], 2 * episodes[2]["action"])
    assert jax.tree_util.keystr(jax.tree.leaves_with_path(episodes)[5][0]) == "[1]['action']"


def test_from_steps_makes_no_copy_even_of_a_strided_array():
    table = np.arange(30.0).reshape(5, 6)
    episodes = jaxtraj.from_steps({"obs": table[:, ::2], "action": table}, [2, 3])
    assert all(np.shares_memory(leaf, table) for leaf in episodes.steps().values())
    assert table.flags.writeable
    assert_same(
        jaxtraj.StepSource(episodes).take([4, 0]),
        {"obs": table[[4, 0], ::2], "action": table[[4, 0]]},
    )


def test_inputs_are_made_native_and_empty_episodes_left_out():
    tree = {"action": np.arange(3, dtype=">i4"), "word": ["a", "b", "c"]}
    with pytest.warns(UserWarning, match="no steps: 'second'"):
        episodes = jaxtraj.from_steps(tree, [1, 0, 2], meta=[{}, {"name": "second"}, {"x": 1}])
    assert (ids(episodes), episodes.meta[1]["x"]) == ([0, 2], 1)
    assert_same(
        episodes[1], {"action": np.array([1, 2], "i4"), "word": np.array(["b", "c"], object)}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": None}, "'episode_2', key 'reward': only one"),
        ({"reward": np.ones(8)}, "'episode_2', key 'reward': has 8 rows for 7"),
        ({"action": np.ones((7, 3))}, r"'episode_2', key 'action'.*\(3,\)"),
        ({"reward": np.ones(7, np.int64)}, "no type holds both"),
        ({"reward": 1.0}, "single value"),
        ({"reward": [[1], [1, 2]]}, "differ in shape"),
        ({"reward": [object()] * 7}, "dtype object"),
    ],
)
def test_from_episodes_names_the_odd_episode(trees, change, message):
    trees[2] |= change
    with pytest.raises(jaxtraj.FormatError, match=message):
        jaxtraj.from_episodes(trees)


def test_queries(episodes):
    assert ids(episodes.filter(success=False, operator=7, task="a")) == [0, 3]
    assert ids(episodes.filter(lambda meta: meta["length"] > 3, operator=8)) == [2, 4]
    assert len(episodes.filter(operator=1)) == 0
    with pytest.raises(ValueError, match="'operater'.*Did you mean 'operator'.*'success'"):
        episodes.filter(operater=7)
    table = pd.DataFrame(episodes.with_meta(scene=np.arange(5) % 2).meta)
    assert table.groupby("scene")["length"].sum().tolist() == [16, 4]
    assert "scene" not in episodes.meta[0]
    for columns in ({"scene": [1]}, {"scene": "abcde"}, {"length": LENGTHS}):
        with pytest.raises((TypeError, ValueError), match="meta"):
            episodes.with_meta(**columns)


def test_select_renames_and_adds_what_costs_no_storage(episodes, trees):
    renamed = episodes.select({"in/proprio": "obs", "out": "action", "later": "next_obs/state"})
    assert renamed.paths == ["in/proprio/state", "in/proprio/arm/joints", "out", "later"]
    np.testing.assert_array_equal(renamed[2]["later"], trees[2]["obs"]["state"][1:])
    chosen = episodes[2:].select(["obs/state", "goal_obs", "*_id"])
    assert_same(
        chosen[1],
        {
            "obs/state": trees[3]["obs"]["state"][:3],
            "goal_obs/state": trees[3]["obs"]["state"][[3, 3, 3]],
            "episode_id": np.int32([3, 3, 3]),
            "step_id": np.int32([0, 1, 2]),
            "task_id": np.int32([0, 0, 0]),
        },
    )
    for keys in (["nothing"], {"a": "obs", "a/state": "action"}, {"a": "obs/*"}):
        with pytest.raises(ValueError):
            episodes.select(keys)


def test_trim(episodes, trees):
    with pytest.warns(UserWarning, match="'episode_1', 'episode_3'"):
        trimmed = episodes.select(["*", "next_obs", "goal_obs", "step_id"]).trim(2, 1)
    assert (ids(trimmed), [meta["length"] for meta in trimmed.meta]) == ([0, 2, 4], [1, 4, 2])
    state = trees[2]["obs"]["state"]
    expected = {
        "obs/state": state[2:6],
        "next_obs/state": state[3:7],
        "goal_obs/state": state[[7] * 4],
    }
    expected |= {"action": trees[2]["action"][2:6], "step_id": np.arange(4, dtype=np.int32)}
    assert_same(trimmed.select(list(expected))[1], expected)
    with pytest.raises(ValueError, match="leaves no episode"):
        episodes.trim(7)


def test_derive(episodes, trees):
    seen = []

    def to_go(episode, meta):
        seen.append(list(flat(episode)))
        return np.cumsum(episode["reward"][::-1])[::-1] * meta["operator"]

    derived = episodes[::-1].derive("value/to_go", to_go, keys=["reward"])
    assert seen == [["reward"]] * 5
    np.testing.assert_allclose(
        derived[2]["value"]["to_go"][0], 8 * trees[2]["reward"].sum(), rtol=1e-6
    )
    with pytest.raises(jaxtraj.FormatError, match="episode_0.*returned 3 rows for 4"):
        episodes.derive("x", lambda episode, _: np.diff(episode["reward"]), keys="reward")
    with pytest.raises(ValueError, match="cannot both be leaves"):
        episodes.derive("obs", to_go, keys="reward")


def test_concat_renumbers_and_shares_storage(episodes):
    counted = episodes.select(["*", "episode_id", "task_id", "next_obs"])
    other = counted[:2].with_meta(task=["c", "a"])
    both = jaxtraj.concat({"sim": counted[[4, 3]], "real": other})
    assert (ids(both), both.tasks) == ([0, 1, 2, 3], ["a", "b", "c"])
    assert [meta["dataset"] for meta in both.meta] == ["sim", "sim", "real", "real"]
    for number, (episode, original) in enumerate(zip(both, [4, 3, 0, 1])):
        assert set(episode.pop("episode_id")) == {number}
        assert {both.tasks[n] for n in episode.pop("task_id")} == {"baca"[number]}
        assert_same(episode, episodes.select(["*", "next_obs"])[original])
        assert np.shares_memory(episode["action"], episodes[original]["action"])


def test_concat_says_how_parts_differ(episodes):
    other = episodes.select({"action": "obs/state", "extra": "reward"})
    with pytest.raises(
        jaxtraj.FormatError,
        match=r"(?s)'action' is float32 of shape \(2,\) in 0.*\(3,\).*'extra' is absent",
    ):
        jaxtraj.concat([episodes, other])


def test_concat_of_cache_modes_and_of_leaves_that_lie_differently(tmp_path):
    sample = write_sample("maniskill.h5", tmp_path)
    keys = {"now": "obs/camera/rgb", "x": "goal_obs/camera/rgb"}
    parts = [
        load(sample.path, cache="low_dim").select(keys)[:3],
        load(sample.path, cache="disk").select(keys | {"x": "obs/camera/rgb"})[5:],
        load(sample.path, cache="all").select(keys)[[1]],
    ]
    whole = jaxtraj.concat([jaxtraj.concat(parts[:2]), parts[2]])
    records = [record for part in parts for record in jaxtraj.StepSource(part)]
    order = np.random.default_rng(0).permutation(len(records))
    source = pickle.loads(pickle.dumps(jaxtraj.StepSource(whole)))
    assert_same(source.take(order), stack([records[n] for n in order]))
    assert whole.cache == "low_dim"


def labelled(count, **meta):
    return jaxtraj.from_steps({"action": np.zeros(count)}, [1] * count, meta=meta)


@pytest.mark.parametrize("count", [2, 3, 10, 25, 301])
@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.5, 0.999])
def test_split_sizes(count, fraction):
    rest, held = labelled(count).split(fraction, seed=count)
    assert len(held) == min(max(round(fraction * count), 1), count - 1)
    assert sorted(ids(rest) + ids(held)) == list(range(count)) and ids(rest) == sorted(ids(rest))


@pytest.mark.parametrize("seed", range(10))
def test_split_by_groups_and_in_proportion(seed):
    scenes = np.random.default_rng(seed).permutation(np.arange(90) % 30)
    episodes = labelled(90, scene=scenes, task=["abbcbb"[scene % 6] for scene in scenes])
    for stratify in (None, "task"):
        rest, held = episodes.split(0.2, seed=seed, by="scene", stratify=stratify)
        held_scenes = {meta["scene"] for meta in held.meta}
        assert len(held_scenes) == 6 and not held_scenes & {meta["scene"] for meta in rest.meta}
    for held in (held, episodes.split(0.2, seed=seed, stratify="task")[1]):  # noqa: B020
        assert [len(held.filter(task=task)) for task in "abc"] == [3, 12, 3]


def test_split_does_not_depend_on_where_files_lie():
    splits = [
        labelled(12, file=[f"{d}/{n // 2}" for n, d in enumerate(folders)]).split(0.5, by="file")
        for folders in ("aabbccddeeff", "zzyyxxwwvvuu")
    ]
    assert ids(splits[0][1]) == ids(splits[1][1])


def test_splits_that_cannot_be_made():
    for episodes, fraction, by in (
        (labelled(1), 0.5, None),
        (labelled(4), 1, None),
        (labelled(4), 0.5, "task"),
    ):
        with pytest.raises(ValueError):
            episodes.split(fraction, by=by)


def test_success_is_true_false_or_unknown_however_it_is_written(episodes):
    labels = [float("nan"), "False", "0", np.float32(1), pd.NA]
    found = [meta["success"] for meta in episodes.with_meta(success=labels).meta]
    assert found == [None, False, False, True, None]
    with pytest.raises(ValueError, match="episode_0.*'partly'"):
        episodes.with_meta(success=["partly"] * 5)


def test_the_goal_of_data_with_next_obs_is_its_last_row():
    tree = {"obs": np.arange(5), "next_obs": np.arange(1, 6), "action": np.arange(5)}
    episodes = jaxtraj.from_steps(tree, [2, 3])
    assert episodes.select("goal_obs").steps()["goal_obs"].tolist() == [2, 2, 5, 5, 5]
    with pytest.raises(ValueError, match="cannot be made"):
        episodes.select("obs").select("goal_obs")


def test_tuples_and_named_tuples_are_branches():
    step = collections.namedtuple("Step", "obs action")((np.ones((5, 2)), np.ones(5)), (1, 2, 3, 4))
    episodes = jaxtraj.from_episodes([step])
    assert (episodes.paths, episodes.num_steps) == (["obs/0", "obs/1", "action"], 4)


def test_filter_takes_a_list_of_values():
    meta = {"operator": [7, 8, 9], "size": [[1, 2], [2, 1], 1]}
    meta["splits"] = [("train",), ("train", "few"), ("valid",)]
    episodes = jaxtraj.from_steps({"action": np.zeros(3)}, [1] * 3, meta=meta)
    for several in ([7, 9], (9, 7), {7, 9}, range(7, 10, 2), np.array([7, 9]), iter([7, 9])):
        assert ids(episodes.filter(operator=several)) == [0, 2]
    assert ids(episodes.filter(operator=[])) == []
    assert ids(episodes.filter(operator=jax.numpy.array(8))) == [1]
    assert ids(episodes[:2].filter(size=[2, 1])) == ids(episodes.filter(size=[[2, 1]])) == [1]
    assert ids(episodes.filter(splits=["few", "valid"])) == [1, 2]
    assert ids(episodes.filter(splits=("few", "valid"))) == [1, 2]
    assert ids(episodes.filter(splits=["train"])) == [0, 1]
    assert ids(episodes.filter(splits=("train",))) == [0]
    with pytest.raises(TypeError, match="Pass a function first"):
        episodes.filter(operator=lambda operator: operator > 7)
