"""The frames of camera messages: image files, raw pixels, and packets of H.264 or HEVC."""

import dataclasses
import functools
import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import Array, Chunk, Chunks, Numbers, as_array
from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._arrays.chunked import ChunkedArray
from jaxtraj._arrays.image_codec import MAX_PIXELS, image_layout, require_decoders
from jaxtraj._arrays.images import SIGNATURES, DeclaredFrames, EncodedFrames, SwappedChannels
from jaxtraj._arrays.views import MappedArray
from jaxtraj._base.errors import LEAVE_OUT, FormatError
from jaxtraj._base.segments import equal_runs
from jaxtraj._base.storable import storable
from jaxtraj._containers.bags.arrays import BagStrings
from jaxtraj._containers.video.decoder import WantedFrames, decode_frames
from jaxtraj._containers.video.index import Coding, Packets, VideoIndex, index_of
from jaxtraj._containers.video.mp4_index import pyav

_CODECS = {"h264": "h264", "h.264": "h264", "h265": "hevc", "h.265": "hevc", "hevc": "hevc"}
# The first byte of a unit that holds a picture, and of one at which decoding can begin.
_PICTURES = {
    "h264": re.compile(rb"\0\0\x01([\x01\x21\x41\x61]|([\x25\x45\x65]))"),
    "hevc": re.compile(rb"\0\0\x01([\x00-\x13]|([\x20-\x2b]))"),
}
_PACKETS_TRIED, _HEADER_BITS = 8, 40
# A quantised depth map begins with the number of its format and two floats.
_DEPTH_HEADER = struct.Struct("<4xff")
# By encoding: the channels that are stored, and which of them are red, green and blue.
_COLOURS = {"rgb": (3, [0, 1, 2]), "bgr": (3, [2, 1, 0]), "rgba": (4, [0, 1, 2])}
_COLOURS |= {"bgra": (4, [2, 1, 0]), "mono": (1, [0])}
_LIKE = {"8uc3": "bgr8", "8uc4": "bgra8", "yuv422": "uyvy", "yuv422_yuy2": "yuyv", "yuy2": "yuyv"}


class CameraLayout(NamedTuple):
    """How a camera's messages hold their frames, which must not change within a bag.

    Attributes:
        format: The message's `format`, or the `encoding` of a raw image.
        raw: Of a raw image: its height, width, bytes a row, and whether it is big-endian.
        header: What comes before the image file of a depth map.
    """

    format: str
    raw: tuple[int, int, int, bool] | None = None
    header: bytes = b""

    @property
    def codec(self) -> str | None:
        """Set for a video."""
        return _CODECS.get(self.format.lower())


def compressed_layout(format: str, data: bytes) -> tuple[CameraLayout, int]:
    """With the number of bytes that come before the image file or packet."""
    if "compressedDepth" not in format or data.startswith(SIGNATURES):
        return CameraLayout(format), 0
    is_quantised = format.startswith("32FC1")  # Otherwise its header is whatever was in memory.
    return CameraLayout(format, None, data[4:12] if is_quantised else b""), _DEPTH_HEADER.size


