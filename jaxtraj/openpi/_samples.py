"""What the LeRobot and DROID readers have in common."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

import jaxtraj

if TYPE_CHECKING:
    from jaxtraj._sampling.sources import Source

# A record's leaves by their paths.
FlatRecord = dict[str, Any]
# What openpi's transforms take and give.
Sample = dict[str, Any]
FrameSize = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Samples:
    """A dataset's records, and how each becomes the sample that openpi's own reader gives.

    Attributes:
        make: Gives a sample that the transforms may edit in place.
        cameras: The stored shape of each camera's frames, by path. The source may have them
            shrunk, or not at all; `make` takes frames of any size.
        shares: The arguments by which `batches` and `Sampler` mix several datasets.
    """

    source: "Source"
    make: Callable[[FlatRecord, np.random.Generator], Sample]
    cameras: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    shares: dict[str, Any] = dataclasses.field(default_factory=dict)


class Dataset(Protocol):
    def read(self, *, frames: bool = True, size: FrameSize | None = None) -> Samples:
        """With `size`, colour frames may come fitted into it, between black margins."""


def resize_argument(size: FrameSize) -> Any:
    """The argument of `resize` that gives openpi's picture, whatever a camera is called."""
    return *size, "pad", "bilinear"


def load(path: str, **options: Any) -> "jaxtraj.Episodes":
    """`jaxtraj.load`, whose errors offer arguments that openpi's users pass in another place."""
    try:
        return jaxtraj.load(path, **options)
    except Exception as error:
        error.add_note("Arguments for `load` go in `load_options`, or after --load-options.")
        raise
