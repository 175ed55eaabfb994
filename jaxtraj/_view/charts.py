"""The player's traces, as SVG that stretches to its width and shows without a script."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from jaxtraj._view.markup import tag
from jaxtraj._view.traces import LINE_COLOURS

# The side of the square that lines are drawn in, at whole numbers.
_GRID = 2000
_MOST_POINTS = 600


def chart(title: str, labels: Sequence[str], steps: np.ndarray, values: np.ndarray) -> Element:
    """Lines through `(steps, labels)` values, under a legend with a place for each one's value.

    It has a view of all lines, and a hidden one of each alone: beside a gripper that goes from 0
    to 1, a motion of millimetres is flat.
    """
    x = steps / max(1, steps[-1]) * _GRID
    views = [_view(x, values.T, LINE_COLOURS)]
    if len(labels) > 1:
        views += [_view(x, line[None], [colour]) for line, colour in zip(values.T, LINE_COLOURS)]
    for view in views[1:]:
        view.set("hidden", "")
    keys = []
    for label, colour in zip(labels, LINE_COLOURS):
        swatch, name = tag("i", style=f"background:{colour}"), "" if label == title else label
        content = swatch, tag("span", "", name), tag("span", "jt-value")
        keys.append(tag("button" if len(labels) > 1 else "span", "jt-key", *content))
    legend = tag("div", "jt-legend", tag("b", "", title), *keys)
    return tag("div", "jt-chart" if len(labels) > 1 else "jt-chart jt-low", legend, *views)


def _view(x: np.ndarray, lines: np.ndarray, colours: Sequence[str]) -> Element:
    """Lines on one scale, beside its limits."""
    known = lines[np.isfinite(lines)]
    limits = sorted({known.min(), known.max()}, reverse=True) if len(known) else []
    depths = (limits[0] - lines) / np.ptp(limits) if len(limits) > 1 else lines * 0 + 0.5
    paths = [tag("path", d=_path(x, y * _GRID), stroke=c) for y, c in zip(depths, colours)]
    picture = tag("svg", "", *paths, viewBox=f"0 0 {_GRID} {_GRID}", preserveAspectRatio="none")
    return tag(
        "div",
        "jt-view",
        tag("div", "jt-axis jt-muted", *(tag("span", "", as_number(limit)) for limit in limits)),
        tag("div", "jt-plot", picture, tag("div", "jt-cursor")),
    )


def as_number(value: float) -> str:
    return f"{value:.4g}" if abs(value) >= 1 else f"{value + 0:.3g}"


def _peaks(line: np.ndarray) -> np.ndarray:
    """Which points to draw: the lowest and highest of each stretch, so that a spike stays."""
    if len(line) <= _MOST_POINTS:
        return np.arange(len(line))
    width = math.ceil(2 * len(line) / _MOST_POINTS)
    stretches = np.pad(line, (0, -len(line) % width), "edge").reshape(-1, width)
    extremes = [np.nan_to_num(sign * stretches, nan=np.inf).argmin(axis=1) for sign in (1, -1)]
    chosen = np.stack(extremes) + np.arange(0, len(line), width)
    return np.union1d(chosen, [0, len(line) - 1])


def _path(x: np.ndarray, y: np.ndarray) -> str:
    """With a gap at each NaN. `h0` makes a dot of a point that has no neighbour."""
    parts, is_joined, kept = [], False, _peaks(y)
    for left, top in zip(x[kept].tolist(), y[kept].tolist()):
        if is_known := not math.isnan(top):
            parts.append(f"L{left:.0f} {top:.0f}" if is_joined else f"M{left:.0f} {top:.0f}h0")
        is_joined = is_known
    return "".join(parts)
