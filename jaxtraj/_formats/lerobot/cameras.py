"""A camera's frames for each episode, from videos or from images in the tables."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxtraj._arrays.encoded import EncodedFrames
from jaxtraj._arrays.image_codec import image_layout, require_decoders
from jaxtraj._arrays.stored import StoredArray, WrappedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lazy import cached_property
from jaxtraj._containers.arrow.arrays import ArrowBytes
from jaxtraj._containers.video.arrays import Clip, VideoArray, VideoFile
from jaxtraj._containers.video.clips import VideoClips
from jaxtraj._containers.video.mp4_index import frame_size, pyav
from jaxtraj._containers.video.surplus import Surplus
from jaxtraj._formats.lerobot.clips import Clips
from jaxtraj._formats.lerobot.features import Feature
from jaxtraj._formats.lerobot.layout import Layout
from jaxtraj._formats.lerobot.listing import Listed
from jaxtraj._io.files import File
from jaxtraj._io.locations import MissingFile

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
    """Describing an episode opens no video. What each file holds is checked when it is read.

    Args:
        is_whole: Whether `episodes` are all that the dataset has.
    """

    def __init__(
        self,
        layout: Layout,
        episodes: Sequence[Listed],
        features: Sequence[Feature],
        surplus: Surplus,
        is_whole: bool,
    ) -> None:
        self._layout, self._surplus, self._is_whole = layout, surplus, is_whole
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
        video = self._video(feature, name)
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
                videos[name] = self._video(feature, name)
        frame = (*self._usual(feature)[0][:2], 3 if feature.depths is None else 1)
        return FoundClips(layout, feature, frame, [videos.get(name) for name in names], times)

    def can_give(self, feature: Feature) -> bool:
        return feature.refusal is None and feature not in self._absent

    @cached_property
    def _absent(self) -> set[Feature]:
        """Declared videos of which no file exists. If no camera is left, they are missing."""
        cameras = [f for f in self._features if f.is_camera and not f.refusal]
        return self._without_files if len(self._without_files) < len(cameras) else set()

    @cached_property
    def _without_files(self) -> set[Feature]:
        videos = [f for f in self._features if f.dtype == "video" and not f.refusal]
        return {feature for feature in videos if not next(self._files(feature), None)}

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
            clips = Clips(self._layout, self._episodes, feature.name, fps, self._is_whole)
            self._clips[feature] = clips
        return self._clips[feature]

    def _video(self, feature: Feature, name: str) -> VideoFile:
        if name not in self._videos:
            layout = self._layout
            try:
                file = layout.file(name)
            except MissingFile:
                has_others = feature not in self._without_files
                skip = ", or the episode with `where` or on_error='skip'" if has_others else ""
                raise MissingFile(
                    f"the file {(layout.root / name).path} is missing. Download it. Leave the key "
                    f"out with `exclude`{skip}."
                ) from None
            sharing = self._clips_of(feature).sharing.get(name) if layout.is_packed else None
            self._videos[name] = VideoFile(file, self._surplus, sharing)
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
