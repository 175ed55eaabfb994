"""`align` keeps the flags of the row that it drops, and an episode's only reward."""

import pickle

import h5py
import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, load

import jaxtraj

LAST, FIRST = "drop_last_action", "drop_first_action"


def recorded(seed):
    """Sparse, dense and absent rewards, and flags of several types, in and before the last row."""
    rng, trees = np.random.default_rng(seed), []
    for length in rng.integers(2, 7, 24).tolist():
        last = np.arange(length) == length - 1
        rewards = (last * 2.5, rng.random(length), last * 0.0, rng.random(length) < 0.4)
        trees.append(
            {
                "obs": rng.random((length, 2)),
                "action": rng.random((length, 2)),
                "reward": rewards[rng.integers(4)].astype(np.float32),
                "done": (last * rng.integers(2)).astype(np.int64),
                "truncated": rng.random((length, 2)) < 0.3,
                "success": rng.random(length) < 0.3,
                "is_first": np.arange(length) == 0,
                "discount": 1.0 - last,
                "not_done": 1.0 - last * (length % 2),
                "other": last,
            }
        )
    return trees


def naive(tree, align):
    kept = slice(-1) if align == LAST else slice(1, None)
    steps = {key: values[kept].copy() for key, values in tree.items()} | {"obs": tree["obs"][:-1]}
    if align == FIRST:
        steps["is_first"][0] = True
        return steps
    for key in ("done", "truncated", "success"):
        steps[key][-1] |= tree[key][-1]
    steps["not_done"][-1] *= tree["not_done"][-1]
    if not steps["reward"].any():
        steps["reward"][-1] = tree["reward"][-1]
    return steps


def assert_aligned(episodes, trees, align):
    for episode, tree in zip(episodes, trees, strict=True):
        assert_same(episode, naive(tree, align))
    changed = (
        {"reward", "done", "not_done", "truncated", "success"} if align == LAST else {"is_first"}
    )
    assert {entry["key"] for entry in episodes.info["corrections"]} == changed


def robomimic(path, trees):
    names = {"action": "actions", "reward": "rewards", "done": "dones"}
    with h5py.File(path, "w") as file:
        for number, tree in enumerate(trees):
            for key, values in tree.items():
                file.create_dataset(
                    f"data/demo_{number}/{names.get(key, key)}", data=values, compression="gzip"
                )
    return path


@pytest.mark.parametrize("align", [LAST, FIRST])
@pytest.mark.parametrize("seed", range(3))
def test_from_steps(seed, align):
    trees = recorded(seed)
    steps = {key: np.concatenate([tree[key] for tree in trees]) for key in trees[0]}
    before = {key: values.copy() for key, values in steps.items()}
    episodes = jaxtraj.from_steps(steps, [len(tree["obs"]) for tree in trees], align=align)
    assert_aligned(episodes, trees, align)
    assert_same(steps, before)


@pytest.mark.slow
@pytest.mark.parametrize("align", [LAST, FIRST])
def test_every_way_of_loading(tmp_path, align):
    trees = recorded(0)
    jaxtraj.from_episodes(trees).save(tmp_path / "saved")
    index = {"index": tmp_path / "index"}
    ways = [*({"cache": cache} for cache in CACHE_MODES), {"stream": True}]
    ways += [index, index, index | {"max_memory": 0}]
    for path in (robomimic(tmp_path / "a.hdf5", trees), tmp_path / "saved"):
        (tmp_path / "index").unlink(missing_ok=True)
        for way in ways:
            episodes = load(path, align=align, **way)
            assert_aligned(episodes, trees, align)
            assert_aligned(pickle.loads(pickle.dumps(episodes[3:])), trees[3:], align)


def test_a_batch_of_joined_streams_has_the_moved_values(tmp_path):
    trees = recorded(1)
    path = robomimic(tmp_path / "a.hdf5", trees)
    joined = jaxtraj.concat([load(path, align=LAST, cache=cache) for cache in ("none", "all")])
    expected = np.concatenate([naive(tree, LAST)["reward"] for tree in trees] * 2)
    order = np.random.default_rng(0).permutation(len(expected))
    np.testing.assert_array_equal(jaxtraj.StepSource(joined).take(order)["reward"], expected[order])


def test_a_renamed_reward_is_still_one(tmp_path):
    trees = recorded(2)
    renames = {"score": "reward", "reward": "other"}
    episodes = load(robomimic(tmp_path / "a.hdf5", trees), align=LAST, rename=renames)
    for episode, tree in zip(episodes, trees):
        np.testing.assert_array_equal(episode["score"], naive(tree, LAST)["reward"])
        assert episode["reward"][-1]


def test_what_loses_nothing_is_no_correction():
    steps = {"action": np.ones(4), "reward": [0, 0, 0, np.nan], "done": [0, 0, 1, 1]}
    episodes = jaxtraj.from_steps(steps, [4], align=LAST)
    assert episodes[0]["reward"].tolist() == [0, 0, 0]
    assert "corrections" not in episodes.info


def test_a_saved_mixture_keeps_zeros_where_a_part_has_no_reward(tmp_path):
    trees = recorded(0)[:8]
    parts = {"a": jaxtraj.from_episodes(trees)}
    parts["b"] = parts["a"].select(["obs", "action"])
    jaxtraj.concat(parts, pad=True).save(tmp_path / "saved")
    episodes = load(tmp_path / "saved", align=LAST)
    for number, tree in enumerate(trees):
        np.testing.assert_array_equal(episodes[number]["reward"], naive(tree, LAST)["reward"])
        assert not episodes[number + 8]["reward"].any()


@pytest.mark.parametrize("cache", ["all", "none"])
def test_a_damaged_reward_is_skipped(tmp_path, cache):
    path = robomimic(tmp_path / "a.hdf5", recorded(0))
    with h5py.File(path) as file:
        chunk = file["data/demo_1/rewards"].id.get_chunk_info(0)
    with path.open("r+b") as stream:
        stream.seek(chunk.byte_offset)
        stream.write(bytes(chunk.size))
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert len(load(path, align=LAST, cache=cache, on_error="skip")) == 23
