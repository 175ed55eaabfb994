"""`cut`, and `trim` and `with_meta` by episode. `test_chains.py` has them among the others."""

import pickle

import numpy as np
import pytest
from helpers import assert_same, flat, load, random_trees

import jaxtraj


@pytest.fixture
def trees():
    return random_trees(np.random.default_rng(0), [10, 12, 8])


@pytest.fixture
def episodes(trees):
    meta = {"name": ["a", "b", "c"], "success": [True, True, False], "task": ["x", "y", "x"]}
    return jaxtraj.from_episodes(trees, meta=meta)


def segment(episode, start, stop, **meta):
    return {"episode": episode, "start": start, "stop": stop, **meta}


def halves(episodes):
    ranges = [(n, *steps) for n, t in enumerate(episodes.lengths) for steps in [(0, 3), (3, t)]]
    return episodes.cut(segment(*each) for each in ranges)


def test_a_segment_knows_where_it_comes_from_and_shares_its_memory(episodes):
    parts = episodes.cut(
        [segment("b", 2, 7), segment(1, 7, 12, task="z"), segment(-1, 0, 4, success=1, operator=7)]
    )
    keys = "id", "name", "length", "success", "task", "segment_of", "segment_start"
    assert [tuple(meta[key] for key in keys) for meta in parts.meta] == [
        (0, "b[2:7]", 5, None, "y", "b", 2),
        (1, "b[7:12]", 5, True, "z", "b", 7),
        (2, "c[0:4]", 4, True, "x", "c", 0),
    ]
    assert parts.meta[2]["operator"] == 7 and parts.tasks == ["x", "y", "z"]
    assert np.shares_memory(parts[0]["action"], episodes[1]["action"])
    inner = parts.trim(start=1).cut([segment("b[2:7]", 1, 3)])
    assert (inner.meta[0]["name"], inner.meta[0]["segment_start"]) == ("b[4:6]", 4)
    np.testing.assert_array_equal(inner[0]["action"], episodes[1]["action"][4:6])


def test_a_segment_of_a_trimmed_episode_counts_in_the_stored_one(episodes):
    trimmed = jaxtraj.concat([episodes[2:], episodes.trim(start={"b": 3})[:2].trim(start=1)])
    part = pickle.loads(pickle.dumps(trimmed)).cut([segment("b", 1, 5)]).cut([segment(0, 1, 3)])
    assert (part.meta[0]["name"], part.meta[0]["segment_start"]) == ("b[6:8]", 6)
    np.testing.assert_array_equal(part[0]["action"], episodes[1]["action"][6:8])


def test_goals_stop_at_a_segments_edge(episodes, trees):
    states = trees[1]["obs"]["state"]
    viewed = episodes.select({"obs": "obs", "next_obs": "next_obs", "aim": "goal_obs/state"})
    part = viewed.cut([segment("b", 2, 7)])
    np.testing.assert_array_equal(part[0]["next_obs"]["state"], states[3:8])
    np.testing.assert_array_equal(part[0]["aim"], states[[7] * 5])
    source = jaxtraj.StepSource(part, goals={"goal": jaxtraj.Future("obs/state")})
    batches = [source.take([0], seed=seed) for seed in range(60)]
    assert {int(batch["steps_to"]["goal"][0]) for batch in batches} == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("change", ["select", "map"])
def test_a_goal_that_cannot_be_made_again_is_refused(episodes, change):
    if change == "select":
        changed = episodes.select(["goal_obs", "action"])
    else:
        changed = episodes.select(["*", "goal_obs"]).map({"goal_obs": np.negative})
    with pytest.raises(jaxtraj.JaxtrajError, match="'goal_obs/state'.*cut before"):
        changed.cut([segment("a", 0, 3)])
    assert_same(changed.cut([segment("a", 0, 10)])[0], changed[0])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([4, 4, 5, 5, 5, 4], ["0[0:2]", "0[2:3]", "1[0:2]", "1[2:3]"]),
        ([True, False, True, True, True, False], ["0[0:1]", "0[2:3]", "1[0:2]"]),
        ([np.nan, np.nan, 1, 1, 1, 1], ["0[0:2]", "0[2:3]", "1[0:3]"]),
        (["up", "up", "up", "up", "down", "down"], ["0[0:3]", "1[0:1]", "1[1:3]"]),
        ([[0, 1], [0, 2], [0, 2], [0, 2], [0, 2], [0, 2]], ["0[0:1]", "0[1:3]", "1[0:3]"]),
        ([False] * 6, []),
    ],
)
def test_cutting_by_a_leaf(values, expected):
    tree = {"action": np.arange(6), "phase": np.array(values)}
    episodes = jaxtraj.from_steps(tree, [3, 3], meta={"name": ["0", "1"]})
    assert [meta["name"] for meta in episodes.cut(by="phase").meta] == expected


