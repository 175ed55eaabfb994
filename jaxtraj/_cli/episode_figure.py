"""The picture of one episode: a filmstrip for each camera, over action and reward traces."""

import math
from typing import Any

import numpy as np

from jaxtraj._cli import drawing
from jaxtraj._cli.drawing import Page, spread
from jaxtraj._cli.output import counted
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._tools.checks.leaves import is_vector

_MOST_STEPS = 20_000
_MOST_DIMENSIONS = 32


def episode_figure(episodes: Episodes, number: int, name: str) -> Any:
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
    for places in np.array_split(np.arange(len(shown)), count):
        page.heading(root)
        axes = _panel(page, 1.7 if count == 1 else 1.3)
        lines = [
            axes.plot(steps, values[:, place], **_line(colour, steps))[0]
            for place, colour in zip(places, drawing.LINE_COLOURS)
        ]
        _legend(axes, lines, [shown[place].label for place in places])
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
