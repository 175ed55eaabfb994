import errno
import json
import os
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same, flat, random_trees
from samples import write_sample

import jaxtraj
from jaxtraj import Normalizer, Stats

MODES = ("standard", "minmax", "quantile")
VERSION_1 = """\
{
  "format": "jaxtraj.Normalizer",
  "version": 1,
  "clip": true,
  "leaves": {
    "action": {
      "mode": "quantile",
      "skip": [1],
      "count": 2,
      "mean": [50.0, 3.0],
      "std": [50.0, 0.0],
      "min": [0.0, 3.0],
      "max": [100.0, 3.0],
      "q01": [1.0, 3.0],
      "q99": [99.0, 3.0]
    },
    "obs/height": {
      "mode": "standard",
      "skip": [],
      "count": 2,
      "mean": 4.0,
      "std": 2.0,
      "min": 2.0,
      "max": 6.0,
      "q01": 2.04,
      "q99": 5.96
    }
  }
}
"""


@pytest.fixture(scope="module")
def episodes():
    return jaxtraj.from_episodes(random_trees(np.random.default_rng(0), [90, 1, 130, 44]))


def by_formula(values, data, mode):
    data = data.astype(np.float64)
    if mode == "standard":
        return (values - data.mean(0)) / data.std(0)
    low, high = np.quantile(data, [0, 1] if mode == "minmax" else [0.01, 0.99], axis=0)
    return 2 * (values - low) / (high - low) - 1


def both_ways(function, tree):
    return function(tree), jax.device_get(jax.jit(function)(tree))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("indices", [7, [3, 100], [[1, 2, 3], [200, 5, 6]]])
def test_each_mode_follows_its_formula_and_inverts(episodes, mode, indices):
    norm = Normalizer.fit(episodes, {"*": mode})
    batch = jaxtraj.WindowSource(episodes, {"action": range(4)}).take(indices)
    steps, before = flat(episodes.steps()), jax.tree.map(np.copy, batch)
    for result in both_ways(norm, batch):
        for path, found in flat(result).items():
            given = flat(batch)[path]
            if given.dtype == bool:
                np.testing.assert_array_equal(found, given, strict=True)
            else:
                assert (found.shape, found.dtype) == (given.shape, np.float32)
                np.testing.assert_allclose(found, by_formula(given, steps[path], mode), atol=1e-6)
        for restored in both_ways(norm.invert, result):
            jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), restored, batch)
    assert_same(batch, before)


@pytest.mark.parametrize("mode", MODES)
def test_near_constant_dimensions_are_only_shifted(mode):
    wobble = np.resize([-1e-7, 1e-7], 200)
    values = np.stack([np.full(200, 5.0), 5 + wobble, 5 + 100 * wobble], axis=1)
    norm = Normalizer.fit(jaxtraj.from_steps({"x": values}, [200]), {"x": mode})
    for result in both_ways(norm, {"x": np.float32([7, 7, 5])}):
        np.testing.assert_allclose(result["x"], [2, 2, 0], atol=1e-6)


def test_a_tiny_spread_beside_the_mean_is_kept_in_float32():
    values = np.random.default_rng(0).normal(1000, 3e-4, (500, 4)).astype(np.float32)
    norm = Normalizer.fit(jaxtraj.from_steps({"x": values}, [500]), {"x": "standard"})
    for result in both_ways(norm, {"x": values}):
        np.testing.assert_allclose(result["x"], by_formula(values, values, "standard"), atol=1e-5)


def test_clip_binds_ranges_but_not_skipped_dimensions_or_standard(episodes):
    modes = {"obs": "standard", "obs/state": "minmax", "action": "quantile"}
    norm = Normalizer.fit(episodes, modes, skip={"action": [-1]}, clip=True)
    far = jax.tree.map(lambda x: np.full(x.shape, -9.1, np.float32), episodes.spec)
    for result in both_ways(norm, far):
        np.testing.assert_array_equal(result["action"], np.float32([-1, -9.1]))
        np.testing.assert_array_equal(result["obs"]["state"], [-1, -1, -1])
        assert result["obs"]["arm"]["joints"].max() < -9.1
    assert norm.invert(far)["action"][1] == np.float32(-9.1)
    assert Normalizer(norm.stats, norm.modes, skip=norm.skip, clip=norm.clip) == norm


