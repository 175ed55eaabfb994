"""`stats` against NumPy in float64."""

import contextlib
import copy
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from helpers import CACHE_MODES, flat, load, naive_windows, random_trees, stack
from samples import write_sample

import jaxtraj
from jaxtraj._base.segments import Ranges
from jaxtraj._stats import accumulators
from jaxtraj._stats.stats import StatsJob, merged


def assert_stats(found, values, count=None):
    """`values` has one row for each value of a dimension."""
    wide = np.asarray(values).astype(np.float64)
    expected = [wide.mean(0), wide.std(0), wide.min(0), wide.max(0)]
    expected += list(np.quantile(wide, [0.01, 0.99], axis=0))
    assert isinstance(found, jaxtraj.Stats)
    assert found.count == (len(wide) if count is None else count)
    for name, value in zip(found._fields[1:], expected):
        got = getattr(found, name)
        assert (got.shape, got.dtype) == (value.shape, np.float64), name
        np.testing.assert_allclose(got, value, rtol=1e-11, atol=1e-13, err_msg=name)


def of_steps(values):
    return jaxtraj.from_steps({"x": values}, [len(values)])


@pytest.fixture
def trees():
    return random_trees(np.random.default_rng(0), [9, 1, 30, 4, 17], terminal=False)


@pytest.fixture
def shapes_read(before_reads):
    shapes = set()
    before_reads(lambda array, rows: shapes.add(array.row_shape), "memory")
    return shapes


@pytest.fixture
def with_images(tmp_path):
    return jaxtraj.load(write_sample("maniskill.h5", tmp_path).path)


def test_every_leaf_matches_numpy_without_terminal_rows_or_other_episodes():
    trees = random_trees(np.random.default_rng(0), [9, 1, 30, 4, 17])
    found = flat(jaxtraj.stats(jaxtraj.from_episodes(trees)[[4, 0, 1]]))
    assert list(found) == list(flat(trees[0]))
    for path, leaf in found.items():
        parts = [flat(trees[n])[path][: len(trees[n]["action"])] for n in (4, 0, 1)]
        assert_stats(leaf, np.concatenate(parts))


@pytest.mark.parametrize("steps", [1, 2, 3, 100, 101, 102, 8192, 8193, 30_001, 250_000])
@pytest.mark.parametrize("order", ["random", "rising", "falling"])
def test_quantiles_are_exact_at_any_size_and_in_any_order(steps, order):
    rng = np.random.default_rng(steps)
    values = np.stack([rng.standard_cauchy(steps), rng.integers(0, 3, steps)], axis=1)
    if order != "random":
        values = np.sort(values, axis=0)[:: 1 if order == "rising" else -1]
    assert_stats(jaxtraj.stats(of_steps(values))["x"], values)


@pytest.mark.parametrize("dims", [0, 3, 20])
@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "u2", "i2", "i4", "u8", "f2", "f4", "f8", jnp.bfloat16]
)
def test_every_dtype(dtype, dims):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (777, dims), dtype, True)
    else:
        values = rng.normal(size=(777, dims)).clip(0).astype(dtype)
    assert_stats(jaxtraj.stats(of_steps(values))["x"], values)


def test_a_small_spread_survives_a_large_mean():
    noise = np.random.default_rng(0).normal(0, 1e-3, 300_000)
    values = np.stack([1.7e9 + noise, np.full(len(noise), 1e13 / 3)], axis=1)
    found = jaxtraj.stats(of_steps(values))["x"]
    np.testing.assert_allclose(found.std, [(values[:, 0] - 1.7e9).std(), 0], rtol=1e-10)


@pytest.mark.parametrize(
    ("step", "dtype", "shape"),
    [
        ((4, 4, 3), "u1", (3,)),
        ((8, 8, 3), "f4", (3,)),
        ((2, 40, 40, 3), "u1", (3,)),
        ((48, 48, 1), "i2", (1,)),
        ((48, 48), "f4", ()),
        ((512, 3), "f4", (3,)),
        ((2, 4, 4), "f4", (2, 4, 4)),
        ((1100,), "f4", (1100,)),
    ],
)
def test_images_and_point_clouds_are_measured_per_channel(step, dtype, shape):
    values = np.random.default_rng(0).uniform(0, 255, (6, *step)).astype(dtype)
    frames = of_steps(values).select({"img": "x"})
    assert_stats(jaxtraj.stats(frames, "img")["img"], values.reshape(-1, *shape), count=6)


