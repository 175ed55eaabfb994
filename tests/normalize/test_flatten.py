import jax
import numpy as np
import pytest
from helpers import random_trees

import jaxtraj


def make(leading):
    rng = np.random.default_rng(0)
    return {
        "obs": {
            "qvel": rng.normal(size=(*leading, 9)),
            "qpos": rng.normal(size=(*leading, 9)).astype(np.float32),
            "grasped": np.asarray(rng.random(leading) < 0.5),
            "pose": rng.integers(0, 9, (*leading, 4, 4)),
        },
        "reward": np.asarray(rng.random(leading)),
    }


def by_hand(tree, names, leading):
    columns = [tree["obs"].get(name, tree["reward"]).reshape(*leading, -1) for name in names]
    return np.concatenate(columns, axis=-1).astype(np.float32)


@pytest.mark.parametrize("leading", [(), (1,), (9,), (5, 2), (4, 4)])
@pytest.mark.parametrize(
    "names", ["qvel qpos", "qpos", "qpos grasped pose", "pose qvel", "grasped reward", "reward"]
)
def test_leaves_come_in_the_order_given_on_numpy_and_under_jit(leading, names):
    tree, names = make(leading), names.split()
    paths = [name if name == "reward" else f"obs/{name}" for name in names]
    on_host = jaxtraj.flatten(tree, paths)
    assert isinstance(on_host, np.ndarray)
    for found in (on_host, jax.jit(lambda tree: jaxtraj.flatten(tree, paths))(tree)):
        np.testing.assert_array_equal(np.asarray(found), by_hand(tree, names, leading), strict=True)


def test_a_prefix_has_one_order_inside_and_outside_jit():
    tree = make((5,))
    expected = by_hand(tree, ["grasped", "pose", "qpos", "qvel"], (5,))
    np.testing.assert_array_equal(jaxtraj.flatten(tree, "obs"), expected)
    np.testing.assert_array_equal(jax.jit(lambda x: jaxtraj.flatten(x, "obs"))(tree), expected)


@pytest.mark.parametrize("leading", [(), (4,), (3, 4)])
def test_a_spec_settles_what_shapes_cannot(leading):
    episodes = jaxtraj.from_steps(make((6,)), [6])
    tree = make(leading)
    for keys, names in (("obs/pose", ["pose"]), ("obs", ["qvel", "qpos", "grasped", "pose"])):
        found = jaxtraj.flatten(tree, episodes.select(keys).spec)
        np.testing.assert_array_equal(found, by_hand(tree, names, leading), strict=True)


def test_masks_tell_the_leading_axes():
    episodes = jaxtraj.from_episodes(random_trees(np.random.default_rng(0), [9, 4]))
    offsets = {"obs": range(-1, 1), "reward": range(3), "flag": range(3)}
    batch = jaxtraj.WindowSource(episodes, offsets).take(range(5))
    joints = batch["obs"]["arm"]["joints"].reshape(5, 2, 4)
    np.testing.assert_array_equal(jaxtraj.flatten(batch, "obs/arm"), joints)
    pairs = np.stack([batch["reward"], batch["flag"]], axis=-1)
    np.testing.assert_array_equal(jaxtraj.flatten(batch, ["reward", "flag"]), pairs)


def of_shapes(leading, **steps):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=(*leading, *step)).astype("f4") for name, step in steps.items()}


@pytest.mark.parametrize("leading", [(), (1,), (3,), (8,), (8, 2)])
@pytest.mark.parametrize(
    "steps",
    [[(3,), (3, 3)], [(3, 3)], [(3, 3), (3, 3)], [(3, 3), (3, 4)], [(4,), (4, 4)], [(6,), (6, 6)]],
)
def test_other_leaves_tell_a_matrix_from_a_time_axis(leading, steps):
    obs = of_shapes(leading, **dict(zip("ab", steps)))
    tree = {"obs": obs} | of_shapes(leading, action=(7,))
    expected = np.concatenate([x.reshape(*leading, -1) for x in obs.values()], axis=-1)
    for found in (jaxtraj.flatten(tree, "obs"), jax.jit(lambda x: jaxtraj.flatten(x, "obs"))(tree)):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("horizon", [2, 3, 16])
