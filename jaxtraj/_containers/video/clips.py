"""Many clips as one stored array, so that 100,000 episodes need no object each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.stored import JoinedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.video.arrays import (
    DEPTH_FORMAT,
    Clip,
    VideoArray,
    VideoFile,
    declared_format,
)
from jaxtraj._containers.video.index import VideoIndex
from jaxtraj._io.files import File


class VideoClips(JoinedArray):
    """Clips end to end, each with a frame every `1 / fps`. A `VideoArray` is made when asked for.

    Args:
        frame: The shape of a frame.
        counts: The rows of each clip.
        videos: The files.
        clips: For each clip, as floats: its number in `videos`, and the `begin`, `end` and `limit`
            of a `Clip`, with infinity for `None`.
        other_files: What else the values depend on.
        depths: As for `VideoArray`.
    """

    __slots__ = ("_clips", "_depths", "_fps", "_other_files", "_videos")

    def __init__(
        self,
        frame: tuple[int, ...],
        counts: np.ndarray,
        videos: Sequence[VideoFile],
        clips: np.ndarray,
        fps: float,
        other_files: tuple[File, ...],
        depths: np.ndarray | None,
    ) -> None:
        dtype = np.dtype(np.uint8) if depths is None else depths.dtype
        super().__init__(counts, frame, dtype, (*(video.file for video in videos), *other_files))
        self._videos, self._clips, self._fps = videos, clips, fps
        self._other_files, self._depths = other_files, depths

    def arguments(self) -> tuple[Any, ...]:
        clips = self._videos, self._clips, self._fps
        return self.shape[1:], self.counts, *clips, self._other_files, self._depths

    def member(self, number: int) -> VideoArray:
        video_number, begin, end, limit = self._clips[number].tolist()
        end, limit = None if end == np.inf else end, None if limit == np.inf else limit
        video, shape = self._videos[int(video_number)], (int(self.counts[number]), *self.shape[1:])
        clip = Clip(begin, end, self._fps, None, limit)
        return VideoArray(shape, (video.file, *self._other_files), video, clip, self._depths)

    def prepare(self) -> None:
        """Indexes the videos, and raises if any clip would.

        A clip with exactly a frame for each row, in a sound video, has nothing more to check.
        That is nearly every clip, so they are found all at once, and only the rest are asked.
        """
        if not len(self.counts):
            return
        used, owners = np.unique(self._clips[:, 0].astype(np.int64), return_inverse=True)
        videos = [self._videos[number] for number in used.tolist()]
        indexes = [video.index for video in videos]
        first, stop = _frames_at(indexes, owners, self._clips[:, 1:3], self._fps).T
        are_sound = self._are_sound(indexes) & [_is_as_listed(video) for video in videos]
        is_settled = are_sound[owners] & (stop - first == self.counts)
        for number in np.flatnonzero(~is_settled).tolist():
            self.member(number).prepare()

    def _are_sound(self, indexes: list[VideoIndex]) -> np.ndarray:
        examples = {index.coding: index for index in indexes}
        fitting = {
            coding
            for coding, index in examples.items()
            if coding.size == self.shape[1:3]
            and (self._depths is None or declared_format(index) == DEPTH_FORMAT)
        }
        return np.array([index.is_complete and index.coding in fitting for index in indexes])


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
