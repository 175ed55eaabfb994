"""Loading `.npz` episodes and flat D4RL-style HDF5, beside the plain loop over the files."""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from fresh_load import fresh_load
from harness import SCRATCH, Row, in_own_process, report, warm_up

EPISODES, EPISODE_STEPS = 1000, 500
STEPS, STEP_LIMIT = 1_000_000, 1000


def rows() -> Iterator[Row]:
    for kind, is_compressed in (("plain", False), ("compressed", True)):
        work = f"Load {EPISODES:,} `.npz` episodes, {kind}"
        yield from _compared(work, _npz_episodes(is_compressed), "`np.load` and `concatenate`")
    for kind, compression in (("gzip", "gzip"), ("plain", None)):
        work = f"Load {STEPS:,} D4RL steps, {kind}"
        yield from _compared(work, _d4rl(compression), "h5py and `concatenate`")


def _compared(work: str, path: Path, against: str) -> Iterator[Row]:
    ours = fresh_load(path)
    runs = [in_own_process(Path(__file__), path) for _ in range(5)]
    theirs = statistics.median(run["seconds"] for run in runs)
    yield Row(work, against, "s", ours["seconds"], theirs, 1)
    yield Row(f"{work}: peak", "1.15 of the data", "MB", ours["megabytes"], 1.15 * runs[0]["MB"], 1)


def _steps(rng: np.random.Generator, count: int, width: int, controls: int) -> dict:
    return {
        "observations": rng.standard_normal((count, width), np.float32),
        "actions": rng.standard_normal((count, controls), np.float32),
        "rewards": rng.standard_normal(count, np.float32),
    }


def _npz_episodes(is_compressed: bool) -> Path:
    """States of Meta-World's sizes."""
    folder = SCRATCH / f"npz_{'compressed' if is_compressed else 'plain'}_{EPISODES}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / f"episode_{EPISODES - 1}.npz").exists():
        rng, save = np.random.default_rng(0), np.savez_compressed if is_compressed else np.savez
        for number in range(EPISODES):
            count = int(rng.integers(EPISODE_STEPS - 100, EPISODE_STEPS + 100))
            dones = np.arange(count) == count - 1
            save(folder / f"episode_{number}.npz", **_steps(rng, count, 39, 4), dones=dones)
    return folder


def _d4rl(compression: str | None) -> Path:
    """HalfCheetah's sizes. D4RL's own files are gzip, in h5py's automatic chunks."""
    path = SCRATCH / f"d4rl_{compression or 'plain'}_{STEPS}.hdf5"
    if not path.exists():
        arrays = _steps(np.random.default_rng(0), STEPS, 17, 6)
        arrays["terminals"] = np.zeros(STEPS, bool)
        arrays["timeouts"] = np.arange(STEPS) % STEP_LIMIT == STEP_LIMIT - 1
        with h5py.File(partial := path.with_suffix(".partial"), "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, compression=compression)
        partial.rename(path)
    return path


def plain_load(path: Path) -> dict[str, np.ndarray]:
    """Each episode's arrays, then all of them end to end."""
    if path.is_dir():
        episodes = []
        for file in sorted(path.glob("*.npz")):
            with np.load(file) as archive:
                episodes.append(dict(archive))
    else:
        with h5py.File(path) as file:
            flat = {name: file[name][:] for name in file}
        ends = (np.flatnonzero(flat["terminals"] | flat["timeouts"]) + 1).tolist()
        spans = zip([0, *ends], ends)
        episodes = [{name: x[start:stop] for name, x in flat.items()} for start, stop in spans]
    return {name: np.concatenate([own[name] for own in episodes]) for name in episodes[0]}


if __name__ == "__main__":
    if len(sys.argv) == 1:
        report(rows())
    else:
        warm_up(sys.argv[1], 500)
        began = time.perf_counter()
        loaded = plain_load(Path(sys.argv[1]))
        seconds = time.perf_counter() - began
        print(json.dumps({"seconds": seconds, "MB": sum(x.nbytes for x in loaded.values()) / 1e6}))
