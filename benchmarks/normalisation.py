"""Statistics and normalisation beside plain NumPy. Run: python benchmarks/normalisation.py"""

import itertools
from collections.abc import Iterator

import numpy as np
from harness import Row, median_seconds, rates_in_turn, report, samples_per_second

import jaxtraj

STEPS, DIMENSIONS, EPISODE_LENGTH = 1_000_000, 50, 200
LIMIT_SECONDS = 2.0


def numpy_stats(values: np.ndarray) -> list[np.ndarray]:
    wide = values.astype(np.float64)
    quantiles = np.quantile(wide, [0.01, 0.99], axis=0)
    return [wide.mean(axis=0), wide.std(axis=0), wide.min(axis=0), wide.max(axis=0), *quantiles]


def rows() -> Iterator[Row]:
    values = np.random.default_rng(0).standard_normal((STEPS, DIMENSIONS), np.float32)
    episodes = jaxtraj.from_steps({"obs": values}, [EPISODE_LENGTH] * (STEPS // EPISODE_LENGTH))
    found = jaxtraj.stats(episodes)["obs"]
    np.testing.assert_allclose(found[1:], numpy_stats(values), rtol=1e-9, atol=1e-12)

    work = f"Statistics of {STEPS:,} steps of {DIMENSIONS} dimensions"
    ours = median_seconds(lambda: jaxtraj.stats(episodes))
    yield Row(work, "NumPy in float64", "s", ours, median_seconds(lambda: numpy_stats(values)))
    yield Row(work, "the limit", "s", ours, LIMIT_SECONDS, target=1)

    norm = jaxtraj.Normalizer({"obs": found}, {"obs": "standard"})
    batch = jaxtraj.WindowSource(episodes, {"obs": range(-1, 1)}).take(range(256))

    def plain(batch: dict) -> dict:
        return batch | {"obs": ((batch["obs"] - found.mean) / found.std).astype(np.float32)}

    rates = [samples_per_second(map(f, itertools.repeat(batch)), 256, 0.2) for f in (norm, plain)]
    yield Row("Normalise batches of 256 x 2 steps", "NumPy in float64", "samples/s", *rates)

    for work, streams in state_streams():
        yield Row(work, "not normalised", "samples/s", *rates_in_turn(streams, 256, 0.5), 0.6)


def state_streams() -> Iterator[tuple[str, list]]:
    """`batches` with and without a normaliser, on data of the size of 2,000 ManiSkill episodes."""
    rng, count, length = np.random.default_rng(0), 2000, 75
    widths = {"obs": 42, "action": 4}
    tree = {key: rng.standard_normal((count * length, n), np.float32) for key, n in widths.items()}
    episodes = jaxtraj.from_steps(tree, [length] * count)
    norm = jaxtraj.Normalizer.fit(episodes, {"obs": "standard", "action": "minmax"})
    windows = jaxtraj.WindowSource(episodes, {"obs": range(-1, 1), "action": range(16)})
    for kind, source in (("steps", jaxtraj.StepSource(episodes)), ("windows", windows)):
        streams = [jaxtraj.batches(source, 256, transform=f) for f in (norm, None)]
        yield f"Normalised state batches of 256 {kind}", streams


if __name__ == "__main__":
    report(rows())
