"""What Matplotlib's pictures and films share: the style, and a page laid out in inches."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxtraj._base.errors import require, shortened

INK, MUTED, FAINT = "#1f2933", "#66727f", "#e4e8ec"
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


@contextlib.contextmanager
def our_style() -> Iterator[None]:
    """For all of drawing and saving, whatever the user's own settings for Matplotlib are."""
    style = require("matplotlib.style", "plot", "`jaxtraj plot`")
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class Page:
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


def note_rest(page: Page, count: int, what: str) -> None:
    if count > 0:
        page.top += 0.25
        page.text(f"{count:,} more {what} are not shown; choose with --keys.", color=MUTED)
