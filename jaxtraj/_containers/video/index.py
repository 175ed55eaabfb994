"""Which packets of a video make each frame, in a few bytes a frame."""

import bisect
import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.array import Numbers, as_array


class Coding(NamedTuple):
    """What a decoder must know before the first packet. A camera's files usually share one.

    Attributes:
        codec: The name of FFmpeg's decoder.
        parameters: The codec's own.
        size: Height and width.
        colours: The container's colour tags, which hold unless the packets have their own.
    """

    codec: str
    parameters: bytes | None
    size: tuple[int, int]
    colours: tuple[tuple[str, int], ...]


class Packets(NamedTuple):
    """As they are stored.

    Attributes:
        times: When each is shown, in ticks. The first frame is at 0, after any hidden lead-in.
        tick: In seconds.
        offsets: Where each begins in the file.
        ends: Where each ends.
        keys: The numbers of the key frames among them, rising.
        are_in_file: Whether the file has all their bytes.
        has_delays: Whether the file shows any of them at another time than it decodes it.
    """

    times: Numbers
    tick: float
    offsets: np.ndarray
    ends: np.ndarray
    keys: Numbers
    are_in_file: bool
    has_delays: bool


@dataclasses.dataclass(eq=False, slots=True)
class VideoIndex:
    """Packets are numbered as they are stored, and frames as they are shown.

    With it, a frame is decoded from its own packets, with no demuxer and no seeking by time.

    Attributes:
        tick: The unit of `times`, in seconds.
        offsets: Where each packet begins in the file.
        ends: Where each ends.
        times: When each frame is shown, from 0.
        frame_of: Each packet's frame. Negative for a lead-in that an edit list hides.
        packet_of: Each frame's packet.
        groups: The first frame of each group, whose frames are decoded from the same packet on.
        group_starts: That packet for each group; -1 if there is none.
        is_complete: Whether every frame has a key frame before it, and its bytes in the file.
        reordering: How many packets late a frame can come.
        has_open_groups: Whether some frame refers to pictures on both sides of a key frame.
    """

    coding: Coding
    tick: float
    offsets: np.ndarray
    ends: np.ndarray
    times: Numbers
    frame_of: Numbers
    packet_of: Numbers
    groups: Numbers
    group_starts: Numbers
    is_complete: bool
    reordering: int = 0
    has_open_groups: bool = False

    @property
    def spacing(self) -> float:
        """The mean time from one frame to the next, in seconds; 0 for a single frame."""
        return float(self.times[-1]) * self.tick / max(1, len(self.times) - 1)

    def start_of(self, frame: int) -> int:
        """The packet at which decoding must begin for a frame; -1 if there is none."""
        return int(self.group_starts[bisect.bisect_right(self.groups, frame) - 1])


def index_of(coding: Coding, packets: Packets) -> VideoIndex:
    """Numbers the frames in the order they are shown, and finds where decoding begins for each."""
    times, tick, offsets, ends, keys, are_in_file, _ = packets
    is_in_order = isinstance(times, range) or (times[1:] >= times[:-1]).all()
    if is_in_order and times[0] == 0 and len(keys) and keys[0] == 0:
        frames, times, keys = range(len(times)), _compact(times), _compact(keys)
        return VideoIndex(
            coding, tick, offsets, ends, times, frames, frames, keys, keys, are_in_file
        )

    times, keys, numbers = as_array(times), as_array(keys), np.arange(len(times), dtype=np.int32)
    order = np.argsort(times, kind="stable").astype(np.int32)
    rank = np.empty_like(order)
    rank[order] = numbers
    lead_in = int((times < 0).sum())
    stored_keys = np.full_like(order, -1)
    stored_keys[keys] = keys
    # A frame that follows a key frame in the file but is shown before it needs the one before.
    shown_keys = np.maximum.accumulate(stored_keys[order])
    starts = np.where(shown_keys <= order, shown_keys, np.int32(-1))[lead_in:]
    groups = np.flatnonzero(np.diff(starts, prepend=-2)).astype(np.int32)
    return VideoIndex(
        *(coding, tick, offsets, ends),
        times=_compact(times[order[lead_in:]]),
        frame_of=_compact(rank - np.int32(lead_in)),
        packet_of=_compact(order[lead_in:]),
        groups=_compact(groups),
        group_starts=_compact(starts[groups]),
        is_complete=are_in_file and bool(starts.min() >= 0),
        reordering=int((numbers - rank).max()),
        has_open_groups=bool((shown_keys < np.maximum.accumulate(stored_keys)[order]).any()),
    )


def frames_between(index: VideoIndex, begin: float, end: float | None, fps: float) -> range:
    """The frames from one time up to another. Either may be off by up to half a frame."""
    slack = 0.5 * min(1 / fps, index.spacing or math.inf)

    def frame_at(seconds: float) -> int:
        ticks = (seconds - slack) / index.tick
        return bisect.bisect_left(index.times, math.ceil(min(max(ticks, 0), 2**62)))

    return range(frame_at(begin), len(index.times) if end is None else frame_at(end))


def _compact(numbers: Numbers) -> Numbers:
    if isinstance(numbers, range):
        return numbers
    first, last = int(numbers[0]), int(numbers[-1])
    step = int(numbers[1]) - first if len(numbers) > 1 else 1
    if step <= 0 or last - first != step * (len(numbers) - 1):
        return numbers
    is_uneven = np.count_nonzero(numbers[1:] - numbers[:-1] != step)
    return numbers if is_uneven else range(first, last + 1, step)
