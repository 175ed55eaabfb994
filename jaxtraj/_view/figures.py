"""The two pictures that `jaxtraj plot` draws, of an episode and of a dataset, and their page."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import counted, require, shortened
from jaxtraj._checks.roles import Roles
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._view.scene import (
    BLUE,
    GREEN,
    GREY,
    LINE_COLOURS,
    MOST_CAMERAS,
    MOST_DIMENSIONS,
    OUTCOMES,
    Scene,
    colouring,
    in_panels,
    read_traces,
    spread,
    thinned,
    traces_of,
)

INK, MUTED, FAINT = "#1f2933", GREY, "#e4e8ec"
_STYLE = {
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

PAGE_WIDTH, LEFT, WIDTH = 11.0, 0.65, 10.05

_FRAMES_IN_A_ROW, _FRAME_GAP = 8, 0.04
_SAMPLED_EPISODES, _SAMPLED_STEPS = 200, 1000
_LENGTHS_WIDTH = 3.7
_ACTIONS_LEFT = LEFT + _LENGTHS_WIDTH + 0.45
_GAP = 0.25
_MOST_MARKS_NAMED = 8
_LEGEND_LETTERS_PER_INCH, _LEGEND_ROW = 14, 0.14


@contextlib.contextmanager
def our_style() -> Iterator[None]:
    """For all of drawing and saving, whatever the user's own settings for Matplotlib are."""
    style = require("matplotlib.style", "plot", "`jaxtraj plot`")
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class FigurePage:
    """A figure that is filled from the top, and is as tall as its content.

    Matplotlib positions things as shares of the figure, whose height is known only at the end. So
    each is added with a function of that height, which `finish` calls.

    Attributes:
        top, left: Where the next thing goes.
    """

    def __init__(self, title: str, facts: Sequence[object]) -> None:
        from matplotlib.figure import Figure

        self._figure = Figure()
        self._placements: list[Callable[[float], object]] = []
        self.top, self.left = 0.45, LEFT
        self.text(shortened(title, 75), size=15, weight="bold")
        self.top += 0.26
        line = "  ·  ".join(str(fact) for fact in facts if fact)
        self.text(shortened(line, 135), size=10, color=MUTED)

    @property
    def width(self) -> float:
        """From `left` to the right margin."""
        return LEFT + WIDTH - self.left

    def text(self, text: str, left: float | None = None, **style: Any) -> Any:
        artist = self._figure.text(0, 0, text, **style)
        x, top = (left or self.left) / PAGE_WIDTH, self.top
        self._placements.append(lambda h: artist.set_position((x, 1 - top / h)))
        return artist

    def heading(self, text: str) -> None:
        self.top += 0.42
        self.text(shortened(text, 110), size=10, weight="bold")
        self.top += 0.1

    def axes(self, height: float, left: float | None = None, width: float | None = None) -> Any:
        """New axes that hang from `top`, which stays where it is."""
        axes, bottom = self._figure.add_axes((0, 0, 1, 1)), self.top + height
        x, w = (left or self.left) / PAGE_WIDTH, (width or self.width) / PAGE_WIDTH
        self._placements.append(lambda h: axes.set_position((x, 1 - bottom / h, w, height / h)))
        return axes

    def finish(self) -> Any:
        height = self.top + 0.25
        self._figure.set_size_inches(PAGE_WIDTH, height)
        for position in self._placements:
            position(height)
        return self._figure


def note_rest(page: FigurePage, count: int, what: str) -> None:
    if count > 0:
        page.top += 0.25
        page.text(f"{count:,} more {what} are not shown; choose with --keys.", color=MUTED)


def episode_figure(scene: Scene) -> Any:
    """A filmstrip for each camera, over action and reward traces."""
    page = FigurePage(scene.title, [*scene.facts, scene.meta["task"]])
    filmed = spread(scene.length, _FRAMES_IN_A_ROW).tolist()
    moments, captions = [(0, t) for t in filmed], [f"step {t}" for t in filmed]
    _draw_cameras(page, scene.episode, scene.camera_paths, moments, captions)

    # These limits put each frame of the filmstrip above its own step.
    last = max(scene.length, _FRAMES_IN_A_ROW) - 1
    margin = last / (_FRAMES_IN_A_ROW - 1) / 2
    for axes in draw_traces(page, scene):
        axes.set(xlim=(-margin, last + margin), xticks=filmed)
    return page.finish()


