"""Timing and reporting that all benchmarks share."""

import dataclasses
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parent.parent
# The real recordings, and a folder for the larger datasets that are tiled from them.
DATA = Path(os.environ.get("JAXTRAJ_TEST_DATA", ROOT.parent / "shared" / "data"))
SCRATCH = Path(os.environ.get("JAXTRAJ_BENCH_DIR", Path(tempfile.gettempdir()) / "jaxtraj-bench"))
# Keeps peers from looking anything up on the network.
OFFLINE = {"HF_HUB_OFFLINE": "1", "NO_GCE_CHECK": "true"}


@dataclasses.dataclass
class Row:
    """One comparison made within one run.

    Attributes:
        against: The peer or the limit.
        unit: `"s"`, `"MB"` and `"%"` are better when smaller; any rate is better when larger.
        target: For `ratio`, which is above 1 when ours is better.
    """

    work: str
    against: str
    unit: str
    ours: float
    theirs: float
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours if self.unit in ("s", "MB", "%") else self.ours / self.theirs

    def __str__(self) -> str:
        def figure(value: float) -> str:
            rounded = float(f"{value:.3g}")
            return f"{rounded:,.0f} {self.unit}" if rounded >= 100 else f"{rounded:g} {self.unit}"

        ratio = f"{self.ratio:,.0f}x" if self.ratio >= 100 else f"{self.ratio:.3g}x"
        target = "" if self.target is None else f"{self.target:g}x"
        missed = ", missed" if self.target is not None and self.ratio < self.target else ""
        cells = [self.work, figure(self.ours), self.against, figure(self.theirs), ratio]
        return f"| {' | '.join(cells)} | {target}{missed} |"


def report(rows: Iterable[Row]) -> None:
    """Prints a Markdown table as the rows arrive."""
    print("| Work | jaxtraj | Against | Theirs | Ratio | Target |\n|---|---|---|---|---|---|")
    for row in rows:
        print(row, flush=True)


def samples_per_second(batches: Iterable[Any], batch_size: int, seconds: float = 1.0) -> float:
    """The median of five spells, after one to warm up. `batches` must be endless."""
    return rates_in_turn([batches], batch_size, seconds)[0]


def rates_in_turn(
    streams: list[Iterable[Any]], batch_size: int, seconds: float = 1.0
) -> list[float]:
    """`samples_per_second` of each. They take turns, so a slow spell of the machine hits all."""
    iterators = [iter(stream) for stream in streams]
    rates: list[list[float]] = [[] for _ in streams]
    strides = [1] * len(streams)
    for _, (n, iterator) in itertools.product(range(6), enumerate(iterators)):
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            next(itertools.islice(iterator, strides[n] - 1, None))
            count += strides[n]
        rates[n].append(count * batch_size / elapsed)
        strides[n] = max(1, count // 200)  # Keeps the clock out of the fastest loops.
    return [statistics.median(spells[1:]) for spells in rates]


def in_rounds(*measures: Callable[[], float], rounds: int = 3) -> list[float]:
    """The median of each. They take turns, since the machine's speed drifts over minutes."""
    found = [[measure() for measure in measures] for _ in range(rounds)]
    print(f"By round: {np.round(found, 1).tolist()}", file=sys.stderr)
    return np.median(found, axis=0).tolist()


def median_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - began)
        del result
    return statistics.median(times)


def in_own_process(
    script: Path, *arguments: object, python: str = sys.executable, shows_log: bool = False
) -> Any:
    """Runs a script, such as a peer in its own environment; returns its last line as JSON."""
    command = [python, str(script), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    if shows_log:
        print(done.stderr, end="", file=sys.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def torch_peer(task: str, *arguments: object) -> Any:
    """A task of `torch_peers.py`, or `None` if there is no environment for it."""
    python = os.environ.get("JAXTRAJ_PEER_TORCH")
    if python is None:
        print(f"Skipping the peer for {task}: JAXTRAJ_PEER_TORCH is not set.", file=sys.stderr)
        return None
    return in_own_process(ROOT / "benchmarks" / "torch_peers.py", task, *arguments, python=python)


def warm_up(dataset: str | Path, megabytes: int) -> None:
    """Reads the files into the page cache, and has another process touch and free memory.

    A virtual machine hands idle pages back to its host. Getting them again can take seconds a
    gigabyte, at random, and would be billed to whoever asks first.
    """
    for file in filter(Path.is_file, [Path(dataset), *Path(dataset).rglob("*")]):
        with file.open("rb", buffering=0) as stream:
            while stream.read(1 << 20):
                pass
    code = f"import numpy; numpy.ones({megabytes} * 10**6, 'u1')"
    subprocess.run([sys.executable, "-c", code], check=True)


def peak_megabytes() -> float:
    """The most memory that this process has held so far."""
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, `ru_maxrss` starts at the peak of the parent process.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
