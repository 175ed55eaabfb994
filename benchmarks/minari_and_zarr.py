"""Loading Minari datasets beside `minari`, and windows of a replay buffer beside slicing."""

import functools
import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zarr
from fresh_load import fresh_load
from harness import DATA, ROOT, SCRATCH, Row, in_own_process, report, samples_per_second

import jaxtraj

EPISODES = 1000
# Diffusion Policy's window: 16 steps, from one before the current.
OFFSETS = range(-1, 15)


def rows() -> Iterator[Row]:
    if (python := os.environ.get("JAXTRAJ_PEER_MINARI")) is None:
        print("Skipping Minari: JAXTRAJ_PEER_MINARI is not set.", file=sys.stderr)
    else:
        yield _minari(python, "HDF5", target=5)
        yield _minari(python, "Arrow", target=1.5)
        yield _minari(python, "Parquet", target=1.5)
    yield _windows("Low-dim", ["keypoint", "state"], 256, target=10)
    yield _windows("Image", ["img", "state"], 64)


def _minari(python: str, form: str, target: float | None = None) -> Row:
    peer = functools.partial(in_own_process, ROOT / "benchmarks" / "minari_peer.py", python=python)
    path = SCRATCH / f"pointmaze_{form.lower()}_{EPISODES}-v0"
    if not (path / "complete").exists():
        shutil.rmtree(path, ignore_errors=True)
        source = DATA / "recorded" / "minari" / "pointmaze_dict-v0"
        peer("write", source, path, form.lower(), EPISODES)
        (path / "complete").touch()
    runs = [peer("read", path) for _ in range(3)]
    assert runs[0]["episodes"] == EPISODES
    theirs = statistics.median(run["seconds"] for run in runs)
    work = f"Load {EPISODES:,} Minari episodes, {form}"
    return Row(work, "iterate_episodes", "s", fresh_load(path)["seconds"], theirs, target)


def _windows(kind: str, names: list[str], batch_size: int, target: float | None = None) -> Row:
    path = _tiled_buffer(DATA / "recorded" / "zarr" / "dp_pusht.zarr", 50)
    episodes = jaxtraj.load(path, keys=["action", *(f"obs/{name}" for name in names)])
    source = jaxtraj.WindowSource(episodes, {"obs": OFFSETS, "action": OFFSETS})
    ours = samples_per_second(jaxtraj.batches(source, batch_size), batch_size, 0.5)

    group = zarr.open_group(path, mode="r")
    arrays = {name: group["data"][name][:] for name in ("action", *names)}
    sliced = _sliced_batches(arrays, group["meta/episode_ends"][:].tolist(), batch_size)
    theirs = samples_per_second(sliced, batch_size, 0.5)
    work = f"{kind} zarr windows of 16 from RAM, batches of {batch_size}"
    return Row(work, "slicing each window", "samples/s", ours, theirs, target)


def _sliced_batches(arrays: dict, ends: list[int], batch_size: int) -> Iterator[dict]:
    """One window at a time from NumPy arrays, with its bounds worked out beforehand."""
    bounds = []
    for start, end in zip([0, *ends], ends):
        for step in range(start, end):
            first, last = step + OFFSETS.start, step + OFFSETS.stop
            bounds.append((max(first, start), min(last, end), max(0, start - first)))

    def window(array: np.ndarray, first: int, last: int, before: int) -> np.ndarray:
        steps = array[first:last]
        if last - first == len(OFFSETS):
            return steps
        padded = np.empty((len(OFFSETS), *array.shape[1:]), array.dtype)
        after = before + last - first
        padded[:before], padded[before:after], padded[after:] = steps[0], steps, steps[-1]
        return padded

    rng = np.random.default_rng(0)
    while True:
        chosen = [bounds[n] for n in rng.integers(0, len(bounds), batch_size).tolist()]
        yield {name: np.stack([window(a, *at) for at in chosen]) for name, a in arrays.items()}


def _tiled_buffer(source: Path, times: int) -> Path:
    """Each episode is two copies of the whole recording: 124 steps, as long as Push-T's are."""
    target = SCRATCH / f"{source.stem}.x{times}.zarr"
    if not (target / "meta").exists():
        old, new = (
            zarr.open_group(source, mode="r"),
            zarr.open_group(target, mode="w", zarr_format=2),
        )
        for name, array in old["data"].arrays():
            values = np.concatenate([array[:]] * times)
            new.create_array(f"data/{name}", data=values, chunks=array.chunks)
        length = 2 * old["data/action"].shape[0]
        new.create_array("meta/episode_ends", data=np.arange(1, times // 2 + 1) * length)
    return target


if __name__ == "__main__":
    report(rows())
