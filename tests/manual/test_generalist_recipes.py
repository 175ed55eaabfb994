"""The generalist half of docs/recipes.md, against references that go one step at a time."""

import collections
import contextlib
import json
import types

import jax
import numpy as np
import pytest
from builders.open_x_layouts import INSTRUCTIONS, write_open_x_layouts
from builders.public_layouts import write_public_layouts
from helpers import ROOT, as_a_clone, flat, python_blocks

import jaxtraj

pytestmark = pytest.mark.slow

KEY = jax.random.key(3)


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    """The page's names, with the `folder` that it ran in and the episodes `stored` there."""
    folder = tmp_path_factory.mktemp("recipes")
    write_public_layouts(folder)
    names = {"__name__": "recipes", "folder": folder, "stored": write_open_x_layouts(folder)}
    with contextlib.chdir(as_a_clone(folder)):
        exec("\n".join(python_blocks(ROOT / "docs" / "recipes.md")), names)
    return types.SimpleNamespace(**names)


def bridge_actions(state, commanded):
    actions = []
    for t in range(len(state) - 1):
        clear = [value > 0.5 for value in commanded[t:, 6] if not 0.05 <= value <= 0.95]
        actions.append([*(state[t + 1, :6] - state[t, :6]), [*clear, commanded[-1, 6]][0]])
    return np.float32(actions)


def fractal_actions(episode):
    closing = episode["steps/action/gripper_closedness_action"][:, 0]
    is_open, actions = next((value > 0 for value in closing if abs(value) > 0.1), True), []
    for t, value in enumerate(closing):
        is_open = value < 0 if abs(value) > 0.1 else is_open
        moves = [episode[f"steps/action/{name}"][t] for name in ("world_vector", "rotation_delta")]
        actions.append([*moves[0], *moves[1], is_open])
    return np.float32(actions)


def droid_actions(episode):
    velocities = episode["steps/action_dict/cartesian_velocity"]
    closed = episode["steps/action_dict/gripper_position"][:, 0]
    return np.float32([[*velocity, 1 - value] for velocity, value in zip(velocities, closed)])


def test_three_robots_in_one_convention(recipes):
    bridge, fractal, droid = recipes.stored.values()
    expected = {
        "bridge": [bridge_actions(e["steps/observation/state"], e["steps/action"]) for e in bridge],
        "fractal": list(map(fractal_actions, fractal)),
        "droid": list(map(droid_actions, droid)),
    }
    assert {*np.concatenate(expected["bridge"])[:, 6]} > {0, 1}  # One ends between the two.
    for name, actions in expected.items():
        part = recipes.mixed.filter(dataset=name).select(["action", "present/obs/wrist"])
        for episode, values in zip(part, actions, strict=True):
            np.testing.assert_array_equal(episode["action"], values, strict=True)
        assert (part.steps()["present"]["obs"]["wrist"] == (name == "droid")).all()

    said = [recipes.mixed.tasks[e["task_id"][0]] for e in recipes.mixed.select("task_id")]
    assert said[:2] + said[5:6] == ["put it down", "", "pick the can"]
    assert said[10:13] == ["wipe 0", "", "clean up"]


def test_the_real_bridge_in_that_convention(recipes, recording):
    path, needs = recording("public/rlds_bridge"), ["action", "obs/state"]
    cameras = {"obs/image": "obs/image_0"}
    found = recipes.in_one_convention(path, recipes.bridge_action, needs, cameras, (64, 64))
    for episode, stored in zip(found.trim(end=1), jaxtraj.load(path), strict=True):
        expected = bridge_actions(stored["obs"]["state"], stored["action"])
        np.testing.assert_array_equal(episode["action"], expected)
        np.testing.assert_array_equal(episode["obs"]["image"], stored["obs"]["image_0"][:-1])


def test_a_window_and_its_goal_share_one_crop_and_one_colour(recipes):
    frame = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    windows = np.array(recipes.augment(KEY, np.tile(frame, (8, 3, 1, 1, 1))))
    goals = np.array(recipes.augment(KEY, np.tile(frame, (8, 1, 1, 1))))
    assert windows.shape == (8, 3, 20, 30, 3) and windows.dtype == np.float32
    assert windows.min() >= 0 and windows.max() <= 1
    np.testing.assert_allclose(windows, np.stack([goals] * 3, axis=1), atol=1e-5)

    corners = [(top, left) for top in range(3) for left in range(4)]
    crops = np.stack([frame[top:, left:][:18, :27] / 255 for top, left in corners])
    crops = np.array(jax.image.resize(crops, (12, 20, 30, 3), "linear")).reshape(12, -1)
    likeness = np.corrcoef(goals.reshape(8, -1), crops)[:8, 8:]
    assert likeness.max(axis=1).min() > 0.99 and len(set(likeness.argmax(axis=1))) > 2
    assert 0.05 < np.ptp(goals.mean(axis=(1, 2, 3))) < 0.22


def test_the_frames_of_a_window_stay_in_their_places(recipes):
    levels = np.uint8([[60, 120, 180], [180, 60, 120]])
    frames = np.broadcast_to(levels[..., None, None, None], (2, 3, 20, 30, 3))
    found = np.array(recipes.augment(KEY, frames)).mean(axis=(2, 3, 4)) * 255
    np.testing.assert_allclose(np.diff(found), np.diff(levels.astype(int)), atol=0.01)


