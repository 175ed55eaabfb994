"""States that jaxtraj 0.2 saved, for data that a default of a later release corrects.

`SAVED` came from that release, after one batch of each dataset. It is never written again.
"""

import io
import json
import re

import h5py
import numpy as np
import pytest

import jaxtraj

pytestmark = pytest.mark.filterwarnings("ignore:.*equals the action")

# The fingerprints of the source and the order, and the first number of each next action.
SAVED = {
    "libero": (
        "9c40056933de4dbe31f5189f3b248f0d-66fd02ba4003ff794ae296b38d9e50ec",
        "2e6ea6993cbb179d9450e9e72312bd42",
        [22, 3, 17, 15],
    ),
    "leaked_label": (
        "10d5dc6c1c9a615f51d1d89e87489ff5-d482c3551b13690cad3bc5abe88c3ad4",
        "2e6ea6993cbb179d9450e9e72312bd42",
        [22, 3, 17, 15],
    ),
    "odd_names": (
        "556d32611d5fcac62f176a127bd9394a-8b0861e1bc275bf922f578831e4034e7",
        "2e6ea6993cbb179d9450e9e72312bd42",
        [22, 4, 18, 16],
    ),
    "zarr_labels": (
        "7d2db42813b675d3596c3acb33c42643-cd730362d89b846053fc12e881d30131",
        "112c47097763efe31723c7a0b65140b8",
        [25, 0, 19, 14],
    ),
    "sparse_split": (
        "171424ede1a32c260260948ac246a412-24e69fe4cd17e4130c8244f8dab2d6b0",
        "2e6ea6993cbb179d9450e9e72312bd42",
        [23, 4, 18, 16],
    ),
    "moved_flag": (
        "5098837a3bc5004de8f9630968d5e989-ef1c102f8fb81f200d7837dada1b568a",
        "b2dc6e2c5afa020950a931c1f90e8550",
        [29, 15, 19, 28],
    ),
    "moved_flag_left_out": (
        "c3de7ecad83c6d7a744cffb531361c6b-02017a9ef627d1d42e6f76350f9222e5",
        "b2dc6e2c5afa020950a931c1f90e8550",
        [29, 15, 19, 28],
    ),
    "joint_order": (
        "cdc6e8229d1cbc054fe1a302a51103db-edf4e0a410f289d773afb271dec96a25",
        "2e6ea6993cbb179d9450e9e72312bd42",
        [22, 2, 16, 14],
    ),
    "aloha": (
        "5789ce6e86b561b1f826e92301c2c7ad-2cbbf480db1fa7f34b9c728d1e9d23d5",
        "112c47097763efe31723c7a0b65140b8",
        [25, 0, 19, 14],
    ),
}


def rows(seed, count=12):
    return (np.arange(2.0 * count).reshape(count, 2) * 7 + seed) % 31


def robomimic(folder, names=("demo_0", "demo_1"), more=(), attributes=()):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        file.create_group("data").attrs.update(dict(attributes))
        for seed, name in enumerate(names):
            arrays = dict.fromkeys(("actions", *more), rows(seed))
            arrays |= {"obs/x": rows(seed + 9), "dones": np.arange(12) == 11}
            for key, values in arrays.items():
                file[f"data/{name}/{key}"] = values
    return {"path": folder / "demos.hdf5"}


def libero(folder):
    attributes = {"problem_info": "{}", "bddl_file_name": "task.bddl"}
    return robomimic(folder, more=["robot_states"], attributes=attributes)


def leaked_label(folder):
    return robomimic(folder, more=["obs/actions"])


def odd_names(folder):
    return robomimic(folder, ("demo_0", "demo_0_aug", "demo_1"))


def moved_flag(folder):
    return robomimic(folder) | {"align": "drop_last_action"}


def zarr_labels(folder):
    group = pytest.importorskip("zarr").open_group(str(folder / "buffer.zarr"), mode="w")
    for seed, name in enumerate(("action", "state", "base_action", "next_state")):
        group[f"data/{name}"] = rows(seed)
    group["meta/episode_ends"] = np.array([5, 12])
    return {"path": folder / "buffer.zarr"}


