"""How a camera's frames are stored: the codec, and how far apart its key frames are."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.array import Array, as_array
from jaxtraj._arrays.image_codec import image_format
from jaxtraj._arrays.images import EncodedFrames
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._containers.bags.cameras import BagVideo
from jaxtraj._containers.video.arrays import VideoArray
from jaxtraj._containers.video.mp4_index import pyav

_EPISODES_ASKED = 3


class FrameCoding(NamedTuple):
    """What `jaxtraj info` shows of a camera.

    Attributes:
        codec: Such as "h264", "av1" or "jpeg".
        key_frame_interval: The most frames from one key frame to the next, or to the file's end.
    """

    codec: str
    key_frame_interval: int


def codings_of(column: Array) -> list[FrameCoding]:
    """One for each codec that reading the column decodes, from the headers of a few episodes.

    What cannot be read is passed over, since reading it says why.
    """
    intervals: dict[str, int] = {}
    for array in _some_episodes(column):
        with contextlib.suppress(FormatError, ImportError):
            for codec, interval in _codings_in(array):
                intervals[codec] = max(interval, intervals.get(codec, 0))
    return [FrameCoding(*item) for item in intervals.items()]


def _some_episodes(column: Array) -> Iterator[Array]:
    """The first, the last and some between, of each dataset that the column is made from."""
    if isinstance(column, StreamedArray):
        episodes = np.linspace(0, len(column.counts) - 1, _EPISODES_ASKED).astype(int)
        yield from map(column.array_of, np.unique(episodes).tolist())
    for inner in dict.fromkeys(column.inputs):
        yield from _some_episodes(inner)


def _codings_in(array: Array) -> Iterator[FrameCoding]:
    if isinstance(array, VideoArray | BagVideo):
        index = array.index if isinstance(array, BagVideo) else array.video.index
        interval = np.diff(as_array(index.groups), append=len(index.times)).max()
        yield FrameCoding(pyav().Codec(index.coding.codec).canonical_name, int(interval))
    elif isinstance(array, EncodedFrames):
        # At a URL, one frame may cost the request of a whole episode.
        is_remote = any(file.is_remote for file in array.files)
        yield FrameCoding("images" if is_remote else image_format(array.strings.first_string()), 1)
    else:
        for inner in array.inputs:
            yield from _codings_in(inner)
