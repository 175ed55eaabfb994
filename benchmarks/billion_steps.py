"""What the bookkeeping of a billion steps costs. The one leaf is a broadcast, with no memory."""

import gc
from collections.abc import Iterator

import numpy as np
import psutil
from harness import Row, rates_in_turn, report

import jaxtraj

EPISODE_LENGTH, BATCH_SIZE = 1000, 16_384


def built(episodes: int) -> tuple[jaxtraj.WindowSource, float]:
    """A source, and the megabytes that the process grew by."""
    before = psutil.Process().memory_info().rss
    steps = {"action": np.broadcast_to(np.float32(0), (episodes * EPISODE_LENGTH, 1))}
    data = jaxtraj.from_steps(steps, [EPISODE_LENGTH] * episodes)
    source = jaxtraj.WindowSource(data, {"action": range(16)})
    gc.collect()
    return source, (psutil.Process().memory_info().rss - before) / 1e6


def rows() -> Iterator[Row]:
    (small, small_megabytes), (large, megabytes) = built(100_000), built(1_000_000)
    work = "Memory for 10^9 steps in 10^6 episodes"
    yield Row(work, "10 x 10^8 steps", "MB", megabytes, 10 * small_megabytes)
    streams = [jaxtraj.batches(source, BATCH_SIZE, start=10**7) for source in (large, small)]
    work = "Windows of 16 from 10^9 steps, from batch 10^7 on"
    yield Row(work, "10^8 steps", "samples/s", *rates_in_turn(streams, BATCH_SIZE))


if __name__ == "__main__":
    report(rows())
