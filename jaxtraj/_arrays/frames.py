"""The one decision on whether a leaf holds frames, for resizing, statistics, checks and plots."""

import re
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.dtypes import is_numeric
from jaxtraj._base.paths import words

# A longer last axis is the width of frames that have no channel axis.
MAX_CHANNELS = 12
# This tells frames from stacks of poses.
MIN_SIDE = 8
# Up to this width a matrix is likely a list of points or joints.
MAX_POINT_FEATURES = 16

_LABEL_WORD = re.compile(r".*seg(s|maps?|masks?|ments?|mented|mentations?)?")
_FRAME_WORD = re.compile(rf".*(depth|image|img|gr[ae]y).*|.*masks?|{_LABEL_WORD.pattern}")
_CODED_WORD = re.compile(rf".*depth.*|.*masks?|{_LABEL_WORD.pattern}")
# In `depth_camera/rgb`, the depth is the kind of device.
_COLOUR_OF_DEPTH_CAMERA = re.compile(r"depth ?(cam|camera|sensor)s?\b(?=.* (rgba?|colou?r)\b)")
_FEATURE_WORD = re.compile(r"tokens?|feats?|features?|emb|embed.*|latents?|logits|attention|attn")


class Frames(NamedTuple):
    """How one step of a leaf holds frames.

    Attributes:
        channels: 0 if there is no channel axis.
        is_certain: False if only the dtype or a small shape suggests frames. That is enough to
            measure or draw them, but not to resize them unasked.
    """

    channels: int
    is_certain: bool


def frames_in(path: str, step: tuple[int, ...], dtype: np.dtype) -> Frames | None:
    """The frames of a leaf whose steps are `(..., H, W, C)` or `(H, W)`; `None` if it has none.

    Shape and dtype decide wherever they can. They cannot for a matrix of floats, since a depth
    map in metres looks just like a table of embeddings. There the name decides, by whole words:
    `wrist_depth` is a frame, and `depth_tokens` and `lang_masked` are not.
    """
    if not is_numeric(dtype) or dtype.kind == "c" or len(step) < 2 or 0 in step:
        return None
    if len(step) == 2:
        if min(step) >= MIN_SIDE and _is_named_as_frames(path):
            return Frames(0, is_certain=True)
        has_pixels = dtype.kind in "biu" and dtype.itemsize <= 2
        return (
            Frames(0, is_certain=False) if has_pixels and min(step) > MAX_POINT_FEATURES else None
        )

    side, channels = min(step[-3:-1]), step[-1]
    if channels > MAX_CHANNELS:
        return None
    is_plausible = is_colour(channels, dtype) or (len(step) == 3 and channels <= 4)
    is_named = channels in (1, 3) and any(map(_FRAME_WORD.fullmatch, words(path)[-1:]))
    if (dtype == np.uint8 and channels == 3) or (is_plausible and (side >= MIN_SIDE or is_named)):
        return Frames(channels, is_certain=True)
    # Stacked 4 x 4 transforms are no picture.
    is_picture = channels <= 4 and (dtype == np.uint8 or side > 4)
    return Frames(channels, is_certain=False) if is_picture else None


def can_be_frames(step: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether the shape allows frames, for a leaf that the user says has them."""
    if not is_numeric(dtype) or len(step) < 2 or 0 in step:
        return False
    return (step[-1] > MAX_CHANNELS) == (len(step) == 2)


def has_channels_first(path: str, step: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether a step is `(..., C, H, W)`, as a transform for a PyTorch-style model gives."""
    has_shape = len(step) > 2 and step[-3] in (1, 3, 4) and min(step[-2:]) > MAX_POINT_FEATURES
    return has_shape and (dtype == np.uint8 or _is_named_as_frames(path))


def height_axis(shape: tuple[int, ...]) -> int:
    """Of an array that is known to hold frames. Negative if it has too few axes."""
    return len(shape) - (3 if len(shape) > 2 and shape[-1] <= MAX_CHANNELS else 2)


def is_colour(channels: int, dtype: np.dtype) -> bool:
    """Whether neighbouring pixels may be blended, as depths and labels may not."""
    return channels >= 3 if dtype == np.uint8 else channels == 3 and dtype.kind in "fV"


def is_segmentation(path: str) -> bool:
    """Whether frames without colour hold labels, rather than depth or grey levels."""
    return any(map(_LABEL_WORD.fullmatch, words(path.rpartition("/")[2])))


def is_coded(path: str) -> bool:
    """Whether frames hold labels, masks or depths, even if they have a colour frame's shape."""
    own = _COLOUR_OF_DEPTH_CAMERA.sub("", " ".join(words(path))).split()
    return any(map(_CODED_WORD.fullmatch, own))


def _is_named_as_frames(path: str) -> bool:
    """The last part of the path that tells anything decides, as in `images/top`."""
    for own in map(words, reversed(path.split("/"))):
        if any(map(_FEATURE_WORD.fullmatch, own)):
            return False
        if any(map(_FRAME_WORD.fullmatch, own)):
            return True
    return False