@pytest.mark.parametrize(
    ("keys", "paths"),
    [
        ("obs", ["obs/agent/qpos", "obs/extra/is_grasped"]),
        (["action", "obs/*/rgb"], ["obs/camera/rgb", "action"]),
        ("obs/camera", ["obs/camera/rgb", "obs/camera/depth"]),
    ],
)
def test_only_the_leaves_asked_for_are_read(with_images, shapes_read, keys, paths):
    assert sorted(flat(jaxtraj.stats(with_images, keys))) == sorted(paths)
    assert shapes_read == {flat(with_images.spec)[path].shape for path in paths}


def test_images_are_not_read_unasked_even_for_a_transform(with_images, shapes_read):
    source = jaxtraj.WindowSource(with_images, {"obs": range(-1, 1)})
    for transform in (None, lambda batch, rng: batch):
        assert "camera" not in jaxtraj.stats(source, transform=transform)["obs"]
    assert max(map(len, shapes_read)) == 1


def test_a_transform_that_needs_images_gets_them(with_images):
    def brightness(batch, rng):
        return batch | {"light": batch["obs"]["camera"]["rgb"].mean(axis=(1, 2))}

    found = jaxtraj.stats(with_images, transform=brightness)
    assert "camera" not in found["obs"]
    assert_stats(found["light"], brightness(with_images.steps(), None)["light"])


@pytest.fixture
def filmed():
    """The frames are noise, but for one pixel of one late step, which no probe would meet."""
    rng = np.random.default_rng(0)
    rgb = rng.integers(0, 200, (300, 40, 48, 3), np.uint8)
    rgb[250, 0, 0] = 222
    obs = {"rgb": rgb, "cloud": rng.normal(size=(300, 400, 3)), "state": rng.normal(size=(300, 2))}
    return jaxtraj.from_steps({"obs": obs, "action": rng.normal(size=(300, 2))}, [100, 200])


def darkened(rgb, rng):
    rgb //= 2
    rgb[:, :4] = 0
    return rgb


@pytest.mark.slow
@pytest.mark.parametrize(
    "touch",
    [
        lambda rgb, rng: rgb.astype(np.float32) / 255,
        lambda rgb, rng: np.moveaxis(rgb[..., 2:-2, ::-1], -1, -3),
        lambda rgb, rng: np.clip(rgb + rng.normal(size=rgb.shape), 0, 255),
        lambda rgb, rng: (rgb / 255).reshape(len(rgb), *(rgb - 1).shape[1:]),
        lambda rgb, rng: np.stack([np.flip(frames, -2) for frames in rgb]),
        lambda rgb, rng: np.where(rgb > 9, rgb, 0) if rgb.dtype == np.uint8 else None,
        lambda rgb, rng: copy.deepcopy(rgb),
        lambda rgb, rng: jaxtraj.resize(rgb, (8, 8, "pad")),
        darkened,
    ],
)
def test_frames_that_a_transform_only_touches_are_not_read(filmed, shapes_read, touch):
    def prepare(batch, rng):
        obs = batch["obs"]
        moved = batch["action"] - obs["state"][:, -1] + obs["cloud"][:, 0, 0, :2]
        return {"image": touch(obs["rgb"], rng), "action": moved}

    source = jaxtraj.WindowSource(filmed, {"obs": range(-1, 1)})
    found = jaxtraj.stats(source, "action", transform=prepare)["action"]
    assert shapes_read == {(2,), (400, 3)}
    assert_stats(found, prepare(source.take(range(300)), np.random.default_rng(0))["action"])


def hidden_by_except(obs):
    with contextlib.suppress(BaseException):
        return np.asarray(obs["rgb"])[:, 0, 0, 0] == 222
    return np.zeros(len(obs["state"]))


