"""`map`, `subsample` and `derive`, against NumPy on the arrays that the episodes were made of."""

import ast
import pickle
import re
import warnings

import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, flat, load

import jaxtraj

VIEWS = ["*", "next_obs", "goal_obs"]
FIRST = {"action": "first"}
LENGTHS = (7, 1, 6, 3)


def recordings(lengths=LENGTHS, terminal=True, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "obs": {
                "state": rng.normal(size=(n + terminal, 3)).astype(np.float32),
                "image": rng.integers(0, 256, (n + terminal, 40, 40, 3), np.uint8),
            },
            "action": rng.normal(size=(n, 2)).astype(np.float32),
            "done": np.arange(n) == n - 1,
        }
        for n in lengths
    ]


def flip(frames):
    return frames[:, :, ::-1]


def first_two(rows):
    return rows[:, :2].astype(np.float64)


def largest(steps):
    return steps.max(axis=1)


def with_views(tree):
    """What an episode with T + 1 observations is to give."""
    count = len(tree["action"])
    return tree | {
        "obs": {key: rows[:-1] for key, rows in tree["obs"].items()},
        "next_obs": {key: rows[1:] for key, rows in tree["obs"].items()},
        "goal_obs": {key: rows[[-1] * count] for key, rows in tree["obs"].items()},
    }