@pytest.mark.parametrize(
    ("segments", "error", "message"),
    [
        ([segment("a", 0, 3), segment("a", 5, 11)], ValueError, r"segments\[1\].*'a'.*<= 10"),
        ([segment("a", 3, 3)], ValueError, "no steps 3 to 3"),
        ([segment("a", -2, 3)], ValueError, "no steps -2 to 3"),
        ([segment("a", 0.5, 3)], TypeError, "`start` must be an integer"),
        ([segment("aa", 0, 3)], ValueError, "No episode is named 'aa'. Did you mean 'a'"),
        ([segment(3, 0, 3)], ValueError, "no episode 3"),
        ([segment("a", 0, 3, length=2)], ValueError, "follows from the data"),
        ([{"episode": "a", "start": 0, "end": 3}], TypeError, "needs 'episode', 'start' and"),
        (segment("a", 0, 3), TypeError, "is a list"),
        (None, TypeError, "either"),
    ],
)
def test_wrong_segments(episodes, segments, error, message):
    with pytest.raises(error, match=message):
        episodes.cut(segments)


def test_trimming_and_labelling_by_name(episodes):
    trimmed = episodes.trim(start={"b": 4}, end=[1, 0, 2])
    assert trimmed.lengths.tolist() == [9, 8, 6]
    np.testing.assert_array_equal(trimmed[1]["action"], episodes[1]["action"][4:])
    with pytest.warns(UserWarning, match="nothing of 'c'"):
        assert len(episodes.trim(end={"c": 8})) == 2
    with pytest.raises(ValueError, match="2 counts for 3"):
        episodes.trim([1, 2])

    labelled = episodes.with_meta(success={"b": False}, operator={"c": 7})
    assert [(m["success"], m["operator"]) for m in labelled.meta] == [
        (True, None),
        (False, None),
        (False, 7),
    ]
    with pytest.raises(jaxtraj.JaxtrajError, match="Several episodes are named 'b'.*1, 4"):
        jaxtraj.concat([episodes, episodes]).with_meta(success={"b": False})


def test_segments_of_a_padded_mixture(episodes, trees):
    other = jaxtraj.from_steps({"action": np.ones((9, 3), np.float32)}, [9])
    mixed = jaxtraj.concat({"own": episodes.select(["*", "goal_obs"]), "other": other}, pad=True)
    parts = mixed.cut([segment(3, 4, 8), segment("b", 1, 5)])
    for part, whole, start in (parts[0], mixed[3], 4), (parts[1], mixed[1], 1):
        expected = {path: values[start : start + 4] for path, values in flat(whole).items()}
        for path in [path for path in expected if path.startswith("goal_obs")]:
            expected[path] = flat(whole)[path.removeprefix("goal_")][[start + 4] * 4]
        assert_same(part, expected)
    source = jaxtraj.WindowSource(parts, {"action": range(3)})
    assert_same(jaxtraj.DeviceSource(source).take(np.arange(8)), source.take(np.arange(8)))


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("format", [None, "arrays", "lerobot"])
def test_no_held_out_segment_has_a_sibling_in_training(tmp_path, format, stable):
    trees = random_trees(np.random.default_rng(0), [6] * 10, terminal=False)
    whole = jaxtraj.from_episodes(trees, meta={"task": ["x"] * 10}).select(["obs/state", "action"])
    parts = halves(whole)
    if format:  # Each half apart, so that no sibling is at hand when it is saved.
        for half in (0, 1):
            parts[half::2].save(tmp_path / str(half), format=format, fps=10)
        parts = load([tmp_path / "0", tmp_path / "1"])
    for seed in (0, 2, 3):
        held_out = parts.split(0.3, seed=seed, stable=stable)[1]
        expected = whole.split(0.3, seed=seed, stable=stable)[1]
        assert sorted(m["segment_of"] for m in held_out.meta) == sorted(
            2 * [m["name"] for m in expected.meta]
        )
