"""The streaming measurements that need a fresh process. It prints JSON."""

import itertools
import json
import sys
import time
from typing import Any

import grain  # noqa: F401  Importing is not timed.
import jax
from harness import peak_megabytes

import jaxtraj

ACTIONS = 16
# Every episode is still fetched whole, but an epoch takes a tenth of the decoding.
STRIDE = 10


def source_of(path: str, stride: int = 1, episodes: int | None = None, **options: Any) -> Any:
    loaded = jaxtraj.load(path, keys=["obs", "action"], **options)[:episodes]
    return jaxtraj.WindowSource(loaded, {"action": range(ACTIONS)}, stride=stride)


def first_batch(start: int, **options: Any) -> float:
    """Seconds from `load` on."""
    began = time.perf_counter()
    next(iter(jaxtraj.batches(source_of(**options), 64, pool=64, start=start)))
    return time.perf_counter() - began


def memory(pool: int, **options: Any) -> list[float]:
    """The peak before the first batch, and after each of three epochs."""
    source = source_of(stride=STRIDE, **options)
    batches, peaks = iter(jaxtraj.batches(source, pool, pool=pool)), [peak_megabytes()]
    for _ in range(3):
        for _ in itertools.islice(batches, len(source) // pool):
            pass
        peaks.append(peak_megabytes())
    return peaks


def host(port: int, number: int, pool: int, **options: Any) -> int:
    """One of two, for an epoch. Returns the records that it read."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    source = source_of(stride=STRIDE, **options)
    batches = jaxtraj.batches(source, pool, pool=pool, num_epochs=1, remainder="pad", device="all")
    return sum(int(batch["mask"]["record"].addressable_data(0).sum()) for batch in batches)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    task = {task.__name__: task for task in (first_batch, memory, host)}[sys.argv[1]]
    print("\n" + json.dumps(task(**json.loads(sys.argv[2]))), flush=True)
