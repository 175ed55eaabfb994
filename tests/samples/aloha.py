import h5py
import numpy as np

from samples import Sample
from samples.frames import decoded, encoded, padded, smooth_frames

LENGTHS = {0: 7, 1: 12, 2: 2, 3: 9, 10: 5}
CAMERAS = ("cam_high", "cam_left_wrist")


def write_episode(path, rng, length, compress=False):
    """Writes one file as the recorder does, and returns its values by their path in the tree."""
    sizes = {"action": 14, "base_action": 2, "observations/qpos": 14, "observations/qvel": 14}
    values = {name: rng.normal(size=(length, n)).astype(np.float32) for name, n in sizes.items()}
    with h5py.File(path, "w") as file:
        file.attrs.update({"sim": False, "compress": compress})
        file.update(values)
        byte_counts = []
        for name in (f"observations/images/{camera}" for camera in CAMERAS):
            stored = values[name] = smooth_frames(rng, length)
            if compress:
                # As OpenCV does, which takes the first channel for blue.
                files = [encoded(frame[..., ::-1].copy()) for frame in stored]
                stored, values[name] = padded(files), decoded(files)[..., ::-1]
                byte_counts.append(list(map(len, files)))
            file.create_dataset(name, data=stored, chunks=(1, *stored.shape[1:]))
        if compress:
            file["compress_len"] = np.float32(byte_counts)
    return {name.replace("observations", "obs"): array for name, array in values.items()}


def write(path, rng, compress=False):
    path.mkdir()
    episodes = [
        write_episode(path / f"episode_{number}.hdf5", rng, length, compress)
        for number, length in LENGTHS.items()
    ]
    return Sample(path, "aloha", episodes, atol=2 * compress)


WRITERS = {"aloha_dataset": write, "aloha_compressed": lambda path, rng: write(path, rng, True)}
