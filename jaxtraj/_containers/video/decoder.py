"""Decoding chosen frames of a video, and the idle decoders that all videos share.

A decoder is fed packets that are read by offset. It has no thread and no open file, so there
is nothing to break in a forked process, and no limit on the number of files.
"""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import listed
from jaxtraj._base.errors import FormatError
from jaxtraj._base.threads import default_threads
from jaxtraj._containers.video.index import VideoIndex
from jaxtraj._containers.video.mp4_index import pyav
from jaxtraj._io.buffered import Fetch

# Between two batches, the decoder of every thread may be idle.
MAX_IDLE_DECODERS = max(16, default_threads())
_MAX_IDLE_BYTES = MAX_IDLE_DECODERS * (8 << 20)
# No codec holds a frame back for more packets than this.
_MAX_DELAY = 16
# This far past a key frame, a decoder is worth keeping ready for the frames that follow.
_WORTH_RESUMING = 16
_PACKETS_AT_ONCE = 32
_NON_IDR_SLICE = 1
_UINT8 = np.dtype(np.uint8)
# A decoder holds about eight reference pictures, of 1.5 bytes a pixel.
_DECODER_BYTES_PER_PIXEL = 12


class _OutOfOrder(Exception):
    pass


def new_context(index: VideoIndex) -> Any:
    codec, parameters, (height, width), colours = index.coding
    context = pyav().CodecContext.create(codec, "r")
    context.extradata, context.height, context.width = parameters, height, width
    for tag, value in colours:
        setattr(context, tag, value)
    context.thread_count = 1
    context.reorder_depth = min(index.reordering, _MAX_DELAY)
    padded_pixels = (height + 256) * (width + 256)
    context.options = {"max_pixels": str(padded_pixels)}
    # By default FFmpeg paints over damage, marks the picture, and skips a stream's own checksums.
    # Made strict, it also refuses to begin at an open group of H.264, which releases pictures that
    # were never decoded.
    if not (codec == "h264" and index.has_open_groups):
        context.options["err_detect"] = "explode+crccheck"
    context.open()
    return context