def picture_in(codec: str, packet: bytes) -> tuple[int, bool, int] | None:
    """Where a packet's picture begins, whether it is a key frame, and its header's first bits."""
    if (found := _PICTURES[codec].search(packet)) is None:
        return None
    header = packet[found.end() : found.end() + _HEADER_BITS // 8].ljust(_HEADER_BITS // 8, b"\0")
    return found.start(), bool(found[2]), int.from_bytes(header)


def intact_pictures(periods: np.ndarray, is_key: np.ndarray, headers: np.ndarray) -> np.ndarray:
    """Whether each has all packets since its key frame. A decoder would make up the others.

    A gap in time is a lost packet, or a frame that came late or was dropped before it was encoded.
    Only in the first case does the counter in the pictures' headers skip. Without one, a gap is a
    loss.

    Args:
        periods: For each picture, how many usual periods after the one before it came.
    """
    numbers, is_lost = np.arange(len(is_key)), periods > 1.75
    if (skipped := _skipped_counts(is_key, headers)) is not None:
        # Losing this many could bring the counter round to the next value.
        is_lost &= periods >= np.diff(np.flatnonzero(is_key)).min(initial=16)
        # Jitter can hide a gap. A header of another layout would also upset the next count, and a
        # picture that no other needs repeats one.
        is_odd = np.pad(skipped != 0, 1)
        is_sure = ~(is_odd[:-2] | is_odd[2:] | np.roll(is_key, 1)) & (skipped < 15)
        is_lost |= (skipped != 0) & (is_sure | (periods > 1.25))
    return np.maximum.accumulate(numbers * is_lost) <= np.maximum.accumulate(numbers * is_key)


def _skipped_counts(is_key: np.ndarray, headers: np.ndarray) -> np.ndarray | None:
    """Where the counter lies depends on the codec's settings, so we look for four bits that count.

    A key frame sets it to 0, unless the groups of pictures are open, as x265 makes them.
    """
    others = np.flatnonzero(~is_key)
    since_key = (others - np.maximum.accumulate(np.arange(len(is_key)) * is_key)[others]) == 1
    for shift in range(_HEADER_BITS - 3) if len(others) > 4 else ():
        counters = headers[others] >> shift & 15
        running = (np.diff(counters, prepend=0) - np.diff(others, prepend=0)) % 16
        restarting = np.where(since_key, (counters - 1) % 16, running)
        own = min(restarting, running, key=np.count_nonzero)
        if np.count_nonzero(own) < 0.3 * len(own):
            skipped = np.zeros(len(is_key), np.int64)
            skipped[others] = own * (others > 1 if own is running else 1)
            return skipped
    return None


def frames_of(layout: CameraLayout, strings: BagStrings) -> Array:
    """Of a camera that is no video: RGB, or one channel of grey or depth."""
    encoding = layout.format.partition(";")[0].strip().lower()
    if layout.raw is not None:
        frames: Array = RawFrames(strings, _LIKE.get(encoding, encoding), *layout.raw)
    else:
        require_decoders("rosbag")
        if "rvl" in layout.format:
            raise FormatError(f"its depth maps are RVL, and only PNG is read. {LEAVE_OUT}")
        shape, dtype = image_layout(strings.first_string())
        frames = EncodedFrames(strings, shape, dtype)
        if shape[2] == 4:
            frames = DeclaredFrames(strings, (*shape[:2], 3), dtype)
        # ROS encodes with OpenCV, which takes what it is given for BGR.
        if "compressed rgb" in layout.format and shape[2] >= 3:
            frames = SwappedChannels(frames)
        if layout.header:
            frames = InverseDepth(frames, *_DEPTH_HEADER.unpack(bytes(4) + layout.header))
    bayer = re.fullmatch(r"bayer_(rggb|bggr|gbrg|grbg)(8|16)", encoding)
    # ROS 2 turns a mosaic into grey before it makes a JPEG of it.
    if bayer and frames.shape[3] == 1 and "compressed mono" not in layout.format:
        return Demosaiced(frames, bayer[1])
    return frames


def _converted(pixels: np.ndarray, stored: str) -> np.ndarray:
    frame = pyav("rosbag").VideoFrame.from_ndarray(np.ascontiguousarray(pixels), stored)
    return frame.reformat(format="rgb24", threads=1).to_ndarray()


@storable("raw_frames")
class RawFrames(MappedArray):
    """Rows of pixels, each of which may have padding after it."""

    inner: Array
    encoding: str
    height: int
    width: int
    step: int
    is_big_endian: bool
    _stored: Any = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        encoding, rows, order = self.encoding, self.height, None
        if named := re.fullmatch(r"(rgba?|bgra?|mono|bayer_[rgb]{4})(8|16)", encoding):
            (channels, order), kind = _COLOURS.get(named[1], (1, [0])), f"u{int(named[2]) // 8}"
        elif typed := re.fullmatch(r"(8[us]|16[us]|32[sf]|64f)c([1-4])", encoding):
            channels, letter = int(typed[2]), typed[1][-1].replace("s", "i")
            kind, order = f"{letter}{int(typed[1][:-1]) // 8}", list(range(channels))
        elif encoding in ("uyvy", "yuyv"):
            channels, kind = 2, "u1"
        elif encoding in ("nv12", "nv21"):
            channels, kind, rows = 1, "u1", rows * 3 // 2
        else:
            raise FormatError(f"its images have the unknown encoding {encoding!r}. {LEAVE_OUT}")
        stored = np.dtype((">" if self.is_big_endian else "<") + kind)
        is_odd = order is None and (self.width % 2 or (channels == 1 and self.height % 2))
        fits = self.width > 0 and self.width * channels * stored.itemsize <= self.step
        if is_odd or not (fits and 0 < self.height * self.width <= MAX_PIXELS):
            raise FormatError(
                f"its images claim {self.height} x {self.width} pixels of {encoding} in rows of "
                f"{self.step} bytes. {LEAVE_OUT}"
            )
        self._stored = rows, channels, stored, order
        shape = self.height, self.width, len(order or "rgb")
        MappedArray.__init__(self, self.inner, shape, np.dtype(kind))

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        rows, channels, stored, order = self._stored
        strides = self.step, channels * stored.itemsize, stored.itemsize
        for data, frame in zip(values, out):
            if len(data) < rows * self.step:
                raise FormatError(f"an image has too few bytes, {len(data)}. {LEAVE_OUT}")
            pixels = np.ndarray((rows, self.width, channels), stored, data, strides=strides)
            if order is None:
                frame[...] = self._from_yuv(pixels)
            elif order == list(range(channels)):
                frame[...] = pixels
            else:
                for channel, source in enumerate(order):
                    frame[..., channel] = pixels[..., source]
        return out

    def _from_yuv(self, pixels: np.ndarray) -> np.ndarray:
        if self.encoding in ("uyvy", "yuyv"):
            return _converted(pixels[..., ::-1] if self.encoding == "uyvy" else pixels, "yuyv422")
        pixels = pixels[..., 0].copy()
        if self.encoding == "nv21":
            pairs = pixels[self.height :].reshape(-1, 2)
            pairs[...] = pairs[:, ::-1].copy()
        return _converted(pixels, "nv12")


@storable("demosaiced")
class Demosaiced(MappedArray):
    """RGB from a Bayer pattern, by bilinear interpolation."""

    inner: Array
    pattern: str

    def __post_init__(self) -> None:
        if any(side % 2 or side < 4 for side in self.inner.row_shape[:2]):
            raise FormatError(f"its Bayer images have the size {self.inner.row_shape}. {LEAVE_OUT}")
        MappedArray.__init__(self, self.inner, (*self.inner.row_shape[:2], 3), self.inner.dtype)

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        for mosaic, frame in zip(values[..., 0], out):
            # A mirror keeps the pattern at the edges.
            padded = np.pad(mosaic, 1, "reflect").astype(np.uint32)
            for channel, colour in enumerate("rgb"):
                own = np.zeros_like(padded)
                for place in (place for place in range(4) if self.pattern[place] == colour):
                    cells = np.s_[1 - place // 2 :: 2, 1 - place % 2 :: 2]
                    own[cells] = padded[cells]
                if colour == "g":
                    total = own[:-2, 1:-1] + own[2:, 1:-1] + own[1:-1, :-2] + own[1:-1, 2:]
                    total += 4 * own[1:-1, 1:-1]
                else:
                    own = own[:-2] + 2 * own[1:-1] + own[2:]
                    total = own[:, :-2] + 2 * own[:, 1:-1] + own[:, 2:]
                frame[..., channel] = (total + 2) // 4
        return out


@storable("inverse_depth")
class InverseDepth(MappedArray):
    """Metres from the codes of `compressedDepth`, and NaN where nothing was measured."""

    inner: Array
    scale: float
    shift: float

    def __post_init__(self) -> None:
        MappedArray.__init__(self, self.inner, self.inner.row_shape, np.dtype(np.float32))

    def convert(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            np.divide(self.scale, values.astype(np.float32) - self.shift, out=out)
        out[values == 0] = np.nan
        return out


def video_size(codec: str, parameters: bytes, packets: BagStrings) -> tuple[int, int]:
    """From the first pictures, which also show whether they are stored in their order."""
    av = pyav("rosbag")
    context = av.CodecContext.create(codec, "r")
    context.extradata, context.thread_count = parameters, 1
    context.options = {"max_pixels": str(MAX_PIXELS)}
    pictures = []
    try:
        for number, data in enumerate(packets.take(np.arange(min(_PACKETS_TRIED, packets.rows)))):
            packet = av.Packet(bytes(data))
            packet.pts = number
            pictures += context.decode(packet)
        pictures += context.decode(None)
    except av.FFmpegError as error:
        raise FormatError(f"its video does not decode ({error.strerror}). {LEAVE_OUT}") from None
    if not pictures:
        raise FormatError(f"its video does not decode. {LEAVE_OUT}")
    if (order := [picture.pts for picture in pictures]) != sorted(order):
        raise FormatError(
            "its video has B-frames, so a message's time is not that of its picture. Record it "
            f"without them. {LEAVE_OUT}"
        )
    return pictures[0].height, pictures[0].width


@storable("bag_video")
class BagVideo(ChunkedArray):
    """A packet for each picture. A chunk is a group of pictures, with a range for each packet.

    Attributes:
        keys: The packets that are key frames, from 0 on.
        frames: The packet of each row. They rise, and may repeat.
        parameters: The codec's own, which a recorder may have sent only once.
    """

    packets: BagStrings
    keys: np.ndarray
    frames: np.ndarray
    codec: str
    parameters: bytes
    size: tuple[int, int]
    _index: VideoIndex | None = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        self.shape, self.files = (len(self.frames), *self.size, 3), self.packets.files
        self.dtype = np.dtype(np.uint8)

    @property
    def index(self) -> VideoIndex:
        """As of a file in which packet n begins at `n << 32`."""
        if self._index is None:
            packets = self.packets
            sizes = packets.places[:, 2] if packets.parts is None else packets.parts[:, 1]
            offsets = np.arange(len(sizes), dtype=np.int64) << 32
            table = Packets(range(len(sizes)), 1, offsets, offsets + sizes, self.keys, True, False)
            self._index = index_of(Coding(self.codec, self.parameters, self.size, ()), table)
        return self._index

    def chunks(self, rows: Numbers, cache: ChunkCache | None = None) -> Chunks:
        numbers = as_array(rows)
        frames = self.frames[numbers]
        groups = list(equal_runs(self.keys[self.keys.searchsorted(frames, "right") - 1]))
        first_rows = [numbers.item(begin) for _, begin, _ in groups]
        if self.packets.is_in_database:
            return Chunks("opaque", first_rows)
        found = [self.packets.chunks(range(key, frames[end - 1] + 1)) for key, _, end in groups]
        width = max(len(own.sizes) for own in found)
        files: list[Any] = []
        offsets: list[int] = []
        sizes: list[int] = []
        for own in found:  # All chunks must have as many ranges.
            spare = width - len(own.sizes)
            files += [*own.files, *[own.files[-1]] * spare]
            offsets += [*own.offsets, *[own.offsets[-1]] * spare]
            sizes += [*own.sizes, *[0] * spare]
        return Chunks("encoded", first_rows, files, offsets, sizes, self._decode)

    def read_rising(self, rows: np.ndarray, out: np.ndarray, cache: ChunkCache) -> None:
        if not self.packets.is_in_database:
            ChunkedArray.read_rising(self, rows, out, cache)
            return
        for _, begin, end in equal_runs(self.keys.searchsorted(self.frames[rows], "right")):
            self._decode(
                Chunk(rows[begin], rows[begin:end].tolist(), (), (), cache), out[begin:end]
            )

    def _decode(self, chunk: Chunk, out: np.ndarray) -> None:
        index, own = self.index, self.frames[as_array(chunk.rows)]
        runs = list(equal_runs(own))
        needed = range(index.start_of(runs[0][0]), runs[-1][0] + 1)
        fetched: Sequence[Any]
        if chunk.data:
            fetched = self.packets.strings_in(needed, chunk.data)
        else:
            fetched = self.packets.take(as_array(needed)).tolist()

        def read(offset: int, count: int) -> Any:
            """A decoder that holds a frame back asks for packets beyond the chunk."""
            if (number := offset >> 32) in needed:
                return fetched[number - needed.start]
            return self.packets.take(np.array([number]), chunk.cache)[0]

        def check(picture: Any) -> None:
            if (size := (picture.height, picture.width)) != self.size:
                raise FormatError(f"its frames change from {self.size} to {size}. {LEAVE_OUT}")

        def deliver(position: int, pixels: np.ndarray) -> None:
            out[runs[position][1] : runs[position][2]] = pixels

        frames, count = [run[0] for run in runs], functools.partial(chunk.count_decoded, array=self)
        decode_frames([WantedFrames("the bag's video", read, index, frames, check, deliver, count)])
