"""A million segments of 100,000 episodes. Run: python benchmarks/segments.py"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import Row, in_own_process, peak_megabytes, rates_in_turn, report

import jaxtraj

EPISODES, SEGMENTS_EACH, STEPS = 100_000, 10, 100
BATCH, SECONDS, OFFSETS = 256, 0.5, {"obs": range(-1, 1), "action": range(16)}


def recording(count: int, invalid: float = 0) -> jaxtraj.Episodes:
    rng, steps = np.random.default_rng(0), count * STEPS
    tree = {
        "obs": rng.random((steps, 14), np.float32),
        "action": rng.random((steps, 7), np.float32),
    }
    if invalid:
        tree["step_valid"] = rng.random(steps) > invalid
    return jaxtraj.from_steps(tree, [STEPS] * count)


def segments_of(count: int) -> Iterator[dict[str, int]]:
    size = STEPS // SEGMENTS_EACH
    for episode in range(count):
        for start in range(0, STEPS, size):
            yield {"episode": episode, "start": start, "stop": start + size}


def cost(way: str) -> tuple[float, float]:
    """The seconds, and the megabytes beyond the recording's."""
    episodes = recording(EPISODES)
    episodes.lengths  # noqa: B018
    before, began = peak_megabytes(), time.perf_counter()
    if way == "cut":
        made = episodes.cut(segments_of(EPISODES))
    else:  # The quickest way without `cut`, which forgets where a segment comes from.
        size = STEPS // SEGMENTS_EACH
        made = jaxtraj.from_steps(episodes.steps(), [size] * EPISODES * SEGMENTS_EACH)
    assert len(made) == EPISODES * SEGMENTS_EACH
    return time.perf_counter() - began, peak_megabytes() - before


def rates(*datasets: jaxtraj.Episodes) -> list[float]:
    streams = [jaxtraj.batches(jaxtraj.WindowSource(own, OFFSETS), BATCH) for own in datasets]
    return rates_in_turn(streams, BATCH, SECONDS)


def rows() -> Iterator[Row]:
    ours, theirs = (in_own_process(Path(__file__), way) for way in ("cut", "from_steps"))
    work, against = "Cutting 100,000 episodes into a million", "`from_steps` with those lengths"
    yield Row(work, against, "s", ours[0], theirs[0])
    yield Row(work, against, "MB", ours[1], theirs[1])
    for count in (1_000, EPISODES):
        whole = recording(count)
        plain, cut = rates(whole, whole.cut(segments_of(count)))
        work = f"State windows from {count * SEGMENTS_EACH:,} segments"
        yield Row(work, "their episodes", "samples/s", cut, plain, target=0.9)
    plain, marked = rates(recording(10_000), recording(10_000, invalid=0.01))
    yield Row("State windows, 1% of steps not valid", "all valid", "samples/s", marked, plain)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(cost(sys.argv[1])))
    else:
        report(rows())
