"""Sources, `source.batched` and `batches` as parts of Grain pipelines."""

import functools
import json
import os
import pickle
import sys

import grain
import jax
import numpy as np
import pytest
from helpers import (
    CACHE_MODES,
    assert_all_same,
    assert_same,
    first,
    flat,
    load,
    random_trees,
    run_script,
)
from samples import write_sample

import jaxtraj

SERIAL = grain.ReadOptions(0, 0)
element_spec = grain.experimental.get_element_spec


def make_episodes(seed=0, lengths=(9, 1, 20, 7)):
    trees = random_trees(np.random.default_rng(seed), lengths)
    return jaxtraj.from_episodes(trees, meta={"task": list("abba")})


def make_source(seed=0):
    offsets, goals = {"obs": [-1, 0], "action": range(3)}, {"goal": jaxtraj.Future("obs/state")}
    return jaxtraj.WindowSource(make_episodes(seed), offsets, goals=goals)


def assert_records_are_those_of_take(source):
    for index in (*range(len(source)), -1):
        record, expected = source[index], source.take(index)
        assert_same(record, expected)
        assert list(flat(record)) == list(flat(expected))
        for leaf in flat(record).values():
            assert type(leaf) is np.ndarray and leaf.flags.c_contiguous
            leaf[...] = 0  # Fresh: neither the data nor a later record changes.
        assert_same(source[index], expected)


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize("seed", range(12))
def test_one_record_is_what_take_gives(seed):
    rng = np.random.default_rng(seed)
    episodes = make_episodes().select(["*", "goal_obs", "next_obs", "step_id", "task_id"])
    episodes = episodes.derive("text", lambda e, _: e["reward"].astype(str), keys="reward")
    if seed % 3 == 1:
        episodes = jaxtraj.concat({"a": episodes[2:], "b": make_episodes(1)[:1]}, pad=True)
    forms = [int(rng.integers(-2, 3)), range(-2, 2), rng.integers(-3, 4, 3), [0], [1, 0]]
    keys = ["obs", "action", "reward", "text", "goal_obs/state"]
    offsets = {key: forms[n] for key, n in zip(keys, rng.permutation(len(forms)))}
    pad = {key: str(rng.choice(["edge", "zero", "drop"], p=[0.45, 0.45, 0.1])) for key in keys}
    options = {"stride": 1 + seed % 2, "anchors": "flag" if seed % 4 == 3 else None}
    if seed >= 4:
        far, near = jaxtraj.Future("obs", discount=0.7), jaxtraj.Future("text", max_steps=3)
        options["goals"] = {"goal": jaxtraj.Future("obs/state"), "far": far, "a/near": near}
    assert_records_are_those_of_take(jaxtraj.WindowSource(episodes, offsets, pad=pad, **options))
    assert_records_are_those_of_take(jaxtraj.EpisodeSource(episodes))


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_one_record_in_each_cache_mode_and_after_pickling(tmp_path, cache):
    episodes = load(write_sample("maniskill.h5", tmp_path).path, cache=cache)[:1]
    source = jaxtraj.WindowSource(episodes, {"obs": [-1, 0]}, stride=3)
    assert_records_are_those_of_take(source)
    assert_same(pickle.loads(pickle.dumps(source))[1], source.take(1))
    with pytest.raises(IndexError, match="no record"):
        source[len(source)]


def test_one_record_of_arrays_in_column_order():
    values = np.asfortranarray(np.arange(60.0).reshape(5, 3, 4))
    episodes = jaxtraj.from_steps({"a": values, "b": values[:, ::2]}, [5])
    assert_records_are_those_of_take(jaxtraj.WindowSource(episodes, {"*": [-1, 0]}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"seed": 3, "shuffle": False},
        {"num_epochs": 2},
        {"num_epochs": 2, "remainder": "drop"},
        {"num_epochs": 2, "remainder": "pad", "seed": 1},
        {"balance": "task", "weights": {"a": 1, "b": 3}},
        {"pool": 2},
    ],
    ids=str,
)
def test_element_n_of_batched_is_batch_n(options):
    source = make_source()
    batched, batches = source.batched(8, **options), jaxtraj.batches(source, 8, **options)
    assert isinstance(batched, grain.MapDataset)
    expected = first(batches, 20)
    assert_all_same(first(batched, 20), expected)
    assert_all_same([batched[n] for n in range(len(expected))][::-1], expected[::-1])
    if "num_epochs" in options:
        assert len(batched) == len(batches) == len(expected)
        assert_same(batched[-1], expected[-1])
    else:
        assert len(batched) == sys.maxsize
        far = jaxtraj.batches(source, 8, start=10**12, **options)
        assert_same(batched[10**12], next(iter(far)))


