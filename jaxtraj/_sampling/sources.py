"""Steps, windows and padded episodes: three ways to turn arguments into one kind of plan."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from jaxtraj._base.arguments import one_of, whole_number
from jaxtraj._base.errors import SelectionError, listing, place, warn
from jaxtraj._base.paths import Tree, most_specific, root
from jaxtraj._base.segments import starts_of
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._sampling.batching import Batching, Remainder, make_order
from jaxtraj._sampling.goals import MAX_OFFSET, Future, checked_goals
from jaxtraj._sampling.orders import OrderOptions
from jaxtraj._sampling.plan import Records, SourcePlan, require_no_mask_leaf
from jaxtraj._sampling.shares import Weights
from jaxtraj._sampling.validity import Valid, flags_of, valid_for
from jaxtraj._sampling.windows import Window

if TYPE_CHECKING:
    from jaxtraj._sampling.batched import Batched

WindowPad = Literal["edge", "zero", "drop"]
EpisodePad = Literal["zero", "edge"]


class Source:
    """A Grain `RandomAccessDataSource` that can also gather a whole batch at once."""

    def __init__(
        self,
        episodes: Episodes,
        records: Records,
        windows: Mapping[str, Window],
        masks: Mapping[str, Window],
        goals: Mapping[str, Future],
        valid: Valid = None,
    ) -> None:
        """`windows` is by leaf path, and `masks` by the key that the user gave."""
        if masks:
            require_no_mask_leaf(episodes)
        _report_unused(episodes, records)
        self.episodes = episodes
        self._plan = SourcePlan.of(
            type(self).__name__, episodes, records, windows, masks, goals, valid
        )

    def __len__(self) -> int:
        return self._plan.records.episodes.total

    def __getitem__(self, index: int | np.integer) -> Tree:
        """One record, with no batch axis.

        Args:
            index: The record's number, below `len(source)`.
        """
        index = operator.index(index)
        reader, records = self._plan.single_reader, self._plan.records
        if reader is None or not 0 <= index < records.episodes.total:
            return self.take(index)
        return reader.read(index, *records.find_one(index))

    def __iter__(self) -> Iterator[Tree]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return repr(self._plan)

    def take(self, indices: Any, *, seed: int = 0) -> Tree:
        """The records with these numbers, stacked, in fresh arrays.

        Each leaf has the shape of `indices`, then its time axis if it has one, then its own.

        Args:
            indices: Record numbers, in an array or list of any shape.
            seed: Draws the goals, with each record's number.
        """
        return self._plan.take(indices, seed=seed)

    def batched(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        num_epochs: int | None = None,
        balance: str | None = None,
        weights: Weights | None = None,
        step_weights: str | None = None,
        remainder: Remainder = "keep",
        pool: int | None = None,
        run: int | None = None,
    ) -> "Batched":
        """A `grain.MapDataset` whose element n is batch n of `batches` with these arguments.

        It has no threads, and gathers each batch at once, so all of Grain chains on at the speed
        of whole batches. After `map` and the like, pass small `ReadOptions` to `to_iter_dataset`.

        Args:
            batch_size: The number of records in a batch.
            seed: Picks the order and the goals.
            shuffle: False gives the records in order.
            num_epochs: `None` goes on for ever. Batches run across epochs.
            balance: A meta key, or else a bool or integer leaf, whose values get equal shares.
            weights: The relative share for each value of `balance`, or a schedule of them,
                `[(first position, shares), ...]`, where a position counts records.
            step_weights: A leaf of numbers, in proportion to which a group's records are drawn.
            remainder: For a short last batch: `"keep"`, `"drop"` or `"pad"`.
            pool: Keeps only about this many episodes open at a time; see `Sampler`.
            run: With `pool`, opens stretches of at most this many steps rather than episodes.
        """
        from jaxtraj._sampling.batched import Batched  # Importing Grain takes seconds.

        options = OrderOptions.checked(
            seed, shuffle, num_epochs, balance, weights, pool, run, step_weights
        )
        order = make_order(self._plan, options)
        return Batched(Batching(self._plan, order, batch_size, remainder))


class StepSource(Source):
    """One record for each valid step, numbered by episode and then by step.

    Args:
        episodes: The data.
        anchors: The path of a bool leaf that says which steps count.
        goals: For a new key of the record, the `Future` step that it shows.
        valid: A bool leaf whose False steps are not valid, beside those that the episodes know of.
            False takes every step for valid.

    Examples:
        >>> source = jaxtraj.StepSource(episodes)
        >>> source[0]["action"].shape, source.take([5, 3, 8])["action"].shape
        ((4,), (3, 4))
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        episodes: Episodes,
        *,
        anchors: str | None = None,
        goals: Mapping[str, Future] | None = None,
        valid: Valid = None,
    ) -> None:
        _require_episodes(episodes)
        flags = flags_of(episodes, "anchors", anchors), valid_for(episodes, valid)
        records = Records.of(episodes.lengths, (), 1, *flags)
        super().__init__(episodes, records, {}, {}, checked_goals(goals, episodes.paths), valid)


