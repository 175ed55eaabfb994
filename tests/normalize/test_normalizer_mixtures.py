"""Statistics and normalisers on a padded mixture, against each robot's own."""

import json
import pickle

import helpers
import jax
import numpy as np
import pytest
from helpers import flat

import jaxtraj
from jaxtraj import Future, Normalizer
from jaxtraj._devices.jax_versions import use_mesh

MODES = {"obs": "standard", "action": "quantile"}
OFFSETS = {"obs": range(-1, 1), "action": range(6)}
VERSION_2 = """\
{
  "format": "jaxtraj.Normalizer",
  "version": 2,
  "clip": true,
  "by": "dataset",
  "shapes": {
    "action": [3],
    "obs/height": []
  },
  "datasets": [
    {
      "name": "wide",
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
        }
      }
    },
    {
      "name": "unused",
      "leaves": null
    },
    {
      "name": 7,
      "leaves": {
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
  ]
}
"""


def robot(seed, action, **obs):
    rng = np.random.default_rng(seed)

    def values(steps, shape):
        return rng.normal(10 * seed, seed, (steps, *shape)).astype(np.float32)

    return jaxtraj.from_episodes(
        [
            {"obs": {k: values(n + 1, x) for k, x in obs.items()}, "action": values(n, (action,))}
            for n in rng.integers(8, 30, 5)
        ]
    )


@pytest.fixture(scope="module")
def parts():
    return {
        "arm": robot(1, 4, state=(5,), height=(), pose=(2, 2)),
        "aloha": robot(2, 6, state=(3,), force=(2,)),
        "blind": robot(3, 2, height=()),
    }


@pytest.fixture(scope="module")
def mixed(parts):
    # Six wide and six steps long, so that a mix-up of those axes would not raise.
    return jaxtraj.concat(parts, pad=True)[np.random.default_rng(0).permutation(15)]


@pytest.fixture(scope="module")
def norm(mixed):
    return Normalizer.fit(mixed, MODES, by="dataset", skip={"action": -1}, clip=True)


@pytest.fixture(scope="module")
def batch(mixed):
    source = jaxtraj.WindowSource(mixed, OFFSETS, pad="zero")
    return source.take(np.random.default_rng(0).permutation(len(source))[:48])


def saved_version(norm, folder):
    norm.save(folder / "saved.json")
    return json.loads((folder / "saved.json").read_text())["version"]


def both_ways(function, tree):
    with jax.numpy_rank_promotion("raise"):
        return function(tree), jax.device_get(jax.jit(function)(tree))


def assert_same(found, expected):
    helpers.assert_same({"": found}, {"": expected})


def assert_close(found, expected):
    found, expected = flat({"": found}), flat({"": expected})
    assert found.keys() == expected.keys()
    for path in found:
        np.testing.assert_allclose(found[path], expected[path], 1e-5, 1e-5, err_msg=path)


def one_by_one(batch, parts, function):
    """Each record cut to its robot's own leaves, put through `function`, and padded again."""
    data = {p: x for p, x in flat(batch).items() if p.startswith(("obs/", "action"))}
    expected = {path: np.zeros(x.shape, np.float32) for path, x in data.items()}
    for row, number in enumerate(batch["dataset_id"]):
        name = list(parts)[number]
        for path, spec in flat(parts[name].spec).items():
            own = (row, ..., *map(slice, spec.shape))
            expected[path][own] = function(name, {path: data[path][own]})[path]
    return flat(batch) | expected


def test_each_part_gets_the_statistics_that_it_has_alone(parts, norm, tmp_path):
    assert list(norm.stats) == list(parts)
    assert norm.skip == {"arm": {"action": [3]}, "aloha": {"action": [5]}, "blind": {"action": [1]}}
    for name, part in parts.items():
        alone = Normalizer.fit(part, MODES, skip={"action": -1}, clip=True)
        assert (norm[name].modes, norm[name].skip, norm[name].clip) == (
            alone.modes,
            alone.skip,
            True,
        )
        jax.tree.map(np.testing.assert_allclose, norm[name].stats, alone.stats)
        assert saved_version(norm[name], tmp_path) == 1