def written_out(obs):
    out = np.zeros(len(obs["state"]))
    obs["rgb"][:, 0, 0].mean(1, None, out)
    return out


def added_in_place(obs):
    total = np.zeros(len(obs["state"]))
    total += obs["rgb"][:, 0, 0, 0]
    return total


@pytest.mark.parametrize(
    "seen",
    [
        lambda obs: obs["rgb"][:, 0, 0, 0] == 222,
        lambda obs: np.array([frame.max() == 222 for frame in obs["rgb"]]),
        lambda obs: np.array([1 if frame[0, 0, 0] == 222 else 0 for frame in obs["rgb"]]),
        lambda obs: np.array([len(frame[frame == 222]) for frame in obs["rgb"]]),
        lambda obs: np.array([len(np.where(frame == 222)[0]) for frame in obs["rgb"]]),
        lambda obs: obs["rgb"][:, 0, 0, 0] if "rgb" in obs else obs["state"][:, 0],
        lambda obs: sum(
            x.reshape(len(x), -1)[:, 0] for x in obs.values() if isinstance(x, np.ndarray)
        ),
        lambda obs: np.array(
            [x[0, 0, 0] if s[0] > 2.5 else 0 for x, s in zip(obs["rgb"], obs["state"])], float
        ),
        lambda obs: np.array(jax.jit(lambda rgb: rgb[:, 0, 0, 0])(obs["rgb"])),
        lambda obs: jaxtraj.flatten(obs, "*")[:, 1200],
        hidden_by_except,
        written_out,
        added_in_place,
    ],
)
def test_statistics_that_depend_on_frames_get_the_real_ones(filmed, seen, limits):
    def prepare(batch, rng):
        return {"action": batch["action"] + seen(batch["obs"])[:, None]}

    limits(stats_block_bytes=1 << 20)
    found = jaxtraj.stats(filmed, transform=prepare)["action"]
    assert_stats(found, prepare(filmed.steps(), None)["action"])


@pytest.mark.parametrize("transform", [None, lambda batch, rng: batch])
@pytest.mark.parametrize("keys", [None, "obs", "*", "obs/*"])
def test_a_prefix_passes_over_frames_and_nothing_else(keys, transform):
    rng = np.random.default_rng(0)
    wide = {"features": (1024,), "cloud": (512, 3), "image_tokens": (40, 40), "map": (7, 7, 32)}
    obs = {name: rng.normal(size=(9, *step)).astype("f4") for name, step in wide.items()}
    frames = {"rgb": (48, 48, 3), "chw": (3, 48, 48), "grey": (80, 80), "stack": (20, 20, 16)}
    obs |= {name: np.zeros((9, *step), "u1") for name, step in frames.items()}
    obs |= {"depth": np.zeros((9, 40, 40), "f4"), "state": np.zeros((9, 2))}
    source = jaxtraj.WindowSource(jaxtraj.from_steps({"obs": obs}, [9]), {"obs": [0]})
    found = jaxtraj.stats(source, keys, transform=transform)["obs"]
    assert list(found) == [*wide, "state"]
    assert_stats(found["features"], obs["features"])


def sampled(data, most, **options):
    """The records that the statistics are of, where `x` holds each one's number."""
    seen = []

    def note(batch, rng):
        seen.append(batch["x"])
        return batch

    found = jaxtraj.stats(data, "x", transform=note, max_records=most, **options)["x"]
    return found, np.concatenate(seen[1:])


