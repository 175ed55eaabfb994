"""Which part of which video the list of episodes gives to each episode, for one camera.

LeRobot trusts the list, so a faulty merge that points two episodes at the same frames trains on
wrong images without a word. All records are therefore compared, chosen or not, and as arrays,
since there may be 100,000.
"""

from collections.abc import Sequence

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._containers.video.arrays import Clip
from jaxtraj._containers.video.surplus import Sharing
from jaxtraj._formats.lerobot.layout import Layout, as_number, bad_record
from jaxtraj._formats.lerobot.listing import Listed

_FIELDS = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


class Clips:
    """The clips of a v3 dataset, whose videos hold several episodes. Times are in seconds.

    Args:
        is_whole: Whether the list has every episode, so that no other can end a video.

    Attributes:
        sharing: For each video, by its name.
    """

    def __init__(
        self, layout: Layout, episodes: Sequence[Listed], key: str, fps: float, is_whole: bool
    ) -> None:
        self._layout, self._episodes, self._key, self._fps = layout, episodes, key, fps
        fields = np.array([_numbers(episodes, f"videos/{key}/{field}") for field in _FIELDS])
        lengths = np.array([episode.length for episode in episodes], float)
        is_valid = (np.isfinite(fields) & (fields >= 0)).all(0) & (lengths != 0)
        is_valid &= ((fields[:2] == np.floor(fields[:2])) & (fields[:2] < 2**31)).all(0)
        rows = np.flatnonzero(is_valid)
        is_whole = is_whole and bool((is_valid | (lengths == 0)).all())
        self._names, files = self._files(fields[:2, rows].astype(np.int64))
        order = np.lexsort((fields[2, rows], files))
        rows, files = rows[order], files[order]
        begins, ends, lengths = fields[2, rows], fields[3, rows], lengths[rows]
        is_last = np.diff(files, append=-1) != 0
        limits = np.where(is_last, np.inf, np.roll(begins, -1))
        half = 0.5 / fps

        # Some converters give the last frame's own time as the end. A single such clip among
        # others is more likely a short one.
        is_one_short = (np.abs(begins + (lengths - 1) / fps - ends) < half) & (ends < limits - half)
        is_inclusive = np.bincount(files, ~is_one_short)[files] == 0
        ends = ends + is_inclusive / fps

        # An end that is merely too late claims no frame that a step would get.
        self._rivals = _overlaps(files, begins, np.fmin(ends, begins + lengths / fps) - half)
        follows_gap = begins > np.where(np.roll(is_last, 1), 0, np.roll(ends, 1)) + half
        by_file = zip(
            self._names,
            np.bincount(files).tolist(),
            np.nan_to_num(np.bincount(files, lengths)).tolist(),
            np.fmin(ends, begins + lengths / fps)[is_last].tolist(),
            ends[is_last].tolist(),
            np.bincount(files, follows_gap).tolist(),
        )
        self.sharing = {}
        for name, clips, steps, needed, end, gaps in by_file:
            end = end if is_whole and not gaps else None
            self.sharing[name] = Sharing(fps, clips, int(steps), needed, end, clips == len(rows))
        self._rows, self._file_of = rows, files
        self._times = np.stack([begins, np.minimum(ends, limits), limits], axis=1)
        self._positions = np.full(len(episodes), -1)
        self._positions[rows] = np.arange(len(rows))

    def clip(self, episode: Listed, times: np.ndarray | None) -> tuple[str, Clip]:
        """The name of the episode's video, and its part of it."""
        position = self._position(episode)
        name = self._names[self._file_of[position]]
        begin, end, limit = self._times[position].tolist()
        if (rival := self._rivals[position]) >= 0:
            raise FormatError(
                f"{episode.source.path} gives {episode.name!r} and "
                f"{self._episodes[self._rows[rival]].name!r} the same frames of "
                f"{(self._layout.root / name).path}, from {max(begin, self._times[rival, 0]):.3f} "
                "s on, so at least one would get the other's images. A faulty merge does this. "
                "Merge the dataset again, or leave both out with on_error='skip'."
            )
        return name, Clip(begin, end, self._fps, times, None if limit == np.inf else limit)

    def table(self, episodes: Sequence[Listed]) -> tuple[list[str | None], np.ndarray]:
        """`clip` for many: each one's video, `None` where it would raise, and its three times."""
        positions = self._positions[[episode.position for episode in episodes]]
        if not len(self._rows):
            return [None] * len(episodes), np.zeros((len(episodes), 3))
        files = np.where(
            (positions < 0) | (self._rivals[positions] >= 0), -1, self._file_of[positions]
        )
        names = [*self._names, None]
        return [names[file] for file in files.tolist()], self._times[positions]

    def _position(self, episode: Listed) -> int:
        if (position := int(self._positions[episode.position])) >= 0:
            return position
        self._layout.name_of(episode.number, episode.record, self._key)  # Raises for its fields.
        names = [f"videos/{self._key}/{field}" for field in _FIELDS]
        values = {name: as_number(episode.record.get(name)) for name in names}
        bad = (name for name, value in values.items() if value is None or not 0 <= value < 2**31)
        raise bad_record(episode.record, next(bad, names[0]))

    def _files(self, numbers: np.ndarray) -> tuple[list[str], np.ndarray]:
        """The videos' names, and which is each clip's. A template may give two pairs one name."""
        pairs, pair_of = np.unique(numbers[0] << 31 | numbers[1], return_inverse=True)
        names: dict[str, int] = {}
        files = [
            names.setdefault(
                self._layout.numbered_name(self._key, *divmod(pair, 2**31)), len(names)
            )
            for pair in pairs.tolist()
        ]
        return list(names), np.array(files, np.int64)[pair_of]


def _numbers(episodes: Sequence[Listed], field: str) -> np.ndarray:
    """NaN for what is no number."""
    values = [episode.record.get(field) for episode in episodes]
    if not set(map(type, values)) <= {int, float}:
        values = [as_number(value) for value in values]
    return np.array(values, float)


def _overlaps(files: np.ndarray, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For spans sorted by file and beginning, one that each overlaps; -1 where there is none."""
    # Ranks by file and end rise from file to file, so one running maximum serves all files.
    by_end = np.lexsort((ends, files))
    furthest = by_end[np.maximum.accumulate(np.argsort(by_end))][:-1]
    later = 1 + np.flatnonzero((files[furthest] == files[1:]) & (begins[1:] < ends[furthest]))
    rivals = np.full(len(files), -1)
    rivals[furthest[later - 1]] = later
    rivals[later] = furthest[later - 1]
    return rivals
