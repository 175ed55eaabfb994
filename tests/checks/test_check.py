"""Each fault is planted in clean episodes, and must be the only thing that `check` reports."""

import errno
import os
import pickle
import re
import tracemalloc

import h5py
import numpy as np
import pytest
from helpers import CACHE_MODES, ROOT, flat, load
from samples import maniskill, robomimic, write_sample, writers

import jaxtraj
from jaxtraj._base.threads import thread_budget
from jaxtraj._episodes.storing import with_info

LENGTHS = (60, 72, 55, 64, 80, 58, 66, 70)


def clean_episode(rng, length):
    """A smooth reach from near the origin, with a terminal observation."""
    rows = length + 1
    phase = np.linspace(0, 1, rows)[:, None]
    state = 0.1 + rng.uniform(1, 2, 6) * phase + 0.05 * np.sin(9 * phase + rng.uniform(0, 6, 6))
    return {
        "obs": {
            "state": state.astype(np.float32),
            "other": rng.normal(size=(rows, 3)).astype(np.float32),
            "rgb": rng.integers(0, 256, (rows, 8, 8, 3), np.uint8),
            "depth": rng.uniform(1, 2, (rows, 8, 8, 1)).astype(np.float32),
        },
        "action": rng.uniform(-1, 1, (length, 3)).astype(np.float32),
        "reward": rng.random(length).astype(np.float32),
    }


def clean(lengths=LENGTHS, seed=0):
    rng = np.random.default_rng(seed)
    return [clean_episode(rng, length) for length in lengths]


@pytest.fixture
def trees():
    return clean()


def check(trees, **meta):
    return jaxtraj.check(jaxtraj.from_episodes(trees, meta=meta))


def brief(findings):
    return [(found.kind, found.episode, found.path) for found in findings]


def only(findings, kind, episode=None, path=None):
    name = f"episode_{episode}" if isinstance(episode, int) else episode
    assert brief(findings) == [(kind, name, path)]
    return findings[0]


@pytest.mark.parametrize("seed", range(10))
def test_clean_episodes_have_no_findings(seed):
    lengths = np.random.default_rng(seed).integers(40, 120, 1 + seed)
    assert check(clean(lengths, seed)) == []


@pytest.mark.parametrize("lengths", [[1], [1, 1, 1], [2, 3, 1], [4, 5, 4, 6]])
def test_very_short_episodes_have_no_findings(lengths):
    assert check(clean(lengths)) == []


def test_no_episodes_and_wrong_arguments(trees):
    assert jaxtraj.check(jaxtraj.from_episodes(trees)[:0]) == []
    with pytest.raises(TypeError, match="takes Episodes, not str"):
        jaxtraj.check("demo.h5")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("path", ["action", "reward", "obs/state", "obs/depth"])
@pytest.mark.parametrize("step", [0, 30, 54])
def test_non_finite_values_are_errors(trees, value, path, step):
    array = trees[2]["obs"][path[4:]] if "/" in path else trees[2][path]
    array.reshape(len(array), -1)[step, 0] = value
    found = only(check(trees), "non_finite", 2, path)
    assert found.severity == "error"
    assert f"1 of 55 steps, first at step {step}" in found.message


def test_the_terminal_observation_counts_once_and_until_it_is_trimmed_off(trees):
    trees[1]["obs"]["state"][-1, 0] = np.nan
    episodes = jaxtraj.from_episodes(trees).select(["*", "next_obs", "goal_obs", "episode_id"])
    assert "terminal" in only(jaxtraj.check(episodes), "non_finite", 1, "obs/state").message
    assert jaxtraj.check(jaxtraj.from_episodes(trees).trim(end=1)) == []


