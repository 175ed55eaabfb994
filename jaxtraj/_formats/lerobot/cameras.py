"""A camera's frames for each episode, from videos or from images in the tables."""

import collections
import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._columns.encoded import EncodedFrames
from jaxtraj._columns.image_codec import image_layout, require_decoders
from jaxtraj._containers.arrow.arrays import ArrowBytes
from jaxtraj._containers.video.arrays import Clip, VideoArray, VideoFile
from jaxtraj._containers.video.mp4_index import frame_size
from jaxtraj._formats.lerobot.features import Feature
from jaxtraj._formats.lerobot.layout import Layout, as_number, bad_record, data_file
from jaxtraj._formats.lerobot.listing import Listed
from jaxtraj._io.files import File

_FrameLayout = tuple[tuple[int, ...], np.dtype]
_UINT8 = np.dtype(np.uint8)
_FILES_TO_ASK = 3
_TIFF_STARTS = (b"II*\0", b"MM\0*")


class Cameras:
    """Describing an episode opens no video. What each file holds is checked when it is read."""

    def __init__(self, layout: Layout, episodes: Sequence[Listed]) -> None:
        self._layout = layout
        self._episodes = episodes
        self._videos: dict[str, VideoFile] = {}
        self._frames: dict[Feature, _FrameLayout | str] = {}

    def video(
        self,
        feature: Feature,
        episode: Listed,
        table: File,
        steps: int,
        numbers: range | np.ndarray | None,
    ) -> VideoArray:
        layout, depths = self._layout, feature.depths
        path = layout.file_of(episode.number, episode.record, feature.name)
        if path not in self._videos:
            self._videos[path] = VideoFile(data_file(path))
        video = self._videos[path]
        if layout.fps is None:
            raise FormatError(f"{layout.info_path} gives no valid `fps`. Repair the file.")
        clip = Clip(0.0, None, layout.fps, numbers)
        if layout.is_packed:
            edges = (_seconds(episode, feature, edge) for edge in ("from", "to"))
            clip = Clip(next(edges), next(edges), layout.fps, numbers)
        size, _ = self._usual(feature)
        shape = (steps, *size[:2], 3 if depths is None else 1)
        files = (video.file, table, episode.source, layout.info_file)
        return VideoArray(shape, files, video, clip, depths)

    def images(self, feature: Feature, table: File, rows: range) -> EncodedFrames:
        require_decoders("lerobot")
        shape, dtype = self._usual(feature)
        return EncodedFrames(ArrowBytes(len(rows), table, feature.name, rows.start), shape, dtype)

    def _usual(self, feature: Feature) -> _FrameLayout:
        if feature not in self._frames:
            self._frames[feature] = self._vote(feature)
        if isinstance(usual := self._frames[feature], str):
            raise FormatError(usual)
        return usual

    def _vote(self, feature: Feature) -> _FrameLayout | str:
        """The first layout that is as declared, else the commonest: either may be wrong."""
        votes: collections.Counter[_FrameLayout | str] = collections.Counter()
        damage = None
        for file in self._files(feature):
            try:
                found = _frame_layout(file, feature)
            except FormatError as error:
                damage = damage or str(error)
                continue
            if found[0] == feature.frame_shape:
                return found
            votes[found] += 1
            if votes.total() == _FILES_TO_ASK:
                break
        return votes.most_common(1)[0][0] if votes else damage or "none of its files is there."

    def _files(self, feature: Feature) -> Iterator[File]:
        video_key = feature.name if feature.kind == "video" else None
        seen = set()
        for episode in self._episodes:
            with contextlib.suppress(FormatError):
                path = self._layout.file_of(episode.number, episode.record, video_key)
                if path not in seen:
                    seen.add(path)
                    yield data_file(path)


def _frame_layout(file: File, feature: Feature) -> _FrameLayout | str:
    """Of the first frame in an intact file, or why frames of its kind cannot be read."""
    if feature.kind == "video":
        return (*frame_size(file), 3 if feature.depths is None else 1), _UINT8
    data = ArrowBytes(1, file, feature.name).load()[0]
    if data.startswith(_TIFF_STARTS):
        return (
            "its frames are TIFF files, as for raw depth, and only JPEG and PNG are read. "
            "Leave the key out with `exclude`."
        )
    return image_layout(data)


def _seconds(episode: Listed, feature: Feature, edge: str) -> float:
    name = f"videos/{feature.name}/{edge}_timestamp"
    if (seconds := as_number(episode.record.get(name))) is None or seconds < 0:
        raise bad_record(episode.record, name)
    return seconds
