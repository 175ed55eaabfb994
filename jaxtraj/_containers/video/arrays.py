"""Clips of video files as arrays, and which of a file's frames each row is.

`VideoArray` is one clip. `VideoClips` is many, so that 100,000 episodes need no object each.
"""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import Chunk, Chunks, Numbers, StoredForm, as_array, listed
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray, fetch
from jaxtraj._arrays.views import JoinedArray
from jaxtraj._base.errors import LEAVE_OUT, FormatError
from jaxtraj._base.lru import KeyedLock
from jaxtraj._base.segments import equal_runs
from jaxtraj._base.storable import storable
from jaxtraj._containers.video.decoder import (
    WantedFrames,
    decode_frames,
    is_recovery_point,
    new_context,
)
from jaxtraj._containers.video.index import VideoIndex, frames_between
from jaxtraj._containers.video.mp4_index import pyav, read_index
from jaxtraj._containers.video.surplus import Sharing, Surplus, shift_of_clips, without_surplus
from jaxtraj._io.files import File

DEPTH_FORMAT = "gray12le"
_UINT8 = np.dtype(np.uint8)
# More packets than this are read a block at a time: a decoder may be part of the way through them.
_MAX_FETCHED_BYTES = 256 << 10
# Of decoded frames.
_MAX_JOINED_BYTES = 4 << 20
# A measured time names a frame if it is this close, in seconds, plus the rounding of a float32.
_TOLERANCE, _FLOAT32_ERROR = 1e-4, 2.0**-23
_INDEXING = KeyedLock()


@storable("video_file")
class VideoFile:
    """Shared by the clips of one file. Its index is made on first use in each process.

    The index stays, usually at 4 to 6 bytes a frame. Shuffled batches touch every file, so a cache
    that dropped some would make them again and again.

    Attributes:
        sharing: Set if a list says which parts of it are whose.
    """

    file: File
    surplus: Surplus = dataclasses.field(default_factory=Surplus)
    sharing: Sharing | None = None
    _index: VideoIndex | None = dataclasses.field(default=None, init=False)
    _shift: float | None = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.surplus, Surplus):
            self.surplus = Surplus(*self.surplus)

    def shift(self) -> float:
        """How much later than listed its clips lie. Raises if it is too short or long to tell."""
        if self.sharing is None:
            return 0.0
        if self._shift is None:
            sharing = Sharing(*self.sharing)
            self._shift = shift_of_clips(self.file.path, self.index, sharing, self.surplus)
        return self._shift

    @property
    def index(self) -> VideoIndex:
        return self._index or self.indexed(NO_CACHE)

    @property
    def is_indexed(self) -> bool:
        return self._index is not None

    def indexed(self, cache: ChunkCache) -> VideoIndex:
        """`index`, by one thread alone, since each would fetch the header over the network."""
        if self._index is None:
            with _INDEXING.holding(self):
                self._index = self._index or read_index(cache.view(self.file))
        return self._index


class Clip(NamedTuple):
    """A part of a file, and when each row's frame is shown in it. All times are in seconds.

    Attributes:
        end: Exclusive; `None` for the end of the file.
        fps: The rate of the rows, which need not be the video's.
        times: Of each row, from `begin`. `None` if row n is at `n / fps`.
        limit: Where the next clip begins, if one does. `times` may reach past `end`, up to here.
    """

    begin: float
    end: float | None
    fps: float
    times: np.ndarray | None = None
    limit: float | None = None

    def later_by(self, seconds: float) -> "Clip":
        end, limit = (None if time is None else time + seconds for time in (self.end, self.limit))
        return Clip(self.begin + seconds, end, self.fps, self.times, limit)


