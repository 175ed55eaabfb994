"""Small stand-ins for the public datasets of docs/formats.md, laid out as their recorders do."""

import json

import h5py
import numpy as np
import pyarrow as pa
from samples.frames import encoded
from samples.lerobot import marked, write_lines, write_table, write_video
from samples.replay_buffer import write_buffer

RED = (200, 30, 30)


def ramp(rows, width, start=0):
    """Row t holds start + t in every column."""
    return np.repeat(np.arange(start, start + rows, dtype=np.float32)[:, None], width, 1)


def flags(rows, *set_rows):
    return np.isin(np.arange(rows), set_rows)


def jpegs(colour, count):
    return np.array([encoded(np.full((32, 32, 3), colour, np.uint8))] * count)


def hdf5(path, arrays, **storage):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(storage if np.ndim(values) else {}))
    return path


def write_public_layouts(folder):
    runs = {f"runs/{n}/cmd": ramp(4, 2, n) for n in (1, 2)}
    hdf5(folder / "runs.h5", runs | {f"runs/{n}/cam/left": marked(np.arange(5)) for n in (1, 2)})

    steps = {"observations": ramp(10, 3), "actions": ramp(10, 2), "rewards": ramp(10, 1)[:, 0]}
    hopper = {"terminals": flags(10, 2), "timeouts": flags(10, 6), "infos/qpos": ramp(10, 2)}
    hopper |= {"next_observations": ramp(10, 3, 100), "metadata/algorithm": "SAC"}
    hopper |= {"metadata/policy/fc0/weight": ramp(6, 3)}
    hdf5(folder / "hopper_medium-v2.hdf5", steps | hopper, compression="gzip")
    antmaze = {"terminals": flags(10, 2, 3, 4), "timeouts": flags(10, 4, 9)}
    hdf5(folder / "antmaze.hdf5", steps | antmaze, compression="gzip")
    ogbench = {"observations": ramp(10, 3), "actions": ramp(10, 2), "qpos": ramp(10, 2)}
    np.savez_compressed(
        folder / "antmaze-large-navigate-v0.npz", **ogbench, terminals=flags(10, 4, 9)
    )

    for number in range(2):
        robotwin = {"joint_action/vector": ramp(8, 14), "joint_action/left_arm": ramp(8, 6)}
        robotwin["observation/head_camera/rgb"] = jpegs(RED[::-1], 8)
        robotwin["observation/head_camera/intrinsic_cv"] = np.zeros((8, 3, 3))
        robotwin["pointcloud"] = np.zeros((8, 0))
        hdf5(folder / f"beat_block_hammer/demo_clean/data/episode{number}.hdf5", robotwin)

        path = folder / f"h5_franka_3rgb/task/success_episodes/train/{number}/data/trajectory.hdf5"
        arms = {"master/joint_position": ramp(8, 8, 1), "puppet/joint_position": ramp(8, 8)}
        with h5py.File(hdf5(path, arms | {"language_raw": [b"open it"]}), "a") as file:
            frames = file.create_dataset(
                "observations/rgb_images/camera_top", (8,), h5py.vlen_dtype(np.uint8)
            )
            for row, data in enumerate(jpegs(RED, 8)):
                frames[row] = np.frombuffer(data, np.uint8)

    write_real_robot(folder / "pusht_real")
    _write_openpi(folder / "openpi_libero")


def write_real_robot(folder):
    """Two episodes of 4 and 3 steps. Frame n of episode e bears the mark `20 * e + n`."""
    times = 1.67e9 + np.append(np.arange(4), 500 + np.arange(3)) * 0.1
    write_buffer(folder / "replay_buffer.zarr", {"action": ramp(7, 2), "timestamp": times}, (4, 3))
    for episode, count in enumerate((14, 7)):
        frames = marked(20 * episode + np.arange(count))
        write_video(folder / f"videos/{episode}/0.mp4", frames, fps=30)
    return folder


def _write_openpi(folder):
    features = {name: {"dtype": "image", "shape": [32, 32, 3]} for name in ("image", "wrist_image")}
    features |= {name: {"dtype": "float32", "shape": [2]} for name in ("state", "actions")}
    columns = {name: [{"bytes": bytes(x), "path": ""} for x in jpegs(RED, 4)] for name in features}
    vector = pa.list_(pa.float32(), 2)
    columns["state"] = pa.array(ramp(4, 2).tolist(), vector)
    columns["actions"] = pa.array(ramp(4, 2, 1).tolist(), vector)
    columns |= {"frame_index": range(4), "episode_index": [0] * 4, "task_index": [0] * 4}
    write_table(folder / "data/chunk-000/episode_000000.parquet", pa.table(columns))
    (folder / "meta").mkdir()
    write_lines(folder / "meta/tasks.jsonl", [{"task_index": 0, "task": "push"}])
    episode = {"episode_index": 0, "tasks": ["push"], "length": 4}
    write_lines(folder / "meta/episodes.jsonl", [episode])
    info = {"codebase_version": "v2.1", "fps": 10, "chunks_size": 1000, "features": features}
    info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    (folder / "meta/info.json").write_text(json.dumps(info))
