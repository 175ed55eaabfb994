"""The boxes of an MP4 file, and the sample tables of a plain one.

FFmpeg takes a millisecond to open a short video and, through PyAV, a tenth of a second to list
the packets of a long one. A dataset has tens of thousands of the first or dozens of the second.
So the tables of a plain file are read here: one video track, shown whole, with no box that could
change their meaning. Every other file is left to FFmpeg, which also says what is wrong with it.
"""

import struct
from collections.abc import Iterator

import numpy as np

from jaxtraj._arrays.array import Numbers, as_array
from jaxtraj._containers.video.index import Packets
from jaxtraj._io.buffered import BufferedReader, Fetch
from jaxtraj._io.files import File

_MAX_BOXES = 100_000
_BLOCK_BYTES = 4096  # With so much read ahead, a short video's header takes two reads.
_HEADER = struct.Struct(">I4s")
_INT32 = np.dtype(">i4")
# What a plain file may have in each box of its header, once.
_PLAIN = {
    b"moov": {b"mvhd", b"trak", b"udta", b"iods"},
    b"trak": {b"tkhd", b"edts", b"mdia"},
    b"edts": {b"elst"},
    b"mdia": {b"mdhd", b"hdlr", b"minf"},
    b"minf": {b"vmhd", b"dinf", b"stbl"},
    b"stbl": {b"stsd", b"stts", b"ctts", b"stss", b"sdtp", b"stsc", b"stsz", b"stco", b"co64"},
}
_REQUIRED = {b"mvhd", b"mdhd", b"hdlr", b"stsd", b"stts", b"stsc", b"stsz"}
# An edit's duration, start and speed, by the version of the list.
_EDITS = {0: struct.Struct(">iii"), 1: struct.Struct(">qqi")}
_NORMAL_SPEED = 1 << 16
_MAX_PACKET_BYTES = (1 << 30) - 1  # FFmpeg's limit.
_SETTINGS_OFFSET = 94  # Where the boxes in a description of video begin.
_BIT_RATES = _HEADER.pack(20, b"btrt")

Boxes = dict[bytes, memoryview]


class _NotPlain(Exception):
    pass


def _require(is_plain: object) -> None:
    if not is_plain:
        raise _NotPlain


def _spans(read: Fetch, end: int) -> Iterator[tuple[bytes, int, int]]:
    """The name of each box up to `end`, and the span of its content."""
    begin = 0
    for _ in range(_MAX_BOXES):
        if begin + _HEADER.size > end:
            return
        header = read(begin, min(16, end - begin))
        size, name = _HEADER.unpack_from(header)
        # A size of 1 is given again in 64 bits, and one of 0 reaches to the end.
        skip, size = (16, int.from_bytes(header[8:])) if size == 1 else (8, size or end - begin)
        if size < skip:
            return
        yield name, begin + skip, begin + size
        begin += size


def box_ends(file: File) -> dict[bytes, int]:
    """Where the file's outermost boxes claim to end."""
    with file.open() as handle:
        reader = BufferedReader(handle.read, file.size, _BLOCK_BYTES)
        return {name: end for name, _, end in _spans(reader.read, file.size)}


def read_movie(file: File) -> memoryview | None:
    """The content of the `moov` box, which is the file's header, if all of it is there."""
    with file.open() as handle:
        reader = BufferedReader(handle.read, file.size, _BLOCK_BYTES)
        for name, begin, end in _spans(reader.read, file.size):
            if name == b"moov":
                return reader.read(begin, end - begin) if end <= file.size else None
    return None


def members(content: memoryview, *path: bytes) -> list[memoryview]:
    """The content of the boxes that are nested under these names."""
    found = [content]
    for wanted in path:
        found = [inner for box in found for inner in _named(box, wanted)]
    return found


def _named(content: memoryview, wanted: bytes) -> list[memoryview]:
    spans = _spans(lambda offset, count: content[offset : offset + count], len(content))
    return [content[begin:end] for name, begin, end in spans if name == wanted]


