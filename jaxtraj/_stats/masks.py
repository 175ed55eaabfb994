"""Which values of a batch are real: each leaf's mask and presence, also after a transform."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.array import LARGE_ROW_BYTES
from jaxtraj._arrays.dtypes import is_numeric
from jaxtraj._arrays.frames import frames_in, has_channels_first
from jaxtraj._base.arguments import Transform
from jaxtraj._base.errors import place
from jaxtraj._base.paths import Tree, covers, flatten_tree, most_specific, root
from jaxtraj._sampling.plan import SourcePlan

Shape = tuple[int, ...]

_END_RECORDS = 4


def _branch(batch: Mapping[str, Any], key: str) -> dict[str, Any]:
    tree = batch.get(key)
    return flatten_tree(tree) if isinstance(tree, Mapping) else {}


def presence_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The bool arrays under `present`, by the path of the leaf that each is about."""
    flat = _branch(batch, "present")
    return {path: x for path, x in flat.items() if hasattr(x, "dtype") and x.dtype == bool}


def beside(present: Any, shape: Shape, step: Shape) -> Any:
    """`present` with as many axes as a leaf of this shape; `None` if it does not fit that leaf.

    It has the first of the leaf's leading axes, and for a vector also the last axis.

    Args:
        present: A bool array, or `None`.
        shape: The leaf's.
        step: The leaf's last axes: a step, or only the channels of its pixels or points.
    """
    if present is None or present.ndim > len(shape):
        return None
    missing = len(shape) - present.ndim
    own, ones = present.shape, (1,) * missing
    # Channels follow at least one more axis of the step, which a vector does not have.
    is_whole = own == shape[: len(own)] and missing >= len(step) + (len(step) == 1 and own != ())
    is_vector = len(step) == 1 and own[:-1] == shape[: len(own) - 1] and own[-1:] == shape[-1:]
    if is_whole:
        return present.reshape(own + ones)
    return present.reshape(own[:-1] + ones + own[-1:]) if is_vector else None


def masks_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """With one for each goal, which has no time axis even where the mask `"*"` has one."""
    masks, distances = _branch(batch, "mask"), _branch(batch, "steps_to")
    goals = {name: k for name, k in distances.items() if hasattr(k, "shape")}
    return {name: np.ones(k.shape, bool) for name, k in goals.items()} | masks


def labels_of(plan: SourcePlan) -> set[str]:
    """The top-level keys that describe each record as a whole, and are not its data."""
    leaves = plan.leaves
    labels = {root(path) for path in leaves if leaves[path].role in ("present", "dataset_id")}
    return labels | ({"steps_to"} if plan.goals else set())


def mask_key(path: str, masks: Mapping[str, Any]) -> str | None:
    """The most specific key of `masks` that covers the leaf."""
    keys = [key for key in masks if covers(key.strip("/"), path)]
    return most_specific("mask", keys, [path]).get(path)


def leads(mask: Any, leaf: Any) -> bool:
    """Whether the leaf's first axes are the mask's."""
    return bool(leaf.shape[: len(mask.shape)] == mask.shape)


def is_real_number(dtype: np.dtype) -> bool:
    return is_numeric(dtype) and dtype.kind != "c"