def test_repeat_goes_on_with_the_next_epochs():
    source = make_source()
    repeated = source.batched(10, num_epochs=1).repeat(3).to_iter_dataset(SERIAL)
    assert [len(batch["action"]) for batch in repeated] == [10, 10, 10, 7] * 3
    [whole] = jaxtraj.batches(source, 3 * len(source), num_epochs=3)
    assert_same(jax.tree.map(lambda *leaves: np.concatenate(leaves), *repeated), whole)


def test_batched_reads_nothing_ahead_by_itself(before_reads):
    source = make_source()
    reads = []
    before_reads(lambda array, rows: reads.append(len(rows)), "memory")
    source.take(range(8))
    of_one_batch = reads.copy()
    reads.clear()
    next(iter(source.batched(8)))
    assert reads == of_one_batch != []


def test_batched_refuses_what_batches_refuses():
    source = make_source()
    for arguments, message in [
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 8, "remainder": "pda"}, "`remainder` must be one of"),
        ({"batch_size": 64, "num_epochs": 1, "remainder": "drop"}, "There is no batch"),
        ({"batch_size": 10**13}, "smaller batch size"),
    ]:
        with pytest.raises((ValueError, MemoryError), match=message):
            source.batched(**arguments)
    for batched, index in [(source.batched(8), -1), (source.batched(8, num_epochs=1), -6)]:
        with pytest.raises(IndexError, match="no batch"):
            batched[index]


def test_map_random_map_slices_and_mix():
    one, other = make_source(0).batched(8), make_source(1).batched(8, seed=1)
    assert_all_same(first(one[5::3].to_iter_dataset(SERIAL), 2), [one[5], one[8]])
    assert_all_same(one[:3].to_iter_dataset(grain.ReadOptions(2, 2)), [one[0], one[1], one[2]])
    np.testing.assert_array_equal(one.map(lambda batch: batch["goal"])[4], one[4]["goal"])

    noisy = one.random_map(lambda batch, rng: batch["reward"] + rng.random(8), seed=0)
    noise = [noisy[n] - one[n]["reward"] for n in (0, 1, 0)]
    assert (noise[0] == noise[2]).all() and (noise[0] != noise[1]).all()

    mixed = grain.MapDataset.mix([one, other], [1, 3])
    assert_all_same([mixed[n] for n in range(5)], [one[0], other[0], other[1], other[2], one[1]])


def test_grains_checkpoints(tmp_path):
    import orbax.checkpoint as ocp

    def pipeline():
        noisy = make_source().batched(8).random_map(lambda b, rng: b | {"n": rng.random()}, seed=0)
        return iter(noisy.to_iter_dataset(grain.ReadOptions(2, 2)))

    running, from_json, from_orbax = pipeline(), pipeline(), pipeline()
    first(running, 7)
    from_json.set_state(json.loads(json.dumps(running.get_state())))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=grain.checkpoint.CheckpointSave(running))
        manager.wait_until_finished()
        manager.restore(1, args=grain.checkpoint.CheckpointRestore(from_orbax))
    expected = first(running, 3)
    assert_all_same(first(from_json, 3), expected)
    assert_all_same(first(from_orbax, 3), expected)


def test_an_elastic_iterator_resumes_on_another_number_of_shards():
    batched = make_source().batched(4)

    def shard(index, count):
        options = grain.sharding.ShardOptions(index, count)
        return grain.experimental.ElasticIterator(batched, 2, options, read_options=SERIAL)

    def stacked(*numbers):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *(batched[n] for n in numbers))

    alone = shard(0, 1)
    assert_all_same(first(alone, 2), [stacked(0, 1), stacked(2, 3)])
    for index in range(2):
        resumed = shard(index, 2)
        resumed.set_state(alone.get_state())
        assert_all_same(first(resumed, 2), [stacked(4 + index), stacked(6 + index)])


