import concurrent.futures
import gc
import itertools
import json
import subprocess
import sys
import threading

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import assert_all_same, assert_same, first, flat, random_trees, run_script

import jaxtraj


def make_source(lengths=(40, 13, 50), seed=0, **options):
    trees = random_trees(np.random.default_rng(seed), lengths)
    episodes = jaxtraj.from_episodes(trees, meta={"task": list("abb")})
    return jaxtraj.WindowSource(episodes, {"obs": [-1, 0], "action": range(3)}, **options)


@pytest.fixture(scope="module")
def source():
    return make_source()


def add_noise(batch, rng):
    return batch | {"noise": rng.random(len(batch["action"]), np.float32)}


@pytest.mark.parametrize("threads", [None, 0, 1, 16])
@pytest.mark.parametrize("order", [{"seed": 5}, {"shuffle": False}, {"balance": "task"}])
def test_batch_n_is_what_the_sampler_says(source, threads, order):
    sampler = jaxtraj.Sampler(source, num_epochs=11, **order)
    batches = jaxtraj.batches(source, 8, num_epochs=11, num_threads=threads, start=3, **order)
    expected = [source.take(sampler.indices(8 * n, 8 * n + 8)) for n in range(3, 142)]
    assert_all_same(batches, expected)
    assert len(expected[-1]["action"]) == 5


@pytest.mark.parametrize("device", [None, "all"])
def test_padding_gives_every_record_once(source, device):
    whole = flat(source.take(range(103)))
    batches = jaxtraj.batches(
        source, 16, num_epochs=1, shuffle=False, remainder="pad", device=device
    )
    joined = flat(jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches))
    assert joined.pop("mask/record").tolist() == [True] * 103 + [False] * 9
    for path, values in joined.items():
        np.testing.assert_array_equal(values[:103], whole[path])
        assert (values[103:] == (False if path.startswith("mask") else whole[path][-1])).all()


def test_remainders(source):
    def sizes(batch_size, remainder):
        steps = jaxtraj.StepSource(source.episodes)
        batches = jaxtraj.batches(steps, batch_size, num_epochs=1, remainder=remainder)
        return [(len(batch["action"]), "mask" in batch) for batch in batches]

    assert sizes(50, "keep") == [(50, False), (50, False), (3, False)]
    assert sizes(50, "drop") == [(50, False)] * 2
    assert sizes(200, "pad") == [(200, True)] and sizes(103, "pad") == [(103, True)]
    with pytest.raises(ValueError, match="103 records do not fill one of 200"):
        sizes(200, "drop")


def test_the_transforms_generator_depends_on_seed_and_batch_alone(source):
    def noise(**options):
        batches = jaxtraj.batches(source, 8, transform=add_noise, shuffle=False, **options)
        return np.array([batch["noise"] for batch in first(batches, 300)])

    drawn = noise()
    assert len(np.unique(drawn, axis=0)) == 300 and (noise(seed=1) != drawn).mean() > 0.99
    np.testing.assert_array_equal(noise(num_threads=0, start=7)[:-7], drawn[7:])
    np.testing.assert_array_equal(noise(device=jax.devices()[0]), drawn)


def test_grain_transformations_chain_on_and_keep_the_state(source):
    dataset = jaxtraj.batches(source, 4, num_epochs=1)
    assert isinstance(dataset, grain.IterDataset) and isinstance(
        iter(dataset), grain.DatasetIterator
    )
    chained = dataset.random_map(add_noise, seed=1).map(
        lambda batch: float(batch["noise"].sum() + batch["reward"].sum())
    )
    grain.experimental.assert_equal_output_after_checkpoint(chained)


def test_a_state_resumes_under_other_threads_devices_and_epochs(source):
    iterator = iter(jaxtraj.batches(source, 8, seed=2, transform=add_noise, num_epochs=9))
    first(iterator, 70)
    state = json.loads(json.dumps(iterator.get_state()))
    expected = first(iterator, 20)
    for options in ({"num_threads": 0}, {"device": "all"}, {"device": jax.devices()[3]}):
        resumed = iter(jaxtraj.batches(make_source(), 8, seed=2, transform=add_noise, **options))
        first(resumed, 3)
        resumed.set_state(state)
        assert_all_same(first(resumed, 20), expected)
    list(iterator)
    iterator.set_state(state)
    assert_all_same(first(iterator, 20), expected)


