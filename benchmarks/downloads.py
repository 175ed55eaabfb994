"""Downloading from a stand-in for the hub on loopback, which waits 30 ms before each answer.

The server has a process of its own, on the same cores. Every file is hashed, and flushed to disk.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator

import h5py
import numpy as np
from harness import ROOT, SCRATCH, Row, report, warm_up

sys.path.append(str(ROOT / "tests"))
from stand_in import StandInProcess

import jaxtraj

DELAY, MEGABYTES = 0.03, 1024
CACHE = SCRATCH / "hub_cache"


def repository(files: int) -> str:
    folder = SCRATCH / f"download_{files}"
    if not folder.exists():
        (draft := folder.with_suffix(".unfinished")).mkdir(parents=True, exist_ok=True)
        rng, steps = np.random.default_rng(0), MEGABYTES // files * 16
        for number in range(files):
            with h5py.File(draft / f"run_{number}.h5", "w") as file:
                file["action"] = rng.random((steps, 7))
                file["obs"] = rng.integers(0, 256, (steps, 128, 128, 4), np.uint8)
        draft.rename(folder)
    warm_up(folder, 2 * MEGABYTES)
    return folder.name


def rows() -> Iterator[Row]:
    # The peers are kept offline. The only hub here is the stand-in.
    os.environ |= {"HF_HUB_CACHE": str(CACHE), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for files in (4, 128):
        name, rates = repository(files), []
        with StandInProcess(SCRATCH, DELAY) as server:
            options = {"cache": "low_dim", "storage_options": server.options}
            for _ in range(4):  # In the first, the server hashes its files.
                shutil.rmtree(CACHE, ignore_errors=True)
                server.counts()
                began = time.perf_counter()
                commit = jaxtraj.load(server.hub(name), **options).info["commit"]
                rates.append(server.counts()["bytes"] / 1e6 / (time.perf_counter() - began))
            jaxtraj.load(server.hub(f"{name}@{commit}"), **options)
            assert not server.counts()["requests"], "A second load by commit made a request."
        work = f"`load` of 1 GiB in {files} files from the hub"
        yield Row(work, "The target", "MB/s", float(np.median(rates[1:])), 300, 1)
    shutil.rmtree(CACHE)


if __name__ == "__main__":
    report(rows())
