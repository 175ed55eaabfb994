"""A normaliser in `batches` and in Grain gives the bits of the plain float64 formula."""

import pickle
import subprocess
import sys

import grain
import jax
import numpy as np
import pytest
from helpers import assert_same, flat, random_trees

import jaxtraj
from jaxtraj import Normalizer, Stats

SERIAL = grain.ReadOptions(0, 0)


@pytest.fixture(scope="module")
def source():
    episodes = jaxtraj.from_episodes(random_trees(np.random.default_rng(0), [90, 1, 130, 44]))
    episodes = episodes.select(["*", "next_obs", "step_id"])
    return jaxtraj.WindowSource(episodes, {"obs": range(-1, 1), "action": range(5)}, pad="zero")


@pytest.fixture(scope="module")
def norm(source):
    modes = {"obs": "standard", "action": "quantile", "step_id": "minmax"}
    return Normalizer.fit(source.episodes, modes, skip={"action": [-1]}, clip=True)


@pytest.mark.parametrize("seed", range(12))
def test_any_size_layout_and_dtype_gives_the_bits_of_float64(seed):
    rng = np.random.default_rng(seed)
    step, shape = [((), ()), ((7,), (7,)), ((3, 5), (3, 5)), ((3, 9, 8), (3, 1, 1))][seed % 4]
    low, high = rng.normal(size=shape) - 5, rng.normal(size=shape) + 5
    shift, scale = (low + high) / 2, (high - low) / 2
    norm = Normalizer({"x": Stats(min=low, max=high)}, {"x": "minmax"}, clip=seed % 3 == 0)
    for leading in [(), (0,), (3,), (2, 3), (int(rng.integers(70_000, 90_000)) // np.prod(step),)]:
        for dtype in (np.float32, np.float64, np.int16, ">f4"):
            x = rng.normal(0, 9, (*map(int, leading), *step)).astype(dtype, order="CF"[seed % 2])
            before, wide = x.copy(), x.astype(np.float64)
            expected = ((wide - shift) / scale).clip(*((-1, 1) if norm.clip else (None, np.inf)))
            assert_same(norm({"x": x}), {"x": np.asarray(expected, np.float32)})
            assert_same(norm.invert({"x": x}), {"x": np.asarray(wide * scale + shift, np.float32)})
            np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("options", [{}, {"remainder": "pad"}, {"device": jax.devices()[0]}])
def test_batches_give_what_a_call_on_each_batch_gives(source, norm, options):
    options = options | {"num_epochs": 9}
    before = jax.tree.map(np.copy, source.episodes.steps())
    found = list(jaxtraj.batches(source, 8, transform=norm, **options))
    expected = list(jaxtraj.batches(source, 8, transform=lambda b, rng: norm(b), **options))
    assert len(found) == len(expected) == 299
    for one, other in zip(jax.device_get(found), jax.device_get(expected)):
        assert_same(one, other)
    assert_same(source.episodes.steps(), before)


def test_a_subclass_is_called_for_each_batch(source, norm):
    class Counting(Normalizer):
        def __call__(self, batch, rng=None):
            return super().__call__(batch) | {"rows": len(batch["action"])}

    counting = Counting(norm.stats, norm.modes)
    assert [b["rows"] for b in jaxtraj.batches(source, 200, transform=counting, num_epochs=1)] == [
        200,
        65,
    ]


def test_use_does_not_grow_a_pickle(source, norm):
    norm = Normalizer(norm.stats, norm.modes)
    norm(source.take(range(4)))
    assert len(pickle.dumps(norm)) < 10_000


PIPELINES = {
    "map": lambda s, n: grain.MapDataset.source(s).map(n).batch(4).to_iter_dataset(SERIAL),
    "random_map": lambda s, n: grain.MapDataset.source(s).random_map(n, seed=0).batch(4),
    "apply": lambda s, n: grain.MapDataset.source(s).apply([n, grain.transforms.Batch(4)]),
    "apply to batches": lambda s, n: jaxtraj.batches(s, 4, shuffle=False).apply(n),
    "load": lambda s, n: grain.load(s, transformations=[n], batch_size=4, read_options=SERIAL),
    "DataLoader": lambda s, n: grain.DataLoader(
        data_source=s,
        sampler=jaxtraj.Sampler(s, shuffle=False),
        operations=[grain.transforms.Batch(4), n],
        read_options=SERIAL,
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_wherever_grain_takes_a_transformation(source, norm, name):
    pipeline = PIPELINES[name](source, norm)
    first = pipeline[0] if isinstance(pipeline, grain.MapDataset) else next(iter(pipeline))
    assert_same(first, norm(source.take(range(4))))


def test_the_output_spec_is_that_of_the_result(source, norm):
    def spec(tree):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)

    batch = source.take(range(4))
    assert flat(norm.output_spec(spec(batch))) == flat(spec(norm(batch)))
    assert norm.output_spec(spec(batch))["step_id"].dtype == np.float32


@pytest.mark.slow
def test_grain_may_be_imported_later_and_in_a_worker():
    script = """
import sys, numpy as np, jaxtraj
episodes = jaxtraj.from_steps({"x": np.float32([0, 2, 4])}, [3])
norm = jaxtraj.Normalizer.fit(episodes, {"x": "minmax"})
assert not isinstance(norm, dict) and norm(episodes[0]) and "grain" not in sys.modules
import grain
source = jaxtraj.StepSource(episodes)
sampler = jaxtraj.Sampler(source, shuffle=False, num_epochs=1)
loader = grain.DataLoader(data_source=source, sampler=sampler, operations=[norm], worker_count=1)
print([float(record["x"]) for record in loader])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "[-1.0, 0.0, 1.0]", done.stderr
