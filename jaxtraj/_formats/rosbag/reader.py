"""A bag as episodes: the chosen topics, on one clock."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Arrays
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.errors import FormatError, counted, listing
from jaxtraj._base.paths import Wants, moved
from jaxtraj._containers.bags.scan import BagScan
from jaxtraj._episodes.kinds import is_action_path
from jaxtraj._episodes.synchronize import SECOND, Timeline, seconds, ticks_of, usual_rate
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    Listing,
    Probe,
    Reader,
    with_standard_keys,
)
from jaxtraj._formats.rosbag import columns
from jaxtraj._formats.rosbag.bag import bag_name, companions_of, is_bag, scan_bag
from jaxtraj._formats.rosbag.columns import Strand
from jaxtraj._formats.rosbag.options import OPTION_NAMES, TopicSource, bag_options
from jaxtraj._formats.rosbag.overview import NoTopics, overview
from jaxtraj._formats.rosbag.tracks import Track
from jaxtraj._io.locations import Location

_RATE_TOLERANCE = 0.1
# `check` tells of a stream that falls so many steps behind, and `load` if this share is not valid.
_STALE_STEPS, _ALARMING_SHARE = 1.5, 0.25


@dataclasses.dataclass
class _Agreed:
    """What the first bag of a load settles for the others, which are then read only if chosen.

    Attributes:
        joints: Of each source that has no `names`.
    """

    joints: dict[TopicSource, list[str]]
    info: dict[str, Any]


class RosbagReader(Reader):
    format = "rosbag"
    option_names = OPTION_NAMES

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        return is_bag(probe)

    @classmethod
    def companions(cls, found: Sequence[Location]) -> Mapping[str, Sequence[Location]]:
        return companions_of(found)

    def listing(self) -> Listing:
        self._asked = bag_options(self.options.options)
        if not self._asked.leaves:
            raise NoTopics(overview(self.location, self.options, self._asked.definitions))
        self._episodes: dict[str, Contents] | None = None
        names = [bag_name(self.location)]
        if self._asked.episodes or RosbagReader not in self.options.shared:
            self._episodes = self._read()
            names = list(self._episodes)
        entries = [Entry(name, self.path) for name in names]
        return Listing(entries, dict(self.options.shared[RosbagReader].info), terminal_roots=())

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        self._episodes = self._episodes or self._read()
        return self._episodes[entry.name]

    def _read(self) -> dict[str, Contents]:
        asked, agreed = self._asked, self.options.shared.get(RosbagReader)
        scan, tracks = self._scan()
        joints = self._joints(tracks, agreed)
        leaves: dict[str, list[Strand]] = {}
        for path, sources in asked.leaves.items():
            acts = is_action_path(
                moved(path, {old: new for new, old in self.options.rename.items()})
            )
            own = (columns.strands_of(tracks[source], acts, joints[source]) for source in sources)
            leaves[path] = [strand for strands in own for strand in strands]
        strands = [strand for own in leaves.values() for strand in own]
        rate = asked.fps or leaves[str(asked.clock)][0].line

        windows: Sequence[Any] = [None]
        if asked.episodes:
            windows = columns.marked_windows(scan, tracks[asked.episodes])
        steps = [ticks_of([strand.line for strand in strands], rate, own) for own in windows]
        name = bag_name(self.location)
        names = [f"{name}_{n}" for n in range(len(steps))] if asked.episodes else [name]
        filled = {name: own for name, own in zip(names, steps) if len(own[0])}
        if not filled:
            raise FormatError("its streams never overlap within an episode. Check the marks.")
        if not asked.episodes:
            self._note_loss([strand.line for strand in strands], steps[0][0])
        for strand in strands:
            strand.picks = [strand.line.pick(*own) for own in filled.values()]
        columns.read_values(scan, strands)

        dimensions = {path: columns.dimensions(own) for path, own in leaves.items()}
        info = {
            "fps": self._fps(rate, agreed),
            "names": {
                path: own for path, own in dimensions.items() if own and _is_vector(leaves[path])
            },
        }
        self.options.shared.setdefault(RosbagReader, _Agreed(joints, info))
        for error in scan.cut_off[-1:]:
            cause = str(error).partition(": ")[2].partition(". ")[0]
            self.notice("unfinished", f"{cause}. Its whole messages were loaded.")

        episodes = {name: Contents(0, {}) for name in names}
        texts = self._tasks(scan, tracks[asked.task]) if asked.task else None
        for number, (name, (ticks, step)) in enumerate(filled.items()):
            arrays: Arrays = {p: columns.array_of(scan, own, number) for p, own in leaves.items()}
            is_valid = np.logical_and.reduce([strand.picks[number].valid for strand in strands])
            if isinstance(rate, Timeline):
                is_valid &= np.isin(ticks, rate.times)
            arrays["step_valid"] = MemoryArray(is_valid, tuple(scan.files))
            ages = {p: self._note_ages(name, p, own, number, step) for p, own in leaves.items()}
            meta = with_standard_keys(scan.metadata) | {
                "start_time": int(ticks[0]),
                "staleness": ages,
            }
            tasks = None
            if texts is not None:
                rows = texts[0].searchsorted(ticks, "right") - 1
                tasks = [texts[1][row] for row in rows.clip(0).tolist()]
            episodes[name] = Contents(len(ticks), arrays, meta, tasks)
        return episodes

    def _scan(self) -> tuple[BagScan, dict[TopicSource, Track]]:
        asked = self._asked
        sources = [source for own in asked.leaves.values() for source in own]
        sources += filter(None, (asked.episodes, asked.task))
        scan, tracks = scan_bag(
            self.location,
            self.options,
            asked.definitions,
            lambda topic: [source for source in sources if source.topic == topic],
        )
        for source in sources:
            if source not in tracks:
                known = sorted({channel.topic for channel in scan.channels})
                raise FormatError(
                    f"it has no topic {source.topic!r}, but {listing(known, 30)}. Choose among "
                    "those, or leave the bag out with on_error='skip'."
                )
            if tracks[source].first is None:
                times = [own.times[[0, -1]] for own in tracks.values() if len(own.times)]
                span = (
                    f" from {seconds(np.min(times))} to {seconds(np.max(times))}" if times else ""
                )
                raise FormatError(
                    f"topic {source.topic!r} is empty: it has no messages{span}. Leave it out of "
                    "'topics', or leave the bag out with on_error='skip'."
                )
        return scan, tracks

    def _joints(
        self, tracks: Mapping[TopicSource, Track], agreed: _Agreed | None
    ) -> dict[TopicSource, list[str]]:
        """Without `names`, they are in the order in which they first appear, in any of the topics.

        So the dimensions of a state and of an action mean the same, however each was published.
        """
        sources = [source for own in self._asked.leaves.values() for source in own]
        order = [name for source in sources for name in source.names or tracks[source].joints]
        joints = {}
        for source in sources:
            found = sorted(tracks[source].joints, key=lambda n: order.index(n) if n in order else 0)
            joints[source] = list(source.names) if found and source.names else found
            if agreed is not None:
                if set(joints[source]) != set(first := agreed.joints[source]):
                    raise FormatError(
                        f"topic {source.topic!r} has the joints {listing(found, 40)} from "
                        f"{seconds(tracks[source].times[0])} on, where the first bag has "
                        f"{listing(first, 40)}. Choose with 'names'."
                    )
                joints[source] = first
        return joints

    def _fps(self, rate: float | Timeline, agreed: _Agreed | None) -> float:
        if not isinstance(rate, Timeline):
            return rate
        if (fps := usual_rate(np.unique(rate.times))) is None:
            raise FormatError(f"{rate.label} has one time only, so it cannot be the 'clock'.")
        if agreed and abs(fps / agreed.info["fps"] - 1) > _RATE_TOLERANCE:
            raise FormatError(
                f"{rate.label} has {fps:.3g} messages a second, where the first bag's has "
                f"{agreed.info['fps']}. Give 'fps' in the place of 'clock'."
            )
        return round(fps) if abs(round(fps) / fps - 1) < 0.02 else round(fps, 2)

    def _tasks(self, scan: BagScan, track: Track) -> tuple[np.ndarray, list[str]]:
        texts = columns.all_values(scan, track)
        if not all(isinstance(text, str) for text in texts):
            raise FormatError(f"{track.label} holds no text. Give 'task' a 'field' that does.")
        return Timeline(track.label, track.times, take="latest").times, texts

    def _note_loss(self, lines: Sequence[Timeline], ticks: np.ndarray) -> None:
        """A camera that died early ends the episode, which must not go unseen."""
        spans = {line: int(np.ptp(line.times)) for line in lines if not line.holds}
        longest = max(spans.values(), default=0)
        lost = longest - int(np.ptp(ticks))
        if lost > max(SECOND, _ALARMING_SHARE * longest):
            shortest = min(spans, key=spans.__getitem__)
            self.notice(
                "short-overlap",
                f"its topics overlap for only {seconds(longest - lost)} of {seconds(longest)}, so "
                f"the rest is left out. The shortest is {shortest.label}, from "
                f"{seconds(shortest.times[0])} to {seconds(shortest.times[-1])}. If it is "
                "published on change, give it 'take': 'latest'.",
            )

    def _note_ages(
        self, episode: str, path: str, strands: Sequence[Strand], number: int, step: int
    ) -> float:
        """Tells `check` of a leaf's dropouts. Returns its greatest age in seconds."""
        where: dict[str, Any] = {"episode": episode, "key": path}
        for strand in strands:
            line, picks = strand.line, strand.picks[number]
            if line.holds:
                continue
            near = line.times[max(0, picks.rows[0] - line.is_action) : picks.rows[-1] + 2]
            gaps, lost = np.diff(near), np.count_nonzero(~picks.valid)
            if (count := int(np.count_nonzero(gaps > line.limit))) or lost:
                message = (
                    f"{line.label} has {counted(count, 'dropout')}, the longest of "
                    f"{seconds(gaps.max())} from {seconds(near[gaps.argmax()])}, where its usual "
                    f"period is {line.period / 1e6:.3g} ms. Of {len(picks.valid):,} steps, "
                    f"{lost:,} are not valid for it. 'max_age' sets what is tolerated."
                )
                is_alarming = lost > _ALARMING_SHARE * len(picks.valid)
                self.notice("many-invalid" if is_alarming else "dropout", message, **where)
        periodic = [strand for strand in strands if not strand.line.holds]
        worst = max(periodic or strands, key=lambda strand: strand.picks[number].ages.max())
        ages = worst.picks[number].ages
        if periodic and ages.max() > _STALE_STEPS * step:
            message = (
                f"{worst.line.label} is usually {np.median(ages) / 1e6:.1f} ms from its tick, and "
                f"at worst {ages.max() / 1e6:.1f} ms, at step {ages.argmax():,}. A step is "
                f"{step / 1e6:.1f} ms."
            )
            self.notice("stale", message, **where)
        return int(ages.max()) / SECOND


def _is_vector(strands: Sequence[Strand]) -> bool:
    return len(strands) > 1 or strands[0].values[0].ndim == 2
