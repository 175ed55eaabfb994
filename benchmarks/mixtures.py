"""What `balance` over 1,000 groups costs, beside the plain sampler."""

import itertools
from collections.abc import Iterator

import numpy as np
from harness import Row, report, samples_per_second

import jaxtraj


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 150, 10_000)
    steps = {"action": np.zeros((lengths.sum(), 1), np.float32)}
    episodes = jaxtraj.from_steps(steps, lengths, meta={"group": rng.permutation(10_000) % 1000})
    source = jaxtraj.StepSource(episodes)

    def rate(size: int, balance: str | None) -> float:
        sampler = jaxtraj.Sampler(source, balance=balance)
        return samples_per_second(
            (sampler.indices(n, n + size) for n in itertools.count(0, size)), size
        )

    for size in (256, 100_000):
        work = f"Indices over 1,000 groups, {size:,} a call"
        yield Row(
            work, "the plain sampler", "samples/s", rate(size, "group"), rate(size, None), 0.5
        )


if __name__ == "__main__":
    report(rows())
