"""Run by LeRobot's own Python: reads a dataset's language, then annotates and scores a copy of it.

Usage: annotate_with_lerobot.py FOLDER COPY. What LeRobot reads goes into FOLDER.json and COPY.json.
"""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_GCE_CHECK": "true"}

import numpy as np
from lerobot.annotations.steerable_pipeline.reader import iter_episodes
from lerobot.annotations.steerable_pipeline.staging import EpisodeStaging
from lerobot.annotations.steerable_pipeline.writer import LanguageColumnsWriter, speech_atom
from lerobot.datasets import language, scores
from lerobot.datasets.language_render import active_at
from lerobot.datasets.lerobot_dataset import LeRobotDataset

ORIGINAL, COPY = map(Path, sys.argv[1:])


def language_of(dataset):
    items = [dataset[number] for number in range(len(dataset))]
    rows = [
        active_at(float(x["timestamp"]), persistent=x["language_persistent"], style="subtask")
        for x in items
    ]
    return {
        "task": [item["task"] for item in items],
        "subtask": [row["content"] if row else "" for row in rows],
        "events": [[row["content"] for row in x.get("language_events", ())] for x in items],
    }


def row(content, style, time):
    return {"role": "assistant", "content": content, "style": style, "timestamp": time}


def score(episode):
    steps = np.arange(episode, 20, 3)
    return steps, {"progress": (steps / 20).astype(np.float32), "stage": steps // 5}


Path(f"{ORIGINAL}.json").write_text(json.dumps(language_of(LeRobotDataset("a/b", ORIGINAL))))

shutil.copytree(ORIGINAL, COPY)
records = list(iter_episodes(COPY))
for record in records[:-1]:
    times, number = record.frame_timestamps, record.episode_index
    staging = EpisodeStaging(COPY / ".staging", number)
    # At a step's own time, at a time of two decimals, and at one that float32 rounds.
    begins = [times[number], 0.37, 19 / 30]
    subtasks = [row(f"part {n + number}", "subtask", time) for n, time in enumerate(begins)]
    staging.write("plan", [*subtasks, row("1. begin", "plan", 0.0)])
    said = [row("slower", "interjection", times[4]), speech_atom(times[4], "I will")]
    staging.write("interjections", said)
LanguageColumnsWriter().write_all(records, COPY / ".staging", COPY)
info = json.loads((COPY / "meta/info.json").read_text())
info["features"] |= language.language_feature_info()
(COPY / "meta/info.json").write_text(json.dumps(info))

annotated = LeRobotDataset("a/b", COPY)
scores.add_scores(annotated, "sarm", score, info={}, episodes=[0, 2])
rows = scores.load_scores(annotated, "sarm", download=False).to_dict()
Path(f"{COPY}.json").write_text(json.dumps(language_of(annotated) | rows))
