"""`stats`, `Normalizer.fit` and `check` give the same bits on an executor, from small tasks."""

import jax
import numpy as np
import pytest
from executors import Unkind

import jaxtraj


def walks(count, seed=0, width=3):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 90, count)
    steps = [rng.normal(size=(n + 1, width)).astype("f4").cumsum(axis=0) for n in lengths]
    return jaxtraj.from_episodes([{"obs": x, "action": np.diff(x, axis=0)} for x in steps])


def assert_equal(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize("max_records", [None, 700])
@pytest.mark.parametrize("pad", ["edge", "drop"])
def test_windows_goals_and_a_random_transform_do_not_notice(pad, max_records, limits):
    limits(stats_block_bytes=1 << 11)
    windows = {"action": range(-2, 9), "obs": [0]}
    goals = {"goal": jaxtraj.Future("obs")}
    source = jaxtraj.WindowSource(walks(60), windows, pad=pad, stride=2, goals=goals)

    def noisy(batch, rng):
        return batch | {"obs": batch["obs"] + rng.normal(size=batch["obs"].shape)}

    options = {"transform": noisy, "max_records": max_records}
    found = jaxtraj.stats(source, executor=(executor := Unkind()), **options)
    assert_equal(found, jaxtraj.stats(source, **options))
    assert len(executor.sent) > 3 and "goal" in found


def test_parts_that_are_shuffled_together_fit_alike(limits):
    limits(stats_block_bytes=1 << 10)
    mixed = jaxtraj.concat({"a": walks(20), "b": walks(20, 1, width=5)}, pad=True)
    mixed = mixed[np.random.default_rng(0).permutation(40)]
    modes = {"action": "quantile", "obs": "standard"}
    found = jaxtraj.Normalizer.fit(mixed, modes, by="dataset", executor=Unkind())
    assert found == jaxtraj.Normalizer.fit(mixed, modes, by="dataset")


def test_a_task_carries_only_its_own_episodes(limits):
    limits(stats_block_bytes=1 << 14, stats_task_blocks=1)
    for work in (jaxtraj.stats, jaxtraj.check):
        sizes = []
        for count in (260, 780):
            work(walks(count), executor=(executor := Unkind()))
            sizes.append(max(map(len, executor.sent)))
        assert sizes[1] < 1.3 * sizes[0]


def test_findings_and_errors_name_the_same_episodes(monkeypatch):
    monkeypatch.setattr("jaxtraj._checks.check._TASK_EPISODES", 7)
    monkeypatch.setattr("jaxtraj._checks.check._FEWEST_SAMPLED_STEPS", 50)
    monkeypatch.setattr("jaxtraj._checks.check._SAMPLED_VALUES", 50)
    spoil = lambda episode, meta: episode["action"] * (np.nan if meta["id"] == 25 else 1)  # noqa: E731
    episodes = walks(30).derive("action", spoil, keys="action")[[*range(30), 3]]
    found = jaxtraj.check(episodes, executor=Unkind())
    assert found == jaxtraj.check(episodes) and len({own.kind for own in found}) > 1
    with pytest.raises(jaxtraj.FormatError, match="episode_25.*NaN"):
        jaxtraj.stats(episodes, executor=Unkind())


def test_what_is_no_executor_is_refused():
    with pytest.raises(TypeError, match="submit"):
        jaxtraj.stats(walks(2), executor=4)
