"""The order of `pool=`, on arrays in memory."""

import pickle

import numpy as np
import pytest

import jaxtraj
from jaxtraj import Sampler


def source_of(lengths, groups=None):
    episodes = jaxtraj.from_steps({"action": np.zeros((sum(lengths), 1), np.float32)}, lengths)
    return jaxtraj.StepSource(episodes if groups is None else episodes.with_meta(kind=list(groups)))


def episodes_in(order, lengths):
    return np.searchsorted(np.cumsum(lengths), order, side="right")


def runs(values):
    return 1 + np.count_nonzero(np.diff(values))


def most_open(episodes):
    """The most episodes that are at once between their first and their last draw."""
    changes = np.zeros(len(episodes) + 1, int)
    np.add.at(changes, np.unique(episodes, return_index=True)[1], 1)
    np.add.at(changes, len(episodes) - np.unique(episodes[::-1], return_index=True)[1], -1)
    return changes.cumsum().max()


@pytest.mark.parametrize("seed", range(25))
def test_each_epoch_is_a_permutation_that_opens_each_episode_once(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 40, rng.integers(1, 60)).tolist()
    pool, size = int(rng.choice([1, 2, 7, 16, 64, 5000])), sum(lengths)
    order = Sampler(source_of(lengths), seed=seed, pool=pool, num_epochs=3).indices(0, 3 * size)
    for epoch in order.reshape(3, size):
        assert (np.sort(epoch) == np.arange(size)).all()
        slots = [episodes_in(epoch[slot::pool], lengths) for slot in range(min(pool, size))]
        assert all(runs(slot) == len(set(slot)) for slot in slots)
        assert sum(map(runs, slots)) < len(lengths) + pool


def test_in_order_each_slot_takes_a_stretch_of_the_records():
    order = Sampler(source_of([4, 3, 3]), pool=4, shuffle=False).indices(0, 20).tolist()
    assert order[:10] == [0, 3, 6, 8, 1, 4, 7, 9, 2, 5]
    assert order[10:] == [4, 7, 0, 2, 5, 8, 1, 3, 6, 9]  # The slots keep their positions.


