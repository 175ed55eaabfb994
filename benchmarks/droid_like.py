"""An RLDS dataset with the shape of DROID: its keys, three 180x320 JPEG cameras, 19 MB episodes."""

import io
import json
import os
import sys
from pathlib import Path

import av
import numpy as np
from harness import ROOT, SCRATCH

sys.path.append(str(ROOT / "tests"))
from samples import rlds

CAMERAS = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
STATES = {"cartesian_position": 6, "gripper_position": 1, "joint_position": 7}
VELOCITIES = {"cartesian_velocity": 6, "gripper_velocity": 1, "joint_velocity": 7}
INSTRUCTIONS = ("language_instruction", "language_instruction_2", "language_instruction_3")
FLAGS = ("is_first", "is_last", "is_terminal")
LENGTHS = range(100, 481)
# Two shards are written, and the others are links to them.
WRITTEN, SHARDS, EPISODES_A_SHARD = 2, 128, 12
FRAME_BYTES = 21_500


def build(footage: Path) -> Path:
    folder = SCRATCH / f"droid_like_{footage.stem}" / "1.0.0"
    if folder.exists():
        return folder
    rng, frames = np.random.default_rng(0), _jpegs(footage)
    shards = [[_record(rng, frames) for _ in range(EPISODES_A_SHARD)] for _ in range(WRITTEN)]
    draft = rlds.write_dataset(folder.parent, _features(), {"train": shards}, version="draft")
    written = sorted(draft.glob("*.tfrecord-*"))
    for number in range(SHARDS):
        os.link(written[number % WRITTEN], draft / f"toy-train.tfrecord-{number:05}-of-{SHARDS:05}")
    for shard in written:
        shard.unlink()
    about = json.loads((draft / "dataset_info.json").read_text())
    [split] = about["splits"]
    split["numBytes"] = str(int(split["numBytes"]) * SHARDS // WRITTEN)
    split["shardLengths"] *= SHARDS // WRITTEN
    (draft / "dataset_info.json").write_text(json.dumps(about))
    return draft.rename(folder)


def _jpegs(footage: Path) -> list[bytes]:
    """At the quality that comes nearest to DROID's bytes for each step."""
    with av.open(str(footage)) as container:
        pictures = [f.to_image(width=320, height=180) for f in container.decode(video=0)][:300]

    def encoded(number: int, quality: int) -> bytes:
        pictures[number].save(stream := io.BytesIO(), "jpeg", quality=quality)
        return stream.getvalue()

    quality = min(range(50, 100), key=lambda quality: abs(len(encoded(0, quality)) - FRAME_BYTES))
    return [encoded(number, quality) for number in range(len(pictures))]


def _features() -> dict:
    def vectors(widths: dict[str, int]) -> dict:
        return {name: rlds.tensor("float64", width) for name, width in widths.items()}

    cameras = dict.fromkeys(CAMERAS, rlds.image("uint8", 180, 320, 3, format="jpeg"))
    step = {
        "observation": rlds.group(cameras | vectors(STATES)),
        "action_dict": rlds.group(vectors(STATES | VELOCITIES)),
        **vectors({"action": 7}),
        **dict.fromkeys(("reward", "discount"), rlds.tensor("float32")),
        **dict.fromkeys(FLAGS, rlds.tensor("bool")),
        **dict.fromkeys(INSTRUCTIONS, rlds.text()),
    }
    metadata = rlds.group(dict.fromkeys(("file_path", "recording_folderpath"), rlds.text()))
    return rlds.group({"steps": rlds.sequence(rlds.group(step)), "episode_metadata": metadata})


def _record(rng: np.random.Generator, frames: list[bytes]) -> bytes:
    length = int(rng.choice(LENGTHS))
    widths = {"action": 7, "reward": 1, "discount": 1}
    widths |= {f"observation/{name}": width for name, width in STATES.items()}
    widths |= {f"action_dict/{name}": width for name, width in (STATES | VELOCITIES).items()}
    steps = {key: rlds.number_list(rng.random((length, width))) for key, width in widths.items()}
    steps |= dict.fromkeys(FLAGS, rlds.number_list(np.zeros(length, bool)))
    task = rlds.string_list([b"Put the marker in the pot and close the lid"] * length)
    steps |= dict.fromkeys(INSTRUCTIONS, task)
    for camera in CAMERAS:
        chosen = rng.integers(len(frames), size=length)
        steps[f"observation/{camera}"] = rlds.string_list(frames[number] for number in chosen)
    path = rlds.string_list([b"raw/success/2023-07-07/trajectory.h5"])
    lists = {f"steps/{key}": data for key, data in steps.items()}
    lists |= {f"episode_metadata/{key}": path for key in ("file_path", "recording_folderpath")}
    # A record's lists come in no fixed order, so the small ones lie between the cameras.
    return rlds.example({key: lists[key] for key in map(str, rng.permutation(list(lists)))})
