"""One episode as HTML that plays. It holds its frames and its script, and asks for nothing."""

import base64
import io
import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO
from xml.etree.ElementTree import Element

import numpy as np

from jaxtraj._base.errors import shortened
from jaxtraj._base.progress import progress_bar
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._view.markup import as_html, asset, heading, tag, widget
from jaxtraj._view.scene import (
    LINE_COLOURS,
    MOST_CAMERAS,
    MOST_DIMENSIONS,
    Band,
    Camera,
    Scene,
    Trace,
    in_panels,
)

# Together these keep a player under 8 MB, since notebooks are saved, sent and put in git.
_MOST_STEPS, _MOST_FRAMES, _FRAME_BYTES, _LONGEST_INSTRUCTION = 1000, 800, 3_500_000, 200
_LONGEST_SIDE = 480
# What a photograph takes as a JPEG that looks clean.
_BYTES_PER_PIXEL = 0.13
# JPEG's quality, and how coarsely colour is kept, from best to worst.
_QUALITIES = ((92, "4:4:4"), (85, "4:2:0"), (70, "4:2:0"), (50, "4:2:0"))
_SPEEDS = (0.25, 0.5, 1, 2, 4, 8)
_PAGE_STYLE = ":root{color-scheme:light dark}body{max-width:1200px;margin:24px auto;padding:0 16px}"

# The side of the square that lines are drawn in, at whole numbers.
_GRID = 2000
_MOST_POINTS = 600


class Player:
    """What `Episodes.show` returns."""

    def __init__(self, scene: Scene) -> None:
        self._name, self._html = scene.meta["name"], as_html(_player(scene))
        self._shown_in: int | None = None

    def __repr__(self) -> str:
        return f"<Player of {self._name!r}; it plays in a notebook>"

    def _repr_html_(self) -> str:
        return self._html

    def _ipython_display_(self) -> None:
        """Once in a cell, though `show` has displayed it and it is the cell's value too."""
        cell = sys.modules["IPython"].get_ipython().execution_count
        if cell != self._shown_in:
            self._shown_in = cell
            bundle = {"text/html": self._html, "text/plain": repr(self)}
            sys.modules["IPython"].display.display(bundle, raw=True)


def show(episodes: Episodes, wanted: int | str) -> Player:
    """Displays the player at once, so that a loop shows each of its episodes."""
    player = Player(Scene(episodes, wanted))
    if "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None:
        player._ipython_display_()
    return player


def write_page(stream: BinaryIO, scene: Scene) -> None:
    head = [
        tag("meta", charset="utf-8"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "", shortened(scene.title, 100)),
        tag("style", "", _PAGE_STYLE),
    ]
    page = tag("html", "", tag("head", "", *head), tag("body", "", _player(scene)), lang="en")
    stream.write(f"<!doctype html>\n{as_html(page)}\n".encode())


