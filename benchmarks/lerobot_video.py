"""Samples of camera-size frames, beside `LeRobotDataset` and the bare codec.

python benchmarks/lerobot_video.py [VIDEO]

LeRobot's own writer makes the datasets from any footage, on the first run, which takes minutes.
LeRobot decodes with the FFmpeg that it finds, so give it a recent one.
"""

import argparse
import bisect
import json
import os
import random
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from harness import (
    DATA,
    ROOT,
    SCRATCH,
    Row,
    in_own_process,
    in_rounds,
    report,
    samples_per_second,
    warm_up,
)

import jaxtraj
from jaxtraj._base.threads import default_threads

ACTIONS, BATCH_SIZE, CAMERAS = 50, 32, 2
SMALL = (168, 224)
# Of encoded frames in each dataset: more than any cache, on either side.
MEGABYTES = 320
# A twentieth of the resized frames, so that few are kept.
MAX_MEMORY = "230MB"
# Decoded, these take 1.5 GB.
EPISODES_ON_DISK = 4
PEER = "`LeRobotDataset`"


def rows(footage: Path | None = None) -> Iterator[Row]:
    footage = footage or min(DATA.glob("public/real_camera/*.mp4"), default=None)
    if "JAXTRAJ_PEER_LEROBOT" not in os.environ or footage is None:
        print("Skipping LeRobot: it needs JAXTRAJ_PEER_LEROBOT and a video.", file=sys.stderr)
        return
    os.environ["JAXTRAJ_CACHE_DIR"] = str(SCRATCH / "cache")
    os.environ.setdefault("HF_DATASETS_CACHE", str(SCRATCH / "huggingface"))
    SCRATCH.mkdir(parents=True, exist_ok=True)
    yield from video_rows(_dataset("av1", "video", footage))
    yield from image_rows(_dataset("png", "image", footage))


def video_rows(dataset: Path) -> Iterator[Row]:
    work = "AV1 480x640"
    bare = BareCodec(dataset)
    theirs, ours, codec = in_rounds(
        lambda: _their_rate(dataset), lambda: _our_rate(dataset), partial(bare.rate, "rgb24")
    )
    yield Row(work, PEER, "samples/s", ours, theirs, 2.8)
    yield Row(work, "The bare codec, to RGB", "samples/s", ours, codec, 0.9)
    yield Row(work, "The bare codec, left as YUV", "samples/s", ours, bare.rate(None))
    del bare
    ours = _our_rate(dataset, cache="disk", limit=EPISODES_ON_DISK)
    yield Row(f'{work}, `"disk"`, {EPISODES_ON_DISK} episodes', PEER, "samples/s", ours, theirs)

    theirs, ours = in_rounds(lambda: _their_rate(dataset, SMALL), lambda: _our_rate(dataset, SMALL))
    work += f", resized to {SMALL[0]}x{SMALL[1]}"
    yield Row(work, f"{PEER} with torchvision's resize", "samples/s", ours, theirs, 2)


def image_rows(dataset: Path) -> Iterator[Row]:
    theirs = _their_rate(dataset)
    nbytes = sum(table.stat().st_size for table in dataset.glob("data/*/*.parquet"))
    for where, budget in (("within", 2 * nbytes), ("at four times", nbytes // 4)):
        work = f"PNG 256x256 inside Parquet, {where} `max_memory`"
        yield Row(work, PEER, "samples/s", _our_rate(dataset, max_memory=budget), theirs, 1.5)


class BareCodec:
    """The least that a batch takes: random frames from their key frames on, on every core.

    The packets are in memory, each thread keeps one decoder, and the pictures go nowhere.
    """

    def __init__(self, dataset: Path) -> None:
        self._packets: list[av.Packet] = []
        for path in dataset.glob("videos/*/*/*.mp4"):
            with av.open(str(path)) as container:
                self._packets += [packet for packet in container.demux(video=0) if packet.size]
        self._keys = [n for n, packet in enumerate(self._packets) if packet.is_keyframe]
        self._own = threading.local()

    def rate(self, pixel_format: str | None) -> float:
        rng, threads = np.random.default_rng(0), default_threads()

        def batches(pool: ThreadPoolExecutor) -> Iterator[object]:
            while True:  # Several at once, so that threads seldom wait for each other.
                frames = rng.integers(len(self._packets), size=4 * BATCH_SIZE * CAMERAS).tolist()
                yield list(pool.map(lambda frame: self._decode(frame, pixel_format), frames))

        with ThreadPoolExecutor(threads, initializer=self._open) as pool:
            return samples_per_second(batches(pool), 4 * BATCH_SIZE)

    def _open(self) -> None:
        self._own.context = av.CodecContext.create("libdav1d", "r")
        self._own.context.thread_count = 1
        self._own.reformatter = av.video.reformatter.VideoReformatter()

    def _decode(self, frame: int, pixel_format: str | None) -> None:
        key = self._keys[bisect.bisect_right(self._keys, frame) - 1]
        for packet in self._packets[key : frame + 1]:
            (picture,) = self._own.context.decode(packet)
        if pixel_format:
            self._own.reformatter.reformat(picture, format=pixel_format, threads=1)


def _dataset(name: str, kind: str, footage: Path) -> Path:
    dataset = SCRATCH / f"lerobot_{name}_{footage.stem}"
    if not dataset.exists():
        _peer("build", dataset, kind, footage, MEGABYTES)
    warm_up(dataset, 1000)
    return dataset


def _source(dataset: Path, size: tuple[int, int] | None, **options: Any) -> jaxtraj.WindowSource:
    resize = size and {"obs/images": size}
    options = {"cache": "low_dim", "resize": resize, "max_memory": MAX_MEMORY} | options
    return jaxtraj.WindowSource(jaxtraj.load(dataset, **options), {"action": range(ACTIONS)})


def _our_rate(dataset: Path, size: tuple[int, int] | None = None, **options: Any) -> float:
    batches = jaxtraj.batches(_source(dataset, size, **options), BATCH_SIZE)
    return samples_per_second(batches, BATCH_SIZE, seconds=1.5)


def _their_rate(dataset: Path, size: tuple[int, int] | None = None) -> float:
    """The better of its settings. Both sides must give the same samples."""
    source, saved = _source(dataset, size), SCRATCH / "lerobot_samples.npz"
    indices = [0, len(source) - 1, *random.Random(0).sample(range(len(source)), 14)]
    rates = _peer("measure", dataset, ACTIONS, json.dumps(size), BATCH_SIZE, indices, saved)
    ours, theirs = source.take(indices), np.load(saved)
    np.testing.assert_array_equal(ours["action"], theirs["action"])
    np.testing.assert_array_equal(ours["obs"]["state"], theirs["observation.state"])
    np.testing.assert_array_equal(ours["mask"]["action"], ~theirs["action_is_pad"])
    for camera, frames in ours["obs"]["images"].items():
        # Builds of FFmpeg round differently from YUV to RGB.
        difference = frames.astype(np.int16) - theirs[f"observation.images.{camera}"]
        assert np.abs(difference).max() <= 3, camera
    print(f"LeRobot by workers, {dataset.name}, resized to {size}: {rates}", file=sys.stderr)
    return max(rates.values())


def _peer(task: str, *arguments: object) -> Any:
    script, python = ROOT / "benchmarks" / "lerobot_peer.py", os.environ["JAXTRAJ_PEER_LEROBOT"]
    return in_own_process(script, task, *arguments, python=python)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path, help="by default, from JAXTRAJ_TEST_DATA")
    report(rows(parser.parse_args().video))
