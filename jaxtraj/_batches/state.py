"""An iterator's saved state: its position, and fingerprints of what it was reading.

Every released version must stay readable, and all have the same keys and types: Orbax can restore
a checkpoint into the tree of a fresh iterator's state, and would refuse one that lacked a key.

    1   `source` has the episodes' names, lengths and shapes, and the window options.
    2   `source` also has a sample of the values.
    3   `order` also has the offset of the iterator's slice, and the data may have `corrections`.
        It is written only where one of the two applies.

Of a schedule of shares, `order` has only the stages that have begun.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.errors import JaxtrajError
from jaxtraj._batches.stream import Stream
from jaxtraj._devices.agreement import values_digest
from jaxtraj._episodes.concat import without_other_parts
from jaxtraj._episodes.corrections import CORRECTIONS
from jaxtraj._sampling.orders import GroupedOrder
from jaxtraj._sampling.plan import Records, SourcePlan

STATE_VERSIONS = (1, 2, 3)

_MEANINGS = {
    "source": "episodes, their values, edits, keys or window options",
    "order": "number of records, seed, shuffle, balance, weights, step weights, pool or run",
    "batch_size": "batch size",
}


class StateError(JaxtrajError, ValueError):
    """A saved state does not belong to this stream of batches."""


class Position(NamedTuple):
    """Where an iterator stands that gives one batch in `every`.

    Attributes:
        offset: How many batches after the stream's `start` its slice begins; `None` if the state
            does not say.
    """

    next_batch: int
    every: int
    offset: int | None

    def records(self, batch_size: int) -> int:
        """The position in the order, at the end of the last batch that it gave."""
        return max(0, self.next_batch - self.every + 1) * batch_size


def make_state(stream: Stream, position: Position, version: int | None = None) -> dict[str, Any]:
    if version is None:
        is_sliced = position.every > 1 or position.offset
        version = 3 if is_sliced or _corrections(stream) else 2
    source = stream.plan.fingerprint
    order = stream.order.fingerprint(position.records(stream.batch_size))
    return {
        "version": version,
        "next_batch": position.next_batch,
        "every": position.every,
        "batch_size": stream.batch_size,
        "source": source if version == 1 else f"{source}-{stream.values_digest}",
        "order": order if version < 3 else f"{order}+{position.offset}",
    }


def read_state(stream: Stream, state: Any) -> Position:
    """The state's position, if it belongs to this stream."""
    position = _position_in(stream, state)
    reasons = _differences(stream, state, position)
    shorter = _without_unused_parts(stream, position.records(stream.batch_size))
    if reasons and all(_differences(own, state, position) for own in shorter):
        lines = "".join(f"\n  {reason}" for reason in reasons)
        raise StateError(
            f"This state is from other data or sampling options:{lines}\n"
            f"{_schedule_advice(stream, state, position)}Build the batches as they were, or go on "
            f"regardless with batches(..., start={position.next_batch})."
        )
    return position


def _differences(stream: Stream, state: Mapping[str, Any], position: Position) -> list[str]:
    own = make_state(stream, position, state["version"])
    reasons = [
        f"{meaning}: saved {state[key]!r}, now {own[key]!r}"
        for key, meaning in _MEANINGS.items()
        if state[key] != own[key]
    ]
    if state["version"] < 3:
        # The sample of values may miss a few changed steps, so a corrected leaf is a reason itself.
        differs, paths = state["source"] != own["source"], stream.plan.episodes.paths
        causes = [c for c in _corrections(stream) if c["key"] in paths or differs]
        reasons += dict.fromkeys(map(_advice, causes))  # One default may correct several leaves.
    return reasons


def _without_unused_parts(stream: Stream, position: int) -> Iterator[Stream]:
    """The stream as it may have been before parts were appended that have had no share."""
    whole = stream.order
    if not isinstance(whole, GroupedOrder) or whole.options.balance is None:
        return
    parts = [entry.get("dataset") for entry in stream.plan.episodes.meta]
    least = whole.grouping.sizes[: whole.grouping.schedule.before(position).groups].sum()
    for count in np.flatnonzero(stream.plan.records.episodes.starts >= least).tolist():
        if parts[count] != parts[count - 1]:
            for plan in _plans_of_first(stream.plan, count):
                if order := whole.of_first(plan, position):
                    values = values_digest(plan.episodes)
                    yield dataclasses.replace(stream, plan=plan, order=order, values_digest=values)


def _plans_of_first(whole: SourcePlan, count: int) -> Iterator[SourcePlan]:
    """What the plan of these episodes alone may have been."""
    plan = whole.of_episodes(np.arange(count))
    plan = dataclasses.replace(plan, episodes=without_other_parts(plan.episodes))
    yield plan
    # Their steps may be listed only because a later episode has some that are not valid.
    evenly = Records.of(plan.episodes.lengths, plan.masks.values(), plan.records.stride)
    if plan.records.steps is not None and evenly.episodes.total == len(plan):
        yield dataclasses.replace(plan, records=evenly)


def _schedule_advice(stream: Stream, state: Mapping[str, Any], position: Position) -> str:
    if stream.order.options.balance is None or state["batch_size"] != stream.batch_size:
        return ""
    return (
        "To change shares or to append a part from here on, keep the old shares up to here: "
        f"weights=[(0, old), ({position.records(stream.batch_size):_}, new)]. With new shares from "
        "position 0, some records would come again early, and others would be passed over.\n"
    )


def _position_in(stream: Stream, state: Any) -> Position:
    if isinstance(state, Mapping) and state.get("version", 1) not in STATE_VERSIONS:
        raise StateError(
            f"This state has version {state['version']!r}, and this jaxtraj reads versions up to "
            f"{STATE_VERSIONS[-1]}. Upgrade jaxtraj."
        )
    keys = list(make_state(stream, Position(0, 1, 0)))
    if not isinstance(state, Mapping) or not all(key in state for key in keys):
        raise StateError(
            f"Expected the dict from `get_state` of this same pipeline, with the keys "
            f"{keys}, but got {state!r:.200}."
        )
    next_batch, every = state["next_batch"], state["every"]
    if not all(hasattr(number, "__index__") and number >= 0 for number in (next_batch, every)):
        raise StateError(f"The state is damaged: its position is {next_batch!r}.")
    if state["version"] < 3:
        return Position(int(next_batch), int(every), None)
    offset = str(state["order"]).rpartition("+")[2]
    if not offset.isdecimal() or int(offset) > next_batch:
        raise StateError(f"The state is damaged: its order is {state['order']!r}.")
    return Position(int(next_batch), int(every), int(offset))


def _corrections(stream: Stream) -> list[Mapping[str, Any]]:
    return stream.plan.episodes.info.get(CORRECTIONS) or []


def _advice(correction: Mapping[str, Any]) -> str:
    change = f"it was saved without this default: {correction['change']}"
    if correction["undo"] is None:
        return f"{change}. No argument gives the old data back, if it depends on that."
    return f"{change}. For the old data, pass {correction['undo']}."
