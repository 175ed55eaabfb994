"""How `subsample` makes one row of several."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from jaxtraj._arrays.array import TEXT, Array
from jaxtraj._base.arguments import one_of
from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.paths import root
from jaxtraj._episodes.kinds import kind_of, words
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.mapping import RowFunction, keys_for
from jaxtraj._episodes.outcomes import Outcome, outcome_of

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
    if actions := [path for path, kind in kinds.items() if kind == "action"]:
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
    return "next" in words(root(path)) and not is_view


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
