"""A full shuffle from a server on loopback that waits 30 ms before each answer.

python benchmarks/streamed_shuffle.py [NAME ...]

Two cameras of real 480x640 footage, beside the same batches from local files. A run is one epoch of
every 11th step, so that no two samples share a chunk, as in a large dataset. It counts from the
call of `batches`, and so pays for the videos' headers. The server shares the cores, so it is
a light one; see `light_server.py`.
"""

import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import gil_share
import grain  # noqa: F401  Importing is not timed.
import h5py
import numpy as np
import shuffled_video
from harness import DATA, SCRATCH, Row, in_rounds, report, warm_up
from light_server import LightServer

import jaxtraj

DELAY, STRIDE, BATCH_SIZE, ACTIONS = 0.03, 11, 32, 50
EPISODES, ROUNDS = 64, 3


def rows(*names: str) -> Iterator[Row]:
    if (footage := min(DATA.glob("public/real_camera/*.mp4"), default=None)) is None:
        print("Skipping the streamed shuffle: it needs a video.", file=sys.stderr)
        return
    os.environ |= {"HF_HUB_CACHE": str(SCRATCH / "hub_cache"), "HF_HUB_OFFLINE": "0"}
    os.environ |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    datasets = {
        "v3": ("LeRobot v3.0, AV1", lambda: shuffled_video._dataset("av1_2", EPISODES), 0.6),
        "v2": ("LeRobot v2.1, AV1", lambda: gil_share._dataset("av1", footage), 0.6),
        "jpeg": ("Saved JPEG", lambda: gil_share._dataset("jpeg", footage), None),
    }
    with LightServer(SCRATCH, DELAY) as server:
        for name in names or datasets:
            work, make, target = datasets[name]
            warm_up(folder := make(), 1000)
            places = {"a web server": {"path": server.url(folder.name)}}
            if name == "v3":
                hub = {"path": server.hub(folder.name), "storage_options": server.options}
                places["the hub"] = hub
            yield from _compare(work, folder, places, server, target)


def _compare(
    work: str, folder: Path, places: dict[str, Any], server: LightServer, target: float | None
) -> Iterator[Row]:
    fetched = {}

    def source_of(**options: Any) -> jaxtraj.WindowSource:
        episodes = jaxtraj.load(**options, cache="low_dim", limit=EPISODES, progress=False)
        return jaxtraj.WindowSource(episodes, {"action": range(ACTIONS)}, stride=STRIDE)

    def rate(place: str | None) -> float:
        source = source_of(**places[place], stream=True) if place else source_of(path=folder)
        server.counts()
        began = time.perf_counter()
        for _ in jaxtraj.batches(source, BATCH_SIZE, num_epochs=1):
            pass
        seconds = time.perf_counter() - began
        fetched[place] = server.counts()
        return len(source) / seconds

    measures = [functools.partial(rate, place) for place in (None, *places)]
    local, *rates = in_rounds(*measures, rounds=ROUNDS)
    for place, ours in zip(places, rates):
        yield Row(f"{work}, shuffled from {place}", "Local files", "samples/s", ours, local, target)
    counts, source = fetched["a web server"], source_of(path=folder)
    needed = len(source.episodes) * _needed_bytes(folder, int(source.episodes.lengths[0]))
    work += f", at {counts['requests'] / len(source):.2f} requests a sample"
    work += f" and {counts['bytes'] / needed:.2f} of the bytes needed"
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
