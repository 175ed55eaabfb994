"""Episodes from arrays that are already in memory."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, listing, place, warn
from jaxtraj._base.paths import flatten_tree, reroot, root
from jaxtraj._base.segments import starts_of
from jaxtraj._columns.column import MemoryColumn
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import make_meta, plain
from jaxtraj._episodes.tasks import Tasks
from jaxtraj._episodes.values import as_rows, meta_rows, require_tree, stack_episodes

MetaArgument = Sequence[Mapping[str, Any]] | Mapping[str, Iterable[Any]] | None


def from_episodes(trees: Iterable[Mapping[str, Any]], *, meta: MetaArgument = None) -> Episodes:
    """Copies a list of episodes into an `Episodes`.

    Args:
        trees: For each episode, nested dicts of arrays of shape `(T, ...)`. T is the number of
            rows of `action`. A tuple of arrays becomes the keys "0", "1" and so on.
            Leaves under `obs` may have T + 1 rows; the last is then the
            terminal observation, which only `next_obs` and `goal_obs` show.
        meta: A mapping for each episode, or a mapping from keys to one value per episode.

    Example:
        >>> trees = [{"obs": np.zeros((n + 1, 3)), "action": np.ones((n, 2))} for n in (5, 8)]
        >>> jaxtraj.from_episodes(trees, meta={"success": [True, False]})[1]["obs"].shape
        (8, 3)
    """
    if isinstance(trees, Mapping):
        raise TypeError("`from_episodes` takes a list of trees. For one tree, use `from_steps`.")
    flats = [_arrays(tree, f"episode_{number}") for number, tree in enumerate(trees)]
    if not flats:
        raise ValueError("`from_episodes` needs at least one episode.")
    known = _known(meta, len(flats))
    lengths = np.array([_length(flat) for flat in flats], np.int64)
    numbers = _with_steps(lengths, known)
    reference = flats[numbers[0]]
    for number in numbers:
        if odd := flats[number].keys() ^ reference.keys():
            raise FormatError(
                f"only one of this episode and "
                f"{known[numbers[0]]['name']!r} has this key. Give all episodes the same keys.",
                episode=known[number]["name"],
                key=min(odd),
            )

    leaves = {}
    for path in reference:
        arrays = [flats[number][path] for number in numbers]
        places = [place(None, known[number]["name"], path) for number in numbers]
        surplus = np.array([len(array) for array in arrays]) - lengths[numbers]
        wrong = (surplus < 0) | (surplus > (root(path) == "obs"))
        if wrong.any():
            at = int(wrong.argmax())
            raise FormatError(
                f"{places[at]}: has {len(arrays[at])} rows for {lengths[numbers[at]]} steps. "
                "Give it one row for each action; only `obs` may have one more."
            )
        leaves[path] = _leaf(path, stack_episodes(arrays, places), lengths[numbers], surplus)
    return _episodes(leaves, lengths, numbers, known)


def from_steps(tree: Mapping[str, Any], lengths: Any, *, meta: MetaArgument = None) -> Episodes:
    """Wraps arrays that already hold all episodes end to end, without a copy.

    Args:
        tree: Nested dicts of arrays of shape `(sum(lengths), ...)`. Don't change them afterwards.
        lengths: The number of steps of each episode.
        meta: As for `from_episodes`.

    Example:
        >>> jaxtraj.from_steps({"action": np.arange(5)}, [2, 3])[1]
        {'action': array([2, 3, 4])}
    """
    counts = np.asarray(lengths)
    if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts < 0).any():
        raise ValueError(f"`lengths` must be a list of step counts, not {lengths!r}.")
    counts = counts.astype(np.int64)
    known = _known(meta, len(counts))
    numbers = _with_steps(counts, known)
    leaves = {}
    for path, array in _arrays(tree, None).items():
        if len(array) != counts.sum():
            raise FormatError(
                f"has {len(array)} rows, but the lengths add up to "
                f"{counts.sum()}. Give one row for each step, or use `from_episodes` for "
                "observations that include the terminal one.",
                key=path,
            )
        leaves[path] = _leaf(path, array, counts[numbers], np.zeros(len(numbers), np.int64))
    return _episodes(leaves, counts, numbers, known)


def _arrays(tree: Mapping[str, Any], name: str | None) -> dict[str, np.ndarray]:
    if not isinstance(tree := _as_dicts(tree), Mapping):
        raise TypeError(f"Expected a dict of arrays, not {type(tree).__name__}.")
    flat = {path: value for path, value in flatten_tree(tree).items() if value is not None}
    require_tree(flat)
    return {path: as_rows(value, place(None, name, path)) for path, value in flat.items()}


def _as_dicts(node: Any) -> Any:
    """Named tuples and dataclasses by their fields, and tuples of arrays as "0", "1" and so on."""
    if dataclasses.is_dataclass(node):
        node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    elif hasattr(node, "_asdict"):
        node = node._asdict()
    elif isinstance(node, tuple) and not any(map(np.isscalar, node)):
        node = {str(number): item for number, item in enumerate(node)}
    return {k: _as_dicts(v) for k, v in node.items()} if isinstance(node, Mapping) else node


def _length(flat: dict[str, np.ndarray]) -> int:
    actions = [array for path, array in flat.items() if root(path) == "action"]
    others = [array for path, array in flat.items() if root(path) != "obs"]
    return len((actions or others or list(flat.values()))[0])


def _known(meta: MetaArgument, count: int) -> list[dict[str, Any]]:
    """What the user says of each episode, with a name."""
    if meta is None or isinstance(meta, Mapping):
        rows = meta_rows(meta or {}, count)
    else:
        rows = [{key: plain(value) for key, value in entry.items()} for entry in meta]
        if len(rows) != count:
            raise ValueError(f"`meta` has {len(rows)} entries for {count} episodes.")
    return [row | {"name": str(row.get("name", f"episode_{n}"))} for n, row in enumerate(rows)]


def _with_steps(lengths: np.ndarray, known: list[dict[str, Any]]) -> list[int]:
    if not lengths.any():
        raise FormatError("No episode has a step. Give at least one row.")
    if empty := [known[number]["name"] for number in np.flatnonzero(lengths == 0)]:
        warn(f"Left out {len(empty)} episode(s) with no steps: {listing(empty)}.")
    return np.flatnonzero(lengths).tolist()


def _leaf(path: str, array: np.ndarray, lengths: np.ndarray, surplus: np.ndarray) -> Leaf:
    rows = lengths + surplus
    starts = starts_of(rows)
    final = starts + rows - 1 if root(path) in ("obs", "next_obs") else None
    return Leaf(MemoryColumn(array), starts, final=final, has_terminal=bool(surplus.all()))


def _episodes(
    leaves: dict[str, Leaf], lengths: np.ndarray, numbers: list[int], known: list[dict[str, Any]]
) -> Episodes:
    for path in [path for path in leaves if root(path) == "obs"]:
        if reroot(path, "next_obs") in leaves:
            leaves[path] = leaves[path].replace(final=None)
    meta = [
        make_meta(n, known[n]["name"], known[n].get("file"), int(lengths[n]), known[n])
        for n in numbers
    ]
    splits = list(dict.fromkeys(name for entry in meta for name in entry["splits"]))
    info = {"format": "arrays", "env_id": None, "fps": None, "splits": splits}
    info |= {"skipped": [], "notices": []}
    return Episodes(leaves, meta, Tasks.of([entry["task"] for entry in meta]), info, "all")
