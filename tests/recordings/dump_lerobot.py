"""Saves what LeRobot reads from a recording, as NAME.npz beside it.

    python dump_lerobot.py lerobot/v30_video

Needs a version of lerobot that opens the recording, and reads nothing but the folder. Arrays have
LeRobot's names and a row for each step. Frames are uint8 with channels last, and to save room
there are only those of the steps in `steps_with_frames`.
"""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def main(folder):
    dataset = LeRobotDataset(f"local/{folder.name}", root=folder)
    steps = [dataset[number] for number in range(len(dataset))]
    arrays = {key: np.array([np.asarray(step[key]) for step in steps]) for key in steps[0]}
    # Each episode's first and last step, where a frame from its neighbour would show.
    firsts = np.flatnonzero(arrays["frame_index"] == 0)
    kept = arrays["steps_with_frames"] = np.union1d(firsts, (firsts - 1) % len(steps))
    for key in dataset.meta.camera_keys:
        arrays[key] = np.rint(255 * arrays[key][kept]).astype(np.uint8).transpose(0, 2, 3, 1)
    np.savez_compressed(folder.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
