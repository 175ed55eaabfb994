"""What there is to see of one episode. The picture, the film and the player all start here.

A `Scene` has traces, which are numbers to draw as lines, and cameras, whose frames become pictures
whether they hold colour, grey, depth or labels. What a padded mixture only fills in is left out.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._arrays.frames import is_segmentation
from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import SelectionError, counted, listing, require, shortened
from jaxtraj._checks.check import ranges_in
from jaxtraj._checks.roles import Roles, as_matrix, is_vector, stretches_of
from jaxtraj._episodes.episodes import Episodes, leaves_of, tasks_of, valid_steps
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.mixture import DATASETS, part_names

_MOST_TRACED_STEPS = 20_000
_USUAL_FPS = 20.0

BLUE, GREEN, RED = "#2f6fba", "#1b9e77", "#d95f02"
LINE_COLOURS = (BLUE, RED, GREEN, "#8458b3", "#d4a017", "#d6549b", "#39a9c9", "#96704f")
OUTCOMES = {True: ("success", GREEN), False: ("failure", RED), None: ("outcome unknown", BLUE)}
GREY = "#66727f"
_MARK_COLOURS = {"idle": "#d4a017", "bleed": "#8458b3", "several_attempts": BLUE}
_MOST_MARKS = 64
# Finding a frozen camera takes every frame.
_MOST_CHECKED_BYTES = 2 << 30
MOST_DIMENSIONS = 32
# Matplotlib cannot lay out an axis much longer than this.
_LARGEST_VALUE = 1e30

MOST_CAMERAS = 6
_PURPOSE = "Showing a camera"
_BLOCK_BYTES = 32 << 20
_FRAMES_FOR_A_SCALE = 8
# Multiples of this stay far apart modulo 1, so labels that are near in number differ in colour.
_GOLDEN_RATIO = 0.618034

Colouring = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Trace:
    """One dimension of a leaf."""

    path: str
    dimension: int
    label: str


def traces_of(episodes: Episodes, paths: Sequence[str], info: Mapping[str, Any]) -> list[Trace]:
    """Each dimension of these leaves that any episode has real data in. `info` may name them."""
    traces = []
    for path in paths:
        count = _real_counts(leaves_of(episodes)[path]).max()
        stem = path.partition("/")[2] or path
        names = _names(info, path, count) or [
            f"{stem}[{n}]" if count > 1 else stem for n in range(count)
        ]
        traces += [Trace(path, n, ending(name, 22)) for n, name in enumerate(names)]
    return traces


def in_panels(count: int) -> list[np.ndarray]:
    """`range(count)` in even groups, each with no more lines than there are colours."""
    return np.array_split(np.arange(count), math.ceil(count / len(LINE_COLOURS))) if count else []


def read_traces(
    episodes: Episodes, traces: Sequence[Trace], number: int, steps: np.ndarray
) -> np.ndarray:
    """Those steps of one episode, as `(steps, traces)`, with NaN for what it lacks."""
    values = {}
    for path in {trace.path for trace in traces}:
        leaf = leaves_of(episodes)[path]
        values[path] = drawable(as_matrix(read_steps(leaf, number, steps)))
        values[path][:, _real_counts(leaf)[number] :] = np.nan
    return np.stack([values[trace.path][:, trace.dimension] for trace in traces], axis=1)


def read_steps(leaf: Leaf, number: int, steps: np.ndarray) -> np.ndarray:
    return leaf.column.take(leaf.starts[number] + steps * leaf.stride)


def _real_counts(leaf: Leaf) -> np.ndarray:
    """For each episode, how many numbers of a step are real rather than a mixture's padding."""
    shape = leaf.column.row_shape
    return leaf.real_widths() * (1 if len(shape) == 1 else math.prod(shape))


def drawable(values: np.ndarray) -> np.ndarray:
    """As float64, with NaN for what cannot be drawn."""
    values = values.astype(np.float64)
    return np.where(np.abs(values) < _LARGEST_VALUE, values, np.nan)


def spread(count: int, most: int) -> np.ndarray:
    """At most so many of `range(count)`, evenly, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _names(info: Mapping[str, Any], path: str, count: int) -> list[str] | None:
    """What the dataset calls each dimension."""
    names: Any = info
    for key in ("names", path):
        names = names.get(key) if isinstance(names, dict) else None
    if isinstance(names, dict) and len(names) == 1:
        [names] = names.values()
    return list(map(str, names)) if isinstance(names, list) and len(names) == count else None


def ending(text: str, most: int) -> str:
    """Shortened from the front, since a path's last part says the most."""
    return shortened(text if len(text) <= most else "..." + text[3 - most :], 2 * most)


