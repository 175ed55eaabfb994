"""From the tracks of a bag to the arrays of its episodes."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError, listing
from jaxtraj._containers.bags.definitions import fields_of
from jaxtraj._containers.bags.scan import BagScan
from jaxtraj._episodes.synchronize import SECOND, Picks, Timeline, seconds
from jaxtraj._formats.rosbag.fields import named_numbers, value_at
from jaxtraj._formats.rosbag.tracks import Track, stored_messages

# A joint has gone missing if its topic goes on without it for this long, and for so many periods.
_MISSING_TIME, _MISSING_PERIODS = SECOND // 2, 10
_MARKS = {"start": True, "stop": False, "end": False}


@dataclasses.dataclass(eq=False)
class Strand:
    """Dimensions of a leaf that always come in one message.

    Attributes:
        rows: Those of the track that have them.
        joints: Their names, if they go by name.
        picks: For each episode.
        values: For each episode.
    """

    track: Track
    line: Timeline
    rows: np.ndarray
    joints: tuple[str, ...] | None = None
    picks: list[Picks] = dataclasses.field(default_factory=list)
    values: list[np.ndarray] = dataclasses.field(default_factory=list)

    def needed(self) -> np.ndarray:
        """Which of its messages the picks take."""
        own = (
            p.rows if p.edges is None else np.arange(p.edges[0], p.edges[-1]) for p in self.picks
        )
        return np.unique(np.concatenate([[0], *own]))


def strands_of(track: Track, is_action: bool, joints: Sequence[str]) -> list[Strand]:
    """A strand for each run of these joints that come together; without any, one for the field."""
    if not joints:
        return [Strand(track, *track.timeline(is_action))]
    if absent := [name for name in joints if name not in track.joints]:
        raise FormatError(
            f"{track.label} never has the joint {listing(absent)}, from {seconds(track.times[0])} "
            f"to {seconds(track.times[-1])}. It has {listing(track.joints, 40)}. Choose among "
            "those with 'names'."
        )
    strands = []
    for _, run in itertools.groupby(joints, lambda name: [name in s for s in track.joint_sets]):
        names = tuple(run)
        line, rows = track.timeline(is_action, names[0])
        silence = track.times.max() - line.times[-1]
        if silence > max(_MISSING_TIME, _MISSING_PERIODS * line.period, line.limit):
            raise FormatError(
                f"{line.label} goes missing at {seconds(line.times[-1])}, {seconds(silence)} "
                "before the topic ends. Leave it out with 'names'; or give 'take': 'latest' if it "
                "is published on change."
            )
        strands.append(Strand(track, line, rows, names))
    return strands


def read_values(scan: BagScan, strands: Sequence[Strand]) -> None:
    """Fills in the `values` of those that are no cameras."""
    strands = [strand for strand in strands if strand.track.layout is None]
    needed = [strand.needed() for strand in strands]
    rows = [strand.rows[own] for strand, own in zip(strands, needed)]
    found: list[list[Any]] = [[None] * len(own) for own in needed]
    wanted = [(strand.track, own) for strand, own in zip(strands, rows)]
    for number, place, stored in stored_messages(scan, wanted):
        strand = strands[number]
        found[number][place] = strand.track.value(rows[number].item(place), stored, strand.joints)
    for strand, own, values in zip(strands, needed, found):
        table = _stacked(strand, own, values)
        for picks in strand.picks:
            if picks.edges is None:
                strand.values.append(table[own.searchsorted(picks.rows)])
                continue
            sums = np.zeros((len(picks.rows), *table.shape[1:]), table[:0].sum().dtype)
            steps = np.repeat(np.arange(len(sums)), np.diff(picks.edges))
            np.add.at(sums, steps, table[own.searchsorted(picks.edges[0]) :][: len(steps)])
            strand.values.append(sums)


def _stacked(strand: Strand, rows: np.ndarray, values: list[Any]) -> np.ndarray:
    field = ".".join(strand.track.field)
    for row, value in zip(rows.tolist(), values):
        if isinstance(value, str) or not value.size or value.shape != values[0].shape:
            has = "no" if isinstance(value, str) else value.size
            first = f", where the first has {values[0].size}" if row else ""
            raise FormatError(
                f"{strand.line.label} at {seconds(strand.line.times[row])}: its field {field!r} "
                f"has {has} numbers{first}. Give a 'field' that always has as many."
            )
    return np.stack(values)


def dimensions(strands: Sequence[Strand]) -> list[str] | None:
    """The names of a leaf's dimensions, if it is a vector of which any has one."""
    names: list[tuple[Track, str]] = []
    is_named = False
    for strand in strands:
        track = strand.track
        if track.layout is not None:
            return None
        own: Sequence[str] | None = strand.joints or track.source.names
        if fields_of(value := value_at(track.first, track.field)):
            stored = [name for name, _ in named_numbers(value)]
            if any(new != old and new in stored for new, old in zip(own or (), stored)):
                raise ValueError(
                    f"{track.label} has the fields {listing(stored)}, which 'names' does not pick "
                    "or order. Give a list of them as 'field'."
                )
            own = own or stored
        width = strand.values[0][0].size
        if own is not None and len(own) != width:
            raise FormatError(
                f"{track.label} does not name its {width} numbers, so 'names' must name them all, "
                f"not {len(own)}. To pick some, give fields such as 'data.0'."
            )
        is_named |= own is not None
        whole = ".".join((track.source.topic, *track.field))
        names += [(track, name) for name in own or [f"{whole}.{n}" for n in range(width)]]
    # Two arms, or the positions and velocities of one, have the same names.
    for label in (
        lambda track, name: name,
        lambda track, name: ".".join((*track.field, name)),
        lambda track, name: ".".join((track.source.topic, *track.field, name)),
    ):
        if len(set(labels := [label(*pair) for pair in names])) == len(names):
            break
    return labels if is_named else None


