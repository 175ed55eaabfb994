"""openpi's batches and statistics, through its own loader and through `jaxtraj.openpi`.

python benchmarks/openpi_loader.py [VIDEO]

JAXTRAJ_OPENPI names a checkout of openpi, and JAXTRAJ_PEER_OPENPI the Python of an environment
that has both. Its torchcodec decodes with the FFmpeg that it finds, so give it version 7.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import DATA, ROOT, SCRATCH, Row, in_own_process, report, warm_up

from jaxtraj._base.threads import default_threads

sys.path.append(str(ROOT / "tests"))
from samples.lerobot import leave_real_time

CAMERAS = [f"observation.images.cam_{place}" for place in ("high", "left_wrist", "right_wrist")]
EPISODES, STEPS, JOINTS, FPS = 100, 200, 14, 50
HEIGHT, WIDTH = 480, 640
# What LeRobot's writer encodes with.
ENCODER = {"g": "2", "crf": "30"}
PEER = "openpi, with its best `num_workers`"


def rows(footage: Path | None = None) -> Iterator[Row]:
    footage = footage or min(DATA.glob("public/real_camera/*.mp4"), default=None)
    if not {"JAXTRAJ_OPENPI", "JAXTRAJ_PEER_OPENPI"} <= set(os.environ) or footage is None:
        needs = "JAXTRAJ_OPENPI, JAXTRAJ_PEER_OPENPI and a video"
        print(f"Skipping openpi: it needs {needs}.", file=sys.stderr)
        return
    home = SCRATCH / f"openpi_{footage.stem}"
    dataset = home / "lab" / "benchmark"
    if not (dataset / "meta" / "info.json").exists():
        _build(dataset, footage)
    warm_up(dataset, 1000)
    cores = default_threads()
    ours, theirs = _peer(home, "ours"), _peer(home, "theirs", 0, cores, 2 * cores)
    work = "ALOHA, three AV1 cameras of 480x640"
    for task, target in (("batches", 2), ("statistics", 100)):
        best = max(rate["wall"] for rate in theirs[task].values())
        yield Row(f"{work}: {task}", PEER, "samples/s", ours[task]["wall"], best, target)


def _peer(home: Path, *arguments: object) -> Any:
    """Its downloads and its reports to wandb and Hugging Face are off."""
    os.environ.update(
        dict.fromkeys(["OPENPI_DATA_HOME", "HF_LEROBOT_HOME", "HF_HOME"], str(home)),
        JAXTRAJ_CACHE_DIR=str(SCRATCH / "cache"),
        PYTHONPATH=str(ROOT),
        WANDB_MODE="disabled",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
    )
    script, python = ROOT / "benchmarks" / "openpi_peer.py", os.environ["JAXTRAJ_PEER_OPENPI"]
    rates = in_own_process(script, *arguments, python=python)
    print(f"Samples a second, by the clock and by CPU time: {rates}", file=sys.stderr)
    return rates


def _build(dataset: Path, footage: Path) -> None:
    """In LeRobot's v2.1. Encoding AV1 is slow, so each episode has a copy of the same videos."""
    rng = np.random.default_rng(0)
    for folder in ("meta", "data", *(f"videos/{camera}" for camera in CAMERAS)):
        (dataset / folder).mkdir(parents=True, exist_ok=True)
    for number, camera in enumerate(CAMERAS):
        first = dataset / f"videos/{camera}/0.mp4"
        _encode(first, footage, 20 * number)
        for episode in range(1, EPISODES):
            shutil.copy(first, first.with_stem(str(episode)))

    steps = np.arange(STEPS)
    for episode in range(EPISODES):
        joints = np.float32(rng.normal(0, 0.02, (STEPS + 1, JOINTS)).cumsum(axis=0))
        table = pa.table(
            {
                "observation.state": list(joints[:-1]),
                "action": list(joints[1:]),
                "timestamp": np.float32(steps / FPS),
                "frame_index": steps,
                "episode_index": np.full(STEPS, episode),
                "index": episode * STEPS + steps,
                "task_index": 0 * steps,
            }
        )
        pq.write_table(table, dataset / f"data/{episode:06}.parquet")

    task = "uncap the pen"
    lists = {
        "tasks": [{"task_index": 0, "task": task}],
        "episodes": [
            {"episode_index": n, "tasks": [task], "length": STEPS} for n in range(EPISODES)
        ],
        "episodes_stats": [{"episode_index": n, "stats": {}} for n in range(EPISODES)],
    }
    for name, records in lists.items():
        (dataset / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    features = {camera: {"dtype": "video", "shape": [HEIGHT, WIDTH, 3]} for camera in CAMERAS}
    for name in table.column_names:
        value = table[name].to_numpy()[0]
        features[name] = {"dtype": str(value.dtype), "shape": [value.size]}
    info = {
        "codebase_version": "v2.1",
        "fps": FPS,
        "total_episodes": EPISODES,
        "total_frames": EPISODES * STEPS,
        "chunks_size": 1000,
        "data_path": "data/{episode_index:06d}.parquet",
        "video_path": "videos/{video_key}/{episode_index}.mp4",
        "features": features,
    }
    (dataset / "meta/info.json").write_text(json.dumps(info))


def _encode(path: Path, footage: Path, first: int) -> None:
    with av.open(str(footage)) as source, av.open(str(path), "w") as target:
        stream = target.add_stream("libsvtav1", FPS, options=ENCODER)
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "yuv420p"
        pictures = (frame.to_image().resize((WIDTH, HEIGHT)) for frame in source.decode(video=0))
        for picture in itertools.islice(itertools.cycle(pictures), first, first + STEPS):
            target.mux(stream.encode(av.VideoFrame.from_image(picture)))
        target.mux(stream.encode())
    leave_real_time()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path, help="by default, from JAXTRAJ_TEST_DATA")
    report(rows(parser.parse_args().video))
