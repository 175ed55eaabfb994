"""Deciding which leaves a load gives, which stored arrays they need, and at what size.

The catalog has described the chosen episodes. Here `keys` and `exclude` are matched against their
arrays, what is no leaf is set aside, and `resize` is traced to the frames that it reaches.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jaxtraj._arrays.array import TEXT, Array, Arrays, Unreadable
from jaxtraj._arrays.frames import can_be_frames, frames_in, has_channels_first, is_coded
from jaxtraj._arrays.resize import Size
from jaxtraj._arrays.views import RepeatedRow
from jaxtraj._base.errors import FormatError, SelectionError, Unsupported, listing, place, warn
from jaxtraj._base.paths import covers, depth, moved, overlaps, reroot, root, under
from jaxtraj._episodes.kinds import PER_STEP, names_a_label, names_an_action
from jaxtraj._episodes.selection import (
    COUNTERS,
    OBS_VIEWS,
    STEP_VALID,
    Selection,
    deciding_keys,
    implied_paths,
)
from jaxtraj._episodes.tasks import are_flags
from jaxtraj._formats.reader import Contents
from jaxtraj._load.catalog import Described
from jaxtraj._load.request import Request

_IMAGES = "<images>"
_SOUND = Array | Unsupported
# How much is looked at where a question cannot be answered from the chosen episodes' shapes.
_SAMPLED_EPISODES = 8
_SAMPLED_STEPS = 4096
# Values that hardly ever change can be equal by chance.
_LEAST_CHANGES = 3


@dataclasses.dataclass(frozen=True)
class LeafPlan:
    """What to make of the stored arrays.

    Attributes:
        sources: For each leaf, in order, the stored path behind it; `None` for a counter.
        is_implied: The leaves that are views of an observation, or counters.
        has_stored_next: The observations for which the file holds `next_obs`.
        own_goals: The paths of `goal_obs`, chosen or not, that the file stores or says it lacks.
    """

    sources: dict[str, str | None]
    is_implied: frozenset[str]
    has_stored_next: frozenset[str]
    own_goals: frozenset[str]

    @property
    def stored(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.sources.values())))


def plan_leaves(
    described: Sequence[Described], request: Request, cameras: Collection[str]
) -> LeafPlan:
    """Turns `keys` and `exclude` into leaves.

    Patterns are matched against everything that the dataset could give, not only what was
    described for them, so that a typing error can be told its near misses. That is the stored
    arrays with a row for each step, and the implied leaves, which cost no storage. Each chosen
    path is then traced to the stored array behind it.

    Args:
        described: The chosen episodes.
        request: For `keys` and `exclude`.
        cameras: See `Listing.cameras`.
    """
    dataset, file = described[0].dataset, described[0].entry.file
    found, passed_over = _stored_arrays(described, request)
    implied = implied_paths(found)
    selection = without_images(request.selection, _images(found, implied, cameras))
    opt_in = {*dataset.listing.opt_in, "next_obs", *map(root, implied)}
    _explain_missing_obs(described[0], found, selection)
    passed_over |= _excluded_elsewhere(described, [*found, *implied, *passed_over], selection)
    chosen = _choose(found, implied, passed_over, opt_in, selection, file)
    chosen = _without_labels(chosen, found, described, selection, request.rename)

    stored_next = {path for path in found if root(path) == "next_obs"}
    sources: dict[str, str | None] = {}
    left_out: dict[str, Unsupported] = {}
    noticed = {key for _, _, key in dataset.notices()}
    for path in chosen:
        source = path if path in found else _source_of_view(path, stored_next)
        array = found.get(source or "")
        if not isinstance(array, Unsupported) or selection.spells_out(path):
            sources[path] = source
        elif source not in noticed:  # One warning will do.
            left_out[path] = array

    _warn_of_own_counters(found, selection, file)
    _warn_of_left_out(left_out, described)
    # A recording of simulator states alone loads with no leaf, as its warning has said.
    has_only_opt_in = selection.keys == ("*",) and all(root(path) in opt_in for path in found)
    if not sources and not has_only_opt_in:
        raise SelectionError(
            f"{file}: `keys` and `exclude` leave no key of {listing(found, 24)}. Text and "
            "simulator state load only when `keys` names them."
        )
    own_goals = [
        path
        for path, array in found.items()
        if root(path) == "goal_obs" and (isinstance(array, RepeatedRow) or _is_broken(array))
    ]
    return LeafPlan(
        sources,
        is_implied=frozenset(implied) & frozenset(sources),
        has_stored_next=frozenset(reroot(path, "obs") for path in stored_next),
        own_goals=frozenset(own_goals),
    )


def _warn_of_own_counters(found: Arrays, selection: Selection, file: str) -> None:
    own = [name for name in COUNTERS if name in found and name in selection.keys]
    if own:
        warn(
            f"{file}: {listing(own)} is the dataset's own, not jaxtraj's counter. For the "
            "counter, load with `exclude`, then add it with episodes.select(['*', name])."
        )


def _warn_of_left_out(left_out: Mapping[str, Unsupported], described: Sequence[Described]) -> None:
    if not left_out:
        return
    example, reason = next(iter(left_out.items()))
    holders = (e for e in described if any(x is reason for x in e.contents.arrays.values()))
    file = next(holders, described[0]).entry.file
    warn(f"{file}: left out {listing(left_out)}. For {example!r}: {reason}")


def _stored_arrays(described: Sequence[Described], request: Request) -> tuple[Arrays, set[str]]:
    """An example of each stored array that can be a leaf, and the paths of the others."""
    dataset, selection = described[0].dataset, request.selection
    with contextlib.closing(dataset):
        first = dataset.contents(described[0].entry, lambda path: True)
    found = _survey(first, described, request.skips)
    if isinstance(flags := found.get(STEP_VALID), Array) and are_flags(flags):
        del found[STEP_VALID]  # It is the episodes' validity, and is implied from that.
    if described[0].align is not None:
        _require_no_terminal(first, described[0].entry.file)
    if any(episode.align is not None for episode in described):
        # A stored `next_obs` belongs to the pairing of actions that `align` replaces.
        found = {path: array for path, array in found.items() if root(path) != "next_obs"}
    others = set() if dataset.listing.only_per_step else _not_per_step(found, described)
    others = {path for path in others if not selection.spells_out(path)}
    return {path: array for path, array in found.items() if path not in others}, others


def without_images(selection: Selection, images: Iterable[str]) -> Selection:
    """Puts these paths in the place of `exclude="<images>"`."""
    if _IMAGES not in selection.exclude:
        return selection
    named = [pattern for pattern in selection.exclude if pattern != _IMAGES]
    return Selection(selection.keys, [*named, *images]).with_defaults(selection.defaults)


def _images(found: Arrays, implied: list[str], cameras: Collection[str]) -> Iterator[str]:
    """The leaves that `"<images>"` stands for: those declared as such, or shaped as frames."""
    views = {path: reroot(path, "obs") for path in implied if root(path) in OBS_VIEWS}
    sources = {path: path for path in found} | views
    for path, source in sources.items():
        array = found.get(source)
        if source in cameras:
            yield path
        elif isinstance(array, Array):
            step, dtype = array.shape[1:], array.dtype
            frames = frames_in(path, step, dtype)
            if (frames and frames.is_certain) or has_channels_first(path, step, dtype):
                yield path


def _excluded_elsewhere(
    described: Sequence[Described], known: list[str], selection: Selection
) -> set[str]:
    """Paths that `exclude` names and only later episodes have, where they were not described."""
    unmatched = [out for out in selection.exclude if not any(covers(out, p) for p in known)]
    unmatched = [pattern for pattern in unmatched if pattern not in OBS_VIEWS]
    paths: set[str] = set()
    if not unmatched:
        return paths

    def wants(path: str) -> bool:
        return any(overlaps(pattern, path) for pattern in unmatched)

    for dataset, episodes in itertools.groupby(described, lambda episode: episode.dataset):
        with contextlib.closing(dataset):
            for episode in episodes:
                if all(any(covers(pattern, path) for path in paths) for pattern in unmatched):
                    return paths
                with contextlib.suppress(FormatError):
                    paths.update(dataset.contents(episode.entry, wants).arrays)
    return paths


def _choose(
    found: Arrays,
    implied: list[str],
    passed_over: set[str],
    opt_in: set[str],
    selection: Selection,
    file: str,
) -> list[str]:
    """The paths that the selection reaches. A pattern that reaches none is an error."""
    possible = [*found, *implied]
    # Nothing is known of what lies under an unreadable branch, so any key there may exist.
    broken = [path for path, array in found.items() if _is_broken(array)]
    patterns = (*selection.keys, *selection.exclude)
    unknowable = [key for key in patterns if any(under(key, path) for path in broken)]
    excluded = [p for p in passed_over if any(covers(out, p) for out in selection.exclude)]
    selection.require_matches([*possible, *unknowable, *excluded], file)
    text = {p for p, x in found.items() if isinstance(x, Array) and x.dtype == TEXT}
    text |= {reroot(path, view) for path in text if root(path) == "obs" for view in OBS_VIEWS}
    chosen = selection.choose(possible, opt_in, text)
    return chosen + [
        path for path in broken if path not in chosen and selection.touches(path, opt_in)
    ]


def _without_labels(
    chosen: list[str],
    found: Arrays,
    described: Sequence[Described],
    selection: Selection,
    renames: Mapping[str, str],
) -> list[str]:
    """An observation that is the label loads only by its full path, and its views with it."""
    dataset = described[0].dataset
    for path in _observed_actions(found, renames):
        family = [path, *(f"{view}/{path.removeprefix('obs/')}" for view in OBS_VIEWS)]
        if selection.spells_out(path) or path in selection.defaults:
            continue
        unasked = [own for own in family if own in chosen and not selection.spells_out(own)]
        if unasked and _is_leaked_label(described, path, renames):
            chosen = [own for own in chosen if own not in unasked]
            undo = f"keys={[*selection.keys, *unasked]}"
            dataset.reader.corrected(f"left out {path!r}, which equals the action", undo)
            message = (
                "left out, since it equals the action of the same step, which a policy will not "
                f"have when it runs. {undo} loads it, and `exclude` silences this."
            )
            dataset.notice("leaked-label", message, key=path)
    return chosen


def _survey(first: Contents, described: Sequence[Described], skips: bool) -> Arrays:
    """An example of each leaf: all of the first episode's, and the wanted ones of the others."""
    found = dict(first.arrays)
    for arrays in {id(e.contents.arrays): e.contents.arrays for e in described}.values():
        for path, array in arrays.items():
            known = found.get(path)
            # What cannot be a leaf in some episodes, such as a sparse annotation, is left out of
            # all. But where episodes may be skipped, those are.
            if skips:
                is_better = isinstance(known, Unreadable)
            else:
                is_better = isinstance(array, Unsupported) or not isinstance(known, _SOUND)
            if known is None or is_better:
                found[path] = array
    for path in [path for path, array in found.items() if _is_broken(array)]:
        if any(other != path and under(other, path) for other in found):
            del found[path]  # Other episodes show what this branch holds.
    return found