@pytest.mark.slow
def test_batched_in_worker_processes(tmp_path):
    script = """
        import pickle, sys
        import grain
        from helpers import assert_all_same

        if __name__ == "__main__":
            with open(sys.argv[1], "rb") as stream:
                source, serial = pickle.load(stream)
            batched = source.batched(8, num_epochs=2, remainder="pad")
            options = grain.MultiprocessingOptions(num_workers=2)
            assert_all_same(batched.to_iter_dataset(serial).mp_prefetch(options), list(batched))
    """
    (tmp_path / "given").write_bytes(pickle.dumps((make_source(), SERIAL)))
    run_script(tmp_path, script, tmp_path / "given")


def described(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, getattr(x, "sharding", None)), tree)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"on_error": "mask"},
        {"device": "all", "num_epochs": 1, "remainder": "pad"},
        {"device": "pmap"},
        {"device": "all", "transform": lambda batch, rng: (batch["goal"], np.arange(8))},
    ],
    ids=lambda options: ",".join(options),
)
def test_the_element_spec_is_that_of_the_batches(options):
    batches = jaxtraj.batches(make_source(), 8, **options)
    assert described(element_spec(batches)) == described(next(iter(batches)))


def test_the_element_spec_reads_nothing_and_leaves_a_changing_size_open(tmp_path, count_calls):
    episodes = load(write_sample("maniskill.h5", tmp_path).path, cache="none")
    source = jaxtraj.WindowSource(episodes, {"action": range(3)})
    endless, finite = jaxtraj.batches(source, 8), jaxtraj.batches(source, 8, num_epochs=1)
    expected = described(source.take(range(8)))
    reads = count_calls(os, "preadv")
    for dataset in (endless, source.batched(8), source.batched(8)[1::2]):
        assert described(element_spec(dataset)) == expected
    for dataset in (finite, source.batched(8, num_epochs=1)):
        assert element_spec(dataset)["mask"]["action"].shape == (None, 3)
    assert not reads
    source[0]
    assert reads


@pytest.mark.slow
def test_a_step_compiles_from_the_element_spec():
    batches = jaxtraj.batches(make_source(), 8, device="all")
    step = jax.jit(lambda batch: batch["reward"].sum()).lower(element_spec(batches)).compile()
    batch = next(iter(batches))
    np.testing.assert_allclose(step(batch), np.sum(batch["reward"]), rtol=1e-6)


def test_finite_batches_have_a_length_and_endless_ones_go_without():
    source = make_source()
    for start in (0, 3, 10):
        batches = jaxtraj.batches(source, 8, num_epochs=2, start=start)
        assert batches and len(batches) == len(list(batches)) == 10 - start
        batches.set_slice(slice(1, None, 3))
        assert len(batches) == len(list(batches))

    def stop(batch, rng):
        raise ZeroDivisionError

    endless = jaxtraj.batches(source, 8, transform=stop)
    assert endless
    with pytest.raises(TypeError, match="endless"):
        len(endless)
    with pytest.raises(ZeroDivisionError):
        list(endless)
    tqdm = pytest.importorskip("tqdm").tqdm
    assert (tqdm(endless, disable=True).total, tqdm(batches, disable=True).total) == (None, 0)


def test_a_transform_of_one_argument_is_told_what_is_expected():
    def augment(batch):
        return batch

    for transform in (augment, functools.partial(augment), lambda batch, *, rng: batch):
        with pytest.raises(TypeError, match=r"function of \(batch, rng\).*lambda batch, rng"):
            jaxtraj.batches(make_source(), 8, transform=transform)
    wrapper = functools.wraps(augment)(lambda batch, rng: augment(batch))
    assert_same(
        next(iter(jaxtraj.batches(make_source(), 8, transform=wrapper))),
        make_source().batched(8)[0],
    )
