"""What a normaliser holds: the scaling of each leaf, and for a mixture those of each part."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.lazy import cached_property
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.mixture import part_ids, part_names
from jaxtraj._normalize.arithmetic import ScaleTable, Shape
from jaxtraj._stats.accumulators import LEAST_SPREAD, Stats

Mode = Literal["standard", "minmax", "quantile"]
_FIELDS = {"standard": ("mean", "std"), "minmax": ("min", "max"), "quantile": ("q01", "q99")}

Name = str | int


def checked_mode(key: str, mode: Any) -> Mode:
    return one_of(f"modes[{key!r}]", mode, _FIELDS)


class Scaling:
    """`(x - shift) / scale`, kept within `limit`.

    Attributes:
        stats: In float64, without the fields that are absent or not finite.
        skip: The rising, non-negative indices on the last axis that stay as they are.
    """

    def __init__(self, path: str, stats: Stats, mode: str, skip: Any, clip: bool) -> None:
        self.mode = checked_mode(path, mode)
        self.stats = _checked(path, stats, mode)
        first, second = (getattr(self.stats, name) for name in _FIELDS[mode])
        if mode == "standard":
            shift, spread, scale = first, second, second
        else:
            shift, spread, scale = (first + second) / 2, second - first, (second - first) / 2
        if (spread < 0).any():
            problem = "std is negative" if mode == "standard" else " exceeds ".join(_FIELDS[mode])
            raise ValueError(f"In the statistics of {path!r}, {problem}.")

        self.shape: tuple[int, ...] = shift.shape
        skipped = np.zeros(self.shape[-1:] or 1, bool)
        self.skip = sorted({n % len(skipped) for n in skipped_indices(path, skip, len(skipped))})
        skipped[self.skip] = True
        skipped = skipped.reshape(self.shape[-1:])
        numbers = np.stack(
            [
                np.where(skipped, 0, shift),
                np.where(skipped | (spread < LEAST_SPREAD), 1, scale),
                np.where(skipped, np.inf, np.ones(self.shape)),
            ]
        )
        self.table = ScaleTable(numbers[:, None], clips=clip and mode != "standard")


def _checked(path: str, stats: Stats, mode: str) -> Stats:
    fields: dict[str, Any] = {}
    for name in Stats._fields[1:]:
        value = getattr(stats, name)
        if value is None:
            continue
        try:
            array = np.array(value, np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"The {name} of {path!r} is not an array of numbers.") from error
        array.flags.writeable = False
        if np.isfinite(array).all():
            fields[name] = array
    first, second = _FIELDS[mode]
    if first not in fields or second not in fields:
        raise ValueError(
            f"The mode {mode!r} needs a finite {first} and {second} for {path!r}, but its "
            f"statistics have only these: {', '.join(fields) or 'none'}."
        )
    if fields[first].shape != fields[second].shape:
        raise ValueError(
            f"The {first} of {path!r} has shape {fields[first].shape}, but its {second} has "
            f"{fields[second].shape}."
        )
    # LeRobot stores the count as a list of one.
    count = np.asarray(stats.count).ravel()
    known = count.shape == (1,) and count.dtype.kind in "iuf" and np.isfinite(count[0])
    return Stats(int(count[0]) if known else None, **fields)


def skipped_indices(path: str, skip: Any, size: int) -> list[int]:
    name = f"skip[{path!r}]"
    if isinstance(skip, Mapping):
        raise TypeError(f"`{name}` names datasets, which needs Normalizer.fit(..., by='dataset').")
    indices = [whole_number(name, x) for x in (skip if isinstance(skip, Iterable) else [skip])]
    outside = [index for index in indices if not -size <= index < size]
    if outside:
        raise ValueError(f"`{name}` has {outside[0]}, but the last axis has {size} dimensions.")
    return indices


@dataclasses.dataclass(frozen=True, eq=False)
class PartScalings:
    """What a normaliser that was fitted by dataset holds.

    Attributes:
        scalings: For each part, in the order of `dataset_id`, those of the leaves that it has, at
            its own widths; `None` for a part that had no record to fit on.
        shapes: The shape of each leaf's statistics in the mixture.
    """

    scalings: Mapping[Name, Mapping[str, Scaling] | None]
    shapes: Mapping[str, Shape]

    def __post_init__(self) -> None:
        for name, scalings in self.fitted.items():
            for path, scaling in scalings.items():
                own, whole = scaling.shape, self.shapes.get(path, ())
                is_narrower = len(own) == len(whole) == 1 and own < whole
                if path not in self.shapes or not (own == whole or is_narrower):
                    raise ValueError(
                        f"The statistics of {path!r} in {name!r} have shape {own}, which does "
                        f"not fit the mixture's, {self.shapes.get(path)}."
                    )

    def __reduce__(self) -> tuple[Any, ...]:
        return PartScalings, (self.scalings, self.shapes)

    @property
    def fitted(self) -> dict[Name, Mapping[str, Scaling]]:
        return {name: own for name, own in self.scalings.items() if own is not None}

    @cached_property
    def tables(self) -> dict[str, ScaleTable]:
        """For each leaf of the mixture, with a set of numbers for each part."""

        def table(path: str, shape: Shape) -> ScaleTable:
            tables = [own[path].table if own and path in own else None for own in parts]
            return ScaleTable.of_sets(tables, self._is_fitted, shape)

        parts = list(self.scalings.values())
        return {path: table(path, shape) for path, shape in self.shapes.items()}

    def named(self, name: Any) -> Mapping[str, Scaling]:
        scalings = self.scalings.get(name)
        if scalings is None:
            raise KeyError(f"The normaliser was fitted on {listing(self.fitted)}, not on {name!r}.")
        return scalings

    def reordered(self, names: list[Any]) -> "PartScalings":
        parts = {name: self.named(name) for name in names}
        if len(parts) < len(names) or not any(parts.values()):
            raise ValueError(f"Name each part once, and one that has statistics, not {names}.")
        return PartScalings(dict(zip(storable_names(names), parts.values())), self.shapes)

    def ids_in(self, batch: Mapping[str, Any]) -> Any:
        """The batch's `dataset_id`. An unknown one is refused, wherever the values can be seen."""
        if "dataset_id" not in batch:
            raise SelectionError(
                f"This normaliser picks its statistics by 'dataset_id', and the tree has only "
                f"{listing(batch)}. Keep that leaf, as with select(['*', 'dataset_id']), or take "
                f"one robot's normaliser, as in norm[{next(iter(self.fitted))!r}]."
            )
        ids = batch["dataset_id"]
        ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
        if ids.dtype.kind not in "iu":
            raise TypeError(f"'dataset_id' must hold integers, not {ids.dtype}.")
        if not isinstance(ids, jax.Array):
            self._require_known(ids)
        elif not isinstance(ids, jax.core.Tracer):
            for shard in ids.addressable_shards:
                self._require_known(jax.device_get(shard.data))
        return ids

    def require_same_order(self, episodes: Episodes) -> None:
        """Refuses episodes whose `dataset_id` would pick another part's statistics."""
        names, own = part_names(episodes.info), list(self.scalings)
        used = np.unique(part_ids(episodes.info, episodes.meta)).tolist() if names else []
        if any(own[n : n + 1] != [names[n]] for n in used):
            raise SelectionError(
                f"The normaliser was fitted on the parts {listing(own, 32)}, but this mixture has "
                f"{listing(names, 32)}, so 'dataset_id' would pick the wrong statistics. Give "
                "`concat` the parts in the first order, or put the normaliser in the second with "
                "norm[list(episodes.info['datasets'])]. A new part needs a new fit."
            )

    @cached_property
    def _is_fitted(self) -> np.ndarray:
        return np.array([own is not None for own in self.scalings.values()])

    def _require_known(self, ids: np.ndarray) -> None:
        known = self._is_fitted
        if not ids.size or (ids.min() >= 0 and ids.max() < len(known) and known[ids].all()):
            return
        number = int(ids[~np.isin(ids, np.flatnonzero(known))].flat[0])
        places = {n: name for n, name in enumerate(self.scalings) if known[n]}
        raise SelectionError(
            f"'dataset_id' has {number}, but the normaliser was fitted on {places}. Fit it on a "
            "mixture that has episodes of every part, in the same order."
        )


def storable_names(names: Sequence[Hashable]) -> list[Name]:
    """The parts' names as the saved file will hold them."""
    if not names:
        raise SelectionError(
            "by='dataset' needs a mixture whose parts have names, as from "
            "concat({'aloha': aloha, 'bridge': bridge}, pad=True)."
        )
    odd = [name for name in names if not isinstance(name, str | int | np.integer)]
    if odd:
        raise TypeError(f"by='dataset' needs parts named by text or integers, not {odd[0]!r}.")
    return [str(name) if isinstance(name, str) else int(name) for name in names]  # type: ignore[call-overload]
