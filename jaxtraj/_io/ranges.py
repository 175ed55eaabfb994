"""Joining byte ranges that lie close together, since a read costs more than a few more bytes."""

import dataclasses
import itertools
import math
from collections.abc import Iterable

import numpy as np

from jaxtraj._io.files import File


@dataclasses.dataclass(slots=True)
class JoinedRange:
    """Bytes of a file that cover some of the given ranges. `members` are their numbers."""

    file: File
    start: int
    stop: int
    members: list[int]


def join_ranges(
    files: Iterable[File],
    offsets: Iterable[int],
    sizes: Iterable[int],
    gap: int,
    max_bytes: float = math.inf,
) -> list[JoinedRange]:
    """Joins each range to the one before it, if it begins within that or at most `gap` after.

    The order is kept, so a caller sorts first if that is worth its time. Empty ranges are left
    out, and a range is not joined where the whole would exceed `max_bytes`.
    """
    joined: list[JoinedRange] = []
    last = None
    for number, (file, offset, size) in enumerate(zip(files, offsets, sizes)):
        if size <= 0:
            continue
        stop = offset + size
        if (
            last is not None
            and last.file is file
            and last.start <= offset <= last.stop + gap
            and stop - last.start <= max_bytes
        ):
            if stop > last.stop:
                last.stop = stop
            last.members.append(number)
        else:
            last = JoinedRange(file, offset, stop, [number])
            joined.append(last)
    return joined


def join_spans(
    file: File, starts: np.ndarray, stops: np.ndarray, gap: int
) -> list[tuple[int, int]]:
    """`join_ranges` for starts and stops in one file, in any order."""
    order = np.argsort(starts, kind="stable")
    offsets, sizes = starts[order].tolist(), (stops - starts)[order].tolist()
    joined = join_ranges(itertools.repeat(file), offsets, sizes, gap)
    return [(each.start, each.stop) for each in joined]
