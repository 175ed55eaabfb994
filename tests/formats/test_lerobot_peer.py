"""Datasets fresh from LeRobot's recorder and tools, value by value against its own reader.

Set JAXTRAJ_LEROBOT_PYTHON to a Python that has lerobot 0.7.1. Writing them takes about a minute.
"""

import os
import subprocess

import numpy as np
import pytest
from helpers import ROOT, flat, load

PATHS = {
    "observation.state.joint_position": "obs/state.joint_position",
    "action.gripper": "action.gripper",
    "next.reward": "reward",
    "next.done": "done",
    "next.success": "success",
}
NAMES = ["video", "more", "far", "images", "metres", "merged", "deleted", "twice", "first", "rest"]
NAMES += ["rewarded", "encoded", "language", "converted"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not (python := os.environ.get("JAXTRAJ_LEROBOT_PYTHON")):
        pytest.skip("set JAXTRAJ_LEROBOT_PYTHON to a Python that has lerobot 0.7.1")
    folder = tmp_path_factory.mktemp("lerobot")
    data = os.environ.get("JAXTRAJ_TEST_DATA", ROOT.parent / "shared/data")
    old = [path for path in [f"{data}/recorded/lerobot/v21_video"] if os.path.isdir(path)]
    subprocess.run([python, ROOT / "tests/write_with_lerobot.py", folder, *old], check=True)
    return folder


@pytest.mark.parametrize("cache", ["all", "none"])
@pytest.mark.parametrize("name", NAMES)
def test_values_are_those_of_the_own_reader(written, name, cache):
    if name == "converted" and not (written / name).exists():
        pytest.skip("there is no v2.1 recording to convert; set JAXTRAJ_TEST_DATA")
    expected = dict(np.load(written / f"{name}.npz"))
    keys = ["*", "task_id", *["subtask_id"] * (name == "language")]
    episodes = load(written / name, keys=keys, cache=cache)
    found = flat(episodes.steps())
    assert [episodes.tasks[n] for n in found.pop("task_id")] == expected.pop("task").tolist()
    if name == "language":  # Two of every three rows have it.
        subtasks = [episodes.subtasks[n] for n in found.pop("subtask_id")]
        assert subtasks[:3] == ["", "left", "left"]
    paths = PATHS | ({"next.reward": "next/reward"} if "reward" in expected else {})
    for key, values in expected.items():
        ours = found.pop(paths.get(key, key.replace("observation", "obs").replace(".", "/")))
        if ours.dtype == np.uint8 and values.dtype.kind == "f":  # It scales embedded images to 1.
            values = np.rint(values * 255)
        np.testing.assert_array_equal(ours.astype(values.dtype), values, key, strict=True)
    assert not found
