"""A goal beside one more offset of the same leaf. Run: python benchmarks/goals.py"""

from collections.abc import Iterator

import numpy as np
from grain_pipelines import state_episodes
from harness import Row, rates_in_turn, report

import jaxtraj

HISTORY, AHEAD, SECONDS = [-1, 0], 50, 0.4
GOALS = {"uniform": jaxtraj.Future("obs"), "geometric": jaxtraj.Future("obs", discount=0.98)}


def frame_episodes() -> jaxtraj.Episodes:
    rng, count, length = np.random.default_rng(0), 40, 200
    frames = rng.integers(0, 256, (count * length, 96, 96, 3), np.uint8)
    tree = {"obs": frames, "action": rng.random((count * length, 7), np.float32)}
    return jaxtraj.from_steps(tree, [length] * count)


def rows() -> Iterator[Row]:
    for data, make, size in [("state", state_episodes, 256), ("96 x 96", frame_episodes, 64)]:
        episodes, actions = make(), {"action": range(16)}
        sources = [jaxtraj.WindowSource(episodes, {"obs": [*HISTORY, AHEAD], **actions})]
        sources += [
            jaxtraj.WindowSource(episodes, {"obs": HISTORY, **actions}, goals={"goal": goal})
            for goal in GOALS.values()
        ]
        streams = [jaxtraj.batches(source, size) for source in sources]
        offset, *rates = rates_in_turn(streams, size, SECONDS)
        for kind, rate in zip(GOALS, rates):
            work = f"{data.capitalize()} windows with a {kind} goal"
            yield Row(work, "one more offset instead", "samples/s", rate, offset, target=1)


if __name__ == "__main__":
    report(rows())
