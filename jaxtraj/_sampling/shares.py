"""The groups' shares: from the user's `weights` to whole numbers of turns, stage by stage."""

import bisect
import math
import numbers
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import listing
from jaxtraj._episodes.meta import comparable

Shares = Mapping[Any, float]
Weights = Shares | Sequence[tuple[int, Shares]]

# Each stage's cycle is worked out when the order is made, to know where the next one begins.
MAX_STAGES = 100
# Divisible by 1 to 12, so that simple ratios are met exactly.
_CYCLE_UNIT = 55_440
_MAX_CYCLE_UNITS = 19
_SLOTS_OF_RAREST = 256


def checked_weights(weights: Any) -> list[tuple[int, Shares]]:
    """As a schedule, with shares in dicts, since not every mapping pickles."""
    stages = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not (isinstance(stages, Sequence) and stages and all(map(_is_stage, stages))):
        raise TypeError(
            "`weights` maps each value of `balance` to a number, or is a schedule of such shares, "
            f"as in [(0, {{'a': 1}}), (256_000, {{'a': 1, 'b': 3}})], not {weights!r:.200}."
        )
    if len(stages) > MAX_STAGES:
        raise ValueError(
            f"`weights` has {len(stages):,} stages, and may have {MAX_STAGES}. Use longer ones."
        )
    firsts = [whole_number(f"weights[{n}][0]", stage[0]) for n, stage in enumerate(stages)]
    if firsts[0] or firsts != sorted(set(firsts)) or firsts[-1] >= sys.maxsize:
        raise ValueError(
            f"The positions in `weights` must begin at 0 and rise, but are {listing(firsts, 20)}. "
            "A position counts records: a batch's number times the batch size."
        )
    return [(first, dict(shares)) for first, (_, shares) in zip(firsts, stages)]


def _is_stage(stage: Any) -> bool:
    return isinstance(stage, Sequence) and len(stage) == 2 and isinstance(stage[1], Mapping)


class ShareSchedule(NamedTuple):
    """Stages, in each of which the groups have fixed shares. Neighbours differ.

    Attributes:
        firsts: The position at which each begins.
        turns: By stage and group, whole numbers in the proportions of the shares.
    """

    firsts: list[int]
    turns: np.ndarray

    @classmethod
    def of(
        cls,
        stages: Sequence[tuple[int, Shares]] | None,
        names: Sequence[Hashable],
        possible: Iterable[Any],
        label: str,
    ) -> "ShareSchedule":
        """For the groups with these `names`, which are values of `label`.

        A stage may leave a group out, if another names it. It may also name `possible` values,
        which have no record.
        """
        if stages is None:
            return cls([0], _turns([Fraction(1, len(names))] * len(names))[None])
        given = [{comparable(name): share for name, share in own.items()} for _, own in stages]
        named = {name: None for shares in given for name in shares}
        missing = [name for name in names if name not in named]
        known = set(map(comparable, possible))
        unknown = [name for name in named if name not in known]
        if missing or unknown:
            raise ValueError(
                f"`weights` must name exactly the values of {label}: {listing(names, 20)}. "
                f"Missing: {listing(missing)}. Unknown: {listing(unknown)}."
            )
        turns = np.stack([_turns(_fractions(shares, names)) for shares in given])
        changes = np.flatnonzero([True, *(turns[1:] != turns[:-1]).any(axis=1)])
        return cls([stages[number][0] for number in changes.tolist()], turns[changes])

    @property
    def groups(self) -> int:
        """How many there are, up to the last that ever has a share."""
        return int(np.flatnonzero(self.turns.any(axis=0))[-1]) + 1

    def stage_at(self, position: int) -> int:
        return bisect.bisect_right(self.firsts, position) - 1

    def before(self, position: int) -> "ShareSchedule":
        """The first stage, and all others that have begun by then."""
        count = max(1, bisect.bisect_left(self.firsts, position))
        return ShareSchedule(self.firsts[:count], self.turns[:count])


def _fractions(shares: Shares, names: Sequence[Hashable]) -> list[Fraction]:
    for name, weight in shares.items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"The weight of {name!r} must be 0 or more, not {weight!r}.")
    exact = [Fraction(float(shares.get(name, 0))) for name in names]
    total = sum(exact)
    if not total:
        raise ValueError(
            f"`weights` are all zero for the groups that have records: {shares!r:.200}"
        )
    return [weight / total for weight in exact]


def _turns(shares: list[Fraction]) -> np.ndarray:
    """Whole numbers of slots in nearly these proportions.

    The cycle grows until the rarest group has enough slots for its share to be close, but no
    further than about a million, since it is held in memory.
    """
    drawn = [share for share in shares if share]
    if len(set(drawn)) == 1:
        return np.array([bool(share) for share in shares]) * -(-_CYCLE_UNIT // len(drawn))
    units = min(math.ceil(_SLOTS_OF_RAREST / min(drawn) / _CYCLE_UNIT), _MAX_CYCLE_UNITS)
    slots = [round(share * units * _CYCLE_UNIT) for share in shares]
    if np.count_nonzero(slots) < len(drawn):
        raise ValueError(
            f"`weights` gives a group a share of {float(min(drawn)):.1e}, under the least that "
            "can be drawn, about one in a million. Raise it, or make it 0."
        )
    return np.array(slots, np.int64)
