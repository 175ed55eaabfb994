"""What a pass over a bag keeps of one source: when each message came, and where it lies.

No value is kept. Cameras stay in the file, and of other topics only the chosen messages are read
afterwards, which at 500 messages a second are few.
"""

import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._base.errors import FormatError, listing
from jaxtraj._containers.bags import cameras
from jaxtraj._containers.bags.definitions import Definitions, deserializer, fields_of
from jaxtraj._containers.bags.scan import BagScan
from jaxtraj._episodes.synchronize import SECOND, Timeline, seconds, usual_period
from jaxtraj._formats.rosbag import fields
from jaxtraj._formats.rosbag.options import TopicSource

# The columns of `Track.table`. The tag is a message's set of joints, or whether it is a key frame.
_TIME, _CHANNEL, _TAG, _PLACE = 0, 1, 2, slice(3, 6)
_READ_AT_ONCE, _MAX_NAMES = 1024, 2000
# A stamp that moves this far against the recorder's clock has jumped.
_MAX_SLIP = 5 * SECOND


class Track:
    """The messages of one source, in the order of the bag.

    Attributes:
        first: The first message, which tells what kind of source it is.
        layout: Set for a camera.
        joint_sets: The sets of joints that messages have, each in the order of its first, by tag.
    """

    def __init__(self, source: TopicSource, scan: BagScan, definitions: Definitions) -> None:
        self.source, self.label = source, f"topic {source.topic!r}"
        self.first: Any = None
        self.field: fields.FieldPath = ()
        self.layout: cameras.CameraLayout | None = None
        self.joint_sets: list[tuple[str, ...]] = []
        self._scan, self._definitions = scan, definitions
        self._rows, self._frames = array.array("q"), array.array("q")
        self._decoders: dict[int, Any] = {}
        self._tags: dict[frozenset[str], int] = {}
        self._known_names: dict[int, tuple[int, bytes, int]] = {}
        self._names_field: fields.FieldPath | None = None
        self._stamp_field: fields.FieldPath | None = None
        self._parameters = b""
        self._latency: int | None = None
        self._is_camera = self._needs_all = self._goes_by_name = False

    # During the pass.

    def add(self, channel: int, time: int, stored: Any, block: int, start: int) -> None:
        try:
            data, message, tag = self._scan.unwrapped(channel, stored), None, 0
            if self._needs_all or self.first is None:
                message = self._deserialize(channel, data)
                if self.first is None:
                    self._begin(message)
            if self._goes_by_name:
                tag = self._joints_tag(channel, data)
            elif self._is_camera and (tag := self._note_frame(message, data, time)) < 0:
                return
            stamp = self._stamp(message, time) if self.source.time == "header" else time
        except FormatError as error:
            raise self._at(time, error) from None
        self._rows.extend((stamp, channel, tag, block, start, len(stored)))

    def _begin(self, message: Any) -> None:
        source = self.source
        self._is_camera = source.field in (None, ("data",)) and _has_frame(_values(message))
        self.field = fields.usual_field(message) if source.field is None else source.field
        if not self._is_camera:
            self._names_field, self._goes_by_name = fields.names_field(message, self.field)
        self._stamp_field = fields.stamp_field(message)
        self._needs_all = self._is_camera or source.time == "header"
        self.first = message

    def _deserialize(self, channel: int, data: bytes) -> Any:
        if channel not in self._decoders:
            self._decoders[channel] = deserializer(self._scan.channels[channel], self._definitions)
        return self._decoders[channel](data)

    def _own_stamp(self, message: Any) -> int | None:
        return fields.nanoseconds(self._stamp_field and fields.find(message, self._stamp_field))

    def _stamp(self, message: Any, received: int) -> int:
        if (stamp := self._own_stamp(message)) is None:
            raise FormatError("it has no stamp. Leave out 'time': 'header'.")
        slip = 0 if self._latency is None else abs(received - stamp - self._latency)
        # A latched message is older than its recording.
        if slip > _MAX_SLIP and self.source.take != "latest":
            before = self._rows[-6]
            raise FormatError(
                f"the clock of its stamps {'runs backwards' if stamp < before else 'jumps'}, from "
                f"{seconds(before)} to {seconds(stamp)}. Leave out 'time': 'header'."
            )
        self._latency = received - stamp
        return stamp

    def _joints_tag(self, channel: int, data: bytes) -> int:
        """A message that is as long as an earlier one, with the same bytes from its first name to
        its last, has the same joints. That spares deserialising nearly all."""
        known = self._known_names.get(len(data))
        if known is not None and data.startswith(known[1], known[0]):
            return known[2]
        names, _ = self._joints(self._deserialize(channel, data))
        tag = self._tags.setdefault(frozenset(names), len(self._tags))
        if tag == len(self.joint_sets):
            if sum(map(len, self.joint_sets)) + len(names) > _MAX_NAMES:
                raise FormatError(f"its messages name over {_MAX_NAMES:,} joints. Leave it out.")
            self.joint_sets.append(names)
        if names:
            last = names[-1].encode()
            start, stop = max(0, data.find(names[0].encode()) - 1), data.rfind(last) + len(last) + 1
            self._known_names[len(data)] = start, data[start:stop], tag
        return tag

    def _joints(self, message: Any) -> tuple[tuple[str, ...], np.ndarray]:
        """A message that leaves the field empty has no joints."""
        values = fields.numbers_in(fields.value_at(message, self.field))
        names = tuple(fields.value_at(message, self._names_field or ())) if values.size else ()
        if names and not values.shape == (len(names),) == (len(set(names)),):
            raise FormatError(
                f"it has {values.size} values for the joints {listing(names)}. Give a 'field' "
                "that has one for each."
            )
        return names, values

    def _note_frame(self, message: Any, data: bytes, time: int) -> int:
        """Returns the tag, which is negative for a message that has no frame."""
        if not _has_frame(own := _values(message)):
            raise FormatError("it holds no frame, as the first did. Leave it out.")
        payload, skip, tag, header = bytes(own["data"]), 0, 0, 0
        if "format" in own:
            layout, skip = cameras.compressed_layout(own["format"], payload)
        else:
            raw = own["height"], own["width"], own["step"], bool(np.any(own.get("is_bigendian")))
            layout = cameras.CameraLayout(own["encoding"], raw)
        if len(payload) <= skip:
            return -1
        if self.layout not in (None, layout):
            raise FormatError(f"its frames change from {self.layout} to {layout}. Leave it out.")
        self.layout = layout
        if codec := layout.codec:
            start, is_key, header = cameras.picture_in(codec, payload) or (None, False, 0)
            if not self._rows and (start is None or is_key):
                self._parameters = self._parameters[-4096:] + payload[:start][:4096]
            if start is None or not (is_key or self._rows):
                return -1
            tag = int(is_key)
        # Wherever these bytes are in the message, they are the frame.
        start = data.find(payload[:32])
        start = start if data.startswith(payload, start) else data.rfind(payload)
        if start < 0:
            raise FormatError("its frame is not stored as bytes. Leave it out.")
        stamp = codec and self._own_stamp(message)
        self._frames.extend((start + skip, len(payload) - skip, stamp or time, header))
        return tag

    def _at(self, time: int, error: FormatError) -> FormatError:
        return FormatError(f"{self.label} at {seconds(time)}: {error}")

    # After it.

    @property
    def table(self) -> np.ndarray:
        return np.frombuffer(self._rows, np.int64).reshape(-1, 6)

    @property
    def _frame_table(self) -> np.ndarray:
        """Each frame's start and size in its message; and for video, its stamp and header."""
        return np.frombuffer(self._frames, np.int64).reshape(-1, 4)

    @property
    def times(self) -> np.ndarray:
        return self.table[:, _TIME]

    @property
    def joints(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.joint_sets for name in names))

    def timeline(self, is_action: bool, joint: str | None = None) -> tuple[Timeline, np.ndarray]:
        """Of the messages that have this joint, or of all that can be decoded. With their rows."""
        label, rows, source = self.label, np.arange(len(self.table)), self.source
        if joint is not None:
            label = f"joint {joint!r} of {label}"
            tags = [tag for tag, names in enumerate(self.joint_sets) if joint in names]
            rows = rows[np.isin(self.table[:, _TAG], tags)]
        elif self.layout and self.layout.codec:
            if not len(rows):
                raise FormatError(f"{label} has no key frame, so none decodes. Leave it out.")
            stamps, headers = self._frame_table[:, 2:].T
            periods = np.diff(stamps, prepend=stamps[0]) / max(1, usual_period(stamps))
            rows = rows[cameras.intact_pictures(periods, self.table[:, _TAG] == 1, headers)]
        return Timeline(label, self.times[rows], is_action, source.take, source.max_age), rows

    def frames(self, rows: np.ndarray) -> Array:
        assert self.layout is not None
        strings = self._scan.strings(self.table[:, _PLACE], self._frame_table[:, :2])
        if (codec := self.layout.codec) is None:
            return cameras.frames_of(self.layout, strings.only(rows))
        keys = np.flatnonzero(self.table[:, _TAG])
        keys = keys[(keys >= keys[keys <= rows[0]][-1]) & (keys <= rows[-1])]
        packets = strings.only(slice(keys[0], rows[-1] + 1))
        size = cameras.video_size(codec, self._parameters, strings.only(slice(keys[0], None)))
        first = keys[0]
        return cameras.BagVideo(packets, keys - first, rows - first, codec, self._parameters, size)

    def value(self, row: int, stored: Any, joints: tuple[str, ...] | None = None) -> Any:
        """Of a message: the numbers of these joints, or else of the field, or its text."""
        channel = self._rows[6 * row + _CHANNEL]
        try:
            message = self._deserialize(channel, bytes(stored))
            if joints is None:
                self._require_one_order(message)
                value = fields.value_at(message, self.field)
                return value if isinstance(value, str) else fields.numbers_in(value)
            names, values = self._joints(message)
            if not set(joints) <= set(names):
                raise FormatError(f"it has no value for {listing(joints)}. Give another 'field'.")
            return values if names == joints else values[[names.index(name) for name in joints]]
        except FormatError as error:
            raise self._at(self._rows[6 * row], error) from None

    def _require_one_order(self, message: Any) -> None:
        """Numbers whose names do not fit them go by position, which must then keep its meaning."""
        if self._names_field is None or self._goes_by_name:
            return
        first, own = ([*fields.value_at(m, self._names_field)] for m in (self.first, message))
        given = self.source.names or ()
        is_reordered = any(new in own and own[n : n + 1] != [new] for n, new in enumerate(given))
        if own != first or is_reordered:
            raise FormatError(
                f"its first message has not one value for each of its names, {listing(first)}, so "
                f"they cannot be matched with {listing(given if own == first else own)}. If each "
                f"place keeps its meaning, give fields such as '{'.'.join(self.field)}.0'."
            )


