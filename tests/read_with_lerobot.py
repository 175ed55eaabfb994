"""Run by LeRobot's own Python: dumps what its reader gives for datasets, and trains on them.

Usage: read_with_lerobot.py FOLDER... Each FOLDER gets a FOLDER.npz beside it.
"""

import os
import sys

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_GCE_CHECK": "true"}

import numpy as np
import torch
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.factory import make_policy, make_pre_post_processors


def items(dataset):
    found = [dataset[n] for n in range(len(dataset))]
    return {key: np.stack([np.asarray(item[key]) for item in found]) for key in found[0]}


def losses(root, meta):
    """Of a small ACT with a random backbone, stepped on one batch."""
    torch.manual_seed(0)
    sizes = {"dim_model": 32, "dim_feedforward": 32, "n_heads": 2, "n_encoder_layers": 1}
    sizes |= {"n_vae_encoder_layers": 1, "chunk_size": 4, "n_action_steps": 4}
    config = ACTConfig(device="cpu", pretrained_backbone_weights=None, dropout=0.0, **sizes)
    dataset = LeRobotDataset("a/b", root, delta_timestamps=resolve_delta_timestamps(config, meta))
    policy = make_policy(config, ds_meta=dataset.meta)
    prepare, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    batch = prepare(next(iter(torch.utils.data.DataLoader(dataset, 4, shuffle=True))))
    optimizer, found = torch.optim.Adam(policy.parameters(), 3e-4), []
    for _ in range(6):
        loss, _ = policy.train().forward(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


for root in sys.argv[1:]:
    dataset = LeRobotDataset("a/b", root, return_uint8=True, video_backend="pyav")
    meta = dataset.meta
    dump = {f"item/{key}": values for key, values in items(dataset).items()}
    deltas = {"action": [0, 1 / meta.fps, 2 / meta.fps]}
    deltas |= {key: [-1 / meta.fps, 0] for key in meta.video_keys}
    windows = LeRobotDataset("a/b", root, return_uint8=True, delta_timestamps=deltas)
    dump |= {f"window/{key}": values for key, values in items(windows).items()}
    dump |= {f"stats/{k}/{n}": v for k, own in meta.stats.items() for n, v in own.items()}
    if os.path.basename(root).startswith("train"):
        dump["losses"] = losses(root, meta)
    np.savez(f"{root}.npz", **dump)