class Decoder:
    """For one thread at a time. It goes on from where it stopped when that is the shortest way."""

    def __init__(self) -> None:
        self._av = pyav()
        self._reformat = self._av.video.reformatter.VideoReformatter().reformat
        self.index: VideoIndex | None = None
        self.nbytes = 1  # An estimate.
        self._count = 0
        self._context: Any = None
        self._colours: list[tuple[str, int]] = []  # The context's, before any packet.
        self._is_skipping = False
        self._next_packet = -1  # Negative when it must begin anew.
        self._first_frame = 0
        self._last_frame = 0

    def leads_to(self, index: VideoIndex, frame: int) -> bool:
        return (
            self.index is index
            and self._last_frame < frame
            and index.start_of(frame) <= self._next_packet
        )

    def suits(self, index: VideoIndex) -> bool:
        """Whether it can go on to another file without a new context.

        A flush makes the AV1 decoder forget all but the colour tags. Those of H.264 and HEVC would
        keep codec settings that came in the last file's packets.
        """
        coding = index.coding
        return coding.codec == "libdav1d" and self.index is not None and self.index.coding == coding

    def decode(
        self,
        path: str,
        read: Fetch,
        index: VideoIndex,
        frames: Sequence[int],
        deliver: Callable[[int, Any], None],
    ) -> int:
        """Calls `deliver(position in frames, picture)` for each of `frames`, which rise.

        Returns how many pictures it had to decode.
        """
        self._count = 0
        for start, stop, awaited in _runs(index, frames):
            cause = "the decoder gave no intact picture"
            try:
                for picture in self._recovered(read, index, start, stop, awaited):
                    if picture.is_corrupt:
                        break
                    if picture.pts in awaited:
                        deliver(awaited.pop(picture.pts), picture)
            except self._av.FFmpegError as error:
                cause = error.strerror
            except _OutOfOrder:
                raise FormatError(
                    f"{path} shows its frames in another order than its timestamps say. "
                    "Encode it again, or leave the key out with `exclude`."
                ) from None
            else:
                if not awaited:
                    continue
            first = min(awaited, default=index.frame_of[stop - 1])
            raise FormatError(
                f"frame {first} of {path} does not decode ({cause}). The video is "
                "damaged; download it again, or leave the episode out."
            )
        return self._count

    def rgb(self, picture: Any, shape: tuple[int, ...]) -> np.ndarray:
        """Of a picture that is known to have this shape. `to_ndarray` holds the GIL for longer."""
        (plane,) = self._reformat(picture, format="rgb24", threads=1).planes
        return np.ndarray(shape, _UINT8, plane, 0, (plane.line_size, 3, 1))

    def _recovered(
        self, read: Fetch, index: VideoIndex, start: int, stop: int, awaited: dict[int, int]
    ) -> Iterator[Any]:
        """The pictures of a run, from an earlier key frame if they need one.

        With intra refresh, H.264 has no whole key frames after the first. Those that the file
        marks only begin a sweep over the picture, and the decoder gives nothing until the sweep
        is complete. The index does not tell how long that takes, so the distance is doubled until
        the frames come.
        """
        if not self.leads_to(index, min(awaited)):
            self._begin(index, start)
        for attempt in itertools.count():
            failure = None
            try:
                yield from self._pictures(read, index, start, stop, awaited)
            except self._av.FFmpegError as error:  # It may only miss a picture before the sweep.
                failure = error
            if not (awaited and is_recovery_point(read, index, start)):
                break
            earlier = index.start_of(max(0, int(index.frame_of[start]) - 2**attempt))
            if not 0 <= earlier < start:
                break
            self._begin(index, start := earlier)
        if failure is not None:
            raise failure

    def _begin(self, index: VideoIndex, packet: int) -> None:
        if self.index is index:
            self._context.flush_buffers()
        elif self.suits(index):
            self._context.flush_buffers()
            for tag, value in self._colours:
                setattr(self._context, tag, value)
            self.index = index
        else:
            self._context, self.index, self._is_skipping = new_context(index), index, False
            self._colours = [(tag, getattr(self._context, tag)) for tag, _ in index.coding.colours]
            self.nbytes = math.prod(index.coding.size) * _DECODER_BYTES_PER_PIXEL
        self._next_packet = packet
        self._first_frame = int(index.frame_of[packet])
        self._last_frame = self._first_frame - 1

    def _pictures(
        self, read: Fetch, index: VideoIndex, start: int, stop: int, awaited: dict[int, int]
    ) -> Iterator[Any]:
        """Decodes up to packet `stop`, and then until nothing is `awaited`."""
        # A frame that is held back comes out after more packets, or by ending the stream.
        end = (
            min(stop + _MAX_DELAY, len(index.offsets)) if stop - start >= _WORTH_RESUMING else stop
        )
        # Later frames are not skipped, since the next run may go on to them.
        skips_before = max(awaited) if _can_skip(index) else -math.inf
        context = self._context
        while awaited and self._next_packet < end:
            # A codec pushes the interpreter out of the processor's caches, so Python between two
            # frames is slow. Packets that are sure to be needed are made beforehand.
            first = self._next_packet
            count = min(max(1, stop - first), _PACKETS_AT_ONCE)
            for frame, packet in self._packets(read, index, slice(first, first + count)):
                if not awaited:
                    return
                self._next_packet += 1
                if packet is None:
                    continue
                is_spare = frame < skips_before and frame not in awaited
                if is_spare != self._is_skipping:
                    context.skip_frame = "NONREF" if is_spare else "DEFAULT"
                    self._is_skipping = is_spare
                yield from self._decoded(packet)
        if awaited:
            self._next_packet = -1
            yield from self._decoded(None)

    def _packets(self, read: Fetch, index: VideoIndex, own: slice) -> list[tuple[int, Any]]:
        """The frame of each, and the packet, unless it is to be passed over."""
        found = []
        places = listed(index.frame_of[own]), index.offsets[own].tolist(), index.ends[own].tolist()
        for number, (frame, offset, end) in enumerate(zip(*places), own.start):
            packet = None
            # An earlier frame refers to pictures before the key frame, and none after needs it.
            if frame >= self._first_frame and end > offset:
                packet = self._av.Packet(end - offset)  # A view would lack FFmpeg's padding.
                memoryview(packet)[:] = read(offset, end - offset)
                packet.pts = frame
                # Without the mark, the PNG decoder adds each picture to the one before.
                if frame >= 0 and index.start_of(frame) == number:
                    packet.is_keyframe = True
            found.append((frame, packet))
        return found

    def _decoded(self, packet: Any) -> list[Any]:
        """A decoder gives pictures in their true order, which must be that of the index."""
        pictures = self._context.decode(packet)
        self._count += len(pictures)
        for picture in pictures:
            frame = picture.pts
            if frame is not None:
                if frame < self._last_frame:
                    raise _OutOfOrder
                self._last_frame = frame
        return pictures


