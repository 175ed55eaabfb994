"""`check` and `flatten` on a padded mixture give what they give on each robot alone."""

import jax
import numpy as np
import pytest

import jaxtraj


def robot(seed, action, state, camera=False, terminal=True):
    rng = np.random.default_rng(seed)
    trees = []
    for length in rng.integers(40, 50, 6) * seed**2:
        rows = length + terminal
        obs = {"state": (seed * rng.normal(size=(rows, state)).cumsum(0)).astype(np.float32)}
        if camera:
            obs["rgb"] = rng.integers(0, 255, (rows, 8, 8, 3), np.uint8)
        trees.append({"obs": obs, "action": rng.normal(size=(length, action)).astype(np.float32)})
    return trees


def joined(trees, **options):
    parts = {name: jaxtraj.from_episodes(own) for name, own in trees.items()}
    return parts, jaxtraj.concat(parts, **options)


def test_sound_robots_give_no_finding():
    trees = {"a": robot(1, 3, 5, camera=True), "b": robot(2, 7, 2, terminal=False)}
    parts, mixed = joined(trees, pad={"action": 32})
    assert jaxtraj.check(mixed) == []
    assert jaxtraj.check(mixed.select(["obs", "action"])[::-1]) == []
    assert jaxtraj.check(jaxtraj.concat(list(parts.values()), pad=True)) == []


def test_each_robots_faults_are_found():
    a, b = robot(1, 3, 5, camera=True), robot(2, 7, 2, terminal=False)
    for tree in b:
        tree["obs"]["state"][:, 1] = 4
    a[0]["obs"]["state"][:-1, 1:4] = a[0]["action"]
    a[1]["obs"]["rgb"][:] = 0
    a[2]["obs"]["state"][-1, 0] = np.nan
    a[3]["obs"]["state"][:2] += 500
    parts, mixed = joined({"a": a, "b": b}, pad={"action": 32})
    expected = [
        (f.kind, f.episode, f.path, ("" if f.episode else f"In {name!r}: ") + f.message)
        for name, part in parts.items()
        for f in jaxtraj.check(part)
    ]
    kinds = {"constant_dimension", "leaked_label", "blank_camera", "non_finite", "bleed"}
    assert {kind for kind, *_ in expected} == kinds
    found = jaxtraj.check(mixed[np.arange(12).reshape(2, 6).T.ravel()])
    assert sorted((f.kind, f.episode, f.path, f.message) for f in found) == sorted(expected)


def test_a_duplicate_in_another_part_is_found():
    a = robot(1, 3, 5)
    _, mixed = joined({"a": a[:4], "wide": robot(1, 4, 6), "again": a[3:]}, pad=True)
    assert [found.kind for found in jaxtraj.check(mixed)] == ["duplicate"]


@pytest.mark.parametrize("offsets", [{"action": range(4)}, {"obs": range(5)}, {"*": range(5)}])
@pytest.mark.parametrize("indices", [3, [0, 1, 2, -2, -1], [[0, -1], [1, -2]]])
def test_flatten_gives_present_in_the_shape_of_the_values(offsets, indices):
    trees = {"a": robot(1, 3, 5), "b": robot(2, 7, 2)}
    for tree in trees["b"]:
        rows = len(tree["obs"]["state"])
        tree["obs"] |= {"pose": np.ones((rows, 2, 2)), "height": np.ones(rows)}
    source = jaxtraj.WindowSource(joined(trees, pad=True)[1], offsets)
    batch = source.take(np.array(indices) % len(source))
    values = jaxtraj.flatten(batch, "obs")
    assert values.shape == (*np.shape(indices), *[5] * ("action" not in offsets), 10)
    for function in (jaxtraj.flatten, jax.jit(jaxtraj.flatten, static_argnums=1)):
        np.testing.assert_array_equal(function(batch, "present/obs"), values != 0)
    if "*" in offsets:
        both = jaxtraj.flatten(batch, ["action", "obs"])
        np.testing.assert_array_equal(jaxtraj.flatten(batch, "*"), both, strict=True)


def test_flatten_knows_that_a_goal_has_no_time_axis():
    episodes = jaxtraj.from_episodes(robot(1, 3, 5))
    goals = {"goal": jaxtraj.Future("obs")}
    batch = jaxtraj.WindowSource(episodes, {"*": range(5)}, goals=goals).take([0, 1])
    np.testing.assert_array_equal(
        jaxtraj.flatten(batch, "goal"), batch["goal"]["state"], strict=True
    )
    assert jaxtraj.flatten(jaxtraj.StepSource(episodes, goals=goals)[0], "*").shape == (13,)


def test_flatten_takes_a_datasets_own_keys_of_those_names():
    tree = {"x": np.ones((4, 2)), "present": {"cup": np.ones(4, bool)}, "dataset_id": np.ones(4)}
    assert jaxtraj.flatten(tree, "*").shape == (4, 4)