def spoiled(path, rows, count, terminal):
    trees = [flat(tree) for tree in clean()]
    for tree in trees:
        tree |= {key: x[: len(tree["action"]) + terminal] for key, x in tree.items()}
    for tree in trees[:count]:
        tree[path][rows] = np.nan if tree[path].dtype.kind == "f" else tree[path][rows][0]
    return trees


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("path", "rows", "count", "terminal", "offers"),
    [
        ("action", [-1], 8, False, "align map"),
        ("action", [0], 8, False, "align map"),
        ("reward", [-1], 1, False, "align where exclude map"),
        ("action", [-1], 8, True, "trim map"),
        ("action", [0, 1, -1], 2, False, "trim where map"),
        ("action", [20], 8, False, "map"),
        ("obs/other", [-1], 8, False, "trim exclude map"),
        ("obs/other", [-1], 1, True, "trim where exclude map"),
        ("obs/other", slice(None), 8, True, "exclude map"),
        ("obs/rgb", slice(None), 8, True, "exclude"),
        ("obs/rgb", slice(None), 3, True, "where exclude"),
    ],
)
def test_every_remedy_for_a_spoiled_leaf_works(
    path, rows, count, terminal, offers, on_disk, tmp_path
):
    trees = spoiled(path, rows, count, terminal)
    episodes, file = jaxtraj.from_episodes(trees), tmp_path / "log.h5"
    with h5py.File(file, "w") as stored:
        for number, tree in enumerate(trees):
            stored.update({f"run{number}/{key}": values for key, values in tree.items()})

    def loaded(**arguments):
        return load(file, options={"episodes": "run*"}, **arguments)

    episodes = loaded() if on_disk else episodes
    findings = jaxtraj.check(episodes)
    bad = {found.episode for found in findings}
    remedies = {
        "align": lambda text: loaded(align=text.split('"')[1]),
        "trim": lambda text: eval(f"episodes.{text}", {"episodes": episodes}),
        "where": lambda _: loaded(where=lambda meta: meta["name"] not in bad),
        "filter": lambda _: episodes.filter(lambda meta: meta["name"] not in bad),
        "exclude": lambda _: loaded(exclude=path),
        "select": lambda _: episodes.select([p for p in episodes.paths if p != path]),
        "map": lambda _: episodes.map({path: np.nan_to_num}),
    }
    offered = re.findall(rf"`(({'|'.join(remedies)})\b.*?)`", findings[0].message)
    in_memory = {} if on_disk else {"align": "trim", "where": "filter", "exclude": "select"}
    assert [name for _, name in offered] == [in_memory.get(x, x) for x in offers.split()]
    for text, name in offered:
        mended = remedies[name](text)
        assert len(mended) and "action" in mended.paths
        assert findings[0].kind not in {found.kind for found in jaxtraj.check(mended)}, text


@pytest.mark.parametrize("rows", [np.s_[:30], np.s_[15:45], np.s_[-30:], np.s_[:]])
def test_an_idle_stretch_is_cut_off_only_at_an_end(trees, rows):
    trees[0]["action"][rows] = 0
    episodes = jaxtraj.from_episodes(trees)
    message = only(jaxtraj.check(episodes), "idle", 0).message
    assert ("`filter`" in message) == (rows == np.s_[:])
    cuts = re.findall(r"`trim\((\w+)=(\d+)\)`", message)
    assert len(cuts) == (rows in (np.s_[:30], np.s_[-30:]))
    for side, count in cuts:
        assert jaxtraj.check(episodes.trim(**{side: int(count)})) == []


@pytest.mark.parametrize(
    "meta",
    [{"task": "aaabbbb"}, {"robot": [*"aaabbb", None]}, {"splits": [["a"]] * 3 + [["b"]] * 4}],
)
def test_the_balance_that_is_offered_evens_out_the_groups(meta):
    meta = {key: list(values) for key, values in meta.items()}
    episodes = jaxtraj.from_episodes(clean([20] * 3 + [90] * 4), meta=meta)
    [found] = (found for found in jaxtraj.check(episodes) if found.kind == "length_groups")
    key = re.search(r"`balance='(\w+)'`", found.message)[1]
    source = jaxtraj.StepSource(episodes.select("episode_id"))
    drawn = next(iter(jaxtraj.batches(source, 600, balance=key)))["episode_id"]
    assert (drawn < 3).sum() == (200 if key == "robot" else 300)


