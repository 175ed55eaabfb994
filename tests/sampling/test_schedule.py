"""Shares that change during a run, and the states that fit them."""

import hashlib
import itertools
import json
import pickle
from contextlib import nullcontext

import numpy as np
import pytest

import jaxtraj
from jaxtraj import Sampler
from jaxtraj._episodes.storing import with_info

ORDERS = [{}, {"pool": 8}, {"pool": 64, "run": 5}, {"pool": 4, "step_weights": "w"}]
EVEN, ALL = {"a": 1, "b": 1}, {"a": 1, "b": 1, "c": 1}


def mixture(names, pad=True):
    """Part "a" has the numbers from 0, "b" those from 1000, and so on. "d" has gaps."""
    parts = {}
    for name in names:
        number = ord(name) - ord("a")
        lengths = 3 + (11 * np.arange(4 + 5 * number) + number) % 37
        steps = 1000 * number + np.arange(lengths.sum())
        tree = {"n": steps, "w": 1 + steps % 3, "action": np.ones((len(steps), 2), np.float32)}
        if name == "d":
            tree["step_valid"] = steps % 7 > 0
        parts[name] = jaxtraj.from_steps(tree, lengths, meta={"task": [name] * len(lengths)})
    return jaxtraj.WindowSource(jaxtraj.concat(parts, pad=pad), {"action": range(2)})


def numbers(source, count, **options):
    return source.take(Sampler(source, balance="dataset", **options).indices(0, count))["n"]


def iterator(source, weights, **options):
    return iter(jaxtraj.batches(source, 16, balance="dataset", weights=weights, **options))


