"""The two pictures that `jaxtraj plot` draws: one episode, and a whole dataset."""

import math
from typing import Any

import numpy as np

from jaxtraj._cli import drawing
from jaxtraj._cli.drawing import LEFT, WIDTH, Page, spread
from jaxtraj._cli.output import counted, shortened
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._tools.checks.roles import is_vector

_MOST_STEPS = 20_000
_MOST_DIMENSIONS = 32
_SAMPLED_EPISODES, _SAMPLED_STEPS = 200, 1000
_LENGTHS_WIDTH = 3.7
_ACTIONS_LEFT = LEFT + _LENGTHS_WIDTH + 0.45
_GAP = 0.25


def episode_figure(episodes: Episodes, number: int, name: str) -> Any:
    """A filmstrip for each camera, over action and reward traces."""
    meta = episodes.meta[number]
    length = meta["length"]
    outcome = drawing.OUTCOMES[meta["success"]][0]
    facts = [counted(length, "step"), outcome, meta["task"]]
    page = Page(f"{name}: {meta['name']}", facts)

    filmed = spread(length, drawing.FRAMES_IN_A_ROW).tolist()
    drawing.draw_cameras(
        page, episodes, [(number, t) for t in filmed], [f"step {t}" for t in filmed]
    )

    steps = spread(length, _MOST_STEPS)
    panels = [*_draw_actions(page, episodes, number, steps)]
    panels += _draw_reward(page, episodes, number, steps)
    # These limits put each frame of the filmstrip above its own step.
    last = max(length, drawing.FRAMES_IN_A_ROW) - 1
    margin = last / (drawing.FRAMES_IN_A_ROW - 1) / 2
    for axes in panels:
        axes.set_xlim(-margin, last + margin)
        axes.set_xticks(filmed)
        axes.tick_params(labelbottom=axes is panels[-1])
        axes.grid()
    if panels:
        panels[-1].set_xlabel("step")
        page.top += 0.35
    return page.finish()


def _draw_actions(page: Page, episodes: Episodes, number: int, steps: np.ndarray) -> list[Any]:
    root, traces = drawing.traces_of(episodes)
    shown = traces[:_MOST_DIMENSIONS]
    if not shown:
        return []
    values = drawing.read_traces(episodes, shown, number, steps)
    panels = []
    count = math.ceil(len(shown) / len(drawing.LINE_COLOURS))
    for columns in np.array_split(np.arange(len(shown)), count):
        page.heading(root)
        axes = _panel(page, 1.7 if count == 1 else 1.3)
        lines = [
            axes.plot(steps, values[:, column], **_line(colour, steps))[0]
            for column, colour in zip(columns, drawing.LINE_COLOURS)
        ]
        _legend(axes, lines, [shown[column].label for column in columns])
        panels.append(axes)
    drawing.note_rest(page, len(traces) - len(shown), "dimensions")
    return panels


def _draw_reward(page: Page, episodes: Episodes, number: int, steps: np.ndarray) -> list[Any]:
    signals = {
        path: drawing.read_steps(leaf, number, steps)[:, 0]
        for path, leaf in leaves_of(episodes).items()
        if path in ("reward", "success") and is_vector(path, leaf.column)
    }
    if not signals:
        return []
    page.heading("reward" if "reward" in signals else "success")
    axes = _panel(page, 0.9 if "reward" in signals else 0.45)
    if "reward" in signals:
        axes.plot(steps, signals["reward"], **_line(drawing.INK, steps))
    else:
        axes.plot(steps, signals["success"], drawstyle="steps-mid", **_line(drawing.GREEN, steps))
        axes.set(ylim=(-0.15, 1.15), yticks=[0, 1])
    if "success" in signals and (succeeded := signals["success"] > 0).any():
        edges = np.append(steps, steps[-1] + 1) - 0.5
        style = {"color": drawing.GREEN, "alpha": 0.15, "linewidth": 0}
        band = axes.stairs(
            succeeded, edges, fill=True, transform=axes.get_xaxis_transform(), **style
        )
        if "reward" in signals:
            _legend(axes, [band], ["success"])
    return [axes]


def _panel(page: Page, height: float) -> Any:
    axes = page.axes(height)
    page.top += height - 0.05
    return axes


def _line(colour: str, steps: np.ndarray) -> dict[str, Any]:
    return {"color": colour, "linewidth": 1.5, "marker": "o" if len(steps) == 1 else None}


def _legend(axes: Any, handles: list[Any], labels: list[str]) -> None:
    """In one row, beside the heading."""
    is_crowded = sum(len(label) + 6 for label in labels) > 140
    axes.legend(
        handles,
        labels,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=math.ceil(len(labels) / (1 + is_crowded)),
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
    page = Page(name, facts)
    page.heading("episode lengths")
    top = page.top
    _draw_distributions(page, episodes)
    height, page.top = max(page.top - top, 1.9), top
    _draw_lengths(page.axes(height - 0.05, width=_LENGTHS_WIDTH), episodes)
    page.top += height + 0.3

    # Later episodes at later moments, so that the row also shows how the task goes.
    count = drawing.FRAMES_IN_A_ROW
    numbers = np.linspace(0, len(episodes) - 1, count).round().astype(int).tolist()
    shares = np.linspace(0, 1, count)
    moments = [(n, round(share * (episodes.lengths[n] - 1))) for n, share in zip(numbers, shares)]
    captions = [f"{shortened(episodes.meta[n]['name'], 18)}\nstep {t}" for n, t in moments]
    before = page.top
    drawing.draw_cameras(page, episodes, moments, captions)
    page.top += 0.1 * (page.top > before)  # The captions have two lines.
    return page.finish()


def _draw_lengths(axes: Any, episodes: Episodes) -> None:
    lengths = episodes.lengths
    width = math.ceil((np.ptp(lengths) + 1) / np.clip(2 * math.sqrt(len(lengths)), 10, 40))
    edges = np.arange(lengths.min(), lengths.max() + width + 1, width) - 0.5
    below = np.zeros(len(edges) - 1)
    for outcome, (label, colour) in drawing.OUTCOMES.items():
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


def _draw_distributions(page: Page, episodes: Episodes) -> None:
    root, traces = drawing.traces_of(episodes)
    if not traces:
        return
    shown = traces[:_MOST_DIMENSIONS]
    numbers = spread(len(episodes), _SAMPLED_EPISODES).tolist()
    # One stride for all, so that each episode keeps its weight.
    stride = math.ceil(episodes.lengths[numbers].mean() / _SAMPLED_STEPS)
    steps = [np.arange(0, episodes.lengths[number], stride) for number in numbers]
    values = np.concatenate(
        [drawing.read_traces(episodes, shown, *at) for at in zip(numbers, steps)]
    )

    notes = [f"{len(shown)} of {len(traces)} dimensions"] * (len(shown) < len(traces))
    notes += [f"{len(values):,} sampled steps"] * (len(values) < episodes.num_steps)
    page.top -= 0.1
    page.text(f"{root} distributions", _ACTIONS_LEFT, size=10, weight="bold")
    note = ", ".join([*notes, "square-root scale"])
    page.text(note, LEFT + WIDTH, size=8, ha="right", color=drawing.MUTED)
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
    axes.stairs(np.sqrt(counts), edges, fill=True, color=drawing.BLUE)
    axes.set_title(label, loc="left", size=8, pad=3)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=3)
    axes.xaxis.set_major_formatter("{x:.4g}")
