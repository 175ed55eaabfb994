"""`concat(pad=...)`, against trees that are padded by hand."""

import json
import pickle

import h5py
import jax
import numpy as np
import pytest
from helpers import CACHE_MODES, ROOT, assert_same, flat, load

import jaxtraj

GOLDEN = ROOT / "tests" / "recordings" / "saved" / "padded_version_1"
FRAME = (37, 37, 3)  # Just large.
# For each robot: its episodes' lengths, and each leaf's shape and dtype.
ROBOTS = {
    "arm": (
        (3, 1, 4),
        {"obs/state": ((2,), "f4"), "obs/top": (FRAME, "u1"), "action": ((3,), "f4")},
    ),
    "hand": ((2, 5), {"obs/state": ((4,), "f8"), "action": ((1,), "i1"), "reward": ((), "f4")}),
    "cart": ((6,), {"obs/top": (FRAME, "u1"), "obs/rear": (FRAME, "u1"), "action": ((2,), "f4")}),
}
WHOLE = {
    "obs/state": ((4,), "f8"),
    "obs/top": (FRAME, "u1"),
    "action": ((5,), "f4"),
    "reward": ((), "f4"),
    "obs/rear": (FRAME, "u1"),
}
VIEWS = ["*", "next_obs", "goal_obs"]
FIRST = {"action": "first"}


def recordings(name, terminal=True):
    """No value is zero."""
    lengths, leaves = ROBOTS[name]

    def rows(path, count, shape, dtype):
        count += terminal and path.startswith("obs")
        numbers = np.arange(count * np.prod(shape, dtype=int)) * len(path) + count + len(name)
        return (numbers % 97 + 1).reshape(count, *shape).astype(dtype)

    return [{path: rows(path, n, *spec) for path, spec in leaves.items()} for n in lengths]


def robot(name, terminal=True):
    return jaxtraj.from_episodes(recordings(name, terminal))


def mixture(**parts):
    return jaxtraj.concat({n: parts.get(n) or robot(n) for n in ROBOTS}, pad={"action": 5})


def expected_episodes(views=False):
    episodes = []
    for number, name in enumerate(ROBOTS):
        for own in recordings(name):
            count, tree = len(own["action"]), {}
            for path, (shape, dtype) in WHOLE.items():
                values = np.zeros((count + path.startswith("obs"), *shape), dtype)
                if path in own:
                    values[tuple(map(slice, own[path].shape))] = own[path]
                tree[path] = values[:count]
                if views and path.startswith("obs"):
                    tree[f"next_{path}"], tree[f"goal_{path}"] = values[1:], values[[-1] * count]
            for path, values in list(tree.items()):
                tree[f"present/{path}"] = (
                    values[:, 0, 0, 0] != 0 if values.ndim > 2 else values != 0
                )
            episodes.append(tree | {"dataset_id": np.full(count, number, np.int32)})
    return episodes


def assert_episodes(episodes, expected):
    assert len(episodes) == len(expected)
    for found, tree in zip(episodes, expected):
        assert_same(found, tree)
    steps = {path: np.concatenate([tree[path] for tree in expected]) for path in expected[0]}
    assert_same(episodes.steps(), steps)
    order = np.random.default_rng(0).integers(0, episodes.num_steps, 40)
    assert_same(jaxtraj.StepSource(episodes).take(order), {p: x[order] for p, x in steps.items()})


def assert_present_is_true(episodes):
    """Real values are never zero here, so `present` must say just where they are not."""
    steps = flat(episodes.steps())
    paths = [path for path in steps if not path.startswith(("present", "dataset_id"))]
    assert {f"present/{path}" for path in paths} == {p for p in steps if p.startswith("present")}
    for path in paths:
        is_real = steps[path] != 0
        is_real = is_real.any(axis=(1, 2, 3)) if is_real.ndim > 2 else is_real
        np.testing.assert_array_equal(steps[f"present/{path}"], is_real, err_msg=path)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixing")
    for fps, name in enumerate(ROBOTS, 1):
        robot(name).save(folder / name, fps=10 * fps)
    mixture().save(folder / "mixture")
    return folder