def _require_no_terminal(contents: Contents, file: str) -> None:
    for path, array in contents.arrays.items():
        if root(path) == "obs" and _rows(contents, array) == contents.length + 1:
            raise SelectionError(
                f"{place(file, key=path)}: `align` is for data with one observation for each "
                "action, but this has its terminal observation already. Load without `align`."
            )


def _rows(contents: Contents, array: Array | Unreadable) -> int | None:
    return contents.rows(array) if isinstance(array, Array) else None


def _is_broken(array: Array | Unreadable) -> bool:
    return not isinstance(array, _SOUND)


def _not_per_step(found: Arrays, described: Sequence[Described]) -> set[str]:
    """Which arrays, of names that the format does not fix, have no row for each step.

    One whose length is wrong in most episodes, or is the same in all, is something else, such as
    an initial state. Otherwise it is a leaf, and damaged where it is short. A few episodes are
    asked whether chosen or not, since a length may match by chance in the chosen ones.
    """
    per_step = {*PER_STEP, *described[0].dataset.listing.terminal_roots}
    paths = {path for path in found if root(path) not in per_step}
    if not paths:
        return set()
    sample = {episode.entry: episode.contents for episode in described}
    roots = {"obs", "reward", *map(root, paths)}
    with contextlib.closing(described[0].dataset) as dataset:
        for entry in dataset.listing.entries[:_SAMPLED_EPISODES]:
            with contextlib.suppress(FormatError):
                sample[entry] = dataset.contents(entry, lambda path: root(path) in roots)
    # Where the actions are what is short, every other array would look wrong.
    sound = [
        contents
        for contents in sample.values()
        if all(
            _rows(contents, array) in (None, contents.length, contents.length + 1)
            for path, array in contents.arrays.items()
            if root(path) in per_step
        )
    ]
    others = set()
    for path in paths:
        # In each episode that has the array: its rows, and the episode's steps.
        counts = []
        for contents in sound:
            array = contents.arrays.get(path)
            if contents.length and isinstance(array, Array):
                counts.append((contents.rows(array), contents.length))
        odd = sum(rows != length for rows, length in counts)
        is_constant = len({rows for rows, _ in counts}) == 1
        if 2 * odd > len(counts) or (odd and is_constant):
            others.add(path)
            # A length that follows the episode's was surely meant to be a step's.
            surpluses = {rows - length for rows, length in counts}
            if not is_constant and len(surpluses) == 1:
                dataset.notice(
                    "wrong-length",
                    f"left out, since it has {surpluses.pop():+} row(s) beside the actions in "
                    "every episode, and nothing says which step each belongs to. Add it with "
                    "`derive`, or name it in `exclude`.",
                    key=path,
                )
    return others


