"""Episodes from arrays that the user has at hand."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

import h5py
import numpy as np

from jaxtraj._arrays.array import LARGE_ROW_BYTES, Array
from jaxtraj._arrays.dtypes import is_numeric, native
from jaxtraj._arrays.images import frames_in_memory
from jaxtraj._arrays.streamed import StreamedArray
from jaxtraj._arrays.views import MemoryArray
from jaxtraj._base.arguments import Align, one_of
from jaxtraj._base.errors import FormatError, listing, place, warn
from jaxtraj._base.memory import available_memory
from jaxtraj._base.paths import flatten_tree, reroot, root
from jaxtraj._base.segments import starts_of
from jaxtraj._containers.hdf5.store import HDF5Store
from jaxtraj._episodes.alignment import moving_outcomes, with_outcomes_kept
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.leaf import Leaf
from jaxtraj._episodes.meta import make_meta, plain
from jaxtraj._episodes.selection import STEP_VALID
from jaxtraj._episodes.tasks import Tasks, are_flags, valid_leaf, with_terminals
from jaxtraj._episodes.values import as_rows, meta_rows, require_tree, stack_episodes
from jaxtraj._io.locations import Location

ALIGNMENTS = (None, *get_args(Align))
MetaArgument = Sequence[Mapping[str, Any]] | Mapping[str, Iterable[Any]] | None


def from_episodes(trees: Iterable[Mapping[str, Any]], *, meta: MetaArgument = None) -> Episodes:
    """Copies a list of episodes into an `Episodes`.

    Args:
        trees: For each episode, nested dicts of arrays of shape `(T, ...)`. T is the number of
            rows of `action`. A tuple of arrays becomes the keys "0", "1" and so on. Leaves under
            `obs` may have T + 1 rows; the last is then the terminal observation, which only
            `next_obs` and `goal_obs` show. A camera may be a list of JPEG or PNG files as `bytes`.
            Bools under `step_valid` are no leaf, but say which steps are valid.
        meta: A mapping for each episode, or a mapping from keys to one value per episode.

    Examples:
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
    if any(STEP_VALID in flat for flat in flats):
        flats = [{STEP_VALID: np.ones(n, bool)} | flat for flat, n in zip(flats, lengths)]
    reference = flats[numbers[0]]
    for number in numbers:
        odd = flats[number].keys() ^ reference.keys()
        if odd:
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
            raise FormatError(f"{places[at]}: {_wrong_rows(len(arrays[at]), lengths[numbers[at]])}")
        leaves[path] = _leaf(path, stack_episodes(arrays, places), lengths[numbers], surplus)
    return _with_validity_taken(_episodes(leaves, lengths, numbers, known))


def from_steps(
    tree: Mapping[str, Any],
    lengths: Any = None,
    *,
    ends: Any = None,
    align: Align | None = None,
    meta: MetaArgument = None,
) -> Episodes:
    """Wraps arrays that already hold all episodes end to end, without a copy.

    A memory map stays on disk. So does an h5py dataset of a file that is open read-only, unless its
    rows are under 4 KiB and it fits in RAM; you may close the file afterwards.

    Args:
        tree: Nested dicts of arrays of shape `(steps, ...)`. Don't change them afterwards.
        lengths: The number of steps of each episode.
        ends: Instead of `lengths`: a bool for each step, True at an episode's last. An unfinished
            tail is an episode.
        align: As for `load`: dropping an action gives each episode a terminal observation.
        meta: As for `from_episodes`.

    Examples:
        >>> jaxtraj.from_steps({"action": np.arange(5)}, [2, 3])[1]
        {'action': array([2, 3, 4])}
        >>> jaxtraj.from_steps({"action": np.arange(5)}, ends=[0, 1, 0, 1, 0]).lengths
        array([2, 2, 1])
    """
    if one_of("align", align, ALIGNMENTS) == "as_stored":
        align = None
    counts = _counts(lengths, ends)
    known = _known(meta, len(counts))
    steps = np.maximum(counts - (align is not None), 0)
    numbers = _with_steps(steps, known)
    starts, last_rows = starts_of(counts)[numbers], np.cumsum(counts)[numbers] - 1
    leaves = {}
    for path, value in _flat(tree).items():
        if align is not None and root(path) == "next_obs":
            continue  # It belongs to the pairing of actions that `align` replaces.
        rows = _stored(value) or as_rows(value, place(key=path))
        if rows.shape[0] != counts.sum():
            raise FormatError(
                f"has {rows.shape[0]} rows, but the lengths add up to {counts.sum()}. Give one row "
                "for each step, or use `from_episodes` for observations that include the terminal "
                "one.",
                key=path,
            )
        if isinstance(rows, Array):
            column = _column_of(rows, counts, known, path)
        else:
            column = MemoryArray(rows)
        is_obs, final = (
            root(path) == "obs",
            last_rows if root(path) in ("obs", "next_obs") else None,
        )
        first = starts + (align == "drop_first_action" and not is_obs)
        leaves[path] = Leaf(column, first, final=final, has_terminal=is_obs and align is not None)
    episodes = _with_validity_taken(_episodes(leaves, steps, numbers, known), align)
    return with_outcomes_kept(episodes, moving_outcomes(episodes, align))


