"""The player's traces, as SVG that stretches to its width and shows without a script."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from jaxtraj._view.markup import tag
from jaxtraj._view.traces import LINE_COLOURS

# The side of the square that lines are drawn in, at whole numbers.
_GRID = 2000
_MOST_POINTS = 800


def chart(title: str, labels: Sequence[str], steps: np.ndarray, values: np.ndarray) -> Element:
    """Lines through `(steps, labels)` values, under a legend with a place for each one's value."""
    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if len(known) else (0, 0)
    heights = (values - low) / (high - low) if high > low else values * 0 + 0.5
    x, y = steps / max(1, steps[-1]) * _GRID, (1 - heights) * _GRID
    legend, lines = [], []
    for label, line, colour in zip(labels, y.T, LINE_COLOURS):
        swatch = tag("i", style=f"background:{colour}")
        name = [tag("span", "", label)] if label != title else []
        legend.append(tag("span", "jt-key", swatch, *name, tag("span", "jt-value")))
        kept = _peaks(line)
        lines.append(tag("path", d=_path(x[kept], line[kept]), stroke=colour))
    limits = [high, low] if high > low else [high] * bool(len(known))
    box = {"viewBox": f"0 0 {_GRID} {_GRID}", "preserveAspectRatio": "none"}
    picture = tag("svg", "", *lines, **box, role="img", aria_label=title)
    return tag(
        "div",
        "jt-chart" if len(labels) > 1 else "jt-chart jt-low",
        tag("div", "jt-legend", tag("b", "", title), *legend),
        tag("div", "jt-axis jt-muted", *(tag("span", "", as_number(x)) for x in limits)),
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
    parts, is_joined = [], False
    for left, top in zip(x.tolist(), y.tolist()):
        if is_known := not math.isnan(top):
            parts.append(f"L{left:.0f} {top:.0f}" if is_joined else f"M{left:.0f} {top:.0f}h0")
        is_joined = is_known
    return "".join(parts)
