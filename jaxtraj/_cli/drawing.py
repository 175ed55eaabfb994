"""What both pictures share: the style, a page laid out in inches, frames and traces."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtraj._cli.output import shortened
from jaxtraj._columns.frames import is_segmentation
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._tools.checks.roles import Roles, as_matrix

INK, MUTED, FAINT = "#1f2933", "#66727f", "#e4e8ec"
BLUE, GREEN, RED = "#2f6fba", "#1b9e77", "#d95f02"
LINE_COLOURS = (BLUE, RED, GREEN, "#8458b3", "#d4a017", "#d6549b", "#39a9c9", "#6b4f3a")
OUTCOMES = {True: ("success", GREEN), False: ("failure", RED), None: ("outcome unknown", BLUE)}
STYLE = {
    "text.parse_math": False,  # A dataset's `$` is a dollar sign.
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "figure.dpi": 110,
    "text.color": INK,
    "axes.edgecolor": "#b8c0c8",
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "legend.frameon": False,
    **{f"{axis}tick.color": "#b8c0c8" for axis in "xy"},
    **{f"{axis}tick.labelcolor": MUTED for axis in "xy"},
    **{f"{axis}tick.labelsize": 8 for axis in "xy"},
}

FRAMES_IN_A_ROW = 8
MOST_CAMERAS = 6
PAGE_WIDTH, LEFT, WIDTH = 11.0, 0.65, 10.05
_FRAME_GAP = 0.04
_LARGEST_FRAME = 320
# Matplotlib cannot lay out an axis much longer than this.
_LARGEST_VALUE = 1e30


class Page:
    """A figure that is filled from the top, and is as tall as its content.

    Matplotlib positions things as shares of the figure, whose height is known only at the end. So
    each is added with a function of that height, which `finish` calls.
    """

    def __init__(self, title: str, facts: Sequence[object]) -> None:
        from matplotlib.figure import Figure

        self._figure = Figure()
        self._placements: list[Callable[[float], object]] = []
        self.top = 0.45
        self.text(shortened(title, 75), size=15, weight="bold")
        self.top += 0.26
        line = "  ·  ".join(str(fact) for fact in facts if fact)
        self.text(shortened(line, 135), size=10, color=MUTED)

    def text(self, text: str, left: float = LEFT, **style: Any) -> None:
        artist, top = self._figure.text(0, 0, text, **style), self.top
        self._placements.append(lambda h: artist.set_position((left / PAGE_WIDTH, 1 - top / h)))

    def heading(self, text: str) -> None:
        self.top += 0.42
        self.text(shortened(text, 110), size=10, weight="bold")
        self.top += 0.1

    def axes(self, height: float, left: float = LEFT, width: float = WIDTH) -> Any:
        """New axes that hang from `top`, which stays where it is."""
        axes, bottom = self._figure.add_axes((0, 0, 1, 1)), self.top + height
        x, w = left / PAGE_WIDTH, width / PAGE_WIDTH
        self._placements.append(lambda h: axes.set_position((x, 1 - bottom / h, w, height / h)))
        return axes

    def finish(self) -> Any:
        height = self.top + 0.25
        self._figure.set_size_inches(PAGE_WIDTH, height)
        for position in self._placements:
            position(height)
        return self._figure


def draw_cameras(
    page: Page, episodes: Episodes, moments: Sequence[tuple[int, int]], captions: Sequence[str]
) -> None:
    """A row for each camera, with a frame for each `(episode, step)`."""
    roles = Roles(leaves_of(episodes))
    cameras = roles.cameras
    width = WIDTH / FRAMES_IN_A_ROW
    for path in cameras[:MOST_CAMERAS]:
        leaf = leaves_of(episodes)[path]
        rows, columns = leaf.column.shape[:2]
        stride = max(1, max(rows, columns) // _LARGEST_FRAME)
        frames = [leaf.read(n, t, t + 1)[0, ::stride, ::stride].copy() for n, t in moments]
        height = (width - _FRAME_GAP) * min(max(rows / columns, 0.25), 2)
        page.heading(path)
        pixels, options = _displayable(np.stack(frames), path, path in roles.colour)
        for number, (frame, caption) in enumerate(zip(pixels, captions)):
            axes = page.axes(height, LEFT + number * width + _FRAME_GAP / 2, width - _FRAME_GAP)
            axes.imshow(frame, **options)
            axes.set_axis_off()
            if path == cameras[:MOST_CAMERAS][-1]:
                style = {"ha": "center", "va": "top", "size": 8, "color": MUTED}
                axes.text(0.5, -0.05, caption, transform=axes.transAxes, **style)
        page.top += height - 0.12
    if cameras:
        page.top += 0.3
    note_rest(page, len(cameras) - MOST_CAMERAS, "cameras")


def note_rest(page: Page, count: int, what: str) -> None:
    if count > 0:
        page.top += 0.25
        page.text(f"{count:,} more {what} are not shown; choose with --keys.", color=MUTED)


def _displayable(
    frames: np.ndarray, path: str, is_colour: bool
) -> tuple[np.ndarray, dict[str, Any]]:
    """The frames and `imshow`'s options, on one scale for the whole row."""
    frames = frames[..., :3] if is_colour else frames.reshape(frames.shape[:3])
    if is_colour and frames.dtype == np.uint8:
        return frames, {}
    if not is_colour and is_segmentation(path):
        labels = np.unique(frames, return_inverse=True)[1].reshape(frames.shape)
        return labels % 20, {"cmap": "tab20", "vmin": 0, "vmax": 19, "interpolation": "nearest"}
    values = drawable(frames)
    known = values[np.isfinite(values)]
    if is_colour:
        low, high = known.min(initial=0), known.max(initial=1)
        high = max(high, 255) if low == 0 and high > 2 else high
        return np.nan_to_num((values - low) / (high - low)), {}
    if frames.dtype == np.uint8:
        return frames, {"cmap": "gray", "vmin": 0, "vmax": 255}
    # By rank, so that a far background leaves colours for the table. Zero means no reading.
    depths = np.sort(known[known != 0])
    ranks = np.searchsorted(depths, values) / max(1, len(depths))
    shares = np.where(np.abs(values) > 0, ranks, np.nan)
    return shares, {"cmap": "cividis_r", "vmin": 0, "vmax": 1}