@pytest.mark.parametrize("modes", [{}, {"*": "minmax"}, {"next_obs": "standard"}])
def test_next_and_goal_observations_use_the_statistics_of_obs(episodes, modes):
    episodes = episodes.select(["*", "next_obs", "goal_obs"])
    norm = Normalizer.fit(episodes, modes | {"obs": "standard"}, skip={"obs/state": 0})
    steps = episodes.steps()
    for view in ("next_obs", "goal_obs"):
        assert_same(norm({view: steps[view]})[view], norm({"obs": steps[view]})["obs"])
    with pytest.raises(ValueError, match="always normalised as 'obs'"):
        Normalizer.fit(episodes, {"obs": "standard", "next_obs": "minmax"})


def test_images_and_flags_stay_as_they_are_unless_an_image_is_named(tmp_path):
    episodes = jaxtraj.load(write_sample("maniskill.h5", tmp_path).path)
    steps = episodes.steps()
    norm = Normalizer.fit(episodes, {"obs": "standard"})
    assert norm(steps)["obs"]["camera"]["rgb"] is steps["obs"]["camera"]["rgb"]
    assert norm({"obs": {"extra": {"is_grasped": 1.0}}})["obs"]["extra"]["is_grasped"] == 1

    rgb = steps["obs"]["camera"]["rgb"]
    norm = Normalizer.fit(episodes, {"obs/camera/rgb": "standard"})
    for result in both_ways(norm, steps):
        expected = by_formula(rgb, rgb.reshape(-1, 3), "standard")
        np.testing.assert_allclose(result["obs"]["camera"]["rgb"], expected, atol=1e-6)


def test_as_a_transform_a_jit_argument_and_a_pickle(episodes):
    norm = Normalizer.fit(episodes, {"action": "minmax"})
    source = jaxtraj.StepSource(episodes)
    expected = norm(source.take(range(16)))
    copied = pickle.loads(pickle.dumps(norm))
    assert_same(next(iter(jaxtraj.batches(source, 16, shuffle=False, transform=copied))), expected)

    batch = jaxtraj.device_put(source.take(range(16)))
    apply = jax.jit(lambda norm, batch: norm(batch)["action"])
    with jax.transfer_guard("disallow"), jax.numpy_rank_promotion("raise"):
        found = apply(norm, batch)
    assert found.sharding.is_equivalent_to(batch["action"].sharding, 2)
    np.testing.assert_allclose(found, expected["action"], atol=1e-6)
    assert not np.allclose(apply(Normalizer.fit(episodes, {"action": "standard"}), batch), found)


