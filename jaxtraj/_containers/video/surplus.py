"""Videos with more or fewer frames than their steps need, which may shift any step's frame."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._containers.video.index import VideoIndex, frames_between

_WHERE = (
    "Say where they are, with options={'surplus_frames': 'end'}, as other readers assume, or "
    "options={'surplus_frames': 'start'}."
)


class SurplusFrames(FormatError):
    """What the option settles."""


class Surplus(NamedTuple):
    """What to make of frames that no step has.

    Attributes:
        side: `"start"` or `"end"`, if the user has said where they are.
        spare_steps: Frames for so many steps are usual at the end, and need no saying.
    """

    side: str | None = None
    spare_steps: int = 1

    @classmethod
    def of(cls, options: Mapping[str, Any], spare_steps: int = 1) -> "Surplus":
        side = options.get("surplus_frames")
        if side not in (None, "end", "start"):
            raise ValueError(f"The option 'surplus_frames' must be 'end' or 'start', not {side!r}.")
        return cls(side, spare_steps)

    def is_in_doubt(self, frames: int, index: VideoIndex, fps: float) -> bool:
        return self.side is None and frames > self.spare_steps * _frames_a_step(index, fps)


class Sharing(NamedTuple):
    """What a dataset says of a video in which it gives episodes their clips. Times are in seconds.

    Attributes:
        fps: The rate of the steps.
        clips: How many there are.
        steps: Of all these episodes; 0 if unknown.
        needed: When the last step is over.
        end: Where the video should end, if the episodes are meant to fill it.
        has_all: Whether no episode of the dataset is in another video.
    """

    fps: float
    clips: int
    steps: int
    needed: float
    end: float | None
    has_all: bool


def shift_of_clips(path: str, index: VideoIndex, sharing: Sharing, surplus: Surplus) -> float:
    """How much later than listed the clips of a shared video lie, in seconds.

    Raises if that is unknown. Frames that were lost or added anywhere shift all that follow, and
    only the video's end shows it.
    """
    fps, count = sharing.fps, len(index.times)
    if count == sharing.steps and not isinstance(index.times, range):
        return 0.0  # With an uneven clock, the last frame may be shown for any time.
    if count <= sharing.steps and sharing.clips == 1:
        return 0.0  # It can shift no other, and is judged on its own.
    period = 1 / fps if count >= sharing.steps else min(1 / fps, index.spacing or 1 / fps)
    is_short = not frames_between(index, sharing.needed - period, None, fps)
    extra = 0 if sharing.end is None else len(frames_between(index, sharing.end, None, fps))
    if sharing.clips > 1 and (is_short or (extra and count <= sharing.steps)):
        duration = float(index.times[-1]) * index.tick + index.spacing
        misfit = "shorter than its episodes" if is_short else "longer than its episodes"
        skip = "" if sharing.has_all else ", or all episodes of this video with on_error='skip'"
        raise FormatError(
            f"the video is {misfit}: {path} has "
            f"{count} frames in {duration:.3f} s, but they have {sharing.steps} steps and end at "
            f"{sharing.needed:.3f} s. The files cannot tell where the two part, so any of these "
            "episodes may get other steps' frames. Download or encode it again. Leave the key out "
            f"with `exclude`{skip}."
        )
    if surplus.is_in_doubt(extra, index, fps):
        raise SurplusFrames(
            f"{path} has {count} frames for the {sharing.steps} steps of its episodes, and {extra} "
            "are left over. The files cannot tell where these are, and the images of every step "
            f"after them would lag behind. {_WHERE} If they lie between episodes, encode it again."
        )
    return (
        float(index.times[min(extra, count - 1)]) * index.tick if surplus.side == "start" else 0.0
    )


def without_surplus(
    path: str, index: VideoIndex, within: range, frames: np.ndarray, fps: float, surplus: Surplus
) -> np.ndarray:
    """An episode's frames, given those that its steps' times choose `within` its clip.

    Frames are left over when rows are cut from a table and the rest numbered anew. If the times
    begin after 0, they have kept their meaning, and there is no doubt.
    """
    extra = within.stop - int(frames[-1]) - _frames_a_step(index, fps)
    if extra <= 0 or frames[0] != within.start:
        return frames
    if surplus.is_in_doubt(extra, index, fps):
        raise SurplusFrames(
            f"{path} has {len(within)} frames for {len(frames)} steps, and {extra} are left over. "
            "The files cannot tell at which end: if steps were cut from the episode's start, its "
            f"images would lag behind. {_WHERE}"
        )
    return frames + extra if surplus.side == "start" else frames


def _frames_a_step(index: VideoIndex, fps: float) -> int:
    return max(1, round(1 / fps / index.spacing)) if index.spacing else 1