def _draw_cameras(
    page: FigurePage,
    episodes: Episodes,
    paths: Sequence[str],
    moments: Sequence[tuple[int, int]],
    captions: Sequence[str],
) -> None:
    """A row for each camera, with a frame for each `(episode, step)` that has one."""
    width = WIDTH / _FRAMES_IN_A_ROW
    for path in paths[:MOST_CAMERAS]:
        leaf = leaves_of(episodes)[path]
        rows, columns = leaf.column.row_shape[:2]
        frames = [thinned(leaf.read(n, t, t + 1)[0]) for n, t in moments]
        colours = colouring(path, leaf, iter(frames))
        height = (width - _FRAME_GAP) * min(max(rows / columns, 0.25), 2)
        page.heading(path)
        for place, (frame, (number, _), caption) in enumerate(zip(frames, moments, captions)):
            axes = page.axes(height, LEFT + place * width + _FRAME_GAP / 2, width - _FRAME_GAP)
            if leaf.real_widths()[number]:
                axes.imshow(colours(frame))
            axes.set_axis_off()
            if path == paths[:MOST_CAMERAS][-1]:
                style = {"ha": "center", "va": "top", "size": 8, "color": MUTED}
                axes.text(0.5, -0.05, caption, transform=axes.transAxes, **style)
        page.top += height - 0.12
    if paths:
        page.top += 0.3
    note_rest(page, len(paths) - MOST_CAMERAS, "cameras")


def draw_traces(page: FigurePage, scene: Scene) -> list[Any]:
    """Panels over one axis of steps: the action, or else the observation, and then the reward."""
    panels = _draw_actions(page, scene) + _draw_reward(page, scene)
    for axes in panels:
        axes.set_xlim(-0.5 - 0.01 * scene.length, 1.01 * scene.length - 0.5)
        axes.tick_params(labelbottom=axes is panels[-1])
        axes.grid()
        for mark in scene.marks:
            axes.axvspan(mark.start - 0.5, mark.stop - 0.5, color=mark.colour, alpha=0.25, lw=1.5)
    if panels:
        panels[-1].set_xlabel("step")
        page.top += 0.35
    for mark in scene.marks[:_MOST_MARKS_NAMED]:
        page.top += 0.2
        page.text(f"■ {mark}", color=mark.colour)
    if len(scene.marks) > _MOST_MARKS_NAMED:
        page.top += 0.2
        page.text(f"and {len(scene.marks) - _MOST_MARKS_NAMED} more", color=MUTED)
    return panels


def _draw_actions(page: FigurePage, scene: Scene) -> list[Any]:
    traces, steps = scene.actions or scene.observations, scene.traced
    groups = in_panels(min(len(traces), MOST_DIMENSIONS))
    panels = []
    for columns in groups:
        own = [traces[column] for column in columns]
        values = scene.read(own, steps)
        title, labels = "action" if scene.actions else "obs", [trace.label for trace in own]
        axes, across = _panel(page, title, 1.7 if len(groups) == 1 else 1.3, labels)
        lines = [
            axes.plot(steps, line, **_line(colour, steps))[0]
            for line, colour in zip(values.T, LINE_COLOURS)
        ]
        _legend(axes, lines, labels, across)
        panels.append(axes)
    note_rest(page, len(traces) - MOST_DIMENSIONS, "dimensions")
    return panels


def _draw_reward(page: FigurePage, scene: Scene) -> list[Any]:
    if not scene.signals:
        return []
    steps = scene.traced
    values = scene.read(scene.signals, steps)
    signals = {trace.path: line for trace, line in zip(scene.signals, values.T)}
    title = scene.signals[0].path
    axes, across = _panel(page, title, 0.9 if title == "reward" else 0.45, ["success"])
    if "reward" in signals:
        axes.plot(steps, signals["reward"], **_line(INK, steps))
    else:
        axes.plot(steps, signals["success"], drawstyle="steps-mid", **_line(GREEN, steps))
        axes.set(ylim=(-0.15, 1.15), yticks=[0, 1])
    succeeded = signals.get("success", np.zeros(0)) > 0
    if succeeded.any():
        edges = np.append(steps, steps[-1] + 1) - 0.5
        style = {"color": GREEN, "alpha": 0.15, "linewidth": 0}
        band = axes.stairs(
            succeeded, edges, fill=True, transform=axes.get_xaxis_transform(), **style
        )
        if "reward" in signals:
            _legend(axes, [band], ["success"], across)
    return [axes]


def _panel(page: FigurePage, title: str, height: float, labels: list[str]) -> tuple[Any, int]:
    """Axes under a heading and room for their legend, and how many labels go in a row of it."""
    fitting = (page.width - 0.6) * _LEGEND_LETTERS_PER_INCH // (max(map(len, labels)) + 6)
    rows = math.ceil(len(labels) / max(1, fitting))
    page.top += _LEGEND_ROW * max(0, rows - 2)
    page.heading(title)
    axes = page.axes(height)
    page.top += height - 0.05
    return axes, math.ceil(len(labels) / rows)


def _line(colour: str, steps: np.ndarray) -> dict[str, Any]:
    return {"color": colour, "linewidth": 1.5, "marker": "o" if len(steps) == 1 else None}


def _legend(axes: Any, handles: list[Any], labels: list[str], across: int) -> None:
    """Beside the heading."""
    axes.legend(
        handles,
        labels,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=across,
        fontsize=8,
        borderaxespad=0.1,
        borderpad=0.2,
        labelspacing=0.1,
        handlelength=1.2,
        handletextpad=0.5,
        columnspacing=1.2,
    )