def _source_of_view(path: str, stored_next: set[str]) -> str | None:
    if root(path) not in OBS_VIEWS:
        return None
    following = reroot(path, "next_obs")
    return following if following in stored_next else reroot(path, "obs")


def _explain_missing_obs(episode: Described, found: Arrays, selection: Selection) -> None:
    advice = episode.dataset.listing.advice_without_obs
    if advice is None or any(root(path) == "obs" for path in found):
        return
    problem = "this is a raw recording with no observations"
    for name in ("obs", *OBS_VIEWS):
        if selection.names(name) and not any(root(path) == name for path in found):
            raise FormatError(f"{problem}. {advice}", file=episode.entry.file, key=name)
    if "*" in selection.keys:
        warn(f"{episode.entry.file}: {problem}. {advice}")


def is_action(path: str, renames: Mapping[str, str]) -> bool:
    """An action stays one under any name, unless it was made an observation."""
    roots = root(path), root(moved(path, renames))
    return root(path) != "obs" and any(map(names_a_label, roots))


def _observed_actions(found: Arrays, renames: Mapping[str, str]) -> Iterator[str]:
    """The observations that are named as actions, also in a branch that was moved out of `obs`."""
    for path in found:
        was_observed = path not in renames and root(moved(path, renames)) == "obs"
        if (root(path) == "obs" or was_observed) and names_an_action(path):
            yield path


