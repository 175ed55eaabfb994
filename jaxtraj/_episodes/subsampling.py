"""`Episodes.subsample`: every k-th step, or each k steps folded into one, and how they fold."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxtraj._arrays.array import TEXT, Array, IndexedArray, StoredRows
from jaxtraj._arrays.chunk_cache import NO_CACHE, ChunkCache
from jaxtraj._base.arguments import one_of
from jaxtraj._base.errors import SelectionError, listing, warn
from jaxtraj._base.loose_values import whole_if_possible
from jaxtraj._base.paths import root
from jaxtraj._base.segments import Ranges, expand, starts_of
from jaxtraj._episodes.agreement import FPS_RANGE
from jaxtraj._episodes.corrections import correction
from jaxtraj._episodes.deriving import CheckedFunction, RowFunction, keys_for, sample_of
from jaxtraj._episodes.kinds import Outcome, kind_of, names_the_next_step, outcome_of
from jaxtraj._episodes.leaf import Leaf, computed_now, stepping
from jaxtraj._episodes.meta import FrozenDict
from jaxtraj._episodes.mixture import DATASETS, changed_by_width, part_names

Reduction = Literal["first", "last", "sum", "mean"] | RowFunction
# A flag is 0 or 1 in any dtype, so the largest is "any".
_BY_KIND: dict[str | None, Callable[..., np.ndarray]] = {
    "reward": np.sum,
    "discount": np.prod,
    "not_end": np.prod,
    "end": np.max,
    "success": np.max,
}
# robomimic and DROID store their `action` once more, in other forms.
_RESTATED = ("action_dict", "actions_abs")

_CONTRACT = "It must fold axis 1 of (N, k, ...), as in lambda steps: steps.max(axis=1)."


class DefaultFold:
    """What becomes of a reward, flag or discount that `reduce` does not name. It keeps the dtype.

    Attributes:
        keeps_last: Whether an episode's last step keeps its value, which is the episode's outcome.
    """

    def __init__(self, path: str, kind: str | None, column: Array) -> None:
        self._path, self._operation = path, _BY_KIND[kind]
        self.shape, self.dtype = column.row_shape, column.dtype
        self.keeps_last = kind == "success"

    def __call__(self, steps: np.ndarray) -> np.ndarray:
        is_float = steps.dtype.kind not in "biuc"
        exact = self._operation(steps.astype(np.float64) if is_float else steps, axis=1)
        with np.errstate(over="ignore"):
            rows = exact.astype(self.dtype)
        lost = np.isinf(rows) & ~np.isinf(exact) if is_float else rows != exact
        if lost.any() and self.dtype != bool:  # A sum of bools is their "any".
            raise SelectionError(
                f"`subsample` folds {self._path!r} into {exact[lost][0]}, which its dtype "
                f"{self.dtype} cannot hold. Widen it first: "
                f"map({{{self._path!r}: lambda rows: rows.astype(float)}})."
            )
        return rows


def restated_actions(
    leaves: Mapping[str, Leaf], reduce: Mapping[str, Reduction]
) -> tuple[list[str], bool]:
    """The other forms of the action that `reduce` passes over, and whether they can follow it.

    They can only if the action is not folded at all: 6-D rotations do not add up as deltas do.
    """
    keys = keys_for("reduce", reduce, leaves)
    asked = [reduce[key] for path, key in keys.items() if root(path) == "action"]
    paths = [path for path in leaves if asked and root(path) in _RESTATED and path not in keys]
    return paths, all(how == "first" for how in asked)


def default_folds(leaves: Mapping[str, Leaf]) -> dict[str, Reduction]:
    """For the leaves that `reduce` does not name. An action among them is an error."""
    kinds = {path: kind_of(path, x) for path, x in leaves.items() if x.column.dtype != TEXT}
    actions = [path for path, kind in kinds.items() if kind == "action"]
    if actions:
        offer = dict.fromkeys(map(root, actions), "first")
        raise SelectionError(
            f"`subsample` cannot tell what becomes of {listing(actions)}. Add to `reduce` 'sum' "
            "for deltas, 'last' for targets, 'mean' for velocities, or a function where the "
            f"dimensions differ, as a gripper's may. reduce={offer} drops the actions in between."
        )
    folds: dict[str, Reduction] = {}
    for path, kind in kinds.items():
        if kind == "observation":
            kind = _outcome_under_obs(path, leaves[path])
        if kind in _BY_KIND:
            folds[path] = DefaultFold(path, kind, leaves[path].column)
        elif kinds[path] is None and _is_next_state(path, leaves[path]):
            folds[path] = "last"
    return folds


def _outcome_under_obs(path: str, leaf: Leaf) -> Outcome | None:
    """A replay buffer's `done` loads as `obs/done`. A true observation has a terminal row."""
    name = path.removeprefix("obs/")
    if leaf.has_terminal or "/" in name:
        return None
    outcome = outcome_of(name, leaf.column)
    return outcome if outcome in ("end", "success") else None