def one_episode(tree: Mapping[str, Any], meta: Mapping[str, Any]) -> Episodes:
    """As `from_episodes`, but with no copy, so that what is on disk can stay there."""
    known = _known([{"name": "new", **meta}], 1)
    name = known[0]["name"]
    arrays = {
        path: _stored(value) or frames_in_memory(value) or as_rows(value, place(None, name, path))
        for path, value in _flat(tree).items()
    }
    length, leaves = _length(arrays), {}
    if not length:
        raise FormatError("it has no step. Give at least one row.", episode=name)
    for path, array in arrays.items():
        surplus = array.shape[0] - length
        if not 0 <= surplus <= (root(path) == "obs"):
            raise FormatError(_wrong_rows(array.shape[0], length), episode=name, key=path)
        if isinstance(array, Array):
            column = _column_of(array, np.array(array.shape[:1]), known, path)
        else:
            column = MemoryArray(array)
        final = np.array([array.shape[0] - 1]) if root(path) in ("obs", "next_obs") else None
        leaves[path] = Leaf(column, np.zeros(1, np.int64), final=final, has_terminal=bool(surplus))
    return _with_validity_taken(_episodes(leaves, np.array([length]), [0], known))


def _with_validity_taken(episodes: Episodes, align: str | None = None) -> Episodes:
    """Bools under `step_valid` are no leaf, but say which steps are valid."""
    leaves, tasks = dict(episodes._leaves), episodes._tasks
    leaf = leaves.pop(STEP_VALID, None)
    if not (leaf and leaves and are_flags(leaf.column)):
        return episodes
    lengths = episodes.lengths
    flags = with_terminals(leaf.values(lengths).ravel(), lengths)
    if align == "drop_first_action":  # The observations come from the rows before the actions.
        flags &= leaf.shifted(-1).values(lengths + 1).ravel()
    elif align == "drop_last_action":
        flags = leaf.values(lengths + 1).ravel()
    return episodes._with(leaves=leaves, tasks=tasks.with_valid(valid_leaf(flags, lengths)))


def _wrong_rows(rows: int, steps: int) -> str:
    return (
        f"has {rows} rows for {steps} steps. Give it one row for each action; only `obs` may have "
        "one more."
    )


def _counts(lengths: Any, ends: Any) -> np.ndarray:
    if (lengths is None) == (ends is None):
        raise TypeError(
            "`from_steps` needs either `lengths` or `ends`, to tell the episodes apart."
        )
    if ends is None:
        counts = np.asarray(lengths)
        if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts < 0).any():
            raise ValueError(f"`lengths` must be a list of step counts, not {lengths!r}.")
        return counts.astype(np.int64)
    flags = np.asarray(ends)
    if flags.shape[1:] not in ((), (1,)) or not flags.ndim or not np.isin(flags, (0, 1)).all():
        raise ValueError(
            "`ends` must have a bool for each step. For the row at which each episode stops, pass "
            "lengths=np.diff(rows, prepend=0)."
        )
    stops = np.union1d(np.flatnonzero(flags) + 1, [len(flags)])
    return np.diff(stops, prepend=0).astype(np.int64)


