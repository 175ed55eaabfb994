"""Steps that are not valid, under every source."""

import pickle

import jax
import numpy as np
import pytest
from helpers import assert_same, first, load, naive_windows, random_trees, stack, without_terminal

import jaxtraj

pytestmark = pytest.mark.filterwarnings("ignore:.* give no record", "ignore:Most of LeRobot")


def marked(valid, **leaves):
    """Its action is the step's number, or NaN where that is not valid."""
    trees = [
        {"action": np.where(own, np.arange(len(own)), np.nan), "step_valid": np.array(own, bool)}
        for own in valid
    ]
    return jaxtraj.from_episodes([tree | leaves for tree in trees])


def everything(source):
    return source.take(np.arange(len(source)))


@pytest.mark.parametrize("pad", ["edge", "zero", "drop"])
@pytest.mark.parametrize("seed", range(3))
def test_windows_equal_the_naive_ones(seed, pad):
    rng = np.random.default_rng(seed)
    trees = random_trees(rng, [1, 30, 7, 19, 4, 25])
    valid = [rng.random(n) < p for n, p in zip([1, 30, 7, 19, 4, 25], [0.5, 0.9, 0, 1, 0.5, 0.6])]
    episodes = jaxtraj.from_episodes([t | {"step_valid": v} for t, v in zip(trees, valid)])
    offsets = {"obs": [-3, -1, 0], "action": range(3), "reward": 2}
    options = {"pad": pad, "stride": 1 + seed % 2, "anchors": [None, None, "flag"][seed]}
    expected = naive_windows(without_terminal(trees), offsets, valid=valid, **options)
    source = jaxtraj.WindowSource(episodes, offsets, **options)
    assert_same(everything(source), stack(expected))
    assert_same(stack(source), stack(expected))
    assert_same(everything(pickle.loads(pickle.dumps(source))), stack(expected))
    assert_same(everything(jaxtraj.DeviceSource(source, jax.devices()[0])), stack(expected))


def test_a_named_leaf_adds_to_the_validity_and_false_ignores_it():
    episodes = marked([[1, 0, 1, 1]], calm=np.array([True, True, False, True]))
    assert episodes.paths == ["action", "calm"]
    episodes = episodes.select(["step_id", "calm"])

    def steps(**options):
        source = pickle.loads(
            pickle.dumps(jaxtraj.WindowSource(episodes, {"*": [0, 1]}, **options))
        )
        return everything(source)["step_id"].tolist()

    assert steps() == [[0, 0], [2, 3], [3, 3]]
    assert steps(valid="calm") == [[0, 0], [3, 3]]
    assert steps(valid=False) == [[0, 1], [1, 2], [2, 3], [3, 3]]
    with pytest.raises(ValueError, match="`valid` needs one bool for each step"):
        steps(valid="step_id")


def test_a_part_that_lacks_the_named_leaf_is_valid():
    parts = [marked([[1, 1]], calm=np.array([True, False])), marked([[0, 1, 1]])]
    mixed = jaxtraj.concat(parts, pad=True)
    assert everything(jaxtraj.StepSource(mixed, valid="calm"))["action"].tolist() == [0, 1, 2]


def test_padded_episodes():
    source = jaxtraj.EpisodeSource(marked([[0, 1, 0, 1], [0, 0], [1, 0]]), pad="edge")
    batch = everything(source)
    assert batch["action"].tolist() == [[1, 1, 1, 3], [0, 0, 0, 0]]
    assert batch["mask"]["action"].tolist() == [[0, 1, 0, 1], [1, 0, 0, 0]]


def test_neither_a_goal_nor_a_next_observation_is_a_step_that_is_not_valid():
    episodes = marked([[1, 1, 0, 0, 1, 1]], obs=np.array([0, 1, np.nan, np.nan, 4, 5, 6]))
    source = jaxtraj.StepSource(episodes, goals={"goal": jaxtraj.Future("obs")})
    batch = next(iter(jaxtraj.batches(source, 200)))
    assert set(batch["goal"]) == {1, 4, 5, 6}
    np.testing.assert_array_equal(batch["goal"], batch["obs"] + batch["steps_to"]["goal"])
    assert_same(
        everything(jaxtraj.DeviceSource(source, jax.devices()[0])),
        jaxtraj.device_put(everything(source), jax.devices()[0]),
    )
    transitions = everything(jaxtraj.StepSource(episodes.select(["obs", "next_obs"])))
    assert transitions["next_obs"].tolist() == [1, 5, 6]


