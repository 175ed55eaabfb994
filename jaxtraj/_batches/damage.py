"""Going on past records that do not decode, and telling the user of them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.chunk_cache import ChunkCache
from jaxtraj._base.errors import FormatError, warn
from jaxtraj._base.paths import Tree
from jaxtraj._sampling.batching import Chosen, blank_like
from jaxtraj._sampling.plan import SourcePlan

# Beyond this many episodes, a warning comes only when their number reaches a power of two.
_MOST_WARNINGS = 100

Place = tuple[int, int]  # Which of the gathered batches, and which of its rows.


class MaskedRecord(NamedTuple):
    """Why a record does not decode. Text, because an exception would keep its batch alive."""

    episode: int
    reason: str


def with_advice(error: FormatError) -> FormatError:
    """A copy of the error that also says how to go on."""
    advised = error.within()
    advised.args = (f'{error}\nTo go on without such records, use batches(..., on_error="mask").',)
    return advised.with_traceback(error.__traceback__)


def gather_around_damage(
    plan: SourcePlan, chosen: Chosen, cache: ChunkCache
) -> tuple[Tree, dict[Place, MaskedRecord]]:
    """The chosen records, with zeros and False masks for those that do not decode.

    A column fills many rows in one call and stops at the first bad one, so its error says neither
    which records are lost nor which are complete. We therefore read each half of the records on
    its own, and halve again where that fails. No format has to know of masking, and whether a
    record is masked never depends on the others in its batch. The records are sorted first, which
    brings those of one bad chunk together, so the search costs about two more reads of the batch.

    Returns:
        The records, and the damage of each masked one by its place, in order.
    """
    # A record that comes twice with different goals may decode only once.
    described = np.stack([chosen.indices.ravel(), *chosen.bits])
    (records, *bits), inverse = np.unique(described, axis=1, return_inverse=True)
    inverse = inverse.reshape(chosen.indices.shape)

    def take(start: int, stop: int) -> Tree:
        own = [draws[start:stop].astype(np.uint32) for draws in bits]
        return plan.gather(records[start:stop], own, np.empty, cache)

    batch = blank_like(take(0, 0), inverse.shape)
    damage: dict[int, MaskedRecord] = {}
    unread = [(0, len(records))]
    while unread:
        start, stop = unread.pop()
        try:
            part = take(start, stop)
        except FormatError as error:
            if stop - start > 1:
                middle = (start + stop) // 2
                unread += [(middle, stop), (start, middle)]
            else:
                [episode], _ = plan.records.find(records[start:stop])
                damage[start] = MaskedRecord(int(episode), str(error))
        else:
            wanted = (start <= inverse) & (inverse < stop)
            _copy_rows(part, inverse[wanted] - start, batch, wanted)
    places = np.argwhere(np.isin(inverse, list(damage))).tolist()
    return batch, {(number, row): damage[inverse[number, row]] for number, row in places}


def _copy_rows(source: Any, rows: np.ndarray, target: Any, where: np.ndarray) -> None:
    if isinstance(source, dict):
        for key, branch in source.items():
            _copy_rows(branch, rows, target[key], where)
    else:
        target[where] = source[rows]


class DamageWarnings:
    """One warning for each episode with masked records, however often they are drawn.

    The iterator calls this as it hands a batch over. From a reading thread, a warning would be of
    a batch that may never be asked for, and would escape the user's `catch_warnings`.
    """

    def __init__(self) -> None:
        self._episodes: set[int] = set()

    def report(self, found: Iterable[MaskedRecord]) -> None:
        for episode, reason in found:
            if episode in self._episodes:
                continue
            self._episodes.add(episode)
            count = len(self._episodes)
            message = f"{reason}\nThe records of this episode that do not decode are masked."
            if count < _MOST_WARNINGS:
                warn(message)
            elif count == _MOST_WARNINGS or count.bit_count() == 1:
                warn(
                    f"{message} {count:,} episodes have such records so far, and not every "
                    "further one will be named. `jaxtraj check` looks at them all."
                )