def test_resuming_far_past_four_billion_samples(source):
    iterator = iter(jaxtraj.batches(source, 64))
    iterator.set_state(iterator.get_state() | {"next_batch": 2**40})
    indices = jaxtraj.Sampler(source).indices(2**46, 2**46 + 64)
    assert_same(next(iterator), source.take(indices))
    assert iterator.get_state()["next_batch"] == 2**40 + 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda s: jaxtraj.batches(s, 4), "batch size: saved 8, now 4"),
        (lambda s: jaxtraj.batches(s, 8, seed=1), "seed"),
        (lambda s: jaxtraj.batches(s, 8, shuffle=False), "shuffle"),
        (lambda s: jaxtraj.batches(s, 8, balance="task"), "balance"),
        (lambda s: jaxtraj.batches(make_source(pad="zero"), 8), "window options"),
        (lambda s: jaxtraj.batches(make_source(seed=1), 8), "values"),
        (lambda s: jaxtraj.batches(make_source((41, 12, 50)), 8), "episodes"),
    ],
)
def test_a_state_of_another_stream_is_refused(source, other, message):
    state = iter(jaxtraj.batches(source, 8)).get_state()
    with pytest.raises(ValueError, match=f"(?s){message}.*start=0"):
        iter(other(source)).set_state(state)


@pytest.mark.parametrize(
    "change", [{"version": 99}, {"next_batch": -1}, {"next_batch": "3"}, {"every": 2}]
)
def test_a_state_that_cannot_be_read_is_refused(source, change):
    iterator = iter(jaxtraj.batches(source, 8))
    for state in (iterator.get_state() | change, {"next_index": 1}, b"{}"):
        with pytest.raises(ValueError, match="state"):
            iterator.set_state(state)


@pytest.mark.slow
def test_orbax_round_trip(source, tmp_path):
    iterator, resumed = (iter(jaxtraj.batches(source, 8, device="all")) for _ in range(2))
    first(iterator, 5)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=grain.checkpoint.CheckpointSave(iterator))
        manager.wait_until_finished()
        manager.restore(1, args=grain.checkpoint.CheckpointRestore(resumed))
    assert_all_same(first(resumed, 80), first(iterator, 80))


@pytest.mark.parametrize("device", [None, "all"])
@pytest.mark.parametrize("kind", [KeyError, StopIteration])
def test_a_readers_error_arrives_after_the_batches_before_it(source, device, kind):
    fatal = source.take(jaxtraj.Sampler(source).indices(8 * 90, 8 * 91))["reward"]

    def transform(batch, _):
        if (batch["reward"] == fatal).all():
            raise kind("the cause")
        return batch

    iterator = iter(jaxtraj.batches(source, 8, transform=transform, device=device))
    assert len(first(iterator, 90)) == 90
    for _ in range(2):
        with pytest.raises((KeyError, RuntimeError)) as caught:
            next(iterator)
        error = caught.value.__cause__ if kind is StopIteration else caught.value
        assert error.args == ("the cause",) and "batch 90" in error.__notes__[0]
    assert iterator.get_state()["next_batch"] == 90


@pytest.mark.parametrize("threads", [0, 2])
def test_an_unreadable_row_costs_only_its_own_batch_of_a_block(threads, before_reads):
    source = jaxtraj.StepSource(jaxtraj.from_steps({"a": np.arange(200)}, [200]))

    def fail(array, rows):
        if 77 in rows:
            raise jaxtraj.FormatError("damaged")

    before_reads(fail, "memory")
    iterator = iter(jaxtraj.batches(source, 2, shuffle=False, num_threads=threads))
    assert np.ravel([batch["a"] for batch in first(iterator, 38)]).tolist() == list(range(76))
    with pytest.raises(jaxtraj.FormatError, match="(?s)damaged.*batch 38"):
        next(iterator)


def test_an_integer_too_large_for_the_device_costs_only_its_own_batch_of_a_stack():
    values = np.where(np.arange(400) == 77, 2**40, 1)
    source = jaxtraj.StepSource(jaxtraj.from_steps({"a": values}, [400]))
    iterator = iter(jaxtraj.batches(source, 2, shuffle=False, device=jax.devices()[0]))
    assert len(first(iterator, 38)) == 38
    with pytest.raises(ValueError, match="(?s)'a'.*batch 38"):
        next(iterator)


