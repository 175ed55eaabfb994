"""The index of an MP4 file, from the file's tables and without decoding."""

import contextlib
import io
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from jaxtraj._arrays.image_codec import MAX_PIXELS
from jaxtraj._base.errors import FormatError, require
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._containers.video import mp4_boxes
from jaxtraj._containers.video.display_times import with_display_times
from jaxtraj._containers.video.index import Coding, Packets, VideoIndex, index_of
from jaxtraj._io.files import File
from jaxtraj._io.metadata import wrong_content

# With no decoder allowed, FFmpeg reads the header and leaves the frames alone.
_HEADER_ONLY = {"codec_whitelist": "none", "probesize": "32"}
# For MPEG-4 Part 2, which OpenCV writes as `mp4v`, it takes the size from the decoder alone.
_WITH_MPEG4 = {"codec_whitelist": "mpeg4", "probesize": "32", "max_pixels": str(MAX_PIXELS)}
_COLOUR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
_REMEDY = "Download the file again, or leave its episodes out with on_error='skip'."


def pyav(extra: str = "all") -> ModuleType:
    """PyAV. `extra` is the one to recommend if it is not installed."""
    return require("av", extra, "Reading video")


def frame_size(file: File) -> tuple[int, int]:
    """The height and width in the file's header."""
    if (track := _plain_track(file, mp4_boxes.read_movie(file))) is not None:
        return track[0].size
    with _video_stream(file) as stream:
        return _size(stream, file)


def read_index(file: File) -> VideoIndex:
    movie = mp4_boxes.read_movie(file)
    return _plain_index(file, movie) or _ffmpeg_index(file, movie)


def _plain_index(file: File, movie: memoryview | None) -> VideoIndex | None:
    track = _plain_track(file, movie)
    return None if track is None else _index(file, *track)


def _index(file: File, coding: Coding, packets: Packets) -> VideoIndex:
    return index_of(coding, with_display_times(file, coding, packets))


def _plain_track(file: File, movie: memoryview | None) -> tuple[Coding, Packets] | None:
    if movie is None or (track := mp4_boxes.plain_track(movie, file.size)) is None:
        return None
    description, packets = track
    coding = LRU_CACHE.get(
        (Coding, description), lambda: (_coding(description), 2 * len(description))
    )
    return None if coding is None else (coding, packets)


def _coding(description: bytes) -> Coding | None:
    """What FFmpeg makes of a description alone; `None` if it would have to look at a packet.

    It is asked once for all the files that share a description.
    """
    if (content := mp4_boxes.file_without_packets(description)) is None:
        return None
    try:
        with _open(io.BytesIO(content)) as container:
            streams = container.streams.video
            if not streams or (context := streams[0].codec_context) is None:
                return None
            coding = _coding_of(context, (context.height, context.width))
    except pyav().FFmpegError:
        return None
    return coding if coding.parameters and 0 < math.prod(coding.size) <= MAX_PIXELS else None


def _coding_of(context: Any, size: tuple[int, int]) -> Coding:
    colours = tuple((tag, getattr(context, tag)) for tag in _COLOUR_TAGS)
    return Coding(context.name, context.extradata, size, colours)


def _ffmpeg_index(file: File, movie: memoryview | None) -> VideoIndex:
    with _video_stream(file) as stream:
        packets = None if movie is None else _from_tables(stream, file, movie)
        times, offsets, nbytes, is_key, is_hidden, decoded = (
            _from_packets(stream) if packets is None else packets
        )
        if is_hidden.all() or not stream.time_base:
            raise FormatError(f"{file.path} holds no frames. {_REMEDY}")
        coding, tick = _coding_of(stream.codec_context, _size(stream, file)), stream.time_base
    has_delays = bool((times != decoded).any())
    # Only a hidden start counts: some writers hide the last frame by giving it no duration.
    times = times - times[is_hidden == 0].min()
    are_in_file = bool(offsets.min() >= 0 and (offsets <= file.size - nbytes).all())
    keys, ends = np.flatnonzero(is_key).astype(np.int32), offsets + nbytes
    stored = Packets(times, float(tick), offsets.copy(), ends, keys, are_in_file, has_delays)
    return _index(file, coding, stored)


