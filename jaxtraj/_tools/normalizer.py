"""The `Normalizer`, and its JSON file. Every released version of that must stay readable."""

import errno
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.paths import Tree, by_leaf, most_specific, nest, reroot, root
from jaxtraj._batches.stream import Transform
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.selection import OBS_VIEWS
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json
from jaxtraj._io.own_files import written_atomically
from jaxtraj._sampling.source import Source
from jaxtraj._tools.grain_map import GrainMap
from jaxtraj._tools.scaling import Mode, Scaling, checked_mode
from jaxtraj._tools.stats import measure
from jaxtraj._tools.summaries import Stats, far_outliers

_FORMAT = "jaxtraj.Normalizer"
_VERSION = 1
Skip = Mapping[str, int | Iterable[int]]


@jax.tree_util.register_static
class Normalizer(GrainMap):
    """Shifts and scales leaves to float32, on NumPy or under `jit`, with any leading axes.

    `next_obs` and `goal_obs` are treated as `obs` is. Bool leaves and leaves with no mode stay as
    they are. A dimension whose std or range is under 1e-6 is shifted, not scaled.

    Args:
        stats: A tree of `Stats`, or of dicts with their fields, such as a pretrained model's.
        modes: For a path, `"standard"`, `"minmax"` or `"quantile"` (q01 to q99); both ranges
            map to [-1, 1]. The most specific path wins.
        skip: For a path, the indices on the last axis that stay as they are.
        clip: Keeps the results of `"minmax"` and `"quantile"` within [-1, 1].

    Example:
        >>> modes = {"obs": "standard", "action": "minmax"}
        >>> norm = jaxtraj.Normalizer.fit(episodes, modes, skip={"action": [-1]})
        >>> action = norm(episodes.steps())["action"]
        >>> action.min(axis=0), action.max(axis=0)
        (array([-1., -1., -1., -1.], dtype=float32), array([1., 1., 1., 1.], dtype=float32))
        >>> restored = norm.invert({"action": action})["action"]
        >>> np.allclose(restored, episodes.steps()["action"], atol=1e-6)
        True
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        stats: Mapping[str, Any],
        modes: Mapping[str, Mode],
        *,
        skip: Skip | None = None,
        clip: bool = False,
    ) -> None:
        _require_modes(modes)
        if not isinstance(clip, bool | np.bool_):
            raise TypeError(f"`clip` must be True or False, not {clip!r}.")
        table = _flat_stats(stats)
        chosen = _leaf_modes(modes, table)
        skipped = by_leaf("skip", skip or {}, chosen)
        self._clip = bool(clip)
        self._scalings = {
            path: Scaling(path, table[path], mode, skipped.get(path, ()), self._clip)
            for path, mode in chosen.items()
        }

    @classmethod
    def fit(
        cls,
        data: Episodes | Source,
        modes: Mapping[str, Mode],
        *,
        transform: Transform | None = None,
        skip: Skip | None = None,
        clip: bool = False,
    ) -> "Normalizer":
        """A normaliser from `stats(data, list(modes), transform=transform)`.

        So a mode for `"obs"` leaves the images under it unread and unchanged. It warns where
        `"quantile"` without `clip` would map a value beyond 100.
        """
        _require_modes(modes)
        measured = measure(data, list(modes), transform)
        norm = cls({path: x.result() for path, x in measured.items()}, modes, skip=skip, clip=clip)
        # A flag must stay as it is even when a robot later reports it as 0.0 or 1.0.
        for path, old in norm._scalings.items():
            if path in measured and measured[path].dtype == bool:
                every = range(old.shape[-1] if old.shape else 1)
                norm._scalings[path] = Scaling(path, old.stats, old.mode, every, norm.clip)
        for path, scaling in norm._scalings.items():
            is_unbounded = scaling.mode == "quantile" and not clip
            if is_unbounded and (problem := far_outliers(scaling.stats, scaling.skip)):
                warn(f"{path!r}: {problem}")
        return norm

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Normalizer":
        """Reads a file from `save`. The result equals the normaliser that was saved."""
        norm = object.__new__(cls)
        norm._scalings, norm._clip = _read(path)
        return norm

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the statistics and options as versioned JSON, atomically."""
        _write(path, self._text)

    @property
    def stats(self) -> Tree:
        """The tree of `Stats` of the leaves that have a mode."""
        return nest({path: scaling.stats for path, scaling in self._scalings.items()})

    @property
    def modes(self) -> dict[str, Mode]:
        """The mode of each leaf, by its path."""
        return {path: scaling.mode for path, scaling in self._scalings.items()}

    @property
    def skip(self) -> dict[str, list[int]]:
        """The dimensions that stay as they are, for the leaves that have any."""
        return {path: list(s.skip) for path, s in self._scalings.items() if s.skip}

    @property
    def clip(self) -> bool:
        """Whether ranges are clipped to [-1, 1]."""
        return self._clip

    def __call__(self, batch: Mapping[str, Any], rng: object = None) -> Tree:
        """A new tree with its leaves normalised. `rng` is ignored, so this can be a `transform`."""
        return self._map(batch, invert=False)

    def invert(self, batch: Mapping[str, Any]) -> Tree:
        """A new tree in the data's own units, as float32. What was clipped stays so."""
        return self._map(batch, invert=True)

    def map(self, element: Mapping[str, Any]) -> Tree:
        """The same as calling it, under the name that Grain's transformations have."""
        return self(element)

    def output_spec(self, input_spec: Mapping[str, Any]) -> Tree:
        """The shapes and dtypes that it makes of these, for Grain's element specs."""

        def after(keys: tuple[Any, ...], leaf: Any) -> Any:
            if leaf.dtype == bool or "/".join(str(key.key) for key in keys) not in self._by_path:
                return leaf
            sharding = getattr(leaf, "sharding", None)
            return jax.ShapeDtypeStruct(leaf.shape, np.float32, sharding=sharding)

        return jax.tree.map_with_path(after, dict(input_spec))

    def _for_blocks(self, source: Source) -> Callable[[Tree], Tree] | None:
        """For `batches`: what normalises many batches of this source at once, in place."""
        return self._in_place if type(self).__call__ is Normalizer.__call__ else None

    def _in_place(self, batch: Tree) -> Tree:
        return self._map(batch, invert=False, overwrite=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Normalizer) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"Normalizer(modes={self.modes}, skip={self.skip}, clip={self.clip})"

    @cached_property
    def _text(self) -> str:
        return _to_text(self._scalings, self._clip)

    @cached_property
    def _by_path(self) -> dict[str, Scaling]:
        return _with_views(self._scalings)

    @cached_property
    def _branches(self) -> set[str]:
        return {path[:n] for path in self._by_path for n, c in enumerate(path) if c == "/"}

    def _map(self, batch: Mapping[str, Any], invert: bool, overwrite: bool = False) -> Tree:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A Normalizer takes a dict, as in {{'action': x}}, not {type(batch).__name__}."
            )
        # The tree is walked, not flattened, so that keys with slashes and empty branches survive.
        found: list[str] = []

        def visit(path: str, node: Any) -> Any:
            is_branch = isinstance(node, Mapping)
            if path in (self._by_path if is_branch else self._branches):
                raise SelectionError(
                    f"{path!r} is {'a dict' if is_branch else 'one array'} here, but the "
                    f"statistics are for {listing(self._scalings)}. Normalise before reshaping "
                    "the tree."
                )
            if is_branch:
                return {key: visit(f"{path}/{key}", child) for key, child in node.items()}
            if path not in self._by_path:
                return node
            found.append(path)
            values = node if isinstance(node, jax.Array) else np.asarray(node)
            if values.dtype == bool:
                return node
            table = self._by_path[path].table
            table.leading_axes(path, values)
            return table.apply(values, None, invert, overwrite)

        result = {key: visit(str(key), node) for key, node in batch.items()}
        if not found:
            raise SelectionError(
                f"The tree, with the keys {listing(batch)}, has none of the leaves to normalise: "
                f"{listing(self._scalings)}. Nest it as a batch is, as in {{'obs': obs}}."
            )
        return result


