"""Shuffled steps of an RLDS dataset with two cameras, beside tf.data; and what a stream reads.

Usage: python benchmarks/rlds_frames.py [VIDEO]

TFDS's own writer builds the dataset, once, from the frames of a video of a real scene.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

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

EPISODES, LENGTH = 80, 100
# A little larger than the dataset's frames, which are cut from it at random.
SCENE_HEIGHT, SCENE_WIDTH = 264, 352
BATCH_SIZE = 32
SECONDS = 1
KEYS = ["obs", "action"]
TARGETS = {"low_dim": 1.2, "disk": None}
# Links to each shard, for a dataset in which one batch meets few of the episodes.
COPIES = 100
PEER = ROOT / "benchmarks" / "tfds_peer.py"


def rows(video: Path | None = None) -> Iterator[Row]:
    python = os.environ.get("JAXTRAJ_PEER_TFDS")
    video = video or next(iter(sorted(DATA.glob("public/real_camera/*.mp4"))), None)
    if python is None or video is None:
        print("Skipping the RLDS rows: they need JAXTRAJ_PEER_TFDS and a video.", file=sys.stderr)
        return
    os.environ["JAXTRAJ_CACHE_DIR"] = str(SCRATCH / "cache")
    folder = build(video, python)
    check_steps_against_peer(folder, python)
    warm_up(folder, 1000)

    def their_rate() -> float:
        rates = in_own_process(PEER, "rates", folder, BATCH_SIZE, SECONDS, python=python)
        return max(rates.values())

    theirs, *rates = in_rounds(their_rate, *(partial(our_rate, folder, c) for c in TARGETS))
    for (cache, target), ours in zip(TARGETS.items(), rates):
        work = f'RLDS, two 180x320 JPEG cameras, batch {BATCH_SIZE}, global shuffle, `"{cache}"`'
        yield Row(work, "tf.data, 1,000-step buffer", "samples/s", ours, theirs, target)
    yield from streaming_rows(linked_copies(folder))


def our_rate(folder: Path, cache: str) -> float:
    source = jaxtraj.StepSource(jaxtraj.load(folder, keys=KEYS, cache=cache))
    with closing(iter(jaxtraj.batches(source, BATCH_SIZE))) as batches:
        return samples_per_second(batches, BATCH_SIZE, SECONDS)


def build(video: Path, python: str) -> Path:
    parent = SCRATCH / f"rlds_{video.stem}"
    folder = parent / "two_cameras" / "1.0.0"
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        size = {"height": SCENE_HEIGHT, "width": SCENE_WIDTH, "interpolation": "AREA"}
        with av.open(str(video)) as container:
            frames = [f.to_ndarray(format="rgb24", **size) for f in container.decode(video=0)]
        np.save(saved := parent / "frames.npy", frames)
        in_own_process(PEER, "write", saved, parent, EPISODES, LENGTH, python=python)
        saved.unlink()
    return folder


def check_steps_against_peer(folder: Path, python: str) -> None:
    """Both sides read the very same numbers and pixels."""
    in_own_process(PEER, "save", folder, 2 * LENGTH, saved := SCRATCH / "rlds.npz", python=python)
    ours = jaxtraj.load(folder, keys=KEYS, limit=2).steps()
    with np.load(saved) as theirs:
        for key, values in (ours["obs"] | {"action": ours["action"]}).items():
            np.testing.assert_array_equal(values, theirs[key])
    saved.unlink()


def linked_copies(folder: Path) -> Path:
    """The dataset `COPIES` times over, in no more disk space."""
    larger = folder.parent.parent / "linked"
    shutil.rmtree(larger, ignore_errors=True)
    larger.mkdir()
    shards = sorted(folder.glob("*.tfrecord-*")) * COPIES
    for number, shard in enumerate(shards):
        os.link(shard, larger / f"two_cameras-train.tfrecord-{number:05}-of-{len(shards):05}")
    info = json.loads((folder / "dataset_info.json").read_text())
    [split] = info["splits"]
    split["numBytes"] = str(int(split["numBytes"]) * COPIES)
    split["shardLengths"] *= COPIES
    (larger / "dataset_info.json").write_text(json.dumps(info))
    shutil.copy(folder / "features.json", larger)
    return larger


def streaming_rows(folder: Path) -> Iterator[Row]:
    """Bytes read with `stream=True`, counting what prefetching has read of later batches."""
    counts, preadv = [], os.preadv
    with mock.patch("os.preadv", lambda *how: counts.append(count := preadv(*how)) or count):
        episodes = jaxtraj.load(folder, keys=KEYS, stream=True)
        read = {"`load`": sum(counts)}
        with closing(iter(jaxtraj.batches(jaxtraj.StepSource(episodes), BATCH_SIZE))) as batches:
            next(batches)
            read["`load` and the first batch"] = sum(counts)
    total = sum(shard.stat().st_size for shard in folder.glob("*.tfrecord-*"))
    for stage, count in read.items():
        work = f"RLDS, {len(episodes):,} episodes, `stream=True`: {stage} ({count / total:.2%})"
        yield Row(work, "All its bytes", "MB", count / 1e6, total / 1e6, round(1 / 0.03, 1))


if __name__ == "__main__":
    report(rows(*map(Path, sys.argv[1:2])))
