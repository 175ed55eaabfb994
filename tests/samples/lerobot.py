"""LeRobot datasets, with frames that show their own number."""

import io
import json
import os
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from samples import Sample

LENGTHS = (7, 12, 5, 9, 2, 11)
TASKS = ("pick up the cube", "öffne die Schublade")
FPS = 30
BITS = 18
ENCODERS = {
    "av1": ("libsvtav1", {"g": "2", "crf": "10", "preset": "12", "svtav1-params": "lp=1"}),
    "h264": ("libx264", {"crf": "8", "x264-params": "keyint=5:bframes=2:b-adapt=0:scenecut=0"}),
}
_RENAMES = {"next.reward": "reward", "next.done": "done", "next.success": "success"}


def marked(numbers, size=64):
    """Grey frames with a cell for each bit of the number, in six rows of three."""
    bits = (np.asarray(numbers)[:, None] >> np.arange(BITS)) & 1
    cells = (50 + 150 * bits).astype(np.uint8).reshape(-1, 6, 3)
    rows, columns = np.arange(size) * 6 // size, np.arange(size) * 3 // size
    return np.repeat(cells[:, rows][:, :, columns, None], 3, axis=3)


def marks(frames):
    height, width = frames.shape[-3:-1]
    rows, columns = np.arange(1, 12, 2) * height // 12, np.arange(1, 6, 2) * width // 6
    bits = frames[..., 1][..., rows, :][..., columns] > 125
    return bits.reshape(*bits.shape[:-2], BITS) @ (1 << np.arange(BITS))


def write_video(
    path, frames, encoder=ENCODERS["h264"], pixel_format="yuv420p", times=None, fps=FPS, **muxer
):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format="mp4", options=muxer) as container:
        stream = container.add_stream(encoder[0], fps, options=dict(encoder[1]))
        context = stream.codec_context
        context.height, context.width = frames.shape[1:3]
        context.pix_fmt, context.thread_count = pixel_format, 1
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(
                pixels, "rgb24" if pixels.ndim == 3 else pixel_format
            )
            frame.pts = number if times is None else int(times[number])
            frame.time_base = 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    leave_real_time()
    return path


def leave_real_time():
    """Run by root, the AV1 encoder makes its caller a real-time thread, which starves the rest."""
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def encoded(frame, format="PNG"):
    stream = io.BytesIO()
    Image.fromarray(frame).save(stream, format)
    return stream.getvalue()


def to_arrow(values):
    if values.ndim == 1:
        return pa.array(values)
    inner = to_arrow(values.reshape(-1, *values.shape[2:]))
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(inner, values.shape[1])
    return pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], inner)


def stored_episodes(rng, lengths=LENGTHS, cameras=("front", "wrist"), size=64):
    """Under LeRobot's names. A frame shows `index`, plus 1,000 for each camera before it."""
    episodes, first = [], 0
    for number, length in enumerate(lengths):
        steps = np.arange(length)
        episode = {
            f"observation.images.{name}": marked(first + steps + 1000 * place, size)
            for place, name in enumerate(cameras)
        }
        episodes.append(
            episode
            | {
                "observation.state": rng.normal(size=(length, 6)).astype(np.float32),
                "observation.pose": rng.normal(size=(length, 2, 3)),
                "action": rng.normal(size=(length, 4)).astype(np.float32),
                "next.reward": rng.random(length).astype(np.float32),
                "next.done": steps == length - 1,
                "next.success": (steps == length - 1) == (number % 3 != 2),
                "timestamp": (steps / FPS).astype(np.float32),
                "frame_index": steps,
                "episode_index": np.full(length, number),
                "index": first + steps,
                "task_index": (number + (number == 3) * (steps >= 4)) % 2,
            }
        )
        first += length
    return episodes


def expected(episode):
    return {
        _RENAMES.get(key, key).replace("observation", "obs").replace(".", "/"): values
        for key, values in episode.items()
    }


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records), "utf-8")


