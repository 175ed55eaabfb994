"""The `Normalizer`, and what it refuses of a batch or a source."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Self, get_args

import jax
import numpy as np

from jaxtraj._base.arguments import Transform, one_of
from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.executors import Executor
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.paths import Tree, flatten_tree, nest, root
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._normalize import normalizer_file
from jaxtraj._normalize.arithmetic import ScaleTable
from jaxtraj._normalize.fitting import Fitting, Skip, from_stats, require_options, with_views
from jaxtraj._normalize.precomputed import NormalisedBlocks
from jaxtraj._normalize.scaling import Mode, Name, PartScalings, Scaling
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.sources import Source
from jaxtraj._stats.masks import presence_of
from jaxtraj._stats.stats import StatsJob

By = Literal["dataset"]


class GrainMap:
    """Counts as a `grain.transforms.Map`, whether Grain is imported before or after it is made.

    Grain tells transformations apart with `isinstance`, which reads `__class__` first. Whoever
    asks has imported Grain by then, also in a worker process, so that is when this registers.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        base = getattr(sys.modules.get("grain.transforms"), "Map", None)
        if base is not None:
            base.register(GrainMap)
        return type(self)


@jax.tree_util.register_static
class Normalizer(GrainMap):
    """Shifts and scales leaves to float32, on NumPy or under `jit`, with any leading axes.

    `next_obs` and `goal_obs` are treated as `obs` is. Bool leaves and leaves with no mode stay as
    they are. A dimension whose std or range is under 1e-6 is shifted, not scaled. What a batch's
    `present` marks as absent gives zero. It is also a `grain.transforms.Map`.

    Args:
        stats: A tree of `Stats`, or of dicts with their fields, such as a pretrained model's.
        modes: For a path, `"standard"`, `"minmax"` or `"quantile"` (q01 to q99); both ranges
            map to [-1, 1]. The most specific path wins.
        skip: For a path, the indices on the last axis that stay as they are.
        clip: Keeps the results of `"minmax"` and `"quantile"` within [-1, 1].

    Examples:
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
    _scalings: Mapping[str, Scaling] | PartScalings
    __iter__ = None  # Else Python would try norm[0], norm[1] and so on.

    def __init__(
        self,
        stats: Mapping[str, Any],
        modes: Mapping[str, Mode],
        *,
        skip: Skip | None = None,
        clip: bool = False,
    ) -> None:
        require_options(modes, clip)
        self._clip = bool(clip)
        self._scalings = from_stats(stats, modes, skip, self._clip)

    @classmethod
    def fit(
        cls,
        data: Episodes | Source,
        modes: Mapping[str, Mode],
        *,
        transform: Transform | None = None,
        skip: Skip | None = None,
        clip: bool = False,
        by: By | None = None,
        max_records: int | None = None,
        executor: Executor | None = None,
    ) -> "Normalizer":
        """A normaliser from `stats(data, list(modes), transform=transform)`.

        So a mode for `"obs"` leaves the images under it unread and unchanged. A source's goals are
        scaled as the leaves that they come from. Where `"quantile"` without `clip` would map a
        value beyond 100, or q01 equals q99, that dimension takes its `min` and `max` for them.

        Args:
            data: Episodes, or a source, whose records then count one by one.
            modes: For a path, `"standard"`, `"minmax"` or `"quantile"`, as for `Normalizer`.
            transform: As for `batches`. The statistics are then those of its result.
            skip: For a path, the indices on the last axis that stay as they are.
            clip: Keeps the results of `"minmax"` and `"quantile"` within [-1, 1].
            by: `"dataset"` fits each part of a `concat` of a mapping on its own. The result picks
                by a batch's `dataset_id`; one that it does not know is an error, and under `jit`
                gives NaN. In `skip`, -1 is then each part's own last dimension, and a path may
                have indices for each part, as in `{"action": {"aloha": [6, 13], "lab": -1}}`.
            max_records: Fits on only this many records, as in `stats`; by dataset, of each part.
            executor: As for `stats`.

        Examples:
            >>> parts = {"sim": episodes[:5], "lab": episodes[5:]}
            >>> mixed = jaxtraj.concat(parts, pad={"action": 6})
            >>> norm = jaxtraj.Normalizer.fit(mixed, {"action": "minmax"}, by="dataset")
            >>> norm(mixed[:5].steps())["action"].max(axis=0)
            array([1., 1., 1., 1., 0., 0.], dtype=float32)
            >>> norm["lab"].stats["action"].max.shape
            (4,)
        """
        require_options(modes, clip)
        one_of("by", by, (None, *get_args(By)))
        job = StatsJob(data, list(modes), transform, max_records, executor)
        fitting = Fitting(job, modes, skip, bool(clip))
        return cls._of(fitting.by_dataset() if by else fitting.pooled(), bool(clip))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> "Normalizer":
        """Reads a file from `save`. The result equals the normaliser that was saved.

        Args:
            path: The JSON file or its URL, from this release or an earlier one.
            storage_options: For a URL, as in `jaxtraj.load`.
        """
        return cls._of(*normalizer_file.read(path, storage_options))

    def save(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Writes the statistics and options as versioned JSON, atomically.

        Args:
            path: A file, here or in a bucket. Only an empty one or a normaliser's is replaced.
            storage_options: For a bucket, as in `jaxtraj.load`.
        """
        normalizer_file.write(path, self._text, storage_options)

    @property
    def stats(self) -> dict[Any, Any]:
        """The tree of `Stats` of the leaves that have a mode; by dataset, one for each name."""
        return self._for_each(lambda own: nest({path: s.stats for path, s in own.items()}))

    @property
    def modes(self) -> dict[str, Mode]:
        """The mode of each leaf, by its path."""
        parts = self._parts.fitted.values() if self._parts else [self._scalings]
        return {path: s.mode for own in parts for path, s in own.items()}  # type: ignore[union-attr]

    @property
    def skip(self) -> dict[Any, Any]:
        """The dimensions that stay as they are, by path; by dataset, such a dict for each name."""
        return self._for_each(lambda own: {path: list(s.skip) for path, s in own.items() if s.skip})

    @property
    def clip(self) -> bool:
        """Whether ranges are clipped to [-1, 1]."""
        return self._clip

    def __getitem__(self, name: Name | list[Any]) -> "Normalizer":
        """Of one fitted by dataset: a part's plain normaliser, at that part's own widths.

        Args:
            name: A part's name. A list of names gives the normaliser for a mixture of those
                parts, in that order.
        """
        parts = self._parts
        if parts is None:
            raise TypeError("Only a normaliser from fit(..., by='dataset') has one for each part.")
        if isinstance(name, list):
            return self._of(parts.reordered(name), self._clip)
        scalings = parts.named(name)
        if not scalings:
            raise KeyError(
                f"{name!r} has none of the leaves to normalise: {listing(parts.shapes)}."
            )
        return self._of(scalings, self._clip)

    def __call__(self, batch: Mapping[str, Any], rng: object = None) -> Tree:
        """A new tree with its leaves normalised.

        Args:
            batch: A step, an episode or a batch, with some or all of the leaves that have a mode.
            rng: Ignored. It is there so that a normaliser can be the `transform` of `batches`.
        """
        return self._map(batch, invert=False)

    def invert(self, batch: Mapping[str, Any]) -> Tree:
        """A new tree in the data's own units, as float32. What was clipped stays so.

        A leaf that float32 would round, such as a Unix time, comes as float64. On a device that
        has none, it is an error.

        Args:
            batch: Normalised leaves under their paths, such as `{"action": predicted}`.
        """
        return self._map(batch, invert=True)

    def map(self, element: Mapping[str, Any]) -> Tree:
        """The same as calling it, under the name that Grain's transformations have.

        Args:
            element: A record or a batch.
        """
        return self(element)

    def output_spec(self, input_spec: Mapping[str, Any]) -> Tree:
        """The shapes and dtypes that it makes of these, for Grain's element specs.

        Args:
            input_spec: A tree with the shape and dtype of each leaf.
        """

        def after(keys: tuple[Any, ...], leaf: Any) -> Any:
            if leaf.dtype == bool or "/".join(str(key.key) for key in keys) not in self._by_path:
                return leaf
            sharding = getattr(leaf, "sharding", None)
            return jax.ShapeDtypeStruct(leaf.shape, np.float32, sharding=sharding)

        return jax.tree.map_with_path(after, dict(input_spec))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Normalizer) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        by = ", by='dataset'" if self._parts else ""
        return f"Normalizer(modes={self.modes}, skip={self.skip}, clip={self.clip}{by})"

    @classmethod
    def _of(cls, scalings: Mapping[str, Scaling] | PartScalings, clip: bool) -> Self:
        norm = object.__new__(cls)
        norm._scalings, norm._clip = scalings, clip
        return norm

    @property
    def _parts(self) -> PartScalings | None:
        return self._scalings if isinstance(self._scalings, PartScalings) else None

    @property
    def _leaves(self) -> Mapping[str, ScaleTable]:
        if isinstance(self._scalings, PartScalings):
            return self._scalings.tables
        return {path: scaling.table for path, scaling in self._scalings.items()}

    @cached_property
    def _text(self) -> str:
        return normalizer_file.to_text(self._scalings, self._clip)

    @cached_property
    def _by_path(self) -> dict[str, ScaleTable]:
        return with_views(self._leaves)

    @cached_property
    def _branches(self) -> set[str]:
        return {path[:n] for path in self._by_path for n, c in enumerate(path) if c == "/"}

    def _for_each(self, describe: Callable[[Mapping[str, Scaling]], Tree]) -> dict[Any, Any]:
        if isinstance(self._scalings, PartScalings):
            return {name: describe(own) for name, own in self._scalings.fitted.items()}
        return describe(self._scalings)

    def _map(
        self,
        batch: Mapping[str, Any],
        invert: bool,
        overwrite: bool = False,
        done: Collection[str] = (),
    ) -> Tree:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A Normalizer takes a dict, as in {{'action': x}}, not {type(batch).__name__}."
            )
        if not (invert or overwrite):  # In `batches`, the source has told.
            require_scaled_goals_in(batch, self._by_path)
        ids = self._parts.ids_in(batch) if self._parts else None
        present = presence_of(batch)
        # The tree is walked, not flattened, so that keys with slashes and empty branches survive.
        found: list[str] = []

        def visit(path: str, node: Any) -> Any:
            is_branch = isinstance(node, Mapping)
            if path in (self._by_path if is_branch else self._branches):
                raise SelectionError(
                    f"{path!r} is {'a dict' if is_branch else 'one array'} here, but the "
                    f"statistics are for {listing(self._leaves)}. Normalise before reshaping "
                    "the tree."
                )
            if is_branch:
                return {key: visit(f"{path}/{key}", child) for key, child in node.items()}
            if path not in self._by_path:
                return node
            found.append(path)
            values = node if isinstance(node, jax.Array) else np.asarray(node)
            if values.dtype == bool or path in done:
                return node
            table = self._by_path[path]
            return table.apply(path, values, ids, present.get(path), invert, overwrite)

        result = {key: visit(str(key), node) for key, node in batch.items()}
        if not found:
            raise SelectionError(
                f"The tree, with the keys {listing(batch)}, has none of the leaves to normalise: "
                f"{listing(self._leaves)}. Nest it as a batch is, as in {{'obs': obs}}."
            )
        return result


