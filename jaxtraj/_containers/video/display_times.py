"""Display times for a video with B-frames whose file has none.

A copy of a raw stream or of an AVI file says that each packet is shown as it is decoded. A player
still shows the pictures in the right order, which the decoder takes from their own headers.
"""

import functools

import numpy as np

from jaxtraj._arrays.array import as_array
from jaxtraj._base.errors import FormatError
from jaxtraj._containers.video.index import Coding, Packets
from jaxtraj._containers.video.picture_order import ORDERS, Place
from jaxtraj._io.buffered import BufferedReader
from jaxtraj._io.files import File

# In groups of two, frames keep to a pattern that so many will show.
_PROBED_PACKETS = 32
_LOCAL_BLOCK_BYTES, _REMOTE_BLOCK_BYTES = 4 << 10, 1 << 20


def with_display_times(file: File, coding: Coding, packets: Packets) -> Packets:
    """The packets as they are, unless their pictures are shown in another order."""
    delay = _delay(coding.codec, coding.parameters or b"")
    if delay == 0 or not _may_lack_times(packets):
        return packets
    order = _order(file, coding, packets, is_probe=_has_short_groups(packets))
    if order is None:
        return packets
    times = as_array(packets.times).copy()
    lateness = delay or int((order - np.arange(len(order))).max())
    # FFmpeg begins such a copy before time 0, by the delay, and so hides frames by accident.
    hidden = int((times < 0).sum())
    if 0 < hidden <= lateness + 1:
        times[:hidden] = np.arange(-hidden, 0) * int(np.median(np.diff(times)))
        times -= times[0]
    shown = np.empty_like(times)
    shown[order] = times
    return packets._replace(times=shown)


@functools.lru_cache(maxsize=64)
def _delay(codec: str, parameters: bytes) -> int | None:
    """`PictureOrder.delay`. What does not parse is left to the decoder, which checks the order."""
    try:
        return ORDERS[codec](parameters).delay if codec in ORDERS else 0
    except ValueError:
        return 0


def _may_lack_times(packets: Packets) -> bool:
    times = packets.times
    if not (isinstance(times, range) or (times[1:] >= times[:-1]).all()):
        return False
    # With short groups, an encoder declares a delay, gives it to all frames, and never uses it.
    if packets.has_delays and _has_short_groups(packets):
        return False
    return len(packets.keys) < len(times)


def _has_short_groups(packets: Packets) -> bool:
    """Whether at least every second frame is a key frame, as LeRobot writes them."""
    keys, count = packets.keys, len(packets.times)
    if 2 * len(keys) < count:
        return False
    if isinstance(keys, range):
        return keys.step <= 2 and count - keys[-1] <= 2
    return bool(count - keys[-1] <= 2 and (keys[1:] - keys[:-1] <= 2).all())


def _order(file: File, coding: Coding, packets: Packets, is_probe: bool) -> np.ndarray | None:
    """The packets' numbers in the order they are shown; `None` if that is the stored one."""
    pictures = ORDERS[coding.codec](coding.parameters or b"")
    places: list[Place] = []
    is_reordered = False
    with file.open() as handle:
        block_bytes = _REMOTE_BLOCK_BYTES if file.is_remote else _LOCAL_BLOCK_BYTES
        reader = BufferedReader(handle.read, file.size, block_bytes)

        def read(start: int, stop: int) -> memoryview:
            return reader.read(start, min(stop, file.size) - start)

        for begin, end in zip(packets.offsets.tolist(), packets.ends.tolist()):
            if is_probe and not is_reordered and len(places) == _PROBED_PACKETS:
                break
            try:
                if not 0 <= begin <= end <= file.size:
                    raise ValueError("the file is cut off")
                place = pictures.place(read, begin, end)
            except FormatError:
                raise
            except ValueError as error:
                if is_reordered:
                    raise _unknown_order(file, f"at packet {len(places)}, {error}") from error
                break  # Decoding it says what is wrong.
            is_reordered = is_reordered or (bool(places) and place < places[-1])
            places.append(place)
    if not is_reordered:
        return None
    if len(set(places)) < len(places):
        raise _unknown_order(file, "two pictures claim one place")
    return np.array(sorted(range(len(places)), key=places.__getitem__))


def _unknown_order(file: File, cause: str) -> FormatError:
    return FormatError(
        f"{file.path} has B-frames but no display times, and its pictures do not tell their order "
        f"({cause}). Download or encode it again, or leave the key out with `exclude`."
    )