@storable("video")
class VideoArray(ChunkedArray):
    """RGB frames, or with `depths`, the value that it lists for each 12-bit code.

    A chunk is a group of pictures, from its key frame to the last packet that the rows need.
    Nothing is known of the file until the first read or `prepare`, which check it against `shape`.
    """

    shape: tuple[int, ...]
    files: tuple[File, ...]
    video: VideoFile
    clip: Clip
    depths: np.ndarray | None = None
    _frames: Numbers | None = dataclasses.field(default=None, init=False)
    _known_layout: Any = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        self.dtype = _UINT8 if self.depths is None else self.depths.dtype
        if not isinstance(self.clip, Clip):
            self.clip = Clip(*self.clip)

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        file = self.video.file
        is_whole_file = self.clip.end is None and len(rows) == self.rows
        if cache is None and file.is_remote and is_whole_file and not self.video.is_indexed:
            # One request brings the header too.
            return Chunks("opaque", (), [file], [0], [file.size])
        index = self.video.indexed(cache or NO_CACHE)
        numbers = self.frame_numbers()
        if cache is None and len(rows):
            return self._groups(index, as_array(rows), as_array(numbers))
        # A reader gets short groups that follow one another as one chunk, to decode in one go.
        most = _MAX_JOINED_BYTES // self.row_bytes
        first_rows: list[int] = []
        keys, last_frames, latest_key = [], [-2], None
        for row in listed(rows):
            frame = int(numbers[row])
            key = index.start_of(frame)
            is_next = frame == last_frames[-1] + 1 and row - first_rows[-1] < most
            if key != latest_key and not is_next:
                first_rows.append(row)
                keys.append(key)
                last_frames.append(frame)
            latest_key, last_frames[-1] = key, frame
        offsets, sizes = [], []
        for key, frame in zip(keys, last_frames[1:]):
            start, stop = _bytes_of_group(index, key, frame, file.size)
            offsets.append(start)
            sizes.append(0 if stop - start > _MAX_FETCHED_BYTES else stop - start)
        if len(rows) <= most:  # And a few small frames too, wherever they lie.
            del first_rows[1:]
        return Chunks("encoded", first_rows, [file] * len(offsets), offsets, sizes, self.decode)

    def _groups(self, index: VideoIndex, rows: np.ndarray, numbers: np.ndarray) -> Chunks:
        """A chunk for each group of pictures, with the bytes that `_bytes_of_group` would give.

        Plans ask about whole episodes, for which Python for each row is too slow. Reads mostly ask
        about a row or two, for which NumPy is.
        """
        file, frames = self.video.file, numbers[rows]
        keys = _starts_of(index, frames)
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        earliest = max(0, int(frames[0]) - index.reordering)
        packets = as_array(index.packet_of[earliest : frames[-1] + 1]).astype(np.int64)
        places = frames[np.append(firsts[1:], len(frames)) - 1] - earliest
        lasts = packets[places]
        for back in range(1, min(index.reordering + 1, len(packets))):
            lasts = np.maximum(lasts, packets[np.maximum(0, places - back)])
        lasts = np.minimum(lasts + index.reordering, len(index.ends) - 1)
        starts = np.minimum(np.maximum(0, index.offsets[keys[firsts]].astype(np.int64)), file.size)
        sizes = (
            np.minimum(np.maximum(starts, index.ends[lasts].astype(np.int64)), file.size) - starts
        )
        ranges = [file] * len(firsts), starts.tolist(), sizes.tolist()
        return Chunks("encoded", rows[firsts].tolist(), *ranges, self.decode)

    @property
    def assigns_rows(self) -> bool:
        return self.depths is None

    def decode(self, chunk: Chunk, out: np.ndarray) -> None:
        numbers, index, file = self.frame_numbers(), self.video.index, self.video.file
        frames = [int(numbers[row]) for row in chunk.rows]
        data, offsets, cache = chunk.data, chunk.offsets, chunk.cache
        block, block_offset = data[0], offsets[0]

        def read(offset: int, count: int) -> memoryview:
            """The decoder may need packets beyond the chunk, as when it holds a frame back."""
            nonlocal block, block_offset
            if not 0 <= offset - block_offset <= len(block) - count:
                number = bisect.bisect_right(offsets, offset) - 1
                block, block_offset = data[number], offsets[number]
            if not 0 <= offset - block_offset <= len(block) - count:
                _, stop = _bytes_of_group(index, index.start_of(frames[-1]), frames[-1], file.size)
                ahead = 0 if file.is_remote else min(_MAX_FETCHED_BYTES, stop - offset)
                (block,), block_offset = fetch([file], [offset], [max(count, ahead)], cache), offset
            return block[offset - block_offset : offset - block_offset + count]

        def deliver_depth(row: int, codes: np.ndarray) -> None:
            assert self.depths is not None
            self.depths.take(codes, out=out[row, ..., 0], mode="clip")

        request = WantedFrames(
            file.path,
            read,
            index,
            frames,
            self._check,
            out.__setitem__ if self.depths is None else deliver_depth,
            functools.partial(chunk.count_decoded, array=self),
            is_rgb=self.depths is None,
        )
        chunk.decode_together(decode_frames, request)

    def _check(self, picture: Any) -> None:
        layout = (picture.height, picture.width), picture.format.name
        if layout != self._known_layout:
            self._require_layout(*layout)
            self._known_layout = layout

    def stored_form(self, rows: range) -> StoredForm:
        index, file = self.video.index, self.video.file
        frames = as_array(self.frame_numbers()[rows.start : rows.stop])
        own = _packets_of(index, int(frames[0]), int(frames[-1]) + 1)
        if is_recovery_point(lambda *where: memoryview(file.read(*where)), index, own.start):
            own = slice(0, own.stop)
        offsets, ends = index.offsets[own], index.ends[own]
        start, stop = int(offsets.min()), int(ends.max())
        packets = offsets - start, ends - start, as_array(index.frame_of[own])
        numbers = [each.tolist() for each in (frames, _starts_of(index, frames), *packets)]
        return StoredForm((index.coding, self.depths, numbers), [(file, start, stop)])

    def prepare(self) -> None:
        self.frame_numbers()
        if self.depths is None:
            return
        if pixel_format := declared_format(self.video.index):
            self._require_layout(self.video.index.coding.size, pixel_format)
        else:  # Only a frame tells whether this is depth as we know it.
            self.take(np.arange(1))

    def frame_numbers(self) -> Numbers:
        """The frame of the file for each row. They rise strictly."""
        if self._frames is None:
            index = self.video.index
            self._require_layout(index.coding.size, None)
            frames = self._choose_frames(index)
            if not index.is_complete:
                self._require_packets(index, int(frames[0]), int(frames[-1]) + 1)
            self._frames = frames
        return self._frames

    def _choose_frames(self, index: VideoIndex) -> range | np.ndarray:
        """By the first of these rules that fits; if none does, any choice would be a guess.

        1. The rows have times of their own, and the file shows a frame at exactly each of them.
        2. The clip has a frame for each row. They pair off in order, whatever the two clocks say.
        3. The clip has more, and a frame is shown at each row's time.
        """
        rows, path = self.shape[0], self.video.file.path
        clip = self.clip.later_by(self.video.shift())
        within = frames_between(index, clip.begin, clip.end, clip.fps)
        if clip.times is not None:
            reach = frames_between(index, clip.begin, clip.limit, clip.fps)
            if (frames := _shown_at(index, reach, clip.begin, clip.times)) is not None:
                return without_surplus(path, index, within, frames, clip.fps, self.video.surplus)
        if len(within) == rows:
            return within
        if len(within) < rows:
            span = "" if clip.end is None else f" between {clip.begin:.3f} s and {clip.end:.3f} s"
            raise FormatError(
                f"the video is shorter than its episode: {path} has {len(within)} frames{span}, "
                f"but {rows} are needed. Download or encode it again. {LEAVE_OUT}"
            )
        times = np.arange(rows) / clip.fps if clip.times is None else clip.times
        frames = _shown_at(index, within, clip.begin, times)
        if frames is None:
            frames = _counted(index, within, clip, times)
        if frames is None:
            raise FormatError(
                f"{path} has {len(within)} frames for {rows} steps, and they are not shown at "
                f"the steps' times ({times[0]:.3f} s to {times[-1]:.3f} s, where the dataset has "
                f"{clip.fps:g} a second), so it is unknown which frame belongs to which step. "
                f"Encode one frame for each step. {LEAVE_OUT}"
            )
        frames = without_surplus(path, index, within, frames, clip.fps, self.video.surplus)
        return range(frames[0], frames[-1] + 1) if frames[-1] - frames[0] < rows else frames

    def _require_packets(self, index: VideoIndex, first: int, stop: int) -> None:
        file = self.video.file
        if _starts_of(index, np.arange(first, stop)).min() < 0:
            raise FormatError(
                f"{file.path} has no key frame before frame {first}. Encode it again. {LEAVE_OUT}"
            )
        packets = _packets_of(index, first, stop)
        needed = index.ends[packets].max()
        if needed > file.size or not 0 <= index.offsets[packets].min() <= needed:
            raise FormatError(
                f"{file.path} is cut off: it has {file.size} bytes, but the episode's frames "
                f"reach to byte {needed}. Download it again. {LEAVE_OUT}"
            )

    def _require_layout(self, size: tuple[int, int], pixel_format: str | None) -> None:
        path = self.video.file.path
        if size != self.shape[1:3]:
            raise FormatError(
                f"{path} has frames of {size[0]}x{size[1]}, but this camera's are "
                f"{self.shape[1]}x{self.shape[2]}. {LEAVE_OUT}"
            )
        if pixel_format is None:
            return
        if self.depths is not None and pixel_format != DEPTH_FORMAT:
            raise FormatError(
                f"{path} is a depth video with the pixel format {pixel_format!r}; only "
                f"{DEPTH_FORMAT!r} has a known scale. Leave the key out with `exclude`."
            )
        if self.depths is None and is_deep_grey(pixel_format):
            raise FormatError(
                f"{path} has the pixel format {pixel_format!r}, so it holds depth or the like, "
                "but the dataset does not mark it as a depth map. Leave the key out with `exclude`."
            )