def test_dropping_never_brings_back_what_was_absent(recipes):
    present = np.arange(4000) % 2 == 0
    values, kept = map(np.array, recipes.drop(KEY, np.full((4000, 2, 3), 0.5), present, 0.3))
    assert not kept[~present].any() and kept[present].mean() == pytest.approx(0.7, abs=0.04)
    assert (values == 0.5 * kept[:, None, None]).all()


def test_a_record_keeps_its_goal_or_its_instruction(recipes):
    has_goal, has_tokens = np.arange(8000) % 2 == 0, np.arange(8000) % 4 < 2
    given = np.ones((8000, 2, 2)), has_goal, np.full((8000, 5), 7), has_tokens
    found = jax.device_get(recipes.goal_or_instruction(KEY, *given, 0.25))
    (goal, by_goal), (tokens, by_tokens) = found
    both = has_goal & has_tokens
    assert (by_goal == has_goal)[~both].all() and (by_tokens == has_tokens)[~both].all()
    assert (by_goal != by_tokens)[both].all()
    assert by_goal[both].mean() == pytest.approx(0.25, abs=0.04)
    assert (goal == by_goal[:, None, None]).all() and (tokens == 7 * by_tokens[:, None]).all()


@pytest.mark.parametrize("also_empty", [False, True])
def test_each_phrasing_is_as_likely(recipes, also_empty):
    episodes = jaxtraj.load(recipes.folder / "droid", keys=["action", *INSTRUCTIONS])
    episodes, texts = recipes.with_phrasings(episodes, INSTRUCTIONS)
    assert episodes.paths == ["action", "phrasings"]
    for episode, stored in zip(episodes, recipes.stored["droid"], strict=True):
        said = [stored[f"steps/{key}"][0] for key in INSTRUCTIONS]
        said = said if also_empty else list(filter(None, said)) or [""]
        drawn = recipes.one_phrasing(KEY, episode["phrasings"][[-1] * 3000], also_empty)
        shares = {
            texts[n]: count / 3000 for n, count in collections.Counter(drawn.tolist()).items()
        }
        assert shares == pytest.approx({t: said.count(t) / len(said) for t in said}, abs=0.04)


def test_droid_as_openpi_reads_it(recipes):
    ranges = json.loads((recipes.folder / "droid_ranges.json").read_text())
    steps = [range(12), [*range(2, 9), *range(20, 28)], [1, 2], [], []]
    ranges.popitem()  # An episode that the file lacks gives nothing; nor does a failed one.
    expected = collections.defaultdict(list)
    for camera in ("exterior_image_1_left", "exterior_image_2_left"):
        for stored, active in zip(recipes.stored["droid"], steps):
            episode = {key.split("/", 1)[1]: values for key, values in stored.items()}
            joints, targets = (
                episode[f"{k}/joint_position"] for k in ("observation", "action_dict")
            )
            for t in active:
                chunk = [min(t + k, len(joints) - 1) for k in range(5)]
                gripper = episode["action_dict/gripper_position"][chunk]
                expected["action"].append(np.hstack([targets[chunk] - joints[t], gripper]))
                state = [*joints[t], *episode["observation/gripper_position"][t]]
                expected["obs/state"].append(state)
                for path, name in {"obs/image": camera, "obs/wrist": "wrist_image_left"}.items():
                    frame = episode[f"observation/{name}"][t]
                    expected[path].append(np.pad(frame, [(2, 2), (0, 0), (0, 0)]))
                expected["said"].append([episode[key][t] for key in INSTRUCTIONS])

    with pytest.warns(UserWarning, match="2 of 8 episodes give no record"):
        source, texts = recipes.droid_source(recipes.folder / "droid", ranges, 5, (13, 16, "pad"))
    found = flat(recipes.relative_joints(source.take(range(len(source))), None))
    assert np.array(texts)[found["phrasings"]].tolist() == expected.pop("said")
    for path, values in expected.items():
        np.testing.assert_allclose(found[path], values, atol=1e-6, err_msg=path)


@pytest.mark.slow
def test_ogbench_goals_have_their_distributions(recipes, tmp_path):
    """Two trajectories of 6 and 4 transitions. An observation is its row of the file."""
    rows, ends, size = np.arange(12), np.repeat([6, 11], [7, 5]), 60_000
    stored = {"observations": np.float32(rows[:, None]), "actions": np.float32(-rows[:, None])}
    np.savez(tmp_path / "maze.npz", **stored, terminals=rows == ends)
    data = recipes.ogbench_data(tmp_path / "maze.npz", discount=0.7)
    batch = {key: np.int32(x).ravel() for key, x in recipes.ogbench_batch(data, KEY, size).items()}

    at, valid = batch["obs"], rows[rows != ends]
    assert (batch["next_obs"] == at + 1).all() and (batch["action"] == -at).all()
    assert (batch["bootstrap"] == (batch["value_goal"] != at)).all()
    assert (batch["reward"] == -batch["bootstrap"]).all()

    chances = {"value_goal": np.zeros((12, 12)), "actor_goal": np.zeros((12, 12))}
    for row in valid:
        chances["actor_goal"][row, row + 1 : ends[row] + 1] = 1 / (ends[row] - row)
        chances["value_goal"][row, row] += 0.2
        chances["value_goal"][row, valid] += 0.3 / len(valid)
        for distance in range(1, 100):
            later = min(row + distance, ends[row])
            chances["value_goal"][row, later] += 0.5 * 0.3 * 0.7 ** (distance - 1)
    for name, chance in chances.items():
        counts, expected = np.zeros((12, 12)), chance * size / len(valid)
        np.add.at(counts, (at, batch[name]), 1)
        assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all(), name
