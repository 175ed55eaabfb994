"""Where each frame of an MP4 file lies, from the file's tables and without decoding."""

import collections
import contextlib
import dataclasses
import struct
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, require
from jaxtraj._io.files import File
from jaxtraj._io.metadata import wrong_content

MAX_PIXELS = 1 << 26
_MAX_BOXES = 100_000
# Size, name, and the size again in 64 bits where the first is 1.
_BOX = struct.Struct(">I4sQ")
# With no decoder allowed, FFmpeg reads the header and leaves the frames alone.
_HEADER_ONLY = {"codec_whitelist": "none", "probesize": "32"}
# For MPEG-4 Part 2, which OpenCV writes as `mp4v`, it takes the size from the decoder alone.
_WITH_MPEG4 = {"codec_whitelist": "mpeg4", "probesize": "32", "max_pixels": str(MAX_PIXELS)}
_COLOUR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")
_REMEDY = "Download the file again, or leave its episodes out with on_error='skip'."

_Boxes = collections.defaultdict[bytes, list[memoryview]]


@dataclasses.dataclass(frozen=True, eq=False)
class VideoIndex:
    """Packets are numbered as they are stored, and frames as they are shown.

    Attributes:
        codec: The name of FFmpeg's decoder.
        parameters: What the decoder needs before the first packet.
        size: Height and width.
        colours: The container's colour tags, which hold unless the packets have their own.
        tick: The unit of `times`, in seconds.
        offsets: Each packet's offset in the file.
        nbytes: Each packet's size.
        frame_of: Each packet's frame. Negative for a lead-in that an edit list hides.
        packet_of: Each frame's packet.
        start_of: For each frame, the packet at which decoding must begin; -1 if there is none.
        times: When each frame is shown, from 0.
        reordering: How many packets late a frame can come.
        has_open_groups: Whether some frame refers to pictures on both sides of a key frame.
    """

    codec: str
    parameters: bytes | None
    size: tuple[int, int]
    colours: dict[str, int]
    tick: float
    offsets: np.ndarray
    nbytes: np.ndarray
    frame_of: np.ndarray
    packet_of: np.ndarray
    start_of: np.ndarray
    times: np.ndarray
    reordering: int
    has_open_groups: bool


def pyav(extra: str = "all") -> ModuleType:
    """PyAV. `extra` is the one to recommend if it is not installed."""
    return require("av", extra, "Reading video")


def frame_size(file: File) -> tuple[int, int]:
    """The height and width in the file's header."""
    with _video_stream(file) as stream:
        return _size(stream, file)


def count_packets(file: File) -> int | None:
    """The packets of the first track, at a tenth of an index's cost; `None` if it takes one."""
    found = _sample_tables(file, 0)
    if found is None or found[0][b"mvex"] or len(found[0][b"trak"]) > 1 or not found[1][b"stsz"]:
        return None
    return int.from_bytes(found[1][b"stsz"][0][8:12])


def read_index(file: File) -> VideoIndex:
    """Numbers the frames in the order they are shown, and finds where decoding begins for each.

    With it, a frame is decoded from its own packets, with no demuxer and no seeking by time.
    """
    with _video_stream(file) as stream:
        packets = _from_tables(stream, file)
        times, offsets, nbytes, is_key, is_hidden = (
            _from_packets(stream) if packets is None else packets
        )
        if is_hidden.all() or not stream.time_base:
            raise FormatError(f"{file.path} holds no frames. {_REMEDY}")
        # Only a hidden start counts: some writers hide the last frame by giving it no duration.
        times = times - times[is_hidden == 0].min()
        order = np.argsort(times, kind="stable").astype(np.int32)
        rank = np.argsort(order).astype(np.int32)
        lead_in = int((times < 0).sum())
        # A frame that follows a key frame in the file but is shown before it needs the one before.
        stored_keys = np.where(is_key, np.arange(len(order), dtype=np.int32), np.int32(-1))
        keys = np.maximum.accumulate(stored_keys[order])
        return VideoIndex(
            codec=stream.codec_context.name,
            parameters=stream.codec_context.extradata,
            size=_size(stream, file),
            colours={tag: getattr(stream.codec_context, tag) for tag in _COLOUR_TAGS},
            tick=float(stream.time_base),
            offsets=offsets.copy(),
            nbytes=nbytes.astype(np.int32),
            frame_of=rank - np.int32(lead_in),
            packet_of=order[lead_in:],
            start_of=np.where(keys <= order, keys, np.int32(-1))[lead_in:],
            times=times[order[lead_in:]],
            reordering=int((np.arange(len(rank)) - rank).max()),
            has_open_groups=bool((keys < np.maximum.accumulate(stored_keys)[order]).any()),
        )


