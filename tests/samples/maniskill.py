import json

import h5py
import numpy as np

from samples import Sample

LENGTHS = (7, 12, 3, 9, 5, 6, 4, 8, 2, 10, 11)


def stored_episode(rng, length, images=True):
    """One episode under ManiSkill's own names."""
    rows = length + 1
    episode = {
        "obs/agent/qpos": rng.normal(size=(rows, 9)).astype(np.float32),
        "obs/extra/is_grasped": rng.random(rows) < 0.5,
    }
    if images:
        episode["obs/camera/rgb"] = rng.integers(0, 256, (rows, 40, 36, 3), np.uint8)
        episode["obs/camera/depth"] = rng.integers(0, 3000, (rows, 48, 48, 1), np.int16)
    return episode | {
        "actions": rng.normal(size=(length, 4)).astype(np.float32),
        "terminated": rng.random(length) < 0.3,
        "truncated": rng.random(length) < 0.3,
        "success": rng.random(length) < 0.5,
        "env_states/actors/cube": rng.normal(size=(rows, 13)).astype(np.float32),
        "rewards": rng.random(length).astype(np.float32),
    }


def write_file(path, episodes, records=None, **file_options):
    """`episodes` is a list, or a mapping from ids. `records` become the sidecar's episodes."""
    numbered = episodes if isinstance(episodes, dict) else dict(enumerate(episodes))
    with h5py.File(path, "w", **file_options) as file:
        for number, episode in numbered.items():
            group = file.create_group(f"traj_{number}", track_order=True)
            for name, values in episode.items():
                if isinstance(values, dict):
                    group.create_group(name)
                elif name.endswith(("rgb", "depth")) and values.ndim == 4:
                    chunks = (min(3, len(values)), 16, 16, 1)
                    group.create_dataset(name, data=values, chunks=chunks, compression="gzip")
                else:
                    group[name] = values
    if records is not None:
        sidecar = {"env_info": {"env_id": "PickCube-v1"}, "episodes": records}
        path.with_suffix(".json").write_text(json.dumps(sidecar))
    return path


def expected(episode):
    names = {"actions": "action", "rewards": "reward"}
    kept = {name: v for name, v in episode.items() if not name.startswith("env_states")}
    return {names.get(name, name): v[: len(episode["actions"])] for name, v in kept.items()}


def write(path, rng):
    episodes = [stored_episode(rng, length) for length in LENGTHS]
    records = [
        {"episode_id": n, "episode_seed": 100 + n, "elapsed_steps": length, "success": n % 3 > 0}
        for n, length in enumerate(LENGTHS)
    ]
    following = [{f"next_{k}": v[1:] for k, v in e.items() if k[:3] == "obs"} for e in episodes]
    write_file(path, episodes, records)
    return Sample(path, "maniskill", [expected(episode) for episode in episodes], following)


WRITERS = {"maniskill.h5": write}
