"""Memory and thread budgets, and what importing the package costs."""

import itertools
import os
import queue
import threading
from concurrent.futures import CancelledError

import pytest
from helpers import run_script

import jaxtraj
from jaxtraj._base import memory, threads


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"self": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(memory, "_PROC_CGROUP", tmp_path / "self")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    threads._quota_cores.cache_clear()
    yield write
    threads._quota_cores.cache_clear()


def test_a_limit_on_a_parent_cgroup_binds_and_page_cache_is_free(cgroups):
    usage = {"memory.current": "7000", "memory.stat": "anon 4000\ninactive_file 3000\n"}
    files = {
        f"{folder}/{name}": text for folder in ("job", "job/step") for name, text in usage.items()
    }
    cgroups("0::/job/step\n", files | {"job/memory.max": "9000\n", "job/step/memory.max": "max\n"})
    assert memory.available_memory() == 5000


@pytest.mark.parametrize(
    ("high", "most", "room"), [("8000", "max", 1000), ("8000", "7500", 500), ("6000", "9000", 0)]
)
def test_the_lower_of_the_throttling_and_the_killing_limit_binds(cgroups, high, most, room):
    files = {"high": high, "max": most, "current": "7000", "stat": "anon 7000"}
    cgroups("0::/job\n", {f"job/memory.{name}": text for name, text in files.items()})
    assert memory.available_memory() == room


def test_cgroup_v1_inside_a_container(cgroups):
    files = {"limit_in_bytes": "9000", "usage_in_bytes": "7000", "stat": "total_inactive_file 500"}
    cgroups(
        "4:memory:/docker/abc\n", {f"memory/memory.{name}": text for name, text in files.items()}
    )
    assert memory.available_memory() == 2500