def test_a_pretrained_models_statistics(tmp_path):
    stats = {
        "obs/state": {"mean": [1, 2], "std": [2, 4], "q50": [0, 0], "count": [12]},
        "action": Stats(q01=np.float32([0]), q99=[4], mean=[np.nan]),
    }
    norm = Normalizer(stats, {"obs": "standard", "action": "quantile"})
    norm.save(tmp_path / "norm.json")
    result = Normalizer.load(tmp_path / "norm.json")({"obs": {"state": [3, 0]}, "action": [3]})
    assert_same(result, {"obs/state": np.float32([1, -0.5]), "action": np.float32([0.5])})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"modes": {"x": "zscore"}}, "must be one of"),
        ({"modes": {"y": "standard"}}, "matches no key"),
        ({"modes": {}}, "empty"),
        ({"modes": "standard"}, "maps paths to modes"),
        ({"modes": {"x": "minmax"}}, "needs a finite min and max"),
        ({"skip": {"x": [2]}}, "last axis has 2 dimensions"),
        ({"skip": {"x": [True, False]}}, "must be an integer"),
        ({"skip": {"y": [0]}}, "matches no key"),
        ({"clip": 5}, "True or False"),
        ({"stats": {"x": Stats(mean=[0, 0], std=[1, np.nan])}}, "needs a finite mean and std"),
        ({"stats": {"x": Stats(mean=[0, 0], std=[1, -1])}}, "std is negative"),
        ({"stats": {"x": Stats(mean=[0, 0], std=[1])}}, "has shape"),
        ({"stats": {"x": np.zeros(2)}}, "tree of `Stats`"),
    ],
)
def test_bad_arguments(arguments, message):
    good = {"stats": {"x": Stats(mean=[0, 0], std=[1, 1])}, "modes": {"x": "standard"}}
    with pytest.raises((TypeError, ValueError), match=message):
        Normalizer(**good | arguments)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"state": np.zeros(3)}, "none of the leaves"),
        ({"action": np.zeros((5, 1))}, r"statistics have shape \(2,\)"),
        ({"action": np.zeros(2), "obs": np.zeros(7)}, "'obs' is one array here"),
        ({"action": {"arm": np.zeros(2)}}, "'action' is a dict here"),
        ({"action": ["a", "b"]}, "not numbers"),
        (np.zeros(2), "takes a dict"),
    ],
)
def test_a_tree_that_does_not_fit(episodes, tree, message):
    norm = Normalizer.fit(episodes, {"obs": "standard", "action": "minmax"})
    with pytest.raises((TypeError, ValueError), match=message):
        norm(tree)


def test_a_saved_normaliser_gives_the_same_bits(episodes, tmp_path):
    norm = Normalizer.fit(episodes, {"*": "quantile", "obs": "standard"}, skip={"action": [0]})
    norm.save(tmp_path / "run" / "norm.json")
    loaded = Normalizer.load(str(tmp_path / "run" / "norm.json"))
    assert loaded == norm and hash(loaded) == hash(norm)
    assert_same(loaded(episodes.steps()), norm(episodes.steps()))


def test_version_1_of_the_file(tmp_path):
    steps = {"obs": {"height": np.float32([2, 6])}, "action": np.float32([[0, 3], [100, 3]])}
    modes = {"obs": "standard", "action": "quantile"}
    norm = Normalizer.fit(jaxtraj.from_steps(steps, [2]), modes, skip={"action": [-1]}, clip=True)
    norm.save(tmp_path / "new.json")
    assert (tmp_path / "new.json").read_text() == VERSION_1

    (tmp_path / "old.json").write_text(VERSION_1)
    batch = {"obs": {"height": 5}, "action": [[74.5, 7], [500, -2]]}
    expected = {"obs/height": np.float32(0.5), "action": np.float32([[0.5, 7], [1, -2]])}
    assert_same(Normalizer.load(tmp_path / "old.json")(batch), expected)


def test_save_replaces_only_a_normaliser_or_an_empty_file(episodes, tmp_path):
    norm, file = Normalizer.fit(episodes, {"obs": "standard"}), tmp_path / "norm.json"
    for ours in ("", VERSION_1, VERSION_1[:200], json.dumps(json.loads(VERSION_1), sort_keys=True)):
        file.write_text(ours)
        norm.save(file)
        assert Normalizer.load(file) == norm
    (link := tmp_path / "link.json").symlink_to(file)
    for other in (b'{"episodes": []}', b"\x89HDF\r\n", b"{", b"[]", b'{"a": "jaxtraj.Normalizer"}'):
        file.write_bytes(other)
        for path in (file, link, tmp_path):
            with pytest.raises(FileExistsError, match="left as it is"):
                norm.save(path)
        assert file.read_bytes() == other


def test_a_url_is_not_taken_for_a_local_path(episodes, tmp_path, monkeypatch):
    url = Path("memory://run/norm.json")
    monkeypatch.chdir(tmp_path)
    for call in (Normalizer.fit(episodes, {"obs": "standard"}).save, Normalizer.load):
        with pytest.raises(ValueError, match="must be a local path"):
            call(url)
    assert not os.listdir()