def _values(message: Any) -> dict[str, Any]:
    return {name: getattr(message, field) for name, field in (fields_of(message) or {}).items()}


def _has_frame(values: dict[str, Any]) -> bool:
    """By its fields, which the images and videos of ROS and of Foxglove share."""
    data = values.get("data")
    if not (isinstance(data, bytes) or getattr(data, "itemsize", 0) == 1):
        return False
    kinds = {"encoding": str, "height": int, "width": int, "step": int}
    kinds = {"format": str} if "format" in values else kinds
    return all(isinstance(values.get(name), kind) for name, kind in kinds.items())


def stored_messages(
    scan: BagScan, wanted: Iterable[tuple[Track, np.ndarray]]
) -> Iterator[tuple[int, int, Any]]:
    """For rows of several tracks: the number of its pair, its place in there, and its bytes.

    They come in the order of the bag, so that each chunk is decompressed once for all.
    """
    places = [track.table[rows, _PLACE] for track, rows in wanted]
    if not places:
        return
    pairs = np.repeat(np.arange(len(places)), list(map(len, places)))
    positions = np.concatenate([np.arange(len(own)) for own in places])
    joined = np.concatenate(places)
    order = np.lexsort((joined[:, 1], joined[:, 0]))
    strings = scan.strings(joined[order])
    start = 0
    while start < len(order):
        # Few blocks at a time, since each may be large.
        blocks = strings.places[start : start + _READ_AT_ONCE, 0]
        stop = start + int(blocks.searchsorted(blocks[0] + 16))
        own = order[start:stop]
        yield from zip(
            pairs[own].tolist(), positions[own].tolist(), strings.take(np.arange(start, stop))
        )
        start = stop