def test_every_leaf_of_every_part_in_its_own_cache_mode(folders):
    modes = dict(zip(ROBOTS, ("disk", "none", "low_dim")))
    mixed = mixture(**{name: load(folders / name, cache=mode) for name, mode in modes.items()})
    assert_episodes(mixed, expected_episodes())
    assert_episodes(mixed.select(VIEWS), expected_episodes(views=True))
    assert_episodes(
        pickle.loads(pickle.dumps(mixed[[5, 3, 0]])),
        expected_episodes()[5::-2][:2] + expected_episodes()[:1],
    )
    assert mixed.info["fps"] is None
    rates = {
        name: info["fps"]
        for name, info in mixed[:1].subsample(5, reduce=FIRST).info["datasets"].items()
    }
    assert rates == {"arm": 2, "hand": 4, "cart": 6}


def test_views_that_the_parts_chose_are_padded_as_their_observations():
    parts = {name: robot(name).select(VIEWS) for name in ROBOTS}
    assert_episodes(mixture(**parts), expected_episodes(views=True))
    wide = jaxtraj.concat(parts, pad={"obs/state": 9})
    assert wide.spec["next_obs"]["state"].shape == wide.spec["goal_obs"]["state"].shape == (9,)
    assert_episodes(mixture(arm=parts["arm"]).select(VIEWS), expected_episodes(views=True))


def test_an_absent_camera_takes_no_storage():
    camera = jaxtraj.from_episodes([{"action": np.ones(1), "obs": np.ones((1, 64, 64, 3), "u1")}])
    blind = jaxtraj.from_steps({"action": np.ones(100_000, bool)}, [50_000, 50_000])
    mixed = jaxtraj.concat([camera, blind], pad=True).map({"obs": lambda frames: 255 - frames})
    assert "dataset_id" not in mixed.paths
    assert len(pickle.dumps(jaxtraj.concat([camera, blind], pad=True))) < 200_000
    assert mixed[1]["obs"].strides[0] == 0 and not mixed[1]["obs"][7].any()


def test_dataset_id_of_any_mapping():
    both = jaxtraj.concat({"b": robot("arm"), "a": robot("arm")[:1]})
    assert "dataset_id" not in both.paths
    late = both[[3, 0]].select(["action", "dataset_id"])
    assert late.steps()["dataset_id"].tolist() == [1, 1, 1, 0, 0, 0]
    assert late.with_meta(dataset=["a", "a"]).steps()["dataset_id"].tolist() == [1] * 6
    renamed = late.with_meta(dataset=["x", "b"])
    assert list(renamed.info["datasets"]) == ["x", "b"] and renamed[1]["dataset_id"][0] == 1
    with pytest.raises(jaxtraj.JaxtrajError, match="matches no key"):
        jaxtraj.concat([robot("arm")]).select("dataset_id")


def test_present_follows_the_leaves():
    mixed = mixture()
    assert mixed.select("*").paths == mixed.paths
    assert mixed.select("action").paths == ["action"]
    assert mixed.select("action").select(["*", "present"]).paths == ["action", "present/action"]
    swapped = mixed.select({"obs/top": "obs/rear", "a": "action", "present": "present"})
    assert swapped.paths == ["obs/top", "a", "present/obs/top", "present/a"]
    for changed in (
        swapped,
        swapped.trim(end=0)[::-2],
        mixed[2:].trim(1),
        mixed.subsample(2, reduce=FIRST),
    ):
        assert_present_is_true(changed)
    named = mixed.select({"real": "present/action", "valid": "present", "a": "action"})[3:].trim(1)
    assert_same(
        named[0],
        {"a": mixed[3]["action"][1:]}
        | dict.fromkeys(("real", "valid/a"), mixed[3]["present"]["action"][1:]),
    )
    assert mixed.select(["obs", "present/action"]).select("*").paths[-1] == "present/action"


def test_mixtures_of_mixtures():
    inner = jaxtraj.concat({"arm": robot("arm"), "hand": robot("hand")}, pad=True)
    flat_again = jaxtraj.concat(
        [inner, jaxtraj.concat({"cart": robot("cart")}, pad=True)], pad={"action": 5}
    )
    assert_episodes(flat_again, expected_episodes())
    mixed = mixture()
    assert_episodes(jaxtraj.concat([mixed[:2], mixed[2:]]), expected_episodes())
    outer = jaxtraj.concat(
        {"cart": robot("cart"), "both": inner.select(["obs", "action"])}, pad=True
    )
    assert_present_is_true(outer.select(VIEWS))
    assert [episode["dataset_id"][0] for episode in outer] == [0, 1, 1, 1, 1, 1]
    assert list(outer.info["datasets"]["both"]["datasets"]) == ["arm", "hand"]