def test_a_failed_save_keeps_the_old_file(episodes, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left")

    (tmp_path / "norm.json").write_text(VERSION_1)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        Normalizer.fit(episodes, {"obs": "standard"}).save(tmp_path / "norm.json")
    assert [file.read_text() for file in tmp_path.iterdir()] == [VERSION_1]


def test_files_that_are_no_normaliser(tmp_path):
    file = tmp_path / "norm.json"
    with pytest.raises(FileNotFoundError):
        Normalizer.load(file)
    for text, message in [
        (VERSION_1.replace('"version": 1', '"version": 2'), "Upgrade jaxtraj"),
        (json.dumps({"norm_stats": {}}), r"Normalizer\(stats, modes\)"),
        (VERSION_1.replace('"std": 2.0', '"std": NaN'), "finite mean and std for 'obs/height'"),
        (VERSION_1[:200], "not valid JSON"),
    ]:
        file.write_text(text)
        with pytest.raises(jaxtraj.FormatError, match=f"norm.json: .*{message}"):
            Normalizer.load(file)


def test_any_value_in_the_file_gives_a_normaliser_or_a_format_error(tmp_path):
    file, outcomes = tmp_path / "norm.json", set()
    content = json.loads(VERSION_1)
    for owner in (content, content["leaves"], content["leaves"]["action"]):
        for key, good in list(owner.items()):
            for owner[key] in (None, "x", -1, 10**400, 0.5, [], [[1], 2], {"a": 1}, True):
                file.write_text(json.dumps(content))
                try:
                    outcomes.add(type(Normalizer.load(file)))
                except jaxtraj.FormatError as error:
                    outcomes.add(type(error))
            owner[key] = good
    assert outcomes == {Normalizer, jaxtraj.FormatError}


@pytest.fixture
def mostly_still():
    """Ordinary, noise with outliers, less noise, a rare command, and a constant."""
    action = np.random.default_rng(0).normal(size=(1000, 5)) * [1, 1e-5, 1e-9, 0, 0]
    action[:5, 1:4] = -0.08, -0.08, 1000
    return action


@pytest.mark.parametrize("by", [None, "dataset"])
def test_quantiles_that_miss_all_that_a_dimension_does_give_way(mostly_still, by, tmp_path):
    parts = {"wide": mostly_still, "narrow": mostly_still[::-1, :2]}
    parts = {name: jaxtraj.from_steps({"action": x}, [400, 600]) for name, x in parts.items()}
    mixed = jaxtraj.concat(parts, pad=True)
    source = jaxtraj.WindowSource(mixed, {"action": range(3)}, pad="zero")
    norm = Normalizer.fit(source, {"action": "quantile"}, by=by)
    norm.save(tmp_path / "norm.json")
    steps = mixed.filter(dataset="wide").steps()
    for scaled in both_ways(Normalizer.load(tmp_path / "norm.json"), steps):
        expected = by_formula(mostly_still[:, 1:4], mostly_still[:, 1:4], "minmax")
        np.testing.assert_allclose(scaled["action"][:, 1:4], expected, atol=1e-5)
        assert 1.1 < scaled["action"][:, 0].max() < 2 and not scaled["action"][:, 4].any()
        np.testing.assert_allclose(norm.invert(scaled)["action"], mostly_still, atol=1e-4)
    assert np.abs(norm(mixed.steps())["action"]).max() < 2


def test_a_scalar_and_a_matrix_that_are_mostly_still(mostly_still):
    steps = {"scalar": mostly_still[:, 3], "matrix": mostly_still[:, :4].reshape(-1, 2, 2)}
    norm = Normalizer.fit(jaxtraj.from_steps(steps, [1000]), {"*": "quantile"})
    assert all(np.abs(values).max() < 2 for values in norm(steps).values())
    assert Normalizer(norm.stats, norm.modes) == norm


def test_clip_skip_and_given_statistics_keep_the_true_quantiles(mostly_still):
    episodes, modes = jaxtraj.from_steps({"action": mostly_still}, [1000]), {"action": "quantile"}
    for norm in (
        Normalizer.fit(episodes, modes, clip=True),
        Normalizer.fit(episodes, modes, skip={"action": [1, 2, -2]}),
        Normalizer(jaxtraj.stats(episodes), modes),
    ):
        found = norm.stats["action"]
        np.testing.assert_allclose(
            [found.q01, found.q99], np.quantile(mostly_still, [0.01, 0.99], 0)
        )


@pytest.mark.parametrize("leaf", ["obs", "obs/state"])
@pytest.mark.parametrize("offsets", [{"action": range(4)}, {"obs": range(-1, 1)}])
def test_a_goal_is_never_left_in_the_datas_own_units(episodes, leaf, offsets):
    source = jaxtraj.WindowSource(episodes, offsets, goals={"goal": jaxtraj.Future(leaf)})
    norm, batch = Normalizer.fit(episodes, {"obs": "standard"}), source.take(range(9))
    for call in (
        lambda: jaxtraj.batches(source, 4, transform=norm),
        lambda: next(iter(jaxtraj.batches(source, 4, transform=lambda batch, rng: norm(batch)))),
        lambda: norm(source[0]),
        lambda: jax.jit(norm)(batch),
    ):
        with pytest.raises(ValueError, match=r"goal 'goal.*Normalizer.fit\(source, modes\)"):
            call()

    stats = jaxtraj.stats(source, "obs")
    stats["goal"] = stats["obs"] if leaf == "obs" else stats["obs"]["state"]
    given = Normalizer(stats, {"obs": "standard", "goal": "standard"})
    assert_same(given(batch), Normalizer.fit(source, {"obs": "standard"})(batch))
    # A goal whose leaf has no mode either is as it should be, also beside one of its shape.
    source = jaxtraj.StepSource(
        episodes.select({"a": "action", "b": "action"}), goals={"goal": jaxtraj.Future("a")}
    )
    batch = source.take(range(9))
    assert Normalizer.fit(source.episodes, {"b": "minmax"})(batch)["goal"] is batch["goal"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float64", "int64", "int32"])
def test_unix_times_come_back_from_invert(mode, dtype):
    times = (1_700_000_003 + np.arange(64)).astype(dtype)
    steps = {"time": times, "force": np.linspace(0, 1e9, 64)}
    norm = Normalizer.fit(jaxtraj.from_steps(steps, [64]), {"*": mode})
    scaled = norm(steps)
    back = norm.invert(scaled)
    assert (back["time"].dtype, back["force"].dtype) == (np.float64, np.float32)
    np.testing.assert_allclose(back["time"], times, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match=r"'time' on a device.*device_get"):
        jax.jit(norm.invert)(scaled)
    assert jax.jit(norm.invert)({"force": scaled["force"]})["force"].dtype == np.float32
    if dtype != "float64":
        on_device = jax.jit(norm)(jaxtraj.device_put({"time": times}))
        np.testing.assert_allclose(on_device["time"], scaled["time"], atol=1e-5)


@pytest.mark.parametrize("by", [None, "dataset"])
def test_a_skipped_dimension_is_never_rounded(by):
    state = np.stack([1.7e9 + np.arange(64) / 10, np.arange(64) / 10], axis=1)
    episodes = jaxtraj.concat({"lab": jaxtraj.from_steps({"obs": state}, [64])}, pad=True)

    def first_batch(skip):
        norm = Normalizer.fit(episodes, {"obs": "minmax"}, skip={"obs": skip}, by=by)
        source = jaxtraj.StepSource(episodes)
        return next(iter(jaxtraj.batches(source, 64, shuffle=False, transform=norm)))["obs"]

    with pytest.raises(ValueError, match=r"`skip` leaves the value 1700000000\.1 of 'obs'"):
        first_batch(0)
    np.testing.assert_allclose(first_batch(1)[:, 0], np.linspace(-1, 1, 64), atol=1e-5)
