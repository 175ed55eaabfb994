"""How much of the time of reading holds the GIL, which limits how many cores one process can use.

python benchmarks/gil_share.py [--lines] [NAME ...]

It needs `py-spy`, and leave to attach to a process. One thread reads, so that none waits for the
GIL, and the share is the time in which `py-spy --gil` finds it held, over the process's CPU time.
Most cases also run as a bare loop of the calls to the codec and the resizer.
"""

import argparse
import collections
import gc
import itertools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import jax
import numpy as np
import psutil
import rlds_frames
import simplejpeg
from harness import DATA, ROOT, SCRATCH, Row, report

import jaxtraj
from jaxtraj._arrays.bilinear import bilinear_filter
from jaxtraj._base.memory import reuse_freed_frames

sys.path.append(str(ROOT / "tests"))
from samples import lerobot

EPISODES, BATCH_SIZES = 96, (32, 256)
START_SECONDS, SECONDS, RATE = 10, 20, 400
SMALL = 168, 224
RESIZED = {"resize": {"obs/images": SMALL}}
ENCODERS = {"h264": ("libx264", {"g": "250", "preset": "veryfast"})}
PY_SPY = shutil.which("py-spy") or shutil.which("py-spy", path=sysconfig.get_path("scripts"))


class Case(NamedTuple):
    work: str
    dataset: str
    load: dict[str, Any]
    batches: dict[str, Any]
    most_percent: float


CASES = {
    "av1": Case("AV1 480x640, key frame every 2", "av1", {}, {}, 3),
    "av1_resized": Case("The same, resized to 168x224", "av1", RESIZED, {}, 3),
    "h264": Case("H.264 480x640, every 250, resized", "h264", RESIZED, {}, 3),
    "h264_pool": Case("The same, `pool=4`", "h264", RESIZED, {"pool": 4}, 3),
    "rlds": Case("RLDS, JPEG 180x320", "rlds", {}, {}, 6),
    "jpeg": Case("Saved JPEG 168x224", "small_jpeg", {}, {}, 6),
    "jpeg_resized": Case("Saved JPEG 480x640, resized to 168x224", "jpeg", RESIZED, {}, 6),
}


def rows(names: list[str] | None = None, shows_lines: bool = False) -> Iterator[Row]:
    footage = min(DATA.glob("public/real_camera/*.mp4"), default=None)
    if PY_SPY is None or footage is None:
        print("Skipping the GIL: it needs py-spy and a video.", file=sys.stderr)
        return
    for name in names or CASES:
        case = CASES[name]
        if case.dataset == "rlds" and "JAXTRAJ_PEER_TFDS" not in os.environ:
            print("Skipping RLDS: TFDS writes it, so it needs JAXTRAJ_PEER_TFDS.", file=sys.stderr)
            continue
        command = [sys.executable, __file__, name, "--read", str(_dataset(case.dataset, footage))]
        for size in BATCH_SIZES:
            work = f"{case.work}, batch {size}: time with the GIL"
            ours = _percent([*command, "--batch", str(size)], shows_lines)
            yield Row(work, "The goal", "%", ours, case.most_percent, 1)
        if name != "h264":  # Its calls depend on what is kept.
            yield Row(work, "A bare loop of the calls", "%", ours, _percent(command, False))


def _percent(command: list[str], shows_lines: bool) -> float:
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as reader,
        tempfile.TemporaryDirectory() as folder,
    ):
        try:
            reader.stdout.readline()
            process, profile = psutil.Process(reader.pid), Path(folder, "profile")
            record = f"record --gil --nonblocking -f raw -r {RATE} -d {SECONDS} -p {reader.pid}"
            before = sum(process.cpu_times()[:2])
            said = subprocess.check_output([PY_SPY, *record.split(), "-o", profile], text=True)
            samples = RATE * (sum(process.cpu_times()[:2]) - before)
        finally:
            reader.kill()
        for line, count in _samples_by_line(profile).most_common(25 if shows_lines else 0):
            print(f"{count / samples:7.2%}  {line}", file=sys.stderr)
    # A sample fails where Python runs on beneath it, so those count as holding the GIL.
    found, failed = re.search(r"Samples: (\d+) Errors: (\d+)", said).groups()
    return 100 * (int(found) + int(failed)) / samples


def _samples_by_line(profile: Path) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    # A frame that changes while it is sampled can give any bytes.
    for line, count in re.findall(rb"([^;\n]*) ([0-9]+)\n", profile.read_bytes()):
        counts[line.decode(errors="replace")] += int(count)
    return counts