def plain_track(movie: memoryview, file_size: int) -> tuple[bytes, Packets] | None:
    """The description of the codec, and the packets; `None` unless the file is plain.

    The bit rates in the description are set to 0, so that files coded alike have the same one.
    """
    boxes: Boxes = {}
    try:
        _flatten(movie, _PLAIN[b"moov"], boxes)
        _require(boxes.keys() >= _REQUIRED and boxes[b"hdlr"][8:12] == b"vide")
        description = bytes(boxes[b"stsd"])
        _require(int.from_bytes(description[4:8]) == 1)
        offsets, ends = _extents(boxes, file_size)
        rate = _ticks_a_second(boxes[b"mdhd"])
        times, keys = _times(boxes, len(offsets), rate), _keys(boxes, len(offsets))
    except _NotPlain:
        return None
    if description[-20:-12] == _BIT_RATES:
        description = description[:-12] + bytes(12)
    has_delays = b"ctts" in boxes and bool(_table(boxes[b"ctts"], 2)[1::2].any())
    return description, Packets(times, 1 / rate, offsets, ends, keys, True, has_delays)


def file_without_packets(description: bytes) -> bytes | None:
    """An MP4 file from which FFmpeg can tell what a description means.

    `None` if the description's boxes do not fill it exactly: FFmpeg would read on into others.
    """
    for content in (memoryview(description)[8:], memoryview(description)[_SETTINGS_OFFSET:]):
        while 8 <= (size := int.from_bytes(content[:4])) <= len(content):
            content = content[size:]
        if content:
            return None

    def box(name: bytes, *content: bytes) -> bytes:
        return _HEADER.pack(_HEADER.size + sum(map(len, content)), name) + b"".join(content)

    handler = box(b"hdlr", bytes(8), b"vide", bytes(13))
    tables = box(b"minf", box(b"stbl", box(b"stsd", description)))
    movie = box(b"moov", box(b"trak", box(b"mdia", handler, tables)))
    return box(b"ftyp", b"isom", bytes(4)) + movie


def _flatten(content: memoryview, allowed: set[bytes], boxes: Boxes) -> None:
    begin, end = 0, len(content)
    while begin + _HEADER.size <= end:
        size, name = _HEADER.unpack_from(content, begin)
        if name not in allowed or name in boxes or not _HEADER.size <= size <= end - begin:
            raise _NotPlain
        boxes[name] = inner = content[begin + _HEADER.size : begin + size]
        if name in _PLAIN:
            _flatten(inner, _PLAIN[name], boxes)
        begin += size
    _require(begin == end)


def _table(box: memoryview, columns: int = 1, dtype: np.dtype = _INT32) -> np.ndarray:
    """The numbers that follow a version and a count of rows, which must fill the box."""
    count = int.from_bytes(box[4:8]) * columns
    _require(count and len(box) == 8 + count * dtype.itemsize)
    return np.frombuffer(box, dtype, count, 8)