def test_an_empty_part_keeps_its_place():
    mixed = jaxtraj.concat({"hand": robot("hand")[:0], "cart": robot("cart")}, pad=True)
    assert_present_is_true(mixed)
    assert jaxtraj.StepSource(mixed)[0]["dataset_id"] == 1


def test_text_and_tasks(tmp_path):
    told = robot("arm").with_meta(task=["a", "b", "a"]).select(["*", "task_id", "step_id"])
    told = told.derive("say", lambda _, meta: [meta["task"]] * meta["length"], keys=[])
    mixed = jaxtraj.concat({"hand": robot("hand"), "arm": told}, pad=True)
    mixed.save(tmp_path / "told")
    later = mixed.select(["say", "step_id", "present"]).select(["*", "task_id"])
    with pytest.raises(jaxtraj.JaxtrajError, match="select 'present' too"):
        mixed.select("say").select("task_id")
    for episodes in (mixed, load(tmp_path / "told"), mixed.subsample(1), later):
        batch = jaxtraj.StepSource(episodes).take([1, 7, 10])
        assert batch["say"].tolist() == ["", "a", "b"]
        assert (batch["task_id"].tolist(), batch["step_id"].tolist()) == ([0, 0, 1], [1, 0, 0])
        for path in ("say", "task_id"):
            assert batch["present"][path].tolist() == [False, True, True]


def test_new_values_leave_the_padding_zero(folders):
    mixed = mixture(arm=load(folders / "arm", cache="none"))
    plus = {"obs": lambda rows: rows + 1, "action": lambda rows: rows + 1}
    assert_same(
        mixed.map(plus).select(VIEWS).steps(),
        mixture(**{name: robot(name).map(plus) for name in ROBOTS}).select(VIEWS).steps(),
    )
    for changed in (
        mixture().map(plus),
        mixed.map({"obs/top": lambda frames: frames[:, 0, 0] + 1}),
        mixed.subsample(2, reduce={"*": lambda steps: steps.max(axis=1) + 1}).select(VIEWS),
        mixed.derive("action", lambda episode, _: episode["action"] + 1, keys="action"),
        mixed.derive("one", lambda _, meta: np.ones(meta["length"]), keys=[]),
    ):
        assert_present_is_true(changed)


def flip_gripper(actions):
    actions[..., -1] = -actions[..., -1]
    return actions


@pytest.mark.parametrize(
    "change",
    [
        lambda e: e.map({"action": flip_gripper}),
        lambda e: e.subsample(2, reduce={"action": lambda steps: flip_gripper(steps[:, -1])}),
        lambda e: e.derive("action", lambda x, _: x["action"][::-1, ::-1], keys="action"),
    ],
)
def test_a_function_sees_each_part_at_its_own_width(change):
    parts = {name: robot(name).map({"action": np.float32}) for name in ROBOTS}
    expected = mixture(**{name: change(part) for name, part in parts.items()})
    assert_same(change(mixture()).steps(), expected.steps())


def test_results_of_other_widths_are_padded_again():
    doubled = mixture().map({"action": lambda rows: np.tile(rows, 2)})
    assert doubled.spec["action"].shape == (6,)
    assert_present_is_true(doubled)

    def real(episode, meta):
        return episode["obs"]["state"] * episode["present"]["obs"]["state"]

    derived = mixture().derive("copy", real, keys=["obs/state", "present/obs/state"])
    assert_present_is_true(derived)
    np.testing.assert_array_equal(derived.steps()["copy"], derived.steps()["obs"]["state"])
    with pytest.raises(ValueError, match="cannot be padded"):
        mixture().map({"action": lambda rows: rows[:, :, None]})
    with pytest.raises(ValueError, match=r"was given float32 of shape \(8, 2\)"):
        mixture().map({"action": lambda rows: rows * np.ones(5)})


def test_a_stored_next_obs_beside_parts_that_have_none():
    stored = jaxtraj.from_episodes(robot("arm").select(["*", "next_obs"]))
    mixed = mixture(arm=stored).select(VIEWS)
    assert_episodes(mixed, expected_episodes(views=True))
    assert_same(
        mixed.subsample(2, reduce=FIRST).subsample(2, reduce=FIRST).steps(),
        mixture().subsample(4, reduce=FIRST).select(VIEWS).steps(),
    )
    short = mixture(arm=stored, hand=robot("hand", terminal=False))
    assert short.spec["next_obs"]["state"] == short.spec["obs"]["state"]
    assert_present_is_true(short.subsample(2, reduce=FIRST).subsample(2, reduce=FIRST))
    with pytest.raises(jaxtraj.JaxtrajError, match="cannot be made"):
        short.select("goal_obs")