def _is_leaked_label(described: Sequence[Described], path: str, renames: Mapping[str, str]) -> bool:
    """Whether it equals the action in any dataset, by the first of its episodes that can tell.

    Some recorders put the action of the same step among the observations. A policy then learns to
    copy it, and fails when it runs. Others put the previous action there under a like name, which
    is sound. So the name only makes a suspect, and the values decide.
    """

    def wants(other: str) -> bool:
        return is_action(other, renames) or under(path, other)

    for dataset, episodes in itertools.groupby(described, lambda episode: episode.dataset):
        is_label = None
        with contextlib.closing(dataset):
            for episode in itertools.islice(episodes, _SAMPLED_EPISODES):
                with contextlib.suppress(FormatError):  # It is reported when the leaf is read.
                    contents = dataset.contents(episode.entry, wants)
                    is_label = _is_label(episode, contents, path, renames)
                if is_label is not None:
                    break
        if is_label:
            return True
    return False


def _is_label(
    episode: Described, contents: Contents, path: str, renames: Mapping[str, str]
) -> bool | None:
    """`None` if this episode cannot tell."""
    observed = contents.arrays.get(path)
    if not isinstance(observed, Array):
        return None
    if observed.dtype.kind not in "biuf" or len(observed.shape) > 3:
        return False
    rows = (contents.start or 0) + np.arange(min(episode.meta["length"], _SAMPLED_STEPS))
    seen = _steps(observed, rows)
    is_label: bool | None = False
    for name, action in contents.arrays.items():
        if name == path or not (is_action(name, renames) and isinstance(action, Array)):
            continue
        label = _steps(action, rows + episode.first_step)
        width = label.shape[1]
        # One dimension among many, such as a gripper's, may be equal by chance.
        if width <= 1 and seen.shape[1] != 1:
            continue
        slices = (seen[:, at : at + width] for at in range(seen.shape[1] - width + 1))
        if any(np.array_equal(part, label, equal_nan=True) for part in slices):
            if np.count_nonzero((label[1:] != label[:-1]).any(axis=1)) >= _LEAST_CHANGES:
                return True
            is_label = None
    return is_label


