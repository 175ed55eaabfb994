"""Display times for a video with B-frames whose file has none.

A copy of a raw stream or of an AVI file says that each packet is shown as it is decoded. A player
still shows the pictures in the right order, which the decoder takes from their own headers.

PyAV gives that order only by decoding every picture, which takes minutes for a long video. So the
headers of H.264, HEVC and MPEG-4 are parsed here. One that makes no sense raises `ValueError`.
"""

import abc
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxtraj._arrays.array import as_array
from jaxtraj._base.errors import FormatError
from jaxtraj._containers.video.index import Coding, Packets
from jaxtraj._io.buffered import BufferedReader
from jaxtraj._io.files import File

# Gives a file's bytes from one offset up to another.
Read = Callable[[int, int], memoryview]
# Pictures are shown by rising sequence, and within one by rising count.
_DisplayPlace = tuple[int, int]

_SLICE_HEAD_BYTES = 32
_MAX_PARAMETER_BYTES = 1024
_H264_BASELINE = 66
_H264_PROFILES_WITH_CHROMA = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)

# In groups of two, frames keep to a pattern that so many will show.
_PROBED_PACKETS = 32
_LOCAL_BLOCK_BYTES, _REMOTE_BLOCK_BYTES = 4 << 10, 1 << 20


class _Bits:
    """Reads the fields of a unit in turn."""

    def __init__(self, unit: memoryview | bytes) -> None:
        # An encoder puts a 3 after two zeros, so that nothing looks like a start code.
        data = bytes(unit).replace(b"\0\0\3", b"\0\0")
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def take(self, count: int = 1) -> int:
        if count > self._left:
            raise ValueError("a header ends early")
        self._left -= count
        field = self._value >> self._left
        self._value -= field << self._left
        return field

    def number(self) -> int:
        """An Exp-Golomb code: as many zeros as there are digits after the first."""
        return self.take(2 * (self._left - self._value.bit_length()) + 1) - 1

    def signed(self) -> int:
        code = self.number()
        return (code + 1) // 2 if code % 2 else -(code // 2)

    def skip_numbers(self, count: int) -> None:
        for _ in range(count):
            self.number()


class PictureOrder(abc.ABC):
    """Is given a video's packets in turn, from the first.

    Attributes:
        delay: How many pictures late one may come, if the codec's parameters tell.
    """

    delay: int | None = None

    def __init__(self, parameters: bytes) -> None:
        self._sequence = 0
        self._configure(parameters)

    @abc.abstractmethod
    def place(self, read: Read, begin: int, end: int) -> _DisplayPlace:
        """Of the picture in the packet between these offsets."""

    @abc.abstractmethod
    def _configure(self, parameters: bytes) -> None: ...


class _Sequence(NamedTuple):
    """What a sequence parameter set says of the slices' headers."""

    count_bits: int
    plane_bits: int
    frame_number_bits: int = 0
    has_fields: bool = False