class Camera:
    """A leaf of just one episode. All its pictures are on one scale, so that none flickers."""

    def __init__(self, path: str, leaf: Leaf, length: int) -> None:
        self.path = path
        self.height, self.width = leaf.column.row_shape[:2]
        self._leaf = leaf
        self._image = require("PIL.Image", "plot", _PURPOSE)
        sample = (thinned(frame) for frame in self._frames(spread(length, _FRAMES_FOR_A_SCALE)))
        self._colouring = colouring(path, leaf, sample)

    def pictures(self, steps: np.ndarray, size: tuple[int, int]) -> Iterator[Any]:
        """A Pillow image of `(width, height)` for each step, read a few at a time."""
        for frame in self._frames(steps):
            picture = self._image.fromarray(self._colouring(thinned(frame, 2 * max(size))))
            yield picture.resize(size, self._image.Resampling.BICUBIC)

    def _frames(self, steps: np.ndarray) -> Iterator[np.ndarray]:
        count = max(1, _BLOCK_BYTES // self._leaf.column.row_bytes)
        for at in range(0, len(steps), count):
            yield from read_steps(self._leaf, 0, steps[at : at + count])


def thinned(frame: np.ndarray, side: int = 320) -> np.ndarray:
    """A copy with as many pixels left out as keeps the longer side at `side` or more."""
    stride = max(1, max(frame.shape[:2]) // side)
    return frame[::stride, ::stride].copy()


def colouring(path: str, leaf: Leaf, sample: Iterator[np.ndarray]) -> Colouring:
    """A function from a frame to uint8 RGB. `sample` is read only if it has to give the scale."""
    shape, is_bytes = leaf.column.row_shape, leaf.column.dtype == np.uint8
    if shape[2:] >= (3,):
        return (lambda frame: frame[..., :3]) if is_bytes else _stretched(sample)
    if is_segmentation(path):
        return _mapped("turbo", lambda labels: labels * _GOLDEN_RATIO % 1)
    if is_bytes:
        return _mapped("gray", lambda levels: levels / 255)
    # By rank, so that a far background leaves colours for the table. Zero means no reading.
    known = _known(sample)
    edges = np.quantile(known[known != 0], np.arange(1, 256) / 256) if known.any() else known[:0]
    return _mapped(
        "cividis_r",
        lambda depths: np.where(np.abs(depths) > 0, np.searchsorted(edges, depths) / 255, np.nan),
    )


def _stretched(sample: Iterator[np.ndarray]) -> Colouring:
    known = _known(frame[..., :3] for frame in sample)
    low, high = known.min(initial=0), known.max(initial=1)
    high = max(high, 255) if low == 0 and high > 2 else high

    def colours(frame: np.ndarray) -> np.ndarray:
        shares = np.nan_to_num((drawable(frame[..., :3]) - low) / (high - low))
        return (255 * shares.clip(0, 1)).round().astype(np.uint8)

    return colours


def _mapped(name: str, shares: Colouring) -> Colouring:
    """Through one of Matplotlib's colour maps, which gives black for NaN."""
    table = require("matplotlib", "plot", _PURPOSE).colormaps[name]

    def colours(frame: np.ndarray) -> np.ndarray:
        values = drawable(frame.reshape(frame.shape[:2]))
        return table(shares(values), bytes=True)[..., :3]

    return colours


def _known(frames: Iterator[np.ndarray]) -> np.ndarray:
    values = drawable(np.stack(list(frames)))
    return values[np.isfinite(values)]


@dataclasses.dataclass(frozen=True)
class Band:
    """Steps `start` to `stop`, as a band. With no steps, it is a line before `start`."""

    start: int
    stop: int
    label: str
    colour: str

    def __str__(self) -> str:
        steps = f"{self.start} to {self.stop - 1}" if self.stop - self.start > 1 else self.start
        return f"{self.label}: {steps}"


class Scene:
    """One episode, less what it lacks as a part of a padded mixture.

    Attributes:
        episode: As `Episodes` of one.
        fps: Steps per second, or a usual rate for a dataset that gives none.
        traced: The steps that lines are drawn through.
        camera_paths: All of them; `cameras()` gives those that there is room for.
        signals: The reward and the success flag, as far as there are any.
        marks: The ranges that `check` finds, and those that are not valid.
    """

    def __init__(self, episodes: Episodes, wanted: int | str, source: object = None) -> None:
        """`source` is for the title, unless the episode has a part's or an environment's name."""
        position = _position(episodes, wanted)
        self.episode = episodes[[position]]
        [self.meta] = self.episode.meta
        self.length: int = self.meta["length"]
        info, part = episodes.info, self.meta.get("dataset")
        if part in part_names(info):
            info, source = info[DATASETS][part], part
        else:
            source = info.get("env_id") or source
        self.title = self.meta["name"] if source is None else f"{source}: {self.meta['name']}"
        self.facts = [counted(self.length, "step"), OUTCOMES[self.meta["success"]][0]]
        fps = episodes.info.get("fps") or info.get("fps")
        self.fps = float(fps) if isinstance(fps, int | float) and 0 < fps < math.inf else _USUAL_FPS
        self.traced = spread(self.length, _MOST_TRACED_STEPS)

        self._leaves = {p: x for p, x in leaves_of(self.episode).items() if x.real_widths()[0]}
        roles = Roles(self._leaves)
        self.camera_paths = roles.cameras
        self.actions = traces_of(self.episode, roles.actions, info)
        self.observations = traces_of(self.episode, roles.observations, info)
        self.signals = [
            Trace(path, 0, path)
            for path in ("reward", "success")
            if path in self._leaves and is_vector(path, self._leaves[path].column)
        ]
        self.marks = self._marks(episodes, position % len(episodes))

    def _marks(self, episodes: Episodes, position: int) -> list[Band]:
        step_bytes = sum(self._leaves[path].column.row_bytes for path in self.camera_paths)
        with_cameras = self.length * step_bytes <= _MOST_CHECKED_BYTES
        if not with_cameras:
            self.facts.append("cameras not checked")
        marks = []
        for found in ranges_in(episodes, position, with_cameras):
            label = found.kind + (f" in {ending(found.path, 30)}" if found.path else "")
            marks.append(Band(*found.steps or (0, 0), label, _MARK_COLOURS.get(found.kind, RED)))
        if (valid := valid_steps(self.episode)) is not None:
            marks += [
                Band(*own, "not valid", GREY) for own in stretches_of(~valid, most=_MOST_MARKS)
            ]
        if len(marks) > _MOST_MARKS:
            self.facts.append(f"{_MOST_MARKS} of {len(marks):,} ranges")
        return sorted(marks, key=lambda mark: mark.start)[:_MOST_MARKS]

    def cameras(self) -> list[Camera]:
        paths = self.camera_paths[:MOST_CAMERAS]
        return [Camera(path, self._leaves[path], self.length) for path in paths]

    def read(self, traces: list[Trace], steps: np.ndarray) -> np.ndarray:
        return read_traces(self.episode, traces, 0, steps)

    def stride(self, most_steps: float = math.inf, most_fps: float = math.inf) -> int:
        """The least k for which every k-th step is within these limits."""
        return max(1, math.ceil(self.length / most_steps), math.ceil(self.fps / most_fps))

    def played(self, stride: int) -> np.ndarray:
        """Every `stride`-th step, and the last, which shows how the episode ended."""
        return np.union1d(np.arange(0, self.length, stride), [self.length - 1])

    def instructions(self, steps: np.ndarray, most: int) -> list[str]:
        """The task at each step, in `most` letters. Without one, the first text leaf stands in."""
        tasks = tasks_of(self.episode)
        texts = [tasks.texts[n] if n >= 0 else "" for n in read_steps(tasks.ids, 0, steps)]
        for path, leaf in self._leaves.items():
            if not any(texts) and leaf.column.dtype == TEXT and not leaf.column.row_shape:
                texts = [text and f"{path}: {text}" for text in read_steps(leaf, 0, steps)]
        return [shortened(text, most) for text in texts]


def _position(episodes: Episodes, wanted: int | str) -> int:
    if not isinstance(wanted, str):
        return whole_number("n", wanted)
    names = [entry["name"] for entry in episodes.meta]
    matches = [number for number, name in enumerate(names) if name == wanted]
    if len(matches) > 1:
        raise SelectionError(
            f"Several files have an episode {wanted!r}. Name one file, or one of the positions "
            f"{listing(matches)}."
        )
    if not matches:
        raise SelectionError(
            f"There is no episode {wanted!r}. Give a position from 0 to {len(names) - 1}, or a "
            f"name: {listing(names, 4)}."
        )
    return matches[0]
