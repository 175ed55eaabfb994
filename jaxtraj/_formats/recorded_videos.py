"""The cameras that Diffusion Policy's real-robot recorder keeps in `videos/EPISODE/CAMERA.mp4`.

A video begins with its episode, and usually has several frames for each step. A step gets the
frame that is shown at its `timestamp`, counted from the episode's first.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.stored import StoredArray, Unreadable
from jaxtraj._base.errors import FormatError
from jaxtraj._containers.video.arrays import Clip, VideoArray, VideoFile
from jaxtraj._containers.video.surplus import Surplus
from jaxtraj._io.locations import Location

# The recorder stops its cameras a little after the last step.
_SPARE_STEPS = 4


class RecordedVideos:
    """One folder of them.

    Attributes:
        paths: The file name of each camera, by its path in the tree.
    """

    def __init__(
        self, folder: Location, timestamps: object, total: int, options: Mapping[str, Any]
    ) -> None:
        self._folder, self._surplus = folder, Surplus.of(options, _SPARE_STEPS)
        names = {video.name for video in folder.glob("*/*.mp4")}
        numbers = sorted(int(name[:-4]) for name in names if re.fullmatch(r"\d+\.mp4", name))
        self.paths = {f"obs/camera_{number}": f"{number}.mp4" for number in numbers}
        if not self.paths:
            raise FormatError(
                f"the option 'videos' needs files such as {(folder / '0/0.mp4').path}, and there "
                "are none. Download them, or leave out the option."
            )
        if not (isinstance(timestamps, StoredArray) and timestamps.shape == (total,)):
            raise FormatError(
                "the option 'videos' needs `data/timestamp`, with a time for each step, to tell "
                "which frame is which step's."
            )
        self._times, self._files = timestamps.load().astype(np.float64), timestamps.files
        gaps = np.diff(self._times)
        self._fps = 1 / float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 1.0
        self._sizes: dict[str, tuple[int, int]] = {}

    def camera(self, path: str, episode: int, start: int, stop: int) -> StoredArray | Unreadable:
        """Only each camera's first video is opened here, for the size of its frames."""
        try:
            file = (self._folder / f"{episode}/{self.paths[path]}").file()
            video = VideoFile(file, self._surplus)
            if path not in self._sizes:
                self._sizes[path] = video.index.coding.size
        except (FormatError, ImportError) as error:
            return error
        times = self._times[start:stop]
        clip = Clip(0.0, None, self._fps, times - times[:1])
        shape = (stop - start, *self._sizes[path], 3)
        return VideoArray(shape, (video.file, *self._files), video, clip)
