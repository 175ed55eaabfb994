"""A saved dataset, written from its description in docs/api.md."""

import json

import h5py
import numpy as np

from samples import Sample
from samples.frames import decoded, encoded, smooth_frames

LENGTHS = (7, 12, 2, 9)


def write(path, rng):
    path.mkdir()
    episodes, following = [], []
    for number, length in enumerate(LENGTHS):
        files = [encoded(frame) for frame in smooth_frames(rng, length + 1)]
        state = rng.normal(size=(length + 1, 5)).astype(np.float32)
        action = rng.normal(size=(length, 3)).astype(np.float32)
        meta = {"success": bool(number % 2), "task": "stack", "seed": number, "splits": []}
        with h5py.File(path / f"episode_{number:06}.h5", "w") as file:
            file.attrs.update(length=length, meta=json.dumps(meta))
            file["obs/image/jpeg"] = np.frombuffer(b"".join(files), np.uint8)
            file["obs/image/offsets"] = np.cumsum([0, *map(len, files)], dtype=np.int64)
            file.update({"obs/state": state, "action": action})
        obs = {"obs/image": decoded(files), "obs/state": state}
        episodes.append({key: rows[:-1] for key, rows in obs.items()} | {"action": action})
        following.append({f"next_{key}": rows[1:] for key, rows in obs.items()})
    arrays = {
        key: {"dtype": rows.dtype.name, "shape": rows.shape[1:], "terminal": key != "action"}
        for key, rows in episodes[0].items()
    }
    manifest = {"format": "arrays", "version": 1, "arrays": arrays, "paths": list(arrays)}
    manifest |= {"goals": [], "unknown_goals": [], "tasks": []}
    manifest |= {"info": {"fps": 20}, "episodes": None}
    (path / "jaxtraj.json").write_text(json.dumps(manifest))
    return Sample(path, "arrays", episodes, following, atol=2)


WRITERS = {"saved_dataset": write}
