"""What the tables say of episodes' steps: their arrays, frame times, tasks and outcome.

Nearly all episodes are *regular*: their rows are as listed and count up from 0 at the dataset's
rate, they have one task, and their files are there. Neighbours of that kind are described
together, by array arithmetic, and share one array for each key. That is what makes 100,000 of
them quick. Any other episode is described on its own, which also words what is wrong with it.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import Array, Arrays
from jaxtraj._arrays.fill import AppendBuffer
from jaxtraj._arrays.views import JoinedArray, MemoryArray, SlicedArray
from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.loose_values import as_bool
from jaxtraj._base.paths import root
from jaxtraj._base.segments import expand, starts_of
from jaxtraj._containers.arrow.arrays import ArrowArray
from jaxtraj._formats.lerobot.cameras import Cameras
from jaxtraj._formats.lerobot.info import DeclaredFeature, FileLayout
from jaxtraj._formats.lerobot.listing import Listed, TaskResolver, first_in_each_table, task_meta
from jaxtraj._formats.lerobot.modality import MODALITY
from jaxtraj._formats.lerobot.table import StepTable, StepTables
from jaxtraj._formats.reader import Contents

_ACTIONS = ("action", "actions")
_Spans = list[tuple[StepTable, range]]


class Located(NamedTuple):
    """An episode, and where its steps are."""

    episode: Listed
    table: StepTable
    rows: range


class StepsDescriber:
    """Describes episodes. A `Contents.meta` from here has only what the list does not tell.

    Args:
        rows: Of all episodes, as listed.
        is_eager: Whether small columns are read while their file is open anyway.
        notice: `Reader.notice`.
    """

    def __init__(
        self,
        layout: FileLayout,
        tables: StepTables,
        cameras: Cameras,
        tasks: TaskResolver,
        rows: int,
        is_eager: bool,
        notice: Callable[..., None],
    ) -> None:
        self._layout, self._tables, self._cameras = layout, tables, cameras
        self._tasks, self._is_eager, self._notice = tasks, is_eager, notice
        self._noticed: set[DeclaredFeature] = set()
        self._rows = rows
        self._buffers: dict[tuple[Any, ...], AppendBuffer] = {}

    def close(self) -> None:
        self._buffers = {}

    def alone(self, episode: Listed, wanted: Sequence[DeclaredFeature]) -> Contents:
        if episode.problem is not None:
            raise episode.problem
        if episode.length == 0:
            return Contents(0, {})
        _, table, rows = located = self._locate(episode, self._eager_names(wanted))
        if not rows:
            return Contents(0, {})
        times = self._frame_times(table, rows) if wanted else None
        arrays: Arrays = {}
        for feature in wanted:
            try:
                if feature.dtype == "video" and self._cameras.can_give(feature):
                    array = self._cameras.video(feature, episode, table.file, len(rows), times)
                    arrays[feature.path] = array
                else:
                    arrays |= self._from_table(feature, [located], _spans([located]))
                    if feature.path not in arrays:
                        self._notice_absent_column(feature, located)
            except Unsupported as error:  # Training cannot do without its actions and states.
                is_vital = feature.path in (*_ACTIONS, "obs/state") or feature.dims is not None
                arrays[feature.path] = FormatError(str(error)) if is_vital else error
            except (FormatError, ImportError) as error:
                arrays[feature.path] = error
        meta, step_tasks = self._tasks.of(episode, table.scalars("task_index", rows))
        return Contents(len(rows), arrays, meta | self._outcome(table, rows), step_tasks)

    def together(
        self, episodes: Sequence[Listed], wanted: Sequence[DeclaredFeature]
    ) -> dict[int, Contents]:
        """The regular ones of these neighbours, by their position."""
        names, found = self._eager_names(wanted), []
        self._tables.open(first_in_each_table(episodes, self._layout), names)
        for episode in episodes:
            if episode.problem is None and episode.length:
                with contextlib.suppress(FormatError):
                    found.append(self._locate(episode, names))
        described: dict[int, Contents] = {}
        for _, group in itertools.groupby(found, lambda located: located.table.kind):
            alike = list(group)
            with contextlib.suppress(FormatError, ImportError):
                described |= self._regular(alike, wanted)
        return described

    def _regular(
        self, alike: list[Located], wanted: Sequence[DeclaredFeature]
    ) -> dict[int, Contents]:
        counts = np.array([len(located.rows) for located in alike])
        starts, steps = starts_of(counts), expand(0 * counts, counts)
        spans = _spans(alike)
        tasks = _scalars(spans, "task_index")
        if tasks is None or not (fps := self._layout.fps):
            return {}
        is_odd = tasks != np.repeat(tasks[starts], counts)
        if (numbers := _scalars(spans, "frame_index")) is not None:
            is_odd |= numbers != steps
        if (times := _scalars(spans, "timestamp")) is not None:
            with np.errstate(all="ignore"):
                is_odd |= ~(np.abs(times.astype(float) * fps - steps) < 0.5)
        episodes = [located.episode for located in alike]
        texts: list[Any] = [self._tasks.texts.get(number) for number in tasks[starts].tolist()]
        is_regular = ~np.logical_or.reduceat(is_odd, starts)
        is_regular &= list(map(self._tasks.is_plain, episodes, texts))
        videos = [f for f in wanted if f.dtype == "video" and self._cameras.can_give(f)]
        clips = {feature: self._cameras.find_clips(feature, episodes) for feature in videos}
        for own in clips.values():
            is_regular &= own.is_sound
        if not (run := list(itertools.compress(alike, is_regular))):
            return {}

        arrays: Arrays = {}
        spans = spans if len(run) == len(alike) else _spans(run)
        files = tuple({located.episode.source: None for located in run})
        for feature in wanted:
            if feature in clips:
                arrays[feature.path] = clips[feature].as_array(is_regular, counts, files)
            else:
                arrays |= self._from_table(feature, run, spans)
        described, start = {}, 0
        for (episode, table, rows), text in zip(run, itertools.compress(texts, is_regular)):
            meta = task_meta(episode, [text]) | self._outcome(table, rows)
            described[episode.position] = Contents(len(rows), arrays, meta, None, start)
            start += len(rows)
        return described

    def _eager_names(self, wanted: Sequence[DeclaredFeature]) -> list[str]:
        return list({f.name: None for f in wanted if f.is_small and self._is_eager})

    def _locate(self, episode: Listed, columns: list[str]) -> Located:
        table, rows = self._tables.locate(episode, columns)
        if episode.length not in (None, len(rows)):
            raise FormatError(
                f"has {len(rows)} rows in {table.file.path}, but {episode.source.path} gives it "
                f"{episode.length} steps. Download both again, or leave the episode out with "
                "on_error='skip'."
            )
        return Located(episode, table, rows)

    def _from_table(self, feature: DeclaredFeature, run: list[Located], spans: _Spans) -> Arrays:
        """Any feature but a video that is there: its array, its refusal, or nothing."""
        if feature.refusal is not None:
            return {feature.path: feature.refusal}
        if feature.dtype == "video":
            message = (
                "meta/info.json declares this camera, but none of its videos is there. Download "
                "them, or leave the key out with `exclude`."
            )
            self._notice("absent-key", message, key=feature.path)
            return {feature.path: Unsupported(message)}
        files = tuple(table.file for table, _ in spans)
        if feature.compute is not None:
            pieces = [feature.compute(episode.number, table, rows) for episode, table, rows in run]
            return {feature.path: MemoryArray(np.concatenate(pieces), (*files, *feature.files))}
        if feature.name not in spans[0][0].names:
            return {}
        if feature.dtype == "image":
            parts = [self._cameras.images(feature, table.file, rows) for table, rows in spans]
        elif feature.is_small and self._is_eager:
            pieces = [_dims_of(feature, table.values(feature.name, rows)) for table, rows in spans]
            _require_alike(pieces)
            layout = pieces[0].shape[1:], pieces[0].dtype
            buffer = self._buffers.setdefault((feature, *layout), AppendBuffer(self._rows, *layout))
            values = buffer.append(pieces)
            parts = [MemoryArray(_as_declared(feature, values), files)]
        else:
            parts = [_unread(feature, table, rows) for table, rows in spans]
        _require_alike(parts)
        return {feature.path: parts[0] if len(parts) == 1 else JoinedArray(parts)}

    def _notice_absent_column(self, feature: DeclaredFeature, located: Located) -> None:
        """Once, for an action or an observation. Tools often leave other declarations behind."""
        code = "no-action" if feature.path in _ACTIONS else "absent-key"
        if (code == "no-action" or root(feature.path) == "obs") and feature not in self._noticed:
            self._noticed.add(feature)
            message = (
                f"meta/info.json declares {feature.name!r}, but {located.table.file.path} has no "
                "such column, so the episodes lack this key. Convert or download the dataset again."
            )
            self._notice(code, message, episode=located.episode.name, key=feature.path)

    def _outcome(self, table: StepTable, rows: range) -> dict[str, Any]:
        if (name := self._tables.success) in table.names:
            with contextlib.suppress(FormatError):  # Then it stays unknown.
                return {"success": as_bool(table.values(str(name), rows[-1:]).ravel().tolist())}
        return {}

    def _frame_times(self, table: StepTable, rows: range) -> np.ndarray | None:
        """When each step's frame is shown, from the episode's start; `None` if step n is frame n.

        LeRobot goes by `timestamp` alone. Where `frame_index` agrees with it to half a frame, that
        is taken instead, since it has none of a real clock's jitter.
        """
        steps = np.arange(len(rows))
        numbers = table.scalars("frame_index", rows)
        if numbers is None or (numbers == steps).all():
            numbers = steps
        elif (numbers[1:] < numbers[:-1]).any():
            raise FormatError(
                f"its rows in {table.file.path} are not in the order of `frame_index`. Sort them."
            )
        if not (fps := self._layout.fps):
            return None
        if (times := table.scalars("timestamp", rows)) is not None:
            with np.errstate(all="ignore"):
                if not np.abs(times.astype(float) * fps - numbers).max() < 0.5:
                    return times.astype(np.float64)
        return None if numbers is steps else numbers / np.float64(fps)


def _spans(run: Sequence[Located]) -> _Spans:
    """The episodes' rows, with neighbours in one table joined."""
    spans: _Spans = []
    for _, table, rows in run:
        if spans and spans[-1][0] is table and spans[-1][1].stop == rows.start:
            rows = range(spans.pop()[1].start, rows.stop)
        spans.append((table, rows))
    return spans