def array_of(scan: BagScan, strands: Sequence[Strand], episode: int) -> Array | FormatError:
    first = strands[0]
    if any(strand.track.layout for strand in strands):
        if len(strands) > 1 or first.line.take == "sum":
            raise ValueError(f"A camera cannot be summed or part of a vector: {first.line.label}.")
        try:
            return first.track.frames(first.rows[first.picks[episode].rows])
        except FormatError as error:
            return FormatError(f"{first.line.label}: {error}")
    values = [strand.values[episode] for strand in strands]
    return MemoryArray(np.column_stack(values) if len(values) > 1 else values[0], tuple(scan.files))


def all_values(scan: BagScan, track: Track) -> list[Any]:
    values = [None] * len(track.times)
    for _, row, stored in stored_messages(scan, [(track, np.arange(len(values)))]):
        values[row] = track.value(row, stored)
    return values


def marked_windows(scan: BagScan, track: Track) -> list[tuple[int, int]]:
    """The start and stop of each episode. One that is never stopped lasts to the end."""
    line = Timeline(track.label, track.times, take="latest")
    edges: list[int] = []
    for time, value in zip(line.times.tolist(), all_values(scan, track)):
        is_running, is_text = len(edges) % 2 == 1, isinstance(value, str)
        if is_text:
            runs = _MARKS.get(value.strip().lower())
        else:
            runs = bool(value.item()) if value.size == 1 and value.item() in (0, 1) else None
        if runs is None or (is_text and runs and is_running):
            raise FormatError(
                f"{track.label} at {seconds(time)}: the mark {value!r:.40} is out of place. Marks "
                "are true and false, 1 and 0, or 'start' and 'stop' in turn."
            )
        if runs != is_running:
            edges.append(time)
    if not edges:
        raise FormatError(f"{track.label} never starts an episode. Leave out 'episodes'.")
    return list(zip(edges[::2], [*edges[1::2], 2**62]))
