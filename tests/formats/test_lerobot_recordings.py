"""Datasets that LeRobot itself wrote, against what its own reader gives."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, flat, load
from samples.lerobot import expected

import jaxtraj

SMALL = ["lerobot/v30_video", "lerobot/v30_image", "lerobot/v21_video"]


def reference(recording, name):
    return json.loads(recording(f"recorded/{name}.expected.json").read_text("utf-8"))


def markers(frames):
    """`episode * 256 + frame`, from the grid of 3 x 4 cells in the top half."""
    height, width = frames.shape[-3:-1]
    rows, columns = np.arange(1, 6, 2) * height // 12, np.arange(1, 8, 2) * width // 8
    bits = frames[..., 1][..., rows, :][..., columns] > 128
    return bits.reshape(*bits.shape[:-2], 12) @ (1 << np.arange(12))


@pytest.mark.parametrize("name", [*SMALL, "bench/v30_video_256"])
def test_values_match_the_own_reader(recording, name):
    known = reference(recording, name)
    episodes = load(recording(f"recorded/{name}"), keys=["*", "task_id"], cache="low_dim")
    assert episodes.lengths.tolist() == known["episode_lengths"]
    assert episodes.info["fps"] == known["fps"]
    leaves, means = expected(known["leaves"]), expected(known.get("frame_means", {}))
    assert set(episodes.paths) == {*leaves, "task_id"}
    for number, episode in enumerate(map(flat, episodes)):
        for path, leaf in leaves.items():
            values = episode[path]
            assert list(values.shape[1:]) == leaf["shape"]
            is_frames = leaf["declared_dtype"] in ("video", "image")
            assert values.dtype == ("uint8" if is_frames else leaf["declared_dtype"])
            total = pytest.approx(leaf["episode_sums"][number], rel=1e-5, abs=1e-4)
            assert values.sum(dtype=np.float64) == total, path
            if is_frames:
                assert (markers(values) == number * 256 + np.arange(len(values))).all()
            if path in means:
                found = values.reshape(len(values), -1).sum(1, np.uint32) / values[0].size
                np.testing.assert_allclose(found, means[path][number], atol=0.01)
        assert episode["task_id"].tolist() == known["task_index_per_step"][number]
        texts = [episodes.tasks[task] for task in episode["task_id"]]
        assert set(texts) == set(known["tasks"][number])
        assert episodes.meta[number]["task"] == texts[0]


@pytest.mark.parametrize("cache", ["none", "disk"])
@pytest.mark.parametrize("name", SMALL)
def test_windows_match_the_own_reader(recording, name, cache):
    windows = reference(recording, name).get("windows")
    episodes = load(recording(f"recorded/{name}"), cache=cache)
    assert_same(episodes.steps(), load(recording(f"recorded/{name}"), cache="all").steps())
    source = jaxtraj.WindowSource(episodes, {"obs": windows["offsets"]})
    for sample in windows["samples"]:
        record = source[sample["index"]]
        assert record["obs"]["state"][:, 1].tolist() == sample["frames"]
        assert (~record["mask"]["obs"]).tolist() == sample["is_pad"]
        for frames in record["obs"]["images"].values():
            assert (markers(frames) == record["episode_index"] * 256 + sample["frames"]).all()


def test_a_public_recording_without_cameras(real_data):
    folder = real_data / "public" / "lerobot_v30_no_camera"
    episodes = load(folder)
    stored = pq.read_table(folder / "data/chunk-000/file-000.parquet").to_pydict()
    assert episodes.lengths.tolist() == [871]
    found = {path: values.tolist() for path, values in flat(episodes[0]).items()}
    assert found == expected(stored)
    assert episodes.info["names"]["action"][-1] == "gripper.pos"
    assert len(episodes.tasks) == 1 and episodes.meta[0]["task"] == episodes.tasks[0]


def test_the_incomplete_public_dataset_is_named_as_such(real_data):
    with pytest.raises(jaxtraj.FormatError, match="lacks 'codebase_version'.*incomplete"):
        load(real_data / "public" / "lerobot_incomplete")
