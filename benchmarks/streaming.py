"""Indexing and streaming from a web server on loopback that waits 30 ms before each answer.

python benchmarks/streaming.py [index|rates|first_batches|hosts|memory ...]

The server has a process of its own, on the same cores. The LeRobot dataset is the one that
`lerobot_video.py` makes.
"""

import contextlib
import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import droid_like
from harness import DATA, ROOT, SCRATCH, Row, in_own_process, report, warm_up
from stand_in import StandInProcess
from streaming_run import ACTIONS, source_of

import jaxtraj
from jaxtraj._sampling.sources import plan_of
from jaxtraj._sampling.working_set import WorkingSet

DELAY = 0.03
SECONDS = 8
RESUMED_AT = 1_234_567
LIMIT = "The target"


class Dataset(NamedTuple):
    """`pool` is also the batch size. LeRobot's own default is 32.

    While rates are timed, video has a `max_memory`. The default takes a minute to fill with decoded
    frames, and until then batches come more slowly than in the steady state.
    """

    name: str
    folder: Path
    url: str
    pool: int
    max_memory: str | None

    @property
    def streamed(self) -> dict[str, Any]:
        index = SCRATCH / f"streaming_{self.name.split()[0]}.index"
        return {"path": self.url, "stream": True, "index": str(index)}

    def stored_bytes(self, episodes: int | None = None) -> int:
        """Of the first episodes' frames, with what shares their records."""
        source = source_of(str(self.folder), stream=True, limit=episodes)
        return sum(map(WorkingSet(plan_of(source)).size, range(len(source.episodes))))


def rows(*only: str) -> Iterator[Row]:
    if (footage := min(DATA.glob("public/real_camera/*.mp4"), default=None)) is None:
        print("Skipping streaming: it needs a video.", file=sys.stderr)
        return
    os.environ["JAXTRAJ_CACHE_DIR"] = str(SCRATCH / "cache")
    os.environ["HF_LEROBOT_HOME"] = str(SCRATCH / "lerobot_home")
    folders = {
        "RLDS like DROID": (droid_like.build(footage), 64, None),
        "LeRobot AV1 480x640": (SCRATCH / f"lerobot_av1_{footage.stem}", 32, "1GB"),
    }
    with StandInProcess(SCRATCH, DELAY) as server:
        datasets = [
            Dataset(name, folder, server.url(folder.relative_to(SCRATCH)), *options)
            for name, (folder, *options) in folders.items()
            if folder.exists()
        ]
        for shard in sorted(datasets[0].folder.glob("*.tfrecord-*"))[: droid_like.WRITTEN]:
            warm_up(shard, 1500)
        for part in (index, rates, first_batches, hosts, memory):
            if not only or part.__name__ in only:
                yield from part(datasets, server)


def index(datasets: list[Dataset], server: StandInProcess) -> Iterator[Row]:
    for dataset in reversed(datasets):
        Path(dataset.streamed["index"]).unlink(missing_ok=True)
        server.counts()
        began = time.perf_counter()
        count = len(source_of(**dataset.streamed).episodes)
    seconds, counts = time.perf_counter() - began, server.counts()
    whole = sum(shard.stat().st_size for shard in dataset.folder.glob("*.tfrecord-*"))
    work = f"Indexing {dataset.name}, {count:,} episodes of {whole / count / 1e6:.0f} MB"
    yield Row(work, LIMIT, "episodes/s", count / seconds, 100, 1)
    work = f"The same, at {counts['requests'] / count:.1f} requests an episode"
    yield Row(
        work, "5 requests each", "episodes/1,000 requests", 1e3 * count / counts["requests"], 200, 1
    )
    work = f"The same, bytes fetched ({counts['bytes'] / whole:.2%})"
    yield Row(work, "2% of the bytes", "MB", counts["bytes"] / 1e6, 0.02 * whole / 1e6, 1)