def _open(source: Any, options: dict[str, str] = _HEADER_ONLY) -> Any:
    av = pyav()
    # Before version 19, a tag that is not UTF-8 keeps the file from opening.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    with av.logging.Capture():  # FFmpeg logs the decoder that it may not open as an error.
        # The format is fixed, or a playlist could make FFmpeg open other files and addresses.
        return av.open(source, "r", format="mp4", options=options, **lenient)


@contextlib.contextmanager
def _video_stream(file: File, options: dict[str, str] = _HEADER_ONLY) -> Iterator[Any]:
    try:
        with file.stream() as source, _open(source, options) as container:
            if not container.streams.video:
                raise FormatError(f"{file.path} holds no video track. {_REMEDY}")
            if container.streams.video[0].codec_context is None:
                raise FormatError(f"{file.path} has an unknown codec. Encode it as AV1 or H.264.")
            yield container.streams.video[0]
    except pyav().FFmpegError as error:
        raise _unreadable(file, error.strerror) from error


def _size(stream: Any, file: File) -> tuple[int, int]:
    height, width = stream.codec_context.height, stream.codec_context.width
    if not width and stream.codec_context.name == "mpeg4":
        with _video_stream(file, _WITH_MPEG4) as probed:
            height, width = probed.codec_context.height, probed.codec_context.width
    if not 0 < height * width <= MAX_PIXELS:
        raise FormatError(
            f"{file.path} declares frames of {height}x{width}, outside the limits of 1 to "
            f"{MAX_PIXELS} pixels. {_REMEDY}"
        )
    return height, width


def _from_packets(stream: Any) -> np.ndarray:
    """Display time, offset, size, whether it is a key frame or hidden, and decoding time.

    This reads the whole file.
    """
    packets = [
        (p.pts, p.pos, p.size, p.is_keyframe, p.is_discard, p.pts if p.dts is None else p.dts)
        for p in stream.container.demux(stream)
        if p.size and p.pts is not None and p.pos is not None
    ]
    return np.array(packets, np.int64).reshape(-1, 6).T


def _from_tables(stream: Any, file: File, movie: memoryview) -> np.ndarray | None:
    """The same from the header alone, unless the file is fragmented or edited."""
    delays = _display_delays(file, movie, stream.index)
    if delays is None:
        return None
    entries = [
        (entry.timestamp, entry.pos, entry.size, entry.is_keyframe, entry.is_discard)
        for entry in stream.index_entries
    ]
    packets = np.array(entries, np.int64).reshape(-1, 5).T[[0, 1, 2, 3, 4, 0]]
    if len(delays):
        counts, values = delays.T
        if counts.min() < 0 or counts.sum() != len(entries) or packets[4].any():
            return None
        packets[0] += np.repeat(values, counts)
    return packets


def _display_delays(file: File, movie: memoryview, track: int) -> np.ndarray | None:
    """Runs `(count, ticks)` by which frames are shown after they are decoded.

    This is the `ctts` table, the one that PyAV gives only along with every packet's bytes.
    """
    tracks = mp4_boxes.members(movie, b"trak")[track : track + 1]
    if not (tables := tracks and mp4_boxes.members(tracks[0], b"mdia", b"minf", b"stbl")):
        return None
    if any(int.from_bytes(box[4:8]) > 1 for box in mp4_boxes.members(tables[0], b"stsd")):
        raise FormatError(
            f"{file.path} joins videos of differing codec settings. Encode it again with one."
        )
    if mp4_boxes.members(movie, b"mvex"):
        return None
    runs = next((box[8:] for box in mp4_boxes.members(tables[0], b"ctts")), b"")
    return np.frombuffer(runs, ">i4", len(runs) // 8 * 2).reshape(-1, 2).astype(np.int64)


def _unreadable(file: File, cause: str) -> FormatError:
    if accident := wrong_content(file.head()):
        return FormatError(accident, file=file.path)
    return FormatError(f"{file.path} {_why_unreadable(file, cause)}")


def _why_unreadable(file: File, cause: str) -> str:
    boxes = mp4_boxes.box_ends(file)
    if b"ftyp" not in boxes:
        return f"is not an MP4 file ({cause}). {_REMEDY}"
    if (needed := max(boxes.values())) > file.size:
        return f"is cut off: it has {file.size} bytes of at least {needed}. {_REMEDY}"
    if b"moov" not in boxes:
        return f"has no index: its recorder was killed or is still writing. {_REMEDY}"
    return f"is damaged ({cause}). {_REMEDY}"