def _stored(value: Any) -> Array | None:
    """An h5py dataset of numbers as it lies in its file, if that can be read without its handle."""
    if not (isinstance(value, h5py.Dataset) and value.name and value.ndim):
        return None
    file = value.file
    # A file that is open for writing is changed by closing it.
    if file.mode != "r" or file.driver not in ("sec2", "windows") or not is_numeric(value.dtype):
        return None
    is_small = value.nbytes < LARGE_ROW_BYTES * max(1, len(value))
    if is_small and value.nbytes <= available_memory() // 4:
        return None
    location = Location(file.filename)
    # The name may be relative to a folder that the process has left, or lead to a newer file.
    if not location.is_open_as(file.id.get_vfd_handle()):
        return None
    group, _, name = value.name.rpartition("/")
    with contextlib.closing(HDF5Store(location)) as store:
        array = store.arrays(group, {}, lambda path: path == name).get(name)
    return array if isinstance(array, Array) and array.shape == value.shape else None


def _column_of(array: Array, counts: np.ndarray, known: list[dict[str, Any]], key: str) -> Array:
    filled = np.flatnonzero(counts)
    spans = np.stack([0 * filled, starts_of(counts)[filled], counts[filled]])
    file = array.files[0].path if array.files else ""
    owners = [(file, known[number]["name"]) for number in filled.tolist()]
    return StreamedArray([array], spans, native(array.dtype), key, owners)


def _flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    tree = _as_dicts(tree)
    if not isinstance(tree, Mapping):
        raise TypeError(f"Expected a dict of arrays, not {type(tree).__name__}.")
    flat = {path: value for path, value in flatten_tree(tree).items() if value is not None}
    require_tree(flat)
    return flat


def _arrays(tree: Mapping[str, Any], name: str) -> dict[str, np.ndarray]:
    arrays = {}
    for path, value in _flat(tree).items():
        frames = frames_in_memory(value)
        arrays[path] = frames.load() if frames else as_rows(value, place(None, name, path))
    return arrays


def _as_dicts(node: Any) -> Any:
    """Named tuples and dataclasses by their fields, and tuples of arrays as "0", "1" and so on."""
    if dataclasses.is_dataclass(node):
        node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    elif hasattr(node, "_asdict"):
        node = node._asdict()
    elif isinstance(node, tuple) and not any(map(np.isscalar, node)):
        node = {str(number): item for number, item in enumerate(node)}
    return {k: _as_dicts(v) for k, v in node.items()} if isinstance(node, Mapping) else node


def _length(flat: Mapping[str, np.ndarray | Array]) -> int:
    actions = [array for path, array in flat.items() if root(path) == "action"]
    others = [array for path, array in flat.items() if root(path) != "obs"]
    return (actions or others or list(flat.values()))[0].shape[0]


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
    empty = [known[number]["name"] for number in np.flatnonzero(lengths == 0)]
    if empty:
        warn(f"Left out {len(empty)} episode(s) with no steps: {listing(empty)}.")
    return np.flatnonzero(lengths).tolist()


def _leaf(path: str, array: np.ndarray, lengths: np.ndarray, surplus: np.ndarray) -> Leaf:
    rows = lengths + surplus
    starts = starts_of(rows)
    final = starts + rows - 1 if root(path) in ("obs", "next_obs") else None
    return Leaf(MemoryArray(array), starts, final=final, has_terminal=bool(surplus.all()))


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
    cache = "low_dim" if any(leaf.column.is_streamed for leaf in leaves.values()) else "all"
    return Episodes(leaves, meta, Tasks.of([entry["task"] for entry in meta]), info, cache)
