"""What there is to see of one episode. The picture, the film and the player all start here."""

import math

import numpy as np

from jaxtraj._arrays.column import TEXT
from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import SelectionError, counted, listing, shortened
from jaxtraj._checks.roles import Roles, is_vector
from jaxtraj._episodes.episodes import Episodes, leaves_of, tasks_of
from jaxtraj._episodes.parts import DATASETS, part_names
from jaxtraj._view.cameras import MOST_CAMERAS, Camera
from jaxtraj._view.traces import OUTCOMES, Trace, read_steps, read_traces, spread, traces_of

_MOST_TRACED_STEPS = 20_000
_USUAL_FPS = 20.0


class Scene:
    """One episode, less what it lacks as a part of a padded mixture.

    Attributes:
        episode: As `Episodes` of one.
        fps: Steps per second, or a usual rate for a dataset that gives none.
        traced: The steps that lines are drawn through.
        camera_paths: All of them; `cameras()` gives those that there is room for.
        signals: The reward and the success flag, as far as there are any.
    """

    def __init__(self, episodes: Episodes, wanted: int | str, source: object = None) -> None:
        """`source` is for the title, unless the episode has a part's or an environment's name."""
        self.episode = episodes[[_position(episodes, wanted)]]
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
