"""Recordings in a lab's own layout."""

import h5py
import numpy as np


def write_run(path, value=1):
    """One episode of five steps, with `value` for actions, and pixels that count up from it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["action"] = np.full((5, 2), value, np.float32)
        pixels = (value + np.arange(5 * 48 * 48 * 3)).astype(np.uint8)
        file["obs/camera"] = pixels.reshape(5, 48, 48, 3)
    return path