def are_large_frames(path: str, step: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether a prefix passes over a leaf with such steps."""
    are_pixels = dtype == np.uint8 and len(step) > 2
    are_frames = are_pixels or frames_in(path, step, dtype) or has_channels_first(path, step, dtype)
    return bool(are_frames) and math.prod(step) * dtype.itemsize >= LARGE_ROW_BYTES


@dataclasses.dataclass
class TransformedBlock:
    """Records after the transform, with the source's masks and its own.

    Attributes:
        take: Gives the batch of some records, before the transform.
        present: In a padded mixture, what each record has of a leaf, as in a batch's `present`.
    """

    plan: SourcePlan
    take: Callable[[np.ndarray], Tree]
    records: np.ndarray
    leaves: dict[str, np.ndarray]
    masks: dict[str, np.ndarray]
    present: dict[str, np.ndarray]
    transform: Transform | None

    @classmethod
    def read(
        cls,
        plan: SourcePlan,
        take: Callable[[np.ndarray], Tree],
        records: np.ndarray,
        transform: Transform | None,
        paths: Collection[str] | None = None,
        seed: int = 0,
    ) -> "TransformedBlock":
        """With only the leaves at `paths`, if given. `seed` is for the transform's generator."""
        batch = take(records)
        has_masks = not any(root(path) == "mask" for path in plan.episodes.paths)
        masks = masks_of(batch) if has_masks else {}
        # From the leaves, which know it also where `select` has dropped `present`.
        episode = plan.records.find(records)[0]
        padded = {p: x for p, x in plan.leaves.items() if x.widths is not None}
        present = {path: leaf.subset(episode).presence() for path, leaf in padded.items()}
        if transform is not None:
            batch = transform(batch, np.random.Generator(np.random.Philox(key=seed)))
            if not isinstance(batch, Mapping):
                raise TypeError(f"`transform` must return a dict, not {type(batch).__name__}.")
            if has_masks:
                masks |= {key: np.asarray(mask, bool) for key, mask in masks_of(batch).items()}
            if padded:
                present |= {path: np.asarray(own) for path, own in presence_of(batch).items()}
        tree = {key: value for key, value in batch.items() if key != "mask" or not has_masks}
        flat = flatten_tree(tree)
        leaves = {path: _as_array(x) for path, x in flat.items() if paths is None or path in paths}
        return cls(plan, take, records, leaves, masks, present, transform)

    def is_measurable(self, path: str) -> bool:
        leaf = self.leaves[path]
        return is_real_number(leaf.dtype) and leaf.shape[:1] == (len(self.records),)

    def has_large_frames(self, path: str) -> bool:
        """Frames that keep their path stay so at any size and in any order of axes."""
        leaf, stored = self.leaves[path], self.plan.leaves.get(path)
        key = mask_key(path, self.masks)
        if key:
            masks = [self.masks[key]]
        elif stored:
            masks = []
        else:  # The transform made it, perhaps of any window.
            masks = list(self.masks.values())
        leading = max((mask.ndim for mask in masks if leads(mask, leaf)), default=1)
        step = leaf.shape[leading:]
        were_frames = stored and are_large_frames(
            path, stored.column.row_shape, stored.column.dtype
        )
        return bool(were_frames and len(step) > 1) or are_large_frames(path, step, leaf.dtype)

    def may_be_absent(self, path: str) -> bool:
        """Whether some record may lack some of the leaf, as far as the source can tell."""
        if root(path) in labels_of(self.plan):
            return False
        leaves = self.plan.leaves
        # What a transform made may come from any leaf.
        origins = [leaves[path]] if path in leaves else leaves.values()
        return any((leaf.real_widths() < leaf.full_width).any() for leaf in origins)

    def mask_key(self, path: str) -> str | None:
        """Whose mask tells the leaf's time axis and padding; `None` if it has neither.

        A leaf that keeps its path and leading axes keeps its mask. A leaf that the transform made
        takes the mask of the one window with its number of steps. Counting padding would shift the
        statistics without a sign, so wherever that leaves doubt, the user is asked for the mask.
        """
        if root(path) in labels_of(self.plan):
            return None
        leaf, key = self.leaves[path], mask_key(path, self.masks)
        windows = {name: mask for name, mask in self.masks.items() if mask.ndim > 1}
        if key is not None:
            if leads(self.masks[key], leaf):
                return key
        elif path in self.plan.leaves or not self.masks:
            return None
        else:
            # A new leaf follows the window of its length. With two axes, that may be a width.
            alike = [name for name, mask in windows.items() if leads(mask, leaf)]
            offsets = {getattr(self.plan.masks.get(name), "offsets", name) for name in alike}
            if leaf.ndim > 2 and len(offsets) == 1:
                return alike[0]
            if (not windows or (leaf.ndim <= 2 and not alike)) and not self._holds_padding(path):
                return None
        shapes = {name: mask.shape for name, mask in self.masks.items()}
        raise ValueError(
            f"`transform` gave {path!r} the shape {leaf.shape}, and the masks {shapes} do not "
            f"tell which of its values are padding. Set batch['mask'][{path!r}] in the transform: "
            "bools of shape (B, steps), or (B,) if the leaf has no time axis."
        )

    def _holds_padding(self, path: str) -> bool:
        """Whether the transform has folded padding into the leaf, as by flattening a window.

        Shapes cannot tell, so it runs twice on the records at an episode's ends, with different
        values as padding.
        """
        transform = self.transform
        if transform is None:
            return False
        counts = self.plan.records.episodes.counts
        length = int(counts[counts > 0][0])
        numbers = np.unique(np.arange(-_END_RECORDS, _END_RECORDS) % length)
        results = []
        for shift in (0, 1):
            batch = self.take(numbers)
            masks = masks_of(batch)
            for name, values in flatten_tree(batch).items():
                key = mask_key(name, masks)
                if values.dtype.kind == "f" and key is not None:
                    values[~masks[key]] += shift
            results.append(flatten_tree(transform(batch, np.random.default_rng(0)))[path])
        return not np.array_equal(results[0], results[1], equal_nan=True)

    def where(self, path: str, row: int) -> str:
        episode, t = self.plan.records.find(self.records[row : row + 1])
        entry = self.plan.episodes.meta[int(episode[0])]
        step = "in the record of step" if path in self.plan.windows else "at step"
        after = ", after the transform" if self.transform else ""
        return f"{place(entry['file'], entry['name'], path)}, {step} {t[0]}{after}"


def _as_array(value: Any) -> np.ndarray:
    is_array = isinstance(value, np.ndarray) or hasattr(value, "dtype")
    return np.asarray(value) if is_array else np.empty((), object)