def drawable(values: np.ndarray) -> np.ndarray:
    """As float64, with NaN for what cannot be drawn."""
    values = values.astype(np.float64)
    return np.where(np.abs(values) < _LARGEST_VALUE, values, np.nan)


@dataclasses.dataclass(frozen=True)
class Trace:
    """One dimension of a leaf."""

    path: str
    dimension: int
    label: str


def traces_of(episodes: Episodes) -> tuple[str, list[Trace]]:
    """The dimensions of the action, or of the observation where there is none, and which."""
    roles = Roles(leaves_of(episodes))
    traces = []
    for path in roles.actions or roles.observations:
        count = math.prod(leaves_of(episodes)[path].column.shape)
        stem = path.partition("/")[2] or path
        names = _names(episodes, path, count) or [
            f"{stem}[{n}]" if count > 1 else stem for n in range(count)
        ]
        traces += [Trace(path, n, _tail(name, 22)) for n, name in enumerate(names)]
    return "action" if roles.actions else "obs", traces


def read_traces(
    episodes: Episodes, traces: Sequence[Trace], number: int, steps: np.ndarray
) -> np.ndarray:
    """Those steps of one episode, as `(steps, traces)`."""
    values = {
        path: read_steps(leaves_of(episodes)[path], number, steps)
        for path in {t.path for t in traces}
    }
    return np.stack([values[trace.path][:, trace.dimension] for trace in traces], axis=1)


def read_steps(leaf: Leaf, number: int, steps: np.ndarray) -> np.ndarray:
    return drawable(as_matrix(leaf.column.take(leaf.starts[number] + steps * leaf.stride)))


def spread(count: int, most: int) -> np.ndarray:
    """At most so many of `range(count)`, evenly, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _names(episodes: Episodes, path: str, count: int) -> list[str] | None:
    """What the dataset calls each dimension."""
    names: Any = episodes.info
    for key in ("names", path):
        names = names.get(key) if isinstance(names, dict) else None
    if isinstance(names, dict) and len(names) == 1:
        [names] = names.values()
    return list(map(str, names)) if isinstance(names, list) and len(names) == count else None


def _tail(text: str, most: int) -> str:
    return shortened(text if len(text) <= most else "..." + text[3 - most :], 2 * most)
