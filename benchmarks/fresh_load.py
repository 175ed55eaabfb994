"""The time and memory of one `load` in a process that has done nothing else."""

import gc
import json
import statistics
import sys
import time
from pathlib import Path

from harness import in_own_process, peak_megabytes, warm_up


def fresh_load(path: Path, warm: int = 500, repeats: int = 5) -> dict[str, float]:
    """`warm` is for `warm_up`."""
    runs = [in_own_process(Path(__file__), path, warm) for _ in range(repeats)]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


if __name__ == "__main__":
    from jaxtraj import load

    gc.collect()  # Importing JAX leaves a full collection due, which is no part of a load.
    warm_up(sys.argv[1], int(sys.argv[2]))
    before, began = peak_megabytes(), time.perf_counter()
    load(sys.argv[1])
    seconds = time.perf_counter() - began
    print(json.dumps({"seconds": seconds, "megabytes": peak_megabytes() - before}))