def _is_next_state(path: str, leaf: Leaf) -> bool:
    """Such as a replay buffer's `next_state`. `next_obs` has a rule of its own."""
    is_view = leaf.is_next or root(path) == "next_obs"
    return names_the_next_step(root(path)) and not is_view


def asked_fold(path: str, how: Reduction, leaf: Leaf) -> Reduction:
    """`"first"`, `"last"`, or a function."""
    if callable(how):
        return how
    if one_of(f"reduce[{path!r}]", how, ("first", "last", "sum", "mean")) in ("first", "last"):
        return how
    if leaf.column.dtype == TEXT:
        raise ValueError(f"`reduce` gives {path!r} {how!r}, but that leaf is text. Use 'last'.")
    return functools.partial(_arithmetic, np.sum if how == "sum" else np.mean)


def _arithmetic(operation: Any, steps: np.ndarray) -> np.ndarray:
    """Floats keep their dtype. Integers and bools get NumPy's, which is wide enough."""
    if steps.dtype.kind in "biuc":
        return operation(steps, axis=1)
    return operation(steps.astype(np.float64), axis=1).astype(steps.dtype)


class FoldedArray(Array):
    """Row n is a function of `counts[n]` rows of another column, from `firsts[n]` on."""

    runs_user_code = True

    def __init__(
        self,
        column: Array,
        firsts: np.ndarray,
        counts: np.ndarray,
        fn: CheckedFunction | DefaultFold,
    ) -> None:
        super().__init__((len(firsts), *fn.shape), fn.dtype)
        self._column, self._firsts, self._counts, self._fn = column, firsts, counts, fn

    @property
    def inputs(self) -> Sequence[Array]:
        return [self._column]

    def stored_rows(self, rows: np.ndarray, tags: np.ndarray) -> Iterator[StoredRows]:
        counts = self._counts[rows]
        return self._column.stored_rows(expand(self._firsts[rows], counts), tags.repeat(counts))

    def read(
        self,
        rows: np.ndarray,
        out: np.ndarray,
        targets: np.ndarray | None = None,
        cache: ChunkCache = NO_CACHE,
    ) -> None:
        counts = self._counts[rows]
        for count in np.unique(counts).tolist():
            own = np.flatnonzero(counts == count)
            steps = self._column.take(expand(self._firsts[rows[own]], counts[own]), cache)
            steps = steps.reshape(len(own), count, *self._column.row_shape)
            out[own if targets is None else targets[own]] = self._fn(steps)

    def narrowed(self, needed: Ranges) -> tuple[Array, Ranges]:
        rows = needed.original(np.arange(needed.rows))
        firsts, counts = self._firsts[rows], self._counts[rows]
        column, kept = self._column.narrowed(Ranges.covering(firsts, firsts + counts))
        return FoldedArray(column, kept.packed(firsts), counts, self._fn), needed


