"""Files with damage in a known place."""

import h5py
import numpy as np

STEPS = 12


def write_damaged(folder, frames, chunk=4, episodes=5, key="obs/rgb"):
    """A file in which the chunks of `key` with these (episode, step) are damaged, and its trees."""
    path, rng, trees = folder / "damaged.h5", np.random.default_rng(0), []
    with h5py.File(path, "w") as file:
        for number in range(episodes):
            arrays = {
                "actions": rng.uniform(1, 2, (STEPS, 2)).astype(np.float32),
                "obs/rgb": rng.integers(1, 9, (STEPS + 1, 40, 40, 3), np.uint8),
            }
            for name, array in arrays.items():
                layout = {"compression": "gzip", "chunks": (chunk, *array.shape[1:])}
                file.create_dataset(f"traj_{number}/{name}", data=array, **layout)
            trees.append({"action": arrays["actions"], "obs": {"rgb": arrays["obs/rgb"][:STEPS]}})
        chunks = [file[f"traj_{e}/{key}"].id.get_chunk_info(t // chunk) for e, t in frames]
    with path.open("r+b") as stream:
        for info in chunks:
            stream.seek(info.byte_offset + 4)
            stream.write(b"\xff" * (info.size - 4))
    return path, trees


def shard_of(sample, number=0):
    return sample.path / "1.0.0" / f"toy-train.tfrecord-0000{number}-of-00003"


def damage_a_frame(path, name):
    """Spoils the first compressed chunk of an HDF5 dataset."""
    with h5py.File(path) as file:
        offset = file[name].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as stream:
        stream.seek(offset + 4)
        stream.write(b"\xff" * 16)