@pytest.mark.parametrize("most", [1, 40, 333, 1999, 2000, 10**30])
def test_max_records_takes_one_sample_from_all_over(most, limits):
    episodes = jaxtraj.from_steps({"x": np.arange(2000)}, [100] * 20)
    found, numbers = sampled(episodes, most)
    assert len(set(numbers)) == min(most, 2000)
    assert_stats(found, numbers)
    per_episode = np.bincount(numbers // 100, minlength=20)
    assert np.abs(per_episode - len(numbers) / 20).max() < 2
    assert most < 40 or len(set(numbers % 100)) > 20
    limits(stats_block_bytes=56)
    assert_stats(jaxtraj.stats(episodes, max_records=most)["x"], numbers)


def test_max_records_bounds_the_frames_that_are_read(filmed, before_reads):
    rows = []
    before_reads(lambda array, asked: rows.extend(asked), "memory")
    assert jaxtraj.stats(filmed, "obs/rgb", max_records=20)["obs"]["rgb"].count == 20
    assert len(rows) <= 28


def test_max_records_in_a_mixture_with_a_small_part():
    big, small = of_steps(np.ones((5000, 2))), of_steps(np.arange(9.0).reshape(3, 3))
    mixed = jaxtraj.concat({"big": big, "small": small}, pad=True)
    norm = jaxtraj.Normalizer.fit(mixed, {"x": "minmax"}, by="dataset", max_records=10)
    assert [own["x"].count for own in norm.stats.values()] == [10, 3]
    with pytest.raises(ValueError, match="misses the only episodes that have all of 'x'"):
        jaxtraj.stats(mixed, max_records=10)
    assert jaxtraj.stats(mixed, max_records=3000)["x"].max[2] > 0


@pytest.mark.parametrize("most", [0, -1, 2.5, True])
def test_a_bad_max_records(most):
    with pytest.raises((TypeError, ValueError), match="`max_records` must be"):
        jaxtraj.stats(of_steps(np.ones(3)), max_records=most)


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_every_cache_mode(tmp_path, cache):
    sample = write_sample("maniskill.h5", tmp_path)
    found = flat(jaxtraj.stats(load(sample.path, cache=cache), ["action", "obs/camera/rgb"]))
    for path, channels in (("action", 4), ("obs/camera/rgb", 3)):
        values = np.concatenate([episode[path] for episode in sample.episodes])
        assert_stats(found[path], values.reshape(-1, channels), count=len(values))


@pytest.mark.parametrize("pad", ["edge", "zero", "drop"])
@pytest.mark.parametrize("block_bytes", [300, 1 << 20])
@pytest.mark.filterwarnings("ignore:.*give no record")
def test_windows_count_their_real_steps(trees, pad, block_bytes, limits):
    limits(stats_block_bytes=block_bytes)
    offsets = {"obs": range(-1, 1), "obs/arm": 2, "action": range(5)}
    source = jaxtraj.WindowSource(jaxtraj.from_episodes(trees), offsets, pad=pad, stride=2)
    records = stack(naive_windows(trees, offsets, pad, stride=2))
    found = flat(jaxtraj.stats(source))
    assert list(found) == list(flat(trees[0]))
    assert_stats(found["reward"], records["reward"])
    for path, key in (("obs/state", "obs"), ("obs/arm/joints", "obs/arm"), ("action", "action")):
        assert_stats(found[path], records[path][records[f"mask/{key}"]])


def test_padded_episodes_count_as_the_episodes_do(trees):
    episodes = jaxtraj.from_episodes(trees)
    for path, found in flat(jaxtraj.stats(jaxtraj.EpisodeSource(episodes, length=50))).items():
        assert_stats(found, flat(episodes.steps())[path])


@pytest.mark.parametrize("name", ["action", "relative", "deep/relative"])
def test_relative_actions_ignore_padding_under_any_name(trees, name):
    def relative(batch, rng):
        moved = batch["action"] - batch["obs"]["state"][:, -1:, :2]
        moved[~batch["mask"]["action"]] = np.nan
        return {name: moved}

    offsets = {"obs": range(-1, 1), "action": range(6)}
    source = jaxtraj.WindowSource(jaxtraj.from_episodes(trees), offsets)
    expected = [
        tree["action"][t : t + 6] - tree["obs"]["state"][t, :2]
        for tree in trees
        for t in range(len(tree["action"]))
    ]
    assert_stats(flat(jaxtraj.stats(source, transform=relative))[name], np.concatenate(expected))


@pytest.mark.parametrize(
    ("name", "cut"),
    [("action", np.s_[:, :3]), ("new", np.s_[:, :3]), ("new", np.s_[:]), ("new", np.s_[:, :, 0])],
)
def test_padding_that_cannot_be_told_is_an_error_until_a_mask_is_given(trees, name, cut):
    offsets = {"obs": range(-5, 1), "action": range(6)}
    source = jaxtraj.WindowSource(jaxtraj.from_episodes(trees), offsets)
    with pytest.raises(ValueError, match=rf"Set batch\['mask'\]\['{name}'\]"):
        jaxtraj.stats(source, transform=lambda batch, rng: {name: batch["action"][cut]})

    def with_mask(batch, rng):
        return {name: batch["action"][cut], "mask": {name: batch["mask"]["action"][cut[:2]]}}

    cut = cut if isinstance(cut, tuple) else (cut,)
    whole = with_mask(source.take(range(len(source))), None)
    assert_stats(jaxtraj.stats(source, transform=with_mask)[name], whole[name][whole["mask"][name]])


def test_a_random_transform_gives_the_same_result_each_time(trees):
    def noisy(batch, rng):
        return {"action": rng.normal(batch["action"])}

    episodes = jaxtraj.from_episodes(trees)
    first, second = (jaxtraj.stats(episodes, transform=noisy)["action"] for _ in range(2))
    assert first.std.min() > 0.7
    np.testing.assert_array_equal(first[1:], second[1:])


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "an infinite value")])
def test_a_value_that_is_not_finite_names_its_episode(trees, value, word):
    trees[2]["obs"]["state"][11, 1] = value
    episodes = jaxtraj.from_episodes(trees)
    where = f"episode '{episodes.meta[2]['name']}', key 'obs/state'"
    with pytest.raises(jaxtraj.FormatError, match=f"{where}, at step 11: holds {word}"):
        jaxtraj.stats(episodes[1:])
    with pytest.raises(jaxtraj.FormatError, match=f"{where}, in the record of step 8: holds"):
        jaxtraj.stats(jaxtraj.WindowSource(episodes, {"obs": range(4)}))
    assert jaxtraj.stats(episodes, "action")["action"].count == episodes.num_steps


