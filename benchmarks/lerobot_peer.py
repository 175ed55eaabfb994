"""LeRobot's own loader. Runs in its environment, and prints JSON."""

import json
import sys
from typing import Any

import numpy as np
import torch
from harness import samples_per_second
from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata

NAME = "local/benchmark"


def _dataset(path: str, offsets: dict[str, list[int]]) -> LeRobotDataset:
    meta = LeRobotDatasetMetadata(NAME, root=path)
    seconds = {
        key: [step / meta.fps for step in offsets["action" if key == "action" else "obs"]]
        for key in meta.features
        if key.startswith(("observation.", "action"))
    }
    return LeRobotDataset(NAME, root=path, delta_timestamps=seconds, video_backend="torchcodec")


def rate(path: str, offsets: str, batch_size: str) -> dict[str, float]:
    """The better rate of 2 and 0 workers, in that order: its open decoders don't survive a fork."""
    dataset, size, rates = _dataset(path, json.loads(offsets)), int(batch_size), []
    for workers in (2, 0):
        # Endless, so that the peer does not pay for restarting its workers between epochs.
        sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**12)
        loader = torch.utils.data.DataLoader(dataset, size, sampler=sampler, num_workers=workers)
        rates.append(samples_per_second(loader, size))
    return {"rate": max(rates)}


def windows(path: str, offsets: str, indices: str, target: str) -> str:
    """Saves these records, with frames as uint8 and channels last."""
    dataset = _dataset(path, json.loads(offsets))
    records = [dataset[index] for index in json.loads(indices)]
    arrays: dict[str, Any] = {key: np.stack([r[key] for r in records]) for key in records[0]}
    for key in dataset.meta.camera_keys:
        arrays[key] = np.rint(np.moveaxis(arrays[key], -3, -1) * 255).astype(np.uint8)
    np.savez(target, **arrays)
    return target


if __name__ == "__main__":
    task = {task.__name__: task for task in (rate, windows)}[sys.argv[1]]
    print("\n" + json.dumps(task(*sys.argv[2:])))
