"""LeRobot reads the language that we export, and we read what its annotation tools write.

Set JAXTRAJ_LEROBOT_PYTHON to a Python that has lerobot 0.7.1.
"""

import json
import os
import subprocess

import numpy as np
import pytest
from helpers import ROOT, load

import jaxtraj

STEPS = 25
SUBTASKS = [
    ["reach"] * 7 + ["greifen, schön"] * 11 + ["reach"] * 7,
    [""] * 3 + ["lift"] * 10 + [""] * 12,
    [""] * STEPS,
    [str(step) for step in range(STEPS)],
]


@pytest.mark.slow
def test_lerobot_and_we_read_each_others_annotations(tmp_path):
    if not (python := os.environ.get("JAXTRAJ_LEROBOT_PYTHON")):
        pytest.skip("set JAXTRAJ_LEROBOT_PYTHON to a Python that has lerobot 0.7.1")
    values = np.random.default_rng(0).random((4, STEPS, 2), np.float32)
    trees = [{"obs": {"state": own}, "action": -own} for own in values]
    episodes = jaxtraj.from_episodes(trees, meta={"task": ["tidy", "stack", "tidy", "stack"]})
    episodes = episodes.derive("subtask_id", lambda _, meta: SUBTASKS[meta["id"]], keys=[])
    episodes.save(tmp_path / "source")
    edit = {"episode": "episode_1", "steps": [5, 9], "task": "put it back"}
    (tmp_path / "edits.jsonl").write_text(json.dumps(edit))
    edited = load(tmp_path / "source", edits=tmp_path / "edits.jsonl")
    edited.save(tmp_path / "ours", format="lerobot", fps=30)
    command = [python, ROOT / "tests/annotate_with_lerobot.py", tmp_path / "ours", tmp_path / "its"]
    subprocess.run(command, check=True, env=os.environ | {"HF_HOME": str(tmp_path / "hub")})

    read = json.loads((tmp_path / "ours.json").read_text())
    assert read["subtask"] == [text for own in SUBTASKS for text in own]
    assert read["task"][STEPS : 2 * STEPS] == ["stack"] * 5 + ["put it back"] * 4 + ["stack"] * 16

    read = json.loads((tmp_path / "its.json").read_text())
    annotated = load(tmp_path / "its", keys=["*", "subtask_id", "scores", "language_events"])
    steps = annotated.steps()
    assert [annotated.subtasks[number] for number in steps["subtask_id"]] == read["subtask"]
    assert len(set(read["subtask"])) == 6
    events = [[row["content"] for row in json.loads(text)] for text in steps["language_events"]]
    assert events == read["events"] and any(events)
    for name in ("progress", "stage"):
        ours = steps["scores"]["sarm"][name]
        assert np.flatnonzero(~np.isnan(ours)).tolist() == read["index"]
        assert ours[read["index"]].tolist() == read[name]