def normalised_blocks(normalizer: Normalizer, plan: SourcePlan) -> NormalisedBlocks | None:
    """For `batches`: checks the source, and gives what normalises many batches in place.

    It gives `None` for a subclass with a `__call__` of its own, which must see each batch.
    """
    if normalizer._parts:
        normalizer._parts.require_same_order(plan.episodes)
    require_scaled_goals(plan, normalizer._by_path)
    if type(normalizer).__call__ is not Normalizer.__call__:
        return None
    shapes = {path: table.shape for path, table in normalizer._by_path.items()}
    return NormalisedBlocks(plan, functools.partial(_in_place, normalizer), shapes)


def _in_place(normalizer: Normalizer, batch: Tree, done: Collection[str]) -> Tree:
    return normalizer._map(batch, invert=False, overwrite=True, done=done)


def require_scaled_goals(plan: SourcePlan, scaled: Collection[str]) -> None:
    """`scaled` has the paths that the normaliser changes."""
    unscaled = [
        goal
        for goal, origin in plan.goal_paths.items()
        if origin in scaled and goal not in scaled
        if plan.leaves[goal].column.dtype != bool
    ]
    if unscaled:
        raise _refusal(unscaled)


def require_scaled_goals_in(batch: Mapping[str, Any], scaled: Collection[str]) -> None:
    """A batch does not say where a goal comes from, so every leaf that fits must be scaled."""
    distances = batch.get("steps_to")
    if not isinstance(distances, Mapping):
        return
    flat = {path: x for path, x in flatten_tree(batch).items() if hasattr(x, "dtype")}
    goals = [path for path in flat if root(path) in distances]
    others = [path for path in flat if root(path) not in (*distances, "steps_to", "mask")]

    def may_come_from(goal: str, path: str) -> bool:
        name, own, other = root(goal), flat[goal], flat[path]
        if own.dtype != other.dtype or not path.endswith(goal.removeprefix(name)):
            return False
        at, shape = getattr(distances[name], "ndim", 0), other.shape
        return bool(own.shape in (shape, shape[:at] + shape[at + 1 :]))  # It may be a window.

    unscaled = []
    for goal in goals:
        if goal not in scaled and flat[goal].dtype != bool:
            origins = [path for path in others if may_come_from(goal, path)]
            if origins and all(path in scaled for path in origins):
                unscaled.append(goal)
    if unscaled:
        raise _refusal(unscaled)


def _refusal(goals: list[str]) -> SelectionError:
    return SelectionError(
        f"The normaliser would leave the goal {listing(goals)} in the data's own units, though it "
        "scales the leaf that the goal comes from. Fit it on the source that has the goals: "
        "Normalizer.fit(source, modes). In given statistics, add the leaf's under the goal's name, "
        "with the same mode."
    )