@pytest.mark.parametrize("way", ["as cut", "joined", "subsampled", "derived", "pickled", "saved"])
def test_nor_is_the_terminal_observation_of_a_segment(tmp_path, way):
    obs = np.array([0, 1, 2, 3, np.nan, 5, 6, np.nan, np.nan])
    parts = marked([[1, 1, 1, 1, 0, 1, 1, 0]], obs=obs).cut(by="step_valid")
    if way == "joined":
        parts = jaxtraj.concat([parts[:1], parts[1:]])
    elif way == "subsampled":
        parts = parts.subsample(2, reduce={"action": "first"})
    elif way == "derived":
        parts = parts.derive("step_valid", lambda e, meta: e["action"] >= 0, keys="action")
    elif way == "pickled":
        parts = pickle.loads(pickle.dumps(parts))
    elif way == "saved":
        parts.save(tmp_path / "saved")
        parts = load(tmp_path / "saved")
    steps, following = (
        ([0, 2, 5], [2]) if way == "subsampled" else ([0, 1, 2, 3, 5, 6], [1, 2, 3, 6])
    )
    source = jaxtraj.StepSource(parts, goals={"goal": jaxtraj.Future("obs")})
    assert everything(source)["obs"].tolist() == steps
    assert np.isfinite(next(iter(jaxtraj.batches(source, 100)))["goal"]).all()
    transitions = everything(jaxtraj.StepSource(parts.select(["obs", "next_obs"])))
    assert transitions["next_obs"].tolist() == following


@pytest.mark.parametrize("way", ["terminal", "no terminal", "stored next_obs"])
def test_goal_obs_is_the_last_valid_observation(tmp_path, way):
    valid = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 0]], bool)
    obs = np.where(valid[:, [0, 1, 2, 3, 4, 4]], np.arange(24).reshape(4, 6), np.nan)
    trees = [
        {"action": np.zeros(5), "step_valid": flags, "obs": own if way == "terminal" else own[:5]}
        | ({"next_obs": own[1:]} if way == "stored next_obs" else {})
        for own, flags in zip(obs, valid)
    ]
    expected = {
        "terminal": [5] * 5 + [8] * 3 + [21] * 3,
        "no terminal": [4] * 5 + [8] * 3 + [21] * 3,
        "stored next_obs": [5] * 5 + [8] * 2 + [19],
    }[way]
    made = jaxtraj.from_episodes(trees).select(["*", "goal_obs"])
    made.save(tmp_path / "saved")
    for episodes in made, load(tmp_path / "saved", cache="none"):
        source = jaxtraj.StepSource(episodes)
        for own in source, pickle.loads(pickle.dumps(source)):
            assert everything(own)["goal_obs"].tolist() == expected
        assert [record["goal_obs"] for record in source] == expected
        assert jaxtraj.stats(episodes)["goal_obs"].mean == pytest.approx(np.mean(expected))
    on_device = jaxtraj.DeviceSource(jaxtraj.StepSource(made), jax.devices()[0])
    assert everything(on_device)["goal_obs"].tolist() == expected
    assert np.isnan(everything(jaxtraj.StepSource(made, valid=False))["goal_obs"][5:]).all()
    with pytest.raises(jaxtraj.JaxtrajError, match="end is not valid"):
        jaxtraj.StepSource(made.select("goal_obs"))

    def goals(episodes):
        records = everything(jaxtraj.StepSource(episodes.select(["goal_obs", "*", "episode_id"])))
        return dict(zip(records["episode_id"].tolist(), records["goal_obs"].tolist()))

    # Also where the steps that tell of its validity are gone, and if it is chosen only then.
    for episodes in made, jaxtraj.from_episodes(trees), load(tmp_path / "saved", cache="none"):
        for end in 1, 2, 3:
            trimmed = pickle.loads(pickle.dumps(episodes.trim(end=end)))
            assert goals(trimmed) == goals(made)
        for k in 2, 3:
            found = goals(episodes.subsample(k, reduce={"action": "sum"}))
            assert found and np.isfinite(list(found.values())).all()


def test_statistics_skip_them():
    episodes = marked([[1, 0, 1, 1], [0, 1]])
    stats = jaxtraj.stats(episodes)["action"]
    assert (stats.count, stats.mean) == (4, np.mean([0, 2, 3, 1]))
    stats = jaxtraj.stats(jaxtraj.WindowSource(episodes, {"action": range(2)}))["action"]
    assert (stats.count, stats.mean) == (5, np.mean([0, 2, 3, 3, 1]))


