"""LeRobot's own writer and loader. Runs in its environment, and prints JSON."""

import itertools
import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from harness import samples_per_second
from lerobot.datasets.dataset_tools import merge_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2

NAME = "local/benchmark"
FPS = 30
CAMERAS = ("observation.images.front", "observation.images.wrist")
EPISODE_STEPS = 200
# Encoding AV1 is slow, so only this many episodes are recorded, and then merged over and over.
AV1_EPISODES = 2


def build(root: str, kind: str, footage: str, megabytes: str) -> str:
    """Writes a dataset of `"video"` at 480x640, or of `"image"` at 256x256, of at least a size."""
    target, nbytes = Path(root), int(megabytes) * 10**6
    recorded, merged = target.with_suffix(".recorded"), target.with_suffix(".merged")
    for unfinished in (recorded, merged):
        shutil.rmtree(unfinished, ignore_errors=True)
    _record(recorded, kind, footage, nbytes)
    if kind == "image":
        return str(recorded.rename(target))
    copies = [LeRobotDataset(NAME, recorded)] * (nbytes // _size_of(recorded) + 1)
    merge_datasets(copies, NAME, merged)
    shutil.rmtree(recorded)
    return str(merged.rename(target))


def _record(root: Path, kind: str, footage: str, nbytes: int) -> None:
    """With the writer's default settings. Each camera of each episode sees another crop."""
    height, width = (480, 640) if kind == "video" else (256, 256)
    camera = {"dtype": kind, "shape": (height, width, 3), "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (7,), "names": None}
    features = dict.fromkeys(CAMERAS, camera) | {"observation.state": vector, "action": vector}
    dataset = LeRobotDataset.create(NAME, FPS, features, root, use_videos=kind == "video")
    with av.open(footage) as container:
        pictures = [f.to_image() for f in itertools.islice(container.decode(video=0), 1000)]
    rng = np.random.default_rng(0)
    while dataset.num_episodes < AV1_EPISODES if kind == "video" else _size_of(root) < nbytes:
        first = int(rng.integers(len(pictures)))
        margins = rng.uniform(0, 0.02, (len(CAMERAS), 4)) * np.tile(pictures[0].size, 2)
        crops = np.r_[0, 0, pictures[0].size] + margins * [1, 1, -1, -1]
        for step in range(EPISODE_STEPS):
            picture = pictures[(first + step) % len(pictures)]
            frame: dict[str, Any] = {
                key: np.asarray(picture.resize((width, height), box=tuple(crop)))
                for key, crop in zip(CAMERAS, crops)
            }
            frame["observation.state"], frame["action"] = rng.normal(size=(2, 7)).astype("f4")
            dataset.add_frame(frame | {"task": "Tidy the table."})
        dataset.save_episode()
    dataset.finalize()


def _size_of(root: Path) -> int:
    return sum(file.stat().st_size for file in (*root.rglob("*.mp4"), *root.rglob("*.parquet")))


def _dataset(path: str, actions: str, size: str) -> LeRobotDataset:
    """With torchcodec, its default and quickest video backend."""
    resize = json.loads(size)
    return LeRobotDataset(
        NAME,
        path,
        image_transforms=resize and v2.Resize(resize, antialias=True),
        delta_timestamps={"action": [step / FPS for step in range(int(actions))]},
        video_backend="torchcodec",
        return_uint8=True,
    )


def measure(
    path: str, actions: str, size: str, batch_size: str, indices: str, target: str
) -> dict[int, float]:
    """The rates with 2 and 0 workers, in that order: its open decoders don't survive a fork.

    Then the records at `indices` are saved to `target`.
    """
    dataset, count, rates = _dataset(path, actions, size), int(batch_size), {}
    for workers in (2, 0):
        # Endless, so that the peer does not pay for restarting its workers between epochs.
        sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**12)
        loader = torch.utils.data.DataLoader(dataset, count, sampler=sampler, num_workers=workers)
        rates[workers] = samples_per_second(loader, count, seconds=2)
    _save([dataset[index] for index in json.loads(indices)], target)
    return rates


def rate(path: str, actions: str, size: str, batch_size: str) -> dict[int, float]:
    """`measure` for video on which a batch takes seconds, and the workers' come in pairs."""
    dataset, count, rates = _dataset(path, actions, size), int(batch_size), {}
    for workers in (2, 0):
        sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**12)
        loader = torch.utils.data.DataLoader(dataset, count, sampler=sampler, num_workers=workers)
        rounds = zip(*[iter(loader)] * max(1, workers))
        next(rounds)
        samples, began = 0, time.perf_counter()
        while time.perf_counter() - began < 6:
            samples += count * len(next(rounds))
        rates[workers] = samples / (time.perf_counter() - began)
        del rounds
    return rates


def _save(records: list[dict[str, Any]], target: str) -> None:
    """With frames as uint8 and channels last."""
    arrays: dict[str, Any] = {key: np.stack([r[key] for r in records]) for key in records[0]}
    for key in CAMERAS:
        frames = np.moveaxis(arrays[key], -3, -1)
        arrays[key] = frames if frames.dtype == np.uint8 else np.rint(frames * 255).astype(np.uint8)
    np.savez(target, **arrays)


if __name__ == "__main__":
    task = {task.__name__: task for task in (build, measure, rate)}[sys.argv[1]]
    print("\n" + json.dumps(task(*sys.argv[2:])))