def test_records_are_scaled_as_their_robot_and_absent_values_are_zero(parts, norm, batch):
    expected = one_by_one(batch, parts, lambda name, tree: norm[name](tree))
    on_host, on_device = both_ways(norm, batch)
    assert_same(on_host, expected)
    assert_close(on_device, expected)

    # A policy's output has something in every dimension, and no `present`.
    output = {"action": batch["action"] + 1, "dataset_id": batch["dataset_id"]}
    real = {name: part.select("action") for name, part in parts.items()}
    expected = one_by_one(output, real, lambda name, tree: norm[name].invert(tree))
    for found in both_ways(norm.invert, output):
        assert_close(found, expected)


@pytest.mark.slow
def test_any_leading_axes(mixed, norm, batch):
    whole = norm(batch)
    assert_same(norm(jax.tree.map(lambda x: x[5], batch)), jax.tree.map(lambda x: x[5], whole))
    stacked = jax.tree.map(lambda x: x.reshape(8, 6, *x.shape[1:]), [batch, whole])
    assert_same(norm(stacked[0]), stacked[1])
    assert_close(jax.jit(jax.vmap(norm))(batch), whole)
    many = np.arange(48).repeat(100)  # Several chunks.
    repeated = jax.tree.map(lambda x: x[many], [batch, whole])
    assert_same(norm(repeated[0]), repeated[1])
    padded = norm(jaxtraj.EpisodeSource(mixed)[2])
    assert_same(padded["action"][: mixed.lengths[2]], norm(mixed[2])["action"])
    one = {"action": batch["action"][0], "dataset_id": int(batch["dataset_id"][0])}
    assert_same(norm(one)["action"], whole["action"][0])
    with pytest.raises(ValueError, match="must begin with those of 'dataset_id'"):
        norm(one | {"dataset_id": batch["dataset_id"]})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh(norm, batch, kind):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(getattr(jax.sharding.AxisType, kind),))
    placed = jaxtraj.device_put(batch, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data")))
    with use_mesh(mesh), jax.transfer_guard("disallow"):
        found = jax.jit(lambda norm, batch: norm(batch))(norm, placed)
    assert found["action"].sharding.is_equivalent_to(placed["action"].sharding, 3)
    assert_close(jax.device_get(found), norm(batch))


def test_in_batches_and_in_a_pickle(mixed, norm):
    source = jaxtraj.WindowSource(mixed, OFFSETS)
    options = {"num_epochs": 3, "balance": "dataset", "remainder": "pad"}
    copied = pickle.loads(pickle.dumps(norm))
    found = jaxtraj.batches(source, 32, transform=copied, **options)
    for one, plain in zip(found, jaxtraj.batches(source, 32, **options), strict=True):
        assert_same(one, norm(plain))
    assert copied == norm != Normalizer.fit(mixed, MODES, by="dataset")


@pytest.mark.parametrize("number", [-1, 1, 3, 2**31 - 1])
def test_an_unknown_dataset_id_is_an_error_or_nan(mixed, number):
    norm = Normalizer.fit(mixed.filter(lambda m: m["dataset"] != "aloha"), MODES, by="dataset")
    tree = {"action": np.ones((2, 6), np.float32), "dataset_id": np.int32([0, number])}
    for function in (norm, norm.invert):
        for given in (tree, jax.device_put(tree)):
            with pytest.raises(jaxtraj.JaxtrajError, match=f"'dataset_id' has {number}, but"):
                function(given)
        known, unknown = jax.jit(function)(tree)["action"]
        assert np.isfinite(known).all() and np.isnan(unknown).all()
    with pytest.raises(KeyError, match="fitted on 'arm', 'blind', not on 'aloha'"):
        norm["aloha"]
    with pytest.raises(jaxtraj.JaxtrajError, match=r"Keep that leaf.*norm\['arm'\]"):
        norm({"action": tree["action"]})


def test_parts_in_another_order(parts, norm):
    turned = jaxtraj.concat(dict(reversed(parts.items())), pad=True)
    with pytest.raises(jaxtraj.JaxtrajError, match="would pick the wrong statistics"):
        jaxtraj.batches(jaxtraj.StepSource(turned), 8, transform=norm)
    with pytest.raises(jaxtraj.JaxtrajError, match="in the same order"):
        norm(turned.steps())
    assert np.isnan(jax.jit(norm)(turned.steps())["action"]).any()

    found = norm[list(turned.info["datasets"])](turned.filter(dataset="arm").steps())
    assert_same(found["action"][:, :4], norm["arm"](parts["arm"].steps())["action"])


def test_what_a_transform_drops_at_random_stays_zero(norm, batch):
    dropped = jax.tree.map(np.copy, batch)
    dropped["obs"]["state"][::2], dropped["present"]["obs"]["state"][::2] = 0, False
    for found in both_ways(norm, dropped):
        assert not found["obs"]["state"][::2].any()
        assert_close(found["obs"]["state"][1::2], norm(batch)["obs"]["state"][1::2])


def relative(batch, rng):
    """It also writes into what is absent, as the state may be wider than the action."""
    action = batch["action"].copy()
    width = min(action.shape[-1], batch["obs"]["state"].shape[-1])
    action[..., :width] -= batch["obs"]["state"][:, None, :width]
    return batch | {"action": action}


def test_after_a_transform(parts):
    parts = {name: parts[name] for name in ("arm", "aloha")}

    def windows(episodes):
        return jaxtraj.WindowSource(episodes, {"action": range(6)})

    source = windows(jaxtraj.concat(parts, pad={"action": 8}))
    norm = Normalizer.fit(source, MODES, transform=relative, by="dataset")
    for name, part in parts.items():
        alone = Normalizer.fit(windows(part), MODES, transform=relative)
        jax.tree.map(np.testing.assert_allclose, norm[name].stats, alone.stats)
    moved = relative(source.take([0]), None)
    assert moved["action"][..., 4].all() and not norm(moved)["action"][..., 4:].any()


def test_a_new_leaf_needs_its_presence_where_robots_are_pooled(mixed):
    def doubled(batch, rng):
        return {"twice": 2 * batch["action"]}

    def told(batch, rng):
        return doubled(batch, rng) | {"present": {"twice": batch["present"]["action"]}}

    with pytest.raises(ValueError, match=r"Set batch\['present'\]\['twice'\]"):
        jaxtraj.stats(mixed, transform=doubled)
    expected = 2 * jaxtraj.stats(mixed)["action"].mean
    np.testing.assert_allclose(jaxtraj.stats(mixed, transform=told)["twice"].mean, expected)

    modes = {"twice": "standard"}
    for transform, width in [(doubled, 6), (told, 2)]:
        norm = Normalizer.fit(mixed, modes, transform=transform, by="dataset")
        assert norm.stats["blind"]["twice"].std.shape == (width,)
    with pytest.raises(ValueError, match="counts from the end"):
        Normalizer.fit(mixed, modes, transform=doubled, by="dataset", skip={"twice": -1})


@pytest.mark.parametrize("keys", ["*", ["obs", "action"]], ids=["with present", "without"])
def test_pooled_statistics_count_only_what_is_present(parts, keys):
    found = flat(jaxtraj.stats(jaxtraj.concat(parts, pad={"action": 7}).select(keys)))
    assert set(found) == {"action", "obs/state", "obs/height", "obs/pose", "obs/force"}
    for path, stats in found.items():
        held = [x[path] for part in parts.values() if path in (x := flat(part.steps()))]
        held = [x.reshape(len(x), -1).astype(np.float64) for x in held]
        assert stats.count == sum(map(len, held))
        for n, fields in enumerate(np.reshape(stats[1:], (6, -1)).T):
            x = np.concatenate([x[:, n] for x in held if n < x.shape[1]] or [np.zeros(1)])
            expected = [x.mean(), x.std(), x.min(), x.max(), *np.quantile(x, [0.01, 0.99])]
            np.testing.assert_allclose(fields, expected)


def test_a_plain_normaliser_leaves_absent_values_zero(mixed, batch, tmp_path):
    norm = Normalizer.fit(mixed, {"*": "standard"})
    assert saved_version(norm, tmp_path) == 1 and "dataset_id" not in norm.modes
    bare = {key: batch[key] for key in ("obs", "action")}
    for function in (norm, norm.invert):
        for found in both_ways(function, batch):
            for path, unmasked in flat(function(bare)).items():
                present = flat(batch["present"])[path]
                for row in range(48):
                    assert_close(flat(found)[path][row], unmasked[row] * present[row])
    with pytest.raises(ValueError, match="counts from the end"):
        Normalizer.fit(mixed, MODES, skip={"action": -1})


def test_a_camera_that_one_robot_lacks():
    rgb = np.random.default_rng(0).integers(50, 99, (3, 40, 40, 3), np.uint8)
    parts = {"seeing": {"rgb": rgb, "x": np.ones(3)}, "blind": {"x": np.ones(3)}}
    mixed = jaxtraj.concat({k: jaxtraj.from_steps(x, [3]) for k, x in parts.items()}, pad=True)
    expected = (rgb - rgb.mean((0, 1, 2))) / rgb.std((0, 1, 2))
    for by in (None, "dataset"):
        norm = Normalizer.fit(mixed, {"rgb": "standard"}, by=by)
        for found in both_ways(norm, jaxtraj.StepSource(mixed).take([0, 4, 2])):
            assert_close(found["rgb"], np.stack([expected[0], 0 * expected[0], expected[2]]))
    with pytest.raises(KeyError, match="'blind' has none of the leaves"):
        norm["blind"]


def test_skip_for_each_robot(mixed):
    def skipped(skip):
        norm = Normalizer.fit(mixed, MODES, by="dataset", skip={"action": skip})
        return [own.get("action") for own in norm.skip.values()]

    assert skipped(iter([1, 5])) == [[1], [1, 5], [1]]
    assert skipped({"aloha": [2, -1], "blind": 0}) == [None, [2, 5], [0]]
    for skip, message in [({"alhoa": 1}, "the parts are"), (6, "has 6 dim"), ({"arm": 5}, "has 4")]:
        with pytest.raises(ValueError, match=message):
            skipped(skip)


def test_bad_arguments(parts, mixed):
    for data, options, message in [
        (parts["arm"], {"by": "dataset"}, "parts have names"),
        (mixed, {"by": "task"}, "must be one of"),
        (mixed, {"skip": {"action": {"arm": 1}}}, "needs Normalizer.fit"),
        (mixed, {"by": "dataset", "modes": {"dataset_id": "minmax"}}, "cannot have a mode"),
        (jaxtraj.concat({(1, 2): parts["arm"]}), {"by": "dataset"}, "text or integers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Normalizer.fit(data, **{"modes": MODES} | options)
    with pytest.raises(TypeError, match="by='dataset'"):
        Normalizer.fit(mixed, MODES)["arm"]


@pytest.mark.parametrize("by", [None, "dataset"])
@pytest.mark.parametrize("modes", [MODES, {"*": "minmax"}, MODES | {"goal": "standard"}])
def test_a_goal_is_scaled_as_its_leaf(mixed, tmp_path, by, modes):
    goals = {"goal": Future("obs"), "there": Future("obs/state", max_steps=2)}
    source = jaxtraj.WindowSource(mixed, {"*": range(5)}, goals=goals)
    Normalizer.fit(source, modes, by=by).save(tmp_path / "norm.json")
    norm = Normalizer.load(tmp_path / "norm.json")
    batch = source.take(range(0, len(source), 7))
    found, as_obs = norm(batch), norm(batch | {"obs": batch["goal"]})["obs"]
    assert_same(found["goal"], as_obs)
    assert not np.allclose(found["goal"]["state"], batch["goal"]["state"])
    as_state = norm(batch | {"obs": {"state": batch["there"]}})["obs"]["state"]
    assert_same(found["there"], as_state)
    assert_same(found["steps_to"], batch["steps_to"])


def test_goals_that_do_not_follow_their_leaf(parts):
    source = jaxtraj.WindowSource(
        parts["arm"], {"*": range(5)}, goals={"goal": Future("obs/state")}
    )
    with pytest.raises(ValueError, match="'goal' is always normalised as 'obs' is"):
        Normalizer.fit(source, {"obs": "standard", "goal": "minmax"})
    with pytest.raises(ValueError, match="goal 'goal' in the data's own units"):
        jaxtraj.batches(source, 4, transform=Normalizer.fit(parts["arm"], MODES))
    alone = Normalizer.fit(source, {"goal": "standard", "steps_to": "minmax"}).stats
    records = source.take(range(len(source)))
    np.testing.assert_allclose(alone["goal"].mean, records["goal"].mean(0), 1e-5)
    assert alone["steps_to"]["goal"].max == records["steps_to"]["goal"].max()


def test_version_2_of_the_file(tmp_path):
    wide = jaxtraj.from_steps({"action": np.float32([[0, 3], [100, 3]])}, [2])
    tall = jaxtraj.from_steps({"obs": {"height": np.float32([2, 6])}}, [2])
    mixed = jaxtraj.concat({"wide": wide, "unused": wide, 7: tall}, pad={"action": 3})[[0, 2]]
    norm = Normalizer.fit(mixed, MODES, by="dataset", skip={"action": [-1]}, clip=True)
    norm.save(tmp_path / "new.json")
    assert (tmp_path / "new.json").read_text() == VERSION_2

    (tmp_path / "old.json").write_text(VERSION_2)
    loaded = Normalizer.load(tmp_path / "old.json")
    batch = {"obs": {"height": [5, 5]}, "action": [[74.5, 7, 1], [1, 1, 1]], "dataset_id": [0, 2]}
    found = loaded(batch)
    assert found["obs"]["height"].tolist() == [0, 0.5]
    assert found["action"].tolist() == [[0.5, 7, 0], [0, 0, 0]]
    assert loaded == norm and hash(loaded) == hash(norm)


def test_any_value_in_the_file_gives_a_normaliser_or_a_format_error(tmp_path):
    file, outcomes = tmp_path / "norm.json", set()
    content = json.loads(VERSION_2)
    for owner in (content, content["shapes"], *content["datasets"]):
        for key, good in list(owner.items()):
            for owner[key] in (None, "x", 7, 0.5, [], [1], [-1], [[1], 2], {}, {"a": 1}, True):
                file.write_text(json.dumps(content))
                try:
                    outcomes.add(type(norm := Normalizer.load(file)))
                    assert norm._by_path.keys() >= {"action", "obs/height"}
                except jaxtraj.FormatError as error:
                    outcomes.add(type(error))
            owner[key] = good
    assert outcomes == {Normalizer, jaxtraj.FormatError}


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize("by", [None, "dataset"])
@pytest.mark.parametrize("pad", ["edge", "drop", {"obs": "edge", "action": "zero"}])
def test_steps_that_batches_normalise_ahead_have_the_bits_of_a_call(parts, by, pad):
    # Two parts share their rows, with other statistics.
    whole = jaxtraj.concat(parts | {"half": parts["arm"][:2]}, pad=True)[::-1]
    whole = whole.trim(start=1, end=1).select(["*", "next_obs", "goal_obs", "step_id"])
    source = jaxtraj.WindowSource(whole, OFFSETS, pad=pad, goals={"goal": Future("obs")})
    norm = Normalizer.fit(source, MODES | {"step_id": "minmax", "steps_to": "minmax"}, by=by)
    found = jaxtraj.batches(source, 64, transform=norm, num_epochs=2)
    for one, plain in zip(found, jaxtraj.batches(source, 64, num_epochs=2), strict=True):
        assert_same(one, norm(plain))
    ahead = found.stream.block_transform._copies
    assert {"obs/state", "next_obs/pose", "goal_obs/height", "goal/force"} <= ahead.keys()
    assert ("action" in ahead) == isinstance(pad, str)
    assert not pickle.loads(pickle.dumps(found)).stream.block_transform.__dict__.get("_copies")


def test_normalising_ahead_keeps_within_its_memory(mixed, norm, limits):
    limits(precomputed_bytes=mixed.num_steps * 4 * 7)
    source = jaxtraj.StepSource(mixed)
    found = jaxtraj.batches(source, len(source), transform=norm, shuffle=False)
    assert_same(next(iter(found)), norm(mixed.steps()))
    assert list(found.stream.block_transform._copies) == ["obs/state", "obs/height"]


def test_a_part_that_was_not_fitted_is_an_error_once_it_is_drawn(mixed):
    norm = Normalizer.fit(mixed.filter(lambda m: m["dataset"] != "aloha"), MODES, by="dataset")
    source, weights = jaxtraj.StepSource(mixed), {"arm": 1, "aloha": 0, "blind": 1}
    found = jaxtraj.batches(source, 64, transform=norm, balance="dataset", weights=weights)
    plain = jaxtraj.batches(source, 64, balance="dataset", weights=weights)
    assert_same(next(iter(found)), norm(next(iter(plain))))
    with pytest.raises(jaxtraj.JaxtrajError, match="'dataset_id' has 1, but"):
        next(iter(jaxtraj.batches(source, 64, transform=norm)))