def _extents(boxes: Boxes, file_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each packet begins and ends. They lie end to end in chunks, and so do most chunks."""
    _require(not any(boxes[b"stsz"][4:8]) and (b"stco" in boxes) != (b"co64" in boxes))
    sizes = _table(boxes[b"stsz"][4:], dtype=np.dtype(">u4"))
    edges = np.zeros(len(sizes) + 1, np.int64)
    edges[1:] = sizes
    np.add.accumulate(edges, out=edges)
    _require(edges[-1] <= _MAX_PACKET_BYTES or sizes.max() <= _MAX_PACKET_BYTES)
    if b"stco" in boxes:
        chunks = _table(boxes[b"stco"], dtype=np.dtype(">u4"))
    else:
        chunks = _table(boxes[b"co64"], dtype=np.dtype(">i8"))
    runs = _table(boxes[b"stsc"], 3)  # A first chunk, its packets, and their description.
    compact = np.uint32 if file_size < 2**32 else np.int64

    if len(chunks) > 1:
        firsts, counts, descriptions = runs.reshape(-1, 3).T.astype(np.int64)
        repeats = np.append(firsts[1:], len(chunks) + 1) - firsts
        _require(firsts[0] == 1 and repeats.min() > 0 and counts.min() > 0)
        _require((descriptions == 1).all() and repeats @ counts == len(sizes))
        counts = counts.repeat(repeats)
        stops = counts.cumsum()
        shifts = chunks - edges[stops - counts]
        if (shifts != shifts[0]).any():
            _require(chunks.min() >= 0 and (shifts <= file_size - edges[stops]).all())
            shifts = shifts.repeat(counts)
            return (edges[:-1] + shifts).astype(compact), (edges[1:] + shifts).astype(compact)
    else:
        _require(runs.tolist() == [1, len(sizes), 1])
    first = int(chunks[0])
    _require(0 <= first <= file_size - int(edges[-1]))
    edges = edges.astype(compact)
    edges += first
    return edges[:-1], edges[1:]


def _ticks_a_second(header: memoryview) -> int:
    _require(len(header) >= 24 and header[0] <= 1)
    rate = int.from_bytes(header[20:24] if header[0] else header[12:16], signed=True)
    _require(rate > 0)
    return rate


def _keys(boxes: Boxes, count: int) -> Numbers:
    if b"stss" not in boxes:
        return range(count)
    keys = _table(boxes[b"stss"]).astype(np.int32)
    _require(keys[0] == 1 and keys[-1] <= count and not np.count_nonzero(keys[1:] <= keys[:-1]))
    keys -= 1
    return keys


def _times(boxes: Boxes, count: int, rate: int) -> Numbers:
    """When each packet is shown, from the time until the next one and its delay after decoding."""
    runs = _table(boxes[b"stts"], 2)
    times: Numbers
    if len(runs) == 2:
        steps = int(runs[1])
        _require(runs[0] == count and steps > 0)
        times = range(0, count * steps, steps)
    else:
        durations = _expand(runs, count)
        _require(durations[-1] >= 0 and (durations[:-1] > 0).all())
        times, steps = durations.cumsum() - durations, int(durations.max())
    if b"ctts" in boxes:
        delays = _expand(_table(boxes[b"ctts"], 2), count)
        _require(np.abs(delays).max() < 2**28)  # FFmpeg drops a table with more.
        times = as_array(times) + delays
        first, last = int(times.min()), int(times.max())
        times -= first
    else:
        first, last = 0, int(times[-1])
    if b"elst" in boxes:
        start, duration = _edit(boxes, rate)
        _require(start == first and last - first < duration)
        # FFmpeg ends the track at the second key frame that it takes to reach the edit's end.
        _require(b"ctts" not in boxes or np.count_nonzero(as_array(times) + steps >= duration) < 2)
    return times


def _expand(runs: np.ndarray, count: int) -> np.ndarray:
    """The values of a table of pairs: how often, and what."""
    repeats, values = runs.reshape(-1, 2).T.astype(np.int64)
    _require(repeats.min() > 0 and repeats.sum() == count)
    return values.repeat(repeats)


def _edit(boxes: Boxes, rate: int) -> tuple[int, int]:
    """The start and duration, in the track's ticks, of the one part of it that is shown."""
    edits, movie_rate = boxes[b"elst"], _ticks_a_second(boxes[b"mvhd"])
    _require(int.from_bytes(edits[4:8]) == 1 and edits[0] in _EDITS)
    _require(len(edits) == 8 + _EDITS[edits[0]].size)
    duration, start, speed = _EDITS[edits[0]].unpack_from(edits, 8)
    _require(speed == _NORMAL_SPEED and start >= 0 and duration * rate < 2**62)
    return start, (duration * rate + movie_rate // 2) // movie_rate
