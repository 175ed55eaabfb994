"""Many clips as one stored array, so that 100,000 episodes need no object each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._columns.stored import JoinedArray
from jaxtraj._containers.video.arrays import Clip, VideoArray, VideoFile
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
        video_number, begin, *edges = self._clips[number].tolist()
        end, limit = (None if edge == np.inf else edge for edge in edges)
        video, shape = self._videos[int(video_number)], (int(self.counts[number]), *self.shape[1:])
        clip = Clip(begin, end, self._fps, None, limit)
        return VideoArray(shape, (video.file,), video, clip, self._depths)