def test_text_is_left_out_and_a_stored_mask_is_data():
    tree = {"note": np.array(["a", "b"]), "mask": {"note": np.array([1.0, 0.0])}}
    episodes = jaxtraj.from_steps(tree, [2])
    assert list(flat(jaxtraj.stats(episodes))) == ["mask/note"]
    with pytest.raises(ValueError, match="no statistics of 'note'"):
        jaxtraj.stats(episodes, "note")


def test_bad_arguments(trees):
    episodes = jaxtraj.from_episodes(trees)
    with pytest.raises(ValueError, match="Did you mean 'action'"):
        jaxtraj.stats(episodes, "acton")
    with pytest.raises(ValueError, match="No leaf is chosen"):
        jaxtraj.stats(episodes, [])
    with pytest.raises(ValueError, match="no episode"):
        jaxtraj.stats(episodes[:0])
    with pytest.raises(ValueError, match="padding in every record"):
        jaxtraj.stats(jaxtraj.WindowSource(episodes, {"action": [99]}))
    with pytest.raises(TypeError, match="from_episodes"):
        jaxtraj.stats(trees)
    with pytest.raises(TypeError, match="must return a dict"):
        jaxtraj.stats(episodes, transform=lambda batch, rng: None)
    with pytest.raises(ValueError, match="one shape and dtype in every batch"):
        jaxtraj.stats(episodes, transform=lambda batch, rng: {"x": batch["action"][:8]})