def overview_figure(episodes: Episodes, name: str) -> Any:
    """Lengths by outcome, action distributions and sample frames."""
    outcomes = [entry["success"] for entry in episodes.meta if entry["success"] is not None]
    tasks = episodes.tasks
    facts = [
        episodes.info.get("format"),
        counted(len(episodes), "episode"),
        counted(episodes.num_steps, "step"),
        outcomes and f"{sum(outcomes):,} of {len(outcomes):,} successful",
        tasks and (tasks[0] if len(tasks) == 1 else counted(len(tasks), "task")),
    ]
    page = FigurePage(episodes.info.get("env_id") or name, facts)
    page.heading("episode lengths")
    top = page.top
    roles = Roles(leaves_of(episodes))
    _draw_distributions(page, episodes, roles)
    height, page.top = max(page.top - top, 1.9), top
    _draw_lengths(page.axes(height - 0.05, width=_LENGTHS_WIDTH), episodes)
    page.top += height + 0.3

    # Later episodes at later moments, so that the row also shows how the task goes.
    count = _FRAMES_IN_A_ROW
    numbers = np.linspace(0, len(episodes) - 1, count).round().astype(int).tolist()
    shares = np.linspace(0, 1, count)
    moments = [(n, round(share * (episodes.lengths[n] - 1))) for n, share in zip(numbers, shares)]
    captions = [f"{shortened(episodes.meta[n]['name'], 18)}\nstep {t}" for n, t in moments]
    before = page.top
    _draw_cameras(page, episodes, roles.cameras, moments, captions)
    if page.top > before:
        page.top += 0.1  # The captions have two lines.
    return page.finish()


def _draw_lengths(axes: Any, episodes: Episodes) -> None:
    lengths = episodes.lengths
    width = math.ceil((np.ptp(lengths) + 1) / np.clip(2 * math.sqrt(len(lengths)), 10, 40))
    edges = np.arange(lengths.min(), lengths.max() + width + 1, width) - 0.5
    below = np.zeros(len(edges) - 1)
    for outcome, (label, colour) in OUTCOMES.items():
        chosen = lengths[[entry["success"] is outcome for entry in episodes.meta]]
        if len(chosen):
            counts = np.histogram(chosen, edges)[0]
            label = f"{label} ({len(chosen):,})"
            axes.bar(edges[:-1] + width / 2, counts, 0.9 * width, below, color=colour, label=label)
            below += counts
    axes.set(xlabel="steps", ylabel="episodes", ylim=(0, 1.22 * below.max()))
    axes.set_xlim(edges[0] - width, edges[-1] + width)
    axes.locator_params(integer=True, nbins=6)
    axes.grid(axis="y")
    axes.legend(
        loc="upper left", ncols=3, fontsize=8, borderaxespad=0, handlelength=1, columnspacing=1
    )


def _draw_distributions(page: FigurePage, episodes: Episodes, roles: Roles) -> None:
    root = "action" if roles.actions else "obs"
    traces = traces_of(episodes, roles.actions or roles.observations, episodes.info)
    if not traces:
        return
    shown = traces[:MOST_DIMENSIONS]
    numbers = spread(len(episodes), _SAMPLED_EPISODES).tolist()
    # One stride for all, so that each episode keeps its weight.
    stride = math.ceil(episodes.lengths[numbers].mean() / _SAMPLED_STEPS)
    steps = [np.arange(0, episodes.lengths[number], stride) for number in numbers]
    values = np.concatenate([read_traces(episodes, shown, *at) for at in zip(numbers, steps)])

    notes = []
    if len(shown) < len(traces):
        notes.append(f"{len(shown)} of {len(traces)} dimensions")
    if len(values) < episodes.num_steps:
        notes.append(f"{len(values):,} sampled steps")
    page.top -= 0.1
    page.text(f"{root} distributions", _ACTIONS_LEFT, size=10, weight="bold")
    note = ", ".join([*notes, "square-root scale"])
    page.text(note, LEFT + WIDTH, size=8, ha="right", color=MUTED)
    page.top += 0.1

    columns = min(4, math.ceil(len(shown) / 2))
    rows = math.ceil(len(shown) / columns)
    width = (LEFT + WIDTH - _ACTIONS_LEFT + _GAP) / columns
    height = max(0.5, (1.85 + 0.28) / rows - 0.48)
    for number, trace in enumerate(shown):
        if number % columns == 0:
            page.top += 0.2 if number == 0 else height + 0.48
        axes = page.axes(height, _ACTIONS_LEFT + number % columns * width, width - _GAP)
        _draw_histogram(axes, values[:, number], trace.label)
    page.top += height + 0.05


def _draw_histogram(axes: Any, values: np.ndarray, label: str) -> None:
    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if len(known) else (0, 0)
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-20):
        low, high = low - max(1, abs(low)), high + max(1, abs(high))
    counts, edges = np.histogram(known, 41, (low, high))
    # The square root keeps rare values visible beside a peak at zero.
    axes.stairs(np.sqrt(counts), edges, fill=True, color=BLUE)
    axes.set_title(label, loc="left", size=8, pad=3)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=3)
    axes.xaxis.set_major_formatter("{x:.4g}")
