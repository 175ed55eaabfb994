"""The code of docs/recipes.md, against references that build one sample at a time."""

import collections
import contextlib
import json
import shutil
import types

import jax
import numpy as np
import pytest
from helpers import ROOT, flat, random_trees, stack
from samples import write_sample
from test_docs import python_blocks

import jaxtraj

LENGTHS = [23, 1, 8, 2, 40, 7, 16]
IN_ORDER = {"shuffle": False, "num_epochs": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*give no record")


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    shutil.copy(ROOT / "examples" / "data" / "pickcube.h5", folder / "demo.h5")
    write_sample("maniskill.h5", folder)
    names = {"__name__": "recipes"}
    with contextlib.chdir(folder):
        exec("\n".join(python_blocks(ROOT / "docs" / "recipes.md")), names)
    return types.SimpleNamespace(**names)


@pytest.fixture(scope="module")
def trees():
    rng = np.random.default_rng(0)
    return [
        {"obs": {"state": tree["obs"]["state"]}, "action": rng.normal(size=(n, 3)).astype("f4")}
        for n, tree in zip(LENGTHS, random_trees(rng, LENGTHS, terminal=False))
    ]


def joined(batches):
    batches = [flat(batch) for batch in batches]
    return {path: np.concatenate([batch[path] for batch in batches]) for path in batches[0]}


def assert_has(found, samples, atol=0):
    for path, expected in stack(samples).items():
        assert found[path].shape == expected.shape, path
        np.testing.assert_allclose(found[path], expected, rtol=0, atol=atol, err_msg=path)


def repeat_ends(values, before, after):
    return np.concatenate([values[:1]] * before + [values] + [values[-1:]] * after)


@pytest.mark.parametrize("settings", [(16, 1, 7), (16, 0, 0), (4, 1, 2), (10, 3, 0), (1, 0, 0)])
def test_diffusion_policy(recipes, trees, settings):
    horizon, before, after = settings
    expected = []
    for tree in trees:
        padded = {path: repeat_ends(x, before, after) for path, x in flat(tree).items()}
        for start in range(len(padded["action"]) - horizon + 1):
            expected.append({path: x[start : start + horizon] for path, x in padded.items()})
    source = recipes.diffusion_policy_source(jaxtraj.from_episodes(trees), *settings)
    assert_has(flat(source.take(range(len(source)))), expected)


def test_diffusion_policy_against_its_own_sampler(recipes, recording):
    path = recording("recorded/zarr/dp_pusht.zarr")
    windows = json.loads(path.with_suffix(".zarr.expected.json").read_text())["sequence_sampler"]
    episodes = jaxtraj.load(path)
    settings = [windows[key] for key in ("sequence_length", "pad_before", "pad_after")]
    with pytest.warns(UserWarning, match="1 of 4 episodes give no record"):
        source = recipes.diffusion_policy_source(episodes, *settings)
    found = flat(source.take(range(len(source))))
    expected = [
        {key: values[frames] for key, values in flat(episodes[episode]).items()}
        for episode, frames in zip(windows["episode"], windows["frames"], strict=True)
    ]
    assert_has(found, expected)

    # Each frame also shows its own episode and step, as a grid of bits in its top half.
    cells = found["obs/img"][:, :, 8:48:16, 12::24, 0].reshape(len(source), -1, 12) > 128
    marks = np.array(windows["episode"])[:, None] * 256 + windows["frames"]
    np.testing.assert_array_equal(cells @ 2 ** np.arange(12), marks)


@pytest.mark.parametrize(("history", "horizon"), [(2, 16), (1, 4), (4, 6)])
def test_maniskill(recipes, trees, history, horizon):
    expected = []
    for tree in trees:
        still = np.float32([0, 0, tree["action"][-1, -1]])
        actions = np.concatenate([repeat_ends(tree["action"], history - 1, 0), [still] * horizon])
        states = repeat_ends(tree["obs"]["state"], history - 1, 0)
        for t in range(len(tree["action"]) - 1):
            expected.append({"obs/state": states[t:][:history], "action": actions[t:][:horizon]})
    episodes = jaxtraj.from_episodes(trees)
    assert_has(
        joined(recipes.maniskill_batches(episodes, 9, history, horizon, **IN_ORDER)), expected
    )


@pytest.mark.parametrize("real_robot", [False, True])
def test_act(recipes, trees, real_robot):
    trees = [tree | {"action": tree["action"] * np.float32([1, 1e-3, 1])} for tree in trees]

    def standard(path, values):
        every = np.concatenate([flat(tree)[path] for tree in trees]).astype(np.float64)
        return (values - every.mean(0)) / every.std(0, ddof=1).clip(0.01)

    expected = []
    for tree in trees:
        for t, state in enumerate(tree["obs"]["state"]):
            real = tree["action"][max(t - 1, 0) if real_robot else t :][:10]
            chunk = np.concatenate([real, np.zeros((10 - len(real), 3))])
            sample = {
                "obs/state": standard("obs/state", state),
                "action": standard("action", chunk),
            }
            expected.append(sample | {"is_pad": np.arange(10) >= len(real)})
    episodes = jaxtraj.from_episodes(trees)
    norm = recipes.act_normalizer(episodes)
    batches = recipes.act_batches(episodes, norm, 9, 10, real_robot, **IN_ORDER)
    assert_has(joined(batches), expected, atol=1e-6)


def test_act_draws_equally_from_each_episode(recipes):
    trees = [{"obs": np.full((n, 1), n), "action": np.ones((n, 1))} for n in LENGTHS]
    episodes = jaxtraj.from_episodes(trees)
    batch = next(iter(recipes.act_batches(episodes, lambda x: x, 700, 4, balance="id")))
    drawn = collections.Counter(batch["obs"].ravel().tolist())
    assert drawn == dict.fromkeys(LENGTHS, 100)


def test_relative_actions(recipes, trees):
    is_relative, states, absolute, relative, real = [True, True, False], [], [], [], []
    for tree in trees:
        for t, state in enumerate(tree["obs"]["state"]):
            states.append(state)
            absolute.append(repeat_ends(tree["action"], 0, 12)[t : t + 12])
            relative.append(absolute[-1] - [state[0], state[1], 0])
            real.extend(relative[-1][: len(tree["action"]) - t])

    def to_range(values, population):
        low, high = np.quantile(np.float64(population), [0.01, 0.99], axis=0)
        return 2 * (np.float64(values) - low) / (high - low) - 1

    episodes = jaxtraj.from_episodes(trees)
    batches, norm = recipes.relative_batches(episodes, is_relative, 9, 12, **IN_ORDER)
    found = joined(batches)
    np.testing.assert_allclose(found["action"], to_range(relative, real), atol=1e-6)
    np.testing.assert_allclose(found["obs/state"], to_range(states, states), atol=1e-6)
    restored = recipes.to_absolute(found["action"], np.array(states), is_relative, norm)
    np.testing.assert_allclose(restored, absolute, atol=1e-6)


def test_language_tokens_stay_right_through_concat_and_subsets(recipes, trees):
    texts = ["open", "wipe the table", "open", "stack", "wipe the table", "pour", "stack"]
    parts = [
        jaxtraj.from_episodes(trees[part]).with_meta(task=texts[part]).select(["*", "task_id"])
        for part in (slice(3), slice(3, None))
    ]
    episodes = jaxtraj.concat(parts)
    table = recipes.token_table(episodes.tasks, lambda text: list(text.encode()), 8)
    source = jaxtraj.StepSource(episodes[[5, 4, 2]])
    batches = jaxtraj.batches(source, 8, device="all", remainder="pad", **IN_ORDER)
    found = joined(jax.device_get(recipes.with_tokens(batch, table)) for batch in batches)
    spelled = [bytes(row.tolist()) for row in found["tokens"][found["mask/record"]]]
    assert spelled == [b"pour\0\0\0\0"] * 7 + [b"wipe the"] * 40 + [b"open\0\0\0\0"] * 8


def test_transitions(recipes, tmp_path):
    sample = write_sample("maniskill.h5", tmp_path)
    every = np.concatenate([e["obs/agent/qpos"] for e in sample.episodes]).astype(np.float64)
    expected = [
        {
            "obs/agent/qpos": (episode["obs/agent/qpos"][t] - every.mean(0)) / every.std(0),
            "next_obs/agent/qpos": (after["next_obs/agent/qpos"][t] - every.mean(0)) / every.std(0),
            "next_obs/camera/rgb": after["next_obs/camera/rgb"][t],
            "action": episode["action"][t],
            "reward": episode["reward"][t],
            "discount": 0 if episode["terminated"][t] else 0.9,
        }
        for episode, after in zip(sample.episodes, sample.next_obs)
        for t in range(len(episode["action"]))
    ]
    assert_has(joined(recipes.transition_batches(sample.path, 9, 0.9, **IN_ORDER)), expected, 1e-6)


def rewarded_trees():
    """Some end by termination, some by truncation, and some go on after they have terminated."""
    trees = random_trees(np.random.default_rng(1), LENGTHS)
    for tree, at in zip(trees, [22, 0, None, None, 17, 6, 14]):
        tree["terminated"] = np.arange(len(tree["reward"])) == at
    return trees


@pytest.mark.parametrize("n", [1, 3, 10])
def test_n_step_returns(recipes, n):
    trees, gamma, samples = rewarded_trees(), 0.9, []
    for tree in trees:
        for t in range(length := len(tree["reward"])):
            total, weight, stop = 0.0, 1.0, min(t + n, length)
            for step in range(t, stop):
                total += weight * tree["reward"][step]
                weight *= 0 if tree["terminated"][step] else gamma
            states = {
                "obs/state": tree["obs"]["state"][t],
                "next_obs/state": tree["obs"]["state"][stop],
            }
            samples.append(states | {"return": total, "discount": weight})
    episodes = jaxtraj.from_episodes(trees).select(["*", "next_obs"])
    found = joined(recipes.n_step_batches(episodes, 16, n, gamma, **IN_ORDER))
    assert_has(found, samples, atol=1e-5)


@pytest.mark.parametrize("gamma", [1.0, 0.9])
def test_returns_to_go(recipes, gamma):
    trees = rewarded_trees()
    samples = [
        {"return_to_go": sum(gamma**k * float(r) for k, r in enumerate(tree["reward"][t:]))}
        for tree in trees
        for t in range(len(tree["reward"]))
    ]
    found = recipes.with_returns_to_go(jaxtraj.from_episodes(trees), gamma).steps()
    assert_has(found, samples, atol=1e-5)


def test_dagger_never_trains_on_what_it_has_held_out(recipes, tmp_path):
    rng, before = np.random.default_rng(0), [set(), set()]
    for number in range(1, 4):
        sides = recipes.dagger_round(tmp_path, rng.normal(size=(8, 5, 2)), np.negative, 0.3)
        now = [{episode["obs"].tobytes() for episode in side} for side in sides]
        assert before[0] <= now[0] and before[1] <= now[1] and len(now[0] | now[1]) == 8 * number
        assert now[1] and not now[0] & now[1]
        np.testing.assert_array_equal(sides[0].steps()["action"], -sides[0].steps()["obs"])
        before = now
