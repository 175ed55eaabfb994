"""A camera's frames for each episode, from videos or from images in the tables."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._base.lazy import cached_property
from jaxtraj._columns.encoded import EncodedFrames
from jaxtraj._columns.image_codec import image_layout, require_decoders
from jaxtraj._columns.stored import StoredArray, WrappedArray
from jaxtraj._containers.arrow.arrays import ArrowBytes
from jaxtraj._containers.video.arrays import Clip, VideoArray, VideoFile, frames_between
from jaxtraj._containers.video.clips import VideoClips
from jaxtraj._containers.video.mp4_index import frame_size, pyav
from jaxtraj._formats.lerobot.clips import Clips
from jaxtraj._formats.lerobot.features import Feature
from jaxtraj._formats.lerobot.layout import Layout
from jaxtraj._formats.lerobot.listing import Listed
from jaxtraj._io.files import File

_FrameLayout = tuple[tuple[int, ...], np.dtype]
_UINT8 = np.dtype(np.uint8)
_FILES_TO_ASK = 3


class Millimetres(WrappedArray):
    """Depth maps that are stored as floats in metres, in the unit that LeRobot gives."""

    __slots__ = ()

    def __init__(self, metres: StoredArray, declaration: File) -> None:
        super().__init__(metres, metres.shape, metres.dtype)
        self.files += (declaration,)

    def arguments(self) -> tuple[Any, ...]:
        return self.inner, self.files[-1]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        self.inner.read(rows, out)
        with np.errstate(all="ignore"):
            out *= 1000


class FoundClips(NamedTuple):
    """One camera's clips in neighbouring episodes.

    Attributes:
        videos: For each episode; `None` where its record is faulty or its file missing.
        times: For each, the begin, end and limit.
    """

    layout: Layout
    feature: Feature
    frame: tuple[int, ...]
    videos: list[VideoFile | None]
    times: np.ndarray

    @property
    def is_sound(self) -> np.ndarray:
        return np.array([video is not None for video in self.videos])

    def as_array(
        self, chosen: np.ndarray, counts: np.ndarray, files: tuple[File, ...]
    ) -> VideoClips:
        """Of the chosen ones, which are sound. `files` are those that list them."""
        numbers: dict[Any, int] = {}
        own = [numbers.setdefault(v, len(numbers)) for v in itertools.compress(self.videos, chosen)]
        clips, fps = np.column_stack([own, self.times[chosen]]), cast(float, self.layout.fps)
        files = (*files, self.layout.info_file)
        return VideoClips(
            self.frame, counts[chosen], list(numbers), clips, fps, files, self.feature.depths
        )


class Cameras:
    """Describing an episode opens no video. What each file holds is checked when it is read."""

    def __init__(
        self, layout: Layout, episodes: Sequence[Listed], features: Sequence[Feature]
    ) -> None:
        self._layout = layout
        self._features = features
        self._episodes = episodes
        for position, episode in enumerate(episodes):
            episode.position = position
        self._videos: dict[str, VideoFile] = {}
        self._clips: dict[Feature, Clips] = {}
        self._frames: dict[Feature, _FrameLayout | FormatError] = {}

    def video(
        self, feature: Feature, episode: Listed, table: File, steps: int, times: np.ndarray | None
    ) -> VideoArray:
        """`times` are those of `Clip`."""
        depths = feature.depths
        name, clip = self._clip(feature, episode, times)
        video = self._video(name)
        size, _ = self._usual(feature)
        shape = (steps, *size[:2], 3 if depths is None else 1)
        files = (video.file, table, episode.source, self._layout.info_file)
        return VideoArray(shape, files, video, clip, depths)

    def images(self, feature: Feature, table: File, rows: range) -> StoredArray:
        require_decoders("lerobot")
        shape, dtype = self._usual(feature)
        frames = EncodedFrames(ArrowBytes(len(rows), table, feature.name, rows.start), shape, dtype)
        is_metres = feature.is_depth_in_metres and dtype.kind == "f"
        return Millimetres(frames, self._layout.info_file) if is_metres else frames

    def find_clips(self, feature: Feature, episodes: Sequence[Listed]) -> "FoundClips":
        """`video` for many episodes whose step n is frame n."""
        layout = self._layout
        names: Sequence[str | None]
        if layout.is_packed:
            names, times = self._clips_of(feature).table(episodes)
        else:
            names = [layout.name_of(e.number, e.record, feature.name) for e in episodes]
            times = np.tile([0, np.inf, np.inf], (len(episodes), 1))
        videos: dict[str | None, VideoFile] = {}
        distinct = [*filter(None, dict.fromkeys(names))]
        layout.root.look_up(distinct)
        for name in distinct:
            with contextlib.suppress(FormatError):
                videos[name] = self._video(name)
        frame = (*self._usual(feature)[0][:2], 3 if feature.depths is None else 1)
        return FoundClips(layout, feature, frame, [videos.get(name) for name in names], times)

    def can_give(self, feature: Feature) -> bool:
        return feature.refusal is None and feature not in self._absent

    @cached_property
    def _absent(self) -> set[Feature]:
        """Declared videos of which no file exists. If no camera is left, they are missing."""
        cameras = [f for f in self._features if f.is_camera and not f.refusal]
        absent = {f for f in cameras if f.dtype == "video" and not next(self._files(f), None)}
        return absent if len(absent) < len(cameras) else set()

    def has_a_frame_a_step(self, feature: Feature, episode: Listed) -> bool:
        """Whether the episode's video has just as many frames as the list puts steps in it."""
        name, _ = self._clip(feature, episode, None)
        clips = self._clips.get(feature)
        steps = episode.length if clips is None else clips.steps_in_video(episode)
        return steps is not None and len(self._video(name).index.times) == steps

    def surplus(self, feature: Feature, episode: Listed, array: VideoArray) -> str | None:
        """What to tell the user if frames follow the episode's last that no episode has.

        That is what remains when rows are cut from a table and the rest numbered anew. If the
        timestamps begin after 0, they have kept their meaning, and there is no doubt.
        """
        clip, index, frames = array.clip, array.video.index, array.frame_numbers()
        clips = self._clips.get(feature)
        end = None if clips is None or clips.ends_its_video(episode) else clip.end
        within = frames_between(index, clip.begin, end, clip.fps)
        if frames[0] != within.start or frames[-1] >= within.stop - 1:
            return None
        # A video at a multiple of the steps' rate ends with frames of the last step.
        stride = int(frames[-1] - frames[-2]) if len(frames) > 1 else 1
        if frames[-1] + stride >= within.stop:
            return None
        span = f" from {clip.begin:.3f} s on" if clip.begin else ""
        return (
            f"{array.video.file.path} has {len(within)} frames{span} for {len(frames)} steps. The "
            "steps get the first ones, as in LeRobot. The files cannot tell at which end the "
            "surplus is: if rows were cut from the start of an episode, its images lag behind. "
            "Cut the videos as the tables were cut."
        )

    def _clip(
        self, feature: Feature, episode: Listed, times: np.ndarray | None
    ) -> tuple[str, Clip]:
        layout = self._layout
        if layout.fps is None:
            raise FormatError(f"{layout.info_path} gives no valid `fps`. Repair the file.")
        if not layout.is_packed:
            name = layout.name_of(episode.number, episode.record, feature.name)
            return name, Clip(0.0, None, layout.fps, times)
        return self._clips_of(feature).clip(episode, times)

    def _clips_of(self, feature: Feature) -> Clips:
        if feature not in self._clips:
            fps = cast(float, self._layout.fps)
            self._clips[feature] = Clips(self._layout, self._episodes, feature.name, fps)
        return self._clips[feature]

    def _video(self, name: str) -> VideoFile:
        if name not in self._videos:
            self._videos[name] = VideoFile(self._layout.file(name))
        return self._videos[name]

    def _usual(self, feature: Feature) -> _FrameLayout:
        if feature not in self._frames:
            self._frames[feature] = self._vote(feature)
        if isinstance(usual := self._frames[feature], FormatError):
            raise usual.within()
        return usual

    def _vote(self, feature: Feature) -> _FrameLayout | FormatError:
        """The first layout that is as declared, else the commonest: either may be wrong."""
        votes: collections.Counter[_FrameLayout] = collections.Counter()
        damage = None
        for file in self._files(feature):
            try:
                found = _frame_layout(file, feature)
            except FormatError as error:
                damage = damage or FormatError(str(error))
                continue
            if found[0] == feature.frame_shape:
                return found
            votes[found] += 1
            if votes.total() == _FILES_TO_ASK:
                break
        if votes:
            return votes.most_common(1)[0][0]
        return damage or FormatError("none of its files is there.")

    def _files(self, feature: Feature) -> Iterator[File]:
        video_key = feature.name if feature.dtype == "video" else None
        seen = set()
        for episode in self._episodes:
            with contextlib.suppress(FormatError):
                name = self._layout.name_of(episode.number, episode.record, video_key)
                if name not in seen:
                    seen.add(name)
                    yield self._layout.file(name)


def _frame_layout(file: File, feature: Feature) -> _FrameLayout:
    """Of the first frame in a file."""
    if feature.dtype == "video":
        pyav("lerobot")
        return (*frame_size(file), 3 if feature.depths is None else 1), _UINT8
    return image_layout(ArrowBytes(1, file, feature.name).load()[0])
