"""One episode as an MP4 or a GIF file: the cameras, beside traces with a moving cursor."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from jaxtraj._base.progress import progress_bar
from jaxtraj._containers.video.encoder import encode_video
from jaxtraj._view.figures import INK, LEFT, MUTED, WIDTH, FigurePage, draw_traces, note_rest
from jaxtraj._view.scene import MOST_CAMERAS, Camera, Scene, ending, spread

_MP4_DPI, _MP4_FPS, _MP4_SETTINGS = 140, 60, {"crf": 20, "preset": "veryfast"}
# Pillow holds all of a GIF's frames in memory, and browsers slow down one that is too quick.
_GIF_DPI, _GIF_FPS, _GIF_FRAMES, _GIF_LONGEST_PAUSE = 80, 25, 200, 60_000
# In inches: the box that the cameras fill, and the room beside and above each.
_BOX_WIDTH, _BOX_HEIGHT, _GAP, _CAPTION = 5.0, 4.4, 0.08, 0.3

_Rectangle = tuple[float, float, float, float]


def write_mp4(stream: BinaryIO, scene: Scene) -> None:
    stride = scene.stride(most_fps=_MP4_FPS)
    frames = _Film(scene, _MP4_DPI).frames(scene.played(stride))
    blocks = (np.asarray(frame)[None] for frame in frames)
    encode_video(stream, blocks, scene.fps / stride, 0, "plot", _MP4_SETTINGS)


def write_gif(stream: BinaryIO, scene: Scene) -> None:
    from PIL import Image

    stride = scene.stride(_GIF_FRAMES, _GIF_FPS)
    film, steps = _Film(scene, _GIF_DPI), scene.played(stride)
    # With one palette and no dithering, what stands still is stored once.
    sample = np.concatenate([*map(np.asarray, film.frames(steps[spread(len(steps), 4)]))])
    palette = Image.fromarray(sample).quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=1)
    first, *others = (
        f.quantize(palette=palette, dither=Image.Dither.NONE) for f in film.frames(steps)
    )
    # A GIF counts in hundredths of a second. Rounding each start keeps the pace of the whole.
    starts = 10 * np.round(np.arange(len(steps) + 1) * stride / scene.fps * 100)
    durations = np.diff(starts).clip(20, _GIF_LONGEST_PAUSE).astype(int).tolist()
    duration = durations if others else durations[0]
    first.save(stream, "GIF", save_all=True, append_images=others, duration=duration, loop=0)


class _Film:
    """The page is drawn once. Each frame is a copy with the cursor, the text and the cameras."""

    def __init__(self, scene: Scene, dpi: int) -> None:
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        self._scene, self._cameras = scene, scene.cameras()
        page = FigurePage(scene.title, scene.facts)
        moving = {"animated": True, "size": 11}
        self._counter = page.text("", LEFT + WIDTH, ha="right", color=MUTED, **moving)
        if any(scene.instructions(scene.traced, 4)):
            page.top += 0.32
        self._instruction = page.text("", **moving)
        top = page.top
        places, right = _place_cameras(page, self._cameras)
        bottom, page.top = page.top, top
        page.left = right + 0.65 if self._cameras else LEFT
        panels = draw_traces(page, scene)
        page.top, page.left = max(page.top, bottom), LEFT
        note_rest(page, len(scene.camera_paths) - MOST_CAMERAS, "cameras")
        for axes in panels:
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        line = {"color": INK, "linewidth": 1, "animated": True}
        self._cursors = [axes.axvline(0, **line) for axes in panels]

        self._figure = page.finish()
        self._figure.set_dpi(dpi)
        self._canvas = FigureCanvasAgg(self._figure)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(self._figure.bbox)
        self._boxes = [[max(1, round(inches * dpi)) for inches in place] for place in places]

    def frames(self, steps: np.ndarray) -> Iterator[Any]:
        """Pillow images, with the even sides that video players want."""
        from PIL import Image

        width, height = (side // 2 * 2 for side in self._canvas.get_width_height())
        views = [c.pictures(steps, (w, h)) for c, (_, _, w, h) in zip(self._cameras, self._boxes)]
        texts = self._scene.instructions(steps, 115)
        with progress_bar(None, "Drawing", len(steps), "frame") as advance:
            for step, text, *pictures in zip(steps.tolist(), texts, *views):
                self._canvas.restore_region(self._background)
                self._counter.set_text(f"step {step}")
                self._instruction.set_text(text)
                for cursor in self._cursors:
                    cursor.set_xdata([step, step])
                for artist in (self._counter, self._instruction, *self._cursors):
                    self._figure.draw_artist(artist)
                pixels = np.asarray(self._canvas.buffer_rgba())[:height, :width]
                frame = Image.fromarray(pixels).convert("RGB")
                for picture, (left, top, _, _) in zip(pictures, self._boxes):
                    frame.paste(picture, (left, top))
                yield frame
                advance(1)


def _place_cameras(page: FigurePage, cameras: list[Camera]) -> tuple[list[_Rectangle], float]:
    """Each one's `(left, top, width, height)`, in the grid that shows them largest, and its end."""
    if not cameras:
        return [], LEFT
    aspect = min(max(max(camera.height / camera.width for camera in cameras), 0.25), 2)

    def cell_width(columns: int) -> float:
        rows = math.ceil(len(cameras) / columns)
        return min(_BOX_WIDTH / columns - _GAP, (_BOX_HEIGHT / rows - _CAPTION) / aspect, 3.6)

    columns = max(range(1, len(cameras) + 1), key=cell_width)
    width, places = cell_width(columns), []
    page.top += 0.12
    for first in range(0, len(cameras), columns):
        page.top += _CAPTION - 0.1
        for left, camera in zip(itertools.count(LEFT, width + _GAP), cameras[first:][:columns]):
            page.text(ending(camera.path, round(14 * width)), left, size=8, color=MUTED)
            scale = min(width / camera.width, width * aspect / camera.height)
            places.append((left, page.top + 0.08, camera.width * scale, camera.height * scale))
        page.top += width * aspect + 0.1
    return places, LEFT + columns * (width + _GAP)