def test_without_cgroups_affinity_or_rlimit(cgroups, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.delattr(memory.psutil, "RLIMIT_AS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    assert threads.default_threads() == 6
    assert 0 < memory.available_memory() <= memory.psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("cores", "quota", "expected"), [(3, "max", 3), (128, "max", 128), (64, "350000", 4)]
)
def test_threads_follow_affinity_and_quota(cgroups, monkeypatch, cores, quota, expected):
    cgroups("0::/\n", {"cpu.max": f"{quota} 100000\n"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    assert threads.default_threads() == expected


def test_nested_parallel_loops_stay_within_the_budget():
    used, together = set(), threading.Barrier(4)

    def inner(_):
        used.add(threading.get_ident())
        together.wait(20)

    with threads.thread_budget(4):
        threads.for_each(lambda _: threads.for_each(inner, range(6)), range(2))
    assert len(used) == 4


def test_a_pool_keeps_its_helpers_until_it_ends():
    used, together = set(), threading.Barrier(4)

    def task(_):
        used.add(threading.current_thread())
        together.wait(20)

    def loops():
        with threads.thread_budget(4):
            for _ in range(50):
                threads.for_each(task, range(4))

    with threads.ThreadPool(1) as pool:
        pool.submit(loops).result()
    # One that has only just ended its task is not yet idle, so a few more may start.
    assert 4 <= len(used) < 20
    assert not any(thread.is_alive() for thread in used)


def test_quick_loops_start_no_more_and_more_helpers():
    def loops():
        with threads.thread_budget(3):
            for _ in range(2000):
                threads.for_each(abs, range(3))
        return sum(thread.name == "quick" for thread in threading.enumerate())

    with threads.ThreadPool(1, "quick") as pool:
        assert pool.submit(loops).result() < 10


def test_a_loop_in_a_stopped_pool_does_all_its_tasks():
    pool, done = threads.ThreadPool(1), []

    def loops():
        with threads.thread_budget(4):
            threads.for_each(lambda task: pool.stop() or done.append(task), range(20))
            threads.for_each(done.append, range(20, 40))

    pool.submit(loops).result(20)
    assert sorted(done) == list(range(40))


@pytest.mark.parametrize("limit", [0, 1, 3])
def test_a_thread_pool_is_an_executor(limit):
    with threads.ThreadPool(limit) as pool:
        assert list(pool.map(pow, range(9), [2] * 9)) == [n * n for n in range(9)]
        failed = pool.submit(int, "x", base=10)
        queued = [pool.submit(abs, -n) for n in range(20)]
    assert isinstance(failed.exception(0), ValueError)
    assert [future.result(0) for future in queued] == list(range(20))
    assert pool.submit(abs, 1).cancelled()


def test_stopping_a_pool_cancels_its_queue_and_waits_for_nothing():
    pool, began, release = threads.ThreadPool(1), threading.Event(), threading.Event()
    running = pool.submit(lambda: began.set() or release.wait(20))
    queued = pool.submit(abs, 1)
    began.wait(20)
    pool.stop()
    assert queued.cancelled() and pool.wait_for(running) is None
    release.set()
    assert running.result(20) is True


@pytest.mark.parametrize("limit", [0, 3])
def test_an_ordered_map_submits_only_a_few_tasks_ahead(limit):
    tasks = iter(range(100))
    with threads.ThreadPool(limit) as pool:
        results = threads.map_in_order(pool, lambda n: n * n, tasks, ahead=4)
        assert list(itertools.islice(results, 10)) == [n * n for n in range(10)]
    assert next(tasks) == 14


def test_a_map_in_threads_shares_the_budget_and_raises_the_earliest_error():
    def inner_threads(_):
        used = set()
        threads.for_each(lambda _: used.add(threading.get_ident()), range(50))
        return len(used)

    with threads.thread_budget(3):
        assert list(threads.map_in_threads(inner_threads, range(7))) == [1] * 7
        with pytest.raises(ValueError, match="'first'"):
            list(threads.map_in_threads(int, ["1", "first", "3", "second"]))


def test_a_handover_gives_its_items_and_then_its_error_each_time():
    with threads.ThreadPool(1) as pool:
        assert list(threads.Handover(pool, lambda: [None, 1])) == [None, 1]
        items = threads.Handover(pool, lambda: map(int, "12x"), timeout=20)
        assert [next(items), next(items)] == [1, 2]
        for _ in range(2):
            with pytest.raises(ValueError, match="'x'"):
                next(items)


def test_a_handover_that_is_cut_short_never_looks_complete():
    pool, began, release = threads.ThreadPool(1), threading.Event(), threading.Event()

    def produce():
        began.set()
        release.wait(20)
        yield from range(5)

    items = threads.Handover(pool, produce, timeout=0.01)
    queued = threads.Handover(pool, produce, timeout=20)
    began.wait(20)
    with pytest.raises(queue.Empty):
        next(items)
    pool.stop()
    release.set()
    pool.shutdown()
    assert next(items) == 0
    for cut_short in (items, queued):
        with pytest.raises(CancelledError):
            next(cut_short)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("8GB", 8e9), ("1.5 gib", 1.5 * 2**30), ("512M", 512e6), ("7", 7), (2e9, 2e9)],
)
def test_sizes_as_text(text, nbytes):
    assert memory.parse_bytes("max_memory", text) == nbytes


@pytest.mark.slow
def test_importing_starts_no_backend_and_no_extra_and_workers_touch_no_device(tmp_path):
    script = """
        import sys, numpy as np, jaxtraj
        from jaxtraj import *
        extras = "av flax grain matplotlib optax orbax pandas PIL pyarrow tensorflow torch zarr"
        print([name for name in extras.split() if name in sys.modules])
        source = jaxtraj.StepSource(jaxtraj.from_steps({"a": np.ones(4)}, [4]))
        next(iter(jaxtraj.batches(source, 2, transform=lambda batch, rng: batch)))
        import jax
        jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
        print(jax.device_count())
    """
    assert run_script(tmp_path, script) == "[]\n3\n"


def test_the_public_names():
    public = {name for name in dir(jaxtraj) if not name.startswith("_")}
    public.discard("openpi")  # A module, which is there once something has imported it.
    assert public == set(jaxtraj.__all__)
    assert public == {
        *("load", "from_episodes", "from_steps", "concat", "Episodes", "flatten", "resize"),
        *("StepSource", "WindowSource", "EpisodeSource", "Future", "Sampler", "batches"),
        *("device_put", "DeviceSource", "stats", "Stats", "Normalizer"),
        *("check", "Writer", "synchronize", "JaxtrajError", "FormatError"),
    }
