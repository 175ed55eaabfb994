"""Sources in stock Grain, beside one written by hand. Run: python benchmarks/grain_pipelines.py"""

import itertools
from collections.abc import Iterator
from typing import Any

import grain
import numpy as np
from harness import Row, rates_in_turn, report
from limits import RowSource

import jaxtraj

EPISODES, LENGTH, BATCH_SIZE, SECONDS = 1000, 200, 256, 0.3
OFFSETS = {"obs": np.arange(-1, 1), "action": np.arange(16)}
SERIAL = grain.ReadOptions(0, 0)


def state_episodes() -> jaxtraj.Episodes:
    rng, steps = np.random.default_rng(0), EPISODES * LENGTH
    tree = {
        "obs": rng.random((steps, 42), np.float32),
        "action": rng.random((steps, 7), np.float32),
    }
    return jaxtraj.from_steps(tree, [LENGTH] * EPISODES)


class Windows:
    """The window source that one would write for Grain by hand. It makes no masks."""

    def __init__(self, episodes: jaxtraj.Episodes) -> None:
        self._steps, ends = episodes.steps(), np.cumsum(episodes.lengths)
        self._first = np.repeat(ends - episodes.lengths, episodes.lengths)
        self._last = np.repeat(ends - 1, episodes.lengths)

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, i: int) -> dict[str, np.ndarray]:
        first, last = self._first[i], self._last[i]
        return {
            key: self._steps[key][np.minimum(np.maximum(i + offsets, first), last)]
            for key, offsets in OFFSETS.items()
        }


def one_by_one(source: Any) -> Iterator[Any]:
    indices = np.random.default_rng(0).permutation(len(source)).tolist()
    return map(source.__getitem__, itertools.cycle(indices))


def through_grain(source: Any) -> Any:
    records = grain.MapDataset.source(source).shuffle(0).repeat()
    return records.batch(BATCH_SIZE).to_iter_dataset(SERIAL)


def rows() -> Iterator[Row]:
    episodes = state_episodes()
    windows, by_hand = jaxtraj.WindowSource(episodes, OFFSETS), Windows(episodes)
    for index, key in itertools.product((0, 100, LENGTH - 3), OFFSETS):
        np.testing.assert_array_equal(windows[index][key], by_hand[index][key])

    against = "a NumPy source of five lines"
    rates = rates_in_turn([one_by_one(windows), one_by_one(by_hand)], 1, SECONDS)
    yield Row("`source[i]`, state windows", against, "samples/s", *rates, target=0.6)

    steps = [jaxtraj.StepSource(episodes), RowSource(episodes.steps(), episodes.num_steps)]
    rates = rates_in_turn(list(map(through_grain, steps)), BATCH_SIZE, SECONDS)
    yield Row("`source[i]` in Grain, state steps", against, "samples/s", *rates, target=0.6)

    batched = windows.batched(BATCH_SIZE).to_iter_dataset(SERIAL)
    streams = [batched, through_grain(windows), through_grain(by_hand)]
    whole, ours, theirs = rates_in_turn(streams, BATCH_SIZE, SECONDS)
    yield Row("`source[i]` in Grain, state windows", against, "samples/s", ours, theirs, target=0.6)
    work = "`source.batched` in Grain, state windows"
    yield Row(
        work, "Grain by record, the quicker source", "samples/s", whole, max(ours, theirs), 50
    )


if __name__ == "__main__":
    report(rows())
