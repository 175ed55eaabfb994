"""Many clips as one array, so that 100,000 episodes need no object each."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.views import JoinedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import equal_runs
from jaxtraj._base.storable import arguments, storable
from jaxtraj._containers.video.arrays import (
    DEPTH_FORMAT,
    Clip,
    VideoArray,
    VideoFile,
    declared_format,
)
from jaxtraj._containers.video.index import VideoIndex
from jaxtraj._io.files import File


@storable("video_clips", slots=False)
class VideoClips(JoinedArray):
    """Clips end to end, each with a frame every `1 / fps`. A `VideoArray` is made when asked for.

    Attributes:
        frame: The shape of a frame.
        counts: The rows of each clip.
        videos: The files.
        clips: For each clip, as floats: its number in `videos`, and the `begin`, `end` and `limit`
            of a `Clip`, with infinity for `None`.
        other_files: What else the values depend on.
        depths: As for `VideoArray`.
    """

    frame: tuple[int, ...]
    counts: np.ndarray
    videos: Sequence[VideoFile]
    clips: np.ndarray
    fps: float
    other_files: tuple[File, ...]
    depths: np.ndarray | None
    parts: Sequence[VideoArray] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        dtype = np.dtype(np.uint8) if self.depths is None else self.depths.dtype
        files = (*(video.file for video in self.videos), *self.other_files)
        self._lay_out(self.counts, self.frame, dtype, files)
        self.parts = _LazyClips(*arguments(self))

    def prepare(self) -> None:
        """Indexes the videos, and raises if any clip would.

        A clip with exactly a frame for each row, in a sound video, has nothing more to check.
        That is nearly every clip, so they are found all at once, and only the rest are asked.
        """
        if not len(self.counts):
            return
        used, owners = np.unique(self.clips[:, 0].astype(np.int64), return_inverse=True)
        videos = [self.videos[number] for number in used.tolist()]
        indexes = [video.index for video in videos]
        first, stop = _frames_at(indexes, owners, self.clips[:, 1:3], self.fps).T
        are_sound = self._are_sound(indexes) & [_is_as_listed(video) for video in videos]
        is_settled = are_sound[owners] & (stop - first == self.counts)
        for number in np.flatnonzero(~is_settled).tolist():
            self.parts[number].prepare()

    def _are_sound(self, indexes: list[VideoIndex]) -> np.ndarray:
        examples = {index.coding: index for index in indexes}
        fitting = {
            coding
            for coding, index in examples.items()
            if coding.size == self.shape[1:3]
            and (self.depths is None or declared_format(index) == DEPTH_FORMAT)
        }
        return np.array([index.is_complete and index.coding in fitting for index in indexes])


@dataclasses.dataclass(eq=False, repr=False)
class _LazyClips(Sequence[VideoArray]):
    """Of the same fields as `VideoClips`."""

    frame: tuple[int, ...]
    counts: np.ndarray
    videos: Sequence[VideoFile]
    clips: np.ndarray
    fps: float
    other_files: tuple[File, ...]
    depths: np.ndarray | None

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, number: Any) -> Any:
        video_number, begin, end, limit = self.clips[number].tolist()
        end, limit = None if end == np.inf else end, None if limit == np.inf else limit
        video, shape = self.videos[int(video_number)], (int(self.counts[number]), *self.frame)
        clip = Clip(begin, end, self.fps, None, limit)
        return VideoArray(shape, (video.file, *self.other_files), video, clip, self.depths)


def _is_as_listed(video: VideoFile) -> bool:
    try:
        return not video.shift()
    except FormatError:
        return False


def _frames_at(
    indexes: list[VideoIndex], owners: np.ndarray, seconds: np.ndarray, fps: float
) -> np.ndarray:
    """`frames_between` for many clips: `seconds[n]` are the begin and end in video `owners[n]`."""
    count, last, tick = np.array([(len(i.times), i.times[-1], i.tick) for i in indexes]).T
    spacing = last * tick / np.maximum(1, count - 1)
    slack = 0.5 * np.minimum(1 / fps, np.where(spacing == 0, np.inf, spacing))
    with np.errstate(over="ignore"):
        ticks = (seconds - slack[owners, None]) / tick[owners, None]
    ticks = np.ceil(ticks.clip(0, 2**62)).astype(np.int64)

    # At a constant rate it is a division. Other videos, marked by 0, are searched.
    steps = np.array([i.times.step if isinstance(i.times, range) else 0 for i in indexes])[owners]
    frames = np.minimum(-(-ticks // np.maximum(steps, 1)[:, None]), count.astype(int)[owners, None])
    uneven = np.flatnonzero(steps == 0)
    uneven = uneven[np.argsort(owners[uneven])]
    for owner, begin, end in equal_runs(owners[uneven]):
        clips = uneven[begin:end]
        frames[clips] = np.searchsorted(indexes[owner].times, ticks[clips])
    return frames
