"""Decoding chosen frames of videos, and the idle decoders that all videos share.

A decoder is fed packets that are read by offset. It has no thread and no open file, so there
is nothing to break in a forked process, and no limit on the number of files.

A codec pushes the interpreter out of the processor's caches, so Python between two frames is
several times slower than usual, and holds the GIL for that long. The work therefore goes in stages,
each for many frames: making packets, decoding them, and converting the pictures.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import listed
from jaxtraj._base.errors import FormatError
from jaxtraj._base.memory import reuse_freed_frames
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
_PACKETS_AT_ONCE, _RUNS_AT_ONCE = 64, 32
# Pictures of brief runs wait to be converted until they have so many pixels. A context keeps their
# memory for good, which long runs gain too little from.
_WAITING_PIXELS = 2 << 20
_NON_IDR_SLICE = 1
# These decoders tell a key frame by its bytes, so their packets need no mark.
_FIND_KEY_FRAMES = {"libdav1d", "h264", "hevc"}
_UINT8 = np.dtype(np.uint8)
# A decoder holds about so many pictures besides those that wait, each of 1.5 bytes a pixel.
_REFERENCES = 8


@dataclasses.dataclass(slots=True)
class WantedFrames:
    """Some frames of one video, and what becomes of them.

    Attributes:
        frames: They rise.
        check: Is shown each picture first, and raises if its size or format is unexpected.
        deliver: Takes a position in `frames`, and the pixels.
        count: Is told at the end how many pictures were `decoded`.
        is_rgb: If not, the pixels are those of the picture's only plane.
    """

    path: str
    read: Fetch
    index: VideoIndex
    frames: Sequence[int]
    check: Callable[[Any], None]
    deliver: Callable[[int, np.ndarray], None]
    count: Callable[[int], None]
    is_rgb: bool = True
    decoded: int = 0


@dataclasses.dataclass(slots=True)
class _Run:
    """A range of packets to decode in one go.

    Attributes:
        awaited: `{frame: position in the request}` of those that have not come yet.
        packets: The next ones to feed, each with whether it is only needed as a reference.
        first_frame: Set if decoding begins anew with them.
    """

    request: WantedFrames
    start: int
    stop: int
    awaited: dict[int, int]
    packets: Sequence[tuple[Any, bool]] = ()
    first_frame: int | None = None

    @property
    def is_worth_resuming(self) -> bool:
        return self.stop - self.start >= _WORTH_RESUMING

    @property
    def is_brief(self) -> bool:
        """Whether it is short, and its frames come with its last packet."""
        return not self.is_worth_resuming and self.request.index.coding.codec == "libdav1d"


class _OutOfOrder(Exception):
    pass


class _Corrupt(Exception):
    pass


def decode_frames(requests: Sequence[WantedFrames]) -> None:
    """Delivers all their frames, or raises. A decoder that has failed is not used again."""
    decoder = None
    for request in requests:
        runs = list(_runs(request))
        if decoder is None or not decoder.can_queue(runs[0]):
            if decoder is not None:
                decoder.finish()
                DECODERS.give_back(decoder)
            decoder = DECODERS.take(request.index, request.frames[0])
        for run in runs:
            decoder.add(run)
    if decoder is not None:
        decoder.finish()
        DECODERS.give_back(decoder)
    for request in requests:
        request.count(request.decoded)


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
        reuse_freed_frames()
        self._av = pyav()
        self._reformat = self._av.video.reformatter.VideoReformatter().reformat
        self._rgb24 = self._av.VideoFormat("rgb24")
        self.index: VideoIndex | None = None
        self.nbytes = 1  # An estimate.
        self._context: Any = None
        self._colours: list[tuple[str, int]] = []  # The context's, before any packet.
        self._most_waiting = 1
        self._queued: list[_Run] = []
        # Of the packets that were made.
        self._next_packet = -1  # Negative when it must begin anew.
        self._first_frame = 0
        # Of those that were decoded.
        self._coloured_by: VideoIndex | None = None
        self._is_skipping = False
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

    def can_queue(self, run: _Run) -> bool:
        """Whether another request's run can be decoded together with those that it has."""
        return bool(self._queued) and run.is_brief and self.suits(run.request.index)

    def add(self, run: _Run) -> None:
        """Its frames are delivered by `finish` at the latest."""
        if not run.is_brief:
            self.finish()
            self._complete(run)
            return
        if len(self._queued) >= _RUNS_AT_ONCE:
            self.finish()
        if self._queued or not self.leads_to(run.request.index, min(run.awaited)):
            self._begin(run)
        self._make_packets(run, run.stop - self._next_packet)
        self._queued.append(run)

    def finish(self) -> None:
        """Decodes the queued runs together. One that then lacks a frame is done again alone."""
        runs, self._queued = self._queued, []
        try:
            self._decode(runs)
        except (self._av.FFmpegError, _OutOfOrder, _Corrupt):
            self._next_packet = -1
        for run in runs:
            if run.awaited:
                self._next_packet = -1
                self._complete(run)

    def _complete(self, run: _Run) -> None:
        path, cause = run.request.path, "the decoder gave no intact picture"
        try:
            self._recover(run)
        except self._av.FFmpegError as error:
            cause = error.strerror
        except _Corrupt:
            self._next_packet = -1
        except _OutOfOrder:
            raise FormatError(
                f"{path} shows its frames in another order than its timestamps say. "
                "Encode it again, or leave the key out with `exclude`."
            ) from None
        if run.awaited:
            raise _undecodable(run.request, min(run.awaited), cause)

    def _recover(self, run: _Run) -> None:
        """Decodes a run, from an earlier key frame if it needs one.

        With intra refresh, H.264 has no whole key frames after the first. Those that the file
        marks only begin a sweep over the picture, and the decoder gives nothing until the sweep
        is complete. The index does not tell how long that takes, so the distance is doubled until
        the frames come.
        """
        read, index = run.request.read, run.request.index
        if not self.leads_to(index, min(run.awaited)):
            self._begin(run)
        for attempt in itertools.count():
            failure = None
            try:
                self._feed(run)
            except self._av.FFmpegError as error:  # It may only miss a picture before the sweep.
                failure, self._next_packet = error, -1
            if not (run.awaited and is_recovery_point(read, index, run.start)):
                break
            earlier = index.start_of(max(0, int(index.frame_of[run.start]) - 2**attempt))
            if not 0 <= earlier < run.start:
                break
            run.start = earlier
            self._begin(run)
        if failure is not None:
            raise failure

    def _feed(self, run: _Run) -> None:
        """Decodes up to the run's stop, and then until nothing is awaited."""
        end = run.stop
        # A frame that is held back comes out after more packets, or by ending the stream.
        if run.is_worth_resuming:
            end = min(end + _MAX_DELAY, len(run.request.index.offsets))
        while run.awaited and self._next_packet < end:
            self._make_packets(run, min(max(1, run.stop - self._next_packet), _PACKETS_AT_ONCE))
            self._decode([run])
        if run.awaited:
            run.packets, self._next_packet = [(None, False)], -1
            self._decode([run])

    # The stages.

    def _begin(self, run: _Run) -> None:
        index = run.request.index
        if not (self.index is index or self.suits(index)):
            try:
                self._context, self._is_skipping = new_context(index), False
            except self._av.FFmpegError as error:
                raise _undecodable(run.request, min(run.awaited), error.strerror) from None
            self._colours = [(tag, getattr(self._context, tag)) for tag, _ in index.coding.colours]
            self._coloured_by, pixels = index, math.prod(index.coding.size)
            fitting = _WAITING_PIXELS // max(1, pixels) if run.is_brief else 1
            self._most_waiting = min(max(1, fitting), _RUNS_AT_ONCE)
            self.nbytes = pixels * (_REFERENCES + self._most_waiting) * 3 // 2
        self.index, self._next_packet = index, run.start
        self._first_frame = run.first_frame = int(index.frame_of[run.start])

    def _make_packets(self, run: _Run, count: int) -> None:
        read, index, packets = run.request.read, run.request.index, []
        own = slice(self._next_packet, self._next_packet + max(0, count))
        # Later frames are not skipped, since the next run may go on to them.
        skips_before = max(run.awaited) if _can_skip(index) else -math.inf
        # Without the mark, the PNG decoder adds each picture to the one before.
        marks_keys = index.coding.codec not in _FIND_KEY_FRAMES
        places = listed(index.frame_of[own]), index.offsets[own].tolist(), index.ends[own].tolist()
        for number, (frame, offset, end) in enumerate(zip(*places), own.start):
            # An earlier frame refers to pictures before the key frame, and none after needs it.
            if frame >= self._first_frame and end > offset:
                packet = self._av.Packet(end - offset)  # A view would lack FFmpeg's padding.
                memoryview(packet)[:] = read(offset, end - offset)
                packet.pts = frame
                if marks_keys and frame >= 0 and index.start_of(frame) == number:
                    packet.is_keyframe = True
                packets.append((packet, frame < skips_before and frame not in run.awaited))
        run.packets, self._next_packet = packets, own.stop

    def _decode(self, runs: Sequence[_Run]) -> None:
        """Feeds the runs' packets. Pictures come in their true order, which must be the index's."""
        context = self._context
        waiting: list[tuple[WantedFrames, int, Any]] = []
        try:
            for run in runs:
                if run.first_frame is not None:
                    context.flush_buffers()
                    self._last_frame, run.first_frame = run.first_frame - 1, None
                if self._coloured_by is not run.request.index:
                    self._coloured_by = run.request.index
                    for tag, value in self._colours:
                        setattr(context, tag, value)
                for packet, is_spare in run.packets:
                    if is_spare is not self._is_skipping:
                        context.skip_frame = "NONREF" if is_spare else "DEFAULT"
                        self._is_skipping = is_spare
                    for picture in context.decode(packet):
                        run.request.decoded += 1
                        if (frame := picture.pts) is not None:
                            if frame < self._last_frame:
                                raise _OutOfOrder
                            self._last_frame = frame
                        if picture.is_corrupt:
                            raise _Corrupt
                        if frame in run.awaited:
                            waiting.append((run.request, run.awaited.pop(frame), picture))
                    if len(waiting) >= self._most_waiting:
                        self._deliver(waiting)
        finally:
            self._deliver(waiting)

    def _deliver(self, waiting: list[tuple[WantedFrames, int, Any]]) -> None:
        """Empties the list. Its frames are no longer awaited, so no failure here may be caught."""
        pictures = waiting.copy()
        waiting.clear()
        for request, _, picture in pictures:
            request.check(picture)
        for request, position, picture in pictures:
            try:
                pixels = self._rgb(picture) if request.is_rgb else picture.to_ndarray()
            except self._av.FFmpegError as error:
                raise _undecodable(request, picture.pts, error.strerror) from None
            request.deliver(position, pixels)

    def _rgb(self, picture: Any) -> np.ndarray:
        """`to_ndarray` would hold the GIL for longer."""
        (plane,) = self._reformat(picture, format=self._rgb24, threads=1).planes
        return np.ndarray((plane.height, plane.width, 3), _UINT8, plane, 0, (plane.line_size, 3, 1))


def _undecodable(request: WantedFrames, frame: int, cause: str) -> FormatError:
    return FormatError(
        f"frame {frame} of {request.path} does not decode ({cause}). The video is damaged; "
        "download it again, or leave the episode out."
    )


def _runs(request: WantedFrames) -> Iterator[_Run]:
    index, start, stop = request.index, 0, 0
    awaited: dict[int, int] = {}
    for position, frame in enumerate(request.frames):
        key = index.start_of(frame)
        if awaited and key > stop:
            yield _Run(request, start, stop, awaited)
            awaited = {}
        if not awaited:
            start = key
        stop = max(stop, int(index.packet_of[frame]) + 1)
        awaited[frame] = position
    yield _Run(request, start, stop, awaited)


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