class WindowSource(Source):
    """One record for each step t, with the steps around it. A window never leaves its episode.

    `record["mask"]` has a bool array for each key of `offsets`, shaped as its offsets and True
    for real data. A step that is not valid is no t, and in a window it is padding.

    Args:
        episodes: The data.
        offsets: For a path, its steps relative to t. A sequence gives that subtree a time axis,
            a single int gives none. The most specific path wins; other leaves come at t.
        pad: For steps outside the episode: `"edge"` repeats the nearest, `"zero"` gives zeros,
            and `"drop"` leaves out that t. Or a mapping from keys of `offsets` to these.
        stride: Keeps t = 0, `stride`, 2 * `stride`, ... of each episode.
        anchors: The path of a bool leaf that says which t count.
        goals: For a new key of the record, the `Future` step that it shows.
        valid: A bool leaf whose False steps are not valid, beside those that the episodes know of.
            False takes every step for valid.

    Examples:
        >>> source = jaxtraj.WindowSource(episodes, {"obs": range(-1, 1), "action": range(16)})
        >>> record = source[0]
        >>> record["obs"].shape, record["action"].shape, record["mask"]["obs"]
        ((2, 42), (16, 4), array([False,  True]))
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        episodes: Episodes,
        offsets: Mapping[str, int | Iterable[int]],
        *,
        pad: WindowPad | Mapping[str, WindowPad] = "edge",
        stride: int = 1,
        anchors: str | None = None,
        goals: Mapping[str, Future] | None = None,
        valid: Valid = None,
    ) -> None:
        _require_episodes(episodes)
        if not isinstance(offsets, Mapping):
            raise TypeError(
                f"`offsets` maps paths to steps, as in {{'action': range(16)}}, not {offsets!r}."
            )
        winners = most_specific("offsets", offsets, _timed_paths(episodes))
        pads = _pads(pad, offsets, get_args(WindowPad))
        masks = {key: Window(_offsets(key, steps), pads[key]) for key, steps in offsets.items()}
        records = Records.of(
            episodes.lengths,
            masks.values(),
            whole_number("stride", stride, least=1),
            flags_of(episodes, "anchors", anchors),
            valid_for(episodes, valid),
        )
        windows = {path: masks[key] for path, key in winners.items()}
        super().__init__(
            episodes, records, windows, masks, checked_goals(goals, episodes.paths), valid
        )


class EpisodeSource(Source):
    """One record for each episode, padded at the end to shape `(length, ...)`.

    `record["mask"]` has a bool array of shape `(length,)` for each top-level key, True for
    real steps. Those that are not valid are padding.

    Args:
        episodes: The data.
        length: By default the longest episode's. A longer episode is an error.
        pad: `"zero"` or `"edge"`, or a mapping from top-level keys to these.

    Examples:
        >>> record = jaxtraj.EpisodeSource(episodes, length=200)[0]
        >>> record["action"].shape, int(record["mask"]["action"].sum())
        ((200, 4), 74)
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        episodes: Episodes,
        *,
        length: int | None = None,
        pad: EpisodePad | Mapping[str, EpisodePad] = "zero",
    ) -> None:
        _require_episodes(episodes)
        longest = episodes.meta[int(episodes.lengths.argmax())]
        length = longest["length"] if length is None else whole_number("length", length, least=1)
        if longest["length"] > length:
            raise SelectionError(
                f"{place(longest['file'], longest['name'])}: has {longest['length']} steps, more "
                f"than length={length}. Raise `length`, drop long episodes with `filter`, or "
                "cut them into pieces with a WindowSource and a `stride`."
            )
        paths = _timed_paths(episodes)
        pads = _pads(pad, dict.fromkeys(map(root, paths)), get_args(EpisodePad))
        steps = tuple(range(length))
        masks = {key: Window(steps, mode) for key, mode in pads.items()}
        windows = {path: masks[root(path)] for path in paths}
        valid, lengths = valid_for(episodes, None), episodes.lengths
        has_steps = None if valid is None else np.logical_or.reduceat(valid, starts_of(lengths))
        records = Records.of(np.ones_like(lengths), valid=has_steps)
        super().__init__(episodes, records, windows, masks, {})