def one(**leaves):
    return jaxtraj.from_episodes(
        [{path: np.ones((2, *shape), dtype) for path, (shape, dtype) in leaves.items()}]
    )


@pytest.mark.parametrize(
    ("other", "pad", "message"),
    [
        (one(action=((3,), "i8")), True, "No type holds all"),
        (one(action=((3,), "U1")), True, "No type holds all"),
        (one(action=((), "f4")), True, r"\(3,\) in 'arm', but of shape \(\) in 'other'"),
        (one(**{"obs/top": ((8, 8, 3), "u1")}), True, "`resize`"),
        (one(**{"obs/top": (FRAME, "f4")}), True, "different scales"),
        (one(obs=((3,), "f4")), True, "cannot both be leaves"),
        (one(present=((), "?")), True, "which `pad` needs"),
        (one(action=((9,), "f4")), {"action": 8}, "has 9 in part 'other'"),
        (one(action=((3,), "f4")), {"obs/top": 8}, "not a vector"),
        (one(action=((3,), "f4")), {"actions": 8}, "matches no key"),
        (one(action=((3,), "f4")), False, "pad=True"),
    ],
)
def test_refusals(other, pad, message):
    with pytest.raises(ValueError, match=message):
        jaxtraj.concat({"arm": robot("arm"), "other": other}, pad=pad)


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [("u1", "i1", "i2"), ("i4", "f4", "f8"), ("?", "f4", "f4"), ("bfloat16", "f4", "f4")],
)
def test_dtypes_are_promoted_without_loss(first, second, common):
    mixed = jaxtraj.concat([one(a=((1,), first)), one(a=((2,), second))], pad=True)
    assert_same(mixed.select("a").steps(), {"a": np.array([[1, 0]] * 2 + [[1, 1]] * 2, common)})


@pytest.mark.slow
def test_on_a_device():
    source = jaxtraj.WindowSource(
        mixture().select(VIEWS).subsample(2, reduce=FIRST), {"obs": range(2)}
    )
    numbers = np.arange(len(source))
    found = jaxtraj.DeviceSource(source, jax.devices()[0]).take(numbers)
    assert_same(found, jaxtraj.device_put(source.take(numbers), jax.devices()[0]))


@pytest.mark.parametrize("cache", CACHE_MODES)
@pytest.mark.parametrize("indexed", [False, True])
def test_a_saved_mixture_comes_back(folders, cache, indexed, tmp_path):
    for _ in range(1 + indexed):
        again = load(folders / "mixture", cache=cache, index=tmp_path / "i" if indexed else None)
    assert again.paths == mixture().paths and list(again.info["datasets"]) == list(ROBOTS)
    assert_episodes(again, expected_episodes())
    assert_episodes(again.select(VIEWS)[::-1], expected_episodes(views=True)[::-1])


def test_loading_a_saved_mixture_with_arguments(folders):
    path = folders / "mixture"
    assert_episodes(load(path, keys=VIEWS), expected_episodes(views=True))
    assert_episodes(load(path, where=lambda m: m["dataset"] == "hand"), expected_episodes()[3:5])
    assert_present_is_true(load(path, rename={"obs/front": "obs/top"}, exclude="reward"))
    assert_present_is_true(load(path, resize={"obs/rear": (8, 8)}))
    assert_present_is_true(load(path, keys="action").select(["*", "present"]))


def test_what_is_absent_is_not_saved_and_not_held(folders, tmp_path):
    with h5py.File(folders / "mixture" / "episode_000003.h5") as file:
        assert list(file["obs"]) == ["state"]
        assert json.loads(file.attrs["padding"]) == {
            "obs/top": {"width": 0},
            "action": {"width": 1},
            "obs/rear": {"width": 0},
        }
    blind = jaxtraj.from_steps({"action": np.ones((5000, 1), "f4")}, [5000])
    jaxtraj.concat([blind, robot("cart")], pad=True).save(tmp_path / "long", jpeg=90)
    assert load(tmp_path / "long", cache="all", max_memory="1MB").num_steps == 5006
    with pytest.raises(ValueError, match="padded mixture"):
        jaxtraj.Writer(folders / "mixture", append=True)


