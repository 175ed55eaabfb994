"""`stream=True`: from a server on loopback, against the same files read locally."""

import contextlib
import itertools
import json
import os
import pickle
import re
import shutil
import threading
import time

import av
import huggingface_hub
import jax
import numpy as np
import pytest
from insides import forget_cached
from samples import lerobot, rlds
from stand_in import TOKEN

import jaxtraj
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._batches import pool as pool_module
from jaxtraj._batches.stream import Stream
from jaxtraj._io.remote.store import MAX_IN_FLIGHT

EPISODES = 40
KINDS = {
    "rlds": None,
    "v3": ("v3.0", "h264"),
    "v3_av1": ("v3.0", "av1"),
    "v2": ("v2.1", "h264"),
    "v3_images": ("v3.0", "image"),
    "v2_images": ("v2.1", "image"),
    "saved_jpeg": None,
    "saved_raw": None,
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Writes a dataset of each kind once."""
    folder = tmp_path_factory.mktemp("streamed")

    def write(kind):
        rng, path = np.random.default_rng(0), folder / kind
        lengths = rng.integers(6, 14, EPISODES).tolist()
        if path.exists():
            return path
        if kind == "rlds":
            episodes = [rlds.stored_episode(rng, n, at) for at, n in enumerate(lengths)]
            shards = [episodes[first : first + 5] for first in range(0, EPISODES, 5)]
            rlds.write_dataset(folder, rlds.FEATURES, {"train": shards}, version=kind)
        elif kind.startswith("saved"):
            jaxtraj.load(write("v3")).save(path, jpeg=90 if kind == "saved_jpeg" else None)
        else:
            episodes = lerobot.stored_episodes(rng, lengths)
            lerobot.write_dataset(path, episodes, *KINDS[kind], per_file=20)
        return path

    return write


@pytest.fixture
def load(written, server, tmp_path):
    """`load(kind)` streams a copy from the hub, and `load(kind, local=True)` is the reference."""

    def load(kind, local=False, **options):
        if not (tmp_path / kind).exists():
            shutil.copytree(written(kind), tmp_path / kind)
        if local:
            return jaxtraj.load(tmp_path / kind, **options)
        options = {"stream": True, "storage_options": server.options, **options}
        return jaxtraj.load(server.hub(kind), **options)

    return load


@pytest.fixture
def pins(monkeypatch):
    """Notes the cache, and how much it has, after each time that something is pinned."""
    seen, pin = [], ChunkCache.pin

    def note(cache, *arguments):
        is_pinned = pin(cache, *arguments)
        seen.append((cache, cache.nbytes))
        return is_pinned

    for thread in threading.enumerate():
        if thread.name == "jaxtraj-reader":  # An earlier test's last fetch would be counted.
            thread.join(5)
    monkeypatch.setattr(ChunkCache, "pin", note)
    return seen


def first(dataset, count=None):
    with contextlib.closing(iter(dataset)) as iterator:
        return list(itertools.islice(iterator, count))


def steps(episodes, size=8, count=None, **options):
    options = {"pool": 8, "num_epochs": 1, **options}
    return first(jaxtraj.batches(jaxtraj.StepSource(episodes), size, **options), count)


def assert_same(ours, theirs):
    assert len(ours) == len(theirs) > 0
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def stored_bytes(folder, pattern):
    return sum(path.stat().st_size for path in folder.rglob(pattern))


@pytest.mark.parametrize("kind", KINDS)
def test_streamed_batches_are_the_local_ones_for_a_request_an_episode(load, server, kind):
    remote = load(kind)
    server.counts()
    assert_same(steps(remote), steps(load(kind, local=True)))
    # A record; each camera's span; or its part of two row groups. Headers come on top.
    each = {"rlds": 1, "v3_images": 5, "v2_images": 6}.get(kind, 2)
    assert server.counts()["file"] <= each * EPISODES + 16 * (kind != "rlds")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rlds", "v3"])
def test_downloaded_and_streamed_from_a_disk_they_are_the_same_too(load, kind, pins):
    expected = steps(load(kind, local=True))
    assert not pins
    assert_same(steps(load(kind, local=True, stream=True)), expected)
    assert pins
    assert_same(steps(load(kind, stream=False)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rlds", "v3"])
def test_a_state_goes_from_local_to_streamed_and_fetches_only_what_is_open(load, server, kind):
    def dataset(**options):
        return jaxtraj.batches(jaxtraj.StepSource(load(kind, **options)), 4, pool=4, seed=5)

    with contextlib.closing(iter(dataset(local=True))) as local:
        list(itertools.islice(local, 85))
        state = json.loads(json.dumps(local.get_state()))
        expected = list(itertools.islice(local, 20))  # Into the second epoch.
    with contextlib.closing(iter(dataset())) as streamed:
        next(streamed)
        streamed.set_state(state)
        assert_same(list(itertools.islice(streamed, 20)), expected)


@pytest.mark.slow
def test_each_host_fetches_only_its_own_slots(load, server, tmp_path, monkeypatch):
    expected, fetched = steps(load("rlds", local=True), 4, pool=4, remainder="drop"), []
    for rows in (np.arange(2), np.arange(2, 4)):
        monkeypatch.setattr(Stream, "_rows_held", lambda self, size, rows=rows: rows)
        remote = load("rlds")
        server.counts()
        own = jax.tree.map(lambda leaf, rows=rows: leaf[rows], expected)
        assert_same(steps(remote, 4, pool=4, remainder="drop"), own)
        fetched.append(server.counts())
    assert sum(counts["file"] for counts in fetched) <= EPISODES + 1  # One is cut between them.
    assert sum(c["bytes"] for c in fetched) < 1.05 * stored_bytes(tmp_path, "*.tfrecord-*")
    with pytest.raises(ValueError, match=r"several hosts.*pool=8"):
        steps(remote, 4, pool=10)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rlds", "v3_av1", "v2"])
@pytest.mark.parametrize("threads", [0, 3])
def test_what_is_held_stays_within_max_memory(load, server, tmp_path, pins, kind, threads):
    expected = steps(load(kind, local=True), 4, pool=4, num_epochs=2)
    whole = stored_bytes(tmp_path, "*.tfrecord-*" if kind == "rlds" else "*.mp4")
    remote = load(kind, max_memory=whole // 4)
    server.counts()
    pins.clear()
    assert_same(steps(remote, 4, pool=4, num_epochs=2, num_threads=threads), expected)
    [cache] = {cache for cache, _ in pins}
    assert whole // 8 < max(nbytes for _, nbytes in pins) <= whole // 4
    assert server.counts()["bytes"] < 2 * 1.25 * whole  # Cut episodes, and shared key frames.
    assert cache.nbytes == 0


@pytest.mark.slow
def test_a_pool_that_cannot_fit_gives_one_that_does(load, tmp_path):
    expected = load("rlds", local=True)
    remote = load("rlds", max_memory=stored_bytes(tmp_path, "*.tfrecord-*") // 3)
    with pytest.raises(MemoryError, match="pool=32 keeps 32") as caught:
        steps(remote, 4, pool=32)
    pool, needed = map(int, re.search(r"Use pool=(\d+).*=([\d_]+)", str(caught.value)).groups())
    assert pool == 8
    assert_same(steps(remote, 4, pool=pool), steps(expected, 4, pool=pool))
    assert_same(steps(load("rlds", max_memory=needed), 4, pool=32), steps(expected, 4, pool=32))
    with pytest.raises(MemoryError, match="load with max_memory="):
        steps(load("rlds", max_memory=1000), 1, pool=1)


def test_a_cache_that_is_fuller_than_the_pool_expects_stalls_no_batch(load, monkeypatch):
    """As with few key frames, where a short episode keeps the whole range of a long one."""
    expected = steps(load("v3", local=True), count=4)
    monkeypatch.setattr(ChunkCache, "pin", lambda *arguments: False)
    source = jaxtraj.StepSource(load("v3", local=True, stream=True))
    found = []
    with contextlib.closing(iter(jaxtraj.batches(source, 8, pool=8, num_epochs=1))) as iterator:
        batches = itertools.islice(iterator, 4)
        reader = threading.Thread(target=found.extend, args=[batches], daemon=True)
        reader.start()
        reader.join(60)
    assert_same(found, expected)


@pytest.mark.slow
def test_episodes_that_outgrow_the_budget_cost_time_and_no_batch(load, monkeypatch):
    plan = pool_module.PoolPlan(budget=250_000, open_episodes=8, episode_bytes=1)
    expected = steps(load("rlds", local=True), count=12)
    monkeypatch.setattr(Stream, "pool_plan", plan)
    with pytest.warns(UserWarning, match="Raise `max_memory`") as warnings:
        assert_same(steps(load("rlds"), count=12), expected)
    assert len(warnings) == 1


@pytest.mark.slow
def test_shuffling_whole_records_needs_a_pool(load):
    source = jaxtraj.StepSource(load("rlds"))
    for shuffle in (jaxtraj.Sampler, lambda source: jaxtraj.batches(source, 8)):
        with pytest.raises(
            ValueError, match=r"would fetch [0-9.]+ kB for each, to use .*Pass pool=32"
        ):
            shuffle(source)
    assert_same(steps(source.episodes, pool=32), steps(load("rlds", local=True), pool=32))
    in_order = {"pool": None, "shuffle": False}
    assert_same(steps(source.episodes, **in_order), steps(load("rlds", local=True), **in_order))
    assert steps(source.episodes.select(["action"]), pool=None)
    assert steps(load("rlds", local=True, stream=True), pool=None)


@pytest.mark.slow
def test_a_mixture_of_views_is_fetched_ahead_too(load, server, count_calls):
    def mixture(local):
        records = load("rlds", local, keys=["obs/image", "obs/state", "action"])
        videos = load(
            "v3",
            local,
            keys=["obs/image", "obs/state", "action"],
            rename={"obs/image": "obs/images/front"},
            resize={"obs/image": (48, 40)},
        )
        parts = {
            "records": records[::2].map({"obs/image": lambda frames: frames[:, ::-1]}),
            "videos": videos.trim(start=1).subsample(2, reduce={"action": "first"}),
            "blind": load("v2", True, keys=["obs/state", "action"]),
        }
        mixed = jaxtraj.concat(parts, pad=True)
        goals = {"goal": jaxtraj.Future("obs/image")}
        source = jaxtraj.WindowSource(mixed, {"obs": (-1, 0), "action": range(3)}, goals=goals)
        weights = {"records": 2, "videos": 3, "blind": 1}
        return jaxtraj.batches(source, 8, pool=8, balance="dataset", weights=weights)

    expected, streamed = first(mixture(True), 40), mixture(False)
    forget_cached()
    fetched_late = count_calls(StreamedArray, "fetched")
    assert_same(first(streamed, 40), expected)
    assert not fetched_late


@pytest.mark.slow
@pytest.mark.parametrize("run", [None, 4])
def test_two_hosts_stream_under_a_schedule_and_one_resumes(load, monkeypatch, count_calls, run):
    def scheduled(local):
        keys = ["obs/image", "obs/state", "action"]
        parts = {
            "blind": load("v2", True, keys=keys[1:]),
            "records": load("rlds", local, keys=keys),
        }
        source = jaxtraj.StepSource(jaxtraj.concat(parts, pad=True))
        # Nothing is streamed at first, and the shares change in the middle of a batch.
        weights = [(0, {"blind": 1}), (20, {"blind": 1, "records": 3}), (150, {"records": 1})]
        return iter(jaxtraj.batches(source, 8, pool=8, run=run, balance="dataset", weights=weights))

    expected = first(scheduled(True), 40)
    fetched_late = count_calls(StreamedArray, "fetched")
    for rows in (np.arange(4), np.arange(4, 8)):
        with monkeypatch.context() as patch:
            patch.setattr(Stream, "_rows_held", lambda self, size, rows=rows: rows)
            host = scheduled(False)
            forget_cached()
            fetched_late.clear()
            own = jax.tree.map(lambda leaf, rows=rows: leaf[rows], expected[:12])
            assert_same(first(host, 12), own)
            assert not fetched_late
    alone = scheduled(False)
    alone.set_state(host.get_state())
    assert_same(first(alone, 28), expected[12:])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rlds", "v3", "v2_images"])
def test_other_reads_make_few_requests_too(load, server, kind):
    remote, local = load(kind), load(kind, local=True)
    server.counts()
    assert_same([remote[7]], [local[7]])
    assert server.counts()["file"] <= (1 if kind == "rlds" else 8)
    source = pickle.loads(pickle.dumps(jaxtraj.StepSource(remote[3:])))
    picks = np.random.default_rng(0).integers(0, len(source), 50)
    assert_same([source.take(picks)], [jaxtraj.StepSource(local[3:]).take(picks)])


@pytest.mark.slow
def test_a_pickled_stream_fetches_for_itself(load, server):
    dataset = jaxtraj.batches(jaxtraj.StepSource(load("rlds")[::2]), 4, pool=4, num_epochs=1)
    server.counts()
    assert_same(
        first(pickle.loads(pickle.dumps(dataset))), steps(load("rlds", True)[::2], 4, pool=4)
    )
    assert server.counts()["file"] == EPISODES // 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rlds", "v3"])
def test_passing_faults_change_no_batch(load, server, kind, limits):
    limits(retry_pauses=(0.001,) * 4, stall_seconds=1.0)
    expected, remote = steps(load(kind, local=True)), load(kind)
    wrong = [429, 503, "cut", "drop", "stall", *["flip"] * (kind == "rlds")]
    server.expire_redirects()
    server._faults = [("file", fault, None) for each in wrong for fault in (each, *[None] * 5)]
    assert_same(steps(remote), expected)
    assert not server._faults


@pytest.mark.slow
def test_an_outage_is_raised_and_then_the_stream_goes_on(load, server, limits):
    limits(retry_pauses=(0.001,))
    expected = steps(load("rlds", local=True), count=3, on_error="mask")
    dataset = jaxtraj.batches(jaxtraj.StepSource(load("rlds")), 8, pool=8, on_error="mask")
    with contextlib.closing(iter(dataset)) as iterator:
        server.fail(503, times=10_000)
        with pytest.raises(OSError, match="503"):
            next(iterator)
        server.fail(503, times=0)
        assert_same(list(itertools.islice(iterator, 3)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rlds", "v3"])
def test_a_changed_object_or_ignored_ranges_are_errors_that_nothing_masks(
    load, server, tmp_path, kind
):
    load(kind, local=True)
    remote = jaxtraj.load(server.url(kind), stream=True)
    server.honours_ranges = False
    with pytest.raises(OSError, match="ignores requests for a range"):
        steps(remote, on_error="mask")
    server.honours_ranges = True
    for path in (tmp_path / kind).rglob("*"):
        os.utime(path, (1, 1))
    forget_cached()
    with pytest.raises(OSError, match="was changed after it was loaded"):
        steps(remote, on_error="mask")


@pytest.mark.slow
def test_a_damaged_record_is_raised_or_masked_as_a_local_one(load, tmp_path):
    load("rlds", local=True)
    shard = sorted((tmp_path / "rlds").glob("*.tfrecord-*"))[2]
    data = bytearray(shard.read_bytes())
    data[20_000] ^= 1
    shard.write_bytes(data)
    with pytest.raises(jaxtraj.FormatError, match=r"train_10.*checksum"):
        steps(load("rlds"))
    with pytest.warns(UserWarning, match="train_10"):
        masked = [steps(load("rlds", local, stream=True), on_error="mask") for local in (0, 1)]
    assert_same(*masked)
    assert sum((~batch["mask"]["record"]).sum() for batch in masked[0]) == load("rlds").lengths[10]


def test_bytes_that_arrived_corrupt_do_not_pass_because_another_copy_did(load, server):
    remote, expected = load("rlds"), steps(load("rlds", local=True))
    server.fail("flip", times=2)
    with pytest.raises(jaxtraj.FormatError, match="fails the checksum") as at_first:
        remote[7]
    assert_same(steps(remote), expected)  # The iterator fetches the record for itself, soundly.
    server.counts()
    with pytest.raises(jaxtraj.FormatError) as later:
        remote[7]
    assert str(later.value) == str(at_first.value)
    assert not server.counts()["file"]
    forget_cached()
    assert_same([remote[7]], [load("rlds", local=True)[7]])


# A full shuffle.


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "rlds"])
def test_a_full_shuffle_is_the_local_one(load, kind):
    def batches(episodes):
        goals = {"goal": jaxtraj.Future("obs/images/wrist")}
        source = jaxtraj.WindowSource(episodes, {"obs": (-1, 0), "action": range(3)}, goals=goals)
        return first(jaxtraj.batches(source, 8, seed=3), 6)

    assert_same(batches(load(kind)), batches(load(kind, local=True)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["v2", "saved_jpeg", "saved_raw"])
@pytest.mark.parametrize(("threads", "max_memory"), [(0, None), (2, 1000), (3, 300_000)])
def test_threads_memory_and_views_change_no_shuffled_batch(load, kind, threads, max_memory):
    def batches(**options):
        episodes = load(kind, resize={"obs/images/front": (20, 24)}, **options)
        mixed = jaxtraj.concat([episodes[::3].trim(start=2), episodes[1::3]])
        return steps(mixed, 16, 4, pool=None, num_threads=threads)

    assert_same(batches(max_memory=max_memory), batches(local=True))


@pytest.fixture
def noise(tmp_path, server):
    """`noise(kind)` streams 4 episodes of 100 frames that take some 10 kB each."""

    def stream(kind, **encoder):
        rng, path = np.random.default_rng(0), tmp_path / "noise"
        episodes = lerobot.stored_episodes(rng, [100] * 4, cameras=["front"])
        for episode in episodes:
            episode["observation.images.front"] = rng.integers(0, 255, (100, 96, 96, 3), np.uint8)
        if kind.startswith("saved"):
            trees = [{"obs": {"front": own["observation.images.front"]}} for own in episodes]
            jaxtraj.from_episodes(trees).save(path, jpeg=95 if kind == "saved_jpeg" else None)
        else:
            lerobot.ENCODERS["noise"] = "libx264", {"bf": "0", "sc_threshold": "0", **encoder}
            lerobot.write_dataset(path, episodes, kind, "noise")
            del lerobot.ENCODERS["noise"]
        return jaxtraj.load(server.hub("noise"), stream=True, storage_options=server.options)

    return stream


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["v3.0", "v2.1", "saved_jpeg", "saved_raw"])
def test_a_full_shuffle_fetches_its_frames_alone(noise, server, tmp_path, kind):
    source = jaxtraj.WindowSource(noise(kind, g="2"), {}, stride=25)
    dataset = jaxtraj.batches(source, 4, num_epochs=1, num_threads=2)
    server.counts()
    found, counts = first(dataset), server.counts()
    local = jaxtraj.WindowSource(jaxtraj.load(tmp_path / "noise"), {}, stride=25)
    assert_same(found, first(jaxtraj.batches(local, 4, num_epochs=1)))
    if kind.startswith("saved"):
        needed = stored_bytes(tmp_path, "*.h5") / 25
    else:
        sizes = []
        for path in sorted(tmp_path.rglob("*.mp4")):
            with av.open(str(path)) as container:
                sizes += [packet.size for packet in container.demux() if packet.size]
        needed = sum(sum(sizes[frame // 2 * 2 : frame + 1]) for frame in range(0, 400, 25))
    assert counts["file"] == len(source) and counts["bytes"] < 1.05 * needed


@pytest.mark.slow
def test_a_full_shuffle_asks_for_many_batches_at_once(load, server):
    dataset = jaxtraj.batches(jaxtraj.StepSource(load("saved_jpeg")), 1, num_threads=1)
    server.counts()
    server.delay = 0.5
    with contextlib.closing(iter(dataset)) as iterator:
        next(iterator)
        for _ in range(400):
            time.sleep(0.05 * (server.most_at_once < MAX_IN_FLIGHT))
    assert server.most_at_once == MAX_IN_FLIGHT


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["none", "proxy", "own client"])
def test_a_full_shuffle_connects_as_the_hubs_client_was_told_to(load, server, monkeypatch, setting):
    expected = steps(load("v3", local=True), count=4, pool=None)
    if setting == "proxy":
        monkeypatch.setenv("HTTPS_PROXY", server.endpoint)
    elif setting == "own client":
        http = huggingface_hub.utils._http
        [name] = {"_GLOBAL_CLIENT_FACTORY", "_GLOBAL_BACKEND_FACTORY"} & set(vars(http))
        default = getattr(http, name)
        monkeypatch.setattr(http, name, lambda: default())
    episodes = load("v3", storage_options=server.options | {"token": TOKEN})
    assert_same(steps(episodes, count=4, pool=None), expected)
    direct = [each.headers for each in server.log if "aiohttp" in each.headers["user-agent"]]
    assert len(direct) > 16 if setting == "none" else not direct
    assert not any("authorization" in headers for headers in direct)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["replaced", "unconditional", "no ranges"])
def test_a_full_shuffle_takes_no_other_bytes_than_it_asked_for(load, server, tmp_path, fault):
    load("saved_raw", local=True)
    episodes = jaxtraj.load(server.url("saved_raw"), stream=True)
    steps(episodes, pool=None)
    server.honours_conditions, server.honours_ranges = fault == "replaced", fault != "no ranges"
    for path in (tmp_path / "saved_raw").glob("*.h5") if server.honours_ranges else ():
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(OSError, match="was changed after it was loaded|ignores requests"):
        steps(episodes, count=1, pool=None, on_error="mask")


@pytest.mark.slow
def test_a_first_try_that_meets_a_rate_limit_waits(noise, server, monkeypatch):
    source, waits = jaxtraj.StepSource(noise("v3.0", g="2")), []
    expected = source[150]
    monkeypatch.setattr(time, "sleep", waits.append)
    server.fail(429, wait=7)
    assert_same(source[150], expected)
    assert waits == [7]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["v3.0", "v2.1", "saved_jpeg"])
@pytest.mark.parametrize("loader", ["records", "batched"])
def test_other_loaders_fetch_what_they_come_back_to_once(
    noise, server, tmp_path, limits, kind, loader
):
    def read(episodes):
        source = jaxtraj.WindowSource(episodes, {"obs": [-3, 0]})
        dataset = source if loader == "records" else source.batched(2, pool=2, num_epochs=1)
        return [dataset[number] for number in range(len(dataset))]

    limits(stretch_rows=64)
    episodes = noise(kind, g="2")
    server.counts()
    assert_same(read(episodes), read(jaxtraj.load(tmp_path / "noise")))
    counts = server.counts()
    assert counts["file"] < 60
    assert counts["bytes"] < 1.4 * stored_bytes(tmp_path, "*.h5" if "saved" in kind else "*.mp4")


@pytest.mark.slow
def test_scattered_records_fetch_their_frames_alone(noise, server, tmp_path):
    source = jaxtraj.StepSource(noise("v3.0", g="2"))
    server.counts()
    for number in range(0, 400, 34):
        source[number]
    assert server.counts()["bytes"] < 0.1 * stored_bytes(tmp_path, "*.mp4")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["v3.0", "v2.1", "saved_jpeg"])
def test_a_pool_of_segments_fetches_only_those(noise, server, tmp_path, count_calls, kind):
    cuts = [{"episode": n, "start": at, "stop": at + 10} for n in range(4) for at in (10, 70)]
    segments = noise(kind, g="2").cut(cuts)
    dataset = jaxtraj.batches(jaxtraj.StepSource(segments), 4, pool=4, num_epochs=1)
    server.counts()
    fetched_late = count_calls(StreamedArray, "fetched")
    with contextlib.closing(iter(dataset)) as iterator:
        found, counts = list(iterator), server.counts()
        assert 0 < iterator.timings()["rows_decoded"] <= 1.2 * segments.num_steps
    assert_same(found, steps(jaxtraj.load(tmp_path / "noise").cut(cuts), 4, pool=4))
    whole = stored_bytes(tmp_path, "*.h5" if kind == "saved_jpeg" else "*.mp4")
    assert counts["file"] == len(cuts) and counts["bytes"] < 0.25 * whole and not fetched_late


@pytest.mark.slow
def test_short_runs_fetch_no_episode_again_and_again(noise, server, tmp_path):
    options = {"pool": 2, "run": 10}
    episodes = noise("v3.0", g="10")
    server.counts()
    found = steps(episodes, 2, **options)
    assert server.counts()["bytes"] < 1.2 * stored_bytes(tmp_path, "*.mp4")
    assert_same(found, steps(jaxtraj.load(tmp_path / "noise"), 2, **options))


@pytest.mark.slow
def test_far_key_frames_give_a_pool(noise):
    episodes = noise("v3.0", g="100")
    with pytest.raises(ValueError, match=r"would fetch [0-9.]+ kB for each") as caught:
        steps(episodes, pool=None)
    assert steps(episodes, count=1, pool=int(re.search(r"pool=(\d+)", str(caught.value))[1]))


@pytest.mark.slow
def test_too_many_requests_or_files_give_a_pool(load, server, monkeypatch):
    source = jaxtraj.WindowSource(load("v2_images"), {})
    assert jaxtraj.Sampler(source)
    monkeypatch.setattr("jaxtraj._sampling.working_set._MAX_REQUESTS", 1)
    with pytest.raises(ValueError, match="would make 2 requests for each. Pass pool=32"):
        jaxtraj.Sampler(source)
    monkeypatch.setattr("jaxtraj._sampling.working_set._MAX_REQUESTS", 2)
    monkeypatch.setattr("jaxtraj._io.remote.hub.HubStore.max_shuffled_files", 50)
    with pytest.raises(ValueError, match=r"files at once, which the rate limit of hf://.*pool=32"):
        steps(load("v2"), pool=None)
    assert steps(jaxtraj.load(server.url("v2"), stream=True), count=1, pool=None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["v3_av1", "saved_jpeg"])
def test_a_full_shuffle_outlasts_faults_and_masks_no_outage(load, server, limits, kind):
    limits(retry_pauses=(0.001,) * 4)
    options = {"pool": None, "on_error": "mask"}
    expected = steps(load(kind, local=True), count=6, **options)
    dataset = jaxtraj.batches(jaxtraj.StepSource(load(kind)), 8, **options)
    with contextlib.closing(iter(dataset)) as iterator:
        server.fail(503, times=100_000)
        with pytest.raises(OSError, match="503"):
            next(iterator)
        server.expire_redirects()
        wrong = [429, 503, "cut", "drop"]
        server._faults = [("file", fault, None) for each in wrong for fault in (each, None, None)]
        assert_same(list(itertools.islice(iterator, 6)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("has_summaries", [True, False])
@pytest.mark.parametrize("pool", [None, 4])
def test_every_kind_of_saved_leaf_streams_through_an_index(server, tmp_path, pool, has_summaries):
    rng = np.random.default_rng(0)

    def episode(steps):
        obs = {
            "pair": rng.integers(0, 255, (steps, 2, 40, 40, 3), np.uint8),
            "tiny": rng.integers(0, 255, (steps, 8, 8, 3), np.uint8),
            "depth": rng.integers(0, 999, (steps, 48, 48, 1), np.uint16),
            "cloud": rng.random((steps, 1024, 3)).astype(jax.numpy.bfloat16),
        }
        return {"obs": obs, "action": rng.random((steps, 2), np.float32)}

    def batches(path, **options):
        episodes = jaxtraj.load(path, dtypes={"obs/depth": "float32"}, **options)
        source = jaxtraj.WindowSource(episodes, {"obs": (-2, 0)})
        return first(jaxtraj.batches(source, 4, pool=pool), 5)

    jaxtraj.from_episodes([episode(5 + n) for n in range(6)]).save(tmp_path / "saved", jpeg=90)
    for summary in () if has_summaries else list(tmp_path.rglob("*.summary")):
        summary.unlink()
    server.forbids = {"absent"}
    for _ in ("writes the index", "reads it"):
        found = batches(server.url("saved"), stream=True, index=tmp_path / "index")
        assert_same(found, batches(tmp_path / "saved"))