def readers():
    return {thread for thread in threading.enumerate() if thread.name == "jaxtraj-reader"}


def test_leaving_the_loop_stops_the_threads(source, limits):

    limits(thread_idle_seconds=1000)
    before = readers()
    for _ in jaxtraj.batches(source, 8, num_threads=3).map(len):
        started = readers() - before
        break
    gc.collect()
    assert len(started) == 3
    for thread in started:
        thread.join(20)
        assert not thread.is_alive()


@pytest.mark.slow
def test_reading_runs_ahead_within_a_bound_in_bytes(source, limits):
    limits(prefetch_bytes=25 << 20)
    calls = []

    def inflate(batch, _):
        calls.append(1)
        return np.zeros(8 << 20, np.uint8)

    before = readers()
    iterator = iter(jaxtraj.batches(source, 2, transform=inflate, num_threads=16))
    first(iterator, 5)
    for thread in readers() - before:  # They end once they have nothing left to do.
        thread.join(20)
    assert len(calls) == 5 + 3


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "all", jax.devices()[0]])
def test_memory_is_not_reused_while_any_view_or_device_array_lives(device):
    frames = np.arange(64, dtype=np.uint8).repeat(2**16).reshape(64, -1)
    source = jaxtraj.StepSource(jaxtraj.from_steps({"frame": frames}, [64]))
    kept = []
    for number, batch in enumerate(
        itertools.islice(jaxtraj.batches(source, 40, device=device), 60)
    ):
        if number % 7 == 0:
            kept.append((number, batch["frame"] if device else batch["frame"][:, ::999].T))
    for number, values in kept:
        expected = jaxtraj.Sampler(source).indices(40 * number, 40 * number + 40)
        assert (np.asarray(values.T if device else values) == expected).all()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("ending", ["return", "interrupt"])
def test_the_interpreter_exits_though_a_reader_is_stuck(ending):
    code = """if True:
        import os, signal, sys, threading, time, numpy as np, jaxtraj
        source = jaxtraj.StepSource(jaxtraj.from_steps({"a": np.arange(99)}, [99]))
        stuck = lambda batch, _: time.sleep(1000) if batch["a"][0] else batch
        iterator = iter(jaxtraj.batches(source, 1, shuffle=False, transform=stuck, device="all"))
        next(iterator)
        if sys.argv[1] == "interrupt":
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                next(iterator)
            except KeyboardInterrupt:
                print("at batch", iterator.get_state()["next_batch"])
    """
    done = subprocess.run([sys.executable, "-c", code, ending], capture_output=True, timeout=100)
    # Beside an old JAX, importing Grain logs a line.
    noise = [line for line in done.stderr.splitlines() if not line.startswith(b"WARNING:absl:")]
    assert (done.returncode, noise) == (0, [])
    assert done.stdout == (b"at batch 1\n" if ending == "interrupt" else b"")