class _CountedOrder(PictureOrder):
    """H.264 and HEVC, where a slice has the low bits of its picture's order count."""

    def __init__(self, parameters: bytes) -> None:
        self._length_bytes = 4
        self._anchor = 0  # The whole count of the picture from which the high bits follow.
        self._sequences: dict[int, _Sequence] = {}
        # For each picture parameter set: its sequence's number, and the optional bits in a slice.
        self._pictures: dict[int, tuple[int, ...]] = {}
        super().__init__(parameters)

    def place(self, read: Read, begin: int, end: int) -> _DisplayPlace:
        while (start := begin + self._length_bytes) < end:
            begin = min(end, start + int.from_bytes(read(begin, start)))
            head = read(start, min(begin, start + _SLICE_HEAD_BYTES))
            if not head:
                continue
            if (count := self._count(_Bits(head))) is not None:
                return self._sequence, count
            self._learn(_Bits(read(start, min(begin, start + _MAX_PARAMETER_BYTES))))
        raise ValueError("a packet has no picture")

    @abc.abstractmethod
    def _count(self, bits: _Bits) -> int | None:
        """`None` if the unit is no slice."""

    @abc.abstractmethod
    def _learn(self, bits: _Bits) -> None:
        """Notes a unit, if it is a parameter set."""

    def _learn_all(self, header: memoryview, count: int) -> memoryview:
        """Of units that each follow their length. Returns what comes after them."""
        for _ in range(count):
            end = 2 + int.from_bytes(header[:2])
            self._learn(_Bits(header[2:end][:_MAX_PARAMETER_BYTES]))
            header = header[end:]
        return header

    def _settings(self, number: int) -> tuple[_Sequence, list[int]]:
        sequence, *optional_bits = self._pictures.get(number, [-1])
        if sequence not in self._sequences:
            raise ValueError("a slice has no parameters that can be followed")
        return self._sequences[sequence], optional_bits

    def _whole_count(self, low: int, bits: int) -> int:
        """The count with these low bits that is nearest to the anchor."""
        period = 1 << bits
        ahead = (low - self._anchor) % period
        return self._anchor + (ahead - period if ahead > period // 2 else ahead)


class _H264Order(_CountedOrder):
    def _configure(self, parameters: bytes) -> None:
        bits = _Bits(parameters[4:5])
        self._length_bytes = (bits.take(8) & 3) + 1
        rest = self._learn_all(memoryview(parameters)[6:], int.from_bytes(parameters[5:6]) & 31)
        self._learn_all(rest[1:], int.from_bytes(rest[:1]))

    def _count(self, bits: _Bits) -> int | None:
        is_reference, kind = bits.take(3), bits.take(5)
        if kind not in (1, 2, 5):
            return None
        bits.skip_numbers(2)  # The first macroblock, and the type.
        sequence, _ = self._settings(bits.number())
        bits.take(sequence.plane_bits + sequence.frame_number_bits)
        if sequence.has_fields and bits.take():
            bits.take()
        if kind == 5:  # An IDR picture.
            bits.number()
            self._sequence, self._anchor = self._sequence + 1, 0
        count = self._whole_count(bits.take(sequence.count_bits), sequence.count_bits)
        if is_reference:
            self._anchor = count
        return count

    def _learn(self, bits: _Bits) -> None:
        kind = bits.take(8) & 31
        if kind == 7:
            self._learn_sequence(bits)
        elif kind == 8:
            number = bits.number()
            self._pictures[number] = (bits.number(),)

    def _learn_sequence(self, bits: _Bits) -> None:
        profile = bits.take(24) >> 16
        number, plane_bits = bits.number(), 0
        if profile in _H264_PROFILES_WITH_CHROMA:
            is_full_chroma = bits.number() == 3
            plane_bits = 2 * bits.take() if is_full_chroma else 0
            bits.skip_numbers(2)  # The bit depths.
            bits.take()
            if bits.take():
                _skip_scaling_lists(bits, 12 if is_full_chroma else 8)
        frame_number_bits, count_type = bits.number() + 4, bits.number()
        if count_type or profile == _H264_BASELINE:
            # Type 2 rules out reordering. Type 1 is all but unused, and left to the decoder.
            self._sequences.pop(number, None)
            self.delay = 0
            return
        count_bits = bits.number() + 4
        bits.number()  # The reference frames.
        bits.take()
        bits.skip_numbers(2)  # The size.
        has_fields = not bits.take()
        bits.take(1 + has_fields)
        if bits.take():
            bits.skip_numbers(4)  # The cropping.
        self._sequences[number] = _Sequence(count_bits, plane_bits, frame_number_bits, has_fields)
        self.delay = _declared_delay(bits) if bits.take() else None


def _skip_scaling_lists(bits: _Bits, count: int) -> None:
    for number in range(count):
        if bits.take():
            scale = 8
            for _ in range(16 if number < 6 else 64):
                scale = (scale + bits.signed()) % 256
                if not scale:
                    break


def _declared_delay(bits: _Bits) -> int | None:
    """From the end of H.264's video usability information."""
    if bits.take() and bits.take(8) == 255:  # The aspect ratio.
        bits.take(32)
    if bits.take():  # Overscan.
        bits.take()
    if bits.take() and bits.take(5) & 1:  # The colours.
        bits.take(24)
    if bits.take():  # Where chroma is sampled.
        bits.skip_numbers(2)
    if bits.take():  # The clock.
        bits.take(65)
    has_buffer_model = False
    for _ in range(2):
        if bits.take():
            has_buffer_model, schedules = True, bits.number() + 1
            bits.take(8)
            for _ in range(schedules):
                bits.skip_numbers(2)
                bits.take()
            bits.take(20)
    bits.take(1 + has_buffer_model)
    if not bits.take():
        return None
    bits.take()
    bits.skip_numbers(4)  # Limits on sizes and on motion.
    return bits.number()


class _HEVCOrder(_CountedOrder):
    def _configure(self, parameters: bytes) -> None:
        self._length_bytes = (_Bits(parameters[21:22]).take(8) & 3) + 1
        rest = memoryview(parameters)[23:]
        for _ in range(int.from_bytes(parameters[22:23])):
            rest = self._learn_all(rest[3:], int.from_bytes(rest[1:3]))

    def _count(self, bits: _Bits) -> int | None:
        kind, layer, level = bits.take(7), bits.take(6), bits.take(3) - 1
        if kind > 21 or layer or not bits.take():  # Only a picture's first slice is asked.
            return None
        bits.take(kind >= 16)
        sequence, (extra_bits, output_bits) = self._settings(bits.number())
        bits.take(extra_bits)
        bits.number()  # The type.
        bits.take(output_bits + sequence.plane_bits)
        low = 0 if kind in (19, 20) else bits.take(sequence.count_bits)
        if 16 <= kind <= 20 or not self._sequence:  # BLA and IDR pictures begin anew.
            self._sequence, self._anchor = self._sequence + 1, low
        count = self._whole_count(low, sequence.count_bits)
        # Leading pictures and those that nothing refers to may be dropped, so they are no anchor.
        if not level and (kind >= 16 or kind in (1, 3, 5)):
            self._anchor = count
        return count

    def _learn(self, bits: _Bits) -> None:
        kind, layer = bits.take(7), bits.take(9) >> 3
        if kind == 33 and not layer:
            self._learn_sequence(bits)
        elif kind == 34 and not layer:
            number, sequence, output_bits = bits.number(), bits.number(), bits.take(2) & 1
            self._pictures[number] = sequence, bits.take(3), output_bits

    def _learn_sequence(self, bits: _Bits) -> None:
        sublayers = bits.take(8) >> 1 & 7
        bits.take(96)  # The profile and level, and then those of the sublayers.
        sizes = [88 * bits.take() + 8 * bits.take() for _ in range(8 if sublayers else 0)]
        bits.take(sum(sizes[:sublayers]))
        number = bits.number()
        plane_bits = 2 * bits.take() if bits.number() == 3 else 0
        bits.skip_numbers(2)  # The size.
        if bits.take():
            bits.skip_numbers(4)  # The cropping.
        bits.skip_numbers(2)  # The bit depths.
        self._sequences[number] = _Sequence(bits.number() + 4, plane_bits)
        # Three limits for each sublayer, or for the highest alone. The delay is the second.
        bits.skip_numbers(3 * sublayers * bits.take() + 1)
        self.delay = bits.number()


class _MPEG4Order(PictureOrder):
    """B-frames come in order, and are shown before the latest picture of another type."""

    def _configure(self, parameters: bytes) -> None:
        self._b_frames = 0
        if layer := re.search(rb"\x00\x00\x01[\x20-\x2f](..)", parameters, re.DOTALL):
            is_simple_profile = int.from_bytes(layer[1]) >> 7 & 255 == 1
            self.delay = 0 if is_simple_profile else 1

    def place(self, read: Read, begin: int, end: int) -> _DisplayPlace:
        head = bytes(read(begin, min(end, begin + _MAX_PARAMETER_BYTES)))
        if _Bits(head.partition(b"\0\0\1\xb6")[2][:1]).take(2) == 2:
            self._b_frames += 1
            return self._sequence - 1, self._b_frames
        self._sequence += 1
        return self._sequence, 0


ORDERS: dict[str, Callable[[bytes], PictureOrder]] = {
    "h264": _H264Order,
    "hevc": _HEVCOrder,
    "mpeg4": _MPEG4Order,
}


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
    places: list[_DisplayPlace] = []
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
