"""The running statistics of one leaf, without its padding and without what a robot lacks."""

import math

import numpy as np

from jaxtraj._arrays.array import LARGE_ROW_BYTES
from jaxtraj._arrays.frames import MAX_POINT_FEATURES, frames_in, has_channels_first
from jaxtraj._base.errors import FormatError, SelectionError
from jaxtraj._stats.accumulators import ByDimension, Stats, accumulator_for
from jaxtraj._stats.masks import TransformedBlock, beside

_FEWEST_POINTS = 128


class LeafShape:
    """How a leaf's blocks are cut into rows. It is worked out once, from the first records.

    A block's leaf is `(records, [time,] *step)`. Padding and absent steps are dropped, and what is
    left is cut into rows with a column for each dimension of `shape`: one row a step, or one for
    each pixel.

    Args:
        path: The leaf's.
        probe: The first records.

    Attributes:
        shape: Of the statistics.
        is_ragged: Whether it is a vector of a padded mixture, whose dimensions count one by one.
        is_in_doubt: Whether some of it may be absent, while `present` does not tell what.
    """

    def __init__(self, path: str, probe: TransformedBlock) -> None:
        leaf = probe.leaves[path]
        self.path = path
        self.dtype = leaf.dtype
        self.record_shape = leaf.shape[1:]
        self.mask_key = probe.mask_key(path)
        leading = 1 if self.mask_key is None else probe.masks[self.mask_key].ndim
        self.step = step = leaf.shape[leading:]
        self.channels_first = has_channels_first(path, step, leaf.dtype)
        self.shape = (step[-3], 1, 1) if self.channels_first else _pooled(path, step, leaf.dtype)
        self.dims = math.prod(self.shape)
        self.rows_per_step = math.prod(step) // self.dims if self.dims else 1
        self.rows_per_record = math.prod(leaf.shape[1:leading]) * self.rows_per_step

        self.has_presence = beside(probe.present.get(path), leaf.shape, step) is not None
        self.is_in_doubt = not self.has_presence and probe.may_be_absent(path)
        self.is_ragged = self.has_presence and len(step) == 1 and self.dims > 0

    def require_known_presence(self) -> None:
        """Pooled with real values, one robot's zeros would shift the statistics without a sign."""
        if self.is_in_doubt:
            raise ValueError(
                f"`transform` gave {self.path!r} steps of shape {self.step}, and `present` does "
                f"not tell which of its values are real. Set batch['present'][{self.path!r}] in "
                "the transform: bools of shape (B, width) for a vector, and otherwise (B,)."
            )

    def values_in(self, block: TransformedBlock) -> np.ndarray:
        leaf = block.leaves.get(self.path, np.empty(()))
        expected = (len(block.records), *self.record_shape)
        if (leaf.shape, leaf.dtype) != (expected, self.dtype):
            raise ValueError(
                f"`transform` must give {self.path!r} one shape and dtype in every batch: "
                f"expected {self.dtype}{expected}, found {leaf.dtype}{leaf.shape}."
            )
        return leaf


class LeafAccumulator:
    """The accumulator of one leaf. It adds blocks, where the others add rows.

    Args:
        leaf: How to cut them.
        records: How many all tasks together will add.
        room: The bytes that exact quantiles may take.
        seed: For sampled quantiles. Each task has its own.

    Attributes:
        count: The steps that had any of the leaf.
        widths: For a ragged leaf, where its real dimensions ended in those steps.
    """

    def __init__(self, leaf: LeafShape, records: int, room: int, seed: int = 0) -> None:
        self.leaf = leaf
        self.count = 0
        self.widths: set[int] = set()
        self._unpadded = 0
        make = ByDimension if leaf.is_ragged else accumulator_for
        self._rows = make(leaf.dtype, leaf.dims, records * leaf.rows_per_record, room, seed)
        self.nbytes = self._rows.nbytes

    def add(self, block: TransformedBlock) -> None:
        leaf = self.leaf
        values = leaf.values_in(block)
        real = np.ones(len(values), bool) if leaf.mask_key is None else block.masks[leaf.mask_key]
        self._unpadded += int(real.sum())
        if leaf.has_presence:
            present = beside(block.present[leaf.path], values.shape, leaf.step)
            real = real & present.any(axis=tuple(range(real.ndim, values.ndim)))
        steps = values.reshape(real.size, *leaf.step)
        if not real.all():
            steps = steps.compress(real.ravel(), axis=0)
        self.count += len(steps)

        if isinstance(self._rows, ByDimension):
            present = np.broadcast_to(present, values.shape)[real]
            self._require_finite(block, real, np.where(present, steps, 0))
            self.widths.update(np.unique(leaf.dims - present[:, ::-1].argmax(axis=1)).tolist())
            self._rows.add(steps, present)
        else:
            self._require_finite(block, real, steps)
            if leaf.channels_first:
                steps = np.moveaxis(steps, -3, -1)
            self._rows.add(steps.reshape(len(steps) * leaf.rows_per_step, leaf.dims))

    def merge(self, other: "LeafAccumulator") -> None:
        self.count += other.count
        self.widths |= other.widths
        self._unpadded += other._unpadded
        self._rows.merge(other._rows)  # type: ignore[arg-type]

    def ends_at(self, width: int) -> bool:
        """Whether that is known to be the leaf's real width in every step."""
        return not self.leaf.is_in_doubt and self.widths <= {width}

    def result(self) -> Stats:
        """Zeros where nothing was present, which a normaliser leaves as it is."""
        path, shape = self.leaf.path, self.leaf.shape
        if not self._unpadded:
            raise SelectionError(f"{path!r} is padding in every record. Shorten its offsets.")
        if not self.count:
            return Stats(0, *(np.zeros(shape) for _ in Stats._fields[1:]))
        return Stats(self.count, *(field.reshape(shape) for field in self._rows.result()[1:]))

    def _require_finite(self, block: TransformedBlock, real: np.ndarray, steps: np.ndarray) -> None:
        if self.leaf.dtype.kind in "biu":
            return
        finite = np.isfinite(steps)
        if not finite.all():
            first = int(finite.argmin())
            row = int(np.nonzero(real)[0][first // steps[0].size])
            value = "NaN" if np.isnan(steps.flat[first]) else "an infinite value"
            where = block.where(self.leaf.path, row)
            raise FormatError(
                f"{where}: holds {value}, which would spoil the statistics. "
                "Replace it in a `transform`; `jaxtraj.check` says how to leave out a stored one."
            )


def _pooled(path: str, step: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """The shape of the statistics: a step's own, or only the channels of pixels or points."""
    if len(step) == 2 and min(step) <= MAX_POINT_FEATURES:
        return step[1:] if step[0] >= _FEWEST_POINTS else step
    frames = frames_in(path, step, dtype)
    if frames:
        return step[-1:] if frames.channels else ()
    # Feature maps, voxels and stacked point clouds have their channels last too.
    is_large = math.prod(step) * dtype.itemsize >= LARGE_ROW_BYTES
    return step[-1:] if len(step) > 2 and is_large else step
