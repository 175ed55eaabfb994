import numpy as np

from samples import Sample
from samples.frames import smooth_frames

LENGTHS = (7, 12, 2, 9, 5)


def write(path, rng):
    """A folder of `.npz` files: two episodes flat in a compressed one, then one in each."""
    path.mkdir()
    stored = [
        {
            "obs_state": rng.normal(size=(length + 1, 5)).astype(np.float32),
            "obs_rgb": smooth_frames(rng, length + 1),
            "actions": rng.normal(size=(length, 3)).astype(np.float32),
            "dones": np.arange(length) == length - 1,
        }
        for length in LENGTHS
    ]
    joined = {name: np.concatenate([own[name] for own in stored[:2]]) for name in stored[0]}
    np.savez_compressed(path / "run_0.npz", **joined)
    for number, own in enumerate(stored[2:], 1):
        np.savez(path / f"run_{number}.npz", **own, seed=number)
    observed = ("state", "rgb")
    episodes = [
        {f"obs/{name}": own[f"obs_{name}"][:-1] for name in observed}
        | {"action": own["actions"], "done": own["dones"]}
        for own in stored
    ]
    following = [
        {f"next_obs/{name}": own[f"obs_{name}"][1:] for name in observed} for own in stored
    ]
    return Sample(path, "arrays", episodes, following)


WRITERS = {"recordings": write}
