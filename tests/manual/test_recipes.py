"""The code of recipes.md and migrating.md, against references that go one sample at a time."""

import collections
import contextlib
import json
import types

import h5py
import jax
import numpy as np
import pytest
from helpers import ROOT, as_a_clone, blocks_on_shipped_data, flat, random_trees, stack
from samples import Sample, robomimic, write_sample

import jaxtraj

LENGTHS = [23, 1, 8, 2, 40, 7, 16]
IN_ORDER = {"shuffle": False, "num_epochs": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*give no record")


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    names = {"__name__": "recipes"}
    with contextlib.chdir(as_a_clone(folder)):
        for page in ("recipes.md", "migrating.md"):
            exec("\n".join(blocks_on_shipped_data(ROOT / "docs" / page)), names)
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize("is_delta", [True, False])
def test_maniskills_act(recipes, trees, is_delta):
    states, chunks = [], []
    for tree in trees:
        rest = tree["action"][-1] * np.float32([0, 0, 1] if is_delta else 1)
        for t, state in enumerate(tree["obs"]["state"]):
            states.append(state)
            chunks.append([*tree["action"][t:], *[rest] * 10][:10])
    episodes = jaxtraj.from_episodes(trees)
    found = joined(recipes.maniskill_act_batches(episodes, 9, 10, is_delta, **IN_ORDER)[0])
    for path, values in {"obs/state": np.float64(states), "action": np.float64(chunks)}.items():
        rows = values.reshape(-1, 3)
        expected = values if is_delta else (values - rows.mean(0)) / rows.std(0, ddof=1).clip(0.01)
        np.testing.assert_allclose(found[path], expected, atol=1e-6)


def test_act_on_aloha_files(recipes, tmp_path):
    sample = write_sample("aloha_dataset", tmp_path)
    episodes = jaxtraj.load(sample.path, keys=["obs", "action"])
    norm = recipes.act_normalizer(episodes)
    found = joined(recipes.act_batches(episodes, norm, 9, 3, **IN_ORDER))
    for path in episodes.paths:
        values = np.concatenate([episode[path] for episode in sample.episodes])
        if values.dtype != np.uint8:
            values = (values - values.mean(0)) / values.std(0, ddof=1).clip(0.01)
        at_t = found[path][:, 0] if path == "action" else found[path]
        np.testing.assert_allclose(at_t, values, atol=1e-5, err_msg=path)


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


def transitions_of(sample, flag):
    """For each episode, from the rows that were written."""
    for number, stored in enumerate(sample.episodes):
        own = {p: x for p, x in stored.items() if p.startswith(("obs", "action", "reward"))}
        own["terminated"] = stored[flag].astype(bool)
        if sample.next_obs is not None:
            yield own | sample.next_obs[number]
            continue
        steps = {path: values[:-1].copy() for path, values in own.items()}
        steps |= {f"next_{p}": x[1:] for p, x in own.items() if p.startswith("obs")}
        steps["terminated"][-1] |= own["terminated"][-1]
        if not steps["reward"].any():
            steps["reward"][-1] = own["reward"][-1]
        yield steps


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("maniskill.h5", "terminated"),
        ("minari_dataset", "terminated"),
        ("robomimic.hdf5", "done"),
        ("sparse.hdf5", "done"),
        ("lerobot_dataset", "done"),
        ("lerobot_v21", "done"),
        ("rlds_dataset", "is_terminal"),
    ],
)
def test_offline_rl_on_every_format(recipes, name, flag, tmp_path):
    if name == "sparse.hdf5":
        rng = np.random.default_rng(0)
        demos = {n: robomimic.stored_demo(rng, 5 + n, False, next_obs=False) for n in range(3)}
        for number, demo in demos.items():
            demo["dones"] = np.int64([0] * (4 + number) + [number > 0])
            demo["rewards"] = 2.0 * demo["dones"]
        stored = list(map(robomimic.expected, demos.values()))
        sample = Sample(robomimic.write_file(tmp_path / name, demos), "robomimic", stored)
    else:
        sample = write_sample(name, tmp_path)
    episodes = list(transitions_of(sample, flag))
    steps = {path: np.concatenate([own[path] for own in episodes]) for path in episodes[0]}
    assert 0 < steps["terminated"].mean() < 1

    found = joined(recipes.transition_batches(sample.path, 9, 0.9, **IN_ORDER))
    assert found.keys() == {*steps, "discount"}
    np.testing.assert_array_equal(found["discount"], np.float32(0.9) * ~steps["terminated"])
    for path, values in steps.items():
        atol = sample.atol if values.dtype == np.uint8 else 1e-5
        if "obs" in path and values.dtype != bool and values[0].nbytes < 4096:
            seen = np.float64(steps[path.removeprefix("next_")])
            values = (values - seen.mean(0)) / np.where(seen.std(0) < 1e-6, 1, seen.std(0))
        np.testing.assert_allclose(np.float64(found[path]), values, atol=atol, err_msg=path)

    loaded = recipes.load_transitions(sample.path)
    samples = [n_steps(own, t, 3, 0.9) for own in episodes for t in range(len(own["reward"]))]
    assert_has(joined(recipes.n_step_batches(loaded, 9, 3, 0.9, **IN_ORDER)), samples, 1e-5)
    plain = recipes.with_returns_to_go(jaxtraj.load(sample.path, keys="reward"))
    totals = [episode["return_to_go"][0] for episode in plain]
    np.testing.assert_allclose(totals, [own["reward"].sum() for own in sample.episodes], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("robomimic/lift_image_compressed_no_next_obs.hdf5", "done"),
        ("rlds/toy_rlds", "is_terminal"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*with no steps")
def test_transitions_keep_the_ends_and_rewards_of_recordings(recipes, recording, name, flag):
    path = recording(f"recorded/{name}")
    # An episode of a single row has no transition.
    stored = jaxtraj.load(path, keys=["reward", flag], where=lambda meta: meta["length"] > 1)
    found = recipes.load_transitions(path, cache="low_dim").select(["reward", "terminated"])
    totals = [(episode["reward"].sum(), episode["terminated"].sum()) for episode in found]
    assert totals == [(episode["reward"].sum(), episode[flag].sum()) for episode in stored]
    assert np.min(np.sum(totals, axis=0)) > 0


def n_steps(episode, t, n, gamma):
    total, weight = 0.0, 1.0
    for step in range(t, min(t + n, len(episode["reward"]))):
        total += weight * episode["reward"][step]
        weight *= 0 if episode["terminated"][step] else gamma
    return {"return": total, "discount": weight}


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
            stop = min(t + n, length)
            states = {
                "obs/state": tree["obs"]["state"][t],
                "next_obs/state": tree["obs"]["state"][stop],
            }
            samples.append(states | n_steps(tree, t, n, gamma))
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


@pytest.mark.parametrize("pad_start", [False, True])
@pytest.mark.parametrize("pad_end", [False, True])
def test_robomimics_sequences_and_statistics(recipes, pad_start, pad_end, tmp_path):
    path, frames, length = write_sample("robomimic.hdf5", tmp_path).path, 2, 3
    names = {"action": "actions", "reward": "rewards", "done": "dones"}
    names |= {key: key for key in ("obs/object", "next_obs/object")}
    with h5py.File(path) as file:
        demos = [file["data"][name] for name in sorted(file["data"], key=lambda n: int(n[5:]))]
        demos = [{ours: demo[theirs][()] for ours, theirs in names.items()} for demo in demos]
    seen, expected = np.concatenate([demo["obs/object"] for demo in demos]), []
    for demo in demos:
        for key in ("obs/object", "next_obs/object"):
            demo[key] = (demo[key] - seen.mean(0)) / (seen.std(0) + 0.001)
        before, after = (frames - 1) * pad_start, (length - 1) * pad_end
        padded = {key: repeat_ends(x, before, after) for key, x in demo.items()}
        padded["mask/obs"] = np.pad(np.ones(len(demo["action"])), (before, after))
        for start in range(len(padded["action"]) - (size := frames - 1 + length) + 1):
            window = {key: x[start : start + size] for key, x in padded.items()}
            expected.append(window | {"goal_obs/object": demo["next_obs/object"][-1]})
    episodes = jaxtraj.load(path, keys=[*names, "goal_obs/object"])
    source = recipes.sequence_dataset(episodes, frames, length, pad_start, pad_end)
    found = recipes.robomimic_normalizer(episodes)(source.take(range(len(source))))
    assert_has(flat(found), expected, atol=1e-6)


def test_the_lerobot_table_of_the_migration_page(tmp_path):
    sample = write_sample("lerobot_dataset", tmp_path)
    episodes = jaxtraj.load(
        sample.path, exclude="obs/images", where=lambda meta: meta["episode_index"] in {0, 5}
    )
    expected = []
    for actions in (sample.episodes[n]["action"] for n in (0, 5)):
        for t in range(len(actions)):
            is_pad = t + np.arange(16) >= len(actions)
            expected.append({"action": repeat_ends(actions, 0, 16)[t : t + 16], "is_pad": is_pad})
    source = jaxtraj.WindowSource(episodes, {"action": range(16)})
    batch = source.take(range(len(source)))
    assert_has(batch | {"is_pad": ~batch["mask"]["action"]}, expected)