def test_an_aligned_step_needs_both_its_rows():
    tree = {"obs": np.arange(5), "action": np.arange(5), "step_valid": np.arange(5) != 2}
    for align, expected in ("drop_first_action", [0, 3]), ("drop_last_action", [0, 1, 3]):
        episodes = jaxtraj.from_steps(tree, [5], align=align)
        assert everything(jaxtraj.StepSource(episodes))["obs"].tolist() == expected


@pytest.mark.filterwarnings("error:LeRobot ignores", "ignore:Some values")
def test_an_export_tells_that_lerobot_would_train_on_them(tmp_path):
    episodes = marked([[1, 0, 1, 1]]).with_meta(task=["x"])
    with pytest.warns(UserWarning, match="LeRobot ignores `step_valid`"):
        episodes.save(tmp_path / "whole", format="lerobot", fps=10)
    episodes.cut(by="step_valid").save(tmp_path / "cut", format="lerobot", fps=10)


@pytest.mark.parametrize("format", ["arrays", "lerobot"])
def test_it_survives_writing_and_keys(tmp_path, format):
    valid = [[True] * 3, [False, True, False]]
    tree = {"obs": np.arange(3.0), "action": np.arange(3.0)}
    with jaxtraj.Writer(tmp_path / "written", format=format, fps=10) as writer:
        for own in valid:
            writer.add(tree | {"step_valid": np.array(own)}, {"task": "x"})
        writer.add(tree, {"task": "x"})
    load(tmp_path / "written", keys="action")[::-1].save(tmp_path / "saved", format=format)
    for _ in range(2):
        both = load([tmp_path / "written", tmp_path / "saved"], keys="action", index=tmp_path / "i")
        assert "step_valid" not in both.paths
        found = [episode["step_valid"].tolist() for episode in both.select("step_valid")]
        assert found == [*valid, [True] * 3, [True] * 3, *valid[::-1]]
    named = load(tmp_path / "saved", keys=["*", "step_valid"])
    assert named[1]["step_valid"].tolist() == valid[1]
    assert len(first(jaxtraj.StepSource(named), 99)) == 7


@pytest.mark.parametrize("way", ["terminal", "no terminal", "stored next_obs"])
def test_a_goal_that_was_saved_after_trim_is_the_last_valid_observation(tmp_path, way):
    valid = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 1, 0, 0, 1]], bool)
    obs = np.where(valid[:, [0, 1, 2, 3, 4, 4]], np.arange(24).reshape(4, 6), np.nan)

    def tree(rows):  # `flag` alone would take every goal for the last observation.
        return {"x": rows, "flag": np.isnan(rows) | (rows >= 22)}

    trees = [
        {"action": np.zeros(5), "step_valid": flags, "obs": tree(own[: 5 + (way == "terminal")])}
        | ({"next_obs": tree(own[1:])} if way == "stored next_obs" else {})
        for own, flags in zip(obs, valid)
    ]
    # The third episode keeps its end, so its goal is saved before a source has moved it.
    whole = jaxtraj.from_episodes(trees).select(["*", "goal_obs"])
    whole.trim(end=[1, 1, 0, 2]).save(tmp_path / "saved")
    beyond = way != "no terminal"

    def goals(episodes):
        records = everything(jaxtraj.StepSource(episodes.select(["goal_obs", "*", "episode_id"])))
        ids, goal = records["episode_id"], records["goal_obs"]
        assert (goal["flag"] == (goal["x"] >= 22)).all()
        return list(dict(zip(ids.tolist(), goal["x"].tolist())).values())

    for cache in "all", "none":
        loaded = load(tmp_path / "saved", keys=["*", "goal_obs"], cache=cache)
        expected = [4 + beyond, 7, 14, 22 + beyond]
        assert goals(loaded) == goals(pickle.loads(pickle.dumps(loaded))) == expected
        assert goals(loaded.trim(end=1)) == expected
        assert goals(jaxtraj.concat([loaded[:2], loaded[2:]])) == expected
        assert goals(jaxtraj.concat([loaded, whole])) == 2 * expected
        segments = [{"episode": 0, "start": 0, "stop": stop} for stop in (2, 4)]
        assert goals(loaded.cut(segments)) == [1 + beyond, 4 + beyond]
    batch = next(iter(jaxtraj.batches(jaxtraj.StepSource(loaded), 64)))
    assert np.unique(batch["goal_obs"]["x"]).tolist() == expected
    on_device = jaxtraj.DeviceSource(jaxtraj.StepSource(loaded), jax.devices()[0])
    assert np.unique(everything(on_device)["goal_obs"]["x"]).tolist() == expected
    with pytest.raises(jaxtraj.JaxtrajError, match="end is not valid"):
        jaxtraj.StepSource(loaded.select("goal_obs"))