@pytest.mark.parametrize("seed", range(24))
def test_each_stage_has_its_shares_and_no_record_comes_again_early(seed):
    rng, source = np.random.default_rng(seed), mixture("abc")
    order = [{}, {"pool": 1}, {"pool": 7}, {"pool": 64, "run": 5}, {"pool": 999}][seed % 5]
    firsts = [0, *np.cumsum(rng.choice([1, 17, 90, 400, 3000, 60_000], 6)).tolist()]
    shares = rng.choice([0, 0, 1, 2, 0.3], (6, 3))
    shares[shares.sum(axis=1) == 0, 1] = 1
    schedule = [(first, dict(zip("abc", own))) for first, own in zip(firsts, shares)]
    options = {"seed": seed, "shuffle": seed != 7, **order}
    drawn = numbers(source, firsts[-1], weights=schedule, **options)

    for (first, end), own in zip(itertools.pairwise(firsts), shares):
        counts = np.bincount(drawn[first:end] // 1000, minlength=3)
        assert not counts[own == 0].any()
        np.testing.assert_allclose(counts, own / own.sum() * (end - first), rtol=0.01, atol=6)
    sizes = np.bincount(source.take(np.arange(len(source)))["n"] // 1000)
    for part, size in enumerate(sizes):
        own = drawn[drawn // 1000 == part]
        for begin in range(0, len(own), size):
            assert len(set(own[begin : begin + size])) == len(own[begin : begin + size])

    # What is to come changes nothing before it.
    cut = [(first, dict.fromkeys("abc", 0) | own) for first, own in schedule[:3]]
    np.testing.assert_array_equal(
        numbers(source, firsts[3], weights=cut, **options), drawn[: firsts[3]]
    )
    again = Sampler(source, balance="dataset", weights=schedule, **options)
    again = pickle.loads(pickle.dumps(again))._order
    for first in firsts[-2:0:-1]:
        found = source.take(again.compute(first - 1, first + 1))["n"]
        np.testing.assert_array_equal(found, drawn[first - 1 : first + 1])


def test_a_pool_stays_a_pool_after_a_change_and_each_episode_keeps_to_one_host():
    episodes = jaxtraj.from_steps(
        {"n": np.arange(60_000)}, [50] * 1200, meta={"kind": [*"ab"] * 600}
    )
    schedule = [(0, {"a": 9, "b": 1}), (9999, {"a": 1, "b": 2})]
    sampler = Sampler(jaxtraj.StepSource(episodes), balance="kind", weights=schedule, pool=32)
    slots = (sampler.indices(10_016, 10_016 + 32 * 500) // 50).reshape(-1, 32)
    assert len(np.unique(slots)) < 16_000 / 50 + 2 * 33
    assert len(set(slots[:, :16].ravel()) & set(slots[:, 16:].ravel())) < 4


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("names", "pad"), [("ab", True), ("abc", True), ("abcd", False)])
def test_a_state_fits_a_schedule_that_agrees_so_far(names, pad, order):
    old = [(0, {"a": 1, "b": 3}), (100, {"a": 1, "b": 1}), (5000, {"b": 1})]
    first = iterator(mixture("ab", pad), old, **order)
    seen = [next(first)["n"] for _ in range(10)]

    source, new = mixture(names, pad), [*old[:2], (160, dict.fromkeys(names, 1) | {"a": 5})]
    resumed = iterator(source, new, **order)
    resumed.set_state(first.get_state())
    seen += [next(resumed)["n"] for _ in range(10)]
    np.testing.assert_array_equal(np.concatenate(seen), numbers(source, 320, weights=new, **order))
    assert set(np.concatenate(seen[10:]) // 1000) == set(range(len(names)))
    iterator(source, new, **order).set_state(resumed.get_state())


@pytest.mark.parametrize("old", [None, {"a": 2, "b": 2}])
def test_the_advice_for_changed_shares_works(old):
    first = iterator(mixture("ab"), old, start=10)
    source, new = mixture("abc"), {"a": 1, "b": 2, "c": 3}
    with pytest.raises(ValueError, match=r"weights=\[\(0, old\), \(160, new\)\]"):
        iterator(source, new).set_state(first.get_state())
    for same in ([(0, {"a": 1, "b": 1})], [(0, {"a": 1, "b": 1}), (50, {"a": 3, "b": 3, "c": 0})]):
        iterator(source, [*same, (160, new)]).set_state(first.get_state())


@pytest.mark.parametrize("edited", ["a", "c", "abc"])
def test_the_edits_of_a_new_part_do_not_count_but_those_of_an_old_one_do(tmp_path, edited):
    jaxtraj.from_steps({"action": np.arange(60.0)}, [20] * 3).save(tmp_path / "data")

    def source(names, operator=1):
        edits = tmp_path / "edits.jsonl"
        edits.write_text(json.dumps({"episode": "episode_1", "meta": {"operator": operator}}))
        parts = {
            n: jaxtraj.load(tmp_path / "data", edits=edits if n in edited else None) for n in names
        }
        return jaxtraj.StepSource(jaxtraj.concat(parts))

    state = iterator(source("ab"), EVEN, start=10).get_state()
    schedule = [(0, EVEN), (160, ALL)]
    iterator(source("abc"), schedule).set_state(state)
    with pytest.raises(ValueError, match="other data") if "a" in edited else nullcontext():
        iterator(source("abc", operator=2), schedule).set_state(state)


@pytest.mark.parametrize("corrected", ["c", "a", "ac"])
def test_the_corrections_of_a_new_part_do_not_count(corrected):
    def source(names, corrected):
        whole = jaxtraj.from_steps({"obs": np.arange(60.0), "action": np.ones((60, 2))}, [20] * 3)
        info = {"corrections": [{"change": "mended", "undo": None, "key": "action"}]}
        parts = {name: with_info(whole, **info) if name in corrected else whole for name in names}
        return jaxtraj.StepSource(jaxtraj.concat(parts))

    schedule = [(0, EVEN), (160, ALL)]
    resumed = iterator(source("abc", corrected), schedule)
    resumed.set_state(iterator(source("ab", corrected), EVEN, start=10).get_state())
    expected = iterator(source("abc", corrected), schedule, start=10)
    np.testing.assert_array_equal(next(resumed)["obs"], next(expected)["obs"])
    iterator(source("abc", corrected), schedule).set_state(resumed.get_state())
    with pytest.raises(ValueError, match="mended") if "a" in corrected else nullcontext():
        resumed.set_state(iterator(source("ab", ""), EVEN, start=10).get_state())


def test_shares_may_name_a_flag_that_no_step_has():
    episodes = jaxtraj.from_steps({"is_good": np.ones(9, bool)}, [9])
    sampler = Sampler(jaxtraj.StepSource(episodes), balance="is_good", weights={True: 3, False: 1})
    assert sorted(sampler.indices(0, 9)) == list(range(9))


def test_each_slice_of_a_round_takes_the_state_of_a_sibling_after_a_change():
    def host(number, weights):
        dataset = jaxtraj.batches(mixture("ab"), 16, balance="dataset", weights=weights)
        dataset.set_slice(slice(number, None, 2))
        return iter(dataset)

    schedule, saver = [(0, EVEN), (6 * 16, {"b": 1})], host(1, EVEN)
    for _ in range(3):
        next(saver)
    expected = numbers(mixture("ab"), 8 * 16, weights=schedule).reshape(8, 16)
    for number in range(2):
        resumed = host(number, schedule)
        resumed.set_state(saver.get_state())
        np.testing.assert_array_equal(next(resumed)["n"], expected[6 + number])


@pytest.mark.parametrize(
    ("names", "weights", "options"),
    [
        ("ab", [(0, EVEN), (159, {"a": 1})], {}),
        ("abc", [(0, EVEN), (159, ALL)], {}),
        ("abc", [(0, ALL), (1, EVEN)], {}),
        ("cab", [(0, EVEN), (160, ALL)], {}),
        ("abc", [(0, EVEN), (160, ALL)], {"seed": 1}),
        ("abc", [(0, EVEN), (160, ALL)], {"pool": 16}),
        ("adc", [(0, {"a": 1, "d": 1}), (160, {"c": 1})], {}),
    ],
)
def test_a_state_is_refused_if_the_past_would_differ(names, weights, options):
    state = iterator(mixture("ab"), EVEN, start=10).get_state()
    with pytest.raises(ValueError, match="other data or sampling options"):
        iterator(mixture(names), weights, **options).set_state(state)


def test_a_state_is_refused_if_the_new_part_joins_a_group_that_had_a_share():
    state = iter(jaxtraj.batches(mixture("ab"), 16, balance="w", start=10)).get_state()
    with pytest.raises(ValueError, match="other data or sampling options"):
        iter(jaxtraj.batches(mixture("abc"), 16, balance="w")).set_state(state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([], "or is a schedule"),
        ([1, 2], "or is a schedule"),
        ([(EVEN, 0)], "or is a schedule"),
        ([(5, EVEN)], "begin at 0 and rise"),
        ([(0, EVEN), (9, EVEN), (9, EVEN)], "begin at 0 and rise"),
        ([(0, EVEN), (0.5, EVEN)], r"weights\[1\]\[0\]` must be an integer"),
        ([(0, {"a": 1}), (9, {"a": 2})], "Missing: 'b'"),
        ([(0, EVEN), (9, {"bb": 2})], "Unknown: 'bb'"),
        ([(0, EVEN), (9, {"a": 0})], "all zero"),
        ([(0, EVEN), (9, {"a": -1})], "0 or more"),
        ([(n, EVEN) for n in range(101)], "may have 100"),
    ],
)
def test_a_wrong_schedule_is_refused(weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Sampler(mixture("ab"), balance="dataset", weights=weights)


def test_a_device_source_says_why_it_takes_no_schedule():
    with pytest.raises(ValueError, match="has no position"):
        jaxtraj.DeviceSource(mixture("ab"), balance="dataset", weights=[(0, EVEN), (9, {"a": 1})])


THREE_STAGES = [
    (0, {"a": 3, "b": 1}),
    (100, {"a": 1, "b": 1, "c": 2}),
    (70_001, {"b": 0.3, "c": 1}),
]


@pytest.mark.parametrize(
    ("options", "order", "fingerprint"),
    [
        ({"pool": 4, "run": 5}, "6d87b32b", "bb8fba3a"),
        ({"balance": "dataset", "pool": 8, "run": 3}, "ab9ff98d", "0116fa4a"),
        ({"step_weights": "w"}, "6add0017", "1284aa63"),
        ({"step_weights": "w", "pool": 4}, "a2bfc2f0", "6a5d266f"),
        ({"balance": "w"}, "edea9ba2", "eb9071c5"),
        ({"balance": "w", "step_weights": "n", "pool": 4, "run": 8}, "c41db755", "9f741228"),
        ({"balance": "dataset", "weights": THREE_STAGES}, "22ebbc0f", "db9df49b"),
        ({"balance": "dataset", "weights": THREE_STAGES, "pool": 16}, "98a62b54", "7c528120"),
    ],
)
def test_these_orders_and_their_states_never_change(options, order, fingerprint):
    source = mixture("abc")
    indices = Sampler(source, seed=3, **options).indices(0, 100_000)
    assert hashlib.sha256(indices.astype("<i8")).hexdigest()[:8] == order
    state = iter(jaxtraj.batches(source, 16, seed=3, start=10, **options)).get_state()
    assert state["order"][:8] == fingerprint