def is_deep_grey(pixel_format: str) -> bool:
    """Whether frames have one channel of over 8 bits, which RGB would lose."""
    return pixel_format.startswith("gray") and pixel_format not in ("gray", "gray8")


def _bytes_of_group(index: VideoIndex, key: int, frame: int, file_size: int) -> tuple[int, int]:
    """The start and stop of the packets that a group needs, from its key frame up to a frame."""
    last = int(index.packet_of[frame])
    if index.reordering:
        # An earlier frame may be stored later, and one that is held back needs the next packets.
        recent = index.packet_of[max(0, frame - index.reordering) : frame + 1]
        last = min(int(max(recent)) + index.reordering, len(index.ends) - 1)
    start = min(max(0, int(index.offsets[key])), file_size)
    return start, min(max(start, int(index.ends[last])), file_size)


def _packets_of(index: VideoIndex, first: int, stop: int) -> slice:
    """Those from which a stretch of frames is decoded."""
    return slice(index.start_of(first), as_array(index.packet_of[first:stop]).max() + 1)


def _starts_of(index: VideoIndex, frames: np.ndarray) -> np.ndarray:
    """`VideoIndex.start_of` for rising frames, at no cost for the rest of a long file."""
    first, stop = (bisect.bisect_right(index.groups, frame) for frame in frames[[0, -1]].tolist())
    groups = as_array(index.groups[first:stop]).searchsorted(frames, side="right")
    return as_array(index.group_starts[first - 1 : stop])[groups]