@contextlib.contextmanager
def _video_stream(file: File, options: dict[str, str] = _HEADER_ONLY) -> Iterator[Any]:
    av = pyav()
    # Before version 19, a tag that is not UTF-8 keeps the file from opening.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # The format is fixed, or a playlist could make FFmpeg open other files and addresses.
        with (
            file.stream() as source,
            av.open(source, "r", format="mp4", options=options, **lenient) as container,
        ):
            if not container.streams.video:
                raise FormatError(f"{file.path} holds no video track. {_REMEDY}")
            if container.streams.video[0].codec_context is None:
                raise FormatError(f"{file.path} has an unknown codec. Encode it as AV1 or H.264.")
            yield container.streams.video[0]
    except av.FFmpegError as error:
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
    """Time, offset, size, and whether it is a key frame or hidden, by reading the whole file."""
    packets = [
        (packet.pts, packet.pos, packet.size, packet.is_keyframe, packet.is_discard)
        for packet in stream.container.demux(stream)
        if packet.size and packet.pts is not None and packet.pos is not None
    ]
    return np.array(packets, np.int64).reshape(-1, 5).T


def _from_tables(stream: Any, file: File) -> np.ndarray | None:
    """The same from the header alone, unless the file is fragmented or edited."""
    delays = _display_delays(file, stream.index)
    if delays is None:
        return None
    entries = [
        (entry.timestamp, entry.pos, entry.size, entry.is_keyframe, entry.is_discard)
        for entry in stream.index_entries
    ]
    packets = np.array(entries, np.int64).reshape(-1, 5).T
    if len(delays):
        counts, values = delays.T
        if counts.min() < 0 or counts.sum() != len(entries) or packets[4].any():
            return None
        packets[0] += np.repeat(values, counts)
    return packets


def _display_delays(file: File, track: int) -> np.ndarray | None:
    """Runs `(count, ticks)` by which frames are shown after they are decoded.

    This is the `ctts` table, the one that PyAV gives only along with every packet's bytes.
    """
    if (found := _sample_tables(file, track)) is None:
        return None
    movie, tables = found
    if any(int.from_bytes(settings[4:8]) > 1 for settings in tables[b"stsd"]):
        raise FormatError(
            f"{file.path} joins videos of differing codec settings. Encode it again with one."
        )
    if movie[b"mvex"]:
        return None
    runs = tables[b"ctts"][0][8:] if tables[b"ctts"] else b""
    return np.frombuffer(runs, ">i4", len(runs) // 8 * 2).reshape(-1, 2).astype(np.int64)


def _sample_tables(file: File, track: int) -> tuple[_Boxes, _Boxes] | None:
    """The boxes in the file's header, and those that list one track's packets."""
    spans = [(begin, end) for name, begin, end in _file_boxes(file) if name == b"moov"]
    if len(spans) != 1 or spans[0][1] > file.size:
        return None
    movie = _members(memoryview(file.read(spans[0][0], spans[0][1] - spans[0][0])))
    content = movie[b"trak"][track : track + 1]
    for name in (b"mdia", b"minf", b"stbl"):
        content = content and _members(content[0])[name]
    return (movie, _members(content[0])) if content else None


def _members(content: memoryview) -> _Boxes:
    """The content of each box inside another, by name."""
    members = collections.defaultdict(list)
    for name, begin, end in _boxes(lambda at: content[at : at + _BOX.size], len(content)):
        members[name].append(content[begin:end])
    return members


def _file_boxes(file: File) -> list[tuple[bytes, int, int]]:
    with file.open() as handle:

        def header_at(offset: int) -> memoryview:
            handle.read_into(header := memoryview(bytearray(_BOX.size)), offset)
            return header

        return list(_boxes(header_at, file.size))


def _boxes(header_at: Callable[[int], memoryview], end: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each box, and the span of its content."""
    begin = 0
    for _ in range(_MAX_BOXES):
        if begin + _BOX.size > end:
            return
        size, name, wide_size = _BOX.unpack(header_at(begin))
        header, size = (16, wide_size) if size == 1 else (8, size or end - begin)
        if size < header:
            return
        yield name, begin + header, begin + size
        begin += size


def _unreadable(file: File, cause: str) -> FormatError:
    if accident := wrong_content(file.head()):
        return FormatError(accident, file=file.path)
    return FormatError(f"{file.path} {_why_unreadable(file, cause)}")


def _why_unreadable(file: File, cause: str) -> str:
    boxes = {name: end for name, _, end in _file_boxes(file)}
    if b"ftyp" not in boxes:
        return f"is not an MP4 file ({cause}). {_REMEDY}"
    if (needed := max(boxes.values())) > file.size:
        return f"is cut off: it has {file.size} bytes of at least {needed}. {_REMEDY}"
    if b"moov" not in boxes:
        return f"has no index: its recorder was killed or is still writing. {_REMEDY}"
    return f"is damaged ({cause}). {_REMEDY}"
