"""Where each frame of an MP4 file lies, from the file's tables and without decoding."""

import contextlib
import dataclasses
import struct
from collections.abc import Iterator
from fractions import Fraction
from types import ModuleType
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, require
from jaxtraj._columns.files import File, read_into

MAX_PIXELS = 1 << 26
_MAX_BOXES = 100_000
# With no decoder allowed, FFmpeg reads the header and leaves the frames alone.
_HEADER_ONLY = {"codec_whitelist": "none", "probesize": "32"}
_REMEDY = "Download the file again, or leave its episodes out with on_error='skip'."


@dataclasses.dataclass(frozen=True, eq=False)
class VideoIndex:
    """Packets are numbered as they are stored, and frames as they are shown.

    Attributes:
        codec: The name of FFmpeg's decoder.
        parameters: What the decoder needs before the first packet.
        size: Height and width.
        tick: The unit of `times`, in seconds.
        offsets: Each packet's place in the file.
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
    tick: Fraction
    offsets: np.ndarray
    nbytes: np.ndarray
    frame_of: np.ndarray
    packet_of: np.ndarray
    start_of: np.ndarray
    times: np.ndarray
    reordering: int
    has_open_groups: bool


def pyav() -> ModuleType:
    return require("av", "lerobot", "Reading video")


def frame_size(file: File) -> tuple[int, int]:
    """The height and width in the file's header."""
    with _video_stream(file) as stream:
        return _size(stream, file)


def read_index(file: File) -> VideoIndex:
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
            tick=Fraction(stream.time_base.numerator, stream.time_base.denominator),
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
def _video_stream(file: File) -> Iterator[Any]:
    av = pyav()
    try:
        # The format is fixed, or a playlist could make FFmpeg open other files and addresses.
        with av.open(
            file.path, format="mp4", options=_HEADER_ONLY, metadata_errors="ignore"
        ) as container:
            if not container.streams.video:
                raise FormatError(f"{file.path} holds no video track. {_REMEDY}")
            if container.streams.video[0].codec_context is None:
                raise FormatError(f"{file.path} has an unknown codec. Encode it as AV1 or H.264.")
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise FormatError(f"{file.path} {_why_unreadable(file, error.strerror)}") from error
    finally:
        file.check()


def _size(stream: Any, file: File) -> tuple[int, int]:
    height, width = stream.codec_context.height, stream.codec_context.width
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
    with file.open() as descriptor:

        def inside(span: tuple[int, int], *path: bytes) -> list[tuple[int, int]]:
            found = [(a, b) for name, a, b in _boxes(descriptor, *span) if name == path[0]]
            return inside(found[0], *path[1:]) if found and path[1:] else found

        movie = inside((0, file.size), b"moov")
        if len(movie) != 1 or movie[0][1] > file.size:
            return None
        tracks = inside(movie[0], b"trak")[track : track + 1]
        tables = inside(tracks[0], b"mdia", b"minf", b"stbl") if tracks else []
        if not tables:
            return None
        for begin, _ in inside(tables[0], b"stsd"):
            if int.from_bytes(_bytes_at(descriptor, begin + 4, 4)) > 1:
                raise FormatError(
                    f"{file.path} joins videos of differing codec settings. Encode it again "
                    "with one setting."
                )
        if inside(movie[0], b"mvex"):
            return None
        for begin, end in inside(tables[0], b"ctts"):
            runs = _bytes_at(descriptor, begin + 8, max(0, min(end, file.size) - begin - 8) & ~7)
            return np.frombuffer(runs, ">i4").reshape(-1, 2).astype(np.int64)
    return np.zeros((0, 2), np.int64)


def _boxes(descriptor: int, begin: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each box in this span, and the span of its content."""
    for _ in range(_MAX_BOXES):
        if begin + 16 > end:
            return
        size, name, wide_size = struct.unpack(">I4sQ", _bytes_at(descriptor, begin, 16))
        header, size = (16, wide_size) if size == 1 else (8, size or end - begin)
        if size < header:
            return
        yield name, begin + header, begin + size
        begin += size


def _bytes_at(descriptor: int, offset: int, count: int) -> bytearray:
    data = bytearray(count)
    read_into(descriptor, memoryview(data), offset)
    return data


def _why_unreadable(file: File, cause: str) -> str:
    with file.open() as descriptor:
        boxes = {name: end for name, _, end in _boxes(descriptor, 0, file.size)}
    if b"ftyp" not in boxes:
        return f"is not an MP4 file ({cause}). {_REMEDY}"
    if (needed := max(boxes.values())) > file.size:
        return f"is cut off: it has {file.size} bytes of at least {needed}. {_REMEDY}"
    if b"moov" not in boxes:
        return f"has no index: its recorder was killed or is still writing. {_REMEDY}"
    return f"is damaged ({cause}). {_REMEDY}"