def _player(scene: Scene) -> Element:
    cameras = scene.cameras()
    stride = scene.stride(min(_MOST_STEPS, _MOST_FRAMES // max(1, len(cameras))))
    steps = scene.played(stride)
    frames = _frames(cameras, steps)
    instructions = scene.instructions(steps, _LONGEST_INSTRUCTION)
    charts, values = _charts(scene, steps)
    views = [
        tag("div", "jt-camera", tag("img", src=own[0], alt=name), tag("div", "jt-muted", name))
        for name, own in zip((shortened(camera.path, 100) for camera in cameras), frames)
    ]
    columns = [
        tag("div", name, *content)
        for name, content in (("jt-cameras", views), ("jt-charts", charts))
        if content
    ]
    texts = list(dict.fromkeys(instructions))
    data = {
        "fps": scene.fps,
        "steps": steps.tolist(),
        "texts": texts,
        "instructions": list(map(texts.index, instructions)),
        "values": values,
        "frames": frames,
    }
    # Inside a script element only `<` could end it, or start anything else.
    stored = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return widget(
        "jt-player",
        heading(shortened(scene.title, 100), [*scene.facts, *_omissions(scene, stride)]),
        tag("div", "jt-instruction", instructions[0]),
        _controls(len(steps)),
        *(tag("span", "jt-marked", str(m), style=f"border-color:{m.colour}") for m in scene.marks),
        tag("div", "jt-stage", *columns),
        tag("script", "jt-data", stored, type="application/json"),
        tag("script", "", asset("player.js")),
    )


def _omissions(scene: Scene, stride: int) -> Iterator[str]:
    if stride > 1:
        yield f"playing one step in {stride:,}"
    if len(scene.camera_paths) > MOST_CAMERAS:
        yield f"{MOST_CAMERAS} of {len(scene.camera_paths):,} cameras"
    for title, traces in (("action", scene.actions), ("obs", scene.observations)):
        if len(traces) > MOST_DIMENSIONS:
            yield f"{MOST_DIMENSIONS} of {len(traces):,} {title} dimensions"


def _controls(count: int) -> Element:
    speeds = [tag("option", "", f"{speed:g}x", value=str(speed)) for speed in _SPEEDS]
    speeds[_SPEEDS.index(1)].set("selected", "")
    limits = {"min": "0", "max": str(count - 1), "value": "0", "autocomplete": "off"}
    return tag(
        "div",
        "jt-controls",
        tag("button", "jt-play", "Play"),
        tag("input", type="range", **limits, aria_label="step"),
        tag("span", "jt-step", "step 0"),
        tag("select", "", *speeds, aria_label="speed"),
    )


def _charts(scene: Scene, steps: np.ndarray) -> tuple[list[Element], list[list[str]]]:
    """The charts, and for each of their lines in turn its value at each of the steps."""
    values: list[list[str]] = []

    def charts(title: str, traces: list[Trace]) -> Iterator[Element]:
        for columns in in_panels(min(len(traces), MOST_DIMENSIONS)):
            own = [traces[column] for column in columns]
            values.extend(list(map(as_number, line)) for line in scene.read(own, steps).T.tolist())
            lines = scene.read(own, scene.traced)
            made = chart(title, [trace.label for trace in own], scene.traced, lines)
            for plot in made.iterfind(".//div[@class='jt-plot']"):
                plot.extend(_band(mark, scene.length) for mark in scene.marks)
            yield made

    shown = [*charts("action", scene.actions)]
    for signal in scene.signals:
        shown += charts(signal.path, [signal])
    state = [*charts("obs", scene.observations)]
    if state and scene.actions:
        state = [tag("details", "", tag("summary", "jt-muted", "obs"), *state)]
    return shown + state, values


def _band(mark: Band, length: int) -> Element:
    left, right = (min(max((x - 0.5) / max(1, length - 1), 0), 1) for x in (mark.start, mark.stop))
    style = f"left:{left:.2%};width:{right - left:.2%};background:{mark.colour}"
    return tag("div", "jt-band", style=style)


def _frames(cameras: list[Camera], steps: np.ndarray) -> list[list[str]]:
    """Each camera's frames as data URLs."""
    frames: list[list[str]] = [[] for _ in cameras]
    count = len(cameras) * len(steps)
    with progress_bar(None, "Reading frames", count, "frame") as advance:
        for camera, own in zip(cameras, frames):
            for jpeg in _jpegs(camera, steps, _FRAME_BYTES // count):
                own.append("data:image/jpeg;base64," + base64.b64encode(jpeg).decode())
                advance(1)
    return frames


def _jpegs(camera: Camera, steps: np.ndarray, allowance: int) -> Iterator[bytes]:
    """None is larger than `allowance`. Quality gives way first, then size; neither comes back."""
    width, height = camera.width, camera.height
    affordable = math.sqrt(allowance / _BYTES_PER_PIXEL / (width * height))
    scale = min(1, affordable, _LONGEST_SIDE / max(width, height))
    level = 0
    for picture in camera.pictures(steps, (math.ceil(width * scale), math.ceil(height * scale))):
        jpeg = _jpeg(picture, level)
        while len(jpeg) > allowance:
            level += 1
            jpeg = _jpeg(picture, level)
        yield jpeg


def _jpeg(picture: Any, level: int) -> bytes:
    last, stream = len(_QUALITIES) - 1, io.BytesIO()
    picture = picture.reduce(1 + max(0, level - last))
    quality, colour = _QUALITIES[min(level, last)]
    picture.save(stream, "JPEG", quality=quality, subsampling=colour, optimize=True)
    return stream.getvalue()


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
        is_known = not math.isnan(top)
        if is_known:
            parts.append(f"L{left:.0f} {top:.0f}" if is_joined else f"M{left:.0f} {top:.0f}h0")
        is_joined = is_known
    return "".join(parts)