@pytest.mark.slow
def test_worker_processes_give_the_same_batches_and_resume(tmp_path):
    script = """
        import grain, jaxtraj, numpy as np
        from helpers import assert_same, random_trees

        def dataset(**options):
            episodes = jaxtraj.from_episodes(random_trees(np.random.default_rng(0), [200, 103]))
            noisy = lambda batch, rng: batch | {"noise": rng.random(1)}
            source = jaxtraj.StepSource(episodes)
            return jaxtraj.batches(source, 2, num_epochs=1, start=3, transform=noisy, **options)

        if __name__ == "__main__":
            in_workers = dataset().mp_prefetch(grain.MultiprocessingOptions(2))
            for stop in (0, 7):
                iterator = iter(in_workers)
                seen = [next(iterator) for _ in range(stop)]
                state = iterator.get_state()
                next(iterator)
                iterator.set_state(state)
                for found, expected in zip([*seen, *iterator], dataset(), strict=True):
                    assert_same(found, expected)
            try:
                dataset(device="all").mp_prefetch()
            except ValueError as error:
                print(error)
    """
    assert "Leave out `device`" in run_script(tmp_path, script)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 2.0}, "integer"),
        ({"remainder": "fill"}, "'pad'"),
        ({"start": 99, "num_epochs": 1}, "only 13 batches"),
        ({"transform": 3}, "function"),
        ({"transform": lambda batch, rng: None}, "returned None"),
        ({"device": "gpu"}, "'all'"),
        ({"on_error": "skip"}, "'mask'"),
    ],
)
def test_bad_arguments(source, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(iter(jaxtraj.batches(source, **{"batch_size": 8} | arguments)))
    with pytest.raises(TypeError, match=r"StepSource\(episodes\)"):
        jaxtraj.batches(source.episodes, 8)


def test_threads_that_share_an_iterator_get_each_batch_once():
    source = jaxtraj.StepSource(jaxtraj.from_steps({"n": np.arange(30_000)}, [30_000]))
    iterator = iter(jaxtraj.batches(source, 10, num_epochs=1))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        seen = [batch["n"] for part in pool.map(list, [iterator] * 3) for batch in part]
    np.testing.assert_array_equal(np.sort(np.ravel(seen)), np.arange(30_000))


def counting(count=24, **options):
    source = jaxtraj.StepSource(jaxtraj.from_steps({"n": np.arange(count)}, [count]))
    return jaxtraj.batches(source, 1, shuffle=False, num_epochs=1, **options)


def numbers(batches):
    return [int(batch["n"][0]) for batch in batches]


@pytest.mark.parametrize("device", [None, jax.devices()[0]])
@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize("host", [0, 1])
def test_a_slice_for_each_host_and_then_for_each_thread(host, stop, device):
    dataset = counting(start=3, device=device)
    dataset.set_slice(slice(host, None, 2))
    iterator = iter(grain.experimental.multithread_prefetch(dataset, 3, 1))
    seen = numbers(first(iterator, stop))
    state = iterator.get_state()
    next(iterator)
    iterator.set_state(state)
    assert seen + numbers(iterator) == numbers(dataset) == list(range(3 + host, 24, 2))


def test_a_slice_takes_its_share_of_the_state_of_what_it_was_cut_from():
    dataset, states = counting(), []
    for cut in (slice(1, None, 2), slice(2, None, 3)):
        iterator = iter(dataset)
        first(iterator, 6)
        states.append(iterator.get_state())
        dataset.set_slice(cut)
    for state, rest in zip(states, (range(6, 24)[1::2][2::3], range(24)[1::2][6:][2::3])):
        iterator = iter(dataset)
        iterator.set_state(state)
        assert numbers(iterator) == list(rest)
    for cut in (slice(0, 5), slice(None, None, -1), slice(-2, None), slice(0, None, 0)):
        with pytest.raises(ValueError, match="in turn"):
            dataset.set_slice(cut)


def test_no_worker_processes_is_no_obstacle_to_a_device():
    dataset = counting(device=jax.devices()[0]).mp_prefetch(grain.MultiprocessingOptions(0))
    assert numbers(dataset) == list(range(24))


@pytest.fixture
def waiting():
    """An iterator, the future of a `next` that is inside its transform, and the way to end that."""
    entered, release = threading.Event(), threading.Event()

    def gate(batch, _):
        entered.set()
        assert release.wait(60)
        return batch

    iterator = iter(counting(transform=gate, num_threads=1))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, iterator)
        assert entered.wait(60)
        yield iterator, pending, release
        release.set()


def test_set_state_beside_next_takes_effect_after_it(waiting):
    iterator, pending, release = waiting
    state = iterator.get_state()
    assert state["next_batch"] == 0
    threading.Timer(0.1, release.set).start()
    iterator.set_state(state | {"next_batch": 20})
    assert numbers([pending.result(60)]) == [0] and numbers(iterator) == [20, 21, 22, 23]


def test_close_ends_a_next_whose_reader_is_stuck(waiting):
    iterator, pending, _ = waiting
    iterator.close()
    for attempt in (lambda: pending.result(30), lambda: next(iterator)):
        with pytest.raises(ValueError, match="closed"):
            attempt()
    before = readers()
    iterator.start_prefetch()
    assert readers() <= before and iterator.get_state()["next_batch"] == 0


def test_a_consumer_sees_only_runs_from_the_states_that_another_thread_sets():
    iterator = iter(counting(10**6))
    state, seen, done = iterator.get_state(), [], threading.Event()

    def consume():
        while not done.is_set():
            seen.append(int(next(iterator)["n"][0]))

    starts = range(0, 400_000, 10_007)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        consumer = pool.submit(consume)
        for start in starts:
            iterator.set_state(state | {"next_batch": start})
            done.wait(0.002)
        done.set()
        consumer.result(60)
    assert seen and all(b == a + 1 or b in starts for a, b in itertools.pairwise(seen))