def write_dataset(
    root, episodes, version="v3.0", frames="h264", per_file=4, row_group_size=10, splits=None
):
    """`frames` is `"image"`, a key of `ENCODERS`, or `None` to leave the videos to the caller.

    In v3.0 a table has `per_file` episodes, and each camera's files one less than the last's.
    """
    cameras = [key for key in episodes[0] if key.startswith("observation.images.")]
    videos = [] if frames == "image" else cameras
    is_packed = version == "v3.0"
    tail = "file-{file_index:03d}" if is_packed else "episode_{episode_index:06d}"
    chunk = "chunk-{chunk_index:03d}" if is_packed else "chunk-{episode_chunk:03d}"
    folders = f"{{video_key}}/{chunk}" if is_packed else f"{chunk}/{{video_key}}"
    features = {
        key: {
            "dtype": "video" if key in videos else "image" if key in cameras else str(values.dtype),
            "shape": list(values.shape[1:]) or [1],
            "names": ["x", "y", "z", "gripper"] if key == "action" else None,
        }
        for key, values in episodes[0].items()
    }
    info = {
        "codebase_version": version,
        "robot_type": "toy",
        "total_episodes": len(episodes),
        "chunks_size": 2,
        "fps": FPS,
        "splits": splits or {"train": f"0:{len(episodes)}"},
        "data_path": f"data/{chunk}/{tail}.parquet",
        "video_path": f"videos/{folders}/{tail}.mp4" if videos else None,
        "features": features,
    }
    records = [
        {
            "episode_index": number,
            "tasks": sorted({TASKS[task] for task in episode["task_index"]}),
            "length": len(episode["index"]),
        }
        for number, episode in enumerate(episodes)
    ]

    def column(key, members):
        values = np.concatenate([episodes[member][key] for member in members])
        if key in cameras:
            return pa.array([{"bytes": encoded(frame), "path": "frame.png"} for frame in values])
        return to_arrow(values)

    for place, key in enumerate([None, *videos]):
        count = max(1, per_file - place) if is_packed else 1
        for number, first in enumerate(range(0, len(episodes), count)):
            members = range(len(episodes))[first : first + count]
            fields = {"chunk_index": number // 2, "file_index": number % 2}
            path = root / info["video_path" if key else "data_path"].format(
                episode_chunk=number // 2, episode_index=number, video_key=key, **fields
            )
            if key is None:
                table = pa.table({k: column(k, members) for k in features if k not in videos})
                write_table(path, table, row_group_size=row_group_size)
            elif frames is not None:
                pixels = np.concatenate([episodes[member][key] for member in members])
                write_video(path, pixels, ENCODERS[frames])
            begin = 0.0
            for record in (records[member] for member in members if is_packed):
                end = begin + record["length"] / FPS
                span = {"from_timestamp": begin, "to_timestamp": end} if key else {}
                prefix = f"videos/{key}/" if key else "data/"
                record |= {prefix + name: value for name, value in (fields | span).items()}
                begin = end

    meta = root / "meta"
    if is_packed:
        for number, part in enumerate(filter(None, [records[:4], records[4:]])):
            table = pa.Table.from_pylist([r | {"stats/action/mean": [0.0]} for r in part])
            write_table(meta / f"episodes/chunk-000/file-{number:03d}.parquet", table)
        write_table(meta / "tasks.parquet", pa.table({"task_index": [0, 1], "task": TASKS}))
    else:
        write_lines(meta / "episodes.jsonl", records)
        write_lines(meta / "tasks.jsonl", [{"task_index": n, "task": TASKS[n]} for n in (0, 1)])
    (meta / "info.json").write_text(json.dumps(info))
    return root


def _writer(version, frames, atol):
    def write(path, rng):
        episodes = stored_episodes(rng)
        write_dataset(path, episodes, version, frames, splits={"train": "0:4", "val": "4:6"})
        return Sample(path, "lerobot", [expected(episode) for episode in episodes], atol=atol)

    return write


WRITERS = {
    "lerobot_dataset": _writer("v3.0", "h264", 24),
    "lerobot_v21": _writer("v2.1", "h264", 24),
    "lerobot_images": _writer("v3.0", "image", 0),
}
