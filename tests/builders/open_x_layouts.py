"""Small stand-ins for Bridge, fractal and DROID, with the keys that the manual's recipes read."""

import json

import numpy as np
from samples.rlds import group, image, sequence, tensor, text, write_dataset

LENGTHS = (12, 30, 7, 19, 2)
INSTRUCTIONS = ["language_instruction", "language_instruction_2", "language_instruction_3"]
DROID_CAMERAS = ["exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"]


def frames(rng, length):
    """Each frame has one colour."""
    return np.broadcast_to(rng.integers(1, 256, (length, 1, 1, 3), np.uint8), (length, 9, 16, 3))


def numbers(rng, length, width, dtype=np.float32):
    return rng.uniform(-1, 1, (length, width)).astype(np.float32).astype(dtype)


def bridge_episode(rng, length, number):
    action = numbers(rng, length, 7)
    action[:, -1] = rng.choice([0, 0.04, 0.06, 0.5, 0.94, 0.96, 1], length)
    if number == 1:
        action[-2:, -1] = 0.7, 0.4
    return {
        "steps/observation/image_0": frames(rng, length),
        "steps/observation/state": numbers(rng, length, 7),
        "steps/action": action,
        "steps/language_instruction": np.array([["put it down", ""][number % 2]] * length),
    }


def fractal_episode(rng, length, number):
    closing = rng.choice(np.float32([-1, -0.11, -0.09, 0, 0, 0, 0.09, 0.11, 1]), (length, 1))
    return {
        "steps/observation/image": frames(rng, length),
        "steps/observation/natural_language_instruction": np.array(["pick the can"] * length),
        "steps/action/world_vector": numbers(rng, length, 3),
        "steps/action/rotation_delta": numbers(rng, length, 3),
        "steps/action/gripper_closedness_action": closing * (number != 2),
    }


def droid_episode(rng, length, number):
    said = [[f"wipe {number}", "clean up", "tidy"], ["", "", ""], ["", "clean up", "öffne"]]
    vectors = {"action": 7, "action_dict/cartesian_velocity": 6}
    for name in ("observation", "action_dict"):
        vectors |= {f"{name}/joint_position": 7, f"{name}/gripper_position": 1}
    steps = {key: numbers(rng, length, width, np.float64) for key, width in vectors.items()}
    steps |= {f"observation/{name}": frames(rng, length) for name in DROID_CAMERAS}
    steps |= {key: np.array([words] * length) for key, words in zip(INSTRUCTIONS, said[number % 3])}
    folder = f"lab/{'failure' if number == 3 else 'success'}/{number}"
    return {f"steps/{key}": values for key, values in steps.items()} | {
        "episode_metadata/file_path": f"{folder}/trajectory.h5",
        "episode_metadata/recording_folderpath": f"{folder}/recordings/MP4",
    }


def features_of(values):
    """The node of `features.json` for one episode's values, by key."""
    if isinstance(values, dict):
        children = {}
        for key, value in values.items():
            name, _, rest = key.partition("/")
            children[name] = children.get(name, {}) | {rest: value} if rest else value
        nodes = {name: features_of(child) for name, child in children.items()}
        return group({name: sequence(n) if name == "steps" else n for name, n in nodes.items()})
    values = np.asarray(values)
    if values.dtype.kind == "U":
        return text()
    return (image if values.dtype == np.uint8 else tensor)(values.dtype.name, *values.shape[1:])


def write_open_x_layouts(folder):
    """Returns each dataset's episodes as they are stored, by the name of its folder."""
    rng, written = np.random.default_rng(0), {}
    makers = {"bridge_dataset": bridge_episode, "fractal20220817_data": fractal_episode}
    for name, make in (makers | {"droid": droid_episode}).items():
        written[name] = [make(rng, length, number) for number, length in enumerate(LENGTHS)]
        write_dataset(folder / name, features_of(written[name][0]), {"train": [written[name]]})

    active = [[[0, 12]], [[2, 9], [20, 28]], [[1, 3]], [[0, 19]], [[0, 1]]]
    names = [
        f"{e['episode_metadata/recording_folderpath']}--{e['episode_metadata/file_path']}"
        for e in written["droid"]
    ]
    (folder / "droid_ranges.json").write_text(json.dumps(dict(zip(names, active))))
    return written
