"""What mixing costs: shares, weights for steps, and padded, normalised mixtures of robots."""

import itertools
from collections.abc import Iterator

import numpy as np
from harness import SCRATCH, Row, rates_in_turn, report

import jaxtraj

MODES = {"obs": "standard", "action": "quantile"}
OFFSETS = {"obs": range(-1, 1), "action": range(16)}
WIDTH, EPISODE_LENGTH, SIDE = 32, 100, 224
# Each robot's cameras, the widths of its state and action, and its share of a batch.
ROBOTS = {
    "single arm": (["front"], 7, 7, 0.4),
    "arm with wrist camera": (["front", "wrist"], 8, 8, 0.4),
    "two arms": (["front", "wrist"], 14, 14, 0.2),
}


def rows() -> Iterator[Row]:
    yield from _many_groups()
    yield from _weighted_steps()
    yield from _state_datasets()
    for kind, cache in (("JPEG", "low_dim"), ("in RAM", "all")):
        yield _image_datasets(kind, cache)


def normalised(episodes: jaxtraj.Episodes, size: int, **sampling):
    """Batches of windows; by dataset where `balance` is given."""
    norm = jaxtraj.Normalizer.fit(episodes, MODES, clip=True, by=sampling.get("balance"))
    source = jaxtraj.WindowSource(episodes, OFFSETS)
    return jaxtraj.batches(source, size, transform=norm, **sampling)


def random_steps(rng: np.random.Generator, episodes: int, state: int, action: int, **obs):
    steps = episodes * EPISODE_LENGTH
    obs["state"] = rng.standard_normal((steps, state), np.float32)
    tree = {"obs": obs, "action": rng.standard_normal((steps, action), np.float32)}
    return jaxtraj.from_steps(tree, [EPISODE_LENGTH] * episodes)


def state_streams() -> list:
    rng = np.random.default_rng(0)
    parts = {f"robot {n}": random_steps(rng, 200, *rng.integers(4, 25, 2)) for n in range(25)}
    mixed = jaxtraj.concat(parts, pad={"obs/state": WIDTH, "action": WIDTH})
    one = random_steps(rng, len(mixed), WIDTH, WIDTH)
    raw = jaxtraj.batches(jaxtraj.WindowSource(one, OFFSETS), 256)
    return [normalised(mixed, 256, balance="dataset"), normalised(one, 256), raw]


def _state_datasets() -> Iterator[Row]:
    ours, one, raw = rates_in_turn(state_streams(), 256, 0.5)
    work = f"25 state datasets, padded to {WIDTH} and normalised by dataset"
    yield Row(work, "one of that size and width, normalised", "samples/s", ours, one, 0.5)
    yield Row(work, "one of that size and width, not normalised", "samples/s", ours, raw)


def image_streams(cache: str) -> list:
    """The mixture, and then each part alone."""
    parts = {name: jaxtraj.load(_saved(name), cache=cache) for name in ROBOTS}
    mixed = jaxtraj.concat(parts, pad={"action": WIDTH})
    shares = {name: robot[-1] for name, robot in ROBOTS.items()}
    together = normalised(mixed, 32, balance="dataset", weights=shares)
    return [together, *(normalised(part, 32) for part in parts.values())]


def _image_datasets(kind: str, cache: str) -> Row:
    # Long turns, since each begins with what was read ahead during the others'.
    ours, *alone = rates_in_turn(image_streams(cache), 32, 2)
    # A share of the samples takes that share divided by its rate of the time.
    parts = 1 / sum(robot[-1] / rate for robot, rate in zip(ROBOTS.values(), alone))
    work = f"3 image datasets, {SIDE}x{SIDE} {kind}, padded and normalised by dataset"
    return Row(work, "its parts alone, at the same shares", "samples/s", ours, parts, 0.85)


def _saved(name: str):
    """Drifting stripes with a little noise, as JPEG of about a camera frame's size."""
    path = SCRATCH / f"mixture_{name.replace(' ', '_')}"
    if not path.exists():
        cameras, state, action, _ = ROBOTS[name]
        rng, episodes = np.random.default_rng(state), 6
        y, x, colour = np.ogrid[:SIDE, : SIDE + episodes * EPISODE_LENGTH, :3]
        frames = {}
        for camera in cameras:
            scene = 128 + 100 * np.sin(x / 17 + colour) * np.cos(y / 11)
            scene = rng.normal(scene, 4).astype(np.uint8)
            frames[camera] = np.stack([scene[:, t : t + SIDE] for t in range(x.size - SIDE)])
        SCRATCH.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished")
        steps = random_steps(rng, episodes, state, action, images=frames)
        steps.save(unfinished, jpeg=90, overwrite=True)
        unfinished.rename(path)
    return path


def _many_groups() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 150, 10_000)
    steps = {"obs": rng.random((lengths.sum(), 42), np.float32)}
    episodes = jaxtraj.from_steps(steps, lengths, meta={"group": rng.permutation(10_000) % 1000})
    source = jaxtraj.StepSource(episodes)

    def indices(size: int, balance: str | None) -> Iterator[np.ndarray]:
        sampler = jaxtraj.Sampler(source, balance=balance)
        return (sampler.indices(start, start + size) for start in itertools.count(0, size))

    for size in (256, 100_000):
        rates = rates_in_turn([indices(size, "group"), indices(size, None)], size)
        work = f"Indices over 1,000 groups, {size:,} a call"
        yield Row(work, "the plain sampler", "samples/s", *rates, 0.5)

    streams = [jaxtraj.batches(source, 256, balance=balance) for balance in ("group", None)]
    work = "State batches of 256 over 1,000 groups"
    yield Row(work, "no `balance`", "samples/s", *rates_in_turn(streams, 256))


def _weighted_steps() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 150, 10_000)
    count = lengths.sum()
    steps = {
        "obs": rng.random((count, 42), np.float32),
        "action": rng.random((count, 8), np.float32),
        "score": rng.lognormal(0, 1, count).astype(np.float32),
        "phase": np.repeat(rng.integers(8, size=count // 20 + 1, dtype=np.int32), 20)[:count],
    }
    episodes = jaxtraj.from_steps(steps, lengths, meta={"group": rng.permutation(10_000) % 2})
    schedule = [(stage * 1_000_000, {0: 1, 1: 1 + stage}) for stage in range(20)]
    orders = {
        "`step_weights`": {"step_weights": "score"},
        "`balance` by a leaf": {"balance": "phase"},
        "`balance` by a leaf, and `step_weights`": {"balance": "phase", "step_weights": "score"},
        "a schedule of 20 stages": {"balance": "group", "weights": schedule},
    }
    for kind, source in (
        ("steps", jaxtraj.StepSource(episodes)),
        ("windows", jaxtraj.WindowSource(episodes, OFFSETS)),
    ):
        streams = [jaxtraj.batches(source, 256, **options) for options in ({}, *orders.values())]
        plain, *rates = rates_in_turn(streams, 256, 0.3)
        for name, rate in zip(orders, rates):
            work = f"State batches of 256 {kind} out of a million, with {name}"
            yield Row(work, "the plain order", "samples/s", rate, plain, 0.5)


if __name__ == "__main__":
    report(rows())