def _runs(index: VideoIndex, frames: Sequence[int]) -> Iterator[tuple[int, int, dict[int, int]]]:
    """Ranges of packets to decode in one go, each with `{frame: position in frames}`."""
    start = stop = 0
    awaited: dict[int, int] = {}
    for position, frame in enumerate(frames):
        key = index.start_of(frame)
        if awaited and key > stop:
            yield start, stop, awaited
            awaited = {}
        if not awaited:
            start = key
        stop = max(stop, int(index.packet_of[frame]) + 1)
        awaited[frame] = position
    yield start, stop, awaited


def _can_skip(index: VideoIndex) -> bool:
    """Whether the decoder can be told to pass over a frame that no other refers to.

    These are B-frames. If the index knows of none, all are decoded, to find out if it is wrong. In
    HEVC, a picture that is marked as no reference may be one for a higher temporal layer.
    """
    codec, parameters = index.coding.codec, index.coding.parameters or b""
    has_one_layer = codec == "hevc" and len(parameters) > 21 and parameters[21] >> 3 & 7 == 1
    return index.reordering > 0 and (codec == "h264" or has_one_layer)


def is_recovery_point(read: Fetch, index: VideoIndex, packet: int) -> bool:
    """Whether a key frame of H.264 is a picture other than an IDR, which would stand alone."""
    parameters, offset = index.coding.parameters or b"", int(index.offsets[packet])
    if index.coding.codec != "h264" or len(parameters) < 5:
        return False
    data = read(offset, max(0, int(index.ends[packet]) - offset))
    prefix = (parameters[4] & 3) + 1  # Each unit follows its length, in this many bytes.
    while len(data) > prefix:
        if data[prefix] & 31 == _NON_IDR_SLICE:
            return True
        data = data[prefix + int.from_bytes(data[:prefix]) :]
    return False


class DecoderPool:
    """The idle decoders, within a number and a size. Starting one costs more than a frame does.

    Taking a decoder out of a list is atomic, so threads need no lock, and one that loses the race
    for a decoder takes the next best.

    Attributes:
        idle: Oldest first.
    """

    def __init__(self) -> None:
        self.idle: list[Decoder] = []
        self._thread = threading.local()

    def take(self, index: VideoIndex, frame: int) -> Decoder:
        """The decoder that is nearest to this frame. Give it back, unless it fails."""
        if reserved := getattr(self._thread, "reserved", None):
            decoder = reserved.pop()
            if decoder.index is index:
                return decoder
            self._retire(decoder)
        waiting = self.idle.copy()
        choices = [decoder for decoder in waiting if decoder.index is index]
        if len(choices) > 1:
            choices[:0] = [each for each in reversed(choices) if each.leads_to(index, frame)]
        if len(waiting) >= MAX_IDLE_DECODERS:
            choices += itertools.islice((each for each in waiting if each.suits(index)), 1)
            choices += waiting
        for decoder in choices:
            try:
                self.idle.remove(decoder)
            except ValueError:
                continue
            return decoder
        return Decoder()

    def give_back(self, decoder: Decoder) -> None:
        reserved = getattr(self._thread, "reserved", None)
        if reserved is None:
            self._retire(decoder)
        else:
            reserved.append(decoder)

    @contextlib.contextmanager
    def reserving(self) -> Iterator[None]:
        """This thread keeps its decoder between reads, so that no other makes it begin anew."""
        reserved = self._thread.reserved = list[Decoder]()
        try:
            yield
        finally:
            self._thread.reserved = None
            if reserved:
                self._retire(reserved.pop())

    def _retire(self, decoder: Decoder) -> None:
        self.idle.append(decoder)
        room = min(MAX_IDLE_DECODERS, _MAX_IDLE_BYTES // decoder.nbytes)
        del self.idle[: -max(1, room)]


DECODERS = DecoderPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=DECODERS.idle.clear)
