"""A camera's frames for each episode, from videos or from images in the tables.

From v3.0 a video holds many episodes, and the list says which part is whose. LeRobot trusts it, so
a faulty merge that points two episodes at the same frames trains on wrong images without a word.
All records are therefore compared, chosen or not, and as arrays, since there may be 100,000.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.image_codec import image_layout, require_decoders
from jaxtraj._arrays.images import EncodedFrames
from jaxtraj._arrays.views import MappedArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_number
from jaxtraj._base.storable import storable
from jaxtraj._containers.arrow.arrays import ArrowBytes
from jaxtraj._containers.video.arrays import Clip, VideoArray, VideoClips, VideoFile
from jaxtraj._containers.video.mp4_index import frame_size, pyav
from jaxtraj._containers.video.surplus import Sharing, Surplus
from jaxtraj._formats.lerobot.info import DeclaredFeature, FileLayout, bad_record
from jaxtraj._formats.lerobot.listing import Listed
from jaxtraj._io.files import File
from jaxtraj._io.locations import MissingFile

_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")

_FrameLayout = tuple[tuple[int, ...], np.dtype]
_UINT8 = np.dtype(np.uint8)
_FILES_TO_ASK = 3


class Clips:
    """The clips of a v3 dataset, whose videos hold several episodes. Times are in seconds.

    Args:
        is_whole: Whether the list has every episode, so that no other can end a video.

    Attributes:
        sharing: For each video, by its name.
    """

    def __init__(
        self, layout: FileLayout, episodes: Sequence[Listed], key: str, fps: float, is_whole: bool
    ) -> None:
        """Sorts the valid records by video and time, so that each is compared with its neighbour.

        A clip's limit is where the next one in its video begins. Its rival is a clip that claims
        some of the same frames. Neither is an error until that episode is described.
        """
        self._layout, self._episodes, self._key, self._fps = layout, episodes, key, fps
        fields = np.array([_numbers(episodes, f"videos/{key}/{field}") for field in _FIELDS])
        lengths = np.array([episode.length for episode in episodes], float)
        is_valid = (np.isfinite(fields) & (fields >= 0)).all(0) & (lengths != 0)
        is_valid &= ((fields[:2] == np.floor(fields[:2])) & (fields[:2] < 2**31)).all(0)
        rows = np.flatnonzero(is_valid)
        is_whole = is_whole and bool((is_valid | (lengths == 0)).all())
        self._names, files = self._files(fields[:2, rows].astype(np.int64))
        order = np.lexsort((fields[2, rows], files))
        rows, files = rows[order], files[order]
        begins, ends, lengths = fields[2, rows], fields[3, rows], lengths[rows]
        is_last = np.diff(files, append=-1) != 0
        limits = np.where(is_last, np.inf, np.roll(begins, -1))
        half = 0.5 / fps

        # Some converters give the last frame's own time as the end. A single such clip among
        # others is more likely a short one.
        is_one_short = (np.abs(begins + (lengths - 1) / fps - ends) < half) & (ends < limits - half)
        is_inclusive = np.bincount(files, ~is_one_short)[files] == 0
        ends = ends + is_inclusive / fps

        # An end that is merely too late claims no frame that a step would get.
        self._rivals = _overlaps(files, begins, np.fmin(ends, begins + lengths / fps) - half)
        follows_gap = begins > np.where(np.roll(is_last, 1), 0, np.roll(ends, 1)) + half
        by_file = zip(
            self._names,
            np.bincount(files).tolist(),
            np.nan_to_num(np.bincount(files, lengths)).tolist(),
            np.fmin(ends, begins + lengths / fps)[is_last].tolist(),
            ends[is_last].tolist(),
            np.bincount(files, follows_gap).tolist(),
        )
        self.sharing = {}
        for name, clips, steps, needed, end, gaps in by_file:
            end = end if is_whole and not gaps else None
            self.sharing[name] = Sharing(fps, clips, int(steps), needed, end, clips == len(rows))
        self._rows, self._file_of = rows, files
        self._times = np.stack([begins, np.minimum(ends, limits), limits], axis=1)
        self._positions = np.full(len(episodes), -1)
        self._positions[rows] = np.arange(len(rows))

    def clip(self, episode: Listed, times: np.ndarray | None) -> tuple[str, Clip]:
        """The name of the episode's video, and its part of it."""
        position = self._position(episode)
        name = self._names[self._file_of[position]]
        begin, end, limit = self._times[position].tolist()
        if (rival := self._rivals[position]) >= 0:
            raise FormatError(
                f"{episode.source.path} gives {episode.name!r} and "
                f"{self._episodes[self._rows[rival]].name!r} the same frames of "
                f"{(self._layout.root / name).path}, from {max(begin, self._times[rival, 0]):.3f} "
                "s on, so at least one would get the other's images. A faulty merge does this. "
                "Merge the dataset again, or leave both out with on_error='skip'."
            )
        return name, Clip(begin, end, self._fps, times, None if limit == np.inf else limit)

    def table(self, episodes: Sequence[Listed]) -> tuple[list[str | None], np.ndarray]:
        """`clip` for many: each one's video, `None` where it would raise, and its three times."""
        positions = self._positions[[episode.position for episode in episodes]]
        if not len(self._rows):
            return [None] * len(episodes), np.zeros((len(episodes), 3))
        files = np.where(
            (positions < 0) | (self._rivals[positions] >= 0), -1, self._file_of[positions]
        )
        names = [*self._names, None]
        return [names[file] for file in files.tolist()], self._times[positions]

    def _position(self, episode: Listed) -> int:
        if (position := int(self._positions[episode.position])) >= 0:
            return position
        self._layout.name_of(episode.number, episode.record, self._key)  # Raises for its fields.
        names = [f"videos/{self._key}/{field}" for field in _FIELDS]
        values = {name: as_number(episode.record.get(name)) for name in names}
        bad = (name for name, value in values.items() if value is None or not 0 <= value < 2**31)
        raise bad_record(episode.record, next(bad, names[0]))

    def _files(self, numbers: np.ndarray) -> tuple[list[str], np.ndarray]:
        """The videos' names, and which is each clip's. A template may give two pairs one name."""
        pairs, pair_of = np.unique(numbers[0] << 31 | numbers[1], return_inverse=True)
        names: dict[str, int] = {}
        files = [
            names.setdefault(
                self._layout.numbered_name(self._key, *divmod(pair, 2**31)), len(names)
            )
            for pair in pairs.tolist()
        ]
        return list(names), np.array(files, np.int64)[pair_of]


