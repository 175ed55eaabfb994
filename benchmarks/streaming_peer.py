"""LeRobot's `StreamingLeRobotDataset` on a web server. Runs in its environment, and prints JSON."""

import json
import sys

import torch
from harness import samples_per_second
from lerobot.datasets import StreamingLeRobotDataset


def rate(root: str, url: str, actions: int, batch_size: int, workers: int) -> float:
    """The metadata comes from `root`, and steps and videos from `url`. The pool is its default."""
    dataset = StreamingLeRobotDataset(
        "local/benchmark",
        root,
        data_root=url,
        delta_timestamps={"action": [step / 30 for step in range(actions)]},
        video_backend="torchcodec",
        return_uint8=True,
        repeat=True,
    )
    batches = iter(torch.utils.data.DataLoader(dataset, batch_size, num_workers=workers))
    next(batches)  # Filling its pool is not timed.
    return samples_per_second(batches, batch_size, seconds=2)


if __name__ == "__main__":
    root, url, actions, batch_size = *sys.argv[1:3], *map(int, sys.argv[3:])
    # In this order, since its open decoders don't survive a fork.
    rates = {workers: rate(root, url, actions, batch_size, workers) for workers in (2, 0)}
    print("\n" + json.dumps(rates))
