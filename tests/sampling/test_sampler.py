import itertools
import pickle
import sys

import numpy as np
import pytest

import jaxtraj
from jaxtraj import Sampler


def chi_square_score(counts):
    """How many standard deviations the counts are from being uniform."""
    freedom = len(counts) - 1
    return (((counts - counts.mean()) ** 2).sum() / counts.mean() - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize("sizes", [range(1, 70), [255, 256, 257, 1000, 65_536, 65_537, 262_145]])
def test_each_epoch_is_a_permutation(sizes):
    for size in sizes:
        epochs = Sampler(range(size), seed=size, num_epochs=3).indices(0, 3 * size).reshape(3, size)
        assert (np.sort(epochs) == np.arange(size)).all()
        assert size < 9 or len({tuple(epoch) for epoch in epochs}) == 3


@pytest.mark.parametrize("size", [2**24 + 1, 2**32 + 5, 10**12, 2**43])
def test_huge_datasets_need_no_memory_and_give_no_repeat(size):
    indices = Sampler(range(size)).indices(size - 100_000, size)
    assert len(np.unique(indices)) == 100_000 and 0 <= indices.min() <= indices.max() < size
    assert chi_square_score(np.bincount((indices / size * 100).astype(int))) < 4


@pytest.mark.parametrize("size", [3, 4, 5])
def test_every_order_of_a_small_dataset_is_as_likely(size):
    epochs = Sampler(range(size)).indices(0, 20_000 * size).reshape(-1, size)
    counts = np.unique(epochs @ size ** np.arange(size), return_counts=True)[1]
    assert len(counts) == len(list(itertools.permutations(range(size))))
    assert chi_square_score(counts) < 4


@pytest.mark.parametrize("size", [17, 257, 7720, 65_537])
def test_neighbours_in_the_stream_are_unrelated(size):
    epochs = Sampler(range(size)).indices(0, size * (3 + 300_000 // size)).reshape(-1, size)
    for lag in (1, 2, 16):
        gaps = (epochs[:, lag:] - epochs[:, :-lag]) % size
        assert chi_square_score(np.bincount(gaps.ravel(), minlength=size)[1:]) < 4


def test_seeds_and_epochs_are_independent():
    orders = [Sampler(range(50), seed=seed).indices(0, 150) for seed in (0, 1, 2, 2**32, 2**64 - 1)]
    assert len({tuple(epoch) for order in orders for epoch in order.reshape(3, 50)}) == 15


def test_positions_give_the_same_however_they_are_asked_for():
    sampler = Sampler(range(1001), seed=4, num_epochs=70)
    whole = sampler.indices(0, 10**9)
    assert len(whole) == len(sampler) == 70_070
    copy = pickle.loads(pickle.dumps(sampler))
    for start, stop in ((69_000, 80_000), (32_760, 32_770), (5, 5), (999, 1003)):
        np.testing.assert_array_equal(copy.indices(start, stop), whole[start:stop])
    sampler.indices(0, 10)[:] = -1
    assert (sampler[3].index, sampler[3].record_key) == (3, whole[3])
    assert sampler[3].rng.random() == copy[3].rng.random() != sampler[4].rng.random()
    with pytest.raises(IndexError):
        sampler[70_070]


def test_in_order_and_for_ever():
    sampler = Sampler(range(3), shuffle=False)
    assert len(sampler) == sys.maxsize
    assert sampler.indices(3 * 2**40 + 1, 3 * 2**40 + 5).tolist() == [1, 2, 0, 1]


def grouped(lengths, groups):
    """A source, and the group of each of its records."""
    episodes = jaxtraj.from_steps({"action": np.zeros(sum(lengths))}, lengths, meta={"g": groups})
    return jaxtraj.StepSource(episodes), np.repeat(groups, lengths)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    "weights", [None, {"a": 1, "b": 2.5, "c": 0.5}, {"a": 0, "b": 1, "c": np.pi}]
)
def test_mixtures_have_their_shares_and_run_through_permutations(weights, shuffle):
    source, groups = grouped([300, 1, 7, 40, 200], ["a", "b", "c", "c", "a"])
    sampler = Sampler(source, seed=3, balance="g", weights=weights, shuffle=shuffle)
    indices = sampler.indices(0, 130_000)
    weights = weights or dict.fromkeys("abc", 1)
    for name, weight in weights.items():
        share, chosen = weight / sum(weights.values()), groups[indices] == name
        assert abs(chosen.mean() - share) < 1e-4
        assert abs(chosen[:256].sum() - 256 * share) <= 2
        members = np.flatnonzero(groups == name)
        drawn = indices[chosen]
        epochs = drawn[: len(drawn) - len(drawn) % len(members)].reshape(-1, len(members))
        assert (np.sort(epochs) == members).all()
        if weight and len(members) > 1:
            assert len(np.unique(epochs, axis=0)) == (len(epochs) if shuffle else 1)
    np.testing.assert_array_equal(sampler.indices(55_000, 66_000), indices[55_000:66_000])


def test_every_host_sees_the_mixture_however_it_takes_its_rows():
    source, groups = grouped([90, 10], [0, 1])
    drawn = groups[Sampler(source, balance="g").indices(2**40, 2**40 + 16_384)]
    for hosts in (2, 4, 8):
        for rows in (drawn.reshape(-1, hosts).T, drawn.reshape(-1, hosts, 4).swapaxes(0, 1)):
            assert np.abs(rows.reshape(hosts, -1).mean(axis=1) - 0.5).max() < 0.04


def test_a_thousand_groups():
    rng = np.random.default_rng(0)
    source, groups = grouped(rng.integers(1, 30, 3000), rng.permutation(3000) % 1000)
    sampler = Sampler(source, balance="g", num_epochs=2)
    assert len(sampler) == 2 * len(source)
    assert set(np.bincount(groups[sampler.indices(0, 70_000)])) == {70}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": -1}, "at least 0"),
        ({"seed": 1.5}, "integer"),
        ({"num_epochs": 0}, "at least 1"),
        ({"weights": {0: 1}}, "needs `balance`"),
        ({"balance": "h"}, "meta key 'h'.*'g'"),
        ({"balance": "task"}, "None for every episode"),
        ({"balance": "g", "weights": {0: 1}}, "Missing: 1"),
        ({"balance": "g", "weights": {0: 1, 1: 1, 2: 1}}, "Unknown: 2"),
        ({"balance": "g", "weights": {0: 1, 1: -1}}, "0 or more"),
        ({"balance": "g", "weights": {0: 1, 1: float("nan")}}, "0 or more"),
        ({"balance": "g", "weights": {0: 0, 1: 0}}, "all zero"),
        ({"balance": "g", "weights": {0: 1, 1: 1e-9}}, "one in a million"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sampler(grouped([2, 3], [0, 1])[0], **arguments)


def test_weights_for_all_tasks_serve_a_subset_that_lacks_one():
    episodes = jaxtraj.from_steps({"a": np.zeros(3)}, [1, 1, 1], meta={"task": ["a", "b", "c"]})
    weights = {"a": 3, "b": 1, "c": 5}
    sampler = Sampler(jaxtraj.StepSource(episodes[:2]), balance="task", weights=weights)
    assert np.bincount(sampler.indices(0, 400)).tolist() == [300, 100]
