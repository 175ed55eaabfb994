"""ManiSkill's and robomimic's own loaders. Runs in their environment, and prints JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from harness import peak_megabytes, samples_per_second, warm_up


def measure(
    path: str, make_dataset: Callable[[], Any], batch_size: int, loads: int = 1
) -> dict[str, float]:
    """The time and memory of loading, and the better rate of 0 and 2 workers."""
    before, times, peaks = peak_megabytes(), [], []
    for _ in range(loads):
        dataset = None
        warm_up(path, 4000)
        began = time.perf_counter()
        dataset = make_dataset()
        times.append(time.perf_counter() - began)
        peaks.append(peak_megabytes() - before)
    result = {"seconds": statistics.median(times), "megabytes": peaks[0]}
    rates = []
    for workers in (0, 2):
        # Endless, so that the peer does not pay for restarting its workers between epochs.
        sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**12)
        loader = torch.utils.data.DataLoader(
            dataset, batch_size, sampler=sampler, num_workers=workers
        )
        rates.append(samples_per_second(loader, batch_size))
    return result | {"rate": max(rates)}


def maniskill(path: str, batch_size: str) -> dict[str, float]:
    from mani_skill.trajectory.dataset import ManiSkillTrajectoryDataset

    return measure(path, lambda: ManiSkillTrajectoryDataset(path), int(batch_size), loads=3)


def _sequence_dataset(path: str, keys: list[str], **options: Any) -> Any:
    from robomimic.utils import obs_utils
    from robomimic.utils.dataset import SequenceDataset

    cameras = [key for key in keys if key.endswith("_image")]
    modalities = {"low_dim": [key for key in keys if key not in cameras], "rgb": cameras}
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": modalities})
    return SequenceDataset(path, keys, ("actions",), load_next_obs=False, **options)


def robomimic(path: str, batch_size: str, cache: str, *keys: str) -> dict[str, float]:
    return measure(
        path,
        lambda: _sequence_dataset(path, list(keys), seq_length=10, hdf5_cache_mode=cache),
        int(batch_size),
    )


def robomimic_windows(path: str, target: str, settings: str) -> str:
    """Saves every window of `SequenceDataset` for each of the settings."""
    arrays = {}
    for number, options in enumerate(json.loads(settings)):
        dataset = _sequence_dataset(path, ["object"], get_pad_mask=True, **options)
        records = [dataset[index] for index in range(len(dataset))]
        arrays[f"{number} obs"] = np.stack([record["obs"]["object"] for record in records])
        arrays[f"{number} action"] = np.stack([record["actions"] for record in records])
        arrays[f"{number} mask"] = np.stack([record["pad_mask"][:, 0] for record in records])
    np.savez(target, **arrays)
    return target


if __name__ == "__main__":
    task = {task.__name__: task for task in (maniskill, robomimic, robomimic_windows)}[sys.argv[1]]
    print("\n" + json.dumps(task(*sys.argv[2:])))