@pytest.mark.slow
def test_beyond_memory_the_quantiles_keep_the_stated_error(limits):
    steps = 10 * accumulators.SAMPLE_SIZE
    # Each value is its own rank, and the order is the worst for a sample of the first rows.
    episodes = of_steps(np.arange(steps, dtype=np.int32))
    limits(stats_exact_bytes=1 << 19, stats_block_bytes=1 << 18)
    tracemalloc.start()
    found = jaxtraj.stats(episodes)["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20  # Exact quantiles would take 12.8 MB for their buffer alone.
    assert 0.0097 < found.q01 / steps < 0.0103 and 0.9897 < found.q99 / steps < 0.9903
    exact = [steps, (steps - 1) / 2, np.sqrt((steps**2 - 1) / 12), 0, steps - 1]
    np.testing.assert_allclose(found[:5], exact, rtol=1e-12)


def test_quantiles_are_the_same_whatever_the_free_memory(monkeypatch, limits):
    values = np.random.default_rng(0).random(accumulators.SAMPLE_SIZE + 500_000, np.float32)
    episodes, exact = of_steps(values), np.quantile(values.astype(np.float64), [0.01, 0.99])
    limits(always_fits_bytes=0, stats_large_buffer_bytes=0)
    for free in (values.nbytes // 20, 1 << 40):  # The first is less than the usual buffer.
        usage = psutil.virtual_memory()._replace(available=free)
        monkeypatch.setattr(psutil, "virtual_memory", lambda usage=usage: usage)
        found = jaxtraj.stats(episodes)["x"]
        assert [found.q01, found.q99] == pytest.approx(exact, rel=1e-12)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("step", "shape"), [((60, 13), (60, 13)), ((512, 9), (9,)), ((40, 40), (40, 40))]
)
def test_the_dtype_does_not_decide_what_a_dimension_is(step, shape, dtype):
    assert jaxtraj.stats(of_steps(np.ones((6, *step), dtype)), "x")["x"].mean.shape == shape


@pytest.mark.parametrize("offsets", [range(4), 1])
def test_a_new_leaf_that_holds_padding_needs_its_mask(offsets):
    episodes = jaxtraj.from_steps({"obs": np.ones((20, 2)), "action": np.ones((20, 3))}, [20])
    source = jaxtraj.WindowSource(episodes, {"action": offsets}, pad="zero")

    def folded(batch, _):
        return {"chunk": batch["action"].reshape(len(batch["obs"]), -1), "twice": 2 * batch["obs"]}

    with pytest.raises(ValueError, match=r"batch\['mask'\]\['chunk'\]"):
        jaxtraj.stats(source, "chunk", transform=folded)
    assert jaxtraj.stats(source, "twice", transform=folded)["twice"].count == 20


def sent(value):
    return pickle.loads(pickle.dumps(value))


def halved(batch, rng):
    return batch | {"x": batch["x"] / 2}


@pytest.mark.parametrize("transform", [None, halved])
@pytest.mark.parametrize("dtype", ["u1", "i4", "f4"])
def test_tasks_that_run_elsewhere_in_any_order_merge_to_the_same_bits(dtype, transform, limits):
    rng = np.random.default_rng(0)
    # Rising, so that each tail lies in one task.
    values = np.sort(rng.uniform(0, 250, (60_000, 3)), axis=0).astype(dtype)
    parts = {"narrow": of_steps(values[:25_000, :2]), "wide": of_steps(values[25_000:])}
    limits(stats_block_bytes=1 << 14, stats_task_blocks=3)
    expected = values if transform is None else values / 2
    for episodes, starts in (
        (of_steps(values), [0] * 3),
        (jaxtraj.concat(parts, pad=True), [0, 0, 25_000]),
    ):
        tasks = StatsJob(episodes, "x", transform, None).tasks(Ranges.whole(len(values)))
        assert len(tasks) > 3
        results = [sent(sent(task).run()) for task in reversed(tasks)]
        found = merged(reversed(results))["x"].result()
        here = jaxtraj.stats(episodes, "x", transform=transform)["x"]
        np.testing.assert_array_equal(found[1:], here[1:])
        for n, start in enumerate(starts):
            own = jaxtraj.Stats(found.count, *(field[n] for field in found[1:]))
            assert_stats(own, expected[start:, n], count=len(values))


def test_a_constant_has_no_spread_across_tasks(limits):
    limits(stats_block_bytes=56, stats_task_blocks=3)
    found = jaxtraj.stats(of_steps(np.full(100, 1e9 + 0.1)))["x"]
    assert (found.mean, found.std) == (1e9 + 0.1, 0)
