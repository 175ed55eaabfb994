"""A source's records in groups, by `balance`, and weighted inside them, by `step_weights`."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.digest import digest
from jaxtraj._base.errors import SelectionError, listing, place
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.memory import require_memory
from jaxtraj._base.paths import no_match
from jaxtraj._base.segments import Segments, starts_of
from jaxtraj._episodes.episodes import leaves_of
from jaxtraj._episodes.meta import UnknownMetaKey, column_of, group
from jaxtraj._episodes.subtasks import SUBTASK_ID
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.shares import Shares, ShareSchedule
from jaxtraj._sampling.stretches import stretches_of
from jaxtraj._sampling.weighting import Weighting

# At the peak, while the records are sorted and weighted.
_BYTES_A_RECORD = 128


@dataclasses.dataclass(frozen=True, eq=False)
class Grouping:
    """The records that can be drawn, in pieces that each belong to one group.

    A piece is an episode, or with `run` a stretch of one. Where `balance` names a leaf, it is
    those of its records that have one value. An item is a record's place once the pieces are
    sorted by group, so each group's items are consecutive.

    Attributes:
        total: The records of the source, with those whose weight is 0.
        counts: The records of each piece.
        by_group: The pieces that have any, sorted by group.
        members: How many of those each group has.
        sizes: How many records each group has.
        contents: What a fingerprint takes of the groups and the step weights.
        listed: The record of each item, if a leaf decides. The pieces are then sorted already.
    """

    total: int
    counts: np.ndarray
    by_group: np.ndarray
    members: np.ndarray
    sizes: np.ndarray
    schedule: ShareSchedule
    contents: np.ndarray | str
    listed: np.ndarray | None = None
    weighting: Weighting | None = None

    @classmethod
    def of(
        cls,
        plan: SourcePlan,
        balance: str | None,
        weights: Sequence[tuple[int, Shares]] | ShareSchedule | None,
        run: int | None = None,
        step_weights: str | None = None,
    ) -> "Grouping":
        """Without `balance` there is one group. A `ShareSchedule` may have further groups."""
        stretches = stretches_of(plan.records, run)
        used = np.flatnonzero(stretches.counts)
        labels = _labels(plan, balance, stretches.starts[used])
        if isinstance(weights, ShareSchedule):
            schedule = weights._replace(turns=weights.turns[:, : len(labels.names)])
        elif balance is None:
            schedule = ShareSchedule([0], np.ones((1, 1), np.int64))
        else:
            schedule = ShareSchedule.of(weights, labels.names, labels.possible, labels.label)

        counts, groups = stretches.counts, labels.groups
        if not labels.is_by_record and step_weights is None:
            sizes = np.bincount(groups, counts[used]).astype(np.int64)
            by_group = used[np.argsort(groups, kind="stable")]
            return cls(len(plan), counts, by_group, np.bincount(groups), sizes, schedule, groups)

        if not labels.is_by_record:
            groups = np.repeat(groups, counts[used])
        listed, values = _sorted_by_group(groups), None
        if step_weights is not None:
            values = _step_weights(plan, step_weights, groups, labels, schedule)
            listed = listed[values[listed] > 0]
        contents = digest(groups, None if values is None else values.view(np.int64))
        groups, sizes = groups[listed], np.bincount(groups[listed])
        is_first = np.diff(stretches.search(listed), prepend=-1) != 0
        is_first[starts_of(sizes)] = True
        counts = np.diff(np.flatnonzero(is_first), append=len(listed))
        members, pieces = np.bincount(groups[is_first]), np.arange(len(counts))
        weighting = None if values is None else Weighting(values[listed], sizes)
        return cls(len(plan), counts, pieces, members, sizes, schedule, contents, listed, weighting)

    def fingerprint(self, schedule: ShareSchedule) -> str:
        """With these stages. Stored states carry it, so what goes into it never changes."""
        later = list(zip(schedule.firsts, schedule.turns))[1:]
        return digest(self.contents, schedule.turns[0], *later)

    def records_of(self, items: np.ndarray) -> np.ndarray:
        if self.listed is not None:
            return self.listed.take(items)
        pieces, shifts = self._sorted_pieces
        return items + shifts.take(pieces.find(items))

    @cached_property
    def _sorted_pieces(self) -> tuple[Segments, np.ndarray]:
        """With the step from each one's items to its records."""
        pieces = Segments(self.counts[self.by_group])
        return pieces, starts_of(self.counts)[self.by_group] - pieces.starts


class _Labels(NamedTuple):
    """The values of `balance`, numbered as they first appear, so that more data adds to the end.

    Attributes:
        groups: The number for each stretch, or for each record.
        possible: The values that `weights` may name.
        label: What errors call `balance`.
    """

    names: list[Hashable]
    groups: np.ndarray
    is_by_record: bool = False
    possible: Iterable[Any] = ()
    label: str = ""


