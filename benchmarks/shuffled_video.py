"""Shuffled video with far key frames, beside LeRobot, Rerun and decoding in order.

python benchmarks/shuffled_video.py [--no-peers] [NAME ...]

Two cameras of real 480x640 footage, resized, in episodes of equal length. A rate counts from the
first batch on. That batch keeps nothing, so the rate pays for filling the memory.
JAXTRAJ_PEER_LEROBOT and JAXTRAJ_PEER_RERUN name the peers' Pythons.
"""

import argparse
import functools
import itertools
import json
import math
import os
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from harness import DATA, ROOT, SCRATCH, Row, in_own_process, peak_megabytes, report

import jaxtraj
from jaxtraj._base.memory import reuse_freed_frames
from jaxtraj._base.threads import default_threads
from jaxtraj._batches.prefetch import PREFETCH_BYTES

sys.path.append(str(ROOT / "tests"))
from builders.videos import remux
from samples.lerobot import write_video

ACTIONS, BATCH_SIZE, FPS, SMALL = 50, 32, 30, (168, 224)
CAMERAS = ("observation.images.front", "observation.images.wrist")
STEPS, EPISODES_A_FILE = 250, 8
EPISODE_BYTES = STEPS * len(CAMERAS) * SMALL[0] * SMALL[1] * 3
# The share of the rate that the loop asks for after its start.
PACE = 0.7
# Each group of pictures is as long as it may be, also at a cut.
ENCODERS = {
    "h264_250": ("libx264", {"g": "250", "sc_threshold": "0"}),
    "h264_30": ("libx264", {"g": "30", "sc_threshold": "0"}),
    "av1_2": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
}
VIDEOS = {"h264_250": "H.264, every 250", "h264_30": "H.264, every 30", "av1_2": "AV1, every 2"}
LEROBOT, RERUN, IN_ORDER = "`LeRobotDataset`", "Rerun's block shuffle", "Decoding in order"


class Case(NamedTuple):
    """The decoded data is `times` of `max_memory`. `timed`, `paced` and `start` count batches.

    The timed batches end their stream, or the work ahead for later ones would be billed to them.
    """

    video: str
    episodes: int
    times: float
    order: dict[str, int]
    timed: int
    paced: int
    targets: dict[str, float]
    start: int = 16


POOL = {"pool": 32}
CASES = {
    "4x": Case("h264_250", 32, 4, {}, 500, 120, {LEROBOT: 20}),
    "100x": Case("h264_250", 32, 100, {}, 500, 30, {LEROBOT: 2.5}),
    "pool": Case("h264_250", 160, 4, POOL, 500, 270, {IN_ORDER: 0.8, RERUN: 1.5}),
    "run": Case("h264_250", 160, 10, POOL | {"run": 64}, 250, 80, {IN_ORDER: 0.4}),
    "every_30": Case("h264_30", 16, 4, {}, 250, 100, {LEROBOT: 4}),
    # Short groups are decoded as they are first needed, so the first pool takes longer to fill.
    "av1": Case("av1_2", 64, 1.6, POOL, 500, 270, {IN_ORDER: 0.85}, start=48),
    "ten_epochs": Case("h264_30", 8, 2, {}, 625, 0, {}),
}


