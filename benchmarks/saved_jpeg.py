"""The 480x640 AV1 dataset, saved small as JPEG: its size, its pixel error and its rate.

python benchmarks/saved_jpeg.py [VIDEO]

The dataset and the peer are those of `lerobot_video.py`. The first run saves it, in a minute or so.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import DATA, SCRATCH, Row, report, warm_up
from lerobot_video import PEER, SMALL, _dataset, _our_rate, _their_rate

import jaxtraj

QUALITY = 95
COMPARED_STEPS = 200


def rows(footage: Path | None = None) -> Iterator[Row]:
    footage = footage or min(DATA.glob("public/real_camera/*.mp4"), default=None)
    if "JAXTRAJ_PEER_LEROBOT" not in os.environ or footage is None:
        print("Skipping JPEG: it needs JAXTRAJ_PEER_LEROBOT and a video.", file=sys.stderr)
        return
    os.environ.setdefault("HF_DATASETS_CACHE", str(SCRATCH / "huggingface"))
    SCRATCH.mkdir(parents=True, exist_ok=True)
    dataset = _dataset("av1", "video", footage)
    resized = jaxtraj.load(dataset, resize={"obs/images": SMALL}, cache="low_dim")
    saved = SCRATCH / f"saved_jpeg_{footage.stem}"
    if not saved.exists():
        began, unfinished = time.perf_counter(), saved.with_suffix(".unfinished")
        resized.save(unfinished, jpeg=QUALITY, overwrite=True)
        unfinished.rename(saved)
        seconds = time.perf_counter() - began
        print(f"Saved {resized.num_steps:,} steps in {seconds:.0f} s.", file=sys.stderr)

    work = f"AV1 480x640, saved at {SMALL[0]}x{SMALL[1]} with `jpeg={QUALITY}`"
    raw = resized.num_steps * sum(camera.size for camera in resized.spec["obs"]["images"].values())
    size = sum(file.stat().st_size for file in saved.iterdir())
    against = f"The raw frames ({pixel_error(resized, jaxtraj.load(saved, cache='low_dim'))})"
    yield Row(work, against, "MB", size / 1e6, raw / 1e6, 6)
    warm_up(saved, 1000)
    yield Row(
        work, f"{PEER} on the original", "samples/s", _our_rate(saved), _their_rate(dataset), 10
    )


def pixel_error(exact: jaxtraj.Episodes, lossy: jaxtraj.Episodes) -> str:
    """Over all cameras of random steps, in levels of 255."""
    steps = np.random.default_rng(0).integers(exact.num_steps, size=COMPARED_STEPS)
    one, other = (
        np.int16([*jaxtraj.StepSource(episodes).take(steps)["obs"]["images"].values()])
        for episodes in (exact, lossy)
    )
    errors = np.abs(one - other)
    psnr = 10 * np.log10(255**2 / np.square(errors, dtype=np.float32).mean(dtype=np.float64))
    return (
        f"error: mean {errors.mean():.1f}, 99th percentile {np.percentile(errors, 99):.0f}, "
        f"largest {errors.max()}; PSNR {psnr:.0f} dB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path, help="by default, from JAXTRAJ_TEST_DATA")
    report(rows(parser.parse_args().video))