def _require_modes(modes: Any) -> None:
    if not isinstance(modes, Mapping):
        raise TypeError(f"`modes` maps paths to modes, as in {{'obs': 'standard'}}, not {modes!r}.")
    if not modes:
        raise ValueError("`modes` is empty. Name a path, as in {'obs': 'standard'}.")
    for key, mode in modes.items():
        checked_mode(key, mode)


def _flat_stats(tree: Any, path: str = "") -> dict[str, Stats]:
    """By path. A dict that holds no dict is one leaf's fields, as other tools save them."""
    if path and isinstance(tree, Stats):
        return {path: tree}
    if not isinstance(tree, Mapping):
        raise TypeError(
            f"`stats` must be a tree of `Stats`, as in {{'action': Stats(...)}}, but has "
            f"{type(tree).__name__} at {path or 'its top'!r}. For data, use `Normalizer.fit`."
        )
    if path and not any(isinstance(value, Mapping | Stats) for value in tree.values()):
        return {path: Stats(*map(tree.get, Stats._fields))}
    flat: dict[str, Stats] = {}
    for key, branch in tree.items():
        flat |= _flat_stats(branch, f"{path}/{key}" if path else key)
    return flat if path else _with_views(flat)


def _with_views(table: Mapping[str, Any]) -> dict[str, Any]:
    """With the entries of `obs` repeated for `next_obs` and `goal_obs`."""
    observations = [path for path in table if root(path) == "obs"]
    return {**table, **{reroot(p, view): table[p] for view in OBS_VIEWS for p in observations}}


