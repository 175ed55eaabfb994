"""`step_weights`, and `balance` by a leaf, against shares worked out record by record."""

import pickle

import jax
import numpy as np
import pytest

import jaxtraj
from jaxtraj import Sampler

ORDERS = [{}, {"pool": 8}, {"pool": 5, "run": 7}, {"shuffle": False}]


def episodes_of(weights, lengths, phase=None, **meta):
    steps = {"n": np.arange(len(weights), dtype=np.int32), "w": np.asarray(weights)}
    if phase is not None:
        steps["phase"] = phase
    return jaxtraj.from_steps(steps, lengths, meta=meta)


def random_source(seed):
    """Weights over six orders of magnitude, with a whole episode and many steps at 0."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(20, 60, 12)
    size = lengths.sum()
    weights = 10 ** rng.uniform(-5, 1, size) * (rng.random(size) < 0.8)
    weights[: lengths[0]] = 0
    phase = rng.choice([7, -2, 300], size, p=[0.7, 0.2, 0.1])
    episodes = episodes_of(weights.astype(np.float32), lengths, phase, kind=list("aab" * 4))
    episodes = episodes.derive(
        "is_a", lambda _, meta: np.full(meta["length"], meta["kind"] == "a"), keys=[]
    )
    if seed % 2:
        return jaxtraj.StepSource(episodes)
    return jaxtraj.WindowSource(episodes, {"is_a": [0, -3]}, pad="drop", stride=2)


def due(source, balance, weights, step_weights):
    """Each record's probability, and its group."""
    records = source.take(np.arange(len(source)))
    kinds = np.where(records["is_a"].reshape(len(source), -1)[:, 0], "a", "b")
    groups = {None: np.zeros(len(source)), "kind": kinds, "phase": records["phase"]}[balance]
    own = records["w"].astype(float) if step_weights else np.ones(len(source))
    shares = weights or dict.fromkeys(np.unique(groups).tolist(), 1)
    chances = np.zeros(len(source))
    for name, share in shares.items():
        inside = groups == name
        chances[inside] = share / sum(shares.values()) * own[inside] / own[inside].sum()
    return chances, groups


MIXTURES = [
    (None, None, "w"),
    ("kind", {"a": 1, "b": 3}, "w"),
    ("phase", None, None),
    ("phase", {7: 1, -2: 0, 300: 2}, "w"),
]


def assert_drawn_by(chances, drawn):
    counts, expected = np.bincount(drawn, minlength=len(chances)), chances * len(drawn)
    assert not counts[chances == 0].any()
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 3).all()
    is_rare = expected < 1
    assert abs((counts - expected)[is_rare].sum()) <= 5 * np.sqrt(expected[is_rare].sum())


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("balance", "weights", "step_weights"), MIXTURES)
@pytest.mark.parametrize("seed", range(2))
def test_records_come_in_proportion_and_evenly(seed, balance, weights, step_weights, order):
    source = random_source(seed)
    options = {"balance": balance, "weights": weights, "step_weights": step_weights, **order}
    sampler = Sampler(source, seed=seed, **options)
    drawn = sampler.indices(0, 120_000)
    chances, groups = due(source, balance, weights, step_weights)
    assert_drawn_by(chances, drawn)
    for name in np.unique(groups[chances > 0]):
        own = np.where(groups == name, chances, 0)
        size = np.count_nonzero(own)
        for epoch in drawn[groups[drawn] == name][: 5 * size].reshape(5, size):
            error = np.bincount(epoch, minlength=len(own)) - own / own.sum() * size
            assert np.abs(error).max() < (2 if step_weights else 1e-6)

    again = pickle.loads(pickle.dumps(sampler))._order
    np.testing.assert_array_equal(again.compute(77_001, 77_100), drawn[77_001:77_100])
    numbers = source.take(drawn[640:704])["n"]
    stream = jaxtraj.batches(source, 64, seed=seed, start=10, **options)
    np.testing.assert_array_equal(next(iter(stream))["n"], numbers)
    np.testing.assert_array_equal(source.batched(64, seed=seed, **options)[10]["n"], numbers)


@pytest.mark.parametrize(("balance", "weights", "step_weights"), [*MIXTURES, ("kind", None, None)])
def test_a_device_source_draws_in_proportion(balance, weights, step_weights):
    source = random_source(1)
    on_device = jaxtraj.DeviceSource(
        source, balance=balance, weights=weights, step_weights=step_weights
    )
    batch = jax.jit(lambda own, key: own.sample(key, 400_000))(on_device, jax.random.key(0))
    assert_drawn_by(due(source, balance, weights, step_weights)[0], np.asarray(batch["n"]))


@pytest.mark.parametrize("pool", [None, 3])
@pytest.mark.parametrize("value", [True, 0.1, 1e308, 1e-320])
def test_weights_that_are_equal_or_zero_give_a_permutation_of_the_rest(value, pool):
    is_kept = np.arange(300) % 3 > 0
    source = jaxtraj.StepSource(episodes_of(is_kept * value, [100] * 3))
    drawn = Sampler(source, step_weights="w", pool=pool).indices(0, 2000)
    assert (np.sort(drawn.reshape(10, 200)) == np.flatnonzero(is_kept)).all()