def assert_episodes(episodes, expected):
    """By every way of reading them, and in another process's copy."""
    assert episodes.lengths.tolist() == [len(tree["action"]) for tree in expected]
    for found, tree in zip(episodes, expected):
        assert_same(found, tree)
    steps = {path: np.concatenate([flat(x)[path] for x in expected]) for path in flat(expected[0])}
    assert_same(episodes.steps(), steps)
    order = np.random.default_rng(0).integers(0, episodes.num_steps, 30)
    assert_same(jaxtraj.StepSource(episodes).take(order), {p: x[order] for p, x in steps.items()})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This copy")
        assert_same(pickle.loads(pickle.dumps(episodes[-1:]))[0], expected[-1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reshaping") / "saved"
    jaxtraj.from_episodes(recordings()).save(folder, fps=30)
    return folder


@pytest.mark.parametrize("cache", CACHE_MODES)
@pytest.mark.parametrize("views_first", [False, True])
def test_map_holds_for_the_views_of_an_observation(folder, cache, views_first, tmp_path):
    episodes = load(folder, cache=cache, keys=VIEWS if views_first else None)
    mapped = episodes.map({"obs/image": flip, "obs/state": first_two}).select(VIEWS)
    expected = [
        with_views(
            x | {"obs": {"state": first_two(x["obs"]["state"]), "image": flip(x["obs"]["image"])}}
        )
        for x in recordings()
    ]
    assert_episodes(mapped, expected)
    assert mapped.cache == cache
    mapped.save(tmp_path / "mapped")
    assert_episodes(load(tmp_path / "mapped"), expected)


def test_map_stores_no_frames_and_works_out_small_leaves_once(folder):
    seen = {"obs/image": 0, "action": 0}

    def counter(path):
        def count(rows):
            seen[path] += len(rows)
            rows += 1  # It may overwrite what it gets.
            return rows

        return count

    episodes = load(folder)
    mapped = episodes.map({path: counter(path) for path in seen})
    assert seen["obs/image"] == 4
    before = dict(seen)
    batch = jaxtraj.StepSource(mapped).take([0, 1, 2])
    assert seen == before | {"obs/image": 7}
    np.testing.assert_array_equal(batch["obs"]["image"], recordings()[0]["obs"]["image"][:3] + 1)
    assert_same(episodes.steps(), jaxtraj.from_episodes(recordings()).steps())


def test_map_sees_only_the_rows_of_its_episodes():
    episodes = jaxtraj.from_steps({"action": np.array([0.0, 1, 1, 0, 0])}, [3, 2])
    assert episodes[:1].trim(1).map({"action": np.log})[0]["action"].tolist() == [0, 0]
    assert episodes[:0].map({"action": np.float32}).spec["action"].dtype == np.float32
    none = (
        jaxtraj.from_episodes(recordings())[:0]
        .map({"obs/state": first_two})
        .subsample(2, reduce=FIRST)
    )
    assert none.spec["obs"]["state"].shape == (2,)


def test_map_of_text_and_of_counters():
    episodes = jaxtraj.from_episodes([{"action": np.ones(2), "say": ["a", "bc"]}])
    mapped = episodes.select(["*", "step_id"]).map(
        {"say": lambda texts: [text.upper() for text in texts], "step_id": lambda t: t / 2}
    )
    assert mapped[0]["say"].tolist() == ["A", "BC"]
    assert mapped.trim(1)[0]["step_id"].tolist() == [0.5]
    doubled = episodes.select(["action", "step_id"]).map({"*": lambda rows: rows * 2})
    assert_same(doubled[0], {"action": np.full(2, 2.0), "step_id": np.arange(2, dtype=np.int32)})


@pytest.mark.parametrize(
    ("functions", "error", "message"),
    [
        ({"obs/image": np.flip}, ValueError, "other values alone"),
        ({"action": lambda rows: rows - rows.mean(axis=0)}, ValueError, "other values alone"),
        ({"action": lambda rows: np.diff(rows, axis=0)}, ValueError, "N rows and return N"),
        ({"action": np.sum}, ValueError, r"returned shape \(\)"),
        ({"action": "negate"}, TypeError, "must be a function"),
        ({"acton": np.negative}, jaxtraj.JaxtrajError, "Did you mean 'action'"),
        (np.negative, TypeError, "mapping"),
    ],
)
def test_map_refuses(functions, error, message):
    with pytest.raises(error, match=message):
        jaxtraj.from_episodes(recordings()).map(functions)


def test_a_function_that_changes_its_mind_is_not_masked_as_damage():
    episodes = jaxtraj.from_episodes(recordings())
    mapped = episodes.map({"obs/image": lambda rows: rows if len(rows) < 3 else rows / 2})
    with pytest.raises(ValueError, match="earlier of uint8"):
        next(iter(jaxtraj.batches(jaxtraj.StepSource(mapped), 4, on_error="mask")))


def test_a_state_does_not_fit_other_values(folder):
    def iterator(fn, cache):
        source = jaxtraj.StepSource(load(folder, cache=cache).map({"action": fn}))
        return iter(jaxtraj.batches(source, 4))

    first = iterator(np.negative, "all")
    next(first)
    second = iterator(np.negative, "none")
    second.set_state(first.get_state())
    assert_same(next(second), next(first))
    with pytest.raises(ValueError, match="values"):
        iterator(np.abs, "all").set_state(first.get_state())


def folded(rows, count, k, fold):
    """Every k of the first `count` rows as one, then the terminal row on its own."""
    groups = [rows[t : min(t + k, count)] for t in range(0, count, k)]
    return np.stack([fold(group) for group in [*groups, rows[count:]] if len(group)])


def naive_subsample(tree, k, folds):
    count = len(tree["action"])

    def leaf(path, rows):
        return folded(rows, count, k, folds.get(path, lambda group: group[0]))

    obs = {key: leaf(f"obs/{key}", rows) for key, rows in tree["obs"].items()}
    return {"obs": obs} | {key: leaf(key, tree[key]) for key in ("action", "done")}


REDUCE = {"action": "sum", "done": "last", "obs/state": "mean", "obs/image": largest}
FOLDS = {
    "action": lambda group: group.sum(axis=0, dtype=float).astype(np.float32),
    "done": lambda group: group[-1],
    "obs/state": lambda group: group.mean(axis=0, dtype=float).astype(np.float32),
    "obs/image": lambda group: group.max(axis=0),
}


@pytest.mark.parametrize(("k", "cache"), [(1, "all"), (2, "disk"), (3, "none"), (9, "low_dim")])
@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("views_first", [False, True])
def test_subsample(folder, k, cache, folds, views_first, tmp_path):
    episodes = load(folder, cache=cache, keys=VIEWS if views_first else None)
    slow = episodes.subsample(k, reduce=REDUCE if folds else FIRST).select(VIEWS)
    naive_folds = FOLDS if folds else {"done": np.any}
    expected = [with_views(naive_subsample(x, k, naive_folds)) for x in recordings()]
    assert_episodes(slow, expected)
    slow.save(tmp_path / "slow")
    again = load(tmp_path / "slow")
    assert_episodes(again, expected)
    assert slow.info["fps"] == again.info["fps"] == 30 / k
    assert "next_obs" not in (tmp_path / "slow" / "jaxtraj.json").read_text().split('"paths"')[0]


@pytest.mark.parametrize("reduce", [FIRST, FIRST | {"obs/state": "mean"}])
def test_subsample_of_a_stored_next_obs_is_that_of_a_view(reduce):
    views = jaxtraj.from_episodes(recordings()).select(["obs", "action", "next_obs"])
    stored = jaxtraj.from_episodes(views)
    found, expected = (x.subsample(3, reduce=reduce).select(VIEWS) for x in (stored, views))
    assert_same(found.steps(), expected.steps())


def test_subsample_knows_next_obs_under_another_name():
    episodes = jaxtraj.from_steps(
        {"obs": np.arange(8), "action": np.arange(8)}, [8], align="drop_last_action"
    )
    renamed = episodes.select({"before": "obs", "after": "next_obs"}).subsample(3)
    assert_same(renamed[0], {"before": np.array([0, 3, 6]), "after": np.array([3, 6, 7])})
    named = episodes.select("next_obs").subsample(3, reduce={"next_obs": "sum"})
    assert named[0]["next_obs"].tolist() == [6, 15, 7]


def test_subsample_with_trim_and_without_a_terminal_observation():
    steps = {"obs": np.arange(10), "action": np.arange(10)}
    plain = jaxtraj.from_steps(steps, [10]).subsample(4, reduce=FIRST)
    assert plain.select(["obs", "goal_obs"]).steps()["goal_obs"].tolist() == [9, 9, 9]
    with pytest.raises(jaxtraj.JaxtrajError, match="none after the last"):
        plain.select("next_obs")
    aligned = jaxtraj.from_steps(steps, [10], align="drop_first_action").select(["*", "step_id"])
    slow = aligned.trim(1, 3).subsample(2, reduce={"action": "sum"}).select(VIEWS)
    assert {path: rows.tolist() for path, rows in slow[0].items()} == {
        "obs": [1, 3, 5],
        "action": [5, 9, 6],
        "step_id": [0, 1, 2],
        "next_obs": [3, 5, 6],
        "goal_obs": [9, 9, 9],
    }
    half = aligned.subsample(2, reduce=FIRST)
    assert half.trim(1, 1).select("next_obs")[0]["next_obs"].tolist() == [4, 6, 8]
    assert_same(half.subsample(2, reduce=FIRST).steps(), aligned.subsample(4, reduce=FIRST).steps())


def test_a_sum_does_not_wrap():
    episodes = jaxtraj.from_steps({"action": np.full(3, 200, np.uint8)}, [3])
    assert episodes.subsample(3, reduce={"action": "sum"})[0]["action"].tolist() == [600]


@pytest.mark.parametrize(
    ("k", "reduce", "message"),
    [
        (0, None, "`k`"),
        (2, {"action": "max"}, "'sum'"),
        (2, {"action": lambda steps: steps.sum(axis=0)}, "fold axis 1"),
        (8, {"action": lambda steps: steps.sum(axis=0)}, "fold axis 1"),
        (2, {"reward": "sum"}, "matches no key"),
    ],
)
def test_subsample_refuses(k, reduce, message):
    with pytest.raises(ValueError, match=message):
        jaxtraj.from_episodes(recordings()).subsample(k, reduce=reduce)


def offered_reduce(error):
    return ast.literal_eval(re.search(r"reduce=(\{.*\})", str(error))[1])


@pytest.mark.parametrize(
    ("names", "given", "asked"),
    [
        ({"action": "action"}, {}, ["action"]),
        ({"action/arm": "action", "action/hand": "action"}, {"action/arm": "sum"}, ["action/hand"]),
        ({"action": "action", "base_action": "other"}, {"action": "last"}, ["base_action"]),
        ({"actions": "other", "action_dict/a": "other"}, {}, ["actions", "action_dict/a"]),
        ({"target": "action", "obs/done_last": "action", "fraction": "other"}, {}, ["target"]),
    ],
)
def test_subsample_asks_what_becomes_of_each_action(names, given, asked):
    episodes = jaxtraj.from_steps({"action": np.arange(5), "other": np.arange(5)}, [5])
    renamed = episodes.select(names)
    renamed = pickle.loads(pickle.dumps(jaxtraj.concat([renamed, renamed], pad=True)))
    assert_same(renamed.subsample(1).steps(), renamed.steps())
    with pytest.raises(jaxtraj.JaxtrajError, match="`reduce`") as refusal:
        renamed.subsample(2, reduce=given)
    assert [path for path in names if repr(path) in str(refusal.value).split(". ")[0]] == asked
    slow = flat(renamed.subsample(2, reduce=given | offered_reduce(refusal.value))[0])
    assert all(slow[path].tolist() == [0, 2, 4] for path in asked)


OUTCOMES = {
    "reward": ("u1", np.sum),
    "next/reward": ("f2", np.sum),
    "rewards/shaped": ("bfloat16", np.sum),
    "terminated": ("?", np.any),
    "truncated": ("f4", np.any),
    "done": ("i8", np.any),
    "is_last": ("?", np.any),
    "is_terminal": ("?", np.any),
    "discount": ("f4", np.prod),
    "masks": ("f4", np.all),
    "is_first": ("?", lambda run: run[0]),
    "obs/reward": ("f4", lambda run: run[0]),
    "reward_to_go": ("f4", lambda run: run[0]),
}


@pytest.mark.parametrize(("k", "cache"), list(zip((2, 3, 4, 9), CACHE_MODES)))
def test_subsample_loses_no_reward_and_no_end(k, cache, tmp_path):
    rng = np.random.default_rng(k)
    trees = [
        {path: rng.integers(0, 2, n).astype(dtype) for path, (dtype, _) in OUTCOMES.items()}
        for n in (11, 1, 8)
    ]
    jaxtraj.from_episodes(trees).save(tmp_path / "set")
    episodes = load(tmp_path / "set", cache=cache)
    renamed = episodes.select({f"leaf_{n}": path for n, path in enumerate(OUTCOMES)})
    for own in (episodes, renamed):
        slow = pickle.loads(pickle.dumps(own.subsample(k)))
        for found, tree in zip(slow, trees, strict=True):
            for name, (path, (dtype, fold)) in zip(own.paths, OUTCOMES.items()):
                runs = np.split(tree[path].astype(float), range(k, len(tree[path]), k))
                assert_same(
                    {name: flat(found)[name]}, {name: np.array(list(map(fold, runs)), dtype)}
                )


def test_subsample_knows_what_load_has_renamed(folder, tmp_path):
    for _ in range(2):
        episodes = load(folder, rename={"target": "action", "over": "done"}, index=tmp_path / "i")
        with pytest.raises(jaxtraj.JaxtrajError, match="what becomes of 'target'"):
            episodes.subsample(2)
        assert all(e["over"][-1] for e in episodes.subsample(2, reduce={"target": "sum"}))


def test_subsample_keeps_a_success_on_the_way_and_the_outcome():
    flags = np.array([0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 1], bool)
    slow = jaxtraj.from_steps({"success": flags}, [8, 3]).subsample(3)
    assert [episode["success"].tolist() for episode in slow] == [[True, False, False], [True]]


def test_a_reward_that_outgrows_its_dtype_is_refused():
    episodes = jaxtraj.from_steps({"reward": np.uint8([200, 0, 0, 100])}, [4])
    assert episodes.subsample(2)[0]["reward"].tolist() == [200, 100]
    with pytest.raises(
        jaxtraj.JaxtrajError, match=r"300.*map\(\{'reward': lambda rows: rows.astype"
    ):
        episodes.subsample(4)
    widened = episodes.map({"reward": lambda rows: rows.astype(float)})
    assert widened.subsample(4)[0]["reward"].tolist() == [300]


def corrected(episodes):
    return [entry["key"] for entry in episodes.info.get("corrections", ())]


def test_corrections_name_the_leaves_that_were_folded_wherever_they_go():
    last = np.arange(4) == 3
    steps = {"action": np.ones(4), "reward": last * 1.0, "done": last, "truncated": last & False}
    episodes = jaxtraj.from_steps(steps, [4])
    slow = episodes.subsample(2, reduce=FIRST)
    assert corrected(slow) == ["reward", "done"]
    undo = {k: v for c in slow.info["corrections"] for k, v in offered_reduce(c["undo"]).items()}
    undone = episodes.subsample(2, reduce=FIRST | undo)
    assert_same(undone[0], {path: rows[::2] for path, rows in steps.items()})
    assert "corrections" not in undone.info and "corrections" not in slow.select("action").info
    assert corrected(slow.select({"r": "reward", "again": "reward", "done": "action"})) == [
        "r",
        "again",
    ]
    assert corrected(slow.derive("rtg", lambda e, _: e["reward"], keys="reward")) == [
        "reward",
        "rtg",
        "done",
    ]
    assert corrected(slow.derive("reward", lambda e, _: e["action"], keys="action")) == ["done"]
    assert corrected(slow.map({"reward": np.negative})) == ["reward", "done"]


def test_the_tasks_follow_a_new_task_id(tmp_path):
    episodes = jaxtraj.from_episodes(recordings((4, 2)), meta={"task": ["reach", "lift"]})
    counted = episodes.select(["action", "task_id"])
    derived = counted.derive("task_id", lambda _, meta: [1, 0, 0, 1][: meta["length"]], keys=[])
    other = jaxtraj.from_episodes(recordings((1,)), meta={"task": ["lift"]}).select(counted.paths)
    derived.save(tmp_path / "set")
    for own, expected in [
        (derived, "lift reach reach lift lift reach"),
        (load(tmp_path / "set"), "lift reach reach lift lift reach"),
        (jaxtraj.concat([other, derived.trim(1)]), "lift reach reach lift reach"),
        (counted.map({"task_id": lambda ids: 1 - ids}), "lift lift lift lift reach reach"),
        (derived.subsample(2, reduce=FIRST | {"task_id": "last"}), "reach lift reach"),
    ]:
        for again in (own, own.select("action").select("task_id")):
            assert [own.tasks[n] for n in again.steps()["task_id"]] == expected.split()
        assert [m["task"] for m in own.meta] == [own.tasks[e["task_id"][0]] for e in own]
    for change in (lambda ids: ids + 1, lambda ids: ids / 2):
        with pytest.raises(jaxtraj.JaxtrajError, match="from 0 to 1"):
            counted.map({"task_id": change})
    assert counted.map({"task_id": np.eye(2).__getitem__})[1]["task_id"].tolist() == [[0, 1]] * 2


def test_derive_replaces_a_leaf_in_its_place():
    episodes = jaxtraj.from_episodes(recordings())
    summed = episodes.derive("action", lambda e, _: e["action"].cumsum(axis=0), keys="action")
    assert summed.paths == episodes.paths
    np.testing.assert_array_equal(summed[2]["action"], recordings()[2]["action"].cumsum(axis=0))


def test_a_replaced_observation_leaves_no_stale_view():
    def whole(episode, meta):
        rows = np.concatenate([episode["obs"]["state"], episode["next_obs"]["state"][-1:]])
        return rows - rows[0]

    def short(episode, meta):
        return whole(episode, meta)[:-1]

    keys = ["obs/state", "next_obs/state"]
    episodes = jaxtraj.from_episodes(recordings())
    expected = recordings()
    for tree in expected:
        tree["obs"]["state"] -= tree["obs"]["state"][0].copy()
    for own in (episodes, episodes.select(VIEWS)):
        replaced = own.derive("obs/state", whole, keys=keys).select(VIEWS)
        assert_episodes(replaced, [with_views(tree) for tree in expected])
    with pytest.raises(jaxtraj.JaxtrajError, match="would keep the old values"):
        episodes.select(VIEWS).derive("obs/state", short, keys=keys)
    for view in ("next_obs", "goal_obs"):
        with pytest.raises(jaxtraj.JaxtrajError, match="cannot be made"):
            episodes.derive("obs/state", short, keys=keys).select(view)
    with pytest.raises(jaxtraj.JaxtrajError, match="cannot be made"):
        episodes[:1].trim(end=2).derive("obs/state", whole, keys=keys).select("goal_obs")


def test_the_goal_of_a_replaced_observation_is_its_last_row():
    episodes = jaxtraj.from_episodes(recordings(terminal=False)).select(["*", "goal_obs"])
    negated = episodes.derive("obs/state", lambda e, _: -e["obs"]["state"], keys="obs/state")
    np.testing.assert_array_equal(
        negated[0]["goal_obs"]["state"], -episodes[0]["goal_obs"]["state"]
    )


@pytest.mark.parametrize("pad", [False, True])
def test_subsample_gives_no_other_form_of_an_action_that_it_has_folded(pad):
    moves = np.arange(14.0).reshape(7, 2)
    tree = {"action": moves, "action_dict": {"rel_pos": moves, "gripper": moves[:, 1]}}
    episodes = jaxtraj.concat([jaxtraj.from_steps(tree, [7])], pad=pad)
    with pytest.warns(UserWarning, match="leaves out 'action_dict'"):
        summed = episodes.subsample(3, reduce={"action": "sum"})
    assert summed.paths == ["action", "present/action"][: 1 + pad]
    assert (summed[0]["action"].sum(axis=0) == moves.sum(axis=0)).all()
    assert_same(episodes.subsample(1, reduce={"action": "sum"}).steps(), episodes.steps())
    thinned = episodes.subsample(3, reduce=FIRST)
    assert (thinned[0]["action_dict"]["rel_pos"] == moves[::3]).all()
    named = episodes.subsample(3, reduce={"action": "sum", "action_dict": "sum"})[0]
    assert (named["action_dict"]["rel_pos"] == named["action"]).all()


def test_subsample_takes_a_next_state_from_the_last_of_its_steps():
    states = np.arange(8.0)
    tree = {"state": states[:-1], "next_state": states[1:], "next_reward": np.ones(7)}
    slow = jaxtraj.from_steps(tree, [7]).subsample(3)[0]
    assert slow["state"].tolist() == [0, 3, 6]
    assert slow["next_state"].tolist() == [3, 6, 7]
    assert slow["next_reward"].tolist() == [3, 3, 1]


def test_subsample_knows_rewards_and_flags_by_their_other_names():
    flags = ("terminate", "task_success", "is_episode_successful", "failed")
    steps = dict.fromkeys([*flags, "original_reward", "reward_to_go"], np.float32([0, 1, 0, 0]))
    slow = jaxtraj.from_steps(steps, [4]).subsample(2)[0]
    assert [path for path in slow if slow[path][0] == 0] == ["reward_to_go"]


@pytest.mark.parametrize("pad", [False, True])
def test_subsample_keeps_the_end_that_a_replay_buffer_has_under_obs(pad):
    last = np.arange(5) == 4
    obs = {"done": last, "success": last, "state": np.arange(5.0)}
    parts = [jaxtraj.from_steps({"obs": obs, "action": np.ones(5)}, [5])]
    parts += [jaxtraj.from_episodes([{"obs/state": np.ones(4), "action": np.ones(3)}])] * pad
    episodes = jaxtraj.concat(parts, pad=pad).select(["*", "goal_obs"])
    slow = episodes.subsample(3, reduce=FIRST)
    assert {name: rows.tolist() for name, rows in slow[0]["obs"].items()} == {
        "done": [False, True],
        "success": [False, True],
        "state": [0, 3],
    }
    assert slow[0]["goal_obs"]["done"].all()
    assert sorted(corrected(slow)) == ["obs/done", "obs/success"]
    observed = jaxtraj.from_episodes([{"obs/done": last, "action": np.ones(4)}])
    assert not observed.subsample(3, reduce=FIRST)[0]["obs"]["done"].any()
