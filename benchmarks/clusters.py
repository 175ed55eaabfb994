"""Converting on a Dask cluster: how it scales, and what the driver pays.

python benchmarks/clusters.py

The video is real 480x640 AV1 from two cameras, saved at 168x224 as JPEG. The scheduler runs in the
driver's process, and counts as the driver. At 10,000 and 100,000 episodes the driver runs alone:
every task is made and sent, and none is run. The 100,000 saved episodes that are opened from a
loopback web server are hard links to ten, of 108 steps as the LeRobot dataset beside them has.
"""

import importlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness import DATA, ROOT, SCRATCH, Row, in_own_process, peak_megabytes, report, warm_up

import jaxtraj
from jaxtraj._load.load import load_for_one_pass

# Episodes for each worker, in a round.
EPISODES, ROUNDS, IDLE_SECONDS = 8, 2, 8
OUT = SCRATCH / "clusters_out"


def rows() -> Iterator[Row]:
    import start_up

    if any(DATA.glob("public/real_camera/*.mp4")) and hasattr(os, "sched_setaffinity"):
        yield from on_dask()
    else:
        print("Skipping Dask: it needs the real video, and cores to pin to.", file=sys.stderr)
    for count in (10_000, 100_000):
        found = in_own_process(Path(__file__), start_up.lerobot("v3.0", count))
        work = (
            f"The driver's peak for {count:,} episodes ({found['seconds'] / count * 1e3:.2f} ms of "
            f"CPU for each, and tasks of up to {found['largest'] / 1e3:.0f} kB)"
        )
        yield Row(work, "Only listing the episodes", "MB", found["saving"], found["listing"])
    yield from opening(saved(100_000), start_up.lerobot("v3.0", 100_000))


def saved(count: int) -> Path:
    from jaxtraj._formats.saved.manifest import MANIFEST, episode_file, summary_file
    from jaxtraj._formats.saved.summary import decode_summary, encode_summary
    from jaxtraj._write.arrays import SUMMARY_BYTES

    folder, ten = SCRATCH / f"clusters_saved_{count}", SCRATCH / "clusters_saved_10"
    if (folder / MANIFEST).exists():
        return folder
    rng, frames = np.random.default_rng(0), np.zeros((108, 64, 64, 3), np.uint8)
    trees = [
        {
            "obs": {"state": rng.random((108, 8), np.float32), "image": frames + n},
            "action": rng.random((108, 7), np.float32),
        }
        for n in range(10)
    ]
    jaxtraj.from_episodes(trees).save(ten, jpeg=95, overwrite=True)
    originals = decode_summary(data := (ten / summary_file(0)).read_bytes())
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number in range(count):
        os.link(ten / episode_file(number % 10), folder / episode_file(number))
    firsts = range(0, count, SUMMARY_BYTES * 10 // len(data))
    for number, first in enumerate(firsts):
        own = range(first, min(first + firsts.step, count))
        episodes = [originals[n % 10]._replace(number=n) for n in own]
        (folder / summary_file(number)).write_bytes(encode_summary(episodes))
    manifest = json.loads((ten / MANIFEST).read_text())
    (folder / MANIFEST).write_text(
        json.dumps(manifest | {"episodes": count, "summaries": len(firsts)})
    )
    return folder


def opening(ours: Path, lerobot: Path) -> Iterator[Row]:
    sys.path.append(str(ROOT / "tests"))
    from stand_in import StandIn

    found = []
    with StandIn(SCRATCH) as server:
        for folder in (ours, lerobot):
            warm_up(ROOT / "README.md", 2000)
            own = in_own_process(Path(__file__), server.url(folder.name))
            found.append(own | {"requests": server.counts()["requests"]})
    work = f"Opening 100,000 saved episodes at a URL, in {found[0]['requests']} requests"
    against = f"As many of LeRobot v3.0, in {found[1]['requests']}"
    yield Row(work, against, "s", *(own["seconds"] for own in found))
    yield Row("The peak of that", "The same", "MB", *(own["peak"] for own in found))


def opened(url: str) -> dict[str, float]:
    load = jaxtraj.load  # Its imports.
    before, began = peak_megabytes(), time.perf_counter()
    assert len(load(url, stream=True)) == 100_000
    return {"seconds": time.perf_counter() - began, "peak": peak_megabytes() - before}


def on_dask() -> Iterator[Row]:
    import shuffled_video

    sys.path.append(str(ROOT / "tests"))
    from executors import dask_cluster

    warm_up(dataset := shuffled_video._dataset("av1_2", 64), 500)
    options = {"resize": {"obs/images": shuffled_video.SMALL}, "stream": True}
    with dask_cluster(2) as client:
        pids = client.run(os.getpid)
        for address, core in zip(pids, sorted(os.sched_getaffinity(0))):
            client.run(pin, core, workers=[address])
        workers = [psutil.Process(pid) for pid in pids.values()]

        def clocks() -> np.ndarray:
            """Seconds; then the CPU time of the calling thread, of the others, and of workers."""
            own = time.thread_time()
            return np.array(
                [time.perf_counter(), own, time.process_time() - own, cpu_seconds(workers)]
            )

        def convert(addresses: list[str], episodes: slice) -> np.ndarray:
            shutil.rmtree(OUT, ignore_errors=True)
            before = clocks()
            loaded = load_for_one_pass(dataset, limit=episodes.stop, **options)[episodes]
            loaded.save(OUT, jpeg=95, executor=client.get_executor(pure=False, workers=addresses))
            return clocks() - before

        for address in pids:  # Its imports.
            convert([address], slice(1))
        one, two, idle = np.zeros((3, 4))
        for turn in range(ROUNDS):
            # Both jobs take about as long, and over the rounds they have the same episodes.
            first = turn % 2 * EPISODES
            one += convert([list(pids)[turn % 2]], slice(first, first + EPISODES))
            two += convert(list(pids), slice(2 * EPISODES))
            before = clocks()
            time.sleep(IDLE_SECONDS)
            idle += clocks() - before
    shutil.rmtree(OUT)
    frames = ROUNDS * EPISODES * shuffled_video.STEPS * len(shuffled_video.CAMERAS)
    work = "AV1 480x640 to JPEG 168x224 on two Dask workers"
    yield Row(work, "One worker", "frames/s", 2 * frames / two[0], frames / one[0], 1.7)
    # The scheduler's idling varies by more than a job adds to it, which must not count as a gain.
    driver = two[1] + max(0, two[2] - idle[2] * two[0] / idle[0])
    work = "The driver's CPU time for that, above an idle cluster's"
    yield Row(work, "The workers'", "s", driver, two[3], 100)


def pin(core: int) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {core})


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


class Discarding:
    """It holds each task until its result is asked for, as a cluster's client does."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def submit(self, fn: Any, task: Any) -> Future:
        self.sizes.append(len(task.pickled))
        future: Any = Future()
        future.task = task
        future.set_result(({}, []))
        return future


def driver_alone(dataset: str) -> dict[str, float]:
    shutil.rmtree(OUT, ignore_errors=True)
    importlib.import_module("jaxtraj._write.save")
    before, began = peak_megabytes(), time.process_time()
    episodes = load_for_one_pass(dataset, stream=True)
    found = {"listing": peak_megabytes() - before}
    episodes.save(OUT, jpeg=95, executor=(executor := Discarding()))
    found |= {"saving": peak_megabytes() - before, "seconds": time.process_time() - began}
    shutil.rmtree(OUT)
    return found | {"largest": max(executor.sizes[:-1])}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps((opened if "://" in sys.argv[1] else driver_alone)(sys.argv[1])))
    else:
        report(rows())