def rows(names: list[str] | None = None, has_peers: bool = True) -> Iterator[Row]:
    if not any(DATA.glob("public/real_camera/*.mp4")):
        print("Skipping shuffled video: it needs a video in JAXTRAJ_TEST_DATA.", file=sys.stderr)
        return
    os.environ.setdefault("HF_DATASETS_CACHE", str(SCRATCH / "huggingface"))
    for name in names or CASES:
        case = CASES[name]
        _dataset(case.video, case.episodes)
        ours = in_own_process(Path(__file__), "--measure", name)
        print(f"{name}: {ours}", file=sys.stderr)
        order = "".join(f", `{option}={value}`" for option, value in case.order.items())
        work = f"{VIDEOS[case.video]}{order}, {case.times:g} times `max_memory`"
        for against, target in case.targets.items():
            theirs = _rate_of(against, case.video) if has_peers or against == IN_ORDER else None
            if theirs:
                yield Row(work, against, "samples/s", ours["rate"], theirs, target)
        if case.paced:
            yield Row(
                f"{work}: waiting at {PACE} of the rate", "The goal", "%", ours["waited"], 5, 1
            )
        allowed = (_max_memory(case) + PREFETCH_BYTES) / 1e6
        yield Row(f"{work}: peak", "`max_memory` and read-ahead", "MB", ours["peak"], allowed, 1)
        if name == "ten_epochs":
            half, end = ours["peaks"][len(ours["peaks"]) // 2], ours["peaks"][-1]
            yield Row(f"{work}: peak after ten epochs", "After five", "MB", end, half, 0.95)


def measure(case: Case) -> dict[str, Any]:
    """In a process of its own, for the sake of the peak."""
    warnings.simplefilter("ignore")
    source = _source(_dataset(case.video, case.episodes), _max_memory(case))
    count, epochs = case.timed, math.ceil(case.timed * BATCH_SIZE / len(source))
    start = epochs * len(source) // BATCH_SIZE - count
    options = {"num_epochs": epochs, "remainder": "drop", **case.order}
    batches = jaxtraj.batches(source, BATCH_SIZE, start=start, **options)
    endless = jaxtraj.batches(source, BATCH_SIZE, **case.order)
    before, peaks = psutil.Process().memory_info().rss / 1e6, []
    began, iterator = time.perf_counter(), iter(batches)
    for number, _ in enumerate(iterator, 1):
        if number == 1:
            first = time.perf_counter() - began
        if number % (count // 10) == 0:
            peaks.append(round(peak_megabytes() - before))
    total, timings = time.perf_counter() - began, iterator.timings()
    seconds = (total - first) / (count - 1)
    iterator.close()
    return {
        "rate": BATCH_SIZE / seconds,
        "rate_with_first_batch": count * BATCH_SIZE / total,
        "first_batch": first,
        "decodes_a_frame": timings["rows_decoded"] / timings["rows_delivered"],
        "peak": peak_megabytes() - before,
        "peaks": peaks,
        "waited": case.paced and _percent_waited(endless, case, seconds / PACE),
    }


def _percent_waited(batches: Any, case: Case, step_seconds: float) -> float:
    iterator = iter(batches)
    for _ in range(case.start):
        next(iterator)
    waited, began = iterator.timings()["waited"], time.perf_counter()
    for _ in itertools.islice(iterator, case.paced):
        time.sleep(step_seconds)
    share = (iterator.timings()["waited"] - waited) / (time.perf_counter() - began)
    iterator.close()
    return 100 * share


def _max_memory(case: Case) -> int:
    return int(case.episodes * EPISODE_BYTES / case.times)


def _source(dataset: Path, max_memory: int | None = None) -> jaxtraj.WindowSource:
    options = {"cache": "low_dim", "resize": {"obs/images": SMALL}, "max_memory": max_memory}
    return jaxtraj.WindowSource(jaxtraj.load(dataset, **options), {"action": range(ACTIONS)})


@functools.cache
def _rate_of(against: str, video: str) -> float | None:
    """A peer's is the better of its settings, and `None` if it is not installed."""
    dataset = _dataset(video, 32)
    if against == IN_ORDER:
        return _in_order(dataset)
    variable = {LEROBOT: "JAXTRAJ_PEER_LEROBOT", RERUN: "JAXTRAJ_PEER_RERUN"}[against]
    if variable not in os.environ:
        print(f"Skipping {against}: {variable} is not set.", file=sys.stderr)
        return None
    script, arguments = "rerun_peer.py", [dataset, ACTIONS, json.dumps(SMALL), BATCH_SIZE]
    if against == LEROBOT:
        script, arguments = "lerobot_peer.py", ["rate", *arguments]
    rates = in_own_process(ROOT / "benchmarks" / script, *arguments, python=os.environ[variable])
    print(f"{against} by workers, {video}: {rates}", file=sys.stderr)
    return max(rates.values())


def _in_order(dataset: Path) -> float:
    """PyAV plays a file on each core, and each frame is converted, resized and dropped."""

    def play(path: Path) -> int:
        reformatter, count = av.video.reformatter.VideoReformatter(), 0
        with av.open(str(path)) as container:
            container.streams.video[0].thread_count = 1
            for picture in container.decode(video=0):
                frame = reformatter.reformat(picture, format="rgb24", threads=1).to_ndarray()
                count += len(jaxtraj.resize(frame[None], SMALL))
        return count

    reuse_freed_frames()  # As our own decoder does.
    threads, files = default_threads(), itertools.cycle(dataset.glob("videos/*/*/*.mp4"))
    with ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        frames = sum(pool.map(play, itertools.islice(files, 2 * threads)))
    return frames / len(CAMERAS) / (time.perf_counter() - began)


def _dataset(video: str, episodes: int) -> Path:
    """LeRobot v3.0. One clip is encoded for each camera, repeated in a file, and that is linked."""
    dataset = SCRATCH / f"shuffled_{video}_{episodes}"
    if dataset.exists():
        return dataset
    unfinished, rng = dataset.with_suffix(".part"), np.random.default_rng(0)
    shutil.rmtree(unfinished, ignore_errors=True)
    steps = rng.normal(size=(episodes, 2, STEPS, 7)).astype(np.float32)
    trees = [{"obs": {"state": state}, "action": action} for state, action in steps]
    meta = [{"task": "Tidy the table."}] * episodes
    jaxtraj.from_episodes(trees, meta=meta).save(unfinished, format="lerobot", fps=FPS)

    info = unfinished / "meta/info.json"
    fields = json.loads(info.read_text())
    fields["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    for listed in unfinished.glob("meta/episodes/*/*"):
        table = pq.read_table(listed)
        files, places = np.divmod(table["episode_index"].to_numpy(), EPISODES_A_FILE)
        columns = {"chunk_index": 0 * files, "file_index": files}
        columns["from_timestamp"] = places * STEPS / FPS
        columns["to_timestamp"] = (places + 1) * STEPS / FPS
        for camera, (name, values) in itertools.product(CAMERAS, columns.items()):
            table = table.append_column(f"videos/{camera}/{name}", pa.array(values))
        pq.write_table(table, listed)
    for camera in CAMERAS:
        fields["features"][camera] = {
            "dtype": "video",
            "shape": [480, 640, 3],
            "names": ["height", "width", "channels"],
            "info": {"video.codec": video.split("_")[0], "video.fps": FPS},
        }
        (folder := unfinished / f"videos/{camera}/chunk-000").mkdir(parents=True)
        for number in range(episodes // EPISODES_A_FILE):
            os.link(_video_file(video, camera), folder / f"file-{number:03d}.mp4")
    info.write_text(json.dumps(fields))
    return unfinished.rename(dataset)


def _video_file(video: str, camera: str) -> Path:
    """The footage forwards and then back. The second camera sees it mirrored."""
    target = SCRATCH / f"shuffled_{video}_{camera}.mp4"
    if not target.exists():
        with av.open(str(min(DATA.glob("public/real_camera/*.mp4")))) as container:
            frames = [f.to_ndarray(format="rgb24") for f in container.decode(video=0)]
        frames = list(itertools.islice(itertools.cycle(frames + frames[::-1]), STEPS))
        clip = np.ascontiguousarray(np.stack(frames)[:, :, :: 1 if camera == CAMERAS[0] else -1])
        single = write_video(target.with_suffix(".clip"), clip, ENCODERS[video], fps=FPS)
        remux(single, target.with_suffix(".part"), EPISODES_A_FILE)
        target.with_suffix(".part").rename(target)
        single.unlink()
    return target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}; by default, all")
    parser.add_argument("--no-peers", action="store_true", help="leaves out LeRobot and Rerun")
    parser.add_argument("--measure", action="store_true", help="runs one here, and prints JSON")
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(CASES[args.names[0]])))
    else:
        report(rows(args.names, not args.no_peers))
