"""Starting on many episodes: `load`, `stream=True`, `index=`, a worker, and `jaxtraj info`.

Each figure is from a fresh process. Each way is set beside a plain `load`.
The datasets are hard links to a few small files.
"""

import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import ROOT, SCRATCH, Row, peak_megabytes, report, warm_up

CAMERAS = [f"observation.images.{name}" for name in ("left", "right", "wrist")]
PLAIN = "A plain `load`"
# For each version: the episodes in a file, the steps of each, and the steps a second.
SHAPES = {"v2.1": (1, 280, 15), "v3.0": (1000, 108, 30)}


def lerobot(version: str, episodes: int) -> Path:
    """Three 64x64 AV1 cameras, 8 floats of state and 7 of action."""
    folder = SCRATCH / f"start_up_{version}_{episodes}"
    if (folder / "meta/info.json").exists():
        return folder
    sys.path.insert(0, str(ROOT / "tests"))
    import pyarrow as pa
    from samples.lerobot import ENCODERS, to_arrow, write_lines, write_table, write_video

    (per_file, length, fps), is_packed = SHAPES[version], version == "v3.0"
    rows, rng = per_file * length, np.random.default_rng(0)
    names = {
        "data_path": "data/chunk-000/{N:06d}.parquet",
        "video_path": "videos/{video_key}/{N:06d}.mp4",
    }
    number = "file_index" if is_packed else "episode_index"
    names = {key: template.replace("N", number) for key, template in names.items()}
    features: dict[str, Any] = {name: {"dtype": "video", "shape": [64, 64, 3]} for name in CAMERAS}
    records = []
    for file in range(episodes // per_file):
        steps, own = np.arange(rows) % length, file * per_file + np.arange(per_file)
        columns = {
            "observation.state": rng.normal(size=(rows, 8)).astype(np.float32),
            "action": rng.normal(size=(rows, 7)).astype(np.float32),
            "timestamp": (steps / fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.repeat(own, length),
            "index": file * rows + np.arange(rows),
            "task_index": np.zeros(rows, np.int64),
        }
        table = pa.table({name: to_arrow(values) for name, values in columns.items()})
        write_table(folder / names["data_path"].format(**{number: file}), table)
        for camera in CAMERAS:
            path = folder / names["video_path"].format(video_key=camera, **{number: file})
            if file:
                os.link(path.with_name("000000.mp4"), path)
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                levels = np.arange(rows).astype(np.uint8)[:, None, None, None]
                write_video(
                    path, np.broadcast_to(levels, (rows, 64, 64, 3)), ENCODERS["av1"], fps=fps
                )
        for place, episode in enumerate(own.tolist()):
            records.append({"episode_index": episode, "tasks": ["stack"], "length": length})
            for prefix in ["data", *(f"videos/{name}" for name in CAMERAS)] * is_packed:
                fields = {"chunk_index": 0, "file_index": file}
                times = {
                    "from_timestamp": place * length / fps,
                    "to_timestamp": (place + 1) * length / fps,
                }
                fields |= times if prefix != "data" else {}
                records[-1] |= {f"{prefix}/{key}": value for key, value in fields.items()}
    features |= {
        k: {"dtype": v.dtype.name, "shape": v.shape[1:] or [1]} for k, v in columns.items()
    }
    tasks = [{"task_index": 0, "task": "stack"}]
    if is_packed:
        write_table(
            folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(records)
        )
        write_table(folder / "meta/tasks.parquet", pa.Table.from_pylist(tasks))
    else:
        write_lines(folder / "meta/episodes.jsonl", records)
        write_lines(folder / "meta/tasks.jsonl", tasks)
    info = {
        "codebase_version": version,
        "fps": fps,
        "total_episodes": episodes,
        "features": features,
    }
    (folder / "meta/info.json").write_text(json.dumps(info | names))
    return folder


def fresh(*arguments: object) -> tuple[float, str]:
    """Runs Python with this checkout of jaxtraj. Returns the seconds, and what it printed."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        cwd=SCRATCH,
        capture_output=True,
        text=True,
        check=True,
    )
    return time.perf_counter() - began, done.stdout


def measure(task: str, path: Path, **arguments: Any) -> dict[str, float]:
    warm_up(ROOT / "README.md", 2500 if task == "load" else 500)
    return json.loads(fresh(Path(__file__).absolute(), task, path, json.dumps(arguments))[1])


def rows() -> Iterator[Row]:
    for version, count in (("v2.1", 20_000), ("v3.0", 100_000)):
        path, work = lerobot(version, count), f"LeRobot {version}, {count:,} episodes"
        index = SCRATCH / f"{path.name}.index"
        index.unlink(missing_ok=True)
        built, plain = measure("load", path, index=str(index)), measure("load", path)
        yield Row(f"{work}, building the index", PLAIN, "s", built["seconds"], plain["seconds"])
        ways = {"`stream=True`": {"stream": True}, "from an index": {"index": str(index)}}
        for label, arguments in ways.items():
            ours = measure("load", path, **arguments)
            yield Row(f"{work}, {label}", PLAIN, "s", ours["seconds"], plain["seconds"])
            yield Row(f"{work}, {label}: peak memory", PLAIN, "MB", ours["MB"], plain["MB"])
        seconds = fresh("-m", "jaxtraj", "info", path)[0]
        yield Row(f"{work}, `jaxtraj info`", PLAIN, "s", seconds, plain["seconds"])

    path = lerobot("v3.0", 10_000)
    plain, worker = (measure(task, path)["seconds"] for task in ("pickle", "worker"))
    yield Row("A worker's first batch of 256, 10,000 v3.0 episodes", PLAIN, "s", worker, plain)


def run(task: str, path: str, arguments: dict[str, Any]) -> dict[str, float]:
    from jaxtraj import WindowSource, load

    began, pickled = time.perf_counter(), SCRATCH / "start_up.pickle"
    if task == "worker":
        source = pickle.loads(pickled.read_bytes())
        source.take(np.random.default_rng(0).integers(0, len(source), 256))
    else:
        episodes = load(path, cache="low_dim", **arguments)
    seconds = time.perf_counter() - began
    if task == "pickle":
        pickled.write_bytes(pickle.dumps(WindowSource(episodes, {"action": range(16)})))
    return {"seconds": seconds, "MB": peak_megabytes()}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(run(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))))
    else:
        report(rows())