def rates(datasets: list[Dataset], server: StandInProcess) -> Iterator[Row]:
    for dataset in datasets:
        budget = {"max_memory": dataset.max_memory}
        # Verified at load, and read from the page cache.
        files = source_of(str(dataset.folder), limit=192, cache="low_dim", **budget)
        local = _rate(files, dataset, server)
        ours = _rate(source_of(**dataset.streamed, **budget), dataset, server)
        work = f"Streaming {dataset.name}, batch and pool {dataset.pool}"
        yield Row(work, "Local files, the same order", "samples/s", ours, local, 0.8)
    if (python := os.environ.get("JAXTRAJ_PEER_LEROBOT")) is None or len(datasets) < 2:
        print("Skipping LeRobot's streaming: it needs JAXTRAJ_PEER_LEROBOT.", file=sys.stderr)
        return
    arguments = dataset.folder, dataset.url, ACTIONS, dataset.pool
    theirs = in_own_process(ROOT / "benchmarks" / "streaming_peer.py", *arguments, python=python)
    print(f"LeRobot's streaming by workers: {theirs}", file=sys.stderr)
    yield Row(work, "`StreamingLeRobotDataset`", "samples/s", ours, max(theirs.values()), 2)


def first_batches(datasets: list[Dataset], server: StandInProcess) -> Iterator[Row]:
    for dataset, start in itertools.product(datasets, (0, RESUMED_AT)):
        warm_up(dataset.streamed["index"], 2000)
        seconds = _run("first_batch", start=start, **dataset.streamed)
        work = f"From an index to batch {start:,}, {dataset.name}, batch and pool 64"
        yield Row(work, LIMIT, "s", seconds, 5, 1)


def hosts(datasets: list[Dataset], server: StandInProcess) -> Iterator[Row]:
    for dataset, pool in zip(datasets, (4, 2)):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        options = {"port": port, "pool": pool, "episodes": 50 * pool, **dataset.streamed}
        server.counts()
        with ThreadPoolExecutor(2) as threads:
            runs = [threads.submit(_run, "host", number=n, **options) for n in range(2)]
        assert all(run.result() for run in runs)
        fetched, chosen = server.counts()["bytes"], dataset.stored_bytes(50 * pool)
        work = f"An epoch of {dataset.name}, two hosts, 50 episodes a slot ({fetched / chosen:.3f})"
        yield Row(work, "1.1 of the chosen data", "MB", fetched / 1e6, 1.1 * chosen / 1e6, 1)


def memory(datasets: list[Dataset], server: StandInProcess) -> Iterator[Row]:
    dataset, episodes = datasets[0], 80
    budget = dataset.stored_bytes(episodes) // 4
    options = {"pool": 8, "episodes": episodes, "max_memory": budget, **dataset.streamed}
    before, first, _, third = _run("memory", **options)
    work = f"Peak memory, three epochs of four times `max_memory` ({budget / 1e6:.0f} MB)"
    yield Row(work, "After the first epoch", "MB", third, first, 0.95)
    yield Row(
        "The same, above the peak at load", "`max_memory`", "MB", third - before, budget / 1e6
    )


def _rate(source: Any, dataset: Dataset, server: StandInProcess) -> float:
    """The mean in the steady state, in which an episode is fetched for each that ends."""
    batches = jaxtraj.batches(source, dataset.pool, pool=dataset.pool)
    with contextlib.closing(iter(batches)) as iterator:
        next(iterator)
        while True:  # Until the pool, and the episodes that follow, are there.
            time.sleep(1)
            if not server.counts()["requests"]:
                break
        for _ in range(2):  # The first spell uses up what was read ahead, and fills the budget.
            server.counts()
            count, began = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - began) < SECONDS:
                count += len(next(iterator)["action"])
        fetched = server.counts()["bytes"] / count
    print(f"{dataset.name}: {fetched:,.0f} bytes fetched for each sample", file=sys.stderr)
    return count / elapsed


def _run(task: str, **options: Any) -> Any:
    return in_own_process(ROOT / "benchmarks" / "streaming_run.py", task, json.dumps(options))


if __name__ == "__main__":
    report(rows(*sys.argv[1:]))
