"""The actor of the manual and the examples, and the script that rolls a saved policy out."""

import contextlib
import importlib
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from helpers import ROOT, flat
from samples import maniskill

import jaxtraj

EXAMPLES = ROOT / "examples"
RESIZE = {"obs/camera/rgb": (20, 12), "obs/camera/depth": (16, 24, "pad")}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def nested(tmp_path):
    """A recording with two cameras and two kinds of action."""
    rng = np.random.default_rng(0)
    episodes = [maniskill.stored_episode(rng, length) for length in (11, 3)]
    for episode in episodes:
        actions = episode.pop("actions")
        episode |= {"actions/arm": actions[:, :3], "actions/gripper": actions[:, 3]}
    return maniskill.write_file(tmp_path / "nested.h5", episodes)


def at(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.parametrize(
    ("offsets", "execute", "pad"),
    [
        ({"obs": range(-1, 1), "action": range(16)}, 8, "edge"),
        ({"obs": range(-2, 1), "action": range(4)}, 1, "edge"),
        ({"obs": [-6, -3, 0], "action": range(-1, 5)}, 4, "zero"),
        ({"obs": range(-4, 1), "obs/camera": -1, "action": range(3)}, 3, "edge"),
        ({"action": range(2)}, 2, "edge"),
    ],
)
def test_the_policy_gets_exactly_the_training_windows(example, nested, offsets, execute, pad):
    episodes = jaxtraj.load(nested, keys=["obs", "action"], exclude="obs/extra", resize=RESIZE)
    norm = jaxtraj.Normalizer.fit(episodes, {"obs/agent": "standard", "action": "minmax"})
    options = {"offsets": offsets, "execute": execute, "pad": pad, "resize": RESIZE}

    def policy(batch):
        trained = norm(source.take([t]))
        chunk = trained.pop("action")
        expected = {path: x for path, x in flat(trained).items() if path != "mask/action"}
        assert flat(batch).keys() == expected.keys()
        for path, values in flat(batch).items():
            np.testing.assert_array_equal(values, expected[path], err_msg=path, strict=True)
        asked.append(t)
        return chunk

    for number, recorded in enumerate(jaxtraj.load(nested)):
        source, asked = jaxtraj.WindowSource(episodes[[number]], offsets, pad=pad), []
        actor = example("actor").Actor(policy, norm, paths=episodes.select("obs").paths, **options)
        live = jax.tree.map(np.array, at(recorded["obs"], 0))
        for t in range(len(source)):
            # As a simulator may, write each observation into the same arrays.
            jax.tree.map(np.copyto, live, at(recorded["obs"], t))
            assert_close(actor(live), at(recorded["action"], t))
        assert asked == list(range(0, len(source), execute))


def test_label_images_are_resized_as_in_training(example, tmp_path):
    labels = np.random.default_rng(0).integers(0, 2, (4, 40, 40, 3), np.uint8) * np.uint8(200)
    steps = {"obs": {"segmentation": labels}, "action": np.ones((4, 2))}
    jaxtraj.from_steps(steps, [4]).save(tmp_path / "labels")
    path, offsets = "obs/segmentation", {"action": [0]}
    trained = jaxtraj.load(tmp_path / "labels", resize={path: (16, 16)})[0]["obs"]["segmentation"]
    actor = example("actor").Actor(
        None, None, paths=[path], offsets=offsets, execute=1, resize={path: (16, 16, "nearest")}
    )
    np.testing.assert_array_equal(actor.as_loaded(at(steps, 0))[path], trained[0])


@pytest.mark.parametrize(
    ("offsets", "execute", "message"),
    [
        ({"obs": [0, 1], "action": range(4)}, 4, "future"),
        ({"action": range(4)}, 5, "Cannot execute 5"),
        ({"action": range(4)}, 0, "Cannot execute 0"),
        ({"action": range(0, 8, 2)}, 2, "Cannot execute 2"),
    ],
)
def test_a_window_that_no_robot_can_follow_is_refused(example, offsets, execute, message):
    with pytest.raises(ValueError, match=message):
        example("actor").Actor(None, None, paths=["obs"], offsets=offsets, execute=execute)


class Replay(contextlib.AbstractContextManager):
    """Shows one episode whatever the robot does. Even seeds succeed, and seed 3 fails early."""

    def __init__(self, obs):
        self.obs, self.actions = obs, {}

    def __exit__(self, *error):
        pass

    def reset(self, seed):
        self.seed, self.actions[seed] = seed, []
        return at(self.obs, 0), {}

    def step(self, action):
        self.actions[self.seed].append(action)
        t = len(self.actions[self.seed])
        success = t == 5 and self.seed % 2 == 0
        is_over = success or (self.seed, t) == (3, 2)
        return at(self.obs, t), 0.0, is_over, False, {"success": success}


@pytest.mark.slow
def test_a_saved_policy_acts_as_the_trained_one(example, nested, tmp_path, monkeypatch, capsys):
    records = [{"episode_id": n, "episode_seed": seed} for n, seed in enumerate([2, 4])]
    sidecar = {"env_info": {"env_id": "PickCube-v1"}, "episodes": records}
    nested.with_suffix(".json").write_text(json.dumps(sidecar))
    common, evaluate, out = example("common"), example("evaluate_maniskill"), tmp_path / "a" / "b"
    trained = []
    monkeypatch.setattr(
        common, "report_held_out", lambda state, _, norm, __: trained.extend([state, norm])
    )
    env = Replay(jaxtraj.load(nested)[0]["obs"])
    monkeypatch.setattr(evaluate, "make_env", lambda recorded, max_steps: env)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        module.main()

    run(example("train_bc"), nested, "--steps", 1, "--batch-size", 8, "--out", out)
    run(evaluate, out, "--first-seed", 0, "--episodes", 5, "--max-steps", 7, "--execute", 3)
    assert "2 of 5 episodes succeeded within 7 steps" in capsys.readouterr().out
    assert {seed: len(x) for seed, x in env.actions.items()} == {0: 5, 1: 7, 3: 2, 5: 7, 6: 5}

    state, norm = trained
    source = jaxtraj.WindowSource(jaxtraj.load(nested, exclude="obs/camera"), common.OFFSETS)
    chunks = jax.jit(state.apply_fn)(state.params, norm(source.take([0, 3, 6]))["obs"])
    chunks = norm.invert({"action": jax.device_get(chunks)})["action"]
    assert_close(env.actions[5], [at(chunks, divmod(t, 3)) for t in range(7)])


def test_the_default_policy_picks_up_the_cube(tmp_path):
    if not (python := os.environ.get("JAXTRAJ_MANISKILL_PYTHON")):
        pytest.skip("set JAXTRAJ_MANISKILL_PYTHON to a Python that has mani_skill and flax")
    subprocess.run([python, EXAMPLES / "train_bc.py", "--out", tmp_path], check=True)
    command = [python, EXAMPLES / "evaluate_maniskill.py", tmp_path]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert int(re.search(r"(\d+) of 50 episodes succeeded within 150", output)[1]) >= 35
