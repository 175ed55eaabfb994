"""What `balance` over 1,000 groups costs, beside the plain sampler."""

import itertools
from collections.abc import Iterator

import numpy as np
from harness import Row, rates_in_turn, report

import jaxtraj


def rows() -> Iterator[Row]:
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


if __name__ == "__main__":
    report(rows())
