"""Keeping decoded rows for coming batches: the same values, fewer decodings, bounded memory."""

import gc
import json
import pickle
import re
import threading
import time
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import av
import h5py
import jax
import numpy as np
import pytest
from builders import videos
from helpers import ROOT, assert_all_same, assert_same, first
from insides import kept_rows
from samples import replay_buffer
from samples.lerobot import marks

import jaxtraj
from jaxtraj._containers.video import arrays

pytestmark = pytest.mark.filterwarnings("ignore:.* has a key frame every")

STEPS, EPISODES, SIZE = 48, 16, 48
FRAME_BYTES = SIZE * SIZE * 3
DATA_BYTES = STEPS * EPISODES * FRAME_BYTES
SMALL_BYTES = STEPS * EPISODES * 120  # The other leaves, which `max_memory` pays for too.
CAMERA = "obs/images/front"


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Each episode is one group of pictures, with B-frames."""
    encoder = videos.x264(f"keyint={STEPS}:min-keyint={STEPS}:bframes=2")
    return videos.dataset(
        tmp_path_factory.mktemp("video"), [STEPS] * EPISODES, SIZE, encoder=encoder
    )


def frames(shape):
    return np.random.default_rng(0).integers(0, 4, (*shape, SIZE, SIZE, 3), np.uint8)


@pytest.fixture(scope="module")
def gzip(tmp_path_factory):
    path = tmp_path_factory.mktemp("gzip") / "data.h5"
    with h5py.File(path, "w") as file:
        for number, own in enumerate(frames((EPISODES, STEPS))):
            file[f"traj_{number}/actions"] = np.zeros((STEPS - 1, 2), np.float32)
            chunks = (16, SIZE, SIZE, 3)
            file.create_dataset(f"traj_{number}/obs/rgb", data=own, chunks=chunks, compression=1)
    return path


@pytest.fixture(scope="module")
def zarr(tmp_path_factory):
    path, rows = tmp_path_factory.mktemp("zarr") / "data.zarr", STEPS * EPISODES
    arrays = {"img": frames((rows,)), "action": np.ones((rows, 2), np.float32)}
    replay_buffer.write_buffer(path, arrays, [STEPS] * EPISODES, chunk_rows=16)
    return path


@pytest.fixture(scope="module")
def jpeg(tmp_path_factory, gzip):
    path = tmp_path_factory.mktemp("jpeg") / "saved"
    jaxtraj.load(gzip).save(path, jpeg=90)
    return path


def loaded(path, times, **options):
    """With decoded frames that are so many `times` the room for them."""
    max_memory = int(DATA_BYTES / times) + SMALL_BYTES
    return jaxtraj.load(path, cache="low_dim", max_memory=max_memory, **options)


def decodes(source, batch_size=4, **options):
    """For each delivered row."""
    iterator = iter(jaxtraj.batches(source, batch_size, **{"num_threads": 0} | options))
    for _ in iterator:
        pass
    return iterator.timings()["rows_decoded"] / iterator.timings()["rows_delivered"]


@pytest.mark.parametrize("seed", range(16))
def test_batches_are_those_of_data_in_memory(video, gzip, zarr, jpeg, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    path, resize = (video, gzip, zarr, jpeg)[seed % 4], pick(None, {"obs": (40, 36)})
    change = pick(
        lambda episodes: episodes[:6],
        lambda episodes: jaxtraj.concat([episodes[5:8], episodes[1:3].trim(3, 5)]),
        lambda episodes: episodes[::3].subsample(2, reduce={"action": "first"}),
    )
    offsets = pick({"obs": [-1, 0]}, {"obs": [-6, 0, 3], "action": range(4)}, {"action": [0, 1]})
    options = {"seed": seed, "num_epochs": 2, "start": pick(0, 3), "remainder": pick("keep", "pad")}
    options |= pick({}, {}, {"pool": 3}, {"pool": 4, "run": 8}, {"shuffle": False})
    kept = loaded(path, pick(0.5, 6, 30, 400), resize=resize, stream=path == video and seed > 7)
    if seed > 7:  # A pool of a stream must hold its episodes.
        options = {name: value for name, value in options.items() if name not in ("pool", "run")}
    found, expected = (
        jaxtraj.batches(
            jaxtraj.WindowSource(change(each), offsets), 7, num_threads=threads, **options
        )
        for each, threads in ((kept, pick(0, 1, 4)), (jaxtraj.load(path, resize=resize), 0))
    )
    assert_all_same(found, expected)


def test_two_threads_iterate_over_a_mixture_of_segments_with_goals(video):
    def batches(load, seed, **options):
        episodes = load()
        overlapping = [{"episode": n // 2, "start": 5 * n, "stop": 5 * n + 20} for n in range(6)]
        parts = {"cut": episodes.cut(overlapping), "whole": episodes[1:4], "other": load()[2:5]}
        goals = {"goal": jaxtraj.Future("obs", max_steps=30)}
        source = jaxtraj.WindowSource(jaxtraj.concat(parts), {"obs": [-2, 0]}, goals=goals)
        return jaxtraj.batches(source, 6, seed=seed, balance="dataset", **options)

    kept = batches(lambda: loaded(video, 8), 1, num_threads=2)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda count: first(kept, count), (40, 25)))
    expected = first(batches(lambda: jaxtraj.load(video), 1, num_threads=0), 40)
    for own in found:
        assert_all_same(own, expected[: len(own)])


def test_the_headers_of_coming_videos_are_read_at_once(monkeypatch, count_calls):
    """On a mounted bucket, each takes as long as a request."""
    episodes = jaxtraj.load(ROOT / "tests/recordings/lerobot/v21_video", cache="low_dim")
    source = jaxtraj.StepSource(pickle.loads(pickle.dumps(episodes)))
    iterator = iter(jaxtraj.batches(source, 1, num_threads=0))
    next(iterator)
    read_index, both_cameras = arrays.read_index, threading.Barrier(2, timeout=20)
    monkeypatch.setattr(arrays, "read_index", lambda f: (both_cameras.wait(), read_index(f))[1])
    calls = count_calls(arrays, "read_index")
    first(iterator, 4)
    assert calls


def test_frames_show_their_records_after_a_resume_and_in_a_slice(video):
    source = jaxtraj.StepSource(loaded(video, 3))
    order = jaxtraj.Sampler(source, seed=2).indices(0, 8 * 60).reshape(60, 8)
    batches = jaxtraj.batches(source, 8, seed=2)
    iterator, resumed = iter(batches), iter(batches)
    found = first(iterator, 25)
    resumed.set_state(iterator.get_state())
    found += first(resumed, 35)
    np.testing.assert_array_equal([marks(b["obs"]["images"]["front"]) for b in found], order)
    worker = pickle.loads(pickle.dumps(batches))
    worker.set_slice(slice(1, None, 3))
    assert_all_same(first(worker, 20), found[1::3])


@pytest.mark.parametrize(("times", "most"), [(0.9, 1.2), (1.5, 1.7), (4, 3.2), (20, 10)])
def test_a_full_shuffle_decodes_by_the_share_that_fits(video, times, most):
    assert decodes(jaxtraj.StepSource(loaded(video, times)), num_epochs=2) < most


def test_without_room_each_record_is_decoded_from_its_key_frame(video):
    assert (
        decodes(
            jaxtraj.StepSource(jaxtraj.load(video, cache="low_dim", max_memory=0)[:4]),
            1,
            num_epochs=1,
        )
        > STEPS / 4
    )


@pytest.mark.parametrize("threads", [0, 3])
def test_a_pool_that_fits_decodes_each_frame_once(video, threads):
    source = jaxtraj.StepSource(loaded(video, 3.6))
    # The first batch reads for itself.
    assert decodes(source, num_epochs=2, pool=4, num_threads=threads) < 1 + 4 / (2 * EPISODES)


def test_runs_fit_where_episodes_do_not(video):
    source = jaxtraj.StepSource(loaded(video, 7))
    assert decodes(source, 8, num_epochs=1, pool=8, run=12) < 2.6


@pytest.mark.parametrize("name", ["gzip", "zarr"])
def test_compressed_chunks_are_shared(request, name):
    path = request.getfixturevalue(name)
    assert (
        decodes(
            jaxtraj.StepSource(jaxtraj.load(path, cache="low_dim", max_memory=0)[:4]),
            1,
            num_epochs=1,
        )
        > 15
    )
    assert decodes(jaxtraj.StepSource(loaded(path, 4)), num_epochs=1) < 3.2


def test_windows_share_their_images(jpeg):
    source = jaxtraj.WindowSource(loaded(jpeg, 3).select(["obs"]), {"obs": range(-3, 1)})
    assert decodes(source, num_epochs=1, pool=4) < 0.3


def test_the_next_episodes_are_decoded_while_the_open_ones_are_used(video):
    """Were they decoded when they open, the loop would stall at each turn of the pool."""
    source, ahead = jaxtraj.StepSource(loaded(video, 3.6)), []
    alone = iter(jaxtraj.batches(source, 4, pool=4, num_threads=0))
    next(alone)
    opening = alone.timings()["rows_decoded"] + 4 * STEPS
    iterator = iter(jaxtraj.batches(source, 4, pool=4, num_threads=1))
    alone.close()
    for quarter in (1, 2, 3):  # Each frees the room of an episode.
        first(iterator, STEPS // 4)
        deadline = time.monotonic() + 20
        while (decoded := iterator.timings()["rows_decoded"] - opening) < quarter * STEPS - 8:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        ahead.append(decoded)
    assert ahead[0] < 3 * STEPS


def test_the_first_batch_decodes_no_more_than_it_needs(video):
    source = jaxtraj.StepSource(loaded(video, 0.5))
    iterator = iter(jaxtraj.batches(source, 2, num_threads=0))
    steps = marks(next(iterator)["obs"]["images"]["front"]) % STEPS
    assert 2 <= iterator.timings()["rows_decoded"] <= (steps + 3).sum()


@pytest.fixture
def traced(limits):
    """The bytes of arrays and objects that were made since the test began, and are alive."""
    limits(prefetch_bytes=1)
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


def test_iterators_share_one_budget_and_give_it_back(video, traced):
    episodes, budget = loaded(video, 2), DATA_BYTES / 2
    train, validation = (
        jaxtraj.batches(jaxtraj.StepSource(part), 4, num_threads=0)
        for part in (episodes[:10], episodes[6:])
    )
    first(train, 2)
    gc.collect()
    before, peaks = traced(), []
    iterators = iter(train), iter(validation)
    for iterator in iterators * 2:
        for _ in range(80):
            next(iterator)
            peaks.append(traced() - before)
    assert 0.6 * budget < max(peaks) < 1.3 * budget  # With the order, and the chunk under way.
    for iterator in iterators:  # Each got its share.
        assert iterator.timings()["rows_decoded"] < 5 * iterator.timings()["rows_delivered"]
        iterator.close()
    assert traced() - before < 0.25 * budget


@pytest.mark.parametrize(("processes", "max_memory"), [(8, None), (1, "1TB")])
def test_kept_rows_leave_the_machine_some_memory(gzip, limits, processes, max_memory):
    """The other processes do as this one does, so all see the same free memory at the start."""
    source = jaxtraj.StepSource(jaxtraj.load(gzip, cache="low_dim", max_memory=max_memory))
    expected = first(jaxtraj.batches(jaxtraj.StepSource(jaxtraj.load(gzip)), 32), 12)
    iterator = iter(jaxtraj.batches(source, 32, num_threads=0))
    machine, used = processes * DATA_BYTES // 4, [0]

    def free():
        used.append(processes * len(kept_rows(iterator)) * FRAME_BYTES)
        return max(0, machine - used[-1])

    limits(kept_free_memory=free, fresh_memory_seconds=0, decoding_task_bytes=1)
    for batch in expected:
        assert_same(next(iterator), batch)
    assert 0.4 * machine < max(used) < (0.8 if max_memory else 1) * machine


@pytest.mark.parametrize("end", ["close", "set_state", "drop", "error"])
def test_kept_rows_are_freed_without_the_garbage_collector(gzip, before_reads, end):
    """A full collection may be hours away, and each validation would leave its rows behind."""
    iterator = iter(jaxtraj.batches(jaxtraj.StepSource(loaded(gzip, 2)), 4, num_threads=2))
    first(iterator, 3)
    rows, is_over = list(map(weakref.ref, kept_rows(iterator))), threading.Event()

    def fail(array, rows):
        if end == "error":
            raise OSError("gone")
        is_over.wait(20)

    gc.disable()
    try:
        before_reads(fail)
        if end == "error":
            with pytest.raises(OSError, match="gone") as _kept_error:
                first(iterator, 20)
        elif end == "close":
            iterator.close()
        elif end == "set_state":
            iterator.set_state(iterator.get_state())
        else:
            del iterator
        assert rows and sum(row() is not None for row in rows) <= 4  # Readers may hold one each.
    finally:
        is_over.set()
        gc.enable()


def test_it_goes_on_where_no_more_threads_may_start(gzip, monkeypatch):
    expected = first(jaxtraj.batches(jaxtraj.StepSource(jaxtraj.load(gzip)), 8, num_threads=0), 12)
    iterator = iter(jaxtraj.batches(jaxtraj.StepSource(loaded(gzip, 2)), 8, num_threads=1))
    start = threading.Thread.start

    def start_from_main(thread):
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_from_main)
    assert_all_same(first(iterator, 12), expected)


def test_stored_order_keeps_little_of_a_large_budget(video, traced):
    batches = jaxtraj.batches(
        jaxtraj.StepSource(loaded(video, 0.1)), 4, shuffle=False, num_epochs=1, num_threads=1
    )
    first(batches, 2)
    before = traced()
    assert max(traced() for _ in zip(range(150), batches)) - before < DATA_BYTES / 2


@pytest.mark.parametrize("threads", [0, 3])
def test_damage_reaches_only_the_records_that_need_it(tmp_path, threads):
    folder = videos.dataset(tmp_path, [24] * 4, SIZE, encoder=videos.x264("keyint=24:bframes=0"))
    sound = jaxtraj.StepSource(jaxtraj.load(folder))
    with av.open(str(folder / videos.VIDEO)) as container:
        packet = list(container.demux(video=0))[24 + 16]
    with (folder / videos.VIDEO).open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    source, lost = jaxtraj.StepSource(jaxtraj.load(folder, cache="low_dim")), range(40, 48)
    options = {"seed": 3, "num_epochs": 1, "num_threads": threads}
    order = jaxtraj.Sampler(source, seed=3).indices(0, 96).reshape(-1, 2)
    with pytest.warns(UserWarning, match="are masked"):
        masked = list(jaxtraj.batches(source, 2, on_error="mask", **options))
    for batch, records in zip(masked, order, strict=True):
        is_real = batch["mask"]["record"]
        np.testing.assert_array_equal(is_real, ~np.isin(records, lost))
        expected = sound.take(records[is_real])["obs"]["images"]["front"]
        np.testing.assert_array_equal(batch["obs"]["images"]["front"][is_real], expected)
    iterator, bad = (
        iter(jaxtraj.batches(source, 2, **options)),
        np.isin(order, lost).any(1).argmax(),
    )
    assert bad > 1
    for records in order[:bad]:
        assert_same(next(iterator), sound.take(records))
    with pytest.raises(jaxtraj.FormatError, match="does not decode"):
        next(iterator)


def test_timings_say_where_the_time_went(gzip):
    def slow(batch, rng):
        time.sleep(0.02)
        return batch

    source = jaxtraj.WindowSource(loaded(gzip, 2).select(["obs"])[:1], {"obs": [0, 1]})
    options = {"num_epochs": 1, "num_threads": 0, "device": jax.devices()[0], "shuffle": False}
    iterator = iter(jaxtraj.batches(source, 10, transform=slow, **options))
    assert not any(iterator.timings().values())
    list(iterator)
    timings = iterator.timings()
    assert (timings["batches"], timings["rows_delivered"]) == (5, 2 * len(source))
    with h5py.File(gzip) as file:
        stored = file["traj_0/obs/rgb"].id.get_storage_size()
    # The first batch reads the first of three chunks for itself.
    assert timings["rows_decoded"] == 4 * 16
    assert timings["bytes_fetched"] == pytest.approx(stored * 4 / 3, rel=0.05)
    assert min(timings[name] for name in ("fetch", "decode", "transfer")) > 0
    assert timings["waited"] > timings["transform"] >= 5 * 0.02


@pytest.mark.slow
def test_the_profiler_shows_the_spans(gzip, tmp_path):
    import gzip as unpack

    source = jaxtraj.StepSource(loaded(gzip, 2))
    with jax.profiler.trace(str(tmp_path), create_perfetto_trace=True):
        first(jaxtraj.batches(source, 8, transform=lambda batch, _: batch, device="all"), 3)
    (trace,) = tmp_path.rglob("perfetto_trace.json.gz")
    names = {
        e.get("name") for e in json.loads(unpack.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert {f"jaxtraj.{n}" for n in ("waited", "fetch", "decode", "transform", "transfer")} <= names


def test_the_warning_gives_remedies_that_work(video):
    source = jaxtraj.StepSource(loaded(video, 30))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        now = decodes(source, 2, num_epochs=1)
    (message,) = [str(each.message) for each in caught]
    assert f"every {STEPS} frames" in message and "jaxtraj convert" in message
    assert now == pytest.approx(float(re.search(r"about (\d+) frames", message)[1]), rel=0.4)
    figure, size = re.search(r"([\d.]+) with load\(..., max_memory='(\w+)'", message).groups()
    larger = jaxtraj.StepSource(jaxtraj.load(video, cache="low_dim", max_memory=size))
    figures = re.search(r"([\d.]+) with batches\(..., pool=(\d+), run=(\d+)", message).groups()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert decodes(larger, 2, num_epochs=1) == pytest.approx(float(figure), rel=0.4)
        found = decodes(source, 2, num_epochs=1, pool=int(figures[1]), run=int(figures[2]))
    assert found == pytest.approx(float(figures[0]), rel=0.4)