@pytest.mark.parametrize("steps", [{"a": (3,), "b": (3, 3)}, {"a": (7,), "b": (7, 3)}])
def test_matrices_at_t_beside_a_window(steps, horizon):
    tree = {"obs": of_shapes((20,), **steps)} | of_shapes((20,), action=(5,))
    batch = jaxtraj.WindowSource(jaxtraj.from_steps(tree, [20]), {"action": range(horizon)})
    batch = batch.take(range(8))
    if horizon == steps["a"][0]:
        with pytest.raises(ValueError, match="Pass a spec"):
            jaxtraj.flatten(batch, "obs")
    else:
        assert jaxtraj.flatten(batch, "obs").shape == (8, 4 * steps["a"][0])


@pytest.mark.parametrize(("leading", "paths"), [((), "*"), ((8,), "*"), ((8,), "position")])
def test_a_square_matrix_that_leaves_doubt_asks_for_a_spec(leading, paths):
    steps = {"position": (3,), "rotation": (3, 3)}
    tree = of_shapes(leading, **steps)
    with pytest.raises(ValueError, match=r"episodes.select\(paths\).spec"):
        jaxtraj.flatten(tree, paths)
    spec = jaxtraj.from_steps(of_shapes((5,), **steps), [5]).select(paths).spec
    assert jaxtraj.flatten(tree, spec).shape == (*leading, 12 if paths == "*" else 3)


@pytest.mark.parametrize("history", [2, 3])
def test_windows_without_their_masks_keep_their_time_axis(history):
    tree = {"obs": of_shapes((8, history), a=(2,), b=(5,))} | of_shapes((8, 16), action=(7,))
    assert jaxtraj.flatten(tree, "obs").shape == (8, history, 7)
    assert jaxtraj.flatten(tree, "obs/a").shape == (8, history, 2)


@pytest.mark.parametrize(
    "times",
    [
        1.7e9 + np.arange(6) / 30,
        10**18 + np.arange(6),
        np.int32(2**24) + np.arange(6, dtype="i4"),
        np.full(6, 1e300),
    ],
)
def test_numbers_that_float32_would_change_are_refused(times, tmp_path):
    np.savez(tmp_path / "a.npz", obs=np.ones((6, 2)) / 3, action=np.ones((6, 1)), stamp=times)
    episodes = jaxtraj.load(tmp_path / "a.npz")
    on_device = [jax.device_put(episodes[0])] if times.dtype == np.int32 else []
    for tree in (episodes[0], jaxtraj.StepSource(episodes)[1], *on_device):
        with pytest.raises(ValueError, match=r"'stamp'.*`derive`.*dtypes=\{'stamp': 'float32'\}"):
            jaxtraj.flatten(tree, ["obs", "stamp"])
    since = episodes.derive("stamp", lambda e, meta: e["stamp"] - e["stamp"][0], keys="stamp")
    found = jaxtraj.flatten(since[0], ["obs", "stamp"])
    np.testing.assert_array_equal(found[:, 2], np.float32(times - times[0]))
    if times[0] < 1e38:
        rounded = jaxtraj.load(tmp_path / "a.npz", dtypes={"stamp": "float32"})
        assert jaxtraj.flatten(rounded[0], ["obs", "stamp"]).shape == (6, 3)


def test_python_numbers_of_a_live_observation():
    found = jaxtraj.flatten({"joints": [0.5, 1.5], "open": True}, ["open", "joints"])
    np.testing.assert_array_equal(found, np.float32([1, 0.5, 1.5]), strict=True)


def test_bad_arguments():
    tree = {"a": np.zeros((5, 2)), "b": np.zeros((6, 2)), "note": np.array(["x"] * 5)}
    with pytest.raises(ValueError, match="leading axes differ"):
        jaxtraj.flatten(tree, ["a", "b"])
    with pytest.raises(ValueError, match="leading axes differ"):
        jaxtraj.flatten(tree, {"a": np.zeros(2), "b": np.zeros(2)})
    with pytest.raises(ValueError, match=r"its steps have \(3,\)"):
        jaxtraj.flatten(tree, {"a": np.zeros(3)})
    with pytest.raises(ValueError, match="matches no key"):
        jaxtraj.flatten(tree, ["c"])
    with pytest.raises(ValueError, match="empty"):
        jaxtraj.flatten(tree, [])
    with pytest.raises(TypeError, match="'note'"):
        jaxtraj.flatten(tree, ["a", "note"])


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_window_beside_a_leaf_at_t_shares_only_the_batch_axis(steps):
    episodes = jaxtraj.from_steps({"obs": np.ones((9, 3)), "goal": np.ones((9, 2))}, [9])
    batch = jaxtraj.WindowSource(episodes, {"obs": range(steps)}).take(range(4))
    for paths in (["obs", "goal"], "*"):
        assert jaxtraj.flatten(batch, paths).shape == (4, 3 * steps + 2)