def _steps(array: Array, rows: np.ndarray) -> np.ndarray:
    """As float32, since one of two equal leaves may have been stored at lower precision."""
    if rows[-1] >= array.shape[0] or array.dtype.kind not in "biuf":
        raise FormatError("it has no numbers for each step.")
    return array.take(rows).reshape(len(rows), -1).astype(np.float32)


def leaf_sizes(
    table: Mapping[str, Size],
    plan: LeafPlan,
    described: Sequence[Described],
    renames: Mapping[str, str],
) -> dict[str, Size]:
    """By leaf. A prefix or `*` reaches only frames; `obs` also stands for its views."""
    if not table:
        return {}
    arrays: dict[str, Array] = {}
    unreadable = []
    for path, source in plan.sources.items():
        if source is None:
            continue
        example = _example(described, source)
        if example is None:
            unreadable.append(path)
        else:
            arrays[path] = example
    views = {path: reroot(path, "obs") for path in arrays if root(path) in OBS_VIEWS}
    keys = deciding_keys("resize", table, plan.sources)

    def has_frames(key: str, path: str) -> bool:
        is_named = depth(key.strip("/")) == depth(path) and "*" not in key.rpartition("/")[2]
        step, dtype = arrays[path].shape[1:], arrays[path].dtype
        frames = frames_in(path, step, dtype)
        return bool(frames and frames.is_certain) or (is_named and can_be_frames(step, dtype))

    for key in table:
        pattern = key.strip("/")
        reached = [p for p in arrays if covers(pattern, p) or covers(pattern, views.get(p, p))]
        if any(covers(pattern, path) for path in unreadable):
            continue  # Their own error says why, such as a missing file.
        if arrays and not any(has_frames(key, path) for path in reached):
            shapes = listing(f"{p}: {arrays[p].dtype} {arrays[p].shape[1:]}" for p in reached)
            raise SelectionError(
                f"{described[0].entry.file}: `resize` has {key!r}, which holds no frames: a step "
                f"is {shapes}. Frames are (H, W, C) or (H, W), channels last. For a leaf of "
                "unusual shape, give its full path."
            )
    sizes = {p: table[keys[p]] for p in arrays if p in keys and has_frames(keys[p], p)}
    for path, size in sizes.items():
        if size.filter is None and _holds_labels([path, plan.sources[path] or path], renames):
            sizes[path] = size._replace(filter="nearest")
    return sizes


def stored_sizes(sizes: Mapping[str, Size], plan: LeafPlan) -> dict[str, Size]:
    """By stored path, where no leaf keeps the stored size, which may then vary."""
    kept = {source for path, source in plan.sources.items() if path not in sizes}
    sources = {plan.sources[path]: size for path, size in sizes.items()}
    return {source: size for source, size in sources.items() if source and source not in kept}


def _holds_labels(paths: list[str], renames: Mapping[str, str]) -> bool:
    """Any of a leaf's names may tell: labels stay labels under a new one."""
    paths = paths + [reroot(path, "obs") for path in paths if root(path) in OBS_VIEWS]
    stored = [old for new, old in renames.items() if any(under(path, new) for path in paths)]
    return any(map(is_coded, paths + stored))


def _example(described: Sequence[Described], source: str) -> Array | None:
    arrays = (episode.contents.arrays.get(source) for episode in described)
    return next((array for array in arrays if isinstance(array, Array)), None)