def without_restated_actions(
    leaves: Mapping[str, Leaf], k: int, reduce: Mapping[str, Reduction]
) -> tuple[Mapping[str, Leaf], Mapping[str, Reduction], list[str]]:
    """The leaves to subsample, the `reduce` for them, and the branches that are left out."""
    paths, can_follow = restated_actions(leaves, reduce)
    if k == 1 or not paths:
        return leaves, reduce, []
    firsts: dict[str, Reduction] = dict.fromkeys(paths, "first")
    if can_follow:
        return leaves, {**reduce, **firsts}, []
    names = list(dict.fromkeys(map(root, paths)))
    warn(
        f"`subsample` leaves out {listing(names)}, which is the action in other forms and cannot "
        "be folded as it is. To keep it, name it in `reduce`; to do without, load with `exclude`."
    )
    kept = {path: x for path, x in leaves.items() if path.removeprefix("present/") not in firsts}
    return kept, reduce, names


def subsampled_leaves(
    leaves: Mapping[str, Leaf], lengths: np.ndarray, k: int, reduce: Mapping[str, Reduction]
) -> tuple[dict[str, Leaf], list[str]]:
    """The leaves that change, and the paths of those whose values were folded unasked.

    The other leaves hold for a whole episode, or are counted anew.
    """
    keys = keys_for("reduce", reduce, leaves)
    defaults = default_folds({p: leaf for p, leaf in leaves.items() if p not in keys and k > 1})
    changed: dict[str, Leaf] = {}
    # Observations first, so that their views can go on sharing their column.
    for path in sorted(leaves, key=lambda path: root(path) != "obs"):
        leaf, key = leaves[path], keys.get(path)
        if leaf.role and key is None:
            continue
        if path in defaults:
            changed[path] = _subsampled(path, leaf, lengths, k, defaults[path], False, False)
            continue
        # A view that is folded as its observation is, or not at all, stays a view.
        follows = key is None or root(key) in ("obs", "*")
        is_next = follows and (leaf.is_next or root(path) == "next_obs")
        is_goal = follows and not leaf.stride and (key is None or root(path) == "goal_obs")
        twins = [p for p in changed if leaves[p].column is leaf.column and keys.get(p) == key]
        twins = [p for p in twins if p not in defaults]
        views = (_as_view(leaf, leaves[p], changed[p], is_next, is_goal) for p in twins)
        view = next(filter(None, views), None)
        if view:
            changed[path] = view
        elif not (is_goal and key is None):
            how = "first" if key is None else asked_fold(path, reduce[key], leaf)
            changed[path] = _subsampled(path, leaf, lengths, k, how, is_next, is_goal)
    changed = computed_now(changed, subsampled_lengths(lengths, k))
    folded = [
        path
        for path in defaults
        if leaves[path].column.is_low_dim
        and _may_differ_from_first(leaves[path], changed[path], lengths, k)
    ]
    return changed, folded


def subsample_corrections(
    reduce: Mapping[str, Reduction], left_out: Sequence[str], folded: Sequence[str]
) -> list[dict[str, Any]]:
    """Each offers the whole `reduce` that undoes them all, with `...` for the user's functions."""
    hows = {key: "..." if callable(how) else repr(how) for key, how in reduce.items()}
    hows |= dict.fromkeys([*left_out, *folded], "'first'")
    undo = "reduce={" + ", ".join(f"{key!r}: {how}" for key, how in hows.items()) + "}"
    corrections = [correction(f"`subsample` left out {name!r}", undo) for name in left_out]
    return corrections + [correction(f"`subsample` folded {path!r}", undo, path) for path in folded]


def _may_differ_from_first(leaf: Leaf, folded: Leaf, lengths: np.ndarray, k: int) -> bool:
    """To know it of a leaf that is not in RAM, the whole dataset might have to be fetched."""
    if leaf.column.is_streamed:
        return True
    counts = subsampled_lengths(lengths, k)
    firsts = leaf.column.take(expand(leaf.starts, counts, k * leaf.stride))
    return firsts.tobytes() != folded.column.take(folded.rows(counts)).tobytes()