def test_one_epoch_of_a_regular_pattern_is_not_skewed():
    source = jaxtraj.StepSource(episodes_of(np.tile([1, 3], 5000), [10_000]))
    for seed in range(4):
        drawn = Sampler(source, seed=seed, step_weights="w", num_epochs=1).indices(0, 10**6)
        assert len(drawn) == 10_000
        assert (drawn % 2).mean() == pytest.approx(0.75, abs=0.02)


def test_a_weighted_pool_opens_each_episode_once_and_no_other():
    weights = np.random.default_rng(0).exponential(size=4000) * np.repeat([0.01, 1] * 50, 40)
    source = jaxtraj.StepSource(episodes_of(weights, [40] * 100))
    for epoch in Sampler(source, step_weights="w", pool=8).indices(0, 40_000).reshape(10, -1, 8):
        openings = 8 + np.count_nonzero(np.diff(epoch // 40, axis=0))
        assert openings < len(np.unique(epoch // 40)) + 8


@pytest.mark.parametrize("wrong", [-1.0, np.nan, np.inf])
def test_a_wrong_weight_is_an_error_that_says_where(wrong):
    episodes = episodes_of([1, 1, 1, wrong, 1], [2, 3])
    for make in (Sampler, jaxtraj.DeviceSource):
        with pytest.raises(ValueError, match=r"episode 'episode_1', key 'w'.* step 1 has"):
            make(jaxtraj.StepSource(episodes), step_weights="w")
    no_record_there = jaxtraj.WindowSource(episodes, {"n": 0}, stride=2)
    assert sorted(Sampler(no_record_there, step_weights="w").indices(0, 3)) == [0, 1, 2]


def test_weights_that_are_all_zero_are_an_error_unless_their_group_has_no_share():
    with pytest.raises(ValueError, match="0 for every record"):
        Sampler(jaxtraj.StepSource(episodes_of([0, 0], [2])), step_weights="w")
    source = jaxtraj.StepSource(episodes_of([0, 0, 1, 1], [2, 2], kind=["a", "b"]))
    with pytest.raises(ValueError, match=r"meta\['kind'\] is 'a'"):
        Sampler(source, balance="kind", step_weights="w")
    sampler = Sampler(source, balance="kind", weights={"a": 0, "b": 1}, step_weights="w")
    assert set(sampler.indices(0, 50)) == {2, 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_weights": np.ones(4)}, "path of a leaf"),
        ({"step_weights": "ww"}, "Did you mean 'w'"),
        ({"step_weights": "phase"}, r"one number for each step.*shape \(2,\)"),
        ({"balance": "w"}, "one bool or integer for each step"),
        ({"balance": "phases"}, "may also name a leaf: .*'phase'"),
        ({"balance": "n", "weights": {0: 1, 1: 1, 2: 1, 9: 1}}, "Missing: 3. Unknown: 9"),
    ],
)
def test_a_leaf_that_does_not_fit_is_refused(options, message):
    source = jaxtraj.StepSource(episodes_of(np.ones(4), [4], np.ones((4, 2), int)))
    with pytest.raises((TypeError, ValueError, jaxtraj.JaxtrajError), match=message):
        Sampler(source, **options)


@pytest.mark.parametrize("option", ["balance", "step_weights"])
def test_a_part_that_lacks_the_leaf_is_not_taken_for_zeros(option):
    with_leaf = episodes_of(np.ones(4), [4], np.ones(4, int))
    mixed = jaxtraj.concat({"a": with_leaf, "b": episodes_of(np.ones(4), [4])}, pad=True)
    with pytest.raises(jaxtraj.JaxtrajError, match="'b' lacks it"):
        Sampler(jaxtraj.StepSource(mixed), **{option: "phase"})
    with pytest.raises(ValueError, match="is a whole episode"):
        Sampler(jaxtraj.EpisodeSource(with_leaf), **{option: "phase"})


def test_a_meta_key_goes_before_a_leaf_and_a_bool_leaf_takes_bools():
    episodes = episodes_of(np.ones(4), [3, 1], np.array([[True], [False], [False], [False]]))
    by_leaf = Sampler(jaxtraj.StepSource(episodes), balance="phase", weights={True: 1, False: 0})
    assert set(by_leaf.indices(0, 50)) == {0}
    source = jaxtraj.StepSource(episodes.with_meta(phase=[False, True]))
    assert set(Sampler(source, balance="phase", weights={True: 1, False: 0}).indices(0, 50)) == {3}


@pytest.mark.parametrize("options", [{"step_weights": "w"}, {"balance": "w"}])
def test_a_state_is_refused_if_one_step_of_the_leaf_has_changed(options):
    def iterator(changed):
        weights = 1 + np.arange(100_000) % 2
        weights[changed] += 1
        source = jaxtraj.StepSource(episodes_of(weights, [100_000]))
        return iter(jaxtraj.batches(source, 8, **options))

    state, other = iterator([]).get_state(), iterator([4])
    assert other.get_state()["source"] == state["source"]
    with pytest.raises(ValueError, match="step weights"):
        other.set_state(state)


def test_a_subset_takes_the_weights_for_all_subtasks():
    def subtask(_, meta):
        return np.array(["reach", "reach", "lift" if meta["id"] else "push"])

    episodes = episodes_of(np.ones(6), [3, 3]).derive("subtask_id", subtask, keys=[])
    weights = {number: text == "lift" for number, text in enumerate(episodes.subtasks)}
    sampler = Sampler(jaxtraj.StepSource(episodes[1:]), balance="subtask_id", weights=weights)
    assert set(sampler.indices(0, 50)) == {2}