def plan_of(source: Any, caller: str = "This") -> SourcePlan:
    """All that other modules may know of a source. `caller` is for the error if it is none."""
    if not isinstance(source, Source):
        hint = " Wrap them: StepSource(episodes)." if isinstance(source, Episodes) else ""
        raise TypeError(
            f"{caller} takes a StepSource, WindowSource or EpisodeSource, not "
            f"{type(source).__name__}.{hint}"
        )
    return source._plan


def _report_unused(episodes: Episodes, records: Records) -> None:
    unused = np.flatnonzero(records.episodes.counts == 0).tolist()
    why = "too short for a window with pad='drop', or without an anchor or a valid step"
    if len(unused) == len(episodes):
        raise SelectionError(
            f"The source has no record: every episode is {why} (the longest has "
            f"{episodes.lengths.max()} steps). Shorten the offsets, or use pad='edge'."
        )
    if unused:
        names = listing(episodes.meta[number]["name"] for number in unused)
        warn(f"{len(unused)} of {len(episodes)} episodes give no record, being {why}: {names}.")


def _require_episodes(episodes: Any) -> None:
    if not isinstance(episodes, Episodes):
        raise TypeError(
            f"A source takes an Episodes, not {type(episodes).__name__}. For a list of trees, "
            "use `jaxtraj.from_episodes`."
        )
    if not len(episodes):
        raise SelectionError("The source has no record: there is no episode. Filter less.")
    if not episodes.paths:
        raise SelectionError("The episodes have no leaf. Name some with `keys` when loading.")


def _timed_paths(episodes: Episodes) -> list[str]:
    """Those that can have a time axis. A mixture's marks have one shape in every source."""
    leaves = leaves_of(episodes)
    return [path for path in leaves if leaves[path].role not in ("present", "dataset_id")]


def _offsets(key: str, steps: Any) -> tuple[int, ...] | int:
    name = f"offsets[{key!r}]"
    single = not isinstance(steps, Iterable) or getattr(steps, "ndim", None) == 0
    if isinstance(steps, set | frozenset):
        raise TypeError(f"`{name}` is a set, which has no order. Use a list or a range.")
    offsets = tuple(whole_number(name, step) for step in ([steps] if single else steps))
    if not offsets or max(map(abs, offsets)) > MAX_OFFSET:
        raise ValueError(f"`{name}` must have at least one step, each within 2**30 of t.")
    return offsets[0] if single else offsets


def _pads(pad: Any, keys: Mapping[str, Any], modes: tuple[str, ...]) -> dict[str, str]:
    """The mode for each key; the first of `modes` is the default."""
    if not isinstance(pad, Mapping):
        return dict.fromkeys(keys, one_of("pad", pad, modes))
    unknown = [key for key in pad if key not in keys]
    if unknown:
        raise ValueError(f"`pad` has {listing(unknown)}, but only {listing(keys)} are padded.")
    return {key: one_of(f"pad[{key!r}]", pad.get(key, modes[0]), modes) for key in keys}
