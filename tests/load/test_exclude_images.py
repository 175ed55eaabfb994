"""`load(exclude="<images>")`."""

import shutil
import warnings

import h5py
import numpy as np
import pytest
from helpers import flat
from samples import write_sample, writers

import jaxtraj


@pytest.mark.parametrize("name", writers())
def test_every_format_gives_all_but_its_images_and_reads_none(name, tmp_path, before_reads):
    sample = write_sample(name, tmp_path)
    shapes = set()
    before_reads(lambda array, rows: shapes.add(array.row_shape))
    episodes = jaxtraj.load(sample.path, exclude="<images>")
    for episode, stored in zip(episodes, sample.episodes, strict=True):
        expected = {path: values for path, values in stored.items() if values.ndim < 4}
        np.testing.assert_equal(flat(episode), expected)
    assert all(len(shape) < 3 for shape in shapes)


@pytest.mark.parametrize("name", ["lerobot_dataset", "lerobot_v21"])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"rename": {"pixels": "obs/images"}}, {"keys": ["*", "goal_obs"]}, {"stream": True}],
)
def test_videos_that_were_not_downloaded(name, arguments, tmp_path):
    folder = write_sample(name, tmp_path).path
    expected = jaxtraj.load(folder, exclude="<images>", **arguments)
    shutil.rmtree(folder / "videos")
    episodes = jaxtraj.load(folder, exclude="<images>", **arguments)
    assert "obs/state" in episodes.paths
    np.testing.assert_equal(episodes.steps(), expected.steps())


@pytest.fixture
def path(tmp_path):
    steps = {
        "obs/state": np.zeros(3, np.float32),
        "obs/pose": np.eye(4, dtype=np.float32),
        "obs/points": np.zeros((512, 3), np.float32),
        "obs/tiny": np.zeros((4, 4, 3), np.uint8),
        "obs/wrist_depth": np.zeros((16, 16), np.float32),
        "obs/channels_first": np.zeros((3, 32, 32), np.uint8),
        "action": np.zeros(2, np.float32),
    }
    with h5py.File(tmp_path / "episode.h5", "w") as file:
        for key, step in steps.items():
            file[key] = np.stack([step] * (5 if key == "action" else 6))
    return tmp_path / "episode.h5"


def test_poses_and_points_are_no_images_and_views_follow(path):
    episodes = jaxtraj.load(path, keys=["next_obs", "goal_obs"], exclude=["<images>", "*/state"])
    assert sorted(episodes.paths) == [
        f"{view}/{name}" for view in ("goal_obs", "next_obs") for name in ("points", "pose")
    ]


def test_a_dataset_need_not_have_images(path):
    jaxtraj.load(path, keys=["obs/state", "action"]).save(path.with_name("states"))
    episodes = jaxtraj.load(path.with_name("states"), exclude="<images>")
    assert sorted(episodes.paths) == ["action", "obs/state"]


def test_an_index_serves_the_same_call(path, tmp_path):
    with warnings.catch_warnings(action="error"):  # Building it again would warn.
        built, used = (
            jaxtraj.load(path, exclude="<images>", index=tmp_path / "index") for _ in range(2)
        )
    assert sorted(used.paths) == ["action", "obs/points", "obs/pose", "obs/state"]
    assert used.paths == built.paths