def _read(case: Case, dataset: Path, batch_size: int) -> Iterator[Any]:
    episodes = jaxtraj.load(dataset, cache="low_dim", max_memory="500MB", **case.load)
    source = jaxtraj.WindowSource(episodes, {"action": range(50)})
    return iter(jaxtraj.batches(source, batch_size, num_threads=1, **case.batches))


def _read_bare(case: Case, dataset: Path) -> Iterator[Any]:
    """The frames of one episode, from RAM, over and over."""
    reuse_freed_frames()
    is_video = case.dataset in ("av1", "h264")
    frames = _bare_video(dataset, "pool" in case.batches) if is_video else _bare_jpegs(dataset)
    shape = next(frames).shape
    out = np.empty((*SMALL, 3) if case.load else shape, np.uint8)
    if case.load:
        shrink = bilinear_filter(shape, out.shape, out.dtype)
        return (shrink(frame, out) for frame in frames)
    return (np.copyto(out, frame) for frame in frames) if is_video else frames


def _run(steps: Iterator[Any]) -> None:
    """Until it is killed. It prints a line once the start is behind it."""
    next(steps)
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        next(steps)
    gc.collect()  # The first one goes through all that was imported, and is not repeated.
    print(flush=True)
    collections.deque(steps, 0)


def _bare_video(dataset: Path, is_in_order: bool) -> Iterator[np.ndarray]:
    """Unless in order, each frame is decoded from its key frame."""
    with av.open(str(dataset / "footage")) as container:
        stream, reformatter = container.streams.video[0], av.video.reformatter.VideoReformatter()
        codec, packets = stream.codec_context, [p for p in container.demux(stream) if p.size]
        codec.thread_count, shape = 1, (codec.height, codec.width, 3)
        runs: list[list[av.Packet]] = []
        for packet in packets:
            runs.append([packet] if is_in_order or packet.is_keyframe else [*runs[-1], packet])
        for run in itertools.cycle(runs):
            if not is_in_order:
                codec.flush_buffers()
            for packet in run:
                pictures = codec.decode(packet)
            for picture in pictures:
                (rgb,) = reformatter.reformat(picture, format="rgb24", threads=1).planes
                yield np.ndarray(shape, np.uint8, rgb, 0, (rgb.line_size, 3, 1))


def _bare_jpegs(dataset: Path) -> Iterator[np.ndarray]:
    frames = max(jax.tree.leaves(jaxtraj.load(dataset, limit=1)[0]), key=np.size)
    files = [simplejpeg.encode_jpeg(frame, 95, colorsubsampling="420") for frame in frames]
    out = np.empty_like(frames[0])
    for data in itertools.cycle(files):
        yield simplejpeg.decode_jpeg(data, buffer=out)


def _dataset(kind: str, footage: Path) -> Path:
    if kind == "rlds":
        return rlds_frames.build(footage, os.environ["JAXTRAJ_PEER_TFDS"])
    folder = SCRATCH / f"gil_{kind}_{footage.stem}"
    if folder.exists():
        return folder
    draft = folder.with_suffix(".unfinished")
    shutil.rmtree(draft, ignore_errors=True)
    if kind.endswith("jpeg"):
        options = RESIZED if kind == "small_jpeg" else {}
        videos = jaxtraj.load(_dataset("av1", footage), cache="low_dim", limit=8, **options)
        videos.save(draft, jpeg=95)
    else:
        _write_videos(draft, footage, ENCODERS.get(kind))
    return draft.rename(folder)


def _write_videos(folder: Path, footage: Path, encoder: Any) -> None:
    """Every episode of both cameras is a link to the footage, as it is or encoded again."""
    with av.open(str(footage)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    episodes = lerobot.stored_episodes(np.random.default_rng(0), [len(frames)] * EPISODES, [])
    cameras = dict.fromkeys(["observation.images.front", "observation.images.wrist"], frames)
    lerobot.write_dataset(folder, [own | cameras for own in episodes], "v2.1", frames=None)
    video = folder / "footage"
    lerobot.write_video(video, frames, encoder) if encoder else shutil.copy(footage, video)
    for camera in cameras:
        for number in range(EPISODES):
            link = folder / f"videos/chunk-{number // 2:03}/{camera}/episode_{number:06}.mp4"
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(video, link)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}; by default, all")
    parser.add_argument("--lines", action="store_true", help="lists the lines that hold the GIL")
    parser.add_argument("--read", type=Path, help="only reads this dataset, to be profiled")
    parser.add_argument("--batch", type=int, help="with --read; without it, the loop is bare")
    args = parser.parse_args()
    if not args.read:
        report(rows(args.names, args.lines))
    elif args.batch:
        _run(_read(CASES[args.names[0]], args.read, args.batch))
    else:
        _run(_read_bare(CASES[args.names[0]], args.read))
