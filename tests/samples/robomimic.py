import json

import h5py
import numpy as np

from samples import Sample

LENGTHS = (6, 13, 4, 9, 2, 11)


def stored_demo(rng, length, images=True, next_obs=True):
    """One demo under robomimic's names. `next_obs` is unrelated to `obs`, to tell them apart."""
    demo = {
        "actions": rng.normal(size=(length, 7)),
        "dones": (np.arange(length) >= length - 2).astype(np.int64),
        "rewards": rng.random(length),
        "states": rng.normal(size=(length, 32)),
    }
    for group in ("obs", "next_obs")[: 1 + next_obs]:
        demo[f"{group}/object"] = rng.normal(size=(length, 10))
        if images:
            demo[f"{group}/agentview_image"] = rng.integers(0, 256, (length, 38, 38, 3), np.uint8)
    return demo


def write_file(path, demos, masks=None, attributes=None, data_attributes=None, **dataset_options):
    """`demos` and `attributes` are mappings from ids."""
    env_args = {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}}
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update({"env_args": json.dumps(env_args), "total": 1} | (data_attributes or {}))
        for number, demo in demos.items():
            group = data.create_group(f"demo_{number}")
            group.attrs.update({"num_samples": 999, "model_file": "<mujoco/>"})
            group.attrs.update((attributes or {}).get(number, {}))
            for name, values in demo.items():
                group.create_dataset(name, data=values, **dataset_options)
        for name, numbers in (masks or {}).items():
            file[f"mask/{name}"] = np.array([f"demo_{n}".encode() for n in numbers])
    return path


def expected(demo):
    names = {"actions": "action", "rewards": "reward", "dones": "done"}
    return {names.get(k, k): v for k, v in demo.items() if not k.startswith(("states", "next_obs"))}


def write(path, rng):
    demos = {3 * n + 1: stored_demo(rng, length) for n, length in enumerate(LENGTHS)}
    attributes = {
        n: {"ep_meta": json.dumps({"lang": ["lift the cube", "stack it"][n % 2], "scene": n % 4})}
        for n in demos
    }
    write_file(path, demos, {"train": [1, 4, 10, 16], "valid": [7, 13]}, attributes)
    following = [{k: v for k, v in d.items() if k.startswith("next_obs")} for d in demos.values()]
    return Sample(path, "robomimic", [expected(demo) for demo in demos.values()], following)


def write_without_next_obs(path, rng):
    demos = {n: stored_demo(rng, length, next_obs=False) for n, length in enumerate(LENGTHS)}
    write_file(path, demos, compression="gzip", shuffle=True)
    return Sample(path, "robomimic", [expected(demo) for demo in demos.values()])


WRITERS = {"robomimic.hdf5": write, "libero.hdf5": write_without_next_obs}
