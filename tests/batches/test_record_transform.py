"""`batches(record_transform=...)`."""

import numpy as np
import pytest
from helpers import assert_same, random_trees, stack

import jaxtraj


@pytest.fixture
def source():
    trees = random_trees(np.random.default_rng(0), [5, 9, 4])
    return jaxtraj.WindowSource(jaxtraj.from_episodes(trees), {"action": range(3)})


def edited(record, rng=None):
    record["action"] -= record["obs"]["state"][:2]
    return {"z": record["action"], "a": {"reward": float(record["reward"])}, "mask": record["mask"]}


@pytest.mark.parametrize("threads", [0, 3])
def test_results_are_stacked_in_order_and_edits_in_place_do_no_harm(source, threads):
    order = jaxtraj.Sampler(source, num_epochs=2).indices(0, 2 * len(source))
    expected = [stack(edited(source[i]) for i in order[n : n + 5]) for n in range(0, 36, 5)]
    found = list(
        jaxtraj.batches(source, 5, num_epochs=2, record_transform=edited, num_threads=threads)
    )
    assert len(found) == len(expected) and list(found[0]) == ["z", "a", "mask"]
    for batch, own in zip(found, expected):
        assert_same(batch, own)


def test_a_record_is_as_the_source_gives_it():
    steps = {"action": np.arange(4.0), "text": np.array(list("abcd"))}
    source, seen = jaxtraj.StepSource(jaxtraj.from_steps(steps, [4])), []

    def noting(record, rng):
        seen.append(record)
        return {"prompt": f"do {record['text']}"}

    [batch] = jaxtraj.batches(source, 4, shuffle=False, num_epochs=1, record_transform=noting)
    assert batch["prompt"].tolist() == ["do a", "do b", "do c", "do d"]
    for record in seen:
        own = source[int(record["action"])]
        assert_same(record, own)
        assert [type(x) for x in record.values()] == [type(x) for x in own.values()]


def draws(source, batch_size, count, **options):
    dataset = jaxtraj.batches(
        source, batch_size, record_transform=lambda _, r: r.random(), **options
    )
    return np.concatenate([batch for batch, _ in zip(dataset, range(count))]).tolist()


def test_the_generator_follows_from_the_seed_and_the_position_alone(source):
    whole = draws(source, 4, 12)
    assert len(set(whole)) == 48
    assert draws(source, 6, 8, num_threads=0) == whole
    assert draws(source, 4, 2, start=10) == whole[40:]
    assert not set(draws(source, 4, 12, seed=1)) & set(whole)


def test_it_runs_before_a_normaliser_and_the_transfer(source):
    def doubled(record, rng):
        return record | {"action": 2 * record["action"]}

    norm = jaxtraj.Normalizer.fit(source, {"action": "standard"})
    plain = next(iter(jaxtraj.batches(source, 8)))
    dataset = jaxtraj.batches(source, 8, record_transform=doubled, transform=norm, device="all")
    batch = next(iter(dataset))
    assert len(batch["action"].sharding.device_set) == 8
    np.testing.assert_allclose(batch["action"], norm(doubled(plain, None))["action"], rtol=1e-5)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda record: record, r"function of \(record, rng\)"),
        (lambda record, rng: None, "returned None"),
        (lambda record, rng: {"a": {"b": np.ones(rng.integers(9))}}, "'a/b' the shape"),
        (lambda record, rng: {"a": {str(rng.integers(9)): 1}}, "'a' the keys"),
    ],
)
def test_a_wrong_function_is_named(source, fn, message):
    with pytest.raises((TypeError, ValueError), match=f"record_transform.*{message}"):
        next(iter(jaxtraj.batches(source, 8, record_transform=fn)))
