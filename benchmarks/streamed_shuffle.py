"""A full shuffle from a server on loopback that waits 30 ms before each answer.

python benchmarks/streamed_shuffle.py [NAME ...]

Two cameras of real 480x640 footage, beside the same batches from local files. A run is one epoch of
every 19th step, so that no two samples share a chunk, as in a large dataset. It counts from the
call of `batches`, and so pays for the videos' headers. The server shares the cores.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import gil_share
import h5py
import numpy as np
import shuffled_video
from harness import DATA, SCRATCH, Row, in_rounds, report, warm_up
from stand_in import StandInProcess

import jaxtraj

DELAY, STRIDE, BATCH_SIZE, ACTIONS = 0.03, 19, 32, 50
ROUNDS = 3


def rows(*names: str) -> Iterator[Row]:
    if (footage := min(DATA.glob("public/real_camera/*.mp4"), default=None)) is None:
        print("Skipping the streamed shuffle: it needs a video.", file=sys.stderr)
        return
    cases = {
        "v3": ("LeRobot v3.0, AV1", "web", 0.6),
        "hub": ("LeRobot v3.0, AV1", "hub", 0.6),
        "v2": ("LeRobot v2.1, AV1", "web", 0.6),
        "jpeg": ("Saved JPEG", "web", None),
    }
    with StandInProcess(SCRATCH, DELAY) as server:
        for name in names or cases:
            if name in ("v3", "hub"):
                folder = shuffled_video._dataset("av1_2", 64)
            else:
                folder = gil_share._dataset("av1" if name == "v2" else "jpeg", footage)
            yield from _compare(folder, server, *cases[name])


def _compare(
    folder: Path, server: StandInProcess, work: str, where: str, target: float | None
) -> Iterator[Row]:
    warm_up(folder, 1000)
    remote: dict[str, Any] = {"path": server.url(folder.name), "stream": True}
    if where == "hub":
        remote |= {"path": server.hub(folder.name), "storage_options": server.options}
    fetched = []

    def rate(**options: Any) -> float:
        episodes = jaxtraj.load(**options, limit=64, progress=False)
        source = jaxtraj.WindowSource(episodes, {"action": range(ACTIONS)}, stride=STRIDE)
        server.counts()
        began = time.perf_counter()
        for _ in jaxtraj.batches(source, BATCH_SIZE, num_epochs=1):
            pass
        seconds = time.perf_counter() - began
        fetched.append({**server.counts(), "samples": len(source)})
        return len(source) / seconds

    local, ours = in_rounds(
        lambda: rate(path=folder, cache="low_dim"), lambda: rate(**remote), rounds=ROUNDS
    )
    work = f"{work}, shuffled from the {where}"
    yield Row(work, "Local files", "samples/s", ours, local, target)
    counts, episodes = fetched[-1], jaxtraj.load(folder, cache="low_dim", limit=64)
    needed = len(episodes) * _needed_bytes(folder, int(episodes.lengths[0]))
    work += f": {counts['requests'] / counts['samples']:.2f} requests a sample"
    work += f", and {counts['bytes'] / needed:.2f} of the bytes needed"
    yield Row(work, "1.5 times those", "MB", counts["bytes"] / 1e6, 1.5 * needed / 1e6, 1)


def _needed_bytes(folder: Path, steps: int) -> int:
    """Of an episode's samples, by PyAV or h5py. All episodes show the same footage."""
    frames, sizes = np.arange(0, steps, STRIDE), []
    if saved := min(folder.glob("*.h5"), default=None):
        with h5py.File(saved) as file:
            cameras = file["obs/images"].values()
            return sum(int(np.diff(camera["offsets"])[frames].sum()) for camera in cameras)
    for camera in shuffled_video.CAMERAS:
        with av.open(str(min(folder.glob(f"videos/**/{camera}/**/*.mp4")))) as container:
            packets = [packet for packet in container.demux(video=0) if packet.size]
        keys = np.flatnonzero([packet.is_keyframe for packet in packets])
        for key, frame in zip(keys[keys.searchsorted(frames, side="right") - 1], frames):
            sizes += [packet.size for packet in packets[key : frame + 1]]
    return sum(sizes)


if __name__ == "__main__":
    report(rows(*sys.argv[1:]))
