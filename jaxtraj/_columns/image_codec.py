"""Decoding one JPEG or PNG file into pixels as they were stored, channels last."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, require

_CHANNELS = {"L": 1, "I;16": 1, "LA": 2, "RGB": 3, "RGBA": 4}


def image_layout(data: Any) -> tuple[tuple[int, int, int], np.dtype]:
    """The `(height, width, channels)` and dtype of an encoded image, from its header."""
    with _opened(data) as image:
        return _layout(image)


def decode_image(data: Any, out: np.ndarray) -> None:
    """Fills `out`, of shape `(height, width[, channels])`. Bytes after the image are ignored."""
    with _opened(data) as image:
        shape, dtype = _layout(image)
        if shape != (*out.shape, 1)[:3] or dtype != out.dtype:
            raise FormatError(
                f"a frame is {dtype} of shape {shape}, where {out.dtype} of shape {out.shape} was "
                "expected. Leave the key out with `exclude`, or the episode with on_error='skip'."
            )
        out[...] = np.asarray(image).reshape(out.shape)


def _layout(image: Any) -> tuple[tuple[int, int, int], np.dtype]:
    if image.mode not in _CHANNELS:
        raise FormatError(f"a frame has the pixel format {image.mode!r}. Save it as RGB or grey.")
    dtype = np.dtype(np.uint16 if image.mode == "I;16" else np.uint8)
    return (image.height, image.width, _CHANNELS[image.mode]), dtype


@contextlib.contextmanager
def _opened(data: Any) -> Iterator[Any]:
    pillow = require("PIL.Image", "images", "Decoding JPEG or PNG frames")
    try:
        with pillow.open(io.BytesIO(data), formats=("JPEG", "PNG")) as image:
            yield image
    except FormatError:
        raise
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        raise FormatError(
            f"a frame does not decode as JPEG or PNG ({error}). The data is damaged; fetch it "
            "again, or leave the episode out."
        ) from error