def _scalars(spans: _Spans, name: str) -> np.ndarray | None:
    parts: list[Any] = [table.scalars(name, rows) for table, rows in spans]
    if parts[0] is None:
        return None
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _require_alike(parts: list[Any]) -> None:
    if len({(part.shape[1:], part.dtype) for part in parts}) > 1:
        raise FormatError("its shape differs between episodes, so each is described on its own.")


def _as_declared(feature: DeclaredFeature, values: np.ndarray) -> np.ndarray:
    """LeRobot's shape of a scalar is `[1]`, which other writers store as a list of one."""
    is_scalar = feature.dims is None and feature.shape == values.shape[1:] == (1,)
    return values[:, 0] if is_scalar else values


def _dims_of(feature: DeclaredFeature, values: np.ndarray) -> np.ndarray:
    if (dims := feature.dims) is None:
        return values
    if values.ndim > 2 or dims.stop > values[0].size:
        raise FormatError(
            f"{MODALITY} makes it dimensions {dims.start} to {dims.stop} of {feature.name!r}, "
            f"whose steps have the shape {values.shape[1:]}. Repair the file."
        )
    return values.reshape(len(values), -1)[:, dims.start : dims.stop]


def _unread(feature: DeclaredFeature, table: StepTable, rows: range) -> Array:
    example = _as_declared(feature, table.example(feature.name))
    shape = (len(rows), *example.shape[1:])
    array = ArrowArray(shape, example.dtype, (table.file, *feature.files), feature.name, rows.start)
    if feature.dims is None:
        return array
    _dims_of(feature, example)  # Refuses dimensions that are not there.
    return SlicedArray(array, feature.dims.start, feature.dims.stop)