def subsampled_lengths(lengths: np.ndarray, k: int) -> np.ndarray:
    return -(-lengths // k)


def subsampled_info(info: Mapping[str, Any], k: int) -> FrozenDict:
    changes: dict[str, Any] = {}
    fps = info.get("fps")
    if isinstance(fps, int | float):
        changes["fps"] = whole_if_possible(fps / k)
    ends = info.get(FPS_RANGE)
    if ends:
        changes[FPS_RANGE] = [rate / k for rate in ends]
    if part_names(info):
        changes[DATASETS] = FrozenDict(
            {n: subsampled_info(x, k) for n, x in info[DATASETS].items()}
        )
    return FrozenDict({**info, **changes})


def _as_view(leaf: Leaf, old: Leaf, new: Leaf, is_next: bool, is_goal: bool) -> Leaf | None:
    """`leaf` as a view of `new`, if it is that view of `old`."""
    if is_next and leaf.stride and old.has_terminal and leaf.lies_at(old.starts + 1):
        # In a padded mixture it also says where the goal lies, which has moved as well.
        if leaf.final is None:
            return leaf.replace(column=new.column, starts=new.starts + 1, widths=new.widths)
        if old.final is not None and leaf.replace(starts=leaf.final).lies_at(old.final):
            return leaf.replace(
                column=new.column, starts=new.starts + 1, final=new.final, widths=new.widths
            )
    if is_goal and old.final is not None and leaf.lies_at(old.final):
        return leaf.replace(column=new.column, starts=new.final, final=None, widths=new.widths)
    return None


def _subsampled(
    path: str,
    leaf: Leaf,
    lengths: np.ndarray,
    k: int,
    how: Reduction,
    is_next: bool,
    is_goal: bool,
) -> Leaf:
    if is_goal:
        new = leaf.replace(starts=np.arange(len(lengths)), final=None)
        firsts, counts = leaf.starts, np.ones_like(lengths)
    else:
        leaf = stepping(leaf, lengths)
        new, firsts, counts = _grouped(leaf, lengths, k, is_next, folds=how != "first")
    if not callable(how):
        rows = firsts + counts - 1 if how == "last" else firsts
        return new.replace(column=IndexedArray(leaf.column, rows), role=None)
    name = f"`reduce` for {path!r}"
    if isinstance(how, DefaultFold):
        if how.keeps_last:
            lasts = new.starts + subsampled_lengths(lengths, k) - 1
            firsts[lasts] += counts[lasts] - 1
            counts[lasts] = 1
        return new.replace(column=FoldedArray(leaf.column, firsts, counts, how))

    def folded(own: Leaf, own_lengths: np.ndarray) -> Array:
        sample = sample_of(own, own_lengths)
        steps = sample[(np.arange(len(sample))[:, None] + np.arange(k)) % len(sample)]
        fn = CheckedFunction(how, name, _CONTRACT, steps)
        return FoldedArray(own.column, firsts, counts, fn)

    return changed_by_width(name, leaf, lengths, folded).moved(new).replace(role=None)


def _grouped(
    leaf: Leaf, lengths: np.ndarray, k: int, is_next: bool, folds: bool
) -> tuple[Leaf, np.ndarray, np.ndarray]:
    """Lays out each episode's groups of k steps, then its terminal row, then its `final` one.

    Returns:
        The leaf with its rows in that layout, and each group's first row and size in the column.
    """
    if is_next:
        leaf = leaf.replace(has_terminal=False, some_terminals=None)
    groups = subsampled_lengths(lengths, k) + leaf.terminals()
    # Step t of `next_obs` is observation t + 1, and it begins with the second group.
    steps = expand(np.full(len(lengths), k * is_next), groups, k)
    ends = np.repeat(lengths, groups)
    firsts = np.repeat(leaf.starts - is_next, groups) + np.minimum(steps, ends)
    counts = np.clip(ends - steps, 1, k if folds else 1)
    if leaf.final is None:
        return leaf.replace(starts=starts_of(groups)), firsts, counts
    stops = np.cumsum(groups)
    is_apart = (firsts[stops - 1] != leaf.final) | (counts[stops - 1] > 1)
    groups = groups + is_apart
    return (
        leaf.replace(starts=starts_of(groups), final=np.cumsum(groups) - 1),
        np.insert(firsts, stops[is_apart], leaf.final[is_apart]),
        np.insert(counts, stops[is_apart], 1),
    )