def _labels(plan: SourcePlan, balance: str | None, first_records: np.ndarray) -> _Labels:
    """For the stretches that begin at these records."""
    episodes = plan.episodes
    if balance is None:
        return _Labels([None], np.zeros_like(first_records))
    try:
        values = column_of(episodes.meta, balance)
    except UnknownMetaKey as error:
        if balance not in episodes.paths:
            leaves = f"`balance` may also name a leaf: {listing(episodes.paths, 24)}."
            raise UnknownMetaKey(f"{error} {leaves}") from None
        return _labels_of_leaf(plan, balance)

    used, which = np.unique(plan.records.episodes.search(first_records), return_inverse=True)
    names, groups = group(values[number] for number in used.tolist())
    if names == [None]:
        raise ValueError(
            f"Cannot balance by {balance!r}: it is None for every episode. Balance by another "
            f"meta key, such as 'file', or set it with episodes.with_meta({balance}=[...])."
        )
    # A subset may lack some of the dataset's tasks, and still take the weights for all.
    possible = [*values, *episodes.tasks] if balance == "task" else values
    return _Labels(names, groups[which], False, possible, f"meta[{balance!r}]")


def _labels_of_leaf(plan: SourcePlan, path: str) -> _Labels:
    of_steps, of_records = _read(plan, "balance", path, "biu", "one bool or integer")
    names, firsts, groups = np.unique(of_records, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    possible: list[int] = [False, True] if of_steps.dtype == bool else np.unique(of_steps).tolist()
    if leaves_of(plan.episodes)[path].role == "task_id":
        possible += range(len(plan.episodes.tasks))
    elif path == SUBTASK_ID:
        possible += range(len(plan.episodes.subtasks))
    return _Labels(names[order].tolist(), np.argsort(order)[groups], True, possible, repr(path))


def _sorted_by_group(groups: np.ndarray) -> np.ndarray:
    """NumPy sorts narrow integers in linear time."""
    return np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")


def _step_weights(
    plan: SourcePlan, path: str, groups: np.ndarray, labels: _Labels, schedule: ShareSchedule
) -> np.ndarray:
    """Each record's weight. Every group has a positive one."""
    values = _read(plan, "step_weights", path, "biuf", "one number")[1].astype(np.float64)
    wrong = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))
    if len(wrong):
        episode, step = plan.records.find_one(int(wrong[0]))
        meta = plan.episodes.meta[episode]
        raise ValueError(
            f"{place(meta['file'], meta['name'], path)}: `step_weights` must be finite and 0 or "
            f"more, but step {step} has {values[wrong[0]]}; {len(wrong):,} record(s) are so. "
            "Mend them with `episodes.map`."
        )
    is_empty = np.bincount(groups, values > 0) == 0
    if is_empty.all():
        raise ValueError(f"`step_weights` has nothing to draw: {path!r} is 0 for every record.")
    starved = np.flatnonzero(is_empty & schedule.turns.any(axis=0))
    if len(starved):
        raise ValueError(
            f"`step_weights` has nothing to draw where {labels.label} is "
            f"{listing(labels.names[number] for number in starved)}: {path!r} is 0 for every such "
            "record. Give such a group a share of 0 in `weights`, or leave its episodes out."
        )
    values[is_empty[groups]] = 1  # They are never drawn, and so no group is empty.
    return values


def _read(
    plan: SourcePlan, option: str, path: str, kinds: str, needed: str
) -> tuple[np.ndarray, np.ndarray]:
    """A leaf's value at every step, and at the step t of every record."""
    episodes = plan.episodes
    if plan.kind == "EpisodeSource":
        raise ValueError(
            f"`{option}={path!r}` goes by steps, but a record of an EpisodeSource is a whole "
            "episode. Use `balance` with a meta key, such as 'id', and `weights`."
        )
    if path not in episodes.paths:
        raise no_match(option, path, episodes.paths)
    leaf = leaves_of(episodes)[path]
    column = leaf.column
    if column.dtype.kind not in kinds or np.prod(column.row_shape) != 1:
        raise ValueError(
            f"`{option}` needs {needed} for each step, but {path!r} is {column.dtype} of shape "
            f"{column.row_shape}. Make such a leaf with `episodes.derive`."
        )
    absent = np.flatnonzero((leaf.real_widths() == 0) & (plan.records.episodes.counts > 0))
    if len(absent):
        meta = episodes.meta[int(absent[0])]
        raise SelectionError(
            f"{place(meta['file'], meta['name'], path)}: `{option}` needs this leaf in every part, "
            f"but {meta.get('dataset')!r} lacks it. Add it there with `derive`, before `concat`."
        )
    require_memory(_BYTES_A_RECORD * episodes.num_steps, f"`{option}={path!r}`", "Use fewer steps.")
    values = leaf.values(episodes.lengths).ravel()
    episode, t = plan.records.find(np.arange(len(plan)))
    return values, values[starts_of(episodes.lengths)[episode] + t]