def lerobot(folder, numbers, joints):
    parquet, arrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    (folder / "meta").mkdir(parents=True)
    for number in numbers:
        table = arrow.table({"action": list(rows(number)), "episode_index": [number] * 12})
        parquet.write_table(table, folder / f"{number}.parquet")
    info = {
        "codebase_version": "v2.1",
        "fps": 10,
        "splits": {"train": f"0:{len(numbers)}"},
        "data_path": "{episode_index}.parquet",
        "features": {"action": {"dtype": "float64", "shape": [2], "names": joints}},
    }
    records = [{"episode_index": number, "length": 12, "tasks": ["lift"]} for number in numbers]
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "lift"}')
    return folder


def sparse_split(folder):
    return {"path": lerobot(folder, [1, 2, 101, 102], None), "split": "train"}


def joint_order(folder):
    orders = {"a": ["arm", "grip"], "b": ["grip", "arm"]}
    return {"path": [lerobot(folder / name, [0], joints) for name, joints in orders.items()]}


def aloha(folder):
    jpeg = io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", (8, 8), (250, 0, 0)).save(jpeg, "JPEG")
    with h5py.File(folder / "episode_0.hdf5", "w") as file:
        file["action"], file["observations/qpos"] = rows(0), rows(1)
        file["observations/images/top"] = np.tile(np.frombuffer(jpeg.getvalue(), np.uint8), (12, 1))
        file["compress_len"] = np.full((1, 12), jpeg.tell())
    return {"path": folder / "episode_0.hdf5"}


def resumed(dataset, episodes):
    """The next batch, whose actions must be those that 0.2 went on with."""
    source, order, actions = SAVED[dataset.__name__]
    state = {"version": 2, "next_batch": 1, "every": 1, "batch_size": 4}
    batches = iter(jaxtraj.batches(jaxtraj.StepSource(episodes), 4, num_threads=0))
    batches.set_state(state | {"source": source, "order": order})
    batch = next(batches)
    assert batch["action"][:, 0].tolist() == actions
    return batch


@pytest.mark.parametrize("dataset", [libero, leaked_label, odd_names, zarr_labels, sparse_split])
def test_the_error_names_the_arguments_that_resume(tmp_path, dataset):
    arguments = dataset(tmp_path)
    with pytest.raises(jaxtraj.JaxtrajError, match="For the old data") as error:
        resumed(dataset, jaxtraj.load(**arguments))
    [undo] = re.findall(r"For the old data, pass (.*)\.\n", str(error.value))
    resumed(dataset, jaxtraj.load(**arguments | eval(f"dict({undo})")))


def test_the_error_names_the_join_that_goes_by_position(tmp_path):
    paths = joint_order(tmp_path)["path"]
    a, b = map(jaxtraj.load, paths)
    for joined in (jaxtraj.load(paths), jaxtraj.concat([a, b])):
        with pytest.raises(jaxtraj.JaxtrajError, match="For the old data") as error:
            resumed(joint_order, joined)
        [call] = re.findall(r"jaxtraj\.concat\(.*\)", str(error.value))
        resumed(joint_order, eval(call, {"jaxtraj": jaxtraj, "a": a, "b": b}))


def test_the_error_names_start_where_no_argument_does(tmp_path):
    with pytest.raises(jaxtraj.JaxtrajError, match=r"No argument gives(.|\n)*start=1"):
        resumed(moved_flag, jaxtraj.load(**moved_flag(tmp_path)))


def test_a_corrected_leaf_that_is_not_chosen_is_no_obstacle(tmp_path):
    resumed(moved_flag_left_out, jaxtraj.load(**moved_flag_left_out(tmp_path)))


def moved_flag_left_out(folder):
    return moved_flag(folder) | {"exclude": "done"}


def test_corrected_colours_resume(tmp_path):
    frames = resumed(aloha, jaxtraj.load(**aloha(tmp_path)))["obs"]["images"]["top"]
    assert (frames.argmax(axis=-1) == 2).all()