def _shown_at(
    index: VideoIndex, among: range, begin: float, times: np.ndarray
) -> np.ndarray | None:
    """The frame at exactly each time after `begin`; `None` unless each has one of its own."""
    shown = as_array(index.times[among.start : among.stop]) * index.tick - begin
    if not len(shown) or not np.isfinite(times).all():
        return None
    nearest = ((shown[1:] + shown[:-1]) / 2).searchsorted(times)
    is_exact = np.abs(shown[nearest] - times) <= _TOLERANCE + _FLOAT32_ERROR * np.abs(times)
    return among.start + nearest if is_exact.all() and (np.diff(nearest) > 0).all() else None


def _counted(index: VideoIndex, among: range, clip: Clip, times: np.ndarray) -> np.ndarray | None:
    """The same for whole periods of `clip.fps`, in a video whose clock only nearly keeps to it."""
    if not (np.abs(times) < len(among) / clip.fps).all():
        return None
    numbers = np.rint(times * clip.fps).astype(np.int64)
    is_whole = np.abs(numbers / clip.fps - times).max() <= _TOLERANCE
    if not (is_whole and numbers[-1] < len(among) and (np.diff(numbers, prepend=-1) > 0).all()):
        return None
    shown = as_array(index.times[among.start : among.stop])[numbers] * index.tick - clip.begin
    return among.start + numbers if (np.rint(shown * clip.fps) == numbers).all() else None


def declared_format(index: VideoIndex) -> str | None:
    """The pixel format, if the codec's parameters tell it."""
    try:
        return new_context(index).pix_fmt
    except pyav().FFmpegError:
        return None


class _LazyClips(Sequence[VideoArray]):
    def __init__(self, whole: "VideoClips") -> None:
        self._whole = whole

    def __len__(self) -> int:
        return len(self._whole.counts)

    def __getitem__(self, number: Any) -> Any:
        whole = self._whole
        video_number, begin, end, limit = whole.clips[number].tolist()
        end, limit = None if end == np.inf else end, None if limit == np.inf else limit
        video, shape = whole.videos[int(video_number)], (int(whole.counts[number]), *whole.frame)
        clip = Clip(begin, end, whole.fps, None, limit)
        return VideoArray(shape, (video.file, *whole.other_files), video, clip, whole.depths)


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
    # A property, since keeping it would make a cycle, which only the garbage collector frees.
    parts: Any = dataclasses.field(init=False, default=property(_LazyClips))

    def __post_init__(self) -> None:
        dtype = np.dtype(np.uint8) if self.depths is None else self.depths.dtype
        files = (*(video.file for video in self.videos), *self.other_files)
        self._lay_out(self.counts, self.frame, dtype, files)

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
