"""Frames that survive JPEG, and Pillow as their encoder and reference decoder."""

import io

import numpy as np
from PIL import Image

WRITERS = {}


def smooth_frames(rng, count, side=64):
    """Ramps over a colour that is each frame's own, and always more red than blue."""
    ramp = np.add.outer(np.arange(side), 0.5 * np.arange(side))[..., None] * 40 / side
    colours = rng.uniform([130, 0, 0], [190, 190, 60], (count, 1, 1, 3))
    return (colours + ramp).astype(np.uint8)


def encoded(frame, kind="JPEG"):
    stream = io.BytesIO()
    Image.fromarray(frame).save(stream, kind)
    return stream.getvalue()


def decoded(files):
    return np.stack([np.asarray(Image.open(io.BytesIO(data))) for data in files])


def padded(files):
    rows = np.zeros((len(files), max(map(len, files))), np.uint8)
    for row, data in zip(rows, files):
        row[: len(data)] = np.frombuffer(data, np.uint8)
    return rows
