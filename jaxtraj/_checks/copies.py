"""Near-duplicates: an episode that was saved again with less precision, other frames or other ends.

Comparing all pairs would take too long. So the scan notes each episode's *landmarks*, the points
that lie furthest along some fixed directions, which neither noise nor trimming moves much. Only
episodes that share many, at one shift in time, are read again and compared step by step.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._checks.dataset import Metas, name_beside
from jaxtraj._checks.findings import Finding, episode_tool, finding, short_file_names
from jaxtraj._checks.motion import UsualMotion
from jaxtraj._checks.roles import Roles, matrix_pieces

_LANDMARKS, _FEWEST_SHARED = 32, 6
# How many episodes each is compared with, among those nearest to it in one landmark.
_NEIGHBOURS = 16
# A landmark that more than this share of the episodes have, such as a home pose, tells nothing.
_COMMON = 0.1
# By how much copies differ in each dimension, as a share of its `UsualMotion.extent`.
_TOLERANCE = 0.015
_OVERLAP, _FEWEST_STEPS = 0.9, 10
# Levels of uint8 by which a codec changes a frame, on average.
_CODEC_ERROR = 6


def _scaled(roles: Roles, usual: Mapping[str, UsualMotion]) -> list[str]:
    paths = (*roles.state, *roles.actions)
    return [path for path in paths if path in usual and usual[path].extent.any()]


@functools.lru_cache(maxsize=4)
def _directions(width: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(width, _LANDMARKS)) / np.sqrt(width)


def landmarks(
    roles: Roles, usual: Mapping[str, UsualMotion], number: int, length: int
) -> np.ndarray:
    """Of shape `(2, landmarks)`: how far each lies, and its step. NaN if there are none."""
    found = np.full((2, _LANDMARKS), np.nan, np.float32)
    if length >= _FEWEST_STEPS and (paths := _scaled(roles, usual)):
        units, first = np.hstack([usual[path].extent for path in paths]), 0
        with contextlib.suppress(FormatError):  # The scan reports damage.
            for values in matrix_pieces(roles, paths, number, 0, length):
                along = np.einsum("td,dl->lt", values / units, _directions(len(units)))
                own = np.stack([along.max(axis=1), first + along.argmax(axis=1)])
                found = np.where(found[0] >= own[0], found, own).astype(np.float32)
                first += len(values)
    return found


def about_near_duplicates(
    roles: Roles,
    usual: Mapping[str, UsualMotion],
    meta: Metas,
    marks: Sequence[np.ndarray],
    digests: Sequence[bytes | None],
) -> Iterator[Finding]:
    """Each is about the shorter of the two, or else the later. Exact copies are left out."""
    firsts = {digest: number for number, digest in reversed([*enumerate(digests)]) if digest}
    numbers = sorted(firsts.values(), key=lambda number: (-meta[number]["length"], number))
    numbers = [number for number in numbers if np.isfinite(marks[number]).all()]
    if len(numbers) < 2:
        return
    files, found = short_file_names(meta), {}
    for own, other, shift in _candidates(np.stack([marks[number] for number in numbers])):
        copy, original = numbers[own], numbers[other]
        if copy in found or meta[copy]["task"] != meta[original]["task"]:
            continue
        with contextlib.suppress(FormatError), np.errstate(all="ignore"):
            if steps := _shared_steps(roles, usual, meta, copy, original, shift):
                message = (
                    f"it nearly equals {name_beside(meta[original], meta[copy], files)} from step "
                    f"{steps[0] + shift} of that on, and so counts twice, also across a split. "
                    f"Leave it out with {episode_tool(meta[copy])}."
                )
                found[copy] = finding("near_duplicate", message, meta[copy], steps=steps)
    yield from (found[number] for number in sorted(found))


def _candidates(marks: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """For each episode, the earlier one that shares the most landmarks, and that one's lead."""
    values, steps = marks[:, 0], marks[:, 1].astype(np.int64)
    orders = np.argsort(values, axis=0, kind="stable").T
    telling = values.copy()
    for own, order in zip(telling.T, orders):
        begin, end = np.searchsorted(own[order], [own - _TOLERANCE, own + _TOLERANCE])
        own[end - begin > max(_NEIGHBOURS, _COMMON * len(own))] = np.nan
    best, partners = np.full(len(values), _FEWEST_SHARED - 1), np.full(len(values), -1)
    for own, order in zip(telling.T, orders):
        for gap in range(1, min(_NEIGHBOURS + 1, len(order))):
            pairs = np.sort([order[:-gap], order[gap:]], axis=0)
            earlier, later = pairs[:, np.abs(own[pairs[0]] - own[pairs[1]]) <= _TOLERANCE]
            shared = (np.abs(telling[earlier] - telling[later]) <= _TOLERANCE).sum(axis=1)
            better = np.flatnonzero(shared > best[later])
            better = better[shared[better].argsort(kind="stable")]  # The last assignment holds.
            best[later[better]], partners[later[better]] = shared[better], earlier[better]
    for number in np.flatnonzero(partners >= 0).tolist():
        other = int(partners[number])
        is_shared = np.abs(telling[other] - telling[number]) <= _TOLERANCE
        shifts, counts = np.unique((steps[other] - steps[number])[is_shared], return_counts=True)
        if counts.max() >= _FEWEST_SHARED // 2:
            yield from (
                (number, other, int(x)) for x in dict.fromkeys([shifts[counts.argmax()], 0])
            )


def _shared_steps(
    roles: Roles, usual: Mapping[str, UsualMotion], meta: Metas, copy: int, original: int, lead: int
) -> tuple[int, int] | None:
    """The steps of the copy that the original has too, if they are most of it and alike."""
    length = meta[copy]["length"]
    first, stop = max(0, -lead), min(length, meta[original]["length"] - lead)
    if stop - first < max(_FEWEST_STEPS, _OVERLAP * length):
        return None
    for path in (*roles.actions, *roles.observations):
        ours = matrix_pieces(roles, [path], copy, first, stop)
        theirs = matrix_pieces(roles, [path], original, first + lead, stop + lead)
        for one, other in zip(ours, theirs):
            unit = np.maximum(np.ptp(other, axis=0), usual[path].extent if path in usual else 0)
            rounding = 1e-3 * np.abs(other).max(axis=0)  # As float16 does.
            if not (np.abs(one - other).mean(axis=0) <= _TOLERANCE * unit + rounding).all():
                return None
    # A replay with other colours or another camera is new data.
    for path in roles.colour:
        for step in (first, (first + stop) // 2, stop - 1):
            one = roles.leaves[path].read(copy, step, step + 1)
            other = roles.leaves[path].read(original, step + lead, step + lead + 1)
            level = 1 if one.dtype == np.uint8 else np.ptp(other) / 255
            if np.abs(one.astype(np.float32) - other).mean() > _CODEC_ERROR * level:
                return None
    return first, stop
