"""Encoding RGB frames as H.264 in an MP4 file that is quick to read at random."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import BinaryIO

import numpy as np

from jaxtraj._base.errors import require

CODEC = "h264"
# Every second frame is a keyframe, so that a sample costs at most two frames' decoding.
SETTINGS = {"g": 2, "crf": 18, "preset": "veryfast"}
MAX_SIDE = 8192


def pixel_format(height: int, width: int) -> str:
    """Browsers and hardware decoders want colour at half size, which an odd side does not have."""
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"


def encode_video(
    stream: BinaryIO,
    blocks: Iterable[np.ndarray],
    fps: float,
    threads: int,
    extra: str,
    settings: Mapping[str, object] = SETTINGS,
) -> None:
    """Writes blocks of `uint8[N, H, W, 3]`, with frame n at n / `fps` seconds."""
    av = require("av", extra, "Writing video")
    rate = Fraction(fps).limit_denominator(10_000)
    options = {name: str(value) for name, value in settings.items()}
    options |= {"bf": "0", "threads": str(threads)}
    reformatter = av.video.reformatter.VideoReformatter()
    with av.open(stream, "w", format="mp4") as container:
        video = container.add_stream("libx264", rate=rate, options=options)
        for number, pixels in enumerate(frame for block in blocks for frame in block):
            if not number:
                video.height, video.width = pixels.shape[:2]
                video.pix_fmt = pixel_format(*pixels.shape[:2])
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame = reformatter.reformat(frame, format=video.pix_fmt, threads=1)
            frame.pts, frame.time_base = number, 1 / rate
            container.mux(video.encode(frame))
        container.mux(video.encode())