def test_odd_leaves_are_no_obstacle(trees):
    for number, tree in enumerate(trees):
        length = len(tree["action"])
        tree["obs"] |= {
            "empty": np.zeros((length, 0), np.float32),
            "text": np.array([f"step {t}" for t in range(length)], object),
            "half": np.linspace(number, 60000, length).astype(np.float16),
            "huge": np.linspace(-1e307, 1e307, length),
            "cloud": np.random.default_rng(number).normal(size=(length, 400, 3)),
        }
    assert check(trees) == []


def test_a_frame_that_does_not_decode_costs_only_its_episode(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [maniskill.stored_episode(rng, 9) for _ in range(4)]
    episodes[3]["actions"][2, 0] = np.nan
    path = maniskill.write_file(tmp_path / "demo.h5", episodes)
    with h5py.File(path) as file:
        offset = file["traj_1/obs/camera/rgb"].id.get_chunk_info(5).byte_offset
    with path.open("r+b") as stream:
        stream.seek(offset + 4)
        stream.write(b"\xff" * 16)
    errors = [f for f in jaxtraj.check(load(path, cache="low_dim")) if f.severity == "error"]
    assert brief(errors) == [
        ("unreadable", "traj_1", "obs/camera/rgb"),
        ("non_finite", "traj_3", "action"),
    ]
    assert str(errors[0]).count(str(path)) == 1


def test_duplicates_are_found_whatever_their_bookkeeping(trees):
    trees.append(clean()[3])
    for number, tree in enumerate(trees):
        tree["index"] = 100 * number + np.arange(len(tree["action"]))
    assert "'episode_3'" in only(check(trees), "duplicate", 8).message
    trees[8]["obs"]["rgb"][40, 2, 2, 1] ^= 1
    assert "'episode_3'" in only(check(trees), "near_duplicate", 8).message


def test_duplicates_are_found_under_any_key_names(trees):
    episodes = jaxtraj.from_episodes([*trees, trees[0]]).select({"x": "obs", "y": "action"})
    assert brief(jaxtraj.check(episodes)) == [
        ("unchecked", None, "action"),
        ("unchecked", None, "obs"),
        ("duplicate", "episode_8", None),
    ]


def test_openpis_names_are_checked_as_ours_are(trees):
    trees.append(clean()[1])
    trees[0]["obs"]["state"][:-1, :3] = trees[0]["action"]
    trees[3]["obs"]["state"][-2:] = trees[4]["obs"]["state"][:2]
    trees[5]["action"][10:50] = 0
    trees[6]["obs"]["rgb"][:] = 0
    for number, tree in enumerate(trees):
        tree["index"] = 100 * number + np.arange(len(tree["action"]))
    episodes = jaxtraj.from_episodes(trees).select(["obs/state", "obs/rgb", "action", "index"])
    ours = brief(jaxtraj.check(episodes))
    assert {"leaked_label", "duplicate", "bleed", "idle", "blank_camera"} == {x[0] for x in ours}
    names = {"state": "obs/state", "image": "obs/rgb", "actions": "action", "index": "index"}
    theirs = brief(jaxtraj.check(episodes.select(names)))
    assert [(kind, episode, names.get(path)) for kind, episode, path in theirs] == ours


def test_checks_that_could_not_run_are_a_finding(trees):
    episodes = jaxtraj.from_episodes(trees)
    only(jaxtraj.check(episodes.select("obs")), "unchecked", path="action")
    renamed = episodes.select({"obs": "obs", "cmd": "action"})
    assert "'cmd'" in only(jaxtraj.check(renamed), "unchecked", path="action").message
    renamed = episodes.select({"obs/rgb": "obs/rgb", "joints": "obs/state", "action": "action"})
    assert "'joints'" in only(jaxtraj.check(renamed), "unchecked", path="obs").message
    assert jaxtraj.check(episodes.select(["obs/rgb", "action", "reward"])) == []


def test_each_notice_of_a_present_episode_is_a_finding(trees):
    def notice(code, episode, key):
        return {"code": code, "file": "a", "episode": episode, "key": key, "message": code}

    notices = [
        notice("absent-key", "episode_2", "obs/rgb"),
        notice("absent-key", "episode_7", "obs/rgb"),
        notice("no-action", None, "action"),
        notice("some-other-code", None, None),
    ]
    episodes = with_info(jaxtraj.from_episodes(trees, meta={"file": ["a"] * 8}), notices=notices)
    assert brief(jaxtraj.check(episodes[:7])) == [
        ("no_action", None, "action"),
        ("absent_key", "episode_2", "obs/rgb"),
        ("notice", None, None),
    ]


@pytest.mark.parametrize("keys", ["obs/camera/rgb", ["action", "obs/agent"]])
def test_a_fault_of_the_storage_is_no_finding(tmp_path, monkeypatch, keys, limits):
    path = write_sample("maniskill.h5", tmp_path).path
    episodes = load(path, keys=keys, cache="none")
    expected, real, faults = jaxtraj.check(episodes), os.open, [1]

    def flaky(name, *arguments, **options):
        if str(name) == str(path) and faults[0]:
            faults[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return real(name, *arguments, **options)

    limits(retry_pauses=(0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", flaky)
        assert jaxtraj.check(episodes) == expected and faults == [0]
        faults[0] = -1
        with pytest.raises(OSError, match="maniskill.h5") as raised:
            jaxtraj.check(episodes)
    assert not isinstance(raised.value, jaxtraj.FormatError)

    with path.open("ab") as stream:
        stream.write(b"more")
    with pytest.raises(OSError, match="changed"):
        jaxtraj.check(episodes)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [100, 30_000])
def test_a_dimension_that_is_noise_but_for_outliers(steps):
    rng = np.random.default_rng(0)
    action = rng.normal(size=(10 * steps, 3)).astype(np.float32) * [1, 1e-5, 1]
    tree = {"action": action, "obs": rng.standard_t(5, (10 * steps, 2))}
    assert jaxtraj.check(jaxtraj.from_steps(tree, [steps] * 10)) == []
    action[:5, 1] = -0.08
    findings = jaxtraj.check(jaxtraj.from_steps(tree, [steps] * 10))
    message = only(findings, "near_constant", path="action").message
    assert "Dimension(s) 1 " in message and "-3," in message and "clip" in message


def test_duplicates_across_a_files_own_splits(tmp_path):
    rng = np.random.default_rng(0)
    demos = {n: robomimic.stored_demo(rng, 12, images=False) for n in range(6)}
    masks = {"train": [0, 1, 2, 3], "valid": [4, 5], "better": [0, 4], "better_train": [0]}
    assert jaxtraj.check(load(robomimic.write_file(tmp_path / "a.hdf5", demos, masks))) == []

    path = robomimic.write_file(tmp_path / "b.hdf5", demos | {5: demos[1]}, masks)
    found = only(jaxtraj.check(load(path)), "duplicate_across_splits", "demo_5")
    assert all(word in found.message for word in ("'demo_1'", "'train'", "'valid'"))

    path = robomimic.write_file(tmp_path / "c.hdf5", demos, masks | {"valid": [3, 4, 5]})
    only(jaxtraj.check(load(path)), "split_overlap", "demo_3")


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("end", ["start", "end"])
def test_bleed_is_found_and_its_remedy_works(trees, end, rows):
    state = [tree["obs"]["state"] for tree in trees]
    if end == "start":
        state[3][:rows] = state[2][-rows:]
    else:
        state[3][-rows:] = state[4][:rows]
    episodes = jaxtraj.from_episodes(trees)
    assert f"trim({end}={rows})" in only(jaxtraj.check(episodes), "bleed", 3, "obs/state").message
    assert jaxtraj.check(episodes.trim(**{end: rows})) == []
    if rows > 1:
        only(
            jaxtraj.check(episodes.trim(**{end: rows - 1 - (end == "end")})),
            "bleed",
            3,
            "obs/state",
        )


def test_bleed_in_every_episode_does_not_become_the_usual_step(trees):
    for tree, following in zip(trees, [*trees[1:], trees[0]]):
        tree["obs"]["state"][-2:] = following["obs"]["state"][:2]
    assert brief(check(trees)) == [("bleed", f"episode_{n}", "obs/state") for n in range(8)]


def test_a_lone_dimension_must_jump_further(trees):
    trees[0]["obs"]["state"][-2:, 4] += 0.8
    assert check(trees) == []
    alone = [{"obs": tree["obs"]["state"][:, 4], "action": tree["action"]} for tree in trees]
    only(check(alone), "bleed", 0, "obs")
    trees[0]["obs"]["state"][-2:, 4] += 3
    assert "dimension 4" in only(check(trees), "bleed", 0, "obs/state").message


@pytest.mark.parametrize("what", ["sign", "wrap", "middle", "fast", "force", "flag", "from rest"])
def test_what_only_looks_like_bleed(trees, what):
    for tree in trees:
        tree["obs"]["wrist_force"] = tree["obs"]["state"] / 10
        tree["obs"]["state"][:, 5] = np.arange(len(tree["obs"]["state"])) > 1
    observation = trees[4]["obs"]
    state = observation["state"]
    if what == "sign":
        state[-2:, :4] *= -1
    elif what == "wrap":
        state[-2:, :3] -= 2 * np.pi
    elif what == "middle":
        state[40:, :5] += 5
    elif what == "fast":
        state[-5:, :5] += np.arange(1, 6)[:, None]
    elif what == "force":
        observation["wrist_force"][-2:] += 50
    elif what == "from rest":
        state[1:, :3] += 3
        state[0, :3] = 0
    assert check(trees) == []


@pytest.mark.parametrize("dimensions", [[2], [0, 1, 2]])
def test_a_resting_object_that_is_nudged_is_no_bleed_but_one_that_is_reset_is(trees, dimensions):
    rng = np.random.default_rng(1)
    for tree in trees:
        noise = rng.normal(0, 1e-4, (len(tree["obs"]["state"]), 3))
        tree["obs"]["cube"] = rng.uniform(-1, 1, 3) + noise
    trees[3]["obs"]["cube"][-3:, dimensions] += 0.03
    assert check(trees) == []
    trees[3]["obs"]["cube"][-3:] = trees[4]["obs"]["cube"][:3]
    only(check(trees), "bleed", 3, "obs/cube")


def test_bleed_planted_in_a_real_recording():
    episodes = jaxtraj.load(ROOT / "examples" / "data" / "pickcube.h5", keys=["obs", "action"])
    trees = [{key: value.copy() for key, value in tree.items()} for tree in episodes]
    for number in range(0, 99, 3):
        trees[number]["obs"][-2:] = trees[number + 1]["obs"][:2]
    assert brief(check(trees)) == [("bleed", f"episode_{n}", "obs") for n in range(0, 99, 3)]


@pytest.mark.parametrize(("length", "word"), [(3, "cut short"), (400, "several attempts")])
def test_length_outliers(length, word):
    assert word in only(check(clean([*LENGTHS, length])), "length_outlier", 8).message


def test_widely_spread_lengths_have_no_outliers():
    assert check(clean([10, 20, 35, 60, 90, 150, 240, 400])) == []


@pytest.mark.parametrize(
    ("key", "values"), [("operator", (7, 9)), ("task", "ab"), ("file", "ab"), ("splits", "ab")]
)
def test_groups_of_another_pace_are_one_finding(key, values):
    trees = clean([*LENGTHS, 300, 320, 280])
    labels = [values[0]] * 8 + [values[1]] * 3
    found = only(check(trees, **{key: labels}), "length_groups")
    assert f"By {key!r}, episodes of {values[1]!r} are 4.6 times" in found.message
    assert check(clean([*LENGTHS, 130, 140, 120]), **{key: labels}) == []


def test_keys_that_group_alike_are_reported_once_and_lengths_are_no_groups():
    lengths = [20] * 3 + [90] * 3
    assert check(clean(lengths), num_samples=lengths) == []
    labels = list("aaabbb")
    assert (
        "'task'" in only(check(clean(lengths), task=labels, file=labels), "length_groups").message
    )


def test_an_outlier_is_judged_within_its_task():
    trees = clean([20, 22, 21, 19, 23, 100, 100, 105, 95, 98, 102])
    findings = check(trees, task=list("aaaaaabbbbb"))
    assert brief(findings) == [("length_outlier", "episode_5", None), ("length_groups", None, None)]


def test_no_failures_is_one_note(trees):
    assert only(check(trees, success=[True] * 8), "no_failures").severity == "warning"
    assert check(trees, success=[True] * 7 + [False]) == []
    assert check(trees, success=[True] * 7 + [None]) == []


@pytest.mark.parametrize("number", [2, 3])
def test_a_label_that_disagrees_with_the_last_step(trees, number):
    labels = [n % 2 == 0 for n in range(8)]
    for tree, label in zip(trees, labels):
        tree["success"] = np.arange(len(tree["action"])) == (
            len(tree["action"]) - 1 if label else 9
        )
    assert check(trees, success=labels) == []
    labels[number] = not labels[number]
    only(check(trees, success=labels), "success_mismatch", number, "success")


def test_an_observation_that_is_the_label_but_not_the_previous_action(trees):
    for tree in trees:
        tree["action"] = tree["action"].astype(np.float64) / 3
        tree["obs"]["actions"] = np.roll(tree["action"], 1, axis=0).astype(np.float32)
    assert check(trees) == []
    trees[5]["obs"]["actions"] = trees[5]["action"].astype(np.float32)
    only(check(trees), "leaked_label", 5, "obs/actions")


def test_a_label_inside_a_flat_observation(trees):
    for tree in trees:
        tree["obs"] = np.hstack(
            [tree["obs"]["state"][:-1], tree["action"], tree["obs"]["other"][1:]]
        )
    findings = check(trees)
    assert brief(findings) == [("leaked_label", f"episode_{n}", "obs") for n in range(8)]
    assert "dimensions 6 to 8" in findings[0].message


def test_constant_dimensions_are_one_finding_for_each_leaf(trees):
    for number, tree in enumerate(trees):
        rows = len(tree["obs"]["state"])
        tree["obs"] |= {
            "goal": np.full((rows, 3), number, np.float32),
            "base_pose": np.tile(np.eye(4), (rows, 1, 1)),
            "camera_intrinsics": np.ones((rows, 4)),
            "is_grasped": np.zeros(rows, bool),
            "one_hot": np.eye(3, dtype=np.int32)[np.arange(rows) % 2],
            "effort": np.zeros((rows, 3)),
        }
        tree["action"][:, 1] = 0.5
        tree["obs"]["state"][:, [0, 4]] = 2
    findings = check(trees)
    paths = ["action", "obs/state", "obs/effort"]
    assert brief(findings) == [("constant_dimension", None, path) for path in paths]
    assert "0, 4 of 6" in findings[1].message
    assert check(trees[:2]) == []


@pytest.mark.parametrize("colour", [0, 255, (0, 135, 0)])
@pytest.mark.parametrize(("steps", "words"), [(slice(None), "72 of 72"), (slice(7, 9), "2 of 72")])
def test_blank_frames(trees, colour, steps, words):
    trees[1]["obs"]["rgb"][steps] = colour
    assert words in only(check(trees), "blank_camera", 1, "obs/rgb").message


def test_a_depth_map_must_be_blank_throughout(trees):
    trees[1]["obs"]["depth"][:30] = 0
    assert check(trees) == []
    trees[1]["obs"]["depth"][:] = 0
    only(check(trees), "blank_camera", 1, "obs/depth")


@pytest.mark.parametrize("key", ["rgb", "depth"])
def test_a_camera_that_freezes_while_the_robot_moves(trees, key):
    frames = trees[0]["obs"][key]
    frames[20:28] = frames[20]
    assert check(trees) == []
    frames[20:45] = frames[20]
    assert "step 20 to 44" in only(check(trees), "frozen_camera", 0, f"obs/{key}").message


def test_a_frozen_camera_under_the_noise_of_a_codec(trees):
    frames = trees[0]["obs"]["rgb"]
    frames[:] = frames[0] // 2 + np.random.default_rng(0).integers(0, 3, frames.shape)
    frames[::2] += 9
    only(check(trees), "frozen_camera", 0, "obs/rgb")


def test_a_rest_is_idle_when_long_and_never_a_frozen_camera(trees):
    def rest(steps):
        for array in (*trees[4]["obs"].values(), trees[4]["action"]):
            array[steps] = array[steps.start]

    rest(slice(20, 38))
    assert check(trees) == []
    rest(slice(20, 60))
    assert "step 21 to 59" in only(check(trees), "idle", 4).message


@pytest.mark.parametrize("drift", [0, 0.003])
def test_flickering_encoders_are_idle_but_slow_motion_is_not(trees, drift):
    for tree in trees:
        tree["obs"] = tree["obs"]["state"]
        tree["action"] = tree["obs"][1:] + 1
    steps = np.arange(41)[:, None]
    trees[4]["obs"][40:] = trees[4]["obs"][40] + (drift * steps if drift else 0.003 * (steps % 2))
    trees[4]["action"] = trees[4]["obs"][1:] + 1
    assert brief(check(trees)) == ([] if drift else [("idle", "episode_4", None)])


def test_a_zero_action_is_idle_but_a_steady_push_is_not(trees):
    trees[4]["action"][10:50] = (0.5, 0, 1)
    assert check(trees) == []
    trees[4]["action"][10:50] = (0, 0, -1)
    only(check(trees), "idle", 4)


@pytest.mark.parametrize("modes", [("delta", "joint"), ({"left": "delta"}, {"left": "joint"})])
def test_mixed_control_modes(trees, modes):
    assert check(trees, control_mode=[modes[0]] * 8) == []
    findings = check(trees, control_mode=[modes[0]] * 6 + [modes[1]] * 2)
    assert "2 episode(s)" in only(findings, "mixed_control_modes", path="action").message


def test_faults_are_found_across_the_pieces_of_a_long_episode():
    trees = clean([2500] * 3)
    trees[0]["obs"]["rgb"][1000:1060] = trees[0]["obs"]["rgb"][1000]
    trees[1]["action"][2400, 0] = np.nan
    trees[1]["action"][900:1200] = 0
    trees[2]["obs"]["other"][:-1] = trees[2]["action"]
    findings = check(trees)
    assert [found.kind for found in findings] == [
        "non_finite",
        "leaked_label",
        "frozen_camera",
        "idle",
    ]
    assert "step 2400" in findings[0].message and "step 1000 to 1059" in findings[2].message
    trees[2]["obs"]["other"][2000, 0] *= 0.999
    assert "leaked_label" not in str(check(trees))


@pytest.mark.slow
def test_memory_does_not_grow_with_an_episode(tmp_path):
    path = tmp_path / "long.h5"
    with h5py.File(path, "w") as file:
        file["traj_0/actions"] = np.random.default_rng(0).normal(size=(1000, 2))
        shape = (1001, 256, 256, 3)
        frames = file.create_dataset(
            "traj_0/obs/rgb", shape, np.uint8, chunks=(1, *shape[1:]), compression="gzip"
        )
        frames[0] = 0
        for step in range(1, 1001):
            frames.id.write_direct_chunk((step, 0, 0, 0), frames.id.read_direct_chunk((0,) * 4)[1])
    episodes = jaxtraj.load(path, cache="low_dim")
    tracemalloc.start()
    try:
        findings = jaxtraj.check(episodes)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "1,000 of 1,000" in only(findings, "blank_camera", "traj_0", "obs/rgb").message
    assert peak < 80e6  # The frames are 197 MB.


@pytest.mark.parametrize("name", writers())
def test_every_format_gives_the_same_findings_in_every_cache_mode(name, tmp_path):
    path = write_sample(name, tmp_path).path
    first, *others = (jaxtraj.check(load(path, cache=mode)[[0, 1, 2, 1]]) for mode in CACHE_MODES)
    assert all(findings == first for findings in others)
    assert "duplicate" in [found.kind for found in first]
    assert all(found.severity == "warning" for found in first)


def test_printing_groups_findings_and_shows_text_as_text():
    trees = clean([40] * 12)
    for tree in trees:
        tree["reward"][3] = np.nan
    findings = check(trees, name=[f"\x1b[2J{n}" for n in range(12)], success=[True] * 12)
    assert len(findings) == 13
    report = str(findings)
    assert report.count("non_finite") == 1 and report.count("NaN or infinite") == 1
    assert report.startswith("error: non_finite in reward (12 episodes)")
    assert "and 3 more" in " ".join(report.split())
    assert "\x1b" not in report + str(findings[0]) and "\\x1b[2J0" in report
    assert str(check(clean())) == "No findings."


def test_printing_names_the_file_where_episode_names_repeat():
    trees = clean([40] * 3)
    trees[0]["reward"][3] = np.nan
    files = ["data/pick/demo.h5", "data/push/demo.h5"] * 2
    report = str(check([*trees, trees[2]], name=list("aabb"), file=files))
    assert "  pick/demo.h5:a: NaN" in report
    assert "push/demo.h5:b: it has the same observations and actions as 'b' of pick/demo.h5," in (
        " ".join(report.split())
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(raw recording|left out)")
def test_the_clean_recordings_are_quiet(real_data):
    paths = sorted(path for path in real_data.glob("recorded/*/*") if path.suffix != ".json")
    paths = [path for path in paths if "killed" not in path.name]
    assert len(paths) > 25
    reported = []
    for path in paths:
        episodes = load(path, cache="low_dim", limit=3 if path.parent.name == "bench" else None)
        findings = jaxtraj.check(episodes)
        reported += [(path.name, f.kind, f.episode) for f in findings if f.kind != "no_failures"]
    assert reported == [
        ("toy_rlds", "length_outlier", "val_1"),  # It has one step.
        ("umi_like.zarr.zip", "unchecked", None),  # It has no action.
        ("umi_like.zarr.zip", "constant_dimension", None),  # Its gripper never moves.
    ]


def test_known_faults_of_public_data(real_data):
    bridge = brief(jaxtraj.check(load(real_data / "public" / "rlds_bridge")))
    assert bridge[:25] == [("duplicate_across_splits", f"val_{n}", None) for n in range(25)]
    assert [(kind, path) for kind, _, path in bridge[25:]] == [("blank_camera", "obs/image_3")] * 50
    # This arm rests for its last five seconds, which is a quarter of its second half.
    arm = load(real_data / "public" / "lerobot_v30_no_camera").trim(start=435)
    assert "to 435 of 436" in only(jaxtraj.check(arm), "idle", "episode_000000").message


def test_tasks_that_run_elsewhere_or_on_more_threads_find_the_same(trees, monkeypatch):
    for tree in trees:
        tree["obs"]["other"][:, 1] = 0
        tree["obs"]["rgb"] = tree["obs"]["rgb"].repeat(5, axis=1).repeat(5, axis=2)
    trees[2]["obs"]["state"][30, 0] = np.nan
    episodes = jaxtraj.from_episodes([*trees, trees[4]])
    with thread_budget(1):
        expected = jaxtraj.check(episodes)
    assert [f.kind for f in expected] == ["non_finite", "duplicate", "constant_dimension"]
    with thread_budget(4):
        assert jaxtraj.check(episodes) == expected

    def elsewhere(work, tasks):
        assert len(tasks) == len(episodes)
        copies = pickle.loads(pickle.dumps(tasks[::-1]))
        return pickle.loads(pickle.dumps([task.run() for task in copies]))[::-1]

    monkeypatch.setattr("jaxtraj._checks.check.map_in_threads", elsewhere)
    assert jaxtraj.check(episodes) == expected
