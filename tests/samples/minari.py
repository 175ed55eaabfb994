"""Minari's layouts. An episode is a tree of dicts, tuples, arrays and lists of text or JPEG."""

import functools
import json

import h5py
import numpy as np

from samples import Sample
from samples.frames import decoded, encoded, smooth_frames

LENGTHS = (6, 13, 2, 9, 4)
RENAMES = {"observations": "obs", "actions": "action", "rewards": "reward"}
RENAMES |= {"terminations": "terminated", "truncations": "truncated"}


def stored_episode(rng, length, jpeg=False, success=True, side=64):
    frames = smooth_frames(rng, length + 1, side)
    if length == 2:  # Files of one size are stored as a plain array.
        frames[:] = frames[0]
    return {
        "observations": {
            "camera": [encoded(frame) for frame in frames] if jpeg else frames,
            "mission": [f"go to dör {n}" for n in range(length + 1)],
            "pair": (rng.integers(0, 9, length + 1), rng.normal(size=(length + 1, 2, 3))),
        },
        "actions": rng.normal(size=(length, 2)).astype(np.float32),
        "rewards": rng.random(length),
        "terminations": np.arange(length) == length - 1,
        "truncations": np.zeros(length, bool),
        "infos": {
            "pose": rng.normal(size=(length + 1, 2, 2)),
            "success": (np.arange(length + 1) == length) & success,
        },
    }


def members(tree):
    return tree.items() if isinstance(tree, dict) else [(str(n), v) for n, v in enumerate(tree)]


def is_jpeg(values):
    return isinstance(values, list) and isinstance(values[0], bytes)


def space_of(tree):
    if isinstance(tree, dict):
        return {"type": "Dict", "subspaces": {k: space_of(v) for k, v in tree.items()}}
    if isinstance(tree, tuple):
        return {"type": "Tuple", "subspaces": list(map(space_of, tree))}
    if isinstance(tree, list):
        return space_of(decoded(tree[:1])) if is_jpeg(tree) else {"type": "Text", "max_length": 20}
    if tree.ndim == 1:
        return {"type": "Discrete", "dtype": "int64", "start": 0, "n": 9}
    return {"type": "Box", "dtype": tree.dtype.name, "shape": tree.shape[1:], "high": np.inf}


def add_to_group(group, tree):
    for name, values in members(tree):
        name = f"_index_{name}" if isinstance(tree, tuple) else name
        if isinstance(values, dict | tuple):
            add_to_group(group.create_group(name), values)
        elif is_jpeg(values):
            rows = [np.frombuffer(data, np.uint8) for data in values]
            ragged = h5py.vlen_dtype(np.uint8) if len(set(map(len, rows))) > 1 else None
            group.create_dataset(name, data=rows, dtype=ragged, chunks=True)
        else:
            group.create_dataset(name, data=values, maxshape=(None, *np.shape(values)[1:]))


def arrow_field(name, tree, rows, is_info):
    import pyarrow as pa

    metadata = None
    if isinstance(tree, dict | tuple):
        fields, arrays = zip(*(arrow_field(k, v, rows, is_info) for k, v in members(tree)))
        array = pa.StructArray.from_arrays(arrays, fields=fields)
    elif isinstance(tree, list):
        array = pa.array(tree + [None] * (rows - len(tree)))
    else:
        padded = np.concatenate([tree, np.zeros((rows - len(tree), *tree.shape[1:]), tree.dtype)])
        array = pa.array(padded.ravel())
        if tree.ndim > 1 or is_info:
            array = pa.FixedSizeListArray.from_arrays(array, padded[0].size)
            metadata = {"shape": ",".join(map(str, tree.shape[1:]))} if is_info else None
    return pa.field(name, array.type, metadata=metadata), array


def write_table(path, episode):
    import pyarrow as pa
    import pyarrow.parquet

    rows = len(episode["rewards"]) + 1
    fields, arrays = zip(*(arrow_field(k, v, rows, k == "infos") for k, v in episode.items()))
    table = pa.table(list(arrays), schema=pa.schema(fields))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        with pa.ipc.new_file(str(path), table.schema) as writer:
            writer.write_table(table)


def write_dataset(path, episodes, data_format="hdf5", **metadata):
    (data := path / "data").mkdir(parents=True)
    for number, episode in enumerate(episodes):
        about = {"id": number, "seed": 100 + number, "total_steps": len(episode["rewards"])}
        if data_format == "hdf5":
            with h5py.File(data / "main_data.hdf5", "a", track_order=True) as file:
                add_to_group(group := file.create_group(f"episode_{number}"), episode)
                group.attrs.update(about | {"options/goal": [number, 2]})
        else:
            (folder := data / str(number)).mkdir()
            write_table(folder / f"part-0.{data_format}", episode)
            about["options"] = {"goal": [number, 2]}
            (folder / "metadata.json").write_text(json.dumps(about))
    defaults = {
        "total_episodes": len(episodes),
        "data_format": data_format,
        "jpeg_encoding": True,
        "observation_space": json.dumps(space_of(episodes[0]["observations"])),
        "action_space": json.dumps(space_of(episodes[0]["actions"])),
        "env_spec": json.dumps({"id": "Toy-v0"}),
        "dataset_id": "toy-v0",
    }
    (data / "metadata.json").write_text(json.dumps(defaults | metadata))
    return path


def leaves(tree, path):
    """The numbers under a tree, by their path, with all their stored rows."""
    if isinstance(tree, dict | tuple):
        return {p: a for k, v in members(tree) for p, a in leaves(v, f"{path}/{k}").items()}
    if isinstance(tree, list):
        return {path: decoded(tree)} if is_jpeg(tree) else {}
    return {path: tree}


def expected(episode):
    found = {p: a for name, new in RENAMES.items() for p, a in leaves(episode[name], new).items()}
    return {path: values[: len(episode["rewards"])] for path, values in found.items()}


def write(path, rng, data_format="hdf5", jpeg=False):
    episodes = [stored_episode(rng, n, jpeg, success=n != 9) for n in LENGTHS]
    write_dataset(path, episodes, data_format)
    following = [leaves(episode["observations"], "next_obs") for episode in episodes]
    following = [{path: values[1:] for path, values in tree.items()} for tree in following]
    return Sample(path, "minari", list(map(expected, episodes)), following, atol=2 * jpeg)


WRITERS = {
    "minari_dataset": write,
    "minari_jpeg": functools.partial(write, jpeg=True),
    "minari_arrow": functools.partial(write, data_format="arrow"),
    "minari_parquet": functools.partial(write, data_format="parquet", jpeg=True),
}
