"""Windows from LeRobot video in each cache mode, beside `LeRobotDataset`."""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from harness import DATA, ROOT, SCRATCH, Row, in_own_process, report, samples_per_second

import jaxtraj

DATASET = DATA / "recorded/bench/v30_video_256"
OFFSETS = {"obs": [-1, 0], "action": list(range(16))}
BATCH_SIZE = 16
TARGETS = {"low_dim": 4, "disk": 50, "all": 50}


def rows() -> Iterator[Row]:
    if "JAXTRAJ_PEER_LEROBOT" not in os.environ:
        print("Skipping LeRobot: JAXTRAJ_PEER_LEROBOT is not set.", file=sys.stderr)
        return
    os.environ["JAXTRAJ_CACHE_DIR"] = str(SCRATCH / "cache")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    check_windows_against_peer()
    theirs = _peer("rate", BATCH_SIZE)["rate"]
    for cache, target in TARGETS.items():
        ours = samples_per_second(jaxtraj.batches(_source(cache), BATCH_SIZE), BATCH_SIZE)
        work = f'AV1 video, 2 frames x 2 cameras + 16 actions, batch {BATCH_SIZE}, `"{cache}"`'
        yield Row(work, "`LeRobotDataset`", "samples/s", ours, theirs, target)


def _source(cache: str) -> jaxtraj.WindowSource:
    return jaxtraj.WindowSource(jaxtraj.load(DATASET, cache=cache), OFFSETS)


def _peer(task: str, *arguments: object) -> Any:
    os.environ.setdefault("HF_DATASETS_CACHE", str(SCRATCH / "huggingface"))
    script, python = ROOT / "benchmarks" / "lerobot_peer.py", os.environ["JAXTRAJ_PEER_LEROBOT"]
    return in_own_process(script, task, DATASET, json.dumps(OFFSETS), *arguments, python=python)


def check_windows_against_peer() -> None:
    """Both sides do the same work: the same frames, actions and padding for a record."""
    source = _source("low_dim")
    indices = [
        0,
        len(source) - 1,
        *np.random.default_rng(0).integers(len(source), size=30).tolist(),
    ]
    theirs = np.load(_peer("windows", json.dumps(indices), SCRATCH / "lerobot_windows.npz"))
    ours = source.take(indices)
    np.testing.assert_array_equal(ours["action"], theirs["action"])
    np.testing.assert_array_equal(ours["obs"]["state"], theirs["observation.state"])
    np.testing.assert_array_equal(ours["mask"]["action"], ~theirs["action_is_pad"])
    np.testing.assert_array_equal(ours["mask"]["obs"], ~theirs["observation.state_is_pad"])
    for camera, frames in ours["obs"]["images"].items():
        # Builds of FFmpeg round differently from YUV to RGB.
        difference = frames.astype(np.int16) - theirs[f"observation.images.{camera}"]
        assert np.abs(difference).max() <= 3, camera


if __name__ == "__main__":
    report(rows())