def test_episodes_and_steps_are_shuffled_anew_for_each_epoch_and_seed():
    lengths = [5] * 4
    epochs = Sampler(source_of(lengths), pool=1).indices(0, 20 * 12_000).reshape(-1, 4, 5)
    for orders, kinds in ((epochs[:, :, 0] // 5, 24), (epochs[:, 0] % 5, 120)):
        counts = np.unique(orders, axis=0, return_counts=True)[1]
        assert len(counts) == kinds
        assert ((counts - counts.mean()) ** 2).sum() / counts.mean() < kinds + 6 * kinds**0.5
    assert not np.array_equal(Sampler(source_of(lengths), pool=1, seed=1).indices(0, 20), epochs[0])


def test_positions_give_the_same_however_they_are_asked_for():
    source = source_of([30, 11, 52, 9] * 10, "aabc" * 10)
    sampler = Sampler(source, pool=12, balance="kind", weights={"a": 1, "b": 0.3, "c": 0.01})
    whole = sampler.indices(0, 140_000)
    order = pickle.loads(pickle.dumps(sampler))._order
    for start, stop in ((55_000, 56_000), (139_990, 140_000), (7, 8), (0, 70_000)):
        np.testing.assert_array_equal(order.compute(start, stop), whole[start:stop])
    far = 1020 * 10**14
    assert sorted(Sampler(source, pool=12).indices(far, far + 1020)) == list(range(1020))


@pytest.mark.parametrize("pool", [1, 2, 16, 64, 1000])
@pytest.mark.parametrize("weights", [None, {"a": 10, "b": 3.3, "c": 0.05, "d": 0}])
def test_groups_get_their_shares_and_run_through_their_own_permutations(pool, weights):
    lengths, groups = [20, 3, 41, 7] * 6, "abcd" * 6
    sampler = Sampler(source_of(lengths, groups), pool=pool, balance="kind", weights=weights)
    order = sampler.indices(0, 100_000)
    of_record = np.repeat(list(groups), lengths)
    for name, weight in (weights := weights or dict.fromkeys("abcd", 1)).items():
        own, records = order[of_record[order] == name], np.flatnonzero(of_record == name)
        assert len(own) / len(order) == pytest.approx(weight / sum(weights.values()), rel=0.02)
        epochs = own[: len(own) // len(records) * len(records)].reshape(-1, len(records))
        assert (np.sort(epochs) == records).all()


def test_a_mixture_keeps_few_episodes_open_and_gives_each_host_its_mix():
    lengths, groups = [50] * 3000, "abc" * 1000
    weights = {"a": 0.6, "b": 0.3, "c": 0.1}
    sampler = Sampler(source_of(lengths, groups), pool=64, balance="kind", weights=weights)
    episodes = episodes_in(sampler.indices(0, 64 * 600), lengths)
    assert 64 <= most_open(episodes) <= 64 + 2
    hosts = episodes.reshape(-1, 2, 16).swapaxes(0, 1).reshape(2, -1)
    assert not set(hosts[0]) & set(hosts[1])
    for host in hosts:
        np.testing.assert_allclose(np.bincount(host % 3) / len(host), [0.6, 0.3, 0.1], atol=0.05)


def test_episodes_without_a_record_are_passed_over():
    episodes = source_of([9, 2, 6, 1, 7]).episodes
    with pytest.warns(UserWarning, match="give no record"):
        source = jaxtraj.WindowSource(episodes, {"action": range(3)}, pad="drop", stride=2)
    assert sorted(Sampler(source, pool=2, num_epochs=1).indices(0, 99)) == list(range(len(source)))


def test_the_order_never_changes():
    source = source_of([5, 9, 4, 12, 7, 300], "aabbcc")
    plain = Sampler(source, seed=3, pool=4)
    mixed = Sampler(source, seed=3, pool=4, balance="kind", weights={"a": 5, "b": 2, "c": 3})
    assert plain.indices(0, 10).tolist() == [9, 288, 323, 240, 6, 156, 171, 291, 10, 298]
    assert plain.indices(10**12, 10**12 + 6).tolist() == [266, 175, 68, 292, 168, 251]
    assert mixed.indices(0, 10).tolist() == [9, 19, 5, 151, 6, 24, 7, 273, 10, 20]
    assert mixed.indices(10**12, 10**12 + 6).tolist() == [6, 27, 0, 68, 10, 242]
    assert (plain._order.fingerprint(), mixed._order.fingerprint()) == (
        "bab77ce3956d6e73560551e77fcdf093",
        "d512a338b6547a984165f00fc986fe74",
    )
    assert repr(plain) == "Sampler(records=337, seed=3, shuffle=True, num_epochs=None, pool=4)"


def test_another_pool_is_another_order():
    source = source_of([5, 9])
    assert len({Sampler(source, pool=pool)._order.fingerprint() for pool in (None, 2, 4)}) == 3


@pytest.mark.parametrize("pool", [0, -4, 2.5, "64", 2**21])
def test_a_pool_is_a_count(pool):
    with pytest.raises((TypeError, ValueError), match="pool"):
        Sampler(source_of([5]), pool=pool)


def test_a_pool_needs_episodes():
    with pytest.raises(TypeError, match="`pool` takes a StepSource"):
        Sampler(range(9), pool=2)


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize("seed", range(40))
def test_with_run_a_slot_draws_one_stretch_of_steps_after_another(seed):
    rng = np.random.default_rng(seed)
    lengths = [*rng.integers(1, 90, rng.integers(1, 12)).tolist(), 80]
    steps = {
        "t": np.concatenate([np.arange(length) for length in lengths]),
        "episode": np.repeat(np.arange(len(lengths)), lengths),
        "keep": rng.random(sum(lengths)) < 0.7,
    }
    source = jaxtraj.WindowSource(
        jaxtraj.from_steps(steps, lengths),
        {"keep": range(-int(rng.integers(9)), 3)},
        pad=str(rng.choice(["edge", "drop"])),
        stride=int(rng.choice([1, 1, 3, 7])),
        anchors="keep" if seed % 3 == 0 else None,
    )
    pool, run, size = int(rng.choice([1, 4, 16])), int(rng.choice([1, 2, 5, 16, 500])), len(source)
    records = source.take(np.arange(size))
    stretch_of = records["episode"] * 100 + records["t"] // run
    order = Sampler(source, seed=seed, pool=pool, run=run).indices(0, 2 * size)
    for epoch in order.reshape(2, size):
        assert (np.sort(epoch) == np.arange(size)).all()
        slots = [stretch_of[epoch[slot::pool]] for slot in range(min(pool, size))]
        assert all(runs(slot) == len(set(slot)) for slot in slots)
        assert sum(map(runs, slots)) < len(set(stretch_of)) + pool


def test_the_stretches_of_an_episode_come_apart_and_windows_reach_past_them():
    episodes = jaxtraj.from_steps({"t": np.arange(4000)}, [2000, 2000])
    source = jaxtraj.WindowSource(episodes, {"t": range(30)})
    order = Sampler(source, pool=1, run=10).indices(0, 4000)
    assert runs(order // 2000) > 150
    for made in (
        jaxtraj.batches(source, 4000, pool=1, run=10),
        source.batched(4000, pool=1, run=10),
    ):
        ends = order // 2000 * 2000 + 1999
        np.testing.assert_array_equal(next(iter(made))["t"][:, -1], np.minimum(order + 29, ends))


def test_another_run_is_another_order():
    source = source_of([5, 9])
    assert len({Sampler(source, pool=2, run=run)._order.fingerprint() for run in (None, 2, 3)}) == 3


@pytest.mark.parametrize("options", [{"run": 8}, {"run": 0, "pool": 2}, {"run": 2.5, "pool": 2}])
def test_a_run_is_a_count_and_needs_a_pool(options):
    with pytest.raises((TypeError, ValueError), match="`run`"):
        Sampler(source_of([5]), **options)