def test_saving_what_was_loaded_with_views_and_trimmed(folders, tmp_path):
    load(folders / "mixture").select(VIEWS).save(tmp_path / "views")
    assert_episodes(load(tmp_path / "views"), expected_episodes(views=True))
    stored = json.loads((tmp_path / "views" / "jaxtraj.json").read_text())["arrays"]
    assert not any(path.startswith(("next_obs", "goal_obs")) for path in stored)
    trimmed = mixture()[2:].trim(end=1)
    trimmed.save(tmp_path / "trimmed")
    assert_same(load(tmp_path / "trimmed", keys=VIEWS).steps(), trimmed.select(VIEWS).steps())


def test_terminal_observations_of_only_some_parts_are_saved(tmp_path):
    mixed = mixture(arm=robot("arm", terminal=False))
    mixed.save(tmp_path / "some")
    again = load(tmp_path / "some")

    def last_goals(episodes):
        goals = {"goal": jaxtraj.Future("obs")}
        source = jaxtraj.StepSource(episodes.select(["*", "goal_obs"]), goals=goals)
        return source.take(np.cumsum(episodes.lengths) - 1)

    assert_same(last_goals(again), last_goals(mixed))
    with pytest.raises(jaxtraj.JaxtrajError, match="none after the last"):
        again.select("next_obs")
    assert_present_is_true(again.select(["obs/rear", "next_obs/rear", "present"]))


def test_damage_in_a_saved_mixture_skips_its_own_episodes(tmp_path):
    mixture().save(tmp_path / "torn", jpeg=90)
    for number, path in ((5, "obs/rear"), (2, "obs/top")):
        with h5py.File(tmp_path / "torn" / f"episode_00000{number}.h5", "a") as file:
            file[f"{path}/jpeg"][:] = 0
    with pytest.warns(UserWarning, match="Skipped 2"):
        again = load(tmp_path / "torn", on_error="skip")
    assert [meta["id"] for meta in again.meta] == [0, 1, 3, 4]
    assert_same(again.select("action").steps(), mixture()[[0, 1, 3, 4]].select("action").steps())
    assert_present_is_true(again)


def test_the_first_release_s_saved_mixture_still_loads():
    again = load(GOLDEN, keys=["*", "goal_obs"])
    assert {path: rows.tolist() for path, rows in flat(again.steps()).items()} == {
        "obs": [[1, 2], [3, 0], [0, 0]],
        "action": [1, 2, 3],
        "goal_obs": [[5, 6], [3, 0], [0, 0]],
        "dataset_id": [0, 1, 2],
        "present/obs": [[True, True], [True, False], [False, False]],
        "present/action": [True] * 3,
        "present/goal_obs": [[True, True], [True, False], [False, False]],
    }


def test_lerobot_is_refused_the_padding(tmp_path):
    pytest.importorskip("pyarrow")
    mixed = mixture().select(["obs/state", "action", "present"])
    with pytest.raises(jaxtraj.FormatError, match="no absent values"):
        mixed.save(tmp_path / "export", format="lerobot", fps=5)


def test_derive_gives_a_part_the_leaf_that_it_lacked_unless_it_is_made_from_itself():
    def effort(episode, meta):
        return episode["action"].sum(axis=1)

    replaced, added = (
        mixture().derive(p, effort, keys="action").steps() for p in ("reward", "new")
    )
    assert replaced["present"]["reward"].all()
    np.testing.assert_array_equal(replaced["reward"], added["new"])
    shaped = mixture().derive("reward", effort, keys=["action", "reward"])
    assert [episode["present"]["reward"][0] for episode in shaped] == [0, 0, 0, 1, 1, 0]
    assert_present_is_true(shaped)

    def count(episode, meta):
        return np.arange(meta["length"] + 1.0)[:, None]

    counted = mixture().select(["*", "next_obs"]).derive("obs/state", count, keys=[])
    for episode in counted:
        assert episode["present"]["next_obs"]["state"].all()
        np.testing.assert_array_equal(episode["next_obs"]["state"], episode["obs"]["state"] + 1)
    with pytest.raises(jaxtraj.JaxtrajError, match="would keep the old values"):
        mixture().select(VIEWS).derive("obs/state", count, keys=[])
