"""Files from the formats' own writers, value by value against independent readers."""

import io
import json

import av
import h5py
import imagecodecs.numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from helpers import ROOT, assert_same, flat, load
from PIL import Image

FOLDER = ROOT / "tests" / "recordings"
LEROBOT = ["v21_video", "v30_video", "v30_image"]
NAMES = {"observation": "obs", "observations": "obs", "actions": "action", "rewards": "reward"}
NAMES |= {"terminations": "terminated", "truncations": "truncated"}


@pytest.fixture(params=["all", "none"])
def cache(request):
    return request.param


def our_path(stored):
    top, slash, rest = stored.removeprefix("next/").partition("/")
    return NAMES.get(top, top) + slash + rest


def as_steps(stored):
    """An episode whose observations have T + 1 rows, as T steps with `next_obs`."""
    tree = {our_path(name): values for name, values in stored.items()}
    length = len(tree["terminated"])
    following = {f"next_{p}": v[1:] for p, v in tree.items() if p.startswith("obs")}
    return {path: values[:length] for path, values in tree.items()} | following


def datasets(group):
    found = {}
    group.visititems(
        lambda n, x: found.update({n: x[...]}) if isinstance(x, h5py.Dataset) else None
    )
    return found


@pytest.mark.parametrize("name", ["pickcube_state_dict", "tworobot_dict_actions_b4"])
def test_maniskill_equals_h5py(name, cache):
    path = FOLDER / "maniskill" / f"{name}.h5"
    episodes = load(path, keys=["*", "next_obs", "env_states"], cache=cache)
    with h5py.File(path) as file:
        assert len(episodes) == len(file)
        for number, episode in enumerate(episodes):
            assert_same(episode, as_steps(datasets(file[f"traj_{number}"])))


def test_minari_hdf5_equals_h5py(cache):
    path = FOLDER / "minari" / "pointmaze_dict-v0"
    episodes = load(path, keys=["*", "next_obs", "infos"], cache=cache)
    with h5py.File(path / "data" / "main_data.hdf5") as file:
        assert len(episodes) == len(file)
        for number, episode in enumerate(episodes):
            stored = datasets(file[f"episode_{number}"])
            # The first row of `infos` is from the reset.
            stored |= {name: v[1:] for name, v in stored.items() if name.startswith("infos")}
            assert_same(episode, as_steps(stored))


def as_numpy(column):
    kind = column.type
    while hasattr(kind, "value_type") or hasattr(kind, "storage_type"):
        kind = getattr(kind, "storage_type", None) or kind.value_type
    return np.array(column.to_pylist(), kind.to_pandas_dtype())


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_minari_tables_equal_pyarrow(kind, cache):
    path = FOLDER / "minari" / f"cartpole_{kind}-v0"
    episodes = load(path, keys=["*", "next_obs"], cache=cache)
    assert len(episodes) == len(list(path.glob(f"data/*/*.{kind}")))
    for number, episode in enumerate(episodes):
        file = path / "data" / str(number) / f"part-0.{kind}"
        table = pa.ipc.open_file(file).read_all() if kind == "arrow" else pq.read_table(file)
        stored = {name: as_numpy(table[name]) for name in table.column_names if name in NAMES}
        # The last row pads every column but the observations.
        stored = {name: v if name == "observations" else v[:-1] for name, v in stored.items()}
        assert_same(episode, as_steps(stored))


@pytest.mark.parametrize("name", ["dp_pusht.zarr", "dp_pusht.zarr.zip", "umi_like.zarr.zip"])
def test_replay_buffers_equal_zarr(name, cache):
    imagecodecs.numcodecs.register_codecs(
        ["imagecodecs_jpegxl", "imagecodecs_jpeg2k"], verbose=False
    )
    path = FOLDER / "zarr" / name
    kind = zarr.storage.LocalStore if path.is_dir() else zarr.storage.ZipStore
    with kind(path, read_only=True) as store:
        group = zarr.open_group(store, mode="r")
        ends = group["meta/episode_ends"][...]
        stored = {key: array[...] for key, array in group["data"].arrays()}
    episodes = load(path, cache=cache)
    assert np.cumsum(episodes.lengths).tolist() == ends.tolist()
    expected = {key if key == "action" else f"obs/{key}": v for key, v in stored.items()}
    assert_same(episodes.steps(), expected)


def played(files):
    """Every frame of the videos, from the first to the last, with no seeking."""
    frames = []
    for file in sorted(files):
        with av.open(file) as video:
            frames += [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    return np.stack(frames)


@pytest.mark.parametrize("name", LEROBOT)
def test_lerobot_equals_its_tables_and_its_videos_played_through(name, cache):
    path = FOLDER / "lerobot" / name
    table = pa.concat_tables(map(pq.read_table, sorted(path.glob("data/*/*.parquet"))))
    expected = {}
    for key, feature in json.loads((path / "meta/info.json").read_bytes())["features"].items():
        if feature["dtype"] == "video":
            values = played(path.glob(f"videos/**/{key}/**/*.mp4"))
        elif feature["dtype"] == "image":
            values = np.stack([Image.open(io.BytesIO(x["bytes"])) for x in table[key].to_pylist()])
        else:
            values = as_numpy(table[key])
        expected[our_path(key.replace(".", "/"))] = values
    episodes = load(path, cache=cache)
    assert episodes.lengths.tolist() == np.bincount(expected["episode_index"]).tolist()
    assert_same(episodes.steps(), expected)


@pytest.mark.parametrize("name", LEROBOT)
def test_lerobot_equals_its_own_reader(name, cache):
    episodes = load(FOLDER / "lerobot" / name, keys=["*", "task_id"], cache=cache)
    steps = flat(episodes.steps())
    with np.load(FOLDER / "lerobot" / f"{name}.npz") as file:
        theirs = {our_path(key.replace(".", "/")): file[key] for key in file}
    assert [episodes.tasks[n] for n in steps.pop("task_id")] == theirs.pop("task").tolist()
    kept = theirs.pop("steps_with_frames")
    steps |= {path: values[kept] for path, values in steps.items() if "images" in path}
    steps["obs/pose"] = steps["obs/pose"].astype(np.float32)  # LeRobot narrows float64.
    assert_same(steps, theirs)


@pytest.mark.parametrize("split", ["train", "val"])
def test_rlds_equals_tensorflow_datasets(split, cache):
    with np.load(FOLDER / "rlds" / "toy_rlds.npz") as file:
        keys = [key for key in file if key.startswith(f"{split}/")]
        theirs = {our_path(key.removeprefix(f"{split}/")): file[key] for key in keys}
    text = "language_instruction"
    episodes = load(FOLDER / "rlds" / "toy_rlds", split=split, keys=["*", text], cache=cache)
    assert episodes.lengths.tolist() == theirs.pop("lengths").tolist()
    assert_same(episodes.steps(), theirs | {text: theirs[text].astype(object)})


def test_the_recordings_stay_small():
    files = [*FOLDER.rglob("*"), *(ROOT / "examples" / "data").iterdir()]
    assert sum(file.stat().st_size for file in files if file.is_file()) <= 6_000_000
