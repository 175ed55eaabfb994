"""An episode's frames in a video file, as a stored array."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._columns.stored import StoredArray
from jaxtraj._containers.video.decoder import POOL, new_context
from jaxtraj._containers.video.mp4_index import VideoIndex, pyav, read_index
from jaxtraj._io.files import File

DEPTH_FORMAT = "gray12le"
# Where key frames are further apart than this many pieces, memory matters more than time.
_MAX_PIECES_UNCUT = 16
_LEAVE_OUT = "Leave the key out with `exclude`, or the episode with on_error='skip'."


class VideoFile:
    """Shared by the episodes in one file. Its index is made on first use in each process."""

    __slots__ = ("_index", "file")

    def __init__(self, file: File) -> None:
        self.file = file
        self._index: VideoIndex | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return VideoFile, (self.file,)

    @property
    def index(self) -> VideoIndex:
        if self._index is None:  # Two threads may both make it, which does no harm.
            self._index = read_index(self.file)
        return self._index


class Clip(NamedTuple):
    """The part of a file that belongs to an episode.

    If it has as many frames as the episode has steps, they pair off in order. Of a longer clip,
    the steps take the frames `numbers`.

    Attributes:
        begin: In seconds.
        end: In seconds, exclusive; `None` for the end of the file.
        fps: The rate at which `numbers` count.
        numbers: Rising, from the clip's first frame; `None` if the dataset leaves them in doubt.
    """

    begin: float
    end: float | None
    fps: float
    numbers: range | np.ndarray | None


class VideoArray(StoredArray):
    """RGB frames, or with `depths`, the value that it lists for each 12-bit code."""

    __slots__ = ("_clip", "_depths", "_frames", "_video")

    def __init__(
        self,
        shape: tuple[int, ...],
        files: tuple[File, ...],
        video: VideoFile,
        clip: Clip,
        depths: np.ndarray | None = None,
    ) -> None:
        super().__init__(shape, np.dtype(np.uint8) if depths is None else depths.dtype, files)
        self._video = video
        self._clip = clip
        self._depths = depths
        self._frames: range | np.ndarray | None = None

    def prepare(self) -> None:
        self._numbered()
        if self._depths is None:
            return
        if pixel_format := _declared_format(self._video.index):
            self._require_layout(self._video.index.size, pixel_format)
        else:  # Only a frame tells whether this is depth as we know it.
            self.read(np.arange(1), np.empty((1, *self.shape[1:]), self.dtype))

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        numbered, index = self._numbered(), self._video.index
        frames = [int(numbered[row]) for row in rows.tolist()]
        with POOL.lend(index, frames[0]) as decoder:

            def deliver(place: int, picture: Any) -> None:
                self._require_layout((picture.height, picture.width), picture.format.name)
                if self._depths is None:
                    rgb = decoder.reformatter.reformat(picture, format="rgb24", threads=1)
                    out[place] = rgb.to_ndarray()
                else:
                    self._depths.take(picture.to_ndarray(), out=out[place, ..., 0], mode="clip")

            decoder.decode(self._video.file, index, frames, deliver)

    def cuts(self, rows: int) -> Sequence[int]:
        try:
            starts = self._video.index.start_of[self._numbered()]
        except FormatError:
            return [0]  # `read` says why.
        groups = [0, *(np.flatnonzero(np.diff(starts)) + 1).tolist(), len(starts)]
        cuts = [0]
        for begin, end in itertools.pairwise(groups):
            for cut in range(begin, end, rows * _MAX_PIECES_UNCUT):
                if cut - cuts[-1] >= rows:
                    cuts.append(cut)
        return cuts

    def _numbered(self) -> range | np.ndarray:
        """The frame of the file for each step."""
        if self._frames is None:
            index = self._video.index
            self._require_layout(index.size, None)
            frames = self._choose_frames(index)
            self._require_packets(index, int(frames[0]), int(frames[-1]) + 1)
            self._frames = frames
        return self._frames

    def _choose_frames(self, index: VideoIndex) -> range | np.ndarray:
        (begin, end, fps, numbers), steps, path = self._clip, self.shape[0], self._video.file.path
        first = _frame_at(index, begin, fps)
        count = (len(index.times) if end is None else _frame_at(index, end, fps)) - first
        if count == steps:
            return range(first, first + steps)
        needed = steps if numbers is None else int(numbers[-1]) + 1
        if count < needed:
            span = "" if end is None else f" between {begin:.3f} s and {end:.3f} s"
            raise FormatError(
                f"the video is shorter than its episode: {path} has {max(count, 0)} frames{span}, "
                f"but {needed} are needed. Download or encode it again. {_LEAVE_OUT}"
            )
        ticks = index.times[first : first + needed] - index.times[first]
        is_even = np.array_equal(np.rint(ticks * (index.tick * fps)), np.arange(needed))
        if numbers is None or not is_even:
            doubt = (
                "`timestamp` and `frame_index` disagree"
                if is_even
                else f"they do not come at the dataset's {fps:g} a second"
            )
            raise FormatError(
                f"{path} has {count} frames for {steps} steps, and {doubt}, so it is unknown "
                f"which frame belongs to which step. Encode one frame for each step. {_LEAVE_OUT}"
            )
        return range(first, first + steps) if needed == steps else first + np.asarray(numbers)

    def _require_packets(self, index: VideoIndex, first: int, stop: int) -> None:
        file = self._video.file
        if index.start_of[first:stop].min() < 0:
            raise FormatError(
                f"{file.path} has no key frame before frame {first}. Encode it again. {_LEAVE_OUT}"
            )
        packets = slice(index.start_of[first], index.packet_of[first:stop].max() + 1)
        offsets = index.offsets[packets]
        if (needed := (offsets + index.nbytes[packets]).max()) > file.size or offsets.min() < 0:
            raise FormatError(
                f"{file.path} is cut off: it has {file.size} bytes, but the episode's frames "
                f"reach to byte {needed}. Download it again. {_LEAVE_OUT}"
            )

    def _require_layout(self, size: tuple[int, int], pixel_format: str | None) -> None:
        path = self._video.file.path
        if size != self.shape[1:3]:
            raise FormatError(
                f"{path} has frames of {size[0]}x{size[1]}, but this camera's are "
                f"{self.shape[1]}x{self.shape[2]}. {_LEAVE_OUT}"
            )
        if pixel_format is None:
            return
        if self._depths is not None and pixel_format != DEPTH_FORMAT:
            raise FormatError(
                f"{path} is a depth video with the pixel format {pixel_format!r}; only "
                f"{DEPTH_FORMAT!r} has a known scale. Leave the key out with `exclude`."
            )
        if self._depths is None and is_deep_grey(pixel_format):
            raise FormatError(
                f"{path} has the pixel format {pixel_format!r}, so it holds depth or the like, "
                "but the dataset does not mark it as a depth map. Leave the key out with `exclude`."
            )


def is_deep_grey(pixel_format: str) -> bool:
    """Whether frames have one channel of over 8 bits, which RGB would lose."""
    return pixel_format.startswith("gray") and pixel_format not in ("gray", "gray8")


def _frame_at(index: VideoIndex, seconds: float, fps: float) -> int:
    """The number of the frame at a clip's edge, which may be off by up to half a frame."""
    spacing = float(index.times[-1]) * index.tick / max(1, len(index.times) - 1)
    ticks = (seconds - 0.5 * min(1 / fps, spacing or math.inf)) / index.tick
    return int(index.times.searchsorted(math.ceil(min(max(ticks, 0), 2**62))))


def _declared_format(index: VideoIndex) -> str | None:
    """The pixel format, if the codec's parameters tell it."""
    try:
        return new_context(index).pix_fmt
    except pyav().FFmpegError:
        return None