def _leaf_modes(modes: Mapping[str, str], paths: Iterable[str]) -> dict[str, str]:
    """The mode of each leaf, without the views that follow `obs`."""
    keys = most_specific("modes", modes, paths)
    chosen = {}
    for path, key in keys.items():
        followed = keys.get(reroot(path, "obs")) if root(path) in OBS_VIEWS else None
        if followed is None:
            chosen[path] = modes[key]
        elif root(key) in OBS_VIEWS and modes[key] != modes[followed]:
            raise ValueError(f"{key!r} is always normalised as {followed!r} is. Leave it out.")
    return chosen


def _to_text(scalings: Mapping[str, Scaling], clip: bool) -> str:
    """One line for each field. Floats are written so that they read back exactly."""
    leaves = []
    for path, scaling in sorted(scalings.items()):
        known = {k: np.asarray(v).tolist() for k, v in scaling.stats._asdict().items()}
        fields = {"mode": scaling.mode, "skip": scaling.skip} | known
        lines = [f'      "{k}": {json.dumps(v)}' for k, v in fields.items() if v is not None]
        leaves.append(f"    {json.dumps(path)}: {{\n" + ",\n".join(lines) + "\n    }")
    head = f'  "format": "{_FORMAT}",\n  "version": {_VERSION},\n  "clip": {json.dumps(clip)},\n'
    return "{\n" + head + '  "leaves": {\n' + ",\n".join(leaves) + "\n  }\n}\n"


def _write(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(target) as stream:
        stream.write(text.encode())


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Scaling], bool]:
    file = os.path.expanduser(path)
    if not (location := Location(file)).exists():  # A wrong argument, not a damaged dataset.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file)
    content = read_json(location.file())
    if content.get("format") != _FORMAT:
        raise FormatError(
            "not a file from `Normalizer.save`. For another tool's statistics, read "
            "them with `json` and pass them to Normalizer(stats, modes).",
            file=str(file),
        )
    if content.get("version") != _VERSION:
        raise FormatError(
            f"has version {content.get('version')!r}, and this jaxtraj reads version "
            f"{_VERSION}. Upgrade jaxtraj.",
            file=str(file),
        )
    clip, leaves = content.get("clip"), content.get("leaves")
    try:
        if not (isinstance(clip, bool) and isinstance(leaves, dict) and leaves):
            raise ValueError("It needs 'clip', true or false, and an object 'leaves'.")
        scalings = {}
        for key, fields in leaves.items():
            if not (isinstance(fields, dict) and {"mode", "skip"} <= fields.keys()):
                raise ValueError(f"The leaf {key!r} needs a 'mode' and a 'skip'.")
            stats = Stats(*map(fields.get, Stats._fields))
            scalings[key] = Scaling(key, stats, fields["mode"], fields["skip"], clip)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{error} Repair the file, or save it again.", file=str(file)) from error
    return scalings, clip