def _numbers(episodes: Sequence[Listed], field: str) -> np.ndarray:
    """NaN for what is no number."""
    values = [episode.record.get(field) for episode in episodes]
    if not set(map(type, values)) <= {int, float}:
        values = [as_number(value) for value in values]
    return np.array(values, float)


def _overlaps(files: np.ndarray, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For spans sorted by file and beginning, one that each overlaps; -1 where there is none."""
    # Ranks by file and end rise from file to file, so one running maximum serves all files.
    by_end = np.lexsort((ends, files))
    furthest = by_end[np.maximum.accumulate(np.argsort(by_end))][:-1]
    later = 1 + np.flatnonzero((files[furthest] == files[1:]) & (begins[1:] < ends[furthest]))
    rivals = np.full(len(files), -1)
    rivals[furthest[later - 1]] = later
    rivals[later] = furthest[later - 1]
    return rivals


@storable("millimetres")
class Millimetres(MappedArray):
    """Depth maps that are stored as floats in metres, in the unit that LeRobot gives."""

    inner: Array
    declaration: File

    def __post_init__(self) -> None:
        MappedArray.__init__(self, self.inner, self.inner.row_shape, self.inner.dtype)
        self.files += (self.declaration,)

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.multiply(values, 1000, out=out)


class FoundClips(NamedTuple):
    """One camera's clips in neighbouring episodes.

    Attributes:
        videos: For each episode; `None` where its record is faulty or its file missing.
        times: For each, the begin, end and limit.
    """

    layout: FileLayout
    feature: DeclaredFeature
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
        layout: FileLayout,
        episodes: Sequence[Listed],
        features: Sequence[DeclaredFeature],
        surplus: Surplus,
        is_whole: bool,
    ) -> None:
        self._layout, self._surplus, self._is_whole = layout, surplus, is_whole
        self._features = features
        self._episodes = episodes
        self._videos: dict[str, VideoFile] = {}
        self._clips: dict[DeclaredFeature, Clips] = {}
        self._frames: dict[DeclaredFeature, _FrameLayout | FormatError] = {}

    def video(
        self,
        feature: DeclaredFeature,
        episode: Listed,
        table: File,
        steps: int,
        times: np.ndarray | None,
    ) -> VideoArray:
        """`times` are those of `Clip`."""
        depths = feature.depths
        name, clip = self._clip(feature, episode, times)
        video = self._video(feature, name)
        size, _ = self._usual(feature)
        shape = (steps, *size[:2], 3 if depths is None else 1)
        files = (video.file, table, episode.source, self._layout.info_file)
        return VideoArray(shape, files, video, clip, depths)

    def images(self, feature: DeclaredFeature, table: File, rows: range) -> Array:
        require_decoders("lerobot")
        shape, dtype = self._usual(feature)
        strings = ArrowBytes(len(rows), table, feature.name, rows.start, feature.files)
        frames = EncodedFrames(strings, shape, dtype)
        is_metres = feature.is_depth_in_metres and dtype.kind == "f"
        return Millimetres(frames, self._layout.info_file) if is_metres else frames

    def find_clips(self, feature: DeclaredFeature, episodes: Sequence[Listed]) -> "FoundClips":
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

    def can_give(self, feature: DeclaredFeature) -> bool:
        return feature.refusal is None and feature not in self._absent

    @cached_property
    def _absent(self) -> set[DeclaredFeature]:
        """Declared videos of which no file exists. If no camera is left, they are missing."""
        cameras = [f for f in self._features if f.is_camera and not f.refusal]
        return self._without_files if len(self._without_files) < len(cameras) else set()

    @cached_property
    def _without_files(self) -> set[DeclaredFeature]:
        videos = [f for f in self._features if f.dtype == "video" and not f.refusal]
        return {feature for feature in videos if not next(self._files(feature), None)}

    def _clip(
        self, feature: DeclaredFeature, episode: Listed, times: np.ndarray | None
    ) -> tuple[str, Clip]:
        layout = self._layout
        if layout.fps is None:
            raise FormatError(f"{layout.info_path} gives no valid `fps`. Repair the file.")
        if not layout.is_packed:
            name = layout.name_of(episode.number, episode.record, feature.name)
            return name, Clip(0.0, None, layout.fps, times)
        return self._clips_of(feature).clip(episode, times)

    def _clips_of(self, feature: DeclaredFeature) -> Clips:
        if feature not in self._clips:
            fps = cast(float, self._layout.fps)
            clips = Clips(self._layout, self._episodes, feature.name, fps, self._is_whole)
            self._clips[feature] = clips
        return self._clips[feature]

    def _video(self, feature: DeclaredFeature, name: str) -> VideoFile:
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

    def _usual(self, feature: DeclaredFeature) -> _FrameLayout:
        if feature not in self._frames:
            self._frames[feature] = self._vote(feature)
        if isinstance(usual := self._frames[feature], FormatError):
            raise usual.within()
        return usual

    def _vote(self, feature: DeclaredFeature) -> _FrameLayout | FormatError:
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

    def _files(self, feature: DeclaredFeature) -> Iterator[File]:
        video_key = feature.name if feature.dtype == "video" else None
        seen = set()
        for episode in self._episodes:
            with contextlib.suppress(FormatError):
                name = self._layout.name_of(episode.number, episode.record, video_key)
                if name not in seen:
                    seen.add(name)
                    yield self._layout.file(name)


def _frame_layout(file: File, feature: DeclaredFeature) -> _FrameLayout:
    """Of the first frame in a file."""
    if feature.dtype == "video":
        pyav("lerobot")
        return (*frame_size(file), 3 if feature.depths is None else 1), _UINT8
    return image_layout(ArrowBytes(1, file, feature.name).load()[0])
